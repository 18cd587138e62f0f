"""`watch` records a step once it is done, whatever steps the optimizer."""

import copy
import json

import pytest
import torch
import torch.distributed as dist
from stacks import deepspeed_on_cpu, on_ranks, tiny_llama, zero_config

from rxhash import FormatError, MismatchError, diff, digest, distributed, verify, watch
from rxhash._errors import StateError
from rxhash._watch import capture
from rxhash._watch import log as log_module

IDS = torch.arange(16).view(2, 8)


def logged(path):
    with log_module.read(path) as records:
        return [(each.step, each.contents.digest) for each in records]


def normed():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))


def backward(model, dtype=torch.float32):
    model.zero_grad()
    model(torch.randn(5, 4, dtype=dtype)).square().sum().backward()


class Masters:
    """Float32 copies of a model's parameters, one for each or one for all."""

    def __init__(self, model, is_flat=False):
        self.parameters = list(model.parameters())
        self.is_flat = is_flat
        self.copies = [each.clone().requires_grad_() for each in self.wide(self.parameters)]
        self.optimizer = torch.optim.AdamW(self.copies, 0.1)

    def wide(self, tensors):
        tensors = [each.detach().float() for each in tensors]
        return [torch.cat([each.flatten() for each in tensors])] if self.is_flat else tensors

    def step(self):
        for master, gradient in zip(
            self.copies, self.wide(each.grad for each in self.parameters), strict=True
        ):
            master.grad = gradient
        self.optimizer.step()
        values = (
            self.copies[0].split([each.numel() for each in self.parameters]) if self.is_flat else self.copies
        )
        for parameter, value in zip(self.parameters, values, strict=True):
            parameter.data.copy_(value.view_as(parameter))


@pytest.mark.parametrize("options", [{}, {"background": True}, {"trace": True}])
@pytest.mark.parametrize("kind", ["inner", "wrapper", "flat"])
def test_master_weights_are_recorded_once_they_are_copied(tmp_path, kind, options):
    model = normed().bfloat16()
    masters = Masters(model, is_flat=kind == "flat")
    expected = [digest(model).digest]
    given = masters if kind == "wrapper" else masters.optimizer
    with watch(model, given, log=tmp_path / "log", **options) as handle:
        # A look between the update and the copy must not become the record.
        masters.optimizer.register_step_post_hook(lambda *_: handle.latest and None)
        for number in range(1, 4):
            backward(model, torch.bfloat16)
            masters.step()
            expected.append(digest(model).digest)
            assert (handle.find(model), handle.latest.digest) == (number, expected[-1])
        handle.assert_moved()
    assert logged(tmp_path / "log") == list(enumerate(expected))
    assert "step" not in vars(masters)


def test_an_average_of_the_weights_is_not_a_step_late(tmp_path):
    model = normed()
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    expected = [digest(average).digest]
    with watch(average, optimizer, log=tmp_path / "log"):
        for _ in range(3):
            backward(model)
            optimizer.step()
            average[0].weight.lerp_(model[0].weight.detach(), 0.5)
            expected.append(digest(average).digest)
    assert logged(tmp_path / "log") == list(enumerate(expected))


@pytest.mark.parametrize("order", [(0, 1), (1, 0), (0, 0, 0, 1)])
def test_a_step_of_several_optimizers_is_a_round_of_all(order):
    models = [normed(), normed()]
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in models]
    with watch(models, optimizers) as handle:
        for number in range(1, 4):
            for turn in order:
                backward(models[turn])
                optimizers[turn].step()
            assert (handle.find(models), handle.latest) == (number, digest(models))
    with pytest.raises(FormatError, match="empty"):
        watch(models, [])


def two_optimizers():
    model = normed().eval()
    return model, [torch.optim.SGD(part.parameters(), 0.1) for part in (model[:2], model[2])]


