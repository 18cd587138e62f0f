"""Compares two folders by the rules with which transformers loads each, as a live model is compared with one.

Loading and saving a model renames some tensors, drops those that its class has no use for, and stores a tied one
once. The rules cost seconds to import, so they are asked for only about a difference that they could explain.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from .._base.side_file import SideFile
from .._hashing.digester import Digested
from .._manifest import build, extras_of
from .._tensor.views import renamed
from .comparison import Comparison, Request
from .findings import Unchecked, Weight
from .judges import hear
from .sides import Side
from .verdict import Evidence, Outcome, Sort, conclude

if TYPE_CHECKING:
    from .._frameworks.torch.loaders.transformers import FolderRules

_HALVES = ("BF16", "F16")


def _config(side: Side) -> SideFile:
    return side.manifest._files.get("config.json", SideFile())


def _model_type(side: Side) -> object:
    content = _config(side).content
    return content.get("model_type") if isinstance(content, dict) and content.get("architectures") else None


def _may_be_kept_wide(name: str, wide: Side, narrow: Side) -> bool:
    if name not in wide.names or name not in narrow.names:
        return False
    return wide.entry(name).dtype == "F32" and narrow.entry(name).dtype in _HALVES


def _rules_may_matter(expected: Side, actual: Side, evidence: Evidence, request: Request) -> bool:
    if not _model_type(expected) or _model_type(expected) != _model_type(actual):
        return False
    failing = conclude(evidence, request.allow).failing
    if any(each.kind in ("missing", "unexpected", "renamed") for each in failing):
        return True
    for wide, narrow in (expected, actual), (actual, expected):
        is_mixed = any(row.dtype in _HALVES for row in wide.manifest.tensors.values())
        if is_mixed and any(_may_be_kept_wide(each.name, wide, narrow) for each in failing):
            return True
    return False


def _with_names(side: Side, names: Mapping[str, str]) -> Side:
    old = side.manifest
    rows = [row._replace(name=names[name]) for name, row in old.tensors.items()]
    aliases = {names[alias]: names[name] for alias, name in old.aliases.items()}
    manifest = build(
        old.scheme, rows, aliases, old.buffers.values(), extras_of(old), old.options, old._files, True
    )
    tensors = [renamed(each, names.get(name, name)) for name, each in side.data.items()]
    return Side(side.source, Digested(manifest, lambda: tensors), side._digester)


def _is_all_zeros(side: Side, name: str) -> bool:
    import torch

    from .._frameworks.torch.tensors import DTYPE_NAMES, from_torch

    entry = side.entry(name)
    dtypes = {text: dtype for dtype, text in DTYPE_NAMES.items()}
    if entry.dtype not in ("F32", *_HALVES) or entry.nbytes > 1 << 26:
        return False
    zeros = from_torch(name, torch.zeros(entry.shape, dtype=dtypes[entry.dtype], device="cpu"))
    return side.digest_as(zeros, entry.name) == entry.digest


def _spare(side: Side, rules: FolderRules, other: FolderRules) -> dict[str, str]:
    """The tensors that only this side has, and that the loaded model does not depend on, with the reasons."""
    shared = set(other.places.values())
    spare = rules.spare | {
        name: reason
        for name, reason in rules.zeros.items()
        if name in side.names and _is_all_zeros(side, name)
    }
    return {
        name: why for name, why in spare.items() if name in side.names and rules.places[name] not in shared
    }


def _tied(places: Mapping[str, str], ties: Mapping[str, str], every: Mapping[str, str]) -> dict[str, str]:
    """The names that a side lacks and its loader ties to one that it has. `every` gives each place its name."""
    own = set(places.values())
    stored = {
        ties.get(place, place): every[place] for place in sorted(own, key=lambda each: each not in ties)
    }
    return {
        name: stored[ties.get(place, place)]
        for place, name in every.items()
        if place not in own and ties.get(place, place) in stored
    }


def _hear_as_loaded(expected: Side, actual: Side, request: Request) -> Evidence | None:
    from .._frameworks.torch.loaders.table import folder_rules
    from .loaded import is_exactly_widened, listing_of  # They load torch.

    rules = folder_rules(listing_of(expected), listing_of(actual))
    if rules is None:
        return None
    ours, theirs = rules
    # Findings have the expected side's names.
    every = {place: name for each in (theirs, ours) for name, place in each.places.items()}
    if len(set(every.values())) < len(every):
        return None
    names = {name: every[place] for name, place in theirs.places.items()}
    our_spare = _spare(expected, ours, theirs)
    their_spare = _spare(actual, theirs, ours)
    for (
        name
    ) in theirs.never_saved:  # Saving may drop one, but a new one would overrule what the class computes.
        their_spare.pop(name, None)
    old = expected.rebuilt(our_spare, _tied(ours.places, ours.ties, every))
    new = _with_names(actual, names).rebuilt(their_spare, _tied(theirs.places, theirs.ties, every))

    def is_widened(name: str) -> bool:
        for wide, narrow, own in (old, new, ours), (new, old, theirs):
            if _may_be_kept_wide(name, wide, narrow) and own.is_kept_wide(places[name]):
                return is_exactly_widened(name, wide, narrow)
        return False

    def judge_by_the_loader(comparison: Comparison) -> Iterator[Outcome]:
        spare = our_spare | their_spare
        yield Outcome(Sort.TENSOR, outside=[Unchecked(name, Weight.SUSPECT, spare[name]) for name in spare])
        pairs = comparison.waiting_pairs()
        yield comparison.of_pairs(
            [each for each in pairs if each.name == each.other and is_widened(each.name)]
        )

    places = {name: place for place, name in every.items()}
    evidence = hear(Comparison(old, new, request), [judge_by_the_loader])
    context = evidence.context._replace(
        expected=str(expected.manifest), actual=str(actual.manifest), followed=theirs.description
    )
    return evidence._replace(context=context)


def by_the_loaders_rules(expected: Side, actual: Side, request: Request, plain: Evidence) -> Evidence:
    """`plain` is what the two sides show under their own names. It stands unless the rules explain some of it."""
    if not plain.ledgers[0].differences or not _rules_may_matter(expected, actual, plain, request):
        return plain
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        note = (
            "Loading and saving a model renames and drops some tensors. Install transformers and torch, and "
        )
        note += "rxhash follows those rules."
        return plain._replace(context=plain.context._replace(notes=(*plain.context.notes, note)))
    loaded = _hear_as_loaded(expected, actual, request)
    if loaded is None:
        return plain
    summaries = [conclude(each, request.allow) for each in (plain, loaded)]
    return loaded if len(summaries[1].failing) < len(summaries[0].failing) else plain
