"""The closed form. Each problem climbs only as far as it must:

1. `cholesky`, or `dual` for a wide problem: normal equations that certify themselves;
2. `orthogonal`: QR, the rank rule, then `torch.linalg.lstsq` or the answer of least norm.

The solver picks the first rung. Before that, `regrouping` arranges the batch so that whatever can
share a factorisation does.
"""

import math
from dataclasses import replace
from functools import partial

from torch import Tensor

from .. import kernels
from ..arguments import check_ridge
from ..faults import raise_first_fault
from ..kernels import routing
from ..problem import Omit, Problem, spans
from ..solution import UNSETTLED, Solution, solve_in_chunks, solve_uploaded
from . import cholesky, dual, orthogonal, projection, regrouping

SOLVERS = ("auto", "lstsq", "pinv", "cholesky")


def solve(problem: Problem, solver: str, nan_policy: str) -> Solution:
    if problem.on_gpu and not problem.needs_upload:
        if solver == "cholesky" and nan_policy == "propagate":
            return _arrange(problem, solver)[0]
        if solver in ("auto", "cholesky") and (healthy := _solve_if_healthy(problem)):
            return healthy
        if isinstance(problem.ridge, Tensor):
            check_ridge(problem.ridge)
    solution, settled = _arrange(problem, solver)
    if not settled and (unsettled := solution.rank == UNSETTLED).any():
        raise_first_fault(problem, unsettled, nan_policy, certain=solver != "cholesky")
        if solver != "cholesky":
            solution.rank.masked_fill_(unsettled, 0)
    return solution


def _solve_if_healthy(problem: Problem) -> Solution | None:
    """Queue the first rung for the whole batch, and ask the GPU once whether that settled it."""
    if problem.omit and (problem.targets > 1 or regrouping.shared_axes(problem)):
        problem = replace(problem, omit=Omit.IN_X)  # a target with gaps stays unsettled
    solution, settled = _arrange(problem, "cholesky")
    return solution if settled or int(solution.rank.amin()) != UNSETTLED else None


def _arrange(problem: Problem, solver: str) -> tuple[Solution, bool]:
    """The solution, and a promise that nothing in it is UNSETTLED."""
    if not (problem.rows and problem.targets and all(problem.batch)):
        return _without_rows(problem), True
    shared = regrouping.shared_axes(problem) if problem.batch else None
    if problem.targets == 1 and not shared:
        return _climb(problem, solver)
    together, alone = partial(_arrange, solver=solver), partial(_climb, solver=solver)
    if problem.omit is Omit.IN_X_OR_Y:
        return regrouping.by_gaps(problem, together, alone), False
    if isinstance(problem.ridge, Tensor) and problem.ridge.shape[-1] > 1:
        if problem.on_gpu and solver == "cholesky":  # only the host could group equal ridges
            return alone(problem.target_by_target())[0].targets_rejoined(), False
        return regrouping.by_ridge(problem, problem.ridge, together, alone), False
    if shared:
        return regrouping.as_targets(problem, shared, together), False
    if solver != "cholesky" and routing.is_projected(problem):
        project = partial(projection.solve, solver=solver, backend=kernels.backend_for(problem))
        return solve_in_chunks(problem, problem.rows * (problem.features + 2), project), False
    step = routing.targets_at_once(problem)
    if problem.targets <= step:
        return _climb(problem, solver)
    if problem.on_gpu and solver == "cholesky":  # few launches matter more there than a small work space
        step = max(step, problem.work_space // max(step, problem.features))
    runs = [slice(start, start + step) for start in range(0, problem.targets, step)]
    return regrouping.by_targets(problem, runs, alone), False


def _climb(problem: Problem, solver: str) -> tuple[Solution, bool]:
    backend = kernels.backend_for(problem)
    # QR would hold a wide problem whole, so one that exceeds the work space tries the first rung anyway.
    if solver in ("lstsq", "pinv") and not (problem.is_wide and problem.rows * problem.features > problem.work_space):
        return orthogonal.solve(problem, solver, backend), False
    rung = dual if routing.is_dual(problem) else cholesky
    if problem.needs_upload and (numbers_each := _numbers_uploaded(problem)) <= problem.work_space:
        solution = solve_uploaded(problem, numbers_each, lambda part: rung.solve(part, kernels.backend_for(part))[0])
        settled = False
    else:
        solution, settled = rung.solve(problem, backend)
    if settled or solver == "cholesky":
        return solution, settled
    flat = solution.flat()
    for run in spans(problem.count, problem.targets, problem.work_space):
        pending = (flat.rank[run] == UNSETTLED).any(1).nonzero()[:, 0] + run.start
        for some in spans(len(pending), problem.targets * (2 * problem.features + 5), problem.work_space):
            flat.put(pending[some], orthogonal.solve(problem.select(pending[some]), solver, backend))
    return solution, False


def _numbers_uploaded(problem: Problem) -> int:
    """For each problem: its rows with their weights, and its results."""
    return (problem.rows + 2) * (problem.features + problem.targets + 1)


def _without_rows(problem: Problem) -> Solution:
    solution = Solution.empty(problem)
    for part in solution:
        part.fill_(math.nan if part.is_floating_point() else 0)
    return solution
