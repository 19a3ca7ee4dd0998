"""A second try of `dual`, for large wide problems whose rows depend on each other, as repeated rows do.

Each combination of rows that is zero in all columns becomes one more column. That makes the rows
independent. It takes up the part of y that no `coef` can reach, and leaves `coef` as it was.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ...kernels import Backend, portable
from ...kernels.portable import dual
from ...problem import Omit, Problem
from ...problem.penalty import Penalty
from ...problem.rank_rule import column_cutoffs, floors_of, uneven
from ...problem.solution import UNSETTLED, Solution, solve_in_chunks
from ...problem.statistics import column_norms
from ...problem.tolerances import DOUBLE_CUTOFF
from ..eigen import eigh

# An eigenvalue of the rows' products below this share of the largest may stand for a zero.
SUSPECT = 1e-10


def solve(problem: Problem, backend: Backend) -> tuple[Solution, bool]:
    """The solution, UNSETTLED where it cannot be certified."""
    numbers_each = (problem.rows + problem.targets) * (problem.features + problem.rows + problem.targets)
    return solve_in_chunks(problem, numbers_each, lambda part: _solve(part, backend)), False


def _solve(problem: Problem, backend: Backend) -> Solution:
    features, ridges = problem.features, problem.ridges()
    rows, weights = portable.centred_rows(problem)
    scaled = rows.factor[..., :features].nan_to_num_(0.0, 0.0, 0.0)
    norms = column_norms(scaled)
    # With a ridge no column is cut, and light rows can look like rounding. Then only what is zero in float64 may go.
    strict = ((ridges > 0) | uneven(problem))[:, None]
    floors = floors_of(rows, norms).masked_fill(strict, 0.0)
    scales = norms.hypot(floors).nan_to_num(0.0, 0.0, 0.0)
    scaled /= scales.where(scales > 0, 1.0)[:, None]
    null, rank = _null_space(problem, scaled, backend)
    # A column's coefficients on a basis add up to at least its own norm.
    allowed = (torch.ones_like(norms) * column_cutoffs(problem)).masked_fill(strict, DOUBLE_CUTOFF)
    zero = ((null.mT @ scaled).norm(dim=1) * scales <= allowed * (scales + norms)).all(1)
    del scaled, rows

    typical = (norms.square().sum(1) / rank.clamp(min=1)).sqrt()[:, None, None]
    more = (null * typical / weights.sqrt()[..., None]).nan_to_num_(0.0, 0.0, 0.0)
    if problem.intercept:  # or their slopes would move it
        more -= portable.weighted_mean(more, weights[..., None])
    X = torch.cat([problem.take(problem.X).expand(problem.count, -1, -1), more], 2)
    filled = replace(
        problem, X=X, y=problem.take(problem.y), weights=weights[..., None],
        penalty=Penalty(ridges[:, None, None].contiguous()), batch=(problem.count,), features=X.shape[2],
        omit=Omit.NOWHERE, coarse=None, index=None,
    )  # fmt: skip
    solution, _ = backend.fused_fit(filled, "dual") or (dual.solve(filled, backend.moments), False)
    coef, intercept, centre, level, counts = (part.to(problem.device) for part in solution)
    counts[..., 0] = torch.where(
        zero[:, None] & (counts[..., 0] >= 0), rank.masked_fill(ridges > 0, features)[:, None], UNSETTLED
    )
    found = Solution(coef[..., :features].contiguous(), intercept, centre[..., :features].contiguous(), level, counts)
    return Solution(*(part.to(problem.X.device) for part in found))


def _null_space(problem: Problem, Z: Tensor, backend: Backend) -> tuple[Tensor, Tensor]:
    """(b, N, n), whose columns are orthonormal or zero, and how many directions (b,) are left."""
    values, vectors = eigh(dual.row_products(problem, Z, backend.moments).tril().nan_to_num_(0.0, 0.0, 0.0))
    small = values <= SUSPECT * values[:, -1:]
    null = (vectors * small[:, None])[..., : int(small.sum(1).max())]
    # The products have squared the condition number. One step on the rows themselves makes up for that.
    error = vectors.mT @ (Z @ (Z.mT @ null)) * values.reciprocal().masked_fill(small, 0.0)[..., None]
    return null - vectors @ error, (~small).sum(1)
