"""The checks that look inside a tensor: for a hole of zeros, a magnitude that no weight has, and dead factors."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from .._base.dtypes import BITS
from .._diff.ties import may_be_tied
from .problem import Problem
from .roles import BOUND, COMPUTED_TABLE, LORA, MASK, MOMENT, is_one_magnitude, is_zero
from .values import CountedTensor, Inventory

#: A row has at least this many elements. A convolution's last axes count together.
_LEAST_ROW = 64
#: So many elements next to a row of zeros may be zero by chance.
_BY_CHANCE = 12
#: Where more of the other values than this are zero, runs of them prove nothing.
_SPARSE = 0.2


def _row_length(shape: tuple[int, ...]) -> int:
    lengths = [math.prod(shape[axis:]) for axis in range(1, len(shape))]
    return min((each for each in lengths if each >= _LEAST_ROW), default=lengths[0])


def _zero_runs(entry: CountedTensor) -> list[tuple[int, int]]:
    """As elements. Pieces that were read apart have runs that meet."""
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(entry.survey.zero_runs):
        joined.append((joined.pop()[0] if joined and joined[-1][1] == start else start, stop))
    width = BITS[entry.dtype] // 8
    return [(-(-start // width), stop // width) for start, stop in joined if stop - start >= 4096]


def _may_have_idle_rows(name: str) -> bool:
    return bool(may_be_tied(name) or "embed" in name or MOMENT.search(name) or LORA.fullmatch(name))


def check_holes(inventory: Inventory) -> Iterator[Problem]:
    """Pruning, padding and a lack of gradients leave whole rows at zero. A lost write knows nothing of rows."""
    for entry in inventory.entries:
        if not (entry.survey.zero_runs and entry.is_matrix) or entry.is_unsaved or is_one_magnitude(entry):
            continue
        row, runs = _row_length(entry.shape), _zero_runs(entry)
        inside = sum(stop - start for start, stop in runs)
        outside = entry.elements - inside
        if entry.survey.zeros - inside > _SPARSE * outside or outside < _LEAST_ROW * len(runs):
            continue
        is_learnt = entry.name.endswith("weight") or ".experts." in entry.name
        needs_its_rows = is_learnt and len(entry.shape) == 2 and not _may_have_idle_rows(entry.name)
        for start, stop in runs:
            ragged = [
                min(-start % row, start % row + 1) > _BY_CHANCE,
                min(stop % row, -stop % row + 1) > _BY_CHANCE,
            ]
            # Pruned columns leave a run within each row, so a short one counts only among few.
            if (any(ragged) and stop - start > row) or (
                all(ragged) and 4 * len(runs) * row <= entry.elements
            ):
                width = BITS[entry.dtype] // 8
                detail = f"in its bytes {start * width:,} to {stop * width - 1:,}, as where a write was lost"
                yield Problem("zeros", entry.name, detail=detail, is_note=not is_learnt)
                break
            if needs_its_rows and 2 * (stop - start) >= entry.elements:
                detail = "in half of its rows or more, as when only some ranks saved theirs"
                yield Problem("zeros", entry.name, detail=detail, is_note=True)
                break


#: The largest weights of real models are in the thousands.
_HUGE = 1e9
#: A smaller one counts if it is above the first of these, and the second times the root mean square of the rest.
_LARGE, _OUTLYING = 1e3, 1e4


def check_magnitudes(inventory: Inventory) -> Iterator[Problem]:
    for entry in inventory.entries:
        largest, norm = entry.survey.largest, entry.survey.norm
        if largest <= _LARGE or not entry.is_floating or MASK.search(entry.name) or BOUND.search(entry.name):
            continue
        is_weight = entry.name.endswith(("weight", "bias")) and not entry.is_unsaved
        is_matrix = entry.is_matrix and not (entry.is_unsaved or is_one_magnitude(entry))
        if largest > _HUGE and (is_weight or is_matrix or COMPUTED_TABLE.search(entry.name)):
            detail = f"up to {largest:.2g}, as from a flipped bit or from memory that was never filled"
            yield Problem(
                "huge", entry.name, detail=detail, is_note=not (is_weight or entry.name.endswith("freq"))
            )
        elif (
            is_weight
            and is_matrix
            and largest > _OUTLYING * math.sqrt(max(norm - largest, 0) * (norm + largest) / entry.finite)
        ):
            yield Problem(
                "huge", entry.name, detail="one value dwarfs all others, as from a flipped bit", is_note=True
            )


_SCALE = re.compile(r"(.*\.)?(weight_scale(_inv|_2)?|weight_global_scale|scales|absmax|SCB)")
_NORM = re.compile(r"(?i)(.*(?:norm|ln_)[^.]*\.)(weight|gamma)")
_ROTARY = re.compile(r"(inv_freq|cos_cached?|cos_sin_cache|freqs_cis)$")


#: These models multiply by 1 plus a norm's weight, or start their norms at zero.
_NORMS_START_AT_ZERO = re.compile("gemma|qwen3_(next|5)|nemotron|swin")


def _zero_share(entry: CountedTensor) -> float:
    return entry.survey.zeros / entry.elements


def _has_plain_norms(inventory: Inventory) -> bool:
    config = inventory.source.side_files.get("config.json")
    kind = (config.keys or {}).get("model_type") if config else None
    return bool(kind and kind.text and not _NORMS_START_AT_ZERO.search(kind.text))


def check_factors(inventory: Inventory) -> Iterator[Problem]:
    """The small tensors that multiply others, so that their zeros erase those."""
    by_name = {entry.name: entry for entry in inventory.entries if entry.elements}
    for name, entry in by_name.items():
        if _ROTARY.search(name) and is_zero(entry):
            yield Problem("zeros", name, detail="so the model can't tell positions apart")
        elif entry.survey.zeros and (scale := _SCALE.fullmatch(name)):
            names = (f"{scale[1] or ''}{each}" for each in ("weight", "qweight", "weight_packed"))
            for codes in filter(None, map(by_name.get, names)):
                if is_zero(entry) and not is_zero(codes):
                    yield Problem("zeros", name, detail="so the weight that it scales is zero")
                elif codes.dtype.startswith(("F8", "I8")) and _zero_share(entry) > _zero_share(codes) + 0.01:
                    yield Problem("zeros", name, detail="in part, over codes that are not zero", is_note=True)
    # A batch norm may start at zero, and some models start most of their norms so, or add 1 to each.
    found = (_NORM.fullmatch(name) for name, entry in by_name.items() if not entry.is_matrix)
    norms = [each[0] for each in found if each and f"{each[1]}running_var" not in by_name]
    zeroed = [name for name in norms if is_zero(by_name[name])]
    if len(zeroed) == 1 or 2 * len(zeroed) < len(norms) or (zeroed and _has_plain_norms(inventory)):
        for name in zeroed:
            yield Problem(
                "zeros", name, detail="so nothing passes this norm, unless the model adds 1", is_note=True
            )
