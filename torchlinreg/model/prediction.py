"""Predictions and residuals, and their derivatives.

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
from ..kernels.portable.evaluation import evaluate_with, from_centre, with_common_centre
from ..problem import Omit, Problem
from ..problem.membership import Membership
from ..problem.solution import Predictor
from ..runtime.pages import on_huge_pages
from ..runtime.transforms import in_memory, is_batched, is_forward_mode, is_traced, needs_derivative

_NOTHING = torch.empty(0, device="cpu")


def line_up(problem: Problem, predictor: Predictor, by_row: bool = False) -> tuple[Problem, Predictor]:
    """Give the data and the model the same batch dimensions, and the results their dtype.

    `by_row`: the model's last batch dimension stays apart, as it holds the fits among which the rows choose.
    """
    coef = predictor.coef
    if coef.dtype is problem.dtype and tuple(coef.shape)[: -2 - by_row] == problem.batch:
        return problem, predictor
    model = predictor.level[..., 0] if by_row else coef
    batch = broadcast_batches(X=problem.X, y=problem.y, weights=problem.weights, model=model)
    X, y = with_batch_dims(problem.X, batch), with_batch_dims(problem.y, batch)
    weights = None if problem.weights is None else with_batch_dims(problem.weights, batch)
    dtype = torch.promote_types(problem.dtype, coef.dtype)
    if batch and model.ndim == 2:
        predictor = Predictor(*(part[(None,) * len(batch)] for part in predictor))
    return replace(problem, X=X, y=y, weights=weights, batch=batch, dtype=dtype), predictor


def is_recorded(problem: Problem, tensors: Sequence[Tensor]) -> bool:
    """Whether autograd or a transform follows the data or the model's `tensors`, which must then go in one piece."""
    return is_traced() or any(map(needs_derivative, (problem.X, problem.y, problem.weights, *tensors)))


def evaluate(
    problem: Problem, predictor: Predictor, intercept: Tensor | None = None, members: Membership | None = None
) -> Tensor:
    """(B, N, K) for the problems meant: the residuals, or the predictions if there are no targets.

    The arguments are those of `Backend.evaluate`. An `intercept` is given only if nothing `is_recorded`.
    """
    size = problem.count * problem.rows * predictor.coef.shape[-2] * problem.dtype.itemsize
    check_room("the predictions", size, problem.device, X=problem.X, model=predictor.coef)
    if intercept is not None or not is_recorded(problem, predictor):
        return kernels.backend_for(problem).evaluate(problem, predictor, None, intercept, members)
    if members is not None:
        return evaluate_with(evaluate, problem, predictor, None, members, whole=True)
    predictor = with_common_centre(problem.X, predictor)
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


def _differentiable(*inputs: Tensor) -> Tensor:
    inputs = tuple(t.double() for t in inputs)
    plain = from_centre(*(t.detach() for t in inputs))
    return from_centre(*(t.where(t.isfinite(), 0.0) for t in inputs)).where(plain.isfinite(), plain)


class _Evaluate(torch.autograd.Function):
    """`_differentiable` in one pass each way, with no float64 copy of X."""

    @staticmethod
    def forward(ctx: Any, problem: Problem, *inputs: Tensor) -> Tensor:
        out = kernels.backend_for(problem).evaluate(problem, Predictor(*inputs[2:]))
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
    """The gradients of X, y and the predictor, from that of the values, which were finite where `finite` is."""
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
