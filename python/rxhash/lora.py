"""Digests, ranks and freshness of LoRA adapters."""

from __future__ import annotations

import copy
import dataclasses
import re
from typing import Any

from . import _manifest
from ._adapter_pass import Contents, read_adapter
from ._errors import FormatError, warn
from ._manifest import Manifest, TensorDigest
from ._text import listed, quoted
from ._values import tree_of_zeros
from ._work import Progress, Work

__all__ = ["AdapterReport", "inspect"]

# PEFT may put the adapter's name after the factor's, and gives embedding factors no ".weight".
_FACTOR = re.compile(r"(?:^|\.)lora_(embedding_)?([AB])(?:\.(?!bias$)[^.]+)?(?:\.weight)?$")


@dataclasses.dataclass(frozen=True)
class AdapterReport:
    """What `inspect` found. `manifest` holds the `tree` digests."""

    adapter_sha256: str
    manifest: Manifest
    _facts: dict[str, Any] = dataclasses.field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The whole report as plain JSON values."""
        return copy.deepcopy(self._facts)


def inspect(source: Any, *, threads: int | None = None, progress: Progress | None = None) -> AdapterReport:
    """Read an adapter in one pass.

    Args:
        source: A folder, a safetensors file or a tar archive (as a path, URL or file object), or a
            mapping of file names to URLs.
    """
    contents = read_adapter(source, Work(threads, progress))
    if not contents.tensors:
        weights = any(name.endswith(".safetensors") for name in contents.files)
        cause = "its weights file has no tensors" if weights else "it has no .safetensors file"
        raise FormatError(f"{contents.label}: {cause}, so there is no adapter to check. Export it again.")
    try:
        manifest = _manifest.build("tree", contents.tensors)
    except FormatError as error:
        raise FormatError(f"{contents.label}: {error}") from None
    tensors = {
        name: {
            "shape": list(row.shape),
            "dtype": row.dtype,
            "all_zero": row.digest == tree_of_zeros(row.nbytes),
        }
        for name, row in manifest.tensors.items()
    }
    facts = {"files": contents.files, "tensors": tensors, "adapter_sha256": contents.adapter_sha256}
    facts |= _factor_facts(contents, manifest, tensors) | {"digest": str(manifest)}
    return AdapterReport(contents.adapter_sha256, manifest, facts)


def _rank(tensor: TensorDigest, side: str, label: str) -> int:
    if len(tensor.shape) < 2:
        raise FormatError(
            f"{label}: the factor {quoted(tensor.name)} is not a matrix. Export the adapter again."
        )
    # Experts stack along a leading axis. A convolution's kernel takes the trailing ones.
    rows, columns = tensor.shape[:2] if len(tensor.shape) > 3 else tensor.shape[-2:]
    return rows if side == "A" else columns


def _configured_ranks(contents: Contents) -> tuple[list[int], tuple[str, ...]]:
    """The ranks that the config allows, its default first, and the modules whose experts are stacked."""
    config = contents.config
    if config is None:
        return [], ()
    pattern = (config.get("rank_pattern") or {}) if isinstance(config, dict) else None
    if not isinstance(pattern, dict) or not all(
        type(r) is int and r > 0 for r in (config.get("r", 1), *pattern.values())
    ):
        raise FormatError(
            f"{contents.label}: adapter_config.json gives no valid rank. Export the adapter again."
        )
    targets = config.get("target_parameters")
    stacked = tuple(str(target).rpartition(".")[0] for target in targets) if isinstance(targets, list) else ()
    return [config["r"], *pattern.values()] if "r" in config else [], tuple(
        name or "experts" for name in stacked
    )


def _factor_facts(contents: Contents, manifest: Manifest, tensors: dict[str, Any]) -> dict[str, Any]:
    allowed, stacked = _configured_ranks(contents)
    zero: dict[str, list[bool]] = {"A": [], "B": []}
    pairs: dict[tuple[str, bool], dict[str, bool]] = {}
    ranks, placeholders = set(), 0
    for name, tensor in manifest.tensors.items():
        if not (match := _FACTOR.search(name)):
            continue
        if not tensor.nbytes:
            placeholders += 1
            continue
        module, side = name[: match.start()], match[2]
        rank = _rank(tensor, side, contents.label)
        if module.replace(".base_layer", "").endswith(stacked):
            # For target_parameters, PEFT joins the factors of all experts along the rank.
            rank = next((each for each in allowed if rank % each == 0), rank)
        ranks.add(rank)
        zero[side].append(tensors[name]["all_zero"])
        pairs.setdefault((module, bool(match[1])), {})[side] = tensors[name]["all_zero"]
    if not zero["A"] or not zero["B"]:
        raise FormatError(
            f"{contents.label}: it lacks lora_A or lora_B factors, so it is no LoRA adapter. Its tensors are "
            f"{listed(tensors, 2)}. Use `rxhash hash` for other weights."
        )
    agrees = ranks <= set(allowed) if allowed else None
    if agrees is False:
        warn(
            f"{contents.label}: the factors have rank {sorted(ranks)}, but adapter_config.json says "
            f"{allowed[0]}."
        )

    def is_fresh(is_embedding: bool, zeros: dict[str, bool]) -> bool:
        # PEFT starts an embedding's A at zero, where a linear layer's B is.
        return (zeros.get("B", True) and not zeros.get("A")) or (
            is_embedding and zeros == {"A": True, "B": False}
        )

    return {
        "ranks_in_adapter": sorted(ranks),
        "n_lora_A": len(zero["A"]),
        "n_lora_B": len(zero["B"]),
        "n_placeholders": placeholders,
        "all_B_zero": all(zero["B"]),
        "all_A_nonzero": not any(zero["A"]),
        "fresh": all(is_fresh(is_embedding, zeros) for (_, is_embedding), zeros in pairs.items()),
        "trained": any("B" in zeros and not any(zeros.values()) for zeros in pairs.values()),
        "config_rank": allowed[0] if allowed else None,
        "ranks_match_config": agrees,
    }
