"""Compares a module that is seen as a checkpoint, with the allowances that its loader makes and no others."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from .. import _manifest, _native
from .._base.dtypes import BITS
from .._base.extras import SideFile
from .._formats.side_files import json_keys
from .._frameworks.torch.loaders.view import CheckpointView, Fault
from .._hashing.transforms import Transforms
from .._tensor.views import before_cast, cast_to
from .compare import by_kind, compare, in_report_order
from .findings import Finding, Unchecked, Weight
from .opening import EXPECTED
from .pairing.pairs import Pairing
from .revision import Reviser, Revision
from .sides import Side
from .summary import Summary

_CONFIG = "adapter_config.json"
#: Saving or loading an adapter changes these keys of its config, and none changes what it computes.
_BOOKKEEPING = ("inference_mode", "auto_mapping", "base_model_name_or_path", "peft_version", "revision")
_UNSET = ("null", "false", "{}", "[]")


def _rebuilt(
    side: Side, without: Mapping[str, str], ties: Mapping[str, str], files: Mapping[str, SideFile]
) -> Side:
    old = side.manifest
    aliases = {alias: name for alias, name in old.aliases.items() if alias not in without}
    needed = set(aliases.values())
    rows = [row for name, row in old.tensors.items() if name not in without or name in needed]
    aliases |= {name: side.names[twin] for name, twin in ties.items() if twin in side.names}
    extras = {name: extra for name, extra in _manifest.extras_of(old).items() if name not in without}
    return side.with_manifest(
        _manifest.build(old.scheme, rows, aliases, old.buffers.values(), extras, old.options, files)
    )


def _config_file(view: CheckpointView, saved: SideFile | None) -> dict[str, SideFile]:
    """The adapter_config.json that the module would write, if it has an adapter."""
    if view.adapter_config is None:
        return {}
    keys = {key: each for key, each in json_keys(view.adapter_config) if not key.startswith(_BOOKKEEPING)}
    if saved and saved.keys is not None:
        # An older PEFT wrote fewer keys. Those that are unset here say nothing that its file doesn't.
        keys = {key: each for key, each in keys.items() if key in saved.keys or each.text not in _UNSET}
        keys |= {key: each for key, each in saved.keys.items() if key.startswith(_BOOKKEEPING)}
    return {_CONFIG: SideFile(keys)}


def _is_exactly_widened(name: str, module: Side, checkpoint: Side) -> bool:
    """Whether the module's float32 tensor has exactly the values that the checkpoint stores."""
    if name not in module.names or name not in checkpoint.names:
        return False
    live, saved = module.tensor(name), checkpoint.tensor(name)
    stored = saved.data and before_cast(saved.data)  # The loader did not apply the caller's cast to it.
    dtype = (stored or saved.entry).dtype
    live_data = live.data and before_cast(live.data)
    if (live_data or live.entry).dtype != "F32" or live.entry.shape != saved.entry.shape:
        return False
    if dtype not in _native.FLOATS or BITS[dtype] > 32:
        return False
    digest = live.entry.digest if live_data in (None, live.data) else module.digest_as(live_data, name)
    if stored:
        return checkpoint.digest_as(stored if dtype == "F32" else cast_to(stored, "F32"), name) == digest
    if not live_data or dtype == "F32":
        return False
    # Narrowing must lose nothing, or it could hide a change in the low bits.
    narrowed = cast_to(live_data, dtype)
    return (
        module.digest_as(narrowed, name) == saved.entry.digest
        and module.digest_as(cast_to(narrowed, "F32"), name) == digest
    )


def with_faults(summary: Summary, faults: Sequence[Fault], place: int) -> Summary:
    """`place` says which side the module is."""
    turned = {"missing": "unexpected"} if place == EXPECTED else {}
    more = [Finding(turned.get(kind, kind), name, detail=detail) for kind, name, detail in faults]
    return dataclasses.replace(summary, findings=by_kind([*summary.findings, *more])) if more else summary


def compare_viewed(
    pair: tuple[Side, Side],
    place: int,
    view: CheckpointView,
    transforms: Transforms,
    values: bool,
    revise: Reviser | None = None,
) -> Summary:
    """`pair[place]` is the module, digested through `view`."""
    module, checkpoint = pair[place], pair[1 - place]
    files = checkpoint.manifest._files
    loaded = _rebuilt(checkpoint, view.ignored, view.ties, files)
    if config := _config_file(view, files.get(_CONFIG)):
        module = _rebuilt(module, {}, {}, config)
    judged = set[str]()

    def noting(expected: Side, actual: Side, pairing: Pairing, values: bool) -> Revision:
        revision = revise(expected, actual, pairing, values) if revise else Revision()
        judged.update(revision.judged)
        return revision

    expected, actual = (module, loaded) if place == EXPECTED else (loaded, module)
    summary = compare(expected, actual, values, noting if revise else None)

    def is_by_the_loader(finding: Finding) -> bool:
        name = finding.name
        has_two_dtypes = (
            name in module.names
            and name in loaded.names
            and (module.entry(name).dtype != loaded.entry(name).dtype)
        )
        if name in judged:  # Its values have a finding of their own, which the loader does not excuse.
            is_cast = has_two_dtypes and finding.kind in ("widened", "rounded")
            return is_cast and module.entry(name).dtype == "F32" and view.is_kept_wide(name)
        return has_two_dtypes and _is_exactly_widened(name, module, loaded) and view.is_kept_wide(name)

    passed_over = (
        Unchecked(name, Weight.SUSPECT, reason)
        for name, reason in (view.ignored | view.left_out).items()
        if transforms.keeps(name)
    )
    unchecked = in_report_order((*summary.unchecked_entries, *passed_over))
    summary = dataclasses.replace(
        summary,
        findings=[finding for finding in summary.findings if not is_by_the_loader(finding)],
        expected=str(pair[0].manifest),
        actual=str(pair[1].manifest),
        unchecked=len(unchecked),
        unchecked_entries=unchecked,
        followed=view.description,
    )
    return with_faults(summary, view.faults, place)
