"""Each stack's model is read in place, and has the digest that it had before it was sharded."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from stacks import deepspeed_on_cpu, on_ranks, tiny_llama, zero_config
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch_support import torch_reference

import rxhash
import rxhash.distributed
from rxhash import FormatError, MismatchError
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


@contextlib.contextmanager
def no_gathers():
    """FSDP and DeepSpeed gather floats, and rxhash's own collectives carry only bytes and integers."""

    def guarded(gather):
        def call(output, tensor, *arguments, **options):
            assert not tensor.is_floating_point(), "a parameter was gathered"
            return gather(output, tensor, *arguments, **options)

        return call

    names = [
        name for name in ("all_gather", "all_gather_into_tensor", "all_gather_single") if hasattr(dist, name)
    ]
    with mock.patch.multiple(dist, **{name: guarded(getattr(dist, name)) for name in names}):
        yield


def assert_reads_as(sharded, expected):
    with no_gathers():
        found = rxhash.distributed.digest(sharded)
    assert found.digest == expected.digest, str(rxhash.diff(expected, found))
    assert (found.aliases, found.extras) == (expected.aliases, expected.extras)


def by_hashlib(model):
    weights = {name: each for name, each in model.state_dict().items() if name != "lm_head.weight"}
    return torch_reference("tree", weights)


def fsdp1_through_a_step(rank, options):
    expected = rxhash.digest(llama())
    model = llama()
    if options.pop("ignores", False):
        options["ignored_modules"] = [model.model.norm]
    model = under_fsdp1(model, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    assert_reads_as(model, expected)
    loss = loss_of(model)
    assert_reads_as(model, expected)
    loss.backward()
    optimizer.step()
    after = rxhash.distributed.digest(model)
    assert after.digest != expected.digest
    with FSDP.summon_full_params(model):
        assert not is_sharded(model)
        assert rxhash.digest(model).digest == after.digest
        twin = llama()
        twin.load_state_dict(dict(model.named_parameters()), strict=False)
    assert by_hashlib(twin) == after.digest


@pytest.mark.parametrize("original", [False, True])
def test_fsdp1_has_the_unsharded_digest_throughout_a_step(original):
    on_ranks(2, fsdp1_through_a_step, {"use_orig_params": original})


HALF = fsdp.MixedPrecision(torch.bfloat16, torch.bfloat16, torch.bfloat16)


def fsdp1_in_every_way(rank, original):
    strategies = fsdp.ShardingStrategy
    alone = [dist.new_group([each]) for each in range(dist.get_world_size())][rank]
    for options in (
        {"sharding_strategy": strategies.SHARD_GRAD_OP, "mixed_precision": HALF},
        {"sharding_strategy": strategies.NO_SHARD, "mixed_precision": HALF},
        {"sharding_strategy": strategies.NO_SHARD},
        {"sharding_strategy": strategies.HYBRID_SHARD, "process_group": (dist.group.WORLD, alone)},
        {"mixed_precision": HALF},
        {"cpu_offload": fsdp.CPUOffload(offload_params=True)},
        {"ignores": True},
    ):
        # Only a machine with an accelerator can pin memory and wait for a stream.
        with (
            mock.patch.object(torch.Tensor, "pin_memory", lambda self, **options: self.clone()),
            mock.patch.object(torch.cpu.Stream, "synchronize", create=True),
        ):
            fsdp1_through_a_step(rank, options | {"use_orig_params": original})


@pytest.mark.matrix
@pytest.mark.parametrize("original", [False, True])
def test_fsdp1_in_every_way(original):
    on_ranks(3, fsdp1_in_every_way, original)


def detached_from_fsdp1(rank):
    expected = rxhash.digest(llama())
    for original in (False, True):
        model = under_fsdp1(llama(), use_orig_params=original)
        detached = {name: each.detach() for name, each in model.named_parameters()}
        for source in (detached, detached.items()):
            with pytest.raises(FormatError, match="Pass the model"):
                rxhash.digest(source)
        with FSDP.summon_full_params(model):
            gathered = rxhash.digest({name: each.detach() for name, each in model.named_parameters()})
        assert gathered.tensors["model.norm.weight"] == expected.tensors["model.norm.weight"]
    with mock.patch("gc.get_referrers", side_effect=AssertionError("No model has come or gone.")):
        rxhash.digest({"w": torch.ones(2)})


def test_detached_parameters_of_fsdp1_are_not_taken_for_the_whole():
    on_ranks(2, detached_from_fsdp1)


def other_forms_of_fsdp1(rank):
    model = under_fsdp1(llama())
    with FSDP.state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT):
        state = model.state_dict()
    assert is_sharded({"model": state})
    assert rxhash.distributed.digest(state, whole=True) == rxhash.digest(llama().state_dict(), whole=True)
    assert rxhash.distributed.digest(model, scheme="strict") == rxhash.digest(llama(), scheme="strict")
    assert rxhash.distributed.digest(model, as_saved=True) == rxhash.digest(llama(), as_saved=True)
    with pytest.raises(FormatError, match="outermost"):
        rxhash.distributed.digest(model.module)

    torch.manual_seed(0)
    convolution = torch.nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last)
    expected = rxhash.digest(convolution)
    model = FSDP(convolution, device_id=torch.device("cpu"), use_orig_params=True)
    assert_reads_as(model, expected)
    convolution.weight.data = convolution.weight.data + 1
    assert rxhash.distributed.digest(model) != expected


