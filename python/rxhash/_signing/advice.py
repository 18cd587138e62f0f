"""Corrects the remedies of errors that were worded for a check without a signature."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .._base.text import first_line
from .._errors import FormatError, NeedsOptionError, RxhashError

_NO_OPTION = "That option can't be used with a signature, so restore the model as it was signed."


def not_compared(error: RxhashError) -> str:
    text = f"The tensors could not be compared: {first_line(error)}."
    return f"{text} {_NO_OPTION}" if isinstance(error, NeedsOptionError) else text


@contextlib.contextmanager
def remedies_for_signatures() -> Iterator[None]:
    try:
        yield
    except NeedsOptionError as error:
        raise FormatError(f"{error} {_NO_OPTION}") from None
