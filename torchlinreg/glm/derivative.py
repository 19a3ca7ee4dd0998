"""The derivatives of a minimum, under any loss.

A Newton step from the minimum stays there, and to first order it does not matter where the step starts. So the minimum
has the derivatives of that one step with its start held fixed. The step is a weighted regression, which
`derivatives` can differentiate. That holds for any data, so differentiating it again gives the higher orders.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import derivatives
from ..model import prediction
from ..problem import Omit, Problem
from ..problem.loss import Loss
from ..problem.penalty import Penalty
from ..problem.solution import Predictor, Solution
from ..problem.tolerances import DOUBLE_CUTOFF
from ..runtime.transforms import has_tangent, in_memory, is_transformed, needs_derivative


def newton_regression(problem: Problem, loss: Loss, predictor: Predictor) -> Problem:
    """Newton's step from `predictor`, which has a centre for each target, in operations that autograd follows.

    Each target is a problem of its own, on a new last batch dimension. The targets and the weights are float64, and a
    row that is absent or has no score has the weight 0.
    """
    problem, loss = replace(problem.target_by_target(), omit=Omit.NOWHERE, compensated=False), loss.target_by_target()
    design = replace(problem.with_targets(problem.y.detach()[..., :0]), weights=None, dtype=torch.float64)
    scores, y = prediction.evaluate(design, Predictor(*(t.unsqueeze(-2) for t in predictor))), problem.y.double()
    usable = scores.isfinite() & y.isfinite()
    scores = scores.where(usable, 0.0)
    steps, weights = loss.step(scores, loss.encode(y.where(usable, 0.0)))
    weights = weights if problem.weights is None else weights * problem.weights
    return replace(problem, y=scores + steps, weights=weights.where(usable, 0.0))


def detached(problem: Problem, loss: Loss) -> tuple[Problem, Loss]:
    """As the solvers take them."""
    inputs = _inputs_of(problem, loss)
    if is_transformed() or any(map(has_tangent, inputs)):
        raise ValueError(
            "a fit under a loss other than the square cannot run in forward mode or under a transform of torch.func; "
            "use backward or torch.autograd.grad, and pass any batch dimensions to it directly"
        )
    return _with_inputs(problem, loss, [t.detach() if isinstance(t, Tensor) else t for t in inputs])


def with_gradients(solution: Solution, problem: Problem, loss: Loss, predictor: Predictor) -> Solution:
    """The `solution`, which is `predictor` rounded, as a function of whatever requires grad."""
    if not any(map(needs_derivative, inputs := _inputs_of(problem, loss))):
        return solution
    if (solution.rank == problem.features).all():  # Newton's weights must not make the design look collinear
        problem = replace(problem, cutoff=DOUBLE_CUTOFF, coarse=None)
    inputs = [prediction.saveable(t)[0] if isinstance(t, Tensor) else t for t in inputs]
    found = _Minimum.apply(*_with_inputs(problem, loss, [None] * len(inputs)), predictor, *inputs)
    coef, level = ((t - t.detach()).nan_to_num(0.0) for t in found)  # zeros that carry the gradients

    def value_at(point: Tensor) -> Tensor:
        rise = (point - predictor.centre).nan_to_num(0.0, 0.0, 0.0) * coef
        return (level.sum(-1) + rise.sum(-1)).to(problem.dtype)

    return solution._replace(
        coef=solution.coef + coef.to(problem.dtype),
        intercept=solution.intercept + value_at(coef.new_zeros(())),
        level=solution.level + pad(value_at(solution.centre)[..., None], (1, 0)),
    )


class _Minimum(torch.autograd.Function):
    """The slopes and the level of a predictor that has been found already. Nothing is kept for each row."""

    @staticmethod
    def forward(ctx: Any, problem: Problem, loss: Loss, predictor: Predictor, *inputs: Any) -> Any:
        coef, level = predictor.coef.clone(), predictor.level.clone()
        ctx.problem, ctx.loss, ctx.numbers = problem, loss, [None if isinstance(t, Tensor) else t for t in inputs]
        ctx.save_for_backward(coef, predictor.centre, level, *(t if isinstance(t, Tensor) else None for t in inputs))
        return coef, level

    @staticmethod
    def backward(ctx: Any, d_coef: Tensor, d_level: Tensor) -> Any:
        (coef, centre, level, *saved), needs = ctx.saved_tensors, ctx.needs_input_grad[3:]
        is_followed = torch.is_grad_enabled()
        start = Predictor(*(t if is_followed else t.detach() for t in (coef, centre, level)))
        with torch.enable_grad():
            # The gradients stop at these views, so they do not come back here through the start.
            inputs = [number if t is None else t.view_as(t) for t, number in zip(saved, ctx.numbers, strict=True)]
            regression = newton_regression(*_with_inputs(ctx.problem, ctx.loss, inputs), start)
            step = derivatives.solve(replace(regression, dtype=torch.float64), "auto", "propagate").targets_rejoined()
            value = step.level.sum(-1) + ((centre - step.centre).nan_to_num(0.0, 0.0, 0.0) * step.coef).sum(-1)
        wanted = [t for t, need in zip(inputs, needs, strict=True) if need]
        given = in_memory(d_coef), in_memory(d_level)[..., 1]
        if not value.requires_grad:  # as where only the labels do
            return (None,) * len(ctx.needs_input_grad)
        found = iter(torch.autograd.grad((step.coef, value), wanted, given, None, is_followed, allow_unused=True))
        return None, None, None, *(next(found) if need else None for need in needs)


def _inputs_of(problem: Problem, loss: Loss) -> list[Any]:
    return [problem.X, problem.y, problem.weights, loss.parameter, *problem.penalty]


def _with_inputs(problem: Problem, loss: Loss, inputs: list[Any]) -> tuple[Problem, Loss]:
    X, y, weights, parameter, *penalty = inputs
    return replace(problem, X=X, y=y, weights=weights, penalty=Penalty(*penalty)), replace(loss, parameter=parameter)
