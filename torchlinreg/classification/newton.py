"""Newton's method for logistic regression. Each step is a weighted fit by the ladder.

With s = ±1 the label, f the log-odds, p = sigmoid(s f) the chance of the true label and q = 1 - p,
a row has the gradient -s q and the curvature p q. So the next f is the fit to f + s / p under the
weights p q, with the same ridge.
"""

import enum
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import reduce
from itertools import starmap
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..problem import Problem
from ..problem.solution import Solution
from ..problem.tolerances import ACCURACY, DOUBLE_CUTOFF, EPS64
from .labels import Start
from .runs import Planes, Run, chunks, fit_runs, row_runs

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
    ridge: Tensor  # (b,)
    rank: Tensor  # (b,), of the design
    moved: Tensor  # (b,), the size of the last step
    planes: Planes  # centred as the last fit, among the rows that matter: an outlier would move the plain mean
    held: tuple[Run, Tensor] | None = None  # the rows and their margins s f, unless they are too many

    def some(self, chosen: Tensor) -> "_State":
        def pick(part: Tensor) -> Tensor:
            return part if len(part) < len(chosen) else part[chosen]

        if len(chosen) == 1:  # it is chosen, and may be of any size
            return self
        held = self.held and (Run(*map(pick, self.held[0])), pick(self.held[1]))
        return _State._make((*map(pick, self[:4]), Planes(*map(pick, self.planes)), held))

    def at(self, problem: Problem, planes: Planes) -> "_State":
        return self._replace(planes=planes, held=self.held and (self.held[0], self.held[0].margins(problem, planes)))

    def runs(self, problem: Problem) -> Iterator[tuple[Run, Tensor]]:
        if self.held:
            return iter([self.held])
        return ((run, run.margins(problem, self.planes)) for run in map(Run.of, row_runs(problem)))


def solve(start: Start, running: Tensor, dtype: torch.dtype) -> Tensor:
    """Improve the planes that are `running` (b,), and return the `Outcome` (b,) of each."""
    problem, planes, rank = start.problem, start.planes, start.counts[:, 0]
    outcomes = torch.where(running, Outcome.RUNNING, Outcome.CONVERGED)
    # The rank is decided once. Newton's weights must not make a full-rank design look collinear.
    full = rank == problem.features
    for group, cutoff in (running & full, DOUBLE_CUTOFF), (running & ~full, problem.cutoff):
        members = group.nonzero()[:, 0]
        for place, part in chunks(replace(problem, cutoff=cutoff).select(members), problem.features + 2):
            index = members[place]
            own = Planes(*(field[index] for field in planes))
            state = _State(index, part.ridges(), rank[index], torch.full_like(own.level, math.inf), own)
            if len(row_runs(part)) == 1:
                state = state._replace(held=next(state.runs(part)))
            _iterate(part, state, math.sqrt(ACCURACY[dtype]), (*planes, outcomes))
    return outcomes


def _iterate(problem: Problem, state: _State, tolerance: float, results: tuple[Tensor, ...]) -> None:
    both = _largest((-run.signs.amin(1), run.signs.amax(1)) for run, _ in state.runs(problem)).amin(0) > 0
    outcomes = torch.where(~both & problem.intercept, Outcome.ONE_CLASS, Outcome.RUNNING)
    for step in range(MAX_STEPS + 1):
        done = (outcomes != Outcome.RUNNING) | (step == MAX_STEPS)
        if finished := int(done.sum()):
            for result, values in zip(results, (*state.planes, outcomes), strict=True):
                result[state.positions] = values
            if finished == len(done):
                return
            state = state.some(~done)
        before, state = state.moved, _step(problem, state)
        arrived = (state.moved <= tolerance) | ((state.moved <= STALL) & (state.moved >= before))
        due = step >= 2 * TEST_EVERY and step % TEST_EVERY == 0
        outcomes = torch.where(arrived, Outcome.CONVERGED, Outcome.RUNNING)
        if (state.ridge == 0).any():
            outcomes.masked_fill_(_is_separable(problem, state, arrived | due), Outcome.SEPARABLE)


