"""Accounts for the files of a folder that are no part of its checkpoint.

Small JSON files are read key by key, since one key, such as `rope_theta`, can change a model. All
other files are only listed, so that a report can name them.
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Collection, Iterable, Iterator

from .. import _manifest, _native
from .._base.extras import Extra, SideFile, add_extra, extra_of, extra_of_text
from .._base.parsing import parse_json
from .._base.text import masked
from .._errors import RxhashError
from .._io.folders import Folder
from .choice import MAX_CONFIG, MAY_BE_SHORT, FolderChoice, is_weights_name

#: Past these counts, a subfolder is named as a whole, and a JSON file is named and not read.
MAX_FOLDERS, MAX_FILES, MAX_READ = 64, 2000, 64
MAX_JSON = 256 << 10
#: An object with more keys, such as a vocabulary, is one value.
MAX_KEYS = 200
#: PEFT writes these from a set, so their order is random.
UNORDERED = ("target_modules", "exclude_modules", "target_parameters")
_ADAPTER_KEY = "lora_adapter_metadata"


def size_limit(path: str) -> int:
    """How large a file may be for its keys to be compared. It is 0 for a file that has none."""
    name = path.rpartition("/")[2]
    if not name.endswith(".json") or name.startswith(".") or is_weights_name(name):
        return 0
    return MAX_CONFIG if name in ("config.json", "adapter_config.json") else MAX_JSON


def _has_keys_to_name(value: dict[str, object]) -> bool:
    """Otherwise the object is one value. Reports and manifests show names, so none may hold a credential."""
    if len(value) > MAX_KEYS or all(map(str.isdigit, value)):
        return False
    keys = json.dumps(list(value))
    return masked(keys) == keys


def json_keys(value: object, name: str = "") -> Iterator[tuple[str, Extra]]:
    """The values inside nested JSON objects, by their dotted paths."""
    if name.endswith("_pattern") and isinstance(value, dict) and list(value) != sorted(value):
        yield f"the order of {name}", extra_of(list(value))  # PEFT takes the first pattern that matches.
    if isinstance(value, dict) and _has_keys_to_name(value):
        for key, each in value.items():
            yield from json_keys(each, f"{name}.{key}" if name else key)
        return
    if name.endswith(UNORDERED) and isinstance(value, list):
        value = sorted(value, key=str)
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)  # Writers disagree on whether it is 8 or 8.0.
    yield name, extra_of_text(json.dumps(value, sort_keys=True, separators=(",", ":")), name)


def _read(folder: Folder, path: str) -> SideFile | None:
    """None for a manifest, which describes the folder and is no part of the model."""
    with contextlib.suppress(RxhashError, OSError, RecursionError):
        if (text := folder.read_if_small(path, size_limit(path))) is not None:
            data = parse_json(text, path)
            if isinstance(data, dict) and data.get("format") == _manifest.FORMAT:
                return None
            keys = list(json_keys(data))
            if len(dict(keys)) == len(keys):  # Otherwise "a.b" is spelled both flat and nested.
                return SideFile(dict(keys), content=data)
    return SideFile()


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
    paths = [path for path in _paths(folder, base) if path not in used]
    wanted = [path for path in paths if size_limit(path)]
    wanted = sorted(wanted, key=lambda path: (path.count("/"), "config" not in path))[:MAX_READ]
    read = folder.for_each(functools.partial(_read, folder), wanted)
    found = {path.removeprefix(base): read.get(path, SideFile()) for path in paths}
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
