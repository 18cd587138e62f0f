"""Values that are no arrays, such as a learning rate or a key of config.json, and their digests."""

from __future__ import annotations

import enum
import json
import re
import sys
from typing import Any, NamedTuple

from .. import _native
from .libraries import is_instance
from .text import redacted, shortened

# Finds the credentials in a plain value, so that neither they nor their digests are ever written.
#
# A credential is known by the name that it stands under, or by its shape. What is taken for one is left out
# of the comparison, so the rules are narrow: `eos_token` is compared, and so is all else in the same value.
# They read a value's canonical text, which is JSON wherever JSON can hold the value.

#: Stands for a credential. Manifests hold the digests of texts with this in them, so it must not change.
MASK = "<secret>"

_PASSWORD = re.compile(r"pass(word|wd|phrase)s?$|(^|_)pwd$")
_CREDENTIAL = re.compile(
    r"(^|_)(secrets?|credentials?|authorization|cookies?"
    r"|(api|access|private|secret|account|subscription|wandb)_?keys?"
    r"|(o?auth|access|api|bearer|bot|refresh|secret|security|session|hf|hub|huggingface|github|gitlab|slack"
    r"|wandb)_?token)$"
)
#: Every string under such a key is a credential.
_HOLDER = re.compile(r"(^|_)(secrets|credentials|passwords|api_?keys)$")
_SPECIAL_TOKEN = re.compile(
    r"(^|_)(bos|eos|eod|eot|pad|unk|sep|cls|mask|start|end|stop|image|placeholder)_token$"
)
#: The model reads these, so a word such as "password" in them is only a word.
_MODEL_TEXT = re.compile(r"(template|prompt|merge)s?$")
#: Their keys are such words too.
_VOCABULARY = re.compile(r"vocab|added_tokens\w*|id2\w+|\w+(2|_to_)id")
#: What a writer puts in the place of a credential, as transformers does with `<HUB_TOKEN>`.
_STAND_IN = re.compile(r"|<\w+>|\$\{[\w.:]+\}|\$[A-Z_]+|\*+|None|null")

_KNOWN_SHAPE = re.compile(
    r"(?:hf_[A-Za-z0-9]{16,}|gh[pousr]_[A-Za-z0-9]{20,}|(?:github_pat|wandb_v1)_\w{20,}|A[KS]IA[A-Z0-9]{16}"
    r"|(?:sk|tml|glpat|xox[abprs])-(?<![A-Za-z]sk-)(?=[\w-]{0,60}[A-Z0-9]{2})[\w-]{20,}|AIza[\w-]{35}"
    r"|eyJ[\w-]{8,2000}+\.eyJ[\w-]++\.[\w-]*|-----BEGIN [A-Z ]{0,20}PRIVATE KEY[^\"]*)"
)
#: The first group comes before the credential.
_AFTER_A_LEAD = re.compile(
    r"""(Bearer |://[^/\s"@:]{0,200}:(?=[^/\s"]{1,500}@)|[?&](?:[\w-]{0,20}[Ss]ignature|sig)=)[^\s"'\\&@]+"""
)
#: A name that may be a credential's, with what parts it from its value: in JSON, in NAME=value, in a header's
#: line, or among a command's arguments.
_SETTING = re.compile(
    r"""(?<![\w-])(?P<key>[\w-]{1,80}+)(?P<sign>\\*+["'] ?: ?| ?= ?|: | |\\*+["'], ?)""", re.A
)
_MAY_HAVE_SETTING = re.compile("pass|pwd|secret|credential|authorization|cookie|key|token")
_QUOTED = re.compile(r"""(?P<quote>\\*+["'])(?P<value>.{0,8000}?)(?<!\\)(?P=quote)""")
_BARE = re.compile(r"""(?P<value>(?:(?:Basic|Bearer|Token) )?(?:(?![,;&][\w-]{1,80}=)[^\s"'\\])++)""")
_NESTED = re.compile(r"""(?P<value>[\[{][^\]}]{0,8000}+[\]}])""")


