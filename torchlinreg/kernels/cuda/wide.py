"""Launch and check the kernel for wide problems."""

from collections.abc import Iterator
from functools import partial

import torch

from ...problem import Problem
from ...problem.solution import Solution
from ...problem.tolerances import summation_noise
from ...runtime import devices
from ..portable import centred_rows, dual
from . import comparisons, guard, sampling, shapes
from .device.wide import fit_wide
from .operands import describe_data

# One program takes a whole problem. With more products than this, a batch must fill the card to be worth it.
MAX_LONE_PRODUCTS, FULL_BATCH = 2**26, 64
# A refinement multiplies by the inverse, which has to fit into shared memory.
MAX_REFINED_ROWS = 64


def has_kernel(problem: Problem) -> bool:
    """The rows are what the features are to the other kernels."""
    fits = 0 < problem.rows <= shapes.max_features(devices.capability(problem.device))
    fits &= problem.dtype is torch.float32 or problem.rows <= MAX_REFINED_ROWS
    worthwhile = problem.count >= FULL_BATCH or problem.rows**2 * problem.features <= MAX_LONE_PRODUCTS
    return fits and worthwhile and 0 < problem.targets <= shapes.MAX_TARGETS and problem.count * problem.features > 0


def solve(problem: Problem) -> Solution:
    solution, (data, width) = Solution.empty(problem), describe_data(problem)
    sizes, ridges = (
        shapes.for_solve(problem.rows, shapes.MAX_TARGETS),
        problem.ridges().contiguous() if problem.penalty.has_ridge else None,
    )
    noise = summation_noise(problem.features**2 / 64)  # terms that are added one by one may all round the same way
    guard.launch(
        partial(_compare, problem, solution.flat()),
        fit_wide, problem.count, problem.device, *data, ridges, tuple(solution),
        problem.rows, problem.features // width, problem.targets, noise, problem.cutoff,
        V=width, T=shapes.TILES[sizes["P"]][0], INTERCEPT=problem.intercept, OMIT=int(problem.omit), **sizes,
    )  # fmt: skip
    return solution


def _compare(problem: Problem, solution: Solution) -> Iterator[guard.Comparison]:
    chosen = torch.tensor(sampling.choose(solution.intercept.isfinite().any(1)), device=problem.device)
    part, found = problem.select(chosen), Solution(*(t[chosen] for t in solution))
    wanted, rows = dual.solve(part), centred_rows(part)[0]
    x_squares, y_squares = rows.factor.square().sum(1).tensor_split([problem.features], 1)
    x_squares, weight = x_squares + part.ridges()[:, None], rows.weight[:, None]
    size = (wanted.coef.double().square() * x_squares[:, None]).sum(2).maximum(y_squares).sqrt()
    scales = (x_squares + weight * rows.origin[:, : problem.features].square()).sqrt()
    error = comparisons.PROMISED[problem.dtype] * size
    return comparisons.fits(found, wanted, error, x_squares, scales, weight, final=True)
