"""What a cause is given, which is an `ExaminedPair`, and what it returns, which is an `Explanation`."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

from ... import _native
from ..._tensor.base import Tensor
from ..._tensor.views import cast_to
from .. import contents, where
from ..pairing.pairs import Pair
from ..sides import Content, Side, SideTensor, layout_of


class Explanation(NamedTuple):
    """What a cause that fits has to say about the pair."""

    detail: str = ""
    #: A third tensor that is involved, which the finding then names as its `other`.
    other: str | None = None
    #: The finding's `cause`, if the explanation says more than its kind.
    cause: str | None = None
    #: Whether a change of dtype came with the cause as a second difference, and is proved only to round.
    is_through_a_cast: bool = False
    is_rearranged: bool = False


class Budget:
    """Limits the bytes that one comparison hashes for guesses that turn out wrong.

    Where a side has only digests, a wrong guess can't be dropped at its first unequal byte: each costs
    a whole pass over the tensor. Once the budget is spent, unlikely guesses are no longer tried.
    """

    LIMIT = 1 << 30

    def __init__(self) -> None:
        self._wasted = 0

    @property
    def is_spent(self) -> bool:
        return self._wasted > self.LIMIT

    def charge(self, nbytes: int) -> None:
        self._wasted += nbytes


class Examination:
    """What all differing pairs of one comparison share. Each look-up is built when a cause first needs it."""

    def __init__(self, expected: Side, actual: Side, differing: list[Pair], missing: list[str]) -> None:
        self.expected, self.actual = expected, actual
        self._differing, self._missing = differing, missing
        self.scheme = expected.manifest.scheme
        self.budget = Budget()
        #: The digests of runs of zero bytes that are known so far, by their length.
        self.zero_digests: dict[int, str] = {}

    @cached_property
    def displaced(self) -> dict[str, None]:
        """The expected tensors that the actual side does not have in their place, as an ordered set."""
        return dict.fromkeys([pair.name for pair in self._differing] + self._missing)

    @cached_property
    def expected_by_content(self) -> dict[Content, list[str]]:
        """The names of the expected tensors that have each content, with the displaced ones first."""
        # Under `strict` a content takes another pass over the tensor, so only the suspects are listed.
        if self.scheme == "strict":
            names = self._lookalikes[0]
        else:
            holders = self.expected.manifest._table.holding(
                [each[3] for each in self.actual_contents.values()]
            )
            names = [*self.displaced, *holders]
        by_content: dict[Content, list[str]] = {}
        for name, content in self.expected.contents(names).items():
            by_content.setdefault(content, []).append(name)
        return by_content

    @cached_property
    def actual_contents(self) -> dict[str, Content]:
        """The content of each differing tensor of the actual side that may be an expected one's."""
        is_strict = self.scheme == "strict"
        return self.actual.contents(
            self._lookalikes[1] if is_strict else [pair.other for pair in self._differing]
        )

    @cached_property
    def _lookalikes(self) -> tuple[list[str], list[str]]:
        """The displaced and the differing tensors whose layout and first bytes both sides have."""
        ours, theirs = (
            {
                name: (layout_of(side.entry(name)), contents.head(data))
                for name in names
                if (data := side.tensor(name).data) is not None
            }
            for side, names in (
                (self.expected, list(self.displaced)),
                (self.actual, [pair.other for pair in self._differing]),
            )
        )
        common = set(ours.values()) & set(theirs.values())
        return [n for n in ours if ours[n] in common], [n for n in theirs if theirs[n] in common]


