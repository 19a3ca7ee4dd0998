"""The mean squared error and R², and their derivatives. A NaN score passes zero gradient back."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..inputs.faults import raise_first_fault
from ..inputs.screening import check_values
from ..kernels.portable.evaluation import evaluate, evaluate_with
from ..problem import Problem
from ..problem.membership import Membership
from ..problem.solution import Predictor
from ..problem.weights import has_extremes
from ..runtime.transforms import can_read, in_memory, needs_derivative
from . import prediction


def score(
    problem: Problem, predictor: Predictor, nan_policy: str, r2: bool,
    intercept: Tensor | None = None, members: Membership | None = None,
) -> Tensor:  # fmt: skip
    """(B, K), or (G, K) for groups. See `prediction.evaluate` for the last two arguments."""
    name = "r2" if r2 else "mse"
    direct = intercept is not None or not prediction.is_recorded(problem, predictor)
    if direct:
        scores = kernels.backend_for(problem).evaluate(problem, predictor, name, intercept, members)
    elif (
        r2
        or members
        or problem.omit
        or needs_derivative(problem.weights)
        or not prediction.has_fused_backward(problem, predictor)
    ):
        scores = evaluate_with(prediction.evaluate, problem, predictor, name, members, whole=True)
    else:
        weights = None if problem.weights is None else prediction.saveable(problem.weights)[0]
        return _MeanSquare.apply(problem, nan_policy, weights, *prediction.saveable(problem.X, problem.y, *predictor))
    doubtful = can_read(scores) and explain(problem, scores, nan_policy, by_problem=members is None)
    if doubtful and direct and has_extremes(problem.weights):  # the kernels leave those to plain torch
        return evaluate(problem, predictor, name, intercept, members)
    return scores


def explain(problem: Problem, scores: Tensor, nan_policy: str, by_problem: bool = True) -> bool:
    """Raise if data that `nan_policy` forbids is behind a score that is not finite. Returns whether it has looked."""
    if nan_policy == "propagate" and problem.weights is None:
        return False
    if math.isfinite((scores if scores.numel() == 1 else scores.sum()).item()):
        return False
    if by_problem:
        raise_first_fault(problem, ~scores.isfinite(), nan_policy, certain=False)
    else:  # a group or series without rows is common, and this clears sound data sooner
        check_values(problem, nan_policy)
    return True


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
            return evaluate_with(prediction.evaluate, exact, Predictor(*predictor), "mse", None, whole=True)

        if prediction.is_followed(gradient):
            return None, None, None, *torch.func.vjp(in_torch, *(t.double() for t in inputs))[1](gradient.double())
        residuals = prediction.evaluate(replace(problem, X=inputs[0], y=inputs[1]), Predictor(*inputs[2:]))
        finite = prediction.finite_mask(residuals) if scored is None else scored.unsqueeze(-2) & residuals.isfinite()
        residuals.mul_(gradient.unsqueeze(-2) * (2 / problem.rows if weights is None else 2))
        if weights is not None:
            residuals.mul_(weights / weights.sum(-2, keepdim=True, dtype=torch.float64))
        return None, None, None, *prediction.pull_back(problem, inputs, residuals, finite, ctx.needs_input_grad[3:])
