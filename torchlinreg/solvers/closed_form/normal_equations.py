"""The first rung: Cholesky on the smaller Gram matrix, that of the columns or that of the rows."""

from dataclasses import replace
from functools import partial

from ... import kernels
from ...kernels import Backend, routing
from ...kernels.portable import cholesky, dual
from ...problem import Problem
from ...problem.solution import Solution


def solve(problem: Problem, backend: Backend) -> tuple[Solution, bool]:
    """The solution, UNSETTLED where it cannot be certified, and whether all of it is known to be settled."""
    if routing.is_dual(problem):
        return backend.fused_fit(problem, "dual") or (dual.solve(problem, backend.moments), False)
    fused = backend.fused_fit(problem, "cholesky")
    return fused or (cholesky.solve(problem, backend.moments, backend.residual_products), False)


def solve_compensated(problem: Problem) -> tuple[Solution, bool]:
    """A second try, refined in double-double arithmetic."""
    backend = kernels.backend_for(problem)
    products = partial(backend.residual_products, compensated=True)
    return cholesky.solve(replace(problem, compensated=False), backend.moments, products), False
