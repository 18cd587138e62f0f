"""The plain hash of a file: the one way in which `sum`, `scan`, signatures and `sha256_file` take it.

`hash_input` reads any one file from front to back. `hash_files` gives many local files to the core, which
hashes them side by side, and leaves the rest to `hash_input`.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple, TypeAlias

from .. import _native
from .._base.text import StrPath, is_url, refuse_address
from .._errors import FormatError, RxhashError
from .._io.files import STEP, Reader
from .._io.inputs import Input
from .._io.opening import open_input
from .workers import Workers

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


def sized_file(path: str) -> _native.File | None:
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
    file = sized_file(place)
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
