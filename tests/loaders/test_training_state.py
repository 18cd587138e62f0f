"""A checkpoint with a run's state against its module, and the names of an optimizer's entries."""

import copy
import warnings

import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
from architectures import flipped, tiny
from safetensors.torch import load_file, save_file
from torch_support import small_net

from rxhash import FormatError, diff, digest, verify


class Regression(lightning.LightningModule):
    def __init__(self, rate=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.net = small_net()

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


def test_a_lightning_checkpoint_verifies_against_its_module(tmp_path):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", default_root_dir=tmp_path, **quiet)
    trainer.fit(module := Regression(), torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4))
    file = trainer.checkpoint_callback.best_model_path
    for result in (verify(module, against=file), verify(file, against=Regression.load_from_checkpoint(file))):
        assert result.identical
        assert "optimizer_states.0.state.0.exp_avg" in result.unchecked
    with flipped(module.net[2].weight):
        assert [each.name for each in diff(file, module).findings] == ["state_dict.net.2.weight"]
    module.extra = torch.nn.Parameter(trainer.optimizers[0].state[module.net[0].weight]["exp_avg"].clone())
    assert [each.kind for each in diff(file, module).findings] == ["unexpected"]


def stepped(model):
    optimizer = torch.optim.Adam(model.parameters())
    sum(each.sum() for each in model.parameters()).backward()
    optimizer.step()
    return optimizer.state_dict()


def save_dcp(state, path):
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, checkpoint_id=path, no_dist=True)


LAYOUTS = {
    "nested": lambda model, optimizer: {
        "model": model,
        "optimizer": optimizer,
        "rng": torch.ones(2),
        "note": "a",
    },
    "deeper": lambda model, optimizer: {"app": {"net": model, "opt": optimizer}},
    "beside": lambda model, optimizer: {
        **model,
        "optimizer": optimizer,
        "train_state": {"step": torch.ones(1)},
    },
    "averaged": lambda model, optimizer: {"model": model, "ema": copy.deepcopy(model), "optim": optimizer},
}


@pytest.mark.parametrize("write", [torch.save, save_dcp])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_model_verifies_against_a_checkpoint_that_has_its_training_state(tmp_path, layout, write):
    net = small_net()
    optimizer = stepped(net)
    state = LAYOUTS[layout](net.state_dict(), optimizer)
    write(state, tmp_path / "saved")
    for saved in (tmp_path / "saved", digest(tmp_path / "saved")):
        assert verify(net, against=saved).unchecked
        assert verify(saved, against=net, exclude="0.bias").identical
        with flipped(net[2].weight):
            assert [each.name for each in diff(saved, net).findings] == ["2.weight"]
        lost = diff(saved, net[:2]).findings
        assert {(each.kind, each.name) for each in lost} >= {("missing", "2.weight"), ("missing", "2.bias")}


def test_only_what_is_plainly_training_state_is_outside(tmp_path):
    net = small_net()
    optimizer = stepped(net)
    model = net.state_dict()
    path = tmp_path / "saved.pt"
    for state in (
        {"model": model, "optimizer": optimizer, "critic": {"weight": torch.ones(2)}},
        {"model": model | {"scheduler.table": torch.ones(2)}, "optimizer": optimizer},
        {"ema": model, "optimizer": optimizer},
        {**model, "optimizer": optimizer, "step.weight": torch.ones(2)},
        {**model, "optimizer.weight": torch.ones(2)},
        {f"module.{name}": each for name, each in model.items()},
    ):
        torch.save(state, path)
        assert not diff(path, net).passed
    torch.save({"model": model, "optimizer": optimizer}, path)
    assert verify(model, against=path).unchecked == ["optimizer"]
    assert verify(net, against=path, rename={"^": "model."}, include="model.*").identical
    assert not diff(path, {"model": model}).passed
    assert not diff(path, optimizer).passed


def test_the_loaders_rules_apply_to_a_model_beside_its_optimizer(tmp_path):
    model = tiny("mixtral")
    optimizer = stepped(model)
    model.save_pretrained(tmp_path)
    torch.save(
        {"model": load_file(tmp_path / "model.safetensors"), "optimizer": optimizer}, tmp_path / "a.pt"
    )
    assert verify(model, against=tmp_path / "a.pt").identical


def test_optimizer_findings_name_the_parameter(tmp_path):
    net = small_net()
    optimizer = torch.optim.Adam([{"params": net[2].parameters()}, {"params": net[0].parameters()}])
    net(torch.randn(4, 4)).sum().backward()
    optimizer.step()
    torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "state.pt")
    live = {"model": net, "optimizer": optimizer}
    before = copy.deepcopy(live)
    optimizer.state[net[0].weight]["exp_avg"] += 1
    for result in (diff(tmp_path / "state.pt", live), diff(live, before)):
        (finding,) = result.findings
        assert finding.name == "optimizer.state.2.exp_avg"
        assert finding.detail.endswith("of the parameter 0.weight")
        assert "optimizer.state[0.weight].exp_avg" in str(result)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [torch.nn.DataParallel, lambda net: net])
def test_a_wrapped_model_verifies_against_its_own_state_dict(tmp_path, wrap):
    net = small_net()
    net[0] = torch.compile(net[0], backend="eager")
    model = wrap(net)
    torch.save(model.state_dict(), tmp_path / "own.pt")
    assert verify(model, against=tmp_path / "own.pt").passed
    assert not diff(tmp_path / "own.pt", small_net()).passed

    twice = model.state_dict() | {"0.weight": torch.zeros_like(net[0].weight)}
    assert not diff(twice, model).passed
    net[0].weight.data[0, 0] += 1
    (finding,) = diff(tmp_path / "own.pt", model).findings
    assert finding.name.endswith("0._orig_mod.weight")


def test_a_folder_that_keeps_its_optimizer_apart_is_checked_in_two_calls(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.bin")
    with pytest.raises(FormatError, match="two calls"):
        verify({"model": model, "optimizer": optimizer}, against=tmp_path)
    assert verify(model, against=tmp_path).passed
    assert verify(optimizer, against=tmp_path / "optimizer.bin").passed
