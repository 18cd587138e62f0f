"""Runs an advantage estimator on a batch, and notes which code that was."""

from __future__ import annotations

import functools
import inspect
import os
import subprocess
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from tinker_cookbook.rl.data_processing import assemble_training_data
from tinker_cookbook.rl.types import TrajectoryGroup

from .._base.parsing import JsonObject
from .._errors import FormatError
from .._hashing.whole_files import sha256_file
from .._parity.batches import read_batch
from .._tensor.numbers import Array
from ..parity import importance_sampling
from ._rollouts import Rollouts

#: Returns each group's advantages in any array library's type, or new groups and their advantages.
Estimator: TypeAlias = Callable[[list[TrajectoryGroup]], Any]
#: An estimator that also takes whether its new behaviour is switched on.
SwitchedEstimator: TypeAlias = Callable[[list[TrajectoryGroup], bool], object]


def loss_and_gradient(rollouts: Rollouts, estimator: Estimator, role: str) -> tuple[float, Array]:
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


def provenance(estimator: object) -> JsonObject:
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
