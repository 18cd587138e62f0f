"""Shows a whole model at a glance: how far a fine-tune moved it, and in which layers the damage lies."""

from __future__ import annotations

import bisect
import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..._base.text import counted, shortened
from ..findings import HEALTHY_CAUSES, Difference
from ..fine_tune import has_moved, is_fine_tune
from ..summary import Movement, Summary
from .wording import MARKS, fold, template

# A fine-tune at a glance: new NaNs, the overall change, and the tensors that moved most and not at all.

MAX_MOVED, MAX_PATTERNS = 4, 3


def new_not_finite(finding: Difference) -> int:
    return int(finding.values["new_nan"] + finding.values["new_inf"]) if finding.values else 0


def relative_change(finding: Difference) -> float:
    """The relative L2 error of a measured finding. It is infinite for a tensor that was all zeros."""
    relative = (finding.values or {}).get("rel_l2")
    return math.inf if relative is None else float(relative)


class Shades:
    """Divides the range of some findings' relative changes into steps of equal ratio."""

    def __init__(self, findings: Sequence[Difference], count: int) -> None:
        sizes = [size for each in findings if 0 < (size := relative_change(each)) < math.inf] or [1.0]
        least, most = math.log(min(sizes)), math.log(max(sizes))
        #: The largest change of each shade. Bounds that would print alike are kept only once.
        self.bounds = sorted(
            {float(f"{math.exp(least + (most - least) * step / count):.2g}") for step in range(1, count + 1)}
        )
        self._count = count

    def levels(self) -> list[tuple[int, float]]:
        """Each shade that is in use, with its bound. The largest change always has the darkest shade."""
        return list(enumerate(self.bounds, self._count - len(self.bounds)))

    def level(self, finding: Difference) -> int:
        step = min(bisect.bisect_left(self.bounds, relative_change(finding)), len(self.bounds) - 1)
        return self._count - len(self.bounds) + step


def movement_of(summary: Summary) -> Movement | None:
    """How the model moved as a whole, if the report should lead with that."""
    return summary.context.movement if is_fine_tune(summary.differences, summary.compared) else None


def _patterns(names: Sequence[str]) -> str:
    groups: dict[tuple[str, ...], list[str]] = {}
    for name in names:
        groups.setdefault(template(name).text, []).append(name)
    shown = sorted(groups.values(), key=len, reverse=True)[:MAX_PATTERNS]
    rest = len(names) - sum(map(len, shown))
    return ", ".join(map(fold, shown)) + (f" and {rest:,} more" if rest else "")


def _unmoved(summary: Summary, unmoved: Sequence[str]) -> str:
    """Names a layer of which nothing moved as one item, since that is how models are frozen."""
    if not unmoved:
        return "none"

    def layer(name: str) -> str | None:
        text, numbers = template(name)
        return f"{text[0]}{numbers[0]}.*" if numbers and text[1].startswith(".") else None

    still = set(unmoved)
    touched = {None, *(layer(name) for name in summary.context.names if name not in still)}
    items = dict.fromkeys(name if (whole := layer(name)) in touched else str(whole) for name in unmoved)
    return f"{counted(len(unmoved), 'tensor')}: {_patterns(list(items))}"


def _not_finite(findings: Sequence[Difference]) -> list[tuple[str, str]]:
    lines = []
    for key, word in (("new_nan", "new NaN"), ("new_inf", "new inf")):
        if counts := {each.name: each.values[key] for each in findings if each.values and each.values[key]}:
            amount = f"{counted(sum(counts.values()), 'value')} in {counted(len(counts), 'tensor')}"
            lines.append((word, f"{amount}: {_patterns(list(counts))}"))
    return lines


def _overall(movement: Movement, compared: int) -> str:
    relative = movement.error_norm / movement.norm if movement.norm else math.inf
    size = f"relative L2 {relative:.3g}" if movement.norm else f"L2 {movement.error_norm:.3g} from all zeros"
    share = "all" if movement.summed == compared else f"{movement.summed:,} of"
    return f"{size} over {share} {counted(compared, 'tensor')}"


def glance_lines(summary: Summary, movement: Movement) -> list[str]:
    lines = _not_finite(summary.differences)
    note = ", without NaN and infinity" if lines else "; no new NaN or infinity"
    # Nothing is known about the values of a tensor that could not be measured.
    is_known = lines or all(each.values for each in summary.differences if each.kind == "changed")
    overall = _overall(movement, summary.compared) + (note if is_known else "")
    # A model that has turned to NaN has no error left to measure, which must not read as no change.
    lines.append(
        ("overall", "unknown: no finite value moved" if lines and not movement.error_norm else overall)
    )
    moved = (each for each in summary.differences if has_moved(each))
    measured = (each for each in moved if relative_change(each) or not new_not_finite(each))
    most = heapq.nlargest(MAX_MOVED, measured, key=relative_change)
    for place, finding in enumerate(most):
        size = relative_change(finding)
        text = f"{size:.3g}" if size < math.inf else "from 0"
        lines.append(("" if place else "moved most", f"{text:<8} {shortened(finding.name)}"))
    lines.append(("not moved", _unmoved(summary, movement.unmoved)))
    return [f"  {word:<11} {text}" for word, text in lines]


