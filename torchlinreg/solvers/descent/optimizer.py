"""The caller's own optimizer, on each problem's mean error, from zero and in the caller's units."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .objective import Objective

MakeOptimizer = Callable[[list[Tensor]], torch.optim.Optimizer]

# The errors are summed afresh at one step in this many. In between they follow from the gradients, at no cost.
STEPS_BETWEEN_SUMS = 16


def descend(
    objective: Objective, make: MakeOptimizer, steps: int, report: Callable[[Tensor], None]
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The coefficients, their plane's height (b, K) above the mean, and the errors at the start and after each step."""
    problem, columns = objective.problem, objective.columns
    x_mean, y_mean = (columns.origin + columns.drift).tensor_split([problem.features], 1)
    coef = torch.zeros_like(objective.units, requires_grad=True)
    intercept = torch.zeros_like(y_mean, requires_grad=problem.intercept)
    optimizer = make([coef, intercept] if problem.intercept else [coef])
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must return a torch.optim optimizer, got {type(optimizer).__name__}")

    def height() -> Tensor:
        return (intercept + (coef * x_mean[:, None]).sum(-1) - y_mean).masked_fill(objective.absent, 0.0)

    def height_errors() -> Tensor:
        """The columns are centred, so these add to theirs."""
        return objective.standardised(height()).square() / 2

    def closure() -> Any:
        optimizer.zero_grad()
        with torch.enable_grad():
            slopes = coef * objective.units
            errors = objective.errors(slopes, afresh=step % STEPS_BETWEEN_SUMS == 0) + height_errors()
            total = objective.as_mean(errors + objective.penalty(slopes)).sum()
            total.backward()
        if len(history) == step:  # an optimizer may call this several times, of which the first is before it moves
            history.append(errors.detach())
        return total

    history: list[Tensor] = []
    for step in range(steps):
        optimizer.step(closure)
        if len(history) == step:
            closure()
        report(history[-1])
    history.append(objective.summed_errors(coef * objective.units) + height_errors())
    return coef.detach(), height(), history
