"""Judges the further names of tied tensors, which are one tensor with several names."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from .._base.extras import Extra, extra_of
from .._base.side_file import SideFile
from .._base.text import quoted
from .comparison import Comparison
from .findings import Difference, Unchecked, Weight
from .quantized.table import quantized_weights
from .sides import Side
from .verdict import Outcome, Sort

_HEAD = re.compile(r"(^|\.)(lm_head|output|embed_out|decoder|proj_out)\.weight$")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|shared|(word_|tok_)?embeddings)\.weight$")


def may_be_tied(name: str) -> bool:
    """Whether it is named as an output head or an embedding is."""
    return bool(_HEAD.search(name) or _EMBEDDING.search(name))


def _config_of(side: Side) -> Mapping[str, Extra]:
    return side.manifest._files.get("config.json", SideFile()).keys or {}


def _config_ties_the_head(having: Side, lacking: Side) -> bool | None:
    """None if there is no model's config to say."""
    # The side that lacks the name has the first say, since its loader is the one that must restore it.
    config = _config_of(lacking) or _config_of(having)
    setting = config.get("tie_word_embeddings") or config.get("text_config.tie_word_embeddings")
    if setting:
        return setting.digest == extra_of(True).digest
    # A model's config leaves the setting out where it is true.
    return True if "model_type" in config else None


def with_tied_head(side: Side, other: Side) -> Side:
    """The side as its loader completes it, if it leaves out a head of which the other has a tensor of its own."""
    if not _config_ties_the_head(other, side) or any(map(_HEAD.search, (*side.names, *side.left_out))):
        return side
    embeddings = list(filter(_EMBEDDING.search, side.manifest.tensors))
    if len(embeddings) != 1:
        return side
    shape = side.entry(embeddings[0]).shape
    tied = set(other.manifest.aliases.values())
    heads = [name for name, row in other.manifest.tensors.items() if row.shape == shape and name not in tied]
    heads = list(filter(_HEAD.search, [*heads, *quantized_weights(other)]))
    return side.rebuilt(ties=dict.fromkeys(heads, embeddings[0])) if heads else side


def judge_heads_of_what_is_left_out(comparison: Comparison) -> Iterator[Outcome]:
    """If the options leave the embedding out, a side that stores the head only as that has none to compare."""
    expected = comparison.expected
    actual = comparison.actual
    pairing = comparison.pairing
    note = "it is tied to an embedding that the options leave out"
    for names, having, lacking in (pairing.missing, expected, actual), (pairing.unexpected, actual, expected):
        if any(map(_EMBEDDING.search, lacking.left_out)) and _config_ties_the_head(having, lacking):
            waiting = comparison.our_waiting if having is expected else comparison.their_waiting
            heads = [name for name in names if name in waiting and _HEAD.search(name)]
            ours, theirs = (heads, ()) if having is expected else ((), heads)
            yield Outcome(
                Sort.TENSOR, ours, theirs, outside=[Unchecked(name, Weight.SUSPECT, note) for name in heads]
            )


def _is_declared(name: str, twin: str, having: Side, lacking: Side) -> bool:
    """Whether the model's config or class says that its loader ties the two names."""
    ties_the_head = _config_ties_the_head(having, lacking)
    if ties_the_head is False and (_HEAD.search(name) or _HEAD.search(twin)):
        return False
    if ties_the_head is not None and may_be_tied(name) and may_be_tied(twin):
        return True
    # A wrapper may have put a prefix before the name that the class declares.
    endings = tuple(f".{declared}" for declared in (*having.declared_ties, *lacking.declared_ties))
    return f".{name}".endswith(endings) or f".{twin}".endswith(endings)


def _spare_names(comparison: Comparison, is_expected: bool) -> Outcome:
    """The tied names that only one side has."""
    if is_expected:
        having, lacking = comparison.expected, comparison.actual
        waiting = comparison.our_waiting
        twins = {having.entry(pair.name).name: pair.name for pair in comparison.pairing.other_pairs}
    else:
        having, lacking = comparison.actual, comparison.expected
        waiting = comparison.their_waiting
        twins = {having.entry(pair.other).name: pair.other for pair in comparison.pairing.other_pairs}
    tied = {*having.manifest.aliases, *having.manifest.aliases.values()}
    names = sorted(waiting & tied)
    # Most formats keep one name of a tied tensor. A side that lists ties would have listed this one too.
    is_difference = lacking.lists_ties or (comparison.request.is_signed and not is_expected)
    differences = []
    outside = []
    for name in names:
        listed = having.names[name]
        twin = twins.get(listed, listed)
        if _is_declared(name, twin, having, lacking):
            continue
        note = f"only the {'expected' if is_expected else 'actual'} side has this name for {quoted(twin)}"
        if is_difference or listed not in twins:
            differences.append(Difference("missing" if is_expected else "unexpected", name, note=note))
        else:
            outside.append(Unchecked(name, Weight.SUSPECT, note))
    ours, theirs = (names, ()) if is_expected else ((), names)
    return Outcome(Sort.TENSOR, ours, theirs, differences, outside)


def judge_tied_names(comparison: Comparison) -> Iterator[Outcome]:
    pairing = comparison.pairing
    rules = {pair.rule for pair in pairing.other_pairs if pair.rule}
    for pair in pairing.repeats:
        if pair.name in comparison.our_waiting and pair.other in comparison.their_waiting:
            # A rule that renames the whole model has been reported, for the tensor's first name.
            is_reported = pair.name == pair.other or pair.rule in rules
            renamed = (
                [] if is_reported else [Difference("renamed", pair.name, pair.other, str(pair.rule or ""))]
            )
            yield Outcome(Sort.TENSOR, [pair.name], [pair.other], renamed)
    yield _spare_names(comparison, is_expected=True)
    yield _spare_names(comparison, is_expected=False)
