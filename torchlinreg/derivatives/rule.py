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

from .. import kernels
from ..kernels import Backend
from ..problem import Omit, Problem
from ..summaries import Adjoint
from ..tolerances import DOUBLE_CUTOFF
from .inverse import apply_inverse


class Fitted(NamedTuple):
    """A solution and the gradients of its results, each (B, K or 1, n)."""

    coef: Tensor
    centre: Tensor
    level: Tensor
    counts: Tensor
    d_coef: Tensor
    d_intercept: Tensor
    d_level: Tensor


class _Chunk(NamedTuple):
    """The same in float64 as lines over [1, x - centre], with zeros for the results that are NaN."""

    problem: Problem
    origin: Tensor  # (b, D + K)
    fit: Tensor  # (b, K, 1 + D)
    gradient: Tensor  # (b, K, 1 + D)
    counts: Tensor  # (b, K, 2)
    wanted: Tensor | None  # (b,): which have a result; None if the host must not wait to see


def gradients(problem: Problem, fitted: Fitted, needs: Sequence[bool], solver: str) -> list[Tensor | None]:
    """Those of X, y, weights and ridge that are needed, shaped like them."""
    inputs = _inputs(problem)
    if fitted.centre.shape[-2] > 1:
        apart = Fitted(*(part.unsqueeze(-2) for part in fitted))
        dX, dy, dw, dridge = gradients(problem.target_by_target(), apart, needs, solver)
        found = [dX, None if dy is None else dy.squeeze(-1).mT, dw, dridge]
    elif shared := _shared_axes(problem, fitted):
        found = _as_targets(problem, fitted, needs, solver, shared)
    else:
        found = _by_chunks(problem, fitted, needs, solver)
    return [
        None if d is None else d.reshape(t.shape).to(t.dtype).contiguous() for d, t in zip(found, inputs, strict=True)
    ]


def _inputs(problem: Problem) -> list[Tensor]:
    return [problem.X, problem.y, problem.weights, problem.ridge]  # type: ignore[list-item]


def _shared_axes(problem: Problem, fitted: Fitted) -> list[int]:
    """Along these the gradients of the design add up, just as they do over its targets."""
    design = [t for t in (problem.X, problem.weights, problem.ridge) if isinstance(t, Tensor)]
    return [
        axis
        for axis, size in enumerate(problem.batch)
        if size > 1 and not problem.omit and problem.y.shape[axis] == size and all(t.shape[axis] == 1 for t in design)
    ]


def _as_targets(
    problem: Problem, fitted: Fitted, needs: Sequence[bool], solver: str, shared: list[int]
) -> list[Tensor | None]:
    batch = problem.batch
    own = [axis for axis in range(len(batch)) if axis not in shared]
    kept = [1 if axis in shared else size for axis, size in enumerate(batch)]

    def join(t: Tensor) -> Tensor:
        """(B, K, n), with the shared axes moved into K."""
        return t.expand(*batch, -1, -1).permute(*own, *shared, -2, -1).reshape(*kept, -1, t.shape[-1])

    joined = Fitted(*map(join, fitted))
    # Each problem's centre is the same mean, but may have been rounded from another sum.
    centre = joined.centre.nan_to_num(-math.inf).amax(-2, keepdim=True)
    moved = ((centre - joined.centre).repeat_interleave(problem.targets, -2)).double()
    offset = joined.level[..., 1] + (moved * joined.coef).sum(-1)
    joined = joined._replace(
        centre=centre,
        level=torch.stack([joined.level[..., 0].double(), offset], -1),
        d_coef=joined.d_coef - joined.d_level[..., 1:] * moved,
    )
    dX, dy, dw, dridge = _by_chunks(
        replace(problem.with_targets(join(problem.y.mT).mT), batch=tuple(kept)), joined, needs, solver
    )
    if dy is not None:
        sizes = [batch[axis] for axis in (*own, *shared)]
        dy = dy.mT.reshape(*sizes, problem.targets, problem.rows).movedim(list(range(len(batch))), own + shared).mT
    return [dX, dy, dw, dridge]


