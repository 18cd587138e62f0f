"""Files that `torch.save` wrote. torch takes no part in reading them, and nothing in them is run.

`any_pickle` reads them all. `state_dict` is a faster way to the same result for a plain state dict.
"""

from __future__ import annotations

from .. import _native
from .._errors import FormatError
from .._io.inputs import Input
from .._tensor.base import ZERO_3
from .._tensor.source import Group, Reading
from . import foreign
from .format import ZIP_MAGICS, Format, Shard, access_to, require_file


def refuse_zero_3(group: Group, label: str) -> None:
    """Files of two models would otherwise share a digest, since they hold none of the parameters."""
    placeholders = sum(tensor.shape == (0,) for tensor in group.tensors)
    is_deepspeed = label.endswith("model_states.pt") or "ds_version" in group.extras
    if (is_deepspeed and placeholders) or 1 < placeholders == len(group.tensors):
        raise FormatError(
            f"{label}: {placeholders:,} of its tensors have the shape [0] and no values. {ZERO_3}"
        )


def _recognises(name: str, start: bytes) -> bool:
    return start.startswith((*ZIP_MAGICS, b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"))


def unpickled(opened: Input, reading: Reading) -> Group:
    from .unpickling.any_pickle import content_of

    content = content_of(require_file(opened, "torch"), opened.label, access_to(opened), reading.whole)
    return reading.walk(content, opened.label)


def _read(opened: Input, reading: Reading) -> Shard:
    from .._io.zips import members_of
    from .unpickling.allow_list import plain_state_dict

    file = require_file(opened, "torch")
    if opened.start().startswith(b"PK"):
        members = members_of(file, opened.label)
        kind = foreign.by_members([each.filename for each in members])
        if kind:
            raise kind.error(opened.label)
        tensors = plain_state_dict(file, members, opened.label) if isinstance(file, _native.File) else None
        if tensors:
            return Shard(Group(tensors))
    group = unpickled(opened, reading)
    refuse_zero_3(group, opened.label)
    return Shard(group)


FORMAT = Format(("bin", "pt", "pth", "ckpt"), rank=1, recognises=_recognises, read=_read)
