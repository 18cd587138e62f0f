"""The files of a folder beside its weights: which of them are a model's settings, and what is known of one.

A setting is a file that can change what the model computes, such as a config, a tokenizer, a template or code.
Documentation, logs, hidden files, training state and other copies of the weights are not, and are never read.
"""

from __future__ import annotations

import enum
import json
import re
from collections.abc import Collection, Iterator
from functools import cached_property

from .._errors import RxhashError
from .extras import Extra, extra_of, extra_of_text, sha256_hex
from .parsing import parse_json
from .text import masked

#: A larger file is known only by its digest, unless a loader reads it.
MAX_JSON = 256 << 10
#: An object with more keys, such as a vocabulary, is one value.
MAX_KEYS = 200
#: PEFT writes these from a set, so their order is random.
UNORDERED = ("target_modules", "exclude_modules", "target_parameters")


class Role(enum.Enum):
    """What a loader reads a file as. The value is what a report calls all such files of one folder."""

    CONFIG = "config.json"
    GENERATION = "generation_config.json"
    TOKENIZER = "tokenizer"
    PROCESSOR = "processor"
    ADAPTER = "adapter_config.json"
    SENTENCE_MODULES = "modules.json"
    CODE = "code"


# The patterns are compiled on first use, which keeps them out of every command's start-up.
_VOCABULARY = (
    r"(tokenizer|vocab|tekken)\.json|(vocab|merges|dict)\.txt"
    r"|.*\.(model(\.v\d+)?|tiktoken|spm|bpe)|bpe\.codes"
)
_ROLES = {
    Role.CONFIG: r"config\.json",
    Role.GENERATION: r"generation_config\.json",
    Role.TOKENIZER: rf"{_VOCABULARY}|(tokenizer_config|special_tokens_map|added_tokens)\.json|.*\.jinja",
    Role.PROCESSOR: r"(\w*processor_config|chat_template)\.json",
    Role.ADAPTER: r"adapter_config\.json",
    Role.SENTENCE_MODULES: r"(modules|sentence_\w+_config|config_sentence_transformers)\.json",
    Role.CODE: r".*\.py",
}
_OTHER_SETTING = r".*\.(json|ya?ml|toml|txt|cfg|ini|j2)|Modelfile"
_NO_SETTING = (
    r"(?i)(readme|licen[sc]e|notice|copying|changelog|requirements|use_policy|sha\d*sums?|checksums?).*"
    r"|(.*[_.-])?(logs?|results|metrics|history)([_.-].*)?\.(json|txt|ya?ml)"
    r"|(trainer_state|integrity|metadata|hparams|args|training_args)\.(json|ya?ml)|latest.*|zero_to_fp32\.py"
    r"|.*\.index(\.[\w-]+)?\.json"
)
TEMPLATES = "additional_chat_templates/"
#: transformers runs the code in here although no config names it.
GENERATION_CODE = "custom_generate/"
#: What a report calls the function that a cross-encoder applies to its scores, wherever it is stored.
ACTIVATION = "cross_encoder_activation"


def role_of(path: str) -> Role | None:
    name = path.rpartition("/")[2]
    for role, pattern in _ROLES.items():
        if re.fullmatch(pattern, name, re.S):
            return role
    return None


def may_be_setting(path: str) -> bool:
    """By its name alone, wherever it lies."""
    name = path.rpartition("/")[2]
    if name.startswith(".") or re.fullmatch(_NO_SETTING, name, re.S):
        return False
    return role_of(name) is not None or bool(re.fullmatch(_OTHER_SETTING, name, re.S))


def settings_among(paths: Collection[str]) -> list[str]:
    """The paths that are settings. A subfolder has some only if a loader reads it as a part of this model."""

    def is_loaded(parent: str) -> bool:
        if parent in ("", TEMPLATES, GENERATION_CODE):
            return True
        if "model_index.json" in paths:  # A diffusers pipeline.
            return parent.count("/") == 1 and not parent.startswith((".", "checkpoint-"))
        return "modules.json" in paths and bool(re.match(r"(\w+_)?\d+_", parent))

    return [path for path in paths if is_loaded(path[: path.rfind("/") + 1]) and may_be_setting(path)]


