"""What counts as collinear, and when a solution of the normal equations is accurate enough.

Every solver and back end takes its numbers from here. `docs/accuracy.md` explains them.
"""

import math
from typing import Any

import torch

EPS32 = 2.0**-23
EPS64 = 2.0**-52

# The rank rule: with each column divided by the scale of its rounding, a combination v of columns
# is zero if its norm is at most cutoff * |v|_1. Storing float32 numbers rounds by less than eps.
# With float64 data the factorisation's own rounding is the larger part.
SINGLE_CUTOFF = 2 * EPS32
DOUBLE_CUTOFF = 50 * EPS64

# The largest estimated error that a result of each dtype may carry before it is rounded.
ACCURACY = {torch.float32: 2e-7, torch.float64: 1e-13}

# The same for a gradient. Beyond it, the Gram matrix is inverted by QR.
GRADIENT_ACCURACY = {torch.float32: 1e-6, torch.float64: 1e-10}

# A small float64 fit is refined this far, so that small coefficients and the intercept have all their digits too.
LAST_DIGITS = 1e-22

# Each refinement must shrink the error by at least this, so that a few of them are enough.
MAX_CONTRACTION = 1e-4
MAX_REFINEMENTS = 3

# Sums of squares outside 1/RANGE .. RANGE may have underflowed or overflowed on the way.
RANGE = 1e250

# A bound on the rank rule's left side is itself rounded; stay this far below the limit.
RANK_MARGIN = 0.9

# Elimination prefers each column to the next by this much, so that rounding does not break ties.
TIE = 2.0**-30

# A dependent column replaces a basis column once its coefficient on it is larger than this.
EXCHANGE_ABOVE = 2.0


def summation_noise(blocks: float) -> float:
    """The relative rounding of a dot product that adds up this many blocks of some 64 terms."""
    return EPS64 * (3 + math.sqrt(blocks) / 2)


def fit_slack(cutoff: float) -> float:
    """How far, relative to |y|, the choice of the least-norm answer may move the fitted values.

    Its square, the change in R², is well below the data's rounding.
    """
    return (EPS32 if cutoff >= EPS32 else EPS64) ** (2 / 3)


def judge_design(
    inflation: Any, fragility: Any, magnitude: Any, features: int, noise: float, cutoff: float
) -> tuple[Any, Any]:
    """(contraction, usable) of a Cholesky factor. It runs on tensors and on SIMD lanes.

    With h the diagonal of the inverse Gram matrix, summed over the columns:

    inflation: h times the squares as they were summed, so that a poor shift counts as
        ill-conditioning. With unit columns each eigenvalue L adds 1/L + L - 2 >= 0 to its excess
        over `features`, so that excess plus sqrt(features) bounds the inverse's Frobenius norm.
        Times `noise`, that is the relative error of one solve: the contraction.
    fragility: sqrt(h) times the scale of the column's rounding. It bounds |v|_1 / |Xv|.
    magnitude: h itself, which is huge if squares have underflowed.
    """
    contraction = (inflation - (features - math.sqrt(features))) * noise
    full_rank = fragility < RANK_MARGIN / cutoff
    return contraction, (contraction < MAX_CONTRACTION) & full_rank & (magnitude < RANGE)


def judge_rows(
    inflation: Any, reach: Any, scales: Any, ridge: Any, rows: float, noise: float, cutoff: Any
) -> tuple[Any, Any]:
    """The same for a wide problem's Gram matrix of rows.

    reach: the trace of its inverse.
    scales: the sum of the squared scales of the columns' rounding.

    The rank rule cuts nothing that the ridge holds up, nor anything if the rows are independent.
    """
    contraction = (inflation - rows + math.sqrt(rows)) * noise
    resolution = scales * (cutoff * cutoff / (RANK_MARGIN * RANK_MARGIN))
    uncut = (resolution < ridge) | (resolution * reach < 1.0)
    return contraction, (contraction < MAX_CONTRACTION) & uncut & (reach < RANGE)


def judge_cancellation(fourths: Any, duals: Any, size: Any, accuracy: float) -> Any:
    """Whether coef = Z^T a is accurate: no refinement sees the rounding that Z maps to zero.

    fourths: the sum of the columns' squared sums of squares, over the number of rows.
    duals: |a|².
    """
    return fourths * duals * (EPS64 * EPS64) <= size * (accuracy * accuracy)


def judge_error(contraction: Any, step: Any, size: Any, accuracy: float) -> Any:
    """Whether the solution is accurate after a step; `step` and `size` are squared scaled norms."""
    return contraction * contraction * step <= size * (accuracy * accuracy)


def judge_residual(contraction: Any, residual: Any, size: Any, accuracy: float) -> Any:
    """Whether a refinement in plain float64 can reach `accuracy`; `residual` is the squared norm of the residuals.

    Rounding their products with X leaves an error of eps * kappa² * |residuals|, and rounding the residuals
    themselves one of eps * kappa * sqrt(size). The contraction is at least 3 * eps * kappa².
    """
    return contraction * (contraction * residual + size * EPS64) <= size * (9 * accuracy * accuracy)


def judge_step(contraction: Any, step: Any, size: Any, blank: Any, accuracy: float) -> Any:
    """`judge_error` for squares that may have left the range of float64.

    blank: the target is exactly constant, so that a size of 0 is no underflow.
    """
    return judge_error(contraction, step, size, accuracy) & (size < RANGE) & ((size > 1 / RANGE) | blank)
