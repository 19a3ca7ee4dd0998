"""Matrix products with many targets."""

import torch
from torch import Tensor

from ...problem import spans, work_space_of


def matmul(left: Tensor, right: Tensor) -> Tensor:
    return left @ right


def held_out_errors(scores: Tensor, y: Tensor, coef: Tensor, filters: Tensor, gains: Tensor, slack: float) -> Tensor:
    (count, rows, rank), targets, errors = scores.shape, y.shape[2], []
    for ridges in spans(filters.shape[1], count * max(rows, rank) * targets, work_space_of(y.device)):
        filtered = filters[:, ridges].mT[..., None] * coef[:, :, None]
        fitted = (scores @ filtered.flatten(2)).unflatten(2, filtered.shape[2:])
        errors.append(fitted.sub_(y[:, :, None]).mul_(gains[:, ridges].mT[..., None]).square_().sum(1))
    return torch.cat(errors, 1)
