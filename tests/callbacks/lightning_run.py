"""A small run of the real Lightning. As a script, it trains until it kills itself."""

import importlib
import os
import signal
import sys

import torch
from torch.utils.data import DataLoader


def module(package="lightning.pytorch", dropout=0.2, **hooks):
    class Net(importlib.import_module(package).LightningModule):
        def __init__(self):
            super().__init__()
            layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(dropout)
            self.net = torch.nn.Sequential(*layers, torch.nn.Linear(8, 4))

        def training_step(self, batch):
            return (self.net(batch) - batch).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    torch.manual_seed(0)
    return type("Net", (Net,), hooks)()


def fit(
    folder,
    *callbacks,
    model=None,
    resume=None,
    package="lightning.pytorch",
    shuffle=True,
    save=(),
    data_seed=0,
    **settings,
):
    """Three epochs of four steps, with accumulation. Each epoch is saved as `<step>.ckpt`."""
    library = importlib.import_module(package)
    saving = library.callbacks.ModelCheckpoint(
        folder, "{step}", auto_insert_metric_name=False, save_top_k=-1, **dict(save)
    )
    settings = {
        "max_epochs": 3,
        "accumulate_grad_batches": 2,
        "accelerator": "cpu",
        "logger": False,
    } | settings
    trainer = library.Trainer(
        default_root_dir=folder,
        callbacks=[*callbacks, saving],
        enable_progress_bar=False,
        enable_model_summary=False,
        **settings,
    )
    data = torch.randn(32, 4, generator=torch.Generator().manual_seed(data_seed))
    model = module(package) if model is None else model
    validation = DataLoader(data[:8], 4) if "validation_step" in vars(type(model)) else None
    trainer.fit(model, DataLoader(data, 4, shuffle=shuffle), validation, ckpt_path=resume, weights_only=True)
    return trainer


def _kill_at_step_11(self, *_):
    if self.global_step == 11:
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    from rxhash.callbacks import LightningCallback

    sys.modules["lightning"] = None  # This user has only the package with the older name.
    name = "pytorch_lightning"
    fit(
        sys.argv[1],
        LightningCallback(),
        model=module(name, on_train_batch_end=_kill_at_step_11),
        package=name,
    )
