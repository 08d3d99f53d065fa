"""Adds up the ranks with DeepSpeed, then takes a step with ZeRO.

runyard run -j 2x2 --runtime deepspeed deepspeed_sum.py
"""

import deepspeed
import torch
from deepspeed import comm

model = torch.nn.Linear(8, 1)
config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 1}}
engine, *_ = deepspeed.initialize(
    model=model, optimizer=torch.optim.Adam(model.parameters()), config=config
)

total = torch.tensor([float(comm.get_rank())], device=engine.device)
comm.all_reduce(total)
engine.backward(engine(torch.randn(4, 8, device=engine.device)).square().mean())
engine.step()
print(f"rank {comm.get_rank()} of {comm.get_world_size()} has the sum {total.item():.0f}")
