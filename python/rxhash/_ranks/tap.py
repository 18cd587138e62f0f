"""`rxhash.tap`, which digests tensors on their way from a sender to a receiver."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from .. import _native
from .._base.parsing import Globs
from .._errors import FormatError, StateError, WrongTypeError
from .._frameworks.iterables import IterableSource, pairs_in
from .._hashing.digester import Digester, Tally
from .._hashing.options import CastTo, DigestOptions, Rename, Split
from .._hashing.workers import Progress
from .._manifest import Manifest
from .._tensor.source import Bulk, Group, Source
from .choice import has_process_group

Item = TypeVar("Item")


def _is_shard(item: object) -> bool:
    from .._frameworks.torch.stacks.table import is_shard

    return any(
        is_shard(each[-1] if isinstance(each, tuple | list) and each else each) for each in pairs_in(item)
    )


class _ShardStream:
    """The rest of a stream, from its first shard on. All ranks digest each item together."""

    def __init__(self, source: IterableSource, digester: Digester, tally: Tally) -> None:
        from .collectives import Ranks

        self._ranks = Ranks(None)
        self._source = source
        self._digester = digester
        self._tally = tally

    def _take(self, items: Iterator[Item]) -> tuple[tuple[list[Item], list[Group]], object]:
        """The next item if there is one, the groups to hash before it is passed on, and what to agree on."""
        from .opening import with_shards

        taken = list(itertools.islice(items, 1))
        found = self._source.take(taken[0], Bulk.NONE) if taken else self._source.take_rest()
        groups = [
            self._digester.transforms.apply(each.with_tensors(with_shards(each.tensors))) for each in found
        ]
        names = [[tensor.name for tensor in group.tensors] for group in groups]
        return (taken, groups), (bool(taken), names)

    def _hash(self, group: Group) -> None:
        from .digest import digest_opened

        scheme = self._digester.scheme
        rows: Iterable[_native.Row] = ()
        if group.tensors:
            plain = Digester(DigestOptions(scheme=scheme), self._digester.workers)
            source = Source(self._source.label, Group(group.tensors, aliases={}))
            rows = digest_opened(self._ranks, plain, source, is_stored=False).manifest.tensors.values()
        table = _native.Table(scheme, list(rows))
        self._tally.add(group, lambda: table)

    def pass_on(self, items: Iterator[Item]) -> Iterator[Item]:
        while True:
            kept, names = self._ranks.keep_and_gather(lambda: self._take(items))
            taken, groups = kept
            if any(each != names[0] for each in names):
                raise FormatError("The ranks' streams of shards differ. Yield the same names, in one order.")
            for group in groups:
                self._hash(group)
            if not taken:
                return
            groups.clear()
            group = Group()  # The sender may need that memory for its next tensor.
            yield taken.pop()

    def check_agreement(self, manifest: Manifest) -> None:
        """Each rank has digested the tensors before the first shard by itself."""
        from .model import require_agreement

        if len(set(self._ranks.gather(lambda: manifest.digest))) > 1:
            everyone = self._ranks.gather(lambda: dict(manifest.tensors))
            claims = []
            for name in sorted(set(itertools.chain(*everyone))):
                claims.append((name, {rank: each.get(name) for rank, each in enumerate(everyone)}))
            require_agreement(claims, self._ranks.global_ranks)


class Tap(Generic[Item]):
    """An iterator over the items that `tap` was given."""

    def __init__(self, items: Iterator[Item], digester: Digester) -> None:
        self._manifest: Manifest | None = None
        self._passing = self._pass_on(items, digester)

    def _pass_on(self, items: Iterator[Item], digester: Digester) -> Iterator[Item]:
        source = IterableSource((), digester.options.on_device)
        tally = Tally(digester, source)
        bulk = digester.bulk
        may_have_shards = has_process_group()
        first_shard = []
        for item in items:
            if may_have_shards and _is_shard(item):
                first_shard.append(item)
                del item
                break
            for group in source.take(item, bulk):
                tally.add(*digester.hashed(digester.announce(group)))
                del group
            yield item
            del item  # The sender may need this memory for its next tensor.
        for group in source.take_rest():
            tally.add(*digester.hashed(digester.announce(group)))
        group = Group()
        shards = _ShardStream(source, digester, tally) if first_shard else None
        if shards:
            yield from shards.pass_on(itertools.chain(first_shard, items))
        manifest = tally.finish().manifest
        if shards:
            shards.check_agreement(manifest)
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
    """Yield each `(name, tensor)`, or each bucket of them, as it is, and digest it on the way.

    Afterwards, `.manifest` has the digests. A tensor is read before it is yielded, so the sender and the receiver
    may both reuse its memory. The options are those of `digest`, and they shape only the manifest. If the tensors
    are shards, every rank must iterate, and gets the manifest of the whole tensors.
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
