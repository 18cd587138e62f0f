"""Checks that every rank holds the same model."""

from __future__ import annotations

from typing import Any

from .._digest import Job
from .._manifest import Manifest
from .._plain import json_digest
from .._sources.torch_modules import has_dtensors
from ._call import Call
from ._layout import require_agreement
from ._team import Team


def check(team: Team, model: Any, options: dict[str, Any]) -> Manifest:
    found: list[Manifest] = []
    contents: dict[str, Any] = {}

    def summary() -> str | None:
        if has_dtensors(model):
            return None
        found.append(manifest := Job(**options).digest(model))
        contents.update(
            {name: row[1:] for name, row in (*manifest.tensors.items(), *manifest.buffers.items())}
        )
        contents.update({alias: contents[name] for alias, name in manifest.aliases.items()} | manifest.extras)
        return json_digest(contents)

    summaries = team.gather(summary)
    if None in summaries:  # The replicas of a sharded model are among its shards.
        return Call(team, model, None, options).run()
    if len(set(summaries)) > 1:
        everyone = team.gather(lambda: contents)
        names = {name for each in everyone for name in each}
        claims = [
            (name, {rank: each.get(name, "absent") for rank, each in enumerate(everyone)}) for name in names
        ]
        require_agreement(list(claims), team.global_ranks)
    return found[0]
