"""Some problems with their current planes, and the regression that is Newton's step from there."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import kernels
from ...problem import Problem
from ...problem.loss import Loss
from ...problem.penalty import Penalty
from ...problem.solution import Predictor, Solution
from .. import penalised, runs


class Run(NamedTuple):
    """Some rows, in the form that `runs.gather` gives."""

    problem: Problem
    loss: Loss
    scores: Tensor  # (b, n, 1)

    def of_used(self, values: Tensor, otherwise: float) -> Tensor:
        weights = self.problem.weights
        return values if weights is None else values.where(weights != 0, otherwise)

    def margins(self) -> Tensor:
        return self.loss.margins(self.scores, self.problem.y)


class Iterate(NamedTuple):
    """The problems are gathered, unless one has several runs of rows. The loss has a flat batch."""

    problem: Problem
    loss: Loss
    predictor: Predictor  # centred as its regression was, among the rows that matter: an outlier would move the mean
    scores: Tensor | None  # (b, N, 1), if the problems are gathered

    @staticmethod
    def of(problem: Problem, loss: Loss, predictor: Predictor) -> "Iterate":
        loss = loss.map(problem.take)
        if not runs.is_one_run(problem):
            return Iterate(problem, loss, predictor, None)
        problem = runs.gather(problem, loss.encode)
        return Iterate(problem, loss, predictor, runs.predict(problem, predictor))

    def at(self, predictor: Predictor) -> "Iterate":
        scores = None if self.scores is None else runs.predict(self.problem, predictor)
        return self._replace(predictor=predictor, scores=scores)

    def penalty(self) -> Penalty:
        """With a flat batch."""
        return self.problem.penalty.map(self.problem.take)

    def within_bounds(self, predictor: Predictor) -> "Iterate":
        return self.at(predictor._replace(coef=self.penalty().clamp(predictor.coef.mT).mT))

    def select(self, positions: Tensor) -> "Iterate":
        """`positions` ascend, and there is at least one."""
        if self.scores is None or len(positions) == self.problem.count:
            return self
        problem = runs.select(self.problem, positions)
        loss = self.loss.map(lambda t: t if len(t) == 1 else t.index_select(0, positions))
        return Iterate(problem, loss, select(self.predictor, positions), self.scores.index_select(0, positions))

    def by_run(self) -> Iterator[Run]:
        if self.scores is not None:
            yield Run(self.problem, self.loss, self.scores)
            return
        stop = 0
        for part in runs.split(self.problem):
            run, rows = runs.gather(part, self.loss.encode), slice(stop, stop := stop + part.rows)
            yield Run(run, _of_rows(self.loss, rows), runs.predict(run, self.predictor))

    def step(self, solver: str, previous: "Iterate | None" = None) -> tuple[Solution, Tensor]:
        """Newton's next plane, and the largest `Loss.change` (b,) since `previous`."""
        backend, in_runs = kernels.backend_for(self.problem), self.scores is None
        changes: list[Tensor] = []

        def regressions() -> Iterator[Problem]:
            for run, loss, scores in self.by_run():
                before = previous and (runs.predict(run, previous.predictor) if in_runs else previous.scores)
                y, weights, change = backend.reweight(loss, scores, before, run.y, run.weights)
                changes.append(change)
                yield replace(run, y=y, weights=weights)

        return regress(self.problem, regressions, solver, self.predictor.coef), largest(changes)

    def largest_margin(self) -> Tensor:
        """(b,), of the rows that are used."""
        return largest(run.of_used(run.margins(), -math.inf).amax((1, 2)) for run in self.by_run())


def regress(
    problem: Problem, rows: Callable[[], Iterable[Problem]], solver: str, start: Tensor | None = None
) -> Solution:
    """`runs.fit` for any penalty."""
    if problem.penalty.is_plain:
        return runs.fit(problem, rows, solver)
    whole, *others = parts = list(rows())
    if others:
        y, weights = (torch.cat([getattr(part, name) for part in parts], 1) for name in ("y", "weights"))
        whole = replace(whole, X=problem.only(problem.X), y=y, weights=weights, rows=problem.rows)
    return penalised.solve(whole, start=start)


def _of_rows(loss: Loss, rows: slice) -> Loss:
    return loss.map(lambda t: t if t.shape[1] == 1 else t[:, rows])


def largest(by_run: Iterable[Tensor]) -> Tensor:
    return reduce(torch.maximum, by_run)


def predictor_of(fitted: Solution) -> Predictor:
    return Predictor(fitted.coef.double(), fitted.centre.double(), fitted.level.double())


def select(predictor: Predictor, which: slice | Tensor) -> Predictor:
    return Predictor(*(part[which] for part in predictor))


def between(old: Predictor, new: Predictor, share: Tensor) -> Predictor:
    """The planes that lie this `share` (b,) of the way from `old` to `new`, at the new centre."""
    level, share = old.level + pad(((new.centre - old.centre) * old.coef).sum(2, True), (1, 0)), share[:, None, None]
    return Predictor(old.coef.lerp(new.coef, share), new.centre, level.lerp(new.level, share))


def choose(condition: Tensor, yes: Predictor, no: Predictor) -> Predictor:
    return Predictor(*(mine.where(condition[:, None, None], other) for mine, other in zip(yes, no, strict=True)))


def put(results: Iterable[Tensor], positions: Tensor, values: Iterable[Tensor]) -> None:
    for result, some in zip(results, values, strict=True):
        result[positions] = some
