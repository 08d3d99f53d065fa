"""A stock Lightning script in which every kind of state matters to the result.

Each fault is `STEP:MOMENT`, and the Nth kills the last rank in attempt N.
"""

import argparse
import hashlib
import os
import signal

import lightning.pytorch as pl
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

import runyard

parser = argparse.ArgumentParser()
parser.add_argument("faults", nargs="*")
parser.add_argument("--folds", type=int, default=1)
parser.add_argument("--callback", action="store_true")
args = parser.parse_args()

rank, ranks = int(os.environ["RUNYARD_RANK"]), int(os.environ.get("WORLD_SIZE", 1))
fault = [*args.faults, ""][int(os.environ["RUNYARD_ATTEMPT"])]


def reach(step, moment):
    if fault == f"{step}:{moment}" and rank == ranks - 1:
        os.kill(os.getpid(), signal.SIGKILL)


def say(line):
    if rank == 0:
        print(f"{line}\n", end="", flush=True)


def collate(samples):
    say("a batch")
    return torch.stack(samples) + torch.randn(8) / 10


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        layers = [nn.Linear(8, 33), nn.BatchNorm1d(33), nn.Dropout(0.2), nn.Linear(33, 1)]
        self.net, self.mean = nn.Sequential(*layers), torchmetrics.MeanMetric()
        self.losses, self.history = [], []
        self.hparams.pull = 0.0

    def training_step(self, batch, _):
        loss = (self.net(batch) - batch[:, :1]).pow(2).mean()
        loss = loss + self.net[0].bias.sum() * self.hparams.pull
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.mean.update(loss.detach())
        self.losses.append(loss.detach())
        reach(self.global_step, "step")
        return loss

    def validation_step(self, batch, _):
        reach(self.global_step, "validation")
        # It is at its best early on.
        score = self.net(batch).mean() / 100 + abs(self.global_step - 5)
        self.log("score", score, sync_dist=True)

    def on_train_epoch_start(self):
        self.net[2].p = 0.2 + self.current_epoch / 10
        torch.rand(1)

    def on_train_epoch_end(self):
        reach(self.global_step, "epoch")
        logged = self.trainer.callback_metrics["loss_epoch"]
        self.history += map(float, (torch.stack(self.losses).sum(), self.mean.compute(), logged))
        self.losses.clear()
        self.mean.reset()
        self.hparams.pull += 0.1
        self.trainer.gradient_clip_val = 0.1

    def configure_optimizers(self):
        optimizer, schedules = torch.optim.AdamW(self.parameters(), 0.01), torch.optim.lr_scheduler
        by_step = {"scheduler": schedules.ExponentialLR(optimizer, 0.99), "interval": "step"}
        on_plateau = schedules.ReduceLROnPlateau(optimizer, patience=0)
        by_epoch = [
            schedules.StepLR(optimizer, 1, 0.9),
            {"scheduler": on_plateau, "monitor": "score"},
        ]
        return [optimizer], [by_step, *by_epoch]


class Saved(pl.callbacks.ModelCheckpoint):
    def on_train_batch_end(self, trainer, *arguments):
        super().on_train_batch_end(trainer, *arguments)
        reach(trainer.global_step, "saved")


def train(fold, folder):
    pl.seed_everything(0, verbose=False)
    model, data = Model(), list(torch.randn(44 * ranks, 8) + fold)
    best = pl.callbacks.ModelCheckpoint(monitor="score")
    last = Saved(f"{folder}/steps", every_n_train_steps=7, save_last=True, save_top_k=-1)
    callbacks = [best, last, pl.callbacks.EarlyStopping("score", patience=4)]
    if args.callback:
        callbacks.append(runyard.lightning.KeepState())
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=ranks,
        max_epochs=9,
        accumulate_grad_batches=2,
        val_check_interval=5,
        callbacks=callbacks,
        logger=pl.loggers.CSVLogger(folder),
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    torch.manual_seed(rank)
    loaders = DataLoader(data, 4, shuffle=True, collate_fn=collate), DataLoader(data[:12], 4)
    trainer.fit(model, *loaders, ckpt_path="last")
    reach(fold, "end")
    weights = b"".join(it.numpy().tobytes() for it in model.state_dict().values())
    digest = hashlib.sha256(weights + repr(model.history).encode()).hexdigest()[:16]
    files = sorted(os.listdir(last.dirpath)), os.listdir(best.dirpath)
    say(f"result {digest} at {trainer.global_step}, {best.best_model_score} {files}")
    torch.save(model.state_dict(), f"{folder}/final.pt")


for fold in range(args.folds):
    folder = f"{os.environ['RUNYARD_OUTPUT_DIR']}/{fold}"
    if not os.path.exists(f"{folder}/final.pt"):
        train(fold, folder)
        reach(fold, "fold")
