"""A map of layers by modules, which shows where the damage lies."""

from __future__ import annotations

from typing import NamedTuple

from ..._base.text import shortened
from ..findings import HEALTHY_CAUSES, Difference
from ..fine_tune import has_moved
from ..summary import Summary
from .movement import Shades, movement_of, new_not_finite, relative_change
from .patterns import template
from .wording import MARKS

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