def _by_chunks(problem: Problem, fitted: Fitted, needs: Sequence[bool], solver: str) -> list[Tensor | None]:
    """Each gradient as (count, m, n). An input that problems share gets the sum over them."""
    inputs, backend = _inputs(problem), kernels.backend_for(problem)
    empty = not (problem.rows and problem.targets and problem.count)
    own = [
        need and t.shape[:-2] == problem.batch and t.device == problem.device
        for t, need in zip(inputs, needs, strict=True)
    ]
    totals = [
        t.new_empty(math.prod(t.shape[:-2]), *t.shape[-2:], dtype=torch.promote_types(t.dtype, torch.float32))
        if need
        else None
        for t, need in zip(inputs, needs, strict=True)
    ]
    for total, direct in zip(totals, own, strict=True):
        if total is not None and (empty or not direct):
            total.zero_()
    numbers_each = (problem.features + 1) * (
        8 * problem.targets + (problem.rows if problem.is_wide else problem.features)
    )
    numbers_each += sum(
        math.prod(t.shape[1:]) for t, direct in zip(totals, own, strict=True) if t is not None and not direct
    )
    for place, part in [] if empty else problem.chunks(numbers_each):
        out = [
            None if t is None else t[place] if direct else t.new_empty(part.count, *t.shape[1:], device=part.device)
            for t, direct in zip(totals, own, strict=True)
        ]
        (_wide if problem.is_wide else _tall)(_load(part, fitted, solver), backend, out)
        for tensor, total, found, direct in zip(inputs, totals, out, own, strict=True):
            if total is not None and found is not None and not direct:
                _add_up(total, found.to(total.device), tensor.shape[:-2], problem.batch, place)
    return totals


def _add_up(total: Tensor, found: Tensor, shape: tuple[int, ...], batch: tuple[int, ...], place: slice) -> None:
    if len(total) == 1:
        total += found.sum(0)
    else:
        owners = torch.arange(len(total), device=total.device).reshape(shape).expand(batch).flatten()[place]
        total.index_put_((owners,), found, accumulate=True)  # unlike index_add_, it is repeatable on CUDA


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
    if any(wanted is not None for wanted in out[:3]):
        backend.row_gradients(problem, Adjoint(origin, fit, u), out[:3])


def _wide(chunk: _Chunk, backend: Backend, out: Sequence[Tensor | None]) -> None:
    """With Z the weighted, centred design and M = Z Z^T + ridge, coef = Z^T alpha for alpha = inv(M) y.

    Let beta = inv(M) Z g and n = g - Z^T beta. Then dZ = alpha n^T - beta coef^T, dy = beta and
    dridge = -alpha.beta, before the weighting and centring are undone.
    """
    (problem, origin, fit, gradient, counts, wanted), (dX, dy, dw, dridge) = chunk, out
    features, ridge = problem.features, problem.ridges()[:, None, None]
    data, weights = problem.load()
    total = weights.sum(1, keepdim=True)
    root, share = weights.sqrt(), (weights / total).nan_to_num(0.0).mT * problem.intercept
    drift = data.nan_to_num_(0.0, 0.0, 0.0).new_zeros(problem.count, 1, data.shape[2])
    if problem.intercept:
        drift = share @ data.sub_(origin[:, None])
        data -= drift
    if problem.weights is not None or problem.omit:
        data *= root
    Z, y = data.tensor_split([features], 2)
    g = gradient[..., 1:] - gradient[..., :1] * drift[..., :features]
    right = torch.nn.functional.pad(torch.cat([y.mT, g @ Z.mT], 1), (1, 0))
    # Centring leaves M singular along sqrt(w). One more column, in y's place, fills that in.
    y[..., :1] = share.sqrt().mT * Z[:, :8].square().sum((1, 2), keepdim=True).div(8).sqrt()
    transposed = Problem(
        data[..., : features + 1].mT, data.mT[:, : features + 1, :0], None, ridge, (problem.count,), features + 1,
        problem.rows, 0, False, Omit.NOWHERE, DOUBLE_CUTOFF, problem.dtype, problem.device,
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

    rank, rows = counts.amax(1).unbind(-1)
    dependent = (
        [] if wanted is None else (wanted & (rank != features) & (rank < rows - int(problem.intercept))).nonzero()[:, 0]
    )
    if len(dependent):
        some = [None if t is None else t[dependent] for t in out]
        _tall(_Chunk(problem.select(dependent), *(t[dependent] for t in chunk[1:])), backend, some)
        for whole, found in zip(out, some, strict=True):
            if whole is not None:
                whole[dependent] = found
