"""Renders conversations into a batch that never changes, and runs a forward pass over it."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias, TypedDict, cast

import tinker
from tinker import TrainingClient
from tinker.types import LossFnType
from tinker_cookbook import renderers, tokenizer_utils
from tinker_cookbook.renderers import Message, Renderer

from .._base.json_digest import json_digest
from .._base.parsing import JsonObject, decode, parse_json
from .._base.text import StrPath, first_line, label_of, quoted
from .._errors import FormatError, MissingExtraError
from .._io.opening import read_bytes
from ..parity import output_fingerprint
from ._sdk import ServerError, wait

# Reads conversations from a list or a JSON Lines file, and finds the renderer that tokenizes them.

# Records hold digests of this conversation, so it can never change.
_BUILT_IN = [
    {"role": "user", "content": "A shelf holds 12 books, and 5 are taken away. How many are left?"},
    {"role": "assistant", "content": "12 - 5 = 7, so 7 books are left."},
]

#: The path of a file, or one or more chats or GSM8K-style rows. Their form is checked when they are read.
ConversationSource: TypeAlias = StrPath | Sequence[object] | Mapping[str, object]
#: A tokenizer, or the name or folder of a model that has one.
TokenizerSource: TypeAlias = tokenizer_utils.Tokenizer | StrPath


class Conversation(NamedTuple):
    """A chat that is ready for a renderer."""

    messages: list[Message]
    #: The user's row that the chat was made from, which a reward function receives.
    row: JsonObject


def math_recipe() -> ModuleType:
    try:
        from tinker_cookbook.recipes.math_rl import math_env
    except ImportError:
        raise MissingExtraError(
            'GSM8K rows need the math recipe. Run: pip install "tinker-cookbook[math-rl]"'
        ) from None
    return math_env


def _rows(path: str) -> list[tuple[str, object]]:
    label = label_of(path)
    text = decode(read_bytes(path), label)
    try:
        return _listed(parse_json(text, label), label)
    except FormatError:
        lines = enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1)
        return [(where := f"{label}, line {n}", parse_json(line, where)) for n, line in lines if line.strip()]


def _listed(rows: object, label: str) -> list[tuple[str, object]]:
    """Each row, after the words with which an error names it. A list of messages is a single row."""
    if not isinstance(rows, list | tuple) or (rows and isinstance(rows[0], dict) and "role" in rows[0]):
        return [(label, rows)]
    return [(f"{label}, item {n}", row) for n, row in enumerate(rows, 1)]


def _conversation(where: str, row: object, fewshot: bool) -> Conversation:
    row = {"messages": row} if isinstance(row, list) else row
    if isinstance(row, dict) and isinstance(row.get("question"), str) and isinstance(row.get("answer"), str):
        recipe = math_recipe()
        question: Message = {
            "role": "user",
            "content": row["question"] + recipe.Gsm8kDataset.question_suffix(),
        }
        prefix = recipe.MathEnv.standard_fewshot_prefix() if fewshot else []
        return Conversation([*prefix, question, {"role": "assistant", "content": row["answer"]}], row)
    messages = row.get("messages") if isinstance(row, dict) else None
    if not (
        isinstance(row, dict)
        and isinstance(messages, list)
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


def read_conversations(
    source: ConversationSource, fewshot: bool, limit: int | None = None
) -> list[Conversation]:
    if isinstance(source, str | os.PathLike):
        rows, label = _rows(os.fspath(source)), label_of(source)
    else:
        rows, label = _listed(source, "The conversations"), "The list"
    if not rows:
        raise FormatError(f"{label}: it has no conversations. Give at least one.")
    return [_conversation(where, row, fewshot) for where, row in rows[:limit]]


def get_renderer(renderer: Renderer | str, tokenizer: TokenizerSource | None) -> Renderer:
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


def renderer_name(renderer: Renderer | str) -> str:
    return (
        renderer
        if isinstance(renderer, str)
        else getattr(renderer, "_renderer_name", None) or type(renderer).__name__
    )


class BatchRow(TypedDict):
    """One conversation. Each target is the token that follows, and its weight is its share of the loss."""

    tokens: list[int]
    targets: list[int]
    weights: list[float]


@dataclasses.dataclass(frozen=True)
class FixedBatch:
    """`rows` holds `tokens`, `targets` and `weights` for each conversation."""

    rows: list[BatchRow]

    @property
    def sha256(self) -> str:
        return json_digest(self.rows)

    @property
    def legacy_sha256(self) -> str | None:
        """The older digest, which only a batch of one datum has."""
        if len(self.rows) != 1:
            return None
        return json_digest(
            {key: self.rows[0][key] for key in ("tokens", "targets", "weights")}, canonical=False
        )

    @property
    def datums(self) -> list[tinker.Datum]:
        def datum(row: BatchRow) -> tinker.Datum:
            inputs = {
                "target_tokens": tinker.TensorData(row["targets"], "int64", [len(row["targets"])]),
                "weights": tinker.TensorData(row["weights"], "float32", [len(row["weights"])]),
            }
            return tinker.Datum(model_input=tinker.ModelInput.from_ints(row["tokens"]), loss_fn_inputs=inputs)

        return [datum(row) for row in self.rows]


def fixed_batch(
    conversations: ConversationSource | None = None,
    *,
    renderer: Renderer | str,
    tokenizer: TokenizerSource | None = None,
    fewshot: bool = False,
    limit: int | None = None,
) -> FixedBatch:
    """Render conversations into datums that are shifted by one token and weighted on the last reply.

    Args:
        conversations: A JSON Lines file or a list, of chats or of GSM8K-style rows. The default is
            one built-in chat.
        renderer: A cookbook renderer, or its name.
        tokenizer: For a renderer given by name: a tokenizer, or a model's name or folder.
        fewshot: Put the cookbook's standard few-shot prefix before each GSM8K question.
        limit: Take only this many conversations.
    """
    chats = read_conversations(_BUILT_IN if conversations is None else conversations, fewshot, limit)
    renderer, rows = get_renderer(renderer, tokenizer), list[BatchRow]()
    for number, chat in enumerate(chats, 1):
        try:
            model_input, weights = renderer.build_supervised_example(chat.messages)
            ids = model_input.to_ints()
        except Exception as error:  # Each renderer refuses a chat with its own kind of exception.
            raise FormatError(
                f"Conversation {number} can't be rendered: {first_line(error)}. Mend it."
            ) from None
        if not any(shifted := [float(weight) for weight in weights.tolist()[1:]]):
            raise FormatError(
                f"Conversation {number} has no token to score. End it with an assistant's message."
            )
        rows.append({"tokens": ids[:-1], "targets": ids[1:], "weights": shifted})
    return FixedBatch(rows)


def forward(
    client: TrainingClient, datums: list[tinker.Datum], loss: LossFnType
) -> tuple[list[list[float]], dict[str, float | None]]:
    """Each datum's logprobs, and the server's metrics."""
    output = wait(client.forward(datums, loss), "run the forward pass")
    logprobs = [cast("list[float]", each["logprobs"].data) for each in output.loss_fn_outputs]
    if list(map(len, logprobs)) != [datum.model_input.length for datum in datums]:
        raise ServerError(
            "The server's logprobs don't line up with the tokens that were sent. Check the server."
        )
    if not all(math.isfinite(value) for row in logprobs for value in row):
        raise ServerError(
            "The server's logprobs hold NaN or infinity, so they prove nothing. Check the model."
        )
    return logprobs, {name: value if math.isfinite(value) else None for name, value in output.metrics.items()}


def probe(client: TrainingClient, batch: FixedBatch) -> dict[str, Any]:
    """Run one cross-entropy forward pass. Return `logprobs`, a list for each datum, and `fingerprint`."""
    logprobs, _ = forward(client, batch.datums, "cross_entropy")
    return {"logprobs": logprobs, "fingerprint": output_fingerprint(logprobs)}
