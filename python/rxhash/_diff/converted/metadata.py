"""What llama.cpp makes of a GGUF file's metadata, and the judge of two GGUF files' settings and tokenizers."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

from ..._base.extras import Extra, extra_of
from ..._formats.gguf import METADATA, Metadata
from ..._manifest import is_whole
from ..comparison import Comparison, Request
from ..findings import Difference, Unchecked, Weight
from ..settings.values import setting_difference
from ..sides import Side
from ..verdict import Outcome, Sort
from .recognition import FAMILIES

ARCHITECTURE = "general.architecture"
GGML = "tokenizer.ggml."
#: These say where a file came from and how it was quantised. A later part of a model may repeat them.
_PROVENANCE = re.compile(r"(part \d+/)?(general\.(?!architecture$)|quantize\.)")

#: What llama.cpp takes where a file of a known architecture has no such key.
DEFAULTS: dict[str, object] = {
    "attention.causal": True,
    "expert_count": 0,
    "expert_used_count": 0,
    "rope.freq_base": 10_000,
    "rope.freq_base_swa": 10_000,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
}
_GEMMA2_DEFAULTS = {
    "attn_logit_softcapping": 50,
    "final_logit_softcapping": 30,
    "attention.sliding_window": 4096,
}
#: The same for the two kinds of tokenizer that those architectures have, sentencepiece's and byte-level BPE.
_TOKENIZER_DEFAULTS: dict[str, dict[str, object]] = {
    "llama": {
        "pre": "default",
        "bos_token_id": 1,
        "eos_token_id": 2,
        "unknown_token_id": 0,
        "add_bos_token": True,
        "add_eos_token": False,
        "add_sep_token": False,
        "add_space_prefix": True,
    },
    "gpt2": {
        "pre": "default",
        "bos_token_id": 11,
        "eos_token_id": 11,
        "add_bos_token": False,
        "add_eos_token": False,
        "add_sep_token": False,
        "add_space_prefix": False,
    },
}
#: With these values of `tokenizer.ggml.pre`, llama.cpp adds a start token unless the file says otherwise.
_ADD_A_START = (
    *("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "jina-v5-nano", "lfm2"),
    *("tekken", "tekken-num3", "pixtral", "chameleon", "gemma4", "nemotron-3.5-embed"),
)


def quotient(width: object, heads: object) -> int | None:
    return width // heads if isinstance(width, int) and isinstance(heads, int) and heads > 0 else None


def token_count(metadata: Mapping[str, object]) -> int | None:
    """The core gives only a description of a long array."""
    tokens = metadata.get(f"{GGML}tokens")
    if isinstance(tokens, list):
        return len(tokens)
    found = re.search(r"(\d{1,20}) items", str(tokens))
    return int(found[1]) if found else None


def _default(metadata: Mapping[str, object], name: str) -> object:
    if name == f"{GGML}add_bos_token" and metadata.get(f"{GGML}pre") in _ADD_A_START:
        return True
    if name.startswith(GGML):
        return _TOKENIZER_DEFAULTS.get(str(metadata.get(f"{GGML}model")), {}).get(name.removeprefix(GGML))
    architecture, _, key = name.partition(".")
    if architecture not in FAMILIES:
        return None

    def other(key: str) -> object:
        return in_force(metadata, f"{architecture}.{key}")

    if key == "attention.head_count_kv":
        return other("attention.head_count")
    if key == "rope.scaling.type":
        factor = other("rope.scaling.factor") or other("rope.scale_linear")
        return "none" if factor in (None, 0, 1) else "linear"  # llama.cpp applies a factor with no type.
    if architecture == "gemma2" and key in _GEMMA2_DEFAULTS:
        return _GEMMA2_DEFAULTS[key]
    if key == "attention.sliding_window_pattern":
        return FAMILIES[architecture].window_period
    if key == "rope.dimension_count":
        return other("attention.key_length")
    if key in ("attention.key_length", "attention.value_length"):
        return quotient(other("embedding_length"), other("attention.head_count"))
    return token_count(metadata) if key == "vocab_size" else DEFAULTS.get(key)


def in_force(metadata: Mapping[str, object], name: str) -> object:
    """The value that llama.cpp uses for a key. It is None if the file has none, and rxhash knows no default."""
    return metadata[name] if name in metadata else _default(metadata, name)


def in_full(metadata: Mapping[str, object], name: str) -> object:
    return metadata.in_full(name) if isinstance(metadata, Metadata) else metadata.get(name)


def item_difference(name: str, at: int, old: object, new: object) -> Difference:
    difference = setting_difference(name, old, new)
    return difference._replace(note=f"at item {at:,}: {difference.note}")


def value_difference(name: str, old: object, new: object) -> Difference | None:
    """Of two arrays only the first items that differ are looked at, since a vocabulary is long."""
    if old == new:
        return None
    if isinstance(old, list) and isinstance(new, list):
        for at, (ours, theirs) in enumerate(itertools.zip_longest(old, new)):
            if ours != theirs:
                return item_difference(name, at, ours, theirs)
    return setting_difference(name, _start_of(old), _start_of(new))


def _start_of(value: object) -> object:
    """A report shows less than this of an array."""
    return value[:64] if isinstance(value, list) else value


def wants_settings(request: Request) -> bool:
    """A filter picks among the files too, as it does between folders."""
    rules = request.options.rules
    return not request.tensors_only and rules.includes(METADATA) and not rules.excludes(METADATA)


def _recorded(side: Side) -> Mapping[str, Extra] | None:
    """The digests of a side's keys, or None if it is no GGUF model."""
    file = side.manifest._files.get(METADATA)
    if file is not None:
        return file.keys
    return None if side.source.gguf_metadata is None else {}


