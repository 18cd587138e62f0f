"""`LightningCallback` with the real Lightning."""

import json
import pickle
import random
import signal

import numpy as np
import pytest
import torch
from callback_support import HERE, log_status, mismatch, no_warning, parts, script, steps
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from lightning_run import fit, module
from support import FROZEN, python
from torch_support import torch_reference

import rxhash
from rxhash.callbacks import LightningCallback


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    """The folder of a run that was not interrupted."""
    folder = tmp_path_factory.mktemp("straight")
    fit(folder, LightningCallback())
    return folder


def resume(folder, checkpoint, callback=None, **settings):
    with no_warning():
        return fit(folder, callback or LightningCallback(restore_rng=True), resume=checkpoint, **settings)


def edited(straight, folder, change):
    checkpoint = torch.load(straight / "4.ckpt", weights_only=True)
    change(checkpoint)
    torch.save(checkpoint, folder / "edited.ckpt")
    return folder / "edited.ckpt"


def test_a_killed_run_resumes_in_place_under_the_older_name(straight, tmp_path):
    done = script(HERE / "lightning_run.py", tmp_path)
    assert done.returncode == -signal.SIGKILL, done.stderr
    resume(tmp_path, tmp_path / "8.ckpt", package="pytorch_lightning")
    assert steps(tmp_path) == [*range(12), *range(8, 13)]
    assert log_status(straight, tmp_path) == 0


@pytest.mark.parametrize("trace", [False, True])
def test_resuming_twice(straight, tmp_path, trace):
    resume(tmp_path / "a", straight / "4.ckpt", LightningCallback(restore_rng=True, trace=trace))
    resume(tmp_path / "b", tmp_path / "a/8.ckpt", LightningCallback(restore_rng=True, trace=trace))
    assert steps(tmp_path / "b") == [8, 9, 10, 11, 12]
    assert log_status(straight, tmp_path / "a") == log_status(tmp_path / "a", tmp_path / "b") == 0


def test_by_default_the_callback_changes_nothing_and_warns_of_the_rng(straight, tmp_path):
    def outcome(name, *callbacks, **settings):
        random.seed(0)
        np.random.seed(0)
        tensors = fit(tmp_path / name, *callbacks, **settings).lightning_module.state_dict()
        return (
            torch_reference("flat", tensors | {"rng": torch.get_rng_state()}),
            random.random(),
            np.random.rand(),
        )

    assert outcome("a", LightningCallback(trace=True, restore_rng=True)) == outcome("b")
    with pytest.warns(UserWarning, match=r"did not come back \(.*'rng.torch'\).*restore_rng=True"):
        resumed = outcome("c", LightningCallback(), resume=straight / "4.ckpt")
    assert resumed == outcome("d", resume=straight / "4.ckpt")
    assert log_status(straight, tmp_path / "c") == 1


def test_a_run_without_randomness_needs_no_restored_rng(tmp_path):
    fit(tmp_path / "a", LightningCallback(), model=module(dropout=0), shuffle=False)
    callback = LightningCallback(allow="rng")
    resume(tmp_path / "b", tmp_path / "a/4.ckpt", callback, model=module(dropout=0), shuffle=False)
    assert log_status(tmp_path / "a", tmp_path / "b") == 0


def test_a_module_that_restores_the_rng_itself_gets_no_warning(tmp_path):
    hooks = {
        "on_save_checkpoint": lambda self, checkpoint: checkpoint.update(own=torch.get_rng_state()),
        "on_load_checkpoint": lambda self, checkpoint: torch.set_rng_state(checkpoint["own"]),
    }
    fit(tmp_path, LightningCallback(), model=module(**hooks))
    resume(tmp_path, tmp_path / "4.ckpt", LightningCallback(), model=module(**hooks))


@pytest.mark.parametrize(
    ("save", "validates"),
    [({}, True), ({"save_on_train_epoch_end": False}, True), ({"every_n_train_steps": 4}, False)],
    ids=str,
)
def test_each_way_to_save_at_the_end_of_an_epoch(tmp_path, save, validates):
    hooks = {"validation_step": lambda self, batch: self.net(batch)} if validates else {}
    settings = {"save": save, "accumulate_grad_batches": 1, "limit_train_batches": 4}
    fit(tmp_path / "a", LightningCallback(), model=module(**hooks), **settings)
    resume(tmp_path / "b", tmp_path / "a/4.ckpt", model=module(**hooks), **settings)
    assert log_status(tmp_path / "a", tmp_path / "b") == 0


