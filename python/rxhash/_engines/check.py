"""Checks running engines against a reference, and gives the manifest of what one holds."""

from __future__ import annotations

import contextlib
import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from .. import _manifest, _native
from .._base.dtypes import BITS, size_of
from .._base.libraries import is_engine
from .._base.text import counted, listed
from .._diff.comparison import Request
from .._diff.result import Diff
from .._diff.summary import Advice, Context
from .._diff.verdict import Allow, Evidence, Ledger, Outcome, Sort, conclude
from .._errors import FormatError, MismatchError
from .._hashing.options import DigestOptions
from .._manifest import Manifest
from .._ranks.team import ALONE
from .asking import RankAnswer, ask_every_rank, ask_for_factors, ask_for_listing, connect
from .boxes import whole_box
from .connection import Connection
from .judge import EngineJudge, unnamed_adapters, wanted_parts
from .messages import Listed, Wanted
from .reference import Reference, is_merged, is_peft_model, require_enabled

if TYPE_CHECKING:
    from .._ranks.collectives import Ranks
    from .named_adapter import NamedAdapter

T = TypeVar("T")

_HOW_TO_SEAL = (
    "To prove weights that the engine reworks, start it with rxhash among the names in VLLM_PLUGINS, or for SGLang "
    "in SGLANG_PLUGINS. It then seals each layer as it processes it."
)
_MERGED_HERE = (
    "The engine has not loaded the adapter, so it was compared with the PEFT model's merge as that would be now. "
    "A sync that merges, sends and unmerges, as TRL's does, moves the base weights by rounding, so that no later "
    "merge equals what it sent. Then check while the model is merged, or pass what the sync sends through rxhash.tap "
    "and check against that."
)


class _Answered(NamedTuple):
    label: str
    ranks: list[RankAnswer]
    #: Whether `include` may ask for a tensor of the engine's that the reference lacks.
    lacks_a_wanted_name: bool = True
    #: What each rank has of the adapter that the user named.
    factors: Sequence[RankAnswer] = ()


def _refuse_misuse(reference: object, options: DigestOptions) -> None:
    if is_engine(reference):
        raise FormatError(
            "A running engine can't be the expected side. Give it as the source, against the weights that it "
            "should hold. To compare two servers, check one against the manifest of the other (rxhash hash -o)."
        )
    given = {"rename": options.rules.rename, "split": options.rules.split, "whole": options.whole}
    for name, is_given in given.items():
        if is_given:
            raise FormatError(
                f"The option {name}= (--{name}) does not go with a running engine, whose own loader says "
                "which tensor goes where. Give the reference under the names that the engine loads."
            )


def _lacks_a_wanted_name(connection: Connection, reference: Reference, ranks: Sequence[RankAnswer]) -> bool:
    """A bucket may cut a fused parameter. That is a gap only if `include` asks for the rest, which no plan names."""
    rules = reference.filters.rules
    if not rules.include or not any(rank.answer["unfilled"] for rank in ranks):
        return True
    if all(
        pattern.text in reference.names and not re.search(r"[*?[]", pattern.text) for pattern in rules.include
    ):
        return False
    own = {each.name for each in ask_for_listing(connection)}
    lacking = own - reference.names.keys()
    has_its_names = all(name in own for name in reference.names if rules.includes(name))
    return not has_its_names or any(rules.includes(name) and not rules.excludes(name) for name in lacking)


def _from_each(given: object, ranks: Ranks | None, ask: Callable[[str, Connection], T]) -> list[T]:
    """Each rank of a trainer may have engines of its own. An address that several ranks name is asked by the first."""
    engines = list(given) if isinstance(given, list | tuple) else [given]
    own_addresses = [each for each in engines if isinstance(each, str)]
    taken = ranks.gather(lambda: own_addresses)[: ranks.rank] if ranks else []

    def ask_own() -> list[T]:
        answered = []
        for number, engine in enumerate(engines):
            if isinstance(engine, str) and any(engine in each for each in taken):
                continue
            connection = connect(engine)
            label = connection.label
            if not isinstance(engine, str):
                label = f"trainer rank {ranks.rank}'s engine" if ranks else label
                label += f" {number}" if len(engines) > 1 else ""
            answer = ask(label, connection)
            if connection.is_first_caller or not ranks:
                answered.append(answer)
        return answered

    return [each for own in ranks.gather(ask_own) for each in own] if ranks else ask_own()


def _ranks_of(request: Request) -> Ranks | None:
    if request.team is ALONE:
        return None
    from .._ranks.collectives import Ranks

    return Ranks(None)


