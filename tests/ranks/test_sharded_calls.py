"""Every call that takes a model gives for a sharded one what it gives for the whole one, on real ranks."""

import contextlib
import copy
import functools
import resource
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import megatron_support
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from peft import LoraConfig, get_peft_model
from stacks import deepspeed_on_cpu, on_ranks, tiny_llama, trainer_arguments, zero_config
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import rxhash
from rxhash import FormatError, MismatchError, diff, digest, distributed, lora, scan, tap, verify
from rxhash._frameworks.torch.tensors import TorchTensor
from rxhash._hashing.digester import Digester
from rxhash._hashing.options import DigestOptions
from rxhash._ranks.serving import AllRanks

STACKS = ["fsdp1", "fsdp2", "zero3"]
matrix = functools.partial(pytest.param, marks=pytest.mark.matrix)


def cpu_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def sharded(model, stack):
    """A sharded copy."""
    model = copy.deepcopy(model)
    layers = [each for each in model.modules() if type(each).__name__.endswith("DecoderLayer")]
    if stack == "fsdp2":
        mesh = cpu_mesh()
        for each in (*layers, model):
            fully_shard(each, mesh=mesh)
        return model
    if stack == "fsdp1":
        policy = ModuleWrapPolicy({type(layers[0])})
        return FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True
        )
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    config = zero_config(3) | {"train_micro_batch_size_per_gpu": 1}
    return deepspeed_on_cpu().initialize(model=model, optimizer=optimizer, config=config)[0]


def saved_once(model, folder):
    if dist.get_rank() == 0:
        model.save_pretrained(folder)
    dist.barrier()
    return folder


def facts(result):
    """The findings, with their figures rounded, since those depend on the pieces in which values are read."""
    found = []
    for each in result.findings:
        figures = {
            key: f"{value:.4g}" if type(value) is float else value
            for key, value in (each.values or {}).items()
        }
        found.append((each.kind, each.name, each.other, each.cause, each.detail, figures))
    return found


def damaged(model):
    model = copy.deepcopy(model)
    first, last = (layer.self_attn for layer in model.model.layers)
    first.q_proj.weight.data *= 2
    first.k_proj.weight.data = first.k_proj.weight.data.T.contiguous()
    first.v_proj.weight.data[-1, -1] = torch.nan
    last.o_proj.weight.data = last.o_proj.weight.data.flip(0)
    last.q_proj.weight.data.zero_()
    last.k_proj.weight.data = last.v_proj.weight.data.clone()
    return model


def compare_and_scan(rank, stack, folder):
    whole = tiny_llama(tie_word_embeddings=True)
    saved = saved_once(whole, folder / "model")
    healthy = sharded(whole, stack)
    for other in (saved, digest(saved), str(digest(saved)), whole, sharded(whole, "fsdp2")):
        assert verify(healthy, against=other).identical
    assert scan(healthy).healthy

    wrong = damaged(whole)
    broken = sharded(wrong, stack)
    expected = diff(saved, wrong, values=True)
    assert {"scaled", "permuted"} & {each.cause for each in expected.findings}
    result = diff(saved, broken, values=True)
    assert facts(result) == facts(expected)
    assert facts(diff(healthy, broken, values=True)) == facts(diff(whole, wrong, values=True))
    assert facts(diff(digest(whole), broken)) == facts(diff(digest(whole), wrong))
    assert facts(diff(broken, saved, cast="f16")) == facts(diff(wrong, saved, cast="f16"))
    everything = [each.kind for each in expected.findings]
    assert not diff(saved, broken, allow=everything).passed
    accepted = diff(saved, broken, allow=[*everything, "nan"])
    assert accepted.passed, accepted
    with pytest.raises(MismatchError):
        verify(broken, against=str(digest(saved)))

    found, right = scan(broken), scan(wrong)
    assert found.problems == right.problems
    assert found._notes == right._notes
    assert [each.kind for each in found.problems] == ["nan"]
    for name, values in right.tensors.items():
        assert vars(found.tensors[name]) == pytest.approx(vars(values), rel=1e-5)

    if rank == 1:
        getattr(healthy, "module", healthy).config.rms_norm_eps *= 2
    assert [each.kind for each in diff(saved, healthy).findings] == ["setting"]
    with pytest.raises(FileNotFoundError):
        verify(healthy, against=folder / "absent" if rank else saved)
    return result.to_dict(), str(found)


