"""The batch of a preflight: sampled once, saved, and rebuilt as the cookbook's types."""

from __future__ import annotations

import asyncio
import dataclasses
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias, TypedDict

import tinker
from tinker import TrainingClient
from tinker.types import StopReason
from tinker_cookbook import renderers
from tinker_cookbook.completers import TokensWithLogprobs
from tinker_cookbook.renderers import Renderer
from tinker_cookbook.rl.data_processing import assemble_training_data, compute_advantages
from tinker_cookbook.rl.types import Trajectory, TrajectoryGroup, Transition

from .._base.json_digest import json_digest
from .._base.parsing import JsonObject, check_version, hex_digest
from .._base.text import label_of, shown
from .._base.writing import write_json
from .._errors import FormatError
from .._io.opening import read_json
from ..parity import output_fingerprint
from ._batch import Conversation, forward, math_recipe
from ._records import damaged, is_list_of, is_number, is_token
from ._sdk import ServerError, wait

BATCH_FILE, FORWARD_FILE = "batch.json", "forward.json"
_FORMATS = {BATCH_FILE: "rxhash-preflight-batch", FORWARD_FILE: "rxhash-preflight-forward"}
VERSION = 1

#: Takes a reply's text and the row of its prompt.
Reward: TypeAlias = Callable[[str, dict[str, Any]], float]


class SamplingSettings(TypedDict):
    """How a batch was sampled."""

    base_model: str
    rank: int
    seed: int
    renderer: str
    group_size: int
    max_tokens: int
    temperature: float


class Rollout(TypedDict):
    """One sampled reply, and its reward."""

    tokens: list[int]
    logprobs: list[float]
    stop_reason: StopReason
    reward: float


class RolloutGroup(TypedDict):
    """A prompt's tokens, and the replies that were sampled for it."""

    prompt: list[int]
    rollouts: list[Rollout]


@dataclasses.dataclass
class Rollouts:
    """The sampled batch that every estimator of a preflight is run on."""

    groups: list[RolloutGroup]
    #: The `SamplingSettings`. A replay only copies them into its report, so they are not checked.
    settings: Mapping[str, object]
    #: From the forward pass: one list for each rollout, over its prompt and its reply.
    logprobs: list[list[float]] = dataclasses.field(default_factory=list)
    metrics: dict[str, float | None] = dataclasses.field(default_factory=dict)

    @property
    def sha256(self) -> str:
        return json_digest(self.groups)

    def trajectory_groups(self) -> list[TrajectoryGroup]:
        """New objects each time, so that no estimator can change what another one sees."""

        def trajectory(prompt: list[int], rollout: Rollout) -> Trajectory:
            action = TokensWithLogprobs(
                list(rollout["tokens"]), list(rollout["logprobs"]), rollout["stop_reason"]
            )
            step = Transition(
                tinker.ModelInput.from_ints(list(prompt)), action, float(rollout["reward"]), True
            )
            return Trajectory([step], tinker.ModelInput.empty())

        groups = [[trajectory(group["prompt"], each) for each in group["rollouts"]] for group in self.groups]
        return [TrajectoryGroup(group, [0.0] * len(group), [{} for _ in group]) for group in groups]

    def run_forward(self, client: TrainingClient) -> None:
        groups = self.trajectory_groups()
        datums, _ = assemble_training_data(groups, compute_advantages(groups))
        # The server refuses keys that it doesn't know, such as the cookbook's mask.
        sent = [
            tinker.Datum(
                model_input=datum.model_input,
                loss_fn_inputs={
                    key: datum.loss_fn_inputs[key] for key in ("target_tokens", "logprobs", "advantages")
                },
            )
            for datum in datums
        ]
        self.logprobs, self.metrics = forward(client, sent, "importance_sampling")

    def save(self, folder: str, name: str) -> None:
        content: JsonObject = {"format": _FORMATS[name], "version": VERSION, "batch_sha256": self.sha256}
        if name == BATCH_FILE:
            content |= {"settings": self.settings, "groups": self.groups}
        else:
            content |= {
                "fingerprint": output_fingerprint(self.logprobs),
                "metrics": self.metrics,
                "logprobs": self.logprobs,
            }
        write_json(os.path.join(folder, name), content, overwrite=False)


