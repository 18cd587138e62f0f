"""Opens two sources or manifests, and hears the comparison that they call for."""

from __future__ import annotations

from .._frameworks.opening import is_module
from .comparison import Comparison, Request
from .conversion import gguf_place, hear_conversion, whole_remarks
from .judges import hear
from .opening import ACTUAL, EXPECTED, TwoSides
from .optimizers import optimizer_entries
from .result import Diff
from .verdict import Evidence, conclude


def _over_ranks(ranks: list[Evidence]) -> Evidence:
    """The evidence on all ranks of a weight checker's reply, in which each ledger names its rank."""
    if len(ranks) == 1:
        return ranks[0]
    ledgers = [each.ledgers[0]._replace(place=f"on rank {rank}") for rank, each in enumerate(ranks)]
    differing = [each for each in ranks if each.ledgers[0].differences]
    return Evidence(ledgers, (differing or ranks)[0].context._replace(movement=None))


def _hear_opened(sides: TwoSides, request: Request) -> Evidence:
    options = sides.options
    expected, actual = sides.given
    # A strict digest and a whole one are of the module as it is, by their definitions.
    follows_rules = options.scheme != "strict" and not options.whole and not sides.has_gguf
    if is_module(expected) != is_module(actual) and follows_rules:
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
        comparison = Comparison(*pair, request)
        if options.whole and not comparison.is_match:
            comparison.remarks += whole_remarks(pair)
        ranks.append(hear(comparison))
    return _over_ranks(ranks)


def hear_sources(expected: object, actual: object, request: Request) -> Evidence:
    with TwoSides(expected, actual, request.options) as sides:
        sides.open()
        evidence = _hear_opened(sides, request)
    names = [difference.name for ledger in evidence.ledgers for difference in ledger.differences]
    entries = optimizer_entries(names, sides.given)
    return evidence._replace(context=evidence.context._replace(optimizer_entries=entries))


def compare_records(expected: object, actual: object) -> Diff:
    """For rxhash's own comparisons of two manifests, whose callers have no options to be advised of."""
    request = Request()
    return Diff(conclude(hear_sources(expected, actual, request), request.allow))
