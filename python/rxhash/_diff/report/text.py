"""The text of a comparison: a verdict, the findings folded by kind and pattern, and what to do next."""

from __future__ import annotations

import dataclasses
import fnmatch
import json
import re
import shlex
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from ..._base.text import counted, printable, quoted, shortened
from ..causes.table import CAUSES
from ..findings import OF_PARAMETER, Finding
from ..fine_tune import has_moved
from ..summary import Summary
from .labels import HEALTHY_CAUSES, by_label, is_quantization_part, label
from .layer_map import layer_map
from .movement import glance_lines, movement_of
from .patterns import fold, template
from .unchecked import unchecked_lines

MAX_LINES, MAX_DETAILS = 12, 3
#: Kinds whose cause is proved on every element, so that allowing them hides no difference in values.
_BENIGN = ("renamed", *(cause.kind for cause in CAUSES if cause.is_benign))
_MAY_BE_TIED = re.compile(r"(^|\.)(lm_head|output|embed_out|embed_tokens|wte|shared)\.weight$")
_NOT_FINITE = re.compile(r"(new|holds) (NaN|infinity)")
_FLAW = re.compile(r"(, )?new (NaN and infinity|NaN|infinity)")
_FILTERS = ("include", "exclude")


class _Group(NamedTuple):
    """The findings that share one line of the report."""

    findings: list[Finding]
    detail: str
    #: Whether the line shows a pattern of their names, and not only a count.
    is_folded: bool


def _counts(findings: list[Finding]) -> str:
    return ", ".join(f"{len(group):,} {name}" for name, group in by_label(findings).items())


def verdict(summary: Summary) -> str:
    facts = f"{counted(summary.compared, 'tensor')} compared"
    if summary.options["actual"].get("whole"):
        facts = f"tensors and values compared: {summary.compared:,}"
    if summary.unchecked:
        facts += f"; files and other values unchecked: {summary.unchecked:,}"
    if not summary.findings:
        digest = (
            summary.actual
            if summary.actual == summary.expected
            else summary.followed or "the digests differ only in how tied tensors are listed"
        )
        return f"IDENTICAL: {digest} ({facts})"
    kinds = _counts(summary.findings)
    return f"{'ACCEPTED' if summary.passes else 'DIFFERENT'}: {kinds} ({facts})"


def _options(options: Mapping[str, Mapping[str, object]]) -> list[str]:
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
    """`kind` may be a cause. `rules` are the renaming rules that other lines already show."""
    by_detail: dict[str, dict[Hashable, list[Finding]]] = {}
    for f in findings:
        shows_other = kind == "swapped" or (kind == "renamed" and not f.detail)
        key = template(f.name).text, template(f.other or "").text if shows_other else None
        cause, _, last = f.detail.rpartition("; ")
        detail = "" if shows_other else cause if kind != "renamed" and last in rules else f.detail
        by_detail.setdefault(detail, {}).setdefault(key, []).append(f)
    groups: list[_Group] = []
    for detail, patterns in by_detail.items():
        says_it_all = kind in HEALTHY_CAUSES or (detail and kind in (*_BENIGN, "buffer"))
        are_parts = all(is_quantization_part(f) for group in patterns.values() for f in group)
        if (says_it_all or are_parts) and len(patterns) > 2:
            groups.append(_Group([f for group in patterns.values() for f in group], detail, is_folded=False))
        else:
            groups += [_Group(group, detail, is_folded=True) for group in patterns.values()]
    groups.sort(key=lambda group: (not _NOT_FINITE.search(group.detail), -len(group.findings)))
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
    if rest := sum(len(group.findings) for group in groups[len(shown) :]):
        lines.append(f"  {kind:<11} and {rest:,} more; --json or .findings lists them all")
    return lines


def _lines_of_moved(moved: list[Finding]) -> list[str]:
    """What the details of a fine-tune's tensors add to the overview, such as a change of dtype."""
    by_detail: dict[str, list[Finding]] = {}
    for finding in moved:
        by_detail.setdefault(_FLAW.sub("", finding.detail).strip(",; "), []).append(finding)
    by_detail.pop("", None)
    groups = sorted(by_detail.items(), key=lambda each: -len(each[1]))
    lines = [
        f"{shortened(group[0].name) if len(group) == 1 else counted(len(group), 'tensor')}: {shortened(detail)}"
        for detail, group in groups[:MAX_DETAILS]
    ]
    if rest := sum(len(group) for _, group in groups[MAX_DETAILS:]):
        lines.append(f"and {rest:,} more; --json or .findings lists them all")
    return [f"  {'changed':<11} {line}" for line in lines]


def _can_be_measured(finding: Finding) -> bool:
    """Statistics need tensors of one shape whose values differ."""
    return "] to [" not in finding.detail and not finding.detail.startswith("equal bytes")


def _is_reached(finding: Finding, globs: set[str]) -> bool:
    """Whether the rule that would be suggested for its kind, with these globs if any, may accept it."""
    if not 0 < len(globs) <= 2:
        return finding.cause not in HEALTHY_CAUSES
    return any(fnmatch.fnmatchcase(finding.name, each) for each in globs)


