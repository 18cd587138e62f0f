"""Checks recorded hashes against files. A range that several of them cover is hashed once."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from ... import _native
from ..._errors import FormatError
from ..._hashing.sum_lists import AT_ONCE
from ..._hashing.workers import Workers
from ..._io.reader import STEP
from .files import Files
from .outcome import Checksum, Status, unreadable

#: Where a range starts and stops. It stops sooner if the file does.
Range: TypeAlias = tuple[int, int]
WHOLE_FILE = (0, 1 << 64)


class Recipe(NamedTuple):
    """One way to hash a file."""

    ranges: tuple[Range, ...] = (WHOLE_FILE,)
    #: The algorithm, if it is hashed as git does, with its length in front.
    as_git: str | None = None


class Claim(NamedTuple):
    """A hash that something records for a file."""

    file: str
    kind: str
    digest: str
    #: The cause and the remedy, for when the file has another hash.
    complaint: str
    #: The ways in which the hash may have been made. Each is tried only if those before it gave another.
    recipes: tuple[Recipe, ...] = (Recipe(),)
    status_if_wrong: Status = "failed"


def _spans(file: _native.File, recipe: Recipe) -> list[tuple[_native.File, int, int]]:
    bounds = ((min(start, file.size), min(stop, file.size)) for start, stop in recipe.ranges)
    return [(file, start, stop - start) for start, stop in bounds]


def _hash_alone(path: str, recipe: Recipe, workers: Workers) -> str:
    file = _native.File(path)
    start = b"blob %d\0" % file.size if recipe.as_git else b""
    state = hashlib.new(recipe.as_git or "sha256", start, usedforsecurity=False)
    for _, offset, length in _spans(file, recipe):
        workers.expect(length)
        for at in range(0, length, STEP):
            state.update(piece := file.read(offset + at, min(STEP, length - at)))
            workers.advance(len(piece))
    file.check_unchanged()
    return state.hexdigest()


def _hash_side_by_side(jobs: Sequence[tuple[str, Recipe]], workers: Workers) -> dict[tuple[str, Recipe], str]:
    try:
        spans = [_spans(_native.File(path), recipe)[0] for path, recipe in jobs]
        nbytes = sum(length for _, _, length in spans)
        workers.expect(nbytes)
        digests = workers.sha256_each(spans, nbytes)
        for file, _, _ in spans:
            file.check_unchanged()
    except (OSError, FormatError):
        return {}  # One file failed. Reading them singly spares the others.
    return dict(zip(jobs, digests, strict=True))


def check(claims: Sequence[Claim], files: Files, workers: Workers) -> Iterator[Checksum]:
    paths = {claim.file: os.path.realpath(files.path(claim.file)) for claim in claims}
    first = dict.fromkeys((paths[claim.file], claim.recipes[0]) for claim in claims)
    plain = [(path, recipe) for path, recipe in first if len(recipe.ranges) == 1 and not recipe.as_git]
    known: dict[tuple[str, Recipe], str] = {}
    for at in range(0, len(plain), AT_ONCE):
        known |= _hash_side_by_side(plain[at : at + AT_ONCE], workers)

    def digest_of(path: str, recipe: Recipe) -> str:
        if (path, recipe) not in known:
            known[path, recipe] = _hash_alone(path, recipe, workers)
        return known[path, recipe]

    for claim in claims:
        try:
            if any(digest_of(paths[claim.file], recipe) == claim.digest for recipe in claim.recipes):
                yield Checksum(claim.file, claim.kind, "ok")
            else:
                yield Checksum(claim.file, claim.kind, claim.status_if_wrong, claim.complaint)
        except (OSError, FormatError) as error:
            yield unreadable(claim.file, claim.kind, error)