@pytest.mark.matrix
def test_other_forms_of_fsdp1():
    on_ranks(2, other_forms_of_fsdp1)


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
    assert by_hashlib(twin) == after.digest


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_has_the_unsharded_digest_throughout_a_step(stage):
    on_ranks(2, zero_through_a_step, stage, {})


def zero_in_every_way(rank):
    bf16 = {"bf16": {"enabled": True}}
    for stage, options in (
        (0, {}),
        (1, bf16),
        (3, bf16),
        (3, {"zero": {"stage3_param_persistence_threshold": 100}}),
        (3, {"zero": {"zero_hpz_partition_size": 3}}),
    ):
        zero_through_a_step(rank, stage, options)
    deepspeed = deepspeed_on_cpu()
    with deepspeed.zero.Init(config_dict_or_path={"train_batch_size": 3} | zero_config(3)):
        model = torch.nn.Linear(7, 5)
    found = rxhash.distributed.digest(model)
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        assert found.digest == torch_reference("tree", model.state_dict())


@pytest.mark.matrix
def test_zero_in_every_way():
    on_ranks(3, zero_in_every_way)


def deepspeed_pipeline(rank):
    def layers():
        torch.manual_seed(0)
        return [torch.nn.Linear(4, 4) for _ in range(4)]

    deepspeed = deepspeed_on_cpu()
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    stage = deepspeed.PipelineModule(layers(), num_stages=2)
    assert rxhash.distributed.digest(stage) == rxhash.digest(torch.nn.Sequential(*layers()))
    with pytest.raises(FormatError, match=r"distributed\.digest"):
        rxhash.digest(stage)


@pytest.mark.matrix
def test_a_deepspeed_pipeline_has_the_unsharded_digest():
    on_ranks(2, deepspeed_pipeline)


def layouts_that_are_refused(rank):
    def assert_refused(source, cause):
        for digest in rxhash.digest, rxhash.distributed.digest:
            with pytest.raises(FormatError, match=cause):
                digest(source)

    many = torch.nn.ParameterList(torch.ones(2) for _ in range(20))
    many[7].tensor_model_parallel = True
    assert_refused(many, "tensor_model_parallel")
    with pytest.raises(FormatError, match="tensor_model_parallel"):
        rxhash.digest(many.named_parameters())
    assert not is_sharded(many)

    model = llama()
    under_zero(model, 3)
    with pytest.raises(FormatError, match=r"distributed\.digest"):
        rxhash.digest(model)
    assert_refused(model.state_dict(), "placeholders")
    if rank == 1:
        model.model.norm.weight.ds_tensor.final_location = "nvme"
    with pytest.raises(FormatError, match="offloaded"):
        rxhash.distributed.digest(model)

    from deepspeed.moe.layer import MoE

    assert_refused(MoE(4, torch.nn.Linear(4, 4), num_experts=2, ep_size=2), "experts")

    from torch.distributed.optim import ZeroRedundancyOptimizer

    assert_refused(ZeroRedundancyOptimizer(llama().parameters(), torch.optim.AdamW), "consolidate")


