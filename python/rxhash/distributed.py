"""One digest of a model that is spread over ranks, with no gather. Every rank must make the same call."""

from __future__ import annotations

from collections.abc import Mapping

from ._errors import require

require("torch", "torch", "rxhash.distributed")

from torch.distributed import ProcessGroup

from ._base.parsing import Globs
from ._base.tracebacks import without_our_frames
from ._hashing.options import CastTo, DigestOptions, Rename, Split
from ._hashing.workers import Progress
from ._manifest import Manifest
from ._ranks.collectives import Ranks
from ._ranks.digest import check, digest_on_all_ranks

__all__ = ["check_replicas", "digest"]

del require


def digest(
    source: object,
    *,
    group: ProcessGroup | None = None,
    shards: Mapping[str, int | None] | None = None,
    whole: bool = False,
    as_saved: bool = False,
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
) -> Manifest:
    """The manifest of the whole model, on every rank. An error on one rank is raised on all.

    Raises `MismatchError` if ranks that should hold equal tensors or shards do not.

    Args:
        source: This rank's module or mapping, of DTensors or plain tensors. Or the path or URL of a
            checkpoint that all ranks can read, whose bytes they share out.
        shards: For plain tensors that are shards: a glob, on the names after `split`, to the axis on
            which they join in rank order. Other plain tensors count as replicas.
        whole: Cover buffers and plain values too. Ranks that have the same name must have the same value, so
            put what is each rank's own, such as its random state, under a key that has the rank in it.

    The options from `whole` on are those of `rxhash.digest`.
    """
    options = DigestOptions.among(locals())
    return digest_on_all_ranks(Ranks(group), source, shards, options)


@without_our_frames
def check_replicas(
    model: object,
    *,
    group: ProcessGroup | None = None,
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
) -> Manifest:
    """Raise `MismatchError` unless all ranks hold the same model, and otherwise return its manifest.

    The error's `names` are the tensors that differ, and its `ranks` those that differ from the majority.
    In a sharded model, it compares the shards that several ranks hold. If there are none, it raises `FormatError`.
    """
    return check(Ranks(group), model, DigestOptions.among(locals()))
