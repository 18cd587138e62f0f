"""Checks a new advantage estimator on one sampled batch, before a training run depends on it."""

from __future__ import annotations

import functools
import importlib.metadata
import inspect
import math
import os
import subprocess
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from tinker import ServiceClient
from tinker_cookbook.renderers import Renderer
from tinker_cookbook.rl.data_processing import assemble_training_data, compute_advantages
from tinker_cookbook.rl.types import TrajectoryGroup

from .._base.parsing import JsonObject
from .._base.text import StrPath
from .._base.writing import ResultKind, check_creatable, check_replaceable, write_json
from .._errors import FormatError, MismatchError
from .._hashing.whole_files import sha256_file
from .._parity.batches import read_batch
from .._parity.statistics import check_tolerances, describe_mismatch
from .._tensor.numbers import Array
from ..parity import importance_sampling, parity_errors
from . import _rollouts
from ._batch import ConversationSource, TokenizerSource, get_renderer, read_conversations, renderer_name
from ._rollouts import BATCH_FILE, FORWARD_FILE, Reward, Rollouts, SamplingSettings
from ._sdk import fresh_client

# Runs an advantage estimator on a batch, and notes which code that was.

#: Returns each group's advantages in any array library's type, or new groups and their advantages.
_Estimator: TypeAlias = Callable[[list[TrajectoryGroup]], Any]
#: An estimator that also takes whether its new behaviour is switched on.
_SwitchedEstimator: TypeAlias = Callable[[list[TrajectoryGroup], bool], object]


def _loss_and_gradient(rollouts: Rollouts, estimator: _Estimator, role: str) -> tuple[float, Array]:
    """Take the estimator's advantages through the cookbook's own datums, as a training run would."""
    groups = rollouts.trajectory_groups()
    originals = [trajectory for group in groups for trajectory in group.trajectories_G]
    places = {id(trajectory): place for place, trajectory in enumerate(originals)}
    advantages = estimator(groups)
    if (
        isinstance(advantages, tuple)
        and len(advantages) == 2
        and isinstance(next(iter(advantages[0]), None), TrajectoryGroup)
    ):
        groups, advantages = advantages
    order = [places.get(id(trajectory), -1) for group in groups for trajectory in group.trajectories_G]
    if sorted(order) != list(range(len(originals))):
        raise FormatError(
            f"The {role} dropped, copied or repeated a trajectory. Regroup the same objects, each once."
        )
    values, sizes = (
        read_batch(advantages, f"The {role}'s result"),
        [len(group.trajectories_G) for group in groups],
    )
    if values.rows not in (sizes, [len(originals)]):
        raise FormatError(
            f"The {role} must return one advantage for each trajectory of each group. Check its shapes."
        )
    datums, _ = assemble_training_data(groups, list(torch.split(torch.tensor(values.values), sizes)))
    inputs = [datums[at].loss_fn_inputs for at in np.argsort(order)]
    old, weights = ([each[key] for each in inputs] for key in ("logprobs", "advantages"))
    loss, gradient = importance_sampling(rollouts.logprobs, old, weights)
    return loss, np.concatenate(gradient)


