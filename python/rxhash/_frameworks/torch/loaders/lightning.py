"""Sees a module as a checkpoint of Lightning's holds it: under `state_dict`, beside the trainer's state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .view import CheckpointView, Listing

_PREFIX = "state_dict."


def wrote(listing: Listing) -> bool:
    return "pytorch-lightning_version" in listing.values


def view(live: Mapping[str, Any], listing: Listing) -> CheckpointView:
    names = [*listing.shapes, *listing.values]
    # The checkpoint has the names that torch.compile adds, which a module's own entries leave out.
    saved_as = {name.replace("._orig_mod.", "."): name for name in names}
    return CheckpointView(
        "as Lightning saves a module",
        {saved_as.get(_PREFIX + name, _PREFIX + name): value for name, value in live.items()},
        ignored={name: "it is the trainer's state" for name in names if not name.startswith(_PREFIX)},
    )
