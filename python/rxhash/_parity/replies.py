"""The logprobs in a server's replies: how they are read, and what each is compared with."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from .._base.parsing import is_count
from .._base.text import listed, shown
from .._errors import FormatError, warn
from .._tensor.numbers import Array

# Reads the logprobs and the tokens in a server's replies: OpenAI's kinds, with vLLM's additions, and
# SGLang's.

#: The two parts of a reply, by the names that `--key` takes.
_PROMPT, OUTPUT = "prompt_logprobs", "logprobs"
_SGLANG_PARTS = {"input_token_logprobs": _PROMPT, "output_token_logprobs": OUTPUT}
_CHAT_KEYS = {"content", "refusal"}
_COMPLETION_KEYS = {"tokens", "token_logprobs", "top_logprobs", "text_offset"}
_TOKEN_KEYS = {"token", "logprob", "bytes", "top_logprobs", "id", "token_id"}
#: How vLLM spells a token under `return_tokens_as_token_ids`.
_SPELLED_ID = re.compile(r"token_id:(\d{1,18})")


class _Token(NamedTuple):
    """As much as a reply says about one token."""

    id: object = None
    text: object = None
    bytes: object = None


class Row(NamedTuple):
    """One part of one choice."""

    logprobs: list[object]
    tokens: list[_Token]
    #: The tokens before these that the reply names but does not score.
    before: list[_Token]
    #: The `custom_id` of its line in a batch's output.
    request: str | None


@dataclasses.dataclass
class Replies:
    """One reply or several, with a row for each choice."""

    parts: dict[str, list[Row]] = dataclasses.field(default_factory=dict)
    #: The keys whose values were not read.
    unread: set[str] = dataclasses.field(default_factory=set)


def _plain(value: Any) -> Any:
    """The objects of OpenAI's client, and vLLM's `Logprob`, as dicts."""
    if isinstance(value, type):
        return value
    if hasattr(value, "model_dump") and not hasattr(value, "to_numpy"):  # Tinker's TensorData has both.
        return value.model_dump(warnings=False)
    if hasattr(value, "logprob") and hasattr(value, "decoded_token"):
        return {key: getattr(value, key, None) for key in ("logprob", "rank", "decoded_token")}
    return value


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value)


def _is_triple(value: Any) -> bool:
    """Whether this is SGLang's `(logprob, id, text)`."""
    return _is_list(value) and len(value) == 3 and is_count(value[1]) and isinstance(value[2], str | None)


def _is_token(value: Any) -> bool:
    is_whole = isinstance(value, Mapping) and {"token", "logprob"} <= value.keys() <= _TOKEN_KEYS
    return is_whole and isinstance(value["token"], str)


def _is_candidates(value: Any) -> bool:
    """Whether this is one position of vLLM's `prompt_logprobs`, which maps ids to their entries."""
    return (
        isinstance(value, Mapping)
        and bool(value)
        and all(re.fullmatch("[0-9]{1,18}", str(key)) for key in value)
        and all(isinstance(each := _plain(entry), Mapping) and "logprob" in each for entry in value.values())
    )


def _is_logprobs(value: Any) -> bool:
    """Whether this is a choice's `logprobs`. An object with further keys may hold other outputs too."""
    if not isinstance(value, Mapping):
        return False
    if value.keys() <= _CHAT_KEYS:
        return any(_is_list(each) and _is_token(each[0]) for each in value.values())
    tokens = value.get("tokens")
    is_spelled = isinstance(tokens, list) and all(isinstance(each, str) for each in tokens)
    return "token_logprobs" in value and value.keys() <= _COMPLETION_KEYS and is_spelled


def _is_choice(value: Any) -> bool:
    return isinstance(value, Mapping) and (
        isinstance(value.get(OUTPUT), Mapping) or _is_list(value.get(_PROMPT))
    )


