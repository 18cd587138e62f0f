"""The text of a comparison: a verdict, the findings folded by kind and pattern, and what to do next."""

from __future__ import annotations

import json
import re
import shlex
from collections import Counter
from typing import Any

from .._base.text import counted, printable, quoted, shortened
from .findings import Comparison, Finding, passes
from .layer_map import layer_map
from .patterns import fold, template
from .unchecked import unchecked_lines

MAX_LINES = 12
#: Kinds whose cause is proved on every element, so that allowing them hides no difference in values.
_EXPLAINED = ("renamed", "widened", "rounded", "reshaped")
_MAY_BE_TIED = re.compile(r"(^|\.)(lm_head|output|embed_out|embed_tokens|wte|shared)\.weight$")
_FILTERS = ("include", "exclude")


def verdict(diff: Comparison) -> str:
    facts = f"{counted(diff._compared, 'tensor')} compared"
    if diff._unchecked:
        facts += f"; files and other values unchecked: {diff._unchecked:,}"
    if diff.identical:
        digest = (
            diff._actual
            if diff._actual == diff._expected
            else "the digests differ only in how tied tensors are listed"
        )
        return f"IDENTICAL: {digest} ({facts})"
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in Counter(f.kind for f in diff.findings).items())
    return f"{'ACCEPTED' if passes(diff) else 'DIFFERENT'}: {kinds} ({facts})"


def _options(options: dict[str, Any]) -> list[str]:
    sides = {"both sides": options["actual"]} if options["expected"] == options["actual"] else options
    texts = {
        side: ", ".join(f"{key}={shortened(json.dumps(value), 60)}" for key, value in own.items())
        for side, own in sides.items()
    }
    return [shortened(f"  options     {side}: {text}", 300) for side, text in texts.items() if text]


def _statistics(findings: list[Finding]) -> str:
    measured = [(f.name, f.values) for f in findings if f.values]
    if not measured:
        return ""
    name, values = max(
        measured, key=lambda each: (each[1]["new_nan"] + each[1]["new_inf"], each[1]["rel_l2"] or 0)
    )
    parts = [f"{counted(values['differing'], 'value')} changed ({100 * values['fraction']:.3g}%)"]
    parts += [f"largest error {values['max_abs']:.3g} at {values['index']}"] if values["max_abs"] else []
    parts += [f"relative L2 {values['rel_l2']:.3g}"] if values["rel_l2"] else []
    parts += [
        f"{values[key]:,} new {word}"
        for key, word in (("new_nan", "NaN"), ("new_inf", "infinite"))
        if values[key]
    ]
    return f"\n{'':14}{f'worst is {quoted(name)}: ' if len(findings) > 1 else ''}{', '.join(parts)}"


def _lines_of_kind(kind: str, findings: list[Finding], most: int, rules: set[str]) -> list[str]:
    """`rules` are the renaming rules that other lines already show."""
    by_detail: dict[str, dict[tuple[Any, ...], list[Finding]]] = {}
    for f in findings:
        shows_other = kind == "swapped" or (kind == "renamed" and not f.detail)
        key = template(f.name)[0], template(f.other or "")[0] if shows_other else None
        cause, _, last = f.detail.rpartition("; ")
        detail = "" if shows_other else cause if kind != "renamed" and last in rules else f.detail
        by_detail.setdefault(detail, {}).setdefault(key, []).append(f)
    groups: list[tuple[list[Finding], str, bool]] = []
    for detail, patterns in by_detail.items():
        if detail and kind in (*_EXPLAINED, "buffer") and len(patterns) > 2:  # The cause says it all.
            groups.append(([f for group in patterns.values() for f in group], detail, False))
        else:
            groups += [(group, detail, True) for group in patterns.values()]
    groups.sort(key=lambda group: -len(group[0]))
    shown = groups if len(groups) <= most else groups[: max(most - 1, 1)]
    lines = []
    for group, detail, is_folded in shown:
        text = fold(f.name for f in group) if is_folded else counted(len(group), "tensor")
        if not detail and kind in ("swapped", "renamed"):
            text += f" {'holds' if kind == 'swapped' else 'is now'} {fold(dict.fromkeys(f.other or '' for f in group))}"
        count = f" ({len(group):,})" if is_folded and len(group) > 1 else ""
        lines.append(
            f"  {kind:<11} {text}{count}{f': {shortened(detail)}' if detail else ''}{_statistics(group)}"
        )
    if rest := sum(len(group) for group, *_ in groups[len(shown) :]):
        lines.append(f"  {kind:<11} and {rest:,} more; --json or .findings lists them all")
    return lines


