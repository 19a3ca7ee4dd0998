"""Look at the data beforehand, for calls that cannot wait for a fault to spoil a result."""

import math

import torch

from ..problem import Problem
from .faults import raise_first_fault


def check_values(problem: Problem, nan_policy: str) -> None:
    """Raise for the first number that `nan_policy` forbids. Finite sums clear the data at once."""
    total, clean = torch.nansum if problem.omit else torch.sum, True
    for tensor in (problem.X, problem.y) if nan_policy != "propagate" else ():
        if tensor.is_floating_point():  # sums in half precision would overflow
            clean &= math.isfinite(total(tensor, dtype=None if tensor.itemsize > 2 else torch.float32).item())
    if (weights := problem.weights) is not None and weights.dtype.is_signed and weights.numel():
        clean &= all(0 <= bound.item() < math.inf for bound in weights.aminmax())
    if not clean:
        raise_first_fault(problem, torch.ones(problem.count, 1, dtype=torch.bool), nan_policy, certain=False)
