"""Find the constant among the columns of a design without an intercept: it is there if they fit a target of ones."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..model import scoring
from ..problem import Omit, Problem
from ..problem.solution import Predictor, Solution
from ..solvers.closed_form import ladder
from ..solvers.whitening import Whitening
from .rounding import Rounding, Sizes, bounded, measured, sizes_of_rows

# A tall design is tried on so many rows for each term first, which clears most without another pass.
HEAD_ROWS = 4
# Rounding leaves no such mean square of the ones, not even that of bfloat16.
MAX_MSE = 1e-4


def find_constant(designs: Problem, design: Whitening, rounding: Rounding) -> Tensor | None:
    """(B, 1, D): the combination of the columns that is 1 in every row, or zeros. None if no design has one."""
    if designs.intercept or not (designs.features and designs.rows and designs.count):
        return None
    ones = designs.y.new_ones((1,) * len(designs.batch) + (designs.rows, 1), dtype=torch.float32)
    if designs.omit is Omit.IN_X_OR_Y:
        ones = ones.masked_fill(designs.y.isnan(), math.nan)
    problem = replace(designs.with_targets(ones), dtype=torch.float64, compensated=False)
    head = HEAD_ROWS * (problem.features + 1)
    if problem.rows > 2 * head and (_fit(problem.row_range(slice(head)))[1] > MAX_MSE).all():
        return None
    solution, mse = _fit(problem)
    norm = mse.sqrt() * design.weight[..., 0].sqrt()
    return exact_fits(problem, solution, design, norm, rounding, partial(sizes_of_rows, design))


def exact_fits(
    ones: Problem, solution: Solution, design: Whitening, norm: Tensor, rounding: Rounding, sizes: Sizes
) -> Tensor | None:
    """What `find_constant` returns, from the fits of a target of ones and the norms of their residuals."""
    residuals = bounded(ones, solution, design, norm, rounding.of_ones())
    if not residuals.are_doubtful.any():
        return None
    residuals = measured(ones, solution, design, residuals, rounding.of_ones(), sizes)
    return solution.coef.where(residuals.are_noise[..., None], 0.0)


def _fit(problem: Problem) -> tuple[Solution, Tensor]:
    solution = ladder.solve(problem, "auto", "propagate")
    predictor = Predictor(solution.coef, solution.centre, solution.level)
    return solution, scoring.score(problem, predictor, "propagate", r2=False)
