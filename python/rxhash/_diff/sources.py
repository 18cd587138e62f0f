"""Opens two sources or manifests, and hears the comparison that they call for."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence

from .._base.extras import BOUND_TO
from .._base.text import quoted
from .._errors import FormatError
from .._formats.training_state import Nesting, model_within, nesting_of, optimizer_kept_apart
from .._frameworks.opening import is_model, is_module
from .._hashing.transforms import Transforms
from .comparison import Comparison, Request
from .conversion import gguf_place, hear_conversion, whole_remarks
from .findings import Difference, Unchecked, Weight
from .folders import by_the_loaders_rules
from .judges import hear
from .opening import ACTUAL, EXPECTED, TwoSides
from .result import Diff
from .sides import Side
from .summary import OptimizerEntry
from .ties import with_tied_head
from .verdict import Evidence, Outcome, Sort, conclude

# Names the parameter that each entry of an optimizer's state belongs to, which torch gives only a number.

_STATE_ENTRY = re.compile(r"(?:^|(?<=[./]))state\.(\d+)(?=[./])")


def _bindings(given: object) -> dict[str, str]:
    """For each entry of a live optimizer's state, such as `optimizer.state.0`, the name of its parameter."""
    if "torch" not in sys.modules:
        return {}
    from .._frameworks.torch.optimizers import bindings_in

    return bindings_in(given)


def _optimizer_entries(names: Iterable[str], given: Sequence[object]) -> dict[str, OptimizerEntry]:
    """`given` are the two sides. One that holds both an optimizer and its model gives the parameters' names."""
    matches = [match for name in names for match in _STATE_ENTRY.finditer(name)]
    sides = list(map(_bindings, given)) if matches else []
    entries: dict[str, OptimizerEntry] = {}
    for match in matches:
        name = match.string
        entry = name[: match.end()]
        # Two optimizers may number the parameters differently, and then the number has both names.
        known = [side[entry] for side in sides if entry in side]
        if known:
            parameter = " or ".join(dict.fromkeys(known))
            label = f"{name[: match.start()]}state[{parameter}]{name[match.end() :]}"
            entries.setdefault(name, OptimizerEntry(parameter, label))
    return entries


def _judge_bindings(sides: TwoSides) -> Outcome:
    """A whole manifest is that of an optimizer's saved form, which names no parameters, so it can't hold these."""
    ours, theirs = map(_bindings, sides.given)
    filters = Transforms(sides.options.rules.only_filters())
    differences = []
    for entry, parameter in ours.items():
        if theirs.get(entry, parameter) != parameter and filters.keeps(entry + BOUND_TO):
            note = f"{quoted(parameter)} to {quoted(theirs[entry])}"
            differences.append(Difference("extra", entry + BOUND_TO, note=note))
    return Outcome(Sort.VALUE, differences=differences)


def _with_outcome(evidence: Evidence, outcome: Outcome) -> Evidence:
    first, *others = evidence.ledgers
    return evidence._replace(ledgers=[first._replace(outcomes=[*first.outcomes, outcome]), *others])


# Opens two sources or manifests, and hears the comparison that they call for.


def _over_ranks(ranks: list[Evidence]) -> Evidence:
    """The evidence on all ranks of a weight checker's reply, in which each ledger names its rank."""
    if len(ranks) == 1:
        return ranks[0]
    ledgers = [each.ledgers[0]._replace(place=f"on rank {rank}") for rank, each in enumerate(ranks)]
    differing = [each for each in ranks if each.ledgers[0].differences]
    return Evidence(ledgers, (differing or ranks)[0].context._replace(movement=None))


def _follows_rules(sides: TwoSides) -> bool:
    """A strict digest and a whole one are of the module as it is, by their definitions."""
    return sides.options.scheme != "strict" and not sides.options.whole and not sides.has_gguf


def _hear_pair(stored: tuple[Side, Side], sides: TwoSides, request: Request) -> Evidence:
    is_whole = sides.options.whole
    pair = stored
    # A merge decides for itself what becomes of a tie, and a signed model has no name but the signed ones.
    if pair[0].manifest != pair[1].manifest and not (is_whole or request.merge or request.is_signed):
        pair = with_tied_head(pair[0], pair[1]), with_tied_head(pair[1], pair[0])
    comparison = Comparison(*pair, request)
    if is_whole and not comparison.is_match:
        comparison.remarks += whole_remarks(pair)
    evidence = hear(comparison)
    if _follows_rules(sides) and not request.is_signed:
        return by_the_loaders_rules(*stored, request, evidence)
    return evidence


