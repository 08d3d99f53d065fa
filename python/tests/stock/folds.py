"""Lightning fits that are cut short. Usage: folds.py MODE FOLD:STEP...

Attempt N has the run signalled at the Nth of those steps.
"""

import os
import signal
import sys
import time
from pathlib import Path

import lightning
import torch

mode, *cuts = sys.argv[1:]
cut = cuts[int(os.environ["RUNYARD_ATTEMPT"]) :][:1]
output = Path(os.environ["RUNYARD_OUTPUT_DIR"])


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


class Counter(lightning.LightningModule):
    def __init__(self, fold):
        super().__init__()
        self.fold, self.weight = fold, torch.nn.Parameter(torch.zeros(1))
        self.register_buffer("seen", torch.zeros(3, dtype=int))

    def on_train_start(self):
        print(f"fold {self.fold} starts at {self.global_step}")

    def training_step(self, batch):
        self.seen[self.fold] += 1
        if cut and f"{self.fold}:{self.global_step}" in cut[0].split(","):
            (output / f"ready{self.fold}").touch()
            if mode == "ranks":
                wait_until(lambda: len(list(output.glob("ready*"))) == 2)
            if mode != "ranks" or self.fold == 0:
                os.kill(os.getppid(), signal.SIGUSR1)
            wait_until(lambda: self.trainer._runyard_fit.is_signalled)
        return self.weight.sum()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=16)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def train(fold):
    done = output / f"done{fold}"
    if mode == "skips" and done.exists():
        return
    model = Counter(fold)
    trainer = lightning.Trainer(
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **({"max_steps": 20} if mode == "steps" else {"max_epochs": 4}),
    )
    trainer.fit(model, torch.utils.data.DataLoader(range(5)))
    print(f"fold {fold} has seen {model.seen.tolist()} and weighs {model.weight.item()}")
    done.touch()


folds = [0, 1, 2] if mode in ("skips", "repeats") else [int(os.environ["RUNYARD_RANK"])]
while folds:
    train(folds.pop(0))
