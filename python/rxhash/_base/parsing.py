"""Parses what people write and save: text, JSON, digests, and the patterns that pick tensors."""

from __future__ import annotations

import codecs
import fnmatch
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeGuard

from .._errors import FormatError, ParseError, WrongTypeError
from .text import quoted, shown

# Names for JSON objects, so that a signature says where a value of unknown type comes from.

#: A JSON object that was parsed or will be written. Whoever reads a value must check its type.
JsonObject: TypeAlias = dict[str, Any]
#: A JSON object that is only read, so that any mapping from the user will do.
JsonMapping: TypeAlias = Mapping[str, Any]


MAX_TEXT = 256 << 20
_HEX = re.compile("[0-9a-f]{64}")


def check_size(size: int, label: str, limit: int = MAX_TEXT) -> None:
    if size > limit:
        raise ParseError(
            f"the file is over the limit of {limit >> 20} MiB for its kind",
            "Check that it is the right file.",
            label,
        )


def encoding_of(start: bytes) -> str:
    """UTF-8, or the UTF-16 that Windows tools write. Either codec drops a byte order mark."""
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def decode(data: bytes, label: str) -> str:
    try:
        return data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        raise ParseError(f"byte {error.start} is not UTF-8 text", "Save the file as UTF-8.", label) from None


def is_cut_short(error: json.JSONDecodeError) -> bool:
    """Whether the text is JSON as far as it goes, and only ends too soon."""
    if error.msg == "Extra data":
        return False
    rest = error.doc[error.pos :].rstrip()
    return error.msg.startswith("Unterminated") or bool(re.fullmatch(r"[\w\\.-]{0,12}", rest))


def parse_json(text: bytes | str, label: str) -> Any:
    """Parse JSON. A repeated key is refused, since readers disagree about which one counts."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            seen = set()
            for key, _ in pairs:
                if key in seen:
                    raise ParseError(f"the key {quoted(key)} appears twice", "Keep only one.", label)
                seen.add(key)
        return result

    text = decode(text, label) if isinstance(text, bytes) else text
    try:
        return json.loads(text, object_pairs_hook=unique)
    except FormatError:
        raise
    except RecursionError:
        cause = "the JSON is nested too deeply"
    except ValueError as error:
        cause = f"this is not valid JSON ({error})" if text.strip() else "the file is empty"
        if text.startswith("version https://git-lfs"):
            raise ParseError("this is a Git LFS pointer", "Run `git lfs pull`.", label) from None
    raise ParseError(cause, "Restore the file, or write it again.", label)


def is_count(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 <= value < 1 << 64


def hex_digest(value: object, what: str) -> str:
    """A digest as someone typed or saved it, in its normal form."""
    text = value.strip().lower() if isinstance(value, str) else ""
    if not _HEX.fullmatch(text):
        raise ParseError(f"{what} is {shown(value)}, not a SHA-256 digest", "It must be 64 hex digits.")
    return text


def check_version(data: Mapping[str, object], newest: int, label: str) -> None:
    version = data.get("version")
    if not is_count(version) or version < 1:
        raise FormatError(f"{label}: its version is {shown(version)}. Restore the file, or write it again.")
    if version > newest:
        raise FormatError(
            f"{label}: it has format version {version}, and this rxhash reads up to {newest}. Upgrade rxhash."
        )


# The patterns by which users pick tensors.

Globs: TypeAlias = str | Iterable[str] | None


def glob(pattern: str) -> Callable[[str], object]:
    """A test for names. `*` crosses dots, and a name always matches itself, brackets and all."""
    return re.compile(f"{fnmatch.translate(pattern)}|{re.escape(pattern)}\\Z").match


def strings(value: Globs, option: str) -> list[str]:
    values = [value] if isinstance(value, str) else list(value) if isinstance(value, Iterable) else [value]
    if value is not None and not all(isinstance(each, str) for each in values):
        raise WrongTypeError(f"{option} is {shown(value)}. Give a string, or a list of strings.")
    return [each for each in values if each is not None]