def _hear_opened(sides: TwoSides, request: Request) -> Evidence:
    options = sides.options
    expected, actual = sides.given
    if is_module(expected) != is_module(actual) and _follows_rules(sides):
        from .loaded import ModuleCheck  # It loads torch.

        return ModuleCheck(sides, EXPECTED if is_module(expected) else ACTUAL, request).run()
    ours = sides.read(EXPECTED)
    theirs = sides.read(ACTUAL)
    sides.check_matched(*ours, *theirs)
    first = ours[0], theirs[0]
    # A whole comparison asks for the same files and values, which a conversion never has.
    place = None if options.whole else gguf_place(first)
    if place is not None:
        return hear_conversion(sides, first, place, request)
    ranks = []
    for pair in sides.paired(ours, theirs):
        ranks.append(sides.heard(functools.partial(_hear_pair, pair, sides, request), pair, request.allow))
    return _over_ranks(ranks)


def _refuse_optimizer_kept_apart(sides: TwoSides, state: int, folder: int) -> None:
    """Such a folder opens as its model alone, so all of a live optimizer would be reported as a difference."""
    given = sides.given[state]
    path = sides.given[folder]
    if "torch" not in sys.modules or not isinstance(given, Mapping):
        return
    if not isinstance(path, str | os.PathLike) or sides.options.rules.filters:
        return
    from .._frameworks.torch.optimizers import is_optimizer

    for key, value in given.items():
        if not is_optimizer(value):
            continue
        part = optimizer_kept_apart(os.fspath(path), sides.source(folder), str(key))
        if part is not None:
            raise FormatError(
                f"The folder keeps its optimizer apart from its model, in {quoted(part)}, so check them in two "
                "calls: the model against the folder, and the optimizer against that path. Under FSDP, pass the "
                "optimizer as it was saved: torch's get_optimizer_state_dict(model, optimizer), which for a "
                "subfolder goes under the key 'optimizer'."
            )


def _nested_side(sides: TwoSides) -> tuple[int, Nesting] | None:
    """If one side is a model, and the other holds one among a run's state: that other side, and where."""
    for model, other in (EXPECTED, ACTUAL), (ACTUAL, EXPECTED):
        _refuse_optimizer_kept_apart(sides, model, other)
        is_state_dict = isinstance(sides.given[model], Mapping) and isinstance(
            sides.given[other], str | os.PathLike
        )
        if is_model(sides.given[other]) or not (is_state_dict or is_model(sides.given[model])):
            continue
        nesting = nesting_of(sides.source(other), functools.partial(sides.source, model), is_state_dict)
        return None if nesting is None else (other, nesting)
    return None


def _hear_within(sides: TwoSides, side: int, nesting: Nesting, request: Request) -> Evidence:
    with sides.replacing(side, model_within(sides.source(side), nesting)):
        evidence = _hear_opened(sides, request)
    state = [Unchecked(key, Weight.STATE) for key in dict.fromkeys(nesting.state.values())]
    return _with_outcome(evidence, Outcome(Sort.TENSOR, outside=state))


def _hear_checkpoint(sides: TwoSides, request: Request) -> Evidence:
    nested = None
    if _follows_rules(sides) and not request.is_signed:
        nested = sides.team.together(lambda: _nested_side(sides))
    if not all(sides.team.on_each_rank(lambda: nested is not None)) or nested is None:
        return _hear_opened(sides, request)
    if not (request.options.rules.record() or request.allow.rules):
        return _hear_within(sides, *nested, request)
    # The caller's patterns may be written for the names that the checkpoint itself has.
    try:
        within = _hear_within(sides, *nested, request)
    except FormatError:
        return _hear_opened(sides, request)
    if not conclude(within, request.allow).passes:
        with contextlib.suppress(FormatError):
            plain = _hear_opened(sides, request)
            if conclude(plain, request.allow).passes:
                return plain
    return within


def hear_sources(expected: object, actual: object, request: Request) -> Evidence:
    with TwoSides(expected, actual, request.options, request.team) as sides:
        sides.open()
        evidence = _hear_checkpoint(sides, request)
        if request.options.whole and not request.options.rules.rename:
            evidence = _with_outcome(evidence, _judge_bindings(sides))
    names = [difference.name for ledger in evidence.ledgers for difference in ledger.differences]
    entries = _optimizer_entries(names, sides.given)
    return evidence._replace(context=evidence.context._replace(optimizer_entries=entries))


def compare_records(expected: object, actual: object) -> Diff:
    """For rxhash's own comparisons of two manifests, whose callers have no options to be advised of."""
    request = Request()
    return Diff(conclude(hear_sources(expected, actual, request), request.allow))
