"""Minimise a convex loss by Newton's method, as iteratively reweighted least squares.

A step replaces each row's loss by a parabola (`Loss.quadratic`), so that the next plane is a weighted regression with
the same penalty. Most problems need no more than that, with Cholesky for the regression: a short step proves that
the minimum is near, however the plane got there. The others go on with safeguards: the whole ladder for each
regression, a line search, and a test for whether there is a minimum at all.
"""

import enum
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import kernels
from ..problem import Problem
from ..problem.loss import Loss
from ..problem.solution import Predictor, Solution
from ..problem.tolerances import ACCURACY, DOUBLE_CUTOFF, EPS64
from ..problem.weights import rescaled, scale_of
from . import runs

# Most problems take 4 to 8 steps, and a few more where the classes overlap little.
MAX_PLAIN_STEPS = 16
# On a GPU the host looks whether problems have finished after this many steps, and then after every second.
GPU_FIRST_LOOK, GPU_LOOK_EVERY = 4, 2
# Far from the minimum a step adds about 1 to the margins, and few minima lie past margins of 100.
MAX_STEPS = 200
# A loss that rises by less than this share may not have risen at all.
LOSS_ROUNDING = 64 * EPS64
# Steps this small shrink quadratically. One that does not shrink is the rounding of an ill-conditioned fit.
STALL = 1e-4
# Past this margin a row's gradient is below 1e-10, and is soon lost in the rounding of the others'.
SURE_MARGIN = 23.0
# Problems that still run are tested for separation after every so many steps, from twice as many on.
TEST_EVERY = 15


class Outcome(enum.IntEnum):
    RUNNING = 0
    CONVERGED = 1
    SEPARABLE = 2
    ONE_CLASS = 3


class Iterate(NamedTuple):
    """Some problems, each with its current plane. The problems are gathered, unless one has several runs of rows."""

    problem: Problem
    loss: Loss
    predictor: Predictor  # centred as its regression was, among the rows that matter: an outlier would move the mean
    scores: Tensor | None  # (b, N, 1), if the problems are gathered

    @staticmethod
    def of(problem: Problem, loss: Loss, predictor: Predictor) -> "Iterate":
        if not runs.is_one_run(problem):
            return Iterate(problem, loss, predictor, None)
        problem = runs.gather(problem, loss.encode)
        return Iterate(problem, loss, predictor, runs.predict(problem, predictor))

    def at(self, predictor: Predictor) -> "Iterate":
        scores = None if self.scores is None else runs.predict(self.problem, predictor)
        return self._replace(predictor=predictor, scores=scores)

    def select(self, positions: Tensor) -> "Iterate":
        """`positions` ascend, and there is at least one."""
        if self.scores is None or len(positions) == self.problem.count:
            return self
        problem = runs.select(self.problem, positions)
        return Iterate(problem, self.loss, _select(self.predictor, positions), self.scores[positions])

    def by_run(self) -> Iterator[tuple[Problem, Tensor]]:
        """Each run of rows, gathered, and its scores."""
        if self.scores is not None:
            return iter([(self.problem, self.scores)])
        gathered = (runs.gather(run, self.loss.encode) for run in runs.split(self.problem))
        return ((run, runs.predict(run, self.predictor)) for run in gathered)

    def step(self, solver: str, previous: "Iterate | None" = None) -> tuple[Solution, Tensor]:
        """Newton's next plane, and how far (b,) any row's score has moved since `previous`."""
        backend, in_runs = kernels.backend_for(self.problem), self.scores is None
        moves: list[Tensor] = []

        def regressions() -> Iterator[Problem]:
            for run, scores in self.by_run():
                before = previous and (runs.predict(run, previous.predictor) if in_runs else previous.scores)
                y, weights, moved = backend.reweight(self.loss, scores, before, run.y, run.weights)
                moves.append(moved)
                yield replace(run, y=y, weights=weights)

        return runs.fit(self.problem, regressions, solver), _largest(moves)

    def objective(self) -> Tensor:
        """(b,), the weighted losses and the penalty."""
        total = (self.predictor.coef[:, 0] * self.problem.ridges().sqrt()[:, None]).square().sum(1) / 2
        for run, scores in self.by_run():
            values = self.loss.values(scores, run.y)
            total += (values if run.weights is None else _of_used(run, values * run.weights, 0.0)).sum((1, 2))
        return total

    def largest_margin(self, sign: int = 1) -> Tensor:
        """(b,), of the rows that are used. With the sign -1 it is the least margin, negated."""
        margins = ((run, self.loss.margins(scores, run.y).mul_(sign)) for run, scores in self.by_run())
        return _largest(_of_used(run, values, -math.inf).amax((1, 2)) for run, values in margins)


