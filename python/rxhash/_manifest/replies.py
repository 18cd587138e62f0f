"""Reads the replies of the weight checkers of sglang-omni, vLLM and SGLang, which stand in for a manifest."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from .. import _native
from .._base.dtypes import FROM_LIBRARY
from .._base.parsing import JsonMapping, JsonObject, hex_digest, is_count
from .._base.text import quoted, shown
from .._errors import FormatError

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


def is_engine_reply(data: JsonMapping) -> bool:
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
