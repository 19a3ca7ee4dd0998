"""Minimise a convex loss by Newton's method, as iteratively reweighted least squares.

A step replaces each row's loss by a parabola (`Loss.parabola`), so that the next plane is a weighted regression with
the same penalty. Most problems need no more than that, with Cholesky for the regression: a short step proves that
the minimum is near, however the plane got there. The others go on with safeguards: the whole ladder for each
regression, a `line_search`, and a test for whether there is a minimum at all (`separation`).
"""

import enum
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.loss import Huber, Loss
from ...problem.solution import Predictor
from ...problem.tolerances import ACCURACY, DOUBLE_CUTOFF
from ...problem.weights import rescaled, scale_of
from .. import runs
from . import line_search, separation
from .iterate import Iterate, choose, largest, predictor_of, select

# Most problems take 4 to 8 steps, and a few more where the classes overlap little.
MAX_PLAIN_STEPS = 16
# On a GPU the host looks whether problems have finished after this many steps, and then after every second.
GPU_FIRST_LOOK, GPU_LOOK_EVERY = 4, 2
# Far from the minimum a step adds about 1 to the margins, and few minima lie past margins of 100.
MAX_STEPS = 200
# Steps this small shrink quadratically. One that does not shrink is the rounding of an ill-conditioned fit.
STALL = 1e-4
# Problems that still run are tested for separation after every so many steps, from twice as many on.
TEST_EVERY = 15
# Huber's reach follows the share of the last step that could be taken, and this is how much further it then tries.
REACH_GROWTH = 4.0


class Outcome(enum.IntEnum):
    RUNNING = 0
    CONVERGED = 1
    SEPARABLE = 2
    ONE_SIDE = 3  # one class, or no count above 0


def solve(problem: Problem, loss: Loss, start: Predictor, rank: Tensor) -> tuple[Predictor, Tensor]:
    """The planes of least loss, and the `Outcome` (b,) of each.

    The problems have one target. `start` is a flat batch in float64, with NaN where there is no answer. `rank` (b,) is
    that of the designs. It is decided once, as Newton's weights must not make a full-rank design look collinear.
    """
    problem = replace(problem, compensated=False)  # the last digits of one step are of no use to the next
    result, full_rank = Predictor(*(part.clone() for part in start)), rank == problem.features
    pending = ~start.level[:, 0, 1].isnan()
    for positions, iterate in _chunks(replace(problem, cutoff=DOUBLE_CUTOFF), loss, start, pending & full_rank):
        for some, predictor, converged in _plain_steps(iterate, positions):
            _put((*result, pending), some, (*predictor, ~converged))
    outcomes = torch.full_like(rank, Outcome.CONVERGED)
    if not pending.any():
        return result, outcomes
    problem = rescaled(problem, scale_of(problem))  # Cholesky has certified no step where the weights are extreme
    guess = choose(result.level[:, 0, 1].isfinite(), result, start)
    for members, group in (full_rank, replace(problem, cutoff=DOUBLE_CUTOFF)), (~full_rank, problem):
        for positions, flat in _chunks(group, loss, start._replace(coef=0 * start.coef), pending & members):
            # Whole steps may have gone astray, so their result is only a direction in which to search.
            iterate, _ = line_search.search(flat, flat.at(select(guess, positions)), positions < 0)
            for some, predictor, found in _safeguarded_steps(iterate, positions, rank[positions]):
                _put((*result, outcomes), some, (*predictor, found))
    return result, outcomes


def _chunks(problem: Problem, loss: Loss, start: Predictor, chosen: Tensor) -> Iterator[tuple[Tensor, Iterate]]:
    """The problems that are chosen, with their positions."""
    positions = chosen.nonzero()[:, 0]
    if len(positions) < problem.count:
        problem, start = problem.select(positions), select(start, positions)
    for place, part in runs.chunks(problem, problem.features + 2):
        yield positions[place], Iterate.of(part, loss, select(start, place))


