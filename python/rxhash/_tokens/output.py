"""Writes rebuilt windows to a new file, and reads them back before the file gets its name."""

from __future__ import annotations

import json
import os
from typing import BinaryIO

import numpy as np

from .._base.text import printable
from .._base.writing import atomic_file, check_creatable
from .._errors import FormatError, require
from .._hashing.whole_files import sha256_file
from .._hashing.workers import Workers
from .._tensor.numbers import Array, as_bytes
from .ids import open_ids


def _write_pt(windows: Array, file: BinaryIO) -> None:
    torch = require("torch", "torch", "Writing a .pt file")
    # A fresh tensor through a stream: a view, or a path's name, would change the file's bytes.
    torch.save(torch.from_numpy(windows).clone(), file)


def _write_npy(windows: Array, file: BinaryIO) -> None:
    np.save(file, windows, allow_pickle=False)


def _write_safetensors(windows: Array, file: BinaryIO) -> None:
    entry = {"dtype": "I64", "shape": windows.shape, "data_offsets": [0, windows.nbytes]}
    header = json.dumps({"tokens": entry}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    file.write(len(header).to_bytes(8, "little") + header)
    file.write(as_bytes(windows))


_WRITERS = {".pt": _write_pt, ".npy": _write_npy, ".safetensors": _write_safetensors}


def check_destination(path: str) -> None:
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in _WRITERS:
        raise FormatError(
            f"{printable(path)}: the name does not give a format. End it with .pt, .npy or .safetensors."
        )
    if suffix == ".pt":
        require("torch", "torch", "Writing a .pt file")
    check_creatable(path)


def _read_back(path: str) -> tuple[str, tuple[int, ...], str]:
    """The dtype, shape and token digest. No mapping of the file is kept, or Windows could not rename it."""
    with open_ids(path) as stored:
        return stored.tensor.dtype, stored.tensor.shape, stored.digest(Workers())


def write_windows(windows: Array, path: str, digest: str) -> str:
    """Return the SHA-256 of the file."""
    with atomic_file(path, overwrite=False) as file:
        try:
            _WRITERS[os.path.splitext(path)[1].lower()](windows, file)
        except RuntimeError as error:  # How torch reports a failed write.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        file.flush()
        if _read_back(file.name) != ("I64", windows.shape, digest):
            raise FormatError(
                f"{printable(path)}: what was read back is not what was written. Check the disk."
            )
        return sha256_file(file.name)
