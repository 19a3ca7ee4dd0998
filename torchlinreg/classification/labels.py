"""Two-class labels, and the regression on them from which both classifiers start."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..derivatives import refuse
from ..inputs.memory import check_room
from ..problem import Problem
from ..problem.penalty import Penalty
from ..problem.solution import Solution
from ..solvers.closed_form import ladder
from .runs import Planes, Run, chunks, fit_runs, row_runs, row_weights


class Start(NamedTuple):
    problem: Problem  # target by target, with results in float64
    planes: Planes  # of the regression on labels of -1 and +1
    counts: Tensor  # (b, 2), its ranks and rows
    negative: int  # the caller's negative label

    def finish(self, dtype: torch.dtype) -> Solution:
        """The planes as they are now, with the caller's batch, targets and dtype."""
        (coef, centre, level), (rank, rows) = self.planes, self.counts.unbind(1)
        origin = torch.cat([centre, level[:, None]], 1)
        offset, problem = torch.zeros_like(origin[:, -1:]), replace(self.problem, dtype=dtype)
        solution = Solution.through(problem, coef[:, None], origin, offset, rank[:, None], rows)
        return solution.reshaped(*problem.batch).targets_rejoined()


def check_fit(problem: Problem, name: str) -> None:
    """Refuse what the public function of this name cannot return."""
    refuse(problem, name)
    size = 8 * problem.count * problem.targets * (2 * problem.features + 8)
    check_room("the model", size, problem.device, X=problem.X, y=problem.y, weights=problem.weights)


def regress(problem: Problem, nan_policy: str, ridge_factor: float = 1.0) -> Start:
    """This also finds whatever `nan_policy` forbids, and leaves NaN where a problem has no answer."""
    problem = replace(problem, dtype=torch.float64)
    solution = ladder.solve(replace(problem, penalty=Penalty(problem.penalty.ridge * ridge_factor)), "auto", nan_policy)
    solution, problem = solution.targets_apart().flat(), problem.target_by_target()
    coef, _, level = planes = Planes(*(part.clone() for part in Planes.of(solution)))
    negative = negative_label(problem)
    if negative == 0 and problem.intercept:
        coef.mul_(2)
        level.mul_(2).sub_(1)
    elif negative == 0:  # no intercept takes up the shift
        answered = (~level.isnan()).nonzero()[:, 0]
        for place, part in chunks(problem.select(answered), problem.features):
            ridge = ridge_factor * part.ridges()[:, None, None] if part.penalty.has_ridge else 0.0
            runs = map(Run.of, row_runs(part))
            signed = (run.as_problem(part, run.signs[..., None], run.weights[..., None], ridge) for run in runs)
            coef[answered[place]] = fit_runs(signed, part.rows).coef[:, 0]
    return Start(problem, planes, solution.counts[:, 0], negative)


def negative_label(problem: Problem) -> int:
    """0 or -1, from the finite labels in the rows that are used. The problem has one target."""
    if problem.y.dtype is torch.bool:
        return 0
    found: set[float] = set()
    for part in (run for _, some in chunks(problem, 0) for run in row_runs(some)):
        y = part.take(part.y)[..., 0]
        y = y.where(y.isfinite() & (row_weights(part) != 0), 1.0)
        other = (y != 1) & (y != 0) & (y != -1)
        if other.any():
            raise ValueError(
                f"y holds the label {y[other][0].item():g}; labels must be 0 and 1, -1 and +1, or bool, "
                "so pass a comparison such as y == positive_label"
            )
        found.update(label for label in (0, -1) if (y == label).any())
    if len(found) > 1:
        raise ValueError("y holds both -1 and 0; labels must be 0 and 1, -1 and +1, or bool, as from y > 0")
    return -1 if -1 in found else 0
