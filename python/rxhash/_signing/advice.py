"""Corrects the remedies of errors that were worded for a check without a signature."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .._base.text import first_line
from .._errors import FormatError, RxhashError

_CONVERSION = (
    "One of the two models is a GGUF conversion, whose tensors are renamed and rearranged, and a signature "
    "has only digests. Verify the signed model with the key, and then compare the two without it: rxhash "
    "verify FILE.gguf --against ORIGINAL. Or have each one signed."
)


def names_a_refused_option(text: str) -> bool:
    return "(--variant)" in text or "(--lenient)" in text


def _reworded(text: str) -> str:
    if text.startswith("Checking a GGUF conversion needs the values"):
        return _CONVERSION
    if names_a_refused_option(text):
        return f"{text} That option can't be used with a signature, so restore the model as it was signed."
    return text


def not_compared(error: RxhashError) -> str:
    return f"The tensors could not be compared: {_reworded(f'{first_line(error)}.')}"


@contextlib.contextmanager
def remedies_for_signatures() -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        if (text := _reworded(str(error))) == str(error):
            raise
        raise FormatError(text) from None
