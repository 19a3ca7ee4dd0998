"""Bring extreme weights into a range where their products with the data neither underflow nor overflow.

Multiplying a problem's weights and its penalty by one power of two changes no fit and no score. QR needs none of
this, as it takes only the weights' square roots. Whatever multiplies by the weights themselves does.
"""

import torch
from torch import Tensor

from .tolerances import RANGE

# Weights whose total is further from 1 than this factor leave too little of float64's range for the data.
MAX_TOTAL = RANGE**0.25
# Weights move by up to two steps of so many bits. Half a step is a little less than MAX_TOTAL.
STEP_BITS = 400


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
