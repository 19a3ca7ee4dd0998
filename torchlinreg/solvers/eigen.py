"""Eigenvalues of a batch of symmetric matrices, in runs that cuSOLVER accepts."""

import torch
from torch import Tensor

# cuSOLVER refuses batches of more than about 31,000 matrices (pytorch/pytorch#166004).
MAX_BATCH = 8192


def eigh(matrices: Tensor, triangle: str = "L") -> tuple[Tensor, Tensor]:
    """`torch.linalg.eigh` of (b, n, n)."""
    if len(matrices) <= MAX_BATCH:
        return torch.linalg.eigh(matrices, triangle)
    values, vectors = zip(*(torch.linalg.eigh(run, triangle) for run in matrices.split(MAX_BATCH)), strict=True)
    return torch.cat(values), torch.cat(vectors)


def eigvalsh(matrices: Tensor) -> Tensor:
    return torch.cat([torch.linalg.eigvalsh(run) for run in matrices.split(MAX_BATCH)])
