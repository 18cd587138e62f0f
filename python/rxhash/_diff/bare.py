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
from .._hashing.options import DigestOptions
from .._manifest import Manifest, stateless_optimizers, tensor_count
from .._sources import walk
from .._tensor.source import Reading
from .beside import outside_the_digest
from .compare import in_report_order
from .findings import Unchecked, Weight
from .result import Diff
from .summary import Summary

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
    from .._frameworks.torch.loaders.table import saved_view
    from .._frameworks.torch.source import ModuleSource

    with warnings.catch_warnings(action="ignore"):  # They are about an option that the caller did not give.
        view = saved_view(module)
    if view is None or view.is_plain:
        return None
    if view.faults:
        raise MismatchError(f"DIFFERENT: {view.faults[0].detail}.")
    manifest = digester.read(ModuleSource(module, Reading(walk), view)).manifest
    return manifest, [Unchecked(name, Weight.SUSPECT, why) for name, why in view.left_out.items()]


def verify_bare(given: object, scheme: str, digest: str, options: DigestOptions) -> Diff:
    if options.cast is not None:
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
    outside = (each for each in outside_the_digest(actual) if isinstance(each, Unchecked))
    unchecked = in_report_order((*outside, *left_out))
    summary = Summary(
        findings=[],
        expected=str(actual),
        actual=str(actual),
        compared=tensor_count(actual),
        unchecked=len(unchecked),
        options={"expected": {}, "actual": actual.options},
        unchecked_entries=unchecked,
    )
    return Diff(summary)
