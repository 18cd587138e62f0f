"""`rxhash.diff` and `rxhash.verify`, which open two sides, compare them and return a `Diff`."""

from __future__ import annotations

from .._base.globs import Globs
from .._errors import FormatError, MismatchError
from .._frameworks.opening import is_module
from .._hashing.digester import Digester
from .._hashing.options import CastTo, DigestOptions, Rename, Split
from .._hashing.workers import Progress
from .allow import parse_allow, with_allowed
from .bare import bare_digest, verify_bare
from .compare import compare, over_ranks
from .opening import ACTUAL, EXPECTED, TwoSides
from .optimizers import with_parameter_names
from .result import Diff, passes


def _compare(expected: object, actual: object, options: DigestOptions, allow: Globs, values: bool) -> Diff:
    rules = parse_allow(allow)
    if bare_digest(expected) or bare_digest(actual):
        raise FormatError("A bare digest lists no tensors to compare. Pass a manifest, or use verify.")
    with TwoSides(expected, actual, digester := Digester(options)) as sides:
        sides.open()
        # A strict digest and a whole one are of the module as it is, by their definitions.
        follows_rules = digester.scheme != "strict" and not digester.transforms.whole
        if is_module(expected) != is_module(actual) and follows_rules:
            from .loaded import ModuleCheck  # It loads torch.

            return Diff(ModuleCheck(sides, EXPECTED if is_module(expected) else ACTUAL, values, rules).run())
        ours, theirs = (sides.read(side, digester.transforms) for side in (EXPECTED, ACTUAL))
        digester.transforms.check_matched()
        summary = over_ranks([compare(*pair, values) for pair in sides.paired(ours, theirs)])
    return Diff(with_allowed(with_parameter_names(summary, sides.given), rules))


def diff(
    expected: object,
    actual: object,
    *,
    values: bool = False,
    allow: Globs = (),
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
    """
    return _compare(expected, actual, DigestOptions.among(locals()), allow, values)


def verify(
    source: object,
    *,
    against: object,
    allow: Globs = (),
    values: bool = False,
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
        against: A source, a manifest, or a digest such as `"tree:<hex>"`.
        allow: Findings that don't fail the check, each as `kind` or `kind:glob`.
    """
    options = DigestOptions.among(locals())
    if bare := bare_digest(against):
        parse_allow(allow)  # A bare digest has no findings to allow, but a mistyped rule is still an error.
        return verify_bare(source, *bare, options)
    result = _compare(against, source, options, allow, values)
    if not passes(result):
        raise MismatchError(str(result), result, names=[finding.name for finding in result.findings])
    return result
