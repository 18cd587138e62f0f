"""A comparison as one HTML page that needs nothing else: the report, a heat map and a table of findings."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import math
from importlib import resources

from ..._base.text import shortened
from ..findings import Difference
from ..summary import Summary
from .heat_map import escaped, heat_map
from .movement import movement_of, new_not_finite, relative_change
from .text import report_body, report_text
from .wording import detail, shown_name, verdict

#: The most characters of a name or a detail that the table shows.
MAX_TEXT = 1000
#: Each column's title and style. One that is empty in every row is left out.
_COLUMNS = (
    *(("Finding", "word"), ("Tensor", "long"), ("Other name", "long"), ("Detail", "long")),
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
<title>rxhash: {escaped(heading)}</title><style>{css}</style></head>
<body><h1 class="{"passed" if passes else "failed"}">{escaped(heading)}</h1>
{body}
</body></html>
"""


def _sides(sources: tuple[str, str] | None) -> str:
    if sources is None:
        return ""
    return f"<p>Expected <code>{escaped(sources[0])}</code>, actual <code>{escaped(sources[1])}</code></p>"


def _preformatted(text: str) -> str:
    return "<pre>" + "\n".join(map(escaped, text.split("\n"))) + "</pre>"


def report_page(summary: Summary, sources: tuple[str, str] | None = None) -> str:
    """`sources` are what the user called the expected and the actual side."""
    parts = [_sides(sources), _preformatted("\n".join(report_body(summary))), heat_map(summary)]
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
        f"<div><pre>{escaped(verdict(summary))}</pre>"
        f'<iframe sandbox="allow-scripts" title="rxhash report" height="{height}" '
        f"style=\"width: 100%; border: 1px solid #ccc; resize: vertical\" srcdoc='{page}'></iframe></div>"
    )
