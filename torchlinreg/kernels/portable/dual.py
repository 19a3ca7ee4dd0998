"""Solve wide problems by Cholesky on the N x N Gram matrix of the rows.

With Z the weighted, centred design, coef = Z^T a where (Z Z^T + ridge I) a = y. Centring leaves
Z Z^T singular along sqrt(weights), and absent rows leave it singular too; y has nothing in those
directions, so they are filled in. The design is read in runs of columns.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...problem import Omit, Problem, spans
from ...problem.penalty import NO_PENALTY
from ...problem.solution import UNSETTLED, Solution, solve_in_chunks
from ...problem.statistics import Moments
from ...problem.tolerances import ACCURACY, judge_cancellation, judge_rows, judge_step, summation_noise
from ...problem.triangle import Triangle
from . import products
from .cholesky import Factor, most_refinements
from .qr import centred_rows

SumMoments = Callable[[Problem], Moments]


def solve(problem: Problem, moments: SumMoments = products.moments) -> Solution:
    """The solution, UNSETTLED where it cannot be certified. `moments` may be another back end's."""
    numbers_each = (problem.rows + problem.targets) * (problem.features + problem.targets)
    return solve_in_chunks(problem, numbers_each, lambda part: _solve(part, moments))


class _Design:
    """Z in runs of columns. A single run is kept; several are loaded again on each pass."""

    def __init__(self, problem: Problem) -> None:
        self.runs = list(spans(problem.features, problem.count * problem.rows, problem.work_space))
        self.parts = [replace(problem, X=problem.X[..., run], features=run.stop - run.start) for run in self.runs]
        if problem.omit and len(self.parts) > 1:  # a NaN in one run drops its row from all
            weights = torch.stack([part.load()[1] for part in self.parts]).amin(0)
            self.parts = [_with_weights(part, weights) for part in self.parts]
        self.first, self.weights = centred_rows(self.parts[0])

    def __iter__(self) -> Iterator[tuple[slice, Tensor, Triangle]]:
        for run, part in zip(self.runs, self.parts, strict=True):
            rows = self.first if run.start == 0 else centred_rows(part)[0]
            yield run, rows.factor[..., : part.features], rows


def _with_weights(single: Problem, weights: Tensor) -> Problem:
    """Only one problem at a time has several runs, so its weights serve the whole batch."""
    shape = *[1] * len(single.batch), -1, 1
    return replace(single, weights=weights.reshape(shape), omit=Omit.NOWHERE)


def row_products(problem: Problem, Z: Tensor, moments: SumMoments) -> Tensor:
    """The lower triangle of Z Z^T: the moments of a problem whose rows are Z's columns."""
    count, features, rows = Z.shape
    transposed = replace(
        problem, X=Z.mT, y=Z.mT[..., :0], weights=None, penalty=NO_PENALTY, batch=(count,), rows=rows,
        features=features, targets=0, intercept=False, omit=Omit.NOWHERE, index=None,
    )  # fmt: skip
    return moments(transposed).products[:, 1:, 1:]


def _solve(problem: Problem, moments: SumMoments) -> Solution:
    design, features = _Design(problem), problem.features
    first, ridge = design.first, problem.ridges()[:, None]
    y, rows = first.factor[..., -problem.targets :].mT, first.rows[:, None]
    gram = y.new_zeros(problem.count, problem.rows, problem.rows)
    squares, origin, drift = y.new_empty(3, problem.count, features)
    for run, Z, centred in design:
        gram += row_products(problem, Z, moments)
        squares[:, run] = Z.square().sum(1)
        origin[:, run], drift[:, run] = centred.origin[:, : Z.shape[2]], centred.drift[:, : Z.shape[2]]
    scales = (squares + origin.square() * first.weight[:, None]).sum(1, keepdim=True)
    typical = squares.sum(1, keepdim=True) / rows + ridge
    squares += ridge

    present, diagonal = design.weights != 0, gram.diagonal(0, 1, 2)
    diagonal += ridge.where(present, typical)
    if problem.intercept:
        direction = (design.weights / first.weight[:, None] * typical).sqrt()
        gram.baddbmm_(direction[..., None], direction[:, None])
    factor = Factor(gram)
    inverse_diagonal = factor.inverse_norms.square()
    inflation, reach = ((inverse_diagonal * by).sum(1, keepdim=True) for by in (diagonal, present))
    noise = summation_noise(features / 64)
    contraction, usable = judge_rows(inflation, reach, scales, ridge, problem.rows, noise, problem.cutoff)

    y_squares, blank, accuracy = y.square().sum(-1), (y == 0).all(-1), ACCURACY[problem.dtype]
    heaviest, fourths = squares.amax(1, keepdim=True), squares.square().sum(1, keepdim=True) / rows
    coef, dual, rest = y.new_zeros(problem.count, problem.targets, features), torch.zeros_like(y), y
    for left in range(most_refinements(problem), -1, -1):
        step = factor.solve(rest)
        dual, change = dual + step, torch.cat([step @ Z for _, Z, _ in design], -1)
        coef += change
        size = (coef.square() * squares[:, None]).sum(-1).maximum(y_squares)
        # An error in one coefficient may land on the largest column.
        moved = heaviest * (change.square().sum(-1) + ridge * step.square().sum(-1))
        hopeful = usable & judge_cancellation(fourths, dual.square().sum(-1), size, accuracy)
        accepted = hopeful & judge_step(contraction, moved, size, blank, accuracy)
        if not left or not (problem.on_gpu or (hopeful & ~accepted).any()):
            break
        rest = y - ridge[..., None] * dual - sum(coef[..., run] @ Z.mT for run, Z, _ in design)

    rank = torch.where(ridge > 0, features, rows - int(problem.intercept))
    offset = first.drift[:, -problem.targets :] - (coef * drift[:, None]).sum(-1)
    origin = torch.cat([origin, first.origin[:, -problem.targets :]], 1)
    return Solution.through(problem, coef, origin, offset, rank.where(accepted, UNSETTLED), first.rows)
