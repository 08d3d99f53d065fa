"""Adds up the ranks with PyTorch.

runyard run -j 2x2 torch_sum.py
runyard run -j 2x2 --runtime torchrun torchrun torch_sum.py
"""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank()])
dist.all_reduce(total)
print(f"rank {dist.get_rank()} of {dist.get_world_size()} has the sum {total.item()}")
dist.destroy_process_group()
