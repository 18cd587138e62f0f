"""NumPy's files: a `.npy` holds one array, and a `.npz` is a zip archive of `.npy` files."""

from __future__ import annotations

from .._base.text import quoted
from .._errors import FormatError
from .._io.inputs import Input
from .._tensor.source import Group, Reading
from .format import ZIP_MAGICS, Format, Shard, require_file


def _is_npy(name: str, start: bytes) -> bool:
    return start.startswith(b"\x93NUMPY")


def _read_npy(opened: Input, reading: Reading) -> Shard:
    from .numpy_arrays import StoredArrays

    file = require_file(opened, "npy")
    return Shard(Group([StoredArrays(opened, file, reading.lenient).plain("", opened.label, 0, file.size)]))


NPY = Format(("npy",), rank=2, recognises=_is_npy, read=_read_npy)


def _is_npz(name: str, start: bytes) -> bool:
    first_member = start[30 : 30 + int.from_bytes(start[26:28], "little")]
    return start.startswith(ZIP_MAGICS) and (name.endswith(".npz") or first_member.endswith(b".npy"))


def _read_npz(opened: Input, reading: Reading) -> Shard:
    from .._io.zips import open_zip
    from .numpy_arrays import StoredArrays, check_stored

    file, tensors = require_file(opened, "npz"), {}
    archive, arrays = open_zip(file, opened.label), StoredArrays(opened, file, reading.lenient)
    for member in archive.infolist():
        name, label = (
            member.filename.removesuffix(".npy"),
            f"{opened.label}, member {quoted(member.filename)}",
        )
        if name in tensors:
            raise FormatError(f"{label}: the name appears twice. Save the file again.")
        tensors[name] = arrays.member(name, label, archive, member)
        if reading.whole:
            check_stored(archive, member, label)
    return Shard(Group(list(tensors.values())))


NPZ = Format(("npz",), rank=2, recognises=_is_npz, read=_read_npz)
