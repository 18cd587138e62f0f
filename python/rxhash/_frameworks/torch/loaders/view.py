"""What a library's file gives: the module under the names and in the layout of one checkpoint."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Listing(NamedTuple):
    """What is known of the checkpoint that a module is compared with."""

    #: The shape of each tensor, under each of its names. It is None for one that the options leave out.
    shapes: Mapping[str, tuple[int, ...] | None]
    #: The names of its plain values.
    values: frozenset[str] = frozenset()
    #: The names of the other files of its folder.
    files: frozenset[str] = frozenset()


class Fault(NamedTuple):
    """A difference that the tensors don't show, as a finding's kind, name and detail."""

    kind: str
    name: str
    detail: str


def _never(name: str) -> bool:
    return False


@dataclasses.dataclass
class CheckpointView:
    """Every live tensor is in `entries` or in `left_out`, so that none is passed over."""

    #: How the report says which rules were followed.
    description: str
    #: By the checkpoint's names: the module's own values, views of them, or rxhash's own tensors.
    entries: dict[str, Any]
    #: Whether the checkpoint holds a tied tensor once. Otherwise each name has a copy.
    keeps_ties: bool = True
    #: The module's names that no such checkpoint holds, each with the reason.
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    #: The checkpoint's names that the loader does not put into the module, each with the reason.
    ignored: dict[str, str] = dataclasses.field(default_factory=dict)
    #: Names in `entries` that the loader ties to a tensor of the checkpoint, with that tensor's name.
    ties: dict[str, str] = dataclasses.field(default_factory=dict)
    #: Whether the loader keeps this entry in float32, whatever dtype the checkpoint has it in.
    is_kept_wide: Callable[[str], bool] = _never
    faults: list[Fault] = dataclasses.field(default_factory=list)
    #: Whether the entries are the module's own, so that comparing it as it is would find nothing else.
    is_plain: bool = False
    #: What the module would write as its adapter_config.json.
    adapter_config: dict[str, Any] | None = None
