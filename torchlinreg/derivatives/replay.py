"""The solution as a plain torch function of the data, with the right derivatives of every order.

Its values are not used. With H = pinv(R) frozen at the given data, A H H^T H spans the row space of
any nearby data of the same rank and equals H at the given data. In that basis M the normal
equations are near the identity, however ill-conditioned or singular A is.

Nothing here uses LU: after `torch.set_num_threads`, MKL's fails or hangs on batches of large matrices.
"""

import torch
from torch import Tensor

from ..problem import Problem
from ..problem.solution import Solution
from ..problem.weights import may_be_extreme, scale_for
from .faces import Face


def replay(problem: Problem, solution: Solution, root: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The coef, intercept and offset, and 0 where they are NaN. `root` is H^T, (B, m, D).

    The targets of a problem must share their rows, their penalty and their face.
    """
    X, y = problem.X.double(), problem.y.double()
    centre, base = (t.double().nan_to_num(0.0, 0.0, 0.0) for t in (solution.centre, solution.level[..., :1].mT))
    weights = torch.ones_like(y[..., :1]) if problem.weights is None else problem.weights.double()
    # Under "propagate" a bad target spoils itself only, so its row stays for the others.
    stays = y.isfinite().all(-1, keepdim=True) | ((weights != 0) & (not problem.omit))
    weights = weights.where(X.isfinite().all(-1, keepdim=True) & stays, 0.0)
    Z, y = X.where(X.isfinite(), 0.0) - centre, y.where(y.isfinite(), 0.0) - base
    penalty = problem.penalty
    ridge, kinks = (penalty.by_feature(strength, X) for strength in (penalty.ridge, penalty.lasso))
    if may_be_extreme(problem.weights):
        scale = scale_for(weights.sum(-2, keepdim=True) + ridge.sum(-2, keepdim=True))
        weights, ridge, kinks, root = weights * scale, ridge * scale, kinks * scale, root * scale.rsqrt()
    total = weights.sum(-2, keepdim=True)
    share = (weights / total.where(total > 0, 1.0)).mT * problem.intercept
    x_mean, y_mean = share @ Z, share @ y
    Z, y = Z - x_mean, y - y_mean

    full_rank = (solution.rank == problem.features).any(-1)[..., None, None]
    turned = (weights * (Z @ (root.mT @ (root @ root.mT)))).mT @ Z
    M = root + (turned - turned.detach()).where(~full_rank & penalty.is_smooth, 0.0)
    Q = Z @ M.mT
    gram = Q.mT @ (weights * Q) + M @ (ridge * M.mT)
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    near = gram - gram.detach() + identity
    if penalty.is_smooth:
        coef = _solve_positive(near, Q.mT @ (weights * y)).mT @ M
    else:
        held, signs = _held(problem, solution), solution.coef.mT.nan_to_num(0.0).sign()
        coef = held.mT + _solve_positive(near, Q.mT @ (weights * (y - Z @ held)) - M @ (kinks * signs)).mT @ M
    if problem.is_wide and penalty.has_ridge and penalty.is_plain:  # a ridge frees the rank, and H leaves it out
        rows = weights * (Z @ Z.mT)
        along_mean = share.mT * rows.detach().diagonal(0, -2, -1).mean(-1)[..., None, None]
        rows = (rows + along_mean + ridge * identity).where(full_rank, identity)
        coef = (_solve(rows, weights * y, identity).mT @ Z).where(full_rank, coef)

    known = solution.level[..., 1].isfinite()
    offset = (y_mean.squeeze(-2) - (x_mean * coef).sum(-1)).where(known, 0.0)
    coef = coef.where(known[..., None], 0.0)
    return coef, offset - (centre * coef).sum(-1), offset


def _held(problem: Problem, solution: Solution) -> Tensor:
    """(B, D, K): the coefficients that are at a bound, and 0 for the others."""
    face = Face.of(problem.penalty, solution.coef, solution.rank)
    held = torch.zeros_like(face.on_lower.mT)
    for bound, share in (problem.penalty.lower, face.on_lower.mT), (problem.penalty.upper, face.on_upper.mT):
        if bound is not None:
            held = held + bound.where(share > 0, 0.0) * share
    return held


def _solve_positive(matrix: Tensor, right: Tensor) -> Tensor:
    lower = torch.linalg.cholesky_ex(matrix).L
    half = torch.linalg.solve_triangular(lower, right, upper=False)
    return torch.linalg.solve_triangular(lower.mT, half, upper=True)


def _solve(matrix: Tensor, right: Tensor, identity: Tensor) -> Tensor:
    """For any regular matrix. Its frozen inverse brings it to the identity, where normal equations lose nothing."""
    frozen = matrix.detach()
    scales = frozen.abs().amax(-1, keepdim=True)
    Q, R = torch.linalg.qr(frozen / scales)
    inverse = torch.linalg.solve_triangular(R, (Q / scales).mT, upper=True)
    near = inverse @ (matrix - frozen) + identity
    return _solve_positive(near.mT @ near, near.mT @ (inverse @ right))
