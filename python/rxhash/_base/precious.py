"""Tells the files that a result may replace from those that must not be lost."""

from __future__ import annotations

import json
import re

#: Text that is longer than this is data, such as a corpus or a vocabulary, and not a scratch file.
SMALL_TEXT = 64 << 10
#: How the media type of a signature starts.
BUNDLE_TYPE = "application/vnd.dev.sigstore.bundle"

# The patterns are compiled on first use, which keeps them out of every command's start-up.
_WEIGHTS_NAME = (
    r"(?is).*\.(safetensors|sft|bin|pt|pth|pt2|ckpt|npy|npz|gguf|ggml|onnx|onnx_data|h5|hdf5|keras|pb|tflite"
    r"|msgpack|nemo|distcp|pkl|pickle|mlmodel|pdparams|model|tar|tar\.gz|tgz)(\.index(\.[\w-]+)?\.json)?"
)
_CHECKPOINT_NAME = (
    r"(?is)(.*[_-])?config\.(json|ya?ml)|(tokenizer|vocab|merges|added_tokens|special_tokens_map)\.(json|txt|bpe)"
    r"|(model_index|params|modules|trainer_state)\.json|chat_template\.\w+|.*\.tiktoken|latest"
    r"|[0-9a-f]{40}|[0-9a-f]{64}"  # The Hugging Face cache names each file by its digest.
)
_CHECKPOINT_KEY = (
    r'"(weight_map|model_type|architectures|hidden_size|_class_name|peft_type|added_tokens|vocab'
    r'|tokenizer_class|transformers_version)"\s*:'
)
_KEY = r"-----BEGIN [A-Z0-9 ]*(KEY|CERTIFICATE)|(ecdsa-sha2-\w+|ssh-\w+) AAAA"
_OUR_FORMAT = r'\s*\{\s*"format"\s*:\s*"(rxhash-[\w-]+)"'
_BUNDLE = rf'\s*\{{\s*"mediaType"\s*:\s*"{re.escape(BUNDLE_TYPE)}'
_OUR_PAGE = r'<!DOCTYPE html>\s*<html [^>]*data-format="rxhash-page"'
#: These can be made again. A watch log, an init record and a preflight's batch can't.
_RESULTS = ("rxhash-manifest", "rxhash-windows", "rxhash-preflight-report")


def has_weights_suffix(name: str) -> bool:
    """Whether it is named as weights, in any format, whether or not rxhash reads that."""
    return bool(re.fullmatch(_WEIGHTS_NAME, name))


def _object_in(text: str) -> dict[str, object]:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return data if isinstance(data, dict) else {}


def is_signature(text: str) -> bool:
    """Whether this is a signature, even one that is cut short or was formatted anew."""
    return bool(re.match(_BUNDLE, text)) or str(_object_in(text).get("mediaType")).startswith(BUNDLE_TYPE)


def is_result(text: str) -> bool:
    """Whether this is a manifest or a report, even one that is cut short or was formatted anew."""
    if re.match(_OUR_PAGE, text):
        return True
    if found := re.match(_OUR_FORMAT, text):
        return found[1] in _RESULTS
    data = _object_in(text)
    return (
        data.get("format") in _RESULTS
        or "per_gpu_checksum" in data
        or ("seqlen" in data and any(key.endswith("_starts") for key in data))
    )


def what_is_lost(names: set[str], text: str | None) -> str | None:
    """What a file that is no result holds, or None for scratch text. `text` is None if it is not text."""
    if any(map(has_weights_suffix, names)):
        return "weights"
    if text is None or re.search(r"[\x00-\x08\x0e-\x1a]", text):
        return "binary data, which may be weights"
    if is_signature(text):
        return "a signature, which can't be made again without its key"
    if any(re.fullmatch(_CHECKPOINT_NAME, name) for name in names) or re.search(_CHECKPOINT_KEY, text):
        return "a part of a checkpoint"
    if re.search(_KEY, text):
        return "a key"
    if re.match(_OUR_FORMAT, text):
        return "a record that can't be made again"
    if len(text) > SMALL_TEXT:
        return "a large file that is no earlier result"
    uncommented = re.sub("#.*", "", text)
    if re.fullmatch(r"[\s\d,;\[\]]*", uncommented) and re.search(r"\d", uncommented):
        return "a list of numbers, such as starts"
    return None
