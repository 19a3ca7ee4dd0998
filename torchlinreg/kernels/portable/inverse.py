"""Factor Gram matrices by Cholesky, and solve with them for given right-hand sides."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.statistics import GramFactor, Moments, RightSides
from . import products
from .cholesky import NormalEquations


def solve_gram(
    problem: Problem,
    right: RightSides | None,
    out: GramFactor | None,
    moments: Callable[[Problem], Moments] = products.moments,
) -> tuple[Tensor, Tensor]:
    """`moments` may be another back end's."""
    normal = NormalEquations(problem, moments(problem))
    origin, drift = normal.origin[:, : problem.features], normal.drift[0]
    solved = origin.new_empty(problem.count, 0, 1 + problem.features)
    if right is not None:
        mean = origin - right.centre + drift
        slopes = normal.factor.solve(eliminate_constant(problem, right.vectors, mean))
        solved = restore_constant(problem, slopes, right.vectors, mean, normal.weight)
    if out is not None:
        R = normal.factor.lower.mT
        identity = torch.eye(problem.features, dtype=R.dtype, device=R.device)
        rows = (part[:, None] for part in (origin, drift, normal.weight, normal.scales))
        for field, found in zip(out, (*rows, R, torch.linalg.solve_triangular(R, identity, upper=True)), strict=True):
            field.copy_(found)
    return solved, normal.can_invert(problem.dtype)


def eliminate_constant(problem: Problem, vectors: Tensor, mean: Tensor) -> Tensor:
    """From right-hand sides (b, J, 1 + D) for the terms [1, x], those (b, J, D) for x less its `mean` (b, D)."""
    return vectors[..., 1:] - vectors[..., :1] * mean[:, None] if problem.intercept else vectors[..., 1:]


def restore_constant(problem: Problem, slopes: Tensor, vectors: Tensor, mean: Tensor, weight: Tensor) -> Tensor:
    """The whole solutions (b, J, 1 + D), from the `slopes` that solve what `eliminate_constant` left."""
    constant = vectors[..., 0] / weight - (slopes * mean[:, None]).sum(-1)
    return torch.cat([(constant if problem.intercept else torch.zeros_like(constant))[..., None], slopes], -1)
