"""Creates a recorded init, and proves that a restore restored it."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping
from typing import Any

from tinker import AdamParams, ServiceClient, TrainingClient
from tinker.types import WeightsInfoResponse
from tinker_cookbook.renderers import Renderer

from .._adapters.config import CONFIG
from .._adapters.gate import failures
from .._base.parsing import JsonMapping, JsonObject
from .._base.side_file import UNORDERED
from .._base.text import StrPath, listed, printable
from .._base.writing import check_creatable, write_json
from .._errors import FormatError, MismatchError, warn
from .._parity.statistics import describe_mismatch
from ..parity import parity_errors
from ._batch import FixedBatch, TokenizerSource, fixed_batch, probe, renderer_name
from ._records import FORMAT, VERSION, Expectation, read_record
from ._sdk import (
    TTL,
    ConnectedClient,
    Export,
    NoAdapterError,
    adapter_hash,
    export_of,
    fresh_client,
    rest_client,
    restored_client,
    unique_name,
    wait,
)

# Proves that a save and a load bring the optimizer's state back, which no server lets a client read.
#
# The state shows only in the next step. So the client that saved and the client that loaded take the same
# step, and must end alike. A third client loads the weights alone and must end elsewhere: otherwise the step
# does not depend on the state, and the agreement of the first two would prove nothing.

#: A fresh LoRA's A factors get no gradient while B is zero, so their moments fill only in the second step.
WARM_UP_STEPS = 2
LEARNING_RATE = 1e-3
#: Under a tolerance, the restored client must be this many times nearer than the one without the state.
#: Otherwise noise alone could put one of two equally wrong clients on each side of the tolerance.
MARGIN = 10


def _step(client: TrainingClient, batch: FixedBatch) -> None:
    wait(client.forward_backward(batch.datums, "cross_entropy"), "run the backward pass")
    wait(client.optim_step(AdamParams(learning_rate=LEARNING_RATE)), "take an optimizer step")


def _reversed(batch: FixedBatch) -> FixedBatch:
    """The batch with the opposite gradient. On a repeated gradient, Adam moves alike with any history."""
    return FixedBatch([{**row, "weights": [-weight for weight in row["weights"]]} for row in batch.rows])


def _optimizer_report(
    service: ServiceClient, scratch: TrainingClient, batch: FixedBatch, atol: float, rtol: float
) -> JsonObject:
    """`scratch` is trained, so it must be a client that rxhash made for itself."""
    for _ in range(WARM_UP_STEPS):
        _step(scratch, batch)
    uri = wait(scratch.save_state(unique_name("optimizer"), ttl_seconds=TTL), "save the checkpoint").path
    loading = service.create_training_client_from_state_with_optimizer(uri)
    restored = wait(loading, "load the checkpoint with its optimizer")
    report: JsonObject = {"passed": False, "identical": None, "checkpoint_uri": uri}
    report |= dict.fromkeys(("parity", "weights_only_parity", "weights_identical"))
    saved, loaded = (probe(client, batch)["logprobs"] for client in (scratch, restored))
    if describe_mismatch(saved, loaded, atol, rtol):
        errors = parity_errors(saved, loaded)
        note = (
            f"not checked: a trained checkpoint's outputs moved by up to {errors['max_abs']:.3g} once loaded, "
            "before any step. If that is the server's noise, give atol= (--atol)"
        )
        return report | {"note": note, "parity": errors}

    clients = scratch, restored, restored_client(service, uri)
    for client in clients:
        _step(client, _reversed(batch))
    expected, actual, without = (probe(client, batch)["logprobs"] for client in clients)
    errors, control = parity_errors(expected, actual), parity_errors(expected, without)
    report |= {"parity": errors, "weights_only_parity": control}
    error, effect = errors["max_abs"], control["max_abs"]
    sizes = f"the largest error is {error:.3g}, and {effect:.3g} with the weights alone"
    if describe_mismatch(expected, actual, atol, rtol):
        is_lost = parity_errors(without, actual)["max_abs"] * MARGIN < error
        cause = "the step is that of an empty optimizer" if is_lost else "the same step gave other outputs"
        return report | {"identical": False, "note": f"different: {cause}; {sizes}"}
    if not describe_mismatch(expected, without, atol, rtol) or effect <= MARGIN * error:
        remedy = (
            "Lower the tolerance" if effect else "Check that the server trains, and can load weights alone"
        )
        return report | {"note": f"not proved: a load without the state does as well; {sizes}. {remedy}"}
    if error:
        return report | {"passed": True, "identical": False, "note": f"within tolerance: {sizes}"}
    # One batch's outputs may not show every weight. A tolerance allows the step to round otherwise.
    compared = "outputs"
    if not (atol or rtol):
        try:
            same = adapter_hash(scratch).adapter_sha256 == adapter_hash(restored).adapter_sha256
        except NoAdapterError as failure:
            return report | {"note": f"not checked: the weights after the step could not be read. {failure}"}
        report["weights_identical"] = same
        if not same:
            return report | {"identical": False, "note": "different: the same step gave other weights"}
        compared = "weights and outputs"
    note = f"bit-identical {compared} after one step; the weights alone are off by {effect:.3g}"
    return report | {"passed": True, "identical": True, "note": note}


#: These keys of adapter_config.json say where an adapter came from, or how it is trained or loaded. Any other
#: key, even an unknown one, is taken to change what the adapter computes.
_NO_EFFECT = (
    "base_model_name_or_path",
    "revision",
    "auto_mapping",
    "peft_version",
    "transformers_version",
    "inference_mode",
    "lora_dropout",
    "runtime_config",
)
#: PEFT's defaults, where they are not null, false or empty.
_DEFAULTS = {
    "peft_type": "LORA",
    "r": 8,
    "lora_alpha": 8,
    "bias": "none",
    "init_lora_weights": True,
    "megatron_core": "megatron.core",
    "qalora_group_size": 16,
}


def create_init(
    service: ServiceClient,
    base_model: str,
    *,
    renderer: Renderer | str,
    rank: int = 32,
    seed: int = 0,
    tokenizer: TokenizerSource | None = None,
    batch: FixedBatch | None = None,
    out: StrPath | None = None,
) -> dict[str, Any]:
    """Make a fresh LoRA, probe it, save it, and return a record that `verify_restore` can check.

    Raises `MismatchError` if the adapter is not fresh or not of that rank.

    Args:
        renderer, tokenizer: As for `fixed_batch`. The tokenizer's default is the base model's.
        batch: What to probe with. The default is the built-in conversation.
        out: A new file to write the record to.
    """
    started = time.monotonic()
    if out is not None:
        check_creatable(out)
    batch = batch or fixed_batch(renderer=renderer, tokenizer=tokenizer or base_model)
    client = fresh_client(service, base_model, rank, seed, renderer_name(renderer))
    outputs = probe(client, batch)
    uri = wait(client.save_state(unique_name("init")), "save the checkpoint").path
    weights_info = _weights_info(client, uri)
    adapter = None
    settings = None
    no_export = None
    try:
        export = export_of(client)
    except NoAdapterError as error:
        if not error.has_no_route:
            raise
        no_export = str(error)
        warn(
            "The server can't export, so the record has no adapter digests, and no restore can be proved by it."
        )
    else:
        adapter = export.report.to_dict()
        settings = settings_of(export.config)
    failed = failures(adapter, "fresh", rank) if adapter else []
    if weights_info.lora_rank not in (None, rank):
        failed.append(f"the server says that it has rank {weights_info.lora_rank}, not {rank}")
    if failed:
        raise MismatchError(f"{uri} is no valid init: {'; '.join(failed)}.")
    record = {
        "format": FORMAT,
        "version": VERSION,
        "checkpoint_uri": uri,
        "base_model": base_model,
        "rank": rank,
        "seed": seed,
        "renderer": renderer_name(renderer),
        "client_info": client.get_info().model_dump(mode="json"),
        "weights_info": weights_info.model_dump(mode="json"),
        "batch": batch.rows,
        "batch_sha256": batch.sha256,
        "legacy_batch_sha256": batch.legacy_sha256,
        **outputs,
        "adapter": adapter,
        "adapter_settings": settings,
        "adapter_unavailable": no_export,
        "seconds": round(time.monotonic() - started, 3),
    }
    if out is not None:
        write_json(os.fspath(out), record, overwrite=False)
    return record


def base_model_of(service: ServiceClient, uri: str) -> str:
    return str(_weights_info(service, uri).base_model)


def _weights_info(client: ConnectedClient, uri: str) -> WeightsInfoResponse:
    return wait(rest_client(client).get_weights_info_by_tinker_path(uri), "describe the checkpoint")


def _is_default(key: str, value: object) -> bool:
    if key in _DEFAULTS:
        return value == _DEFAULTS[key]
    # A 0 is set, as it is in `layers_to_transform`.
    return value is None or value is False or value in ([], {})


def settings_of(config: object) -> JsonObject:
    """What an adapter_config.json sets that bears on what the adapter computes, in one spelling."""
    settings: JsonObject = {}
    if not isinstance(config, dict):
        return settings
    for key, value in config.items():
        if key in _NO_EFFECT or _is_default(key, value):
            continue
        if key in (*UNORDERED, "modules_to_save", "layers_to_transform") and isinstance(value, list):
            settings[key] = sorted(value, key=str)
        elif key.endswith("_pattern") and isinstance(value, dict) and len(set(map(str, value.values()))) > 1:
            # PEFT takes the first pattern that matches, so here the order counts.
            settings[key] = [list(item) for item in value.items()]
        else:
            settings[key] = value
    return settings


def _changed_settings(before: JsonMapping, now: JsonMapping) -> dict[str, str]:
    """Says how each setting that differs has changed, by its key."""

    def describe(settings: JsonMapping, key: str) -> str:
        return printable(json.dumps(settings.get(key, _DEFAULTS.get(key))))

    changes = {}
    for key in sorted({*before, *now}):
        if key not in before or key not in now or before[key] != now[key]:
            changes[key] = f"{printable(key)} was {describe(before, key)}, and is {describe(now, key)}"
    return changes


def _differing_files(recorded: JsonMapping, actual: JsonObject) -> list[str]:
    """The files beside the weights that the two exports don't have alike."""
    before, now = recorded.get("files"), actual["files"]
    before = before if isinstance(before, Mapping) else {}
    names = {str(name) for name in (*before, *now) if before.get(name) != now.get(name)}
    return sorted(name for name in names if not name.endswith(".safetensors"))


