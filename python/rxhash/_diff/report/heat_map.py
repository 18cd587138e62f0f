"""The map of layers as an HTML table, which needs no script."""

from __future__ import annotations

import html

from ..._base.text import printable, shortened
from ..findings import HEALTHY_CAUSES, Difference
from ..fine_tune import MIN_MOVED, has_moved
from ..summary import Summary
from .layer_map import NOT_FINITE, LayerGrid, layer_grid
from .movement import Shades, new_not_finite, relative_change
from .wording import MARKS

MAX_ROWS, MAX_COLUMNS = 48, 128
#: The style sheet has a colour for each of this many shades.
SHADES = 6
#: A map with more columns than this has narrow cells.
MAX_ROOMY = 32


def escaped(text: str) -> str:
    """Text that is no markup, and hides or reorders nothing."""
    return html.escape(printable(text))


def _look(finding: Difference | None, shades: Shades | None) -> tuple[str, str, str]:
    """A cell's style and mark, and what they mean. The mark serves readers who can't tell colours apart."""
    if finding is None:
        return "same", "", "no change found"
    if new_not_finite(finding):
        return "not-finite", NOT_FINITE, "new NaN or infinity"
    if shades and has_moved(finding):
        return f"shade{shades.level(finding)}", "", ""
    is_fine = finding.cause in HEALTHY_CAUSES or finding.kind == "rounded" or finding.is_accepted
    return "fine" if is_fine else "damage", MARKS[finding.label], finding.label


def _cell(finding: Difference | None, shades: Shades | None) -> str:
    style, mark, title = _look(finding, shades)
    if finding:
        size = f", relative L2 {relative_change(finding):.3g}" if finding.values else ""
        title = f"{shortened(finding.name)}: {finding.label}{size}"
    return f'<td class="{style}" title="{escaped(title)}">{mark}</td>'


def _legend(grid: LayerGrid, shades: Shades | None) -> str:
    looks = dict.fromkeys(_look(finding, shades) for finding in (None, *grid.findings))
    keys = [look for look in looks if look[2]]
    if shades and len(keys) < len(looks):
        keys += [
            (f"shade{level}", "", f"{'' if at else 'relative L2 up to '}{bound:g}")
            for at, (level, bound) in enumerate(shades.levels())
        ]
    parts = [f'<span class="key {style}">{mark}</span>{meaning}' for style, mark, meaning in keys]
    parts += [f"{grid.step:,} layers a column"] * (grid.step > 1)
    parts += [f"{grid.hidden:,} more modules"] * (grid.hidden > 0)
    return " ".join(f"<span>{part}</span>" for part in parts)


def heat_map(summary: Summary) -> str:
    grid = layer_grid(summary, MAX_ROWS, MAX_COLUMNS, is_shaded=True)
    if grid is None:
        return ""
    moved = list(filter(has_moved, grid.findings))
    # A few changed tensors are damage, which a pale shade would hide.
    shades = Shades(moved, SHADES) if len(moved) >= MIN_MOVED else None
    span = 1 if grid.columns <= MAX_ROOMY else 10
    ruler = "".join(
        f'<th scope="col" colspan="{min(span, grid.columns - at)}">{at * grid.step}</th>'
        for at in range(0, grid.columns, span)
    )
    rows = [f'<tr><th scope="row">layer</th>{ruler}</tr>']
    for module, row in grid.rows.items():
        cells = (_cell(row[at], shades) if at in row else "<td></td>" for at in range(grid.columns))
        rows.append(f'<tr><th scope="row">{escaped(module[-80:])}</th>{"".join(cells)}</tr>')
    return (
        f'<h2>Layers</h2><div class="wide"><table class="map{" dense" * (span > 1)}">{"".join(rows)}</table>'
        f'</div><p class="legend">{_legend(grid, shades)}</p>'
    )
