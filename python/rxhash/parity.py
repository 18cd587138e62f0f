"""How far two sets of outputs are apart. The statistics are computed in float64."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ._base.json_digest import json_digest
from ._base.tracebacks import without_our_frames
from ._errors import FormatError, MismatchError, RxhashError
from ._parity.alignment import AlignedBatches, read_aligned, read_mask, read_sides
from ._parity.replies import read_objects
from ._parity.statistics import AverageBounds, describe_failure, error_report
from ._parity.tinker import forward_logprobs, unpack
from ._tensor.numbers import Array

__all__ = ["assert_parity", "importance_sampling", "output_fingerprint", "parity_errors"]


def _read(
    reference: object, actual: object, mask: object, for_other_tokens: type[RxhashError]
) -> AlignedBatches:
    reference, actual, mask, other_tokens = unpack(reference, actual, mask)
    if other_tokens:
        raise for_other_tokens(other_tokens)
    used = None if mask is None else read_mask(mask)
    reference, actual, other_tokens = read_objects(reference, actual, used.kept if used else None)
    if other_tokens:
        raise for_other_tokens(other_tokens)
    return read_sides(reference, actual, used)


def parity_errors(reference: object, actual: object, *, mask: object = None) -> dict[str, Any]:
    """Statistics of `actual - reference`, as strict JSON values.

    Each side is a list, an array, a tensor, Tinker's `TensorData`, or a ragged batch of those.
    It may also be an OpenAI-style or SGLang reply, Tinker's `Datum`, the result of one of Tinker's calls,
    or a list of them. Sides whose tokens differ are an error.
    The statistics cover the positions where both sides are finite. `nonfinite` lists the flat
    indices where they disagree about NaN or infinity.

    For logprobs, give the sampler's as `reference`. `kl` then estimates KL(reference || actual), and
    `ratio` has quantiles of `exp(actual - reference)`.

    Args:
        mask: 1 or True for each position that counts, and 0 or False for the rest, whose values are
            ignored. It has the shape of one side. The other side may hold just the values that count.
            Tinker's datums serve as a mask too.
    """
    return error_report(_read(reference, actual, mask, FormatError))


@without_our_frames
def assert_parity(
    reference: object,
    actual: object,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    mask: object = None,
    max_kl: float | None = None,
    max_mean: float | None = None,
) -> None:
    """Raise `MismatchError` unless `|actual - reference| <= atol + rtol * |reference|` everywhere.

    Integers and booleans, such as token ids and masks, must be equal whatever the tolerances.
    A NaN never passes, even against another NaN. An infinity passes only against its equal.
    With a `mask`, as in `parity_errors`, only the positions that it keeps are judged.
    Two replies must also have the same tokens there.

    Args:
        max_kl: The most that the KL estimate `k3` may be.
        max_mean: The most that the mean absolute error may be. With either bound, single values are
            bounded only if `atol` or `rtol` is above 0, and sides that are shifted against each other fail.
    """
    pair = _read(reference, actual, mask, MismatchError)
    failure = describe_failure(pair, atol, rtol, averages=AverageBounds(max_kl, max_mean))
    if failure:
        raise MismatchError("\n".join(failure))


def output_fingerprint(values: object) -> str:
    """`json_digest` of the values as a flat list of floats, with `canonical=False`."""
    return json_digest(read_aligned(values=forward_logprobs(values))[0].values.tolist(), canonical=False)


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
