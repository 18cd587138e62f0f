"""The options that `digest` and all functions built on it share.

A public function parses them once, with `DigestOptions.among`, and nothing changes them afterwards.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from .. import _native
from .._base.dtypes import dtype_named
from .._base.parsing import Globs, glob, strings
from .._base.text import quoted, shown
from .._errors import FormatError, WrongTypeError
from .._manifest import SCHEMES
from .._tensor.base import Refused, Tensor
from .._tensor.views import part_of
from .workers import Progress

Replacement: TypeAlias = str | Callable[[re.Match[str]], str]
Rename: TypeAlias = Mapping[str, Replacement] | Callable[[str], str] | None
Split: TypeAlias = Mapping[str, tuple[int, Sequence[tuple[str, int | None]]]] | None
#: A dtype by its name or as a library's own object, or globs with a dtype for each.
CastTo: TypeAlias = object

_SHORT = {"FP64": "F64", "DOUBLE": "F64", "FP32": "F32", "FLOAT": "F32", "FP16": "F16", "HALF": "F16"}


class LayoutPattern(str):
    """A pattern of a ready layout. Only the layout as a whole must match something."""

    layout = ""


def _compiled(pattern: str, replacements: Sequence[Replacement], option: str) -> re.Pattern[str]:
    try:
        regex = re.compile(pattern)
        for replacement in replacements:
            regex.sub(replacement, "")  # Checks its groups.
    except (re.error, TypeError, IndexError, RecursionError) as error:
        raise FormatError(
            f"The {option} rule {shown(pattern)} is not valid ({error}). Write it as for re.sub."
        ) from None
    return regex


def _describe(value: object) -> str:
    """How a manifest records a replacement, which may be a function."""
    return (
        value
        if isinstance(value, str)
        else f"<function {getattr(value, '__qualname__', type(value).__name__)}>"
    )


class Pattern(NamedTuple):
    """A glob as the user wrote it, and its test for names."""

    text: str
    matches: Callable[[str], object]


def _patterns(globs: Globs, option: str) -> tuple[Pattern, ...]:
    texts = dict.fromkeys(strings(globs, option))
    return tuple(Pattern(text, glob(text)) for text in texts)


RenameRules: TypeAlias = Callable[[str], str] | tuple[tuple[re.Pattern[str], Replacement], ...]


def _parse_rename(rename: Rename) -> RenameRules:
    if rename is None or callable(rename):
        return rename or ()
    if not isinstance(rename, Mapping):
        raise WrongTypeError(f"rename is {shown(rename)}. Give {{regex: replacement}}, or a function.")
    return tuple((_compiled(pattern, [new], "rename"), new) for pattern, new in rename.items())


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


def _parse_split(split: Split) -> tuple[SplitRule, ...]:
    rules = []
    try:
        for pattern, (axis, parts) in ({} if split is None else split).items():
            sized = [(new, None if size is None else operator.index(size)) for new, size in parts]
            if not sized or any(not isinstance(new, str) or (size or 0) < 0 for new, size in sized):
                raise ValueError
            regex = _compiled(pattern, [new for new, _ in sized], "split")
            rules.append(
                SplitRule(getattr(pattern, "layout", regex.pattern), regex, operator.index(axis), sized)
            )
    except FormatError:
        raise
    except (AttributeError, TypeError, ValueError):
        raise WrongTypeError(
            f"split is {shown(split)}. Give {{regex: (axis, [(replacement, size), ...])}}."
        ) from None
    return tuple(rules)


def _floating_dtype(dtype: object) -> str:
    name = dtype_named(dtype)
    name = _SHORT.get(name, name)
    if name not in _native.FLOATS:
        raise FormatError(
            f"cast: {shown(dtype)} is not a floating dtype. Use one of {', '.join(_native.FLOATS)}."
        )
    return name


#: One dtype for all floating tensors, or globs with a dtype for each.
CastRules: TypeAlias = str | tuple[tuple[Pattern, str], ...]


def _parse_cast(cast: CastTo) -> CastRules:
    if cast is None:
        return ()
    if not isinstance(cast, Mapping):
        return _floating_dtype(cast)
    if not all(isinstance(text, str) for text in cast):
        raise WrongTypeError(f"cast is {shown(cast)}. Give a dtype, or {{glob: dtype}}.")
    return tuple((Pattern(text, glob(text)), _floating_dtype(dtype)) for text, dtype in cast.items())


class TensorRules(NamedTuple):
    """The options that pick and reshape tensors. `Transforms` applies them to one source."""

    rename: RenameRules = ()
    split: tuple[SplitRule, ...] = ()
    include: tuple[Pattern, ...] = ()
    exclude: tuple[Pattern, ...] = ()
    cast: CastRules = ()

    @classmethod
    def parse(
        cls,
        rename: Rename = None,
        split: Split = None,
        include: Globs = None,
        exclude: Globs = None,
        cast: CastTo = None,
    ) -> TensorRules:
        if rename is None and split is None and include is None and exclude is None and cast is None:
            return NO_RULES
        rules = cls(
            _parse_rename(rename),
            _parse_split(split),
            _patterns(include, "include"),
            _patterns(exclude, "exclude"),
            _parse_cast(cast),
        )
        if include is not None and not rules.include:
            raise FormatError("include is empty, so nothing would be digested. Give a pattern, or None.")
        return rules

    @property
    def filters(self) -> bool:
        return bool(self.include or self.exclude)

    @property
    def calls_back(self) -> bool:
        """Whether applying them runs the user's code."""
        return callable(self.rename) or any(callable(new) for _, new in self.rename)

    def only_filters(self) -> TensorRules:
        return TensorRules(include=self.include, exclude=self.exclude)

    def without_filters(self) -> TensorRules:
        return self._replace(include=(), exclude=())

    def includes(self, name: str) -> bool:
        return not self.include or any(pattern.matches(name) for pattern in self.include)

    def excludes(self, name: str) -> bool:
        return any(pattern.matches(name) for pattern in self.exclude)

    def record(self) -> dict[str, Any]:
        """What a manifest stores of them. It is empty when they change nothing."""
        record: dict[str, Any] = {}
        if callable(self.rename):
            record["rename"] = _describe(self.rename)
        elif self.rename:
            record["rename"] = {old.pattern: _describe(new) for old, new in self.rename}
        if self.split:
            record["split"] = {
                rule.regex.pattern: [rule.axis, list(map(list, rule.parts))] for rule in self.split
            }
        if self.include:
            record["include"] = [pattern.text for pattern in self.include]
        if self.exclude:
            record["exclude"] = [pattern.text for pattern in self.exclude]
        if isinstance(self.cast, str):
            record["cast"] = self.cast
        elif self.cast:
            record["cast"] = {pattern.text: dtype for pattern, dtype in self.cast}
        return record

    def check_matched(self, matched: set[tuple[str, str]]) -> None:
        """A pattern that matched nothing is a mistake. `matched` has each option with the patterns that did."""
        patterns = {
            "rename": [] if callable(self.rename) else [regex.pattern for regex, _ in self.rename],
            "split": [rule.key for rule in self.split],
            "include": [pattern.text for pattern in self.include],
            "exclude": [pattern.text for pattern in self.exclude],
            "cast": [] if isinstance(self.cast, str) else [pattern.text for pattern, _ in self.cast],
        }
        for option, texts in patterns.items():
            for text in texts:
                if (option, text) not in matched:
                    raise _matches_nothing(option, text)


