"""Puts a request to every rank of an engine, and brings back the answers that can be believed."""

from __future__ import annotations

import itertools
import math
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._base.dtypes import LIBRARY_NAME
from .._base.json_digest import json_digest
from .._base.libraries import is_vllm_object
from .._base.parsing import is_count
from .._base.text import counted, shortened
from .._errors import FormatError, RxhashError, StateError
from . import sglang, vllm
from .connection import Connection
from .messages import (
    AdapterAnswer,
    Answer,
    EngineRequest,
    Listed,
    Receipt,
    Slice,
    Wanted,
    parse_listed,
    parse_request,
)

_TEXTS = ("refused", "untraced", "unsealed", "broken", "unfilled", "spoiled")


class RankAnswer(NamedTuple):
    #: Ranks are counted over the replicas, then the stages, then the tensor-parallel ranks.
    number: int
    #: How a report names it, such as "3 (pp1 tp1)".
    label: str
    answer: Answer


def connect(engine: object) -> Connection:
    is_vllm = is_vllm_object(engine) or (isinstance(engine, str) and engine.lower().startswith("vllm"))
    return vllm.connect(engine) if is_vllm else sglang.connect(engine)


def _round(connection: Connection, request: EngineRequest) -> list[Any]:
    answers = connection.ask(request)
    if not answers or not all(isinstance(each, dict) for each in answers):
        raise StateError(f"{connection.label}: no rank answered. See the server's log.")
    for answer in answers:
        if "error" in answer:
            raise StateError(f"{connection.label}: {shortened(str(answer['error']), 600).rstrip('.')}.")
        if answer.get("nonce") != request.nonce:
            raise StateError(
                f"{connection.label}: a rank answered an earlier request, not this one. Restart the server, and "
                "take out any cache on the way to it."
            )
    return answers


def _slice(entry: Any, listing: Sequence[Listed], parameters: int) -> Slice:
    tensor, box, casts, parameter, digest, receipts = entry
    ranges = tuple((start, stop) for start, stop in box)
    is_inside = is_count(tensor) and all(
        is_count(start) and is_count(stop) and start < stop <= size
        for (start, stop), size in zip(ranges, listing[tensor].shape, strict=True)
    )
    if not (is_inside and parameter in range(parameters) and all(each in LIBRARY_NAME for each in casts)):
        raise ValueError
    return Slice(
        tensor,
        ranges,
        tuple(casts),
        parameter,
        str(digest),
        [Receipt(str(whole), str(part)) for whole, part in receipts],
    )


def _place(answer: Any) -> dict[str, tuple[int, int]]:
    return {kind: (int(index), int(size)) for kind, (index, size) in answer["place"].items()}


def _adapter(entry: Any) -> AdapterAnswer:
    error, dtype, scale, digests, changed, unexpected, unread, unserved = entry
    if not (error or dtype in ("F32", "BF16", "F16")):
        raise ValueError
    return AdapterAnswer(
        shortened(str(error), 300),
        dtype,
        None if scale is None else float(scale),
        {name: str(digest) for name, digest in digests.items()},
        {name: str(why) for name, why in changed.items()},
        list(map(str, unexpected)),
        list(map(str, unread)),
        list(map(str, unserved)),
    )


def _checked(answer: Any, listing: Sequence[Listed]) -> Answer:
    parameters = list(map(str, answer["parameters"]))
    texts = {key: {name: str(why) for name, why in answer[key].items()} for key in _TEXTS}
    return Answer(
        nonce=answer["nonce"],
        place=_place(answer),
        slices=[_slice(each, listing, len(parameters)) for each in answer["slices"]],
        parameters=parameters,
        adapters=list(map(str, answer["adapters"])),
        unchecked=list(map(str, answer["unchecked"])),
        ties_embeddings=answer["ties_embeddings"] is True,
        loader_error=str(answer["loader_error"]),
        refused=texts["refused"],
        untraced=texts["untraced"],
        unsealed=texts["unsealed"],
        broken=texts["broken"],
        unfilled=texts["unfilled"],
        spoiled=texts["spoiled"],
    )


def _by_rank(answers: list[Answer], connection: Connection) -> list[RankAnswer]:
    kinds = list(answers[0]["place"])
    sizes = {kind: max(each["place"][kind][1] for each in answers) for kind in kinds}
    sizes["dp"] = max(sizes["dp"], connection.replicas)
    found = {tuple(each["place"][kind][0] for kind in kinds): each for each in answers}

    def coordinates(place: tuple[int, ...]) -> str:
        return " ".join(f"{kind}{index}" for kind, index in zip(kinds, place, strict=True) if sizes[kind] > 1)

    ranks, total = [], math.prod(sizes.values())
    for number, place in enumerate(itertools.product(*map(range, sizes.values()))):
        if place not in found:
            raise StateError(
                f"{connection.label}: {len(found):,} of its {counted(total, 'rank')} answered, and "
                f"{shortened(coordinates(place))} did not, so nothing can match. Give an address that "
                "reaches every rank."
            )
        is_simple = sum(size > 1 for size in sizes.values()) < 2
        ranks.append(
            RankAnswer(number, str(number) if is_simple else f"{number} ({coordinates(place)})", found[place])
        )
    if len(ranks) != len(answers):
        raise ValueError
    return ranks


def ask_every_rank(
    connection: Connection, listing: list[Listed], on_device: bool, wanted: Wanted
) -> list[RankAnswer]:
    request = EngineRequest(secrets.token_hex(16), json_digest(listing), None, on_device, wanted)
    answers = _round(connection, request)
    if any(each.get("needs_listing") for each in answers):
        request = request._replace(nonce=secrets.token_hex(16), listing=listing)
        try:
            parse_request(request.text())
        except FormatError as error:
            raise FormatError(
                f"An engine can't be asked about this reference: {error}. Give a model's weights alone."
            ) from None
        answers = _round(connection, request)
    try:
        return _by_rank([_checked(each, listing) for each in answers], connection)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise _not_understood(connection) from None


def ask_for_factors(
    connection: Connection, listing: list[Listed] | None, on_device: bool
) -> list[RankAnswer]:
    """With no listing, the ranks only name their adapters."""
    request = EngineRequest(secrets.token_hex(16), json_digest(listing), listing, on_device, Wanted.ADAPTERS)
    answers = []
    try:
        for answer in _round(connection, request):
            factors = {name: _adapter(entry) for name, entry in answer["factors"].items()}
            answers.append(Answer(nonce=request.nonce, place=_place(answer), factors=factors))
        return _by_rank(answers, connection)
    except RxhashError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise _not_understood(connection) from None


def ask_for_listing(connection: Connection) -> list[Listed]:
    """That of the checkpoint that it was started with, or else that of a recent check. It may be empty."""
    answers = _round(
        connection, EngineRequest(secrets.token_hex(16), json_digest([]), None, False, Wanted.LISTING)
    )
    try:
        return max((list(map(parse_listed, each["listing"])) for each in answers), key=len)
    except (LookupError, TypeError):
        raise _not_understood(connection) from None


def _not_understood(connection: Connection) -> StateError:
    return StateError(
        f"{connection.label}: its answer is not one that this rxhash understands. Install the same "
        "version of rxhash here and on the server."
    )
