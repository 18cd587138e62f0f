"""Opens a source on every rank, and has the ranks tell each other what they hold."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from .._base.dtypes import BITS
from .._base.json_digest import json_digest
from .._base.parsing import glob
from .._base.text import listed, quoted, shown
from .._errors import FormatError, MismatchError, WrongTypeError
from .._frameworks.torch.loaders.view import PartOfSharded
from .._frameworks.torch.stacks.stack import Shard
from .._frameworks.torch.tensors import DTYPE_NAMES, from_torch
from .._frameworks.walk import DetachedShard
from .._hashing.digester import Digester
from .._hashing.options import DigestOptions
from .._tensor.base import Refused, Tensor
from .._tensor.mosaic import Tile, tiles_exactly
from .._tensor.source import Group, Source
from .._tensor.views import Outline, cast_to, cut_out, part_of
from .collectives import Ranks

# Works out the whole model from what each rank holds, and checks that replicas agree.


class _TensorOnRank(NamedTuple):
    """One tensor, as one rank describes it to the others."""

    dtype: str
    #: The whole shape, or the local one if `axis` is set.
    shape: tuple[int, ...]
    nbytes: int
    from_numpy: bool
    tiles: list[Tile]
    #: The axis on which the ranks' plain tensors are joined.
    axis: int | None = None


class GlobalTensor(NamedTuple):
    """One tensor of the whole model, with the ranks that hold its parts."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    from_numpy: bool
    #: Each tile, with the ranks that hold it. The first rank's bytes are hashed, and the others are replicas.
    holders: dict[Tile, list[int]]

    def outline(self) -> Outline:
        return Outline(self.name, self.dtype, self.shape, self.nbytes, self.from_numpy)


def _join(name: str, on_ranks: dict[int, _TensorOnRank], axis: int) -> GlobalTensor:
    """The tensor that the ranks' plain shards make when they are joined on an axis, in rank order."""
    first = next(iter(on_ranks.values()))
    rest = {(each.dtype, each.axis, each.shape[:axis], each.shape[axis + 1 :]) for each in on_ranks.values()}
    if len(rest) > 1:
        shapes = ", ".join(
            f"{each.dtype} {list(each.shape)}" for each in itertools.islice(on_ranks.values(), 8)
        )
        raise FormatError(
            f"The shards of {quoted(name)} don't add up on axis {axis}: the ranks hold {shapes}. "
            "Check shards=."
        )
    holders, length = {}, 0
    for rank, on_rank in on_ranks.items():
        if on_rank.nbytes:
            holders[
                Tile(tuple(length * (each == axis) for each in range(len(first.shape))), on_rank.shape)
            ] = [rank]
        length += on_rank.shape[axis]
    shape = (*first.shape[:axis], length, *first.shape[axis + 1 :])
    return GlobalTensor(
        name, first.dtype, shape, sum(each.nbytes for each in on_ranks.values()), first.from_numpy, holders
    )


def _global_tensor(name: str, on_ranks: dict[int, _TensorOnRank]) -> GlobalTensor:
    first = next(iter(on_ranks.values()))
    if first.axis is not None:
        return _join(name, on_ranks, first.axis)
    if other := next(
        (each for each in on_ranks.values() if (*each[:2], each.axis) != (*first[:2], None)), None
    ):
        raise FormatError(
            f"Tensor {quoted(name)} is {first.dtype} {list(first.shape)} on one rank and "
            f"{other.dtype} {list(other.shape)} on "
            "another. If the ranks hold shards of it, name its axis in shards=."
        )
    holders: dict[Tile, list[int]] = {}
    for rank, on_rank in on_ranks.items():
        for tile in on_rank.tiles:
            holders.setdefault(tile, []).append(rank)
    if not tiles_exactly(first.shape, list(holders)):
        raise FormatError(
            f"The shards of {quoted(name)} don't add up to {list(first.shape)}. Pass a group that has "
            "all its ranks."
        )
    return GlobalTensor(name, first.dtype, first.shape, first.nbytes, first.from_numpy, holders)


