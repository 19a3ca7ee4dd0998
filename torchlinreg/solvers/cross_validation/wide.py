"""The held-out errors of wide problems, from one decomposition for all folds.

Let the columns of U be the left singular vectors of the weighted, centred design. They span all that
is orthogonal to the constant. With M = U diag(1 / (s² + ridge)) U^T, the weighted held-out residuals
of the rows F solve M[F, F] r = (M y)[F]. Nothing cancels, however small the ridge.

All functions take flattened problems, and the errors are weighted sums of squares (b, A, K).
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from ... import kernels
from ...kernels import portable
from ...problem import Problem, spans
from ...problem.ridge_path import LeaveOneOut, RidgePath
from ...problem.tolerances import DOUBLE_CUTOFF, RANGE, summation_noise
from ...problem.triangle import Triangle, triangulate
from ..closed_form.orthogonal import evened_rows
from . import spectrum
from .folds import Fold

# An interpolating fit is the limit of small ridges. This share of the least squared singular value is close enough.
LEAST_RIDGE = 1e-12
# A row with less than this in some singular vectors has only rounding there.
MIN_SHARE = 1e-11
# M[F, F] is close to singular if the other rows have less than this share of the weight.
MIN_TRAINING_SHARE = 0.01
# Past this many rows, runs of columns stop getting shorter: joining their results would cost more than reading them.
MAX_RUN_ROWS = 1024


def by_gram(problem: Problem, ridges: Tensor, folds: Sequence[Fold] | None) -> Tensor:
    """From the Gram matrix of the rows. The errors are NaN where they cannot be certified."""
    backend, weights = kernels.backend_for(problem), _weights(problem)
    gram, mean_squares = weights.new_zeros(*weights.shape, problem.rows), weights.new_zeros(())
    for centred in _centred_columns(problem):
        gram += backend.matmul(centred.factor, centred.factor.mT)
        mean_squares = mean_squares + (centred.origin.square().sum(1) * centred.pair_weight)[:, None]
    diagonal = gram.diagonal(0, 1, 2)
    typical = diagonal.mean(1, True)
    scales = (diagonal.sum(1, True) + mean_squares).where(typical > 1 / RANGE, torch.nan)
    # Absent rows get an ordinary eigenvalue. The constant gets the only negative one, which is skipped.
    diagonal += typical * (weights == 0)
    if problem.intercept:
        constant = (weights * (typical / weights.sum(1, True))).sqrt()
        gram.baddbmm_(constant[..., None], constant[:, None], alpha=-1)
    noise = summation_noise(problem.features / 4)  # a long product in BLAS may add short blocks one by one
    vectors, filters, _ = spectrum.of_gram(gram, ridges, problem, scales, noise, skipped=int(problem.intercept))
    if folds and problem.weights is not None:
        heaviest = torch.stack([weights[:, fold].sum(1) for fold in folds]).amax(0)
        filters = filters.where((heaviest < (1 - MIN_TRAINING_SHARE) * weights.sum(1))[:, None, None], torch.nan)
    return _errors(problem, vectors.mT, filters, folds)


def by_svd(problem: Problem, ridges: Tensor, noise: float) -> Tensor:
    """Leave-one-out, from the SVD. Singular values up to `noise` count as 0."""
    centred, weights = portable.centred_rows(problem.with_targets(problem.y[..., :0]))
    root = weights.sqrt()[..., None]
    complement = torch.eye(problem.rows, dtype=root.dtype, device=root.device)[None]
    if problem.intercept:  # a reflection that takes the constant's direction to the first axis
        mirror = root / centred.weight.sqrt()[:, None, None] + complement[:, :, :1]
        complement = (complement - mirror * (mirror / mirror[:, :1]).mT)[:, :, 1:]
    rows = centred._replace(factor=complement.mT @ centred.factor)
    svd = spectrum.of_factor(rows, problem, ridges, noise, evened_rows(problem))
    U, squares = complement @ svd.left.mT, svd.squares
    # Repeated rows span directions that no ridge shrinks. The other rows' rounding in those must not count.
    cut = (squares == 0).any(1, keepdim=True)
    U = U.masked_fill(cut & ((U * cut).norm(dim=2, keepdim=True) < MIN_SHARE), 0.0)
    least = squares.where(squares > 0, torch.inf).amin(2, keepdim=True).nan_to_num(posinf=1.0)
    return _errors(problem, U, (squares + (LEAST_RIDGE * least).maximum(ridges[:, None])).reciprocal(), None)


def with_square_design(problem: Problem) -> tuple[Problem, float]:
    """A single problem with N columns that have the same products of rows, so that no ridge tells them apart.

    Also the rounding that this leaves in its singular values.
    """
    root = _weights(problem).sqrt()[..., None]
    factor = root.new_zeros(1, 0, problem.rows)
    for centred in _centred_columns(problem):
        columns = (centred.factor / root).where(root != 0, 0.0).mT
        factor = triangulate(torch.cat([factor, columns], 1), problem.rows)
    square = replace(problem, X=factor.mT, y=problem.y.to(factor.device), features=problem.rows, cutoff=DOUBLE_CUTOFF)
    return square, DOUBLE_CUTOFF * (factor * root.mT).norm().item()


def _weights(problem: Problem) -> Tensor:
    if problem.weights is None:
        return torch.ones(problem.count, problem.rows, dtype=torch.float64, device=problem.device)
    return problem.weights[..., 0]


def _centred_columns(problem: Problem) -> Iterator[Triangle]:
    """The weighted, centred design, in runs of its columns."""
    design = problem.with_targets(problem.y[..., :0])
    for run in spans(problem.features, min(problem.rows, MAX_RUN_ROWS), problem.work_space):
        yield portable.centred_rows(replace(design, X=design.X[..., run], features=run.stop - run.start))[0]


def _errors(problem: Problem, U: Tensor, filters: Tensor, folds: Sequence[Fold] | None) -> Tensor:
    """From U (b, N, r) and the filters (b, A, r)."""
    backend, weights, errors = kernels.backend_for(problem), _weights(problem), []
    weighted = (U * weights.sqrt()[..., None]).mT
    for run in spans(problem.targets, problem.count * problem.rows, problem.work_space):
        y = problem.take(problem.y[..., run])
        if problem.intercept:  # U is orthogonal to a constant only up to rounding
            y = y - y.take_along_dim(weights.argmax(1)[:, None, None], 1)
        rotated = backend.matmul(weighted, y if problem.weights is None else y.where(problem.weights != 0, 0.0))
        if folds:
            errors.append(reduce(torch.add, (_of_fold(problem, U[:, fold], filters, rotated) for fold in folds)))
        else:
            errors.append(_of_single_rows(problem, U, filters, rotated))
    return torch.cat(errors, 2)


def _of_fold(problem: Problem, U: Tensor, filters: Tensor, rotated: Tensor) -> Tensor:
    """U has the fold's rows only, and `rotated` (b, r, K) is U^T y for all rows."""
    matmul, errors = kernels.backend_for(problem).matmul, []
    solves_first = rotated.shape[2] > rotated.shape[1]  # with many targets that is the smaller solve
    for ridges in spans(filters.shape[1], U.shape[:2].numel() * max(rotated.shape[1:]), problem.work_space):
        filtered = U[:, None] * filters[:, ridges, None]
        shape = filtered.shape[1:3]
        factor = torch.linalg.cholesky_ex((filtered.flatten(1, 2) @ U.mT).unflatten(1, shape)).L
        filtered = torch.cholesky_solve(filtered, factor) if solves_first else filtered
        right = matmul(filtered.flatten(1, 2), rotated).unflatten(1, shape)
        errors.append((right if solves_first else torch.cholesky_solve(right, factor)).square_().sum(2))
    return torch.cat(errors, 1)


def _of_single_rows(problem: Problem, U: Tensor, filters: Tensor, rotated: Tensor) -> Tensor:
    """Row n's residual is (M y)[n] / M[n, n].

    That is the leave-one-out formula for the design U and targets of 0, if the intercept's share of
    each leverage is 1: the fitted value is then (M y)[n], and the leverage 1 + M[n, n].
    """
    count, rank, targets = rotated.shape
    zeros, present = U.new_zeros(()), None if problem.weights is None else problem.weights != 0
    stand_in = replace(problem, X=U, features=rank, weights=present).with_targets(zeros.expand(*U.shape[:2], targets))
    mean, identity = zeros.expand(count, rank + targets), torch.eye(rank, dtype=U.dtype, device=U.device)
    path = RidgePath(mean, mean, identity.expand(count, -1, -1), filters, rotated.mT)
    one_out = LeaveOneOut(U.new_ones(count, 1), U.new_full(filters.shape[:2], -torch.inf))
    return kernels.backend_for(stand_in).held_out_errors(stand_in, path, one_out)
