"""Tells the file formats apart, and opens those that a library has to read."""

from __future__ import annotations

import os

from .. import _native
from .._errors import FormatError, require, warn
from .._files import encoding_of
from .base import Group, RandomAccess, Reading
from .checkpoint import Shard
from .choice import has_weights_suffix

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")


def kind_of(name: str, start: bytes) -> str:
    """What a file is, by its name and its first bytes. The safetensors parser diagnoses the rest."""
    name = name.lower()
    # A header's length can spell any short signature, but then the header follows it.
    if name.endswith(".safetensors") or (start[4:8] == bytes(4) and start[8:].lstrip()[:1] == b"{"):
        return "safetensors"
    if start.startswith(b"\x1f\x8b") or start[257:262] == b"ustar":
        return "tar"
    if start.startswith(b"\x93NUMPY"):
        return "npy"
    if start.startswith(b"PK"):
        first_member = start[30 : 30 + int.from_bytes(start[26:28], "little")]
        return "npz" if name.endswith(".npz") or first_member.endswith(b".npy") else "torch"
    if start[:1] == b"\x80" and start[1:2] in (b"\2", b"\3", b"\4", b"\5"):
        return "torch"
    if name.endswith(".json") or start.decode(encoding_of(start), "ignore").lstrip()[:1] == "{":
        return "json"
    return "safetensors"


def check_is_weights(name: str, start: bytes, label: str) -> None:
    """Keep a file that is named as another format from being blamed for not being safetensors."""
    if name.lower().endswith((*_TORCH_SUFFIXES, ".npy", ".npz", ".tar", ".tar.gz", ".tgz")):
        try:
            _native.Header.json_length(start, label)
        except FormatError as error:
            if "safetensors" not in str(error).removeprefix(label):
                raise  # An LFS pointer, an error page and the like.
            raise FormatError(
                f"{label}: its content is not what its name says, nor any other format that rxhash "
                "reads. Download or save it again."
            ) from None


def check_not_posing(name: str, label: str, reading: Reading) -> None:
    """A manifest that stands where weights are expected would pass with no weight being read."""
    if reading.is_expected or name.lower().endswith(".json"):
        return
    if has_weights_suffix(os.path.basename(name)) or name.lower().endswith((".tar", ".tar.gz", ".tgz")):
        raise FormatError(
            f"{label}: it is named as weights, but it is a manifest and holds none. Give the weights, or "
            "rename it to .json if you mean the manifest."
        )
    warn(f"{label}: this is a manifest, so no weights were read from it.")


def report_warnings(header: _native.Header, label: str) -> None:
    for warning in header.take_warnings():
        warn(f"{label}: {warning}")


class LoadedFile(Shard):
    """A torch or NumPy file. `path` is given for a local one."""

    def __init__(self, kind: str, file: RandomAccess, label: str, path: str | None, lenient: bool) -> None:
        self._file = file
        if kind == "torch":
            require("torch", "torch", f"{label}: reading a torch file")
            from .torch_files import read_torch_file

            self._group = read_torch_file(file, label, path)
        else:
            from .numpy_files import read_npy, read_npz

            self._group = (read_npy if kind == "npy" else read_npz)(file, label, path, lenient)

    def group(self) -> Group:
        return self._group

    def names(self) -> list[str]:
        return [*(tensor.name for tensor in self._group.tensors), *self._group.extras]

    def check_unchanged(self) -> None:
        self._file.check_unchanged()
