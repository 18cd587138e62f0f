"""Lines up the logprobs of Tinker's sampler and trainer.

A forward pass scores each of a datum's targets, which are its prompt and its reply without the first token.
A sample scores only the reply. `compute_logprobs` scores all, with None for the first token. Only the datum
says how these fit together.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._errors import FormatError
from .._frameworks.tinker import dense, is_sampled, is_scored_prompt, is_tinker, refuse_future
from .._tensor.numbers import Array


class Unpacked(NamedTuple):
    reference: object
    actual: object
    mask: object
    #: Where the tokens of the sides differ, if they do.
    mismatch: str | None = None


class _OtherTokens(Exception):
    """The sides are about different tokens."""


def _listed(value: object, is_wanted: Callable[[object], bool]) -> list[Any]:
    """The value or its items, if they are all of the wanted kind. A loop may keep a list for each group."""
    refuse_future(value)
    if is_wanted(value):
        return [value]
    if not isinstance(value, list | tuple):
        return []
    found: list[Any] = []
    for item in value:
        is_group = isinstance(item, list | tuple) and not is_wanted(item)
        members = item if is_group else [item]
        for member in members:
            refuse_future(member)
            if not is_wanted(member):
                return []
        found += members
    return found


def _is_forward(value: object) -> bool:
    if isinstance(value, Mapping):  # This is one of the `loss_fn_outputs`.
        return is_tinker(value.get("logprobs"), "TensorData")
    return is_tinker(value, "ForwardBackwardOutput")


def forward_logprobs(value: object) -> object:
    """A row for each datum of one or more forward passes. Any other value is returned as it is."""
    outputs = _listed(value, _is_forward)
    if not outputs:
        return value
    rows = []
    for output in outputs:
        for each in [output] if isinstance(output, Mapping) else output.loss_fn_outputs:
            if "logprobs" not in each:
                raise FormatError("The forward pass returned no logprobs. Use a loss that returns them.")
            rows.append(dense(each["logprobs"]))
    return rows


def _datums(value: object) -> list[Any]:
    return _listed(value, lambda each: is_tinker(each, "Datum"))


def _sequences(value: object) -> list[Any]:
    sequences = []
    for each in _listed(value, lambda each: is_sampled(each) or is_tinker(each, "SampleResponse")):
        if is_sampled(each):
            sequences.append(each)
        elif each.prompt_logprobs is None:
            sequences += each.sequences
        else:
            raise FormatError(
                "The sample has logprobs for both the prompt and the output. Give its .sequences or its "
                ".prompt_logprobs."
            )
    for each in sequences:
        logprobs = each.logprobs if is_tinker(each, "SampledSequence") else each.maybe_logprobs
        if logprobs is None or len(logprobs) != len(each.tokens):
            raise FormatError("A sampled sequence lacks a logprob for each of its tokens. Sample it again.")
    return sequences


def _input(datum: Any, name: str, number: int) -> Array:
    if name not in datum.loss_fn_inputs:
        raise FormatError(
            f"Datum {number} has no {name} among its loss_fn_inputs. Compare two sets of logprobs, and give "
            "as mask= datums that have target_tokens and a mask or weights."
        )
    data = datum.loss_fn_inputs[name]
    return dense(data) if is_tinker(data, "TensorData") else np.asarray(data)


def _counted(datum: Any, number: int) -> Array:
    """The positions that are trained on or were sampled. Loops pad the prompt's logprobs with 0."""
    inputs = datum.loss_fn_inputs
    shape = _input(datum, "target_tokens", number).shape
    marks = [name for name in ("mask", "weights") if name in inputs] or ["logprobs"]
    if "advantages" in inputs:  # The server never sees the mask, so it trains wherever these are not 0.
        marks.append("advantages")
    kept = np.zeros(shape, bool)
    for name in marks:
        values = _input(datum, name, number)
        if values.shape != shape:
            raise FormatError(
                f"Datum {number} has {name} of the shape {list(values.shape)} and target_tokens of "
                f"{list(shape)}. Give one value for each target."
            )
        kept |= values != 0
    return kept


def _context(datum: Any) -> list[object]:
    """Its input as single tokens, with any other chunk in its place."""
    context: list[object] = []
    for chunk in datum.model_input.chunks:
        context += chunk.tokens if is_tinker(chunk, "EncodedTextChunk") else [chunk]
    return context


def _check_same_tokens(ours: Sequence[Any], theirs: Sequence[Any]) -> None:
    if len(ours) != len(theirs):
        raise _OtherTokens(f"There are {len(ours):,} datums against {len(theirs):,}. Give the same batch.")
    for number, (one, other) in enumerate(zip(ours, theirs, strict=True)):
        kept = _counted(one, number)
        if _context(one) != _context(other) or not np.array_equal(kept, _counted(other, number)):
            raise _OtherTokens(f"Datum {number} differs in its input or its mask. Give the same batch.")
        targets = _input(one, "target_tokens", number)
        if (targets != _input(other, "target_tokens", number))[kept].any():
            raise _OtherTokens(f"Datum {number} differs in its target_tokens. Give the same batch.")


