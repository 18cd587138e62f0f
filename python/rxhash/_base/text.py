"""Turns names, counts and addresses into text that is safe to print, and tells paths from addresses."""

from __future__ import annotations

import errno
import json
import os
import re
import reprlib
from collections.abc import Iterable
from typing import Any, TypeAlias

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
    """The start of a text, with no credential. They go first, since a part of one can't be recognised."""
    text = _without_credentials(text[: most + 2000])
    return printable(text[:most]) + ("..." if len(text) > most else "")


def quoted(name: str) -> str:
    return f"'{shortened(name)}'"


class _Brief(reprlib.Repr):
    """Takes the credentials out of each part of a value, before that part is shortened."""

    def repr_str(self, x: str, level: int) -> str:
        return super().repr_str(_without_credentials(without_secrets(x[:2000])), level)

    def repr_dict(self, x: dict[Any, Any], level: int) -> str:
        public = {}
        for key, value in x.items():
            is_credential = isinstance(key, str) and _names_credential(key, value)
            public[key] = MASK if is_credential else value
        return super().repr_dict(public, level)

    def repr_instance(self, x: Any, level: int) -> str:
        if isinstance(x, os.PathLike) and _holds_url(os.fsdecode(x)):
            return self.repr_str(os.fsdecode(x), level)
        try:
            return shortened(repr(x), self.maxother)
        except Exception:  # It is the user's code, which may raise anything.
            return f"<{type(x).__name__}>"


def shown(value: object) -> str:
    """A value from a file or a caller, briefly and with no credential."""
    try:
        return shortened(_Brief().repr(value), 80)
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
    return shortened(lines[0], 300).rstrip(".") if lines else type(error).__name__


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


def _names_credential(key: str, value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return bool(_HOLDER.search(_words(key)))
    return isinstance(value, str | int) and _is_named_credential([key], json.dumps(value))


def _masked_shape(found: re.Match[str]) -> str:
    """Words such as `hf_trainingarguments` make names, and no issued token is all small letters."""
    return found[0] if re.fullmatch("[a-z_]+", found[0]) else MASK


def masked_name(name: str) -> str:
    """A name with `MASK` in the place of each credential, such as a dict's key that is a signed URL."""
    if "://" in name:
        name = _AFTER_A_LEAD.sub(rf"\1{MASK}", _without_settings(name))
    return _KNOWN_SHAPE.sub(_masked_shape, name)


def _without_credentials(text: str) -> str:
    """For a message, in which to hide too much costs no proof."""
    if (
        MASK not in text
    ):  # A name that is masked already must read as it is listed, so that it can be excluded.
        text = redacted(text)
    escaped = text.replace('"', '\\"')  # The rules read a text as it stands inside JSON.
    text = _AFTER_A_LEAD.sub(rf"\1{MASK}", _without_settings(escaped)).replace('\\"', '"')
    return _KNOWN_SHAPE.sub(_masked_shape, text)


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


def nearest(word: str, known: Iterable[str]) -> str:
    """A question that offers the known word which is most like a mistyped one. It is empty if none is close."""
    import difflib

    found = difflib.get_close_matches(word.lower(), list(known), 1)
    return f" Did you mean {quoted(found[0])}?" if found else ""
