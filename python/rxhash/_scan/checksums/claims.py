"""Checks recorded hashes against files. A range that several of them cover is hashed once."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..._hashing.whole_files import WHOLE_FILE, HashRecipe, hash_files
from ..._hashing.workers import Workers
from .files import Files
from .outcome import Checksum, Status, unreadable


class Claim(NamedTuple):
    """A hash that something records for a file."""

    file: str
    kind: str
    digest: str
    #: The cause and the remedy, for when the file has another hash.
    complaint: str
    #: The ways in which the hash may have been made. Each is tried only if those before it gave another.
    recipes: tuple[HashRecipe, ...] = (WHOLE_FILE,)
    status_if_wrong: Status = "failed"


def check(claims: Sequence[Claim], files: Files, workers: Workers) -> Iterator[Checksum]:
    paths = {claim.file: os.path.realpath(files.path(claim.file)) for claim in claims}
    first_tries = list(dict.fromkeys((paths[claim.file], claim.recipes[0]) for claim in claims))
    known = dict(zip(first_tries, hash_files(first_tries, workers), strict=True))

    def judge(claim: Claim) -> Checksum:
        for recipe in claim.recipes:
            job = paths[claim.file], recipe
            if job not in known:
                known[job] = next(hash_files([job], workers))
            outcome = known[job]
            if isinstance(outcome, Exception):
                return unreadable(claim.file, claim.kind, outcome)
            if outcome == claim.digest:
                return Checksum(claim.file, claim.kind, "ok")
        return Checksum(claim.file, claim.kind, claim.status_if_wrong, claim.complaint)

    return map(judge, claims)