def _start_of(sequence: Any, targets: Array, first: int, free: int) -> int | None:
    """Where a sequence lies if `first` is its first position that counts, and none before `free` is left.

    A token that was certain has the logprob 0, so a datum with no mask may show it as it shows padding.
    """
    certain = len(list(itertools.takewhile(lambda logprob: logprob == 0, sequence.logprobs)))
    for start in range(first, max(first - certain, free) - 1, -1):
        if targets[start : start + len(sequence.tokens)].tolist() == list(sequence.tokens):
            return start
    return None


def _laid_out(sequences: Sequence[Any], datums: Sequence[Any]) -> list[Array]:
    """The sequences' logprobs at their tokens' places among the targets. A datum may hold several turns."""
    remedy = "Give the samples that the datums were made from, in their order"
    waiting = [each for each in sequences if len(each.tokens)]
    used = 0
    rows = []
    for number, datum in enumerate(datums):
        targets = _input(datum, "target_tokens", number)
        row = np.zeros(targets.shape, np.float64)
        free = 0
        for position in np.flatnonzero(_counted(datum, number)).tolist():
            if position < free:
                continue
            start = _start_of(waiting[used], targets, position, free) if used < len(waiting) else None
            if start is None:
                raise _OtherTokens(
                    f"The tokens differ: from position {position} on, the targets of datum {number} are not "
                    f"the next sample's tokens. {remedy}, and shift targets and weights by one token."
                )
            free = start + len(waiting[used].tokens)
            row[start:free] = waiting[used].logprobs
            used += 1
        rows.append(row)
    if used < len(waiting):
        raise _OtherTokens(f"The datums count only {used:,} of the {len(waiting):,} samples. {remedy}.")
    return rows


def _as_reply(sequence: Any) -> dict[str, object]:
    """In SGLang's form, so that its tokens are checked against those of any other reply."""
    triples = []
    for logprob, token in zip(sequence.logprobs, sequence.tokens, strict=True):
        triples.append((logprob, token, None))
    return {"meta_info": {"finish_reason": sequence.stop_reason, "output_token_logprobs": triples}}


def _logprobs(value: object, layout: Sequence[Any], is_by_target: bool) -> object:
    """One side as numbers. `layout` has the datums that serve as the mask, if any do."""
    datums = _datums(value)
    if datums:
        return [_input(datum, "logprobs", number) for number, datum in enumerate(datums)]
    sequences = _sequences(value)
    if sequences:
        return _laid_out(sequences, layout) if layout else list(map(_as_reply, sequences))
    prompts = _listed(value, is_scored_prompt)
    if prompts and is_by_target:
        return [row[1:] for row in prompts]
    return forward_logprobs(value)


def _scored_by_either(reference: object, actual: object) -> list[list[bool]] | None:
    """The mask for two results of `compute_logprobs`, which leaves out the start that neither has scored."""
    ours = _listed(reference, is_scored_prompt)
    theirs = _listed(actual, is_scored_prompt)
    if not ours or list(map(len, ours)) != list(map(len, theirs)):
        return None
    mask = []
    for one, other in zip(ours, theirs, strict=True):
        scored = [pair != (None, None) for pair in zip(one, other, strict=True)]
        skipped = scored.index(True)
        mask.append([False] * skipped + [True] * (len(one) - skipped))
    return mask


def unpack(reference: object, actual: object, mask: object) -> Unpacked:
    """The sides and the mask, with Tinker's objects replaced by numbers."""
    sides = (reference, actual)
    batches = [datums for datums in map(_datums, (mask, *sides)) if datums]
    has_forward = any(_listed(side, _is_forward) for side in sides)
    layout = []
    if batches and (mask is None or _datums(mask)):
        layout = batches[0]
        mask = [_counted(datum, number) for number, datum in enumerate(layout)]
    if mask is None and has_forward and any(map(_sequences, sides)):
        raise FormatError(
            "A forward pass scores the prompt too, and a sample does not. Give the datums as mask=, which "
            "say where the sampled tokens lie."
        )
    if mask is None:
        mask = _scored_by_either(reference, actual)
    is_by_target = has_forward or bool(batches)
    try:
        for other in batches[1:]:
            _check_same_tokens(batches[0], other)
        ours = _logprobs(reference, layout, is_by_target)
        theirs = _logprobs(actual, layout, is_by_target)
    except _OtherTokens as error:
        return Unpacked(reference, actual, mask, str(error))
    return Unpacked(ours, theirs, mask)
