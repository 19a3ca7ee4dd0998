"""Apply the inverse of a problem's Gram matrix A to given vectors.

Vectors are lines (b, J, 1 + D) over the terms [1, x - centre]. The constant's part is ignored
without an intercept.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import Backend
from ..kernels.portable.cholesky import NormalEquations
from ..problem import Problem
from ..solvers.closed_form import orthogonal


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
    """The work space that `orthogonal.inverse_root` needs for each problem."""
    return 2 * (problem.features + 1) * max(problem.rows, 8 * min(problem.features, problem.rows))


def by_cholesky(problem: Problem, centre: Tensor, right: Tensor, backend: Backend) -> tuple[Tensor, Tensor]:
    """inv(A) right, and whether that is accurate (b,)."""
    normal = NormalEquations(problem, backend.moments(problem))
    drift = normal.origin[:, : problem.features] - centre + normal.drift[0]
    slopes = normal.factor.solve(_without_constant(problem, right, drift))
    return _with_constant(problem, slopes, right, drift, normal.weight), normal.can_invert(problem.dtype)


def _by_qr(problem: Problem, centre: Tensor, right: Tensor, also: Tensor, backend: Backend) -> tuple[Tensor, ...]:
    features = problem.features
    rows, root, rank = orthogonal.inverse_root(problem, backend)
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
