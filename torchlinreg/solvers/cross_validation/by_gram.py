"""Ridge regression of tall problems, from one eigendecomposition of each training set's Gram matrix.

Leave-one-out trains only once: a row's held-out residual is its ordinary residual over 1 - h, where
h is its leverage. Results are NaN, or UNSETTLED, where they cannot be certified.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from ... import kernels
from ...problem import Problem, spans
from ...problem.ridge_path import MIN_COMPLEMENT, LeaveOneOut, RidgePath
from ...problem.solution import UNSETTLED, Solution
from ...problem.tolerances import ACCURACY, RANGE
from . import spectrum
from .covariance import Covariance, centred, union
from .folds import Fold, Progress, Unions, add_errors, kept_if_small, parts

# So many folds are trained as one batch. The work on their unions grows with the square of this.
MAX_FOLDS_AT_ONCE = 16

Fit = Callable[[Tensor], Solution]  # `Decomposition.fit` for all rows


class Decomposition:
    """The fits of all ridges and targets to each set of rows, as a batch of S x b problems."""

    def __init__(self, problem: Problem, sets: Covariance, ridges: Tensor) -> None:
        self.problem, self.ridges, self.backend = problem, ridges, kernels.backend_for(problem)
        products, self.squares, shift, drift, self.weight, self.cancelled = (t.flatten(0, 1) for t in sets[:6])
        features = problem.features
        self.gram, self.cross = products.tensor_split([features], 1)
        mean, cancelled = (shift + drift)[:, :features], self.cancelled[:, :features].sum(1, True)
        scales = self.gram.diagonal(0, 1, 2).addcmul(mean * self.weight, mean).sum(1, True)
        scales.masked_fill_(self.weight == 0, torch.nan)  # there is nothing to train on
        basis, filters, self.error = spectrum.of_gram(self.gram, ridges, problem, scales, sets.noise, cancelled)
        self.path = RidgePath(shift, drift, basis, filters, self.backend.matmul(self.cross, basis.mT))

    def fit(self, choice: Tensor) -> Solution:
        """Of a single problem, with ridge number choice[k] for target k."""
        problem, path, features = self.problem, self.path, self.problem.features
        coef = self.backend.matmul(path.filters[:, choice].mul_(path.cross), path.basis)
        mean = path.shift + path.drift
        x_rest, y_rest = (path.shift - mean + path.drift).tensor_split([features], 1)
        offset = y_rest - (coef @ x_rest[..., None])[..., 0]
        rank = torch.where(self._is_accurate(choice) & offset.isfinite(), features, UNSETTLED)
        weights = problem.weights
        rows = rank.new_full((1,), problem.rows) if weights is None else weights.count_nonzero((1, 2))
        return Solution.through(problem, coef, mean, offset, rank, rows)

    def _is_accurate(self, choice: Tensor) -> Tensor:
        """(1, K): whether the slopes keep the promises of `fit`.

        Those are made for columns of equal norm, so the error grows by the ratio of the norms. It also
        grows where centring has cancelled much of a target's squares.
        """
        least, most = (square + self.ridges for square in self.gram.diagonal(0, 1, 2).aminmax(dim=1, keepdim=True))
        growth = 1 + self.cancelled[:, self.problem.features :] / self.squares
        error = (self.error * (most / least).sqrt())[:, choice] * growth.sqrt()
        has_underflowed = self.cross.abs().amax(2) <= 1 / RANGE
        return (error <= ACCURACY[self.problem.dtype]) & (growth >= 1) & ~has_underflowed


def of_all_rows(problem: Problem, ridges: Tensor) -> Decomposition:
    return Decomposition(problem, _covariance(problem, [slice(None)]), ridges)


def leave_one_out(problem: Problem, ridges: Tensor, progress: Progress) -> tuple[Tensor, Fit]:
    """The weighted sums (b, A, K) of the squared held-out errors of flattened problems."""
    whole = of_all_rows(problem, ridges)
    # A leverage h is off by h times the error, which must not show in 1 - h.
    least = (whole.error / (whole.error + spectrum.HELD_OUT_ACCURACY[problem.dtype])).clamp_(min=MIN_COMPLEMENT)
    one_out = LeaveOneOut(problem.intercept / whole.weight, least)
    total = whole.backend.held_out_errors(problem, whole.path, one_out)
    progress(problem.rows)
    return total, whole.fit


def k_fold(problem: Problem, ridges: Tensor, folds: Sequence[Fold], progress: Progress) -> tuple[Tensor, Fit]:
    """The same for these folds, which go in groups that fit into the work space."""
    copied_rows = max(0 if isinstance(fold, slice) else len(fold) for fold in folds)
    numbers_each = max(numbers_of_fold(problem, ridges), copied_rows * (problem.features + problem.targets))
    at_once = min(MAX_FOLDS_AT_ONCE, problem.work_space // (problem.count * numbers_each))
    groups = [folds[run] for run in spans(len(folds), 1, at_once)]
    covariance = kept_if_small(lambda i: _covariance(problem, groups[i]), problem, len(folds), problem.features)
    total = ridges.new_zeros(problem.count, len(ridges), problem.targets)
    unions = Unions(problem, len(groups), covariance, union)
    for i, others in enumerate(unions.complements()):
        group = groups[i]
        training = union([covariance(i), *others], without_each=len(group)) if len(group) > 1 else union(others)
        for fold, path in zip(group, Decomposition(problem, training, ridges).path.split(problem.count), strict=True):
            add_errors(total, problem, fold, path, progress)

    def fit(choice: Tensor) -> Solution:
        return Decomposition(problem, union([unions.of(range(len(groups)))]), ridges).fit(choice)

    return total, fit


def numbers_of_fold(problem: Problem, ridges: Tensor) -> int:
    """About how many numbers the statistics and the fits of one fold of one problem take."""
    return 2 * (problem.features + problem.targets + 1) * (problem.features + len(ridges) + MAX_FOLDS_AT_ONCE)


def _covariance(problem: Problem, folds: Sequence[Fold]) -> Covariance:
    """With a set for each fold. Only a fold that comes alone may have several parts."""
    moments = kernels.backend_for(problem).moments
    if len(folds) > 1:
        return centred([moments(part) for fold in folds for part in parts(problem, fold)], problem.intercept)
    each = (centred([moments(part)], problem.intercept) for part in parts(problem, folds[0]))
    return reduce(lambda *pair: union(pair), each)
