"""The gradients of a fit, given those of its results.

Let a = [1, x - centre] for a row, and t = [offset, coef], so that A t = sum(w a y) with
A = sum(w a a^T) + ridge. For a gradient g of t, let u = pinv(A) g, r = y - a.t and v = a.u. Then

    dy = w v,   dX = w (r u - v coef),   dw = r v,   dridge = -u.coef

At low rank the least-norm coef also turns with the row space. That adds w (a.q) n to dX, where
q = pinv(A) coef and n is the part of g outside the row space.

A wide problem with independent rows has r = ridge * alpha / sqrt(w), which rounding would swamp,
and u = n / ridge + ..., which overflows. So it takes the same rule in terms of its rows: see `_wide`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import Backend, routing
from ..problem import Omit, Problem, spans
from ..problem.penalty import Penalty
from ..problem.solution import Fitted
from ..problem.statistics import Adjoint
from ..problem.tolerances import DOUBLE_CUTOFF
from .inverse import apply_inverse


class _Chunk(NamedTuple):
    """The same in float64 as lines over [1, x - centre], with zeros for the results that are NaN."""

    problem: Problem
    origin: Tensor  # (b, D + K)
    fit: Tensor  # (b, K, 1 + D)
    gradient: Tensor  # (b, K, 1 + D)
    counts: Tensor  # (b, K, 2)
    wanted: Tensor | None  # (b,): which have a result; None if the host must not wait to see


def fill_gradients(
    problem: Problem, fitted: Fitted, solver: str, backend: Backend, out: Sequence[Tensor | None]
) -> None:
    """Fill dX, dy, dw and dridge, each (count, m, n) or None, for problems that fit into the work space."""
    chunk = _load(problem, fitted, solver)
    if not problem.is_wide:
        _tall(chunk, backend, out)
        return
    _wide(chunk, backend, out)
    if chunk.wanted is None:
        return
    rank, rows = chunk.counts.amax(1).unbind(-1)
    dependent = (chunk.wanted & (rank != problem.features) & (rank < rows - int(problem.intercept))).nonzero()[:, 0]
    if len(dependent):
        some = [None if t is None else t[dependent] for t in out]
        parts = chunk.origin, chunk.fit, chunk.gradient, chunk.counts, chunk.wanted
        _tall(_Chunk(problem.select(dependent), *(part[dependent] for part in parts)), backend, some)
        for whole, found in zip(out, some, strict=True):
            if whole is not None and found is not None:
                whole[dependent] = found


def _load(problem: Problem, fitted: Fitted, solver: str) -> _Chunk:
    coef, centre, level, counts, d_coef, d_intercept, d_level = (
        problem.take(t).expand(problem.count, -1, -1) for t in fitted
    )
    known = level[..., 1:].isfinite()
    fit = torch.cat([level[..., 1:], coef], -1).where(known, 0.0)
    gradient = torch.cat([d_level[..., 1:] + d_intercept, d_coef - d_intercept * centre], -1).where(known, 0.0)
    origin = torch.cat([centre[:, 0], level[..., 0]], 1).nan_to_num(0.0, 0.0, 0.0)
    return _Chunk(problem, origin, fit, gradient, counts, None if solver == "cholesky" else known.any((1, 2)))


def _tall(chunk: _Chunk, backend: Backend, out: Sequence[Tensor | None]) -> None:
    problem, origin, fit, gradient, _, wanted = chunk
    u, n, q = apply_inverse(problem, origin[:, : problem.features], gradient, backend, wanted, also=fit)
    u = u.nan_to_num_(0.0, 0.0, 0.0)
    if out[3] is not None:
        out[3].copy_(-(u[..., 1:] * fit[..., 1:]).sum((1, 2), keepdim=True))
    if n is not None and q is not None and out[0] is not None:
        fit, u = torch.cat([fit, -n], 1), torch.cat([u, q], 1)
    needs = [t is not None for t in out]
    if out[0] is not None and routing.sums_targets_first(problem, needs):
        _design_gradient(problem, Adjoint(origin, fit, u), backend, out[0])
    elif any(needs[:3]):
        backend.row_gradients(problem, Adjoint(origin, fit, u), out[:3])


def _design_gradient(problem: Problem, adjoint: Adjoint, backend: Backend, dX: Tensor) -> None:
    """The sum over the targets of r u - v coef is y u - a (t^T u + u^T t): one product with y in place of four."""
    (origin, fit, u), targets = adjoint, problem.targets
    crossed = backend.matmul(fit.mT, u)
    of_residuals = crossed if fit.shape[1] == targets else backend.matmul(fit[:, :targets].mT, u[:, :targets])
    of_terms = (of_residuals + crossed.mT)[..., 1:].neg()
    matrix = torch.cat([of_terms[:, 1:], u[:, :targets, 1:]], 1)
    for rows in spans(problem.rows, problem.count * (problem.features + targets), problem.work_space):
        data, weights = problem.row_range(rows).load()
        found = backend.matmul(data.sub_(origin[:, None]).nan_to_num_(0.0, 0.0, 0.0), matrix)
        dX[:, rows] = found.add_(of_terms[:, :1]).mul_(weights).nan_to_num_(0.0, 0.0, 0.0)


def _wide(chunk: _Chunk, backend: Backend, out: Sequence[Tensor | None]) -> None:
    """With Z the weighted, centred design and M = Z Z^T + ridge, coef = Z^T alpha for alpha = inv(M) y.

    Let beta = inv(M) Z g and n = g - Z^T beta. Then dZ = alpha n^T - beta coef^T, dy = beta and
    dridge = -alpha.beta, before the weighting and centring are undone.
    """
    (problem, origin, fit, gradient, _, wanted), (dX, dy, dw, dridge) = chunk, out
    features, ridge = problem.features, problem.ridges()[:, None, None]
    data, weights = problem.load()
    total = weights.sum(1, keepdim=True)
    root, share = weights.sqrt(), (weights / total).nan_to_num(0.0).mT * problem.intercept
    drift = data.nan_to_num_(0.0, 0.0, 0.0).new_zeros(problem.count, 1, data.shape[2])
    if problem.intercept:
        drift = share @ data.sub_(origin[:, None])
        data -= drift
    if problem.is_weighted:
        data *= root
    Z, y = data.tensor_split([features], 2)
    g = gradient[..., 1:] - gradient[..., :1] * drift[..., :features]
    right = torch.nn.functional.pad(torch.cat([y.mT, g @ Z.mT], 1), (1, 0))
    # Centring leaves M singular along sqrt(w). One more column, in y's place, fills that in.
    y[..., :1] = share.sqrt().mT * Z[:, :8].square().sum((1, 2), keepdim=True).div(8).sqrt()
    transposed = Problem(
        data[..., : features + 1].mT, data.mT[:, : features + 1, :0], None, Penalty(ridge), (problem.count,),
        features + 1, problem.rows, 0, False, Omit.NOWHERE, DOUBLE_CUTOFF, problem.dtype, problem.device,
    )  # fmt: skip
    solved = apply_inverse(transposed, torch.zeros_like(root[..., 0]), right, backend, wanted).solved
    alpha, beta = solved[..., 1:].nan_to_num_(0.0, 0.0, 0.0).chunk(2, 1)
    n, weighted_v = g.baddbmm_(beta, Z, alpha=-1), root.mT * beta + share * gradient[..., :1]
    if dX is not None:
        dX.copy_(torch.cat([root.mT * alpha, -weighted_v], 1).mT @ torch.cat([n, fit[..., 1:]], 1))
    if dy is not None:
        dy.copy_(weighted_v.mT)
    if dridge is not None:
        dridge.copy_(-(alpha * beta).sum((1, 2), keepdim=True))
    if dw is not None:  # an absent row has no alpha, but its r and v are as for a tall problem
        u = n / ridge
        u = torch.cat(
            [gradient[..., :1] / total * problem.intercept - (u * drift[..., :features]).sum(-1, keepdim=True), u], -1
        )
        backend.row_gradients(problem, Adjoint(origin, fit, u.nan_to_num_(0.0, 0.0, 0.0)), (None, None, dw))
        dw.copy_((ridge * (alpha * weighted_v).sum(1)[..., None] / (weights * root)).where(weights > 0, dw))
