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
from .._diff.findings import Difference, Unchecked, Weight
from .._diff.not_finite import overflows
from .._diff.sides import cast_difference, describe_cast, describe_dtype
from .._diff.verdict import Ledger, Outcome, Sort
from .._hashing.zeros import tree_of_zeros
from .asking import RankAnswer
from .boxes import Box, volume, whole_box
from .messages import Slice
from .reference import Reference, ReferenceBox

#: Old checkpoints hold masks and tables that every loader computes for itself.
_NO_WEIGHT = re.compile(
    r"(rotary_emb\.(inv_freq|cos_cached|sin_cached)|\.position_ids|\.(attn|attention)\.(masked_)?bias)$"
)
_EMBEDDING = re.compile(
    r"(^|\.)(lm_head|output|embed_out|embed_in|embed_tokens|embeddings|word_embeddings|wte)\.weight$"
)
_MOST_RANKS = 8


def _whole(reference: Reference, name: str) -> ReferenceBox:
    return ReferenceBox(name, whole_box(reference.tensors[name].shape))


def _dtype(reference: Reference, piece: Slice) -> str:
    return (reference.listing[piece.tensor].dtype, *piece.casts)[-1]


def _is_narrow(reference: Reference, ranks: Sequence[RankAnswer]) -> bool:
    return any(_dtype(reference, each) in ("BF16", "F16") for rank in ranks for each in rank.answer["slices"])


def _with_parts(
    reference: Reference, ranks: Sequence[RankAnswer]
) -> Iterator[tuple[RankAnswer, Slice, list[ReferenceBox]]]:
    """Each slice, with what it may equal. The last is what it should equal.

    A 16-bit engine keeps a few tensors in float32, and the caller's `cast` need not have reached those.
    """
    is_narrow = _is_narrow(reference, ranks)
    for rank in ranks:
        for piece in rank.answer["slices"]:
            name = reference.names[reference.listing[piece.tensor].name]
            part = ReferenceBox(name, piece.box, piece.casts)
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


def wanted_parts(reference: Reference, ranks: Sequence[RankAnswer]) -> Iterator[ReferenceBox]:
    kept = {listed for name, listed in reference.names.items() if reference.filters.keeps(name)}
    for _, _, parts in _with_parts(reference, ranks):
        yield from (part for part in parts if part.name in kept)
    yield from (_whole(reference, name) for name in _possible_ties(reference, ranks))


def _from_receipts(reference: Reference, ranks: Sequence[RankAnswer]) -> dict[ReferenceBox, str]:
    """The digests of boxes of a manifest's tensors. One rank's receipt holds for its replicas too."""
    if reference.manifest is None:
        return {}
    found = {}
    for _, piece, (part, *_) in _with_parts(reference, ranks):
        for receipt in piece.receipts:
            if receipt.whole == reference.manifest.tensors[part.name].digest:
                found[part] = receipt.part
    return found


def _loses_bits(old: str, new: str) -> bool:
    return new != old and BITS[new] <= BITS[old]


#: For each name that some rank says something about: what the first says, and which ranks do.
_Said = dict[str, tuple[str, list[RankAnswer]]]


class _Seen(NamedTuple):
    """One slice on one rank."""

    rank: RankAnswer
    piece: Slice
    is_equal: bool
    #: The engine keeps it in float32, and it has only the bits that the caller's `cast` leaves.
    is_rounded: bool
    #: False if the reference is a manifest, and no receipt says what it has in this box.
    is_known: bool


def on_ranks(kind: str, name: str, note: str, ranks: Iterable[RankAnswer]) -> Difference:
    labels = {rank.number: rank.label for rank in ranks}
    numbers = tuple(sorted(labels))
    place = "on ranks " if len(numbers) > 1 else "on rank "
    place += ", ".join(labels[number] for number in numbers[:_MOST_RANKS])
    if len(numbers) > _MOST_RANKS:
        place += f" and {len(numbers) - _MOST_RANKS:,} more"
    return Difference(kind, name, note=note, place=place, ranks=numbers)


def adapter_title(name: str) -> str:
    return f"adapter {name}"


def unnamed_adapters(ranks: Sequence[RankAnswer], named: Sequence[str]) -> Outcome:
    """No option narrows this, as a request for such an adapter gets other outputs than the reference gives."""
    note = "the engine has loaded it. Unload it, or check it with adapter= (--adapter) and allow any others"
    differences = []
    for name in sorted({name for rank in ranks for name in rank.answer["adapters"]}.difference(named)):
        holders = (rank for rank in ranks if name in rank.answer["adapters"])
        differences.append(on_ranks("unchecked", adapter_title(name), note, holders))
    return Outcome(Sort.TENSOR, differences=differences)


