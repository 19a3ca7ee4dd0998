"""The rows that a fold holds out, and the statistics of the rows that it leaves for training."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import TypeVar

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
    numbers = folds * problem.count * lines * (problem.features + problem.targets)
    return cache(statistic) if numbers <= MAX_KEPT_WORK_SPACES * problem.work_space else statistic


def joined(
    indices: Sequence[int], statistic: Callable[[int], Statistic], join: Callable[[list[Statistic]], Statistic]
) -> Statistic:
    """Several statistics as one, joined in a tree so that few are alive at a time."""
    if len(indices) <= 3:  # joining a few at once is quicker than in pairs
        return join([statistic(index) for index in indices])
    half = len(indices) // 2
    return join([joined(indices[:half], statistic, join), joined(indices[half:], statistic, join)])


def complements(
    count: int, statistic: Callable[[int], Statistic], join: Callable[[list[Statistic]], Statistic]
) -> Iterator[list[Statistic]]:
    """For each of `count` statistics in turn, a few that together cover all the others.

    Each half of a range is visited with the other half added to those. So nothing is subtracted,
    which would cancel, and the joins number count * log(count).
    """

    def visit(own: range, outside: list[Statistic]) -> Iterator[list[Statistic]]:
        if len(own) == 1:
            yield outside
            return
        outside = [join(outside)] if len(outside) > 2 else outside
        left, right = own[: len(own) // 2], own[len(own) // 2 :]
        for half, other in (left, right), (right, left):
            yield from visit(
                half, [*outside, statistic(other[0]) if len(other) == 1 else joined(other, statistic, join)]
            )

    return visit(range(count), [])
