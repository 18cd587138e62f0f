"""Each stack's model is read in place, and has the digest that it had before it was sharded."""

import pytest
import torch
import torch.distributed as dist
from stacks import deepspeed_on_cpu, on_ranks, tiny_llama, zero_config
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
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
    assert found.digest == expected.digest, str(rxhash.diff(expected, found))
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


def adamw(model, in_groups):
    parameters = list(model.parameters())
    if not in_groups:
        return torch.optim.AdamW(parameters)
    norms = [each for name, each in model.named_parameters() if "norm" in name]
    others = [each for name, each in model.named_parameters() if "norm" not in name]
    return torch.optim.AdamW([{"params": others}, {"params": norms, "weight_decay": 0.0}])


def trained(stack, in_groups=True, **options):
    """Every rank has the same batch, so on two ranks the mean of the gradients is exactly each one's own."""
    model = llama().to(torch.bfloat16 if "bf16" in options else torch.float32)
    if stack == "fsdp1":
        model = under_fsdp1(model, **options)
    elif stack == "fsdp2":
        fsdp.fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = adamw(model, in_groups)
    if stack.startswith("zero"):
        model = under_zero(model, int(stack[-1]), optimizer, gradient_clipping=0, **options)
        model.backward(loss_of(model))
        model.step()
        return {"optimizer": model.optimizer, "model": model}
    loss_of(model).backward()
    optimizer.step()
    return {"optimizer": optimizer, "model": model}


def optimizer_is_the_unsharded_one(rank, stack, options):
    unsharded = trained("none", options.get("in_groups", True))
    state = trained(stack, **options)
    assert_reads_as(state, rxhash.digest(unsharded))
    assert rxhash.distributed.digest(state, whole=True) == rxhash.digest(unsharded, whole=True)


@pytest.mark.parametrize(
    ("stack", "options"),
    [
        ("fsdp1", {"use_orig_params": True}),
        ("fsdp1", {"in_groups": False}),
        ("fsdp2", {}),
        ("zero2", {}),
    ],
)
def test_a_sharded_optimizer_has_the_unsharded_digest(stack, options):
    on_ranks(2, optimizer_is_the_unsharded_one, stack, options)
