"""A classifier has a few numbers for each row, so it takes a tall problem in runs of rows."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..kernels import routing
from ..model import prediction
from ..problem import Omit, Problem, solution, spans
from ..problem.penalty import Penalty
from ..problem.solution import Solution
from ..problem.triangle import merge
from ..solvers.closed_form import ladder, orthogonal

# The share of the work space that each row of a run takes.
ROW_NUMBERS = 8


class Planes(NamedTuple):
    """The classifiers of a flat batch, in float64. The solvers improve them in place."""

    coef: Tensor  # (b, D)
    centre: Tensor  # (b, D)
    level: Tensor  # (b,), the score at the centre

    @staticmethod
    def of(flat: Solution) -> "Planes":
        return Planes(flat.coef[:, 0].double(), flat.centre[:, 0].double(), flat.level[:, 0].double().sum(1))


class Run(NamedTuple):
    """Rows of some problems of one target."""

    X: Tensor  # (b, n, D), or (1, n, D) for all of them
    signs: Tensor  # (b, n): +1 for the positive label, -1 for the other, and 0 in an absent row
    weights: Tensor  # (b, n)

    @staticmethod
    def of(problem: Problem) -> "Run":
        X = problem.only(problem.X) if problem.count == 1 else problem.take(problem.X)  # one may be of any size
        weights, positive = row_weights(problem), problem.take(problem.y)[..., 0] > 0
        return Run(X, (2.0 * positive - 1) * (weights != 0), weights)

    def margins(self, problem: Problem, planes: Planes) -> Tensor:
        """(b, n), the scores times the signs. What is not finite belongs to an absent row, or to a fit without rows."""
        coef, centre, level = (part[:, None] for part in planes)
        planes_of_rows = solution.Predictor(coef, centre, level[..., None] * level.new_tensor([1, 0]))
        scores = prediction.evaluate(*prediction.line_up(self.as_problem(problem, self.X[..., :0]), planes_of_rows))
        return scores[..., 0].mul_(self.signs).nan_to_num_(0.0, 0.0, 0.0)

    def as_problem(
        self, problem: Problem, y: Tensor, weights: Tensor | None = None, ridge: Tensor | float = 0.0
    ) -> Problem:
        count, rows = self.signs.shape
        return replace(
            problem, X=self.X, y=y, weights=weights, penalty=Penalty(ridge), batch=(count,), rows=rows,
            targets=y.shape[-1], omit=Omit.NOWHERE, index=None,
        )  # fmt: skip


def chunks(problem: Problem, numbers_a_row: int) -> Iterator[tuple[slice, Problem]]:
    """Runs of problems. One that has several runs of rows comes alone."""
    return problem.chunks(problem.rows * max(ROW_NUMBERS, routing.cache_factor(problem) * numbers_a_row))


def row_runs(problem: Problem) -> list[Problem]:
    return [problem.row_range(rows) for rows in spans(problem.rows, ROW_NUMBERS, problem.work_space)]


def row_weights(problem: Problem) -> Tensor:
    """(b, N), with 0 for each row that is absent."""
    if not problem.omit:  # then the data has no say
        problem = replace(problem.with_targets(problem.y[..., :0]), X=problem.X[..., :0], features=0)
    parts = [part.load()[1][..., 0] for part in problem.row_chunks()]
    return torch.cat(parts, 1) if parts else problem.load()[1][..., 0]


def fit_runs(runs: Iterable[Problem], rows: int) -> Solution:
    """The regression on runs that have so many rows in all. Only one of them is alive at a time."""
    triangle = None
    for run in runs:
        if run.rows == rows:
            return ladder.solve(run, "auto", "propagate")
        backend = kernels.backend_for(run)
        own = backend.triangle(run)
        triangle = own if triangle is None else merge([triangle, own], run.count, run.features)
    assert triangle is not None
    return orthogonal.solution_of(triangle, run, backend)
