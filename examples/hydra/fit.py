"""Fits a line by gradient descent, configured by Hydra. It needs `pip install hydra-core`.

runyard sweep --grid lr=0.001,0.3 --grid seed=1,2 --best val_loss:min \
    fit.py optimizer.lr={lr} seed={seed}
"""

import json
import os
import random
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig


def log(**metrics: float) -> None:
    with Path(os.environ.get("RUNYARD_METRICS", os.devnull)).open("a") as file:
        print(json.dumps(metrics), file=file)


def fit(config: DictConfig) -> None:
    rng = random.Random(config.seed)
    inputs = [rng.uniform(*config.range) for _ in range(200)]
    data = [(x, 3 * x + rng.gauss(0, 0.1)) for x in inputs]
    train, validation = data[:150], data[150:]

    slope = velocity = 0.0
    for step in range(config.steps):
        gradient = sum(2 * (slope * x - y) * x for x, y in train) / len(train)
        velocity = config.optimizer.momentum * velocity + gradient
        slope -= config.optimizer.lr * velocity
        log(step=step, val_loss=sum((slope * x - y) ** 2 for x, y in validation) / len(validation))

    model = Path(HydraConfig.get().runtime.output_dir) / "model.json"
    model.write_text(json.dumps({"label": config.label, "slope": slope}))


if __name__ == "__main__":
    hydra.main(version_base=None, config_path=".", config_name="config")(fit)()
