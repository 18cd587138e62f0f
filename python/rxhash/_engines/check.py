"""Checks a running engine against a reference, for `diff` and `verify`."""

from __future__ import annotations

from .._base.libraries import is_engine
from .._base.text import counted
from .._diff.comparison import Request
from .._diff.summary import Advice, Context
from .._diff.verdict import Evidence
from .._errors import FormatError
from .._hashing.options import DigestOptions
from .asking import RankAnswer, ask_every_rank
from .connection import connect
from .reference import Reference
from .verdict import EngineJudge, wanted_parts

#: An engine's label, and the answers of its ranks.
_Answered = tuple[str, list[RankAnswer]]


def _refuse_misuse(reference: object, options: DigestOptions) -> None:
    if is_engine(reference):
        raise FormatError(
            "A running engine can't be the expected side. Give it as the source, against the weights that it "
            "should hold. To compare two servers, check each, or compare their own weight checkers' replies."
        )
    given = {"rename": options.rules.rename, "split": options.rules.split, "whole": options.whole}
    for name, is_given in given.items():
        if is_given:
            raise FormatError(
                f"The option {name}= (--{name}) does not go with a running engine, whose own loader says "
                "which tensor goes where. Give the reference under the names that the engine loads."
            )


def _ask(engine: object, reference: Reference, on_device: bool) -> list[_Answered]:
    """Each rank of a trainer may have an engine of its own. One that several ranks name is asked by the first."""
    addresses = reference.on_each_rank(lambda: engine if isinstance(engine, str) else None)
    rank = reference.ranks.rank if reference.ranks else 0

    def ask_own() -> _Answered | None:
        if isinstance(engine, str) and addresses.index(engine) != rank:
            return None
        connection = connect(engine)
        label = (
            connection.label
            if isinstance(engine, str) or not reference.ranks
            else f"trainer rank {rank}'s engine"
        )
        return label, ask_every_rank(connection, reference.listing, on_device)

    return [each for each in reference.on_each_rank(ask_own) if each]


def hear_engine(given: object, engine: object, request: Request) -> Evidence:
    options = request.options
    _refuse_misuse(given, options)
    with Reference(options) as reference:
        reference.open(given)
        engines = _ask(engine, reference, options.on_device)
        digests = reference.digests(part for _, ranks in engines for part in wanted_parts(reference, ranks))
        ledgers = []
        for label, ranks in engines:
            ledger = EngineJudge(reference, ranks, digests).ledger()
            ledgers.append(ledger._replace(place=f"in {label}") if len(engines) > 1 else ledger)
        reference.filters.check_matched()
    if not any(each.has_values or each.differences for each in ledgers):
        raise FormatError(
            "The options leave no tensor that the engine holds, and a check of nothing never passes. Change "
            "include= (--include) or exclude= (--exclude) so that some tensors remain."
        )
    labels = ", ".join(label for label, _ in engines)
    count = sum(len(ranks) for _, ranks in engines)
    context = Context(
        reference.source.label,
        labels,
        {"expected": options.rules.record(), "actual": options.rules.only_filters().record()},
        Advice.ENGINE,
        names=tuple(reference.tensors),
        measured=request.values,
        followed=f"{labels} holds the reference on {counted(count, 'rank')}",
    )
    return Evidence(ledgers, context)