def test_within_an_epoch_the_state_comes_back_though_lightning_starts_the_data_anew(tmp_path):
    drawn = []
    hooks = {"on_train_batch_start": lambda self, *_: drawn.append((self.global_step, torch.rand(()).item()))}
    settings = {"save": {"every_n_train_steps": 3}, "shuffle": False, "accumulate_grad_batches": 1}
    fit(tmp_path / "a", LightningCallback(), model=module(**hooks), max_steps=5, **settings)
    error = mismatch(resume, tmp_path / "b", tmp_path / "a/3.ckpt", max_steps=5, **settings)
    assert error.names == ["data.position"]
    allowing = LightningCallback(restore_rng=True, allow=error.names)
    resume(tmp_path / "b", tmp_path / "a/3.ckpt", allowing, model=module(**hooks), max_steps=5, **settings)
    assert drawn[3:5] == drawn[5:]
    assert log_status(tmp_path / "a", tmp_path / "b") == 1


def _other_rng(checkpoint):
    record = json.loads(checkpoint["rxhash"])
    record["rng"][0]["states"]["torch"] = torch.Generator().get_state().numpy().tobytes().hex()
    checkpoint["rxhash"] = json.dumps(record)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda saved: saved["state_dict"]["net.1.running_var"].add_(1e-6), "weights.net.1.running_var"),
        (
            lambda saved: saved["optimizer_states"][0]["state"][1]["exp_avg_sq"].zero_(),
            "optimizer.state.net.0.bias.exp_avg_sq",
        ),
        (lambda saved: saved["lr_schedulers"][0].pop("last_epoch"), "scheduler.last_epoch"),
        (_other_rng, "rng.torch"),
    ],
)
def test_a_planted_fault_is_named(straight, tmp_path, change, name):
    assert mismatch(resume, tmp_path, edited(straight, tmp_path, change)).names == [name]


def test_a_learning_rate_that_was_changed_on_purpose(straight, tmp_path):
    path = edited(
        straight, tmp_path, lambda saved: saved["optimizer_states"][0]["param_groups"][0].update(lr=1)
    )
    assert mismatch(resume, tmp_path, path).names == ["optimizer.param_groups.0.lr"]
    resume(tmp_path, path, LightningCallback(allow=["optimizer.*.lr", "rng"]))


def test_a_gradient_scaler(tmp_path):
    def plugins():
        return [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**19))]

    fit(tmp_path, LightningCallback(), plugins=plugins())
    resume(tmp_path / "b", tmp_path / "4.ckpt", plugins=plugins())
    assert steps(tmp_path) == list(range(13))  # The steps that the scaler withheld count too.
    assert log_status(tmp_path, tmp_path / "b") == 0
    path = edited(tmp_path, tmp_path, lambda saved: saved.pop("MixedPrecision"))
    assert parts(mismatch(resume, tmp_path / "c", path, plugins=plugins())) == {"scaler"}


def test_two_optimizers_and_weights_that_change_after_the_last_step(tmp_path):
    def training_step(self, batch):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward((self.net(batch) - batch).square().mean())
            optimizer.step()
        self.average.lerp_(self.net[0].bias.detach(), 0.1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.net[:2].parameters()), torch.optim.SGD(
            self.net[3].parameters(), 0.1, 0.9
        )

    def settings():
        model = module(training_step=training_step, configure_optimizers=configure_optimizers)
        model.automatic_optimization = False
        model.register_buffer("average", torch.zeros(8))
        return {"model": model, "accumulate_grad_batches": 1, "limit_train_batches": 2}

    fit(tmp_path, LightningCallback(), **settings())
    resume(tmp_path / "b", tmp_path / "4.ckpt", **settings())
    assert steps(tmp_path / "b") == [2, 3, 4, 5, 6]
    assert log_status(tmp_path, tmp_path / "b") == 0
    path = edited(tmp_path, tmp_path, lambda saved: saved["optimizer_states"][1]["state"].pop(1))
    error = mismatch(resume, tmp_path / "c", path, **settings())
    assert error.names == ["optimizer.1.state.net.3.bias.momentum_buffer"]
    assert rxhash.diff(tmp_path / "4.ckpt", tmp_path / "4.ckpt").passed
    assert [each.name for each in rxhash.diff(path, path).findings] == error.names
    rxhash.verify(tmp_path / "4.ckpt", against=tmp_path / "rxhash.jsonl")


def test_an_average_of_the_weights_is_not_taken_for_them(tmp_path):
    from lightning.pytorch.callbacks import WeightAveraging

    fit(tmp_path, WeightAveraging(), LightningCallback())
    for reference in "8.ckpt", "rxhash.jsonl":
        rxhash.verify(tmp_path / "8.ckpt", against=tmp_path / reference)


