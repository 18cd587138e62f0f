"""The architectures whose conversion rxhash knows, by the names that GGUF files give them."""

from __future__ import annotations

from typing import NamedTuple


class Architecture(NamedTuple):
    #: The values of `model_type` in config.json that the converter gives this architecture.
    model_types: tuple[str, ...]
    #: Whether the rows of Q and K are interleaved for llama.cpp's rotary embedding.
    permutes: bool = False
    #: Whether the 1 that the model adds to a norm's weight is stored with it.
    adds_one: bool = False
    #: Whether the output head is the embedding, if config.json does not say.
    ties_head: bool = False
    #: The converter may cut the embedding down to the family's tokenizer, which has this many tokens.
    tokens: int | None = None
    #: Every so many layers, one does without the sliding window, unless a setting says otherwise.
    window_period: int | None = None


FAMILIES = {
    "llama": Architecture(("llama", "mistral", "mixtral"), permutes=True),
    "qwen2": Architecture(("qwen2",)),
    "qwen2moe": Architecture(("qwen2_moe",)),
    "qwen3": Architecture(("qwen3",)),
    "qwen3moe": Architecture(("qwen3_moe",)),
    "gemma": Architecture(("gemma",), adds_one=True, ties_head=True),
    "gemma2": Architecture(("gemma2",), adds_one=True, ties_head=True, window_period=2),
    "gemma3": Architecture(
        ("gemma3", "gemma3_text"), adds_one=True, ties_head=True, tokens=262_144, window_period=6
    ),
}
