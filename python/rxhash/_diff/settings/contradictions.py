"""Finds where a release contradicts itself: its settings can't be loaded, or don't describe its weights.

`scan` reports these, and they fail the check of a conversion. They are known from the files alone, so a key that
is not set is never a contradiction: only the model's class knows its default.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from ..._base.parsing import JsonObject
from ..._base.side_file import Role, SideFile, role_of, settings_among
from ..._base.text import first_line, listed, quoted
from ..._hashing.statistics import compare
from ..._hashing.workers import Workers
from ..comparison import Comparison
from ..findings import Difference
from ..quantized.description import misdescribed
from ..quantized.layout import PLAIN, Stored
from ..sides import are_equal
from ..verdict import Outcome, Sort

_CONFIG = Role.CONFIG.value
_GENERATION = Role.GENERATION.value
_LFS_POINTER = b"version https://git-lfs"
#: The table that turns token ids into vectors.
TOKEN_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|tok_embeddings|word_embeddings|wte|embed_in|shared)\.weight$"
)
_TIED_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|proj_out|(predictions|lm_head)\.decoder)\.weight$")
#: The endings of the classes that predict tokens.
_PREDICTING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMaskedLM")
#: transformers 5 saves these as tied, whatever they are, and unties them again if their matrices differ.
_ALWAYS_SAID_TIED = ("t5", "mt5", "umt5", "longt5", "udop", "pop2piano")
#: Where the config of a model of several parts describes the one that writes text.
_TEXT_PARTS = ("text_config", "llm_config", "language_config", "decoder")


class Contradiction(NamedTuple):
    #: The file, or the key in it.
    name: str
    detail: str
    #: True if a healthy release may have this too.
    is_note: bool = False


def _object(value: object) -> JsonObject:
    return value if isinstance(value, dict) else {}


def _ids(value: object) -> list[int]:
    values = value if isinstance(value, list) else [value]
    return [each for each in values if isinstance(each, int)]


class Release:
    """A folder's settings and tensors.

    Args:
        have_equal_digests: For two tensors whose bytes are gone. It gives None if that is not known.
        is_partial: Whether the options may have left tensors out, or given them other names.
    """

    def __init__(
        self,
        files: Mapping[str, SideFile],
        tensors: Stored,
        have_equal_digests: Callable[[str, str], bool | None],
        is_partial: bool,
        workers: Workers,
    ) -> None:
        self._files = {name: files[name] for name in settings_among(files)}
        self._tensors = tensors
        self._have_equal_digests = have_equal_digests
        self._is_partial = is_partial
        self._workers = workers
        self._config = self._json(_CONFIG)
        self._configs = [self._config, *(_object(self._config.get(key)) for key in _TEXT_PARTS)]
        #: What the `tokenizers` package has made of tokenizer.json.
        self._tokenizer: Any = None

    def _json(self, name: str) -> JsonObject:
        return _object(self._files.get(name, SideFile()).content)

    # Files that can't be loaded.

    def _vocabulary_fault(self, name: str, data: bytes) -> str | None:
        """Its own library's word on a vocabulary, which is empty if it loads. None if there is none to ask."""
        try:
            if name.rpartition("/")[2] == "tokenizer.json":
                import tokenizers

                library = f"tokenizers {tokenizers.__version__}"
                tokenizer = tokenizers.Tokenizer.from_buffer(data)
                if name == "tokenizer.json":
                    self._tokenizer = tokenizer
            # tiktoken's files have the same ending, and are text. This byte starts a protobuf's first field.
            elif name.endswith((".model", ".spm")) and data.startswith(b"\n"):
                import sentencepiece

                library = "sentencepiece"
                sentencepiece.SentencePieceProcessor().LoadFromSerializedProto(data)
            else:
                return None
        except ImportError:
            return None
        except (KeyboardInterrupt, MemoryError):
            raise
        except BaseException as error:  # A library that is written in Rust may panic.
            return f"{library} can't load it: {quoted(first_line(error))}. Restore the file"
        return ""

    def _file_fault(self, name: str, file: SideFile) -> str:
        if file.problem:
            return f"it can't be read: {file.problem}"
        if file.data is None:
            return ""
        if file.data.startswith(_LFS_POINTER):
            return "it is a Git LFS pointer. Run `git lfs pull`"
        # Keras and others also write a tokenizer.json.
        if "model_type" in self._config or "tokenizer_config.json" in self._files:
            fault = self._vocabulary_fault(name, file.data)
            if fault is not None:
                return fault
        if not name.endswith(".json"):
            is_needed = name.endswith((".model", ".spm", "vocab.txt", "chat_template.jinja"))
            return "it is empty. Restore the file" if is_needed and not file.data else ""
        try:
            # Unlike rxhash's own parser, the loaders accept a repeated key.
            content = json.loads(file.data.decode())
        except (ValueError, RecursionError) as error:
            return f"it is not valid JSON ({first_line(error)}). Restore the file"
        if name.endswith("config.json") and not isinstance(content, dict):
            return "it is not a JSON object. Restore the file"
        return ""

    def _unloadable(self) -> Iterator[Contradiction]:
        for name, file in self._files.items():
            fault = self._file_fault(name, file) if role_of(name) else ""
            if fault:
                yield Contradiction(name, fault)

    def refusals(self) -> Iterator[Contradiction]:
        """What transformers can't load although it parses. A comparison has asked it already, where that matters."""
        if "model_type" not in self._config or "auto_map" in self._config or any(self._unloadable()):
            return
        from ..._frameworks import settings

        if not settings.is_known_to_transformers(self._config):
            return
        roles = [Role.CONFIG]
        # Any other kind of tokenizer may fail for want of a package.
        if "tokenizer.json" in self._files and "auto_map" not in self._json("tokenizer_config.json"):
            roles.append(Role.TOKENIZER)
        with settings.copy_for_loaders({name: file.data for name, file in self._files.items()}) as folder:
            for role in roles:
                loader = settings.LOADERS[role]
                try:
                    with contextlib.suppress(settings.LoaderMissing):
                        loader.meaning(folder)
                except settings.Unloadable as error:
                    yield Contradiction(role.value, f"{loader.name} can't load it: {quoted(str(error))}")
                    return

    # The tie of the output head to the embedding.

    @cached_property
    def _embeddings(self) -> dict[str, tuple[int, ...]]:
        names = filter(TOKEN_EMBEDDING.search, self._tensors.names)
        shapes = {name: self._tensors.entry(name).shape for name in names}
        return {name: shape for name, shape in shapes.items() if len(shape) == 2}

    @cached_property
    def _predicts_tokens(self) -> bool:
        """sentence-transformers loads only the body, whichever class the config names."""
        classes = self._config.get("architectures")
        if not isinstance(classes, list) or "modules.json" in self._files:
            return False
        return any(str(each).endswith(_PREDICTING) for each in classes)

    def _are_unequal(self, head: str, embedding: str) -> bool:
        dtypes = {self._tensors.entry(name).dtype for name in (head, embedding)}
        if not dtypes <= set(PLAIN):
            return False
        if len(dtypes) == 1:
            are_same = self._have_equal_digests(head, embedding)
            if are_same is not None:
                return not are_same
        first = self._tensors.data(head)
        second = self._tensors.data(embedding)
        if first is None or second is None:
            return False
        return compare(first, second, self._workers).differing > 0

    def _may_be_head(self, name: str) -> bool:
        if re.search(r"head|(^|\.)(embed_out|proj_out)\.", name):
            return True
        if name in self._embeddings or re.search(r"\.\d+\.", name):
            return False
        shape = self._tensors.entry(name).shape
        return len(shape) > 1 and any(rows in shape for rows, _ in self._embeddings.values())

    def _wrong_tie(self) -> Iterator[Contradiction]:
        key = "tie_word_embeddings"
        said = {config[key] for config in self._configs if isinstance(config.get(key), bool)}
        names = self._tensors.names
        is_from_version_4 = str(self._config.get("transformers_version")).startswith("4.")
        is_meant = is_from_version_4 or self._config.get("model_type") not in _ALWAYS_SAID_TIED
        if said == {True} and is_meant:
            for head in filter(_TIED_HEAD.search, names):
                shape = self._tensors.entry(head).shape
                twins = [name for name, own in self._embeddings.items() if own == shape]
                if twins and all(self._are_unequal(head, twin) for twin in twins):
                    yield Contradiction(
                        f"{_CONFIG}/{key}",
                        f"it is true, but {quoted(head)} is not equal to {listed(twins)}, so a loader may "
                        "drop the head. Set it to false",
                    )
                    return
        if said == {False} and self._predicts_tokens and not self._is_partial:
            is_headless = not any(map(self._may_be_head, names))
            if is_headless and self._embeddings:
                yield Contradiction(
                    f"{_CONFIG}/{key}",
                    "it is false, but the weights have no output head, so a loader makes a random one. "
                    "Save the head, or set it to true if the model is tied",
                )

    # Special tokens.

    def _id_of(self, role: str) -> int | None:
        """The id of the tokenizer's token for a role, such as `eos_token`."""
        config = self._json("tokenizer_config.json")
        token = config.get(role) or self._json("special_tokens_map.json").get(role)
        text = _object(token).get("content", token)
        if not isinstance(text, str):
            return None
        for number, added in _object(config.get("added_tokens_decoder")).items():
            if _object(added).get("content") == text and re.fullmatch("[0-9]{1,18}", number):
                return int(number)
        if self._tokenizer is not None:
            with contextlib.suppress(TypeError, UnicodeError):  # JSON can hold half of a character.
                found: int | None = self._tokenizer.token_to_id(text)
                return found
        numbers = _ids(self._json("added_tokens.json").get(text))
        return numbers[0] if numbers else None

    def _ids_outside(self) -> Iterator[Contradiction]:
        """A negative id says that there is no such token."""
        sizes = [rows for rows, _ in self._embeddings.values()]
        for config in self._configs:
            sizes += _ids(config.get("vocab_size")) + _ids(config.get("decoder_vocab_size"))
        size = max(sizes, default=0)
        if not size:
            return
        for role in "bos_token", "eos_token", "pad_token", "decoder_start_token":
            key = f"{role}_id"
            claims = {
                f"{_CONFIG}/{key}": [number for config in self._configs for number in _ids(config.get(key))],
                f"{_GENERATION}/{key}": _ids(self._json(_GENERATION).get(key)),
            }
            # A model with no embedding, such as one for speech, is never given the tokenizer's ids.
            if self._embeddings:
                claims[f"tokenizer/{role}"] = _ids(self._id_of(role))
            for name, ids in claims.items():
                if ids and max(ids) >= size:
                    yield Contradiction(
                        name,
                        f"the id {max(ids)} is outside the model's vocabulary of {size:,}. Correct it, or "
                        "resize the embedding",
                    )

    def _other_end_token(self) -> Iterator[Contradiction]:
        if "architectures" in self._config and not self._predicts_tokens:
            return
        end = self._id_of("eos_token")
        sources = [(_GENERATION, self._json(_GENERATION)), *((_CONFIG, each) for each in self._configs)]
        for name, config in sources:
            stops = _ids(config.get("eos_token_id"))
            if not stops:
                continue
            if end is not None and end not in stops:
                detail = f"generation stops at {stops[:8]}, but the tokenizer's end token is {end}"
                yield Contradiction(f"{name}/eos_token_id", detail, is_note=True)
            return

    def contradictions(self) -> Iterator[Contradiction]:
        yield from self._unloadable()
        # A config beside an adapter's weights describes the base model.
        if Role.ADAPTER.value in self._files and any("lora_" in name for name in self._tensors.names):
            return
        yield from self._wrong_tie()
        for detail in misdescribed(self._tensors, self._configs, self._files, self._is_partial):
            yield Contradiction(f"{_CONFIG}/quantization_config", detail)
        yield from self._ids_outside()
        yield from self._other_end_token()


