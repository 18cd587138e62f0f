"""Proves that a save and a load bring the optimizer's state back, which no server lets a client read.

The state shows only in the next step. So the client that saved and the client that loaded take the same
step, and must end alike. A third client loads the weights alone and must end elsewhere: otherwise the
step does not depend on the state, and the agreement of the first two would prove nothing.
"""

from __future__ import annotations

from tinker import AdamParams, ServiceClient, TrainingClient

from .._base.parsing import JsonObject
from .._parity.statistics import describe_mismatch
from ..parity import parity_errors
from ._batch import FixedBatch, probe
from ._export import TTL, NoAdapterError, adapter_hash
from ._sdk import restored_client, unique_name, wait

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


def optimizer_report(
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
        note = "not checked: a trained checkpoint gave other outputs once loaded, before any step"
        return report | {"note": note, "parity": parity_errors(saved, loaded)}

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
