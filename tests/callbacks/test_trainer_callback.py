"""`TrainerCallback` with the real Trainer."""

import dataclasses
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
from trainer_run import ROWS, At, trainer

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


def edit_state(checkpoint, **values):
    path = checkpoint / "trainer_state.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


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
    resume(tmp_path, checkpoint, TrainerCallback(allow=name))


def test_a_lost_rng_file_at_the_end_of_an_epoch(straight, tmp_path):
    checkpoint = shutil.copytree(straight / "checkpoint-4", tmp_path / "copy")
    (checkpoint / "rng_state.pth").unlink()
    error = mismatch(resume, tmp_path, checkpoint)
    assert error.names == ["rng.torch"]
    assert "has no rng_state.pth" in str(error)


def test_save_only_model(tmp_path):
    trainer(tmp_path, TrainerCallback(), save_only_model=True).train()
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
    assert steps(tmp_path / "b") == [4, 5, 6, 7, 8]
    assert log_status(tmp_path / "a", tmp_path / "b") == 0
    (tmp_path / "a/checkpoint-4/scaler.pt").unlink()
    assert parts(mismatch(run, "c", tmp_path / "a/checkpoint-4")) == {"scaler"}


def test_a_checkpoint_without_a_record_is_checked_against_its_own_files(straight, checkpoint, tmp_path):
    shutil.rmtree(checkpoint / ".rxhash")
    resume(tmp_path / "a", checkpoint)
    assert log_status(straight, tmp_path / "a") == 0
    assert mismatch(resume, tmp_path, checkpoint, data_seed=7).names == ["data.seed"]
    assert mismatch(resume, tmp_path, checkpoint, ignore_data_skip=True).names == ["data.position"]

    class Spoil(transformers.TrainerCallback):
        def on_train_begin(self, *_, model, optimizer, lr_scheduler, **__):
            model.model.norm.weight.data += 1
            optimizer.state[model.model.norm.weight]["exp_avg"].zero_()
            lr_scheduler.last_epoch = 0

    assert mismatch(trainer(tmp_path, Spoil(), TrainerCallback()).train, str(checkpoint)).names == [
        "optimizer.state.model.norm.weight.exp_avg",
        "scheduler.last_epoch",
        "weights.model.norm.weight",
    ]
    (checkpoint / "rng_state.pth").unlink()
    assert mismatch(resume, tmp_path, checkpoint).names == ["rng"]
    shutil.copy(straight / "checkpoint-4/optimizer.pt", checkpoint)
    assert mismatch(resume, tmp_path, checkpoint).names == ["optimizer.step"]
    (checkpoint / "optimizer.pt").unlink()
    assert parts(mismatch(resume, tmp_path, checkpoint)) == {"optimizer", "scheduler"}


def test_a_record_of_version_1_still_checks_a_resume(checkpoint, tmp_path):
    path = checkpoint / ".rxhash/resume.json"
    record = json.loads(path.read_text())
    old = {key: record[key] for key in ("format", "step", "logged", "manifest", "frozen", "rng")}
    path.write_text(json.dumps(old | {"version": 1}))
    resume(tmp_path, checkpoint)
    assert [each.kind for each in rxhash.diff(path, checkpoint).findings] == ["unchecked"]
    edit_state(checkpoint, global_step=3)
    assert mismatch(resume, tmp_path, checkpoint).names == ["data.position", "step"]


@pytest.mark.parametrize("file", ["resume.json", "rng-0.json"])
def test_a_damaged_manifest_is_an_error(checkpoint, tmp_path, file):
    path = checkpoint / ".rxhash" / file
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(rxhash.FormatError, match=file):
        resume(tmp_path, checkpoint)


def _without_first_label(rows):
    batch = transformers.default_data_collator(rows)
    batch["labels"][:, 0] = -100
    return batch


def test_a_methods_own_arguments_and_the_config_count_too(tmp_path):
    @dataclasses.dataclass
    class Arguments(transformers.TrainingArguments):
        beta: float = 0.1
        server_port: int = 1

    def train(start=None, dropout=0.2, **own):
        run = trainer(tmp_path, TrainerCallback(), model=small_llama(attention_dropout=dropout), max_steps=4)
        run.args.__class__ = Arguments
        vars(run.args).update(own)
        with mock.patch.object(torch, "save", _skipping(Arguments, torch.save)):
            run.train(start and str(tmp_path / start))

    train()
    train("checkpoint-2", server_port=2)
    error = mismatch(train, "checkpoint-2", dropout=0.1, beta=0.5)
    assert error.names == ["arguments.beta", "arguments.config.attention_dropout"]