def _has_keys_to_name(value: dict[str, object]) -> bool:
    """Otherwise the object is one value. Reports and manifests show names, so none may hold a credential."""
    if len(value) > MAX_KEYS or all(map(str.isdigit, value)):
        return False
    keys = json.dumps(list(value))
    return masked(keys) == keys


def json_values(value: object, name: str = "") -> Iterator[tuple[str, object]]:
    """The values inside nested JSON objects, by their dotted paths, in a form that equal ones share."""
    if name.endswith("_pattern") and isinstance(value, dict) and list(value) != sorted(value):
        yield f"the order of {name}", list(value)  # PEFT takes the first pattern that matches.
    if isinstance(value, dict) and _has_keys_to_name(value):
        for key, each in value.items():
            yield from json_values(each, f"{name}.{key}" if name else key)
        return
    if name.endswith(UNORDERED) and isinstance(value, list):
        value = sorted(value, key=str)
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)  # Writers disagree on whether it is 8 or 8.0.
    yield name, value


def extra_of_json(value: object, name: str) -> Extra:
    if name.startswith("the order of "):
        return extra_of(value)
    return extra_of_text(json.dumps(value, sort_keys=True, separators=(",", ":")), name)


def json_keys(value: object) -> Iterator[tuple[str, Extra]]:
    for name, each in json_values(value):
        yield name, extra_of_json(each, name)


class SideFile:
    """One file that is no part of the checkpoint. With no argument, it is known only by its name.

    Args:
        keys: The digests of its values, as a stored manifest or a file's own metadata has them.
        note: What the report should say about it, if its name is not enough.
        name, data: Its path and its bytes. All else is worked out from those when it is first asked for.
        digest: For a setting whose bytes are not at hand.
        problem: Why a setting could not be read.
    """

    def __init__(
        self,
        keys: dict[str, Extra] | None = None,
        note: str = "",
        *,
        name: str = "",
        data: bytes | None = None,
        digest: str | None = None,
        problem: str = "",
    ) -> None:
        self._keys = keys
        self.note = note
        self._name = name
        self.data = data
        self._digest = digest
        self.problem = problem

    @cached_property
    def _parsed(self) -> tuple[object, str]:
        if self.data is None or not self._name.endswith(".json"):
            return None, ""
        try:
            return parse_json(self.data, self._name), ""
        except RxhashError as error:
            return None, str(error)

    @property
    def content(self) -> object:
        """The parsed JSON, or None. It may hold credentials, so it is masked wherever it is shown."""
        return self._parsed[0]

    @property
    def parse_error(self) -> str:
        """Why a JSON file can't be parsed, as a message that names the file and the remedy."""
        return self._parsed[1]

    @cached_property
    def keys(self) -> dict[str, Extra] | None:
        """The digests of the values of a JSON file, unless it is a vocabulary or some other large one."""
        if self.data is None:
            return self._keys
        is_large = len(self.data) > MAX_JSON and role_of(self._name) not in (Role.CONFIG, Role.ADAPTER)
        if is_large or self.content is None:
            return None
        try:
            keys = list(json_keys(self.content))
        except RecursionError:
            return None
        # Otherwise "a.b" is spelled both flat and nested.
        return dict(keys) if len(dict(keys)) == len(keys) else None

    @cached_property
    def _without_credentials(self) -> str | None:
        """A text that stands for the file, if it holds a credential."""
        is_vocabulary = re.fullmatch(_VOCABULARY, self._name.rpartition("/")[2], re.S)
        if self.data is None or is_vocabulary:
            return None
        if self.keys is not None:
            if not any(each.secret_digest for each in self.keys.values()):
                return None
            return json.dumps(sorted((name, each.digest) for name, each in self.keys.items()))
        if len(self.data) > MAX_JSON:
            return None
        text = json.dumps(self.data.decode("latin-1"))
        public = masked(text)
        return None if public == text else public

    @property
    def holds_credential(self) -> bool:
        return self._without_credentials is not None

    @cached_property
    def digest(self) -> str | None:
        """The SHA-256 of its bytes. It leaves credentials out, since one could be guessed from it."""
        if self.data is None:
            return self._digest
        public = self._without_credentials
        return sha256_hex(self.data if public is None else public.encode())

    def is_same(self, other: SideFile) -> bool:
        """Whether the two are known to have the same bytes, apart from any credentials."""
        if self.data is not None and self.data == other.data:
            return True
        return self.digest is not None and self.digest == other.digest
