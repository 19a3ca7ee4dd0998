"""The held-out errors of what a Gram matrix cannot certify, from the SVD of each training set's QR factor."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from ... import kernels
from ...kernels.portable.held_out import leverage_complements
from ...problem import Problem, spans
from ...problem.ridge_path import MIN_COMPLEMENT, LeaveOneOut, RidgePath
from ...problem.triangle import Triangle
from .. import triangles
from . import spectrum
from .folds import Fold, add_errors, complements, kept_if_small, parts

# QR takes this many targets along. More would leave the cache, and fewer would repeat the SVDs too often.
TARGETS_AT_ONCE = 1024


def summed_errors(problem: Problem, ridges: Tensor, folds: Sequence[Fold] | None, noise: float) -> Tensor:
    """The weighted sums (b, A, K) of the squared held-out errors of flattened problems.

    Singular values up to `noise` count as 0.
    """
    runs = map(problem.some_targets, spans(problem.targets, 1, TARGETS_AT_ONCE))
    return torch.cat([_k_fold(run, ridges, folds, noise) if folds else _one_out(run, ridges, noise) for run in runs], 2)


def _k_fold(problem: Problem, ridges: Tensor, folds: Sequence[Fold], noise: float) -> Tensor:
    def merged(some: Sequence[Triangle]) -> Triangle:
        return triangles.merged(some, problem.features)

    def of_fold(i: int) -> Triangle:
        return reduce(lambda *pair: merged(pair), map(triangles.shortest, parts(problem, folds[i])))

    triangle = kept_if_small(of_fold, problem, len(folds), min(problem.features, problem.rows))
    total = ridges.new_zeros(problem.count, len(ridges), problem.targets)
    for fold, others in zip(folds, complements(len(folds), triangle, merged), strict=True):
        add_errors(total, problem, fold, _path(merged(others), problem, ridges, noise), lambda rows: None)
    return total


def _one_out(problem: Problem, ridges: Tensor, noise: float) -> Tensor:
    """By the leverages, except for rows whose leverage is so close to 1 that they need a fit without them."""
    backend, rows = kernels.backend_for(problem), triangles.shortest(problem)
    path, least = _path(rows, problem, ridges, noise), ridges.new_full((problem.count, len(ridges)), MIN_COMPLEMENT)
    one_out = LeaveOneOut(problem.intercept / rows.weight[:, None], least)
    total = backend.held_out_errors(problem, path, one_out)
    if total.isfinite().all():
        return total
    runs = map(
        problem.row_range, spans(problem.rows, problem.count * (problem.features + len(ridges)), problem.work_space)
    )
    pending = torch.cat([(leverage_complements(run, path, one_out) < MIN_COMPLEMENT).any(1) for run in runs], 1)
    total = backend.held_out_errors(_only(problem, ~pending), path, one_out._replace(min_complement=least / 2))
    # Leverages add up to at most D + 1, so there are few such rows. Each round takes one from every problem.
    while pending.any():
        held_out = pending & (pending.cumsum(1) == 1)
        path = _path(triangles.shortest(_only(problem, ~held_out)), problem, ridges, noise)
        total += backend.held_out_errors(_only(problem, held_out), path)
        pending &= ~held_out
    return total


def _only(problem: Problem, rows: Tensor) -> Problem:
    """With all rows absent but those in the mask (b, N)."""
    return replace(problem, weights=rows[..., None] if problem.weights is None else problem.weights * rows[..., None])


def _path(rows: Triangle, problem: Problem, ridges: Tensor, noise: float) -> RidgePath:
    svd = spectrum.of_factor(rows, problem.features, ridges, problem.cutoff, noise)
    cross = (rows.factor[..., problem.features :].mT @ svd.left.mT).mul_(svd.values)
    drift = rows.drift.masked_fill(rows.rows[:, None] == 0, torch.nan)  # there is nothing to train on
    return RidgePath(rows.origin, drift, svd.right, svd.filters, cross)
