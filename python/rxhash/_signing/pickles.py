"""A pickle can have the signed tensors and also run anything when it is loaded, so few may stand in."""

from __future__ import annotations

from collections.abc import Iterable

from .. import _native
from .._diff.findings import Difference
from .._formats import torch_file
from .._formats.state_dict import plain_state_dict
from .._formats.table import format_of
from .._io.inputs import Input
from .._io.zips import members_of


def may_hold_code(opened: Input) -> bool:
    """Loaders go by the name and rxhash by the content, and either one makes it a pickle."""
    suffix = opened.name.lower().removesuffix(".tar").rpartition(".")[2]
    if suffix not in torch_file.FORMAT.suffixes and format_of(opened) is not torch_file.FORMAT:
        return False
    if not (isinstance(file := opened.file, _native.File) and opened.start().startswith(b"PK")):
        return True
    return not plain_state_dict(file, members_of(file, opened.label), opened.label)


def code_findings(names: Iterable[str]) -> list[Difference]:
    detail = "this pickle is not signed, and can't be shown to hold no code. Save the weights as safetensors"
    return [Difference("unexpected", name, note=detail, is_file=True) for name in names]