def _plain_steps(iterate: Iterate, positions: Tensor) -> Iterator[tuple[Tensor, Predictor, Tensor]]:
    """Take whole steps. It yields positions, their planes and whether those are final; later news replaces earlier."""
    for reach in iterate.loss.FIRST_REACHES:
        fitted, _ = iterate._replace(loss=replace(iterate.loss, reach=reach)).step("cholesky")
        iterate = iterate.at(predictor_of(fitted))
    # Each step squares the error. So after one this short, the next is the last that is needed.
    tolerance = ACCURACY[iterate.problem.dtype] ** (1 / 4)
    first_look, look_every = (GPU_FIRST_LOOK, GPU_LOOK_EVERY) if iterate.problem.on_gpu else (2, 1)
    previous, running = None, torch.ones_like(positions, dtype=torch.bool)
    for step in range(1, MAX_PLAIN_STEPS + 1):
        fitted, change = iterate.step("cholesky", previous)
        predictor = predictor_of(fitted)
        if previous:
            predictor = choose(running, predictor, iterate.predictor)  # the others stand still
            running &= change > tolerance
        if step == MAX_PLAIN_STEPS or (step >= first_look and (step - first_look) % look_every == 0):
            left = running.nonzero()[:, 0] if step < MAX_PLAIN_STEPS else positions[:0]
            if 2 * len(left) <= len(positions):  # dropping fewer is not worth a copy of the rest
                certified = predictor.level[:, 0, 1].isfinite()
                yield positions, predictor, ~running & certified & separation.is_beyond_doubt(iterate)
                if not len(left):
                    return
                iterate, predictor = iterate.select(left), select(predictor, left)
                positions, running = positions[left], running[left]
        previous, iterate = iterate, iterate.at(predictor)


def _safeguarded_steps(iterate: Iterate, positions: Tensor, rank: Tensor) -> Iterator[tuple[Tensor, Predictor, Tensor]]:
    """Take steps that lower the objective. It yields positions, their planes and their outcomes, as they change."""
    tolerance = math.sqrt(ACCURACY[iterate.problem.dtype])
    outcomes = torch.where(separation.has_one_side(iterate), Outcome.ONE_SIDE, Outcome.RUNNING)
    change = torch.full_like(outcomes, math.inf, dtype=torch.float64)
    for step in range(MAX_STEPS):
        if len(left := (outcomes == Outcome.RUNNING).nonzero()[:, 0]) < len(positions):
            yield positions, iterate.predictor, outcomes
            if not len(left):
                return
            iterate, positions, rank, change = iterate.select(left), positions[left], rank[left], change[left]
        fitted, _ = iterate.step("auto")
        ahead, before = iterate.at(predictor_of(fitted)), change
        absolute, change = _changes(iterate, ahead)
        change.masked_fill_(fitted.rank[:, 0] < rank, math.inf)  # a lost direction says nothing of the way along it
        arrived = (change <= tolerance) | ((change <= STALL) & (change >= before))
        iterate, share = line_search.search(iterate, ahead, arrived | (absolute <= iterate.loss.SAFE_CHANGE))
        if isinstance(loss := iterate.loss, Huber):
            reach = (loss.reach * share[:, None, None] * REACH_GROWTH).clamp(min=1.0)
            iterate = iterate._replace(loss=replace(loss, reach=reach))
        due = step >= 2 * TEST_EVERY and step % TEST_EVERY == 0
        outcomes = torch.where(arrived, Outcome.CONVERGED, Outcome.RUNNING)
        outcomes.masked_fill_(separation.is_separable(iterate, rank, arrived | due), Outcome.SEPARABLE)
    yield positions, iterate.predictor, outcomes


def _changes(old: Iterate, new: Iterate) -> tuple[Tensor, Tensor]:
    """Each (b,): the largest `Loss.change` of a row, and the same as a share of the margin where that exceeds 1."""
    absolute, relative = [], []
    for run, after in zip(old.by_run(), new.by_run(), strict=True):
        changes = run.loss.changes(after.scores, run.scores, run.problem.y)
        absolute.append(run.of_used(changes, 0.0).amax((1, 2)))
        relative.append(run.of_used(changes.div_(run.margins().abs_().clamp_(min=1.0)), 0.0).amax((1, 2)))
    return largest(absolute), largest(relative)


def _put(results: Iterable[Tensor], positions: Tensor, values: Iterable[Tensor]) -> None:
    for result, some in zip(results, values, strict=True):
        result[positions] = some
