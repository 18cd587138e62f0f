"""Digests the two sides of a comparison under one scheme and one set of options."""

from __future__ import annotations

from typing import Any

from .._digest import reading_for, require_tensors, run
from .._manifest import Manifest
from .._options import Globs, Options
from .._sources import open_source
from .._work import Progress, Work


class Settings:
    def __init__(
        self,
        *,
        scheme: str = "tree",
        include: Globs = None,
        exclude: Globs = None,
        variant: str | None = None,
        lenient: bool = False,
        threads: int | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.scheme, self.variant, self.lenient = scheme, variant, lenient
        self.options, self.work = Options(include, exclude), Work(threads, progress)

    def digest_actual(self, source: Any, scheme: str) -> Manifest:
        opened = open_source(source, reading_for(scheme, self.variant, self.lenient))
        manifest = run(opened, scheme, self.options, self.work)
        self.options.check_matched()
        require_tensors(manifest, "the source", self.options)
        return manifest

    def digest_both(self, expected: Any, actual: Any) -> tuple[Manifest, Manifest]:
        reading = reading_for(self.scheme, self.variant, self.lenient)
        sides = [open_source(side, reading) for side in (expected, actual)]
        scheme = next((side.scheme for side in sides if isinstance(side, Manifest)), self.scheme)
        manifests = [run(side, scheme, self.options, self.work) for side in sides]
        self.options.check_matched()
        for manifest, label in zip(manifests, ("the expected side", "the actual side"), strict=True):
            require_tensors(manifest, label, self.options)
        return manifests[0], manifests[1]
