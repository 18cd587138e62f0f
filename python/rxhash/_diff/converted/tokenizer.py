"""Compares a GGUF file's tokenizer with a folder's: the tokens, how text is split, the special ids and the template."""

from __future__ import annotations

import array
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gguf import TokenType

from ..._base.side_file import TEMPLATES, Role, SideFile, role_of, settings_among
from ..._base.text import first_line, quoted
from ..findings import Difference, Unchecked, Weight
from ..settings.values import setting_difference
from .metadata import GGML, in_force, in_full, item_difference, value_difference

_SENTENCEPIECE = "tokenizer.model"
_TEMPLATE = "tokenizer.chat_template"
#: llama.cpp looks for tokens of these types in the text, before it splits the rest.
_WHOLE = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_PIECES = (TokenType.NORMAL, TokenType.BYTE)
#: These classes take `add_bos_token` from tokenizer_config.json. The others follow tokenizer.json alone.
_FOLLOWS_CONFIG = re.compile("Llama|CodeLlama|Gemma|GPTNeoX|Cohere")

# llama.cpp has the rules that split text into words built in, and a file only names them in `tokenizer.ggml.pre`.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
#: The steps of a pre-tokenizer, as `_steps` gives them, with the names under which llama.cpp takes those steps.
_SPLITTERS = {
    ("ByteLevel",): ("gpt-2", "phi-2", "mpt", "olmo"),
    ("Digits", "ByteLevel"): ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone"),
    (_WORDS + r"|\p{N}{1,3}" + _REST,): ("llama-bpe", "llama3", "llama-v3", "smaug-bpe", "dbrx"),
    (_WORDS + r"|\p{N}" + _REST,): ("qwen2", "deepseek-r1-qwen", "megrez"),
    (_TEKKEN,): ("tekken", "pixtral"),
}


class _Unreadable(Exception):
    """It carries the finding about a file of the folder that can't be read."""


class _VocabularyEntry(NamedTuple):
    text: str
    #: The types with which llama.cpp treats it as the folder's tokenizer does. The converter's comes first.
    types: tuple[int, ...]
    #: None where the folder gives no score.
    score: float | None = None
    is_added: bool = False

    def is_spelled(self, text: object) -> bool:
        """The converter gives an added token plain spaces, and Gemma's tokenizer.json has a tab for <0x09>."""
        if text == self.text or (self.is_added and text == self.text.replace("\u2581", " ")):
            return True
        return len(self.text) == 1 and self.text.isascii() and text == f"<0x{ord(self.text):02X}>"


def _flat(part: Any, key: str) -> list[Any]:
    """The steps of a part of tokenizer.json, which may be a sequence of them under `key`."""
    if not part:
        return []
    if key not in part:
        return [part]
    return [step for each in part[key] for step in _flat(each, key)]


def _steps(tokenizer: Mapping[str, Any]) -> tuple[str, ...]:
    """What is done to a text before the merges. Qwen's NFC is left out, since no GGUF file can ask for it."""
    steps = [
        each["type"] for each in _flat(tokenizer.get("normalizer"), "normalizers") if each["type"] != "NFC"
    ]
    for each in _flat(tokenizer.get("pre_tokenizer"), "pretokenizers"):
        kind = each["type"]
        if kind == "Split" and each["behavior"] == "Isolated" and "Regex" in each["pattern"]:
            steps.append(each["pattern"]["Regex"])
        elif each.get("add_prefix_space") or each.get("individual_digits") is False:
            steps.append(f"another {kind}")
        elif kind != "ByteLevel" or each.get("use_regex", True):
            steps.append(kind)
    return tuple(map(str, steps))


def _merge(pair: str | list[str]) -> str:
    """As a GGUF file spells it, where a space inside a part is the one of byte-level BPE."""
    return pair if isinstance(pair, str) else " ".join(part.replace(" ", "\u0120") for part in pair)


