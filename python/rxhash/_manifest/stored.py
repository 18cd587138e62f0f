"""The JSON that a manifest is read from: rxhash's own, or the reply of a weight checker."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeGuard

from .. import _native
from .._base.dtypes import BITS, FROM_LIBRARY, size_of
from .._base.extras import UNREAD, Extra, sha256_hex
from .._base.parsing import JsonMapping, JsonObject, check_version, hex_digest, is_count, parse_json
from .._base.side_file import Role, SideFile, role_of
from .._base.text import quoted, shown
from .._base.writing import BUNDLE_TYPE
from .._errors import FormatError

# Reads the replies of the weight checkers of sglang-omni, vLLM and SGLang, which stand in for a manifest.

# Reads what sglang-omni's weight checker returns, for one rank or for several.

#: Where ranks hold different tensors, those of every rank but the first are listed under this prefix.
RANK_PREFIX = re.compile(r"rank ([1-9]\d{0,8})/")
#: The keys of a reply that are read, or that only tell how it came about.
_KEYS = frozenset(
    {"action", "checksums", "elapsed_s", "per_gpu_checksum", "tensor_count", "tensor_metadata"}
    | {"changed", "matched", "missing", "unexpected", "message", "success", "rank_results", "tp_size"}
    | {"unchecked"}
)


def is_checker_reply(data: JsonMapping) -> bool:
    return isinstance(data.get("per_gpu_checksum"), str)


def _damaged(label: str, cause: str) -> FormatError:
    return FormatError(f"{label}: the manifest is damaged: {cause}. Ask the weight checker again.")


def as_manifest(result: JsonMapping, label: str) -> JsonObject:
    """One rank's result, in the layout of a manifest."""
    checksums, metadata, tensors = result.get("checksums"), result.get("tensor_metadata"), {}
    if not isinstance(checksums, Mapping) or not isinstance(metadata, Mapping):
        raise _damaged(label, "it lacks checksums or tensor_metadata")
    for name in {**checksums, **metadata}:
        entry, digest = metadata.get(name), checksums.get(name)
        if not isinstance(entry, Mapping) or str(entry.get("sha256", digest)).lower() != str(digest).lower():
            raise _damaged(label, f"checksums and tensor_metadata disagree about {quoted(name)}")
        text, shape = str(entry.get("dtype")).removeprefix("torch."), entry.get("shape")
        dtype = FROM_LIBRARY.get(text, text.upper())
        if dtype == "F4" and isinstance(shape, list) and shape and is_count(shape[-1]):
            shape = [*shape[:-1], 2 * shape[-1]]
        tensors[name] = {"dtype": dtype, "shape": shape, "digest": digest}
    return {"version": 1, "scheme": "strict", "digest": result["per_gpu_checksum"], "tensors": tensors}


def rank_results(reply: JsonMapping, label: str) -> list[JsonMapping]:
    """Each rank's own result, in rank order. The reply itself holds a copy of the first."""
    entries = reply.get("rank_results", [reply])
    if not isinstance(entries, list | tuple) or not all(isinstance(each, Mapping) for each in entries):
        raise _damaged(label, "rank_results is not a list of results")
    if not entries or reply.get("tp_size", len(entries)) != len(entries):
        raise _damaged(label, f"it has {len(entries)} of {shown(reply.get('tp_size'))} ranks' results")
    ranks = [each.get("rank") for each in entries]
    if all(map(is_count, ranks)) and "rank_results" in reply:
        if sorted(ranks) != list(range(len(ranks))):
            raise _damaged(label, f"it has results from the ranks {shown(ranks)}, not one from each")
        entries = sorted(entries, key=lambda each: each["rank"])
    results = [each["data"] if isinstance(each.get("data"), Mapping) else each for each in entries]
    for rank, (entry, result) in enumerate(zip(entries, results, strict=True)):
        if entry.get("success") is False or not is_checker_reply(result):
            cause = entry.get("error") or entry.get("message") or "no reason is given"
            raise FormatError(
                f"{label}: rank {rank} gave no checksums ({shown(cause)}). See that rank's log."
            )
    return results


def unread(reply: JsonMapping, label: str) -> list[str]:
    """The reply's unknown keys, and the names that a rank says it did not digest."""
    listed = (result.get("unchecked") for result in rank_results(reply, label))
    names = [name for each in listed if isinstance(each, list) for name in each]
    return list(map(str, [*names, *(key for key in reply if key not in _KEYS)]))


