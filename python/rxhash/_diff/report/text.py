"""The text of a comparison: a verdict, the findings folded by kind and pattern, and what to do next."""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ..._base.text import counted, printable, quoted, shortened
from ..findings import HEALTHY_CAUSES, Difference, Unchecked, Weight
from ..fine_tune import has_moved
from ..summary import Summary
from .advice import BENIGN, advice_lines
from .layer_map import glance_lines, layer_map, movement_of
from .wording import by_label, counts, detail, fold, shown_name, template, verdict, where_words

# The lines of a report that name what was not checked, with what can change a model first.

MAX_FILES, MAX_KEYS, MAX_NAMES = 3, 6, 14
#: In a long list, a folder with this many patterns of names is shown as the folder and a count.
MIN_FOLDED = 6
#: In a list of more characters than this, even two names of one pattern are folded.
LONG_LINE = 100


def _joined(texts: Sequence[tuple[str, int]], most: int) -> str:
    """Each text stands for a number of names."""
    rest = sum(count for _, count in texts[most:])
    return ", ".join(text for text, _ in texts[:most]) + (
        f" and {rest:,} more (--json lists all)" if rest else ""
    )


def _folded(names: Iterable[str]) -> list[tuple[str, int]]:
    patterns: dict[tuple[str, ...], list[str]] = {}
    for name in names:
        patterns.setdefault(template(name).text, []).append(name)
    by_folder: dict[str, list[list[str]]] = {}
    for group in patterns.values():
        folder, slash, _ = group[0].partition("/")
        by_folder.setdefault(folder + slash, []).append(group)
    texts = []
    is_long = sum(len(name) + 2 for group in patterns.values() for name in group) > LONG_LINE
    for folder, groups in by_folder.items():
        if len(groups) >= MIN_FOLDED and len(patterns) > MAX_NAMES:
            count = sum(map(len, groups))
            texts.append((f"{shortened(folder, 60)} ({count:,} files)", count))
            continue
        for group in groups:
            texts += (
                [(f"{fold(group)} ({len(group):,})", len(group))]
                if len(group) > (1 if is_long else 2)
                else [(shortened(each, 100), 1) for each in group]
            )
    return texts


def unchecked_lines(entries: Sequence[Unchecked]) -> list[str]:
    by_file: dict[str, list[tuple[str, int]]] = {}
    by_note: dict[str, list[str]] = {}
    others = []
    for name, weight, note, file in entries:
        if weight is Weight.DIFFERS and (file in by_file or len(by_file) < MAX_FILES):
            key = shortened(name.removeprefix(file).removeprefix("/"), 60) or "its content"
            by_file.setdefault(file, []).append((f"{key} ({note})" if note else key, 1))
        elif weight is Weight.SUSPECT and (note in by_note or len(by_note) < MAX_FILES):
            by_note.setdefault(note, []).append(name)
        else:
            others.append(name)
    lines = [f"{shortened(file, 60)} differs in {_joined(keys, MAX_KEYS)}" for file, keys in by_file.items()]
    lines += [f"{_joined(_folded(names), 3)}: {shortened(note)}" for note, names in by_note.items()]
    lines += [_joined(_folded(others), MAX_NAMES)] if others else []
    return [f"  unchecked   {line}" for line in lines]


MAX_LINES = 12
MAX_DETAILS = 3


class _ReportLine(NamedTuple):
    """The differences that share one line of the report."""

    differences: list[Difference]
    detail: str
    #: Whether the line shows a pattern of their names, and not only a count.
    is_folded: bool


def _options(options: Mapping[str, Mapping[str, object]]) -> list[str]:
    sides = {"both sides": options["actual"]} if options["expected"] == options["actual"] else options
    texts = {
        side: ", ".join(f"{key}={shortened(json.dumps(value), 60)}" for key, value in own.items())
        for side, own in sides.items()
    }
    return [shortened(f"  options     {side}: {text}", 300) for side, text in texts.items() if text]


def _statistics(differences: list[Difference]) -> str:
    measured = [(each.name, each.values) for each in differences if each.values]
    if not measured:
        return ""
    name, values = max(
        measured, key=lambda each: (each[1]["new_nan"] + each[1]["new_inf"], each[1]["rel_l2"] or 0)
    )
    parts = [f"{counted(values['differing'], 'value')} changed ({100 * values['fraction']:.3g}%)"]
    if values["max_abs"]:
        parts.append(f"largest error {values['max_abs']:.3g} at {values['index']}")
    if values["rel_l2"]:
        parts.append(f"relative L2 {values['rel_l2']:.3g}")
    if values["new_nan"]:
        parts.append(f"{values['new_nan']:,} new NaN")
    if values["new_inf"]:
        parts.append(f"{values['new_inf']:,} new infinite")
    worst = f"worst is {quoted(name)}: " if len(differences) > 1 else ""
    return f"\n{'':14}{worst}{', '.join(parts)}"


