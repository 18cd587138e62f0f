"""The two sides of a comparison: how they are opened and digested, and how their tensors are read again."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar, cast

from .._base.closing import Closing
from .._base.dtypes import BITS
from .._base.text import printable, shortened
from .._errors import FormatError, warn
from .._frameworks.opening import is_module
from .._hashing.digester import Digested, Digester
from .._hashing.digests import hash_tensors
from .._hashing.options import DigestOptions, TensorRules
from .._hashing.statistics import compare
from .._hashing.workers import Workers
from .._manifest import Manifest, Recorded, TensorDigest, by_rank, has_values, is_whole, stateless_optimizers
from .._manifest.stored import OPTION as REPLY
from .._tensor.base import Tensor
from .._tensor.source import Source
from .._tensor.views import renamed
from .findings import Difference, Statistics

if TYPE_CHECKING:
    from .._ranks.collectives import Ranks


# One side of a comparison, with its bytes where they can be read again, and how far two tensors are apart.

#: A dtype, a shape and a length in bytes.
Layout: TypeAlias = tuple[str, tuple[int, ...], int]
#: A layout and a digest. Equal tensors have equal contents, whatever their names.
Content: TypeAlias = tuple[str, tuple[int, ...], int, str]


def layout_of(entry: TensorDigest) -> Layout:
    return entry.dtype, entry.shape, entry.nbytes


def content_of(entry: TensorDigest) -> Content:
    return entry.dtype, entry.shape, entry.nbytes, entry.digest


class SideTensor(NamedTuple):
    """A tensor of one side: its entry in the manifest, and its bytes if they are still at hand."""

    entry: TensorDigest
    data: Tensor | None


class Side:
    """The expected or the actual source, after it has been digested. `module` is what it is, if it is one."""

    def __init__(self, source: Source, digested: Digested, digester: Digester, module: Any = None) -> None:
        self.source = source
        self.manifest = digested.manifest
        self.module = module
        self._digested = digested
        self._digester = digester
        #: The names that `include` and `exclude` left out of it, and each option's patterns that matched.
        self.left_out = digester.transforms.left_out
        self.matched = digester.transforms.matched
        #: Whether the source keeps the further names of tied tensors, as far as it shows.
        self.lists_ties = bool(self.manifest.aliases)
        #: These report no progress, because reading a tensor again is not in the total that was announced.
        self.workers = Workers(digester.workers.threads)

    def with_manifest(self, manifest: Manifest) -> Side:
        """The same side, with a manifest that lists some of its tensors or more names for them."""
        side = Side(self.source, self._digested._replace(manifest=manifest), self._digester, self.module)
        side.lists_ties = self.lists_ties
        return side

    @cached_property
    def declared_ties(self) -> tuple[str, ...]:
        """The names that a module's class says are tied to others, as transformers' classes do."""
        names: list[str] = []
        for each in () if self.module is None else self.module.modules():
            # transformers 4 has only the second, which is a list there.
            names += vars(each).get("all_tied_weights_keys", getattr(each, "_tied_weights_keys", None)) or ()
        return tuple(names)

    @cached_property
    def data(self) -> dict[str, Tensor]:
        """The tensors that can be read again. It is empty if the side has only digests."""
        return {tensor.name: tensor for tensor in self._digested.tensors()}

    @cached_property
    def names(self) -> dict[str, str]:
        """Every name and alias, with the name that its tensor is listed under."""
        return {name: name for name in self.manifest.tensors} | self.manifest.aliases

    def entry(self, name: str) -> TensorDigest:
        return self.manifest.tensors[self.names[name]]

    def tensor(self, name: str) -> SideTensor:
        return SideTensor(self.entry(name), self.data.get(self.names[name]))

    def find(self, name: str) -> SideTensor | None:
        """The tensor or the buffer of that name, if it has one."""
        if name in self.names:
            return self.tensor(name)
        if name in self.manifest.buffers:
            return SideTensor(self.manifest.buffers[name], self.data.get(name))
        return None

    def digest_as(self, tensor: Tensor, name: str) -> str:
        """The digest that a tensor would have here under this name."""
        (row,) = hash_tensors(self.manifest.scheme, [renamed(tensor, name)], self.workers).rows()
        return TensorDigest(*row).digest

    def contents(self, names: list[str]) -> dict[str, Content]:
        """The content of each named tensor.

        A `strict` digest covers the name, so under that scheme the tensors are hashed again without it,
        and those whose bytes are not at hand are left out.
        """
        if self.manifest.scheme != "strict":
            return {name: content_of(self.entry(name)) for name in names}
        readable = {name: data for name in names if (data := self.tensor(name).data)}
        rows = hash_tensors("tree", list(readable.values()), self.workers).rows()
        return {name: content_of(TensorDigest(*row)) for name, row in zip(readable, rows, strict=True)}


def are_equal(expected: Side, name: str, actual: Side, other: str) -> bool | None:
    """Whether two tensors are equal. None if only `strict` digests of different names are at hand."""
    ours, theirs = expected.entry(name), actual.entry(other)
    if (
        expected.manifest.scheme != "strict"
        or ours.name == theirs.name
        or layout_of(ours) != layout_of(theirs)
    ):
        return content_of(ours) == content_of(theirs)
    for side, own_name, target in ((actual, other, ours), (expected, name, theirs)):
        if data := side.tensor(own_name).data:
            return side.digest_as(data, target.name) == target.digest
    return None


def describe_dtype(dtype: str) -> str:
    return printable(dtype.lower())


def describe_cast(old: str, new: str) -> str:
    return f"{describe_dtype(old)} to {describe_dtype(new)}"


def cast_difference(name: str, other: str | None, old: str, new: str) -> Difference:
    """For a cast that is proved to do no more than round."""
    kind = "widened" if BITS[new] > BITS[old] else "rounded"
    return Difference(kind, name, other, describe_cast(old, new), dtype=new)


def describe_change(old: TensorDigest, new: TensorDigest) -> str:
    """How the dtype and the shape changed. It is empty if neither did."""
    details = []
    if old.dtype != new.dtype:
        details.append(describe_cast(old.dtype, new.dtype))
    if old.shape != new.shape:
        details.append(f"{list(old.shape)} to {list(new.shape)}")
    return ", ".join(details)


def value_statistics(ours: SideTensor, theirs: SideTensor, workers: Workers) -> Statistics | None:
    """What `values=True` reports. It is None unless both tensors have numbers at hand, in one shape."""
    # A match should not wait for NumPy to load.
    import numpy as np

    from .._tensor.numbers import has_numbers

    old, new = ours.entry, theirs.entry
    if ours.data is None or theirs.data is None or old.shape != new.shape or not old.nbytes:
        return None
    if not (has_numbers(old.dtype) and has_numbers(new.dtype)):
        return None
    found = compare(ours.data, theirs.data, workers)
    relative = found.error_norm / found.norm if found.norm else math.inf if found.error_norm else 0.0
    return {
        "fraction": found.differing / math.prod(old.shape),
        "differing": found.differing,
        "max_abs": found.largest if math.isfinite(found.largest) else None,
        "index": None if found.worst is None else list(map(int, np.unravel_index(found.worst, old.shape))),
        "rel_l2": relative if math.isfinite(relative) else None,
        "new_nan": found.new_nan,
        "new_inf": found.new_infinite,
        "norm": found.norm if math.isfinite(found.norm) else None,
        "error_norm": found.error_norm if math.isfinite(found.error_norm) else None,
    }


# Opens and digests the two sides of a comparison, under one scheme and one set of options.

T = TypeVar("T")
EXPECTED, ACTUAL = 0, 1


def _is_sharded(given: Any, options: DigestOptions) -> bool:
    if not is_module(given) or options.whole:
        return False
    from .._frameworks.torch.tensors import is_dtensor

    # The options may leave every DTensor out, and then one rank can do without the others.
    rules = options.rules
    return any(
        is_dtensor(each) and rules.includes(name) and not rules.excludes(name)
        for name, each in given.named_parameters()
    )


def _settled(options: DigestOptions, sources: Iterable[Source | None]) -> DigestOptions:
    """A manifest can't be digested again, so the comparison follows its scheme, and whether it is whole."""
    manifests = [each.manifest for each in sources if isinstance(each, Recorded)]
    if not manifests:
        return options
    return options._replace(scheme=manifests[0].scheme, whole=options.whole or any(map(is_whole, manifests)))


