"""Turns names, counts and addresses into text that is safe to print, and tells paths from addresses."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterable
from typing import TypeAlias

#: pathlib leaves one slash of the two, which on Windows is a backslash.
_SCHEME = r"(?i:(?<![a-z0-9+])(?:[a-z][a-z0-9+]{1,20}:/{1,2}+|https?:\\))"
_URL_IN_TEXT = re.compile(rf"""{_SCHEME}[^\s"]*[^\s"',.:)]""")
#: A password may hold a slash. It is told from a port by being no number.
_LOGIN = re.compile(rf"({_SCHEME})(?:[^/]*@|[^/:\[]*:(?!\d*(?:[/?#]|$))[^@]{{0,500}}@)")
#: A cell that a spreadsheet could not compute, in any language. It starts as a comment does.
_CELL_ERROR = re.compile(
    r"#(?:(?i:N/[ADB])|NV|\u041d/\u0414|GETTING_DATA|[¡¿]?[^\W\da-z]+(?:/0)?[!?])"
    r"(?=\s*(?:$|[,;\"\t#\d])|  )"
)


def cell_error(comment: str) -> str | None:
    """The `#N/A`, `#REF!` or the like with which a seeming comment starts."""
    found = _CELL_ERROR.match(comment)
    return found[0] if found else None


def printable(text: str) -> str:
    """Escape whatever a terminal would act on or hide."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shortened(text: str, most: int = 200) -> str:
    return printable(text[:most]) + ("..." if len(text) > most else "")


def quoted(name: str) -> str:
    return f"'{shortened(name)}'"


def shown(value: object) -> str:
    """A value from a file or a caller, briefly."""
    import reprlib

    if isinstance(value, str | os.PathLike) and _holds_url(os.fsdecode(value)):
        value = without_secrets(os.fsdecode(value))
    try:
        return shortened(reprlib.repr(value), 80)
    except ValueError:  # An integer with too many digits to print.
        return "a huge number"


def listed(names: Iterable[str], most: int = 4) -> str:
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(quoted, names[:most])) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _holds_url(path: str) -> bool:
    """Whether this is a URL, or a path that was made of one."""
    return bool(re.search(_SCHEME, path))


def _drop_login(login: re.Match[str]) -> str:
    # After a question mark, the @ may be part of a query, and then what follows it is secret too.
    return f"{login[1]}...?" if re.search("[?#]", login[0]) else login[1]


def without_secrets(address: str) -> str:
    """A path as it is, or a URL without its credentials and its query, which holds any signature."""
    scheme = re.search(_SCHEME, address)
    if not scheme:
        return address
    url = _LOGIN.sub(_drop_login, address[scheme.start() :])
    return address[: scheme.start()] + re.split("[?#]", url)[0]


def redacted(text: str) -> str:
    """Drop the secrets from each URL in a text."""
    return _URL_IN_TEXT.sub(lambda url: without_secrets(url[0]), text)


def label_of(path: str | os.PathLike[str]) -> str:
    """How messages name a path or a URL."""
    return printable(without_secrets(os.fsdecode(path)))


def first_line(error: BaseException) -> str:
    """What a library's exception says, made fit for one of our messages."""
    lines = str(error).strip().splitlines()
    return shortened(redacted(lines[0][:2000]), 300).rstrip(".") if lines else type(error).__name__


# Tells paths from addresses.

StrPath: TypeAlias = str | os.PathLike[str]


def is_url(path: object) -> bool:
    return isinstance(path, str) and bool(re.match(r"[a-zA-Z][a-zA-Z0-9+.-]+://", path))


def is_http(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def refuse_address(path: StrPath) -> None:
    """Refuse a URL that is about to be used as a local path, since the system's error would quote its secrets."""
    name = os.fsdecode(path)
    if not _holds_url(name) or os.path.lexists(name):
        return
    if os.path.isdir(os.path.dirname(name)):  # A folder's name may end in a colon.
        return
    if is_url(name):
        cause = "This is a URL, and only a path on this machine will do here"
    else:
        cause = (
            "No such file or directory. If it is a URL, give it as a string with its ://, which a Path drops"
        )
    raise FileNotFoundError(errno.ENOENT, cause, label_of(name))