def _is_conversion(comparison: Comparison) -> bool:
    """A faithful copy of a flawed release is still equal to it."""
    sides = comparison.expected, comparison.actual
    if comparison.request.merge or any("cast" in side.manifest.options for side in sides):
        return True
    return any(outcome.sort is Sort.TENSOR and outcome.differences for outcome in comparison.outcomes)


def judge_contradictions(comparison: Comparison) -> Iterator[Outcome]:
    """It takes no item, since a setting that equals the expected side's may still not fit the new weights."""
    actual = comparison.actual
    manifest = actual.manifest
    if comparison.request.tensors_only or not manifest._is_model_folder or not _is_conversion(comparison):
        return
    release = Release(
        manifest._files,
        Stored.of(actual),
        lambda name, other: are_equal(actual, name, actual, other),
        any(option in manifest.options for option in ("include", "exclude", "rename", "split")),
        actual.workers,
    )
    rules = comparison.request.options.rules
    earlier = [each for outcome in comparison.outcomes for each in outcome.differences]
    named = {each.name for each in earlier if each.kind == "setting" and not each.cause}
    differences = []
    for name, detail, is_note in release.contradictions():
        if rules.excludes(name) or rules.excludes(name.partition("/")[0]):
            continue
        if is_note:
            comparison.notes.append(f"In the actual side's {name}, {detail}.")
        elif name not in named:
            differences.append(Difference("setting", name, note=f"on the actual side, {detail}"))
    yield Outcome(Sort.FILE, differences=differences)
