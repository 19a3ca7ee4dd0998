"""Huber's fit along a sequence of deltas, from that of the least-squares residuals to the one that is meant.

The plane is piecewise linear in delta, so each fit starts from the line through the two planes before. That finds
a problem's own delta, by the secant method. It also reaches a given delta that is far below the residuals of the
start, where Newton's method alone would have too few rows with any curvature.
"""

import math
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.loss import SCORE_ROUNDING, Huber
from ...problem.solution import Predictor
from ...problem.tolerances import ACCURACY
from .. import penalised, runs
from .iterate import Iterate, between, choose, predictor_of, put, select
from .median import median
from .newton import Outcome, Result, solve, try_plain_steps

# With normal noise, a delta of this many median residuals has 95% of the efficiency of least squares.
MEDIANS = 1.345 / NormalDist().inv_cdf(0.75)
# How closely a problem's own delta must agree with the residuals that it gives.
TOLERANCES = {torch.float32: 1e-6, torch.float64: 1e-10}
# Delta falls by at most this factor from one fit to the next.
MAX_FALL = 16.0
# Below this share of the residuals, few rows are left to change sides, and the line leads to any smaller delta.
NEGLIGIBLE = 1e-7
# A residual below this share of the spread of y may be the rounding of the fit.
FIT_ROUNDING = 10 * ACCURACY[torch.float64]
# Most problems take 4 to 6 fits. After so many, every second fit halves the range in which delta lies.
SECANT_FITS = 10
# Enough to fall through the whole range of float64, and then to halve.
MAX_FITS = 400


class Search(NamedTuple):
    """Each (b,), for the problems that have not finished."""

    delta: Tensor  # to try next
    last: Tensor  # tried before that, or NaN
    last_gap: Tensor  # by how much that one was too small
    low: Tensor  # the delta that is meant lies between these two
    high: Tensor

    def narrowed(self, gap: Tensor, halve: bool) -> "Search":
        delta = self.delta
        low, high = delta.where(gap > 0, self.low), delta.where(gap < 0, self.high)
        guess = torch.where(low > 0, low.sqrt() * high.sqrt(), 0.0).where(high < math.inf, 2 * delta)
        for better in () if halve else (delta + gap, delta - gap / (gap - self.last_gap) * (delta - self.last)):
            better = better.maximum(delta / MAX_FALL)
            guess = better.where((better > low) & (better < high), guess)
        return Search(guess.maximum(delta / MAX_FALL), delta, gap, low, high)


