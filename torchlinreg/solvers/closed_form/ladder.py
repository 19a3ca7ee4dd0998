"""The closed form. Each problem climbs only as far as it must:

0. `rough`, for a large problem with many features only: a float32 factor and conjugate gradients, with a bound;
1. `normal_equations`: Cholesky, with a certificate of its accuracy;
2. `deflation`, for a large wide problem only: the same, once its dependent rows are filled in;
3. `orthogonal`: QR, the rank rule, then the solution of the triangle or the answer of least norm.
   `refinement` then gives float64 its last digits. With very many targets, `projection` does that for the design alone.

The solver picks the first rung. Before that, `regrouping` arranges the batch so that whatever can
share a factorisation does.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from ... import kernels
from ...inputs.arguments import check_ridge
from ...inputs.faults import raise_first_fault, spoilt_targets
from ...kernels import routing
from ...problem import Omit, Problem, spans
from ...problem.solution import UNSETTLED, Solution, solve_uploaded
from . import deflation, normal_equations, orthogonal, projection, refinement, regrouping, ridges, rough

SOLVERS = ("auto", "lstsq", "pinv", "cholesky")


def solve(problem: Problem, solver: str, nan_policy: str) -> Solution:
    if problem.compensated and solver != "auto":
        problem = replace(problem, compensated=False)
    if problem.on_gpu and not problem.needs_upload:
        if solver == "cholesky" and nan_policy == "propagate":
            return _arrange(problem, solver)[0]
        if solver in ("auto", "cholesky"):
            return _checked(problem, *_arrange_on_gpu(problem, solver), solver, nan_policy)
        _check_ridge(problem)
    return _checked(problem, *_arrange(problem, solver), solver, nan_policy)


def _checked(problem: Problem, solution: Solution, settled: bool, solver: str, nan_policy: str) -> Solution:
    if not settled and (unsettled := solution.rank == UNSETTLED).any():
        raise_first_fault(problem, unsettled, nan_policy, certain=solver != "cholesky")
        if solver != "cholesky":
            solution.rank.masked_fill_(unsettled, 0)
    return solution


def _check_ridge(problem: Problem) -> None:
    """On a GPU this is a wait, so it is left until the host waits anyway."""
    if isinstance(problem.penalty.ridge, Tensor):
        check_ridge(problem.penalty.ridge)


def _arrange_on_gpu(problem: Problem, solver: str) -> tuple[Solution, bool]:
    """`_arrange` that queues the first rung for the whole batch, and asks the GPU once whether that settled it."""
    if _is_empty(problem):
        return _without_rows(problem), True
    if problem.penalty.per_target:
        solution, settled = _arrange_on_gpu(problem.target_by_target(), solver)
        return solution.targets_rejoined(), settled
    if shared := regrouping.shared_axes(problem):
        return regrouping.as_targets(problem, shared, partial(_arrange_on_gpu, solver=solver))
    may_have_gaps = problem.omit is Omit.IN_X_OR_Y and problem.targets > 1  # such a target stays unsettled
    if _tries_rough(problem, solver) and not may_have_gaps:
        return _climb(problem, solver)
    first, settled = _arrange(replace(problem, omit=Omit.IN_X) if may_have_gaps else problem, "cholesky")
    if settled or int(first.rank.amin()) != UNSETTLED:
        return first, True
    _check_ridge(problem)
    climb_on = partial(_climb_on, solution=first, solver=solver)
    if may_have_gaps:
        return regrouping.by_gaps(problem, climb_on, partial(_climb, solver=solver)), False
    return climb_on(problem)


def _arrange(problem: Problem, solver: str) -> tuple[Solution, bool]:
    """The solution, and a promise that nothing in it is UNSETTLED."""
    if _is_empty(problem):
        return _without_rows(problem), True
    regrouped = _regrouping(problem, solver)
    return (regrouped(), False) if regrouped else _climb(problem, solver)


def _regrouping(problem: Problem, solver: str) -> Callable[[], Solution] | None:
    """How to solve the batch in another arrangement, or None if it can climb as it is."""
    shared = regrouping.shared_axes(problem) if problem.batch else None
    if problem.targets == 1 and not shared:
        return None
    together, alone = partial(_arrange, solver=solver), partial(_climb, solver=solver)
    if problem.omit is Omit.IN_X_OR_Y:
        return partial(regrouping.by_gaps, problem, together, alone)
    if problem.penalty.per_target:
        if problem.on_gpu and solver == "cholesky":  # only the host could group equal ridges
            return lambda: alone(problem.target_by_target())[0].targets_rejoined()
        return partial(ridges.solve, problem, together, alone, may_decompose=solver == "auto")
    if shared:
        return lambda: regrouping.as_targets(problem, shared, together)[0]
    if routing.is_projected(problem, solver):
        return partial(_project, problem, solver)
    step = routing.targets_at_once(problem)
    if problem.on_gpu and solver == "cholesky":  # few launches matter more there than a small work space
        step = max(step, problem.work_space // max(step, problem.features))
    if problem.targets <= step:
        return None
    return partial(_by_runs, problem, list(spans(problem.targets, 1, step)), solver)


def _by_runs(problem: Problem, runs: list[slice], solver: str) -> Solution:
    """If the first rung fails on the first run of targets, it is the design that is at fault."""
    first = None
    if solver == "auto" and routing.is_projected(problem, solver, careful=True):
        part = problem.some_targets(runs[0])
        first, settled = _climb(part, "cholesky")
        if not settled and (first.rank == UNSETTLED).all():
            return _project(problem, solver)
        first = first if settled else _climb_on(part, first, solver)[0]
    return regrouping.by_targets(problem, runs, partial(_climb, solver=solver), first)


def _climb(problem: Problem, solver: str) -> tuple[Solution, bool]:
    if not _tries_rough(problem, solver):
        return _climb_in_float64(problem, solver)
    solution, settled = rough.solve(problem, kernels.backend_for(problem))
    if settled:
        return solution, True
    _check_ridge(problem)
    return _retry(problem, solution, partial(_climb_in_float64, solver=solver))


def _tries_rough(problem: Problem, solver: str) -> bool:
    pays = solver == "auto" and routing.is_rough(problem)
    return pays and kernels.backend_for(problem).rough_gram is not kernels.load("portable").rough_gram


def _climb_in_float64(problem: Problem, solver: str) -> tuple[Solution, bool]:
    backend = kernels.backend_for(problem)
    # QR would hold a wide problem whole, so one that exceeds the work space tries the first rung anyway.
    if solver in ("lstsq", "pinv") and not (problem.is_wide and problem.rows * problem.features > problem.work_space):
        return orthogonal.solve(problem, solver, backend)
    if problem.needs_upload and (numbers_each := _numbers_uploaded(problem)) <= problem.work_space:
        solution = solve_uploaded(
            problem, numbers_each, lambda part: normal_equations.solve(part, kernels.backend_for(part))[0]
        )
        settled = False
    else:
        solution, settled = normal_equations.solve(problem, backend)
    return (solution, True) if settled else _climb_on(problem, solution, solver)


def _climb_on(problem: Problem, solution: Solution, solver: str) -> tuple[Solution, bool]:
    """Replace what the first rung left unsettled."""
    if solver == "cholesky":
        return solution, False
    if solver == "auto" and routing.is_deflated(problem):
        solution, _ = _retry(problem, solution, partial(deflation.solve, backend=kernels.backend_for(problem)))
    if problem.compensated and problem.on_gpu and not problem.is_wide:  # the CPU's kernels have tried that
        solution, _ = _retry(problem, solution, normal_equations.solve_compensated)
    return _retry(problem, solution, partial(_last_rung, solver=solver))


def _last_rung(problem: Problem, solver: str) -> tuple[Solution, bool]:
    if routing.is_projected(problem, solver, careful=True):
        return _project(problem, solver), False
    solve = partial(refinement.solve, solver=solver)
    runs = list(spans(problem.targets, 1, routing.targets_at_once(problem)))  # a GPU's first rung takes more
    return (regrouping.by_targets(problem, runs, solve), False) if len(runs) > 1 else solve(problem)


def _project(problem: Problem, solver: str) -> Solution:
    return refinement.refine(problem, projection.solve(problem, solver))


def _retry(problem: Problem, solution: Solution, rung: regrouping.Solve) -> tuple[Solution, bool]:
    """Give `rung` the problems that have an UNSETTLED target, unless only that target's own NaN is to blame."""
    flat, settled, numbers_each = solution.flat(), True, problem.targets * (2 * problem.features + 5)
    for run in spans(problem.count, problem.targets, problem.work_space):
        unsettled = flat.rank[run] == UNSETTLED
        if problem.targets > 1 and (partly := unsettled.any(1) & ~unsettled.all(1)).any():
            lines, columns = partly.nonzero()[:, 0], unsettled[partly].any(0).nonzero()[:, 0].tolist()
            suspects = slice(columns[0], columns[-1] + 1)
            spoilt = spoilt_targets(problem.select(lines + run.start).some_targets(suspects))
            unsettled[lines, suspects] &= ~spoilt.to(unsettled.device)
            settled = False
        pending = unsettled.any(1).nonzero()[:, 0] + run.start
        if len(pending) == problem.count <= problem.work_space // numbers_each:
            return rung(problem)
        for some in spans(len(pending), numbers_each, problem.work_space):
            found, all_settled = rung(problem.select(pending[some]))
            flat.put(pending[some], found)
            settled &= all_settled
    return solution, settled


def _numbers_uploaded(problem: Problem) -> int:
    """For each problem: its rows with their weights, and its results."""
    return (problem.rows + 2) * (problem.features + problem.targets + 1)


def _is_empty(problem: Problem) -> bool:
    return not (problem.rows and problem.targets and all(problem.batch))


def _without_rows(problem: Problem) -> Solution:
    solution = Solution.empty(problem)
    for part in solution:
        part.fill_(math.nan if part.is_floating_point() else 0)
    return solution
