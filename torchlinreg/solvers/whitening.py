"""Coordinates in which a weighted, centred design Z has orthonormal columns, under the rank rule."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import kernels
from ..problem import Problem
from ..summaries import column_norms
from ..tolerances import GRADIENT_ACCURACY, judge_design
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


def whiten(problem: Problem, full_rank: bool) -> Whitening:
    """The problem has one target, which only says under `Omit.IN_X_OR_Y` which rows are absent.

    Where the designs are known to have `full_rank`, Cholesky is tried before QR.
    """
    features, numbers_each = problem.features, (problem.features + 1) * max(problem.rows, 8 * problem.features + 8)
    shapes = [(1, features), (1, features), (1, 1), (1, features), *[(features, features)] * 3]
    whole = [torch.zeros(problem.count, *shape, dtype=torch.float64, device=problem.device) for shape in shapes]
    for place, part in problem.chunks(numbers_each) if problem.rows else ():
        found = (full_rank and features and _by_cholesky(part)) or _by_qr(part)
        for field, values in zip(whole, found, strict=True):
            field[place] = values
    return Whitening(*(field.reshape(*problem.shape, *field.shape[1:]) for field in whole))


def _by_cholesky(problem: Problem) -> Whitening | None:
    """None unless every factor is certified."""
    features = problem.features
    products, _, shift, _, noise = kernels.backend_for(problem).moments(problem)
    weight, sums, gram = products[:, :1, :1], products[:, 1 : features + 1, :1], products[:, 1 : features + 1, 1:]
    mean, shift = sums.mT / weight * problem.intercept, shift[:, None, :features]
    R, failed = torch.linalg.cholesky_ex(gram.baddbmm(sums, mean, alpha=-1).mT, upper=True)
    inverse = torch.linalg.solve_triangular(R, torch.eye(features, dtype=R.dtype, device=R.device), upper=True)
    origin, diagonal, raw = shift + mean, inverse.square().sum(2), gram.diagonal(0, 1, 2)
    scales = (raw[:, None] - mean * sums.mT + weight * origin.square()).sqrt()
    inflation, fragility = (diagonal * raw).sum(1), (diagonal.sqrt() * scales[:, 0]).sum(1)
    contraction, usable = judge_design(inflation, fragility, diagonal.sum(1), features, noise, problem.cutoff)
    if not (usable & (contraction < GRADIENT_ACCURACY[problem.dtype]) & (failed == 0)).all():
        return None
    return Whitening(origin, shift - origin + mean, weight, scales, R, inverse, R.new_zeros(()))


def _by_qr(problem: Problem) -> Whitening:
    features, backend = problem.features, kernels.backend_for(problem)
    rows = backend.triangle(problem)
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
