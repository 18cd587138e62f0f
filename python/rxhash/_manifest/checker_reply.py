"""Reads what sglang-omni's weight checker returns, for one rank or for several."""

from __future__ import annotations

import re
from collections.abc import Mapping

from .. import _native
from .._base.dtypes import FROM_LIBRARY
from .._base.json_types import JsonMapping, JsonObject
from .._base.parsing import is_count
from .._base.text import quoted, shown
from .._errors import FormatError

#: Where ranks hold different tensors, those of every rank but the first are listed under this prefix.
RANK_PREFIX = re.compile(r"rank ([1-9]\d{0,8})/")
#: The keys of a reply that are read, or that only tell how it came about.
_KEYS = frozenset(
    {"action", "checksums", "elapsed_s", "per_gpu_checksum", "tensor_count", "tensor_metadata"}
    | {"changed", "matched", "missing", "unexpected", "message", "success", "rank_results", "tp_size"}
    | {"unchecked"}
)


def is_reply(data: JsonMapping) -> bool:
    return isinstance(data.get("per_gpu_checksum"), str)


def _faulty(label: str, cause: str) -> FormatError:
    return FormatError(f"{label}: the manifest is damaged: {cause}. Ask the weight checker again.")


def as_manifest(result: JsonMapping, label: str) -> JsonObject:
    """One rank's result, in the layout of a manifest."""
    checksums, metadata, tensors = result.get("checksums"), result.get("tensor_metadata"), {}
    if not isinstance(checksums, Mapping) or not isinstance(metadata, Mapping):
        raise _faulty(label, "it lacks checksums or tensor_metadata")
    for name in {**checksums, **metadata}:
        entry, digest = metadata.get(name), checksums.get(name)
        if not isinstance(entry, Mapping) or str(entry.get("sha256", digest)).lower() != str(digest).lower():
            raise _faulty(label, f"checksums and tensor_metadata disagree about {quoted(name)}")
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
        raise _faulty(label, "rank_results is not a list of results")
    if not entries or reply.get("tp_size", len(entries)) != len(entries):
        raise _faulty(label, f"it has {len(entries)} of {shown(reply.get('tp_size'))} ranks' results")
    ranks = [each.get("rank") for each in entries]
    if all(map(is_count, ranks)) and "rank_results" in reply:
        if sorted(ranks) != list(range(len(ranks))):
            raise _faulty(label, f"it has results from the ranks {shown(ranks)}, not one from each")
        entries = sorted(entries, key=lambda each: each["rank"])
    results = [each["data"] if isinstance(each.get("data"), Mapping) else each for each in entries]
    for rank, (entry, result) in enumerate(zip(entries, results, strict=True)):
        if entry.get("success") is False or not is_reply(result):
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