def _beside_weights(expected: Expectation, export: Export) -> JsonObject:
    """The verdict on two exports with equal tensors. A fresh adapter's outputs can't show its config."""
    actual = export.report.to_dict()
    files = _differing_files(expected.adapter, actual)
    configs = {expected.adapter.get("config_file", CONFIG), actual["config_file"]}
    if expected.settings is not None:
        changes = _changed_settings(expected.settings, settings_of(export.config))
        if changes:
            note = f"different: {'; '.join(changes.values())}"
            return {"identical": False, "passed": False, "note": note, "changed_settings": list(changes)}
    elif configs.intersection(files):
        note = (
            f"not proved: the tensors are identical, but {CONFIG} has changed, and the record holds only "
            "that file's digest. Record a new init, which holds the settings"
        )
        return {"identical": None, "passed": False, "note": note}
    unchecked = [name for name in files if name not in configs]
    if unchecked:
        warn(f"The exports also differ in {listed(unchecked)}, which the verdict does not cover.")
        return {"note": f"identical, with {listed(unchecked)} unchecked", "unchecked": unchecked}
    return {"note": "identical"}


def _weights_report(client: TrainingClient, expected: Expectation) -> JsonObject:
    report: JsonObject = {
        "identical": None,
        "expected": expected.adapter_sha256,
        "actual": None,
        "passed": False,
    }
    # A fresh adapter's outputs equal the base model's, so outputs alone can't tell two inits apart.
    if expected.adapter_sha256 is None:
        remedy = "Record a new init on a server that can export"
        return report | {"note": f"not checked: the record has no adapter digest. {remedy}"}
    try:
        export = export_of(client)
    except NoAdapterError as error:
        return report | {"note": f"not checked, so the restore is unproved. {error}"}
    actual = export.report.adapter_sha256
    same = actual == expected.adapter_sha256
    report |= {"identical": same, "actual": actual, "passed": same}
    if not same:
        return report | {"note": "different"}
    return report | _beside_weights(expected, export)


