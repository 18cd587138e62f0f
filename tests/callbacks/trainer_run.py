"""A small run of the real Trainer. As a script, it trains until it kills itself."""

import os
import signal
import sys

import torch
import transformers
from torch_support import small_llama

from rxhash.callbacks import TrainerCallback

TOKENS = torch.randint(101, (16, 8), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]


class At(transformers.TrainerCallback):
    """Calls a function with the Trainer's objects after one step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **objects):
        if state.global_step == self.step:
            self.action(**objects)


def trainer(folder, *callbacks, model=None, data=None, collator=None, optimizer=None, **settings):
    """Eight steps with dropout and accumulation. An epoch has four, and every second one is saved."""
    settings = {
        "max_steps": 8,
        "save_steps": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    } | settings
    return transformers.Trainer(
        model or small_llama(attention_dropout=0.2, tie_word_embeddings=True),
        transformers.TrainingArguments(str(folder), **settings),
        train_dataset=ROWS if data is None else data,
        data_collator=collator,
        optimizers=(optimizer, None),
        eval_dataset=ROWS[:2],
        callbacks=list(callbacks),
    )


if __name__ == "__main__":
    kill = At(8, lambda **_: os.kill(os.getpid(), signal.SIGKILL))
    trainer(sys.argv[1], TrainerCallback(), kill).train()
