"""Two-class labels, and the regression on them from which both classifiers start."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..problem import Problem
from ..solution import Solution
from ..solvers import ladder


class Planes(NamedTuple):
    """The classifiers of a flat batch, in float64. The solvers improve them in place."""

    coef: Tensor  # (b, D)
    centre: Tensor  # (b, D)
    level: Tensor  # (b,), the score at the centre


class Start(NamedTuple):
    problem: Problem  # target by target, with results in float64
    solution: Solution  # of the regression on labels of -1 and +1, with a flat batch
    classes: Tensor  # the caller's negative and positive label

    def planes(self, factor: float = 1.0) -> Planes:
        coef, _, centre, level, _ = self.solution
        return Planes(factor * coef[:, 0], centre[:, 0].clone(), factor * level[:, 0].sum(1))


def regress(problem: Problem, nan_policy: str, ridge_factor: float = 1.0) -> Start:
    """This also finds whatever `nan_policy` forbids, and leaves NaN where a problem has no answer."""
    problem = replace(problem, dtype=torch.float64)
    solution = ladder.solve(replace(problem, ridge=problem.ridge * ridge_factor), "auto", nan_policy)
    solution = Solution(*(part.clone() for part in solution.targets_apart().flat()))
    problem = problem.target_by_target()
    negative = negative_label(problem)
    if negative == 0 and problem.intercept:
        solution.coef.mul_(2)
        solution.level.mul_(2)[..., 0] -= 1
    elif negative == 0:  # no intercept takes up the shift
        signs = problem.y.to(torch.float32).mul(2).sub_(1)
        shifted = replace(problem.with_targets(signs), ridge=problem.ridge * ridge_factor)
        solution = ladder.solve(shifted, "auto", nan_policy).flat()
    return Start(problem, solution, torch.tensor([negative, 1], device=problem.device).to(problem.y.dtype))


def negative_label(problem: Problem) -> int:
    """0 or -1, from the finite labels in the rows that are used. The problem has one target."""
    if problem.y.dtype is torch.bool:
        return 0
    found: set[float] = set()
    for _, part in problem.chunks(4 * problem.rows):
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


def row_weights(problem: Problem) -> Tensor:
    """(b, N), with 0 for each row that is absent."""
    if not problem.omit:  # then the data has no say
        problem = replace(problem.with_targets(problem.y[..., :0]), X=problem.X[..., :0], features=0)
    parts = [part.load()[1][..., 0] for part in problem.row_chunks()]
    return torch.cat(parts, 1) if parts else problem.load()[1][..., 0]


def row_signs(problem: Problem) -> Tensor:
    """(b, N): +1 for the positive label, and -1 for anything else."""
    return (problem.take(problem.y)[..., 0] > 0).double().mul_(2).sub_(1).expand(problem.count, -1)


def finish(start: Start, planes: Planes, dtype: torch.dtype) -> Solution:
    """With the caller's batch, targets and dtype, and the regression's ranks."""
    coef, centre, level = planes
    problem, (rank, rows) = start.problem, start.solution.counts[:, 0].unbind(1)
    origin = torch.cat([centre, level[:, None]], 1)
    offset = torch.zeros_like(origin[:, -1:])
    solution = Solution.through(replace(problem, dtype=dtype), coef[:, None], origin, offset, rank[:, None], rows)
    return solution.reshaped(*problem.batch).targets_rejoined()
