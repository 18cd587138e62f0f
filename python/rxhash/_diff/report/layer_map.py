"""A map of layers by modules, which shows where the damage lies."""

from __future__ import annotations

from ..._base.text import shortened
from ..causes.table import BY_KIND
from ..summary import Summary
from .patterns import template

_MARKS = {"missing": "-", "unexpected": "+"} | {
    kind: cause.mark for kind, cause in BY_KIND.items() if cause.mark
}
MAX_ROWS, MAX_COLUMNS = 12, 64


def _cell(name: str) -> tuple[str, int] | None:
    """A tensor's module and its layer, which is the first number in its name."""
    parts, numbers = template(name)
    return ("*".join(parts).removesuffix(".weight"), numbers[0]) if numbers else None


def layer_map(summary: Summary) -> list[str]:
    damage = {cell: f.kind for f in summary.findings if f.kind in _MARKS and (cell := _cell(f.name))}
    if len(damage) < 2:
        return []
    cells = {cell for name in summary.names if (cell := _cell(name))} | damage.keys()
    damaged, modules = sorted({module for module, _ in damage}), sorted({module for module, _ in cells})
    shown = modules if len(modules) <= MAX_ROWS else damaged[:MAX_ROWS]
    layers = 1 + max(layer for module, layer in cells if module in shown)
    step = -(-layers // MAX_COLUMNS)
    grid = {module: [" "] * -(-layers // step) for module in shown}
    for module, layer in sorted(cells, key=damage.__contains__):  # Damage is drawn last, on top.
        if module in grid:
            grid[module][layer // step] = _MARKS.get(damage.get((module, layer), ""), ".")
    labels = [shortened(module[-44:]) for module in shown]
    width = max(map(len, labels))
    ruler = "".join(f"{column * step:<10}" for column in range(0, -(-layers // step), 10)).rstrip()
    legend = [f"{mark} {kind}" for kind, mark in _MARKS.items() if kind in damage.values()]
    legend += [f"{step} layers a column"] * (step > 1) + [f"{len(damaged) - MAX_ROWS} more modules"] * (
        len(damaged) > MAX_ROWS
    )
    rows = [
        f"  {label:<{width}}  {''.join(row)}".rstrip()
        for label, row in zip(labels, grid.values(), strict=True)
    ]
    return ["", f"  {'layer':>{width}}  {ruler}", *rows, f"  {'':<{width}}  {', '.join(legend)}", ""]
