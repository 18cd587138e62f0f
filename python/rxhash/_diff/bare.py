"""Checks a source against a bare digest, such as `tree:<hex>`, which lists no tensors."""

from __future__ import annotations

import os
import re
import warnings
from typing import Any

from .._base.parsing import hex_digest
from .._errors import FormatError, MismatchError
from .._frameworks.opening import is_module
from .._hashing.digester import Digester
from .._manifest import Manifest, is_whole, stateless_optimizers, tensor_count
from .._ranks.team import Team
from .._sources import walk
from .._tensor.source import Reading
from .beside import placeholders, unread_file
from .comparison import Request
from .findings import Unchecked, Weight
from .summary import Context
from .verdict import ALL_TENSORS, Evidence, Ledger, Outcome, Sort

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


def _as_saved(module: Any, digester: Digester, team: Team) -> tuple[Manifest, list[Unchecked]] | None:
    """The digest may be that of the folder that the module saves. Also gives what such a folder leaves out."""
    from .._frameworks.torch.framework import ModuleSource
    from .._frameworks.torch.loaders.table import saved_view
    from .._frameworks.torch.loaders.view import CheckpointView

    def faultless_view() -> CheckpointView | None:
        with warnings.catch_warnings(
            action="ignore"
        ):  # They are about an option that the caller did not give.
            view = saved_view(module)
        if view is not None and not view.is_plain and view.faults:
            raise MismatchError(f"DIFFERENT: {view.faults[0].detail}.")
        return view

    view = team.together(faultless_view)
    if any(team.on_each_rank(lambda: view is None or view.is_plain)) or view is None:
        return None
    manifest = team.digest_shards(digester, ModuleSource(module, Reading(walk), view)).manifest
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
    with request.team.together(lambda: digester.open(given)) as source:
        actual = request.team.digest_shards(digester, source).manifest
    digester.transforms.check_matched()
    if stateless_optimizers(actual) and not tensor_count(actual):
        raise MismatchError("DIFFERENT: No optimizer state: it has neither taken a step nor been restored.")
    digester.require_values(actual, source.label)
    left_out: list[Unchecked] = []
    if actual.digest != digest and is_module(given) and not options.whole:
        actual, left_out = _as_saved(given, digester, request.team) or (actual, [])
    if actual.digest != digest:
        raise MismatchError(
            f"DIFFERENT: expected {scheme}:{digest}, got {actual}.\n"
            "A digest alone can't say what differs. To find out, check against the original checkpoint, or "
            "against its manifest (`rxhash hash ORIGINAL -o FILE` writes one)."
        )
    context = Context(
        str(actual),
        str(actual),
        {"expected": {}, "actual": actual.options},
        compared_settings=None if is_whole(actual) else False,
    )
    return Evidence([_ledger(actual, left_out)], context)
