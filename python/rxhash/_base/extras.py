"""Values that are no arrays, such as a learning rate or a key of config.json, and their digests."""

from __future__ import annotations

import enum
import json
import re
import sys
from typing import Any, NamedTuple

from .. import _native
from .libraries import is_instance
from .text import MASK, masked, masked_name, shortened

#: Types whose `repr` shows all of a value and nothing else, by module and name.
_SHOWN_IN_FULL = {
    "builtins": ("complex", "range", "slice", "ellipsis"),
    "datetime": ("date", "datetime", "time", "timedelta"),
    "decimal": ("Decimal",),
    "fractions": ("Fraction",),
    "torch": ("dtype", "device", "layout", "memory_format", "qscheme"),
    "uuid": ("UUID",),
}
_MAX_DEPTH = 20
_SECRET = (
    r'(?i)secret|passw|credential|(api|access|private)_?key|(^|[."]|auth_|access_|hf_|hub_|api_)token("|$)'
)


class Extra(NamedTuple):
    #: None if rxhash can't read the value. It covers no credential, since one could be guessed from it.
    digest: str | None
    #: How a report shows the value. A stored manifest keeps only the digest.
    text: str | None = None
    #: Set for a value that holds a credential: the digest of all of it, which must stay in memory.
    secret_digest: str | None = None

    def agrees_with(self, other: Extra) -> bool:
        """Whether both were read, and are equal apart from any credentials."""
        if self.digest is None or other.digest is None:
            return False
        # A manifest of the first release holds the digest of the whole value.
        return self.digest in (other.digest, other.secret_digest) or other.digest == self.secret_digest

    def leaves_credential_unchecked(self, other: Extra) -> bool:
        """For two values that agree: whether they hold a credential that is not known to be the same."""
        ours = self.secret_digest or self.digest
        theirs = other.secret_digest or other.digest
        return ours != theirs or ours == _MASK_DIGEST


UNREAD = Extra(None)
#: Ends the name of the value that says to which parameter an entry of a live optimizer's state belongs.
BOUND_TO = ".<parameter>"


def uncovered(cause: str) -> Extra:
    """What `whole=True` can't digest. That is an error, with this cause, unless the options leave it out."""
    return Extra(None, cause)


def is_numpy_scalar(value: object) -> bool:
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].generic)


def _numpy_text(value: Any, depth: int) -> str | None:
    if value.dtype.kind in "mM":  # `item` would drop the unit.
        return f"<{value.dtype.name} {value}>"
    item = value.item()
    if isinstance(item, bytes):
        return f"<bytes {item.hex()}>"
    # A long double may have no Python number that equals it.
    is_exact = not is_numpy_scalar(item) and (item == value or value != value)
    return canonical_text(item, depth) if is_exact else f"<{value.dtype.name} {value!s}>"


def canonical_text(value: Any, depth: int = _MAX_DEPTH) -> str | None:
    """A text that equal values share. It is the JSON of a value that has any, and else no valid JSON."""
    kind = type(value)
    if not depth:
        return None
    if isinstance(value, int) and value.bit_length() > 10_000:  # Python won't write such a number in decimal.
        return f"<int {value:x}>"
    if value is None or isinstance(value, str | int | float):
        return json.dumps(value)
    if is_numpy_scalar(value):
        return _numpy_text(value, depth - 1)
    if isinstance(value, list | tuple | set | frozenset):
        items = [text for each in value if (text := canonical_text(each, depth - 1)) is not None]
        if len(items) < len(value):
            return None
        return (
            f"[{','.join(items)}]" if isinstance(value, list | tuple) else f"<set {','.join(sorted(items))}>"
        )
    if isinstance(value, dict) and not value:
        return "{}"
    if isinstance(value, bytes):
        return f"<bytes {value.hex()}>"
    if isinstance(value, enum.Enum):
        return f"<{kind.__qualname__}.{value.name} {canonical_text(value.value, depth - 1)}>"
    if is_instance(value, "pathlib", "PurePath"):
        return f"<path {value.as_posix()!r}>"
    if isinstance(value, type):  # np.float32 and jnp.bfloat16 are classes.
        return f"<class {value.__module__}.{value.__qualname__}>"
    if "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].dtype):
        return f"<numpy {value!r}>"
    return f"<{value!r}>" if kind.__name__ in _SHOWN_IN_FULL.get(kind.__module__, ()) else None


def is_secret(text: str) -> bool:
    """Whether a key's name, or a key inside a JSON text, suggests a credential."""
    return bool(re.search(_SECRET, text))


def sha256_hex(data: bytes) -> str:
    """By the core, since hashlib takes longer to import than a small digest takes."""
    state = _native.Sha256()
    state.update(data)
    return state.hexdigest()


def _digest_of(text: str) -> str:
    return sha256_hex(text.encode(errors="backslashreplace"))


_MASK_DIGEST = _digest_of(MASK)


def extra_of_text(text: str, name: str = "") -> Extra:
    """`name` is the value's dotted path, which may tell that it is a credential."""
    public = masked(text, name)
    if public != text:
        return Extra(_digest_of(public), None, _digest_of(text))
    # Hiding a value costs no proof, so a hint of a credential is enough for that, even in a prompt.
    start = text[:2000]
    if is_secret(text[:80]) or (name and masked(start) != start):
        return Extra(_digest_of(text))
    return Extra(_digest_of(text), shortened(start, 60))


def extra_of(value: object, name: str = "") -> Extra:
    """A plain value's digest, which is its `json_digest` where it has one and holds no credential."""
    text = canonical_text(value)
    return UNREAD if text is None else extra_of_text(text, name)


def add_extra(extras: dict[str, Extra], name: str, extra: Extra) -> None:
    """List a value under a name that holds no credential. Names that differ only in theirs are numbered."""
    public = masked_name(name)
    if public == name:
        extras[name] = extra
        return
    free = public
    count = 1
    while free in extras:
        count += 1
        free = f"{public} ({count})"
    if extra.digest is not None:
        extra = extra._replace(secret_digest=_digest_of(name + (extra.secret_digest or extra.digest)))
    extras[free] = extra
