"""Minimise the cross-entropy of a softmax, by L-BFGS in the coordinates of a whitened `design`.

A step takes two products with the rows. Its preconditioner first knows only each class's mean curvature. Once the
steps have cost as much as the exact Hessian would, that takes over, so a small problem runs Newton's method.
A search that is not over after a round of steps goes on in new coordinates, chosen by the rows that are still in doubt.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.penalty import NO_PENALTY
from ...problem.solution import UNSETTLED, Solution
from ...problem.tolerances import DOUBLE_CUTOFF, EPS64
from ...problem.weights import rescaled, scale_of
from ...runtime.progress import Report
from .. import penalised, runs, triangles
from ..lbfgs import Search, Tangent
from ..reweighting import Outcome
from .design import NUMBERS_A_SCORE, Design
from .objective import Objective, doubts
from .separation import is_free

# Each round ends after so many steps in all. Most problems need less than the first.
ROUNDS = 0, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3000
MAX_STEPS = ROUNDS[-1]
# Of the root of twice the height above the minimum, in units of a row's weight. Half of that bounds the error of each
# row's chances. The steps only estimate it, but the error is spread over the rows, so each has far less than the bound.
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-9}
# Without a ridge, the search goes on until any chances that fall for ever are surely below `SURE_CHANCE`.
UNPENALISED_TOLERANCE = 1e-11
# While a gross outlier's doubt falls, its curvature hides the height of the other rows. The search must outlast that.
SKEWED_TOLERANCE = 1e-14
# A search whose height has stayed within this range for so many steps has reached the rounding of its sums, if that
# height is within this factor of what the design's rounding explains, and no more than the last number.
STALL_RANGE, STALL_STEPS, STALL_MARGIN, MAX_STALL = 1e3, 20, 1e3, 1e-5
# No row's weight counts as less than this share of the mean.
LIGHTEST = 1e-14
# When coordinates are chosen, a doubt below this share of the largest counts as next to none, however far out its row.
NO_DOUBT, LEAST_DOUBT = 1e-14, 1e-100
# The Hessian of n unknowns costs as much as n / STEP_UNKNOWNS steps. None is made for more than MAX_UNKNOWNS.
STEP_UNKNOWNS, MAX_UNKNOWNS = 4, 2048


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
    first = Design(_narrowed(problem) if is_narrowed else problem, classes)
    design, planes, outcomes = _minimise(first, classes, report)
    rank, absent = first.rank.where(first.usable, UNSETTLED), planes[..., 0] == -math.inf
    planes = planes.masked_fill(absent[..., None], 0.0)
    rows = torch.full_like(rank, problem.rows) if problem.weights is None else problem.weights.count_nonzero((1, 2))
    if is_narrowed or (design.usable & (rank < problem.features)).any():  # the slopes of least norm give these scores
        scores = torch.cat([design.scores(run, planes) for run in design.runs()], 2).mT
        scores = scores.where(design.usable[:, None, None], math.nan)
        found = penalised.solve(replace(problem.with_targets(scores), penalty=NO_PENALTY))
        found.rank.copy_(rank.where(~design.usable | (design.ridges[:, 0, 0] == 0), problem.features)[:, None])
    else:
        origin = torch.cat([design.centre[:, 0], planes[..., 0]], 1)
        found = Solution.through(problem, planes[..., 1:], origin, 0 * planes[..., 0], rank[:, None], rows)
    for level in found.intercept, found.level[..., 0]:
        level.masked_fill_(absent, -math.inf)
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


def _minimise(first: Design, classes: int, report: Report) -> tuple[Design, Tensor, Tensor]:
    """The last design, the planes about its centre, and the outcomes."""
    objective, problem, running = Objective.without_slopes(first, classes), first.problem, first.usable
    is_bare = first.usable & (first.ridges[:, 0, 0] == 0) & (objective.present.sum((1, 2)) > 1)
    separable = torch.zeros_like(running)
    tolerances = torch.full_like(first.condition, TOLERANCES[problem.dtype])
    tolerances.masked_fill_(is_bare, UNPENALISED_TOLERANCE)
    for steps in map(range, ROUNDS, ROUNDS[1:]):
        design, searched = objective.design, running
        best, running = _search(objective, running, is_bare, tolerances, steps, report)
        planes = objective.planes(best.point)
        separable |= searched & is_bare & _is_all_right(best)
        if (asked := searched & is_bare & ~separable).any():
            separable |= is_free(first, first.moved(planes, design.centre), asked)
        emphasis = doubts(design, planes)
        emphasis.masked_fill_(emphasis <= NO_DOUBT * emphasis.amax(1, keepdim=True), LEAST_DOUBT)
        emphasis = emphasis if problem.weights is None else emphasis.mul_(problem.weights)
        emphasis *= first.usable[:, None, None]
        tolerances.masked_fill_(is_skewed := design.is_skewed(emphasis), SKEWED_TOLERANCE)
        running = searched & ~separable & (running | is_skewed)
        if not running.any():
            break
        following = Design(problem, classes, emphasis)
        objective = Objective(following, following.moved(planes, design.centre))
    outcomes = torch.where(running, Outcome.RUNNING, Outcome.CONVERGED)
    return design, planes, outcomes.masked_fill_(separable, Outcome.SEPARABLE)


def _search(
    objective: Objective, running: Tensor, is_bare: Tensor, tolerances: Tensor, steps: range, report: Report
) -> tuple[Tangent, Tensor]:
    """One round. It returns where it has ended, and which problems (b,) are still running."""
    problem, search = objective.design.problem, Search(objective, torch.zeros_like(objective.start).flatten(1))
    unknowns, (mean, lightest) = objective.start[0].numel(), _row_weights(problem)
    rounding = (STALL_MARGIN * EPS64 * objective.design.condition * (mean / lightest).sqrt()).clamp_(max=MAX_STALL)
    period = max(1, unknowns // STEP_UNKNOWNS) if unknowns <= MAX_UNKNOWNS else MAX_STEPS
    lowest, waited = torch.full_like(lightest, math.inf), torch.zeros_like(lightest)
    for step in steps:
        best = search.best
        rough, unit = objective.class_by_class(best.notes[:, :-1]), lightest.minimum(best.value) + math.ulp(0.0)
        if step < period:
            precondition = rough
        elif (step - max(period, steps.start)) % period == 0:
            precondition = objective.exact(best)
            search.forget()
        height = search.aim(precondition) / unit
        waited, lowest = (waited + 1).where(height >= lowest / 2, 0.0), height.where(height < lowest / 2, lowest)
        has_stalled = (waited >= STALL_STEPS) & (height <= (STALL_RANGE * lowest).minimum(rounding.square()))
        arrived = has_stalled | (height <= tolerances.square())
        if steps.start:  # rows that had no say in these coordinates must have none in the gradient
            arrived &= torch.linalg.vecdot(best.gradient, rough(best.gradient)) <= unit
        running = running & ~arrived & ~(is_bare & _is_all_right(best))
        if not running.any():
            break
        search.step(running)
        report(1)
    return search.best, running


def _is_all_right(at: Tangent) -> Tensor:
    """(b,): whether every row's own class has a chance above 1/2, by more than rounding."""
    return at.notes[:, -1] < -math.log(0.5 + MAX_STALL)


def _row_weights(problem: Problem) -> tuple[Tensor, Tensor]:
    """The mean and the least (b,) of those that are not 0."""
    weights = torch.ones_like(problem.y[:, :1]) if problem.weights is None else problem.weights
    mean = weights.sum((1, 2)) / weights.count_nonzero((1, 2))
    return mean, weights.where(weights > 0, math.inf).amin((1, 2)).maximum(LIGHTEST * mean)
