"""Newton's method for logistic regression. Each step is a weighted fit by the ladder.

With s = ±1 the label, f the log-odds, p = sigmoid(s f) the chance of the true label and q = 1 - p,
a row has the gradient -s q and the curvature p q. So the next f is the fit to f + s / p under the
weights p q, with the same ridge.
"""

import enum
import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..kernels import routing
from ..model import LinearModel
from ..problem import Omit, Problem, unravel
from ..solution import Solution
from ..solvers import ladder
from ..tolerances import ACCURACY, DOUBLE_CUTOFF, EPS64
from .labels import Planes, Start, row_signs, row_weights

# Far from the minimum a step adds about 1 to the margins, and few minima lie past margins of 100.
MAX_STEPS = 200
# p is taken as at least this, which bounds s / p. It adds a little curvature, and leaves the gradient exact.
MIN_CHANCE = 1e-10
# A step that moves no row's log-odds further than this always lowers the loss: curvature changes by at most e.
SAFE_MOVE = 1.0
# A loss that rises by less than this share may not have risen at all.
LOSS_ROUNDING = 64 * EPS64
# Steps this small shrink quadratically. One that does not shrink is the rounding of an ill-conditioned fit.
STALL = 1e-4
# Past this margin q is below 1e-10, and the row's pull on the plane is soon lost in the others' rounding.
SURE_MARGIN = 23.0
# Problems that still run are tested for separation after every so many steps, from twice as many on.
TEST_EVERY = 15


class Outcome(enum.IntEnum):
    RUNNING = 0
    CONVERGED = 1
    SEPARABLE = 2
    ONE_CLASS = 3


class _State(NamedTuple):
    """The problems that still run."""

    positions: Tensor  # (b,), in the flattened batch
    X: Tensor  # (b, N, D), or (1, N, D) for all of them
    signs: Tensor  # (b, N), 0 in an absent row
    weights: Tensor  # (b, N)
    ridge: Tensor  # (b,)
    rank: Tensor  # (b,), of the design
    coef: Tensor  # as in `Planes`, like the next two
    centre: Tensor  # that of the last fit, among the rows that matter: an outlier would move the plain mean
    level: Tensor
    margins: Tensor  # (b, N), s f
    moved: Tensor  # (b,), the size of the last step

    def some(self, chosen: Tensor) -> "_State":
        return _State(*(part if len(part) < len(chosen) else part[chosen] for part in self))


def solve(start: Start, dtype: torch.dtype) -> tuple[Planes, Tensor]:
    """The last iterates, and the `Outcome` (b,) of each."""
    # The curvature is nowhere larger than at zero, so the first step needs no safeguard.
    problem, first, planes = start.problem, start.solution, start.planes(2.0)
    outcomes = torch.where(planes.level.isnan(), Outcome.CONVERGED, Outcome.RUNNING)
    numbers_each = routing.cache_factor(problem) * problem.rows * (problem.features + 2)
    # The rank is decided once. Newton's weights must not make a full-rank design look collinear.
    full, running = first.rank[:, 0] == problem.features, outcomes == Outcome.RUNNING
    for group, cutoff in (running & full, DOUBLE_CUTOFF), (running & ~full, problem.cutoff):
        members = group.nonzero()[:, 0]
        for place, part in replace(problem, cutoff=cutoff).select(members).chunks(numbers_each):
            _iterate(part, _begin(part, members[place], first, planes), math.sqrt(ACCURACY[dtype]), (*planes, outcomes))
    return planes, outcomes


def _begin(problem: Problem, index: Tensor, first: Solution, planes: Planes) -> _State:
    if problem.count == 1:  # it may be of any size, so it is not copied
        X = problem.X.expand(*problem.batch, -1, -1)[tuple(map(int, unravel(index[0], problem.batch)))][None]
    else:
        X = problem.take(problem.X)
    weights, own = row_weights(problem), Solution(*(part[index] for part in first))
    signs = row_signs(problem).masked_fill(weights == 0, 0.0)
    coef, centre, level = (part[index] for part in planes)
    margins, moved = 2 * _margins(own, X, signs), torch.full_like(level, math.inf)
    return _State(index, X, signs, weights, problem.ridges(), own.rank[:, 0], coef, centre, level, margins, moved)


