"""The weighted means and norms of the columns of [X y], without a copy of the rows or any product of two columns."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from ...problem import Omit, Problem, formulas, spans
from ...problem.statistics import column_norms

# On the CPU a run of rows takes this share of the work space (1 MB), so that it stays in the cache between operations.
CACHED_SHARE = 16
# But it has at least this many rows, or adding its sums to the others would cost as much as making them.
MIN_RUN_ROWS = 8


class Columns(NamedTuple):
    """Without an intercept nothing is centred, and the means are 0. All tensors are float64."""

    origin: Tensor  # (b, D + K), the mean, rounded
    drift: Tensor  # (b, D + K), the mean less the origin
    norms: Tensor  # (b, D + K), about the mean
    weight: Tensor  # (b, 1), the sum of the weights

    @staticmethod
    def of(problem: Problem) -> "Columns":
        """One pass, for a result of `with_plain_weights`. The norms are wrong if their squares leave float64's range.

        The sums are taken about the heaviest row. That makes a constant column exactly 0, and keeps the squares from
        cancelling by more than the number of rows.
        """
        X, y, weights = problem.X, problem.y, problem.weights
        anchor = X.new_zeros(problem.count, 1, problem.features + problem.targets, dtype=torch.float64)
        row = 0 if weights is None else weights[..., 0].argmax(1)
        each = slice(None) if weights is None else torch.arange(problem.count, device=X.device)
        for place, data in zip(anchor[:, 0].tensor_split([problem.features], 1), (X, y), strict=True):
            if problem.intercept:
                place.copy_(data.expand(problem.count, -1, -1)[each, row])
        weight = anchor.new_full((problem.count, 1), problem.rows) if weights is None else weights.sum(1)
        sums, squares = torch.zeros_like(anchor), torch.zeros_like(anchor)
        for data, roots in _runs(problem, anchor):
            sums += (data * roots if problem.is_weighted else data).sum(1, keepdim=True)
            squares += data.square_().sum(1, keepdim=True)
        anchor, sums, squares = anchor[:, 0], sums[:, 0], squares[:, 0]
        if not problem.intercept:  # the drift is still NaN for bad data, and without any rows
            return Columns(anchor, sums * 0 / weight, squares.sqrt_(), weight)
        shift = sums / weight
        origin = anchor + shift
        return Columns(origin, anchor - origin + shift, squares.sub_(sums * shift).clamp_(min=0).sqrt_(), weight)

    def with_careful_norms(self, problem: Problem) -> "Columns":
        """A second pass, for norms of any size."""
        runs = _runs(problem, self.origin[:, None])
        norms = (column_norms(data.sub_(roots * self.drift[:, None])) for data, roots in runs)
        return self._replace(norms=reduce(torch.hypot, norms))

    def made_finite(self) -> "Columns":
        """With harmless numbers for the problems and targets that have no answer."""
        origin, drift, norms, weight = (part.nan_to_num(0.0, 0.0, 0.0) for part in self)
        return Columns(origin, drift, norms, weight.clamp(min=1))

    def floors(self, problem: Problem) -> Tensor:
        """(b, D), as in the rank rule: each column of X was rounded against hypot(its norm, its floor)."""
        pairs = self.weight - 1
        if problem.weights is not None:
            pairs = (self.weight - problem.weights.square().sum(1) / self.weight).clamp(min=0)
        mean, norms = self.origin[:, : problem.features], self.norms[:, : problem.features]
        return formulas.rounding_size(mean, norms / self.weight.sqrt()) * pairs.sqrt()


def with_plain_weights(problem: Problem) -> tuple[Problem, Tensor, Tensor]:
    """The problems meant as a flat batch on the device that computes, with float64 weights of at most 1, or none.

    A row that `omit` drops has the weight 0. Also returns the rows used (b,), and the roots (b, 1 or D) of the ridges
    that go with those weights. The problem keeps the caller's penalty.
    """
    with torch.device("cpu"):  # for the position of a single problem, whatever the default
        flat = replace(problem, weights=None).evened()
    flat.X, flat.y = flat.X.to(problem.device), flat.y.to(problem.device)
    roots = problem.ridges()[:, None].sqrt()
    if problem.penalty.weights is not None:
        roots = roots * problem.take(problem.penalty.weights)[..., 0].sqrt()
    if not problem.is_weighted:
        return flat, torch.full((problem.count,), problem.rows, device=problem.device), roots
    flat.weights = None if problem.weights is None else problem.take(problem.weights)
    runs = [part.fetch()[2] for part in flat.row_chunks()]
    weights = torch.cat([run for run in runs if run is not None], 1)
    rows, largest = weights.count_nonzero((1, 2)), weights.amax(1)
    largest = largest.where(largest != 0, 1.0)
    return replace(flat, weights=weights.div_(largest[..., None]), omit=Omit.NOWHERE), rows, roots / largest.sqrt()


def _runs(problem: Problem, origin: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Runs of the rows less `origin`, times the roots of their weights, and those roots (b, n, 1)."""
    room = problem.work_space // (1 if problem.on_gpu else CACHED_SHARE)
    for rows in spans(problem.rows, origin.numel(), max(room, MIN_RUN_ROWS * origin.numel())):
        data, weights = problem.row_range(rows).load()
        data -= origin
        roots = weights.sqrt() if problem.is_weighted else weights
        yield data.mul_(roots) if problem.is_weighted else data, roots