def _can_be_measured(finding: Finding) -> bool:
    """Statistics need tensors of one shape whose values differ."""
    return "] to [" not in finding.detail and not finding.detail.startswith("equal bytes")


def _advice(diff: Comparison) -> list[str]:
    failing = [f for f in diff.findings if f not in diff._allowed]
    if diff._remarks:
        return list(diff._remarks)
    if not diff._compared or not diff._compared_values:
        return [
            f"No {'value' if diff._compared else 'tensor'} was compared, so nothing can pass. "
            "If the names differ by design, use "
            "--rename (rename=)."
        ]
    lines, rules, unexplained = [], [], False
    # A tensor that is missing and one that is unexpected may be one tensor with other values.
    unpaired = [f for f in diff.findings if f.kind in ("missing", "unexpected")]
    # So may one that the other side holds in another way, such as an output head that it ties.
    is_one_sided = len({f.kind for f in unpaired}) == 1 and not any(
        f.detail or _MAY_BE_TIED.search(f.name) for f in unpaired
    )
    if options := [
        key for key in _FILTERS if key in diff._options["expected"].keys() - diff._options["actual"]
    ]:
        lines.append(f"The expected manifest was made with {' and '.join(options)}. Give the same here.")
        is_one_sided = False
    for kind in dict.fromkeys(f.kind for f in failing):
        globs = (
            {"*".join(template(f.name)[0]) for f in failing if f.kind == kind}
            if kind in ("missing", "unexpected") and is_one_sided
            else set()
        )
        if kind in _EXPLAINED:
            rules.append(kind)
        elif 0 < len(globs) <= 2 and all(
            len(each) < 100 and each.isprintable() and "," not in each for each in globs
        ):
            rules += [f"{kind}:{each}" for each in sorted(globs)]
        else:
            unexplained = True
    if any(f.kind == "changed" and not f.values for f in failing):
        if not diff._has_bytes:
            lines.append(
                "A side has only digests, which show little of a cause. Compare the weights "
                "themselves to learn more."
            )
        elif not diff._measured and any(f.kind == "changed" and _can_be_measured(f) for f in failing):
            lines.append("To see how far the values moved: --values (values=True)")
    if any(f.kind == "unexpected" and ("qkv_proj" in f.name or "gate_up_proj" in f.name) for f in failing):
        lines.append(
            "The actual side has fused tensors. To compare their parts: --split (split=, with rxhash.layouts)"
        )
    if rules:
        what = "To accept the explained part" if unexplained else "If this is intended"
        lines.append(printable(f"{what}: --allow {shlex.quote(','.join(rules))} (allow={rules})"))
    return lines


def render(diff: Comparison, with_map: bool = False) -> str:
    by_kind: dict[str, list[Finding]] = {}
    for finding in diff.findings:
        by_kind.setdefault(finding.kind, []).append(finding)
    lines = [verdict(diff), *_options(diff._options)]
    rules = {finding.detail for finding in by_kind.get("renamed", ())}
    for kind, findings in by_kind.items():
        most = MAX_LINES // len(by_kind) // (2 if findings[0].values else 1)
        lines += _lines_of_kind(kind, findings, max(most, 2), rules)
    lines += unchecked_lines(diff._unchecked_entries)
    return "\n".join([*lines, *(layer_map(diff) if with_map else ()), *_advice(diff)])
