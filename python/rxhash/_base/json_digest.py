"""The SHA-256 of a JSON value."""

from __future__ import annotations

import hashlib
import json

from .._errors import FormatError


def json_digest(value: object, *, canonical: bool = True) -> str:
    """The SHA-256 of a value's JSON text.

    The canonical text has sorted keys and no spaces, and refuses NaN and infinity. With
    `canonical=False` it is what `json.dumps` writes by default.
    """
    try:
        if canonical:
            text = json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)
        else:
            text = json.dumps(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise FormatError(
            f"The value has no JSON text ({error}). Use only dicts, lists, strings and finite numbers."
        ) from None
    return hashlib.sha256(text.encode()).hexdigest()