def test_a_layout_that_cannot_be_read_is_refused():
    on_ranks(2, layouts_that_are_refused)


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


def gathered_by_deepspeed(engine):
    """Its sums round in another order, so the reference is what DeepSpeed itself gathers."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    if engine.zero_optimization_stage() < 3:  # By itself it links the state of the first group only.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    named = sorted(engine.module.named_parameters(), key=lambda each: "norm" in each[0])
    tensors = {}
    for number, (_, parameter) in enumerate(named):
        tensors[f"state.{number}.step"] = torch.tensor(1.0)
        for key in "exp_avg", "exp_avg_sq":
            tensors[f"state.{number}.{key}"] = safe_get_full_optimizer_state(parameter, key)
        if parameter.dtype != torch.float32:
            tensors[f"master.{number}"] = safe_get_full_fp32_param(parameter)
    return torch_reference("tree", tensors)


def zero_optimizer(rank, stack, options):
    state = trained(stack, **options)
    engine = state["model"]
    assert rxhash.distributed.digest(engine.optimizer).digest == gathered_by_deepspeed(engine)
    expected = rxhash.distributed.digest(state)
    assert_reads_as({"model": engine, "optimizer": engine.optimizer.optimizer}, expected)
    with pytest.raises(FormatError, match=r"engine\.optimizer"):
        rxhash.digest(engine.optimizer.optimizer)

    from accelerate import Accelerator
    from accelerate.utils import DeepSpeedOptimizerWrapper

    Accelerator(cpu=True)
    assert_reads_as(state | {"optimizer": DeepSpeedOptimizerWrapper(engine.optimizer)}, expected)


BF16 = {"bf16": {"enabled": True}}


@pytest.mark.parametrize(
    ("size", "stack", "options"),
    [
        (2, "zero3", BF16),
        pytest.param(3, "zero3", {"zero": {"sub_group_size": 2000}}, marks=pytest.mark.matrix),
        pytest.param(3, "zero2", BF16 | {"zero": {"round_robin_gradients": True}}, marks=pytest.mark.matrix),
        pytest.param(
            3, "zero1", BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}, marks=pytest.mark.matrix
        ),
    ],
)
def test_the_state_of_a_zero_optimizer_is_what_deepspeed_gathers(size, stack, options):
    on_ranks(size, zero_optimizer, stack, options)


def masters_without_zero(rank):
    state = trained("zero0", **BF16)
    found = rxhash.digest(state)
    assert found.tensors["optimizer.state.0.exp_avg"].shape == (67, 40)
    assert rxhash.distributed.digest(state) == found


@pytest.mark.matrix
def test_deepspeed_without_zero_has_whole_state():
    on_ranks(2, masters_without_zero)


def stale_master(rank):
    state = trained("zero2")
    healthy = rxhash.distributed.digest(state)
    if rank == 1:
        state["optimizer"].single_partition_of_fp32_groups[0].data[0] += 1
    with pytest.raises(MismatchError, match="master"):
        rxhash.verify(rxhash.distributed.digest(state), against=healthy)


def test_a_float32_master_that_has_left_its_parameter_is_a_difference():
    on_ranks(2, stale_master)


def state_on_one_rank(rank):
    def stepped(wrap):
        model = llama().requires_grad_(False)
        model.model.norm.requires_grad_(True)
        model = wrap(model)
        optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
        loss_of(model).backward()
        optimizer.step()
        return {"model": model, "optimizer": optimizer}

    state = stepped(lambda model: under_fsdp1(model, use_orig_params=True))
    assert_reads_as(state, rxhash.digest(stepped(lambda model: model)))
    with pytest.raises(FormatError, match="outermost"):
        rxhash.distributed.digest(state["optimizer"])


@pytest.mark.matrix
def test_a_rank_may_hold_none_of_the_trained_parameters():
    on_ranks(2, state_on_one_rank)