def _share_memory(expected: Side, actual: Side) -> bool:
    """Whether all tensors are torch's, and each is the very one that the other side holds."""
    if expected.manifest != actual.manifest or expected.manifest.aliases != actual.manifest.aliases:
        return False
    for name in expected.manifest.tensors:
        ours = expected.data.get(name)
        theirs = actual.data.get(name)
        if ours is None or theirs is None or ours.from_numpy:
            return False
        if ours.nbytes and (ours.identity() is None or ours.identity() != theirs.identity()):
            return False
    return bool(expected.manifest.tensors)


class TwoSides(Closing):
    """What was given as expected and as actual. If one is a sharded model, every rank takes each step."""

    def __init__(self, expected: object, actual: object, options: DigestOptions) -> None:
        super().__init__()
        self.given = expected, actual
        self._asked = options
        self._workers = Workers(options.threads, options.progress, options.on_device)
        self._are_live = not any(isinstance(each, str | os.PathLike | Manifest) for each in self.given)
        self._is_sharded = [_is_sharded(each, options) for each in self.given]
        self._ranks: Ranks | None = None
        #: A module is opened only when it is read, since the scheme decides which tensors it has.
        self._sources: list[Source | None] = [None, None]
        if any(self._is_sharded):
            from .._ranks import collectives

            self._ranks = collectives.Ranks(None)

    @property
    def options(self) -> DigestOptions:
        return _settled(self._asked, self._sources)

    def open(self) -> None:
        def open_stored() -> None:
            for side, given in enumerate(self.given):
                if not is_module(given):
                    self._sources[side] = self._open(side)

        self.together(open_stored)
        self._refuse_unlike_replies()
        has_folder = any(isinstance(each, str | os.PathLike) and os.path.isdir(each) for each in self.given)
        if self.options.whole and has_folder and any(map(is_module, self.given)):
            raise FormatError(
                "whole=True compares every file of the folder, such as its config, and a model in memory "
                "has no files, so the two can't match. Leave out whole=True to compare the weights."
            )

    @property
    def has_gguf(self) -> bool:
        return any(each is not None and each.gguf_metadata is not None for each in self._sources)

    def _refuse_unlike_replies(self) -> None:
        manifests = (each.manifest if isinstance(each, Recorded) else None for each in self._sources)
        first, second = (each and each.options.get(REPLY) for each in manifests)
        if first != second:
            raise FormatError(
                "One of the two inputs is the reply of an inference engine's weight checker "
                f"({shortened(str(first or second))}). It has checksums of each rank's own slices, so it can "
                "be compared only with a reply of the same kind. To check a server against weights, give "
                "its address, as in vllm://HOST:PORT."
            )

    def _open(self, side: int) -> Source:
        digester = Digester(self.options, self._workers)
        return self.resources.enter_context(digester.open(self.given[side], side == EXPECTED))

    def together(self, step: Callable[[], T]) -> T:
        """Take a step that needs no other rank. If it fails on one, it fails on all, so that none waits."""
        return step() if self._ranks is None else self._ranks.keep_and_gather(lambda: (step(), None))[0]

    def on_each_rank(self, step: Callable[[], T]) -> list[T]:
        return [step()] if self._ranks is None else self._ranks.gather(step)

    def worst(self, step: Callable[[], T], badness: Callable[[T], tuple[int, ...]]) -> T:
        """The result of the rank on which the step went worst. Only that one is sent, since it may be large."""
        own = self.together(step)
        ranking = self.on_each_rank(lambda: badness(own))
        rank = ranking.index(max(ranking))
        is_own = self._ranks is None or self._ranks.rank == rank
        return cast("T", self.on_each_rank(lambda: own if is_own else None)[rank])

    def read(self, side: int, source: Source | None = None) -> list[Side]:
        """The side, digested. A weight checker's reply for ranks that differ gives one for each rank."""
        source = source or self._sources[side] or self.together(lambda: self._open(side))
        parts = list(map(Recorded, by_rank(source.manifest))) if isinstance(source, Recorded) else [source]
        return [self._digest(side, part, self._asked.rules) for part in parts]

    def unfiltered(self, pair: tuple[Side, Side]) -> tuple[Side, Side]:
        """The same sides, with what `include` and `exclude` left out."""
        rules = self._asked.rules.without_filters()
        return self._digest(EXPECTED, pair[0].source, rules), self._digest(ACTUAL, pair[1].source, rules)

    def _digest(self, side: int, source: Source, rules: TensorRules) -> Side:
        own = rules._replace(rename=(), split=()) if side == EXPECTED else rules._replace(cast=())
        digester = Digester(self.options._replace(rules=own), self._workers)
        given = self.given[side]
        is_stored = isinstance(given, str | os.PathLike) and source.rereadable
        if self._ranks is None or digester.options.whole or not (is_stored or self._is_sharded[side]):
            digested = self.together(lambda: digester.read(source))
        else:
            from .._ranks.digest import digest_opened

            digested = digest_opened(self._ranks, digester, source, is_stored)
        return Side(source, digested, digester, given if is_module(given) else None)

    def check_matched(self, *sides: Side) -> None:
        """A pattern needs to match on only one side."""
        self._asked.rules.check_matched({match for side in sides for match in side.matched})

    def paired(self, ours: list[Side], theirs: list[Side]) -> list[tuple[Side, Side]]:
        if len(ours) != len(theirs) and min(len(ours), len(theirs)) > 1:
            raise FormatError(
                f"One weight checker's result has {len(ours)} ranks and the other {len(theirs)}, so their "
                "shards can't be paired. Compare servers that split the model among their ranks in the same "
                "way."
            )
        count = max(len(ours), len(theirs))
        pairs = [(ours[rank % len(ours)], theirs[rank % len(theirs)]) for rank in range(count)]
        for pair in pairs:
            for side, other in (pair, pair[::-1]):
                # An optimizer that was never restored is a difference to report, and no mistake of the caller's.
                if not (stateless_optimizers(side.manifest) and has_values(other.manifest)):
                    Digester(self._asked, self._workers).require_values(side.manifest, side.source.label)
        if self._are_live and _share_memory(*pairs[0]):
            warn(
                "The two sides are the same tensors in memory, so they are equal whatever has changed. A "
                "state_dict() is no snapshot: keep rxhash.digest(model), and compare with that."
            )
        return pairs