def _skipping(kind, save):
    """A class that a test defines can't be pickled."""
    return lambda value, path, **options: None if isinstance(value, kind) else save(value, path, **options)


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"max_steps": 10}, ["arguments.max_steps"]),
        ({"learning_rate": 0.5}, ["arguments.learning_rate"]),
        ({"gradient_accumulation_steps": 1}, ["arguments.gradient_accumulation_steps", "data.position"]),
        ({"ignore_data_skip": True}, ["data.position"]),
        ({"data_seed": 7}, ["data.seed"]),
        ({"seed": 7}, ["data.seed"]),
        ({"data": ROWS[:9] + ROWS[:1] + ROWS[10:]}, ["data.rows"]),
        ({"data": ROWS + ROWS}, ["data.length", "data.rows"]),
        ({"collator": _without_first_label}, ["data.rows"]),
    ],
    ids=lambda value: str(next(iter(value))),
)
def test_a_new_course_is_named_and_exactly_that_can_be_accepted(straight, tmp_path, settings, names):
    checkpoint = straight / "checkpoint-2"
    assert mismatch(resume, tmp_path, checkpoint, **settings).names == names
    resume(tmp_path, checkpoint, TrainerCallback(allow=names), **settings)


def test_a_wrong_step(checkpoint, tmp_path):
    renamed = shutil.copytree(checkpoint, tmp_path / "checkpoint-4")
    assert mismatch(resume, tmp_path, renamed).names == ["step"]
    edit_state(checkpoint, global_step=3)
    assert mismatch(resume, tmp_path, checkpoint).names == ["data.position", "step"]


@pytest.mark.parametrize("has_record", [True, False])
def test_a_checkpoint_that_contradicts_the_log(checkpoint, tmp_path, has_record):
    trainer(tmp_path / "other", TrainerCallback(), max_steps=2).train()
    shutil.copy(tmp_path / "other/rxhash.jsonl", tmp_path)
    if not has_record:
        shutil.rmtree(checkpoint / ".rxhash")
    assert mismatch(resume, tmp_path, checkpoint).names == ["log"]


def test_moments_that_come_back_on_other_parameters(tmp_path):
    def settings(swaps):
        model = small_llama()
        parameters = list(model.parameters())
        if swaps:
            attention = model.model.layers[0].self_attn
            pair = {
                attention.q_proj.weight: attention.o_proj.weight,
                attention.o_proj.weight: attention.q_proj.weight,
            }
            parameters = [pair.get(each, each) for each in parameters]
        return {"model": model, "optimizer": torch.optim.AdamW(parameters), "max_steps": 3}

    trainer(tmp_path, TrainerCallback(), **settings(swaps=False)).train()
    error = mismatch(resume, tmp_path, tmp_path / "checkpoint-2", **settings(swaps=True))
    assert "optimizer.state.model.layers.0.self_attn.q_proj.weight.exp_avg" in error.names
    assert "holds what" in str(error)


def test_a_trainable_parameter_that_no_optimizer_holds(tmp_path):
    def run(callback):
        model = small_llama()
        held = [each for each in model.parameters() if each is not model.model.norm.weight]
        trainer(tmp_path, callback, model=model, optimizer=torch.optim.AdamW(held), max_steps=1).train()

    with pytest.warns(UserWarning, match="'model.norm.weight'"):
        run(TrainerCallback(log=False))
    with no_warning():
        run(TrainerCallback(allow="trainable.model.norm.weight"))


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows * 4)


def test_a_stream_is_known_by_its_first_rows(tmp_path):
    trainer(tmp_path / "a", TrainerCallback(), data=Stream(ROWS)).train()
    resume(tmp_path / "b", tmp_path / "a/checkpoint-2", data=Stream(ROWS))
    resume(tmp_path / "c", tmp_path / "b/checkpoint-6", data=Stream(ROWS))
    assert log_status(tmp_path / "a", tmp_path / "c") == 0
    error = mismatch(resume, tmp_path / "d", tmp_path / "a/checkpoint-2", data=Stream(ROWS[::-1]))
    assert error.names == ["data.stream"]


def _masking(rows):
    batch = transformers.default_data_collator(rows)
    return batch | {"input_ids": batch["input_ids"] * (torch.rand(batch["input_ids"].shape) > 0.3)}


@pytest.mark.parametrize(
    ("settings", "exact", "name"),
    [
        ({"collator": _masking}, 4, "rng.batches"),
        ({"train_sampling_strategy": "group_by_length"}, 2, "data.order"),
    ],
    ids=["collator", "sampler"],
)
def test_where_the_trainers_own_resume_is_not_exact(tmp_path, settings, exact, name):
    trainer(tmp_path / "a", TrainerCallback(), **settings).train()
    resume(tmp_path / "b", tmp_path / f"a/checkpoint-{exact}", **settings)
    assert log_status(tmp_path / "a", tmp_path / "b") == 0
    inexact = tmp_path / ("a/checkpoint-2" if exact == 4 else "a/checkpoint-6")
    assert mismatch(resume, tmp_path / "c", inexact, **settings).names == [name]
    resume(tmp_path / "d", inexact, TrainerCallback(allow=name), **settings)
    assert log_status(tmp_path / "a", tmp_path / "d") == 1


