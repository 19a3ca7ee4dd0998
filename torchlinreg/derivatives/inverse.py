"""Apply the inverse of a problem's Gram matrix A to given vectors.

Vectors are lines (b, J, 1 + D) over the terms [1, x - centre]. The constant's part is ignored
without an intercept.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import Backend, portable
from ..problem import Problem
from ..solvers import orthogonal
from ..solvers.cholesky import Factor
from ..summaries import Triangle, triangulate
from ..tolerances import GRADIENT_ACCURACY, judge_design


class Inverted(NamedTuple):
    """With P the projection onto the row space of the centred design."""

    solved: Tensor  # pinv(A) right
    unreached: Tensor | None  # (I - P) right, where the rank is low
    also_solved: Tensor | None  # pinv(A) also, where the rank is low


def apply_inverse(
    problem: Problem, centre: Tensor, right: Tensor, backend: Backend, wanted: Tensor | None, also: Tensor | None = None
) -> Inverted:
    """By Cholesky, and by QR for the `wanted` problems (b,) where that is not accurate.

    With `wanted` None there is only Cholesky, and the host never waits for the device.
    """
    problem = problem.with_targets(problem.y[..., :1])  # only "omit" looks at it
    if problem.is_wide and wanted is not None:
        solved, accurate = torch.zeros_like(right), torch.zeros_like(wanted)
    else:
        solved, accurate = backend.fused_inverse(problem, centre, right) or by_cholesky(problem, centre, right, backend)
    if wanted is None or not len(pending := (wanted & ~accurate).nonzero()[:, 0]):
        return Inverted(solved, None, None)
    result = (solved, torch.zeros_like(right), torch.zeros_like(right))
    also = torch.zeros_like(right) if also is None else also
    for place, part in problem.select(pending).chunks(orthogonal_numbers(problem)):
        some = pending[place]
        for whole, found in zip(result, _by_qr(part, centre[some], right[some], also[some], backend), strict=True):
            whole[some] = found
    return Inverted(*result)


def orthogonal_numbers(problem: Problem) -> int:
    """The work space that `inverse_root` needs for each problem."""
    return 2 * (problem.features + 1) * max(problem.rows, 8 * min(problem.features, problem.rows))


def by_cholesky(problem: Problem, centre: Tensor, right: Tensor, backend: Backend) -> tuple[Tensor, Tensor]:
    """inv(A) right, and whether that is accurate (b,)."""
    features = problem.features
    products, _, shift, _, noise = backend.moments(problem)
    weight, sums, gram = products[:, :1, 0], products[:, 1 : features + 1, 0], products[:, 1 : features + 1, 1:]
    gram.diagonal(0, 1, 2).add_(problem.ridges()[:, None])
    mean = sums / weight if problem.intercept else torch.zeros_like(sums)
    factor, raw = Factor(gram.baddbmm(sums[..., None], mean[:, None], alpha=-1)), gram.diagonal(0, 1, 2)
    diagonal, scales = factor.inverse_diagonal, raw - mean * sums + weight * (shift[:, :features] + mean).square()
    inflation, fragility = (diagonal * raw).sum(1), (diagonal * scales).sqrt().sum(1)
    contraction, usable = judge_design(inflation, fragility, diagonal.sum(1), features, noise, problem.cutoff)
    drift = shift[:, :features] - centre + mean
    solved = _with_constant(problem, factor.solve(_without_constant(problem, right, drift)), right, drift, weight)
    return solved, usable & (contraction < GRADIENT_ACCURACY[problem.dtype])


def inverse_root(problem: Problem, backend: Backend) -> tuple[Triangle, Tensor, Tensor]:
    """The triangle R with A = R^T R, pinv(R)^T (b, m, D) under the rank rule, and the rank (b,).

    A wide problem's ridge is left out, as it would make m as large as D.
    """
    features = problem.features
    rows = portable.centred_rows(problem)[0] if problem.is_wide else orthogonal.reduce(problem, backend)
    R, counted = rows.factor[..., :features], rows.rows
    if problem.has_ridge and not problem.is_wide:
        ridges = problem.ridges()
        R = triangulate(torch.cat([torch.diag_embed(ridges.sqrt()[:, None].expand(-1, features)), R], 1), features)
        counted = counted + features * (ridges > 0)
    identity = torch.eye(R.shape[1], dtype=R.dtype, device=R.device).expand(len(R), -1, -1)
    basis = rows._replace(factor=torch.cat([R, identity], 2), rows=counted)
    root, rank = orthogonal.solve_triangle(basis, replace(problem, ridge=0.0), "auto", backend)
    return rows._replace(factor=R), root, rank.amax(1) if R.shape[1] else torch.zeros_like(counted)


def _by_qr(problem: Problem, centre: Tensor, right: Tensor, also: Tensor, backend: Backend) -> tuple[Tensor, ...]:
    features = problem.features
    rows, root, rank = inverse_root(problem, backend)
    drift, weight = rows.origin[:, :features] - centre + rows.drift[:, :features], rows.weight[:, None]
    centred, low = _without_constant(problem, right, drift), (rank < features)[:, None, None]
    half = centred @ root.mT
    unreached = torch.nn.functional.pad(centred - half @ rows.factor, (1, 0))
    also_solved = _with_constant(problem, also[..., 1:] @ root.mT @ root, torch.zeros_like(also), drift, weight)
    return _with_constant(problem, half @ root, right, drift, weight), unreached * low, also_solved * low


def _without_constant(problem: Problem, right: Tensor, drift: Tensor) -> Tensor:
    """Eliminate the constant term; `drift` is the mean less the centre."""
    return right[..., 1:] - right[..., :1] * drift[:, None] if problem.intercept else right[..., 1:]


def _with_constant(problem: Problem, slopes: Tensor, right: Tensor, drift: Tensor, weight: Tensor) -> Tensor:
    constant = right[..., 0] / weight - (slopes * drift[:, None]).sum(-1)
    return torch.cat([(constant if problem.intercept else torch.zeros_like(constant))[..., None], slopes], -1)
