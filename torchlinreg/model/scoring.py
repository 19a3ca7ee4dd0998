"""The mean squared error and R², in float64. A NaN score passes zero gradient back."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..inputs.faults import raise_first_fault
from ..problem import Problem, spans
from ..problem.solution import Predictor
from ..runtime.transforms import can_read, in_memory, needs_derivative
from . import prediction
from .prediction import evaluate, is_recorded

SCORES = "mse", "r2"


def score(problem: Problem, predictor: Predictor, nan_policy: str, r2: bool) -> Tensor:
    """(B, K)."""
    recorded = is_recorded(problem, predictor)
    plain = recorded and not (r2 or problem.omit or needs_derivative(problem.weights))
    if plain and prediction.has_fused_backward(problem, predictor):
        weights = None if problem.weights is None else prediction.saveable(problem.weights)[0]
        return _MeanSquare.apply(problem, nan_policy, weights, *prediction.saveable(problem.X, problem.y, *predictor))
    fused = None if recorded else kernels.backend_for(problem).fused_evaluate(problem, predictor, "r2" if r2 else "mse")
    result, finite = fused or (_in_torch(replace(problem, dtype=torch.float64), predictor, r2, recorded), False)
    if not finite:
        explain(problem, result, nan_policy)
    return result.to(problem.dtype)


def explain(problem: Problem, scores: Tensor, nan_policy: str) -> None:
    """Raise if data that `nan_policy` forbids is behind a score (B, K) that is not finite."""
    checked = (nan_policy != "propagate" or problem.weights is not None) and can_read(scores)
    if checked and not scores.isfinite().all():
        raise_first_fault(problem, ~scores.isfinite(), nan_policy, certain=False)


class _MeanSquare(torch.autograd.Function):
    """The MSE with nothing saved but its inputs: the backward pass finds the residuals again."""

    @staticmethod
    def forward(ctx: Any, problem: Problem, nan_policy: str, weights: Tensor | None, *inputs: Tensor) -> Tensor:
        result = score(problem, Predictor(*inputs[2:]), nan_policy, r2=False)
        ctx.problem = prediction.without_data(problem)
        ctx.save_for_backward(prediction.finite_mask(result), weights, *inputs)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (scored, weights, *inputs), problem = ctx.saved_tensors, ctx.problem
        gradient = in_memory(gradient)

        def in_torch(X: Tensor, y: Tensor, *predictor: Tensor) -> Tensor:
            exact = replace(problem, X=X, y=y, weights=weights, dtype=torch.float64)
            return _in_torch(exact, Predictor(*predictor), r2=False, recorded=True)

        if prediction.is_followed(gradient):
            return None, None, None, *torch.func.vjp(in_torch, *(t.double() for t in inputs))[1](gradient.double())
        residuals = prediction.compute(replace(problem, X=inputs[0], y=inputs[1]), Predictor(*inputs[2:]))
        finite = prediction.finite_mask(residuals) if scored is None else scored.unsqueeze(-2) & residuals.isfinite()
        residuals.mul_(gradient.unsqueeze(-2) * (2 / problem.rows if weights is None else 2))
        if weights is not None:
            residuals.mul_(weights / weights.sum(-2, keepdim=True, dtype=torch.float64))
        return None, None, None, *prediction.pull_back(problem, inputs, residuals, finite, ctx.needs_input_grad[3:])


def _in_torch(problem: Problem, predictor: Predictor, r2: bool, recorded: bool) -> Tensor:
    """Large inputs go in blocks, unless autograd is recording and would keep them all anyway."""
    width = 4 * problem.targets + (problem.features if problem.omit else 0)
    if recorded or problem.count * problem.rows * width <= problem.work_space:
        return _combine([_sums(problem, predictor, r2, recorded)], r2)
    runs = list(spans(problem.rows, width, problem.work_space))
    parts = [
        _combine([_sums(part.row_range(rows), predictor, r2, False) for rows in runs], r2)
        for _, part in problem.chunks(problem.rows * width)
    ]
    return torch.cat(parts).reshape(*problem.batch, problem.targets)


def _sums(problem: Problem, predictor: Predictor, r2: bool, recorded: bool) -> list[Tensor]:
    """Each (B, K): the weight, the squared error and what spoils it; for R² also y's mean and spread."""

    def take(tensor: Tensor) -> Tensor:
        return tensor.double() if problem.index is None else problem.take(tensor)

    residuals, r2 = evaluate(problem, predictor), r2 and problem.rows > 0
    weights = None if problem.weights is None else take(problem.weights)
    # On the CPU it costs nothing to wait and see whether anything has to be masked.
    if not recorded and not problem.omit and (weights is None or (weights.is_cpu and problem.rows)):
        errors = _weighted_sum(residuals.square(), weights)
        if weights is None or (math.isfinite(errors.sum()) and weights.numel() and weights.amin() >= 0):
            total = errors.new_full((), problem.rows) if weights is None else weights.sum(-2)
            sums = [total, errors, errors.new_zeros(())]
            return sums + _spread(take(problem.y), weights, total) if r2 else sums

    weights = residuals.new_ones(()) if weights is None else weights
    valid = (weights >= 0) & (weights < math.inf)
    weights = weights.where(valid, 0.0).expand_as(residuals)
    if problem.omit:
        weights = weights.where(~(take(problem.y).isnan() | take(problem.X).isnan().any(-1, keepdim=True)), 0.0)
    squares = residuals.detach().square()
    finite = squares < math.inf
    spoilt = squares.where(~finite & (weights != 0), 0.0).where(valid, math.nan).sum(-2)
    weights = weights.where(finite, weights.detach()) if recorded else weights
    total = weights.sum(-2)
    sums = [total, _weighted_sum(residuals.where(finite, 0.0).square(), weights), spoilt]
    return sums + _spread(take(problem.y).where(finite, 0.0), weights, total) if r2 else sums


