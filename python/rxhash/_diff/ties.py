"""Judges the further names of tied tensors, which are one tensor with several names."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from .._base.extras import Extra, SideFile, extra_of
from .._base.text import quoted
from .comparison import Comparison
from .findings import Difference, Unchecked, Weight
from .sides import Side
from .verdict import Outcome, Sort

_HEAD = re.compile(r"(^|\.)(lm_head|output|embed_out|decoder|proj_out)\.weight$")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|shared|\w*embeddings)\.weight$")


def may_be_tied(name: str) -> bool:
    """Whether it is named as an output head or an embedding is."""
    return bool(_HEAD.search(name) or _EMBEDDING.search(name))


def _config_of(side: Side) -> Mapping[str, Extra]:
    return side.manifest._files.get("config.json", SideFile()).keys or {}


def _is_declared(name: str, twin: str, having: Side, lacking: Side) -> bool:
    """Whether the model's config or class says that its loader ties the two names."""
    # The side that lacks the name has the first say, since its loader is the one that must restore it.
    config = _config_of(lacking) or _config_of(having)
    setting = config.get("tie_word_embeddings") or config.get("text_config.tie_word_embeddings")
    if setting and setting.digest != extra_of(True).digest and (_HEAD.search(name) or _HEAD.search(twin)):
        return False
    # A model's config leaves the setting out where it is true.
    if (setting or "model_type" in config) and may_be_tied(name) and may_be_tied(twin):
        return True
    # A wrapper may have put a prefix before the name that the class declares.
    endings = tuple(f".{declared}" for declared in (*having.declared_ties, *lacking.declared_ties))
    return f".{name}".endswith(endings) or f".{twin}".endswith(endings)


def _spare_names(comparison: Comparison, is_expected: bool) -> Outcome:
    """The tied names that only one side has."""
    if is_expected:
        having, lacking = comparison.expected, comparison.actual
        waiting = comparison.our_waiting
        twins = {having.names[pair.name]: pair.name for pair in comparison.pairing.pairs}
    else:
        having, lacking = comparison.actual, comparison.expected
        waiting = comparison.their_waiting
        twins = {having.names[pair.other]: pair.other for pair in comparison.pairing.pairs}
    tied = {*having.manifest.aliases, *having.manifest.aliases.values()}
    names = sorted(waiting & tied)
    # Most formats keep one name of a tied tensor. A side that lists ties would have listed this one too.
    is_difference = lacking.lists_ties or (comparison.request.is_signed and not is_expected)
    differences = []
    outside = []
    for name in names:
        twin = twins.get(having.names[name])
        # A tensor that has no counterpart under any of its names has been reported under the first.
        if twin is None or _is_declared(name, twin, having, lacking):
            continue
        note = f"only the {'expected' if is_expected else 'actual'} side has this name for {quoted(twin)}"
        if is_difference:
            differences.append(Difference("missing" if is_expected else "unexpected", name, note=note))
        else:
            outside.append(Unchecked(name, Weight.SUSPECT, note))
    ours, theirs = (names, ()) if is_expected else ((), names)
    return Outcome(Sort.TENSOR, ours, theirs, differences, outside)


def judge_tied_names(comparison: Comparison) -> Iterator[Outcome]:
    pairing = comparison.pairing
    rules = {pair.rule for pair in pairing.pairs if pair.rule}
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
