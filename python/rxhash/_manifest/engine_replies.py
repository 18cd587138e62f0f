"""Reads the replies of vLLM's `/weight_checker` and SGLang's `/weights_checker`, with every rank.

They have a digest of each rank's own tensors, and no dtypes or shapes. So one compares only with its like.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from .. import _native
from .._base.json_types import JsonMapping
from .._base.parsing import hex_digest, is_count
from .._base.text import quoted, shown
from .._errors import FormatError

#: The key of a manifest's options that says which reply it was read from.
OPTION = "reply"
_VLLM_NAME = re.compile(r"dp(\d{1,6}):pp(\d{1,6}):pcp(\d{1,6}):tp(\d{1,6}):")
_SHORT_CHECKSUM = re.compile("[0-9a-fA-F]{16}")


def _is_vllm(data: JsonMapping) -> bool:
    checksums = data.get("checksums")
    first = next(iter(checksums), None) if isinstance(checksums, Mapping) else None
    return len(data) == 1 and isinstance(first, str) and bool(_VLLM_NAME.match(first))


def is_reply(data: JsonMapping) -> bool:
    return _is_vllm(data) or "per_engine_checksum" in data or data.keys() == {"success", "message"}


def _faulty(label: str, cause: str) -> FormatError:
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
            raise _faulty(label, f"it has nothing from the rank {rank}")


def _from_vllm(checksums: Mapping[str, object], label: str) -> list[_native.Row]:
    places = set()
    for name in checksums:
        if not (found := _VLLM_NAME.match(str(name))):
            raise _faulty(label, f"{quoted(str(name))} names no rank")
        places.add(tuple(map(int, found.groups())))
    # A server for one data-parallel replica rightly has no other's.
    sizes = [max(axis) + 1 for axis in zip(*places, strict=True)][1:]
    for replica in {place[0] for place in places}:
        _require_all({place[1:] for place in places if place[0] == replica}, sizes, "pp pcp tp", label)
    return [_row(name, digest, label) for name, digest in checksums.items()]


def _from_sglang(reply: Any, label: str) -> tuple[str, list[_native.Row]]:
    ranks = reply["ranks"]
    if _sha256(rank["per_gpu_checksum"] for rank in ranks) != reply["per_engine_checksum"].lower():
        raise _faulty(label, "its per_engine_checksum is not that of its ranks")
    digests, places = dict[str, str](), set[tuple[int, ...]]()
    for rank in ranks:
        info, checksums = rank["parallelism_info"][0], rank["checksums"]
        place, sizes = (info["dp_rank"], info["pp_rank"], info["tp_rank"]), (info["pp_size"], info["tp_size"])
        if place in places or not all(is_count(each) and each < 1 << 20 for each in (*place, *sizes)):
            raise _faulty(label, f"the rank {shown(place)} is not valid, or is there twice")
        if (
            _sha256(name + checksums[name].lower() for name in sorted(checksums))
            != rank["per_gpu_checksum"].lower()
        ):
            raise _faulty(
                label, f"the per_gpu_checksum of the rank {shown(place)} is not that of its tensors"
            )
        places.add(place)
        digests |= {"dp{}:pp{}:tp{}:".format(*place) + name: each for name, each in checksums.items()}
    _require_all({place[1:] for place in places}, sizes, "pp tp", label)
    if digests and all(map(_SHORT_CHECKSUM.fullmatch, digests.values())):
        return "SGLang checksum", [_row(name, each.rjust(64, "0"), label) for name, each in digests.items()]
    return "SGLang raw_checksum", [_row(name, each, label) for name, each in digests.items()]


def read(reply: JsonMapping, label: str) -> tuple[str, list[_native.Row]]:
    """Which reply it is, and a row for each tensor of each rank."""
    if _is_vllm(reply):
        return "vLLM checksum", _from_vllm(reply["checksums"], label)
    if reply.get("success") is not True or not reply.get("ranks"):
        raise _faulty(label, f"it has no checksums, and says {shown(reply.get('message'))}")
    try:
        return _from_sglang(reply, label)
    except (LookupError, TypeError, AttributeError):
        raise _faulty(label, "its ranks are not as SGLang writes them") from None
