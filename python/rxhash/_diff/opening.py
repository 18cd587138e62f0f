"""Opens and digests the two sides of a comparison, under one scheme and one set of options."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator

from .._errors import FormatError
from .._frameworks.opening import is_module
from .._hashing.digester import Digester
from .._hashing.transforms import Transforms
from .._manifest import Recorded, by_rank, has_values, stateless_optimizers
from .._tensor.source import Source
from .sides import Side


def _sides(source: Source, digester: Digester, transforms: Transforms) -> list[Side]:
    own = copy.copy(digester)
    own.transforms = transforms
    parts = list(map(Recorded, by_rank(source.manifest))) if isinstance(source, Recorded) else [source]
    return [Side(part, own.read(part), digester.workers) for part in parts]


@contextlib.contextmanager
def side_pairs(expected: object, actual: object, digester: Digester) -> Iterator[list[tuple[Side, Side]]]:
    """One pair, or one for each rank if a side is a weight checker's reply for ranks that differ."""
    with contextlib.ExitStack() as sources:
        # A manifest sets the scheme, and the scheme decides which tensors a module has.
        early = [
            None if is_module(given) else sources.enter_context(digester.open(given, is_expected))
            for given, is_expected in ((expected, True), (actual, False))
        ]
        digester.scheme = next(
            (each.manifest.scheme for each in early if isinstance(each, Recorded)), digester.scheme
        )
        ours, theirs = (
            _sides(opened or sources.enter_context(digester.open(given)), digester, transforms)
            for opened, given, transforms in zip(
                early, (expected, actual), digester.transforms.sides(), strict=True
            )
        )
        digester.transforms.check_matched()
        yield _paired(ours, theirs, digester)


def _paired(ours: list[Side], theirs: list[Side], digester: Digester) -> list[tuple[Side, Side]]:
    if len(ours) != len(theirs) and min(len(ours), len(theirs)) > 1:
        raise FormatError(
            f"One side has {len(ours)} ranks and the other {len(theirs)}, so their shards can't be paired. "
            "Compare servers of one parallel layout."
        )
    count = max(len(ours), len(theirs))
    pairs = [(ours[rank % len(ours)], theirs[rank % len(theirs)]) for rank in range(count)]
    for pair in pairs:
        for side, other in (pair, pair[::-1]):
            # An optimizer that was never restored is a difference to report, and no mistake of the caller's.
            if not (stateless_optimizers(side.manifest) and has_values(other.manifest)):
                digester.require_values(side.manifest, side.source.label)
    return pairs
