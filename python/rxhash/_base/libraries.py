"""Looks at objects of optional libraries, such as a running engine, without importing those.

Every comparison asks whether its source is an engine, so this file imports next to nothing.
"""

from __future__ import annotations

import re
import sys


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` with no import: a class that was never loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


ADDRESS = re.compile(r"(vllm|sglang)(?:\+(https?))?://(.*)", re.I | re.S)


def is_async_vllm(value: object) -> bool:
    return is_instance(value, "vllm.v1.engine.async_llm", "AsyncLLM")


def is_vllm_object(value: object) -> bool:
    return is_instance(value, "vllm.entrypoints.llm", "LLM") or is_async_vllm(value)


def is_sglang_object(value: object) -> bool:
    return is_instance(value, "sglang.srt.entrypoints.engine", "Engine")


def is_engine(value: object) -> bool:
    """Also true of a list of them."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(is_engine, value))
    if isinstance(value, str):
        return bool(ADDRESS.match(value))
    return is_vllm_object(value) or is_sglang_object(value)