def fit(problem: Problem, delta: Tensor | None, start: Result) -> tuple[Result, Tensor]:
    """As `solve`, and the deltas (b,): the given (B, 1, 1), or else each problem's own.

    That is 0 where the plane passes through most rows.
    """
    if delta is None:
        result, deltas = start.clone(), start.predictor.level.new_full((problem.count,), math.nan)
    else:
        result, deltas = try_plain_steps(problem, Huber(delta), start), problem.take(delta).flatten()
        deltas = deltas.expand(problem.count).clone()
    pending = (result.outcomes == Outcome.RUNNING).nonzero()[:, 0]
    some = problem.select(pending) if len(pending) < problem.count else problem
    for place, part in some.chunks(problem.rows * (problem.features + 4) // 4):
        at = pending[place]
        goal = None if delta is None else deltas[at]
        _follow(runs.gather(part, Huber().encode), goal, start.select(at), at, result, deltas)
    return result, deltas


def _follow(
    problem: Problem, goal: Tensor | None, found: Result, positions: Tensor, result: Result, deltas: Tensor
) -> None:
    """Fill in these `positions` of the last two arguments, starting from `found`."""
    if not problem.penalty.is_smooth:  # which the start has ignored
        found = found._replace(predictor=predictor_of(penalised.solve(replace(problem, dtype=torch.float64))))
    floor, delta = _rounding_of(problem), _own_delta(problem, found.predictor)
    is_own, goal = goal is None, torch.zeros_like(delta) if goal is None else goal
    done, unknown = delta.maximum(goal) <= floor, torch.full_like(delta, math.nan)
    for reach in Huber.first_reaches if is_own else ():  # these steps bring delta closer too
        iterate = Iterate.of(problem, Huber(delta[:, None, None], reach), found.predictor)
        step = predictor_of(iterate.step("cholesky")[0])
        found = found._replace(predictor=choose(~done & step.level[:, 0, 1].isfinite(), step, found.predictor))
        delta = _own_delta(problem, found.predictor).maximum(delta / MAX_FALL)
    search = Search(delta.maximum(goal), unknown, unknown, 0 * delta, torch.full_like(delta, math.inf))
    found, ahead = found._replace(outcomes=torch.full_like(positions, Outcome.CONVERGED)), found.predictor
    delta = goal
    for fits in range(MAX_FITS):
        if len(left := (~done).nonzero()[:, 0]) < len(done):
            put((*result.parts, deltas), positions, (*found.parts, delta))
            if not len(left):
                return
            problem, found, ahead = runs.select(problem, left), found.select(left), select(ahead, left)
            search, goal, floor = Search(*(t[left] for t in search)), goal[left], floor[left]
            positions = positions[left]
        delta, last, before = search.delta, search.last, found.predictor
        loss = Huber(delta[:, None, None])
        start = Result.start(ahead, found.design_rank)
        found = solve(problem, replace(loss, first_reaches=()) if fits or is_own else loss, start)
        own = _own_delta(problem, found.predictor)
        gap = (own if is_own else goal) - delta
        search = search.narrowed(gap, halve=is_own and fits >= SECANT_FITS and fits % 2 == 0)
        if is_own:
            tolerance = TOLERANCES[problem.dtype] * delta + floor / 4
            done = (gap.abs() <= tolerance) | (search.high - search.low <= tolerance)
        else:
            search, done = search._replace(delta=goal.maximum(delta / MAX_FALL)), gap == 0
        ahead = _along(found.predictor, before, (search.delta - delta) / (last - delta))
        if (falling := (search.delta * MAX_FALL <= delta) | (delta <= floor)).any():
            end = _along(found.predictor, before, (goal - delta) / (last - delta))
            end = end._replace(coef=problem.penalty.clamp(end.coef.mT).mT)
            ends = _own_delta(problem, end) <= floor if is_own else delta <= NEGLIGIBLE * own
            ends = falling & (ends | (delta <= floor))
            found, delta = found._replace(predictor=choose(ends, end, found.predictor)), goal.where(ends, delta)
            done |= ends
        if is_own and (stuck := found.outcomes == Outcome.RUNNING).any():
            # A plane through most rows that an outlier has made steep leaves them more rounding than y has.
            stuck &= (delta < last) & (delta <= FIT_ROUNDING * _largest_score(problem, before))
            outcomes = found.outcomes.masked_fill(stuck, Outcome.CONVERGED)
            found = found._replace(predictor=choose(stuck, before, found.predictor), outcomes=outcomes)
            delta, done = delta.masked_fill(stuck, 0.0), done | stuck
        done |= found.outcomes != Outcome.CONVERGED
    put((*result.parts, deltas), positions, (*found._replace(outcomes=found.outcomes * done).parts, delta))


def _along(last: Predictor, before: Predictor, share: Tensor) -> Predictor:
    """On the line from the last plane to the one before, or the last if there is no line yet."""
    return choose(share.isfinite(), between(before, last, 1 - share), last)


def _own_delta(problem: Problem, plane: Predictor) -> Tensor:
    return MEDIANS * median(runs.predict(problem, plane).sub_(problem.y).abs_(), problem.weights)


def _largest_score(problem: Problem, plane: Predictor) -> Tensor:
    scores = runs.predict(problem, plane).abs_()
    return (scores if problem.weights is None else scores.where(problem.weights != 0, 0.0)).amax((1, 2))


def _rounding_of(problem: Problem) -> Tensor:
    """(b,): the size of residuals that are only rounding. No outlier has a say in it."""
    centre = median(problem.y, problem.weights)
    distances = (problem.y - centre[:, None, None]).abs_()
    spread = median(distances, problem.weights)
    if (spread == 0).any():  # most of y is one value
        others = distances != 0 if problem.weights is None else problem.weights * (distances != 0)
        spread = spread.where(spread > 0, median(distances, others).nan_to_num(0.0, 0.0))
    return SCORE_ROUNDING * centre.abs() + FIT_ROUNDING * spread