def _ask(
    given: object, reference: Reference, request: Request, adapter: NamedAdapter | None
) -> list[_Answered]:
    wanted = Wanted.RECEIPTS if reference.manifest else Wanted.SLICES
    on_device = request.options.on_device

    def ask(label: str, connection: Connection) -> _Answered:
        ranks = ask_every_rank(connection, reference.listing, on_device, wanted)
        factors = ask_for_factors(connection, adapter.listing, on_device) if adapter else []
        return _Answered(label, ranks, _lacks_a_wanted_name(connection, reference, ranks), factors)

    return _from_each(given, _ranks_of(request) if adapter else reference.ranks, ask)


def _has_adapters(given: object, request: Request) -> bool:
    def ask(label: str, connection: Connection) -> bool:
        return any(rank.answer["factors"] for rank in ask_for_factors(connection, None, False))

    return any(_from_each(given, _ranks_of(request), ask))


def _evidence(
    reference: Reference, engines: Sequence[_Answered], request: Request, adapter: NamedAdapter | None = None
) -> Evidence:
    digests = reference.digests(part for each in engines for part in wanted_parts(reference, each.ranks))
    ledgers: list[Ledger] = []
    matched: set[str] = set()
    for label, ranks, lacks_a_wanted_name, factors in engines:
        ledger = EngineJudge(reference, ranks, digests, lacks_a_wanted_name).ledger()
        named, outcome = adapter.judge(factors) if adapter else ([], Outcome(Sort.TENSOR))
        matched.update(named)
        ledger = ledger._replace(outcomes=[*ledger.outcomes, outcome, unnamed_adapters(ranks, named)])
        ledgers.append(ledger._replace(place=f"in {label}") if len(engines) > 1 else ledger)
    reference.filters.check_matched()
    if not any(each.has_values or each.differences for each in ledgers):
        raise FormatError(
            "The options leave no tensor that the engine holds, and a check of nothing never passes. Change "
            "include= (--include) or exclude= (--exclude) so that some tensors remain."
        )
    labels = ", ".join(each.label for each in engines)
    ranks = [rank for each in engines for rank in each.ranks]
    unsealed = [name for rank in ranks for name in rank.answer["unsealed"]]
    rules = request.options.rules
    recorded = reference.manifest.options if reference.manifest else {}
    remarks = [_HOW_TO_SEAL] if any(map(reference.filters.keeps, unsealed)) else []
    if reference.is_computed_merge and any(d.kind == "changed" for each in ledgers for d in each.differences):
        remarks.append(_MERGED_HERE)
    held = f"the reference, and its adapter as {listed(sorted(matched))}," if adapter else "the reference"
    context = Context(
        reference.source.label,
        labels,
        {"expected": recorded | rules.record(), "actual": rules.only_filters().record()},
        Advice.ENGINE,
        names=tuple(reference.tensors),
        measured=request.values,
        followed=f"{labels} {'holds' if len(engines) == 1 else 'hold'} {held} on {counted(len(ranks), 'rank')}",
        remarks=tuple(remarks),
        compared_settings=False,
    )
    return Evidence(ledgers, context)


def _hear(given: object, named: object, engine: object, request: Request) -> Evidence:
    """`named` is the adapter that the engine should have loaded, if any."""
    with Reference(request.options) as reference:
        if named is None:
            reference.open(given)
            return _evidence(reference, _ask(engine, reference, request, None), request)
        # These load NumPy, which a plain check should not wait for.
        from .._adapters.opening import open_adapter
        from .named_adapter import NamedAdapter

        with open_adapter(named, request.team) as opened:
            reference.open(given, is_base=True)
            adapter = NamedAdapter(opened, reference, request.team)
            return _evidence(reference, _ask(engine, reference, request, adapter), request, adapter)


def hear_engine(given: object, engine: object, request: Request) -> Evidence:
    _refuse_misuse(given, request.options)
    require_enabled(given if request.adapter is None else request.adapter)
    is_either = request.adapter is None and is_peft_model(given) and not is_merged(given)
    if not (is_either and _has_adapters(engine, request)):
        return _hear(given, request.adapter, engine, request)

    def failures(evidence: Evidence) -> int:
        return len(conclude(evidence, request.allow).failing)

    # A trainer sends either its adapter or its merged weights, and the engine's adapters may be other ones.
    heard = [_hear(given, given, engine, request)]
    if failures(heard[0]):
        with contextlib.suppress(FormatError):  # Not every model's merge can be computed.
            heard.append(_hear(given, None, engine, request))
    return min(heard, key=failures)


