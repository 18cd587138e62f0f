"""Real Megatron-Core models on gloo ranks."""

import pytest
import torch
from megatron_support import for_training, gpt, save, sharded_state, train_step
from stacks import on_ranks

import rxhash
from rxhash import FormatError, MismatchError, distributed

EMBEDDING = "embedding.word_embeddings.weight"
NORM = "decoder.final_layernorm.weight"


def refused(source, says):
    with pytest.raises(FormatError, match=says):
        distributed.digest(source)


def healthy(rank, folder, layouts, model):
    manifests = []
    for number, layout in enumerate(layouts):
        stages = gpt(**layout, **model)
        manifest = distributed.digest(stages)
        saved = save(folder / str(number), stages)
        assert manifest.tensors == rxhash.digest(saved).tensors
        assert manifest.extras == rxhash.digest(saved).extras
        assert distributed.digest(sharded_state(stages)) == manifest
        assert rxhash.verify(stages if len(stages) > 1 else stages[0], against=saved).passed
        manifests.append(manifest)
    assert len({each.digest for each in manifests}) == 1
    with pytest.raises(FormatError, match=r"distributed\.digest"):
        rxhash.digest(stages[0])


def test_every_layout_has_the_digest_of_its_checkpoint(tmp_path):
    layouts = [{"tp": 2}, {"pp": 2, "virtual": 2}, {"ep": 2}]
    on_ranks(2, healthy, tmp_path, layouts, {"experts": 4, "tied": True, "bf16": True})


def drifted(layout, name, on, names, blamed):
    (model,) = gpt(**layout, tied=True)
    distributed.check_replicas(model)
    if torch.distributed.get_rank() == on:
        model.get_parameter(name).data.view(-1)[-1] += 1
    for check in (distributed.check_replicas, distributed.digest):
        with pytest.raises(MismatchError) as caught:
            check(model)
        assert (caught.value.names, caught.value.ranks) == (names, blamed)
        assert str(on) in str(caught.value)


def broken(rank, folder):
    drifted({"tp": 2}, NORM, 1, [NORM], [])
    drifted({"pp": 2}, "output_layer.weight", 1, [EMBEDDING], [])
    name = "decoder.layers.1.mlp.linear_fc2.weight"
    drifted({}, name, 1, ["decoder.layers.mlp.linear_fc2.weight"], [])

    (model,) = gpt(tp=2)
    save(folder, [model])
    model.get_parameter(name).data[0, 0] += rank
    with pytest.raises(MismatchError) as caught:
        rxhash.verify(model, against=folder)
    assert [finding.name for finding in caught.value.diff.findings] == [
        "decoder.layers.mlp.linear_fc2.weight"
    ]

    (other,) = gpt(tp=2)
    refused({"policy": model.sharded_state_dict(), "reference": other.sharded_state_dict()}, "twice")
    both = distributed.digest([model, other]).tensors
    assert both[f"0.{EMBEDDING}"].digest == both[f"1.{EMBEDDING}"].digest
    if rank:
        other.sharded_state_dict = None
    refused(other, "Rank 1: .*fails")
    entries = model.sharded_state_dict()
    del entries[NORM]
    model.sharded_state_dict = lambda metadata: entries
    refused(model, "not in the model's")


def test_what_is_broken_is_named(tmp_path):
    on_ranks(2, broken, tmp_path)


def detached(rank):
    (model,) = gpt(tp=1)
    state = model.state_dict()
    whole = rxhash.digest(state)
    for layout in ({"tp": 2}, {"ep": 2, "experts": 4}):
        (model,) = gpt(**layout)
        state = model.state_dict()
        tensors = {name: each for name, each in state.items() if each is not None}
        for call in (rxhash.digest, distributed.digest, lambda each: rxhash.verify(each, against=whole)):
            with pytest.raises(FormatError, match="Pass the model"):
                call(state)
        with pytest.raises(FormatError, match="Pass the model"):
            rxhash.digest(state, whole=True)
        with pytest.raises(FormatError, match="Pass the model"):
            list(rxhash.tap(tensors.items()))

    stages, _ = for_training(gpt(tp=2), False)
    state = stages[0].state_dict()
    with pytest.raises(FormatError, match="Pass the model"):
        rxhash.digest(state[EMBEDDING])
    joined = distributed.digest(state, include=[EMBEDDING, NORM], shards={EMBEDDING: 0})
    parts = [torch.empty_like(state[EMBEDDING]) for _ in range(2)]
    torch.distributed.all_gather(parts, state[EMBEDDING])
    exported = rxhash.tap([(EMBEDDING, torch.cat(parts)), (NORM, state[NORM])])
    list(exported)
    assert exported.manifest == joined
    assert joined.tensors[EMBEDDING] == whole.tensors[EMBEDDING]


