"""Layers that the engine reworks, by repackings that no engine has. test_repacking.py has vLLM's own."""

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import Parameter
from toy_engine import ADDRESS, checkpoint, found

from rxhash import MismatchError, diff, digest, verify


def in_place(layer):
    layer.gate_up.copy_(layer.gate_up.roll(1, 0))


def into_another_shape(layer):
    layer.gate_up = Parameter(layer.gate_up.view(6, 4).t().roll(1, 0).reshape(-1).clone())


def under_another_name(layer):
    if hasattr(layer, "gate_up"):
        layer.packed = Parameter(layer.gate_up.float() * 3)
        del layer.gate_up


def by_a_kernel(layer):
    """It writes through the tensor's address, as a Triton kernel does, and torch sees none of that."""
    import ctypes

    ctypes.memset(layer.gate_up.data_ptr(), ctypes.string_at(layer.gate_up.data_ptr(), 1)[0] + 1 & 255, 1)


def derives(layer):
    layer.sums = layer.gate_up.float().sum(0)


def reload(engine, weights):
    """As vLLM's layerwise reload does, it first gives the layer the form in which it is loaded."""
    for rank in engine.ranks:
        rank.served.gate_up = Parameter(torch.empty(6, 4, dtype=torch.bfloat16))
    engine.load(weights)


def kinds(reference, **options):
    return {kind for kind, *_ in found(reference, **options)}


REPACKINGS = pytest.mark.parametrize(
    "repack", [in_place, into_another_shape, under_another_name, by_a_kernel]
)
REFERENCES = pytest.mark.parametrize("reference", [dict, digest])


@REPACKINGS
@REFERENCES
def test_only_a_healthy_layer_passes(serve, repack, reference, tmp_path):
    save_file(first := checkpoint(0), tmp_path / "model.safetensors")
    engine = serve(first, repack=repack, is_sealed=True, folder=tmp_path)
    assert found(reference(first)) == []
    assert digest(ADDRESS) == digest(first)

    second = checkpoint(1)
    reload(engine, second)
    assert kinds(reference(second)) == {"changed"}  # It is loaded, and not processed.
    engine.process()
    assert found(reference(second)) == []
    assert digest(ADDRESS) == digest(second)

    stale = second | {"up.weight": first["up.weight"]}
    assert found(reference(stale)) == [("changed", "up.weight", "on ranks 0, 1")]

    served = engine.ranks[1].served
    bits = (
        getattr(served, "packed" if repack is under_another_name else "gate_up")
        .data.view(-1)
        .view(torch.uint8)
    )
    bits[5] ^= 1
    with pytest.raises(MismatchError) as raised:
        verify(ADDRESS, against=reference(second), include="up.*")
    assert (raised.value.names, raised.value.ranks) == (["up.weight"], [1])
    bits[5] ^= 1

    engine.process()
    assert kinds(reference(second)) == (set() if repack is under_another_name else {"changed"})


@pytest.mark.parametrize("repack", [in_place, into_another_shape, under_another_name, by_a_kernel, derives])
def test_without_a_seal_it_is_unproved_even_where_its_bytes_are_equal(serve, repack):
    engine = serve(weights := checkpoint(), repack=repack)
    reload(engine, weights)
    result = diff(weights, ADDRESS)
    assert {each.kind for each in result.findings} == {"unchecked"}
    assert "up.weight" in {each.name for each in result.findings}
    assert ("VLLM_PLUGINS" in str(result), "--allow" in str(result)) == (True, False)


def test_what_is_derived_must_be_derived_again(serve):
    engine = serve(checkpoint(0), repack=derives, is_sealed=True)
    assert found(checkpoint(0)) == []
    engine.load(weights := checkpoint(1))
    assert kinds(weights) == {"changed"}
    engine.process()
    assert found(weights) == []
    engine.ranks[0].served.sums[0] += 1
    assert kinds(weights) == {"changed"}


def test_processing_that_is_skipped_the_second_time_is_no_seal(serve):
    def once(layer):
        if not hasattr(layer, "is_done"):
            layer.is_done = True
            in_place(layer)

    engine = serve(checkpoint(0), repack=once, is_sealed=True)
    engine.load(weights := checkpoint(1))
    engine.process()
    assert kinds(weights) == {"changed"}


def test_processing_that_happens_to_change_nothing_is_healthy(serve):
    engine = serve(weights := checkpoint(), repack=lambda layer: layer.gate_up.abs_(), is_sealed=True)
    engine.process()
    assert found(weights) == []
    positive = {name: each.abs() for name, each in weights.items()}
    engine.load(positive)
    engine.process()
    assert found(positive) == []
    engine.load(weights)
    assert kinds(weights) == {"changed"}


@pytest.mark.parametrize("is_sealed", [False, True])
def test_a_layer_that_is_only_copied_needs_no_processing(serve, is_sealed, monkeypatch):
    def copy(layer):
        layer.gate_up.data = torch.nn.functional.pad(layer.gate_up.data, (0, 4))[:, :4]

    engine = serve(checkpoint(0), repack=copy, is_sealed=is_sealed)
    engine.load(weights := checkpoint(1))
    assert found(weights) == []
    hashed = []
    monkeypatch.setattr("rxhash._engines.seals.digests_of", lambda *given: hashed.append(given))
    engine.process()
    assert hashed == []


def test_an_engine_that_started_with_no_weights(serve):
    engine = serve({}, repack=in_place, is_sealed=True)
    weights = checkpoint()
    assert {("unchecked", "up.weight")} <= {each[:2] for each in found(weights)}
    for rank in engine.ranks:
        rank.served.load_weights([(name, each.clone()) for name, each in weights.items()])
    engine.process()
    assert found(digest(weights)) == []