class ExaminedPair:
    """Two paired tensors whose digests differ. `ours` is the expected one, and `theirs` the actual one."""

    def __init__(self, names: Pair, shared: Examination) -> None:
        self.names, self.shared = names, shared
        ours, theirs = shared.expected.tensor(names.name), shared.actual.tensor(names.other)
        if ours.data is not None and theirs.data is not None:
            ours = SideTensor(ours.entry, contents.held(ours.data))
            theirs = SideTensor(theirs.entry, contents.held(theirs.data))
        self.ours, self.theirs = ours, theirs
        self.has_one_layout = layout_of(ours.entry) == layout_of(theirs.entry)

    @property
    def readable_first(self) -> tuple[SideTensor, SideTensor]:
        """Both tensors, starting with one whose bytes are at hand, if either's are."""
        return (self.ours, self.theirs) if self.ours.data is not None else (self.theirs, self.ours)

    @cached_property
    def may_have_moved(self) -> bool:
        """False if the digests' pass shows that no order of the expected elements gives the actual ones."""
        ours = self.shared.expected.clues(self.names.name).nibble_sum
        theirs = self.shared.actual.clues(self.names.other).nibble_sum
        return ours == theirs or None in (ours, theirs) or self.ours.entry.dtype != self.theirs.entry.dtype

    @cached_property
    def has_drifted(self) -> bool:
        """Whether its first values are new and have kept their varied signs, as none from elsewhere would.

        Stacked experts are an exception, since they may have grown from one.
        """
        ours, theirs = self.first_values
        signs = [each > 0 for each in ours]
        is_varied = min(signs.count(True), signs.count(False)) > 4
        is_comparable = self.has_one_layout and len(self.ours.entry.shape) < 3
        return (
            is_comparable and is_varied and ours[:4] != theirs[:4] and signs == [each > 0 for each in theirs]
        )

    @cached_property
    def comparable(self) -> tuple[Tensor, Tensor] | None:
        """Both tensors in the actual one's dtype, if they are at hand in one shape."""
        ours, theirs = self.ours.data, self.theirs.data
        if ours is None or theirs is None or ours.shape != theirs.shape or not ours.nbytes:
            return None
        if self.has_one_layout:
            return ours, theirs
        return (
            (cast_to(ours, theirs.dtype), theirs) if {ours.dtype, theirs.dtype} <= {*_native.FLOATS} else None
        )

    @cached_property
    def location(self) -> where.Location | None:
        if self.comparable is None:
            return None
        weighs = self.has_one_layout and self.may_have_moved and not self.has_drifted
        return where.locate(*self.comparable, self.shared.expected.workers, weighs)

    @cached_property
    def differing_ranges(self) -> list[tuple[int, int]]:
        """Ranges of whole rows, outside which the two are equal. It is empty unless both have bytes in one layout."""
        if not self.has_one_layout or self.location is None:
            return []
        row = self.ours.entry.nbytes // self.location.shape[0]
        runs = self.location.runs[0]
        return [
            (start * row, stop * row) for start, stop in (runs if len(runs) < 1000 else self.location.box[:1])
        ]

    @cached_property
    def first_values(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The first few numbers of each, if it has floats and both are at hand in one shape."""
        ours, theirs = self.ours.data, self.theirs.data
        if ours is None or theirs is None or ours.shape != theirs.shape:
            return (), ()
        return contents.first_floats(ours), contents.first_floats(theirs)

    def confirms(self, guess: Tensor, target: SideTensor, *, is_likely: bool = True) -> bool:
        """Whether `guess`, which was made from one tensor of the pair, has the bytes of `target`.

        An unlikely guess is charged to the budget if it is wrong, and is not tried once that is spent.
        """
        if target.data is not None:
            if contents.head(guess) != contents.head(target.data):
                return False
            # A wrong guess fails soonest where the two tensors differ, so that range is read next.
            suspects = [each for each in self.differing_ranges[:1] if each != (0, guess.nbytes)]
            return all(contents.same_bytes(guess, target.data, within) for within in (*suspects, None))
        if not is_likely and self.shared.budget.is_spent:
            return False
        is_equal = self.shared.expected.digest_as(guess, target.entry.name) == target.entry.digest
        if not (is_equal or is_likely):
            self.shared.budget.charge(guess.nbytes)
        return is_equal
