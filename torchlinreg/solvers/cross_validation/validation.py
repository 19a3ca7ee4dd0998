"""Choose each target's ridge by its cross-validated error, and fit all rows with it.

The errors come from the Gram matrix, and for the problems that this cannot certify, from the SVD.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ...problem import Omit, Problem
from ...problem.penalty import Penalty
from ...problem.solution import Solution
from ...problem.tolerances import RANGE
from ...problem.weights import rescaled, scale_of, scaled_ridge
from ...runtime.progress import Report
from ..closed_form import ladder, regrouping
from ..closed_form.ridges import complete
from . import by_gram, by_svd, wide
from .folds import Fold, flattened

# With fewer targets the final fit is too quick to be worth taking from the decomposition.
MIN_SHARED_TARGETS = 64
# Plain torch sums a problem's moments in runs of rows. Chunks of problems leave room for runs this long.
MIN_RUN_ROWS = 64

Folds = Sequence[Fold] | None  # None stands for leave-one-out


class Errors(NamedTuple):
    mean: Tensor  # (b, A, K): the weighted mean squared error over all held-out rows
    finite: bool  # a promise that they all are
    fit: by_gram.Fit | None = None  # only for a single problem


def solve(
    problem: Problem, ridges: Tensor, folds: Folds, per_target: bool, nan_policy: str, report: Report
) -> tuple[Solution, Tensor, Tensor]:
    """The fit of all rows, the ridges chosen for it (B, K), and the mean errors (B, A, K).

    All are NaN for a target that has no finite error. `report` gets the rows just held out, times their targets.
    """
    errors, finite, fit = _arrange(problem, ridges, folds, report)
    errors = errors.reshape(*problem.batch, len(ridges), problem.targets)
    scores = errors if per_target else errors.nanmean(-1, keepdim=True)
    best = (scores if finite else scores.nan_to_num(math.inf, math.inf)).argmin(-2, keepdim=True)
    problem = replace(problem, penalty=Penalty(chosen := ridges.take(best)))
    chosen = chosen.squeeze(-2).expand(*problem.batch, problem.targets)
    # An error message names a bad value by its place among all targets, so such data goes to the ladder whole.
    if fit and finite and problem.targets >= MIN_SHARED_TARGETS:
        solution = fit(best.flatten().expand(problem.targets)).reshaped(*problem.batch)
        solution = complete(solution, problem, lambda rest: ladder.solve(rest, "auto", "propagate"))
    else:
        solution = ladder.solve(problem, "auto", nan_policy)
    if not finite and (blank := ~errors.isfinite().any(-2)).any():
        solution, chosen = solution.filled(blank, math.nan), chosen.masked_fill(blank, math.nan)
    return solution, chosen, errors


def _arrange(problem: Problem, ridges: Tensor, folds: Folds, report: Report) -> Errors:
    """Targets with gaps become problems, and problems that share a design become its targets."""
    if not (problem.count and problem.targets):
        return Errors(ridges.new_empty(*problem.batch, len(ridges), problem.targets), True)
    if problem.omit is Omit.IN_X_OR_Y and problem.targets > 1:
        return _by_gaps(problem, ridges, folds, report)
    if shared := regrouping.shared_axes(problem):
        joined = regrouping.join_targets(problem, shared)
        errors, finite, _ = _arrange(joined, ridges, folds, report)
        errors = errors.reshape(*joined.batch, len(ridges), joined.targets)
        return Errors(regrouping.split_targets(errors, problem, shared, -1), finite)
    return _by_gram_or_svd(problem, ridges, folds, report)


def _by_gaps(problem: Problem, ridges: Tensor, folds: Folds, report: Report) -> Errors:
    """Under nan_policy="omit", a target that holds a NaN has rows of its own."""
    whole = replace(problem, omit=Omit.IN_X)
    gaps = problem.y.isnan().any(-2).expand(*problem.batch, -1).flatten().nonzero()[:, 0]
    if not len(gaps):
        return _arrange(whole, ridges, folds, report)
    errors = ridges.new_empty(problem.count * problem.targets, len(ridges))
    if len(gaps) < len(errors):
        if problem.y.numel() <= problem.work_space:  # a NaN would send its whole problem to the SVD
            whole.y = problem.y.nan_to_num(0.0, math.inf, -math.inf)
        errors = _arrange(whole, ridges, folds, report).mean.mT.reshape(errors.shape)
        report = _ignore
    errors[gaps] = _by_gram_or_svd(problem.target_by_target().select(gaps), ridges, folds, report).mean[..., 0]
    return Errors(errors.reshape(*problem.batch, problem.targets, len(ridges)).mT, False)


def _ignore(done: int) -> None:
    pass


def _by_gram_or_svd(problem: Problem, ridges: Tensor, folds: Folds, report: Report) -> Errors:
    rows, features, columns = problem.rows, problem.features, problem.features + problem.targets
    with_copies = 2 * (rows + features) * (min(features, max(rows, 128)) + problem.targets + len(ridges))
    numbers_each = with_copies
    if features and not _has_square_basis(problem):
        at_once = min(len(folds or [None]), by_gram.MAX_FOLDS_AT_ONCE)
        is_view = len(problem.batch) <= 1 and problem.index is None and not problem.omit
        is_view &= not (folds and isinstance(folds[0], Tensor))
        of_rows = min(rows, MIN_RUN_ROWS) * columns + rows * problem.is_weighted if is_view else rows * columns
        numbers_each = max(at_once * by_gram.numbers_of_fold(problem, ridges), of_rows)
    errors = _in_chunks(problem, numbers_each, ridges, partial(_by_gram, ridges=ridges, folds=folds, report=report))
    if errors.finite:
        return errors
    pending = (~errors.mean.isfinite()).flatten(1).any(1).nonzero()[:, 0]
    finite = True
    for positions, scaled, own in _by_scale(problem, pending, ridges):
        rest = scaled if len(positions) == problem.count else scaled.select(positions)
        found = _in_chunks(rest, with_copies, own, partial(_by_svd, ridges=own, folds=folds))
        errors.mean[positions], finite = found.mean, finite and found.finite
    return Errors(errors.mean, finite)


def _by_scale(problem: Problem, positions: Tensor, ridges: Tensor) -> list[tuple[Tensor, Problem, Tensor]]:
    """The positions whose weights need the same scale, with the batch and the ridges in that scale."""
    if (scale := scale_of(problem)) is None:
        return [(positions, problem, ridges)]
    scaled, own = rescaled(problem, scale), problem.take(scale).flatten().expand(problem.count)[positions]
    return [(positions[own == value], scaled, scaled_ridge(ridges, value)) for value in own.unique()]


def _in_chunks(
    problem: Problem, numbers_each: int, ridges: Tensor, summed: Callable[[Problem], tuple[Tensor, by_gram.Fit | None]]
) -> Errors:
    """`summed` gets flattened problems, as many as fit into the work space, and returns the sums of their errors."""
    mean, fit = ridges.new_empty(problem.count, len(ridges), problem.targets), None
    for place, part in problem.chunks(numbers_each):
        part = flattened(part)
        total, fit = summed(part)
        if (weights := part.weights) is None:
            mean[place] = total / part.rows
        else:
            weight = weights.sum(1, True)  # under a faint one the errors may have underflowed
            mean[place] = (total / weight).where(((weights != 0).sum(1, True) > 1) & (weight > 1 / RANGE), math.nan)
    return Errors(mean, math.isfinite(mean.sum()), fit if problem.count == 1 else None)


def _has_square_basis(problem: Problem) -> bool:
    """Whether the left singular vectors and the constant span all targets, as `wide` needs."""
    return problem.rows - problem.intercept <= problem.features


def _by_gram(problem: Problem, ridges: Tensor, folds: Folds, report: Report) -> tuple[Tensor, by_gram.Fit | None]:
    def progress(rows: int) -> None:
        report(problem.count * rows * problem.targets)

    if not problem.features:
        total = by_svd.summed_errors(problem, ridges, folds, 0.0)
    elif _has_square_basis(problem):
        total = wide.by_gram(problem, ridges, folds)
    elif folds:
        return by_gram.k_fold(problem, ridges, folds, progress)
    else:
        return by_gram.leave_one_out(problem, ridges, progress)
    progress(problem.rows)
    return total, None


def _by_svd(problem: Problem, ridges: Tensor, folds: Folds) -> tuple[Tensor, None]:
    noise = 0.0
    if problem.features > problem.rows and problem.rows * problem.features > problem.work_space:
        problem, noise = wide.with_square_design(problem)
    if _has_square_basis(problem) and not folds:
        return wide.by_svd(problem, ridges, noise), None
    return by_svd.summed_errors(problem, ridges, folds, noise), None
