"""Cross-validation of wide problems, from one decomposition for all folds.

Let U hold the left singular vectors of the weighted, centred design, which span all that is
orthogonal to the constant, and M = U diag(1 / (s² + ridge)) U^T. Then the weighted held-out residuals
of the rows F solve M[F, F] r = (M y)[F]. Nothing cancels, however small the ridge.
"""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from ...kernels import portable
from ...problem import spans
from ...problem.tolerances import RANGE
from . import spectrum
from .held_out import Rows, Table

# An interpolating fit is the limit of small ridges. This share of the least squared singular value is close enough.
LEAST_RIDGE = 1e-12
# A row with less than this in some singular vectors has only rounding there.
MIN_SHARE = 1e-11
# M[F, F] is close to singular if the other rows have less than this share of the weight.
MIN_TRAINING_SHARE = 0.01


def summed_errors(table: Table, folds: Sequence[Rows] | None) -> Tensor:
    """(b, A, K). A careful table takes no folds."""
    design = table.design
    weights = table.base.new_ones(design.count, design.rows) if design.weights is None else design.weights[..., 0]
    (U, filters), root = _by_svd(table) if table.careful else _by_gram(table, weights), weights.sqrt()[..., None]
    if folds and design.weights is not None:
        heaviest = torch.stack([weights[:, rows].sum(1) for rows in folds]).amax(0)
        filters = filters.where((heaviest < (1 - MIN_TRAINING_SHARE) * weights.sum(1))[:, None, None], torch.nan)
    gains = None if folds else (filters @ U.square().mT).reciprocal_().masked_fill_(root.mT == 0, 0.0)
    errors = []
    for _, y in table.targets(slice(0, design.rows), design):
        coef = table.multiply((U * root).mT, y)
        if gains is None:
            by_fold = (_errors_of_fold(table, U[:, rows], filters, coef) for rows in folds or ())
            errors.append(reduce(torch.add, by_fold))
        else:
            errors.append(table.held_out_errors(U, y.zero_(), coef, filters, gains))
    return torch.cat(errors, 2)


def _errors_of_fold(table: Table, U: Tensor, filters: Tensor, coef: Tensor) -> Tensor:
    errors, is_many = [], coef.shape[2] > coef.shape[1]  # then the solve comes before the product with the targets
    for ridges in spans(filters.shape[1], U.shape[:2].numel() * max(coef.shape[1:]), table.design.work_space):
        lines = U[:, None] * filters[:, ridges, None]
        factor = torch.linalg.cholesky_ex((lines.flatten(1, 2) @ U.mT).unflatten(1, lines.shape[1:3])).L
        lines = torch.cholesky_solve(lines, factor) if is_many else lines
        right = table.multiply(lines.flatten(1, 2), coef).unflatten(1, lines.shape[1:3])
        errors.append((right if is_many else torch.cholesky_solve(right, factor)).square_().sum(2))
    return torch.cat(errors, 1)


def _by_gram(table: Table, weights: Tensor) -> tuple[Tensor, Tensor]:
    """U (b, N, r) and the filters (b, A, r)."""
    design, gram, means = table.design, weights.new_zeros(*weights.shape, weights.shape[1]), weights.new_zeros(())
    for centred, _ in table.centred_columns():
        gram += table.multiply(centred.factor, centred.factor.mT)
        means = means + centred.origin.square().sum(1) * centred.pair_weight
    # Absent rows get an ordinary eigenvalue, and the constant the one negative one.
    diagonal = gram.diagonal(0, 1, 2)
    typical = diagonal.mean(1, True)
    scales = (diagonal.sum(1) + means).where(typical[:, 0] > 1 / RANGE, torch.nan)
    diagonal += typical * (weights == 0)
    if design.intercept:
        constant = (weights * (typical / weights.sum(1, True))).sqrt()
        gram.baddbmm_(constant[..., None], constant[:, None], alpha=-1)
    U, _, filters, _ = spectrum.decompose_gram(gram, scales, table.ridges, design, int(design.intercept))
    return U, filters


def _by_svd(table: Table) -> tuple[Tensor, Tensor]:
    design = table.design
    centred, weights = portable.centred_rows(design)
    root = weights.sqrt()[..., None]
    complement = torch.eye(design.rows, dtype=root.dtype, device=root.device)[None]
    if design.intercept:  # a reflection that takes the constant's direction to the first axis
        mirror = root / centred.weight.sqrt()[:, None, None] + complement[:, :, :1]
        complement = (complement - mirror * (mirror / mirror[:, :1]).mT)[:, :, 1:]
    rows = centred._replace(factor=complement.mT @ centred.factor)
    decomposed, left = spectrum.of_factor(rows, table.ridges, design.cutoff, table.noise)
    U, squares = complement @ left, decomposed.squares
    # Repeated rows span directions that no ridge shrinks. The other rows' rounding in those must not count.
    cut = (squares == 0).any(1, keepdim=True)
    U = U.masked_fill(cut & ((U * cut).norm(dim=2, keepdim=True) < MIN_SHARE), 0.0)
    least = squares.where(squares > 0, torch.inf).amin(2, keepdim=True).nan_to_num(posinf=1.0)
    return U, (squares + (LEAST_RIDGE * least).maximum(table.ridges[:, None])).reciprocal()
