"""Fits under any `Penalty`. A plain ridge climbs the ladder of the closed form.

For all else, `reduction` brings the rows down to a triangle, and `small` solves that. Problems that have the same
design share its triangle, even if their penalties differ.
"""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ... import kernels
from ...inputs.faults import raise_first_fault
from ...kernels import routing
from ...problem import Problem, spans
from ...problem.penalty import NO_PENALTY, Penalty
from ...problem.solution import UNSETTLED, Solution
from ...problem.triangle import Triangle
from .. import triangles
from ..closed_form import ladder, orthogonal, regrouping
from . import reduction, small
from .arrangement import joining, shared_axes, with_gaps_apart


def solve(
    problem: Problem, solver: str = "auto", nan_policy: str = "propagate", start: Tensor | None = None
) -> Solution:
    """`ladder.solve` for any penalty. Under a lasso or bounds, the search may `start` from slopes (B, K, D)."""
    if problem.penalty.is_plain:
        return ladder.solve(problem, solver, nan_policy)
    if not (problem.rows and problem.count and problem.targets and problem.features):
        return ladder.solve(replace(problem, penalty=NO_PENALTY), solver, nan_policy)
    solution = _arrange(problem, solver, None if start is None else start.mT.double().nan_to_num(0.0, 0.0, 0.0))
    if (unsettled := solution.rank == UNSETTLED).any():
        raise_first_fault(problem, unsettled, nan_policy, certain=True)
        solution.rank.masked_fill_(unsettled, 0)
    return solution


def apply_min_rows(solution: Solution, penalty: Penalty, min_rows: float) -> Solution:
    """NaN for the targets with fewer rows. If that is 0, one without any gets the allowed slopes nearest 0."""
    if 0 < min_rows <= 1:  # every solver leaves NaN where there are no rows
        return solution
    rows = solution.counts[..., 1]
    if min_rows:
        return solution.filled(rows < min_rows, math.nan)
    coef, is_empty = solution.coef, rows == 0
    nearest = penalty.clamp(torch.zeros_like(coef.mT)).mT.to(coef.dtype)
    is_unused = is_empty if solution.centre.shape[-2] > 1 else is_empty.all(-1, keepdim=True)
    centre = solution.centre.masked_fill(is_unused[..., None], 0.0)
    return solution.filled(is_empty, 0.0)._replace(coef=nearest.where(is_empty[..., None], coef), centre=centre)


def _arrange(problem: Problem, solver: str, start: Tensor | None) -> Solution:
    problem, is_apart = with_gaps_apart(problem)
    if is_apart:
        return _arrange(problem, solver, None if start is None else start.mT.unsqueeze(-1)).targets_rejoined()
    if not (shared := shared_axes(problem)):
        return _in_chunks(problem, None, solver, start)
    # Where only the penalty varies, as along a path, several fits have the same target.
    batch = tuple(problem.y.shape[axis] if axis in shared else size for axis, size in enumerate(problem.batch))
    joined, join = (
        regrouping.join_targets(replace(problem, penalty=NO_PENALTY, batch=batch), shared),
        joining(problem, shared),
    )
    repeats, targets = problem.count // math.prod(batch), None
    if repeats > 1:
        targets = (
            torch.arange(joined.targets, device="cpu").view(-1, 1, problem.targets).expand(-1, repeats, -1).flatten()
        )
    joined.penalty = problem.penalty.map(join)
    solution = _in_chunks(joined, targets, solver, None if start is None else join(start))
    return Solution(*(regrouping.split_targets(part, problem, shared, len(joined.batch)) for part in solution))


def _in_chunks(problem: Problem, targets: Tensor | None, solver: str, start: Tensor | None) -> Solution:
    """Each problem has J fits, along its penalty's last axis. `targets` (J,) has the target of each."""
    fits = problem.targets if targets is None else len(targets)
    if problem.targets > 1 and not problem.y.stride(-1):  # copies of one target
        problem, targets = problem.with_targets(problem.y[..., :1]), torch.zeros(fits, dtype=torch.int64, device="cpu")
    numbers_each = small.numbers_of_fit(problem) + min(problem.rows, routing.SEGMENT_ROWS) * (targets is None)
    runs = list(spans(fits, numbers_each, problem.work_space))
    of_design = problem.features * (problem.rows if problem.device.type != "cpu" else small.rows_of_factor(problem))
    chunks = list(problem.chunks(of_design + runs[0].stop * numbers_each))

    varying = [term for term in problem.penalty.tensors if term.shape[-1] > 1]
    is_path = problem.targets == len(varying) == 1 and varying[0] is problem.penalty.lasso
    is_sparse = fits == 1 and problem.penalty.lasso is not None
    reduce_rows = triangles.shortest if problem.penalty.is_smooth else partial(reduction.triangle, is_sparse=is_sparse)

    def solve_run(part: Problem, run: slice) -> Solution:
        def own(term: Tensor) -> Tensor:
            return part.take(term[..., run] if term.shape[-1] > 1 else term)

        data = replace(part, penalty=NO_PENALTY)
        if targets is None:
            rows = reduce_rows(data.some_targets(run))
        else:
            first, last = map(int, targets[run].aminmax())
            rows = reduce_rows(data.some_targets(slice(first, last + 1)))
            rows = _some_targets(rows, part.features, (targets[run] - first).to(part.device))
        flat = replace(
            part, penalty=part.penalty.map(own), batch=(part.count,), targets=run.stop - run.start, index=None
        )
        evened = orthogonal.evened_rows(data.some_targets(slice(1)))
        return small.solution_of(
            rows, flat, kernels.backend_for(part), solver, evened, None if start is None else own(start), is_path
        )

    if len(chunks) == len(runs) == 1:
        return solve_run(problem, runs[0]).reshaped(*problem.shape)
    solution = Solution.empty(replace(problem, targets=fits))
    for place, part in chunks:
        own = Solution(*(whole[place] for whole in solution.flat()))
        for run in runs:
            found = solve_run(part, run)
            if not run.start:
                own.centre.copy_(found.centre)
            own.put_targets(run, found)
    return solution


def _some_targets(rows: Triangle, features: int, which: Tensor) -> Triangle:
    def picked(field: Tensor) -> Tensor:
        of_targets = field[..., features:]
        is_one = of_targets.shape[-1] == 1
        return torch.cat(
            [
                field[..., :features],
                of_targets.expand(*field.shape[:-1], len(which)) if is_one else of_targets[..., which],
            ],
            -1,
        )

    return rows._replace(factor=picked(rows.factor), origin=picked(rows.origin), drift=picked(rows.drift))