# The manifest of what an engine holds.


def _as_held(listing: list[Listed], ranks: Sequence[RankAnswer]) -> list[Listed]:
    """The listing in the engine's own dtypes, where those are narrower."""
    held = list(listing)
    for piece in (piece for rank in ranks for piece in rank.answer["slices"] if piece.casts):
        if BITS[piece.casts[-1]] <= BITS[listing[piece.tensor].dtype]:
            held[piece.tensor] = listing[piece.tensor]._replace(dtype=piece.casts[-1])
    return held


def _likeliest_digests(listing: list[Listed], ranks: Sequence[RankAnswer]) -> dict[str, str]:
    """For each tensor, the digest that most of its slices vouch for."""
    votes: dict[str, Counter[str]] = {}
    for piece in (piece for rank in ranks for piece in rank.answer["slices"]):
        entry = listing[piece.tensor]
        is_whole = piece.box == whole_box(entry.shape) and not piece.casts and piece.digest
        wholes = (
            [piece.digest]
            if is_whole
            else [each.whole for each in piece.receipts if each.part == piece.digest]
        )
        votes.setdefault(entry.name, Counter()).update(wholes)
    return {name: each.most_common(1)[0][0] for name, each in votes.items() if each}


def manifest_of(engine: object, options: DigestOptions, like: Manifest | None = None) -> Manifest:
    """Its tensors have the names of `like`, or else those of the checkpoint that the engine was started with.

    It is checked against the engine like any other manifest, so that there is none unless all ranks bear it out.
    """
    if isinstance(engine, list | tuple):
        raise FormatError(
            "Several engines have no one digest. Give one of them, or verify them all against a manifest."
        )
    if options.scheme != "tree" or options.whole or options.rules.cast or options.rules.split:
        raise FormatError(
            "A running engine has only the tree digests of its tensors, as it holds them. Leave out scheme=, "
            "whole=, cast= and split= (--scheme, --whole, --cast, --split)."
        )
    connection = connect(engine)
    aliases = like.aliases if like else {}
    if like:
        rows = {**like.tensors, **{alias: like.tensors[name] for alias, name in aliases.items()}}
        listing = [Listed(name, rows[name].dtype, rows[name].shape) for name in sorted(rows)]
    else:
        listing = ask_for_listing(connection)
    if not listing:
        raise FormatError(
            f"{connection.label}: the checkpoint that it was started with can't be read there, so its tensors have "
            "no names. Verify it against a checkpoint or a manifest."
        )
    ask = functools.partial(ask_every_rank, connection, on_device=options.on_device, wanted=Wanted.RECEIPTS)
    ranks = ask(listing)
    if not like and _as_held(listing, ranks) != listing:
        listing = _as_held(listing, ranks)
        ranks = ask(listing)
    digests = _likeliest_digests(listing, ranks)
    digests |= {
        name: digests[alias] for alias, name in aliases.items() if alias in digests and name not in digests
    }
    # A checkpoint may have tensors that the engine passes over, such as a draft layer or a tied head.
    taken = {listing[piece.tensor].name for rank in ranks for piece in rank.answer["slices"]}
    taken.update(name for rank in ranks for key in ("untraced", "unsealed") for name in rank.answer[key])
    taken.update([aliases[name] for name in taken if name in aliases])
    unheld = {each.name for each in listing} - taken
    entries: list[_native.Row] = []
    for name, dtype, shape in listing:
        if name not in aliases:
            entries.append((name, dtype, shape, size_of(dtype, shape) or 0, digests.get(name, "0" * 64)))
    recorded = like.options if like else {}
    request = Request(options._replace(rules=options.rules.only_filters()))
    with Reference(request.options) as reference:
        reference.open(_manifest.build("tree", entries, aliases, options=recorded))
        evidence = _evidence(reference, [_Answered(connection.label, ranks, not like)], request)
    (ledger,) = evidence.ledgers
    outcomes = [
        each._replace(differences=[d for d in each.differences if d.name not in unheld])
        for each in ledger.outcomes
    ]
    result = Diff(conclude(evidence._replace(ledgers=[ledger._replace(outcomes=outcomes)]), Allow()))
    if not result.passed:
        raise MismatchError(
            f"{connection.label} has no digest, as its ranks don't provably hold one checkpoint.\n{result}",
            result,
            names=list(dict.fromkeys(each.name for each in result.findings)),
        )
    kept = [row for row in entries if row[0] not in unheld]
    return _manifest.build(
        "tree", kept, {alias: name for alias, name in aliases.items() if name not in unheld}, options=recorded
    )
