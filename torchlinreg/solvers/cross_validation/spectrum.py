"""One decomposition of a design, which serves all ridges and all targets."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.statistics import column_norms
from ...problem.tolerances import ACCURACY, DOUBLE_CUTOFF, RANGE, RANK_MARGIN, summation_noise
from ...problem.triangle import Triangle
from ..eigen import eigh

# The normal equations serve where the bound on the relative error of held-out predictions is below this.
HELD_OUT_ACCURACY = {torch.float32: 1e-6, torch.float64: 1e-7}


class Spectrum(NamedTuple):
    """The slopes for ridge a are `basis @ (filters[a] * (basis^T Z^T y))`.

    The filters are NaN where they cannot be relied on, as for data whose squares float64 cannot hold.
    """

    basis: Tensor  # (b, D, r), the right singular vectors
    norms: Tensor  # (b, D), of the centred columns
    scales: Tensor  # (b, D), of the columns' rounding
    squares: Tensor  # (b, A, r), of the singular values; 0 where the rank rule cuts a direction
    filters: Tensor  # (b, A, r), 1 / (square + ridge); 0 where it is cut
    doubt: Tensor | None  # (b, A, 1), the share of the allowed error that the Gram matrix has used


def of_products(gram: Tensor, rows: Triangle, ridges: Tensor, problem: Problem) -> Spectrum:
    """From the centred products of the columns. `rows` gives their means and weight."""
    norms = gram.diagonal(0, 1, 2).sqrt()
    scales = norms.hypot(rows.origin * rows.pair_weight.sqrt()[:, None])
    basis, squares, filters, doubt = decompose_gram(gram, scales.square().sum(1), ridges, problem)
    return Spectrum(basis, norms, scales, squares.expand_as(filters), filters, doubt)


def decompose_gram(
    gram: Tensor, scales: Tensor, ridges: Tensor, problem: Problem, skipped: int = 0
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The eigenvectors but the first `skipped`, and their squares (b, 1, r), filters and doubt, as in `Spectrum`.

    scales: (b,), the sum of the squared scales of the columns' rounding.
    """
    squares, vectors = eigh(gram.nan_to_num(0.0, 0.0, 0.0))
    squares = squares[:, None, skipped:].clamp(min=0)
    held = squares + ridges[:, None]
    noise = 4 * summation_noise(max(problem.rows, problem.features) / 64) / HELD_OUT_ACCURACY[problem.dtype]
    least, scales = held[..., :1], scales[:, None, None]
    doubt = squares[..., -1:] * noise / least
    uncut = scales * (problem.cutoff / RANK_MARGIN) ** 2 < least
    sure = (doubt < 1) & uncut & (least > 1 / RANGE) & (held[..., -1:] + scales < RANGE)
    return vectors[..., skipped:], squares, held.reciprocal().where(sure, torch.nan), doubt


def of_factor(rows: Triangle, ridges: Tensor, cutoff: float, noise: float) -> tuple[Spectrum, Tensor]:
    """By the SVD, with the left singular vectors (b, m, r). `rows` has no targets. No value up to `noise` is real."""
    poison = (rows.factor.sum((1, 2)) * 0 + rows.weight * 0)[:, None, None]
    factor = rows.factor.nan_to_num(0.0, 0.0, 0.0)
    norms = column_norms(factor) if factor.numel() else torch.zeros_like(rows.origin)
    # With the largest columns first, the small singular values of a graded matrix keep their digits.
    order = norms.argsort(dim=1, descending=True, stable=True)
    graded = factor.take_along_dim(order[:, None], 2)
    if graded.shape[1] < graded.shape[2]:
        left, values, basis = torch.linalg.svd(graded, full_matrices=False)
        basis = basis.mT
    else:
        Q, R = torch.linalg.qr(graded)
        basis, values, left = torch.linalg.svd(R.mT)
        left = Q @ left.mT
    basis, values = basis.take_along_dim(order.argsort(1)[..., None], 1), values[:, None]

    scales = norms.hypot(rows.origin * rows.pair_weight.sqrt()[:, None])
    rounding, size = (torch.stack([scales * cutoff, norms], 1) @ basis.abs()).tensor_split(2, 1)
    cut = (values.hypot(ridges.sqrt()[:, None]) <= rounding) | (values <= DOUBLE_CUTOFF * size + noise)
    squares = values.square().masked_fill(cut, 0.0) + poison
    held = squares + ridges[:, None]
    filters = held.reciprocal().where((held > 1 / RANGE) & (held < RANGE), torch.nan).masked_fill(cut, 0.0) + poison
    return Spectrum(basis, norms, scales, squares, filters, None), left


def certify(spectrum: Spectrum, ridges: Tensor, problem: Problem) -> Tensor:
    """(b, A): whether the slopes of a tall problem have full rank and keep the promised accuracy.

    They solve the normal equations in the caller's units, so their error is the rounding of the
    products times the squared condition number, and times the ratio of the columns' norms once scaled.
    """
    least, most = (squares + ridges for squares in spectrum.squares.aminmax(dim=2))
    thinnest, thickest = (norm.hypot(ridges.sqrt()) for norm in spectrum.norms.aminmax(dim=1, keepdim=True))
    error = 4 * summation_noise(problem.rows / 64) * (most / least) * (thickest / thinnest)
    full_rank = spectrum.scales.square().sum(1, True) * (problem.cutoff / RANK_MARGIN) ** 2 < least
    return (error <= ACCURACY[problem.dtype]) & full_rank & (least > 1 / RANGE) & (most < RANGE)
