"""A Lightning checkpoint against its module, and the names of an optimizer's entries."""

import copy

import lightning
import torch
from architectures import flipped
from torch_support import small_net

from rxhash import diff, verify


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
