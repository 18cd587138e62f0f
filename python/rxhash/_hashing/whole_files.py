"""The hashes of whole files, plain or as people look models up, and the lists in which they are kept.

`hash_input` reads any one file from front to back. `hash_files` gives many local files to the core, which
hashes them side by side, and leaves the rest to `hash_input`.
"""

from __future__ import annotations

import codecs
import contextlib
import hashlib
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple, TypeAlias

from .. import _native
from .._base.parsing import decode, encoding_of
from .._base.text import StrPath, cell_error, is_url, label_of, refuse_address
from .._base.writing import has_weights_suffix
from .._errors import FormatError, RxhashError, warn
from .._formats import gguf, safetensors
from .._formats.gguf import part_of
from .._formats.table import format_of
from .._io.inputs import STEP, Input, Reader
from .._io.opening import open_input
from .._sources import walk
from .._tensor.source import Reading
from .workers import Workers

# The plain hash of a file: the one way in which `sum`, `scan`, signatures and `sha256_file` take it.

#: Files hashed at once: enough to fill the lanes, and under every system's limit of descriptors.
AT_ONCE = 192

#: Gives the bytes of a file that a hash covers. Each piece is valid until the next is taken.
Pieces: TypeAlias = Callable[[Input], Iterator[bytes | memoryview]]


class HashRecipe(NamedTuple):
    """One way to hash a file. By default it is the SHA-256 of all of its bytes."""

    #: Where each covered range of a local file starts and stops. A range stops sooner if the file does.
    ranges: tuple[tuple[int, int], ...] | None = None
    #: For a hash whose bytes only the file's format can tell.
    pieces: Pieces | None = None
    #: The algorithm, if the file is hashed as git does, with its length in front.
    as_git: str | None = None


WHOLE_FILE = HashRecipe()


def standard_input() -> BinaryIO:
    if sys.stdin is None:
        raise FormatError("Standard input is closed. Name a file, or pipe one in.")
    return sys.stdin.buffer


def _sized_file(path: str) -> _native.File | None:
    """The file, unless it must be read to its end: a pipe, a device, or a file under /proc or /sys."""
    refuse_address(path)
    found = os.stat(path)
    # Kernel files claim a size of nothing or of one page, whatever they hold.
    if stat.S_ISREG(found.st_mode) and found.st_size not in (0, 4096):
        return _native.File(path)
    return None


def _covered_ranges(recipe: HashRecipe, size: int) -> list[range]:
    if recipe.ranges is None:
        return [range(size)]
    return [range(min(start, size), min(stop, size)) for start, stop in recipe.ranges]


def _covered_bytes(opened: Input, recipe: HashRecipe, workers: Workers) -> Iterator[bytes | memoryview]:
    size = opened.reader.size
    if recipe.ranges is not None:
        assert opened.file is not None, "only local files are hashed by range"
        for covered in _covered_ranges(recipe, opened.file.size):
            workers.expect(len(covered))
            for start in covered[::STEP]:
                yield opened.file.read(start, min(STEP, covered.stop - start))
        return
    workers.expect(size or 0)
    if recipe.pieces:
        yield from recipe.pieces(opened)
        return
    opened.expect_whole_read(workers.threads)
    buffer = memoryview(bytearray(min(size or STEP, STEP)))
    count = opened.reader.readinto(buffer)
    while count:
        yield buffer[:count]
        count = opened.reader.readinto(buffer)


def hash_input(opened: Input, workers: Workers, recipe: HashRecipe = WHOLE_FILE) -> str:
    state = hashlib.new(recipe.as_git or "sha256", usedforsecurity=False)
    if recipe.as_git:
        state.update(f"blob {opened.reader.size}\0".encode())
    for piece in _covered_bytes(opened, recipe, workers):
        state.update(piece)
        workers.advance(len(piece))
    opened.check_unchanged()
    return state.hexdigest()


def _hash_alone(place: str, recipe: HashRecipe, workers: Workers) -> str | OSError | RxhashError:
    try:
        if place == "-" and recipe == WHOLE_FILE:  # As for sha256sum, it may even be a terminal.
            return hash_input(Input("", Reader(standard_input(), "standard input")), workers)
        with open_input(place) as opened:
            return hash_input(opened, workers, recipe)
    except (OSError, RxhashError) as error:
        return error


def _span_for_the_core(place: str, recipe: HashRecipe) -> tuple[_native.File, int, int] | None:
    """The core takes the SHA-256 of one range of a local file."""
    if place == "-" or is_url(place) or recipe.pieces or recipe.as_git:
        return None
    file = _sized_file(place)
    if file is None:
        return None
    ranges = _covered_ranges(recipe, file.size)
    if len(ranges) != 1:
        return None
    return file, ranges[0].start, len(ranges[0])


