"""Each stack's model is read in place, and has the digest that it had before it was sharded."""

import pytest
import torch
from stacks import deepspeed_on_cpu, on_ranks, tiny_llama, zero_config
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import rxhash
import rxhash.distributed
from rxhash._frameworks.torch.stacks.table import is_sharded

IDS = torch.arange(16).view(2, 8)


def llama():
    """Its sizes divide among no number of ranks, and it has a tie and a saved buffer."""
    model = tiny_llama(vocab_size=67, hidden_size=40, intermediate_size=53, tie_word_embeddings=True)
    model.model.register_buffer("offset", torch.arange(5.0))
    model.config.use_cache = False
    return model


def loss_of(model):
    return model(input_ids=IDS, labels=IDS).loss


def under_fsdp1(model, **options):
    policy = ModuleWrapPolicy({type(model.model.layers[0])})
    return FSDP(model, device_id=torch.device("cpu"), auto_wrap_policy=policy, **options)


def under_zero(model, stage, optimizer=None, zero=(), **config):
    config |= {"train_micro_batch_size_per_gpu": 2} | zero_config(stage)
    config["zero_optimization"].update(zero)
    optimizer = optimizer or torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    return deepspeed_on_cpu().initialize(model=model, optimizer=optimizer, config=config)[0]


def assert_reads_as(sharded, expected):
    found = rxhash.distributed.digest(sharded)
    assert found.digest == expected.digest
    assert (found.aliases, found.extras) == (expected.aliases, expected.extras)


def fsdp1_through_a_step(rank, options):
    expected = rxhash.digest(llama())
    model = llama()
    if options.pop("ignores", False):
        options["ignored_modules"] = [model.model.norm]
    model = under_fsdp1(model, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    assert_reads_as(model, expected)
    loss = loss_of(model)
    assert rxhash.distributed.digest(model).digest == expected.digest
    loss.backward()
    optimizer.step()
    after = rxhash.distributed.digest(model)
    assert after.digest != expected.digest
    with FSDP.summon_full_params(model):
        assert not is_sharded(model)
        assert rxhash.digest(model).digest == after.digest
        twin = llama()
        twin.load_state_dict(dict(model.named_parameters()), strict=False)
    assert rxhash.digest(twin).digest == after.digest


@pytest.mark.parametrize("original", [False, True])
def test_fsdp1_has_the_unsharded_digest_throughout_a_step(original):
    on_ranks(2, fsdp1_through_a_step, {"use_orig_params": original})


def zero_through_a_step(rank, stage, options):
    model = llama().to(torch.bfloat16 if "bf16" in options else torch.float32)
    model.model.layers[0].mlp.requires_grad_(False)
    expected = rxhash.digest(model)
    engine = under_zero(model, stage, **options)
    assert is_sharded(engine) == (stage == 3)
    assert_reads_as(engine, expected)
    loss = loss_of(engine)
    assert_reads_as(engine, expected)
    engine.backward(loss)
    engine.step()
    after = rxhash.distributed.digest(engine)
    assert after.digest != expected.digest
    assert_reads_as(model, after)
    with deepspeed_on_cpu().zero.GatheredParameters(list(model.parameters())):
        assert rxhash.digest(engine) == after
        twin = llama().to(model.dtype)
        twin.load_state_dict(model.state_dict())
    assert rxhash.digest(twin).digest == after.digest


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_has_the_unsharded_digest_throughout_a_step(stage):
    on_ranks(2, zero_through_a_step, stage, {})
