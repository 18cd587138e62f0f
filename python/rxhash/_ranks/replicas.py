"""Checks that every rank holds the same model."""

from __future__ import annotations

from collections.abc import Hashable

from .._base.json_digest import json_digest
from .._base.text import listed
from .._errors import FormatError, warn
from .._frameworks.torch.source import has_dtensors
from .._hashing.digester import Digester
from .._hashing.options import DigestOptions
from .._manifest import Manifest
from .collectives import Ranks
from .digest import digest_on_all_ranks
from .layout import require_agreement


def _unread(manifest: Manifest) -> list[str]:
    return [name for name, digest in manifest.extras.items() if digest is None]


def _passed(manifest: Manifest, unread: set[str]) -> Manifest:
    """Refuse a check of nothing, and warn of what went unread. All ranks raise or warn alike."""
    if not any(tensor.nbytes for tensor in manifest.tensors.values()):
        raise FormatError(
            "Every tensor of the model is empty, and a check of nothing never passes. Load or gather its "
            "weights first."
        )
    if unread:
        warn(f"check_replicas has no digest of {listed(sorted(unread), 8)}, so the ranks may differ there.")
    return manifest


def check(ranks: Ranks, model: object, options: DigestOptions) -> Manifest:
    """Compare one digest from each rank, and send the digest of every tensor only if those differ."""
    found: list[Manifest] = []
    contents: dict[str, Hashable] = {}

    def summary() -> tuple[str, list[str]] | None:
        if has_dtensors(model):
            return None
        found.append(manifest := Digester(options).digest(model))
        contents.update(
            {name: row[1:] for name, row in (*manifest.tensors.items(), *manifest.buffers.items())}
        )
        contents.update({alias: contents[name] for alias, name in manifest.aliases.items()})
        contents.update({name: digest for name, digest in manifest.extras.items() if digest})
        return json_digest(contents), _unread(manifest)

    summaries = [each for each in ranks.gather(summary) if each]
    if len(summaries) < ranks.size:  # The replicas of a sharded model are among its shards.
        manifest = digest_on_all_ranks(ranks, model, None, options)
        return _passed(manifest, set(_unread(manifest)))
    if len({digest for digest, _ in summaries}) > 1:
        everyone = ranks.gather(lambda: contents)
        names = {name for each in everyone for name in each}
        claims = [
            (name, {rank: each.get(name, "absent") for rank, each in enumerate(everyone)}) for name in names
        ]
        require_agreement(claims, ranks.global_ranks)
    return _passed(found[0], {name for _, unread in summaries for name in unread})
