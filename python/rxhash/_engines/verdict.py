"""Judges the answers of an engine's ranks.

A match needs every slice equal, every parameter filled, and every element of the reference held somewhere.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from .._base.dtypes import BITS, size_of
from .._base.text import counted
from .._diff.findings import Finding, Unchecked, Weight
from .._diff.measure import describe_cast
from .._hashing.zeros import tree_of_zeros
from .asking import RankAnswer
from .boxes import Box, volume
from .messages import Slice
from .reference import Part, Reference

#: Old checkpoints hold masks and tables that every loader computes for itself.
_NO_WEIGHT = re.compile(
    r"(rotary_emb\.(inv_freq|cos_cached|sin_cached)|\.position_ids|\.(attn|attention)\.(masked_)?bias)$"
)
_EMBEDDING = re.compile(
    r"(^|\.)(lm_head|output|embed_out|embed_in|embed_tokens|embeddings|word_embeddings|wte)\.weight$"
)
_MOST_RANKS = 8


def _whole(reference: Reference, name: str) -> Part:
    return Part(name, tuple((0, size) for size in reference.tensors[name].shape))


def _dtype(reference: Reference, piece: Slice) -> str:
    return (reference.listing[piece.tensor].dtype, *piece.casts)[-1]


def _with_parts(
    reference: Reference, ranks: Sequence[RankAnswer]
) -> Iterator[tuple[RankAnswer, Slice, list[Part]]]:
    """Each slice, with what it may equal.

    A 16-bit engine keeps a few tensors in float32, and the caller's `cast` need not have reached those.
    """
    is_narrow = any(
        _dtype(reference, each) in ("BF16", "F16") for rank in ranks for each in rank.answer["slices"]
    )
    for rank in ranks:
        for piece in rank.answer["slices"]:
            name = reference.names[reference.listing[piece.tensor].name]
            part = Part(name, piece.box, piece.casts)
            is_cast = reference.stored_dtype(name) != reference.tensors[name].dtype
            is_kept_wide = is_cast and is_narrow and piece.casts[-1:] == ("F32",)
            yield rank, piece, [part, part._replace(is_uncast=True)] if is_kept_wide else [part]


def _possible_ties(reference: Reference, ranks: Sequence[RankAnswer]) -> list[str]:
    """A checkpoint may hold a tied head twice, and the engine then loads only one of the two."""
    if not all(rank.answer["ties_embeddings"] for rank in ranks):
        return []
    names = [name for name in reference.tensors if _EMBEDDING.search(name)]
    loaded = {
        reference.names[reference.listing[each.tensor].name]
        for rank in ranks
        for each in rank.answer["slices"]
    }
    return [] if loaded.issuperset(names) else names


def wanted_parts(reference: Reference, ranks: Sequence[RankAnswer]) -> Iterator[Part]:
    kept = {listed for name, listed in reference.names.items() if reference.filters.keeps(name)}
    for _, _, parts in _with_parts(reference, ranks):
        yield from (part for part in parts if part.name in kept)
    yield from (_whole(reference, name) for name in _possible_ties(reference, ranks))


def _loses_bits(old: str, new: str) -> bool:
    return BITS[new] <= BITS[old]


class _Seen(NamedTuple):
    """One slice on one rank."""

    rank: RankAnswer
    piece: Slice
    is_equal: bool


class Verdict:
    """Judges when it is made. The outcome is in `findings`, `unchecked`, `compared` and `ranks_at_fault`."""

    def __init__(
        self, reference: Reference, ranks: Sequence[RankAnswer], digests: Mapping[Part, str]
    ) -> None:
        self._reference, self._ranks, self._digests = reference, ranks, digests
        self.findings: list[Finding] = []
        self.unchecked: list[Unchecked] = []
        self.ranks_at_fault: set[int] = set()
        self._seen: dict[str, list[_Seen]] = {}
        self._boxes: dict[str, list[Box]] = {}
        #: The parameters of each rank in which some slice is equal, which shows that they were not repacked.
        self._intact: set[tuple[int, int]] = set()
        for rank, piece, parts in _with_parts(reference, ranks):
            self._note(rank, piece, parts)
        self._refused, self._untraced = self._by_name("refused"), self._by_name("untraced")
        self._ties = _possible_ties(reference, ranks)
        self._names: dict[str, list[str]] = {}
        for name, listed in reference.names.items():
            self._names.setdefault(listed, []).append(name)
        self.compared = 0
        for listed, names in self._names.items():
            if kept := [name for name in names if reference.filters.keeps(name)]:
                self._judge(listed, kept)
        self._judge_parameters()
        others = dict.fromkeys(name for rank in ranks for name in rank.answer["unchecked"])
        self.unchecked += map(Unchecked, filter(reference.filters.keeps, others))

    def _judge_parameters(self) -> None:
        filters = self._reference.filters
        # What a fused parameter lacks has no name here, so it may be just what `include` asks for.
        in_part = {
            rank.answer["parameters"][each.parameter][0]
            for rank in self._ranks
            for each in rank.answer["slices"]
        }
        for name, (why, ranks) in self._by_name("unfilled").items():
            is_excluded = any(matches(name) for matches in filters.exclude.values())
            if filters.keeps(name) or (name in in_part and not is_excluded):
                self._add("unexpected", name, why, ranks)
            elif not is_excluded:
                self.unchecked.append(Unchecked(name, Weight.SUSPECT, why))
        for name, (why, ranks) in self._by_name("spoiled").items():
            if filters.keeps(name):
                self._add("changed", name, why, ranks)

    def _note(self, rank: RankAnswer, piece: Slice, parts: list[Part]) -> None:
        is_equal = any(self._digests.get(part) == piece.digest for part in parts)
        self._seen.setdefault(self._reference.listing[piece.tensor].name, []).append(
            _Seen(rank, piece, is_equal)
        )
        self._boxes.setdefault(parts[0].name, []).append(piece.box)
        if is_equal:
            self._intact.add((rank.number, piece.parameter))

    def _by_name(self, key: str) -> dict[str, tuple[str, list[RankAnswer]]]:
        """For each name that some rank says something about: what the first says, and which ranks do."""
        found: dict[str, tuple[str, list[RankAnswer]]] = {}
        for rank in self._ranks:
            for name, why in rank.answer[key].items():  # type: ignore[literal-required]
                found.setdefault(name, (why, []))[1].append(rank)
        return found

    def _add(self, kind: str, name: str, why: str, ranks: Iterable[RankAnswer] = ()) -> None:
        labels = {rank.number: rank.label for rank in ranks}
        self.ranks_at_fault.update(labels)
        shown = ", ".join(labels[number] for number in sorted(labels)[:_MOST_RANKS])
        more = f" and {len(labels) - _MOST_RANKS:,} more" * (len(labels) > _MOST_RANKS)
        where = f"on rank{'s' * (len(labels) > 1)} {shown}{more}" * bool(labels)
        self.findings.append(Finding(kind, name, detail="; ".join(filter(None, (where, why)))))
        if kind == "unchecked":
            self.unchecked.append(Unchecked(name, Weight.STATE))

    def _doubt(self, seen: _Seen) -> str:
        is_intact = (seen.rank.number, seen.piece.parameter) in self._intact
        doubt = seen.rank.answer["parameters"][seen.piece.parameter][1]
        return "" if is_intact and "repack" in doubt else doubt

    def _is_zero(self, piece: Slice) -> bool:
        dtype = _dtype(self._reference, piece)
        return piece.digest == tree_of_zeros(
            size_of(dtype, tuple(stop - start for start, stop in piece.box)) or 0
        )

    def _judge(self, listed: str, names: list[str]) -> None:
        """One tensor, under those of its names that the options keep."""
        self.compared += any(name in self._seen for name in names)
        count = len(self.findings)
        for name in names:
            differing = [each for each in self._seen.get(name, ()) if not each.is_equal]
            if certain := [each for each in differing if not self._doubt(each)]:
                kind = "zeroed" if all(self._is_zero(each.piece) for each in certain) else "changed"
                self._add(kind, name, "", (each.rank for each in certain))
            elif differing:
                why = f"it differs, but {self._doubt(differing[0])}"
                self._add("unchecked", name, why, (each.rank for each in differing))
            elif name in self._untraced:
                self._add("unchecked", name, *self._untraced[name])
        if len(self.findings) == count and not self._is_lacking(listed, names):
            self._note_rounding(listed, names)
        for name in names if listed in self._boxes else ():
            is_known = name in self._seen or name in self._untraced
            if not (is_known or _EMBEDDING.search(name) or name in self._reference.declared_ties):
                self._add("missing", name, "the engine loads its values only under another name")

    def _is_lacking(self, listed: str, names: list[str]) -> bool:
        """Add a finding unless each of the tensor's elements is held by some rank."""
        total, name = math.prod(self._reference.tensors[listed].shape), names[0]
        held = volume(self._boxes.get(listed, ()))
        if held == total:
            return False
        error = next(filter(None, (rank.answer["loader_error"] for rank in self._ranks)), "")
        twins = [each for each in self._ties if each in self._boxes] if listed in self._ties else []
        if name in self._refused:
            shape = list(self._reference.tensors[listed].shape)
            self._add(
                "missing",
                name,
                f"the engine's loader refuses this name or the shape {shape}: {self._refused[name][0]}",
            )
        elif held:
            self._add("missing", name, f"no rank holds {total - held:,} of its {counted(total, 'element')}")
        elif _NO_WEIGHT.search(name):
            self.unchecked.append(Unchecked(name, Weight.SUSPECT, "the engine computes this for itself"))
        elif error:
            self._add("missing", name, f"the engine's loader stopped before it: {error}")
        elif not twins:
            self._add("missing", name, "the engine's loader passes it over")
        elif not any(self._are_copies(listed, twin) for twin in twins):
            self._add("changed", name, f"the engine ties it to {twins[0]}, which has other values")
        return True

    def _are_copies(self, name: str, other: str) -> bool:
        first, second = (_whole(self._reference, each) for each in (name, other))
        return first.box == second.box and self._digests[first] == self._digests[second]

    def _note_rounding(self, listed: str, names: list[str]) -> None:
        """The engine holds what its loader makes of the tensor, which is less if the loader narrows it."""
        dtype = self._reference.tensors[listed].dtype
        for name in names:
            casts = {cast for each in self._seen.get(name, ()) for cast in each.piece.casts}
            if narrow := sorted(cast for cast in casts - {dtype} if _loses_bits(dtype, cast)):
                self._add("rounded", name, describe_cast(dtype, narrow[0]))
