"""The hashes of their own tensor data that kohya's trainers and ModelSpec put in a safetensors header."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ... import _native
from ..._errors import FormatError
from ..._hashing.whole_files import HashRecipe
from .claims import Claim
from .files import Files
from .outcome import Checksum

KOHYA, MODELSPEC, _LEGACY = "sshs_model_hash", "modelspec.hash_sha256", "sshs_legacy_hash"
KINDS = (KOHYA, MODELSPEC)
_DIFFERS = (
    "its tensor data does not have the {} in its header. Either it is damaged, or a tool converted or merged it "
    "and kept the old metadata. Compare `rxhash sum` of it with its publisher's SHA-256"
)


def _header_of(path: str) -> _native.Header | None:
    """The file's length is not looked at, so that one which is cut short fails its hash."""
    try:
        file = _native.File(path)
        length = _native.Header.json_length(file.read(0, min(file.size, _native.PROBE)), path)
        return _native.Header.parse(file.read(8, min(length, file.size - 8)), length, True, path)
    except (OSError, FormatError):
        return None


def _claims(name: str, header: _native.Header) -> Iterator[Claim | Checksum]:
    metadata = header.metadata()
    body = HashRecipe(((header.data_start, header.data_start + header.data_len),))
    for kind in filter(metadata.get, KINDS):
        digest = metadata[kind].strip().lower().removeprefix("0x")
        if not re.fullmatch("[0-9a-f]{64}", digest) or not digest.strip("0"):
            yield Checksum(name, kind, "unchecked", "what its header gives is no SHA-256")
            continue
        recipes = [body]
        if kind == MODELSPEC:  # A writer that hashes before it saves may take the tensors by name.
            recipes.append(HashRecipe(tuple((at, at + size) for *_, size, at in sorted(header.entries()))))
        yield Claim(name, kind, digest, _DIFFERS.format(kind), tuple(recipes))
    if metadata.get(_LEGACY) and not metadata.get(KOHYA):
        yield Checksum(name, _LEGACY, "unchecked", "it is the hash of a file with other metadata")


def find(files: Files) -> Iterator[Claim | Checksum]:
    for name in files.present():
        may_be_one = not files.is_folder or name.lower().endswith((".safetensors", ".sft"))
        if may_be_one and (header := _header_of(files.path(name))):
            yield from _claims(name, header)
