"""Measures how far two batches are apart, in float64, and judges that against tolerances."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import numpy as np

from .._base.offsets import LEAST_EVIDENCE, OFFSETS, REACH
from .._base.parsing import JsonObject
from .._base.text import counted
from .._errors import FormatError
from .._tensor.numbers import Array
from . import batches
from .alignment import LARGEST, AlignedBatches, PairChunk, is_within, read_sides, stored_alike, subtract
from .places import describe_places

# Exact quantiles of more numbers than should be in memory at once.

#: Up to this many numbers are simply put in one array.
FEW = 1 << 19
_DIGIT = 16

#: Gives the same chunks of float64 at each call. None of the numbers is negative or NaN.
Chunks: TypeAlias = Callable[[], Iterable[Array]]


def _at_ranks(chunks: Chunks, ranks: Sequence[int]) -> Array:
    """The numbers that sorting would put at these indices.

    Such numbers sort as their bits do, so each pass finds 16 more bits of each by counting.
    """
    prefixes, within = [0] * len(ranks), list(ranks)
    for shift in range(64 - _DIGIT, -1, -_DIGIT):
        counts = {prefix: np.zeros(1 << _DIGIT, np.int64) for prefix in prefixes}
        for chunk in chunks():
            bits = chunk.view(np.int64) >> shift
            known = bits >> _DIGIT
            for prefix, tally in counts.items():
                found = np.bincount(bits[known == prefix] - (prefix << _DIGIT))
                tally[: len(found)] += found
        for at, prefix in enumerate(prefixes):
            digit = int(np.searchsorted(counts[prefix].cumsum(), within[at], "right"))
            within[at] -= int(counts[prefix][:digit].sum())
            prefixes[at] = prefix << _DIGIT | digit
    return np.array(prefixes, np.uint64).view(np.float64)


def quantiles(chunks: Chunks, count: int, levels: Sequence[float]) -> list[float]:
    """What `np.quantile` gives for all `count` numbers."""
    if count <= FEW:
        return list(map(float, np.quantile(np.concatenate(list(chunks())), levels, overwrite_input=True)))
    places = [(count - 1) * level for level in levels]
    ranks = [min(int(place) + step, count - 1) for place in places for step in (0, 1)]
    neighbours = _at_ranks(chunks, ranks).reshape(-1, 2)
    return [float(np.quantile(pair, place % 1)) for pair, place in zip(neighbours, places, strict=True)]


# Finds the rows of a batch that are furthest apart.

HOW_MANY = 5
_TOTALS = np.dtype([("row", "i8"), ("count", "i8"), ("absolute", "f8"), ("signed", "f8"), ("most", "f8")])


def _row_totals(pair: AlignedBatches, unit: float) -> Iterator[Array]:
    """The totals of whole rows, in order. A chunk's last row is held back, since it may go on."""
    held = np.zeros(0, _TOTALS)
    for chunk in pair.finite_chunks():
        rows, signed = pair.rows_of(chunk.indices), chunk.difference / unit
        starts = np.flatnonzero(np.diff(rows, prepend=-1))
        totals = np.empty(len(starts), _TOTALS)
        totals["row"], totals["count"] = rows[starts], np.diff(starts, append=len(rows))
        totals["absolute"] = np.add.reduceat(np.abs(signed), starts)
        totals["signed"] = np.add.reduceat(signed, starts)
        totals["most"] = np.maximum.reduceat(np.abs(chunk.difference), starts)
        if len(held) and held["row"][0] == rows[0]:
            for name in ("count", "absolute", "signed"):
                totals[name][0] += held[name][0]
            totals["most"][0] = max(totals["most"][0], held["most"][0])
        else:
            yield held
        yield totals[:-1]
        held = totals[-1:].copy()
    yield held


def worst_sequences(pair: AlignedBatches, largest: float) -> list[JsonObject]:
    """The rows with the largest mean absolute error. Sums are in units of `largest`, so none overflows."""
    worst = np.zeros(0, _TOTALS)
    for totals in _row_totals(pair, largest) if largest else ():
        worst = np.concatenate([worst, totals[totals["most"] > 0]])
        worst = worst[np.argsort(-worst["absolute"] / worst["count"], kind="stable")[:HOW_MANY]]
    return [
        {
            "row": row,
            "count": count,
            "mean_abs": largest * (absolute / count),
            "mean_signed": largest * (signed / count),
            "max_abs": most,
        }
        for row, count, absolute, signed, most in worst.tolist()
    ]