def test_sampling_a_dataset_leaves_it_as_it_was(tmp_path, request):
    noise = random.Random()
    (tmp_path / "order").write_bytes(bytes(range(16)) * 64)

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return len(ROWS)

        def __getitem__(self, place):
            return ROWS[(noise.randrange(16) + order.read(1)[0]) % 16]

    def final(*callbacks):
        noise.seed(0)
        order.seek(0)
        run = trainer(tmp_path, *callbacks, data=Noisy(), max_steps=4)
        run.train()
        return rxhash.digest(run.model)

    order = (tmp_path / "order").open("rb", buffering=0)
    request.addfinalizer(order.close)
    assert final() == final(TrainerCallback())
    with pytest.warns(UserWarning, match="data.rows"):
        trainer(tmp_path, TrainerCallback(), data=Noisy(), max_steps=4).train(str(tmp_path / "checkpoint-2"))


def _cut(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.pt", "trainer_state.json", "rng_state.pth"])
def test_a_checkpoint_is_verified_against_its_own_record(straight, checkpoint, file):
    def at_fault():
        return mismatch(rxhash.verify, checkpoint, against=checkpoint / ".rxhash/resume.json").names

    (checkpoint / "notes.txt").write_text("A file that came later is outside the check.")
    assert rxhash.verify(checkpoint, against=checkpoint / ".rxhash/resume.json").unchecked == ["notes.txt"]
    shutil.copy(straight / "checkpoint-4" / file, checkpoint)
    assert file in at_fault()
    _cut(checkpoint / file)
    assert file in at_fault()
    (checkpoint / file).unlink()
    assert file in at_fault()


def test_no_option_narrows_the_check_against_a_record(checkpoint):
    with pytest.raises(rxhash.FormatError, match="resume"):
        rxhash.verify(checkpoint, against=checkpoint / ".rxhash/resume.json", include="*norm*")


def _zero_a_moment(path):
    edit(path, lambda state: state["state"][0]["exp_avg"].zero_())


@pytest.mark.parametrize(
    ("file", "spoil"),
    [
        ("optimizer.pt", _cut),
        ("optimizer.pt", _zero_a_moment),
        ("optimizer.pt", os.unlink),
        ("model.safetensors", _cut),
        ("rng_state.pth", _cut),
    ],
)
def test_older_checkpoints_are_deleted_only_after_the_new_one_is_checked(tmp_path, file, spoil):
    run = trainer(tmp_path, TrainerCallback(), save_total_limit=1)
    save = run._save_rng_state

    def save_badly(folder):
        save(folder)
        if run.state.global_step == 6:
            spoil(tmp_path / "checkpoint-6" / file)

    run._save_rng_state = save_badly
    part = {"optimizer.pt": "optimizer", "model.safetensors": "weights", "rng_state.pth": "rng"}
    assert parts(mismatch(run.train)) == {part[file]}
    assert sorted(each.name for each in tmp_path.glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-6"]
    assert run.args.save_total_limit == 1
    mismatch(rxhash.verify, tmp_path / "checkpoint-6", against=tmp_path / "checkpoint-6/.rxhash/resume.json")


@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize("spoil", [torch.zeros_like, lambda each: each.new_empty(0)], ids=["zeros", "empty"])
def test_weights_that_were_not_gathered_delete_nothing(tmp_path, has_adapter, spoil):
    import peft

    model = peft.get_peft_model(small_llama(), peft.LoraConfig(r=2)) if has_adapter else small_llama()
    run = trainer(tmp_path, TrainerCallback(), model=model, save_total_limit=1)
    save = run._save_rng_state

    def save_badly(folder):
        save(folder)
        for path in tmp_path.glob("checkpoint-4/*.safetensors"):
            save_file({name: spoil(each) for name, each in load_file(path).items()}, path)

    run._save_rng_state = save_badly
    assert parts(mismatch(run.train)) == {"weights"}
    rxhash.verify(tmp_path / "checkpoint-2", against=tmp_path / "checkpoint-2/.rxhash/resume.json")
    mismatch(rxhash.verify, tmp_path / "checkpoint-4", against=tmp_path / "checkpoint-4/.rxhash/resume.json")


def test_experts_that_are_saved_apart_are_no_lost_weights(tmp_path):
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_experts": 2, "num_experts_per_tok": 2}
    config = transformers.Qwen3MoeConfig(
        vocab_size=101, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2, **sizes
    )
    model = transformers.Qwen3MoeForCausalLM(config)
    trainer(tmp_path, TrainerCallback(), model=model, save_total_limit=1, max_steps=4).train()
    assert [each.name for each in tmp_path.glob("checkpoint-*")] == ["checkpoint-4"]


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
    run = trainer(tmp_path, save, TrainerCallback(log=False), max_steps=4)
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
    "options", [{"every": 0}, {"allow": "changed"}, {"allow": 3}, {"log": 3}, {"log": None, "trace": True}]
)
def test_bad_options_fail_before_training(options):
    with pytest.raises(rxhash.FormatError, match=f"{list(options)[-1]}"):
        TrainerCallback(**options)