def joined(ranks: list[list[_native.Row]]) -> list[_native.Row]:
    """One list of tensors for all ranks. Ranks that are all equal count as one."""
    if all(sorted(rows) == sorted(ranks[0]) for rows in ranks[1:]):
        return ranks[0]
    return [
        (f"rank {rank}/{row[0]}" if rank else row[0], *row[1:])
        for rank, rows in enumerate(ranks)
        for row in rows
    ]


# Reads the replies of vLLM's `/weight_checker` and SGLang's `/weights_checker`, with every rank.
#
# They have a digest of each rank's own tensors, and no dtypes or shapes. So one compares only with its like.

#: The key of a manifest's options that says which reply it was read from.
OPTION = "reply"
_VLLM_NAME = re.compile(r"dp(\d{1,6}):pp(\d{1,6}):pcp(\d{1,6}):tp(\d{1,6}):")
_SHORT_CHECKSUM = re.compile("[0-9a-fA-F]{16}")


def _is_vllm(data: JsonMapping) -> bool:
    checksums = data.get("checksums")
    first = next(iter(checksums), None) if isinstance(checksums, Mapping) else None
    return len(data) == 1 and isinstance(first, str) and bool(_VLLM_NAME.match(first))


def _is_engine_reply(data: JsonMapping) -> bool:
    return _is_vllm(data) or "per_engine_checksum" in data or data.keys() == {"success", "message"}


def _unusable(label: str, cause: str) -> FormatError:
    return FormatError(f"{label}: the weight checker's reply can't be used: {cause}. Ask the server again.")


def _sha256(texts: Iterable[str]) -> str:
    (state := _native.Sha256()).update("".join(texts).encode(errors="replace"))
    return state.hexdigest()


def _row(name: str, digest: object, label: str) -> _native.Row:
    digest = hex_digest(digest, f"{label}: the checksum of {quoted(name)}")
    # The length is not known, apart from that of an empty tensor, which must not count as a value.
    return name, "UNKNOWN", (), int(digest != _sha256(())), digest


def _require_all(found: set[tuple[int, ...]], sizes: Iterable[int], kinds: str, label: str) -> None:
    for place in itertools.product(*map(range, sizes)):
        if place not in found:
            rank = " ".join(f"{kind}{index}" for kind, index in zip(kinds.split(), place, strict=True))
            raise _unusable(label, f"it has nothing from the rank {rank}")


def _from_vllm(checksums: Mapping[str, object], label: str) -> list[_native.Row]:
    places = set()
    for name in checksums:
        if not (found := _VLLM_NAME.match(str(name))):
            raise _unusable(label, f"{quoted(str(name))} names no rank")
        places.add(tuple(map(int, found.groups())))
    # A server for one data-parallel replica rightly has no other's.
    sizes = [max(axis) + 1 for axis in zip(*places, strict=True)][1:]
    for replica in {place[0] for place in places}:
        _require_all({place[1:] for place in places if place[0] == replica}, sizes, "pp pcp tp", label)
    return [_row(name, digest, label) for name, digest in checksums.items()]


def _from_sglang(reply: Any, label: str) -> tuple[str, list[_native.Row]]:
    ranks = reply["ranks"]
    if _sha256(rank["per_gpu_checksum"] for rank in ranks) != reply["per_engine_checksum"].lower():
        raise _unusable(label, "its per_engine_checksum is not that of its ranks")
    digests, places = dict[str, str](), set[tuple[int, ...]]()
    for rank in ranks:
        info, checksums = rank["parallelism_info"][0], rank["checksums"]
        place, sizes = (info["dp_rank"], info["pp_rank"], info["tp_rank"]), (info["pp_size"], info["tp_size"])
        if place in places or not all(is_count(each) and each < 1 << 20 for each in (*place, *sizes)):
            raise _unusable(label, f"the rank {shown(place)} is not valid, or is there twice")
        if (
            _sha256(name + checksums[name].lower() for name in sorted(checksums))
            != rank["per_gpu_checksum"].lower()
        ):
            raise _unusable(
                label, f"the per_gpu_checksum of the rank {shown(place)} is not that of its tensors"
            )
        places.add(place)
        digests |= {"dp{}:pp{}:tp{}:".format(*place) + name: each for name, each in checksums.items()}
    _require_all({place[1:] for place in places}, sizes, "pp tp", label)
    if digests and all(map(_SHORT_CHECKSUM.fullmatch, digests.values())):
        return "SGLang checksum", [_row(name, each.rjust(64, "0"), label) for name, each in digests.items()]
    return "SGLang raw_checksum", [_row(name, each, label) for name, each in digests.items()]