def _shared_lines(label: str, differences: list[Difference]) -> list[_ReportLine]:
    by_detail: dict[str, dict[Hashable, list[Difference]]] = {}
    keys = [template(each.name).text for each in differences]
    parts: dict[Hashable, set[str]] = {}
    for pattern, each in zip(keys, differences, strict=True):
        parts.setdefault(pattern, set()).add(where_words(each))
    for pattern, each in zip(keys, differences, strict=True):
        # After a few steps of training, each tensor differs in other places.
        is_telling = len(parts[pattern]) <= MAX_DETAILS or "holds" in (each.where or ())
        text = detail(each, None if is_telling else "in various parts")
        key: Hashable = pattern
        if (label == "swapped" and not each.has_flaw) or (label == "renamed" and not text):
            key = key, template(each.other or "").text
            text = ""
        by_detail.setdefault(text, {}).setdefault(key, []).append(each)
    lines = []
    for text, patterns in by_detail.items():
        members = [each for group in patterns.values() for each in group]
        says_it_all = label in HEALTHY_CAUSES or (text and label in (*BENIGN, "buffer"))
        if (says_it_all or all(each.is_part for each in members)) and len(patterns) > 2:
            lines.append(_ReportLine(members, text, is_folded=False))
        else:
            lines += [_ReportLine(group, text, is_folded=True) for group in patterns.values()]
    return sorted(lines, key=lambda line: (not line.differences[0].has_flaw, -len(line.differences)))


def _lines_of_label(label: str, differences: list[Difference], most: int) -> list[str]:
    shared = _shared_lines(label, differences)
    shown = shared if len(shared) <= most else shared[: max(most - 1, 1)]
    lines = []
    for group, ending, is_folded in shown:
        text = fold(each.name for each in group) if is_folded else counted(len(group), "tensor")
        if not ending and label in ("swapped", "renamed"):
            others = fold(dict.fromkeys(each.other or "" for each in group))
            text += f" holds {others}" if label == "swapped" else f" is now {others}"
        if is_folded and len(group) > 1:
            text += f" ({len(group):,})"
        if ending:
            text += f": {shortened(ending)}"
        lines.append(f"  {label:<11} {text}{_statistics(group)}")
    rest = sum(len(line.differences) for line in shared[len(shown) :])
    if rest:
        lines.append(f"  {label:<11} and {rest:,} more; --json or .findings lists them all")
    return lines


def _lines_of_moved(moved: list[Difference]) -> list[str]:
    """What the notes of a fine-tune's tensors add to the overview, such as a change of dtype."""
    by_note: dict[str, list[Difference]] = {}
    for each in moved:
        if each.note:
            by_note.setdefault(each.note, []).append(each)
    groups = sorted(by_note.items(), key=lambda each: -len(each[1]))
    lines = []
    for note, group in groups[:MAX_DETAILS]:
        subject = shortened(group[0].name) if len(group) == 1 else counted(len(group), "tensor")
        lines.append(f"{subject}: {shortened(note)}")
    rest = sum(len(group) for _, group in groups[MAX_DETAILS:])
    if rest:
        lines.append(f"and {rest:,} more; --json or .findings lists them all")
    return [f"  {'changed':<11} {line}" for line in lines]


def _lines_of_files(files: list[Difference]) -> list[str]:
    lines = [f"  {each.kind:<11} {shortened(each.name)}: {each.note}" for each in files[:MAX_LINES]]
    if len(files) > MAX_LINES:
        lines.append(f"{'':14}and {len(files) - MAX_LINES:,} more; --json or .findings lists them all")
    return lines


def _lines_of_differences(summary: Summary) -> list[str]:
    context = summary.context
    # With its parameter in its name, an optimizer's entry folds with its like.
    listed = [each for each in summary.differences if not each.is_file]
    if context.optimizer_entries:
        listed = [each._replace(name=shown_name(each, context)) for each in listed]
    lines = []
    movement = movement_of(summary)
    if movement:
        lines += glance_lines(summary, movement)
        lines += _lines_of_moved(list(filter(has_moved, listed)))
        listed = [each for each in listed if not has_moved(each)]
    labels = by_label(listed)
    for label, differences in labels.items():
        most = MAX_LINES // len(labels)
        if differences[0].values or (differences[0].cause and context.measured):
            most //= 2  # Each has a second line, of statistics.
        lines += _lines_of_label(label, differences, max(most, 2))
    return lines


def report_body(summary: Summary, with_map: bool = False) -> list[str]:
    """The lines under the verdict."""
    # Signed files come first and apart, so that many tensors can't crowd one out.
    lines = _lines_of_files([each for each in summary.differences if each.is_file])
    lines += _options(summary.context.options)
    lines += _lines_of_differences(summary)
    outside = summary.outside
    if (
        summary.context.compared_settings
    ):  # Then the other files can't change the model, and are only counted.
        outside = tuple(
            each for each in outside if each.weight not in (Weight.STATE, Weight.OTHER, Weight.MINOR)
        )
    lines += unchecked_lines(outside)
    if with_map:
        lines += layer_map(summary)
    # The lines above look alike whether or not they are accepted, so a failing report says which fail.
    failing = summary.failing
    if 0 < len(failing) < len(summary.differences):
        lines.append(f"The check fails because of {counts(failing)}. The other findings are accepted.")
    lines += advice_lines(summary)
    lines += map(printable, summary.context.notes)
    return lines


def report_text(summary: Summary, with_map: bool = False) -> str:
    return "\n".join([verdict(summary), *report_body(summary, with_map)])