@pytest.mark.parametrize("has_own_passes", [False, True])
@pytest.mark.parametrize("overflow", [(0, 0), (0, 1), (2, 0), (2, 1)])
def test_a_scaler_skips_one_of_two_optimizers(tmp_path, overflow, has_own_passes):
    model, optimizers = two_optimizers()
    scalers = [torch.amp.GradScaler("cpu", init_scale=1) for _ in optimizers]
    unwatched = torch.amp.GradScaler.step
    expected = [digest(model).digest]
    with watch(model, optimizers, log=tmp_path / "log"):
        for number in range(4):
            for turn, scaler in enumerate(scalers):
                scaler.scale(torch.ones(1))
                if has_own_passes or turn == 0:
                    backward(model)
                if (number, turn) == overflow:
                    model[2 * turn].weight.grad.fill_(torch.inf)
                scaler.step(optimizers[turn])
                scaler.update()
            expected.append(digest(model).digest)
    assert logged(tmp_path / "log") == list(enumerate(expected))
    assert torch.amp.GradScaler.step is unwatched


def test_the_loop_itself_skips_one_of_two_optimizers(tmp_path):
    model, optimizers = two_optimizers()
    expected = [digest(model).digest]

    def iterate(*turns):
        backward(model)
        for turn in turns:
            optimizers[turn].step()
        expected.append(digest(model).digest)

    with watch(model, optimizers, log=tmp_path / "log"):
        for turns in (0, 1), (1,), (0, 1), (0,), (0, 1):
            iterate(*turns)
    assert logged(tmp_path / "log") == list(enumerate(expected))
    with watch(model, optimizers):
        iterate(1)
        with pytest.raises(StateError):
            iterate(0, 1)


@pytest.mark.parametrize("width", [1, 2])
def test_a_parameter_that_no_optimizer_holds(width):
    model = normed()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model[2] = torch.nn.Linear(4, width)
    with watch(model, optimizer) as handle, watch(model, optimizer, exclude="2.*"):
        backward(model)
        with pytest.warns(UserWarning, match=r"'2\.weight'") as told:
            optimizer.step()
        optimizer.step()
    handle.assert_moved("0.*")
    with pytest.raises(MismatchError) as caught:
        handle.assert_moved()
    assert (len(told), caught.value.names) == (1, ["2.bias", "2.weight"])


def test_a_record_lists_only_what_changed(tmp_path):
    model = normed().eval()
    model[:2].requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    log = tmp_path / "log"
    with watch(model, optimizer, log=log):
        for number in range(1, 4):
            backward(model)
            optimizer.step()
            if number == 2:
                log.rename(tmp_path / "old")
    lines = [json.loads(each) for each in (tmp_path / "old").read_text().splitlines()]
    assert [list(each["changed"]["tensors"]) for each in lines[1:]] == [["2.bias", "2.weight"]] * 2
    assert logged(log) == [(3, digest(model).digest)]


def test_records_that_build_on_a_lost_one_are_never_made_up(tmp_path):
    model = normed()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    log = tmp_path / "log"
    with watch(model, optimizer, log=log):
        for layer in 0, 2:
            model[layer].bias.data += 1
            optimizer.step()
    first, second, third = log.read_text().splitlines()
    log.write_text(f"{first}\n{third}\n")
    with pytest.raises(FormatError, match="line 2"):
        logged(log)
    log.write_text(f"{first}\n{second[:-9]}\n{third}\n")
    with pytest.warns(UserWarning, match="cut short"):
        assert [step for step, _ in logged(log)] == [0]


def engine_of(stage, bf16=False, accumulation=1):
    model = tiny_llama()
    groups = [{"params": [each for each in model.parameters() if each.ndim == ndim]} for ndim in (1, 2)]
    inner = torch.optim.AdamW(groups, 0.01)
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": accumulation}
    config |= zero_config(stage) | {"bf16": {"enabled": bf16}}
    engine, *_ = deepspeed_on_cpu().initialize(model=model, optimizer=inner, config=config)
    return engine, inner


def engine_step(engine):
    for _ in range(engine.gradient_accumulation_steps()):
        engine.backward(engine(input_ids=IDS, labels=IDS).loss)
        engine.step()