def _words(key: str) -> str:
    """`X-Api-Key` and `xApiKey` both become `x_api_key`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", key).lower()


def _is_credential(key: str, value: str) -> bool:
    if _STAND_IN.fullmatch(value):
        return False
    words = _words(key)
    if _PASSWORD.search(words) or _CREDENTIAL.search(words):
        return True
    if words.rpartition("_")[2] != "token" or _SPECIAL_TOKEN.search(words):
        return False
    # Any other token may be a tokenizer's, and those are short words or have brackets.
    if not re.fullmatch(r"[\w.~+/=:-]+", value, re.A):
        return False
    has_digit = any(map(str.isdigit, value))
    if words == "token" and (len(value) >= 16 or (len(value) >= 6 and has_digit)):
        return True
    return key.isupper() or (len(value) >= 16 and has_digit)


def _value_after(setting: re.Match[str]) -> re.Match[str] | None:
    text = setting.string
    sign = setting["sign"]
    is_argument = sign == " " or "," in sign
    if is_argument and not setting["key"].startswith("--"):
        return None
    if sign.lstrip("\\")[0] in "\"'":
        is_holder = _HOLDER.search(_words(setting["key"]))
        pattern = _NESTED if is_holder and text.startswith(("[", "{"), setting.end()) else _QUOTED
        return pattern.match(text, setting.end())
    if sign == ": " and not text.endswith(('"', "'", "\\n", "  "), 0, setting.start()):
        return None  # It is a word in a sentence, and starts no line of a header or of YAML.
    if text.startswith('"', setting.end()):
        return None  # The string ends here.
    return _QUOTED.match(text, setting.end()) or _BARE.match(text, setting.end())


def _without_settings(text: str) -> str:
    if not _MAY_HAVE_SETTING.search(text.lower()):
        return text
    kept = []
    position = 0
    for setting in _SETTING.finditer(text):
        if setting.start() < position or not _MAY_HAVE_SETTING.search(setting["key"].lower()):
            continue
        found = _value_after(setting)
        if found and not found["value"].startswith("--") and _is_credential(setting["key"], found["value"]):
            kept += [text[position : found.start("value")], MASK]
            position = found.end("value")
    return "".join(kept) + text[position:]


def _is_named_credential(keys: list[str], text: str) -> bool:
    if text.isdigit():  # A smaller number under such a name is a setting, such as a class's index.
        return len(text) >= 4 and bool(_PASSWORD.search(_words(keys[-1])))
    if '"' not in text and not text.startswith("<bytes"):
        return False
    value = text.removeprefix('"').removesuffix('"')
    if any(_HOLDER.search(_words(key)) for key in keys):
        return not _STAND_IN.fullmatch(value)
    return _is_credential(keys[-1], value)


def masked(text: str, name: str = "") -> str:
    """The canonical text of the value at this dotted path, with `MASK` in the place of each credential."""
    if '"' not in text and "<" not in text and not text.isdigit():
        return text
    keys = [key for key in re.split(r'[./"]', name) if key and not key.isdigit()] or [""]
    is_vocabulary = any(map(_VOCABULARY.fullmatch, keys))
    if not is_vocabulary and _is_named_credential(keys, text):
        return MASK
    if not is_vocabulary and not any(map(_MODEL_TEXT.search, keys[-2:])):
        text = _AFTER_A_LEAD.sub(rf"\1{MASK}", _without_settings(text))
    return _KNOWN_SHAPE.sub(MASK, text)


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


def uncovered(cause: str) -> Extra:
    """What `whole=True` can't digest. That is an error, with this cause, unless the options leave it out."""
    return Extra(None, cause)


class SideFile(NamedTuple):
    """A file of a folder that is no part of its checkpoint."""

    #: The values of a small JSON file. Any other file is not read.
    keys: dict[str, Extra] | None = None
    #: What the report should say about it, if its name is not enough.
    note: str = ""
    #: The parsed JSON, where the file itself was read. It may hold credentials, so a report shows only `keys`.
    content: object = None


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


def _digest_of(text: str) -> str:
    state = _native.Sha256()
    state.update(text.encode(errors="backslashreplace"))
    return state.hexdigest()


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
    return Extra(_digest_of(text), shortened(redacted(start), 60))


def extra_of(value: object, name: str = "") -> Extra:
    """A plain value's digest, which is its `json_digest` where it has one and holds no credential."""
    text = canonical_text(value)
    return UNREAD if text is None else extra_of_text(text, name)
