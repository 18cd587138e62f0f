"""How far two sets of outputs are apart. The statistics are computed in float64."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ._base.json_digest import json_digest
from ._base.tracebacks import without_our_frames
from ._errors import FormatError, MismatchError
from ._parity.alignment import read_aligned, read_mask, read_sides
from ._parity.replies import read_objects
from ._parity.statistics import describe_failure, error_report
from ._tensor.numbers import Array

__all__ = ["assert_parity", "importance_sampling", "output_fingerprint", "parity_errors"]


def parity_errors(reference: object, actual: object, *, mask: object = None) -> dict[str, Any]:
    """Statistics of `actual - reference`, as strict JSON values.

    Each side is a list, an array, a tensor, Tinker's `TensorData`, or a ragged batch of those.
    It may also be an OpenAI-style or SGLang reply, or a list of them. Replies whose tokens differ are an error.
    The statistics cover the positions where both sides are finite. `nonfinite` lists the flat
    indices where they disagree about NaN or infinity.

    For logprobs, give the sampler's as `reference`. `kl` then estimates KL(reference || actual), and
    `ratio` has quantiles of `exp(actual - reference)`.

    Args:
        mask: 1 or True for each position that counts, and 0 or False for the rest, whose values are
            ignored. It has the shape of one side. The other side may hold just the values that count.
    """
    used = None if mask is None else read_mask(mask)
    reference, actual, other_tokens = read_objects(reference, actual, used.kept if used else None)
    if other_tokens:
        raise FormatError(other_tokens)
    return error_report(read_sides(reference, actual, used))


@without_our_frames
def assert_parity(
    reference: object, actual: object, *, atol: float = 0.0, rtol: float = 0.0, mask: object = None
) -> None:
    """Raise `MismatchError` unless `|actual - reference| <= atol + rtol * |reference|` everywhere.

    Integers and booleans, such as token ids and masks, must be equal whatever the tolerances.
    A NaN never passes, even against another NaN. An infinity passes only against its equal.
    With a `mask`, as in `parity_errors`, only the positions that it keeps are judged.
    Two replies must also have the same tokens there.
    """
    used = None if mask is None else read_mask(mask)
    reference, actual, other_tokens = read_objects(reference, actual, used.kept if used else None)
    if other_tokens:
        raise MismatchError(other_tokens)
    failure = describe_failure(read_sides(reference, actual, used), atol, rtol)
    if failure:
        raise MismatchError("\n".join(failure))


def output_fingerprint(values: object) -> str:
    """`json_digest` of the values as a flat list of floats, with `canonical=False`."""
    return json_digest(read_aligned(values=values)[0].values.tolist(), canonical=False)


def importance_sampling(new: object, old: object, advantages: object) -> tuple[float, Array | list[Array]]:
    """The importance-sampling loss, and its gradient by `new`.

    For each token, `g = -exp(new - old) * advantage`. The loss is the sum of `g` with no divisor,
    and `g` is the gradient. It has the shape of `new`: an array, or a list of them if that is ragged.
    """
    logprobs, sampled, weights = read_aligned(new=new, old=old, advantages=advantages)
    with np.errstate(all="ignore"):
        gradient = -np.exp(logprobs.values - sampled.values) * weights.values
        loss = math.fsum(gradient) if np.isfinite(np.abs(gradient).sum()) else float(gradient.sum())
    return loss, logprobs.like_input(gradient)