def _math_reward(renderer: Renderer, row: JsonObject, tokens: list[int]) -> float:
    recipe = math_recipe()
    answer = recipe.extract_gsm8k_final_answer(row["answer"]) if "####" in row["answer"] else row["answer"]
    step = recipe.MathEnv(row["question"], answer, renderer).step(tokens)
    with ThreadPoolExecutor(1) as thread:  # The caller's thread may be running an event loop already.
        return float(thread.submit(asyncio.run, step).result().reward)


def _score(renderer: Renderer, reward: Reward | None, row: JsonObject, tokens: list[int]) -> float:
    if reward is None:
        return _math_reward(renderer, row, tokens)
    value = reward(renderers.get_text_content(renderer.parse_response(tokens)[0]), row)
    if not hasattr(value, "__float__") or not is_number(float(value)):
        raise FormatError(f"The reward function returned {shown(value)}. It must return a finite number.")
    return float(value)


def sample(
    client: TrainingClient,
    renderer: Renderer,
    chats: list[Conversation],
    reward: Reward | None,
    settings: SamplingSettings,
) -> Rollouts:
    sampler, requests = wait(client.save_weights_and_get_sampling_client(), "start a sampler"), []
    for number, chat in enumerate(chats):
        asked = chat.messages[:-1] if chat.messages[-1]["role"] == "assistant" else chat.messages
        prompt = renderer.build_generation_prompt(asked)
        parameters = tinker.SamplingParams(
            max_tokens=settings["max_tokens"],
            temperature=settings["temperature"],
            stop=renderer.get_stop_sequences(),
            seed=settings["seed"] + number * settings["group_size"],
        )
        requests.append((chat, prompt, sampler.sample(prompt, settings["group_size"], parameters)))
    groups: list[RolloutGroup] = []
    for chat, prompt, future in requests:
        rollouts: list[Rollout] = [
            {
                "tokens": each.tokens,
                "logprobs": each.logprobs or [],  # The check below refuses a reply without them.
                "stop_reason": each.stop_reason,
                "reward": _score(renderer, reward, chat.row, each.tokens),
            }
            for each in wait(future, "sample").sequences
        ]
        groups.append({"prompt": prompt.to_ints(), "rollouts": rollouts})
    if not all(_is_group(group) and len(group["rollouts"]) == settings["group_size"] for group in groups):
        raise ServerError(
            "The server's samples are empty, too few, or without finite logprobs. Check the server."
        )
    return Rollouts(groups, settings)


def _is_rollout(rollout: object) -> bool:
    return (
        isinstance(rollout, dict)
        and is_list_of(rollout.get("tokens"), is_token)
        and is_list_of(rollout.get("logprobs"), is_number)
        and len(rollout["tokens"]) == len(rollout["logprobs"])
        and is_number(rollout.get("reward"))
        and isinstance(rollout.get("stop_reason"), str)
    )


def _is_group(group: object) -> bool:
    return (
        isinstance(group, dict)
        and is_list_of(group.get("prompt"), is_token)
        and is_list_of(group.get("rollouts"), _is_rollout)
    )


def _read(folder: str, name: str) -> tuple[JsonObject, str, str]:
    path = os.path.join(folder, name)
    content, label = read_json(path), label_of(path)
    if not isinstance(content, dict) or content.get("format") != _FORMATS[name]:
        raise FormatError(f"{label}: a preflight did not write this file. Give the folder that one wrote.")
    check_version(content, VERSION, label)
    return content, hex_digest(content.get("batch_sha256"), f"{label}: batch_sha256"), label


def load(folder: str) -> Rollouts:
    batch, digest, label = _read(folder, BATCH_FILE)
    if not is_list_of(batch.get("groups"), _is_group) or json_digest(batch["groups"]) != digest:
        raise damaged(label, "its groups do not have the digest batch_sha256")
    output, same_digest, label = _read(folder, FORWARD_FILE)
    if same_digest != digest:
        raise damaged(label, "it belongs to another batch")
    logprobs = output.get("logprobs")
    lengths = [
        len(group["prompt"]) + len(each["tokens"]) - 1
        for group in batch["groups"]
        for each in group["rollouts"]
    ]
    if (
        not is_list_of(logprobs, lambda row: is_list_of(row, is_number))
        or list(map(len, output["logprobs"])) != lengths
        or output_fingerprint(logprobs) != hex_digest(output.get("fingerprint"), f"{label}: fingerprint")
    ):
        raise damaged(label, "its logprobs do not have its fingerprint")
    return Rollouts(
        batch["groups"], batch.get("settings") or {}, output["logprobs"], output.get("metrics") or {}
    )
