"""Names the way in which two paired tensors differ. A kind is given only when it has been checked."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from .. import _native
from .._base.dtypes import BITS, INTEGERS, LIBRARY_NAME
from .._base.text import printable, quoted
from .._hashing.zeros import tree_of_zeros
from .._tensor.base import Tensor
from .._tensor.views import Permuted, cast_to
from . import contents, rounding
from .pairing import Pair
from .sides import Side, SideTensor

#: Against a mere digest, a hypothesis can't be dropped early: each costs a pass over the tensor. Once
#: this many bytes have gone into wrong ones, the less likely hypotheses are no longer tried.
WASTE = 1 << 30
_DETOURS = ("BF16", "F16", "F32", "F8_E4M3", "F8_E5M2")


class Cause(NamedTuple):
    kind: str
    detail: str = ""
    other: str | None = None


class _Zeros(Tensor):
    __slots__ = ()

    def read(self, start: int, stop: int) -> memoryview:
        return memoryview(bytes(stop - start))


class _Respelled(Tensor):
    """A tensor as the other library would hold it: `strict` spells NumPy's and torch's dtypes differently."""

    __slots__ = ("base", "from_numpy")

    def __init__(self, base: Tensor) -> None:
        super().__init__(base.name, base.dtype, base.shape, base.nbytes)
        self.base, self.from_numpy = base, not base.from_numpy

    def read(self, start: int, stop: int) -> memoryview:
        return self.base.read(start, stop)


def _spelled(dtype: str) -> str:
    return printable(dtype.lower())


class Examiner:
    def __init__(self, expected: Side, actual: Side, differing: list[Pair], missing: list[str]) -> None:
        self.expected, self.actual, self._differing, self._missing = expected, actual, differing, missing
        self._strict, self._wasted = expected.manifest.scheme == "strict", 0
        self._zeros_by_size: dict[int, str] = {}
        #: Where the pair under examination differs, if both have bytes of one dtype and shape.
        self._ranges: list[tuple[int, int]] = []

    def cause(self, pair: Pair) -> Cause:
        ours, theirs = self.expected.held(pair.name), self.actual.held(pair.other)
        self._ranges = []
        if (
            ours.data is not None
            and theirs.data is not None
            and ours.row[1:4] == theirs.row[1:4]
            and ours.row.nbytes
        ):
            self._ranges = contents.differing_ranges(ours.data, theirs.data, self.expected.work)
        if self._strict and (limit := self._limit_of_strict(ours, theirs)):
            return Cause("changed", limit)
        found = self._cast(ours, theirs) or self._reshaped(ours, theirs)
        if (
            not found
            and ours.row.shape == theirs.row.shape
            and self._is_zero(theirs)
            and not self._is_zero(ours)
        ):
            found = Cause("zeroed")
        return (
            found
            or self._swapped(pair, theirs)
            or self._reordered(ours, theirs)
            or Cause("changed", describe_change(ours, theirs))
        )

    def _limit_of_strict(self, ours: SideTensor, theirs: SideTensor) -> str | None:
        """Why `strict` digests differ, where the reason does not lie in the tensors' bytes."""
        if ours.row[1:4] != theirs.row[1:4]:
            return None
        source, target = (ours, theirs) if ours.data is not None else (theirs, ours)
        if source.data is None:
            if ours.row.name == theirs.row.name:
                return None
            return f"tied to {quoted(ours.row.name)}, and now to {quoted(theirs.row.name)}"
        if source.row.dtype in LIBRARY_NAME and self._equals(_Respelled(source.data), target, likely=False):
            return (
                "equal bytes, but strict digests spell NumPy's dtypes unlike torch's, so use another scheme"
            )
        return None

    def _equals(self, made: Tensor, target: SideTensor, likely: bool = True) -> bool:
        """Whether a tensor that was made from one side is the other side's."""
        if target.data is not None:
            # Where the two differ, a wrong hypothesis fails soonest.
            suspects = [each for each in self._ranges[:1] if each != (0, made.nbytes)]
            return all(contents.same_bytes(made, target.data, within) for within in (*suspects, None))
        if not likely and self._wasted > WASTE:
            return False
        is_equal = self.expected.digest_as(made, target.row.name) == target.row.digest
        self._wasted += 0 if is_equal or likely else made.nbytes
        return is_equal

    def _cast(self, ours: SideTensor, theirs: SideTensor) -> Cause | None:
        old, new = ours.row.dtype, theirs.row.dtype
        is_float = old in _native.FLOATS and new in _native.FLOATS
        if ours.row.shape != theirs.row.shape or not (is_float or (old in INTEGERS and new in INTEGERS)):
            return None
        change = f"{_spelled(old)} to {_spelled(new)}"
        # Two wider dtypes can't hold every value: unsigned ones, and F16 for a bare exponent.
        if BITS[new] > BITS[old] and (old[0], new[0]) != ("I", "U") and (old, new) != ("F8_E8M0", "F16"):
            if ours.data is not None:
                is_exact = self._equals(cast_to(ours.data, new), theirs)
            else:
                back = theirs.data and cast_to(theirs.data, old)
                is_exact = bool(
                    back and self._equals(cast_to(back, new), theirs) and self._equals(back, ours)
                )
            if is_exact:
                return Cause("widened", change)
        if ours.data is None:
            return None
        if (
            old != new
            and BITS[new] <= BITS[old]
            and (is_float or BITS[new] < BITS[old])
            and self._equals(cast_to(ours.data, new), theirs)
        ):
            return Cause("rounded", change) if rounding.only_rounds(ours.data, new) else None
        for detour in _DETOURS if is_float else ():
            if detour not in (old, new) and BITS[detour] <= min(BITS[old], BITS[new]):
                made = cast_to(cast_to(ours.data, detour), new)
                if self._equals(made, theirs, likely=False) and rounding.only_rounds(ours.data, new, detour):
                    return Cause(
                        "rounded",
                        f"through {_spelled(detour)} and back"
                        if old == new
                        else f"{change} through {_spelled(detour)}",
                    )
        return None

    def _permutations(self, ours: SideTensor, theirs: SideTensor) -> Iterator[tuple[Permuted, SideTensor]]:
        source, target = (ours, theirs) if ours.data is not None else (theirs, ours)
        shape = source.row.shape
        if source.data is None or not 2 <= len(shape) <= 4 or BITS.get(source.row.dtype, 1) % 8:
            return
        for order in itertools.permutations(range(len(shape))):
            moved = [axis for axis in order if shape[axis] > 1]
            if moved != sorted(moved) and tuple(shape[axis] for axis in order) == target.row.shape:
                yield Permuted(source.data, order), target

    def _reshaped(self, ours: SideTensor, theirs: SideTensor) -> Cause | None:
        old, new = ours.row, theirs.row
        if old.dtype != new.dtype or old.nbytes != new.nbytes:
            return None
        if old.shape != new.shape:
            if not self._strict:
                is_same = old.digest == new.digest
            else:
                is_same = bool(ours.data and theirs.data and contents.same_bytes(ours.data, theirs.data))
            if is_same:
                return Cause("reshaped", f"{list(old.shape)} to {list(new.shape)}")
        for made, target in self._permutations(ours, theirs) if old.nbytes else ():
            if (target.data is None or contents.may_be_equal(made, target.data)) and self._equals(
                made, target, old.shape != new.shape
            ):
                return Cause("reshaped", "transposed")
        return None

    def _is_zero(self, held: SideTensor) -> bool:
        row, scheme = held.row, self.expected.manifest.scheme
        if not row.nbytes or row.dtype == "F8_E8M0":  # A bare exponent has no zero.
            return False
        if held.data is not None and scheme != "tree":
            return contents.is_zero(held.data)
        if row.nbytes in self._zeros_by_size:
            return row.digest == self._zeros_by_size[row.nbytes]
        # A manifest may claim any size, so the work is bounded here too.
        cost = row.nbytes // 2048 if scheme == "tree" else row.nbytes
        if held.data is None and cost > 1 << 20 and (self._wasted > WASTE or cost > 4 * WASTE):
            return False
        if scheme == "tree":
            digest = tree_of_zeros(row.nbytes)
        elif scheme == "strict" and row.dtype not in LIBRARY_NAME:
            return False
        else:
            zeros = _Zeros(*row[:4])
            zeros.from_numpy = False
            digest = self.expected.digest_as(zeros, row.name)
            if scheme == "strict" and digest != row.digest:
                digest = self.expected.digest_as(_Respelled(zeros), row.name)
        if scheme != "strict":
            self._zeros_by_size[row.nbytes] = digest
        self._wasted += 0 if digest == row.digest else cost
        return digest == row.digest

    @cached_property
    def _displaced(self) -> dict[str, None]:
        return dict.fromkeys([pair.name for pair in self._differing] + self._missing)

    @cached_property
    def _owners(self) -> dict[Any, list[str]]:
        """The expected tensors by content. Those that are not where they belong come first."""
        names = [*self._displaced, *(() if self._strict else self.expected.manifest.tensors)]
        owners: dict[Any, list[str]] = {}
        for name, key in self.expected.contents(names).items():
            owners.setdefault(key, []).append(name)
        return owners

    @cached_property
    def _held_now(self) -> dict[str, Any]:
        return self.actual.contents([pair.other for pair in self._differing])

    def _swapped(self, pair: Pair, theirs: SideTensor) -> Cause | None:
        if self._strict and not (self.expected.data and self.actual.data):
            return None
        owners = self._owners.get(self._held_now.get(pair.other), [])
        owner = next(
            (name for name in owners if self.expected.names[name] != self.expected.names[pair.name]), None
        )
        if owner is None:
            return None
        # Constants, such as the ones of a fresh norm, are equal by chance. That shows no origin
        # while the other tensor is still in its place.
        is_chance = (
            owner not in self._displaced and theirs.data is not None and contents.is_constant(theirs.data)
        )
        return None if is_chance else Cause("swapped", f"holds {quoted(owner)}", owner)

    def _reordered(self, ours: SideTensor, theirs: SideTensor) -> Cause | None:
        if (
            ours.data is None
            or theirs.data is None
            or ours.row[1:4] != theirs.row[1:4]
            or not ours.row.nbytes
        ):
            return None
        rows = ours.row.shape[0] if ours.row.shape else 1
        moved = contents.moved_rows(ours.data, theirs.data, self._ranges) if rows > 1 else 0
        return Cause("reordered", f"{moved:,} of {rows:,} rows moved") if moved else None


def describe_change(ours: SideTensor, theirs: SideTensor) -> str:
    old, new = ours.row, theirs.row
    details = [f"{_spelled(old.dtype)} to {_spelled(new.dtype)}"] * (old.dtype != new.dtype)
    return ", ".join(details + [f"{list(old.shape)} to {list(new.shape)}"] * (old.shape != new.shape))