def solve(problem: Problem, loss: Loss, start: Predictor, rank: Tensor) -> tuple[Predictor, Tensor]:
    """The planes of least loss, and the `Outcome` (b,) of each.

    The problems have one target. `start` is a flat batch in float64, with NaN where there is no answer. `rank` (b,) is
    that of the designs. It is decided once, as Newton's weights must not make a full-rank design look collinear.
    """
    result, full_rank = Predictor(*(part.clone() for part in start)), rank == problem.features
    pending = ~start.level[:, 0, 1].isnan()
    for positions, iterate in _chunks(replace(problem, cutoff=DOUBLE_CUTOFF), loss, start, pending & full_rank):
        for some, predictor, converged in _plain_steps(iterate, positions):
            _put((*result, pending), some, (*predictor, ~converged))
    outcomes = torch.full_like(rank, Outcome.CONVERGED)
    if not pending.any():
        return result, outcomes
    problem = rescaled(problem, scale_of(problem))  # Cholesky has certified no step where the weights are extreme
    for members, group in (full_rank, replace(problem, cutoff=DOUBLE_CUTOFF)), (~full_rank, problem):
        for positions, first in _chunks(group, loss, start, pending & members):
            iterate = _better(first.at(_select(result, positions)), first)
            for some, predictor, found in _safeguarded_steps(iterate, positions, rank[positions]):
                _put((*result, outcomes), some, (*predictor, found))
    return result, outcomes


def _chunks(problem: Problem, loss: Loss, start: Predictor, chosen: Tensor) -> Iterator[tuple[Tensor, Iterate]]:
    """The problems that are chosen, with their positions."""
    positions = chosen.nonzero()[:, 0]
    if len(positions) < problem.count:
        problem, start = problem.select(positions), _select(start, positions)
    for place, part in runs.chunks(problem, problem.features + 2):
        yield positions[place], Iterate.of(part, loss, _select(start, place))


def _plain_steps(iterate: Iterate, positions: Tensor) -> Iterator[tuple[Tensor, Predictor, Tensor]]:
    """Take whole steps. It yields positions, their planes and whether those are final; later news replaces earlier."""
    # Each step squares the error. So after one this short, the next is the last that is needed.
    tolerance = ACCURACY[iterate.problem.dtype] ** (1 / 4)
    first_look, look_every = (GPU_FIRST_LOOK, GPU_LOOK_EVERY) if iterate.problem.on_gpu else (2, 1)
    previous, running = None, torch.ones_like(positions, dtype=torch.bool)
    for step in range(1, MAX_PLAIN_STEPS + 1):
        fitted, moved = iterate.step("cholesky", previous)
        predictor = _where(running, _predictor_of(fitted), iterate.predictor)  # the others stand still
        if previous:
            running &= moved > tolerance
        if step == MAX_PLAIN_STEPS or (step >= first_look and (step - first_look) % look_every == 0):
            left = running.nonzero()[:, 0] if step < MAX_PLAIN_STEPS else positions[:0]
            if 2 * len(left) <= len(positions):  # dropping fewer is not worth a copy of the rest
                yield positions, predictor, ~running & _is_sound(iterate, predictor)
                if not len(left):
                    return
                iterate, predictor = iterate.select(left), _select(predictor, left)
                positions, running = positions[left], running[left]
        previous, iterate = iterate, iterate.at(predictor)


def _is_sound(iterate: Iterate, last: Predictor) -> Tensor:
    """(b,): whether the `last` planes were certified, and need no test for separation."""
    penalty, certified = iterate.problem.penalty, last.level[:, 0, 1].isfinite()
    if penalty.has_ridge and not penalty.tensors:
        return certified
    return certified & ((iterate.problem.ridges() > 0) | (iterate.largest_margin() <= SURE_MARGIN))


def _better(one: Iterate, other: Iterate) -> Iterate:
    """For each problem the plane with the lower objective. Only `one` may be NaN."""
    return one.at(_where(one.objective() < other.objective(), one.predictor, other.predictor))


