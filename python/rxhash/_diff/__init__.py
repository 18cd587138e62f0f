"""`diff` and `verify`."""

from __future__ import annotations

import os
import re
from typing import Any

from .. import _manifest
from .._digest import Job
from .._errors import FormatError, MismatchError
from .._files import hex_digest
from .._options import Globs
from .beside import outside_the_digest
from .compare import compare, in_report_order, over_ranks
from .opening import side_pairs
from .result import Diff, Unchecked, parse_allow, passes, with_allowed

_BARE = re.compile(r"\s*(?:(tree|flat|strict):(?!//)(\S*)|([0-9a-f]{64}))\s*", re.I)


def bare_digest(value: object) -> tuple[str, str] | None:
    match = _BARE.fullmatch(value) if isinstance(value, str) and not os.path.exists(value) else None
    if not match:
        return None
    if match[3]:
        raise FormatError(
            f"The digest {match[3]} has no scheme. Write it as tree:<hex>, flat:<hex> or strict:<hex>; "
            "for the SHA-256 of a whole file, use sha256_file or `rxhash sum -c`."
        )
    return match[1].lower(), hex_digest(match[2], "The expected digest")


def diff(expected: Any, actual: Any, *, values: bool = False, **options: Any) -> Diff:
    """Say what differs between two sources or manifests. It takes the options of `digest`.

    A mismatch is not an exception here: look at `.identical`, or call `verify`.

    `cast` applies to the expected side, and `rename` and `split` to the actual side.

    Args:
        values: Also measure how far each changed tensor's values moved.
    """
    if bare_digest(expected) or bare_digest(actual):
        raise FormatError("A bare digest lists no tensors to compare. Pass a manifest, or use verify.")
    return over_ranks([compare(*pair, values) for pair in side_pairs(expected, actual, Job(**options))])


def verify(source: Any, *, against: Any, allow: Globs = (), **options: Any) -> Diff:
    """Raise `MismatchError` unless `source` holds the tensors of `against`.

    Args:
        against: A source, a manifest, or a digest such as `"tree:<hex>"`.
        allow: Findings that don't fail the check, each as `kind` or `kind:glob`.
    """
    rules = parse_allow(allow)
    if bare := bare_digest(against):
        return _verify_bare(source, *bare, options)
    result = with_allowed(diff(against, source, **options), rules)
    if not passes(result):
        raise MismatchError(str(result), result, names=[finding.name for finding in result.findings])
    return result


def _verify_bare(source: Any, scheme: str, digest: str, options: dict[str, Any]) -> Diff:
    if options.get("cast") is not None:
        raise FormatError(
            "cast applies to the expected side, and a bare digest can't be cast. Verify "
            "digest(source, cast=...)."
        )
    options["scheme"] = scheme
    options.pop("values", None)
    job = Job(**options)
    opened = job.open(source)
    actual = job.run(opened).manifest
    job.options.check_matched()
    if _manifest.stateless_optimizers(actual) and not _manifest.tensor_count(actual):
        raise MismatchError("DIFFERENT: No optimizer state: it has neither taken a step nor been restored.")
    job.require_values(actual, opened)
    if actual.digest != digest:
        raise MismatchError(
            f"DIFFERENT: expected {scheme}:{digest}, got {actual}.\n"
            "A bare digest can't say what differs. Check against a manifest or the checkpoint to find out."
        )
    unchecked = in_report_order(each for each in outside_the_digest(actual) if isinstance(each, Unchecked))
    recorded = {"expected": {}, "actual": actual.options}
    return Diff(
        [],
        str(actual),
        str(actual),
        _manifest.tensor_count(actual),
        len(unchecked),
        recorded,
        _unchecked_entries=unchecked,
    )
