"""Coordinates in which a weighted, centred design Z has orthonormal columns, under the rank rule."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import kernels
from ..problem import Problem
from ..summaries import column_norms
from . import orthogonal


class Whitening(NamedTuple):
    """Each field has the batch dimensions in front, and is a matrix so that `Problem.take` reads it."""

    origin: Tensor  # (1, D), the mean of X, rounded; zero without an intercept
    drift: Tensor  # (1, D), the mean less the origin
    weight: Tensor  # (1, 1), the sum of the weights
    scales: Tensor  # (1, D), of each column's rounding
    factor: Tensor  # (D, D): R, with R^T R = Z^T Z
    inverse: Tensor  # (D, D): G, a generalised inverse of R, so that Z G is orthonormal up to the rank
    null: Tensor  # (D, D): the projector on the null space of Z / scales


def whiten(problem: Problem) -> Whitening:
    """The problem has one target, which only says under `Omit.IN_X_OR_Y` which rows are absent."""
    features = problem.features
    shapes = [(1, features), (1, features), (1, 1), (1, features), *[(features, features)] * 3]
    whole = [torch.zeros(problem.count, *shape, dtype=torch.float64, device=problem.device) for shape in shapes]
    if problem.rows:
        for place, part in problem.chunks((features + 1) * max(problem.rows, 8 * features + 8)):
            for field, values in zip(whole, _whiten(part), strict=True):
                field[place] = values
    return Whitening(*(field.reshape(*problem.shape, *field.shape[1:]) for field in whole))


def _whiten(problem: Problem) -> Whitening:
    features, backend = problem.features, kernels.backend_for(problem)
    rows = orthogonal.reduce(problem, backend)
    origin, drift = rows.origin[:, None, :features], rows.drift[:, None, :features]
    R = pad(rows.factor[..., :features], (0, 0, 0, features - rows.factor.shape[1]))
    if not features:
        return Whitening(origin, drift, rows.weight[:, None, None], origin, R, R, R)
    # In these units the inverse of least norm is as accurate for one column as for another.
    scales = column_norms(R)[:, None].hypot(origin * rows.pair_weight.sqrt()[:, None, None])
    scales = scales.where(scales > 0, 1.0)
    scaled, identity = R / scales, torch.eye(features, dtype=R.dtype, device=R.device).expand_as(R)

    def solve(targets: Tensor) -> tuple[Tensor, Tensor]:
        small = rows._replace(factor=torch.cat([scaled, targets], 2), origin=(origin / scales)[:, 0])
        return orthogonal.solve_triangle(small, problem, "auto", backend)

    inverse, rank = solve(identity)
    low = (rank < features).any(1)[:, None, None]
    # Solving for R's own columns is accurate where the product G R would not be.
    null = (identity - solve(scaled)[0].mT).where(low, 0.0) if low.any() else torch.zeros_like(R)
    return Whitening(origin, drift, rows.weight[:, None, None], scales, R, (inverse / scales).mT, null)
