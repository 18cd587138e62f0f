"""Opens two sources or manifests, and compares them."""

from __future__ import annotations

from collections.abc import Sequence

from .._frameworks.opening import is_module
from .._hashing.digester import Digester
from .._hashing.options import DigestOptions
from .allow import AllowRule, with_allowed
from .compare import compare, over_ranks
from .opening import ACTUAL, EXPECTED, TwoSides
from .optimizers import with_parameter_names
from .result import Diff
from .revision import Reviser


def compare_sources(
    expected: object,
    actual: object,
    options: DigestOptions,
    rules: Sequence[AllowRule] = (),
    values: bool = False,
    revise: Reviser | None = None,
) -> Diff:
    with TwoSides(expected, actual, digester := Digester(options)) as sides:
        sides.open()
        # A strict digest and a whole one are of the module as it is, by their definitions.
        follows_rules = digester.scheme != "strict" and not digester.transforms.whole
        if is_module(expected) != is_module(actual) and follows_rules:
            from .loaded import ModuleCheck  # It loads torch.

            place = EXPECTED if is_module(expected) else ACTUAL
            return Diff(ModuleCheck(sides, place, values, rules, revise).run())
        ours, theirs = (sides.read(side, digester.transforms) for side in (EXPECTED, ACTUAL))
        digester.transforms.check_matched()
        summary = over_ranks([compare(*pair, values, revise) for pair in sides.paired(ours, theirs)])
    return Diff(with_allowed(with_parameter_names(summary, sides.given), rules))
