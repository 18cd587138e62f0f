"""Opens a source on every rank, and has the ranks tell each other what they hold."""

from __future__ import annotations

import contextlib
import math
import os
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from .. import _native
from .._base.dtypes import BITS
from .._base.json_digest import json_digest
from .._base.parsing import glob
from .._base.text import quoted, shown
from .._errors import FormatError, WrongTypeError
from .._frameworks.torch.loaders.view import PartOfSharded
from .._frameworks.torch.stacks.stack import Shard
from .._frameworks.torch.tensors import DTYPE_NAMES, from_torch
from .._frameworks.walk import DetachedShard
from .._hashing.digester import Digester
from .._hashing.options import DigestOptions
from .._tensor.base import Refused, Tensor
from .._tensor.mosaic import Tile
from .._tensor.source import Bulk, Group, Source
from .._tensor.views import Outline, cast_to, cut_out, part_of
from .collectives import Ranks
from .model import GlobalTensor, Roster, TensorOnRank, global_tensors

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


class SharedModel:
    """What the ranks hold together. It has no tensor and no digest, so it serves for as long as no listing changes."""

    def __init__(
        self, tensors: list[GlobalTensor], aliases: dict[str, str], on_devices: bool, key: bytes
    ) -> None:
        self.tensors = tensors
        self.aliases = aliases
        #: Whether every rank can hash its shards on its GPU, so that they need not leave those.
        self.on_devices = on_devices
        #: A random name, which is the same on all ranks.
        self.key = key
        #: How this rank hashes its share, once that has been worked out.
        self.plan: Any = None


#: For each process group, its latest models, each with the listing that this rank had.
_KEPT: weakref.WeakKeyDictionary[object, list[tuple[object, SharedModel]]] = weakref.WeakKeyDictionary()
_MOST_KEPT = 4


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
    return [(_whole_tile(tensor.shape), tensor)] if tensor.nbytes else []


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


def _tensors(digester: Digester, source: Source, shards: ShardAxes, bulk: Bulk) -> Group:
    if not source.rereadable:
        raise FormatError(
            "A manifest, a stream or an iterable can't be shared out among ranks. Give a model, "
            "a mapping, or a checkpoint."
        )
    everything = Group(columns=_native.Columns())
    for group in source.groups(bulk):
        tensors = with_shards(group.tensors)
        if shards:  # The caller says where they lie, and any that it leaves out must agree as replicas.
            tensors = list(map(_as_plain, tensors))
        everything.extend(digester.transforms.apply(group.with_tensors(tensors)))
    return everything


def columns_of(opened: RankSource) -> _native.Columns:
    assert opened.group.columns is not None
    return opened.group.columns


def _whole_tile(shape: tuple[int, ...]) -> Tile:
    return Tile((0,) * len(shape), shape)