def test_a_state_dict_of_shards_is_not_taken_for_the_whole():
    on_ranks(2, detached)


def overlapped(rank):
    digests = []
    for overlaps in (False, True):
        stages, optimizer = for_training(gpt(bf16=True), True, overlaps)
        before = distributed.digest(stages)
        train_step(stages, optimizer)
        if overlaps:
            refused(stages, "overlap_param_gather")
            refused(stages[0].module.module, "overlap_param_gather")
            stages[0].start_param_sync(force_sync=True)
        digests.append((before.digest, distributed.digest(stages).digest))
    assert digests[0] == digests[1]
    assert len(set(digests[0])) == 2
    refused({"model": stages, "optimizer": optimizer}, "optimizer.sharded_state_dict")


@pytest.mark.matrix
def test_weights_that_are_yet_to_be_gathered_are_refused():
    on_ranks(2, overlapped)


@pytest.mark.matrix
@pytest.mark.parametrize(
    "model",
    [{}, {"experts": 4, "moe_layer_freq": 2}],
    ids=["dense", "unlike layers"],
)
def test_layouts_on_four_ranks(tmp_path, model):
    layouts = [{"tp": 2, "pp": 2}, {"pp": 4}, {"tp": 2, "ep": 2} if model else {"tp": 2}]
    on_ranks(4, healthy, tmp_path, layouts, model)


def blamed(rank):
    drifted({"tp": 2}, NORM, 3, [NORM], [3])
    drifted({"pp": 2}, "output_layer.weight", 2, [EMBEDDING], [2])


@pytest.mark.matrix
def test_the_majority_names_the_rank_that_drifted():
    on_ranks(4, blamed)


def trained(rank, folder):
    for number, layout in enumerate([{"tp": 2}, {"pp": 2}, {"ep": 2, "experts": 4}]):
        stages = gpt(**layout, tied=True, bf16=True)
        stages, optimizer = for_training(stages, distributed_optimizer="ep" in layout)
        train_step(stages, optimizer)
        saved = save(folder / str(number), stages, optimizer, "fully_reshardable")
        stored = rxhash.digest(saved).tensors
        live = distributed.digest(sharded_state(stages, optimizer, "fully_reshardable")).tensors
        assert any("exp_avg" in name for name in stored)
        assert stored.items() <= live.items()
        assert distributed.digest(stages).tensors.items() < stored.items()
        rxhash.verify(stages[0], against=saved)
    refused(sharded_state(stages, optimizer, "dp_reshardable"), "uninitialised")
    rxhash.verify(stages, against=save(folder / "buckets", stages, optimizer, "dp_reshardable"))


@pytest.mark.matrix
def test_a_trained_model_and_its_optimizer_equal_their_checkpoint(tmp_path):
    on_ranks(2, trained, tmp_path)


def padded(rank):
    (model,) = gpt(tp=2, tied=True)
    real = {
        "split": {"word_embeddings.weight": (0, [(r"\g<0>", 250), ("padding", 6)])},
        "exclude": "*.padding",
    }
    before = distributed.digest(model), distributed.digest(model, **real)
    model.get_parameter(EMBEDDING).data[-1] += rank
    assert distributed.digest(model) != before[0]
    assert distributed.digest(model, **real) == before[1]


@pytest.mark.matrix
def test_the_padding_of_the_vocabulary_counts_unless_it_is_cut_off():
    on_ranks(2, padded)


def grouped(rank, folder):
    from megatron.core.transformer.moe import grouped_gemm_util

    grouped_gemm_util.assert_grouped_gemm_is_available = lambda: None  # Only the forward pass needs it.
    healthy(rank, folder, [{"tp": 2}, {"ep": 2}], {"experts": 4, "moe_grouped_gemm": True, "bf16": True})


@pytest.mark.matrix
def test_grouped_experts(tmp_path):
    on_ranks(2, grouped, tmp_path)


def with_extra_state(rank, folder):
    from megatron.core.tensor_parallel import RowParallelLinear

    # This is what the layers of Transformer Engine save when they don't use FP8.
    RowParallelLinear.get_extra_state = lambda layer: torch.empty(0, dtype=torch.uint8)
    healthy(rank, folder, [{"tp": 2}], {})


@pytest.mark.matrix
def test_extra_state_that_is_a_tensor(tmp_path):
    on_ranks(2, with_extra_state, tmp_path)
