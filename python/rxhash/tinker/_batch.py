"""Renders conversations into a batch that never changes, and runs a forward pass over it."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, TypedDict, cast

import tinker
from tinker import TrainingClient
from tinker.types import LossFnType
from tinker_cookbook.renderers import Renderer

from .._base.json_digest import json_digest
from .._base.text import first_line
from .._errors import FormatError
from ..parity import output_fingerprint
from ._conversations import BUILT_IN, ConversationSource, TokenizerSource, get_renderer, read_conversations
from ._sdk import ServerError, wait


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
    chats = read_conversations(BUILT_IN if conversations is None else conversations, fewshot, limit)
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
