"""Tells a conversion from other comparisons by the sides' names, without loading the gguf package."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Collection

from ..sides import Side

NEEDS_PACKAGE = "needs the gguf package: pip install 'rxhash[gguf]'"
_GGML_NAME = re.compile(r"token_embd\.|blk\.\d")


def has_package() -> bool:
    return importlib.util.find_spec("gguf") is not None


def has_ggml_names(names: Collection[str]) -> bool:
    return any(map(_GGML_NAME.match, names))


def is_weighted(side: Side) -> bool:
    """Whether llama-quantize recorded that it used an importance matrix."""
    return any(key.startswith("quantize.imatrix.") for key in side.source.gguf_metadata or ())
