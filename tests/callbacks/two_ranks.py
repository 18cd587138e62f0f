"""Both callbacks on two real ranks of DDP. Run it through tests/torchrun.py."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from callback_support import log_status, mismatch, no_warning
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning_run import fit, module
from torch.distributed.optim import ZeroRedundancyOptimizer
from trainer_run import At, trainer

import rxhash
from rxhash.callbacks import LightningCallback, TrainerCallback


def logs_agree(a, b):
    dist.barrier()
    return log_status(a, b) == log_status(a, b, "rxhash.rank1.jsonl") == 0


def check_trainer(folder):
    def run(name, checkpoint=None):
        part_ways = At(1, lambda **_: torch.manual_seed(dist.get_rank()))
        made = trainer(folder / name, TrainerCallback(trace=True), part_ways, max_steps=5, save_steps=1)
        with no_warning():
            made.train(checkpoint and str(checkpoint))
        dist.barrier()

    run("a")
    for step in (2, 3):
        run(f"b{step}", folder / f"a/checkpoint-{step}")
        assert logs_agree(folder / "a", folder / f"b{step}")
    checkpoint = folder / "a/checkpoint-3"
    if dist.get_rank() == 0:
        (checkpoint / "rng_state_1.pth").write_bytes((checkpoint / "rng_state_0.pth").read_bytes())
    dist.barrier()
    error = mismatch(run, "c", checkpoint)
    assert (error.names, error.ranks) == (["rng.torch"], [1])


def check_lightning(folder):
    def run(name, checkpoint=None, **hooks):
        model = module(**hooks)
        torch.manual_seed(dist.get_rank())
        callback = LightningCallback(trace=True, restore_rng=True)
        with no_warning():
            fit(folder / name, callback, model=model, resume=checkpoint, devices=2, strategy="ddp")

    def spoil_rank_1(self):
        self.net[0].bias.data += self.global_rank

    run("a")
    run("b", folder / "a/2.ckpt")
    assert logs_agree(folder / "a", folder / "b")
    error = mismatch(run, "c", folder / "a/2.ckpt", on_fit_start=spoil_rank_1)
    assert (error.names, error.ranks) == (["weights.net.0.bias"], [1])
    with pytest.raises(rxhash.FormatError, match="does not support ZeroRedundancyOptimizer"):
        run(
            "e",
            configure_optimizers=lambda self: ZeroRedundancyOptimizer(self.parameters(), torch.optim.Adam),
        )
    with pytest.raises(rxhash.FormatError, match="does not support FSDP2"):
        fit(
            folder / "d",
            LightningCallback(),
            devices=2,
            strategy=ModelParallelStrategy(),
            model=module(configure_model=lambda self: None),
        )


if __name__ == "__main__":
    check_trainer(Path(sys.argv[1], "trainer"))
    check_lightning(Path(sys.argv[1], "lightning"))
    Path(sys.argv[1], f"passed-{dist.get_rank()}").touch()