class EngineJudge:
    """Gives an outcome to each tensor of the reference, and to each of the engine's that none of them fills."""

    def __init__(
        self,
        reference: Reference,
        ranks: Sequence[RankAnswer],
        digests: Mapping[ReferenceBox, str],
        lacks_a_wanted_name: bool,
    ) -> None:
        """`lacks_a_wanted_name` tells whether `include` may ask for a tensor that the reference doesn't have."""
        self._reference = reference
        self._ranks = ranks
        self._digests = {**digests, **_from_receipts(reference, ranks)}
        self._is_narrow = _is_narrow(reference, ranks)
        self._lacks_a_wanted_name = lacks_a_wanted_name
        self._seen: dict[str, list[_Seen]] = {}
        self._boxes: dict[str, list[Box]] = {}
        self._filled_in_part: set[str] = set()
        for rank, piece, parts in _with_parts(reference, ranks):
            self._note(rank, piece, parts)
        self._refused, self._untraced = self._by_name("refused"), self._by_name("untraced")
        self._unsealed = self._by_name("unsealed")
        self._broken = self._by_name("broken")
        self._ties = _possible_ties(reference, ranks)

    def ledger(self) -> Ledger:
        reference = self._reference
        keeps = reference.filters.keeps
        tied: dict[str, list[str]] = {}
        for name, listed in reference.names.items():
            if keeps(name):
                tied.setdefault(listed, []).append(name)
        outcomes = [self._judge(listed, names) for listed, names in tied.items()]
        unfilled = self._by_name("unfilled")
        spoiled = self._by_name("spoiled")
        outcomes += (self._judge_parameter(name, unfilled, spoiled) for name in unfilled | spoiled)
        # No checkpoint holds the engine's other tensors, and no engine is asked about the reference's other items.
        derived = list(
            filter(keeps, dict.fromkeys(n for rank in self._ranks for n in rank.answer["unchecked"]))
        )
        beside = list(filter(keeps, dict.fromkeys(reference.beside)))
        files = list(reference.source.side_files)
        outcomes.append(
            Outcome(Sort.VALUE, beside, derived, outside=list(map(Unchecked, [*derived, *beside])))
        )
        outcomes.append(Outcome(Sort.FILE, files, outside=[Unchecked(name, Weight.OTHER) for name in files]))
        if not reference.ranks:  # A shard can't be read by itself.
            outcomes.append(overflows((reference.tensors[name] for name in tied), reference.workers))
        items = {
            Sort.TENSOR: (list(filter(keeps, reference.names)), list(unfilled | spoiled)),
            Sort.VALUE: (beside, derived),
            Sort.FILE: (files, []),
        }
        return Ledger(items, outcomes)

    def _judge_parameter(self, name: str, unfilled: _Said, spoiled: _Said) -> Outcome:
        filters = self._reference.filters
        is_kept = filters.keeps(name)
        differences = []
        outside = []
        if name in unfilled and not filters.rules.excludes(name):
            # What a fused parameter lacks has no name here, so it may be just what `include` asks for.
            if is_kept or (name in self._filled_in_part and self._lacks_a_wanted_name):
                differences.append(on_ranks("unexpected", name, *unfilled[name]))
            else:
                outside.append(Unchecked(name, Weight.SUSPECT, unfilled[name][0]))
        if name in spoiled and is_kept:
            differences.append(on_ranks("changed", name, *spoiled[name]))
        return Outcome(Sort.TENSOR, (), [name], differences, outside)

    def _note(self, rank: RankAnswer, piece: Slice, parts: list[ReferenceBox]) -> None:
        is_equal = any(self._digests.get(part) == piece.digest for part in parts)
        is_rounded = is_equal and self._digests.get(parts[-1]) != piece.digest
        seen = _Seen(rank, piece, is_equal, is_rounded, parts[0] in self._digests)
        self._seen.setdefault(self._reference.listing[piece.tensor].name, []).append(seen)
        self._boxes.setdefault(parts[0].name, []).append(piece.box)
        self._filled_in_part.add(rank.answer["parameters"][piece.parameter])

    def _by_name(self, key: str) -> _Said:
        found: _Said = {}
        for rank in self._ranks:
            for name, why in rank.answer[key].items():  # type: ignore[literal-required]
                found.setdefault(name, (why, []))[1].append(rank)
        return found

    def _beyond_a_manifest(self, name: str, seen: Sequence[_Seen]) -> str:
        """Why the manifest can't vouch for slices in another dtype, if it can't."""
        manifest = self._reference.manifest
        listed = self._reference.tensors[self._reference.names[name]].dtype
        for casts in {each.piece.casts for each in seen if each.piece.casts} if manifest else ():
            held = describe_dtype(casts[-1])
            if any(_loses_bits(listed, cast) for cast in casts):
                return (
                    f"the engine holds it in {held}, and digests can't be cast. Make them with cast={held!r}"
                )
            if manifest and manifest.options.get("cast") and self._is_narrow:
                return (
                    f"the engine keeps it in {held}, and the digest was made with a cast that may have rounded it. "
                    "Give cast= as {glob: dtype}, with the sender's own dtype for this name"
                )
        return ""

    def _is_zero(self, piece: Slice) -> bool:
        dtype = _dtype(self._reference, piece)
        return piece.digest == tree_of_zeros(
            size_of(dtype, tuple(stop - start for start, stop in piece.box)) or 0
        )

    def _compare(self, name: str) -> Iterator[Difference]:
        seen = self._seen.get(name, ())
        differing = [each for each in seen if not each.is_equal]
        certain = [each for each in differing if each.is_known]
        # Their receipts show that these are slices of some other tensor.
        foreign = [
            each for each in differing if any(r.part == each.piece.digest for r in each.piece.receipts)
        ]
        beyond = self._beyond_a_manifest(name, seen)
        if name in self._broken:
            why, ranks = self._broken[name]
            yield on_ranks("changed", name, why, [*ranks, *(each.rank for each in certain)])
        elif beyond:
            yield Difference("unchecked", name, note=beyond)
        elif certain:
            kind = "zeroed" if all(self._is_zero(each.piece) for each in certain) else "changed"
            yield on_ranks(kind, name, "", (each.rank for each in certain))
        elif foreign:
            kind = "zeroed" if all(self._is_zero(each.piece) for each in differing) else "changed"
            if kind == "zeroed" or len({each.rank.number for each in differing}) == 1:
                yield on_ranks(kind, name, "", (each.rank for each in differing))
            else:
                yield Difference(kind, name, note="a digest of the whole tensor can't tell on which rank")
        elif differing:
            note = "no ranks could join its slices into one digest. Check it against the weights themselves"
            yield on_ranks("unchecked", name, note, (each.rank for each in differing))
        elif name in self._unsealed:
            yield on_ranks("unchecked", name, *self._unsealed[name])
        elif name in self._untraced:
            yield on_ranks("unchecked", name, *self._untraced[name])

    def _judge(self, listed: str, names: list[str]) -> Outcome:
        """One tensor, under those of its names that the options keep."""
        differences = [each for name in names for each in self._compare(name)]
        outside = []
        # A slice that can't be followed is not among the boxes, and already has its finding.
        if not any(name in self._untraced or name in self._unsealed for name in names):
            if listed not in self._boxes and names[0] not in self._refused and _NO_WEIGHT.search(names[0]):
                outside.append(Unchecked(names[0], Weight.SUSPECT, "the engine computes this for itself"))
            else:
                differences += self._lacking(listed, names[0])
        differences += self._narrowed(listed, names)
        for name in names if listed in self._boxes else ():
            is_known = name in self._seen or name in self._untraced or name in self._unsealed
            if not (is_known or _EMBEDDING.search(name) or name in self._reference.declared_ties):
                note = "the engine loads its values only under another name"
                differences.append(Difference("missing", name, note=note))
        is_compared = any(name in self._seen for name in names)
        has_values = is_compared and self._reference.tensors[listed].nbytes > 0
        return Outcome(Sort.TENSOR, names, (), differences, outside, int(is_compared), has_values)

    def _lacking(self, listed: str, name: str) -> Iterator[Difference]:
        """Nothing, if each of the tensor's elements is held by some rank."""
        shape = self._reference.tensors[listed].shape
        total = math.prod(shape)
        held = volume(self._boxes.get(listed, ()))
        if held == total:
            return
        error = next(filter(None, (rank.answer["loader_error"] for rank in self._ranks)), "")
        twins = [each for each in self._ties if each in self._boxes] if listed in self._ties else []
        if name in self._refused:
            note = (
                f"the engine's loader refuses this name or the shape {list(shape)}: {self._refused[name][0]}"
            )
        elif held:
            note = f"no rank holds {total - held:,} of its {counted(total, 'element')}"
        elif error:
            note = f"the engine's loader stopped before it: {error}"
        elif not twins:
            note = "the engine's loader passes it over"
        else:
            if not any(self._are_copies(listed, twin) for twin in twins):
                yield Difference(
                    "changed", name, note=f"the engine ties it to {twins[0]}, which has other values"
                )
            return
        yield Difference("missing", name, note=note)

    def _are_copies(self, name: str, other: str) -> bool:
        first, second = (_whole(self._reference, each) for each in (name, other))
        return first.box == second.box and self._digests[first] == self._digests[second]

    def _narrowed(self, listed: str, names: list[str]) -> Iterator[Difference]:
        """The engine holds what its loader makes of the tensor, which is less if the loader narrows it."""
        old = self._reference.tensors[listed].dtype
        for name in () if self._reference.manifest else names:
            routes = {each.piece.casts for each in self._seen.get(name, ()) if each.is_equal}
            losses = {(cast, route[-1]) for route in routes for cast in route if _loses_bits(old, cast)}
            detours = sorted((cast, new) for cast, new in losses if _loses_bits(new, cast))
            if detours:
                cast, new = detours[0]
                yield Difference(
                    "changed", name, note=f"{describe_cast(old, new)} through {describe_dtype(cast)}"
                )
            elif losses:
                yield cast_difference(name, None, old, min(new for _, new in losses))
            elif any(each.is_rounded for each in self._seen.get(name, ())):
                note = (
                    f"the engine keeps it in float32, but it was rounded to {describe_dtype(old)} on the way"
                )
                yield Difference("widened", name, note=note, dtype="F32")
