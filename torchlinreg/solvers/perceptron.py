"""The pocket perceptron, in coordinates where the columns are white: uncorrelated, and of unit variance.

A plane (b, 2 + M) holds multiples of the starting plane, which stays at 1, of the constant, and of M white columns.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import kernels
from ..kernels.portable.pocket import Examples, choose_row, train
from ..problem import Problem, spans
from ..problem.loss import label_signs
from ..problem.solution import Predictor
from ..runtime.pages import on_huge_pages
from . import runs
from .closed_form.orthogonal import inverse_root
from .whitening import whiten

# An update raises the margin of a typical row by this much. The regression's margins are near 1,
# so a whole step would throw the start away.
RATE = 0.1
# A problem is held in its white coordinates while they fill at most this many work spaces.
MAX_HELD = 3
# Multiples of the golden ratio, modulo 1, pick rows evenly with no random state.
GOLDEN = (math.sqrt(5) - 1) / 2


def solve(problem: Problem, start: Predictor, counts: Tensor, max_steps: int) -> tuple[Predictor, Tensor]:
    """The best planes, and whether (b,) they have no error. The problems have one target.

    `start` is the regression on the labels' signs as a flat batch, and `counts` (b, 2) are its ranks and rows.
    """
    coef, level, (rank, rows) = start.coef.clone(), start.level.clone(), counts.unbind(1)
    answered = ~level[:, 0, 1].isnan()
    converged = answered & (rank + problem.intercept >= rows)  # the regression passes through every label
    running = (answered & ~converged).nonzero()[:, 0]
    for place, part in runs.chunks(problem.select(running), problem.features + 4):
        positions = running[place]
        whitening = _whitening(part, bool((rank[positions] == problem.features).all()))
        white = WhiteRows(part, Predictor(*(field[positions] for field in start)), whitening)
        count, size, rate = part.count, whitening.shape[2] + 2, RATE / (whitening.shape[2] + 1)
        if count > 1 or part.rows * (part.features + 4) <= MAX_HELD * part.work_space:
            pocket, errors = kernels.backend_for(part).pocket_steps(white.examples(), max_steps, rate)
        else:
            pocket, errors = train(white, whitening.new_zeros(count, size), max_steps, rate, look_every=1)
        best = white.predictor(pocket)
        coef[positions], level[positions], converged[positions] = best.coef, best.level, errors == 0
    return Predictor(coef, start.centre, level), converged


class WhiteRows(NamedTuple):
    """Problems with their white coordinates. As a `TrainingSet` it is one problem, which each step reads again."""

    problem: Problem
    start: Predictor
    whitening: Tensor  # (b, D, M); M is D, or N if that is less

    def predictor(self, plane: Tensor) -> Predictor:
        """The same planes in the caller's coordinates."""
        coef, centre, level = self.start
        return Predictor(
            coef + plane[:, None, 2:] @ self.whitening.mT, centre, level + pad(plane[:, None, 1:2], (1, 0))
        )

    def examples(self) -> Examples:
        problem, (coef, centre, level) = self.problem, self.start
        slopes = torch.cat([coef, torch.zeros_like(coef), self.whitening.mT], 1)
        constants = slopes.new_zeros(*slopes.shape[:2], 1)
        constants[:, 0], constants[:, 1] = level.sum(2), float(problem.intercept)
        vectors = on_huge_pages(slopes.new_empty(*slopes.shape[:2], problem.rows))
        for rows in spans(problem.rows, 4 * problem.count * (problem.features + 2), problem.work_space):
            X, y = problem.row_range(rows).load()[0].tensor_split([problem.features], 2)
            torch.mul(constants.baddbmm(slopes, X.sub_(centre).mT), label_signs(y).mT, out=vectors[..., rows])
        return Examples(vectors, *_weights_and_keys(problem, runs.row_weights(problem), 0))

    def find_errors(self, plane: Tensor, step: int) -> tuple[Tensor, Tensor]:
        predictor, errors, highest, rows_before = self.predictor(plane), plane.new_zeros(1), -1.0, 0
        for part in runs.split(self.problem):
            run = runs.gather(part, label_signs)
            margins = runs.predict(run, predictor).mul_(run.y)[..., 0]
            wrong, priority, row = choose_row(margins, *_weights_and_keys(run, run.weights, rows_before), step)
            errors += wrong
            rows_before += run.rows if run.weights is None else int((run.weights != 0).count_nonzero())
            if priority > highest:
                highest, chosen = float(priority), part.row_range(slice(int(row), int(row) + 1))
        return errors, self._replace(problem=chosen).examples().vectors[..., 0]

    def select(self, positions: Tensor) -> "WhiteRows":
        return self


def _whitening(problem: Problem, full_rank: bool) -> Tensor:
    if problem.is_wide:
        rows, root, _ = inverse_root(problem, kernels.backend_for(problem))
        return root.mT * rows.weight.sqrt()[:, None, None]
    design = whiten(problem, full_rank)
    return design.inverse * design.weight.sqrt()


def _weights_and_keys(problem: Problem, weights: Tensor | None, rows_before: int) -> tuple[Tensor | None, Tensor]:
    """Those of `Examples`. Only the rows that are used are numbered, so that padding changes nothing."""
    if weights is None:
        numbers = torch.arange(1, problem.rows + 1, dtype=torch.float64, device=problem.device)[None]
        return None, numbers.add_(rows_before).mul_(GOLDEN).frac_()
    used = weights[..., 0] != 0
    return weights[..., 0], used.cumsum(1).add_(rows_before).double().mul_(GOLDEN).frac_().mul_(used)