def under_deepspeed(rank, folder, stage, bf16, accumulation):
    from accelerate import Accelerator
    from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper

    engine, inner = engine_of(stage, bf16, accumulation)
    Accelerator(cpu=True)
    wrapper = DeepSpeedOptimizerWrapper(engine.optimizer)
    ways = [(engine, engine), (engine, inner), (engine.module, engine.optimizer), (engine.module, wrapper)]
    handles = [watch(*way, log=folder / f"{rank}-{at}", background=at == 1) for at, way in enumerate(ways)]
    expected = [distributed.digest(engine).digest]
    for _ in range(2):
        engine_step(engine)
        expected.append(distributed.digest(engine).digest)
        engine.save_checkpoint(str(folder / "saved"))
    for handle in handles:
        handle.close()
        handle.assert_moved()
    if rank == 0:
        assert [logged(folder / f"0-{at}") for at in range(4)] == [list(enumerate(expected))] * 4
        assert verify(folder / "saved", against=folder / "0-0").to_dict()["step"] == 2
    with pytest.raises(FormatError, match="trace"):
        watch(engine, engine, trace=True, log=folder / "traced")
    engine.global_steps += 1
    engine.save_checkpoint(str(folder / "misnumbered"))
    if rank == 0:
        assert [each.kind for each in diff(folder / "0-0", folder / "misnumbered").findings] == ["extra"]
    if stage or bf16:
        watch(engine.module, inner)
        with pytest.raises(StateError, match="engine"):
            engine_step(engine)


@pytest.mark.parametrize(
    ("stage", "bf16", "accumulation"),
    [(2, True, 2)]
    + [
        pytest.param(*each, marks=pytest.mark.matrix)
        for each in [(0, False, 2), (0, True, 1), (1, True, 1), (1, False, 2), (3, False, 1), (3, True, 2)]
    ],
)
def test_under_deepspeed(tmp_path, stage, bf16, accumulation):
    on_ranks(2, under_deepspeed, tmp_path, stage, bf16, accumulation)


def skipped_step(rank):
    model = tiny_llama()
    model.lm_head.requires_grad_(False)
    optimizer = torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad and each.ndim == 2]
    )
    config = {"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": True, "check_grad_overflow": True}}
    engine, *_ = deepspeed_on_cpu().initialize(
        model=model, optimizer=optimizer, config=config | zero_config(2)
    )
    with watch(engine, engine) as handle:
        engine.backward(engine(input_ids=IDS, labels=IDS).loss * torch.inf)
        with pytest.warns(UserWarning, match="5 trainable parameters"):
            engine.step()
        engine_step(engine)
        assert (engine.skipped_steps, engine.global_steps, handle.find(engine)) == (1, 2, 2)


@pytest.mark.matrix
def test_a_step_that_deepspeed_skips_counts_as_it_does_for_deepspeed():
    on_ranks(1, skipped_step)


def under_megatron(rank, folder, layout, is_distributed):
    import megatron_support as megatron

    stages, optimizer = megatron.for_training(megatron.gpt(**layout), is_distributed)
    expected = [distributed.digest(stages).digest]
    with watch(stages, optimizer, log=folder / "log") as handle:
        for number in 1, 2:
            megatron.train_step(stages, optimizer)
            expected.append(distributed.digest(stages).digest)
            megatron.save(folder / str(number), stages, optimizer)
    handle.assert_moved()
    if rank == 0:
        assert logged(folder / "log") == list(enumerate(expected))
        assert verify(folder / "1", against=folder / "log").to_dict()["step"] == 1
        # Each of them says that it is iteration 1.
        assert [each.name for each in diff(folder / "log", folder / "2").findings] == ["common.pt/iteration"]
    with (
        watch(stages, optimizer.chained_optimizers[0].optimizer),
        pytest.raises(StateError, match="Megatron"),
    ):
        megatron.train_step(stages, optimizer)
    optimizer.config.overlap_param_gather = True
    with pytest.raises(FormatError, match="overlap_param_gather"):
        watch(stages, optimizer)


@pytest.mark.parametrize(
    ("layout", "is_distributed"),
    [({"bf16": True}, True)]
    + [
        pytest.param(each, False, marks=pytest.mark.matrix)
        for each in ({"tp": 2}, {"pp": 2, "bf16": True}, {"ep": 2, "experts": 2, "bf16": True})
    ],
)
def test_under_megatron(tmp_path, layout, is_distributed):
    on_ranks(2, under_megatron, tmp_path, layout, is_distributed)


