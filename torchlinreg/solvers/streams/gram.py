"""The moments of a stream's float32 pieces, and the triangle that Cholesky makes of them.

On the CPU, moments are several times quicker to sum than a QR factor. The triangle has half of float64's digits,
which is all that float32 data has. Its residual is a difference of squares, and is known to about 1e-8 of |y|.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels import Backend
from ...problem import Problem, spans
from ...problem.rank_rule import has_real_weights
from ...problem.statistics import Moments
from ...problem.tolerances import EPS64, RANGE
from ...problem.triangle import Triangle, stacked
from .. import triangles
from ..eigen import eigh

# With fewer rows than this, adding up and factoring a problem's moments in torch costs more than QR of its rows.
MIN_ROWS = 128
# Centring may cancel this share of a column's sum of squares (3 bits). More means an outlying shift.
MAX_CANCELLED = 7 / 8
# W - sum(w²) / W has lost too many digits below this share of W.
MIN_PAIR_SHARE = 1e-6
# The rounding of the products of unit columns. It is far below what the rank rule cuts in float32.
NOISE = 4 * EPS64


class Sums(NamedTuple):
    """What is kept of one piece."""

    moments: Moments
    of_weights: Tensor | None  # (b, 2), the pair weight and the sum of the logarithms; None if all weights are 0 or 1

    @property
    def weight(self) -> Tensor:
        return self.moments.products[:, 0, 0]

    @property
    def rows(self) -> Tensor:
        return self.moments.rows

    @property
    def log_weight(self) -> Tensor:
        return torch.zeros_like(self.weight) if self.of_weights is None else self.of_weights[:, 1]


def of_piece(piece: Problem, backend: Backend) -> Sums | None:
    """None if QR is the better way, or if the moments are not finite or not accurate enough."""
    features, count, weighted = piece.features, piece.count, has_real_weights(piece)
    if piece.dtype is not torch.float32 or piece.on_gpu or not (piece.X.is_cpu and features and count):
        return None
    if piece.rows < max(MIN_ROWS, 2 * features) or (weighted and piece.omit):
        return None
    if count > 1 and count * features * (features + piece.targets) > piece.work_space:
        return None
    of_weights = _sum_weights(piece) if weighted else None
    if weighted and of_weights is None:
        return None
    moments = backend.moments(replace(piece, dtype=torch.float64, intercept=True))  # float64 gets a better shift
    return Sums(moments, of_weights) if _is_accurate(moments) else None


def to_triangle(pieces: Sequence[Sums]) -> Triangle:
    """Of all the pieces' rows."""
    count, features = len(pieces[0].moments.rows), pieces[0].moments.products.shape[2] - 1
    fields = zip(*(piece.moments[:4] for piece in pieces), strict=True)
    products, squares, shift, rows = (torch.stack(field, 1).flatten(0, 1) for field in fields)
    weight, sums = products[:, 0, 0], products[:, 1:, 0]
    mean = (sums / weight[:, None]).where(weight[:, None] != 0, 0.0)
    of_weights = torch.stack([(weight - 1).clamp(min=0), torch.zeros_like(weight)], 1).unflatten(0, (count, -1))
    for place, piece in enumerate(pieces):
        if piece.of_weights is not None:
            of_weights[:, place] = piece.of_weights
    pairs, logs = of_weights.flatten(0, 1).unbind(1)

    # The sums about the common mean are those within the pieces, and those of the pieces' own means.
    no_rows, no_residual = shift[:, None][:, :0], torch.zeros_like(squares)
    means = stacked([Triangle(no_rows, shift, mean, weight, pairs, rows, no_residual, logs)], count)
    within = products[:, 1:, 1:].mT.baddbmm(mean[:, :features, None], sums[:, None], alpha=-1)
    gram = within.unflatten(0, (count, -1)).sum(1).baddbmm(means.factor[..., :features].mT, means.factor).triu()
    y_squares = (squares - (sums * mean)[:, features:]).unflatten(0, (count, -1)) + means.factor[..., features:] ** 2
    factor = _factor(gram, features)
    residual = (y_squares.sum(1) - factor[..., features:].square().sum(1)).clamp(min=0).sqrt()
    return means._replace(factor=factor, residual=residual)


def _is_accurate(moments: Moments) -> bool:
    """Whether all is finite, and centring cancels little. On arrays this small NumPy is much quicker than torch."""
    products = moments.products.numpy()
    squares = np.concatenate([products.diagonal(0, 1, 2)[:, 1:], moments.squares.numpy()], 1)
    with np.errstate(all="ignore"):
        spare = squares * products[:, :1, 0] - products[:, 1:, 0] ** 2 / MAX_CANCELLED
    return bool(spare.min() >= 0 and spare.max() < math.inf)


def _sum_weights(piece: Problem) -> Tensor | None:
    """`Sums.of_weights`, or None if one weight dwarfs the others."""
    assert piece.weights is not None
    totals = piece.weights.new_zeros(3, 1, dtype=torch.float64)
    for run in spans(piece.rows, piece.count, piece.work_space):
        weights = piece.take(piece.weights[..., run, :])[..., 0]
        logs = weights.log().nan_to_num_(neginf=0.0)
        totals = totals + torch.stack([weights.sum(1), torch.linalg.vecdot(weights, weights), logs.sum(1)])
    weight, squares, logs = totals
    pairs = weight.addcdiv(squares, weight, value=-1)
    return torch.stack([pairs, logs], 1) if ((pairs > MIN_PAIR_SHARE * weight) & (squares > 1 / RANGE)).all() else None


def _factor(products: Tensor, features: int) -> Tensor:
    """[R z] from the upper part of [Z^T Z, Z^T y], (b, D, D + K)."""
    norms = products.diagonal(0, 1, 2).clamp(min=0).sqrt()[..., None]
    inverse = norms.reciprocal().nan_to_num(posinf=0.0)
    gram, right = (products * inverse).tensor_split([features], 2)
    gram = gram * inverse.mT
    gram.diagonal(0, 1, 2).fill_(1 + NOISE)  # which mostly lets Cholesky through at any rank
    R, failed = torch.linalg.cholesky_ex(gram, upper=True)
    if not failed.any():
        return torch.cat([R * norms.mT, torch.linalg.solve_triangular(R.mT, right, upper=False)], 2)
    values, vectors = eigh(gram, "U")
    real = (values > NOISE * (1 + values[:, -1:]))[..., None]
    roots = values[..., None].sqrt().where(real, 0.0)
    rows = torch.cat([roots * vectors.mT * norms.mT, (vectors.mT @ right / roots).where(real, 0.0)], 2)
    return triangles.factorise(rows, features)[0]
