"""Puts the facts of a difference and of a verdict into words. Nothing reads those words back."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from ..._base.text import counted, shortened
from ..findings import HEALTHY_CAUSES, Difference, Finding, Flaw, Where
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


def _indices(where: Where) -> str:
    ranges = where["ranges"]
    texts = [
        f"{start:,}" if stop == start + 1 else f"{start:,} to {stop - 1:,}" for start, stop in ranges[:4]
    ]
    noun = where["part"][:-1] if ranges[0][1] - ranges[0][0] == len(ranges) == 1 else where["part"]
    axis = f" of axis {where['axis']}" * (where["part"] == "slices")
    return f"{noun} {', '.join(texts)}{' and more' * (len(ranges) > 4)}{axis}"


def _part(where: Where) -> str:
    box = ", ".join(str(start) if stop == start + 1 else f"{start}:{stop}" for start, stop in where["box"])
    match where["part"]:
        case "everywhere":
            return "everywhere"
        case "element":
            return f"at [{box}]"
        case "tail":
            return f"from index {where['box'][0][0]:,} on"
        case "run":
            return f"in bytes {where['bytes'][0]:,} to {where['bytes'][1] - 1:,}"
        case "block":
            return f"in the block [{box}]"
        case "scattered":
            return f"in {counted(where['differing'], 'element')} within [{box}]"
    return f"in {_indices(where)}"


def where_words(difference: Difference) -> str:
    """A cause covers every element, and so says enough."""
    where = difference.where
    if (
        where is None
        or difference.cause
        or (difference.note and where["part"] == "everywhere" and "holds" not in where)
    ):
        return ""
    text: str = _part(where) + (" (shard {} of {})".format(*where["shard"]) if "shard" in where else "")
    match where.get("holds"):
        case "zeros":
            return f"{text}, now {'zero' if where['part'] == 'element' else 'zeros'}"
        case "copy":
            return f"{text}, now a copy of the part at {where['from']}"
        case "shifted":
            way = "later" if where["by"] > 0 else "earlier"
            return f"{text}, now the expected values shifted {counted(abs(where['by']), 'element')} {way}"
    return text


def detail(difference: Difference, where: str | None = None) -> str:
    """`where` stands in for the difference's own words on that."""
    text = ", ".join(filter(None, [difference.note, where_words(difference) if where is None else where]))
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
        difference.kind,
        difference.name,
        difference.other,
        text,
        difference.values,
        difference.cause,
        difference.where,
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
    at_fault: dict[str, set[str]] = {"file": set(), "tensor": set(), "other value": set(), "setting": set()}
    nouns = {"extra": "other value", "setting": "setting"}
    for each in summary.differences:
        noun = "file" if each.is_file else nouns.get(each.kind, "tensor")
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
    if summary.passes and context.compared_settings is False:
        facts += "; tensors only"
    if summary.differences or not summary.passes:
        word = "ACCEPTED" if summary.passes else "DIFFERENT"
        return f"{word}: {counts(summary.differences) or 'nothing was proved'} {facts}"
    if context.actual == context.expected:
        return f"IDENTICAL: {context.actual} {facts}"
    return (
        f"IDENTICAL: {context.followed or 'the digests differ only in how tied tensors are listed'} {facts}"
    )


# Folds names that differ only in their numbers, such as `layers.{0..29}.mlp.up_proj.weight`.

_NUMBER = re.compile(r"(?<![^./_])(0|[1-9][0-9]{0,8})(?![^./])")


class Template(NamedTuple):
    """A name taken apart into its numbers and the text between them."""

    text: tuple[str, ...]
    numbers: list[int]


def template(name: str) -> Template:
    parts = _NUMBER.split(name)
    return Template(tuple(parts[::2]), list(map(int, parts[1::2])))


def _ranges(numbers: set[int]) -> str:
    if len(numbers) == 1:
        return str(*numbers)
    runs = [
        [number for _, number in run]
        for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda each: each[1] - each[0])
    ]
    texts = [f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return "{" + ",".join(texts if len(texts) <= 6 else [*texts[:4], "...", texts[-1]]) + "}"


def fold(names: Iterable[str]) -> str:
    """One pattern for names of one template. It says so if it also covers names that are not among them."""
    parsed = [template(name) for name in names]
    columns = [set(column) for column in zip(*(numbers for _, numbers in parsed), strict=True)]
    text = "".join(itertools.chain(*zip(parsed[0].text, [*map(_ranges, columns), ""], strict=True)))
    return ("some of " if math.prod(map(len, columns)) > len(parsed) else "") + (
        shortened(text) or "(the tensor)"
    )
