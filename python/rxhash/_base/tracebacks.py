"""Keeps rxhash's own frames out of the traceback of a check that failed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from .._errors import MismatchError

P = ParamSpec("P")
T = TypeVar("T")

#: pytest leaves out every frame of a module that has this name.
__tracebackhide__ = True


def without_our_frames(check: Callable[P, T]) -> Callable[P, T]:
    """A mismatch is a fact about the caller's data, so where rxhash noticed it only buries the report."""

    @functools.wraps(check)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return check(*args, **kwargs)
        except MismatchError as error:
            raise error.with_traceback(None) from None

    return checked
