"""One fit of data that lies on several processes or machines.

    torchrun --nproc-per-node 2 examples/cluster.py

Each rank streams its own rows, and only a few dozen numbers travel. An optional argument replaces
torchrun's rendezvous with another `init_method`, such as file:///shared/folder/store.
"""

import os
import sys

import torch
import torch.distributed as dist

import torchlinreg as tlr


def chunks_of(rank):
    """Stands in for reading this rank's files."""
    generator = torch.Generator().manual_seed(rank)
    for _ in range(16):
        X = torch.randn(65_536, 3, generator=generator)
        yield X, X @ torch.tensor([1.0, -2.0, 0.5]) + 3 + 0.1 * torch.randn(len(X), generator=generator)


rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", sys.argv[1] if sys.argv[1:] else "env://", rank=rank, world_size=ranks)

accumulator = tlr.Accumulator()
for X, y in chunks_of(rank):
    accumulator.update(X, y)
model = accumulator.all_reduce().fit()

coef = [round(value, 2) for value in model.coef.tolist()]
print(f"rank {rank}: {model.n_rows:,} rows, coef {coef}, intercept {model.intercept:.1f}")
dist.destroy_process_group()
