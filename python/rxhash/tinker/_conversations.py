"""Conversations and problems: built in, from a list, or from JSON Lines."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from tinker_cookbook import renderers, tokenizer_utils

from .._base.parsing import decode, parse_json
from .._base.text import first_line, label_of, quoted
from .._errors import FormatError, MissingExtraError
from .._io.opening import read_bytes

# Records hold digests of this conversation, so it can never change.
BUILT_IN = [
    {"role": "user", "content": "A shelf holds 12 books, and 5 are taken away. How many are left?"},
    {"role": "assistant", "content": "12 - 5 = 7, so 7 books are left."},
]


class Conversation(NamedTuple):
    messages: list[Any]
    #: The row that it was made from.
    row: dict[str, Any]


def math_recipe() -> Any:
    try:
        from tinker_cookbook.recipes.math_rl import math_env
    except ImportError:
        raise MissingExtraError(
            'GSM8K rows need the math recipe. Run: pip install "tinker-cookbook[math-rl]"'
        ) from None
    return math_env


def _rows(path: str) -> list[tuple[str, Any]]:
    label = label_of(path)
    text = decode(read_bytes(path), label)
    try:
        return _listed(parse_json(text, label), label)
    except FormatError:
        lines = enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1)
        return [(where := f"{label}, line {n}", parse_json(line, where)) for n, line in lines if line.strip()]


def _listed(rows: Any, label: str) -> list[tuple[str, Any]]:
    is_one = not isinstance(rows, list | tuple) or (rows and isinstance(rows[0], dict) and "role" in rows[0])
    return [(label, rows)] if is_one else [(f"{label}, item {n}", row) for n, row in enumerate(rows, 1)]


def _conversation(where: str, row: Any, fewshot: bool) -> Conversation:
    row = {"messages": row} if isinstance(row, list) else row
    if isinstance(row, dict) and isinstance(row.get("question"), str) and isinstance(row.get("answer"), str):
        recipe = math_recipe()
        question = {"role": "user", "content": row["question"] + recipe.Gsm8kDataset.question_suffix()}
        prefix = recipe.MathEnv.standard_fewshot_prefix() if fewshot else []
        return Conversation([*prefix, question, {"role": "assistant", "content": row["answer"]}], row)
    messages = row.get("messages") if isinstance(row, dict) else None
    if not (
        isinstance(messages, list)
        and messages
        and all(
            isinstance(m, dict)
            and isinstance(m.get("role"), str)
            and isinstance(m.get("content"), str | list)
            for m in messages
        )
    ):
        raise FormatError(
            f'{where}: this is no conversation. Give {{"messages": [{{"role": ..., "content": ...}}]}}, '
            'or {"question": ..., "answer": ...}.'
        )
    return Conversation(messages, row)


def read_conversations(source: Any, fewshot: bool, limit: int | None = None) -> list[Conversation]:
    is_path = isinstance(source, str | os.PathLike)
    rows = _rows(os.fspath(source)) if is_path else _listed(source, "The conversations")
    if not rows:
        label = label_of(source) if is_path else "The list"
        raise FormatError(f"{label}: it has no conversations. Give at least one.")
    return [_conversation(where, row, fewshot) for where, row in rows[:limit]]


def get_renderer(renderer: Any, tokenizer: Any) -> Any:
    """A renderer as it is, or the cookbook's of that name on a tokenizer or a model's name."""
    if not isinstance(renderer, str):
        return renderer
    if tokenizer is None:
        raise FormatError(
            "A renderer given by name needs a tokenizer. Pass tokenizer=, or a renderer object."
        )
    try:
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = tokenizer_utils.get_tokenizer(os.fspath(tokenizer))
        return renderers.get_renderer(renderer, tokenizer)
    except Exception as error:  # transformers and the cookbook raise many kinds.
        raise FormatError(
            f"The renderer {quoted(renderer)} can't be built: {first_line(error)}. "
            "Check its name, and name the tokenizer's model or folder with tokenizer= (--tokenizer)."
        ) from None


def renderer_name(renderer: Any) -> str:
    return (
        renderer
        if isinstance(renderer, str)
        else getattr(renderer, "_renderer_name", None) or type(renderer).__name__
    )
