"""Predictions and residuals, computed in float64 from the model's centre.

Where a value is not finite, the gradient that passes through it is zero.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..inputs.arguments import broadcast_batches, with_batch_dims
from ..inputs.memory import check_room
from ..problem import Omit, Problem, spans
from ..problem.solution import Predictor
from ..runtime.pages import on_huge_pages
from ..runtime.transforms import in_memory, is_batched, is_forward_mode, is_traced, needs_derivative

_NOTHING = torch.empty(0, device="cpu")


def line_up(problem: Problem, predictor: Predictor) -> tuple[Problem, Predictor]:
    """Give the data and the model the same batch dimensions, and the results their dtype."""
    batch = broadcast_batches(X=problem.X, y=problem.y, weights=problem.weights, model=predictor.coef)
    X, y = with_batch_dims(problem.X, batch), with_batch_dims(problem.y, batch)
    weights = None if problem.weights is None else with_batch_dims(problem.weights, batch)
    dtype = torch.promote_types(problem.dtype, predictor.coef.dtype)
    problem = replace(problem, X=X, y=y, weights=weights, batch=batch, dtype=dtype)
    return problem, Predictor(*(with_batch_dims(part, batch) for part in predictor))


def _with_common_centre(X: Tensor, predictor: Predictor) -> Predictor:
    """In torch, models that share an X get one centre, or X would be copied for each of them.

    It is that of theirs which lies nearest to zero, so that no model's is spoilt by another's outlier, but within the
    range of X, so that none is spoilt by another's data near zero. Models without an answer have no say.
    """
    coef, centre, level = predictor
    axes = [axis for axis in range(X.ndim - 2) if X.shape[axis] == 1 and centre.shape[axis] > 1]
    if not (axes and X.shape[-2]):
        return predictor
    answered = level[..., 1:].isfinite()
    common = centre.double().where(answered if centre.shape[-2] > 1 else answered.any(-2, keepdim=True), math.inf)
    for axis in axes:
        common = common.take_along_dim(common.abs().argmin(axis, keepdim=True), axis)
    common = common.nan_to_num(0.0, 0.0, 0.0)
    if X.dtype.is_signed:  # torch has no extremes of unsigned integers
        lowest, highest = (extreme(X.detach(), -2, keepdim=True).double() for extreme in (torch.amin, torch.amax))
        common = common.fmax(lowest).fmin(highest).nan_to_num(0.0, 0.0, 0.0)
    rise = ((common - centre).nan_to_num(0.0, 0.0, 0.0) * coef).sum(-1, keepdim=True)
    return Predictor(coef, common, level + torch.nn.functional.pad(rise, (1, 0)))


def is_recorded(problem: Problem, predictor: Predictor) -> bool:
    """Whether autograd or a transform follows the computation, which must then be done in one piece."""
    return is_traced() or any(needs_derivative(t) for t in (problem.X, problem.y, problem.weights, *predictor))


def check_size(problem: Problem, predictor: Predictor) -> None:
    size = problem.count * problem.rows * predictor.coef.shape[-2] * problem.dtype.itemsize
    check_room("the predictions", size, problem.device, X=problem.X, model=predictor.coef)


def evaluate(problem: Problem, predictor: Predictor) -> Tensor:
    """(B, N, K) for the problems meant: the residuals, or the predictions if there are no targets."""
    check_size(problem, predictor)
    if not is_recorded(problem, predictor):
        return compute(problem, predictor)
    predictor = _with_common_centre(problem.X, predictor)
    if has_fused_backward(problem, predictor):
        return _Evaluate.apply(problem, *saveable(problem.X, problem.y, *predictor))
    return _differentiable(problem.X, problem.y, *predictor).to(problem.dtype)


def has_fused_backward(problem: Problem, predictor: Predictor) -> bool:
    """Whether `pull_back` can serve: in plain autograd, with one X for each model and one centre for its targets."""
    own_design = problem.X.shape[:-2] == problem.batch and predictor.centre.shape[-2] == 1
    empty = not (problem.count and problem.rows and predictor.coef.shape[-2])
    return own_design and not (empty or is_traced() or is_forward_mode())


def saveable(*tensors: Tensor) -> list[Tensor]:
    return [t.clone() if t.is_inference() else t for t in tensors]


def compute(problem: Problem, predictor: Predictor) -> Tensor:
    """`evaluate` with no derivative."""
    kind = "residuals" if problem.targets else "predictions"
    if fused := kernels.backend_for(problem).fused_evaluate(problem, predictor, kind):
        return fused[0]
    predictor = _with_common_centre(problem.X, predictor)
    targets, centres = predictor.coef.shape[-2], predictor.centre.shape[-2]
    sharing = max(problem.count, 1) if problem.X.shape[:-2].numel() == centres == 1 else 1
    width = 3 * targets + problem.features * centres // sharing
    if problem.index is None and problem.count * problem.rows * width <= problem.work_space:
        return _from_centre(*(t.double() for t in (problem.X, problem.y, *predictor))).to(problem.dtype)
    out = on_huge_pages(torch.empty(problem.count, problem.rows, targets, dtype=problem.dtype, device=problem.device))
    for place, part in problem.chunks(problem.rows * width):
        own = [part.take(t) for t in predictor]
        for rows in spans(part.rows, width, problem.work_space):
            data = part.row_range(rows)
            out[place, rows] = _from_centre(part.take(data.X), part.take(data.y), *own)
    return out.reshape(*problem.shape, problem.rows, targets)


def _from_centre(X: Tensor, y: Tensor, coef: Tensor, centre: Tensor, level: Tensor) -> Tensor:
    if centre.shape[-2] == 1:
        X = X - centre  # matmul would copy a shared design for each model, which einsum does not
        rise = X @ coef.mT if X.shape[:-2] == coef.shape[:-2] else torch.einsum("...nd,...kd->...nk", X, coef)
    else:
        rise = ((X.unsqueeze(-2) - centre.unsqueeze(-3)) * coef.unsqueeze(-3)).sum(-1)
    base, offset = level.unsqueeze(-3).unbind(-1)
    return (y - base) - (rise + offset) if y.shape[-1] else (rise + offset) + base


def _differentiable(*inputs: Tensor) -> Tensor:
    inputs = tuple(t.double() for t in inputs)
    plain = _from_centre(*(t.detach() for t in inputs))
    return _from_centre(*(t.where(t.isfinite(), 0.0) for t in inputs)).where(plain.isfinite(), plain)


class _Evaluate(torch.autograd.Function):
    """`_differentiable` in one pass each way, with no float64 copy of X."""

    @staticmethod
    def forward(ctx: Any, problem: Problem, *inputs: Tensor) -> Tensor:
        out = compute(problem, Predictor(*inputs[2:]))
        ctx.problem = without_data(problem)
        ctx.save_for_backward(finite_mask(out), *inputs)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (finite, *inputs), gradient = ctx.saved_tensors, in_memory(gradient)
        if is_followed(gradient):
            return None, *torch.func.vjp(_differentiable, *(t.double() for t in inputs))[1](gradient.double())
        return None, *pull_back(ctx.problem, inputs, gradient, finite, ctx.needs_input_grad[1:])


def without_data(problem: Problem) -> Problem:
    """What a backward pass may keep beside its saved tensors."""
    return replace(problem, X=_NOTHING, y=_NOTHING, weights=None, omit=Omit.NOWHERE)


def finite_mask(values: Tensor) -> Tensor | None:
    """None if all are. On the CPU it costs nothing to wait and see, and it saves the masking."""
    return None if values.is_cpu and math.isfinite(values.sum()) else values.isfinite()


def is_followed(gradient: Tensor) -> bool:
    """Whether a backward pass is itself differentiated, traced or mapped."""
    return torch.is_grad_enabled() or is_traced() or is_forward_mode() or is_batched(gradient)


def pull_back(
    problem: Problem, inputs: Sequence[Tensor], gradient: Tensor, finite: Tensor | None, needs: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """The gradients of X, y and the planes, from that of the values, which were finite where `finite` is."""
    (X, y, coef, centre, _), dX, d_coef, d_level = inputs, None, None, None
    if finite is not None:
        gradient, coef, centre = gradient.where(finite, 0.0), *(t.nan_to_num(0.0, 0.0, 0.0) for t in (coef, centre))
    if needs[0]:
        slopes = -coef if y.shape[-1] else coef
        dX = _design_gradient(problem, X, gradient, slopes)
    if needs[2] or needs[4]:
        weights = None if finite is None else finite.any(-1, keepdim=True)
        sums = _term_products(replace(problem, X=X, y=gradient, weights=weights, targets=gradient.shape[-1]), centre)
        sums = sums.neg_() if y.shape[-1] else sums
        d_coef, d_level = sums[..., 1:], sums[..., :1].expand(*sums.shape[:-1], 2)
    return dX, gradient if needs[1] else None, d_coef, None, d_level


def _design_gradient(problem: Problem, X: Tensor, gradient: Tensor, slopes: Tensor) -> Tensor:
    if slopes.shape[-2] == 1:
        return torch.mul(gradient, slopes, out=on_huge_pages(gradient.new_empty(X.shape)))
    left, right = (
        t.double().expand(*problem.batch, -1, -1).reshape(problem.count, *t.shape[-2:]) for t in (gradient, slopes)
    )
    return kernels.backend_for(replace(problem, X=X)).matmul(left, right).view(X.shape)


def _term_products(problem: Problem, centre: Tensor) -> Tensor:
    """sum(w y [1, x - centre]), as (B, K, 1 + D)."""
    backend, terms, targets = kernels.backend_for(problem), problem.features + 1, problem.targets
    shifts = centre.new_zeros(*problem.batch, 1, problem.features + targets, dtype=torch.float64)
    shifts[..., : problem.features] = centre
    shifts = shifts.view(problem.count, -1)
    parts = [
        backend.residual_products(part, shifts[place], shifts.new_zeros(part.count, targets, terms))
        for place, part in problem.chunks(4 * (terms + 8) * (targets + 8))
    ]
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).reshape(*problem.batch, targets, terms)
