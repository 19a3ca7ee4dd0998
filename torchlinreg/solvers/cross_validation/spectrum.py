"""The singular values and vectors of a design, which serve all ridges and all targets."""

from typing import NamedTuple

import torch
from torch import Tensor

from ... import kernels
from ...problem import Problem
from ...problem.rank_rule import under_rank_rule
from ...problem.statistics import Elimination, column_norms
from ...problem.tolerances import DOUBLE_CUTOFF, RANGE, RANK_MARGIN, summation_noise
from ...problem.triangle import Triangle
from ..closed_form.orthogonal import Evened, second_opinion
from ..eigen import eigh

# A Gram matrix serves where the bound on the relative error of held-out predictions is below this.
HELD_OUT_ACCURACY = {torch.float32: 1e-6, torch.float64: 1e-7}


class Eigen(NamedTuple):
    """A Gram matrix with each of A ridges added to its diagonal."""

    vectors: Tensor  # (b, r, n), an eigenvector in each line
    filters: Tensor  # (b, A, r), 1 / (eigenvalue + ridge); NaN where that is not certified
    error: Tensor  # (b, A), a bound on the relative error of a solve


class Singular(NamedTuple):
    """The SVD of a design, with each of A ridges."""

    left: Tensor  # (b, r, m), a singular vector in each line
    right: Tensor  # (b, r, D), likewise
    values: Tensor  # (b, 1, r)
    squares: Tensor  # (b, A, r), of the values; 0 where the rank rule cuts a direction
    filters: Tensor  # (b, A, r), 1 / (square + ridge); 0 where it is cut, and NaN where float64 cannot hold it


def of_gram(
    gram: Tensor, ridges: Tensor, problem: Problem, scales: Tensor, noise: float, cancelled: Tensor | float = 0.0,
    skipped: int = 0,
) -> Eigen:  # fmt: skip
    """From the lower triangle of `gram` (b, n, n), without the `skipped` least eigenvalues.

    A ridge is certified if its error is within HELD_OUT_ACCURACY, the rank rule would cut nothing, and
    no square is out of range.

    scales: (b, 1), the sum of the squared scales of the columns' rounding; NaN if the data is not finite.
    noise: the relative rounding of the sums in `gram`.
    cancelled: (b, 1), what was subtracted from its trace after they were rounded.
    """
    values, vectors = eigh(gram.nan_to_num(0.0, 0.0, 0.0))
    ridged = values[:, None, skipped:].clamp(min=0) + ridges[:, None]
    least, largest, eigh_noise = ridged[..., 0], values[:, -1:], 3 * summation_noise(gram.shape[1] / 64)
    error = (largest * (noise + eigh_noise)).add_(cancelled, alpha=noise) / least
    smallest_safe = (scales * (problem.cutoff / RANK_MARGIN) ** 2).clamp_(min=1 / RANGE)
    certified = (
        (error < HELD_OUT_ACCURACY[problem.dtype]) & (least > smallest_safe) & (ridged[..., -1] + scales < RANGE)
    )
    return Eigen(vectors.mT[:, skipped:], ridged.reciprocal().where(certified[..., None], torch.nan), error)


def of_factor(rows: Triangle, problem: Problem, ridges: Tensor, noise: float, evened: Evened | None) -> Singular:
    """From the factor's columns for the features. Singular values up to `noise` count as 0."""
    design = rows.factor[..., : problem.features]
    nan_if_spoilt = (design.sum((1, 2)) * 0 + rows.weight * 0)[:, None, None]
    small = under_rank_rule(rows._replace(factor=design.nan_to_num(0.0, 0.0, 0.0)), problem)
    svd = _decomposed(small, ridges, noise, nan_if_spoilt)
    rank = (svd.squares != 0).sum(2).amin(1)
    if not (space := second_opinion(rank, rows, problem, kernels.backend_for(problem), evened)):
        return svd
    other = _decomposed(space.confine(small), ridges, noise, nan_if_spoilt, capped=True)
    higher = (space.rank > rank)[:, None, None]
    return Singular(*(new.where(higher, old) for new, old in zip(other, svd, strict=True)))


def _decomposed(
    small: Elimination, ridges: Tensor, noise: float, nan_if_spoilt: Tensor, capped: bool = False
) -> Singular:
    """Of a factor without targets. If `capped`, the values past its `max_ranks` are cut too."""
    design = small.factor
    norms = column_norms(design) if design.numel() else design.sum(1)
    # With the largest columns first, the small singular values of a graded matrix keep their digits.
    order = norms.argsort(dim=1, descending=True, stable=True)
    graded = design.take_along_dim(order[:, None], 2)
    if graded.shape[1] < graded.shape[2]:
        U, values, right = torch.linalg.svd(graded, full_matrices=False)
        left = U.mT
    else:
        Q, R = torch.linalg.qr(graded)
        V, values, left = torch.linalg.svd(R.mT)
        left, right = left @ Q.mT, V.mT
    right, values = right.take_along_dim(order.argsort(1)[:, None], 2), values[:, None]

    scales = norms.hypot(small.floors)
    rounding, size = (torch.stack([scales * small.cutoffs[:, None], norms], 1) @ right.abs().mT).tensor_split(2, 1)
    values = values.minimum(size)  # LAPACK may return its own rounding for a column of zeros
    cut = (values.hypot(ridges.sqrt()[:, None]) <= rounding) | (values <= DOUBLE_CUTOFF * size + noise)
    if capped:
        cut |= torch.arange(values.shape[2], device=cut.device) >= small.max_ranks[:, None, None]
    squares = values.square().masked_fill(cut, 0.0) + nan_if_spoilt
    ridged = squares + ridges[:, None]
    filters = ridged.reciprocal().where((ridged > 1 / RANGE) & (ridged < RANGE), torch.nan).masked_fill(cut, 0.0)
    return Singular(left, right, values, squares, filters + nan_if_spoilt)
