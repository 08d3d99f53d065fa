"""Adds up the ranks with Lightning, after an epoch of training.

runyard run -j 2x2 lightning_sum.py --nodes 2 --devices 2
"""

import argparse

import lightning
import torch


class Line(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.layer(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_end(self) -> None:
        total = self.all_gather(self.global_rank).sum()
        print(f"rank {self.global_rank} of {self.trainer.world_size} has the sum {total}")


parser = argparse.ArgumentParser()
parser.add_argument("--nodes", type=int, default=1)
parser.add_argument("--devices", type=int, default=1)
args = parser.parse_args()
trainer = lightning.Trainer(
    num_nodes=args.nodes, devices=args.devices, max_epochs=1, barebones=True
)
trainer.fit(Line(), torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=4))
