"""Tinker's batches and results, and the rollouts of its cookbook, as the numbers that they stand for.

The SDK keeps tokens in lists, which a plain walk would leave outside the digest, and it keeps ids and
counters of the session beside them, which differ in every run. Nothing here imports the SDK.
"""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import json
import sys
from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np

from .._base.libraries import is_instance
from .._base.text import first_line
from .._errors import FormatError, WrongTypeError
from .._tensor.numbers import Array
from .framework import Contents, Framework

_ROLLOUT_TYPES = "tinker_cookbook.rl.types"
#: These differ between two runs that sampled the same tokens.
_OF_THE_SESSION = ("sequence_id", "prompt_cache_hit_tokens")
#: The SDK holds each of these as an array or else as a list, and gives the array this dtype.
_ARRAY_OR_LIST = {"tokens": np.int32, "logprobs": np.float32, "prompt_logprobs": np.float32}


def is_tinker(value: object, *names: str) -> bool:
    return any(is_instance(value, "tinker.types", name) for name in names)


def is_sampled(value: object) -> bool:
    """Whether it is one sampled sequence, with `tokens` and `logprobs`."""
    is_cookbooks = is_instance(value, "tinker_cookbook.completers", "TokensWithLogprobs")
    return is_cookbooks or is_tinker(value, "SampledSequence")


def is_scored_prompt(value: object) -> TypeGuard[list[float | None]]:
    """Whether it is what `compute_logprobs` returns, in which the first token has no logprob."""
    if not isinstance(value, list) or len(value) < 2 or value[0] is not None:
        return False
    return set(map(type, value)) == {float, type(None)}


def refuse_future(value: object) -> None:
    if is_instance(value, "tinker", "APIFuture"):
        raise WrongTypeError("This is a future of Tinker's, and not its result. Call .result(), or await it.")
    if inspect.iscoroutine(value):
        raise WrongTypeError(f"This is a call of {value.__qualname__} that has not run yet. Await it.")


def dense(data: Any) -> Array:
    """The values of a `TensorData`, with 0 wherever a sparse one lists nothing."""
    try:
        array: Array = data.to_numpy()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise FormatError(
            f"A sparse TensorData can't be read ({first_line(error)}). Make it with from_torch_sparse."
        ) from None
    return array


def token_ids(value: Any) -> object:
    """The ids that one of Tinker's objects holds. Any other value is returned as it is."""
    refuse_future(value)
    if is_tinker(value, "ModelInput"):
        others = [chunk.type for chunk in value.chunks if not is_tinker(chunk, "EncodedTextChunk")]
        if others:
            raise FormatError(
                f"The ModelInput has a chunk of the type {others[0]}, which has no token ids. "
                "Use rxhash.digest, which covers every chunk."
            )
        return value.to_ints()
    if is_tinker(value, "Datum"):
        raise WrongTypeError(
            "A Datum has ids in both its model_input and its target_tokens. Give one of the two, or use "
            "rxhash.digest, which covers all of a Datum."
        )
    if is_tinker(value, "TensorData"):
        return dense(value)
    if is_tinker(value, "SampleResponse"):
        return value.sequences
    if is_sampled(value) or is_tinker(value, "EncodedTextChunk"):
        return value.tokens
    return value


def _fields(value: Any) -> dict[str, Any]:
    """Its other attributes are caches, which it has only once a property has been read."""
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _lists_zeros(data: Any) -> bool:
    """Such a sparse tensor is padded with another value, so its dense form does not say all."""
    return data.sparse_crow_indices is not None and not data._numpy.all()


def _tensor_data(data: Any) -> Contents:
    """The names are those of its fields, since released digests have them."""
    children = _fields(data) | {"_numpy": dense(data)}
    for name in ("sparse_crow_indices", "sparse_col_indices"):
        children[name] = np.array(children[name], np.int64) if _lists_zeros(data) else None
    # A shape that was left unsaid is that of the values, which is compared with them.
    return _without(children, "shape") if data.shape is None else Contents(children)


def _model_input(chunks: Sequence[Any]) -> Contents:
    """A model can't see where one chunk of text ends and the next begins, so neighbours are joined."""
    parts: list[dict[str, object]] = []
    for kind, run in itertools.groupby(chunks, lambda chunk: chunk.type):
        if kind != "encoded_text":
            for chunk in run:
                text = json.dumps(chunk.model_dump(mode="json", exclude_none=True), sort_keys=True)
                parts.append({kind: text.encode()})
            continue
        tokens = [token for chunk in run for token in chunk.tokens]
        if tokens:
            parts.append({"tokens": np.array(tokens, np.int64)})
    return Contents(parts or [{"tokens": np.empty(0, np.int64)}])


def _spans(spans: Sequence[Any], numbers: dict[str, int]) -> Array:
    """A loss may depend on which tokens share a sequence, so each id counts by the order of first use."""
    rows = []
    for span in spans:
        number = numbers.setdefault(span.sequence_id, len(numbers))
        rows.append([is_tinker(span, "SampledProvenanceSpan"), number, span.offset, span.length])
    return np.array(rows, np.int64)


