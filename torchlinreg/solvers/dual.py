"""The first rung for wide problems: Cholesky on the N x N Gram matrix of the rows.

With Z the weighted, centred design, coef = Z^T a where (Z Z^T + ridge I) a = y. Centring leaves
Z Z^T singular along sqrt(weights), and absent rows leave it singular too; y has nothing in those
directions, so they are filled in. The design is read in runs of columns.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..kernels import portable
from ..problem import Omit, Problem, spans
from ..solution import UNSETTLED, Solution, solve_in_chunks
from ..summaries import Triangle
from ..tolerances import (
    ACCURACY,
    EPS64,
    MAX_CONTRACTION,
    MAX_REFINEMENTS,
    RANGE,
    RANK_MARGIN,
    judge_step,
    summation_noise,
)
from .cholesky import inverse_factor


def solve(problem: Problem) -> Solution:
    """The solution, UNSETTLED where it cannot be certified."""
    return solve_in_chunks(problem, problem.rows * (problem.features + problem.targets), _solve)


class _Design:
    """Z in runs of columns. A single run is kept; several are loaded again on each pass."""

    def __init__(self, problem: Problem) -> None:
        self.runs = list(spans(problem.features, problem.count * problem.rows))
        self.parts = [replace(problem, X=problem.X[..., run], features=run.stop - run.start) for run in self.runs]
        if problem.omit and len(self.parts) > 1:  # a NaN in one run drops its row from all
            weights = torch.stack([part.load()[1] for part in self.parts]).amin(0)
            self.parts = [_with_weights(part, weights) for part in self.parts]
        self.first, self.weights = portable.centred_rows(self.parts[0])

    def __iter__(self) -> Iterator[tuple[slice, Tensor, Triangle]]:
        for run, part in zip(self.runs, self.parts, strict=True):
            rows = self.first if run.start == 0 else portable.centred_rows(part)[0]
            yield run, rows.factor[..., : part.features], rows


def _with_weights(single: Problem, weights: Tensor) -> Problem:
    """Only one problem at a time has several runs, so its weights serve the whole batch."""
    shape = *[1] * len(single.batch), -1, 1
    return replace(single, weights=weights.reshape(shape), omit=Omit.NOWHERE)


def _solve(problem: Problem) -> Solution:
    design, features = _Design(problem), problem.features
    first, ridge = design.first, problem.ridges()[:, None]
    y = first.factor[..., -problem.targets :].mT
    gram = y.new_zeros(problem.count, problem.rows, problem.rows)
    squares, origin, drift = y.new_empty(3, problem.count, features)
    for run, Z, rows in design:
        gram.baddbmm_(Z, Z.mT)
        squares[:, run] = torch.linalg.vector_norm(Z, dim=1).square()
        origin[:, run], drift[:, run] = rows.origin[:, : Z.shape[2]], rows.drift[:, : Z.shape[2]]
    scales = squares + origin.square() * first.pair_weight[:, None]
    squares += ridge

    present = design.weights != 0
    diagonal = gram.diagonal(0, 1, 2)
    typical = diagonal.sum(1, keepdim=True) / first.rows[:, None] + ridge
    diagonal += ridge.where(present, typical)
    if problem.intercept:
        direction = (design.weights / first.weight[:, None] * typical).sqrt()
        gram.baddbmm_(direction[..., None], direction[:, None])
    inverse = inverse_factor(gram)
    reach = inverse.square().sum(1) * present
    inflation = (reach * diagonal).sum(1, keepdim=True) - first.rows[:, None] + math.sqrt(problem.rows)
    contraction = inflation * summation_noise(features / 64)
    # The rank rule cuts nothing that the ridge holds up, nor anything if the rows are independent.
    resolution = (problem.cutoff / RANK_MARGIN) ** 2 * scales
    held = resolution.sum(1, keepdim=True) < ridge
    largest = resolution.topk(min(problem.rows + 1, features)).values.sum(1, keepdim=True)
    independent = (ridge == 0) & (largest * reach.sum(1, keepdim=True) < 1)
    usable = (contraction < MAX_CONTRACTION) & (held | independent) & (reach.sum(1, keepdim=True) < RANGE)

    y_squares, blank = y.square().sum(-1), (y == 0).all(-1)
    coef, dual, rest = y.new_zeros(problem.count, problem.targets, features), torch.zeros_like(y), y
    accuracy, heaviest = ACCURACY[problem.dtype], squares.amax(1, keepdim=True)
    for refinement in range(MAX_REFINEMENTS + 1):
        step = rest @ inverse.mT @ inverse
        dual, change = dual + step, torch.cat([step @ Z for _, Z, _ in design], -1)
        coef += change
        size = (coef.square() * squares[:, None]).sum(-1).maximum(y_squares)
        # An error in one coefficient may land on the largest column.
        moved = heaviest * (change.square().sum(-1) + ridge * step.square().sum(-1))
        # Z^T a cancels, and no refinement sees the part of its rounding that Z maps to zero.
        cancelled = (squares.square().sum(1, keepdim=True) / first.rows[:, None]) * dual.square().sum(-1)
        hopeful = usable & (EPS64**2 * cancelled <= accuracy**2 * size)
        accepted = hopeful & judge_step(contraction, moved, size, blank, accuracy)
        if refinement == MAX_REFINEMENTS or not (hopeful & ~accepted).any():
            break
        rest = y - ridge[..., None] * dual - sum(coef[..., run] @ Z.mT for run, Z, _ in design)

    rank = torch.where(ridge > 0, features, first.rows[:, None] - int(problem.intercept))
    offset = first.drift[:, -problem.targets :] - (coef * drift[:, None]).sum(-1)
    origin = torch.cat([origin, first.origin[:, -problem.targets :]], 1)
    return Solution.through(problem, coef, origin, offset, rank.where(accepted, UNSETTLED), first.rows)
