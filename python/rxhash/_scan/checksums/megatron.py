"""The `integrity.json` in which Megatron lists the SHA-256 of a checkpoint's files."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator

from ..._base.parsing import hex_digest
from ..._base.text import first_line, quoted, shown
from ..._errors import FormatError, ParseError
from ..._io.folders import LocalFolder
from .claims import Claim
from .files import Files
from .outcome import Checksum, unreadable

KIND = "integrity.json"
_REMEDY = "Copy it again, or use another checkpoint"
_DIFFERS = f"its SHA-256 is not the one in {KIND}, so one of the two changed after the save. {_REMEDY}"


def _listed_in(files: Files, record: str) -> list[Claim | Checksum]:
    data, base = LocalFolder(files.root).json(record), record.removesuffix(KIND)
    if not isinstance(data, dict) or not isinstance(data.get("files"), dict) or not data["files"]:
        raise ParseError("it lists no files")
    if (algorithm := data.get("algorithm")) != "sha256":
        return [Checksum(record, KIND, "unchecked", f"its algorithm is {shown(algorithm)}, and not sha256")]
    present, found = set(files.present()), list[Claim | Checksum]()
    for name, digest in data["files"].items():
        path = posixpath.normpath(name)
        if posixpath.isabs(path) or path.partition("/")[0] == "..":
            raise ParseError(f"it names {quoted(name)}, which is outside its folder")
        if base + path in present:
            found.append(
                Claim(base + path, KIND, hex_digest(digest, f"the hash of {quoted(name)}"), _DIFFERS)
            )
        else:
            found.append(
                Checksum(base + path, KIND, "failed", f"{KIND} lists it, but it is missing. {_REMEDY}")
            )
    return found


def find(files: Files) -> Iterator[Claim | Checksum]:
    # Other programs have files of this name too.
    checkpoints = {os.path.dirname(name) for name in files.names if name.endswith((".distcp", ".metadata"))}
    for name in files.names:
        if os.path.basename(name) == KIND and os.path.dirname(name) in checkpoints:
            try:
                yield from _listed_in(files, name)
            except OSError as error:
                yield unreadable(name, KIND, error)
            except FormatError as error:
                cause = error.cause if isinstance(error, ParseError) else first_line(error)
                yield Checksum(name, KIND, "failed", f"{cause}, so it proves nothing. {_REMEDY}")