def sharded(stack):
    from torch.distributed import fsdp

    model = tiny_llama()
    if stack == "fsdp2":
        for module in (*model.model.layers, model):
            fsdp.fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
        model.set_reshard_after_backward(False, recurse=False)
        return model
    return fsdp.FullyShardedDataParallel(
        model, device_id=torch.device("cpu"), use_orig_params=stack == "original"
    )


def under_fsdp(rank, folder):
    for stack in "flat", "original", "fsdp2":
        model = sharded(stack)
        optimizer = torch.optim.AdamW(model.parameters())
        log = folder / stack
        expected = [distributed.digest(model).digest]
        with watch(model, optimizer, every=2, trace=True, log=log) as handle:
            for _ in range(3):
                model(input_ids=IDS, labels=IDS).loss.backward()
                optimizer.step()
                expected.append(distributed.digest(model).digest)
        handle.assert_moved()
        dist.barrier()
        assert logged(log) == [(step, expected[step]) for step in (0, 2, 3)]
    # A rank that closes alone gives up on the closing record, and the other then does so at once.
    capture.CLOSING = 0.1
    handle = watch(model, optimizer, every=2)
    optimizer.step()
    for turn in range(2):
        if rank == turn:
            handle.close()
        dist.barrier()
    with pytest.raises(StateError):
        handle.assert_moved()


def test_under_fsdp(tmp_path):
    on_ranks(2, under_fsdp, tmp_path)


def logs_on_ranks(rank, folder):
    from torch.distributed.fsdp import fully_shard

    model = normed().eval()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    (folder / f"notes{rank}").write_text("hello")
    for name, kind in ("absent/log", FileNotFoundError), (f"notes{rank}", FormatError):
        with pytest.raises(kind):
            watch(model, optimizer, log=folder / name, group=None)
    with watch(model, optimizer, log=folder / "log", group=None):
        if rank == 0:
            (folder / "log").write_text("hello")
        with pytest.raises(FormatError):
            optimizer.step()
        if rank == 0:
            (folder / "log").unlink()
    # Without a group, one rank at a time may write a log.
    for writer in 0, 1:
        handle = watch(model, optimizer, log=folder / ("shared" if rank == writer else f"own{rank}"))
        dist.barrier()
        if rank != writer:
            with pytest.raises(StateError):
                watch(model, optimizer, log=folder / "shared")
        optimizer.step()
        dist.barrier()
        handle.close()
        dist.barrier()
    assert [step for step, _ in logged(folder / "shared")] == [0, 1, 0, 1]
    mesh = dist.device_mesh.DeviceMesh("cpu", [0, 1])
    if rank < 2:
        model = fully_shard(torch.nn.Linear(4, 4), mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with watch(model, optimizer, group=mesh.get_group()) as handle:
            backward(model)
            optimizer.step()
        assert handle.find(model) == 1


def test_logs_and_subgroups_on_ranks(tmp_path):
    on_ranks(3, logs_on_ranks, tmp_path, seconds=90)


def replicas(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = torch.nn.parallel.DistributedDataParallel(normed().eval())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    with watch(model, optimizer, group=None, start=40) as handle:
        backward(model)
        optimizer.step()
        assert (handle.find(model), handle.latest) == (41, digest(model))
    handle = watch(model, optimizer, group=None, start=41)
    model.module[1].running_mean += rank == 2
    with pytest.raises(MismatchError, match="step 42") as caught:
        optimizer.step()
    assert caught.value.ranks == [2]
    with pytest.raises(MismatchError, match="step 42"):
        handle.close()
    with watch(model, optimizer.optim), pytest.raises(StateError, match="ZeroRedundancyOptimizer"):
        optimizer.step()
    narrow = normed().bfloat16().eval()
    masters = Masters(narrow)
    backward(narrow, torch.bfloat16)
    with watch(narrow, masters, group=None) as handle:
        masters.step()
        assert handle.latest == digest(narrow)
    with watch(narrow, masters.optimizer, group=None), pytest.raises(StateError, match="copies"):
        masters.step()


def test_on_replicas():
    on_ranks(3, replicas)
