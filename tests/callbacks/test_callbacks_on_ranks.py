"""`TrainerCallback` on real ranks, under each stack."""

import os
import shutil
import signal

import pytest
import torch
import torch.distributed as dist
from callback_support import log_status, mismatch, no_warning, parts, steps
from stacks import on_ranks, tiny_llama, trainer_arguments
from trainer_run import At, trainer

import rxhash
from rxhash.callbacks import TrainerCallback

SHARDED = ["fsdp1", "fsdp2", "zero2", "zero3"]
MIXED = {"lora": True, "bf16": True}


def train(stack, folder, *callbacks, resume=None, lora=False, norm=False, rx=None, **settings):
    """Five steps, of which an epoch has two on two ranks. Every step is saved."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(True)
    model = tiny_llama(attention_dropout=0.2, num_hidden_layers=1)
    if norm:
        model.model.norm = torch.nn.BatchNorm1d(8)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.2))
    settings = trainer_arguments(stack) | {"max_steps": 5, "save_steps": 1} | settings
    run = trainer(folder, *callbacks, TrainerCallback(**rx or {}), model=model, **settings)
    with no_warning() as caught:
        run.train(resume if resume in (None, True) else str(resume))
    dist.barrier()
    return [str(each.message) for each in caught if "rxhash callback" in str(each.message)]


def kill(**_):
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def train_twin_and_die(rank, stack, folder, settings):
    train(stack, folder / "twin", save_strategy="no", **settings)
    train(stack, folder / "run", At(4, kill), **settings)


def state_files(checkpoint):
    return [
        each
        for each in checkpoint.rglob("*")
        if each.is_file() and "optim" in str(each.relative_to(checkpoint))
    ]


def resume_well_and_badly(rank, stack, folder, settings):
    said = train(stack, folder / "run", resume=True, **settings)
    # Under FSDP1 the Trainer leaves the optimizer empty, and the callback says that it has loaded it.
    assert len(said) == (stack == "fsdp1")
    return mismatch(train, stack, folder / "bad", resume=folder / "stale", **settings).names


def check_kill_and_resume(stack, folder, size=2, **settings):
    with pytest.raises(pytest.fail.Exception, match="ended with") as ended:
        on_ranks(size, train_twin_and_die, stack, folder, settings)
    assert "-9" in str(ended.value).splitlines()[0], str(ended.value)
    # The broken checkpoint has the optimizer of the step before.
    stale = shutil.copytree(folder / "run/checkpoint-3", folder / "stale")
    for file in state_files(folder / "run/checkpoint-2"):
        inner = str(file.relative_to(folder / "run/checkpoint-2"))
        shutil.copy(file, stale / inner.replace("global_step2", "global_step3"))
    for names in on_ranks(size, resume_well_and_badly, stack, folder, settings):
        assert any(name.startswith("optimizer.") and name.endswith(".exp_avg") for name in names)
    assert steps(folder / "run") == [0, 1, 2, 3, 3, 4, 5]
    assert log_status(folder / "twin", folder / "run") == 0
    healthy = folder / "run/checkpoint-5"
    assert rxhash.verify(healthy, against=healthy / ".rxhash/resume.json").identical
    mismatch(rxhash.verify, stale, against=stale / ".rxhash/resume.json")


@pytest.mark.parametrize("stack", SHARDED)
def test_a_killed_run_is_proved_exact(stack, tmp_path):
    check_kill_and_resume(stack, tmp_path)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("stack", "settings"), [*((each, MIXED) for each in SHARDED[1:]), ("zero3", {"size": 3})], ids=str
)
def test_a_killed_run_is_proved_exact_with_other_settings(stack, tmp_path, settings):
    check_kill_and_resume(stack, tmp_path, save_total_limit=4, **settings)


def resume_an_adapter(rank, folder):
    train("fsdp1", folder, lora=True, max_steps=2)
    return mismatch(train, "fsdp1", folder, resume=folder / "checkpoint-1", lora=True, max_steps=2).names


@pytest.mark.matrix
def test_the_adapter_that_the_trainer_loses_under_fsdp1_is_named(tmp_path):
    for names in on_ranks(2, resume_an_adapter, tmp_path):
        assert len(names) == 2
        assert all(".lora_B." in name for name in names)


def resume_without_records(rank, stack, folder, settings):
    train(stack, folder / "a", **settings)
    if rank == 0:
        shutil.rmtree(folder / "a/checkpoint-2/.rxhash")
    dist.barrier()
    train(stack, folder / "b", resume=folder / "a/checkpoint-2", **settings)
    train(stack, folder / "c", resume=folder / "b/checkpoint-3", save_strategy="no", **settings)

    class Spoil(At):
        def on_train_begin(self, *_, optimizer, **__):
            while hasattr(optimizer, "optimizer"):
                optimizer = optimizer.optimizer
            for state in optimizer.state.values():
                state["exp_avg"].zero_()

    spoil = Spoil(None, None)
    if stack == "fsdp1":  # Its state is loaded only after this hook, so it loses its files instead.
        if rank == 0:
            shutil.rmtree(folder / "a/checkpoint-2/optimizer_0")
        dist.barrier()
    return parts(mismatch(train, stack, folder / "d", spoil, resume=folder / "a/checkpoint-2", **settings))


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("stack", "settings"), [("fsdp1", {}), ("fsdp2", MIXED), ("zero2", {}), ("zero3", MIXED)], ids=str
)
def test_a_checkpoint_without_a_record_and_a_second_resume(stack, tmp_path, settings):
    for at_fault in on_ranks(2, resume_without_records, stack, tmp_path, settings):
        assert at_fault - {"scheduler"} == {"optimizer"}
    assert log_status(tmp_path / "a", tmp_path / "c") == 0


def drift(rank, folder, rx):
    def flip(model, **_):
        model.lm_head.weight.data[0, 0] += rank == 1

    error = mismatch(train, "ddp", folder, At(3, flip), norm=True, rx=rx, save_steps=4)
    return error.names, error.ranks, str(error).partition(":")[0]


@pytest.mark.parametrize(
    ("rx", "step"),
    [
        ({}, 3),
        pytest.param({"background": True}, 3, marks=pytest.mark.matrix),
        pytest.param({"log": False}, 4, marks=pytest.mark.matrix),
    ],
    ids=str,
)
def test_a_drifted_replica_is_named_and_a_batch_norm_is_not(tmp_path, rx, step):
    assert on_ranks(2, drift, tmp_path, rx) == [(["lm_head.weight"], [1], f"At step {step}")] * 2
    assert not (tmp_path / "checkpoint-4").exists()


def train_with_batch_norm(rank, stack, folder):
    train(stack, folder / "a", norm=True)
    train(
        stack, folder / "b", resume=folder / "a/checkpoint-3", norm=True, rx={"allow": "weights.*.running_*"}
    )


@pytest.mark.matrix
@pytest.mark.parametrize("stack", ["fsdp2", "zero2"])
def test_buffers_that_sharded_ranks_hold_apart_are_no_drift(stack, tmp_path):
    on_ranks(2, train_with_batch_norm, stack, tmp_path)
    assert steps(tmp_path / "a") == list(range(6))


def resume_each_ranks_generators(rank, folder):
    def run(name, resume=None):
        part_ways = At(1, lambda **_: torch.manual_seed(rank))
        train("ddp", folder / name, part_ways, resume=resume, rx={"trace": True}, max_steps=4)

    run("a")
    checkpoint = folder / "a/checkpoint-3"
    run("b", checkpoint)
    if rank == 0:
        shutil.copy(checkpoint / "rng_state_0.pth", checkpoint / "rng_state_1.pth")
    dist.barrier()
    error = mismatch(run, "c", checkpoint)
    return error.names, error.ranks


def test_each_rank_has_its_own_generators_and_trace(tmp_path):
    assert on_ranks(2, resume_each_ranks_generators, tmp_path) == [(["rng.torch"], [1])] * 2
    for log in "rxhash.jsonl", "rxhash.rank1.jsonl":
        assert log_status(tmp_path / "a", tmp_path / "b", log) == 0


def train_once(rank, stack, folder):
    train(stack, folder)


def resume_and_accept(rank, stack, folder):
    names = mismatch(train, stack, folder / "b", resume=folder / "checkpoint-2").names
    train(stack, folder / "b", resume=folder / "checkpoint-2", rx={"allow": names})
    return names


@pytest.mark.matrix
@pytest.mark.parametrize("stack", ["fsdp2"])
def test_another_world_size_is_named_and_can_be_accepted(stack, tmp_path):
    on_ranks(2, train_once, stack, tmp_path)
    assert on_ranks(3, resume_and_accept, stack, tmp_path) == [["arguments.world_size", "rng"]] * 3


def log_to_a_file_that_is_no_log(rank, stack, folder):
    with pytest.raises(rxhash.FormatError, match="notes"):
        train(stack, folder, rx={"log": folder / "notes.txt"})


@pytest.mark.matrix
@pytest.mark.parametrize("stack", ["fsdp2"])
def test_an_error_of_the_rank_that_logs_is_raised_on_all(stack, tmp_path):
    (tmp_path / "notes.txt").write_text("These are notes.")
    on_ranks(2, log_to_a_file_that_is_no_log, stack, tmp_path)


def train_with_a_spread_optimizer(rank, folder):
    from lightning_run import fit, module
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = module(
        configure_optimizers=lambda self: ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW)
    )
    with pytest.raises(rxhash.FormatError, match="ZeroRedundancyOptimizer"):
        fit(folder, rxhash.callbacks.LightningCallback(), model=model)


@pytest.mark.matrix
def test_an_optimizer_that_cannot_be_read_is_refused_before_the_first_step(tmp_path):
    on_ranks(1, train_with_a_spread_optimizer, tmp_path)
