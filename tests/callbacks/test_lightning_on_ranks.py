"""`LightningCallback` on real ranks, under each strategy that runs on a CPU."""

import pytest
import torch
import torch.distributed as dist
from callback_support import log_status, mismatch, no_warning, parts
from lightning.pytorch import Callback, strategies
from lightning_run import fit, module
from stacks import on_ranks

import rxhash
from rxhash.callbacks import LightningCallback


def shard(self):
    from torch.distributed.fsdp import fully_shard

    fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def strategy_for(name):
    class OnCpu(strategies.FSDPStrategy):
        """Lightning refuses FSDPStrategy itself without a GPU, and gives FSDP the device's index."""

        def _setup_model(self, model):
            from torch.distributed.fsdp import FullyShardedDataParallel

            return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)

    if name == "fsdp1":
        return OnCpu(state_dict_type="sharded")
    if name.startswith("fsdp2"):
        return strategies.ModelParallelStrategy(2, 1, save_distributed_checkpoint=name == "fsdp2")
    return "ddp"


def run(name, folder, *callbacks, resume=None, **hooks):
    model = module(**hooks | ({"configure_model": shard} if name.startswith("fsdp2") else {}))
    if name != "ddp":  # A sharded checkpoint keeps one rank's statistics, which need not be rank 0's.
        model.net[1] = torch.nn.Identity()
    torch.manual_seed(dist.get_rank())
    with no_warning():
        fit(folder, *callbacks, model=model, resume=resume, devices=2, strategy=strategy_for(name))


class Spoil(Callback):
    def on_train_start(self, trainer, model):
        for state in trainer.optimizers[0].state.values():
            state["exp_avg"].mul_(trainer.global_rank)


def resume_well_and_badly(rank, name, folder):
    def callback():
        return LightningCallback(restore_rng=True, trace=name == "ddp")

    run(name, folder / "a", callback())
    run(name, folder / "b", callback(), resume=folder / "a/2.ckpt")
    return parts(mismatch(run, name, folder / "c", Spoil(), callback(), resume=folder / "a/2.ckpt"))


@pytest.mark.parametrize(
    "name",
    ["ddp", "fsdp2", *(pytest.param(each, marks=pytest.mark.matrix) for each in ("fsdp1", "fsdp2-whole"))],
)
def test_a_resume_is_proved_exact(name, tmp_path):
    assert on_ranks(2, resume_well_and_badly, name, tmp_path) == [{"optimizer"}] * 2
    assert rxhash.verify(tmp_path / "a/2.ckpt", against=tmp_path / "a/2.ckpt").identical
    for log in (tmp_path / "a").glob("*.jsonl"):
        assert log_status(tmp_path / "a", tmp_path / "b", log.name) == 0


def resume_without_a_record(rank, name, folder):
    run(name, folder / "a")
    run(name, folder / "b", LightningCallback(allow="rng"), resume=folder / "a/2.ckpt")
    callbacks = Spoil(), LightningCallback(allow="rng")
    return parts(mismatch(run, name, folder / "c", *callbacks, resume=folder / "a/2.ckpt"))


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["fsdp1", "fsdp2", "fsdp2-whole"])
def test_a_checkpoint_without_a_record(name, tmp_path):
    assert on_ranks(2, resume_without_a_record, name, tmp_path) == [{"optimizer"}] * 2


def drift(rank, folder):
    def on_train_batch_start(self, *_):
        self.net[0].bias.data += rank * (self.global_step == 2)

    error = mismatch(run, "ddp", folder, LightningCallback(), on_train_batch_start=on_train_batch_start)
    return error.names, error.ranks, str(error).partition(":")[0]


@pytest.mark.matrix
def test_a_drifted_replica(tmp_path):
    assert on_ranks(2, drift, tmp_path) == [(["net.0.bias"], [1], "At step 3")] * 2