# A map of layers by modules, which shows where the damage lies.

MAX_ROWS, MAX_COLUMNS = 12, 64
#: From the smallest change to the largest.
SHADES = "\u2591\u2592\u2593\u2588"
NOT_FINITE = "!"


class LayerGrid(NamedTuple):
    """Modules by columns of layers."""

    #: For each module, the columns that hold a tensor, each with its gravest finding if it has one.
    rows: dict[str, dict[int, Difference | None]]
    columns: int
    #: How many layers share a column.
    step: int
    #: How many modules have a finding and no row.
    hidden: int
    #: Every finding that stands for a module of one layer, also where its row or column has no room.
    findings: list[Difference]


def _cell(name: str) -> tuple[str, int] | None:
    """A tensor's module and its layer, which is the first number in its name."""
    parts, numbers = template(name)
    return ("*".join(parts).removesuffix(".weight"), numbers[0]) if numbers else None


def _gravity(finding: Difference, is_shaded: bool) -> tuple[int, float]:
    """Where findings share a place, the gravest is drawn."""
    if finding.cause in HEALTHY_CAUSES:
        return 0, 0
    if is_shaded and new_not_finite(finding):
        return 3, 0
    return (1, relative_change(finding)) if is_shaded and has_moved(finding) else (2, 0)


def layer_grid(summary: Summary, max_rows: int, max_columns: int, is_shaded: bool) -> LayerGrid | None:
    """The map's content, or None if it would show less than two findings."""
    # The scales of a quantised weight would only repeat its row.
    drawn = [f for f in summary.differences if f.label in MARKS and not f.is_part]
    drawn.sort(key=lambda finding: _gravity(finding, is_shaded))
    damage = {cell: finding for finding in drawn if (cell := _cell(finding.name))}
    if len(damage) < 2:
        return None
    cells = {cell for name in summary.context.names if (cell := _cell(name))} | damage.keys()
    ascending = sorted(damage, key=lambda cell: (_gravity(damage[cell], is_shaded), cell))
    gravest = {cell[0]: _gravity(damage[cell], is_shaded) for cell in ascending}
    modules = {module for module, _ in cells}
    damaged = sorted(sorted(gravest), key=gravest.__getitem__, reverse=True)
    rows: dict[str, dict[int, Difference | None]] = {
        module: {} for module in sorted(modules if len(modules) <= max_rows else damaged[:max_rows])
    }
    layers = 1 + max(layer for module, layer in cells if module in rows)
    step = -(-layers // max_columns)
    for module, layer in (*cells - damage.keys(), *ascending):  # Damage is drawn last, on top.
        if module in rows:
            rows[module][layer // step] = damage.get((module, layer))
    return LayerGrid(rows, -(-layers // step), step, max(len(damaged) - max_rows, 0), list(damage.values()))


def _mark(finding: Difference | None, shades: Shades | None) -> str:
    if finding is None:
        return "."
    if shades and new_not_finite(finding):
        return NOT_FINITE
    return SHADES[shades.level(finding)] if shades and has_moved(finding) else MARKS[finding.label]


def _legend(grid: LayerGrid, shades: Shades | None) -> str:
    used = {_mark(finding, shades) for finding in grid.findings}
    parts = [f"{mark} {name}" for name, mark in MARKS.items() if mark in used]
    parts += [f"{NOT_FINITE} new NaN or inf"] * (NOT_FINITE in used)
    if shades and not used.isdisjoint(SHADES):
        parts.append("up to " + " ".join(f"{SHADES[level]} {bound:g}" for level, bound in shades.levels()))
    parts += [f"{grid.step} layers a column"] * (grid.step > 1)
    return ", ".join(parts + [f"{grid.hidden} more modules"] * (grid.hidden > 0))


def layer_map(summary: Summary) -> list[str]:
    is_shaded = movement_of(summary) is not None
    grid = layer_grid(summary, MAX_ROWS, MAX_COLUMNS, is_shaded)
    if grid is None:
        return []
    shades = Shades(list(filter(has_moved, grid.findings)), len(SHADES)) if is_shaded else None
    names = [shortened(module[-44:]) for module in grid.rows]
    width = max(map(len, names))
    ruler = "".join(f"{column * grid.step:<10}" for column in range(0, grid.columns, 10)).rstrip()
    lines = ["", f"  {'layer':>{width}}  {ruler}"]
    for name, row in zip(names, grid.rows.values(), strict=True):
        marks = "".join(_mark(row[at], shades) if at in row else " " for at in range(grid.columns))
        lines.append(f"  {name:<{width}}  {marks}".rstrip())
    return [*lines, f"  {'':<{width}}  {_legend(grid, shades)}", ""]