@pytest.mark.parametrize(("stack", "size"), [("fsdp2", 2), *(matrix(each, 3) for each in STACKS)])
def test_diff_and_scan_find_what_they_find_in_the_whole_model(stack, size, tmp_path):
    first, *others = on_ranks(size, compare_and_scan, stack, tmp_path)
    assert others == [first] * (size - 1)


def check_adapter(rank, stack, folder):
    base = saved_once(tiny_llama(), folder / "base")
    whole = get_peft_model(tiny_llama(), LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False))
    adapter = saved_once(whole, folder / "adapter")
    merged = saved_once(copy.deepcopy(whole).merge_and_unload(), folder / "merged")
    model = sharded(whole, stack)
    assert lora.inspect(model).to_dict() == lora.inspect(whole).to_dict()
    assert verify(model, against=adapter).identical
    for expected in (base, model):
        result = verify(merged, against=expected, adapter=model)
        assert {each.cause for each in result.findings} == {"merged"}
        assert not diff(expected, base, adapter=model).passed
    served = sharded(transformers.AutoModelForCausalLM.from_pretrained(merged), stack)
    assert verify(served, against=base, adapter=adapter).passed
    with pytest.raises(FileNotFoundError):
        verify(served, against=base, adapter=folder / "absent" if rank else adapter)
    if rank == 1:
        next(each for each in model.modules() if "_disable_adapters" in vars(each)).scaling["default"] *= 2
    assert lora.inspect(model).to_dict()["problems"]


@pytest.mark.parametrize("stack", ["fsdp2", matrix("fsdp1"), matrix("zero3")])
def test_a_sharded_adapter_is_inspected_and_its_merge_is_checked(stack, tmp_path):
    on_ranks(2, check_adapter, stack, tmp_path)


def check_experts(rank, stack, folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_local_experts": 3}
    config = transformers.MixtralConfig(vocab_size=32, num_attention_heads=2, num_key_value_heads=2, **sizes)
    whole = transformers.MixtralForCausalLM(config)
    saved = saved_once(whole, folder)
    assert verify(sharded(whole, stack), against=saved).identical
    whole.model.layers[0].mlp.experts.gate_up_proj.data[1, 24:] *= 2
    model = sharded(whole, stack)
    if rank == 1:
        next(each for each in model.modules() if hasattr(each, "inv_freq")).inv_freq.zero_()
    with pytest.warns(UserWarning, match="disagree"):
        found = {(each.kind, each.cause, each.name) for each in diff(saved, model).findings}
    assert found == {
        ("changed", "scaled", "model.layers.0.block_sparse_moe.experts.1.w3.weight"),
        ("buffer", None, "model.rotary_emb.inv_freq"),
    }


@pytest.mark.matrix
@pytest.mark.parametrize("stack", STACKS)
def test_the_loaders_rules_apply_under_every_stack(stack, tmp_path):
    on_ranks(2, check_experts, stack, tmp_path)


def check_state_and_stream(rank, folder):
    whole = tiny_llama()
    model = sharded(whole, "fsdp2")
    named = [("first", torch.ones(2)), *model.named_parameters(), ("last", torch.ones(3))]
    passing = tap(iter(named), cast="bf16", exclude="*norm*")
    assert all(item is given for item, given in zip(passing, named, strict=True))
    plain = {"first": torch.ones(2), "last": torch.ones(3), **whole.state_dict()}
    assert passing.manifest == digest(plain, cast="bf16", exclude="*norm*")
    with pytest.raises(FormatError, match="streams"):
        list(tap(named[: 3 + rank]))
    with pytest.raises(ZeroDivisionError):
        list(tap(item for at, item in enumerate(named) if 1 / (at - 3 if rank else 1)))
    with pytest.raises(MismatchError):
        list(tap([("first", torch.ones(2) * rank), *named[1:]]))

    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(1, 4, dtype=torch.long)).logits.sum().backward()
    log = folder / "run.jsonl"
    with rxhash.watch(model, optimizer, log=log) as watch:
        optimizer.step()
        assert watch.find(model) == 1
    dist.barrier()
    assert verify(model, against=log).passed
    assert not diff(log, sharded(damaged(whole), "fsdp2")).passed
    folder /= "saved"
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments, "position": 7}
    dcp.save(state, checkpoint_id=folder)
    for source in (state, model, weights):
        assert verify(source, against=folder).identical
    with pytest.warns(UserWarning, match="no snapshot"):
        verify(model, against=weights)
    record = distributed.digest(state, whole=True)
    assert verify(state, against=record, whole=True).identical
    assert [each.name for each in diff(record, state | {"position": 8}).findings] == ["position"]
    if rank == 1:
        moments["state"]["lm_head.weight"]["exp_avg"].to_local()[0, 0] = torch.inf
    (finding,) = diff(folder, state, values=True).findings
    assert (finding.name, finding.values["new_inf"]) == ("optimizer.state.lm_head.weight.exp_avg", 1)
    assert [each.name for each in scan(state).problems] == [finding.name]
    assert verify(model, against=folder).identical

    replica = DTensor.from_local(torch.full((2,), torch.nan if rank else 1.0), cpu_mesh(), [Replicate()])
    assert not scan(weights | {"replica": replica}).healthy