# Finds that one side is the other, moved along its rows by a few positions.


def _find_shift(pair: AlignedBatches, atol: float = 0.0, rtol: float = 0.0) -> int | None:
    """The one `k` for which `actual[i + k]` matches `reference[i]` wherever both count and share a row.

    Constant data matches at any offset, so the evidence is the values that the shift brings together
    and that both fail where they stand. Repeating data matches at several offsets, and gets no answer.
    """
    if pair.rounded:
        return None  # Equality in float64 would prove nothing.
    offsets, overlap, evidence = list(OFFSETS), Counter[int](), Counter[int]()
    for start in range(0, len(pair.reference.column), batches.CHUNK):
        stop = start + batches.CHUNK + REACH
        ours, theirs = (side.column.read(start, stop) for side in (pair.reference, pair.actual))
        indices = np.arange(start, start + len(ours))
        rows = pair.rows_of(indices)
        kept = np.ones(len(ours), bool) if pair.kept is None else pair.kept[start:stop]
        fails = ~pair.allows(PairChunk(indices, ours, theirs, subtract(ours, theirs)), atol, rtol)
        for offset in offsets.copy():
            size = max(min(batches.CHUNK, len(ours) - abs(offset)), 0)
            early, late = slice(size), slice(abs(offset), abs(offset) + size)
            here, there = (early, late) if offset > 0 else (late, early)
            counts = kept[here] & kept[there] & (rows[here] == rows[there])
            shifted = PairChunk(indices[here], ours[here], theirs[there], subtract(ours[here], theirs[there]))
            if (counts & ~pair.allows(shifted, atol, rtol)).any():
                offsets.remove(offset)
            overlap[offset] += int(np.count_nonzero(counts))
            evidence[offset] += int(np.count_nonzero(counts & fails[here] & fails[there]))
        if not offsets:
            return None
    found = [offset for offset in offsets if 2 * overlap[offset] >= pair.count]
    return found[0] if len(found) == 1 and evidence[found[0]] >= LEAST_EVIDENCE else None


#: A shift fits noisy values if it makes their errors this many times smaller, over this many values.
_BETTER_BY = 4
_LEAST_OVERLAP = 16


def _find_noisy_shift(pair: AlignedBatches) -> int | None:
    """The `k` for which `actual[i + k]` is far closer to `reference[i]` than `actual[i]` is.

    A confident model's logprobs are nearly all 0, so even shifted ones can be close on average. As for an
    exact shift, a pair of positions is evidence only as far as both are off where they stand.
    """
    standing = dict.fromkeys(OFFSETS, 0.0)
    moved = dict.fromkeys(OFFSETS, 0.0)
    overlap = Counter[int]()
    evidence = Counter[int]()
    for chunk in pair.finite_chunks():
        rows = pair.rows_of(chunk.indices)
        error = np.abs(chunk.difference)
        for offset in OFFSETS:
            early = slice(-abs(offset))
            late = slice(abs(offset), None)
            here, there = (early, late) if offset > 0 else (late, early)
            counts = (chunk.indices[there] - chunk.indices[here] == offset) & (rows[here] == rows[there])
            before = np.minimum(error[here], error[there])[counts]
            with np.errstate(over="ignore"):
                after = np.abs(chunk.theirs[there] - chunk.ours[here])[counts]
                standing[offset] += float(before.sum())
                moved[offset] += float(after.sum())
            overlap[offset] += len(after)
            evidence[offset] += int(np.count_nonzero(after < before / _BETTER_BY))
    found = []
    for offset in OFFSETS:
        is_enough = overlap[offset] >= max(pair.count / 2, _LEAST_OVERLAP)
        if is_enough and evidence[offset] >= LEAST_EVIDENCE and moved[offset] < standing[offset] / _BETTER_BY:
            found.append(offset)
    return min(found, key=moved.__getitem__, default=None)


_QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "p99.9": 0.999}
_RATIO_QUANTILES = {"p1": 0.01, "p50": 0.5, "p99": 0.99}
_OF_ERRORS = ("max_abs", "mean_abs", "rms", "max_rel", "rel_l2", "cosine", "worst_index", "quantiles")
_STATISTICS = (*_OF_ERRORS, "mean_signed", "kl", "ratio")


def _finite(value: float) -> float:
    return min(float(value), LARGEST)


