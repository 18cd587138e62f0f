"""The list format of GNU `sha256sum`, and the hashes that go into it."""

from __future__ import annotations

import codecs
import contextlib
import os
import re
from collections.abc import Iterator, Sequence

from .._base.parsing import decode, encoding_of
from .._base.text import cell_error, label_of
from .._base.writing import has_weights_suffix
from .._errors import FormatError, RxhashError, warn
from .lookup_hashes import KINDS, Kind
from .whole_files import WHOLE_FILE, hash_files, sized_file
from .workers import Workers

_LFS_POINTER = b"version https://git-lfs"

_PLAIN = re.compile(rb"(?P<escaped>\\?)(?P<digest>[0-9a-fA-F]{10,64})[ \t][ *]?(?P<name>[^\0]+)")
_TAGGED = re.compile(
    rb"(?P<escaped>\\?)SHA2?-?256 ?\((?P<name>[^\0]+)\) ?= ?(?P<digest>[0-9a-fA-F]{64})[ \t]*"
)
_ESCAPES = {b"\\": b"\\\\", b"\n": b"\\n", b"\r": b"\\r"}
_UNESCAPES = {escaped: plain for plain, escaped in _ESCAPES.items()}


def format_line(digest: str, name: str) -> bytes:
    escaped, count = re.subn(rb"[\\\n\r]", lambda match: _ESCAPES[match[0]], os.fsencode(name))
    return b"%s%s  %s" % (b"\\" if count else b"", digest.encode(), escaped)


def _is_comment(line: bytes) -> bool:
    # After a lone carriage return, an editor shows a new line, which may name a file.
    return line.startswith(b"#") and b"\r" not in line.rstrip() and not cell_error(os.fsdecode(line))


def parse_list(data: bytes, label: str, kind: Kind = KINDS["sha256"]) -> list[tuple[str, str]]:
    """The digest and the file name of each line. One bad line refuses the list: it may hide a file."""
    data = os.fsencode(decode(data, label)) if encoding_of(data) == "utf-16" else data
    entries = []
    for number, raw in enumerate(data.split(b"\n") if b"\n" in data else data.split(b"\r"), 1):
        line = raw.removeprefix(codecs.BOM_UTF8).removesuffix(b"\r").lstrip(b" \t")
        if not line or _is_comment(line):
            continue
        match = _PLAIN.fullmatch(line) or _TAGGED.fullmatch(line)
        digits = len(match["digest"]) if match else 0
        if not match or digits != kind.digits:
            fitting = next((name for name, other in KINDS.items() if other.digits == digits), None)
            raise FormatError(
                f"{label}: line {number} is not {kind.title} followed by two spaces and a file name. "
                + (
                    f"If the list is of that kind, pass --kind {fitting}."
                    if fitting
                    else "Mend or remove it."
                )
            )
        name = match["name"]
        if match["escaped"]:
            name = re.sub(rb"\\[\\nr]", lambda escape: _UNESCAPES[escape[0]], name)
        if name.endswith((b" ", b"\t")) and not os.path.lexists(name):  # An editor's, and not the name's.
            name = name.rstrip(b" \t")
        entries.append((kind.spell(match["digest"].decode()), os.fsdecode(name)))
    if not entries:
        raise FormatError(f"{label}: the list names no files. Write one with `rxhash sum FILE... > LIST`.")
    return entries


def _warn_of_pointer(name: str) -> None:
    """No site knows the hash of a pointer, so looking it up would wrongly show the model to be unknown."""
    with contextlib.suppress(OSError, FormatError):
        file = sized_file(name) if has_weights_suffix(name) else None
        if file and file.read(0, min(file.size, len(_LFS_POINTER))) == _LFS_POINTER:
            warn(
                f"{label_of(name)}: this is a Git LFS pointer, so its hash is not the model's. Run `git lfs pull`."
            )


def sums_of(names: Sequence[str], kind: Kind, workers: Workers) -> Iterator[str | OSError | RxhashError]:
    """Each file's hash of this kind, or its error, in order."""
    if kind.recipe == WHOLE_FILE:
        for name in names:
            _warn_of_pointer(name)
    for outcome in hash_files([(name, kind.recipe) for name in names], workers):
        yield kind.spell(outcome) if isinstance(outcome, str) else outcome
