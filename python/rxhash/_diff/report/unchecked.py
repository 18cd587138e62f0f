"""The lines of a report that name what was not checked, with what can change a model first."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..._base.text import shortened
from ..findings import Unchecked, Weight
from .patterns import fold, template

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
    for name, weight, detail, file in entries:
        if weight is Weight.DIFFERS and (file in by_file or len(by_file) < MAX_FILES):
            key = shortened(name.removeprefix(file).removeprefix("/"), 60) or "its content"
            by_file.setdefault(file, []).append((f"{key} ({detail})" if detail else key, 1))
        elif weight is Weight.SUSPECT and (detail in by_note or len(by_note) < MAX_FILES):
            by_note.setdefault(detail, []).append(name)
        else:
            others.append(name)
    lines = [f"{shortened(file, 60)} differs in {_joined(keys, MAX_KEYS)}" for file, keys in by_file.items()]
    lines += [f"{_joined(_folded(names), 3)}: {shortened(note)}" for note, names in by_note.items()]
    lines += [_joined(_folded(others), MAX_NAMES)] if others else []
    return [f"  unchecked   {line}" for line in lines]