def test_a_dict_and_a_stream_of_shards(tmp_path):
    on_ranks(2, check_state_and_stream, tmp_path)


def check_megatron(rank, layout, folder):
    stages, optimizer = megatron_support.for_training(megatron_support.gpt(**layout))
    megatron_support.train_step(stages, optimizer)
    megatron_support.save(folder, stages, optimizer)
    assert verify(stages, against=folder).identical
    assert verify(stages, against=digest(folder)).identical
    assert scan(stages).healthy
    if rank == 1:
        weight = next(each for name, each in stages[0].named_parameters() if "linear_fc2.weight" in name)
        weight.data[0, 0] = torch.nan
    (finding,) = diff(folder, stages, values=True).findings
    assert (finding.values["differing"], finding.values["new_nan"]) == (1, 1)
    assert [each.name for each in scan(stages).problems] == [finding.name]


@pytest.mark.parametrize(
    "layout", [{"tp": 2}, matrix({"pp": 2, "tied": True}), matrix({"ep": 2, "experts": 4})]
)
def test_a_megatron_model_verifies_against_its_checkpoint(layout, tmp_path):
    on_ranks(2, check_megatron, layout, tmp_path)


def read_from_one_rank(rank):
    whole = torch.arange(700 * 500, dtype=torch.float32).view(700, 500)
    team = AllRanks()
    digester = Digester(DigestOptions())
    source = digester.open({"w": distribute_tensor(whole, cpu_mesh(), [Shard(1)])})
    (tensor,) = team.tensors(digester, source)
    data = whole.numpy().tobytes()
    ranges = [
        (0, 0),
        (0, len(data)),
        (996, 1004),
        (262_140, 262_148),
        (len(data) - 4, len(data)),
        (4, 300_000),
    ]

    def read_on_threads():
        with ThreadPoolExecutor(3) as threads:
            return list(threads.map(lambda ends: bytes(tensor.read(*ends)) == data[slice(*ends)], ranges))

    def read_and_ignore_errors():
        with contextlib.suppress(OSError):
            tensor.read(0, len(data))

    assert all(team.on_rank(1, read_on_threads))
    with pytest.raises(ZeroDivisionError):
        team.on_rank(0, lambda: tensor.read(0, 4) and 1 / 0)
    failing = mock.patch.object(TorchTensor, "read", side_effect=OSError("unreadable"))
    with failing if rank else contextlib.nullcontext(), pytest.raises(OSError, match="unreadable"):
        team.on_rank(0, read_and_ignore_errors)