class _FolderTokenizer:
    """What a folder's files say, in the order of precedence that transformers gives them."""

    def __init__(self, files: Mapping[str, SideFile]) -> None:
        self._files = files
        self._tokenizer = self.json("tokenizer.json")
        self._config = self.json("tokenizer_config.json")
        if "added_tokens_decoder" not in self._config:
            self._config = self._config | self.json("special_tokens_map.json")
        self.added = dict(self._added())
        self.pieces = {} if self._tokenizer else self.sentencepiece()
        self.tokens = (self._vocabulary() or self.pieces) | self.added
        self.has_vocabulary = len(self.tokens) > len(self.added)
        self.merges = self._merges()
        self.steps = _steps(self._tokenizer) if self._tokenizer else None
        self.templates = self._templates()
        model = self._tokenizer.get("model", {})
        #: What `tokenizer.ggml.model` should be.
        self.kind = "llama" if self.pieces or model.get("byte_fallback") else "gpt2"
        self._ids = {token.text: at for at, token in self.tokens.items()}
        self.before = self._around("bos")
        self.after = self._around("eos")
        self.space_prefix = self._config.get("add_prefix_space")

    def _bytes(self, name: str) -> bytes:
        file = self._files[name]
        if file.data is None:
            note = (
                f"it can't be read: {file.problem or 'it is too large'}. Restore it, or give --tensors-only"
            )
            raise _Unreadable(Difference("unchecked", name, note=note))
        return file.data

    def _text(self, name: str) -> str:
        return self._bytes(name).decode().replace("\r\n", "\n").replace("\r", "\n")

    def json(self, name: str) -> dict[str, Any]:
        if name not in self._files:
            return {}
        self._bytes(name)
        file = self._files[name]
        if not isinstance(file.content, dict):
            raise _Unreadable(Difference("setting", name, note=file.parse_error or "it is no JSON object"))
        return file.content

    def _added(self) -> Iterator[tuple[int, _VocabularyEntry]]:
        entries = [{"id": at, "content": text} for text, at in self.json("added_tokens.json").items()]
        entries += self._tokenizer.get("added_tokens", ())
        entries += [each | {"id": at} for at, each in self._config.get("added_tokens_decoder", {}).items()]
        for each in entries:
            types: tuple[int, ...] = (TokenType.CONTROL, *_WHOLE)
            if not each.get("special"):  # The converter leaves it as it is, if sentencepiece has it too.
                types = (TokenType.USER_DEFINED, *_WHOLE, TokenType.NORMAL)
            yield int(each["id"]), _VocabularyEntry(str(each["content"]), types, is_added=True)

    def _vocabulary(self) -> dict[int, _VocabularyEntry]:
        vocabulary = self._tokenizer["model"]["vocab"] if self._tokenizer else self.json("vocab.json")
        if isinstance(vocabulary, list):  # A unigram model lists its pieces with their scores.
            return {at: _VocabularyEntry(str(text), _PIECES) for at, (text, _) in enumerate(vocabulary)}
        return {int(at): _VocabularyEntry(text, _PIECES) for text, at in vocabulary.items()}

    def sentencepiece(self) -> dict[int, _VocabularyEntry]:
        if _SENTENCEPIECE not in self._files:
            return {}
        try:
            from sentencepiece import SentencePieceProcessor
        except ImportError:
            note = "reading it needs the sentencepiece package: pip install 'rxhash[gguf]'"
            raise _Unreadable(Difference("unchecked", _SENTENCEPIECE, note=note)) from None
        model = SentencePieceProcessor()
        try:
            model.LoadFromSerializedProto(self._bytes(_SENTENCEPIECE))
        except RuntimeError:
            note = "sentencepiece can't load it"
            raise _Unreadable(Difference("setting", _SENTENCEPIECE, note=note)) from None
        tests = (
            (model.IsUnknown, TokenType.UNKNOWN),
            (model.IsControl, TokenType.CONTROL),
            (model.IsUnused, TokenType.UNUSED),
            (model.IsByte, TokenType.BYTE),
        )
        pieces = {}
        for at in range(model.GetPieceSize()):
            kind = next((kind for is_kind, kind in tests if is_kind(at)), TokenType.NORMAL)
            pieces[at] = _VocabularyEntry(model.IdToPiece(at), (kind,), model.GetScore(at))
        return pieces

    def _merges(self) -> list[str]:
        if self._tokenizer:
            return list(map(_merge, self._tokenizer["model"].get("merges", ())))
        if "merges.txt" not in self._files:
            return []
        lines = self._text("merges.txt").split("\n")
        return [line for line in lines if line and not line.startswith("#version")]

    def _templates(self) -> dict[str, object]:
        """By their GGUF keys. A template in a file of its own overrules those in tokenizer_config.json."""
        named: dict[str, object] = {}
        for name in self._files:
            if name == "chat_template.jinja":
                named["default"] = self._text(name)
            elif name.startswith(TEMPLATES) and name.endswith(".jinja"):
                named[name.removeprefix(TEMPLATES).removesuffix(".jinja")] = self._text(name)
        given = self._config.get("chat_template") or self.json("chat_template.json").get("chat_template")
        if not named and isinstance(given, list):
            named = {each["name"]: each["template"] for each in given}
        elif not named and given:
            named = {"default": given}
        return {
            _TEMPLATE if name == "default" else f"{_TEMPLATE}.{re.sub('[^A-Za-z0-9]', '_', name)}": text
            for name, text in named.items()
        }

    def special(self, kind: str) -> int | None:
        token = self._config.get(f"{kind}_token")
        text = token.get("content") if isinstance(token, dict) else token
        return self._ids.get(text) if isinstance(text, str) else None

    def _around(self, kind: str) -> list[int | None]:
        """The ids that are put before each text, or after it. None stands for one that only config.json gives."""
        stated = self._config.get(f"add_{kind}_token")
        follows_config = _FOLLOWS_CONFIG.match(str(self._config.get("tokenizer_class")))
        if not self._tokenizer or (follows_config and stated is not None):
            is_added = (kind == "bos" and bool(self.pieces)) if stated is None else stated
            return [self.special(kind)] if is_added else []
        ids: list[int | None] = []
        for step in _flat(self._tokenizer.get("post_processor"), "processors"):
            if step["type"] == "TemplateProcessing":
                at = next(at for at, each in enumerate(step["single"]) if "Sequence" in each)
                for each in step["single"][:at] if kind == "bos" else step["single"][at + 1 :]:
                    ids += step["special_tokens"][each["SpecialToken"]["id"]]["ids"]
            elif "cls" in step:
                ids.append(step["cls" if kind == "bos" else "sep"][1])
        return ids


