"""The first rung: Cholesky on float64 moments, in one kernel or from a back end's primitives."""

from ...kernels import Backend
from ...kernels.portable import cholesky
from ...problem import Problem
from ...problem.solution import Solution


def solve(problem: Problem, backend: Backend) -> tuple[Solution, bool]:
    """The solution, UNSETTLED where it cannot be certified, and a promise that it nowhere is."""
    return backend.fused_cholesky(problem) or (
        cholesky.solve(problem, backend.moments, backend.residual_products),
        False,
    )
