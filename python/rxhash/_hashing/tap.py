"""`rxhash.tap`, which digests tensors on their way from a sender to a receiver."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from .._base.parsing import Globs
from .._errors import StateError, WrongTypeError
from .._frameworks.iterables import IterableSource
from .._manifest import Manifest
from .digester import Digester, Tally
from .options import CastTo, DigestOptions, Rename, Split
from .workers import Progress

Item = TypeVar("Item")


class Tap(Generic[Item]):
    """An iterator over the items that `tap` was given."""

    def __init__(self, items: Iterator[Item], digester: Digester) -> None:
        self._manifest: Manifest | None = None
        self._passing = self._pass_on(items, digester)

    def _pass_on(self, items: Iterator[Item], digester: Digester) -> Iterator[Item]:
        source = IterableSource(())
        tally = Tally(digester, source)
        in_bulk = not (digester.options.rules.record() or digester.workers.progress)
        for item in items:
            for group in source.take(item, in_bulk):
                tally.add(*digester.hashed(digester.announce(group)))
                del group
            yield item
            del item  # The sender may need this memory for its next tensor.
        tally.add(*digester.hashed(digester.announce(source.take_rest())))
        manifest = tally.finish().manifest
        digester.transforms.check_matched()
        digester.require_tensors(manifest, source.label)
        self._manifest = manifest

    def __iter__(self) -> Tap[Item]:
        return self

    def __next__(self) -> Item:
        return next(self._passing)

    @property
    def manifest(self) -> Manifest:
        """The digests of all that has passed. A part of it never has any, since it could pass for the whole."""
        if self._manifest is None:
            raise StateError(
                "The tap has no manifest, because it has not been iterated to its end, or an error ended it. "
                "Take every item first."
            )
        return self._manifest


def tap(
    named_tensors: Iterable[Item],
    *,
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
) -> Tap[Item]:
    """Yield each `(name, tensor)` as it is, and digest it on the way. Afterwards, `.manifest` has the digests.

    A tensor is read before it is yielded, so the sender and the receiver may both reuse its memory. The
    options are those of `digest`, and they shape only the manifest.
    """
    options = DigestOptions.among(locals())
    if (
        isinstance(named_tensors, str)
        or hasattr(named_tensors, "keys")
        or not isinstance(named_tensors, Iterable)
    ):
        raise WrongTypeError(
            f"tap takes an iterable of (name, tensor), and not a {type(named_tensors).__name__}. "
            "Pass a mapping's .items(), or a module's .named_parameters()."
        )
    return Tap(iter(named_tensors), Digester(options))