def global_tensors(
    reports: list[tuple[dict[str, _TensorOnRank], dict[str, str]]],
) -> tuple[list[GlobalTensor], dict[str, str]]:
    """The model's tensors and aliases, from those of each rank. All ranks get the same result or error."""
    aliases = {alias: name for _, own in reports for alias, name in own.items()}
    by_name: dict[str, dict[int, _TensorOnRank]] = {}
    for rank, (on_ranks, own) in enumerate(reports):
        for name, on_rank in on_ranks.items():
            if name not in aliases:
                by_name.setdefault(name, {})[rank] = on_rank
        # A rank can't see that its empty shards are tied, so those are not held against it.
        odd = [name for name, on_rank in on_ranks.items() if name in aliases and on_rank.nbytes]
        if odd := odd or [alias for alias, name in own.items() if aliases[alias] != name]:
            raise MismatchError(
                f"Tensor {quoted(odd[0])} is tied to {quoted(aliases[odd[0]])} on some ranks only.", names=odd
            )
    return [_global_tensor(name, on_ranks) for name, on_ranks in by_name.items()], aliases


def require_agreement(claims: Sequence[tuple[str, Mapping[int, Hashable]]], global_ranks: list[int]) -> None:
    """Raise `MismatchError` if replicas differ, and blame the ranks that differ from the majority.

    Each claim is about one part of a tensor. It has the tensor's name, and each holder's digest of that part.
    """
    blamed: dict[int, list[str]] = {}
    undecided: dict[tuple[int, ...], list[str]] = {}
    for name, found in claims:
        value, count = Counter(found.values()).most_common(1)[0]
        if 2 * count <= len(found):
            undecided.setdefault(tuple(sorted(global_ranks[rank] for rank in found)), []).append(name)
            continue
        for rank, each in found.items():
            if each != value:
                blamed.setdefault(global_ranks[rank], []).append(name)
    if not (blamed or undecided):
        return
    lines = ["The replicas disagree."]
    for rank, names in sorted(blamed.items())[:8]:
        lines.append(f"Rank {rank} differs from the majority in {listed(sorted(set(names)))}.")
    if len(blamed) > 8:
        lines.append(f"So do {len(blamed) - 8:,} more ranks.")
    for holders, names in sorted(undecided.items())[:8]:
        which = ", ".join(map(str, holders[:8])) + (" and more" if len(holders) > 8 else "")
        lines.append(
            f"Ranks {which} differ in {listed(sorted(set(names)))}, with no majority to say which is right."
        )
    names = sorted(set(itertools.chain(*undecided.values(), *blamed.values())))
    raise MismatchError("\n".join(lines), names=names, ranks=sorted(blamed))


# Reads the `Shard`s of every stack as global tensors, of which this rank holds some rectangular tiles.