def _kind(value: Any) -> str | None:
    """Which kind of reply this is, or which piece of one."""
    if _is_list(value):
        if all(map(_is_triple, value)):
            return "triples"
        if all(_is_token(_plain(each)) for each in value):
            return "content"
        return "candidates" if len(value) > 1 and value[0] is None and _is_candidates(value[1]) else None
    if not isinstance(value, Mapping):
        return None
    if isinstance(choices := value.get("choices"), list):
        is_named = "completion" in str(value.get("object"))
        return "openai" if is_named or any(map(_is_choice, choices)) or _is_list(value.get(_PROMPT)) else None
    if value.get("object") == "response" and isinstance(value.get("output"), list):
        return "responses"
    if "custom_id" in value and isinstance(value.get("response"), Mapping):
        return "batch" if _kind(value["response"].get("body")) in ("openai", "responses") else None
    if isinstance(meta := value.get("meta_info"), Mapping):
        return "sglang" if "finish_reason" in meta or _kind_of_meta(meta) else None
    if "finish_reason" in value and _is_choice(value):
        return "choice"
    return "logprobs" if _is_logprobs(value) else _kind_of_meta(value)


def _kind_of_meta(value: Mapping[str, Any]) -> str | None:
    has_triples = any(_is_list(value.get(key)) and _is_triple(value[key][0]) for key in _SGLANG_PARTS)
    return "meta_info" if has_triples else None


def _token(text: object, number: object = None, data: object = None) -> _Token:
    if isinstance(text, str) and (spelled := _SPELLED_ID.fullmatch(text)):
        return _Token(int(spelled[1]))
    return _Token(number, text, data)


def _was_sorted(positions: Sequence[Mapping[Any, Any]]) -> bool:
    """Whether a JSON writer may have put the ids of every position in order, as numbers or as text."""
    orders = [list(map(str, each)) for each in positions]
    return all(each == sorted(each) for each in orders) or all(
        each == sorted(each, key=int) for each in orders
    )