def _iterate(problem: Problem, state: _State, tolerance: float, results: tuple[Tensor, ...]) -> None:
    one_class = ((state.signs.amin(1) >= 0) | (state.signs.amax(1) <= 0)) & problem.intercept
    outcomes = torch.where(one_class, Outcome.ONE_CLASS, Outcome.RUNNING)
    for step in range(MAX_STEPS + 1):
        done = (outcomes != Outcome.RUNNING) | (step == MAX_STEPS)
        if finished := int(done.sum()):
            for result, values in zip(results, (state.coef, state.centre, state.level, outcomes), strict=True):
                result[state.positions] = values
            if finished == len(done):
                return
            state = state.some(~done)
        before, state = state.moved, _step(problem, state)
        arrived = (state.moved <= tolerance) | ((state.moved <= STALL) & (state.moved >= before))
        due = step >= 2 * TEST_EVERY and step % TEST_EVERY == 0
        outcomes = torch.where(arrived, Outcome.CONVERGED, Outcome.RUNNING)
        outcomes.masked_fill_(_is_separable(problem, state, arrived | due), Outcome.SEPARABLE)


def _step(problem: Problem, state: _State) -> _State:
    chance = state.margins.sigmoid().clamp_(min=MIN_CHANCE)
    curvature = state.margins.neg().sigmoid_().mul_(chance).mul_(state.weights)
    fitted = _fit(problem, state, chance.reciprocal_().add_(state.margins).mul_(state.signs), curvature)
    coef, centre, level = fitted.coef[:, 0], fitted.centre[:, 0], fitted.level[:, 0].sum(1)
    margins = _margins(fitted, state.X, state.signs)
    move = (margins - state.margins).abs_()
    furthest, moved = move.amax(1), move.div_(state.margins.abs().clamp_(min=1.0)).amax(1)
    # A step that has lost a direction says nothing about the distance along it.
    moved.masked_fill_(fitted.rank[:, 0] < state.rank, math.inf)
    new = state._replace(coef=coef, centre=centre, level=level, margins=margins, moved=moved)
    return new if (furthest <= SAFE_MOVE).all() else _shorten(state, new, furthest)


def _shorten(old: _State, new: _State, furthest: Tensor) -> _State:
    """Halve each step until it lowers the loss, or is so short that it must."""
    limit = _loss(old) * (1 + LOSS_ROUNDING)
    level = old.level + ((new.centre - old.centre) * old.coef).sum(1)
    while (worse := (furthest > SAFE_MOVE) & furthest.isfinite() & (_loss(new) > limit)).any():
        share = 1 - worse.double() / 2
        furthest = furthest * share
        new = new._replace(
            coef=old.coef.lerp(new.coef, share[:, None]),
            level=level.lerp(new.level, share),
            margins=old.margins.lerp(new.margins, share[:, None]),
        )
    return new


def _loss(state: _State) -> Tensor:
    penalty = (state.coef * state.ridge.sqrt()[:, None]).square().sum(1) / 2
    return penalty - logsigmoid(state.margins).mul_(state.weights).sum(1)


def _is_separable(problem: Problem, state: _State, in_full: Tensor) -> Tensor:
    """Whether the plane separates all rows or, tested `in_full` only, is free to move away from some.

    It is free if the rows of which it is not yet sure span less than all rows do.
    """
    unheld = state.ridge == 0
    separable = unheld & ((state.margins + (1 - state.signs.abs())).amin(1) > STALL)
    doubtful = unheld & in_full & ~separable & (state.margins.amax(1) > SURE_MARGIN)
    if doubtful.any():
        some = state.some(doubtful)
        fitted = _fit(problem, some, some.signs, some.weights * (some.margins <= SURE_MARGIN))
        separable[doubtful] = fitted.rank[:, 0] < some.rank
    return separable


def _fit(problem: Problem, state: _State, targets: Tensor, weights: Tensor) -> Solution:
    ridge = state.ridge[:, None, None] if isinstance(problem.ridge, Tensor) else problem.ridge
    weighted = replace(
        problem, X=state.X, y=targets[..., None], weights=weights[..., None], ridge=ridge,
        batch=(len(targets),), omit=Omit.NOWHERE, index=None,
    )  # fmt: skip
    return ladder.solve(weighted, "auto", "propagate")


def _margins(fitted: Solution, X: Tensor, signs: Tensor) -> Tensor:
    """What is not finite belongs to an absent row, or to a fit that has no row left."""
    return LinearModel(fitted, False, None).predict(X).mul_(signs).nan_to_num_(0.0, 0.0, 0.0)
