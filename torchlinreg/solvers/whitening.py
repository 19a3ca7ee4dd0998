"""Coordinates in which a weighted, centred design Z has orthonormal columns, under the rank rule."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import kernels
from ..kernels.portable.cholesky import NormalEquations
from ..problem import Problem
from ..problem.statistics import column_norms
from . import triangles
from .closed_form import orthogonal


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
    normal, features = NormalEquations(problem, kernels.backend_for(problem).moments(problem)), problem.features
    if not normal.can_invert(problem.dtype).all():
        return None
    R = normal.factor.lower.mT
    inverse = torch.linalg.solve_triangular(R, torch.eye(features, dtype=R.dtype, device=R.device), upper=True)
    lines = (t[:, None] for t in (normal.origin[:, :features], normal.drift[0], normal.weight, normal.scales))
    return Whitening._make((*lines, R, inverse, R.new_zeros(())))


def _by_qr(problem: Problem) -> Whitening:
    features, backend = problem.features, kernels.backend_for(problem)
    rows = triangles.shortest(problem)
    origin, drift = rows.origin[:, None, :features], rows.drift[:, None, :features]
    R = rows.factor[..., :features]
    if not features:
        return Whitening(origin, drift, rows.weight[:, None, None], origin, R, R, R)
    # In these units the inverse of least norm is as accurate for one column as for another.
    scales = column_norms(R)[:, None].hypot(origin * rows.pair_weight.sqrt()[:, None, None])
    scales = scales.where(scales > 0, 1.0)
    scaled = rows._replace(factor=R / scales, origin=(origin / scales)[:, 0])
    inverse, rank = orthogonal.pseudo_inverse(scaled, problem, "auto", backend)
    low, null = (rank < features).any(1)[:, None, None], R.new_zeros(())
    if low.any():  # solving for R's own columns is accurate where the product G R would not be
        twice = scaled._replace(factor=scaled.factor.repeat(1, 1, 2))
        kept = orthogonal.solve_triangle(twice, problem, "auto", backend)[0].mT
        null = (torch.eye(features, dtype=R.dtype, device=R.device) - kept).where(low, 0.0)
    R, inverse = (pad(lines, (0, 0, 0, features - R.shape[1])) for lines in (R, inverse / scales))
    return Whitening(origin, drift, rows.weight[:, None, None], scales, R, inverse.mT, null)
