"""Opens and digests the two sides of a comparison, under one scheme and one set of options."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from .._base.closing import Closing
from .._base.text import shortened
from .._errors import FormatError
from .._frameworks.opening import is_module
from .._hashing.digester import Digested, Digester
from .._hashing.transforms import Transforms
from .._manifest import Recorded, by_rank, has_values, stateless_optimizers
from .._manifest.engine_replies import OPTION as REPLY
from .._tensor.source import Source
from .sides import Side

if TYPE_CHECKING:
    from .._ranks.collectives import Ranks

T = TypeVar("T")
EXPECTED, ACTUAL = 0, 1


def _is_sharded(given: Any, transforms: Transforms) -> bool:
    if not is_module(given) or transforms.whole:
        return False
    from .._frameworks.torch.tensors import is_dtensor

    # The options may leave every DTensor out, and then one rank can do without the others.
    probe = copy.copy(transforms)
    probe.matched = set()
    return any(is_dtensor(each) and probe.keeps(name) for name, each in given.named_parameters())


class TwoSides(Closing):
    """What was given as expected and as actual. If one is a sharded model, every rank takes each step."""

    def __init__(self, expected: object, actual: object, digester: Digester) -> None:
        super().__init__()
        self.given, self.digester = (expected, actual), digester
        self._is_sharded = [_is_sharded(each, digester.transforms) for each in self.given]
        self._ranks: Ranks | None = None
        self._sources: list[Source | None] = []
        if any(self._is_sharded):
            from .._ranks import collectives

            self._ranks = collectives.Ranks(None)

    def open(self) -> None:
        # A manifest sets the scheme, and the scheme decides which tensors a module has, so modules wait.
        self._sources = self.together(
            lambda: [
                None if is_module(given) else self._open(given, side == EXPECTED)
                for side, given in enumerate(self.given)
            ]
        )
        schemes = (each.manifest.scheme for each in self._sources if isinstance(each, Recorded))
        self.digester.scheme = next(schemes, self.digester.scheme)
        self._refuse_unlike_replies()
        has_folder = any(isinstance(each, str | os.PathLike) and os.path.isdir(each) for each in self.given)
        if self.digester.transforms.whole and has_folder and any(map(is_module, self.given)):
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

    def _open(self, given: object, is_expected: bool = False) -> Source:
        return self.resources.enter_context(self.digester.open(given, is_expected))

    def together(self, step: Callable[[], T]) -> T:
        """Take a step that needs no other rank. If it fails on one, it fails on all, so that none waits."""
        return step() if self._ranks is None else self._ranks.keep_and_gather(lambda: (step(), None))[0]

    def on_each_rank(self, step: Callable[[], T]) -> list[T]:
        return [step()] if self._ranks is None else self._ranks.gather(step)

    def read(self, side: int, transforms: Transforms, source: Source | None = None) -> list[Side]:
        """The side, digested. A weight checker's reply for ranks that differ gives one for each rank."""
        source = source or self._sources[side] or self.together(lambda: self._open(self.given[side]))
        own = copy.copy(self.digester)
        own.transforms = transforms.sides()[side]
        parts = list(map(Recorded, by_rank(source.manifest))) if isinstance(source, Recorded) else [source]
        return [Side(part, self._digest(side, own, part), own.workers) for part in parts]

    def _digest(self, side: int, digester: Digester, source: Source) -> Digested:
        is_stored = isinstance(self.given[side], str | os.PathLike) and source.rereadable
        if self._ranks is None or digester.transforms.whole or not (is_stored or self._is_sharded[side]):
            return self.together(lambda: digester.read(source))
        from .._ranks.digest import digest_opened

        return digest_opened(self._ranks, digester, source, is_stored)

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
                    self.digester.require_values(side.manifest, side.source.label)
        return pairs
