"""Says which logprobs of a reply stand against the other side, and whether both scored the same tokens."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from .._base.text import listed, shown
from .._errors import FormatError, warn
from .._tensor.numbers import Array
from .replies import OUTPUT, PROMPT, Replies, Row, Token, read_replies

_KEYS = {
    OUTPUT: re.compile(
        r"(choices\.)?(logprobs(\.(content(\.logprob)?|token_logprobs))?|token_logprobs)"
        r"|(meta_info\.)?output_token_logprobs"
    ),
    PROMPT: re.compile(r"(choices\.)?prompt_logprobs|(meta_info\.)?input_token_logprobs"),
}
KEY_REMEDY = f"Pick one with --key {OUTPUT} or --key {PROMPT}"
_PIECE_REMEDY = "Pass only the list that you mean, such as reply['meta_info']['output_token_logprobs']"


def part_named(key: str) -> str | None:
    """The part that a `--key` stands for, by its own name or by a server's."""
    return next((part for part, pattern in _KEYS.items() if pattern.fullmatch(key)), None)


def logprobs_of(rows: Sequence[Row]) -> object:
    return rows[0].logprobs if len(rows) == 1 else [row.logprobs for row in rows]


def _are_same(ours: Token, theirs: Token) -> bool | None:
    """None if the replies don't say enough, as when one has only ids and the other only text."""
    if ours.id is not None and theirs.id is not None:
        return ours.id == theirs.id
    if ours.bytes and theirs.bytes:
        return ours.bytes == theirs.bytes
    if not (isinstance(ours.text, str) and isinstance(theirs.text, str)):
        return None
    # Each server has its own spelling for a token that is only a part of a character.
    is_partial = any("\ufffd" in each or each.startswith("bytes:") for each in (ours.text, theirs.text))
    return None if is_partial else ours.text == theirs.text


def _spelled(token: Token) -> str:
    if token.text is None or token.id is None:
        return shown(token.id if token.text is None else token.text)
    return f"{shown(token.id)} ({shown(token.text)})"


class TokenCheck(NamedTuple):
    #: Where the tokens first differ, if they do.
    mismatch: str | None = None
    #: Whether some of them could not be compared.
    is_partial: bool = False


def _placed(rows: Sequence[Row], kept: Array | None) -> list[tuple[list[int], Token]]:
    placed = [([number, at], each) for number, row in enumerate(rows) for at, each in enumerate(row.tokens)]
    if kept is None or len(kept) != len(placed):
        return placed
    return [each for each, counts in zip(placed, kept, strict=True) if counts]


def check_tokens(ours: Sequence[Row], theirs: Sequence[Row], kept: Array | None = None) -> TokenCheck:
    """Compare the tokens at the positions that count. `kept` is the mask, as flat booleans."""
    remedy = "Logprobs of different tokens say nothing about parity, so score one sequence on both sides."
    is_partial = False
    for (position, token), (_, other) in zip(_placed(ours, kept), _placed(theirs, kept), strict=False):
        if (verdict := _are_same(token, other)) is False:
            where = position if len(ours) > 1 else f"index {position[1]}"
            return TokenCheck(
                f"The tokens differ, first at {where}: {_spelled(token)} against {_spelled(other)}. {remedy}"
            )
        is_partial |= verdict is None
    for number, rows in enumerate(zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ()):
        # A reply names the whole prompt, or only the one token before those that it scores.
        counts = [len(row.before) for row in rows]
        if min(counts) > 1 and counts[0] != counts[1]:
            return TokenCheck(
                f"The tokens differ in the prompt of row {number}: it has {counts[0]:,} tokens against "
                f"{counts[1]:,}. Give both sides the same prompt."
            )
        for token, other in zip(*(reversed(row.before) for row in rows), strict=False):
            if _are_same(token, other) is False:
                return TokenCheck(
                    f"The tokens differ in the prompt of row {number}: {_spelled(token)} against "
                    f"{_spelled(other)}. Give both sides the same prompt."
                )
    return TokenCheck(None, is_partial)


def in_order_of(ours: Sequence[Row], theirs: list[Row]) -> list[Row]:
    """A batch's output may come in any order, so its lines pair by `custom_id`."""
    order = {row.request: number for number, row in enumerate(ours)}
    requests = {row.request for row in theirs}
    if None in order or None in requests:
        return theirs
    if alone := order.keys() ^ requests:
        raise FormatError(
            f"Only one of the two inputs has the custom_id {listed(sorted(map(str, alone)))}. Compare "
            "outputs of one batch."
        )
    return sorted(theirs, key=lambda row: order[row.request])


def paired_rows(
    sides: Sequence[Replies | None], labels: Sequence[str], part: str | None, remedy: str
) -> dict[str, list[list[Row] | None]]:
    """Each part to compare, with its rows on each side. A side that is no reply has None."""
    replies = [(side, label) for side, label in zip(sides, labels, strict=True) if side]
    for side, label in replies:
        if part and part not in side.parts:
            raise FormatError(f"{label}: it has no {part}, only {listed(side.parts)}. Check --key.")
    names = [[part] if part else sorted(side.parts, reverse=True) for side, _ in replies]
    if len(replies) == 1:
        if len(names[0]) > 1:
            raise FormatError(
                f"{replies[0][1]}: it has logprobs for both the prompt and the output, and the other input "
                f"does not say which of the two it holds. {remedy}."
            )
        return {names[0][0]: [side.parts[names[0][0]] if side else None for side in sides]}
    ours, theirs = (side.parts for side, _ in replies)
    if names[0] == names[1]:
        return {name: [ours[name], in_order_of(ours[name], theirs[name])] for name in names[0]}
    if len(ours) == len(theirs) == 1:
        # One server may have scored as a prompt what the other generated. The tokens show whether it did.
        (rows,), (others,) = ours.values(), theirs.values()
        if not check_tokens(rows, others := in_order_of(rows, others)).is_partial:
            return {OUTPUT: [rows, others]}
    raise FormatError(
        f"{labels[0]} has {listed(names[0])}, and {labels[1]} has {listed(names[1])}. "
        f"{remedy if ours.keys() & theirs.keys() else 'Ask both servers for the same part'}."
    )


def read_objects(reference: object, actual: object, kept: Array | None) -> tuple[object, object, str | None]:
    """The two sides with any reply replaced by its logprobs, and where their tokens differ, if they do."""
    labels = ("reference", "actual")
    sides = [read_replies(reference, labels[0]), read_replies(actual, labels[1])]
    if not any(sides):
        return reference, actual, None
    parts = paired_rows(sides, labels, None, _PIECE_REMEDY).values()
    ours, theirs = ([row for rows in parts for row in rows[side] or ()] for side in (0, 1))
    check = check_tokens(ours, theirs, kept)
    if check.is_partial:
        warn("Not all tokens of the replies could be compared. Ask both servers for token ids.")
    return logprobs_of(ours) if ours else reference, logprobs_of(theirs) if theirs else actual, check.mismatch