def test_a_metric_that_lightning_withholds_from_the_scheduler(tmp_path):
    def training_step(self, batch):
        loss = (self.net(batch) - batch).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "loss"}}

    def model(**hparams):
        made = module(training_step=training_step, configure_optimizers=configure_optimizers)
        made.hparams.update(hparams)
        return made

    fit(tmp_path, LightningCallback(), model=model(margin=1, data_dir="a"))
    start = tmp_path / "b", tmp_path / "4.ckpt"
    assert mismatch(resume, *start, model=model(margin=2)).names == ["arguments.hparams.margin"]
    assert mismatch(resume, *start, model=model(margin=1, data_dir="b")).names == ["scheduler.last_epoch"]


def test_a_layer_that_comes_back_frozen(tmp_path):
    def model(unfreezes):
        def on_train_epoch_start(self):
            if unfreezes(self.current_epoch):
                self.net[0].requires_grad_(True)

        made = module(on_train_epoch_start=on_train_epoch_start)
        made.net[0].requires_grad_(False)
        return made

    fit(tmp_path, LightningCallback(), model=model(lambda epoch: epoch == 1))
    resume(tmp_path / "a", tmp_path / "4.ckpt", model=model(lambda epoch: epoch == 1))
    resume(tmp_path / "b", tmp_path / "8.ckpt", model=model(lambda epoch: epoch >= 1))
    allowing = LightningCallback(allow=["rng", "trainable.net.0.*"])
    resume(tmp_path / "c", tmp_path / "8.ckpt", allowing, model=model(lambda epoch: epoch == 1))
    for step, made, state in ((8, model(lambda epoch: epoch == 1), "frozen"), (4, module(), "trainable")):
        with pytest.warns(UserWarning, match=f"are {state} after the resume: 'net.0.bias', 'net.0.weight'"):
            fit(
                tmp_path / state, LightningCallback(allow="rng"), model=made, resume=tmp_path / f"{step}.ckpt"
            )


def test_a_scheduler_that_weight_averaging_sets_up_late(tmp_path):
    def averaged(folder, **settings):
        callbacks = StochasticWeightAveraging(0.01, swa_epoch_start=1), LightningCallback(restore_rng=True)
        model = module()
        model.net[1] = torch.nn.Identity()  # With batch norm, the averaging adds an epoch.
        fit(folder, *callbacks, model=model, **settings)

    def forget(saved):
        saved["callbacks"]["StochasticWeightAveraging"]["scheduler_state"]["last_epoch"] = 0

    averaged(tmp_path)
    averaged(tmp_path / "b", resume=tmp_path / "4.ckpt")
    error = mismatch(averaged, tmp_path / "c", resume=edited(tmp_path, tmp_path, forget))
    assert error.names == ["scheduler.last_epoch"]


def test_state_that_comes_back_in_another_dtype(tmp_path):
    def widen(self):
        for state in self.trainer.optimizers[0].state.values():
            state["exp_avg"] = state["exp_avg"].double()

    fit(tmp_path, LightningCallback(), model=module(on_train_epoch_end=widen), max_epochs=1)
    error = mismatch(resume, tmp_path / "b", tmp_path / "4.ckpt", max_epochs=2)
    assert "6 tensors came back in another dtype" in str(error)
    assert "was F64 and is F32" in str(error)


def test_caches_are_no_part_of_a_checkpoint(tmp_path):
    def model():
        made = module(on_train_batch_end=lambda self, *_: (self.seen.add_(1), self.plain.add_(1)))
        made.register_buffer("seen", torch.zeros(1), persistent=False)
        made.plain = torch.zeros(1)
        return made

    fit(tmp_path, LightningCallback(), model=model())
    resume(tmp_path, tmp_path / "4.ckpt", model=model())


def test_a_compiled_module(straight, tmp_path):
    resume(tmp_path, straight / "8.ckpt", model=torch.compile(module(), backend="eager"))
    assert log_status(straight, tmp_path) == 0


def test_the_tuner_is_no_resume(tmp_path):
    from lightning.pytorch.callbacks import LearningRateFinder

    model = module()
    model.lr = 0.01
    with no_warning():
        fit(
            tmp_path,
            LightningCallback(),
            LearningRateFinder(num_training_steps=16, early_stop_threshold=None),
            model=model,
            max_epochs=5,
        )
    assert model.lr != 0.01