def _described(opened: RankSource) -> Iterator[tuple[str, TensorOnRank, bool]]:
    """Each of this rank's tensors, and whether a stack has said where it lies. Those in columns come first."""
    columns = columns_of(opened)
    for (name, _, shape, _, dtype, is_array, *_), tag in zip(columns.unpacked(), columns.tags(), strict=True):
        whole, offsets = tag or (shape, _whole_tile(shape).offsets)
        tiles = () if offsets is None else (Tile(offsets, shape),)
        yield (
            name,
            TensorOnRank(dtype, whole, math.prod(whole) * BITS[dtype] // 8, is_array, tiles),
            bool(tag),
        )
    yield from map(_description, opened.group.tensors)


def _description(tensor: Tensor) -> tuple[str, TensorOnRank, bool]:
    tiles = tuple(tile for tile, _ in tiles_of(tensor))
    layout = TensorOnRank(tensor.dtype, tensor.shape, tensor.nbytes, tensor.from_numpy, tiles)
    return tensor.name, layout, isinstance(tensor, _Sharded)


def _roster(opened: RankSource, shards: ShardAxes) -> tuple[Roster, list[TensorOnRank], set[str]]:
    """With this rank's layouts, and the patterns of `shards` that match here. The first to match a tensor wins."""
    patterns = [(pattern, glob(pattern), axis) for pattern, axis in (shards or {}).items()]
    aliases = opened.group.aliases or {}
    further: dict[str, list[str]] = {}
    for alias, name in aliases.items():
        further.setdefault(name, []).append(alias)
    kinds: dict[str, int] = {}
    layouts: dict[TensorOnRank, int] = {}
    matched: set[str] = set()
    for name, layout, is_placed in _described(opened):
        names = [name, *further.get(name, ())]
        hits = [
            (text, axis) for text, matches, axis in patterns if not is_placed and any(map(matches, names))
        ]
        matched.update(text for text, _ in hits)
        axis = hits[0][1] if hits else None
        if axis is not None:
            ndim = len(layout.shape)
            if not (type(axis) is int and -ndim <= axis < ndim):
                raise FormatError(
                    f"shards= gives {quoted(name)} the axis {shown(axis)}, but its shape is "
                    f"{list(layout.shape)}. Check shards=."
                )
            layout = layout._replace(axis=axis % ndim)
        kinds[name] = layouts.setdefault(layout, len(layouts))
    return Roster(kinds, aliases), list(layouts), matched


def _work_out(ranks: Ranks, opened: RankSource, shards: ShardAxes, is_on_device: bool) -> SharedModel:
    """Only the first of the ranks that have a roster sends it."""

    def describe() -> tuple[Roster, tuple[str, list[TensorOnRank], set[str], bool, bytes]]:
        roster, layouts, matched = _roster(opened, shards)
        return roster, (json_digest(roster, canonical=False), layouts, matched, is_on_device, os.urandom(16))

    roster, described = ranks.keep_and_gather(describe)
    digests, layouts, matched, are_on_devices, keys = zip(*described, strict=True)
    for pattern in shards or ():
        if not any(pattern in each for each in matched):
            raise FormatError(
                f"The shards pattern {quoted(pattern)} matches no plain tensor. It applies to the names after split."
            )
    holders: dict[str, list[int]] = {}
    for rank, digest in enumerate(digests):
        holders.setdefault(digest, []).append(rank)
    rosters: list[Any] = [roster]
    if len(holders) > 1:
        rosters = ranks.gather(lambda: roster if holders[digests[ranks.rank]][0] == ranks.rank else None)
    tensors, aliases = global_tensors([(rosters[each[0]], each) for each in holders.values()], layouts)
    return SharedModel(tensors, aliases, all(are_on_devices), keys[0])


def _is_on_device(ranks: Ranks, opened: RankSource) -> bool:
    if not opened.digester.workers.on_device or opened.digester.scheme != "tree":
        return False
    from .._hashing.gpu.rows import device_for_kernels

    tiles = [data for each in opened.group.tensors for _, data in tiles_of(each)]
    device = device_for_kernels(columns_of(opened), tiles)
    return device is not None and ranks.reaches(device)


def share_listings(
    ranks: Ranks,
    open_here: Callable[[], tuple[Digester, Source]],
    is_stored: bool,
    shards: ShardAxes = None,
    in_bulk: bool = False,
) -> tuple[RankSource, SharedModel]:
    """This rank's tensors, and what all hold together. If one rank can't open or list them, all of them raise.

    Every rank can read all of a checkpoint, so its model is empty.
    """
    kept = _KEPT.setdefault(ranks.process_group, [])

    def list_here() -> tuple[
        tuple[RankSource, object, bool], tuple[str, list[tuple[str, str]], bytes | None]
    ]:
        digester, source = open_here()
        is_quick = in_bulk and digester.bulk is Bulk.LIVE and digester.scheme == "tree" and not is_stored
        group = _tensors(digester, source, shards, Bulk.SHARDS if is_quick else Bulk.NONE)
        opened = RankSource(digester, source, group, is_stored)
        options = digester.options
        stored = [(each.name, each.dtype, each.shape) for each in group.tensors] if is_stored else ()
        axes = {pattern: repr(axis) for pattern, axis in (shards or {}).items()}
        request = json_digest([options.scheme, options.whole, options.rules.record(), axes, stored])
        columns = columns_of(opened)
        objects = [] if is_stored else list(map(_description, group.tensors))
        is_on_device = _is_on_device(ranks, opened)
        listing = request, list(axes), is_on_device, columns.outline(), columns.tags(), objects, group.aliases
        key = next((model.key for own, model in kept if own == listing), None)
        return (opened, listing, is_on_device), (request, sorted(digester.transforms.matched), key)

    own, reports = ranks.keep_and_gather(list_here)
    opened, listing, is_on_device = own
    requests, matched, keys = zip(*reports, strict=True)
    if len(set(requests)) > 1:
        raise FormatError(
            "The ranks were given different options, or see different files. Make the same call "
            "on each, on storage that all share."
        )
    opened.digester.transforms.matched.update(*matched)
    if is_stored:
        return opened, SharedModel([], opened.group.aliases or {}, False, b"")
    if keys[0] is not None and len(set(keys)) == 1:
        model = next(model for own, model in kept if own == listing)
    else:
        model = _work_out(ranks, opened, shards, is_on_device)
    kept[:] = [(listing, model), *(each for each in kept if each[0] != listing)][:_MOST_KEPT]
    return opened, model


@contextlib.contextmanager
def open_on_all_ranks(
    ranks: Ranks, given: object, shards: ShardAxes, options: DigestOptions, in_bulk: bool = False
) -> Iterator[tuple[RankSource, SharedModel]]:
    """If one rank can't open it, all of them raise."""
    is_stored = isinstance(given, str | os.PathLike)
    with contextlib.ExitStack() as resources:

        def open_here() -> tuple[Digester, Source]:
            if shards is not None and (is_stored or not isinstance(shards, Mapping)):
                raise WrongTypeError(
                    f"shards is {shown(shards)}. Give {{glob: axis}}, and only for tensors that the ranks hold."
                )
            digester = Digester(options, shards=ranks.size if shards else 1)
            return digester, resources.enter_context(digester.open(given))

        opened, model = share_listings(ranks, open_here, is_stored, shards, in_bulk)
        opened.digester.transforms.check_matched()
        yield opened, model
