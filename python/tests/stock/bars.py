"""Draws one library's progress bars, and waits halfway for the file `seen`. Usage: bars.py NAME"""

import os
import sys
import time
from pathlib import Path

RANK = int(os.environ.get("RANK", 0))


def step(number):
    time.sleep(0.15)
    while number == 5 and not Path("seen").exists():
        time.sleep(0.05)


def in_tqdm():
    from tqdm import tqdm

    for epoch in tqdm(range(2), "epochs", disable=RANK > 0):
        for number in tqdm(range(10), "steps", leave=False, disable=RANK > 0):
            step(number)
            if number == 7:
                tqdm.write(f"news of epoch {epoch}")


def in_rich():
    from rich import progress

    columns = ["{task.description}", progress.BarColumn(), progress.MofNCompleteColumn()]
    with progress.Progress(*columns, disable=RANK > 0) as bars:
        epochs, steps = bars.add_task("epochs", total=2), bars.add_task("steps", total=10)
        for epoch in range(2):
            for number in range(10):
                step(number)
                bars.update(steps, completed=number + 1)
                if number == 7:
                    print(f"news of epoch {epoch}")
            bars.advance(epochs)


def in_lightning(bar):
    import lightning
    import torch

    class Line(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch, number):
            step(number)
            return self.layer(batch).mean()

        def validation_step(self, batch):
            step(0)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    procs = int(os.environ.get("WORLD_SIZE", 1))
    rows = [torch.utils.data.DataLoader(torch.ones(count * procs, 1)) for count in (10, 3)]
    callbacks = [getattr(lightning.pytorch.callbacks, f"{bar}ProgressBar")()]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    lightning.Trainer(devices=procs, max_epochs=2, callbacks=callbacks, **quiet).fit(Line(), *rows)


def in_transformers():
    import torch
    import transformers

    class Line(torch.nn.Linear):
        count = 0

        def forward(self, x):
            step(self.count)
            self.count += 1
            return {"loss": super().forward(x).mean() * 0}

    settings = {"max_steps": 10, "logging_steps": 4, "save_strategy": "no", "report_to": []}
    arguments = transformers.TrainingArguments("out", use_cpu=True, **settings)
    transformers.Trainer(Line(1, 1), arguments, train_dataset=[{"x": [1.0]}] * 200).train()


name, *arguments = sys.argv[1].split("-")
globals()[f"in_{name}"](*arguments)
