"""A comparison as one HTML page that needs nothing else: the report, a heat map and a table of findings."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import math
from importlib import resources

from ..._base.text import printable, shortened
from ..findings import HEALTHY_CAUSES, Difference
from ..fine_tune import MIN_MOVED, has_moved
from ..summary import Summary
from .layer_map import NOT_FINITE, LayerGrid, Shades, layer_grid, movement_of, new_not_finite, relative_change
from .text import report_body, report_text
from .wording import MARKS, detail, shown_name, verdict

# The map of layers as an HTML table, which needs no script.

MAX_ROWS, MAX_COLUMNS = 48, 128
#: The style sheet has a colour for each of this many shades.
SHADES = 6
#: A map with more columns than this has narrow cells.
MAX_ROOMY = 32


def _escaped(text: str) -> str:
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
    return f'<td class="{style}" title="{_escaped(title)}">{mark}</td>'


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


def _heat_map(summary: Summary) -> str:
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
        rows.append(f'<tr><th scope="row">{_escaped(module[-80:])}</th>{"".join(cells)}</tr>')
    return (
        f'<h2>Layers</h2><div class="wide"><table class="map{" dense" * (span > 1)}">{"".join(rows)}</table>'
        f'</div><p class="legend">{_legend(grid, shades)}</p>'
    )


#: The most characters of a name or a detail that the table shows.
MAX_TEXT = 1000
#: Each column's title and style. One that is empty in every row is left out.
_COLUMNS = (
    *(("Finding", "word"), ("Tensor", "long"), ("Other name", "long"), ("Detail", "long")),
    ("Where", "sketch"),
    *(("Allowed", "word"), ("Relative L2", "number"), ("Largest error", "number")),
    *(("Changed, %", "number"), ("New NaN", "number"), ("New inf", "number")),
)
_TABLE = """<noscript><p>The table of findings needs JavaScript. --json lists them too.</p></noscript>
<section id="table" hidden><h2>Findings</h2>
<p><input id="filter" type="search" placeholder="Filter" aria-label="Filter">
<button id="previous">Previous</button> <button id="next">Next</button> <span id="range" role="status"></span></p>
<table id="findings"><tbody></tbody></table></section>"""


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _permit(code: str) -> str:
    """How a content security policy names the one script or style sheet that may be used."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"


def _row(finding: Difference, summary: Summary) -> list[str | float | None]:
    values = finding.values or {}
    texts = finding.label, shown_name(finding, summary.context), finding.other, detail(finding)
    numbers = (
        *(values.get("rel_l2"), values.get("max_abs"), 100 * values["fraction"] if values else None),
        *(values.get("new_nan") or None, values.get("new_inf") or None),
    )
    return [
        *(shortened(text, MAX_TEXT) if text else None for text in texts),
        " ".join(finding.where.get("map", ["#"]))
        if finding.where and finding.where["part"] != "tail"
        else None,
        "yes" if finding.is_accepted else None,
        *(number if number is not None and math.isfinite(number) else None for number in numbers),
    ]


def _table_data(summary: Summary) -> str:
    findings = summary.differences
    if movement_of(summary):
        findings = sorted(findings, key=lambda f: (not new_not_finite(f), -relative_change(f)))
    rows = [_row(finding, summary) for finding in sorted(findings, key=lambda each: each.is_accepted)]
    used = [at for at in range(len(_COLUMNS)) if any(row[at] is not None for row in rows)]
    data = {
        "columns": [{"title": _COLUMNS[at][0], "style": _COLUMNS[at][1]} for at in used],
        "rows": [[row[at] for at in used] for row in rows],
    }
    # Without a "<", no name can end the script element or open a comment in it.
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def _document(heading: str, passes: bool, body: str) -> str:
    style, script = _permit(css := _asset("page.css")), _permit(_asset("page.js"))
    policy = (
        f"default-src 'none'; style-src {style}; script-src {script}; base-uri 'none'; form-action 'none'"
    )
    return f"""<!DOCTYPE html>
<html lang="en" data-format="rxhash-page"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>rxhash: {_escaped(heading)}</title><style>{css}</style></head>
<body><h1 class="{"passed" if passes else "failed"}">{_escaped(heading)}</h1>
{body}
</body></html>
"""


def _sides(sources: tuple[str, str] | None) -> str:
    if sources is None:
        return ""
    return f"<p>Expected <code>{_escaped(sources[0])}</code>, actual <code>{_escaped(sources[1])}</code></p>"


def _preformatted(text: str) -> str:
    return "<pre>" + "\n".join(map(_escaped, text.split("\n"))) + "</pre>"


def report_page(summary: Summary, sources: tuple[str, str] | None = None) -> str:
    """`sources` are what the user called the expected and the actual side."""
    parts = [_sides(sources), _preformatted("\n".join(report_body(summary))), _heat_map(summary)]
    if summary.differences:
        data = f'<script id="data" type="application/json">{_table_data(summary)}</script>'
        parts += [_TABLE, data, f"<script>{_asset('page.js')}</script>"]
    return _document(verdict(summary), summary.passes, "\n".join(parts))


def mismatch_page(message: str, sources: tuple[str, str]) -> str:
    """The page for a mismatch that has no findings, as with a bare digest."""
    return _document("DIFFERENT", False, _sides(sources) + _preformatted(message))


def notebook_html(summary: Summary) -> str:
    """The page in a frame of its own, so that it shares no style, id or script with the notebook."""
    if not summary.differences:
        return _preformatted(report_text(summary))
    height = 360 if len(summary.differences) == 1 else 720
    # A notebook that is not trusted drops the frame, and then still shows the verdict.
    page = html.escape(report_page(summary), quote=False).replace("'", "&#x27;")
    return (
        f"<div><pre>{_escaped(verdict(summary))}</pre>"
        f'<iframe sandbox="allow-scripts" title="rxhash report" height="{height}" '
        f"style=\"width: 100%; border: 1px solid #ccc; resize: vertical\" srcdoc='{page}'></iframe></div>"
    )
