"""Cross-validation from one decomposition for each fold, which serves all ridges and targets.

Leave-one-out needs only one in all: a row's held-out residual is its ordinary residual over
1 - h, where h is its leverage.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property

import torch
from torch import Tensor

from .held_out import Rows, Summary, Table, Trained, join

# Below this, 1 - h has lost too many digits, and the fit without the row is computed instead.
MIN_SLACK = 1e-5
# The folds' summaries are kept if they hold at most this many work spaces; else they are summed again.
MAX_KEPT_CHUNKS = 6

Done = Callable[[int], object]  # gets the number of rows of each problem that have just been held out


class Folding:
    """A table cut into folds, or whole for leave-one-out."""

    def __init__(self, table: Table, folds: Sequence[Rows] | None) -> None:
        design, self.table, self.one_out = table.design, table, not folds
        self.pieces = pieces = [table.pieces(fold) for fold in folds or [slice(0, design.rows)]]
        self.summarise: Callable[[int], Summary] = lambda fold: table.summarise(pieces[fold])
        side = min(design.features, design.rows) if table.careful else design.features
        kept = len(pieces) * design.count * design.features * (side + table.y.shape[2])
        if kept <= MAX_KEPT_CHUNKS * design.work_space:
            self.summarise = cache(self.summarise)

    @cached_property
    def trained(self) -> Trained:
        """On all rows."""
        return self.table.train(join(self._summaries(range(len(self.pieces)))))

    def summed_errors(self, done: Done) -> Tensor:
        """(b, A, K)."""
        if self.one_out:
            return _leave_one_out(self.table, self.pieces[0], self.trained, done)
        return self._visit(range(len(self.pieces)), [], done)

    def _visit(self, own: range, outside: list[Summary], done: Done) -> Tensor:
        """The errors of the folds `own`, given summaries of all the others.

        Each half of `own` is held out with the other half added to the training rows, so nothing is subtracted.
        """
        if len(own) == 1:
            trained, errors = self.table.train(join(outside)), []
            for rows in self.pieces[own[0]]:
                scores, weights = self.table.scores(rows, trained)
                errors.append(self.table.errors(rows, trained, scores, weights.sqrt()))
                done(scores.shape[1])
            return torch.stack(errors).sum(0)
        outside = [join(outside)] if len(outside) > 2 else outside
        left, right = own[: len(own) // 2], own[len(own) // 2 :]
        first = self._visit(left, outside + self._summaries(right), done)
        return first + self._visit(right, outside + self._summaries(left), done)

    def _summaries(self, folds: range) -> list[Summary]:
        """At most three, since joining a few at once is quicker than one by one."""
        if len(folds) <= 3:
            return [self.summarise(fold) for fold in folds]
        return [join(self._summaries(half)) for half in (folds[: len(folds) // 2], folds[len(folds) // 2 :])]


def _leave_one_out(table: Table, pieces: list[Rows], trained: Trained, done: Done) -> Tensor:
    constant = table.design.intercept / trained.summary.design.weight[:, None, None]
    total, flags = torch.zeros_like(trained.summary.y_mean), []
    for rows in pieces:
        scores, weights = table.scores(rows, trained)
        slack = 1 - weights * (constant + trained.spectrum.filters @ scores.square().mT)
        if (doubt := trained.spectrum.doubt) is None:
            flags.append((slack < MIN_SLACK).any(1))
            gains = (weights.sqrt() / slack).masked_fill_(flags[-1][:, None], 0.0)
        else:
            gains = (weights.sqrt() / slack).masked_fill_(slack < (doubt / (1 + doubt)).clamp(min=MIN_SLACK), math.nan)
        total = total + table.errors(rows, trained, scores, gains)
        done(scores.shape[1])
    # Leverages add up to at most D + 1, so few rows are flagged. Each round takes one of every problem.
    flagged = torch.cat(flags or [total.new_zeros(0, 0, dtype=torch.bool)], 1)
    while flagged.any():
        present, row = flagged.max(1)
        total += _errors_of_row(table, row, table.train(table.summarise(pieces, row.where(present, -1))), present)
        flagged.scatter_(1, row[:, None], False)
    return total


def _errors_of_row(table: Table, row: Tensor, trained: Trained, present: Tensor) -> Tensor:
    rows = row.unique()
    scores, weights = table.scores(rows, trained)
    return table.errors(rows, trained, scores, weights.sqrt() * ((rows == row[:, None]) & present[:, None])[:, None])