def _hash_side_by_side(jobs: Sequence[tuple[str, HashRecipe]], workers: Workers) -> dict[int, str]:
    """The digests of the jobs that the core can do, by their positions."""
    spans = {}
    for position, job in enumerate(jobs):
        with contextlib.suppress(OSError, FormatError):  # The error comes again when the file is read alone.
            span = _span_for_the_core(*job)
            if span:
                spans[position] = span
    nbytes = sum(length for _, _, length in spans.values())
    workers.expect(nbytes)
    try:
        digests = workers.sha256_each(list(spans.values()), nbytes)
    except (OSError, FormatError):
        return {}  # One file failed. Reading them singly spares the others.
    return dict(zip(spans, digests, strict=True))


def hash_files(
    jobs: Sequence[tuple[str, HashRecipe]], workers: Workers
) -> Iterator[str | OSError | RxhashError]:
    """The hash or the error of each path or address, in order. `-` is standard input."""
    for first in range(0, len(jobs), AT_ONCE):
        batch = jobs[first : first + AT_ONCE]
        digests = _hash_side_by_side(batch, workers)
        for position, (place, recipe) in enumerate(batch):
            yield digests.get(position) or _hash_alone(place, recipe, workers)


def sha256_file(path: StrPath) -> str:
    """The SHA-256 of a file's bytes, as `sha256sum` prints it."""
    place = os.fsdecode(path)
    if place == "-":  # Only the commands take this name for standard input.
        place = os.path.join(os.curdir, place)
    (outcome,) = hash_files([(place, WHOLE_FILE)], Workers())
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


# The hashes by which people look models up: llama.cpp's, and Civitai's AutoV2 and AutoV3.


class _LookupHash(NamedTuple):
    """A hash that is the first digits of the SHA-256 of a file, or of a part of it."""

    #: How a message names one such hash.
    title: str
    digits: int = 64
    is_upper: bool = False
    recipe: HashRecipe = WHOLE_FILE

    def spell(self, digest: str) -> str:
        return digest[: self.digits].upper() if self.is_upper else digest[: self.digits].lower()


def _wrong_kind(opened: Input, needed: str, kind: str) -> FormatError:
    return FormatError(
        f"{opened.label}: this is not a {needed} file, and only those have the hash {kind}. Check that it is the "
        "right file, or use --kind autov2 or sha256, which any file has."
    )


def _gguf_tensors(opened: Input) -> Iterator[bytes | memoryview]:
    """The tensors' bytes in the order of the file, without the padding between them."""
    if format_of(opened) is not gguf.FORMAT:
        raise _wrong_kind(opened, "GGUF", "gguf")
    shard = gguf.FORMAT.read(opened, Reading(walk, lenient=True))
    group, part = shard.group(), part_of(shard)
    if not any(tensor.nbytes for tensor in group.tensors):
        raise FormatError(
            f"{opened.label}: it holds no tensor data, so its hash would be that of every such file. Give a file "
            "with weights."
        )
    if part.of > 1:
        warn(f"{opened.label}: it is part {part.number} of {part.of}, and its hash covers no other part.")
    if group.stream:
        for _ in group.stream.windows(1):
            yield from (tensor.read(start, stop) for tensor, start, stop in group.stream.in_window())
        return
    for each in group.tensors:
        yield from (each.read(at, min(at + STEP, each.nbytes)) for at in range(0, each.nbytes, STEP))


def _safetensors_body(opened: Input) -> Iterator[bytes]:
    """Every byte after the header."""
    if format_of(opened) is not safetensors.FORMAT:
        raise _wrong_kind(opened, "safetensors", "autov3")
    reader = opened.reader
    length = _native.Header.json_length(reader.peek(_native.PROBE), opened.label)
    header = _native.Header.parse(reader.read(8 + length)[8:], length, True, opened.label)
    while piece := reader.read(STEP):
        yield piece
    header.check_size(reader.position, opened.label)
    for warning in header.take_warnings():
        warn(f"{opened.label}: {warning}")


KINDS = {
    "sha256": _LookupHash("a SHA-256 digest"),
    "gguf": _LookupHash("a SHA-256 digest", recipe=HashRecipe(pieces=_gguf_tensors)),
    "autov2": _LookupHash("an AutoV2 hash of 10 digits", 10, is_upper=True),
    "autov3": _LookupHash(
        "an AutoV3 hash of 12 digits", 12, is_upper=True, recipe=HashRecipe(pieces=_safetensors_body)
    ),
}


# The list format of GNU `sha256sum`, and the hashes that go into it.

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


def parse_list(data: bytes, label: str, kind: _LookupHash = KINDS["sha256"]) -> list[tuple[str, str]]:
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
        file = _sized_file(name) if has_weights_suffix(name) else None
        if file and file.read(0, min(file.size, len(_LFS_POINTER))) == _LFS_POINTER:
            warn(
                f"{label_of(name)}: this is a Git LFS pointer, so its hash is not the model's. Run `git lfs pull`."
            )


def sums_of(
    names: Sequence[str], kind: _LookupHash, workers: Workers
) -> Iterator[str | OSError | RxhashError]:
    """Each file's hash of this kind, or its error, in order."""
    if kind.recipe == WHOLE_FILE:
        for name in names:
            _warn_of_pointer(name)
    for outcome in hash_files([(name, kind.recipe) for name in names], workers):
        yield kind.spell(outcome) if isinstance(outcome, str) else outcome
