"""Adds up the ranks with Hugging Face Accelerate, after a step of training.

runyard run -j 2x2 accelerate_sum.py
"""

import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=not torch.cuda.is_available())
model = torch.nn.Linear(8, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
accelerator.backward(model(torch.randn(4, 8, device=accelerator.device)).square().mean())
optimizer.step()

rank = accelerator.process_index
total = accelerator.reduce(torch.tensor(rank, device=accelerator.device), "sum")
print(f"rank {rank} of {accelerator.num_processes} has the sum {total.item()}")
accelerator.end_training()