class TokenizerCheck:
    """`rows` is how many tokens the model can have, if that is known. `is_reversed` puts the file's values first."""

    def __init__(
        self,
        files: Mapping[str, SideFile],
        config: Mapping[str, object],
        metadata: Mapping[str, object],
        rows: int | None,
        is_reversed: bool,
    ) -> None:
        self._files = {name: files[name] for name in settings_among(files)}
        self._config = config
        self._metadata = metadata
        self._rows = rows
        self._is_reversed = is_reversed
        self._tokenizer_files = [name for name in self._files if role_of(name) is Role.TOKENIZER]
        #: The folder's files that this check answers for.
        self.covered = {*self._tokenizer_files, Role.GENERATION.value}

    def _ordered(self, in_folder: object, in_gguf: object) -> tuple[object, object]:
        return (in_gguf, in_folder) if self._is_reversed else (in_folder, in_gguf)

    def _compare(self, name: str, in_folder: object, in_gguf: object) -> Iterator[Difference]:
        difference = value_difference(name, *self._ordered(in_folder, in_gguf))
        if difference:
            yield difference

    def _setting(self, key: str) -> object:
        return in_force(self._metadata, GGML + key)

    def _array(self, key: str) -> list[Any]:
        items = in_full(self._metadata, GGML + key)
        return items if isinstance(items, list) else []

    def _faults(self, tokens: Mapping[int, _VocabularyEntry]) -> Iterator[tuple[str, int, object, object]]:
        """Each is an array's key, a place in it, and what the folder and the file have there."""
        texts = self._array("tokens")
        types = self._array("token_type") or [TokenType.NORMAL.value] * len(texts)
        rows = itertools.zip_longest(texts, types, self._array("scores"))
        for at, (text, kind, score) in enumerate(itertools.islice(rows, len(texts))):
            token = tokens.get(at)
            if token is None:  # The converter makes up a token for each spare row of the embedding.
                if kind != TokenType.UNUSED and not str(text).startswith("[PAD"):
                    yield "tokens", at, None, text
            elif not token.is_spelled(text):
                yield "tokens", at, token.text, text
            elif kind not in token.types:
                yield "token_type", at, int(token.types[0]), kind
            elif token.score is not None and token.score != _as_float32(score):
                yield "scores", at, token.score, score
        for at, token in tokens.items():
            if at >= len(texts) and (self._rows is None or at < self._rows):
                yield "tokens", at, token.text, None

    def _tokens(
        self, folder: _FolderTokenizer, pieces: Mapping[int, _VocabularyEntry]
    ) -> Iterator[Difference]:
        """A folder may have two vocabularies. The converter reads sentencepiece's, and transformers the other."""
        tokens = dict(folder.tokens)
        for at, piece in pieces.items():
            if at in tokens and at not in folder.added:
                tokens[at] = tokens[at]._replace(types=piece.types, score=piece.score)
        first: dict[str, Difference] = {}
        for key, at, ours, theirs in self._faults(tokens):
            if key not in first:
                first[key] = item_difference(GGML + key, at, *self._ordered(ours, theirs))
        yield from first.values()

    def _order_of_merges(self, folder: _FolderTokenizer) -> Iterator[Difference | Unchecked]:
        """llama.cpp joins the pair whose token has the highest score, where tokenizer.json takes the first merge."""
        added = {token.text for token in folder.added.values()}
        scores = dict(zip(map(str, self._array("tokens")), self._array("scores"), strict=False))
        joined = (merge.replace(" ", "") for merge in folder.merges)
        ranks = [_as_float32(scores.get(text)) or 0 for text in joined if text not in added]
        if not ranks or ranks != sorted(ranks, reverse=True):
            note = f"they are not in the order of tokenizer.json's merges. Give a folder that has {_SENTENCEPIECE}"
            yield Difference("unchecked", f"{GGML}scores", note=note)
        elif ranks[0] == ranks[-1]:
            note = f"without {_SENTENCEPIECE} the converter stores no order of merges, so words may split otherwise"
            yield Unchecked(f"{GGML}scores", Weight.SUSPECT, note)

    def _splitting(self, folder: _FolderTokenizer) -> Iterator[Difference | Unchecked]:
        stored = self._setting("pre")
        names = _SPLITTERS.get(folder.steps or (), ())
        if stored in names:
            return
        # transformers 5 drops SmolLM's step for digits when it loads or saves the tokenizer.
        lost_digits = stored in _SPLITTERS.get(("Digits", *(folder.steps or ())), ())
        if lost_digits and not any(re.search("[0-9]", merge) for merge in folder.merges):
            note = "only llama.cpp splits off digits, which no merge has, so just the spaces before one may differ"
            yield Unchecked(f"{GGML}pre", Weight.SUSPECT, note)
            return
        is_known = stored == "default" or any(stored in each for each in _SPLITTERS.values())
        if names and is_known:
            yield from self._compare(f"{GGML}pre", names[0], stored)
        else:
            note = (
                f"rxhash can't tell whether llama.cpp's {quoted(str(stored))} splits text as the folder does. "
                "Compare the two on a sample with llama-tokenize"
            )
            yield Difference("unchecked", f"{GGML}pre", note=note)

    def _vocabulary(self, folder: _FolderTokenizer) -> Iterator[Difference | Unchecked]:
        stored = self._setting("model")
        if stored == "llama" and (folder.kind == "llama" or _SENTENCEPIECE in self._files):
            pieces = folder.pieces or folder.sentencepiece()
            yield from self._tokens(folder, pieces)
            if not pieces:
                yield from self._order_of_merges(folder)
            is_gemma = str(self._metadata["general.architecture"]).startswith("gemma")
            has_space = not is_gemma and folder.space_prefix is not False
            yield from self._compare(f"{GGML}add_space_prefix", has_space, self._setting("add_space_prefix"))
        elif stored == "gpt2" and not folder.pieces:
            yield from self._tokens(folder, {})
            yield from self._compare(f"{GGML}merges", folder.merges, self._array("merges"))
            yield from self._splitting(folder)
        else:
            yield from self._compare(f"{GGML}model", folder.kind, stored)
        for kind, ids in ("bos", folder.before), ("eos", folder.after):
            key = f"add_{kind}_token"
            if len(ids) > 1:
                yield setting_difference(GGML + key, *self._ordered(ids, self._setting(key)))
            elif self._setting(key) is not None:
                yield from self._compare(GGML + key, bool(ids), self._setting(key))

    def _stops(self, folder: _FolderTokenizer) -> list[object]:
        """The ids at which transformers ends a generation, or else the tokenizer's end token."""
        for given in folder.json(Role.GENERATION.value), self._config:
            ids = given.get("eos_token_id")
            if ids is not None:
                return ids if isinstance(ids, list) else [ids]
        return [] if folder.special("eos") is None else [folder.special("eos")]

    def _special_ids(self, folder: _FolderTokenizer) -> Iterator[Difference]:
        stops = self._stops(folder)
        shown = stops[0] if len(stops) == 1 else stops
        end = self._setting("eos_token_id")
        if stops and end is not None and end not in stops:
            yield from self._compare(f"{GGML}eos_token_id", shown, end)
        elif folder.after and folder.after[0] is not None:
            yield from self._compare(f"{GGML}eos_token_id", folder.after[0], end)
        # llama.cpp stops at these too. The converter may take them from its own knowledge of a family.
        for key in "eot_token_id", "eom_token_id":
            end = self._setting(key)
            token = folder.tokens.get(end) if isinstance(end, int) else None
            if (
                token
                and end not in stops
                and token.types[0] not in _WHOLE
                and not re.match("\u2581?<", token.text)
            ):
                yield from self._compare(GGML + key, shown, end)
        starts = [*folder.before, folder.special("bos"), self._config.get("bos_token_id")]
        start = next((each for each in starts if each is not None), None)
        if start is not None and self._setting("bos_token_id") is not None:
            yield from self._compare(f"{GGML}bos_token_id", start, self._setting("bos_token_id"))
        for kind, key in ("unk", "unknown_token_id"), ("pad", "padding_token_id"):
            ids = [
                each
                for each in (folder.special(kind), self._config.get(f"{kind}_token_id"))
                if each is not None
            ]
            stored = self._metadata.get(GGML + key)
            if ids and stored is not None and stored not in ids:
                yield from self._compare(GGML + key, ids[0], stored)

    def _findings(self, folder: _FolderTokenizer) -> Iterator[Difference | Unchecked]:
        yield from self._special_ids(folder)
        if not self._tokenizer_files:
            if f"{GGML}tokens" in self._metadata and self._is_reversed:
                yield Difference("setting", "tokenizer", note="only the expected side has it")
            elif f"{GGML}tokens" in self._metadata:
                yield Unchecked(
                    "tokenizer", Weight.SUSPECT, "the folder has none to compare the GGUF file's with"
                )
            return
        stored = {key for key in self._metadata if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")}
        for key in sorted(stored | folder.templates.keys()):
            yield from self._compare(key, folder.templates.get(key), self._metadata.get(key))
        if folder.has_vocabulary:
            yield from self._vocabulary(folder)
        else:
            note = f"the folder has no tokenizer.json, {_SENTENCEPIECE} or vocab.json. Add one, or give --tensors-only"
            yield Difference("unchecked", f"{GGML}tokens", note=note)

    def findings(self) -> list[Difference | Unchecked]:
        try:
            return list(self._findings(self._read()))
        except _Unreadable as error:
            return [error.args[0]]

    def _read(self) -> _FolderTokenizer:
        try:
            return _FolderTokenizer(self._files)
        except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError, StopIteration) as error:
            note = f"the folder's files are not those of a tokenizer ({type(error).__name__}: {first_line(error)})"
            raise _Unreadable(Difference("setting", "tokenizer", note=note)) from None


def _as_float32(score: object) -> float | None:
    """The core gives the shortest decimal that stands for a float32."""
    return array.array("f", [score])[0] if isinstance(score, int | float) else None