class _Extremes:
    """What a first pass finds. From `count` on, it covers the positions where both sides are finite."""

    def __init__(self, pair: AlignedBatches) -> None:
        self.same_bits, self.nonfinite = True, list[int]()
        self.first_index: int | None = None
        self.count, self.worst_index = 0, 0
        self.error, self.relative, self.ours, self.theirs = -1.0, 0.0, 0.0, 0.0
        self.lowest, self.highest = math.inf, -math.inf
        for chunk in pair.chunks():
            self._add(chunk)

    def _add(self, chunk: PairChunk) -> None:
        indices, ours, theirs, difference = chunk
        self.same_bits = self.same_bits and ours.tobytes() == theirs.tobytes()
        differs = (difference != 0) & ~(np.isnan(ours) & np.isnan(theirs))
        if self.first_index is None and differs.any():
            self.first_index = int(indices[differs.argmax()])
        self.nonfinite += indices[differs & ~(np.isfinite(ours) & np.isfinite(theirs))].tolist()
        kept = chunk.finite()
        if not len(error := np.abs(kept.difference)):
            return
        self.count += len(error)
        if (largest := float(error.max())) > self.error:
            self.error, self.worst_index = largest, int(kept.indices[error.argmax()])
        left, right = np.abs(kept.ours), np.abs(kept.theirs)
        base = np.where(left != 0, left, np.where(right != 0, right, 1))
        self.relative = max(self.relative, float((error / base).max()))
        self.ours, self.theirs = max(self.ours, float(left.max())), max(self.theirs, float(right.max()))
        self.lowest = min(self.lowest, float(kept.difference.min()))
        self.highest = max(self.highest, float(kept.difference.max()))


def _sums(chunk: PairChunk, most: _Extremes) -> tuple[float, ...]:
    # Each is divided by its largest magnitude, so that the squares can't overflow or vanish.
    signed = chunk.difference / (most.error or 1.0)
    left, right = chunk.ours / (most.ours or 1.0), chunk.theirs / (most.theirs or 1.0)
    sums = (np.abs(signed).sum(), signed.sum(), left @ right, signed @ signed, left @ left, right @ right)
    return tuple(map(float, sums))


def _k3_share(log_ratio: Array, count: int) -> float:
    """What these tokens add to the mean of `exp(log_ratio) - 1 - log_ratio`."""
    # Near 0 the subtraction would cancel every digit, so the series stands in for it.
    series = log_ratio * log_ratio * (1 / 2 + log_ratio * (1 / 6 + log_ratio / 24))
    terms = np.where(np.abs(log_ratio) < 1e-4, series, np.expm1(log_ratio) - log_ratio)
    return float((terms / count).sum())


def _ratio_quantiles(pair: AlignedBatches, most: _Extremes) -> dict[str, float]:
    levels = quantiles(
        lambda: (np.minimum(np.exp(chunk.difference), LARGEST) for chunk in pair.finite_chunks()),
        most.count,
        [*_RATIO_QUANTILES.values()],
    )
    named = dict(zip(_RATIO_QUANTILES, levels, strict=True))
    return {"min": _finite(np.exp(most.lowest)), **named, "max": _finite(np.exp(most.highest))}


def _statistics(pair: AlignedBatches, most: _Extremes) -> JsonObject:
    largest, scale, count = most.error, most.ours, most.count
    sums, k3 = [], 0.0
    for chunk in pair.finite_chunks():
        sums.append(_sums(chunk, most))
        k3 += _k3_share(chunk.difference, count)
    total, signed, product, *squares = map(math.fsum, zip(*sums, strict=True))
    error_norm, left_norm, right_norm = map(math.sqrt, squares)
    cosine = float(np.clip(product / (left_norm * right_norm), -1, 1)) if left_norm and right_norm else None
    if largest:
        ratio = _ratio_quantiles(pair, most)
        levels = quantiles(
            lambda: (np.abs(chunk.difference) for chunk in pair.finite_chunks()),
            count,
            [*_QUANTILES.values()],
        )
    else:
        ratio, levels = dict.fromkeys(("min", *_RATIO_QUANTILES, "max"), 1.0), [0.0] * len(_QUANTILES)
    mean, rms = largest * (signed / count), _finite(largest * (error_norm / math.sqrt(count)))
    return {
        "max_abs": largest,
        "mean_abs": largest * (total / count),
        "rms": rms,
        "max_rel": _finite(most.relative),
        "rel_l2": _finite(largest / scale * error_norm / left_norm) if scale else None if largest else 0.0,
        "cosine": 1.0 if cosine and not largest else cosine,
        "worst_index": most.worst_index,
        "quantiles": dict(zip(_QUANTILES, levels, strict=True)),
        "mean_signed": mean,
        "kl": {"k1": 0.0 - mean, "k2": _finite(rms / 2 * rms), "k3": _finite(k3)},
        "ratio": ratio,
    }


