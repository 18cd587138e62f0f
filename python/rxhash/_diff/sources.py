"""The ways into a comparison: a source against another source, a manifest or a bare digest."""

from __future__ import annotations

import dataclasses
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .._base.libraries import is_instance
from .._base.parsing import hex_digest
from .._errors import FormatError, MismatchError
from .._frameworks.opening import is_module
from .._hashing.digester import Digester
from .._manifest import Manifest, is_whole, stateless_optimizers, tensor_count
from .._sources import walk
from .._tensor.source import Reading
from .beside import placeholders, unread_file
from .comparison import Comparison, Request
from .conversion import gguf_place, hear_conversion, whole_remarks
from .findings import Unchecked, Weight
from .judges import hear
from .result import Diff
from .sides import ACTUAL, EXPECTED, TwoSides
from .summary import Context, OptimizerEntry
from .verdict import ALL_TENSORS, Evidence, Ledger, Outcome, Sort, conclude

# Names the parameter that each entry of an optimizer's state belongs to, which torch gives only a number.

#: How deep in nested containers a model and its optimizer are looked for.
_MAX_DEPTH = 4
_STATE_ENTRY = re.compile(r"(?:^|(?<=[./]))state\.(\d+)(?=[./])")


def _objects(value: object, prefix: str = "", depth: int = _MAX_DEPTH) -> Iterator[tuple[str, Any]]:
    if is_module(value) or is_instance(value, "torch.optim", "Optimizer"):
        yield prefix, value
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _objects(
            {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}, prefix, depth
        )
    elif depth and isinstance(value, Mapping | list | tuple):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _objects(each, f"{prefix}{key}.", depth - 1)


def _parameter_names(given: object) -> dict[str, list[str | None]]:
    """For each optimizer's prefix, the names of its parameters in the order by which it numbers them."""
    found = list(_objects(given))
    modules = [(prefix, each) for prefix, each in found if is_module(each)]
    names = {
        id(parameter): (prefix if len(modules) > 1 else "") + name.replace("_orig_mod.", "")
        for prefix, module in reversed(modules)
        for name, parameter in module.named_parameters()
    }
    return {
        prefix: [names.get(id(parameter)) for group in each.param_groups for parameter in group["params"]]
        for prefix, each in found
        if not is_module(each)
    }


def _optimizer_entries(names: Iterable[str], given: Sequence[object]) -> dict[str, OptimizerEntry]:
    """`given` are the two sides. One that holds both an optimizer and its model gives the parameters' names."""
    matches = [match for name in names for match in _STATE_ENTRY.finditer(name)]
    sides = list(map(_parameter_names, given)) if matches else []
    entries: dict[str, OptimizerEntry] = {}
    for match in matches:
        name = match.string
        number = int(match[1])
        prefix = name[: match.start()]
        # Two optimizers may number the parameters differently, and then the number has both names.
        known = [each for side in sides for each in side.get(prefix, [])[number : number + 1] if each]
        if known:
            parameter = " or ".join(dict.fromkeys(known))
            entries.setdefault(
                name, OptimizerEntry(parameter, f"{prefix}state[{parameter}]{name[match.end() :]}")
            )
    return entries


# Opens two sources or manifests, and hears the comparison that they call for.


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
    entries = _optimizer_entries(names, sides.given)
    return evidence._replace(context=evidence.context._replace(optimizer_entries=entries))


def compare_records(expected: object, actual: object) -> Diff:
    """For rxhash's own comparisons of two manifests, whose callers have no options to be advised of."""
    request = Request()
    return Diff(conclude(hear_sources(expected, actual, request), request.allow))


# Checks a source against a bare digest, such as `tree:<hex>`, which lists no tensors.

_BARE = re.compile(r"\s*(?:(tree|flat|strict):(?!//)(\S*)|([0-9a-f]{64}))\s*", re.I)


def bare_digest(value: object) -> tuple[str, str] | None:
    """The scheme and the hex digits, if `value` is a digest and no file has that name."""
    match = _BARE.fullmatch(value) if isinstance(value, str) and not os.path.exists(value) else None
    if not match:
        return None
    scheme, digits, without_scheme = match.groups()
    if without_scheme:
        raise FormatError(
            f"The digest {without_scheme} has no scheme, the prefix that says how it was computed. Write it "
            "as rxhash printed it: tree:<hex>, flat:<hex> or strict:<hex>. For the SHA-256 of a whole file, "
            "use rxhash.sha256_file or `rxhash sum -c`."
        )
    return scheme.lower(), hex_digest(digits, "The expected digest")


def _as_saved(module: Any, digester: Digester) -> tuple[Manifest, list[Unchecked]] | None:
    """The digest may be that of the folder that the module saves. Also gives what such a folder leaves out."""
    from .._frameworks.torch.framework import ModuleSource
    from .._frameworks.torch.loaders.table import saved_view

    with warnings.catch_warnings(action="ignore"):  # They are about an option that the caller did not give.
        view = saved_view(module)
    if view is None or view.is_plain:
        return None
    if view.faults:
        raise MismatchError(f"DIFFERENT: {view.faults[0].detail}.")
    manifest = digester.read(ModuleSource(module, Reading(walk), view)).manifest
    return manifest, [Unchecked(name, Weight.SUSPECT, why) for name, why in view.left_out.items()]


def _ledger(manifest: Manifest, left_out: list[Unchecked]) -> Ledger:
    """For a manifest that has the expected digest, which says nothing about whatever lies beside it."""
    beside = [] if is_whole(manifest) else [*manifest.aliases, *manifest.buffers, *manifest.extras]
    outside = [*map(Unchecked, beside), *left_out]
    outside += (unread_file(name, file.note) for name, file in manifest._files.items())
    equal = Outcome(Sort.TENSOR, ALL_TENSORS, ALL_TENSORS, (), outside, tensor_count(manifest), True)
    return Ledger({Sort.TENSOR: (ALL_TENSORS, ALL_TENSORS)}, [equal, placeholders(manifest)])


def hear_bare(expected: object, given: object, request: Request) -> Evidence:
    """A digest that differs has no findings to give, so it is a `MismatchError` at once."""
    found = bare_digest(expected)
    assert found is not None, "the table of comparisons has looked at it"
    scheme, digest = found
    options = request.options
    if options.rules.cast:
        raise FormatError(
            "cast= (--cast) converts the expected weights, but only their digest was given, and a digest "
            "can't be cast. Check against the weights themselves. Or, to cast the source, verify "
            "rxhash.digest(source, cast=...) against the digest."
        )
    digester = Digester(options._replace(scheme=scheme))
    with digester.open(given) as source:
        actual = digester.read(source).manifest
    digester.transforms.check_matched()
    if stateless_optimizers(actual) and not tensor_count(actual):
        raise MismatchError("DIFFERENT: No optimizer state: it has neither taken a step nor been restored.")
    digester.require_values(actual, source.label)
    left_out: list[Unchecked] = []
    if actual.digest != digest and is_module(given) and not options.whole:
        actual, left_out = _as_saved(given, digester) or (actual, [])
    if actual.digest != digest:
        raise MismatchError(
            f"DIFFERENT: expected {scheme}:{digest}, got {actual}.\n"
            "A digest alone can't say what differs. To find out, check against the original checkpoint, or "
            "against its manifest (`rxhash hash ORIGINAL -o FILE` writes one)."
        )
    context = Context(str(actual), str(actual), {"expected": {}, "actual": actual.options})
    return Evidence([_ledger(actual, left_out)], context)
