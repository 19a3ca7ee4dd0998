"""Minimise the cross-entropy of a softmax, by L-BFGS in the coordinates of a whitened `design`.

A step takes two products with the rows. Its preconditioner first knows only each class's mean curvature. Once the
steps have cost as much as the exact Hessian would, that takes over, so a small problem runs Newton's method.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.penalty import NO_PENALTY
from ...problem.solution import UNSETTLED, Solution
from ...problem.tolerances import DOUBLE_CUTOFF
from ...problem.weights import rescaled, scale_of
from ...runtime.progress import Report
from .. import penalised, runs, triangles
from ..lbfgs import Search
from ..reweighting import Outcome
from .design import NUMBERS_A_SCORE, Design
from .objective import Objective
from .separation import is_free

MAX_STEPS = 3000
# Of the root of twice the height above the minimum, in units of a row's weight. Half of that bounds the error of each
# row's chances. The steps only estimate it, so these are well below what is promised.
TOLERANCES = {torch.float32: 5e-5, torch.float64: 1e-9}
# Without a ridge, the search goes on until any chances that fall for ever are surely below `SURE_CHANCE`.
UNPENALISED_TOLERANCE = 1e-11
# A search that has come this close, and no closer in so many steps, has reached the rounding of its sums.
STALL, STALL_STEPS = 1e-6, 20
# No row's weight counts as less than this share of the mean.
LIGHTEST = 1e-16
# The Hessian of n unknowns costs as much as n / STEP_UNKNOWNS steps. None is made for more than MAX_UNKNOWNS.
STEP_UNKNOWNS, MAX_UNKNOWNS = 4, 2048
# Problems without a ridge that still run are tested for separation after so many steps, and twice as many, and so on.
FIRST_TEST = 32


def solve(problem: Problem, classes: int, report: Report) -> tuple[Solution, Tensor]:
    """The planes and the outcomes (b,) of a flat batch. The one target holds positions among the classes.

    A problem without usable rows, or with data that is not finite, is NaN and UNSETTLED, and counts as converged.
    """
    problem = rescaled(replace(problem, compensated=False), scale_of(problem))
    planes = replace(problem, targets=classes)
    solution = Solution.empty(planes).flat()
    outcomes = torch.full_like(solution.rank[:, 0], Outcome.CONVERGED)
    if not problem.rows:
        return Solution(*(part.zero_() for part in solution)).filled(solution.rank == 0, math.nan), outcomes
    unknowns = classes * (1 + min(problem.features, problem.rows))
    size = max(problem.rows * (problem.features + NUMBERS_A_SCORE * classes), min(unknowns, MAX_UNKNOWNS) ** 2)
    for place, part in problem.chunks(size):
        found, outcomes[place] = _solve_chunk(runs.gather(part, lambda y: y), classes, report)
        solution.put(place, found)
    return solution, outcomes


def _solve_chunk(problem: Problem, classes: int, report: Report) -> tuple[Solution, Tensor]:
    is_narrowed = problem.is_wide and problem.penalty.has_ridge and bool((problem.ridges() > 0).all())
    design = Design(_narrowed(problem) if is_narrowed else problem, classes)
    objective = Objective(design, classes)
    point, outcomes = _minimise(objective, report)
    planes, rank = design.planes(point.view(objective.shape)), design.rank.where(design.usable, UNSETTLED)
    rows = torch.full_like(rank, problem.rows) if problem.weights is None else problem.weights.count_nonzero((1, 2))
    if is_narrowed or (design.usable & (rank < problem.features)).any():  # the slopes of least norm give these scores
        scores = torch.cat([design.scores(run, planes) for run in design.runs()], 2).mT
        scores = scores.where(design.usable[:, None, None], math.nan)
        found = penalised.solve(replace(problem.with_targets(scores), penalty=NO_PENALTY))
        found.rank.copy_(rank.where(~design.usable | (design.ridges[:, 0, 0] == 0), problem.features)[:, None])
    else:
        origin = torch.cat([design.centre[:, 0], planes[..., 0]], 1)
        found = Solution.through(problem, planes[..., 1:], origin, 0 * planes[..., 0], rank[:, None], rows)
    found.intercept.add_(objective.levels[..., 0])
    found.level[..., 0].add_(objective.levels[..., 0])
    return found, outcomes


def _narrowed(problem: Problem) -> Problem:
    """A wide problem with as many features as rows: its rows are rotated, which a ridge does not notice."""
    data, weights = problem.load()
    X = data[..., : problem.features]
    if problem.intercept:
        X -= X.take_along_dim(weights.argmax(1, keepdim=True), 1)
        X.masked_fill_(weights == 0, 0.0)
    order = X.abs().amax(1, keepdim=True).argsort(2, descending=True)  # in which QR keeps the small columns' digits
    X = triangles.triangulate(X.take_along_dim(order, 2).mT, problem.rows).mT
    return replace(problem, X=X, features=problem.rows, coarse=None, cutoff=DOUBLE_CUTOFF)


def _minimise(objective: Objective, report: Report) -> tuple[Tensor, Tensor]:
    design, search = objective.design, Search(objective, objective.start())
    unknowns, is_bare = search.best.point.shape[1], design.usable & (design.ridges[:, 0, 0] == 0)
    period = max(1, unknowns // STEP_UNKNOWNS) if unknowns <= MAX_UNKNOWNS else MAX_STEPS
    mean, lightest = _row_weights(design.problem)
    tolerances = torch.full_like(mean, TOLERANCES[design.problem.dtype]).masked_fill_(is_bare, UNPENALISED_TOLERANCE)
    running, separable = design.usable.clone(), torch.zeros_like(design.usable)
    lowest, waited = torch.full_like(mean, math.inf), torch.zeros_like(mean)
    for step in range(MAX_STEPS):
        best = search.best
        if step < period:
            precondition = objective.class_by_class(best.notes[:, :-1])
        elif step % period == 0:
            precondition = objective.exact(best)
            search.forget()
        height = search.aim(precondition)
        waited, lowest = (waited + 1).where(height >= lowest / 2, 0.0), height.where(height < lowest / 2, lowest)
        has_stalled = (waited >= STALL_STEPS) & (height <= STALL**2 * mean.minimum(best.value))
        separable |= running & is_bare & (best.notes[:, -1] < math.log(2)) & (objective.present.sum((1, 2)) > 1)
        if step >= FIRST_TEST and step.bit_count() == 1 and (asked := running & is_bare & ~separable).any():
            separable |= is_free(objective, best.point, asked)
        running &= ~(separable | has_stalled | (height <= tolerances.square() * lightest.minimum(best.value)))
        if not running.any():
            break
        search.step(running)
        report(1)
    if (asked := is_bare & ~separable).any():
        separable |= is_free(objective, search.best.point, asked)
    outcomes = torch.where(running, Outcome.RUNNING, Outcome.CONVERGED)
    return search.best.point, outcomes.masked_fill_(separable, Outcome.SEPARABLE)


def _row_weights(problem: Problem) -> tuple[Tensor, Tensor]:
    """The mean and the least (b,) of the weights that are not 0."""
    weights = torch.ones_like(problem.y[:, :1]) if problem.weights is None else problem.weights
    mean = weights.sum((1, 2)) / weights.count_nonzero((1, 2))
    return mean, weights.where(weights > 0, math.inf).amin((1, 2)).maximum(LIGHTEST * mean)
