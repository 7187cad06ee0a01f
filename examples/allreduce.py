"""Sums one number from each process of a PyTorch job, on CPUs.

fairq run --nodes 2 -- torchrun examples/allreduce.py
"""

import torch  # type: ignore[import-not-found, unused-ignore]

torch.distributed.init_process_group("gloo")
rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
total = torch.tensor([rank + 1])
torch.distributed.all_reduce(total)
print(f"rank {rank} of {size}: the sum is {total.item()}")
torch.distributed.destroy_process_group()
