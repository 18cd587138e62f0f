"""The weights that an engine should hold, and the digests of boxes of them."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from .._base.closing import Closing
from .._errors import FormatError
from .._frameworks.iterables import IterableSource, is_pairs
from .._frameworks.opening import is_module
from .._hashing.digester import Digester
from .._hashing.options import DigestOptions
from .._hashing.transforms import Transforms
from .._manifest import Manifest, Recorded, extras_of, is_whole
from .._ranks.tap import Tap
from .._tensor.base import ZERO_3, Refused, Tensor
from .._tensor.source import Group, Source
from .._tensor.views import Cut, Outline, cast_to, cut_out, renamed
from .boxes import Box, whole_box
from .messages import Listed

if TYPE_CHECKING:
    from .._ranks.collectives import Ranks

T = TypeVar("T")


class ReferenceBox(NamedTuple):
    """A box of a tensor, by the name that the tensor is listed under, after some casts."""

    name: str
    box: Box
    casts: tuple[str, ...] = ()
    #: Whether to start from the tensor as it is stored, and not from what the caller's `cast` makes of it.
    is_uncast: bool = False


def box_of(tensor: Tensor, box: Box) -> Tensor:
    sizes = tuple(stop - start for start, stop in box)
    return cut_out(tensor, tensor.name, Cut(tuple(start for start, _ in box), sizes, tuple(range(len(box)))))


def in_dtype(tensor: Tensor, dtype: str) -> Tensor:
    return tensor if dtype == tensor.dtype else cast_to(tensor, dtype)


def _is_shard(tensor: Tensor) -> bool:
    if not isinstance(tensor, Refused) or tensor.value is None:
        return False
    from .._frameworks.torch.stacks.table import needs_all_ranks

    return needs_all_ranks(tensor)


def is_peft_model(given: Any) -> bool:
    """It may be wrapped, or be a model of transformers that has had an adapter added."""
    return is_module(given) and any(vars(each).get("peft_config") for each in given.modules())


def require_enabled(model: Any) -> None:
    if is_module(model) and any(vars(each).get("_disable_adapters") for each in model.modules()):
        raise FormatError(
            "The PEFT model's adapter is disabled, so it computes what its base does. Check it outside "
            "disable_adapter(), or give the base."
        )


def is_merged(model: Any) -> bool:
    return any(vars(each).get("merged_adapters") for each in model.modules())


class Reference(Closing):
    """If it is sharded, every rank of the trainer takes each step, and no tensor is gathered."""

    def __init__(self, options: DigestOptions) -> None:
        super().__init__()
        self.ranks: Ranks | None = None
        #: Set if the reference has only the digests of whole tensors, so that no box can be cut from it.
        self.manifest: Manifest | None = None
        self.filters = Transforms(options.rules.only_filters())
        rules = options.rules.without_filters()
        self._digester = Digester(options._replace(scheme="tree", rules=rules, as_saved=True))
        self.workers = self._digester.workers

    def open(self, given: object, is_base: bool = False) -> None:
        """A PEFT model stands for its merge, or with `is_base` for its base."""
        merge = None
        if is_peft_model(given) and is_base:
            from .._adapters.live import without_adapter  # It loads torch.

            given = without_adapter(given)
        elif is_peft_model(given):
            from .._adapters.live_merge import LiveMerge

            merge = LiveMerge(given)
            given = merge.module
        #: Whether its values are those of a merge that was computed here, and that nobody has sent.
        self.is_computed_merge = merge is not None and merge.is_computed
        ties = getattr(given, "all_tied_weights_keys", None) if is_module(given) else None
        #: The names that a model ties to others, of which its checkpoint has only one.
        self.declared_ties = {*ties, *ties.values()} if ties else set()
        if is_pairs(given) and len(dict(given)) == len(given):  # A bucket can be read again, unlike a stream.
            given = dict(given)
        self.source = source = self.resources.enter_context(self._digester.open(given, is_expected=True))
        self._group = Group()
        if source.rereadable:
            for group in source.groups():
                self._group.extend(group)
        else:
            self._take_digests(given)
        if merge:
            self._group.tensors = merge.apply(self._group.tensors)
        if any(map(_is_shard, self._group.tensors)):
            from .._ranks import collectives

            self.ranks = collectives.Ranks(None)
        listings = self.on_each_rank(self._list)
        if any(each != listings[0] for each in listings):
            raise FormatError(
                "The ranks of the trainer hold different tensors, as pipeline stages do. Check its checkpoint instead."
            )

    def _take_digests(self, given: Any) -> None:
        source = self.source
        if isinstance(source, Recorded) and (source.manifest.scheme != "tree" or is_whole(source.manifest)):
            raise FormatError(
                "An engine's ranks can join their slices only into tree digests of tensors. Make the manifest "
                "without scheme= (--scheme) and whole=True (--whole), or give the weights themselves."
            )
        if isinstance(source, IterableSource):  # A tap also reads a stream of shards.
            stream = Tap(iter(given), self._digester)
            collections.deque(stream, maxlen=0)
            manifest = stream.manifest
        else:
            manifest = self._digester.read(source).manifest
        self.manifest = manifest
        self._digester = Digester(DigestOptions(), self.workers)  # The cast is in the digests.
        outlines = [Outline(*each[:4]) for each in manifest.tensors.values()]
        buffers = [Outline(*each[:4]) for each in manifest.buffers.values()]
        self._group = Group(outlines, buffers, extras_of(manifest), dict(manifest.aliases))

    def _list(self) -> list[Listed]:
        tensors = self._group.tensors
        if self.ranks:
            from .._ranks.opening import with_shards

            tensors = with_shards(tensors)
        readable = [
            each for each in tensors if not isinstance(each, Refused) or self.filters.keeps(each.name)
        ]
        stored = Transforms().apply(Group(readable, aliases=self._group.aliases))
        cast = self._digester.transforms.apply(Group(stored.tensors, aliases=stored.aliases))
        self._digester.transforms.check_matched()
        self._stored = {each.name: each for each in stored.tensors}
        self.tensors = {each.name: each for each in cast.tensors}
        #: Every name, with the name that its tensor is listed under.
        self.names = {name: name for name in self.tensors} | (stored.aliases or {})
        if not any(each.nbytes for each in cast.tensors):
            raise FormatError(
                f"There are no values in {self.source.label}, and a check of nothing never passes. "
                + (
                    ZERO_3
                    if cast.tensors
                    else "Check that it is the file, folder or object that holds the weights."
                )
            )
        if any(".lora_A" in name for name in self.names):
            raise FormatError(
                f"There are LoRA factors in {self.source.label}, and no engine holds those among its weights. Verify "
                "the engine against the PEFT model itself, against what was sent, or against the base with adapter=."
            )
        #: What lies beside its tensors, which no engine is asked about.
        self.beside = [*(each.name for each in self._group.buffers), *self._group.extras]
        # Some loaders expect a layer's tensors together, as they are in a file.
        listed = ((name, self.tensors[self.names[name]]) for name in sorted(self.names))
        self.listing = [Listed(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in listed]
        return self.listing

    def on_each_rank(self, step: Callable[[], T]) -> list[T]:
        """Every rank's result. If the step fails on one, it fails on all, so that none waits."""
        return [step()] if self.ranks is None else self.ranks.gather(step)

    def stored_dtype(self, name: str) -> str:
        return self._stored[name].dtype

    def _view(self, part: ReferenceBox, name: str) -> Tensor:
        # Cutting comes before casting, so that a tensor in memory or on a GPU is still read in place.
        tensor = box_of(self._stored[part.name], part.box)
        for dtype in (*(() if part.is_uncast else (self.tensors[part.name].dtype,)), *part.casts):
            tensor = in_dtype(tensor, dtype)
        return renamed(tensor, name)

    def digests(self, parts: Iterable[ReferenceBox]) -> dict[ReferenceBox, str]:
        """Replicas hold the same parts, which are read once. A manifest gives only those that are whole."""
        distinct = sorted(set(parts))
        if self.manifest:
            rows = self.manifest.tensors
            wholes = (
                part for part in distinct if part == ReferenceBox(part.name, whole_box(rows[part.name].shape))
            )
            return {part: rows[part.name].digest for part in wholes}
        if not distinct:
            return {}
        digester = Digester(DigestOptions(), self.workers)
        source = Source(
            "the reference", Group(map(self._view, distinct, map(str, range(len(distinct)))), aliases={})
        )
        if self.ranks:
            from .._ranks.digest import digest_opened

            found = digest_opened(self.ranks, digester, source, is_stored=False).manifest.tensors
        else:
            found = digester.read(source).manifest.tensors
        self.source.check_unchanged()
        return {part: found[str(number)].digest for number, part in enumerate(distinct)}
