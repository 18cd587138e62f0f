"""Finds the credentials in a plain value, so that neither they nor their digests are ever written.

A credential is known by the name that it stands under, or by its shape. What is taken for one is left out
of the comparison, so the rules are narrow: `eos_token` is compared, and so is all else in the same value.
They read a value's canonical text, which is JSON wherever JSON can hold the value.
"""

from __future__ import annotations

import re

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
