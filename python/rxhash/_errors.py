"""The exceptions and warnings that rxhash raises."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Protocol


class FindingLike(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def other(self) -> str | None: ...
    @property
    def detail(self) -> str: ...
    @property
    def values(self) -> dict[str, Any] | None: ...


class DiffLike(Protocol):
    """The public members of `rxhash.Diff`, which is defined in a higher layer than errors are."""

    @property
    def passed(self) -> bool: ...
    @property
    def identical(self) -> bool: ...
    @property
    def findings(self) -> Sequence[FindingLike]: ...
    @property
    def unchecked(self) -> list[str]: ...
    def to_dict(self) -> dict[str, Any]: ...


class RxhashError(Exception):
    """The base of every error that rxhash raises, apart from `OSError`."""

    __module__ = "rxhash"


class FormatError(RxhashError, ValueError):
    """Input that can't be read, or options that can't be applied to it."""

    __module__ = "rxhash"


class MismatchError(RxhashError, AssertionError):
    """A check failed. `diff` holds the findings, if there are any.

    `names` lists the tensors at fault, and `ranks` the ranks that differ from the majority.
    `report` is what `tinker.verify_restore` or `tinker.preflight` would have returned.
    """

    __module__ = "rxhash"
    #: The default is on the class, so that an error that was pickled without a report has it too.
    report: dict[str, Any] | None = None

    def __init__(
        self,
        message: str,
        diff: DiffLike | None = None,
        *,
        names: Sequence[str] = (),
        ranks: Sequence[int] = (),
        report: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(message)
        self.diff = diff
        self.names = list(names)
        self.ranks = list(ranks)
        self.report = report


class WrongTypeError(FormatError, TypeError):
    """An argument of a type that rxhash doesn't take."""


class NeedsOptionError(FormatError):
    """Input that can be read only with `lenient` or `variant`, which the message therefore advises."""


class UnreadFormatError(FormatError):
    """A file that may be intact, in a format that rxhash does not read as weights."""


class PlaceholderError(FormatError):
    """A file that only stands in the place of weights, such as an error page or a Git LFS pointer."""


class ChoiceError(FormatError):
    """A folder that has no checkpoint to choose, or several. None of its files is at fault."""


class VariantError(ChoiceError, NeedsOptionError):
    """A folder whose checkpoint `variant` must choose."""


class UnreadFolderError(ChoiceError, UnreadFormatError):
    """A folder whose only weights are in a format that rxhash does not read."""


class IdTooLargeError(FormatError):
    """A token id that does not fit in int64. The core, which raises this, does not know the ids' file."""


class ParseError(FormatError):
    """Text that is not what it should be. `cause` says why, for a caller that knows a better remedy."""

    def __init__(self, cause: str, remedy: str = "", label: str = "") -> None:
        # Unpickling passes the whole message as `cause`, and then restores the field.
        message = f"{label}: {cause}" if label else cause
        super().__init__(f"{message}. {remedy}" if remedy else message)
        self.cause = cause


class StateError(RxhashError, RuntimeError):
    """A call that comes too early, or after something that it depends on has changed."""


class TransferError(FormatError, OSError):
    """A download that failed, or that can't be trusted."""


class MissingExtraError(RxhashError, ImportError):
    """An optional dependency is not installed."""


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say in one line how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing = error.name or module
        raise MissingExtraError(f'{purpose} needs {missing}. Run: pip install "rxhash[{extra}]"') from None


def warn(message: str) -> None:
    """Warn, pointing at the first caller outside this package."""
    package = os.path.dirname(__file__) + os.sep
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