class _Reader:
    """Adds replies to `found`, one by one."""

    def __init__(self, label: str) -> None:
        self.found, self.label = Replies(), label
        self._request: str | None = None
        #: The number of choices that have no logprobs for their output, and of replies with none for a prompt.
        self._lacking = {_PROMPT: 0, OUTPUT: 0}

    def error(self, cause: str, remedy: str = "Save the reply as the server gave it") -> FormatError:
        return FormatError(f"{self.label}: {cause}. {remedy}.")

    def _list(self, value: Any, name: str, kind: type = object) -> list[Any]:
        items = [_plain(each) for each in value] if isinstance(value, list | tuple) else None
        if value is not None and (items is None or not all(isinstance(each, kind) for each in items)):
            raise self.error(f"its {name} is {shown(value)}, which is not what a reply has there")
        return items or []

    def _leave(self, holder: Mapping[str, Any], prefix: str, *read: str) -> None:
        self.found.unread.update(
            f"{prefix}{key}"
            for key, value in holder.items()
            if key not in read and value is not None and not (isinstance(value, list | dict) and not value)
        )

    def _add(
        self, part: str, logprobs: list[Any], tokens: list[_Token], before: Sequence[_Token] = ()
    ) -> None:
        if len(tokens) != len(logprobs):
            raise self.error(f"a reply has {len(logprobs):,} logprobs for {len(tokens):,} tokens")
        if logprobs and logprobs[0] is None:  # Nothing comes before a prompt's first token, so it has none.
            before, logprobs, tokens = tokens[:1], logprobs[1:], tokens[1:]
        for each in logprobs:
            if each is not None and (isinstance(each, bool) or not isinstance(each, Real)):
                raise self.error(f"a reply has {shown(each)} where a logprob belongs")
        self.found.parts.setdefault(part, []).append(Row(logprobs, tokens, list(before), self._request))

    def _triples(self, value: Any, part: str) -> None:
        triples = self._list(value, part)
        if not all(map(_is_triple, triples)):
            raise self.error(f"its {part} are not SGLang's triples of logprob, id and text")
        self._add(part, [each[0] for each in triples], [_Token(each[1], each[2]) for each in triples])

    def _meta_info(self, meta: Mapping[str, Any], prefix: str = "") -> None:
        for key, part in _SGLANG_PARTS.items():
            if meta.get(key) is None:
                self._lacking[part] += 1
            else:
                self._triples(meta[key], part)
        self._leave(meta, prefix, *_SGLANG_PARTS)

    def _content(self, value: Any) -> tuple[list[Any], list[_Token]]:
        items = self._list(value, "list of tokens", Mapping)
        if any(each.get("top_logprobs") for each in items):
            self.found.unread.add("top_logprobs")
        if any(each.get("logprob") is None for each in items):
            raise self.error("a token of a reply has no logprob")
        tokens = [
            _token(each.get("token"), each.get("token_id", each.get("id")), each.get("bytes"))
            for each in items
        ]
        return [each["logprob"] for each in items], tokens

    def _output(self, value: Any, ids: Sequence[Any] = (), prompt_ids: Sequence[Any] = ()) -> None:
        if value is None:
            self._lacking[OUTPUT] += 1
            return
        if not isinstance(value, Mapping) or not value.keys() & {*_CHAT_KEYS, "token_logprobs"}:
            raise self.error(f"a choice's logprobs are {shown(value)}, which is no form that rxhash knows")
        if value.get("token_logprobs") is not None:
            logprobs = self._list(value["token_logprobs"], "token_logprobs")
            tokens = [*map(_token, self._list(value.get("tokens"), "tokens"))] or [_Token()] * len(logprobs)
            if any(self._list(value.get("top_logprobs"), "top_logprobs")):
                self.found.unread.add("top_logprobs")
        else:
            logprobs, tokens = self._content(
                self._list(value.get("content"), "content") + self._list(value.get("refusal"), "refusal")
            )
        if logprobs[:1] == [None]:  # With `echo`, the prompt's tokens come first.
            ids, prompt_ids = [*prompt_ids, *ids], ()
        if len(ids) == len(tokens):
            tokens = [token._replace(id=number) for token, number in zip(tokens, ids, strict=True)]
        elif ids:  # Which id belongs to which logprob is then unknown.
            self.found.unread.add("token_ids")
        self._add(OUTPUT, logprobs, tokens, [_Token(each) for each in prompt_ids])

    def _own_ids(self, positions: list[dict[str, Any]]) -> list[str]:
        """The prompt's own token at each position. vLLM lists it first, and then the likeliest by rank."""
        ids, is_sorted = [], _was_sorted(positions)
        for each in positions:
            ranks = [entry.get("rank") for entry in each.values()]
            are_known = all(map(is_count, ranks))
            if len(each) > 1 and are_known and max(ranks) > len(each):
                ids.append(list(each)[ranks.index(max(ranks))])  # Only it can rank below the likeliest.
            elif len(each) == 1 or (are_known and not is_sorted and ranks[1:] == sorted(ranks[1:])):
                ids.append(next(iter(each)))
            else:
                raise self.error(
                    "its prompt_logprobs have several tokens at a position, and do not show which is the prompt's",
                    "Ask for return_token_ids=true, or for prompt_logprobs=0",
                )
        return ids

    def _prompt(self, value: Any, ids: Sequence[Any] = ()) -> None:
        if not (given := self._list(value, _PROMPT)):
            self._lacking[_PROMPT] += 1
            return
        skipped = int(given[0] is None)
        if not all(map(_is_candidates, given[skipped:])) or (ids and len(ids) != len(given)):
            raise self.error("its prompt_logprobs do not have one entry for each token of the prompt")
        positions = [{str(key): _plain(entry) for key, entry in each.items()} for each in given[skipped:]]
        logprobs, tokens = [], []
        for each, own in zip(positions, [*map(str, ids[skipped:])] or self._own_ids(positions), strict=True):
            if own not in each:
                raise self.error(f"its prompt_logprobs lack the prompt's own token {shown(own)}")
            logprobs.append(each[own]["logprob"])
            tokens.append(_Token(int(own), each[own].get("decoded_token")))
        if any(len(each) > 1 for each in positions):
            self.found.unread.add("top_logprobs")
        self._add(_PROMPT, logprobs, tokens, [_Token(each) for each in ids[:skipped]])

    def _choice(self, choice: Mapping[str, Any], reply: Mapping[str, Any], prefix: str) -> None:
        prompt_ids = self._list(
            choice.get("prompt_token_ids") or reply.get("prompt_token_ids"), "list of ids"
        )
        self._output(choice.get(OUTPUT), self._list(choice.get("token_ids"), "token_ids"), prompt_ids)
        if not reply.get(_PROMPT):
            self._prompt(choice.get(_PROMPT), prompt_ids)
        self._leave(choice, prefix, OUTPUT, _PROMPT, "index", "token_ids", "prompt_token_ids")

    def _openai(self, reply: Mapping[str, Any]) -> None:
        if reply.get("object") == "chat.completion.chunk":
            raise self.error("it holds chunks of a streamed reply", "Give a reply that was not streamed")
        choices = self._list(reply["choices"], "list of choices", Mapping)
        if all(is_count(each.get("index")) for each in choices):
            choices.sort(key=lambda each: each["index"])
        for choice in choices:
            self._choice(choice, reply, "choices.")
        if reply.get(_PROMPT):  # A chat has one prompt for all its choices.
            self._prompt(reply[_PROMPT], self._list(reply.get("prompt_token_ids"), "prompt_token_ids"))
        self._leave(reply, "", "choices", _PROMPT, "prompt_token_ids")

    def _responses(self, reply: Mapping[str, Any]) -> None:
        items = self._list(reply["output"], "output", Mapping)
        texts = [text for item in items for text in self._list(item.get("content"), "content", Mapping)]
        tokens = [each for text in texts for each in self._list(text.get(OUTPUT), OUTPUT)]
        self._output({"content": tokens} if tokens else None)
        self._leave(reply, "", "output")

    def read(self, value: Any) -> None:
        match _kind(value):
            case "openai":
                self._openai(value)
            case "responses":
                self._responses(value)
            case "batch":
                self._request = str(value["custom_id"])
                self.read(value["response"]["body"])
            case "sglang":
                self._meta_info(value["meta_info"], "meta_info.")
                self._leave(value, "", "meta_info")
            case "meta_info":
                self._meta_info(value)
            case "choice":
                self._choice(value, {}, "")
            case "logprobs":
                self._output(value)
            case "content":
                self._output({"content": value})
            case "triples":
                self._triples(value, _PROMPT if value[0][0] is None else OUTPUT)
            case "candidates":
                self._prompt(value)
            case _:
                raise self.error(
                    f"among its replies is {shown(value)}", "Send that request again, or remove it"
                )

    def finish(self) -> Replies:
        parts = {name: rows for name, rows in self.found.parts.items() if any(row.logprobs for row in rows)}
        if not parts:
            raise self.error(
                "the reply has no logprobs, and a check of nothing never passes",
                "Ask for them with logprobs, or in SGLang with return_logprob",
            )
        for name in parts:
            if self._lacking[name]:
                raise self.error(f"only some of its replies or choices have {name}", "Ask for them in each")
        self.found.parts = parts
        return self.found


