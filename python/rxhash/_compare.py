"""`rxhash.diff` and `rxhash.verify`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ._base.engines import is_engine
from ._base.globs import Globs
from ._base.places import StrPath
from ._base.tracebacks import without_our_frames
from ._diff.allow import AllowRule, parse_allow, with_allowed
from ._diff.bare import bare_digest, verify_bare
from ._diff.result import Diff, passes, ranks_at_fault
from ._diff.sources import compare_sources
from ._errors import FormatError, MismatchError, TransferError
from ._hashing.digester import Digester
from ._hashing.options import CastTo, DigestOptions, Rename, Split
from ._hashing.workers import Progress


def _compare_merged(
    expected: object,
    actual: object,
    adapter: object,
    options: DigestOptions,
    rules: Sequence[AllowRule],
    values: bool,
) -> Diff:
    # These load NumPy, which a plain match should not wait for.
    from ._adapters.merge import NEEDS_WEIGHTS, MergeCheck
    from ._adapters.opening import open_adapter

    for kind, is_kind in (("a digest such as tree:<hex>", bare_digest), ("a running engine", is_engine)):
        if is_kind(expected) or is_kind(actual):
            raise FormatError(
                f"{NEEDS_WEIGHTS}, and {kind} does not give them. Check the merged files against the base "
                "with the adapter, and then compare it with those files."
            )
    if options.whole:
        raise FormatError(
            "An adapter changes only the weights, so adapter= (--adapter) does not go with whole=True (--whole). "
            "Leave out one of them."
        )
    with open_adapter(adapter) as opened:
        check = MergeCheck(opened, Digester(options).transforms.keeps)
        return compare_sources(expected, actual, options, rules, values, check)


def _compare(
    expected: object, actual: object, options: DigestOptions, allow: Globs, values: bool, adapter: object
) -> Diff:
    rules = parse_allow(allow)
    if adapter is not None:
        return _compare_merged(expected, actual, adapter, options, rules, values)
    if bare_digest(expected) or bare_digest(actual):
        raise FormatError(
            "A digest such as tree:<hex> lists no tensors, so diff can't say what differs. Give a manifest "
            "(rxhash hash SOURCE -o FILE.json), or use verify for a yes or no."
        )
    if is_engine(expected) or is_engine(actual):
        from ._engines.check import check_engine

        return Diff(with_allowed(check_engine(actual, expected, options, values), rules))
    try:
        return compare_sources(expected, actual, options, rules, values)
    except TransferError as error:
        if isinstance(actual, str) and re.fullmatch(r"https?://[^/]+(/v1)?/?", actual):
            raise TransferError(
                f"{error} For a running engine, write vllm://HOST:PORT or sglang://HOST:PORT."
            ) from None
        raise


def diff(
    expected: object,
    actual: object,
    *,
    values: bool = False,
    allow: Globs = (),
    adapter: object = None,
    whole: bool = False,
    scheme: str = "tree",
    rename: Rename = None,
    split: Split = None,
    include: Globs = None,
    exclude: Globs = None,
    cast: CastTo = None,
    variant: str | None = None,
    lenient: bool = False,
    on_device: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Diff:
    """Say what differs between two sources or manifests.

    A mismatch is not an exception here: look at `.identical`, or call `verify`.

    The options from `whole` on are those of `digest`. `cast` applies to the expected side, and
    `rename` and `split` to the actual side.

    A model of transformers, PEFT or Lightning is compared with a checkpoint by that library's own rules.
    If a side is a sharded model, every rank must make the call.

    Args:
        values: Also measure how far each changed tensor's values moved.
        allow: Findings that the report and `to_dict()` mark as accepted, each as `kind` or `kind:glob`.
        adapter: A LoRA adapter's folder, or a PEFT model. The expected side is the base with it merged in.
    """
    return _compare(expected, actual, DigestOptions.among(locals()), allow, values, adapter)


@without_our_frames
def verify(
    source: object,
    *,
    against: object,
    key: StrPath | None = None,
    allow: Globs = (),
    values: bool = False,
    adapter: object = None,
    whole: bool = False,
    scheme: str = "tree",
    rename: Rename = None,
    split: Split = None,
    include: Globs = None,
    exclude: Globs = None,
    cast: CastTo = None,
    variant: str | None = None,
    lenient: bool = False,
    on_device: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Diff:
    """Raise `MismatchError` unless `source` holds the tensors of `against`. The other options are `diff`'s.

    Args:
        source: Any source, or a running engine: `vllm://HOST:PORT`, `sglang://HOST:PORT`, or its object.
        against: A source, a manifest, a digest such as `"tree:<hex>"`, or with `key` a signature.
        key: The file of the signer's public key. No option may then narrow the check.
        allow: Findings that don't fail the check, each as `kind` or `kind:glob`.
    """
    options = DigestOptions.among(locals())
    if key is not None:
        from ._signing.verifier import verify_signed

        result: Diff = verify_signed(
            source,
            against,
            key,
            options,
            allows=bool(parse_allow(allow)),
            adapter=adapter,
            compare_live=lambda manifest: _compare(manifest, source, options, (), values, None),
        )
    elif adapter is None and (bare := bare_digest(against)):
        parse_allow(allow)  # A bare digest has no findings to allow, but a mistyped rule is still an error.
        return verify_bare(source, *bare, options)
    else:
        result = _compare(against, source, options, allow, values, adapter)
    if not passes(result):
        names = [finding.name for finding in result.findings]
        raise MismatchError(str(result), result, names=names, ranks=ranks_at_fault(result))
    return result