def _compare_key(key: str, sides: Sequence[Side], digests: Sequence[Extra | None]) -> Difference | None:
    """For a key whose digests differ, or that one side lacks."""
    name = f"{METADATA}/{key}"
    at_hand = [side.source.gguf_metadata for side in sides if side.source.gguf_metadata is not None]
    if not at_hand and not all(digests):
        note = (
            f"only the {'expected' if digests[0] else 'actual'} side has it, and two manifests can't show "
            "whether that matters. Give one of the GGUF files itself, or --tensors-only"
        )
        return Difference("unchecked", name, note=note)
    values: list[object] = []
    for side, digest in zip(sides, digests, strict=True):
        metadata = side.source.gguf_metadata
        if digest is None:
            # A default depends only on other keys, and a difference in those is a finding of its own.
            values.append(_default(at_hand[0] if metadata is None else metadata, key))
        elif metadata is not None and key in metadata:
            values.append(in_full(metadata, key))
        else:
            values.append(digest)
    if not any(isinstance(each, Extra) for each in values):
        return value_difference(name, *values)
    old, new = (each if isinstance(each, Extra) else extra_of(each, key) for each in values)
    if old.agrees_with(new):
        return None
    texts = ["nothing" if each.text == "null" else each.text or "another value" for each in (old, new)]
    return Difference("setting", name, note=" against ".join(texts))


def judge_metadata_of_gguf(comparison: Comparison) -> Iterator[Outcome]:
    """Digests settle the keys that are equal, so a long array is read only to show where it differs."""
    sides = comparison.expected, comparison.actual
    ours = _recorded(comparison.expected)
    theirs = _recorded(comparison.actual)
    if ours is None or theirs is None or is_whole(comparison.expected.manifest):
        return
    if not wants_settings(comparison.request):
        return
    differences = []
    outside = []
    for key in sorted(ours.keys() | theirs.keys()):
        first = ours.get(key)
        second = theirs.get(key)
        if first and second and first.agrees_with(second):
            continue
        if _PROVENANCE.match(key):
            outside.append(Unchecked(f"{METADATA}/{key}", Weight.MINOR))
            continue
        difference = _compare_key(key, sides, (first, second))
        if difference:
            differences.append(difference)
    comparison.compared_settings = True
    our_waiting, their_waiting = comparison.waiting[Sort.FILE]
    yield Outcome(Sort.FILE, our_waiting & {METADATA}, their_waiting & {METADATA}, differences, outside)
