"""The weighted median of each problem's rows."""

import math

import numpy as np
import torch
from torch import Tensor

from ...problem.tolerances import EPS64


def median(values: Tensor, weights: Tensor | None) -> Tensor:
    """(b,), of `values` (b, n, 1). A row's weight counts as so many repeats of it."""
    values, rows = values[..., 0], values.shape[1]
    # On a CPU, NumPy sorts ten times as fast as torch.
    if weights is None:
        values = torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values
        return values[:, (rows - 1) // 2].lerp(values[:, rows // 2], 0.5)
    values, weights = values.where(weights[..., 0] != 0, math.inf), weights[..., 0].double()
    order = torch.from_numpy(np.argsort(values.numpy())) if values.is_cpu else values.argsort()
    below = (weights / weights.amax(1, keepdim=True)).gather(1, order).cumsum(1)
    # Where half of the weight lies on either side of a gap, to within rounding, the median is the gap's middle.
    halves = torch.cat([below[:, -1:] * (0.5 + side * rows * EPS64) for side in (-1, 1)], 1)
    return values.gather(1, order.gather(1, torch.searchsorted(below, halves).clamp_(max=rows - 1))).mean(1)
