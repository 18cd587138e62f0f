"""What became of each checksum, and how a report says so. Pickles name this module."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from ..._base.text import counted, first_line, printable, shortened

#: A `stale` checksum differs, but there is a sign that the fault is its own and not the file's.
Status: TypeAlias = Literal["ok", "failed", "stale", "unchecked"]


class Checksum(NamedTuple):
    #: The file that it covers or, for a manifest, the manifest.
    file: str
    kind: str
    status: Status
    detail: str = ""


def unreadable(file: str, kind: str, error: Exception) -> Checksum:
    cause = error.strerror if isinstance(error, OSError) and error.strerror else first_line(error)
    return Checksum(file, kind, "unchecked", f"it can't be read ({cause})")


# The lines of a report that say which checksums were checked, and which could not be.

MAX_NAMES, MAX_LINES = 3, 8
_TITLES = {
    "hub": "the hub's hash",
    "manifest": "the manifest's digests",
    "name": "the hash in its name",
    "any": "a subfolder",
}


def _names(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_NAMES:,} more" if len(names) > MAX_NAMES else ""
    return ", ".join(shortened(name, 100) for name in names[:MAX_NAMES]) + more


def _lines(label: str, groups: dict[str, list[str]]) -> list[str]:
    texts = [f"{_names(names)}: {printable(text)}" for text, names in groups.items()]
    if len(texts) > MAX_LINES:
        rest = sum(map(len, list(groups.values())[MAX_LINES - 1 :]))
        texts[MAX_LINES - 1 :] = [f"and {rest:,} more; --json or .to_dict() lists them all"]
    return [f"  {label:<11} {text}" for text in texts]


def checksum_lines(checksums: Sequence[Checksum], status: str) -> list[str]:
    """The lines for those with this status. Files of which the same is to be said share one."""
    groups: dict[str, list[str]] = {}
    for each in checksums:
        if each.status == status:
            heading = {
                "ok": f"by {_TITLES.get(each.kind, each.kind)}",
                "unchecked": _TITLES.get(each.kind, each.kind),
            }.get(status)
            groups.setdefault("; ".join(filter(None, [heading, each.detail])), []).append(each.file)
    label = {"ok": "verified", "failed": "checksum", "stale": "note: checksum", "unchecked": "unverified"}
    return _lines(label[status], groups)


def checksum_count(checksums: Sequence[Checksum]) -> str:
    """What the verdict adds."""
    right = sum(each.status == "ok" for each in checksums)
    if right == len(checksums):
        return f"; {counted(right, 'checksum')} verified" if right else ""
    return f"; {right:,} of {counted(len(checksums), 'checksum')} verified"