def _advice(summary: Summary, failing: list[Finding]) -> list[str]:
    if summary.remarks:
        return [each for each in summary.remarks if each and (failing or not summary.followed)]
    if not summary.compared or not summary.compared_values:
        return [
            f"No {'value' if summary.compared else 'tensor'} was compared, so nothing can pass. "
            "If the names differ by design, use "
            "--rename (rename=)."
        ]
    lines, rules, unexplained = [], [], False
    # A tensor that is missing and one that is unexpected may be one tensor with other values.
    unpaired = [f for f in summary.findings if label(f) in ("missing", "unexpected")]
    # So may one that the other side holds in another way, such as an output head that it ties.
    is_one_sided = len({f.kind for f in unpaired}) == 1 and not any(
        f.detail or _MAY_BE_TIED.search(f.name) for f in unpaired
    )
    if options := [
        key for key in _FILTERS if key in summary.options["expected"].keys() - summary.options["actual"]
    ]:
        lines.append(
            f"The expected manifest was made with {' and '.join(options)}. Pass the same options to this "
            'comparison; the "options" line above shows them.'
        )
        is_one_sided = False
    # A rule for a kind also accepts that kind's findings with a cause, so it must not reach any.
    with_cause = [f for f in failing if f.cause]
    failing = [f for f in failing if not f.cause]
    for kind in dict.fromkeys(f.kind for f in failing):
        globs = (
            {"*".join(template(f.name).text) for f in failing if f.kind == kind}
            if kind in ("missing", "unexpected") and is_one_sided
            else set()
        )
        if any(f.kind == kind and _is_reached(f, globs) for f in with_cause):
            unexplained = True
        elif kind in _BENIGN:
            rules.append(kind)
        elif 0 < len(globs) <= 2 and all(
            len(each) < 100 and each.isprintable() and "," not in each for each in globs
        ):
            rules += [f"{kind}:{each}" for each in sorted(globs)]
        else:
            unexplained = True
    causes = {f.cause for f in with_cause}
    rules += ["quantized"] * ("quantized" in causes)
    unexplained = unexplained or bool(causes - {"quantized"})
    if any(f.kind == "changed" and not f.values for f in failing):
        if not summary.has_bytes:
            lines.append(
                "A manifest, a log or a stream gives only digests, which show that a tensor changed but not how. "
                "Compare the weights themselves, as local files or in memory, to learn more."
            )
        elif not summary.measured and any(f.kind == "changed" and _can_be_measured(f) for f in failing):
            lines.append("To see how far the values moved: --values (values=True)")
    if any(f.kind == "unexpected" and ("qkv_proj" in f.name or "gate_up_proj" in f.name) for f in failing):
        lines.append(
            "The actual model has fused tensors, such as qkv_proj or gate_up_proj. To compare their parts: "
            "--split (split=, with rxhash.layouts)"
        )
    if rules:
        what = "To accept the explained part" if unexplained else "If this is intended"
        lines.append(printable(f"{what}: --allow {shlex.quote(','.join(rules))} (allow={rules})"))
    return lines


def _partly_accepted(summary: Summary, failing: list[Finding]) -> list[str]:
    """The lines of findings look alike whether or not they are accepted, so a failing report says which fail."""
    if not 0 < len(failing) < len(summary.findings):
        return []
    return [f"The check fails because of {_counts(failing)}. The other findings are accepted."]


def _labelled(finding: Finding, labels: Mapping[str, str]) -> Finding:
    """With its parameter in its name and not in its detail, an optimizer's entry folds with its like."""
    if finding.name not in labels:
        return finding
    detail = finding.detail.rpartition(OF_PARAMETER)[0].removesuffix("; ")
    return dataclasses.replace(finding, name=labels[finding.name], detail=detail)


def report_text(summary: Summary, with_map: bool) -> str:
    listed = [_labelled(finding, summary.labels) for finding in summary.findings]
    lines = [verdict(summary), *_options(summary.options)]
    if movement := movement_of(summary):
        lines += glance_lines(summary, movement) + _lines_of_moved(list(filter(has_moved, listed)))
        listed = [finding for finding in listed if not has_moved(finding)]
    by_kind = by_label(listed)
    rules = {finding.detail for finding in by_kind.get("renamed", ())}
    for kind, findings in by_kind.items():
        most = (
            MAX_LINES
            // len(by_kind)
            // (2 if findings[0].values or (findings[0].cause and summary.measured) else 1)
        )
        lines += _lines_of_kind(kind, findings, max(most, 2), rules)
    lines += unchecked_lines(summary.unchecked_entries)
    lines += layer_map(summary) if with_map else ()
    failing = [finding for finding in summary.findings if finding not in summary.allowed]
    lines += _partly_accepted(summary, failing) + _advice(summary, failing)
    return "\n".join([*lines, *map(printable, summary.notes)])
