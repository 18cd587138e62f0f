"""Tensors with equal bytes in separate places. These are notes, as cloned layers and experts start so."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator

from ..._hashing.digests import hash_tensors
from ..._hashing.workers import Workers
from ..inventory import CountedTensor, Inventory
from ..problem import Problem
from .roles import COMPUTED_TABLE, TOKEN_EMBEDDING

#: The core's norms are this exact, and their last digits depend on the pieces in which a tensor was read.
_NORM_ERROR = 1e-5
#: So many bytes hold whole elements of every dtype.
_SAMPLE = 256
_HEAD = re.compile(r"(^|\.)(lm_head|output|embed_out|proj_out|decoder)\.weight$")


def _is_distinctive(entry: CountedTensor) -> bool:
    """Whether its values could only be another tensor's by copying."""
    survey = entry.survey
    # Constants, masks and identities have one magnitude wherever they are not zero.
    if math.isclose(
        survey.norm, survey.largest * math.sqrt(entry.finite - survey.zeros), rel_tol=_NORM_ERROR
    ):
        return False
    is_index = not entry.is_floating and not entry.is_matrix
    return not (is_index or entry.is_unsaved or COMPUTED_TABLE.search(entry.name))


def _alike(
    entries: Iterable[CountedTensor], key: Callable[[CountedTensor], Hashable]
) -> list[list[CountedTensor]]:
    """The groups of two or more that share a key."""
    groups: dict[Hashable, list[CountedTensor]] = {}
    for entry in entries:
        groups.setdefault(key(entry), []).append(entry)
    return [group for group in groups.values() if len(group) > 1]


def _sample(entry: CountedTensor) -> bytes:
    assert entry.data is not None
    return bytes(entry.data.read(0, min(_SAMPLE, entry.data.nbytes)))


def _candidates(entries: Iterable[CountedTensor]) -> Iterator[CountedTensor]:
    """Those that may have a copy. In most models there are none, and nothing has to be hashed."""
    for group in _alike(entries, lambda each: (each.dtype, each.shape, each.survey._replace(norm=0))):
        near: dict[str, CountedTensor] = {}
        for first, second in itertools.pairwise(sorted(group, key=lambda each: each.survey.norm)):
            if math.isclose(first.survey.norm, second.survey.norm, rel_tol=_NORM_ERROR):
                near |= {first.name: first, second.name: second}
        if all(each.data for each in near.values()):
            yield from itertools.chain.from_iterable(_alike(near.values(), _sample))
        else:
            yield from near.values()


def check(inventory: Inventory) -> Iterator[Problem]:
    candidates = list(_candidates(filter(_is_distinctive, inventory.entries)))
    digests = {each.name: each.digest for each in candidates}
    if unhashed := [each.data for each in candidates if each.data]:
        # These workers report no progress, because a second read is not in the total that was announced.
        rows = hash_tensors("tree", unhashed, Workers(inventory.workers.threads)).rows()
        digests |= {row[0]: row[4] for row in rows}
    proved = (each for each in inventory.entries if each.name in digests)
    for group in _alike(proved, lambda each: (each.dtype, each.shape, digests[each.name])):
        first, *others = sorted(
            (each.name for each in group), key=lambda name: not TOKEN_EMBEDDING.search(name)
        )
        for name in others:
            is_tied = TOKEN_EMBEDDING.search(first) and (TOKEN_EMBEDDING.search(name) or _HEAD.search(name))
            detail = "as when a tied embedding is stored twice" if is_tied else ""
            yield Problem("copy", name, first, detail, is_note=True)
