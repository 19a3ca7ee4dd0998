"""The primitives of `kernels.Backend` that have a kernel: allocate, and launch.

Nothing here waits for the GPU, once `guard` trusts a kernel. What it does not, and what the kernels do
not cover, goes to the portable back end.
"""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.solution import Method, Solution, solve_in_chunks
from ...problem.statistics import Moments
from ...runtime import devices
from .. import portable
from ..portable import cholesky, dual
from . import shapes, wide
from .compensated import compensated_sums
from .elimination import solve_by_qr
from .fitting import Sums, residual_sums
from .guard import Unusable
from .long_rows import long_residual_sums
from .operands import Fits, as_moments


def fused_fit(problem: Problem, method: Method) -> tuple[Solution, bool] | None:
    if method == "qr":
        return solve_by_qr(problem)
    try:
        if method == "dual":
            return (wide.solve(problem), False) if wide.has_kernel(problem) else None
        if _has_fit_kernel(problem):
            return _solve(problem), False
        return (_solve_runs_of_targets(problem), False) if _suits_runs_of_targets(problem) else None
    except Unusable:  # `moments` would launch the same kernels again
        return (dual if method == "dual" else cholesky).solve(problem), False


def moments(problem: Problem) -> Moments:
    if _has_fit_kernel(problem):
        with suppress(Unusable):
            sums = Sums(problem)
            return as_moments(*sums.totals(), sums.noise)
    return portable.moments(problem)


def residual_products(problem: Problem, shift: Tensor, coef: Tensor, compensated: bool = False) -> Tensor:
    one_target = replace(problem, targets=min(problem.targets, 1))  # as much as a program takes
    with suppress(Unusable):
        if compensated and shapes.has_kernel(one_target, shapes.MAX_PASS_FEATURES):
            return compensated_sums(problem, shift, coef)
        if not compensated and _has_fit_kernel(problem):
            return residual_sums(problem, Fits.of_tables(shift, coef))
        if not compensated and shapes.has_kernel(problem, problem.features):
            return long_residual_sums(problem, shift, coef)
    return portable.residual_products(problem, shift, coef, compensated)


def _has_fit_kernel(problem: Problem) -> bool:
    return shapes.has_kernel(problem, shapes.max_features(devices.capability(problem.device)))


def _solve(problem: Problem) -> Solution:
    """Float64 keeps each problem's sums and its residuals' products, for the refinement."""
    kept = (problem.features + 2) * (problem.features + 2 * problem.targets + 1)
    return solve_in_chunks(problem, kept * (problem.dtype is torch.float64), lambda part: Sums(part).solution())


def _suits_runs_of_targets(problem: Problem) -> bool:
    small = problem.features <= shapes.MAX_REPEATED_FEATURES and problem.index is None
    return small and _has_fit_kernel(replace(problem, targets=min(problem.targets, shapes.MAX_TARGETS)))


def _solve_runs_of_targets(problem: Problem) -> Solution:
    """Each run of as many targets as a kernel takes is a problem of its own, with the same design."""
    runs, rest = divmod(problem.targets, shapes.MAX_TARGETS)
    whole, axis = slice(problem.targets - rest), len(problem.batch)
    coef, intercept, centre, level, counts = _solve(problem.some_targets(whole).runs_of_targets(runs))
    common = centre.narrow(axis, 0, 1)  # the others are the same mean, but may have been rounded from other sums
    level[..., 1] += ((common - centre) * coef).sum(-1)
    coef, intercept, level, counts = (t.flatten(axis, axis + 1) for t in (coef, intercept, level, counts))
    first = Solution(coef, intercept, common.squeeze(axis).contiguous(), level, counts)
    if not rest:
        return first
    solution, last = Solution.empty(problem)._replace(centre=first.centre), slice(whole.stop, None)
    solution.put_targets(whole, first)
    solution.put_targets(last, _solve(problem.some_targets(last)))
    return solution
