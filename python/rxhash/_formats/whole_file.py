"""Reads one file for `whole=True`: by its content if its format is known, and otherwise as bytes."""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from typing import NamedTuple

from .. import _manifest, _native
from .._base.parsing import parse_json
from .._errors import FormatError
from .._io.inputs import Input
from .._tensor.base import FileTensor
from .._tensor.source import Group, Reading, Stream
from . import torch_file
from .format import require_file
from .gguf_parts import part_of
from .pickles import OLD_FORMAT
from .side_files import UNORDERED, header_texts
from .table import RANKS, format_of, read_shard

#: A larger JSON file counts as bytes, because it would have to be parsed in memory.
MAX_JSON = 64 << 20
_PROTOCOLS = range(2, 6)
_OLD_STARTS = tuple(pickle.dumps(OLD_FORMAT, protocol) for protocol in _PROTOCOLS)
_PICKLE_STARTS = tuple(bytes([0x80, protocol]) for protocol in _PROTOCOLS)
_TORCH_SUFFIXES = tuple(f".{suffix}" for suffix in torch_file.FORMAT.suffixes)


class WholeFile(NamedTuple):
    group: Group
    #: Set for a safetensors file. Its metadata is not in the group, because shards share theirs.
    header: _native.Header | None = None
    #: Set for the index of a sharded checkpoint.
    shard_index: dict[str, object] | None = None


def metadata_of(headers: Iterable[_native.Header | None], label: str, reading: Reading) -> Group:
    """`format` is left out, since it only names the library that wrote the file."""
    texts = {key: text for key, text in header_texts(filter(None, headers)).items() if key != "format"}
    return reading.walk({"__metadata__": texts}, label) if texts else Group()


def _as_bytes(opened: Input) -> WholeFile:
    file = require_file(opened, "plain")
    entry = "", "U8", (file.size,), file.size, 0
    if isinstance(file, _native.File) or not file.size:
        return WholeFile(Group([FileTensor(*entry, file)]))
    stream = Stream(opened, [entry], opened.check_unchanged)
    return WholeFile(Group(stream.tensors, stream=stream))


def _of_shard(opened: Input, reading: Reading, is_alone: bool = False) -> WholeFile:
    shard = read_shard(opened, reading)
    if not shard.gguf_metadata:
        return WholeFile(shard.group(), shard.header)
    if is_alone and (count := part_of(shard).of) > 1:
        raise FormatError(
            f"{opened.label}: it is one of {count} parts of a model. With whole=True (--whole), give their "
            "folder."
        )
    metadata = reading.walk({"__metadata__": shard.gguf_metadata}, opened.label)
    return WholeFile(with_metadata(shard.group(), metadata, opened.label))


def json_group(data: object, opened: Input, reading: Reading) -> Group:
    if opened.name.endswith("adapter_config.json") and isinstance(data, dict):
        data = data | {
            key: sorted(data[key], key=str) for key in UNORDERED if isinstance(data.get(key), list)
        }
    return reading.walk(data, opened.label)


def _json(opened: Input, reading: Reading) -> WholeFile | None:
    file = require_file(opened, "JSON")
    if file.size > MAX_JSON:
        return _as_bytes(opened)
    text = file.read(0, file.size) if file.size else b""
    try:
        data = parse_json(text, opened.label)
    except FormatError:
        return _as_bytes(opened)
    if isinstance(data, dict) and data.get("format") == _manifest.FORMAT:
        _manifest.from_json(data, opened.label)  # Only a true manifest is left out.
        return None
    is_index = isinstance(data, dict) and "weight_map" in data
    return WholeFile(json_group(data, opened, reading), shard_index=data if is_index else None)


def _is_saved_by_torch(opened: Input) -> bool:
    """A TorchScript program or any other zip archive is not. One of torch's that is damaged is an error."""
    from .._io.zips import members_of

    start = opened.start()
    if not start.startswith(b"PK\3\4"):
        return start.startswith(_OLD_STARTS)
    first_member = start[30 : 30 + int.from_bytes(start[26:28], "little")]
    if not (first_member.endswith(b"/data.pkl") or opened.name.lower().endswith(_TORCH_SUFFIXES)):
        return False
    members = members_of(require_file(opened, "torch"), opened.label)
    inside = {member.filename.partition("/")[2] for member in members}
    return "data.pkl" in inside and not any(name.endswith((".pkl", ".py")) for name in inside - {"data.pkl"})


def read_member(opened: Input, reading: Reading) -> WholeFile | None:
    """A file of a folder, or None for a manifest. Any bytes may start as a format does, so its name counts too."""
    name = opened.name.lower()
    if name.endswith((".safetensors", ".gguf", ".npy", ".npz")):
        return _of_shard(opened, reading)
    if name.endswith(".json"):
        return _json(opened, reading)
    if name.endswith(".distcp"):  # It holds many archives, of which a zip reader sees only the last.
        return _as_bytes(opened)
    if _is_saved_by_torch(opened):
        return WholeFile(torch_file.unpickled(opened, reading))
    if name.endswith((".pkl", ".pickle", *_TORCH_SUFFIXES)) and opened.start().startswith(_PICKLE_STARTS):
        try:
            return WholeFile(torch_file.unpickled(opened, reading))
        except FormatError:  # joblib, for one, puts raw data inside its pickles.
            pass
    return _as_bytes(opened)


def read_alone(opened: Input, reading: Reading) -> Group:
    """A file that the user named, which is no JSON. Its content tells its format, as it does without `whole`."""
    found = format_of(opened)
    if found is torch_file.FORMAT:
        is_one_archive = not opened.name.endswith(".distcp") and _is_saved_by_torch(opened)
        file = (
            WholeFile(torch_file.unpickled(opened, reading))
            if is_one_archive
            else read_member(opened, reading)
        )
        assert file is not None, "only JSON can be a manifest"
        torch_file.refuse_zero_3(file.group, opened.label)
    elif found or opened.file is None or opened.name.lower().rpartition(".")[2] in (*RANKS, "gguf"):
        file = _of_shard(opened, reading, is_alone=True)
    else:
        file = _as_bytes(opened)
    return with_metadata(file.group, metadata_of([file.header], opened.label, reading), opened.label)


def with_metadata(group: Group, metadata: Group, label: str) -> Group:
    if not metadata.extras.keys().isdisjoint(tensor.name for tensor in group.tensors):
        raise FormatError(
            f"{label}: a tensor has the name that whole=True (--whole) gives to an entry of the file's "
            "__metadata__, so the two can't be told apart. Rename the tensor."
        )
    group.extras |= metadata.extras
    return group
