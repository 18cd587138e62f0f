"""Tells what a file holds: weights, by its name, or one of rxhash's results, by its marker."""

from __future__ import annotations

import enum
import json
import re

#: How the media type of a signature starts.
BUNDLE_TYPE = "application/vnd.dev.sigstore.bundle"

# The patterns are compiled on first use, which keeps them out of every command's start-up.
_WEIGHTS_NAME = (
    r"(?is).*\.(safetensors|sft|bin|pt|pth|pt2|ckpt|npy|npz|gguf|ggml|onnx|onnx_data|h5|hdf5|keras|pb|tflite"
    r"|msgpack|nemo|distcp|pkl|pickle|mlmodel|pdparams|model|tar|tar\.gz|tgz)(\.index(\.[\w-]+)?\.json)?"
)
_FIRST_KEY = r'\s*\{\s*"(format|mediaType)"\s*:\s*"([^"]*)"'
_PAGE = r'<!DOCTYPE html>\s*<html [^>]*data-format="rxhash-page"'


class ResultKind(enum.Enum):
    """The results that can be made again. A watch log, an init record and a preflight's batch can't."""

    MANIFEST = "manifest"
    WINDOWS = "manifest of windows"
    PREFLIGHT = "preflight report"
    PAGE = "report page"
    SIGNATURE = "signature"


_FORMATS = {
    "rxhash-manifest": ResultKind.MANIFEST,
    "rxhash-windows": ResultKind.WINDOWS,
    "rxhash-preflight-report": ResultKind.PREFLIGHT,
}


def has_weights_suffix(name: str) -> bool:
    """Whether it is named as weights, in any format, whether or not rxhash reads that."""
    return bool(re.fullmatch(_WEIGHTS_NAME, name))


def _top_of(text: str) -> dict[str, object]:
    """A JSON object's keys. The first is enough if it is a marker, so the text may be cut short."""
    first = re.match(_FIRST_KEY, text)
    if first:
        return {first[1]: first[2]}
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return data if isinstance(data, dict) else {}


def kind_of_result(text: str) -> ResultKind | None:
    """Which result the text is, even if it was cut short or formatted anew."""
    if re.match(_PAGE, text):
        return ResultKind.PAGE
    top = _top_of(text)
    if str(top.get("mediaType")).startswith(BUNDLE_TYPE):
        return ResultKind.SIGNATURE
    return _FORMATS.get(str(top.get("format")))
