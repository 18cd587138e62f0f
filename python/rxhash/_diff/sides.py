"""Digests the two sides of a comparison under one scheme and one set of options."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from .._digest import Digested, Job
from .._manifest import Manifest, TensorDigest
from .._sources import is_module
from .._sources.base import Source, Tensor


class Side:
    """A manifest, and its tensors' bytes where those are still at hand."""

    def __init__(self, job: Job, source: Source | Manifest, digested: Digested) -> None:
        self.job, self.source, self.manifest, self._digested = job, source, digested.manifest, digested

    @cached_property
    def data(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self._digested.tensors()}

    def row(self, name: str) -> TensorDigest | None:
        """The tensor that has this name or alias."""
        return self.manifest.tensors.get(self.manifest.aliases.get(name, name))


def digest_both(expected: Any, actual: Any, job: Job) -> tuple[Side, Side]:
    # A manifest sets the scheme, and the scheme decides which tensors a module has.
    early = [None if is_module(side) else job.open(side) for side in (expected, actual)]
    job.scheme = next((side.scheme for side in early if isinstance(side, Manifest)), job.scheme)
    sources = [opened or job.open(side) for opened, side in zip(early, (expected, actual), strict=True)]
    sides = [Side(job, source, job.run(source)) for source in sources]
    job.options.check_matched()
    for side in sides:
        job.require_tensors(side.manifest, side.source)
    return sides[0], sides[1]