def read_engine_reply(reply: JsonMapping, label: str) -> tuple[str, list[_native.Row]]:
    """Which reply it is, and a row for each tensor of each rank."""
    if _is_vllm(reply):
        return "vLLM checksum", _from_vllm(reply["checksums"], label)
    if reply.get("success") is not True or not reply.get("ranks"):
        raise _unusable(label, f"it has no checksums, and says {shown(reply.get('message'))}")
    try:
        return _from_sglang(reply, label)
    except (LookupError, TypeError, AttributeError):
        raise _unusable(label, "its ranks are not as SGLang writes them") from None


# The JSON in which a manifest is stored: how its parts are written, and checked when they are read.

FORMAT = "rxhash-manifest"
VERSION = 1
#: The digest of a whole manifest also covers its extras, so an older rxhash must not take it for damaged.
WHOLE_VERSION = 2
#: A manifest keeps the text of a config or a template up to this size.
MAX_KEPT_TEXT = 64 << 10
SCHEMES = ("tree", "flat", "strict")


class StoredParts(NamedTuple):
    """What a stored manifest lists. Its overall digest has yet to be checked against the tensors."""

    scheme: str
    tensors: _native.Table | list[_native.Row]
    aliases: Mapping[str, str]
    buffers: list[_native.Row]
    extras: dict[str, Extra]
    options: JsonMapping
    files: dict[str, SideFile]
    is_model_folder: bool


def parse(text: bytes, label: str) -> Any:
    """Any JSON. If it is a manifest whose tensors are all in order, the core has read those into a table."""
    found = _native.Table.from_json(text)
    if found:
        table, rest = found
        with contextlib.suppress(FormatError):  # The error would have the wrong position.
            data = parse_json(rest, label)
            if data.get("format") == FORMAT:
                return data | {"tensors": table}
    return parse_json(text, label)