def _git(path: str, *arguments: str) -> str | None:
    try:
        done = subprocess.run(
            ["git", "-C", os.path.dirname(path), *arguments], capture_output=True, text=True, timeout=20
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() if done.returncode == 0 else None


def _provenance(estimator: object) -> JsonObject:
    """The name of an estimator's code, and its file, digest and commit where those are known."""
    while isinstance(estimator, functools.partial):
        estimator = estimator.func
    code = inspect.unwrap(estimator) if inspect.isroutine(estimator) else type(estimator)
    facts: JsonObject = {"name": f"{code.__module__}:{code.__qualname__}"}
    facts |= dict.fromkeys(("file", "file_sha256", "git_commit", "git_modified"))
    try:
        path = os.path.realpath(inspect.getfile(code))
        facts |= {"file": os.path.basename(path), "file_sha256": sha256_file(path)}
    except (TypeError, OSError):
        return facts  # Code from a notebook or a prompt has no file.
    # A commit counts only if git tracks the file, since a package may be installed in another repository.
    if _git(path, "ls-files", "--", path):
        facts["git_commit"] = _git(path, "rev-parse", "HEAD")
        facts["git_modified"] = bool(_git(path, "status", "--porcelain", "--", path))
    return facts


REPORT_FILE = "report.json"


def _arithmetic(count: int) -> list[dict[str, str]]:
    """Products that a model gets right only sometimes, so that rewards differ within a group."""
    factors = [(127 + 86 * number, 43 + 59 * number) for number in range(count)]
    return [{"question": f"What is {a} times {b}?", "answer": str(a * b)} for a, b in factors]


def preflight(
    service: ServiceClient | None = None,
    base_model: str | None = None,
    *,
    candidate: _SwitchedEstimator,
    reference: _Estimator,
    out: StrPath | None = None,
    replay: StrPath | None = None,
    renderer: Renderer | str | None = None,
    tokenizer: TokenizerSource | None = None,
    prompts: ConversationSource | None = None,
    fewshot: bool = False,
    reward: Reward | None = None,
    groups: int = 8,
    group_size: int = 8,
    max_tokens: int = 256,
    temperature: float = 1.0,
    rank: int = 32,
    seed: int = 0,
    atol: float = 1e-6,
    rtol: float = 1e-5,
) -> dict[str, Any]:
    """Check an estimator's loss and per-token gradient on one batch from a new, never-updated LoRA.

    Switched off, the candidate must equal the cookbook's stock advantages. Switched on, it must
    equal the reference. Otherwise this raises `MismatchError`, which has the `report`.

    Args:
        candidate: Called as `candidate(groups, enabled)` with the cookbook's `TrajectoryGroup`s. It
            returns each group's advantages, or `(groups, advantages)` if it regroups the trajectories.
        reference: Called as `reference(groups)`, and returns the same.
        out: A folder for batch.json, forward.json and report.json.
        replay: The `out` of an earlier preflight, whose batch is used with no server.
        prompts: As the conversations of `fixed_batch`, one for each group. The default is arithmetic.
        reward: Takes a reply's text and its prompt's row. The default grades GSM8K-style rows as the
            cookbook's `MathEnv` does.
    """
    check_tolerances(atol, rtol)  # Sampling costs money, so bad tolerances are refused first.
    folder = None if out is None else os.fspath(out)
    if folder is not None:
        os.makedirs(folder, exist_ok=True)
        check_replaceable(os.path.join(folder, REPORT_FILE), ResultKind.PREFLIGHT)
    if replay is not None:
        rollouts = _rollouts.load(os.fspath(replay))
    elif service is None or base_model is None or renderer is None:
        raise FormatError(
            "A preflight needs a service client, a base model and a renderer, or a batch to replay."
        )
    elif min(groups, group_size, max_tokens) < 1:
        raise FormatError("groups, group_size and max_tokens must each be 1 or more.")
    else:
        chats = read_conversations(_arithmetic(groups) if prompts is None else prompts, fewshot, groups)
        if len(chats) < groups:
            raise FormatError(
                f"There are {len(chats)} prompts for {groups} groups. Give more, or ask for fewer groups."
            )
        if reward is None and not all("question" in chat.row and "answer" in chat.row for chat in chats):
            raise FormatError("Chats have no answer to grade. Give a reward function, or GSM8K-style rows.")
        for name in (BATCH_FILE, FORWARD_FILE) if folder is not None else ():
            check_creatable(os.path.join(folder or "", name))
        settings: SamplingSettings = {
            "base_model": base_model,
            "rank": rank,
            "seed": seed,
            "renderer": renderer_name(renderer),
            "group_size": group_size,
            "max_tokens": max_tokens,
            "temperature": temperature,
        }
        built = get_renderer(renderer, tokenizer or base_model)
        client = fresh_client(service, base_model, rank, seed, renderer_name(renderer))
        rollouts = _rollouts.sample(client, built, chats, reward, settings)
        if folder is not None:
            rollouts.save(folder, BATCH_FILE)
        rollouts.run_forward(client)
        if folder is not None:
            rollouts.save(folder, FORWARD_FILE)
    report = _compare(rollouts, candidate, reference, atol, rtol) | {"replayed": replay is not None}
    if folder is not None:
        write_json(os.path.join(folder, REPORT_FILE), report)
    if not report["passed"]:
        raise MismatchError(describe_preflight(report), report=report)
    return report


def describe_preflight(report: JsonObject) -> str:
    lines = [f"{'PASSED' if report['passed'] else 'FAILED'}: batch {report['batch_sha256']}"]
    for key in ("baseline_loss", "baseline_gradient", "reference_loss", "reference_gradient"):
        largest = report[key]["max_abs"]
        lines.append(f"{key:<19} largest error {'undefined' if largest is None else f'{largest:.3g}'}")
    nonzero = report["nonzero_gradients"]["candidate_on"]
    lines.append(f"{'non-zero gradients':<19} {nonzero:,} of {report['reference_gradient']['count']:,}")
    return "\n".join(lines + report["failures"])


def _pair_failures(
    pair: str, expected: tuple[float, Array], actual: tuple[float, Array], atol: float, rtol: float
) -> list[str]:
    if not expected[1].any() and not actual[1].any():
        return [
            f"{pair}: every gradient is zero, which proves nothing. Use prompts or a reward whose "
            "scores vary."
        ]
    # The loss is a sum whose terms cancel, so its tolerance is the sum of theirs.
    slack = atol * np.count_nonzero(expected[1]) + rtol * float(np.abs(expected[1]).sum())
    checks = {
        "loss": ([expected[0]], [actual[0]], slack if math.isfinite(slack) else 0.0, 0.0),
        "gradient": (expected[1], actual[1], atol, rtol),
    }
    failed = []
    for name, (ours, theirs, absolute, relative) in checks.items():
        lines = describe_mismatch(ours, theirs, absolute, relative)
        if lines:
            failed.append(f"{pair}_{name}: {lines[0]}")
    return failed


def _compare(
    rollouts: Rollouts, candidate: _SwitchedEstimator, reference: _Estimator, atol: float, rtol: float
) -> JsonObject:
    estimators: dict[str, _Estimator] = {
        "stock": compute_advantages,
        "candidate_off": lambda groups: candidate(groups, False),
        "reference": reference,
        "candidate_on": lambda groups: candidate(groups, True),
    }
    results = {role: _loss_and_gradient(rollouts, estimator, role) for role, estimator in estimators.items()}
    errors, failed = {}, []
    for pair, roles in {
        "baseline": ("stock", "candidate_off"),
        "reference": ("reference", "candidate_on"),
    }.items():
        expected, actual = (results[role] for role in roles)
        errors[f"{pair}_loss"] = parity_errors([expected[0]], [actual[0]])
        errors[f"{pair}_gradient"] = parity_errors(expected[1], actual[1])
        failed += _pair_failures(pair, expected, actual, atol, rtol)
    code = {"stock": compute_advantages, "candidate": candidate, "reference": reference}
    return {
        "format": "rxhash-preflight-report",
        "version": 1,
        "passed": not failed,
        "failures": failed,
        **errors,
        "tolerance": {"atol": atol, "rtol": rtol},
        "batch_sha256": rollouts.sha256,
        "settings": rollouts.settings,
        "estimators": {role: _provenance(estimator) for role, estimator in code.items()},
        "cookbook_version": importlib.metadata.version("tinker-cookbook"),
        "precision": "float32 advantages and logprobs, as they are sent; float64 loss and gradient",
        "normalization": "none: the loss is the sum over all tokens",
        "server_metrics": rollouts.metrics,
        "local_loss": {role: loss if math.isfinite(loss) else None for role, (loss, _) in results.items()},
        "nonzero_gradients": {
            role: int(np.count_nonzero(gradient)) for role, (_, gradient) in results.items()
        },
        "distinct_rewards": sorted(
            {each["reward"] for group in rollouts.groups for each in group["rollouts"]}
        ),
    }
