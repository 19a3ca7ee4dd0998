"""Whole Newton steps, and safeguarded ones for the problems that those do not settle."""

import enum
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.loss import Loss
from ...problem.solution import Predictor
from ...problem.tolerances import ACCURACY, DOUBLE_CUTOFF
from ...problem.weights import rescaled, scale_of
from .. import runs
from . import line_search, one_factor, separation
from .iterate import Iterate, choose, largest, predictor_of, put, select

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
# Two steps hold so many numbers for each row, which is all that a problem takes if its design is shared.
ROW_NUMBERS = 12


class Outcome(enum.IntEnum):
    RUNNING = 0
    CONVERGED = 1
    SEPARABLE = 2
    ONE_SIDE = 3  # one class, or no count above 0


class Result(NamedTuple):
    """Of a flat batch of problems with one target."""

    predictor: Predictor  # in float64; NaN where the data has no answer, which counts as converged
    design_rank: Tensor  # (b,). It is decided once, as Newton's weights must not make the design look collinear.
    outcomes: Tensor  # (b,)

    @staticmethod
    def start(predictor: Predictor, design_rank: Tensor) -> "Result":
        outcomes = torch.where(predictor.level[:, 0, 1].isnan(), Outcome.CONVERGED, Outcome.RUNNING)
        return Result(predictor, design_rank, outcomes)

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """What the steps change."""
        return *self.predictor, self.outcomes

    def clone(self) -> "Result":
        return Result(Predictor(*(part.clone() for part in self.predictor)), self.design_rank, self.outcomes.clone())

    def select(self, positions: Tensor) -> "Result":
        return Result(select(self.predictor, positions), self.design_rank[positions], self.outcomes[positions])


def solve(problem: Problem, loss: Loss, start: Result) -> Result:
    """The planes of least loss. The problems have one target, and `start` need not be within the bounds."""
    result, full_rank = try_plain_steps(problem, loss, start), start.design_rank == problem.features
    pending = result.outcomes == Outcome.RUNNING
    if not pending.any():
        return result
    # Cholesky has certified no step where the weights are extreme.
    problem = rescaled(replace(problem, compensated=False), scale_of(problem))
    guess = choose(result.predictor.level[:, 0, 1].isfinite(), result.predictor, start.predictor)
    for members, group in (full_rank, replace(problem, cutoff=DOUBLE_CUTOFF)), (~full_rank, problem):
        for positions, first in _chunks(group, loss, start.predictor, pending & members):
            # Whole steps may have gone astray, so their result is only a direction in which to search.
            first, last = (first.within_bounds(plane) for plane in (first.predictor, select(guess, positions)))
            iterate = line_search.search(first, last, _changes(first, last)[0] == 0)
            for some, predictor, outcomes in _safeguarded_steps(iterate, positions, start.design_rank[positions]):
                put(result.parts, some, (*predictor, outcomes))
    return result


def try_plain_steps(problem: Problem, loss: Loss, start: Result) -> Result:
    """The first part of `solve`. What it does not settle is still running."""
    result, chosen = start.clone(), (start.outcomes == Outcome.RUNNING) & (start.design_rank == problem.features)
    problem = replace(problem, cutoff=DOUBLE_CUTOFF, compensated=False)  # a step's last digits are no use to the next
    for positions, iterate in _chunks(problem, loss, start.predictor, chosen):
        for some, predictor, converged in _plain_steps(iterate, positions):
            put(result.parts, some, (*predictor, converged.long()))
    return result


def _chunks(problem: Problem, loss: Loss, start: Predictor, chosen: Tensor) -> Iterator[tuple[Tensor, Iterate]]:
    """The problems that are chosen, with their positions."""
    positions = chosen.nonzero()[:, 0]
    if len(positions) < problem.count:
        problem, start = problem.select(positions), select(start, positions)
    is_shared = problem.X.shape[:-2].numel() == 1 and problem.features < one_factor.MIN_FEATURES
    for place, part in runs.chunks(problem, ROW_NUMBERS if is_shared else problem.features + 2):
        yield positions[place], Iterate.of(part, loss, select(start, place))


def _plain_steps(iterate: Iterate, positions: Tensor) -> Iterator[tuple[Tensor, Predictor, Tensor]]:
    """Take whole steps. It yields positions, their planes and whether those are final; later news replaces earlier."""
    if one_factor.suits(iterate):
        iterate, converged = one_factor.steps(iterate)
        yield positions, iterate.predictor, converged
        if not len(left := (~converged).nonzero()[:, 0]):
            return
        iterate, positions = iterate.select(left), positions[left]
    for reach in iterate.loss.first_reaches:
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
        failed = ~fitted.level[:, 0, 1].isfinite()
        ahead, before = iterate.at(choose(failed, iterate.predictor, predictor_of(fitted))), change
        absolute, change = _changes(iterate, ahead)
        if iterate.problem.penalty.is_smooth:  # a lost direction says nothing of the way along it
            failed |= fitted.rank[:, 0] < rank
        change.masked_fill_(failed, math.inf)
        arrived = (change <= tolerance) | ((change <= STALL) & (change >= before))
        iterate = line_search.search(iterate, ahead, arrived | (absolute <= iterate.loss.SAFE_CHANGE))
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
