"""Search all of a problem's data for a bad value, where no result shows in which problem it lies."""

import math

import torch

from ..problem import Problem
from .faults import raise_first_fault


def check_values(problem: Problem, nan_policy: str) -> None:
    """Raise for the first number that `nan_policy` forbids. Finite sums clear the data, at one wait for a GPU."""
    total, sums = torch.nansum if problem.omit else torch.sum, []
    for tensor in (problem.X, problem.y) if nan_policy != "propagate" else ():
        if tensor.is_floating_point():  # sums in half precision would overflow
            sums.append(total(tensor, dtype=None if tensor.itemsize > 2 else torch.float32))
    if (weights := problem.weights) is not None and weights.dtype.is_signed and weights.numel():
        sums += [bound.double().sqrt() for bound in weights.aminmax()]  # NaN for a negative one
    if sums and not all(map(math.isfinite, torch.stack(sums).tolist())):
        raise_first_fault(problem, torch.ones(problem.count, 1, dtype=torch.bool), nan_policy, certain=False)
