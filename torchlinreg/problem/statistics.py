"""The summaries that stand in for the rows of a problem, between the solvers and the back ends."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import CHUNK

# Of a large matrix the CPU takes so many columns at a time, so that their copies stay in the cache.
NORMS_AT_ONCE = 128

# Above this, a leverage leaves too few digits of 1 - leverage. It is no simple fraction, so no row lies right on it.
HIGH_LEVERAGE = 1 - math.exp(-7)


class Moments(NamedTuple):
    """Weighted products of the columns [1, X - shift, y - shift], in float64."""

    products: Tensor  # (b, 1 + D + K, 1 + D); the part above the diagonal is undefined
    squares: Tensor  # (b, K), of the targets
    shift: Tensor  # (b, D + K), zero without an intercept
    rows: Tensor  # (b,)
    noise: float  # the relative rounding of the sums


class RoughMoments(NamedTuple):
    """What `Moments` has, for the same columns, but with products that are only good enough to precondition.

    Before their rounding, the products are at most `excess` times the true ones, as positive semidefinite matrices.
    """

    products: Tensor  # (b, 1 + D + K, 1 + D), float32 or float64; zero above the diagonal
    sums: Tensor  # (b, 1 + D + K), in float64 and of all the rows; the first is the weight
    squares: Tensor  # (b, 1 + D + K), likewise
    rows: Tensor  # (b,)
    excess: float  # about 1, or the number of rows that were added into one, with random signs, to save products
    noise: float  # the relative rounding of the products


class Elimination(NamedTuple):
    """Small problems of any rank, for a back end's `least_norm`."""

    factor: Tensor  # (b, m, D + K)
    floors: Tensor  # (b, D); a column was rounded against hypot(its norm, its floor)
    cutoffs: Tensor  # (b,), of the rank rule
    slacks: Tensor  # (b,), see `tolerances.fit_slack`
    max_ranks: Tensor  # (b,)


class Projector(NamedTuple):
    """A solved design: the results for a target are `matrix @ (y - y[anchor])`."""

    matrix: Tensor  # (b, D + 1, N): lines for the slopes, then for the value at `centre`
    weights: Tensor  # (b, N); where they are 0, y is not looked at
    anchor: Tensor  # (b,), a row; nothing is subtracted without an intercept
    centre: Tensor  # (b, 1, D), in the results' dtype
    rank: Tensor  # (b,)
    rows: Tensor  # (b,)


class GramFactor(NamedTuple):
    """The Cholesky factor of Z^T Z + ridge, where Z is the weighted and centred design. All in float64."""

    origin: Tensor  # (b, 1, D), the mean of X, rounded; zero without an intercept
    drift: Tensor  # (b, 1, D), the mean less the origin
    weight: Tensor  # (b, 1, 1), the sum of the weights
    scales: Tensor  # (b, 1, D), the columns' norms before centring, against which they were rounded
    factor: Tensor  # (b, D, D), the upper triangle R
    inverse: Tensor  # (b, D, D), inv(R)

    @staticmethod
    def empty(count: int, features: int, device: torch.device) -> "GramFactor":
        shapes = (1, features), (1, features), (1, 1), (1, features), (features, features), (features, features)
        return GramFactor(*(torch.empty(count, *shape, dtype=torch.float64, device=device) for shape in shapes))


class RightSides(NamedTuple):
    """Right-hand sides for the normal equations of the terms [1, x - centre], in float64."""

    centre: Tensor  # (b, D), contiguous along D
    vectors: Tensor  # (b, J, 1 + D), contiguous. Without an intercept the first entry of each counts as 0.


class Adjoint(NamedTuple):
    """What turns rows into their gradients. With a = [1, x - origin] and w the row's weight:

        r[k] = (y[k] - origin) - a @ fit[k] for the K targets, and 0 for any further vector
        v[j] = a @ response[j]; where r[j] or v[j] is not finite, both are 0
        dX = sum((w r[j]) response[j, 1:] - (w v[j]) fit[j, 1:]),  dy[k] = w v[k],  dw = sum(r[j] v[j])

    So a target with a NaN in fit[k, 0] adds nothing. A dw that overflows its dtype is 0.
    `derivatives.rule` derives all this.
    """

    origin: Tensor  # (b, D + K), float64 like the others
    fit: Tensor  # (b, J, 1 + D); J is K, or 2K where the rank is low
    response: Tensor  # (b, J, 1 + D), the gradient of the fit times the inverse Gram matrix


class WhitenedFit(NamedTuple):
    """What turns rows into their scores: the parts of a `Predictor`, and some of a `GramFactor`. All in float64.

    With w a row's weight, its whitened terms are u = sqrt(w) [1 / sqrt(weight), (x - origin - drift) @ inverse], whose
    first is 0 without an intercept. Its leverage is u.u, and its score for a target is u sqrt(w) residual / unit.
    """

    coef: Tensor  # (b, K, D)
    centre: Tensor  # (b, 1 or K, D)
    level: Tensor  # (b, K, 2)
    unit: Tensor  # (b, K, 1), in which the squares of the residuals neither overflow nor underflow
    origin: Tensor  # (b, 1, D)
    drift: Tensor  # (b, 1, D)
    weight: Tensor  # (b, 1, 1)
    inverse: Tensor  # (b, D, D), which need not be triangular


class ScoreSums(NamedTuple):
    """Sums over the rows of a `WhitenedFit`, with P = 1 + D."""

    errors: Tensor  # (b, K), of w (residual / unit)²
    meat: Tensor  # (b, K, P, P), of each score times its transpose: the middle of a sandwich estimator
    blind: Tensor  # (b, 1, P, P), of u u^T over the rows that were left out for their `HIGH_LEVERAGE`

    @staticmethod
    def size(features: int, targets: int) -> int:
        """The numbers that one problem has."""
        return targets + (targets + 1) * (1 + features) ** 2

    @staticmethod
    def zeros(count: int, features: int, targets: int, device: torch.device) -> "ScoreSums":
        numbers = torch.zeros(count, ScoreSums.size(features, targets), dtype=torch.float64, device=device)
        return ScoreSums.view(numbers, features, targets)

    @staticmethod
    def view(numbers: Tensor, features: int, targets: int) -> "ScoreSums":
        """Of (b, size) numbers that hold the fields one after another."""
        matrices = numbers[:, targets:].unflatten(1, (targets + 1, 1 + features, 1 + features))
        return ScoreSums(numbers[:, :targets], matrices[:, :targets], matrices[:, targets:])


def column_norms(matrix: Tensor) -> Tensor:
    """The norms (b, n) of the columns of (b, m, n), also where their squares would overflow."""
    if matrix.is_cpu and matrix.numel() > CHUNK and matrix.shape[2] > NORMS_AT_ONCE:
        return torch.cat([column_norms(some) for some in matrix.split(NORMS_AT_ONCE, 2)], 1)
    largest = matrix.abs().amax(1).clamp(min=math.ulp(0.0))
    return (matrix / largest[:, None]).square_().sum(1).sqrt_() * largest


def dots(lines: Tensor, vector: Tensor) -> Tensor:
    """The products (b, K) of lines (b, K, n) with a vector (b, n), in one launch."""
    return lines.bmm(vector[..., None])[..., 0]


def plus_dots(start: Tensor, lines: Tensor, vector: Tensor, sign: int = 1) -> Tensor:
    """`start + sign * dots(lines, vector)`."""
    return start[..., None].baddbmm(lines, vector[..., None], alpha=sign)[..., 0]