def _datum(datum: Any, numbers: dict[str, int]) -> dict[str, object]:
    children = _fields(datum)
    inputs = {}
    for name, data in datum.loss_fn_inputs.items():
        # The dict can be changed after the Datum has converted its values.
        if isinstance(data, list):
            inputs[name] = np.array(data)
        elif is_tinker(data, "TensorData") and not _lists_zeros(data):
            inputs[name] = dense(data)
        else:
            inputs[name] = data
    children["loss_fn_inputs"] = inputs
    for name in ("model_input_spans", "loss_fn_input_spans"):
        spans = children.pop(name, None)
        if spans is not None:
            children[name] = _spans(spans, numbers)
    return children


def _sample(value: Any) -> Contents:
    children = _fields(value)
    for name, dtype in _ARRAY_OR_LIST.items():
        listed = children.get(f"_{name}_list")
        if listed is not None:
            children[f"{name}_np"] = np.array(listed, dtype)
            children[f"_{name}_list"] = None
    if "maybe_logprobs" in children:  # The cookbook's own class has only lists.
        children["tokens"] = np.array(value.tokens, np.int64)
        if value.maybe_logprobs is not None:
            children["maybe_logprobs"] = np.array(value.maybe_logprobs, np.float64)
    return _without(children, *_OF_THE_SESSION)


def _without(children: dict[str, Any], *names: str) -> Contents:
    kept = {name: value for name, value in children.items() if name not in names}
    return Contents(kept, unread=[name for name in names if name in children])


def _forward_output(output: Any) -> Contents:
    """Apart from the loss, a server's metrics are its own counters and clocks."""
    children = _fields(output)
    del children["metrics"]
    unread = []
    for name, value in output.metrics.items():
        if name.partition(":")[0] == "loss":
            children[f"metrics.{name}"] = value
        else:
            unread.append(f"metrics.{name}")
    return Contents(children, unread=unread)


def _transition(step: Any) -> Contents:
    children = _fields(step)
    children["reward"] = np.array(step.reward, np.float64)
    children["episode_done"] = np.array(step.episode_done, bool)
    # This one metric takes the step's tokens out of the loss.
    key = getattr(sys.modules[_ROLLOUT_TYPES], "PARSE_ERROR_MASKED_METRIC_KEY", None)
    children["is_masked"] = np.array(step.metrics.get(key, 0) >= 1)
    return _without(children, "metrics", "logs")


def _trajectory_group(group: Any) -> Contents:
    children = _fields(group)
    children["final_rewards_G"] = np.array(group.final_rewards_G, np.float64)
    return _without(children, "metrics_G")


def _are_datums(value: Any) -> bool:
    if type(value) not in (list, tuple) or not value:
        return False
    return all(is_tinker(each, "Datum") for each in value)


def _are_logprobs(value: object) -> bool:
    """SkyRL's `compute_logprobs` leaves out the None of the first token."""
    if is_scored_prompt(value):
        return True
    if not isinstance(value, list) or not value:
        return False
    return all(type(each) is float and not each > 0 for each in value)


class _Tinker(Framework):
    serves_whole = False

    def contents(self, value: Any) -> Contents | None:
        refuse_future(value)
        if _are_datums(value):
            numbers: dict[str, int] = {}
            return Contents([_datum(each, numbers) for each in value])
        if is_tinker(value, "Datum"):
            return Contents(_datum(value, {}))
        if is_tinker(value, "ModelInput"):
            return _model_input(value.chunks)
        if is_tinker(value, "EncodedTextChunk", "ImageChunk", "ImageAssetPointerChunk", "DmelChunk"):
            return _model_input([value])
        if is_tinker(value, "TensorData"):
            return _tensor_data(value)
        if is_tinker(value, "ForwardBackwardOutput"):
            return _forward_output(value)
        if is_tinker(value, "SampleResponse") or is_sampled(value):
            return _sample(value)
        if is_instance(value, _ROLLOUT_TYPES, "Transition"):
            return _transition(value)
        if is_instance(value, _ROLLOUT_TYPES, "TrajectoryGroup"):
            return _trajectory_group(value)
        return None

    def batch(self, items: Sequence[Any]) -> object | None:
        if _are_logprobs(items):
            return np.array(items, np.float64)
        if all(map(_are_logprobs, items)):
            return [np.array(row, np.float64) for row in items]
        first = items[0]
        if isinstance(first, list) and first:  # A loop may keep a list for each group.
            first = first[0]
        if isinstance(first, dict):  # These may be the `loss_fn_outputs` of a forward pass.
            first = first.get("logprobs")
        if is_instance(first, _ROLLOUT_TYPES, "Trajectory") or self.contents(first) is not None:
            return items
        return None


FRAMEWORK = _Tinker()