def test_one_rank_reads_any_range_on_any_thread_and_errors_reach_all():
    on_ranks(2, read_from_one_rank)


def grow_by(rank):
    mesh = cpu_mesh()
    shard = torch.randn(16_384, 6_144)
    ours, theirs = ({"w": DTensor.from_local(each, mesh, [Shard(1)])} for each in (shard, shard * 2))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert [each.cause for each in diff(ours, theirs, values=True).findings] == ["scaled"]
    assert scan(ours).healthy
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) << 10


@pytest.mark.matrix
def test_a_tensor_of_800_mb_is_compared_in_bounded_memory():
    assert max(on_ranks(2, grow_by)) < 256 << 20


def train_and_verify(rank, stack, variant, folder):
    arguments = trainer_arguments(stack)
    model = tiny_llama(tie_word_embeddings=True)
    if "frozen" in variant:
        model.model.layers[0].requires_grad_(False)
    if "lora" in variant:
        model = get_peft_model(model, LoraConfig(r=3, target_modules=["q_proj"]))
    if "sharded" in variant:
        arguments["fsdp_config"]["state_dict_type"] = "SHARDED_STATE_DICT"
    if "gathered" in variant:
        arguments["deepspeed"]["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    if "bf16" in variant:
        arguments["deepspeed"] |= {"bf16": {"enabled": "auto"}}
        arguments |= {"bf16": True, "use_cpu": True}
    arguments |= {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 1, "learning_rate": 0.01}
    data = [{"input_ids": torch.arange(8) + at, "labels": torch.arange(8) + at} for at in range(8)]
    settings = transformers.TrainingArguments(
        folder, weight_decay=0.1, report_to=[], disable_tqdm=True, **arguments
    )
    trainer = transformers.Trainer(model, settings, train_dataset=data)
    trainer.train()
    dist.barrier()
    for each in (trainer.model_wrapped, trainer.model):
        assert verify(each, against=folder / "checkpoint-2").identical
    assert {each.kind for each in diff(folder / "checkpoint-1", trainer.model_wrapped).findings} == {
        "changed"
    }
    if stack.startswith("zero") and "lora" not in variant:
        assert verify(trainer.model_wrapped, against=folder / "checkpoint-2/global_step2").identical


@pytest.mark.parametrize(
    ("stack", "variant"),
    [
        ("fsdp1", "sharded"),
        ("zero3", "frozen"),
        *(matrix("fsdp2", each) for each in ("full", "sharded", "full lora", "sharded lora")),
        *(matrix("zero3", each) for each in ("gathered", "gathered lora", "bf16 frozen")),
        matrix("fsdp1", "sharded lora"),
        matrix("zero1", "plain"),
        matrix("zero2", "bf16 frozen"),
    ],
)
def test_a_trainers_model_verifies_against_its_last_checkpoint_only(stack, variant, tmp_path):
    on_ranks(2, train_and_verify, stack, variant, tmp_path)


def saved_by_accelerate(rank, folder, version):
    trainer_arguments(f"fsdp{version}")
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=version,
        use_orig_params=True if version == 1 else None,
        state_dict_type="SHARDED_STATE_DICT",
        cpu_ram_efficient_loading=False,
        sync_module_states=False if version == 1 else None,
    )
    accelerator = Accelerator(fsdp_plugin=plugin)
    model = tiny_llama()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    tokens = torch.arange(8)[None]
    accelerator.backward(model(tokens, labels=tokens).loss)
    optimizer.step()
    accelerator.save_state(folder)
    dist.barrier()
    with pytest.raises(FormatError, match="two calls"):
        verify({"model": model, "optimizer": optimizer}, against=folder)
    assert verify(model, against=folder).passed
    state = {"optimizer": get_optimizer_state_dict(model, optimizer)}
    assert verify(state, against=folder / "optimizer_0").passed


@pytest.mark.parametrize("version", [pytest.param(1, marks=pytest.mark.matrix), 2])
def test_accelerates_folder_is_checked_in_two_calls(tmp_path, version):
    on_ranks(2, saved_by_accelerate, tmp_path, version)