def read_replies(value: Any, label: str) -> Replies | None:
    """A reply, a piece of one, or a list of either. None if the value is none of those."""
    items = [value := _plain(value)]
    if not _kind(value):
        # A reply among others is nearly always at an end, and a large batch of numbers must not be searched.
        if not _is_list(value) or not any(_kind(_plain(each)) for each in (*value[:8], value[-1])):
            return None
        items = [_plain(each) for each in value]
        if not any(isinstance(each, Mapping) for each in items) and not all(map(_kind, items)):
            return None
    reader = _Reader(label)
    for item in items:
        reader.read(item)
    return reader.finish()


# Says which logprobs of a reply stand against the other side, and whether both scored the same tokens.

_KEYS = {
    OUTPUT: re.compile(
        r"(choices\.)?(logprobs(\.(content(\.logprob)?|token_logprobs))?|token_logprobs)"
        r"|(meta_info\.)?output_token_logprobs"
    ),
    _PROMPT: re.compile(r"(choices\.)?prompt_logprobs|(meta_info\.)?input_token_logprobs"),
}
KEY_REMEDY = f"Pick one with --key {OUTPUT} or --key {_PROMPT}"
_PIECE_REMEDY = "Pass only the list that you mean, such as reply['meta_info']['output_token_logprobs']"


def part_named(key: str) -> str | None:
    """The part that a `--key` stands for, by its own name or by a server's."""
    return next((part for part, pattern in _KEYS.items() if pattern.fullmatch(key)), None)


def logprobs_of(rows: Sequence[Row]) -> object:
    return rows[0].logprobs if len(rows) == 1 else [row.logprobs for row in rows]


def _are_same(ours: _Token, theirs: _Token) -> bool | None:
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


def _spelled(token: _Token) -> str:
    if token.text is None or token.id is None:
        return shown(token.id if token.text is None else token.text)
    return f"{shown(token.id)} ({shown(token.text)})"


class TokenCheck(NamedTuple):
    #: Where the tokens first differ, if they do.
    mismatch: str | None = None
    #: Whether some of them could not be compared.
    is_partial: bool = False


def _placed(rows: Sequence[Row], kept: Array | None) -> list[tuple[list[int], _Token]]:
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
