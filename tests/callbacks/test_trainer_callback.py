"""`TrainerCallback` with the real Trainer."""

import json
import os
import random
import shutil
import signal
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from callback_support import HERE, log_status, mismatch, no_warning, parts, script, steps
from safetensors.torch import load_file, save_file
from torch_support import small_llama, torch_reference
from trainer_run import At, trainer

import rxhash
from rxhash.callbacks import TrainerCallback


@pytest.fixture(autouse=True)
def own_environment():
    """The Trainer hands settings to Accelerate in environment variables, which would reach later tests."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    """The folder of a run that was not interrupted."""
    folder = tmp_path_factory.mktemp("straight")
    trainer(folder, TrainerCallback()).train()
    return folder


@pytest.fixture
def checkpoint(straight, tmp_path):
    return shutil.copytree(straight / "checkpoint-2", tmp_path / "copy")


def resume(folder, checkpoint, callback=None, **settings):
    with no_warning():
        run = trainer(folder, callback or TrainerCallback(), **settings)
        run.train(str(checkpoint))
    return run


def edit(path, change):
    state = torch.load(path, weights_only=False)
    change(state)
    torch.save(state, path)


def test_a_killed_run_resumes_in_place(straight, tmp_path):
    assert script(HERE / "trainer_run.py", tmp_path).returncode == -signal.SIGKILL
    with no_warning():
        trainer(tmp_path, TrainerCallback()).train(resume_from_checkpoint=True)
    assert steps(tmp_path) == [*range(9), 6, 7, 8]
    assert log_status(straight, tmp_path) == 0


@pytest.mark.parametrize("trace", [False, True])
def test_resuming_within_an_epoch_and_again_at_its_end(straight, tmp_path, trace):
    resume(tmp_path / "a", straight / "checkpoint-2", TrainerCallback(trace=trace))
    resume(tmp_path / "b", tmp_path / "a/checkpoint-4", TrainerCallback(trace=trace))
    assert steps(tmp_path / "b") == [4, 5, 6, 7, 8]
    assert log_status(straight, tmp_path / "a") == log_status(tmp_path / "a", tmp_path / "b") == 0


def test_a_parameter_that_is_frozen_after_the_resume(straight, tmp_path):
    freeze = At(3, lambda model, **_: model.model.norm.requires_grad_(False))
    with pytest.warns(UserWarning, match="are frozen after the resume: 'model.norm.weight'"):
        trainer(tmp_path, freeze, TrainerCallback()).train(str(straight / "checkpoint-2"))


def test_the_callback_changes_nothing(tmp_path):
    def outcome(name, *callbacks):
        run = trainer(tmp_path / name, *callbacks)
        run.train()
        assert not {"_save_checkpoint", "_load_rng_state"} & vars(run).keys()
        tensors = run.model.state_dict() | {"rng": torch.get_rng_state()}
        return torch_reference("flat", tensors), random.random(), np.random.rand()

    assert outcome("with", TrainerCallback(trace=True)) == outcome("without")


def test_the_manifest_has_the_digests_of_the_saved_weights(checkpoint):
    listed = json.loads((checkpoint / ".rxhash/resume.json").read_text())["manifest"]["tensors"]
    saved = rxhash.digest(checkpoint / "model.safetensors").tensors["model.norm.weight"]
    assert listed["weights.model.norm.weight"]["digest"] == saved.digest


def test_a_flipped_bit_in_the_weights(checkpoint, tmp_path):
    weights = load_file(checkpoint / "model.safetensors")
    weights["model.norm.weight"].view(torch.int32)[3] ^= 1
    save_file(weights, checkpoint / "model.safetensors", {"format": "pt"})
    error = mismatch(resume, tmp_path, checkpoint)
    assert error.names == [each.name for each in error.diff.findings] == ["weights.model.norm.weight"]
    assert f"{checkpoint}: the resume did not bring back the weights." in str(error)


@pytest.mark.parametrize(
    ("file", "change", "name"),
    [
        (
            "optimizer.pt",
            lambda state: state["state"][1]["exp_avg"].zero_(),
            "optimizer.state.model.layers.0.self_attn.q_proj.weight.exp_avg",
        ),
        (
            "optimizer.pt",
            lambda state: state["param_groups"][0].update(lr=1.0),
            "optimizer.param_groups.0.lr",
        ),
        ("scheduler.pt", lambda state: state.update(last_epoch=0), "scheduler.last_epoch"),
        ("rng_state.pth", lambda state: state.update(cpu=torch.Generator().get_state()), "rng.torch"),
        ("rng_state.pth", lambda state: state.update(python=random.Random(1).getstate()), "rng.python"),
        (
            "rng_state.pth",
            lambda state: state.update(numpy=np.random.RandomState(1).get_state()),
            "rng.numpy",
        ),
    ],
)
def test_a_planted_fault_is_named_and_can_be_allowed(checkpoint, tmp_path, file, change, name):
    edit(checkpoint / file, change)
    assert mismatch(resume, tmp_path, checkpoint).names == [name]
    assert mismatch(resume, tmp_path, checkpoint, TrainerCallback(allow="weights")).names == [name]
    resume(tmp_path, checkpoint, TrainerCallback(allow=name), max_steps=3)


def test_a_lost_rng_file_at_the_end_of_an_epoch(straight, tmp_path):
    checkpoint = shutil.copytree(straight / "checkpoint-4", tmp_path / "copy")
    (checkpoint / "rng_state.pth").unlink()
    error = mismatch(resume, tmp_path, checkpoint)
    assert error.names == ["rng.torch"]
    assert "has no rng_state.pth" in str(error)


def test_save_only_model(tmp_path):
    trainer(tmp_path, TrainerCallback(), save_only_model=True, max_steps=2).train()
    error = mismatch(resume, tmp_path, tmp_path / "checkpoint-2")
    assert parts(error) == {"optimizer", "scheduler"}
    assert "save_only_model" in str(error)
    resume(tmp_path, tmp_path / "checkpoint-2", TrainerCallback(allow=["optimizer", "scheduler", "rng"]))


def test_a_gradient_scaler_that_skips_steps(tmp_path):
    def run(name, checkpoint=None):
        made = trainer(tmp_path / name, TrainerCallback(), optim="adamw_torch")
        # Accelerate makes no scaler on a CPU. This one overflows at first.
        made.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-100)
        made.accelerator.native_amp = True
        made.model.lm_head.weight.register_hook(lambda gradient: gradient * 2.0**20)
        with no_warning():
            made.train(checkpoint and str(checkpoint))

    run("a")
    run("b", tmp_path / "a/checkpoint-4")
    assert steps(tmp_path / "b") == [3, 4, 5, 6, 7]
    assert log_status(tmp_path / "a", tmp_path / "b") == 0
    (tmp_path / "a/checkpoint-4/scaler.pt").unlink()
    assert parts(mismatch(run, "c", tmp_path / "a/checkpoint-4")) == {"scaler"}


def test_a_checkpoint_without_a_manifest_is_not_passed_in_silence(straight, checkpoint, tmp_path):
    shutil.rmtree(checkpoint / ".rxhash")
    with pytest.warns(UserWarning, match="has no rxhash manifest, so this resume is not checked"):
        trainer(tmp_path, TrainerCallback()).train(str(checkpoint))
    assert log_status(straight, tmp_path) == 0


@pytest.mark.parametrize("file", ["resume.json", "rng-0.json"])
def test_a_damaged_manifest_is_an_error(checkpoint, tmp_path, file):
    path = checkpoint / ".rxhash" / file
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(rxhash.FormatError, match=file):
        resume(tmp_path, checkpoint)


def test_new_settings_are_no_fault_of_the_resume_but_show_in_the_log(straight, tmp_path):
    resume(tmp_path, straight / "checkpoint-2", max_steps=5, learning_rate=0.5)
    assert log_status(straight, tmp_path) == 1


def test_peft_checks_the_base_model_too(tmp_path):
    import peft

    def model(seed=0):
        return peft.get_peft_model(small_llama(seed), peft.LoraConfig(r=2, lora_dropout=0.2))

    trainer(tmp_path / "a", TrainerCallback(), model=model()).train()
    resume(tmp_path / "b", tmp_path / "a/checkpoint-2", model=model())
    assert log_status(tmp_path / "a", tmp_path / "b") == 0
    error = mismatch(resume, tmp_path / "c", tmp_path / "a/checkpoint-2", model=model(seed=1))
    assert parts(error) == {"weights"}
    assert not [name for name in error.names if "lora_" in name]


@pytest.mark.parametrize(
    "settings",
    [
        {"save_total_limit": 3, "load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2},
        {"optim": "adafactor", "lr_scheduler_type": "cosine", "warmup_steps": 2, "bf16": True},
        {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps", "eval_steps": 2},
        {"torch_compile": True, "torch_compile_backend": "eager"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_healthy_settings_pass(tmp_path, settings):
    trainer(tmp_path / "a", TrainerCallback(every=2, background=True), **settings).train()
    resume(tmp_path / "b", tmp_path / "a/checkpoint-6", TrainerCallback(every=2), **settings)
    assert steps(tmp_path / "b") == [6, 8]
    assert log_status(tmp_path / "a", tmp_path / "b") == 0


def test_a_checkpoint_that_no_event_announces(tmp_path):
    """The Trainer saves in this way when it gets a SIGTERM."""
    save = At(3, lambda model, **_: run._save_checkpoint(model, trial=None))
    run = trainer(tmp_path, TrainerCallback(log=False), save, max_steps=4)
    run.train()
    resume(tmp_path, tmp_path / "checkpoint-3", TrainerCallback(log=False), max_steps=4)
    assert not (tmp_path / "rxhash.jsonl").exists()


def test_one_trainer_goes_on_after_an_error(straight, tmp_path):
    crash = At(3, lambda **_: 1 / 0)
    run = trainer(tmp_path, TrainerCallback, crash)
    with pytest.raises(ZeroDivisionError):
        run.train()
    crash.step = None
    with no_warning():
        run.train(resume_from_checkpoint=True)
    assert steps(tmp_path) == [0, 1, 2, 3, *range(2, 9)]
    assert log_status(straight, tmp_path) == 0


@pytest.mark.parametrize(
    ("flag", "name"), [("is_deepspeed_enabled", "DeepSpeed"), ("is_fsdp_enabled", "FSDP")]
)
def test_sharded_training_is_refused(tmp_path, flag, name):
    class Sharded(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            setattr(run, flag, True)  # Neither library starts on a CPU.

    run = trainer(tmp_path, Sharded(), TrainerCallback())
    with pytest.raises(rxhash.FormatError, match=f"does not support {name}"):
        run.train()


@pytest.mark.parametrize(
    "options", [{"every": 0}, {"allow": "changed"}, {"allow": 3}, {"log": 3}, {"log": None, "trace": True}]
)
def test_bad_options_fail_before_training(options):
    with pytest.raises(rxhash.FormatError, match=f"{list(options)[-1]}"):
        TrainerCallback(**options)