def _outputs_report(outputs: JsonObject, expected: Expectation, atol: float, rtol: float) -> JsonObject:
    same = outputs["fingerprint"] == expected.fingerprint
    report = {"identical": same, "expected": expected.fingerprint, "actual": outputs["fingerprint"]}
    if same:
        return report | {"passed": True, "note": "bit-identical", "parity": None}
    if expected.batch is None:  # A few logprobs can show a difference, but can't vouch for the rest.
        errors = parity_errors(expected.logprobs, outputs["logprobs"][0][: len(expected.logprobs)])
        passed, scope = False, f" in the first {errors['count']}"
    else:
        errors, scope = parity_errors(expected.logprobs, outputs["logprobs"]), ""
        passed = not describe_mismatch(expected.logprobs, outputs["logprobs"], atol, rtol)
    note = f"{'within tolerance' if passed else 'different'}: the largest error{scope} is {errors['max_abs']:.3g}"
    return report | {"passed": passed, "note": note, "parity": errors}


def verify_restore(
    service: ServiceClient,
    record: Mapping[str, object] | StrPath,
    *,
    batch: FixedBatch | None = None,
    atol: float = 0.0,
    rtol: float = 0.0,
    optimizer: bool = False,
) -> dict[str, Any]:
    """Load a record's checkpoint into a new client, and report on `weights` and on `outputs`.

    Raises `MismatchError`, which has the `report`, if either differs or the weights could not be checked.

    Args:
        record: What `create_init` returned or wrote, or a record with `init_checkpoint_uri`.
        batch: For that older record, the `fixed_batch` of its conversation and renderer.
        atol, rtol: How far outputs that are not bit-identical may be apart.
        optimizer: Also report on `optimizer`: whether its state survives a save and a load on this server.
            That trains a copy of the checkpoint for three steps, and leaves the checkpoint as it is.
    """
    expected = read_record(record)
    if expected.batch is None and (batch is None or batch.legacy_sha256 != expected.legacy_sha256):
        cause = (
            "it holds only the digest of its batch"
            if batch is None
            else "its fixed_batch_sha256 is not this batch's"
        )
        raise FormatError(
            f"{expected.label}: {cause}. Give the conversation, renderer and tokenizer that made it."
        )
    batch = expected.batch or batch
    assert batch is not None
    client = restored_client(service, expected.checkpoint_uri)
    outputs = _outputs_report(probe(client, batch), expected, atol, rtol)
    weights = _weights_report(client, expected)
    parts = {"weights": weights, "outputs": outputs}
    if optimizer:  # This comes last, because it trains the client.
        parts["optimizer"] = _optimizer_report(service, client, batch, atol, rtol)
    passed = all(part["passed"] for part in parts.values())
    report = {"passed": passed, "checkpoint_uri": expected.checkpoint_uri, **parts}
    if not passed:
        raise MismatchError(describe_restore(report), report=report)
    return report


def describe_restore(report: JsonObject) -> str:
    parts = [part for part in ("weights", "outputs", "optimizer") if part in report]
    width = max(map(len, parts))
    lines = [f"{'PASSED' if report['passed'] else 'FAILED'}: {printable(report['checkpoint_uri'])}"]
    for part in parts:
        lines.append(f"{part:<{width}}  {report[part]['note']}")
    return "\n".join(lines)
