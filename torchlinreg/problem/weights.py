"""Bring extreme weights into a range where their products with the data neither underflow nor overflow.

Multiplying a problem's weights and its penalty by one power of two changes no fit and no score. QR needs none of
this, as it takes only the weights' square roots. Whatever multiplies by the weights themselves does.
"""

from dataclasses import replace

import torch
from torch import Tensor

from . import Problem
from .tolerances import RANGE

# Weights whose total is further from 1 than this factor leave too little of float64's range for the data.
MAX_TOTAL = RANGE**0.25
# Weights move by up to two steps of so many bits. Half a step is a little less than MAX_TOTAL.
STEP_BITS = 400
# A larger ridge leaves no slope either way, and would overflow once it is scaled.
MAX_RIDGE = RANGE / 1e10


def may_be_extreme(weights: Tensor | None) -> bool:
    """Every other dtype lies well inside the range of float64."""
    return weights is not None and weights.dtype is torch.float64 and weights.numel() > 0


def has_extremes(weights: Tensor | None) -> bool:
    """Whether the total of some of the weights (B, N, 1) may be out of range. On a GPU this is a wait."""
    if weights is None or not may_be_extreme(weights):
        return False
    faint = (weights > 0).logical_and_(weights < 1 / MAX_TOTAL).any()
    return bool(faint | (weights > MAX_TOTAL / weights.shape[-2]).any())


def is_in_range(total: Tensor) -> Tensor:
    """Whether a total weight is 0 or ordinary. It is False for NaN."""
    return (total == 0) | ((total > 1 / MAX_TOTAL) & (total < MAX_TOTAL))


def scale_for(total: Tensor) -> Tensor:
    """The power of two that brings a total weight into range. It is 1 for an ordinary one, and is largest for 0."""
    steps = (total.detach().log2() / STEP_BITS).round().nan_to_num(0.0).clamp(-2, 2)
    return torch.exp2(-STEP_BITS * steps)


def scale_of(problem: Problem) -> Tensor | None:
    """The scale (B, 1, 1) for each problem, or None if none needs one. On a GPU this is a wait.

    It suits the two largest weights alike, as a row that outweighs all others only fixes the mean. But it keeps the
    largest below RANGE.
    """
    if problem.weights is None or not has_extremes(problem.weights):
        return None
    top = problem.weights.detach().topk(min(2, problem.rows), -2).values
    largest, second = top[..., :1, :], top[..., -1:, :]
    size = (largest.sqrt() * second.where(second > 0, largest).sqrt()).maximum(largest * MAX_TOTAL**-3)
    return None if is_in_range(size).all() else scale_for(size)


def scaled_ridge(ridge: Tensor | float, scale: Tensor) -> Tensor:
    scale = scale.to(ridge.device) if isinstance(ridge, Tensor) else scale
    return (ridge * scale).clamp(max=torch.full_like(scale, MAX_RIDGE).where(scale > 1, torch.inf))


def rescaled(problem: Problem, scale: Tensor | None) -> Problem:
    """With the weights and the penalty multiplied by the result of `scale_of`."""
    if scale is None or problem.weights is None:
        return problem
    penalty = problem.penalty
    if penalty.has_ridge:
        penalty = penalty._replace(ridge=scaled_ridge(penalty.ridge, scale))
    if penalty.lasso is not None:
        penalty = penalty._replace(lasso=scaled_ridge(penalty.lasso, scale))
    return replace(problem, weights=problem.weights * scale, penalty=penalty)