def error_report(pair: AlignedBatches, atol: float = 0.0, rtol: float = 0.0) -> JsonObject:
    """The result of `parity_errors`. The tolerances say only how closely a shift must fit."""
    reference, actual = pair.reference, pair.actual
    with np.errstate(all="ignore"):
        most = _Extremes(pair)
        statistics = _statistics(pair, most) if most.count else dict.fromkeys(_STATISTICS)
        sequences = worst_sequences(pair, most.error) if most.count else []
    same_bits = most.same_bits and all(reference.exact.get(at) == actual.exact.get(at) for at in pair.rounded)
    return {
        "count": pair.count,
        "bitwise_equal": same_bits and stored_alike(reference, actual),
        **statistics,
        "worst_position": pair.layout.position(most.worst_index) if most.count else None,
        "nonfinite": most.nonfinite,
        "masked": len(reference.column) - pair.count,
        "first_index": most.first_index,
        "shift": None if most.first_index is None else _find_shift(pair, atol, rtol),
        "worst_sequences": sequences,
    }


# Judges two batches against tolerances, and words what sets them apart.

#: A signed mean is called a bias from this many standard errors on, given this many values.
_BIAS_ERRORS, _BIAS_COUNT = 4, 30
_SHOWN_ROWS = 3


def check_tolerances(atol: float, rtol: float) -> None:
    if not (0 <= atol < math.inf and 0 <= rtol < math.inf):
        raise FormatError(f"The tolerances are atol={atol} and rtol={rtol}. Give finite numbers, 0 or more.")


def _are_ids(pair: AlignedBatches) -> bool:
    sides = (side for chunk in pair.chunks() for side in (chunk.ours, chunk.theirs))
    return all((np.isfinite(side) & (side >= 0) & (side == np.floor(side))).all() for side in sides)


def _may_be_logprobs(pair: AlignedBatches) -> bool:
    return all(max(chunk.ours.max(), chunk.theirs.max()) <= 0 for chunk in pair.finite_chunks())


def _at(pair: AlignedBatches, index: int, are_ids: bool) -> str:
    """An index and both values there, with every digit if float64 would round either."""
    values = [batch.value(index) for batch in (pair.reference, pair.actual)]
    is_exact = (are_ids or index in pair.rounded) and all(map(math.isfinite, values))
    ours, theirs = (str(Fraction(value) if is_exact else value) for value in values)
    position = f", at {pair.layout.position(index)}" if len(pair.layout.rows) > 1 else ""
    return f"index {index}: {ours} against {theirs}{position}"


def _figures(figures: Mapping[str, float], digits: int = 3) -> str:
    return ", ".join(f"{name} {value:.{digits}g}" for name, value in figures.items())


def _finite_count(pair: AlignedBatches) -> int:
    return sum(len(chunk.indices) for chunk in pair.finite_chunks())


def _signed_mean(errors: JsonObject, count: int) -> str:
    mean = errors["mean_signed"]
    # The mean is compared with its standard error, squared and arranged so that nothing is divided by 0.
    share = (mean / (errors["rms"] or math.inf)) ** 2
    is_bias = count >= _BIAS_COUNT and share * (count - 1) >= _BIAS_ERRORS**2 * (1 - share)
    bias = f" That is a bias: actual is {'higher' if mean > 0 else 'lower'} on average." if is_bias else ""
    return f"Signed mean of actual - reference: {mean:+.3g}.{bias}"


def describe_drift(pair: AlignedBatches, errors: JsonObject) -> list[str]:
    """Lines on the direction of the errors, and on what they mean if the values can be logprobs."""
    if not errors["max_abs"]:
        return []
    lines = [_signed_mean(errors, _finite_count(pair))]
    if _may_be_logprobs(pair):
        lines.append(f"As logprobs, KL(reference || actual): {_figures(errors['kl'])}")
        lines.append(f"Importance ratio: {_figures(errors['ratio'], 4)}")
    return lines


class AverageBounds(NamedTuple):
    """Bounds on all the values together. Neither figure lets errors of opposite signs cancel."""

    max_kl: float | None = None
    max_mean: float | None = None

    @property
    def are_given(self) -> bool:
        return self.max_kl is not None or self.max_mean is not None

    def check(self) -> None:
        for name, bound in self._asdict().items():
            if bound is not None and not 0 <= bound < math.inf:
                raise FormatError(f"The bound is {name}={bound}. Give a finite number, 0 or more.")