def _safeguarded_steps(iterate: Iterate, positions: Tensor, rank: Tensor) -> Iterator[tuple[Tensor, Predictor, Tensor]]:
    """Take steps that lower the objective. It yields positions, their planes and their outcomes, as they change."""
    tolerance = math.sqrt(ACCURACY[iterate.problem.dtype])
    outcomes = torch.where(_has_one_class(iterate), Outcome.ONE_CLASS, Outcome.RUNNING)
    moved = torch.full_like(outcomes, math.inf, dtype=torch.float64)
    for step in range(MAX_STEPS):
        if len(left := (outcomes == Outcome.RUNNING).nonzero()[:, 0]) < len(positions):
            yield positions, iterate.predictor, outcomes
            if not len(left):
                return
            iterate, positions, rank, moved = iterate.select(left), positions[left], rank[left], moved[left]
        fitted, _ = iterate.step("auto")
        ahead, before = iterate.at(_predictor_of(fitted)), moved
        furthest, moved = _moves(iterate, ahead)
        moved.masked_fill_(fitted.rank[:, 0] < rank, math.inf)  # a lost direction says nothing of the way along it
        iterate = _line_search(iterate, ahead, furthest)
        arrived = (moved <= tolerance) | ((moved <= STALL) & (moved >= before))
        outcomes = torch.where(arrived, Outcome.CONVERGED, Outcome.RUNNING)
        if iterate.problem.penalty.tensors or not iterate.problem.penalty.has_ridge:
            due = step >= 2 * TEST_EVERY and step % TEST_EVERY == 0
            outcomes.masked_fill_(_is_separable(iterate, rank, arrived | due), Outcome.SEPARABLE)
    yield positions, iterate.predictor, outcomes


def _moves(old: Iterate, new: Iterate) -> tuple[Tensor, Tensor]:
    """Each (b,): the largest change of a row's score, and the same as a share of the score where that exceeds 1."""
    absolute, relative = [], []
    for (run, before), (_, after) in zip(old.by_run(), new.by_run(), strict=True):
        change = (after - before).abs_()
        absolute.append(_of_used(run, change, 0.0).amax((1, 2)))
        relative.append(_of_used(run, change.div_(before.abs().clamp_(min=1.0)), 0.0).amax((1, 2)))
    return _largest(absolute), _largest(relative)


def _line_search(old: Iterate, new: Iterate, furthest: Tensor) -> Iterate:
    """Halve each step, which moves scores by up to `furthest`, until it lowers the objective or is sure to."""
    if not (furthest > old.loss.safe_move).any():
        return new
    limit, (coef, centre, level) = old.objective(), old.predictor
    limit += LOSS_ROUNDING * limit.abs()
    level = level + pad(((new.predictor.centre - centre) * coef).sum(2, keepdim=True), (1, 0))  # at the new centre
    while (worse := (furthest > old.loss.safe_move) & furthest.isfinite() & (new.objective() > limit)).any():
        kept, ahead = 1 - worse.double() / 2, new.predictor
        furthest, kept = furthest * kept, kept[:, None, None]
        new = new.at(Predictor(coef.lerp(ahead.coef, kept), ahead.centre, level.lerp(ahead.level, kept)))
    return new


def _has_one_class(iterate: Iterate) -> Tensor:
    """(b,): whether the intercept alone can lower every row's loss for ever."""
    coef, centre, level = map(torch.zeros_like, iterate.predictor)
    constant = iterate.at(Predictor(coef, centre, level + 1))
    return ((constant.largest_margin() < 0) | (constant.largest_margin(-1) < 0)) & iterate.problem.intercept


def _is_separable(iterate: Iterate, rank: Tensor, thoroughly: Tensor) -> Tensor:
    """(b,): whether the plane separates all rows or, tested `thoroughly` only, is free to move away from some.

    It is free if there is no ridge, and the rows of which it is not yet sure have a lower rank than all rows.
    """
    unpenalised = iterate.problem.ridges() == 0
    separable = unpenalised & (iterate.largest_margin(-1) < -STALL)
    doubtful = (unpenalised & thoroughly & ~separable & (iterate.largest_margin() > SURE_MARGIN)).nonzero()[:, 0]
    if len(doubtful):
        some = iterate.select(doubtful)

        def unsure_rows() -> Iterator[Problem]:
            for run, scores in some.by_run():
                unsure = some.loss.margins(scores, run.y) <= SURE_MARGIN
                yield replace(run, weights=unsure if run.weights is None else run.weights * unsure)

        separable[doubtful] = runs.fit(some.problem, unsure_rows, "auto").rank[:, 0] < rank[doubtful]
    return separable


def _of_used(run: Problem, values: Tensor, otherwise: float) -> Tensor:
    return values if run.weights is None else values.where(run.weights != 0, otherwise)


def _largest(by_run: Iterable[Tensor]) -> Tensor:
    return reduce(torch.maximum, by_run)


def _predictor_of(fitted: Solution) -> Predictor:
    return Predictor(fitted.coef.double(), fitted.centre.double(), fitted.level.double())


def _select(predictor: Predictor, which: slice | Tensor) -> Predictor:
    return Predictor(*(part[which] for part in predictor))


def _where(condition: Tensor, yes: Predictor, no: Predictor) -> Predictor:
    return Predictor(*(mine.where(condition[:, None, None], other) for mine, other in zip(yes, no, strict=True)))


def _put(results: Iterable[Tensor], positions: Tensor, values: Iterable[Tensor]) -> None:
    for result, some in zip(results, values, strict=True):
        result[positions] = some
