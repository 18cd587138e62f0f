"""Compares a live module with a checkpoint, by the rules of the library that loads one into the other."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from .._errors import FormatError
from .._frameworks.torch.loaders.table import Fit, RulesUnavailable, checkpoint_views, fit_of
from .._frameworks.torch.loaders.view import CheckpointView, Fault, Listing
from .._frameworks.torch.source import ModuleSource
from .._sources import walk
from .._tensor.source import Reading
from .allow import AllowRule, with_allowed
from .compare import compare
from .opening import ACTUAL, EXPECTED, TwoSides
from .revision import Reviser
from .sides import Side
from .summary import Summary
from .viewed import compare_viewed, with_faults


def _listing(side: Side, left_out: set[str]) -> Listing:
    manifest = side.manifest
    shapes = {name: side.entry(name).shape for name in side.names}
    return Listing(
        dict.fromkeys(left_out) | shapes, frozenset({*manifest.extras, *left_out}), frozenset(manifest._files)
    )


def _failures(summary: Summary) -> int:
    return len(summary.findings) - len(summary.allowed)


class ModuleCheck:
    """Tries the module as it is, and as each checkpoint that the other side may be, until one way passes.

    The other side is read once. Trying the module as it is keeps a call working whose own `rename`, `split`
    or `allow` does what the library's rules do.
    """

    def __init__(
        self,
        sides: TwoSides,
        place: int,
        values: bool,
        allow: Sequence[AllowRule],
        revise: Reviser | None = None,
    ) -> None:
        self._revise = revise
        self._sides, self._place, self._values, self._allow = sides, place, values, allow
        self._module: Any = sides.given[place]
        self._transforms = transforms = sides.digester.transforms
        # The rules need the names that the options leave out too, or the module would seem to have more.
        noting, left_out = copy.copy(transforms), set[str]()
        noting.left_out = left_out
        (self._other,) = sides.read(ACTUAL if place == EXPECTED else EXPECTED, noting)
        self._listing = _listing(self._other, left_out)
        self._reshapes = place == ACTUAL and bool(transforms.rename or transforms.split)
        self._notes: tuple[str, ...] = ()
        #: What is wrong with the module under whichever names it is compared.
        self._faults: Sequence[Fault] = ()

    def _views(self) -> list[CheckpointView]:
        def find() -> list[CheckpointView]:
            try:
                return checkpoint_views(self._module, self._listing)
            except RulesUnavailable as error:
                self._notes = (str(error),)
                return []

        views = self._sides.together(find)
        counts = self._sides.on_each_rank(lambda: len(views))
        return views if len(set(counts)) == 1 else []

    def _ways(self) -> Iterator[CheckpointView | None]:
        """None stands for the module as it is. The likeliest way comes first, since each costs a digest."""
        fits = self._sides.on_each_rank(lambda: fit_of(self._module, self._listing))
        if set(fits) == {Fit.AS_IT_IS}:
            yield None
            yield from (view for view in self._views() if not self._is_plain(view))
            return
        views = self._views()
        # With several adapters, the caller's own patterns may pick one that is not in use.
        self._faults = [each for view in views[:1] for each in view.faults if each.name != "active_adapters"]
        if views and self._is_plain(views[0]):
            yield views[0]
        elif self._reshapes or not views:
            yield from (None, *views)
        else:
            yield from views
            if self._allow or self._transforms.filters or Fit.BY_RULES not in fits:
                yield None

    def _is_plain(self, view: CheckpointView) -> bool:
        return all(self._sides.on_each_rank(lambda: view.is_plain))

    def _try(self, view: CheckpointView | None) -> Summary:
        sides, transforms = self._sides, copy.copy(self._transforms)
        transforms.matched = set(transforms.matched)
        source = ModuleSource(self._module, Reading(walk), view) if view else None
        (module,) = sides.read(self._place, transforms, source)
        transforms.check_matched()
        pair = (module, self._other) if self._place == EXPECTED else (self._other, module)
        sides.paired([pair[0]], [pair[1]])

        def judge() -> Summary:
            if view is None:
                summary = with_faults(compare(*pair, self._values, self._revise), self._faults, self._place)
            else:
                summary = compare_viewed(pair, self._place, view, transforms, self._values, self._revise)
            return with_allowed(summary, self._allow)

        return max(sides.on_each_rank(judge), key=_failures)

    def run(self) -> Summary:
        outcomes: list[Summary | FormatError] = []
        for view in self._ways():
            try:
                outcomes.append(summary := self._try(view))
            except FormatError as error:
                outcomes.append(error)
                continue
            if summary.passes:
                break
        results = [each for each in outcomes if isinstance(each, Summary)]
        passing = [each for each in results if each.passes]
        # A pattern may name what only one of the ways has, so its error says nothing about the others.
        has_patterns = self._reshapes or self._transforms.filters
        if isinstance(outcomes[0], FormatError) and not (passing or (results and has_patterns)):
            raise outcomes[0]
        best = min(passing or results, key=_failures)
        return dataclasses.replace(best, notes=(*best.notes, *self._notes))
