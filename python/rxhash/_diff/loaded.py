"""Compares a live module with a checkpoint, by the rules of the library that loads one into the other.

The module is seen as that checkpoint, with the allowances that its loader makes and no others.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .. import _native
from .._base.dtypes import BITS
from .._base.side_file import SideFile
from .._errors import FormatError
from .._formats.side_files import header_texts
from .._frameworks.torch.framework import ModuleSource
from .._frameworks.torch.loaders.table import Fit, RulesUnavailable, checkpoint_views, fit_of
from .._frameworks.torch.loaders.view import CheckpointView, Fault, Listing
from .._sources import walk
from .._tensor.source import Reading
from .._tensor.views import before_cast, cast_to
from .comparison import Comparison, Request
from .findings import Difference, Unchecked, Weight
from .judges import hear
from .opening import ACTUAL, EXPECTED, TwoSides
from .sides import Side
from .verdict import Evidence, Outcome, Sort, conclude

_CONFIG = "adapter_config.json"


def is_exactly_widened(name: str, module: Side, checkpoint: Side) -> bool:
    """Whether the module's float32 tensor has exactly the values that the checkpoint stores."""
    if name not in module.names or name not in checkpoint.names:
        return False
    live, saved = module.tensor(name), checkpoint.tensor(name)
    stored = saved.data and before_cast(saved.data)  # The loader did not apply the caller's cast to it.
    dtype = (stored or saved.entry).dtype
    live_data = live.data and before_cast(live.data)
    if (live_data or live.entry).dtype != "F32" or live.entry.shape != saved.entry.shape:
        return False
    if dtype not in _native.FLOATS or BITS[dtype] > 32:
        return False
    digest = live.entry.digest if live_data in (None, live.data) else module.digest_as(live_data, name)
    if stored:
        return checkpoint.digest_as(stored if dtype == "F32" else cast_to(stored, "F32"), name) == digest
    # A manifest that was made with a cast has lost the low bits that the module should have.
    if not live_data or dtype == "F32" or "cast" in checkpoint.manifest.options:
        return False
    # Narrowing must lose nothing, or it could hide a change in the low bits.
    narrowed = cast_to(live_data, dtype)
    return (
        module.digest_as(narrowed, name) == saved.entry.digest
        and module.digest_as(cast_to(narrowed, "F32"), name) == digest
    )


def listing_of(side: Side) -> Listing:
    """The rules need the names that the options leave out too, or the module would seem to have more."""
    manifest = side.manifest
    shapes = {name: side.entry(name).shape for name in side.names}
    values = frozenset({*manifest.extras, *side.left_out})
    config = manifest._files.get("config.json", SideFile())
    named = config.content.get("architectures") if isinstance(config.content, dict) else None
    dtypes = {row.dtype for row in manifest.tensors.values()}
    return Listing(
        dict.fromkeys(side.left_out) | shapes,
        values,
        frozenset(manifest._files),
        config.data,
        str(named[0]) if named and isinstance(named, list) else "",
        {key: text for key, text in header_texts(side.source.headers).items() if isinstance(text, str)},
        torch.bfloat16 if "BF16" in dtypes else torch.float16 if "F16" in dtypes else None,
    )


class _Attempt(NamedTuple):
    """The module, compared in one way."""

    evidence: Evidence
    passes: bool
    failures: int