class _Sharded(Outline):
    """A whole tensor, of which this rank can read only the tiles that it holds."""

    __slots__ = ("tie", "tiles")

    def __init__(
        self, name: str, dtype: str, shape: tuple[int, ...], bits: int, tiles: list[tuple[Tile, Tensor]]
    ) -> None:
        super().__init__(name, dtype, shape, math.prod(shape) * bits // 8)
        self.tiles = [(tile, tensor) for tile, tensor in tiles if tensor.nbytes]
        #: Tied tensors have equal values here, even on a rank whose shard is empty.
        self.tie: Hashable | None = None

    def identity(self) -> Hashable | None:
        return self.tie if self.nbytes else None


@cast_to.register
def _cast_each_tile(whole: _Sharded, dtype: str) -> Tensor:
    tiles = [(tile, cast_to(tensor, dtype)) for tile, tensor in whole.tiles]
    return _Sharded(whole.name, dtype, whole.shape, BITS[dtype], tiles)


@part_of.register
def _part_of_each_tile(whole: _Sharded, name: str, axis: int, start: int, size: int | None) -> Tensor:
    def changed(values: tuple[int, ...], new: int) -> tuple[int, ...]:
        return (*values[:axis], *(() if size is None else (new,)), *values[axis + 1 :])

    tiles = []
    for (offsets, sizes), tensor in whole.tiles:
        low = max(start, offsets[axis])
        high = min(start + (1 if size is None else size), offsets[axis] + sizes[axis])
        if low < high:
            own = part_of(tensor, name, axis, low - offsets[axis], None if size is None else high - low)
            tiles.append((Tile(changed(offsets, low - start), changed(sizes, high - low)), own))
    bits = 8 * whole.nbytes // (math.prod(whole.shape) or 1)
    part = _Sharded(name, whole.dtype, changed(whole.shape, size or 0), bits, tiles)
    if whole.tie is not None:
        part.tie = whole.tie, axis, start, size
    return part


def _from_shard(name: str, shard: Shard) -> Tensor:
    """The shard as a `_Sharded`, or as a `Refused` that says why it can't be read."""
    if shard.refusal:
        return Refused(name, shard.refusal)
    dtype = DTYPE_NAMES.get(shard.dtype)
    if dtype in (None, "F4"):
        return Refused(name, f"is a sharded tensor of {shard.dtype}. View it as uint8.")
    tiles = []
    for offsets, values in shard.pieces:
        if not values.numel():
            continue
        local = from_torch(name, values.detach())
        if isinstance(local, Refused):
            return Refused(name, local.cause)
        tiles.append((Tile(offsets, local.shape), local))
    whole = _Sharded(name, DTYPE_NAMES[shard.dtype], tuple(shard.shape), 8 * shard.itemsize, tiles)
    whole.tie = shard.tie
    return whole


#: For plain tensors that are shards, a glob on their names and the axis on which they join.
ShardAxes: TypeAlias = Mapping[str, int | None] | None


class RankReport(NamedTuple):
    """What a rank tells the others before anything is hashed."""

    #: The options and, for a checkpoint, its list of tensors. They must be equal on all ranks.
    request: object
    #: Each option's patterns that matched here. A pattern needs to match on only one rank.
    matched: set[tuple[str, str]]
    #: Empty for a checkpoint, since every rank can read all of it.
    tensors: dict[str, _TensorOnRank]
    aliases: dict[str, str]


class RankSource(NamedTuple):
    """A source as this rank has opened it."""

    digester: Digester
    source: Source
    #: Its tensors, after the options have been applied.
    group: Group
    is_stored: bool


def tiles_of(tensor: Tensor) -> list[tuple[Tile, Tensor]]:
    """The parts of a tensor that this rank can read, each with its place. Empty parts are left out."""
    if isinstance(tensor, _Sharded):
        return tensor.tiles
    return [(Tile((0,) * len(tensor.shape), tensor.shape), tensor)] if tensor.nbytes else []


def _with_shards(tensor: Tensor) -> Tensor:
    """A shard, which one process refuses to read, becomes a tensor of which this rank has tiles."""
    if not (isinstance(tensor, Refused) and isinstance(tensor.value, Shard)):
        return tensor
    whole = _from_shard(tensor.name, tensor.value)
    if isinstance(tensor, PartOfSharded) and isinstance(whole, _Sharded):
        return cut_out(whole, tensor.name, tensor.cut)
    return whole


def with_shards(tensors: list[Tensor]) -> list[Tensor]:
    return [_with_shards(each) for each in tensors]


def _as_plain(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Refused) and isinstance(tensor.value, DetachedShard):
        return tensor.value.part
    return tensor


def _tensors(digester: Digester, source: Source, shards: ShardAxes) -> Group:
    if not source.rereadable:
        raise FormatError(
            "A manifest, a stream or an iterable can't be shared out among ranks. Give a model, "
            "a mapping, or a checkpoint."
        )
    everything = Group()
    for group in source.groups():
        tensors = with_shards(group.tensors)
        if shards:  # The caller says where they lie, and any that it leaves out must agree as replicas.
            tensors = list(map(_as_plain, tensors))
        everything.extend(digester.transforms.apply(group.with_tensors(tensors)))
    return everything


def _shard_axes(opened: RankSource, shards: ShardAxes) -> dict[str, int]:
    """The axis of each plain tensor that `shards` declares to be a shard. The first pattern to match wins."""
    patterns = [(pattern, glob(pattern), axis) for pattern, axis in (shards or {}).items()]
    aliases, axes = opened.group.aliases or {}, {}
    for tensor in opened.group.tensors:
        if not patterns or isinstance(tensor, _Sharded):
            continue
        names = [tensor.name, *(alias for alias, name in aliases.items() if name == tensor.name)]
        hits = [(pattern, axis) for pattern, matches, axis in patterns if any(map(matches, names))]
        opened.digester.transforms.matched.update(("shards", pattern) for pattern, _ in hits)
        if hits and (axis := hits[0][1]) is not None:
            ndim = len(tensor.shape)
            if not (type(axis) is int and -ndim <= axis < ndim):
                raise FormatError(
                    f"shards= gives {quoted(tensor.name)} the axis {shown(axis)}, but its shape is "
                    f"{list(tensor.shape)}. Check shards=."
                )
            axes[tensor.name] = axis % ndim
    return axes


def _report(opened: RankSource, shards: ShardAxes) -> RankReport:
    transforms, tensors, aliases = (
        opened.digester.transforms,
        opened.group.tensors,
        opened.group.aliases or {},
    )
    request = (
        opened.digester.scheme,
        opened.digester.options.whole,
        transforms.rules.record(),
        dict(shards or {}),
    )
    if opened.is_stored:
        listing = json_digest([(tensor.name, tensor.dtype, tensor.shape) for tensor in tensors])
        return RankReport((request, listing), transforms.matched, {}, aliases)
    axes = _shard_axes(opened, shards)
    described = {
        each.name: _TensorOnRank(
            each.dtype,
            each.shape,
            each.nbytes,
            each.from_numpy,
            [tile for tile, _ in tiles_of(each)],
            axes.get(each.name),
        )
        for each in tensors
    }
    return RankReport(request, transforms.matched, described, aliases)


def share_listings(
    ranks: Ranks, open_here: Callable[[], tuple[Digester, Source]], is_stored: bool, shards: ShardAxes = None
) -> tuple[RankSource, list[RankReport]]:
    """This rank's tensors, and every rank's report. If one rank can't open or list them, all of them raise."""

    def list_here() -> tuple[RankSource, RankReport]:
        digester, source = open_here()
        opened = RankSource(digester, source, _tensors(digester, source, shards), is_stored)
        return opened, _report(opened, shards)

    opened, reports = ranks.keep_and_gather(list_here)
    if any(report.request != reports[0].request for report in reports):
        raise FormatError(
            "The ranks were given different options, or see different files. Make the same call "
            "on each, on storage that all share."
        )
    opened.digester.transforms.matched.update(*(report.matched for report in reports))
    return opened, reports


@contextlib.contextmanager
def open_on_all_ranks(
    ranks: Ranks, given: object, shards: ShardAxes, options: DigestOptions
) -> Iterator[tuple[RankSource, list[RankReport]]]:
    """Yield this rank's source and every rank's report. If one rank can't open it, all of them raise."""
    is_stored = isinstance(given, str | os.PathLike)
    with contextlib.ExitStack() as resources:

        def open_here() -> tuple[Digester, Source]:
            if shards is not None and (is_stored or not isinstance(shards, Mapping)):
                raise WrongTypeError(
                    f"shards is {shown(shards)}. Give {{glob: axis}}, and only for tensors that the ranks hold."
                )
            digester = Digester(options, shards=ranks.size if shards else 1)
            return digester, resources.enter_context(digester.open(given))

        opened, reports = share_listings(ranks, open_here, is_stored, shards)
        opened.digester.transforms.check_matched()
        for pattern in shards or ():
            if ("shards", pattern) not in opened.digester.transforms.matched:
                raise FormatError(
                    f"The shards pattern {quoted(pattern)} matches no plain tensor. It applies to the "
                    "names after split."
                )
        yield opened, reports
