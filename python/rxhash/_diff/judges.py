"""The table of judges, those of them that decide plain tensors, and the hearing that calls them all."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .._base.text import quoted
from .._manifest import has_values, is_whole, stateless_optimizers
from . import beside, ties
from .comparison import Comparison, Judge, Request
from .converted.metadata import judge_metadata_of_gguf
from .converted.recognition import judge_block_types
from .findings import Difference
from .fine_tune import measure_movement
from .not_finite import judge_overflows, with_flaws
from .quantized.search import judge_quantized
from .settings.contradictions import judge_contradictions
from .settings.judge import judge_settings
from .sides import Side
from .summary import Context
from .verdict import ALL_TENSORS, Evidence, Ledger, Outcome, Sort


def _judge_equal(comparison: Comparison) -> Iterator[Outcome]:
    if comparison.is_match:
        manifest = comparison.expected.manifest
        count = len(manifest._table)
        yield Outcome(Sort.TENSOR, ALL_TENSORS, ALL_TENSORS, compared=count, has_values=has_values(manifest))
        return
    same = list(filter(comparison.our_waiting.__contains__, comparison.pairing.same))
    has_elements = any(comparison.expected.entry(name).nbytes for name in same)
    yield Outcome(Sort.TENSOR, same, same, compared=len(same), has_values=has_elements)
    differing = comparison.differing
    pairs = comparison.waiting_pairs()
    yield comparison.of_pairs(
        [each for each in pairs if each.name == each.other and each.name not in differing]
    )


def _judge_by_causes(comparison: Comparison) -> Iterator[Outcome]:
    pairs = comparison.waiting_pairs()
    differences: list[Difference] = []
    for pair in pairs:
        differences += comparison.explain(pair)
    yield comparison.of_pairs(pairs, differences)


def _judge_unpaired(comparison: Comparison) -> Iterator[Outcome]:
    missing = [name for name in comparison.pairing.missing if name in comparison.our_waiting]
    unexpected = [name for name in comparison.pairing.unexpected if name in comparison.their_waiting]
    differences = [*map(comparison.missing, missing), *map(comparison.unexpected, unexpected)]
    yield Outcome(Sort.TENSOR, missing, unexpected, differences)


#: Each takes the items that it decides, so one that knows more comes before one that knows less.
TENSOR_JUDGES: tuple[Judge, ...] = (
    _judge_equal,
    beside.judge_uncast,
    judge_quantized,
    judge_block_types,
    _judge_by_causes,
    ties.judge_heads_of_what_is_left_out,
    _judge_unpaired,
    ties.judge_tied_names,
)
OTHER_JUDGES: tuple[Judge, ...] = (
    beside.judge_computed_buffers,
    beside.judge_buffers,
    beside.judge_values,
    judge_settings,
    judge_metadata_of_gguf,
    judge_contradictions,
    beside.judge_files,
    beside.judge_metadata,
    beside.judge_placeholders,
    judge_overflows,
)


def _optimizer_remarks(comparison: Comparison) -> Iterator[str]:
    ours = set(stateless_optimizers(comparison.expected.manifest))
    theirs = set(stateless_optimizers(comparison.actual.manifest))
    for prefix in sorted(ours ^ theirs):
        where = f" under {quoted(prefix.removesuffix('.'))}" if prefix else ""
        yield (
            f"No optimizer state on the {'expected' if prefix in ours else 'actual'} side{where}: that "
            "optimizer has neither taken a step nor been restored."
        )


def context_of(expected: Side, actual: Side, request: Request) -> Context:
    options = {"expected": expected.manifest.options, "actual": actual.manifest.options}
    return Context(
        str(expected.manifest), str(actual.manifest), options, request.advice, measured=request.values
    )


def hear(comparison: Comparison, first: Sequence[Judge] = ()) -> Evidence:
    """Let every judge take its items. Those in `first` come before the table's, and after a merge's."""
    expected = comparison.expected
    actual = comparison.actual
    request = comparison.request
    merge = [request.merge] if request.merge else []
    for judge in (*merge, *first, *TENSOR_JUDGES):
        # A judge of tensors may have to pair them, which is wasted once none is left.
        if comparison.our_waiting or comparison.their_waiting or judge not in TENSOR_JUDGES:
            comparison.hear(judge)
    for judge in OTHER_JUDGES:
        comparison.hear(judge)
    ledger = Ledger(comparison.items, with_flaws(comparison, comparison.outcomes))
    context = context_of(expected, actual, request)
    context = context._replace(followed=comparison.followed, notes=tuple(comparison.notes))
    if not is_whole(expected.manifest):
        context = context._replace(compared_settings=comparison.compared_settings)
    differences = ledger.differences
    if differences:
        context = context._replace(
            names=tuple(expected.listed),
            has_bytes=bool(expected.data and actual.data),
            remarks=(*comparison.remarks, *_optimizer_remarks(comparison)),
            movement=measure_movement(comparison, differences) if request.values else None,
        )
        expected.source.check_unchanged()
        actual.source.check_unchanged()
    return Evidence([ledger], context)