NO_RULES = TensorRules()


def _matches_nothing(option: str, pattern: str) -> FormatError:
    if option in ("rename", "split"):
        hint = (
            "In a comparison it applies to the actual side: the second argument of diff, or the source of "
            "verify"
        )
    else:
        hint = "A glob must match the whole name, as '*.bias' does"
    return FormatError(
        f"The {option} pattern {quoted(pattern)} matches nothing. {hint}; `rxhash hash --tensors` lists "
        "the names."
    )


class DigestOptions(NamedTuple):
    """`rxhash.digest` describes each of them."""

    scheme: str = "tree"
    rules: TensorRules = NO_RULES
    variant: str | None = None
    lenient: bool = False
    on_device: bool = False
    threads: int | None = None
    progress: Progress | None = None
    whole: bool = False
    as_saved: bool = False

    def are_plain(self) -> bool:
        """Whether they leave the tensors as they are, and ask for nothing but digests."""
        asks_for_more = self.progress is not None or self.on_device or self.whole or self.as_saved
        return self.rules is NO_RULES and not asks_for_more

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> DigestOptions:
        """Parse them from a public function's `locals()`, which saves it from listing them a second time.

        An option that the function doesn't take keeps its default.
        """
        scheme = arguments.get("scheme", "tree")
        if scheme not in SCHEMES:
            raise FormatError(f"{shown(scheme)} is not a scheme. Use tree, flat or strict.")
        rules = TensorRules.parse(*map(arguments.get, TensorRules._fields))
        return cls(scheme, rules, *map(arguments.get, cls._fields[2:], _DEFAULTS[2:]))


_DEFAULTS = DigestOptions()
