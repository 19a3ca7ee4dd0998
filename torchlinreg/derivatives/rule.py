"""The gradients of a fit, given those of its results.

Let a = [1, x - centre] for a row, and t = [offset, coef], so that A t = sum(w a y) with
A = sum(w a a^T) + ridge. For a gradient g of t, let u = pinv(A) g, r = y - a.t and v = a.u. Then

    dy = w v,   dX = w (r u - v coef),   dw = r v,   dridge = -u.coef

At low rank the least-norm coef also turns with the row space. That adds w (a.q) n to dX, where
q = pinv(A) coef and n is the part of g outside the row space.

A wide problem with independent rows has r = ridge * alpha / sqrt(w), which rounding would swamp,
and u = n / ridge + ..., which overflows. So it takes the same rule in terms of its rows: see `_wide`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..kernels import Backend, routing
from ..problem import Omit, Problem, spans
from ..problem.penalty import Penalty
from ..problem.solution import Fitted
from ..problem.statistics import Adjoint, RightSides
from ..problem.tolerances import DOUBLE_CUTOFF
from .inverse import apply_inverse

# The size of a wide problem's rows is estimated from this many of them.
SAMPLED_ROWS = 8


class _Vectors(NamedTuple):
    """A `Fitted` in float64, over the terms [1, x - centre]."""

    origin: Tensor  # (b, D + K): the centre, and the value of y above which the offset lies
    fit: Tensor  # (b, K, 1 + D): t. A target without a result has the offset NaN and slopes of 0.
    gradient: Tensor  # (b, K, 1 + D): g


def fill_gradients(
    problem: Problem, fitted: Fitted, solver: str, backend: Backend, out: Sequence[Tensor | None]
) -> None:
    """Fill dX, dy, dw and dridge, each (count, m, n) or None, for problems that fit into the work space."""
    vectors, may_wait = _to_vectors(problem, fitted), solver != "cholesky"
    if not problem.is_wide:
        _tall(problem, vectors, backend, may_wait, out)
        return
    _wide(problem, vectors, backend, may_wait, out)
    if may_wait and len(dependent := _with_dependent_rows(problem, fitted, vectors.fit)):
        some = [None if t is None else t[dependent] for t in out]
        _tall(problem.select(dependent), _Vectors(*(part[dependent] for part in vectors)), backend, may_wait, some)
        for whole, found in zip(out, some, strict=True):
            if whole is not None and found is not None:
                whole[dependent] = found


def _to_vectors(problem: Problem, fitted: Fitted) -> _Vectors:
    """The intercept is `level - centre @ coef`, so its gradient passes to both."""
    coef, centre, level, _, d_coef, d_intercept, d_level = (_own(problem, t) for t in fitted)
    origin = _joined(problem, centre[:, 0], level[..., 0])
    fit, gradient = _joined(problem, level[..., 1:], coef), _joined(problem, d_level[..., 1:], d_coef)
    fit[..., 1:].nan_to_num_(0.0, math.inf, -math.inf)
    gradient[..., :1].add_(d_intercept)
    gradient[..., 1:].addcmul_(d_intercept, origin[:, None, : problem.features], value=-1)
    return _Vectors(origin, fit, gradient)


def _own(problem: Problem, tensor: Tensor) -> Tensor:
    """(count, m, n) of a (B, m, n) tensor. Where the whole batch is meant, a view will do."""
    if problem.index is None and tensor.shape[:-2] == problem.batch and tensor.device == problem.device:
        return tensor.reshape(problem.count, *tensor.shape[-2:])
    return problem.take(tensor).expand(problem.count, -1, -1)


def _joined(problem: Problem, left: Tensor, right: Tensor) -> Tensor:
    """Side by side in float64."""
    shape = *left.shape[:-1], left.shape[-1] + right.shape[-1]
    return torch.cat([left, right], -1, out=torch.empty(shape, dtype=torch.float64, device=problem.device))


def _finite_(values: Tensor) -> Tensor:
    """Set what is not finite to 0, in place."""
    return values.nan_to_num_(0.0, 0.0, 0.0)


def _tall(problem: Problem, vectors: _Vectors, backend: Backend, may_wait: bool, out: Sequence[Tensor | None]) -> None:
    origin, fit, gradient = vectors
    u, n, q = apply_inverse(problem, RightSides(origin[:, : problem.features], gradient), fit, backend, may_wait)
    _finite_(u)
    if out[3] is not None:
        out[3].copy_(-(u[..., 1:] * fit[..., 1:]).sum((1, 2), keepdim=True))
    if n is not None and q is not None and out[0] is not None:
        fit, u = torch.cat([fit, _finite_(-n)], 1), torch.cat([u, q], 1)
    needs = [t is not None for t in out]
    if out[0] is not None and routing.sums_targets_first(problem, needs):
        _design_gradient(problem, Adjoint(origin, fit, u), backend, out[0])
    elif any(needs[:3]):
        backend.row_gradients(problem, Adjoint(origin, fit, u), out[:3])


def _design_gradient(problem: Problem, adjoint: Adjoint, backend: Backend, dX: Tensor) -> None:
    """The sum over the targets of r u - v coef is y u - a (t^T u + u^T t): one product with y in place of four."""
    origin, known, targets = adjoint.origin, adjoint.fit[..., :1].isfinite(), problem.targets
    fit, u = adjoint.fit.where(known, 0.0), adjoint.response.where(known, 0.0)
    crossed = backend.matmul(fit.mT, u)
    of_residuals = crossed if fit.shape[1] == targets else backend.matmul(fit[:, :targets].mT, u[:, :targets])
    of_terms = (of_residuals + crossed.mT)[..., 1:].neg()
    matrix = torch.cat([of_terms[:, 1:], u[:, :targets, 1:]], 1)
    for rows in spans(problem.rows, problem.count * (problem.features + targets), problem.work_space):
        data, weights = problem.row_range(rows).load()
        found = backend.matmul(_finite_(data.sub_(origin[:, None])), matrix)
        dX[:, rows] = _finite_(found.add_(of_terms[:, :1]).mul_(weights))


def _with_dependent_rows(problem: Problem, fitted: Fitted, fit: Tensor) -> Tensor:
    """The positions of the wide problems that `_wide` cannot serve. A ridge gives the rank D."""
    rank, rows = _own(problem, fitted.counts).amax(1).unbind(-1)
    dependent = (rank != problem.features) & (rank < rows - int(problem.intercept))
    return (dependent & ~fit[..., 0].isnan().all(1)).nonzero()[:, 0]


def _wide(problem: Problem, vectors: _Vectors, backend: Backend, may_wait: bool, out: Sequence[Tensor | None]) -> None:
    """With Z the weighted, centred design and M = Z Z^T + ridge, coef = Z^T alpha for alpha = inv(M) y.

    Let beta = inv(M) Z g and n = g - Z^T beta. Then dZ = alpha n^T - beta coef^T, dy = beta and
    dridge = -alpha.beta, before the weighting and centring are undone.
    """
    (origin, fit, gradient), (dX, dy, dw, dridge) = vectors, out
    features, ridge, known = problem.features, problem.ridges()[:, None, None], fit[..., :1].isfinite()
    data, weights = problem.load()
    Z, y = data.tensor_split([features], 2)
    g_offset, g = gradient.where(known, 0.0).tensor_split([1], 2)
    root, total = weights.sqrt().mT, weights.sum(1, keepdim=True)
    if problem.intercept:
        share = _finite_(weights / total).mT
        drift = share @ data.sub_(origin[:, None])
        data -= drift
        g = g - g_offset * drift[..., :features]
    if problem.is_weighted:
        data *= root.mT
    right = pad(torch.cat([y.mT, g @ Z.mT], 1), (1, 0))
    if problem.intercept:  # centring leaves M singular along sqrt(w); one more column, in y's place, fills that in
        y[..., :1] = (share.mT * Z[:, :SAMPLED_ROWS].square().sum((1, 2), keepdim=True) / SAMPLED_ROWS).sqrt()
    transposed = _transposed(problem, data[..., : features + problem.intercept], ridge)
    sides = RightSides(right.new_zeros(problem.count, problem.rows), right)
    solved = apply_inverse(
        transposed, sides, torch.cat([fit[..., :1]] * 2, 1).expand_as(right), backend, may_wait
    ).solved
    alpha, beta = _finite_(solved[..., 1:]).chunk(2, 1)
    alpha = alpha * known
    n, weighted_v = _finite_(g.baddbmm(beta, Z, alpha=-1)), root * beta
    if problem.intercept:
        weighted_v += share * g_offset
    if dX is not None:
        dX.copy_(torch.cat([root * alpha, -weighted_v], 1).mT @ torch.cat([n, fit[..., 1:]], 1))
    if dy is not None:
        dy.copy_(weighted_v.mT)
    if dridge is not None:
        dridge.copy_(-(alpha * beta).sum((1, 2), keepdim=True))
    if dw is not None:  # an absent row has no alpha, but its r and v are as for a tall problem
        u = pad(n / ridge, (1, 0))
        if problem.intercept:
            u[..., :1] = g_offset / total - (u[..., 1:] * drift[..., :features]).sum(-1, keepdim=True)
        backend.row_gradients(problem, Adjoint(origin, fit, _finite_(u)), (None, None, dw))
        dw.copy_((ridge * (alpha * weighted_v).sum(1)[..., None] / (weights * root.mT)).where(weights > 0, dw))


def _transposed(problem: Problem, Z: Tensor, ridge: Tensor) -> Problem:
    """The problem whose Gram matrix is Z Z^T + ridge."""
    count, features, rows = Z.shape
    return replace(
        problem, X=Z.mT, y=Z.mT[..., :1], weights=None, penalty=Penalty(ridge), batch=(count,), rows=rows,
        features=features, targets=1, intercept=False, omit=Omit.NOWHERE, cutoff=DOUBLE_CUTOFF, index=None,
    )  # fmt: skip