def as_text(data: JsonMapping, tensors: _native.Table) -> str:
    """The text of a manifest's file. Each tensor has its own line, so that two files can be diffed."""
    lines = []
    for key, value in data.items():
        text = json.dumps(value)
        if key == "tensors" and tensors:
            text = f"{{\n{tensors.to_json()}\n  }}"
        elif isinstance(value, dict) and value:
            entries = (f"    {json.dumps(name)}: {json.dumps(entry)}" for name, entry in value.items())
            text = "{\n" + ",\n".join(entries) + "\n  }"
        lines.append(f'  "{key}": {text}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


def entries_to_json(tensors: Iterable[_native.Row]) -> JsonObject:
    entries: JsonObject = {}
    for name, dtype, shape, nbytes, digest in tensors:
        entries[name] = {"dtype": dtype, "shape": list(shape), "digest": digest}
        if dtype not in BITS:
            entries[name]["nbytes"] = nbytes
    return entries


def file_to_json(name: str, file: SideFile) -> JsonObject:
    entry: JsonObject = {}
    if file.digest:
        entry["digest"] = file.digest
    if file.keys is not None:
        entry["keys"] = {key: extra.digest for key, extra in sorted(file.keys.items())}
    # With its text, a loader can still be asked what the file means.
    is_for_a_loader = role_of(name) not in (None, Role.CODE)
    if (
        is_for_a_loader
        and file.data is not None
        and len(file.data) <= MAX_KEPT_TEXT
        and not file.holds_credential
    ):
        with contextlib.suppress(UnicodeDecodeError):
            entry["text"] = file.data.decode()
    if file.note:
        entry["note"] = file.note
    if file.problem:
        entry["problem"] = file.problem
    return entry


def is_bundle(data: object) -> TypeGuard[JsonMapping]:
    """Whether this is a Sigstore bundle, as a model's signature is."""
    kind = data.get("mediaType") if isinstance(data, Mapping) else None
    return isinstance(kind, str) and kind.startswith(BUNDLE_TYPE)


def is_manifest(data: object) -> TypeGuard[JsonMapping]:
    """A signature counts as one, so that whoever reads it as a manifest is told that it needs its key."""
    if not isinstance(data, Mapping):
        return False
    kind = data.get("format")
    return (
        (isinstance(kind, str) and kind == FORMAT)
        or is_bundle(data)
        or is_checker_reply(data)
        or _is_engine_reply(data)
    )


def damaged(label: str, cause: str) -> FormatError:
    return FormatError(f"{label}: the manifest is damaged: {cause}. Restore it, or write it again.")


def _section(data: JsonMapping, key: str, label: str) -> JsonMapping:
    section = data.get(key)
    if section is not None and not isinstance(section, Mapping):
        raise damaged(label, f"{key} is not an object")
    return section or {}


def entries_from_json(data: JsonMapping, key: str, label: str) -> list[_native.Row]:
    rows = []
    for name, entry in _section(data, key, label).items():
        dtype, shape = (
            (entry.get("dtype"), entry.get("shape")) if isinstance(entry, Mapping) else (None, None)
        )
        if not isinstance(dtype, str) or not isinstance(shape, list | tuple) or not all(map(is_count, shape)):
            raise damaged(label, f"tensor {quoted(name)} has no valid dtype and shape")
        nbytes = size_of(dtype, tuple(shape)) if dtype in BITS else entry.get("nbytes", 0)
        if not is_count(nbytes):
            raise damaged(label, f"tensor {quoted(name)} has an impossible size")
        digest = hex_digest(entry.get("digest"), f"{label}: the digest of tensor {quoted(name)}")
        rows.append((name, dtype, tuple(shape), nbytes, digest))
    return rows


def _extras_from_json(data: JsonMapping, key: str, label: str) -> dict[str, Extra]:
    return {
        name: UNREAD
        if digest is None
        else Extra(hex_digest(digest, f"{label}: the digest of {quoted(name)}"))
        for name, digest in _section(data, key, label).items()
    }


def _files_from_json(data: JsonMapping, label: str) -> dict[str, SideFile]:
    section, files = _section(data, "files", label), {}
    for name in section:
        entry = _section(section, name, label)
        keys = _extras_from_json(entry, "keys", label) if "keys" in entry else None
        digest = (
            hex_digest(entry["digest"], f"{label}: the digest of {quoted(name)}")
            if "digest" in entry
            else None
        )
        text = str(entry["text"]).encode(errors="replace") if "text" in entry else None
        if text is not None and sha256_hex(text) != digest:
            raise damaged(label, f"the text of {quoted(name)} does not have its digest")
        note = str(entry.get("note", ""))
        files[name] = SideFile(
            keys, note, name=name, data=text, digest=digest, problem=str(entry.get("problem", ""))
        )
    return files


def read_parts(data: JsonMapping, label: str) -> StoredParts:
    is_whole = isinstance(given := data.get("options"), Mapping) and given.get("whole") is True
    check_version(dict(data), WHOLE_VERSION if is_whole else VERSION, label)
    options = _section(data, "options", label)
    scheme = data.get("scheme")
    if scheme not in SCHEMES:
        raise damaged(label, f"its scheme is {shown(scheme)}")
    rows = data.get("tensors")
    if not isinstance(rows, _native.Table):
        rows = entries_from_json(data, "tensors", label)
    if is_whole and data["version"] != WHOLE_VERSION:
        raise damaged(label, "its version does not fit its options")
    if not rows and not (is_whole and data.get("extras")):
        raise damaged(label, "it lists no tensors")
    names = rows if isinstance(rows, _native.Table) else {row[0] for row in rows}
    aliases = _section(data, "aliases", label)
    for alias, name in aliases.items():
        if alias in names or not isinstance(name, str) or name not in names:
            raise damaged(label, f"the alias {quoted(alias)} is not another name for one of its tensors")
    extras, files = _extras_from_json(data, "extras", label), _files_from_json(data, label)
    buffers = entries_from_json(data, "buffers", label)
    if is_whole and (
        aliases or buffers or UNREAD in extras.values() or any(name in names for name in extras)
    ):
        raise damaged(label, "it is whole, but it lists something that its digest does not cover")
    # Release 0.1 did not say so.
    is_model_folder = data.get("folder", "config.json" in files or "adapter_config.json" in files) is True
    return StoredParts(scheme, rows, aliases, buffers, extras, options, files, is_model_folder)
