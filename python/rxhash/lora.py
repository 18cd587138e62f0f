"""Digests, ranks and freshness of LoRA adapters."""

from __future__ import annotations

import copy
import dataclasses
import re
from collections import Counter
from typing import Any

from . import _manifest
from ._adapters.config import AdapterConfig, is_snapshot
from ._adapters.factors import factor_named
from ._adapters.gate import describe_wrong_ranks
from ._adapters.pairs import FactorPair, is_zero_bytes, other_changes, pair_up
from ._adapters.reading import AdapterContents, gguf_error, read_adapter
from ._base.text import counted, listed, quoted
from ._errors import FormatError, warn
from ._frameworks.opening import is_module
from ._hashing.options import DigestOptions
from ._hashing.workers import Progress, Workers
from ._manifest import Manifest

__all__ = ["AdapterReport", "inspect"]

#: Files that may hold tensors too. Their bytes are hashed, though their tensors may not have been looked at.
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".npz", ".npy")
_LYCORIS = re.compile(r"\.(hada_w1_a|lokr_w[12](_a)?)(\.|$)")


@dataclasses.dataclass(frozen=True)
class AdapterReport:
    """What `inspect` found. `manifest` holds the `tree` digests."""

    adapter_sha256: str
    manifest: Manifest
    _facts: dict[str, Any] = dataclasses.field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The whole report as plain JSON values."""
        return copy.deepcopy(self._facts)


def inspect(source: object, *, threads: int | None = None, progress: Progress | None = None) -> AdapterReport:
    """Read an adapter in one pass.

    Args:
        source: A folder, a safetensors or torch file, or a tar archive (as a path, URL or file
            object), a mapping of file names to URLs, or a live PEFT model.
    """
    contents, faults = _read(source, Workers(threads, progress))
    return _report(contents, contents.config(), faults)


def _inspect_on_base(
    source: object, base: object, threads: int | None, progress: Progress | None
) -> AdapterReport:
    """The report of `rxhash lora --base`, which also says which factors fit no weight of the base."""
    from ._adapters.factors import refuse_other_namings, unadapted_weights, unfit_factors
    from ._adapters.opening import read_base

    contents, faults = _read(source, Workers(threads, progress))
    config = contents.config()
    report = _report(contents, config, faults)
    shapes = {name: row.shape for name, row in report.manifest.tensors.items()}
    refuse_other_namings(contents.label, shapes, "Leave out --base.")
    if "layer_replication" in config.variants:
        raise FormatError(
            f"{contents.label}: its config sets layer_replication, so its layers are not numbered as the "
            "base's are, and rxhash can't fit them. Leave out --base."
        )
    weights = read_base(base, DigestOptions(threads=threads))
    fit = {
        "unfit_factors": unfit_factors(shapes, weights, config),
        "unadapted_weights": unadapted_weights(shapes, weights, config),
    }
    return dataclasses.replace(report, _facts=report._facts | fit)


def _no_weights_error(contents: AdapterContents) -> FormatError:
    weights = any(name.endswith(".safetensors") for name in contents.files)
    others = [name for name in contents.files if name.lower().endswith(_OTHER_WEIGHTS)]
    if not weights and others and all(name.lower().endswith(".gguf") for name in others):
        return gguf_error(contents.label)
    cause = (
        "its weights file has no tensors"
        if weights
        else "it has no .safetensors file, nor an adapter_model.bin with tensors"
    )
    folders = [name for name in contents.skipped if name.endswith("/") and not name.startswith(".")]
    remedy = f"Export it again, or give a subfolder: {listed(folders)}" if folders else "Export it again"
    if others and not weights and (len(contents.files) > 1 or not contents.label.endswith(others[0])):
        remedy += f". If the adapter is one of {listed(others)}, give that file"
    return FormatError(f"{contents.label}: {cause}, so there is no adapter to check. {remedy}.")


def _report(contents: AdapterContents, config: AdapterConfig, faults: list[str]) -> AdapterReport:
    if not contents.tensors:
        raise _no_weights_error(contents)
    manifest = _manifest.build("tree", contents.tensors)
    tensors = {
        name: {"shape": list(row.shape), "dtype": row.dtype, "all_zero": is_zero_bytes(row)}
        for name, row in manifest.tensors.items()
    }
    facts: dict[str, object] = {
        "files": contents.files,
        "tensors": tensors,
        "adapter_sha256": contents.adapter_sha256,
    }
    facts |= _factor_facts(contents, config, manifest, faults) | {"digest": str(manifest)}
    return AdapterReport(contents.adapter_sha256, manifest, facts)


def _read(source: object, workers: Workers) -> tuple[AdapterContents, list[str]]:
    if not is_module(source):
        return read_adapter(source, workers), []
    from ._adapters.live import read_live_adapter  # It loads torch.

    return read_live_adapter(source, workers)


def _unread_weights(contents: AdapterContents) -> list[str]:
    read = {numbers.file for numbers in contents.numbers.values()}
    return [
        name
        for name in contents.files
        if name not in read and (name.lower().endswith(_OTHER_WEIGHTS) or is_snapshot(name, contents.files))
    ]


def _problems(contents: AdapterContents, pairs: list[FactorPair], config: AdapterConfig) -> list[str]:
    """What makes the adapter neither fresh nor trained, however its other pairs are."""
    faults: dict[str, list[str]] = {}
    for name, numbers in sorted(contents.numbers.items()):
        if numbers.flaw:
            faults.setdefault(f"there is {numbers.flaw} in", []).append(name)
    for pair in pairs:
        if defect := pair.defect():
            faults.setdefault(f"a pair is broken, as {defect}:", []).append(pair.name)
    return [f"{fault} {listed(names, 2)}" for fault, names in faults.items()] + config.problems()


def _why_not_trained(pairs: list[FactorPair], untrained: dict[str, str]) -> list[str]:
    """Judge each adapter in the source by itself, so that a trained one does not vouch for another."""
    adapters: dict[object, list[str]] = {}
    for pair in pairs:
        adapters.setdefault(pair.owner, []).append(pair.name)
    reasons = []
    for names in adapters.values():
        if all(name in untrained for name in names):
            which = f" in the adapter that has {quoted(names[0])}" if len(adapters) > 1 else ""
            causes = Counter(untrained[name] for name in names)
            reasons += [f"{cause} in {counted(count, 'pair')}{which}" for cause, count in causes.items()]
    shards = {pair.name: shard for pair in pairs if not pair.may_be_fused and (shard := pair.lone_shard())}
    if shards:
        name, (number, count) = min(shards.items())
        reasons.append(
            f"B is zero outside one rank's rows in {counted(len(shards), 'pair')}, such as shard {number} of {count} "
            f"of {quoted(name)}, as when it is saved without being gathered"
        )
    return reasons


def _factor_facts(
    contents: AdapterContents, config: AdapterConfig, manifest: Manifest, faults: list[str]
) -> dict[str, object]:
    pairs = pair_up(contents, manifest.tensors)
    zero = {
        side: [is_zero_bytes(pair.factors[side]) for pair in pairs if side in pair.factors] for side in "AB"
    }
    if not pairs and any(map(_LYCORIS.search, manifest.tensors)):
        raise FormatError(
            f"{contents.label}: it is a LoHa or LoKr adapter, whose update is no product of two factors. "
            "Use `rxhash hash`, `diff` or `scan` on it."
        )
    if not zero["A"] or not zero["B"]:
        raise FormatError(
            f"{contents.label}: it lacks lora_A or lora_B factors, so it is no LoRA adapter. Its tensors are "
            f"{listed(manifest.tensors, 2)}. Use `rxhash hash` for other weights."
        )
    ranks = {rank for pair in pairs for rank in pair.ranks(config)}
    misranked = {}
    for pair in pairs:
        declared = pair.other_declared_rank(config)
        if declared is not None:
            misranked[pair.name] = declared
    if misranked:
        warn(f"{contents.label}: {describe_wrong_ranks(misranked)}.")
    untargeted = [pair.name for pair in pairs if pair.is_untargeted(config)]
    problems = _problems(contents, pairs, config) + faults
    if untargeted:
        problems.append(f"the config does not target the module of {listed(untargeted, 2)}")
    untrained = {pair.name: reason for pair in pairs if (reason := pair.why_untrained(config))}
    not_fresh = problems or sorted(
        {reason for pair in pairs if (reason := pair.why_not_fresh())} | other_changes(contents.numbers)
    )
    not_trained = problems or _why_not_trained(pairs, untrained)
    scales = {name for pair in pairs for name in pair.scales}
    return {
        "ranks_in_adapter": sorted(ranks),
        "n_lora_A": len(zero["A"]),
        "n_lora_B": len(zero["B"]),
        "n_placeholders": sum(not row.nbytes for name, row in manifest.tensors.items() if factor_named(name)),
        "all_B_zero": all(zero["B"]),
        "all_A_nonzero": not any(zero["A"]),
        "fresh": not not_fresh,
        "trained": not not_trained,
        "config_rank": config.rank,
        "ranks_match_config": not misranked if config.ranks else None,
        "misranked_pairs": misranked,
        "untargeted_pairs": untargeted,
        "config_file": config.file,
        "config_scale": config.scale_facts(),
        "nonzero_init": config.nonzero_init,
        "n_pairs": len(pairs),
        "n_trained_pairs": len(pairs) - len(untrained),
        "untrained_pairs": untrained,
        "problems": problems,
        "why_not_fresh": not_fresh,
        "why_not_trained": not_trained,
        "other_tensors": [name for name in manifest.tensors if not factor_named(name) and name not in scales],
        "unchecked": [
            *(name for name in contents.configs if name != config.file),
            *_unread_weights(contents),
            *contents.skipped,
        ],
    }
