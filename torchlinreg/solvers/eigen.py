"""Eigenvalues of a batch of symmetric matrices: on all of the CPU's threads, or in runs that cuSOLVER accepts."""

import torch
from torch import Tensor

from ..runtime import threads

# cuSOLVER refuses batches of more than about 31,000 matrices (pytorch/pytorch#166004).
MAX_BATCH = 8192


def eigh(matrices: Tensor, triangle: str = "L") -> tuple[Tensor, Tensor]:
    """`torch.linalg.eigh` of (b, n, n)."""
    if len(matrices) == 1 or (len(matrices) <= MAX_BATCH and not matrices.is_cpu):
        return torch.linalg.eigh(matrices, triangle)

    def values_above_vectors(some: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(some, triangle)
        return torch.cat([values[:, None], vectors.mT], 1)

    both = torch.cat([threads.map_batch(values_above_vectors, run) for run in matrices.split(MAX_BATCH)])
    return both[:, 0], both[:, 1:].mT


def eigvalsh(matrices: Tensor) -> Tensor:
    return torch.cat([torch.linalg.eigvalsh(run) for run in matrices.split(MAX_BATCH)])
