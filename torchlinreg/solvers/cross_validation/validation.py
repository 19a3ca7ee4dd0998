"""The cross-validated error of ridge regression. Each problem climbs only as far as it must:

1. a back end's kernel, with a Cholesky factor for each ridge and fold; or, where there is none or
   it would be slower, one decomposition of each fold's Gram matrix for all ridges and targets;
2. the same decomposition by QR and the SVD, which is what a `careful` table means.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ... import kernels
from ...problem import Omit, Problem
from ...problem.penalty import Penalty
from ...problem.solution import Solution
from ..closed_form import ladder, regrouping
from ..closed_form.ridges import complete
from . import wide_folds
from .held_out import Rows, Table
from .spectrum import HELD_OUT_ACCURACY
from .tall_folds import Folding

# With fewer targets the final fit is too quick to be worth taking from the decomposition.
MIN_SHARED_TARGETS = 64
# Rows are copied into the order of their folds if that takes at most this many work spaces.
MAX_COPIED_CHUNKS = 6

Report = Callable[[int], object]  # gets the number of held-out rows just done, times their targets


class Errors(NamedTuple):
    mean: Tensor  # (b, A, K): the weighted mean squared error over all held-out rows
    finite: bool  # a promise that they all are
    fit: Callable[[Tensor], Solution] | None = None  # of a single problem, from the index of each target's ridge


def solve(
    problem: Problem, ridges: Tensor, folds: Sequence[Rows] | None, per_target: bool, nan_policy: str, report: Report
) -> tuple[Solution, Tensor, Tensor]:
    """The fit of all rows, the ridges chosen for it (B, K), and the mean errors (B, A, K).

    All are NaN for a target that has no finite error.
    """
    errors, finite, fit = _arrange(problem, ridges, folds, report)
    errors = errors.reshape(*problem.batch, len(ridges), problem.targets)
    scores = errors if per_target else errors.nanmean(-1, keepdim=True)
    best = (scores if finite else scores.nan_to_num(math.inf, math.inf)).argmin(-2, keepdim=True)
    problem = replace(problem, penalty=Penalty(chosen := ridges.take(best)))
    chosen = chosen.squeeze(-2).expand(*problem.batch, problem.targets)
    # Faults are named by their place among all the targets, so those that may have one take all along.
    if fit and finite and problem.targets >= MIN_SHARED_TARGETS:
        solution = fit(best.flatten().expand(problem.targets)).reshaped(*problem.batch)
        solution = complete(solution, problem, lambda rest: ladder.solve(rest, "auto", "propagate"))
    else:
        solution = ladder.solve(problem, "auto", nan_policy)
    if not finite and (blank := ~errors.isfinite().any(-2)).any():
        solution = Solution(*(part.contiguous() for part in solution))
        solution.coef[blank] = solution.intercept[blank] = solution.level[blank] = math.nan
        solution.rank[blank], chosen = 0, chosen.masked_fill(blank, math.nan)
    return solution, chosen, errors


def _arrange(problem: Problem, ridges: Tensor, folds: Sequence[Rows] | None, report: Report) -> Errors:
    """Targets with gaps become problems, and problems that share a design its targets."""
    shape = *problem.batch, len(ridges), problem.targets
    if not (problem.count and problem.targets):
        return Errors(ridges.new_empty(shape), True)
    if problem.omit is Omit.IN_X_OR_Y and problem.targets > 1:
        gaps = problem.y.isnan().any(-2).expand(*problem.batch, -1).flatten().nonzero()[:, 0]
        if not len(gaps):
            return _arrange(replace(problem, omit=Omit.IN_X), ridges, folds, report)
        errors = ridges.new_empty(problem.count * problem.targets, len(ridges))
        if len(gaps) < len(errors):
            whole = replace(problem, omit=Omit.IN_X)
            if problem.y.numel() <= problem.work_space:  # a NaN would send its whole problem up the rungs
                whole.y = problem.y.nan_to_num(0.0, math.inf, -math.inf)
            errors = _arrange(whole, ridges, folds, report).mean.mT.reshape(errors.shape)
            report = _ignore
        errors[gaps] = _by_chunks(problem.target_by_target().select(gaps), ridges, folds, report).mean[..., 0]
        return Errors(errors.reshape(*problem.batch, problem.targets, len(ridges)).mT, False)
    if problem.batch and (shared := regrouping.shared_axes(problem)):

        def errors_of(joined: Problem) -> Tensor:
            return _arrange(joined, ridges, folds, report).mean.reshape(*joined.batch, len(ridges), joined.targets)

        return Errors(_as_targets(problem, shared[0], errors_of), False)
    return _by_chunks(problem, ridges, folds, report)


def _ignore(done: int) -> None:
    pass


def _as_targets(problem: Problem, axis: int, errors_of: Callable[[Problem], Tensor]) -> Tensor:
    """Problems along `axis` share their design, so they are its targets."""
    size, weights = problem.batch[axis], problem.weights
    y = problem.y.expand(*problem.batch, -1, -1).movedim(axis, -2).flatten(-2)
    joined = replace(
        problem.with_targets(y),
        X=problem.X.select(axis, 0),
        weights=None if weights is None else weights.select(axis, 0),
        batch=problem.batch[:axis] + problem.batch[axis + 1 :],
    )
    return errors_of(joined).unflatten(-1, (size, problem.targets)).movedim(-2, axis)


def _by_chunks(problem: Problem, ridges: Tensor, folds: Sequence[Rows] | None, report: Report) -> Errors:
    rows, features, targets = problem.rows, problem.features, problem.targets
    numbers_each = 2 * (rows + features) * (min(features, max(rows, 128)) + targets + len(ridges))
    if problem.count == 1 or problem.count * numbers_each <= problem.work_space:
        return _climb(problem, ridges, folds, report)
    errors, finite = ridges.new_empty(problem.count, len(ridges), targets), True
    for place, part in problem.chunks(numbers_each):
        errors[place], own, _ = _climb(part, ridges, folds, report)
        finite &= own
    return Errors(errors, finite)


def _climb(problem: Problem, ridges: Tensor, folds: Sequence[Rows] | None, report: Report) -> Errors:
    if not problem.features:
        return _by_spectrum(problem, ridges, folds, report, careful=True)
    if fused := _by_kernel(problem, ridges, folds):
        errors = Errors(*fused)
        report(problem.count * problem.rows * problem.targets)
    else:
        errors = _by_spectrum(problem, ridges, folds, report, careful=False)
    if errors.finite:
        return errors
    if problem.count == 1:
        return _by_spectrum(problem, ridges, folds, _ignore, careful=True)
    pending = (~errors.mean.isfinite()).flatten(1).any(1).nonzero()[:, 0]
    errors.mean[pending], finite, _ = _by_spectrum(problem.select(pending), ridges, folds, _ignore, careful=True)
    return Errors(errors.mean, finite)


def _by_kernel(problem: Problem, ridges: Tensor, folds: Sequence[Rows] | None) -> tuple[Tensor, bool] | None:
    """It takes folds of consecutive rows. Others become such in a copy, if that is small."""
    edges, indexes = None, [fold for fold in folds or () if isinstance(fold, Tensor)]
    if indexes:
        numbers = problem.count * problem.rows * (problem.features + problem.targets)
        if problem.on_gpu or numbers > MAX_COPIED_CHUNKS * problem.work_space:
            return None
        edges, order = [0, *accumulate(map(len, indexes))], torch.cat(indexes)
        X, y = (problem.take(t).index_select(1, order) for t in (problem.X, problem.y))
        weights = None if problem.weights is None else problem.take(problem.weights).index_select(1, order)
        problem = replace(problem, X=X, y=y, weights=weights, batch=(problem.count,), index=None)
    elif folds:
        edges = [0, *(fold.stop for fold in folds if isinstance(fold, slice))]
    return kernels.backend_for(problem).fused_validation(problem, ridges, edges, HELD_OUT_ACCURACY[problem.dtype])


def _by_spectrum(
    problem: Problem, ridges: Tensor, folds: Sequence[Rows] | None, report: Report, careful: bool
) -> Errors:
    table = Table(problem, ridges, careful)
    if careful and problem.features > problem.rows and problem.rows * problem.features > problem.work_space:
        table.rotate()
    design, folding = table.design, Folding(table, folds)

    def done(rows: int) -> None:
        report(problem.count * rows * problem.targets)

    def fit(best: Tensor) -> Solution:
        return table.solution(problem, folding.trained, best)

    if design.rows - design.intercept <= design.features and not (careful and folds):
        total = wide_folds.summed_errors(table, folds)
        done(design.rows)
    else:
        total = folding.summed_errors(done)
    if (weights := design.weights) is None:
        mean = total / design.rows
    else:
        mean = (total / weights.sum(1, True)).where((weights != 0).sum(1, True) > 1, math.nan)
    has_fit = problem.count == 1 and problem.features and not problem.is_wide
    return Errors(mean, math.isfinite(mean.sum()), fit if has_fit else None)