def test_a_checkpoint_is_checked_against_the_record_inside_it(straight, tmp_path):
    def findings(change):
        path = edited(straight, tmp_path, change)
        return [(each.kind, each.name) for each in rxhash.diff(path, path).findings]

    assert rxhash.verify(straight / "4.ckpt", against=straight / "4.ckpt").identical
    assert findings(lambda saved: saved["state_dict"]["net.0.bias"].add_(1)) == [
        ("changed", "weights.net.0.bias")
    ]
    assert findings(lambda saved: saved["optimizer_states"][0]["state"][1].pop("exp_avg")) == [
        ("missing", "optimizer.state.net.0.bias.exp_avg")
    ]
    assert findings(lambda saved: saved["lr_schedulers"][0].update(last_epoch=9)) == [
        ("extra", "scheduler.last_epoch")
    ]
    with pytest.raises(rxhash.FormatError, match="no record"):
        findings(lambda saved: saved.pop("rxhash"))


def test_a_checkpoint_without_a_record_is_checked_against_its_own_file(straight, tmp_path):
    path = edited(straight, tmp_path, lambda saved: saved.pop("rxhash"))
    with pytest.warns(UserWarning, match="has no RNG state"):
        fit(tmp_path / "a", LightningCallback(), resume=path)
    assert steps(tmp_path / "a")[0] == 4
    model = module(on_fit_start=lambda self: self.net[0].bias.data.add_(1))
    assert mismatch(resume, tmp_path / "b", path, model=model).names == ["weights.net.0.bias"]


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"max_epochs": 4}, ["arguments.max_epochs"]),
        ({"accumulate_grad_batches": 1}, ["arguments.accumulate_grad_batches"]),
        ({"data_seed": 1}, ["data.rows"]),
        ({"shuffle": False}, ["data.shuffle"]),
    ],
)
def test_a_new_course_is_named_and_exactly_that_can_be_accepted(straight, tmp_path, settings, names):
    assert mismatch(resume, tmp_path, straight / "4.ckpt", **settings).names == names
    resume(tmp_path, straight / "4.ckpt", LightningCallback(allow=[*names, "rng"]), **settings)


def test_a_wrong_step(straight, tmp_path):
    def change(saved):
        progress = saved["loops"]["fit_loop"]["epoch_loop.automatic_optimization.optim_progress"]
        progress["optimizer"]["step"]["total"]["completed"] = 5

    assert mismatch(resume, tmp_path, edited(straight, tmp_path, change)).names == ["step"]


def test_a_checkpoint_that_contradicts_the_log(straight, tmp_path):
    fit(tmp_path, LightningCallback(), data_seed=1)
    assert mismatch(resume, tmp_path, edited(straight, tmp_path, lambda _: None)).names == ["log"]


def test_a_trainable_parameter_that_no_optimizer_holds(tmp_path):
    model = module(configure_optimizers=lambda self: torch.optim.SGD(self.net[:3].parameters(), 0.1))
    with pytest.warns(UserWarning, match="'net.3.weight', 'net.3.bias'"):
        fit(tmp_path, LightningCallback(), model=model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": -1}, "damaged"),
        ({"rng": [1]}, "damaged"),
        ({"frozen": [1]}, "damaged"),
        ({"course": {}}, "damaged"),
        ({"files": {"a": 1}}, "damaged"),
        ({"version": 3}, "Upgrade rxhash"),
    ],
)
def test_a_damaged_record_is_an_error(straight, tmp_path, change, message):
    def damage(saved):
        saved["rxhash"] = json.dumps(json.loads(saved["rxhash"]) | change)

    with pytest.raises(rxhash.FormatError, match=f"edited.ckpt.*{message}"):
        resume(tmp_path, edited(straight, tmp_path, damage))


@pytest.mark.parametrize("version", [1, 2])
def test_the_frozen_checkpoint_resumes(tmp_path, version):
    assert resume(tmp_path, FROZEN / f"resume-{version}.ckpt").global_step == 12


def test_it_can_be_sent_to_a_spawned_rank():
    assert type(pickle.loads(pickle.dumps(LightningCallback(every=2)))) is LightningCallback


def test_each_callback_needs_only_its_own_library():
    code = """
import sys
import rxhash.callbacks
assert not {"torch", "transformers", "lightning"} & sys.modules.keys()
sys.modules.update(transformers=None, lightning=None, pytorch_lightning=None)
for name in rxhash.callbacks.__all__:
    try:
        getattr(rxhash.callbacks, name)
    except ImportError as error:
        print(error)
"""
    assert python("-c", code).stdout.splitlines() == [
        "LightningCallback needs Lightning. Run: pip install lightning",
        "TrainerCallback needs transformers. Run: pip install transformers",
    ]
