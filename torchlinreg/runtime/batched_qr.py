"""The triangles of a batch of matrices, without a loop over the batch on a GPU."""

import torch
from torch import Tensor

from . import threads
from .devices import is_gpu

# QR takes this many rows at a time, in a tree. On repetitive data LAPACK's longer sums round the
# same way at every step, and miss the promised accuracy.
QR_BLOCK = 256

# On a GPU `torch.geqrf` takes a whole batch up to this many rows, and otherwise loops over it.
MAX_BATCHED_ROWS = 256
# A loop over fewer matrices than this launches less than a loop over their columns does.
MIN_IN_STEP = 16


def block_rows(features: int, device: torch.device) -> int:
    """The rows of a block in the tree. Each level must at least halve them."""
    if is_gpu(device) and 2 * features <= MAX_BATCHED_ROWS:
        return MAX_BATCHED_ROWS
    return max(QR_BLOCK, 8 * features)


def reflected(data: Tensor, features: int) -> Tensor:
    """Q^T data for finite matrices (..., n, C), where Q makes the first `features` columns triangular.

    Rows that Q leaves all zero may be missing.
    """
    if is_gpu(data.device) and data.shape[-2] > MAX_BATCHED_ROWS and data.shape[:-2].numel() >= MIN_IN_STEP:
        data = _reflect_in_step(data.clone(), features)
        data[..., :features].triu_()
        return data
    tops = threads.map_batch(lambda some: torch.geqrf(some)[0][:, : data.shape[-1]].triu(), data.flatten(0, -3))
    return tops.reshape(*data.shape[:-2], *tops.shape[1:])


def _reflect_in_step(data: Tensor, features: int) -> Tensor:
    """Householder's QR in place, a column of all the matrices at a time."""
    for j in range(min(features, data.shape[-2])):
        rest = data[..., j:, j:]
        largest = rest[..., :1].abs().amax(-2, keepdim=True)
        v = rest[..., :1] / largest.where(largest > 0, 1.0)  # so that its squares stay in range
        head = v[..., :1, :]
        norm = v.square().sum(-2, keepdim=True).sqrt().copysign(head)
        head += norm
        half_square = norm * head
        rest -= v * (v.mT @ rest / half_square.where(largest > 0, 1.0))
    return data