def _step(problem: Problem, state: _State) -> _State:
    def regression(run: Run, margins: Tensor) -> tuple[Tensor, Tensor]:
        chance = margins.sigmoid().clamp_(min=MIN_CHANCE)
        curvature = margins.neg().sigmoid_().mul_(chance).mul_(run.weights)
        return chance.reciprocal_().add_(margins).mul_(run.signs), curvature

    def moves(before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
        move = (after - before).abs_()
        return move.amax(1), move.div_(before.abs().clamp_(min=1.0)).amax(1)

    fitted = _fit(problem, state, regression)
    new = state.at(problem, Planes.of(fitted))
    pairs = zip(state.runs(problem), new.runs(problem), strict=True)
    furthest, moved = _largest(moves(before, after) for (_, before), (_, after) in pairs)
    # A step that has lost a direction says nothing about the distance along it.
    new = new._replace(moved=moved.masked_fill(fitted.rank[:, 0] < state.rank, math.inf))
    return new if (furthest <= SAFE_MOVE).all() else _shorten(problem, state, new, furthest)


def _shorten(problem: Problem, old: _State, new: _State, furthest: Tensor) -> _State:
    """Halve each step until it lowers the loss, or is so short that it must."""
    limit, (coef, centre, level) = _loss(problem, old) * (1 + LOSS_ROUNDING), old.planes
    level = level + ((new.planes.centre - centre) * coef).sum(1)
    while (worse := (furthest > SAFE_MOVE) & furthest.isfinite() & (_loss(problem, new) > limit)).any():
        share, ahead = 1 - worse.double() / 2, new.planes
        furthest = furthest * share
        new = new.at(
            problem, Planes(coef.lerp(ahead.coef, share[:, None]), ahead.centre, level.lerp(ahead.level, share))
        )
    return new


def _loss(problem: Problem, state: _State) -> Tensor:
    penalty = (state.planes.coef * state.ridge.sqrt()[:, None]).square().sum(1) / 2
    return penalty - sum(logsigmoid(margins).mul_(run.weights).sum(1) for run, margins in state.runs(problem))


def _is_separable(problem: Problem, state: _State, in_full: Tensor) -> Tensor:
    """Whether the plane separates all rows or, tested `in_full` only, is free to move away from some.

    It is free if the rows of which it is not yet sure span less than all rows do.
    """
    shortfall, surest = _largest(
        ((run.signs.abs() - 1 - margins).amax(1), margins.amax(1)) for run, margins in state.runs(problem)
    )
    unheld = state.ridge == 0
    separable = unheld & (shortfall < -STALL)
    doubtful = unheld & in_full & ~separable & (surest > SURE_MARGIN)
    if doubtful.any():
        some = state.some(doubtful)
        fitted = _fit(problem, some, lambda run, margins: (run.signs, run.weights * (margins <= SURE_MARGIN)))
        separable[doubtful] = fitted.rank[:, 0] < some.rank
    return separable


def _fit(problem: Problem, state: _State, regression: Callable[[Run, Tensor], tuple[Tensor, Tensor]]) -> Solution:
    """`regression` gives the targets and the weights of a run."""

    def weighted(run: Run, margins: Tensor) -> Problem:
        targets, weights = regression(run, margins)
        return run.as_problem(problem, targets[..., None], weights[..., None], ridge)

    ridge = state.ridge[:, None, None] if isinstance(problem.penalty.ridge, Tensor) else problem.penalty.ridge
    return fit_runs(starmap(weighted, state.runs(problem)), problem.rows)


def _largest(by_run: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """(2, b): the maxima over the runs."""
    return reduce(torch.maximum, map(torch.stack, by_run))