def _spread(y: Tensor, weights: Tensor | None, total: Tensor) -> list[Tensor]:
    """A row of y, the mean less that row, and the squares about the mean: exactly 0 for a constant."""
    base = y[..., :1, :] if weights is None else y.take_along_dim(weights.argmax(-2, keepdim=True), -2)
    y = y - base.detach()
    mean = _ratio(_weighted_sum(y, weights), total, 0.0)
    return [base.detach().squeeze(-2), mean, _weighted_sum((y - mean.unsqueeze(-2)).square(), weights)]


def _weighted_sum(values: Tensor, weights: Tensor | None) -> Tensor:
    return (values if weights is None else values * weights).sum(-2)


def _combine(blocks: list[list[Tensor]], r2: bool) -> Tensor:
    divisor, errors, spoilt, *of_y = blocks[0] if len(blocks) == 1 else _merge(blocks)
    ratio = _ratio(errors, of_y[-1] if of_y else divisor, math.nan).where(spoilt == 0, spoilt)
    return 1 - ratio if r2 else ratio


def _merge(blocks: list[list[Tensor]]) -> list[Tensor]:
    """The sums over all rows. Of y's, only the spread is left."""
    stacked = (torch.stack([t.expand_as(blocks[0][1]) for t in sums]) for sums in zip(*blocks, strict=True))
    weights, errors, spoilt, *of_y = stacked
    sums = [weights.sum(0), errors.sum(0), spoilt.sum(0)]
    if of_y:
        bases, means, spreads = of_y
        means = bases - bases.take_along_dim(weights.argmax(0, keepdim=True), 0) + means
        between = weights * (means - _ratio((weights * means).sum(0), sums[0], 0.0)).square()
        sums.append((spreads + between).sum(0))
    return sums


def _ratio(numerator: Tensor, divisor: Tensor, otherwise: float) -> Tensor:
    return (numerator / divisor.where(divisor != 0, 1.0)).where(divisor != 0, otherwise)