class ModuleCheck:
    """Tries the module as it is, and as each checkpoint that the other side may be, until one way passes.

    The other side is read once. Trying the module as it is keeps a call working whose own `rename`, `split`
    or `allow` does what the library's rules do. `place` says which side the module is.
    """

    def __init__(self, sides: TwoSides, place: int, request: Request) -> None:
        self._sides = sides
        self._place = place
        self._request = request
        self._rules = request.options.rules
        self._module: Any = sides.given[place]
        (self._other,) = sides.read(ACTUAL if place == EXPECTED else EXPECTED)
        self._listing = listing_of(self._other)
        self._reshapes = place == ACTUAL and bool(self._rules.rename or self._rules.split)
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

        views = self._sides.team.together(find)
        counts = self._sides.team.on_each_rank(lambda: len(views))
        return views if len(set(counts)) == 1 else []

    def _ways(self) -> Iterator[CheckpointView | None]:
        """None stands for the module as it is. The likeliest way comes first, since each costs a digest."""
        fits = self._sides.team.on_each_rank(lambda: fit_of(self._module, self._listing))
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
            if self._request.allow.rules or self._rules.filters or Fit.BY_RULES not in fits:
                yield None

    def _is_plain(self, view: CheckpointView) -> bool:
        return all(self._sides.team.on_each_rank(lambda: view.is_plain))

    def _in_order(self, module: Side, checkpoint: Side) -> tuple[Side, Side]:
        return (module, checkpoint) if self._place == EXPECTED else (checkpoint, module)

    def _of_faults(self, faults: Sequence[Fault], outside: Sequence[Unchecked] = ()) -> Outcome:
        turned = {"missing": "unexpected"} if self._place == EXPECTED else {}
        differences = [Difference(turned.get(kind, kind), name, note=note) for kind, name, note in faults]
        return Outcome(Sort.TENSOR, differences=differences, outside=outside)

    def _hear_as_it_is(self, module: Side) -> Evidence:
        comparison = Comparison(*self._in_order(module, self._other), self._request)
        return hear(comparison, [lambda _: [self._of_faults(self._faults)]])

    def _hear_viewed(self, module: Side, view: CheckpointView) -> Evidence:
        """The module has been digested through `view`."""
        loaded = self._other.rebuilt(view.ignored, view.ties)
        if view.adapter_config is not None:
            config = SideFile(name=_CONFIG, data=json.dumps(view.adapter_config).encode())
            module = module.rebuilt(files={_CONFIG: config})

        def is_kept_wide(name: str) -> bool:
            if name not in module.names or name not in loaded.names:
                return False
            return module.entry(name).dtype != loaded.entry(name).dtype and view.is_kept_wide(name)

        def judge_by_the_loader(comparison: Comparison) -> Iterator[Outcome]:
            passed_over = [
                Unchecked(name, Weight.SUSPECT, reason)
                for name, reason in (view.ignored | view.left_out).items()
                if self._rules.includes(name) and not self._rules.excludes(name)
            ]
            yield self._of_faults(view.faults, passed_over)
            pairs = [pair for pair in comparison.waiting_pairs() if pair.name == pair.other]
            wide = [pair for pair in pairs if is_kept_wide(pair.name)]
            yield comparison.of_pairs(
                [pair for pair in wide if is_exactly_widened(pair.name, module, loaded)]
            )

        def is_float32_by_the_loader(name: str) -> bool:
            return is_kept_wide(name) and module.entry(name).dtype == "F32"

        comparison = Comparison(*self._in_order(module, loaded), self._request, is_float32_by_the_loader)
        evidence = hear(comparison, [judge_by_the_loader])
        expected, actual = self._in_order(module, self._other)
        context = evidence.context._replace(
            expected=str(expected.manifest), actual=str(actual.manifest), followed=view.description
        )
        return evidence._replace(context=context)

    def _try(self, view: CheckpointView | None) -> _Attempt:
        sides = self._sides
        source = ModuleSource(self._module, Reading(walk), view) if view else None
        (module,) = sides.read(self._place, source)
        sides.check_matched(module, self._other)
        expected, actual = self._in_order(module, self._other)
        sides.paired([expected], [actual])

        def hear_module() -> Evidence:
            return self._hear_viewed(module, view) if view else self._hear_as_it_is(module)

        seen = (view.faults, view.adapter_config, view.ties, view.left_out) if view else self._faults
        evidence = sides.heard(hear_module, (module, self._other), self._request.allow, seen)
        summary = conclude(evidence, self._request.allow)
        return _Attempt(evidence, summary.passes, len(summary.failing))

    def run(self) -> Evidence:
        attempts: list[_Attempt] = []
        first_error = None
        for number, view in enumerate(self._ways()):
            try:
                attempts.append(self._try(view))
            except FormatError as error:
                if number == 0:
                    first_error = error
                continue
            if attempts[-1].passes:
                break
        passing = [each for each in attempts if each.passes]
        # A pattern may name what only one of the ways has, so its error says nothing about the others.
        has_patterns = self._reshapes or self._rules.filters
        if first_error and not (passing or (attempts and has_patterns)):
            raise first_error
        evidence = min(passing or attempts, key=lambda each: each.failures).evidence
        notes = (*evidence.context.notes, *max(self._sides.team.on_each_rank(lambda: self._notes)))
        return evidence._replace(context=evidence.context._replace(notes=notes))
