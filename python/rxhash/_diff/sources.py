"""Opens two sources or manifests, and compares them."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from .._errors import FormatError
from .._frameworks.opening import is_module
from .._hashing.digester import Digester
from .._hashing.options import DigestOptions
from .allow import AllowRule, with_allowed
from .compare import compare, over_ranks
from .conversion import compare_converted, gguf_place, with_whole_advice
from .opening import ACTUAL, EXPECTED, TwoSides
from .optimizers import with_parameter_names
from .result import Diff
from .revision import Reviser
from .sides import Side


def _read(sides: TwoSides, side: int) -> tuple[list[Side], set[str]]:
    """The side, and the names that `include` and `exclude` left out of it."""
    noting, left_out = copy.copy(sides.digester.transforms), set[str]()
    noting.left_out = left_out
    return sides.read(side, noting), left_out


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
        if is_module(expected) != is_module(actual) and follows_rules and not sides.has_gguf:
            from .loaded import ModuleCheck  # It loads torch.

            place = EXPECTED if is_module(expected) else ACTUAL
            return Diff(ModuleCheck(sides, place, values, rules, revise).run())
        (ours, our_rest), (theirs, their_rest) = (_read(sides, side) for side in (EXPECTED, ACTUAL))
        digester.transforms.check_matched()
        pair = ours[0], theirs[0]
        # A whole comparison asks for the same files and values, which a conversion never has.
        if not digester.transforms.whole and (at := gguf_place(pair, (our_rest, their_rest))) is not None:
            if revise:
                raise FormatError(
                    "A merge and a GGUF conversion are checked one at a time. Check the merged model with the "
                    "adapter, and then the GGUF file against that model."
                )
            return Diff(with_allowed(compare_converted(sides, pair, at, values), rules))
        summary = over_ranks([compare(*each, values, revise) for each in sides.paired(ours, theirs)])
        if digester.transforms.whole:
            summary = with_whole_advice(summary, pair)
    return Diff(with_allowed(with_parameter_names(summary, sides.given), rules))
