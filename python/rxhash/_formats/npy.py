"""NumPy's `.npy` files, which hold one array."""

from __future__ import annotations

from .._io.inputs import Input
from .._tensor.source import Group, Reading
from .format import Format, Shard, require_file


def _recognises(name: str, start: bytes) -> bool:
    return start.startswith(b"\x93NUMPY")


def _read(opened: Input, reading: Reading) -> Shard:
    from .numpy_arrays import StoredArrays

    file = require_file(opened, "npy")
    return Shard(Group([StoredArrays(opened, file, reading.lenient).plain("", opened.label, 0, file.size)]))


FORMAT = Format(("npy",), rank=2, recognises=_recognises, read=_read)
