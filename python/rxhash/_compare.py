"""`rxhash.diff` and `rxhash.verify`, and the table that says which comparison two sides get.

Every comparison gathers evidence, and `conclude` makes the verdict from it.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from ._base.libraries import is_engine
from ._base.parsing import Globs
from ._base.text import StrPath
from ._base.tracebacks import without_our_frames
from ._checkpoints.record import is_own_record, is_record
from ._diff.bare import bare_digest, hear_bare
from ._diff.comparison import Request
from ._diff.result import Diff
from ._diff.sources import hear_sources
from ._diff.summary import Advice
from ._diff.verdict import Allow, Evidence, conclude
from ._errors import FormatError, MismatchError, TransferError
from ._frameworks.opening import is_module
from ._hashing.options import CastTo, DigestOptions, Rename, Split
from ._hashing.workers import Progress
from ._ranks.choice import needs_ranks, team_of


def _hear_signed(expected: object, actual: object, request: Request) -> Evidence:
    from ._signing.verifier import hear_signed

    return hear_signed(expected, actual, request)


def _hear_merged(expected: object, actual: object, request: Request) -> Evidence:
    # These load NumPy, which a plain match should not wait for.
    from ._adapters.changes import require_computable
    from ._adapters.merge import NEEDS_WEIGHTS, MergeJudge
    from ._adapters.opening import open_adapter

    for kind, is_kind in (("a digest such as tree:<hex>", bare_digest), ("a running engine", is_engine)):
        if is_kind(expected) or is_kind(actual):
            raise FormatError(
                f"{NEEDS_WEIGHTS}, and {kind} does not give them. Check the merged files against the base "
                "with the adapter, and then compare it with those files."
            )
    if request.options.whole:
        raise FormatError(
            "An adapter changes only the weights, so adapter= (--adapter) does not go with whole=True (--whole). "
            "Leave out one of them."
        )
    with open_adapter(request.adapter, request.team) as adapter:
        request.team.on_rank(0, lambda: require_computable(adapter))
        is_own_base = expected is request.adapter and is_module(expected)
        if is_own_base:
            from ._adapters.live import without_adapter  # It loads torch.

            expected = request.team.together(lambda: without_adapter(request.adapter))
        return hear_sources(expected, actual, request._replace(merge=MergeJudge(adapter, is_own_base)))


def _is_log(expected: object) -> bool:
    if not isinstance(expected, str | os.PathLike) or os.path.isdir(expected):
        return False
    from ._watch.log import is_log

    return is_log(expected)


def _hear_logged(expected: Any, actual: object, request: Request) -> Evidence:
    from ._watch.placing import hear_logged

    return hear_logged(expected, actual, request)


def _hear_engine(expected: object, actual: object, request: Request) -> Evidence:
    from ._engines.check import hear_engine

    return hear_engine(expected, actual, request)


def _hear_bare(expected: object, actual: object, request: Request) -> Evidence:
    if is_engine(actual) and request.adapter is not None:
        raise FormatError(
            "A digest such as tree:<hex> does not go with adapter= (--adapter). Give the base or its manifest."
        )
    if is_engine(actual):
        from ._engines.check import manifest_of

        actual = manifest_of(actual, request.options)
    return hear_bare(expected, actual, request)


def _hear_record(expected: object, actual: object, request: Request) -> Evidence:
    from ._checkpoints.stored import hear_record

    return hear_record(expected, actual, request)


def _hear_sources(expected: object, actual: object, request: Request) -> Evidence:
    try:
        return hear_sources(expected, actual, request)
    except TransferError as error:
        if isinstance(actual, str) and re.fullmatch(r"https?://[^/]+(/v1)?/?", actual):
            raise TransferError(
                f"{error} For a running engine, write vllm://HOST:PORT or sglang://HOST:PORT."
            ) from None
        raise


_Fits = Callable[[object, object, Request], object]
_Hear = Callable[[object, object, Request], Evidence]

#: The first that fits the expected side, the actual side and the request is taken.
_COMPARISONS: tuple[tuple[_Fits, _Hear], ...] = (
    (lambda expected, actual, request: request.key is not None, _hear_signed),
    (lambda expected, actual, request: _is_log(expected), _hear_logged),
    (lambda expected, actual, request: request.adapter is not None and not is_engine(actual), _hear_merged),
    (lambda expected, actual, request: bare_digest(expected), _hear_bare),
    (lambda expected, actual, request: is_engine(expected) or is_engine(actual), _hear_engine),
    (lambda expected, actual, request: is_record(expected) or is_own_record(expected, actual), _hear_record),
    (lambda expected, actual, request: True, _hear_sources),
)


def _in_step(actual: object) -> contextlib.AbstractContextManager[None]:
    if not is_engine(actual):
        return contextlib.nullcontext()
    from ._engines.vllm import in_step

    return in_step(actual)


def _compare(expected: object, actual: object, arguments: Mapping[str, Any]) -> Diff:
    """`arguments` are the `locals()` of the public function."""
    options = DigestOptions.among(arguments)
    is_sharded = any(needs_ranks(each, options.rules) for each in (expected, actual))
    request = Request(
        options,
        Allow.parse(arguments["allow"]),
        arguments["values"],
        arguments["adapter"],
        arguments["tensors_only"],
        arguments.get("key"),
        advice=Advice.SOURCES,
        team=team_of(is_sharded or needs_ranks(arguments["adapter"])),
    )

    def first_fitting() -> int:
        return next(at for at, (fits, _) in enumerate(_COMPARISONS) if fits(expected, actual, request))

    # Ranks that see different files must still take one path, on which they then fail together.
    _, hear = _COMPARISONS[min(request.team.on_each_rank(first_fitting))]
    with _in_step(actual):
        return Diff(conclude(hear(expected, actual, request), request.allow))


def _refuse_bare_digest(side: object) -> None:
    if bare_digest(side):
        raise FormatError(
            "A digest such as tree:<hex> lists no tensors, so diff can't say what differs. Give a manifest "
            "(rxhash hash SOURCE -o FILE.json), or use verify for a yes or no."
        )


def diff(
    expected: object,
    actual: object,
    *,
    values: bool = False,
    allow: Globs = (),
    adapter: object = None,
    tensors_only: bool = False,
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

    A mismatch is not an exception here: look at `.passed`, or call `verify`.

    The options from `whole` on are those of `digest`. `cast` applies to the expected side, and
    `rename` and `split` to the actual side.

    A model of transformers, PEFT or Lightning is compared with a checkpoint by that library's own rules.
    If a side is a sharded model, every rank must make the call.

    Args:
        values: Also measure how far each changed tensor's values moved.
        allow: Findings that the report and `to_dict()` mark as accepted, each as `kind` or `kind:glob`.
        adapter: A LoRA adapter's folder, or a PEFT model. The expected side is the base with it merged in,
            or for a running engine the base with that adapter loaded beside it.
        tensors_only: Leave out the model's settings, such as its config and tokenizer, and its computed buffers.
    """
    if adapter is None:
        _refuse_bare_digest(expected)
        _refuse_bare_digest(actual)
    return _compare(expected, actual, locals())


@without_our_frames
def verify(
    source: object,
    *,
    against: object,
    key: StrPath | None = None,
    allow: Globs = (),
    values: bool = False,
    adapter: object = None,
    tensors_only: bool = False,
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
        source: Any source, or running engines: `vllm://HOST:PORT`, `sglang://HOST:PORT`, an object, or a list.
        against: A source, a manifest, a digest such as `"tree:<hex>"`, a log of `watch`, or with `key` a signature.
        key: The file of the signer's public key. No option may then narrow the check.
        allow: Findings that don't fail the check, each as `kind` or `kind:glob`.
    """
    if key is None and adapter is None:
        _refuse_bare_digest(source)
    result = _compare(against, source, locals())
    if not result.passed:
        differences = result._summary.differences
        names = list(dict.fromkeys(each.name for each in differences))
        ranks = sorted({rank for each in differences for rank in each.ranks})
        raise MismatchError(str(result), result, names=names, ranks=ranks)
    return result
