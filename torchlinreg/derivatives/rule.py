"""The gradients of a fit, given those of its results.

Let a = [1, x - centre] for a row, and t = [offset, coef], so that A t = sum(w a y) with
A = sum(w a a^T) + ridge. For a gradient g of t, let u = pinv(A) g, r = y - a.t and v = a.u. Then

    dy = w v,   dX = w (r u - v coef),   dw = r v,   dridge = -u.coef

At low rank the least-norm coef also turns with the row space. That adds w (a.q) n to dX, where
q = pinv(A) coef and n is the part of g outside the row space.

A wide problem with independent rows has r = ridge * alpha / sqrt(w), which rounding would swamp,
and u = n / ridge + ..., which overflows. So it takes the same rule in terms of its rows: see `_wide`.

Under a lasso, bounds or penalty weights only u is found in another way: see `faces`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..kernels import Backend
from ..problem import Omit, Problem, spans
from ..problem.penalty import NO_PENALTY, Penalty
from ..problem.rank_rule import has_real_weights
from ..problem.solution import Fitted
from ..problem.statistics import Adjoint, RightSides
from ..problem.tolerances import DOUBLE_CUTOFF
from . import faces
from .inverse import Inverted, apply_inverse

# The size of a wide problem's rows is estimated from this many of them.
SAMPLED_ROWS = 8
# For the gradient of X alone it pays to sum over the targets first, if they outnumber twice the features by the one,
# and the job has so many products that the extra operations of torch do not count.
EXTRA_TARGETS, MIN_SUMMED_PRODUCTS = 16, 6 * 10**7


class _Vectors(NamedTuple):
    """A `Fitted` in float64, over the terms [1, x - centre]."""

    origin: Tensor  # (b, D + K): the centre, and the value of y above which the offset lies
    fit: Tensor  # (b, K, 1 + D): t. A target without a result has the offset NaN and slopes of 0.
    gradient: Tensor  # (b, K, 1 + D): g


def fill_gradients(
    problem: Problem, fitted: Fitted, solver: str, backend: Backend, out: Sequence[Tensor | None]
) -> bool:
    """Fill dX, dy, dw and those of the penalty's terms, each (count, m, n) or None, for a chunk of problems.

    Returns whether any of them needed QR.
    """
    vectors, may_wait = _to_vectors(problem, fitted), solver != "cholesky"
    if not problem.penalty.is_plain:
        _on_faces(problem, fitted, vectors, backend, out)
        return True
    out = out[:4]
    if not problem.is_wide:
        return _tall(problem, vectors, backend, may_wait, out)
    if not may_wait:
        return _wide(problem, vectors, backend, may_wait, out)
    ranks, rows = _own(problem, fitted.counts).amax(1).long().unbind(-1)
    # `_wide` cannot serve dependent rows. A ridge gives the rank D.
    dependent = (ranks != problem.features) & (ranks < rows - int(problem.intercept))
    dependent = (dependent & ~vectors.fit[..., 0].isnan().all(1)).nonzero()[:, 0]
    if len(dependent) == problem.count:
        return _tall(problem, vectors, backend, may_wait, out, ranks)
    if not len(dependent):
        return _wide(problem, vectors, backend, may_wait, out)
    vectors_left = vectors._replace(fit=vectors.fit.index_fill(0, dependent, math.nan))  # which spares them QR
    _wide(problem, vectors_left, backend, may_wait, out)
    some = [None if t is None else t[dependent] for t in out]
    own = _Vectors(*(part[dependent] for part in vectors))
    _tall(problem.select(dependent), own, backend, may_wait, some, ranks[dependent])
    for whole, found in zip(out, some, strict=True):
        if whole is not None and found is not None:
            whole[dependent] = found
    return True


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


def _tall(
    problem: Problem, vectors: _Vectors, backend: Backend, may_wait: bool,
    out: Sequence[Tensor | None], ranks: Tensor | None = None,
) -> bool:  # fmt: skip
    origin, fit, gradient = vectors
    right = RightSides(origin[:, : problem.features], gradient)
    # A heavy row's w r is lost in the rounding of a float32 fit. Such a row also fails the certificate of float64.
    is_delicate = may_wait and problem.dtype is torch.float32 and has_real_weights(problem)
    is_delicate &= out[0] is not None or out[2] is not None
    judged = replace(problem, dtype=torch.float64) if is_delicate else problem
    inverted = apply_inverse(judged, right, backend, fit[..., 0] if may_wait else None, fit[..., 1:], ranks)
    if is_delicate and inverted.null_part is not None:
        fit = _refined(judged, vectors, backend, ranks)
    u = _finite_(inverted.solved)
    if out[3] is not None:
        out[3].copy_(-(u[..., 1:] * fit[..., 1:]).sum((1, 2), keepdim=True))
    _fill_rows(problem, origin, fit, inverted, backend, out)
    return inverted.null_part is not None


def _on_faces(
    problem: Problem, fitted: Fitted, vectors: _Vectors, backend: Backend, out: Sequence[Tensor | None]
) -> None:
    (origin, fit, gradient), rank = vectors, _own(problem, fitted.counts)[..., 0].long()
    coef, right = _own(problem, fitted.coef).to(problem.dtype), RightSides(origin[:, : problem.features], gradient)
    if problem.features:
        inverted, rest = faces.apply_inverse(problem, right, coef, rank, backend)
    else:
        inverted, rest = apply_inverse(replace(problem, penalty=NO_PENALTY), right, backend, fit[..., 0]), fit[..., 1:]
    u = _finite_(inverted.solved).mul_(fit[..., :1].isfinite())
    faces.fill_penalty_gradients(problem, coef, rank, u[..., 1:], rest, out[3:])
    _fill_rows(problem, origin, fit, inverted, backend, out)


def _fill_rows(
    problem: Problem, origin: Tensor, fit: Tensor, inverted: Inverted, backend: Backend, out: Sequence[Tensor | None]
) -> None:
    """dX, dy and dw."""
    u, n, q = inverted
    if n is not None and q is not None and out[0] is not None:
        fit, u = torch.cat([fit, _finite_(-n)], 1), torch.cat([u, q], 1)
    if out[0] is not None and out[1] is None and out[2] is None and _has_many_targets(problem):
        _design_gradient(problem, Adjoint(origin, fit, u), backend, out[0])
    elif any(t is not None for t in out[:3]):
        backend.row_gradients(problem, Adjoint(origin, fit, u), out[:3])


def _refined(problem: Problem, vectors: _Vectors, backend: Backend, ranks: Tensor | None) -> Tensor:
    """The fit after one step of refinement, which restores the digits of float64."""
    origin, fit, _ = vectors
    products = backend.residual_products(problem, origin, fit)
    products[..., 1:] -= problem.ridges()[:, None, None] * fit[..., 1:]
    right = RightSides(origin[:, : problem.features], _finite_(products).contiguous())
    return fit + _finite_(apply_inverse(problem, right, backend, fit[..., 0], ranks=ranks).solved)


def _has_many_targets(problem: Problem) -> bool:
    features, targets = problem.features, problem.targets
    products = problem.count * problem.rows * targets * (features + EXTRA_TARGETS)
    return targets > 2 * features + EXTRA_TARGETS and problem.rows > 2 * features and products > MIN_SUMMED_PRODUCTS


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


def _wide(problem: Problem, vectors: _Vectors, backend: Backend, may_wait: bool, out: Sequence[Tensor | None]) -> bool:
    """With Z the weighted, centred design and M = Z Z^T + ridge, coef = Z^T alpha for alpha = inv(M) y.

    Let beta = inv(M) Z g and n = g - Z^T beta. Then dZ = alpha n^T - beta coef^T, dy = beta and
    dridge = -alpha.beta, before the weighting and centring are undone.
    """
    (origin, fit, gradient), (dX, dy, dw, dridge) = vectors, out
    known, ridge = fit[..., :1].isfinite(), problem.ridges()[:, None, None]
    g_offset, g = gradient.where(known, 0.0).tensor_split([1], 2)
    design = _wide_design(problem, origin)
    Z, root = design.columns[..., : problem.features], design.weights.sqrt()
    if problem.intercept:
        g = g.addcmul(g_offset, design.drift, value=-1)
    right = pad(torch.cat([design.y, backend.matmul(g, Z.mT)], 1), (1, 0))
    sides, offsets = RightSides(right.new_zeros(problem.count, problem.rows), right), fit[..., 0] if may_wait else None
    solved, null_part, _ = apply_inverse(_transposed(problem, design, ridge), sides, backend, offsets)
    alpha, beta = _finite_(solved[..., 1:]).chunk(2, 1)
    alpha = alpha * known
    n, weighted_v = _finite_(g - backend.matmul(beta, Z)), root * beta
    if problem.intercept:
        weighted_v += _finite_(design.weights / design.weight) * g_offset
    if dX is not None:
        backend.matmul(torch.cat([root * alpha, -weighted_v], 1).mT, torch.cat([n, fit[..., 1:]], 1), dX)
    if dy is not None:
        dy.copy_(weighted_v.mT)
    if dridge is not None:
        dridge.copy_(-(alpha * beta).sum((1, 2), keepdim=True))
    if dw is not None:  # an absent row has no alpha, but its r and v are as for a tall problem
        u = pad(n / ridge, (1, 0))
        if problem.intercept:
            u[..., :1] = g_offset / design.weight - (u[..., 1:] * design.drift).sum(-1, keepdim=True)
        backend.row_gradients(problem, Adjoint(origin, fit, _finite_(u)), (None, None, dw))
        found = ridge * (alpha * weighted_v).sum(1, keepdim=True) / (design.weights * root)
        dw.copy_(found.mT.where(design.weights.mT > 0, dw))
    return null_part is not None


class _WideDesign(NamedTuple):
    columns: Tensor  # (b, N, D), Z in any dtype. With an intercept one more column follows.
    y: Tensor  # (b, K, N), weighted and centred
    drift: Tensor  # (b, 1, D), the mean of X less the centre
    weights: Tensor  # (b, 1, N)
    weight: Tensor  # (b, 1, 1), their sum


def _wide_design(problem: Problem, origin: Tensor) -> _WideDesign:
    """X is copied only if it has to be centred or weighted."""
    features, drift = problem.features, origin.new_zeros(()).expand(problem.count, 1, origin.shape[1])
    if problem.intercept or problem.is_weighted:
        data, weights = problem.load()
        X, y = data.tensor_split([features], 2)
    else:
        (X, y, _), weights = problem.fetch(), origin.new_ones(problem.count, problem.rows, 1)
    weight = weights.sum(1, keepdim=True)
    if problem.intercept:
        share = _finite_(weights / weight)
        drift = share.mT @ data.sub_(origin[:, None])
        data -= drift
    if problem.is_weighted:
        data *= weights.sqrt()
    y = y.mT.to(torch.float64, copy=True)
    if problem.intercept:  # centring leaves M singular along sqrt(w); one more column, in y's place, fills that in
        typical = X[:, :SAMPLED_ROWS].square().sum((1, 2), keepdim=True) / SAMPLED_ROWS
        X = data[..., : features + 1]
        X[..., features:] = (share * typical).sqrt()
    return _WideDesign(X, y, drift[..., :features], weights.mT, weight)


def _transposed(problem: Problem, design: _WideDesign, ridge: Tensor) -> Problem:
    """The problem whose Gram matrix is M."""
    X = design.columns.mT
    return replace(
        problem, X=X, y=X[..., :1], weights=None, penalty=Penalty(ridge), batch=(len(X),), rows=X.shape[1],
        features=problem.rows, targets=1, intercept=False, omit=Omit.NOWHERE, cutoff=DOUBLE_CUTOFF, index=None,
    )  # fmt: skip
