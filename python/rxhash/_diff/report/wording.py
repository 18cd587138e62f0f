"""Puts the facts of a difference and of a verdict into words. Nothing reads those words back."""

from __future__ import annotations

from collections.abc import Iterable

from ..._base.text import counted
from ..findings import HEALTHY_CAUSES, Difference, Finding, Flaw
from ..summary import Context, SignatureFacts, Summary

#: Each label's character in the map of layers. A label without one is not drawn.
MARKS = (
    {"missing": "-", "unexpected": "+", "rounded": "~", "reshaped": "T", "zeroed": "0", "swapped": "S"}
    | {"reordered": "R", "changed": "#"}
    | {"sliced": "/", "padded": "P", "repeated": "=", "permuted": "X", "scaled": "*", "offset": "^"}
    | {"reinterpreted": "?", "truncated": "t", "quantized": "q", "merged": "m", "converted": "c"}
)


def by_label(differences: Iterable[Difference]) -> dict[str, list[Difference]]:
    """The differences under each label, with damage before what is healthy."""
    groups: dict[str, list[Difference]] = {}
    for difference in differences:
        groups.setdefault(difference.label, []).append(difference)
    return dict(sorted(groups.items(), key=lambda each: each[0] in HEALTHY_CAUSES))


def counts(differences: Iterable[Difference]) -> str:
    return ", ".join(f"{len(group):,} {label}" for label, group in by_label(differences).items())


def _flaw(flaw: Flaw) -> str:
    words = []
    if flaw.nan:
        words.append("NaN")
    if flaw.infinite:
        words.append("infinity")
    return f"{'new' if flaw.is_new else 'holds'} {' and '.join(words)}"


def detail(difference: Difference) -> str:
    text = difference.note
    # The note of a plain value already shows the value.
    if difference.flaw and difference.flaw.is_found and difference.kind != "extra":
        text = f"{text}, {_flaw(difference.flaw)}".removeprefix(", ")
    if difference.place and text:
        return f"{difference.place}; {text}"
    return difference.place or text


def finding_of(difference: Difference, context: Context) -> Finding:
    text = detail(difference)
    entry = context.optimizer_entries.get(difference.name)
    if entry:
        text = f"{text}; of the parameter {entry.parameter}".removeprefix("; ")
    return Finding(
        difference.kind, difference.name, difference.other, text, difference.values, difference.cause
    )


def shown_name(difference: Difference, context: Context) -> str:
    entry = context.optimizer_entries.get(difference.name)
    return entry.label if entry else difference.name


def _with_outside(facts: str, summary: Summary) -> str:
    if summary.outside_count:
        return f"({facts}; files and other values unchecked: {summary.outside_count:,})"
    return f"({facts})"


def _signed_verdict(summary: Summary, signature: SignatureFacts) -> str:
    compared = []
    tensors = summary.compared - signature.files_compared
    if signature.files_compared:
        compared.append(counted(signature.files_compared, "file"))
    if tensors or not compared:
        compared.append(counted(tensors, "tensor"))
    facts = _with_outside(f"{' and '.join(compared)} compared", summary)
    ending = f"as signed by key {signature.key[:16]} {facts}"
    if signature.scope:
        ending += f"; {signature.scope}"
    if summary.passes:
        return f"{'ACCEPTED' if summary.differences else 'IDENTICAL'}: {ending}"
    at_fault: dict[str, set[str]] = {"file": set(), "tensor": set(), "other value": set()}
    for each in summary.differences:
        noun = "file" if each.is_file else "other value" if each.kind == "extra" else "tensor"
        at_fault[noun].add(each.name)
    faults = [counted(len(names), noun) for noun, names in at_fault.items() if names]
    return f"DIFFERENT: {' and '.join(faults) or 'it is'} not {ending}"


def verdict(summary: Summary) -> str:
    """The first line of the report."""
    context = summary.context
    if context.signature:
        return _signed_verdict(summary, context.signature)
    if context.options["actual"].get("whole"):
        facts = _with_outside(f"tensors and values compared: {summary.compared:,}", summary)
    else:
        facts = _with_outside(f"{counted(summary.compared, 'tensor')} compared", summary)
    if summary.differences or not summary.passes:
        word = "ACCEPTED" if summary.passes else "DIFFERENT"
        return f"{word}: {counts(summary.differences) or 'nothing was proved'} {facts}"
    if context.actual == context.expected:
        return f"IDENTICAL: {context.actual} {facts}"
    return (
        f"IDENTICAL: {context.followed or 'the digests differ only in how tied tensors are listed'} {facts}"
    )