NO_AVERAGES = AverageBounds()


def _describe_averages(pair: AlignedBatches, bounds: AverageBounds, errors: JsonObject) -> list[str]:
    if not errors["max_abs"]:
        return []
    lines = []
    kl = errors["kl"]["k3"]
    if bounds.max_kl is not None and kl > bounds.max_kl:
        lines.append(f"The KL (k3) is {kl:.3g}, which is more than max_kl={bounds.max_kl:g}.")
    mean = errors["mean_abs"]
    if bounds.max_mean is not None and mean > bounds.max_mean:
        lines.append(
            f"The mean absolute error is {mean:.3g}, which is more than max_mean={bounds.max_mean:g}."
        )
    shift = None if errors["shift"] else _find_noisy_shift(pair)
    if shift:
        lines.append(f"The values fit far better at an offset of {shift}: {_shifted(shift)}.")
    return lines


def _shifted(shift: int) -> str:
    return f"actual[i {'+' if shift > 0 else '-'} {abs(shift)}] against reference[i]"


def _describe_values(pair: AlignedBatches, atol: float, rtol: float) -> list[str]:
    """Lines on the single values that fail. With an `atol` of `LARGEST`, no finite float does."""
    count = 0
    firsts = []
    indices = []
    largest = []
    has_close_integers = False
    for chunk in pair.chunks():
        failed = chunk.where(~pair.allows(chunk, atol, rtol))
        error = np.abs(failed.difference)
        if len(error):
            has_close_integers |= bool(is_within(failed, atol, rtol).any())
            count += len(error)
            firsts.append(int(failed.indices[0]))
            indices.append(int(failed.indices[error.argmax()]))
            largest.append(error.max())
    if not count:
        return []
    worst = indices[int(np.argmax(largest))]  # The first NaN is the worst.
    are_ids = _are_ids(pair)
    by_how_much = f" by more than atol={atol:g}, rtol={rtol:g}"
    if has_close_integers:
        by_how_much = ", as no tolerance applies to token ids, masks or other integers"
    elif atol == LARGEST:
        by_how_much = " by a NaN or an infinity"
    lines = [
        f"{count:,} of {pair.count:,} values differ{by_how_much}. The worst is at {_at(pair, worst, are_ids)}."
    ]
    if are_ids or firsts[0] != worst:
        lines.append(f"The first that differs is at {_at(pair, firsts[0], are_ids)}.")
    return lines


def describe_failure(
    pair: AlignedBatches,
    atol: float,
    rtol: float,
    errors: JsonObject | None = None,
    averages: AverageBounds = NO_AVERAGES,
) -> list[str]:
    """Lines on what is further apart than the tolerances and the bounds allow, if anything is.

    `errors` is the pair's `error_report` under these tolerances, if the caller has it already.
    """
    check_tolerances(atol, rtol)
    averages.check()
    only_averages = averages.are_given and not atol and not rtol
    lines = _describe_values(pair, LARGEST if only_averages else atol, rtol)
    if not lines and not averages.are_given:
        return []
    errors = errors or error_report(pair, atol, rtol)
    if averages.are_given:
        lines += _describe_averages(pair, averages, errors)
    shift = errors["shift"]
    if shift:
        lines.append(f"Every value that overlaps matches at an offset of {shift}: {_shifted(shift)}.")
    if not lines:
        return []
    if not shift:
        lines += describe_places(pair, (errors["max_abs"] or 0) / 4 if only_averages else atol, rtol)
    if errors["quantiles"]:
        figures = {"max": errors["max_abs"], "mean": errors["mean_abs"], **errors["quantiles"]}
        if left_out := pair.count - _finite_count(pair):
            lines.append(f"The figures below leave out {counted(left_out, 'position')} with NaN or infinity.")
        lines.append(f"Absolute error: {_figures(figures)}")
    if not shift and not _are_ids(pair):
        lines += describe_drift(pair, errors)
        if len(pair.layout.rows) > 1 and (rows := errors["worst_sequences"][:_SHOWN_ROWS]):
            listed = ", ".join(f"row {each['row']} ({each['mean_abs']:.3g})" for each in rows)
            lines.append(f"Worst sequences, by mean absolute error: {listed}")
    return lines


def describe_mismatch(reference: object, actual: object, atol: float, rtol: float) -> list[str]:
    """`describe_failure` for two sides that are yet to be read."""
    return describe_failure(read_sides(reference, actual), atol, rtol)
