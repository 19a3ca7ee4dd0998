"""The rows that a fold holds out, and the statistics of the rows that it leaves for training."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Generic, TypeVar

import torch
from torch import Tensor

from ... import kernels
from ...problem import Omit, Problem, spans
from ...problem.penalty import NO_PENALTY
from ...problem.ridge_path import RidgePath

Fold = slice | Tensor  # consecutive rows, or the positions of any rows
Progress = Callable[[int], object]  # gets the number of rows of each problem that have just been held out
Statistic = TypeVar("Statistic")

# The folds' statistics are kept if they take at most this many work spaces. Otherwise they are computed again.
MAX_KEPT_WORK_SPACES = 6


def flattened(problem: Problem) -> Problem:
    """The same problems with one batch dimension and no penalty, and with a weight of 0 for each absent row."""
    X, y = (problem.only(t) for t in (problem.X, problem.y)) if problem.count == 1 else problem.fetch()[:2]
    weights = None
    if problem.is_weighted:
        watched = problem if problem.omit is Omit.IN_X_OR_Y else problem.with_targets(problem.y[..., :0])
        weights = torch.cat([own for part in watched.row_chunks() if (own := part.fetch()[2]) is not None], 1)
    return replace(
        problem, X=X, y=y, weights=weights, penalty=NO_PENALTY, batch=(problem.count,), omit=Omit.NOWHERE, index=None
    )


def parts(problem: Problem, fold: Fold) -> Iterator[Problem]:
    """The fold's rows of flattened problems: as one view, or as copies that each fit into the work space."""
    if isinstance(fold, slice):
        yield problem.row_range(fold)
        return
    for run in spans(len(fold), problem.count * (problem.features + problem.targets), problem.work_space):
        X, y = (t.index_select(1, fold[run].to(t.device)) for t in (problem.X, problem.y))
        weights = None if problem.weights is None else problem.weights.index_select(1, fold[run])
        yield replace(problem, X=X, y=y, weights=weights, rows=X.shape[1])


def add_errors(total: Tensor, problem: Problem, fold: Fold, path: RidgePath, progress: Progress) -> None:
    """Add to `total` (b, A, K) the weighted squared errors with which `path` predicts the fold's rows."""
    for part in parts(problem, fold):
        total += kernels.backend_for(part).held_out_errors(part, path)
        progress(part.rows)


def kept_if_small(
    statistic: Callable[[int], Statistic], problem: Problem, folds: int, lines: int
) -> Callable[[int], Statistic]:
    """`statistic` with a cache, if there is room for `lines` x (D + K) numbers for each fold and problem."""
    return cache(statistic) if _has_room(problem, folds, lines) else statistic


class Unions(Generic[Statistic]):
    """Joins `count` statistics in a tree. Nothing is ever subtracted, which would cancel.

    If there is room it keeps the tree, and the joins are in proportion to the count. Otherwise few are alive at a time.
    """

    def __init__(
        self, problem: Problem, count: int, statistic: Callable[[int], Statistic],
        join: Callable[[list[Statistic]], Statistic],
    ) -> None:  # fmt: skip
        self.count, self.statistic, self.join = count, statistic, join
        self.has_room, self.kept = _has_room(problem, 2 * count, problem.features), dict[range, Statistic]()

    def of(self, own: range) -> Statistic:
        if own in self.kept:
            return self.kept[own]
        if len(own) <= 3:  # joining a few at once is quicker than in pairs
            return self.statistic(own[0]) if len(own) == 1 else self.join([*map(self.statistic, own)])
        found = self.join([*map(self.of, _halves(own))])
        return self.kept.setdefault(own, found) if self.has_room else found

    def complements(self) -> Iterator[list[Statistic]]:
        """For each statistic in turn, a few that together cover all the others."""
        return self._visit(range(self.count), [])

    def _visit(self, own: range, outside: list[Statistic]) -> Iterator[list[Statistic]]:
        if len(own) == 1:
            yield outside
            return
        outside, (left, right) = [self.join(outside)] if len(outside) > 2 else outside, _halves(own)
        for half, other in (left, right), (right, left):
            yield from self._visit(half, [*outside, self.of(other)])


def _halves(own: range) -> tuple[range, range]:
    return own[: len(own) // 2], own[len(own) // 2 :]


def _has_room(problem: Problem, folds: int, lines: int) -> bool:
    numbers = folds * problem.count * lines * (problem.features + problem.targets)
    return numbers <= MAX_KEPT_WORK_SPACES * problem.work_space
