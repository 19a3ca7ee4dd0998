"""The primitives of `kernels.Backend` that have a kernel: allocate, and launch.

Nothing here waits for the GPU, once `guard` trusts a kernel. What it does not, and what the kernels do
not cover, goes to the portable back end.
"""

from contextlib import suppress

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.solution import Solution, solve_in_chunks
from ...problem.statistics import Moments
from ...runtime import devices
from .. import portable
from ..portable import cholesky
from . import shapes
from .fitting import Sums, residual_sums
from .guard import Unusable
from .operands import Lines, as_moments


def fused_cholesky(problem: Problem) -> tuple[Solution, bool] | None:
    if not _has_fit_kernel(problem):
        return None
    # Float64 keeps each problem's sums and its residuals' products, for the refinement.
    numbers_each = (
        0 if problem.dtype is torch.float32 else (problem.features + 2) * (problem.features + 2 * problem.targets + 1)
    )
    try:
        return solve_in_chunks(problem, numbers_each, lambda part: Sums(part).solution()), False
    except Unusable:
        return cholesky.solve(problem), False


def moments(problem: Problem) -> Moments:
    if _has_fit_kernel(problem):
        with suppress(Unusable):
            sums = Sums(problem)
            return as_moments(*sums.totals(), sums.noise)
    return portable.moments(problem)


def residual_products(problem: Problem, shift: Tensor, coef: Tensor) -> Tensor:
    if _has_fit_kernel(problem):
        with suppress(Unusable):
            return residual_sums(problem, Lines.of_tables(shift, coef))
    return portable.residual_products(problem, shift, coef)


def _has_fit_kernel(problem: Problem) -> bool:
    return shapes.has_kernel(problem, shapes.max_features(devices.capability(problem.device)))
