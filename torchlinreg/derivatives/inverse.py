"""Apply the inverse of a problem's Gram matrix A to vectors (b, J, 1 + D) over the terms [1, x - centre]."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..kernels import Backend, portable
from ..kernels.portable.inverse import eliminate_constant, restore_constant
from ..problem import Problem
from ..problem.statistics import RightSides
from ..problem.triangle import Triangle
from ..solvers.closed_form import orthogonal
from .dependent_rows import pseudo_inverse_of_rows


class Inverted(NamedTuple):
    """The last two are None, or else zero, unless the rank is low."""

    solved: Tensor  # pinv(A) times the vectors
    null_part: Tensor | None = None  # their part outside the row space of the centred design
    solved_slopes: Tensor | None = None  # pinv(A) times the slopes of the fit


def apply_inverse(
    problem: Problem, right: RightSides, backend: Backend, offsets: Tensor | None,
    slopes: Tensor | None = None, ranks: Tensor | None = None,
) -> Inverted:  # fmt: skip
    """By Cholesky, and by QR where that is not accurate. `slopes` (b, J, D) and `ranks` (b,) are those of the fit.

    The fit's `offsets` (b, K) spare QR a problem without a result, where all are NaN. Without them there is only
    Cholesky, and the host never waits for the device.
    """
    problem = problem.with_targets(problem.y[..., :1])  # only "omit" looks at it
    if problem.is_wide and offsets is not None:
        solved, certified = torch.zeros_like(right.vectors), offsets.new_zeros(problem.count, dtype=torch.bool)
    else:
        solved, certified = backend.solve_gram(problem, right, None)
    if offsets is None or certified.all():
        return Inverted(solved)
    if not len(pending := (offsets.isfinite().any(1) & ~certified).nonzero()[:, 0]):
        return Inverted(solved)
    result = solved, torch.zeros_like(solved), torch.zeros_like(solved)
    slopes = torch.zeros_like(solved[..., 1:]) if slopes is None else slopes
    for place, part in problem.select(pending).chunks(qr_work_space(problem)):
        some = pending[place]
        root = _inverse_root(part, None if ranks is None else ranks[some], backend)
        found = _through_root(part, RightSides(*(t[some] for t in right)), slopes[some], *root)
        for whole, values in zip(result, found, strict=True):
            whole[some] = values
    return Inverted(*result)


def qr_work_space(problem: Problem) -> int:
    """The numbers that `orthogonal.inverse_root` needs for each problem."""
    return 2 * (problem.features + 1) * max(problem.rows, 8 * min(problem.features, problem.rows))


def _inverse_root(problem: Problem, ranks: Tensor | None, backend: Backend) -> tuple[Triangle, Tensor, Tensor]:
    """`orthogonal.inverse_root`. A wide problem of known rank first tries the products of its rows."""
    if ranks is None or not problem.is_wide:
        return orthogonal.inverse_root(problem, backend)
    rows = portable.centred_rows(problem)[0]
    rows = rows._replace(factor=rows.factor[..., : problem.features])
    inverse, certified = pseudo_inverse_of_rows(problem, rows, ranks, backend)
    root = backend.matmul(inverse, rows.factor)
    if len(pending := (~certified).nonzero()[:, 0]):
        root[pending] = orthogonal.inverse_root(problem.select(pending), backend)[1]
    return rows, root, ranks


def _through_root(
    problem: Problem, right: RightSides, slopes: Tensor, rows: Triangle, root: Tensor, rank: Tensor
) -> tuple[Tensor, ...]:
    (centre, vectors), features = right, problem.features
    mean, weight = rows.origin[:, :features] - centre + rows.drift[:, :features], rows.weight[:, None]
    centred, low = eliminate_constant(problem, vectors, mean), (rank < features)[:, None, None]
    half = centred @ root.mT
    null_part = pad(centred - half @ rows.factor, (1, 0))
    solved_slopes = restore_constant(problem, slopes @ root.mT @ root, torch.zeros_like(vectors), mean, weight)
    return restore_constant(problem, half @ root, vectors, mean, weight), null_part * low, solved_slopes * low
