"""Opens and digests the two sides of a comparison, under one scheme and one set of options."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

from .._base.closing import Closing
from .._base.extras import sha256_hex
from .._base.text import shortened
from .._errors import FormatError, warn
from .._frameworks.opening import is_module
from .._hashing.digester import Digester
from .._hashing.digests import hash_tensors
from .._hashing.options import DigestOptions, TensorRules
from .._hashing.twins import Twins
from .._hashing.workers import Workers
from .._manifest import Manifest, Recorded, by_rank, has_values, is_whole, stateless_optimizers
from .._manifest.stored import OPTION as REPLY
from .._ranks.choice import needs_ranks
from .._ranks.team import ALONE, Team
from .._tensor.source import Bulk, Source
from .sides import Side
from .verdict import Allow, Evidence, conclude

EXPECTED, ACTUAL = 0, 1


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
    for name in expected.listed:
        ours = expected.data.get(name)
        theirs = actual.data.get(name)
        if ours is None or theirs is None or ours.from_numpy:
            return False
        if ours.nbytes and (ours.identity() is None or ours.identity() != theirs.identity()):
            return False
    return bool(expected.listed)


def _standpoint(side: Side) -> object:
    """All that a judge may find on this rank and not on another. The digest stands for the tensors."""
    from .._frameworks.settings import inner_model, sentence_files

    manifest = side.manifest
    files = [(name, file.digest, file.problem) for name, file in manifest._files.items()]
    recorded = manifest.digest, manifest.aliases, manifest.buffers, manifest.extras, files
    model = None if side.module is None else inner_model(side.module)
    if model is None:
        return recorded
    # The manifest leaves out a buffer on which the ranks disagree, but the judge of computed buffers does not.
    buffers = [each for name, each in side.data.items() if name not in manifest.tensors]
    own = hash_tensors("tree", buffers, side.workers).rows()
    return recorded, own, model.config.to_dict(), side.declared_ties, sentence_files(side.module)


class TwoSides(Closing):
    """What was given as expected and as actual. If one is a sharded model, every rank takes each step."""

    def __init__(self, expected: object, actual: object, options: DigestOptions, team: Team) -> None:
        super().__init__()
        self.given = expected, actual
        self._asked = options
        self._workers = Workers(options.threads, options.progress, options.on_device)
        self._workers.takes_clues = True
        self._are_live = not any(isinstance(each, str | os.PathLike | Manifest) for each in self.given)
        self.team = team
        self._is_sharded = [team is not ALONE and needs_ranks(each, options.rules) for each in self.given]
        #: A module is opened only when it is read, since the scheme decides which tensors it has.
        self._sources: list[Source | None] = [None, None]

    @property
    def options(self) -> DigestOptions:
        return _settled(self._asked, self._sources)

    def open(self) -> None:
        def open_stored() -> None:
            for side, given in enumerate(self.given):
                if not is_module(given):
                    self._sources[side] = self._open(side)

        self.team.together(open_stored)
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

    def source(self, side: int) -> Source:
        """It needs no other rank."""
        return self._sources[side] or self._open(side)

    @contextlib.contextmanager
    def replacing(self, side: int, source: Source) -> Iterator[None]:
        original = self._sources[side]
        self._sources[side] = source
        try:
            yield
        finally:
            self._sources[side] = original

    def heard(
        self, hear: Callable[[], Evidence], sides: Iterable[Side], allow: Allow, view: object = None
    ) -> Evidence:
        """The evidence of the rank that finds the worst. `view` is whatever else `hear` takes from its rank."""

        def standpoint() -> str:
            return sha256_hex(repr([view, *map(_standpoint, sides)]).encode())

        def badness(evidence: Evidence) -> tuple[bool, int]:
            summary = conclude(evidence, allow)
            return not summary.passes, len(summary.failing)

        found = [self.team.on_rank(rank, hear) for rank in self.team.deciding_ranks(standpoint)]
        return max(found, key=badness) if len(found) > 1 else found[0]

    def read(self, side: int, source: Source | None = None) -> list[Side]:
        """The side, digested. A weight checker's reply for ranks that differ gives one for each rank."""
        source = source or self.team.together(lambda: self.source(side))
        parts = list(map(Recorded, by_rank(source.manifest))) if isinstance(source, Recorded) else [source]
        return [self._digest(side, part, self._asked.rules) for part in parts]

    def unfiltered(self, pair: tuple[Side, Side]) -> tuple[Side, Side]:
        """The same sides, with what `include` and `exclude` left out."""
        rules = self._asked.rules.without_filters()
        return self._digest(EXPECTED, pair[0].source, rules), self._digest(ACTUAL, pair[1].source, rules)

    @functools.cached_property
    def _twins(self) -> Twins | None:
        """Only where both sides can be read at will, one of them is in memory, and none of the user's code runs."""
        options = self.options
        is_plain = options.scheme != "strict" and not (
            options.whole or options.progress or options.rules.calls_back
        )
        if (
            not is_plain
            or self.team is not ALONE
            or not all(each is None or each.rereadable for each in self._sources)
        ):
            return None
        for side in ACTUAL, EXPECTED:
            if is_module(self.given[side]) or isinstance(self.given[side], dict):
                with contextlib.suppress(FormatError):  # Reading the side says what is wrong, if it matters.
                    return Twins(options.scheme, self.source(side).groups(Bulk.LIVE))
        return None

    def _digest(self, side: int, source: Source, rules: TensorRules) -> Side:
        own = rules._replace(rename=(), split=()) if side == EXPECTED else rules._replace(cast=())
        digester = Digester(self.options._replace(rules=own), self._workers)
        digester.twins = self._twins if source.rereadable else None
        given = self.given[side]
        is_stored = isinstance(given, str | os.PathLike) and source.rereadable
        if self._is_sharded[side]:
            digested = self.team.digest_shards(digester, source)
        elif is_stored and not digester.options.whole:
            digested = self.team.digest_stored(digester, source)
        else:
            digested = self.team.together(lambda: digester.read(source))
        if not is_module(given):
            return Side(source, digested, digester)
        from .._frameworks.torch.modules import unwrapped

        # A wrapper may have a `config` of its own, as DeepSpeed's does.
        return Side(source, digested, digester, unwrapped(cast("Any", given)))

    def check_matched(self, *sides: Side) -> None:
        """A pattern needs to match on only one side."""
        matched = {match for side in sides for match in side.matched}
        self.team.together(lambda: self._asked.rules.check_matched(matched))

    def paired(self, ours: list[Side], theirs: list[Side]) -> list[tuple[Side, Side]]:
        return self.team.together(lambda: self._paired(ours, theirs))

    def _paired(self, ours: list[Side], theirs: list[Side]) -> list[tuple[Side, Side]]:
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
