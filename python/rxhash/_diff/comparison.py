"""Two digested sides, while their items wait for the judges.

A judge is a function that takes a `Comparison`, and yields an `Outcome` for the waiting items that it can
decide. `judges.py` lists them in order. Digests decide, and bytes are read only to explain or to prove.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from .._base.side_file import SideFile
from .._base.text import StrPath
from .._hashing.options import DigestOptions
from .._manifest import Manifest
from .._ranks.team import ALONE, Team
from .findings import Difference
from .pairing.pairs import Pair, Pairing
from .sides import Side, are_equal
from .summary import Advice
from .verdict import ALL_TENSORS, Allow, Outcome, Sort

if TYPE_CHECKING:
    from .causes.examination import Examination

Judge: TypeAlias = Callable[["Comparison"], Iterable[Outcome]]


class Request(NamedTuple):
    """What the caller asked for, parsed once."""

    options: DigestOptions = DigestOptions()
    allow: Allow = Allow()
    values: bool = False
    adapter: object = None
    #: Whether to leave a model's settings and computed buffers out.
    tensors_only: bool = False
    #: The file of a signer's public key.
    key: StrPath | None = None
    #: Whether the expected side comes from a signature.
    is_signed: bool = False
    advice: Advice = Advice.NONE
    #: The judge of the tensors that `adapter` touches, once that is open.
    merge: Judge | None = None
    #: Every rank, if a side or the adapter is sharded.
    team: Team = ALONE


def _never(name: str) -> bool:
    return False


def _why_unpaired(name: str, manifest: Manifest) -> str:
    """Says so if the other side, whose manifest this is, may have the name as something other than a tensor."""
    if name in manifest.buffers:
        return "the other side has it as a non-persistent buffer"
    if name in manifest.extras:
        return "the other side has it as a plain value"
    if manifest.extras:
        for parent in itertools.accumulate(name.split("."), "{}.{}".format):
            if manifest.extras.get(parent, "") is None:
                return "the other side could not read what holds it; if that is a manifest, make it again"
    return ""


class Comparison:
    """`is_kept_wide` tells the tensors that a module's loader keeps in float32, whatever its checkpoint has."""

    def __init__(
        self, expected: Side, actual: Side, request: Request, is_kept_wide: Callable[[str], bool] = _never
    ) -> None:
        self.expected = expected
        self.actual = actual
        self.request = request
        self.is_kept_wide = is_kept_wide
        ours = expected.manifest
        theirs = actual.manifest
        #: Whether one digest settles all tensors, so that no time goes into listing them.
        self.is_match = ours == theirs and ours.aliases == theirs.aliases and request.merge is None
        self.items: dict[Sort, tuple[Collection[str], Collection[str]]] = {
            Sort.TENSOR: (ALL_TENSORS, ALL_TENSORS),
            Sort.BUFFER: (list(ours.buffers), list(theirs.buffers)),
            Sort.VALUE: (list(ours.extras), list(theirs.extras)),
            Sort.FILE: (list(ours._files), list(theirs._files)),
        }
        if not self.is_match:
            self.items[Sort.TENSOR] = ([*expected.listed, *ours.aliases], [*actual.listed, *theirs.aliases])
        #: The items that no judge has taken yet, and among them the names of the tensors.
        self.waiting = {sort: (set(ours), set(theirs)) for sort, (ours, theirs) in self.items.items()}
        self.our_waiting, self.their_waiting = self.waiting[Sort.TENSOR]
        #: A merge changes what is expected: these values of config.json by their dotted keys, and these files.
        self.revised_config: dict[str, object] = {}
        self.revised_files: dict[str, SideFile] = {}
        #: The outcomes so far.
        self.outcomes: list[Outcome] = []
        #: The judges add to these, which go into the result's context.
        self.notes: list[str] = []
        self.remarks: list[str] = []
        self.followed = ""
        self.compared_settings = False

    def hear(self, judge: Judge) -> None:
        for outcome in judge(self):
            self.outcomes.append(outcome)
            ours, theirs = self.waiting[outcome.sort]
            ours.difference_update(outcome.ours)
            theirs.difference_update(outcome.theirs)

    @cached_property
    def pairing(self) -> Pairing:
        pairing = Pairing(self.expected, self.actual)
        if not self.is_match:
            pairing.find()
        return pairing

    def waiting_pairs(self) -> list[Pair]:
        """Without those of `pairing.same`, which the first judge takes."""
        return [pair for pair in self.pairing.other_pairs if pair.name in self.our_waiting]

    @cached_property
    def differing(self) -> dict[str, Pair]:
        """The pairs whose digests are not known to be equal, by their expected names."""
        pairs = self.pairing.other_pairs
        return {
            pair.name: pair
            for pair in pairs
            if not are_equal(self.expected, pair.name, self.actual, pair.other)
        }

    @cached_property
    def _examination(self) -> Examination:
        from .causes.examination import Examination  # It loads NumPy, which a match should not wait for.

        return Examination(self.expected, self.actual, list(self.differing.values()), self.pairing.missing)

    def explain(self, pair: Pair) -> list[Difference]:
        """How the contents of a pair differ, with the main difference first. It is empty if they don't."""
        if pair.name not in self.differing:
            return []
        from .causes.table import differences_of

        differences = differences_of(pair, self._examination, self.request.values)
        if not differences:
            self.followed = "equal bytes, though strict digests spell NumPy's dtypes unlike torch's"
        return differences

    def missing(self, name: str) -> Difference:
        return Difference("missing", name, note=_why_unpaired(name, self.actual.manifest))

    def unexpected(self, name: str) -> Difference:
        return Difference("unexpected", name, note=_why_unpaired(name, self.expected.manifest))

    def of_pairs(self, pairs: Sequence[Pair], differences: Sequence[Difference] = ()) -> Outcome:
        """The outcome of pairs whose contents differ only as `differences` say. New names are added to those."""
        renamed = [
            Difference("renamed", pair.name, pair.other, str(pair.rule or ""))
            for pair in pairs
            if pair.name != pair.other
        ]
        has_values = any(
            self.expected.entry(pair.name).nbytes and self.actual.entry(pair.other).nbytes for pair in pairs
        )
        ours = [pair.name for pair in pairs]
        theirs = [pair.other for pair in pairs]
        return Outcome(Sort.TENSOR, ours, theirs, [*renamed, *differences], (), len(pairs), has_values)
