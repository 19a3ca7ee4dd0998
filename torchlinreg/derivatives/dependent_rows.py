"""The pseudo-inverse of M = Z Z^T for a wide design Z of known rank, by Cholesky.

For a small t, the matrix Q = t inv(M + t I) is nearly the projector on the combinations of rows that are zero: an
eigenvalue L of M becomes t / (L + t), which is close to 1 or to 0. Its fourth power is far closer to 0. Adding that
to M fills in the zero eigenvalues and leaves the others, so the inverse of the sum does to Z what pinv(M) does.
"""

import torch
from torch import Tensor
from torch.linalg import matrix_norm

from ..kernels import Backend
from ..kernels.portable.dual import row_products
from ..problem import Problem
from ..problem.rank_rule import column_cutoffs, floors_of
from ..problem.tolerances import GRADIENT_ACCURACY, RANGE, summation_noise
from ..problem.triangle import Triangle

# t, as a share of the mean eigenvalue: far above what rounding leaves of a zero, even that of float32 data.
THRESHOLD = 1e-9
# Every eigenvalue of Q must be this close to 0 or to 1, or the gap between the two kinds is too narrow.
MAX_BLUR = 1e-3


def pseudo_inverse_of_rows(problem: Problem, rows: Triangle, ranks: Tensor, backend: Backend) -> tuple[Tensor, Tensor]:
    """A matrix (b, N, N) whose product with the `rows` Z (b, N, D) is pinv(Z)^T, and whether that is certified (b,).

    Eigenvalues depend on the columns' units, and the rank rule does not. So the two must agree on the `ranks` (b,),
    and no column may be the mere rounding of a constant, which only the rule would leave out.
    """
    lower = row_products(problem, rows.factor, backend.moments).tril()
    mean = lower.diagonal(0, 1, 2).sum(1) / ranks
    gram = (lower + lower.tril(-1).mT) / mean[:, None, None]
    identity = torch.eye(problem.rows, dtype=gram.dtype, device=gram.device)
    near = _inverse(gram.add(identity, alpha=THRESHOLD), backend).mul_(THRESHOLD)
    square = backend.matmul(near, near)
    inverse = _inverse(gram.add_(backend.matmul(square, square)), backend)

    blur, zeros = matrix_norm(near - square), square.diagonal(0, 1, 2).sum(1)
    error = matrix_norm(inverse) * (blur**4 + summation_noise(problem.features / 64))
    certified = (blur < MAX_BLUR) & (zeros.round() == problem.rows - ranks) & (error < GRADIENT_ACCURACY[problem.dtype])
    norms = rows.factor.square().sum(1).sqrt()
    is_rounding = (norms > 0) & (norms <= 2 * column_cutoffs(problem) * floors_of(rows, norms))
    return inverse.div_(mean[:, None, None]), certified & (mean > 1 / RANGE) & (mean < RANGE) & ~is_rounding.any(1)


def _inverse(matrix: Tensor, backend: Backend) -> Tensor:
    """NaN where it is not positive definite."""
    lower, failed = torch.linalg.cholesky_ex(matrix)
    identity = torch.eye(matrix.shape[1], dtype=matrix.dtype, device=matrix.device)
    half = torch.linalg.solve_triangular(lower, identity, upper=False)
    return backend.matmul(half.mT, half).masked_fill_(failed[:, None, None] != 0, torch.nan)
