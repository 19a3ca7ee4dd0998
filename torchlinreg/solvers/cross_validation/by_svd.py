"""The held-out errors of what a Gram matrix cannot certify, from the SVD of each training set's QR factor."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

import torch
from torch import Tensor

from ... import kernels
from ...kernels.portable.held_out import leverage_complements
from ...problem import Problem, spans
from ...problem.ridge_path import MIN_COMPLEMENT, LeaveOneOut, RidgePath
from ...problem.solution import UNSETTLED
from ...problem.statistics import column_norms
from ...problem.tolerances import RANGE
from ...problem.triangle import Triangle
from .. import triangles
from ..closed_form import orthogonal
from ..closed_form.orthogonal import Evened, evened_rows
from . import spectrum
from .folds import Fold, Unions, add_errors, kept_if_small, parts

# QR takes this many targets along. More would leave the cache, and fewer would repeat the SVDs too often.
TARGETS_AT_ONCE = 1024
# The SVD rounds relative to the largest column. Past this ratio of norms, each ridge gets a QR factor of its own.
MAX_NORM_RATIO = 1e8


def summed_errors(problem: Problem, ridges: Tensor, folds: Sequence[Fold] | None, noise: float) -> Tensor:
    """The weighted sums (b, A, K) of the squared held-out errors of flattened problems.

    Singular values up to `noise` count as 0.
    """
    runs = map(problem.some_targets, spans(problem.targets, 1, TARGETS_AT_ONCE))
    return torch.cat([_k_fold(run, ridges, folds, noise) if folds else _one_out(run, ridges, noise) for run in runs], 2)


def _k_fold(problem: Problem, ridges: Tensor, folds: Sequence[Fold], noise: float) -> Tensor:
    def merged(some: Sequence[Triangle]) -> Triangle:
        return triangles.merged(some, problem.features)

    def of_fold(i: int, prepare: Callable[[Problem], Problem] = lambda part: part) -> Triangle:
        runs = map(prepare, parts(problem, folds[i]))
        return reduce(lambda *pair: merged(pair), map(triangles.shortest, runs))

    def evened_without(i: int) -> Triangle:
        return reduce(lambda *pair: merged(pair), (even_triangle(j) for j in range(len(folds)) if j != i))

    triangle, even_triangle = (
        kept_if_small(find, problem, len(folds), min(problem.features, problem.rows))
        for find in (of_fold, partial(of_fold, prepare=Problem.evened))
    )
    total = ridges.new_zeros(problem.count, len(ridges), problem.targets)
    for i, others in enumerate(Unions(problem, len(folds), triangle, merged).complements()):
        evened = evened_rows(problem, partial(evened_without, i))
        for own, path in _paths(merged(others), problem, ridges, noise, evened):
            add_errors(total[:, own], problem, folds[i], path, lambda rows: None)
    return total


def _one_out(problem: Problem, ridges: Tensor, noise: float) -> Tensor:
    rows = triangles.shortest(problem)
    paths = _paths(rows, problem, ridges, noise, evened_rows(problem))
    return torch.cat([_by_leverages(problem, ridges[own], path, rows.weight, noise) for own, path in paths], 1)


def _by_leverages(problem: Problem, ridges: Tensor, path: RidgePath, weight: Tensor, noise: float) -> Tensor:
    """Leave-one-out from the fit of all rows. A row whose leverage is too close to 1 gets a fit without it."""
    backend, least = kernels.backend_for(problem), ridges.new_full((problem.count, len(ridges)), MIN_COMPLEMENT)
    one_out = LeaveOneOut(problem.intercept / weight[:, None], least)
    total = backend.held_out_errors(problem, path, one_out)
    if total.isfinite().all():
        return total
    runs = spans(problem.rows, problem.count * (problem.features + len(ridges)), problem.work_space)
    leverages = (leverage_complements(problem.row_range(run), path, one_out) for run in runs)
    pending = torch.cat([(complement < MIN_COMPLEMENT).any(1) for complement in leverages], 1)
    total = backend.held_out_errors(_only(problem, ~pending), path, one_out._replace(min_complement=least / 2))
    # Leverages add up to at most D + 1, so there are few such rows. Each round takes one from every problem.
    while pending.any():
        held_out = pending & (pending.cumsum(1) == 1)
        others = _only(problem, ~held_out)
        for own, refit in _paths(triangles.shortest(others), problem, ridges, noise, evened_rows(others)):
            total[:, own] += backend.held_out_errors(_only(problem, held_out), refit)
        pending &= ~held_out
    return total


def _only(problem: Problem, rows: Tensor) -> Problem:
    """With all rows absent but those in the mask (b, N)."""
    return replace(problem, weights=rows[..., None] if problem.weights is None else problem.weights * rows[..., None])


def _paths(
    rows: Triangle, problem: Problem, ridges: Tensor, noise: float, evened: Evened | None
) -> Iterator[tuple[slice, RidgePath]]:
    """The fits to the triangle's rows, each with the ridges that it covers. They are NaN where it has no rows."""
    drift = rows.drift.masked_fill(rows.rows[:, None] == 0, torch.nan)
    design, targets = rows.factor.tensor_split([problem.features], 2)
    if not noise and _is_too_graded(design, ridges, problem):
        for a, ridge in enumerate(ridges):
            yield slice(a, a + 1), RidgePath(rows.origin, drift, *_inverse_factor(rows, problem, ridge, evened))
        return
    svd = spectrum.of_factor(rows, problem, ridges, noise, evened)
    cross = (targets.mT @ svd.left.mT).mul_(svd.values)
    yield slice(None), RidgePath(rows.origin, drift, svd.right, svd.filters, cross)


def _is_too_graded(design: Tensor, ridges: Tensor, problem: Problem) -> bool:
    """Whether a column is so small beside another that the SVD would lose it, or that its squares would underflow.

    It is False unless a D x D factor has room.
    """
    count, rows, features = design.shape
    if not design.numel() or (rows < features and count * features**2 > problem.work_space):
        return False
    norms = column_norms(design)
    smallest = norms.where(norms > 0, torch.inf).amin(1).hypot(ridges.min().sqrt())
    graded = (norms.amax(1) > MAX_NORM_RATIO * smallest) & (norms.amax(1) ** 2 < RANGE)
    return bool((graded | (smallest**2 < 1 / RANGE)).any())


def _inverse_factor(
    rows: Triangle, problem: Problem, ridge: Tensor, evened: Evened | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The basis, filters and cross products of one ridge, by QR as in `fit`. In this basis the Gram matrix is I."""
    ridged = orthogonal.penalised(rows, ridge[None], problem.features)
    R, targets = ridged.factor.tensor_split([problem.features], 2)
    basis, rank = orthogonal.pseudo_inverse(
        ridged._replace(factor=R), problem, "auto", kernels.backend_for(problem), evened
    )
    return basis, basis.new_ones(rank.shape).masked_fill_(rank == UNSETTLED, torch.nan)[:, None], targets.mT
