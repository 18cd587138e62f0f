"""Parses and applies `rename`, `split` and `cast`."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from .. import _native
from .._base.dtypes import dtype_named
from .._base.text import quoted, shown
from .._errors import FormatError, WrongTypeError
from .._tensor.base import Refused, Tensor
from .._tensor.views import part_of
from .options import CastTo, Rename, Replacement, Split

_SHORT = {"FP64": "F64", "DOUBLE": "F64", "FP32": "F32", "FLOAT": "F32", "FP16": "F16", "HALF": "F16"}


class LayoutPattern(str):
    """A pattern of a ready layout. Only the layout as a whole must match something."""

    layout = ""


def compiled(pattern: str, replacements: Sequence[Replacement], option: str) -> re.Pattern[str]:
    try:
        regex = re.compile(pattern)
        for replacement in replacements:
            regex.sub(replacement, "")  # Checks its groups.
    except (re.error, TypeError, IndexError, RecursionError) as error:
        raise FormatError(
            f"The {option} rule {shown(pattern)} is not valid ({error}). Write it as for re.sub."
        ) from None
    return regex


def describe(value: object) -> str:
    """How a manifest records a replacement, which may be a function."""
    return (
        value
        if isinstance(value, str)
        else f"<function {getattr(value, '__qualname__', type(value).__name__)}>"
    )


def parse_rename(rename: Rename) -> Callable[[str], str] | list[tuple[re.Pattern[str], Replacement]]:
    if rename is None or isinstance(rename, Mapping):
        return [(compiled(pattern, [new], "rename"), new) for pattern, new in (rename or {}).items()]
    if not callable(rename):
        raise WrongTypeError(f"rename is {shown(rename)}. Give {{regex: replacement}}, or a function.")

    def checked(name: str) -> str:
        if not isinstance(new := rename(name), str):
            raise WrongTypeError(f"rename turned {quoted(name)} into {shown(new)}. It must return a name.")
        return new

    return checked


class SplitRule(NamedTuple):
    #: What must match something: the pattern, or its layout.
    key: str
    regex: re.Pattern[str]
    axis: int
    #: A size of None takes one index and drops the axis.
    parts: list[tuple[str, int | None]]

    def apply(self, tensor: Tensor, shards: int) -> Iterator[Tensor]:
        """`shards` is the number of ranks among which the sizes may be divided."""
        if isinstance(tensor, Refused):
            yield tensor
            return
        sizes, rank = [size for _, size in self.parts], len(tensor.shape)
        total = sum(1 if size is None else size for size in sizes)
        length = tensor.shape[self.axis] if -rank <= self.axis < rank else None
        if (
            length
            and total == length * shards
            and all(size is not None and size % shards == 0 for size in sizes)
        ):
            sizes, total = [(size or 0) // shards for size in sizes], length
        if total != length:
            raise FormatError(
                f"Tensor {quoted(tensor.name)} has the shape {list(tensor.shape)}, but the parts of "
                "its split add up "
                f"to {total:,} on axis {self.axis}. Check the sizes, or the config that they come from."
            )
        start = 0
        for (replacement, _), size in zip(self.parts, sizes, strict=True):
            yield part_of(tensor, self.regex.sub(replacement, tensor.name), self.axis % rank, start, size)
            start += 1 if size is None else size


def parse_split(split: Split) -> list[SplitRule]:
    rules = []
    try:
        for pattern, (axis, parts) in ({} if split is None else split).items():
            sized = [(new, None if size is None else operator.index(size)) for new, size in parts]
            if not sized or any(not isinstance(new, str) or (size or 0) < 0 for new, size in sized):
                raise ValueError
            regex = compiled(pattern, [new for new, _ in sized], "split")
            rules.append(
                SplitRule(getattr(pattern, "layout", regex.pattern), regex, operator.index(axis), sized)
            )
    except FormatError:
        raise
    except (AttributeError, TypeError, ValueError):
        raise WrongTypeError(
            f"split is {shown(split)}. Give {{regex: (axis, [(replacement, size), ...])}}."
        ) from None
    return rules


def _floating_dtype(dtype: object) -> str:
    name = dtype_named(dtype)
    name = _SHORT.get(name, name)
    if name not in _native.FLOATS:
        raise FormatError(
            f"cast: {shown(dtype)} is not a floating dtype. Use one of {', '.join(_native.FLOATS)}."
        )
    return name


def parse_cast(cast: CastTo) -> str | dict[str, str]:
    if cast is None or isinstance(cast, Mapping):
        if not all(isinstance(pattern, str) for pattern in cast or {}):
            raise WrongTypeError(f"cast is {shown(cast)}. Give a dtype, or {{glob: dtype}}.")
        return {pattern: _floating_dtype(dtype) for pattern, dtype in (cast or {}).items()}
    return _floating_dtype(cast)
