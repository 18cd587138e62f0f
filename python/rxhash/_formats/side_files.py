"""Reads the settings among the files of a folder that are no part of its checkpoint, and lists the others."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterable

from .. import _manifest, _native
from .._base.extras import Extra, add_extra, extra_of
from .._base.parsing import parse_json
from .._base.side_file import MAX_JSON, SideFile, json_keys, role_of, settings_among
from .._base.text import first_line
from .._errors import RxhashError, TransferError
from .._io.folders import Folder
from .choice import MAY_BE_SHORT, FolderChoice

#: Past these counts, a subfolder is named as a whole.
MAX_FOLDERS = 64
MAX_FILES = 2000
#: The bytes of a file that a loader reads are kept up to this size, so that it is shown what was compared.
MAX_HELD = 128 << 20
_ADAPTER_KEY = "lora_adapter_metadata"


def held_size(path: str) -> int:
    """How large a setting may be for its bytes to be kept. A larger one is only hashed."""
    return MAX_HELD if role_of(path) else MAX_JSON


def _read(folder: Folder, base: str, name: str) -> SideFile | None:
    """None for a manifest, which describes the folder and is no part of the model."""
    try:
        data = folder.read_if_small(base + name, held_size(name))
        if data is None:
            with folder.open(base + name) as opened:
                if _manifest.FORMAT.encode() in opened.start():
                    return None
                state = _native.Sha256()
                opened.reader.drain(state.update)
            return SideFile(digest=state.hexdigest())
    except TransferError:
        raise
    except (RxhashError, OSError) as error:
        return SideFile(problem=getattr(error, "strerror", None) or first_line(error))
    file = SideFile(name=name, data=data)
    if (
        role_of(name) is None
        and isinstance(file.content, dict)
        and file.content.get("format") == _manifest.FORMAT
    ):
        return None
    return file


def _paths(folder: Folder, base: str) -> list[str]:
    """Every file under `base`, nearest first. A path that ends in a slash stands for a whole subfolder."""
    paths = []
    for parent, files, folders, error in folder.walk(base, MAX_FILES, MAX_FOLDERS):
        if error:
            paths.append(parent)
        paths += [parent + name for name in files]
        paths += [f"{parent}{name}/" for name in folders if name.startswith(".")]
        folders[:] = [name for name in folders if not name.startswith(".")]
    return paths


def side_files(folder: Folder, base: str, used: Collection[str]) -> dict[str, SideFile]:
    """The files under `base` apart from those in `used`."""
    names = dict.fromkeys(path.removeprefix(base) for path in _paths(folder, base) if path not in used)
    read = folder.for_each(functools.partial(_read, folder, base), settings_among(names))
    found = {name: read.get(name, SideFile()) for name in names}
    return {name: file for name, file in found.items() if file is not None}


def beside_checkpoint(
    folder: Folder, selection: FolderChoice, overruled: Iterable[tuple[str, str]]
) -> dict[str, SideFile]:
    """All that a folder holds, or may lack, apart from the tensors that were chosen."""
    base, found = selection.base or "", {}
    if selection.base is not None:
        indexes = (choice.index_file or "" for choice in selection.choices)
        found = side_files(folder, base, {*selection.files, *indexes})
    for choice in selection.choices:
        if choice.doubtful:
            found[choice.doubtful.removeprefix(base)] = SideFile(note=MAY_BE_SHORT)
    for file, name in overruled:
        found[f"{file.removeprefix(base)}/{name}"] = SideFile(note="the index takes it from another shard")
    return found


def header_texts(headers: Iterable[_native.Header]) -> dict[str, str | list[str]]:
    texts: dict[str, set[str]] = {}
    for header in headers:
        for key, text in header.metadata().items():
            texts.setdefault(key, set()).add(text)
    return {key: min(own) if len(own) == 1 else sorted(own) for key, own in texts.items()}


def header_keys(headers: Iterable[_native.Header]) -> dict[str, Extra]:
    """The `__metadata__` of safetensors files. `format` only names the library that wrote them."""
    extras: dict[str, Extra] = {}
    for key, value in header_texts(headers).items():
        if key not in ("format", _ADAPTER_KEY):
            add_extra(extras, key, extra_of(value, key))
    return extras


def config_in_headers(headers: Iterable[_native.Header]) -> dict[str, SideFile]:
    """diffusers keeps an adapter's config in the header, where it counts as a config file does."""
    if (text := header_texts(headers).get(_ADAPTER_KEY)) is None:
        return {}
    keys = None
    with contextlib.suppress(RxhashError, RecursionError):
        keys = dict(json_keys(parse_json(str(text), _ADAPTER_KEY)))
    return {f"__metadata__/{_ADAPTER_KEY}": SideFile(keys)}
