"""The mean squared error and R², in float64. A NaN score passes zero gradient back."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from .faults import raise_first_fault
from .prediction import Planes, evaluate, is_recorded
from .problem import CHUNK, Problem, spans
from .transforms import is_traced


def score(problem: Problem, planes: Planes, nan_policy: str, r2: bool) -> Tensor:
    """(B, K). Large inputs go in blocks, unless autograd is recording and would keep them all anyway."""
    exact, recorded = replace(problem, dtype=torch.float64), is_recorded(problem, planes)
    width = 4 * problem.targets + (problem.features if problem.omit else 0)
    if recorded or problem.count * problem.rows * width <= CHUNK:
        result = _combine([_sums(exact, planes, r2, recorded)], r2)
    else:
        parts = [
            _combine([_sums(part.row_range(rows), planes, r2, False) for rows in spans(part.rows, width)], r2)
            for _, part in exact.chunks(problem.rows * width)
        ]
        result = torch.cat(parts).reshape(*problem.batch, problem.targets)
    checked = (nan_policy != "propagate" or problem.weights is not None) and not is_traced()
    if checked and not result.isfinite().all():
        raise_first_fault(problem, ~result.isfinite(), nan_policy, certain=False)
    return result.to(problem.dtype)


def _sums(problem: Problem, planes: Planes, r2: bool, recorded: bool) -> list[Tensor]:
    """Each (B, K): the weight, the squared error and what spoils it; for R² also y's mean and spread."""

    def take(tensor: Tensor) -> Tensor:
        return tensor.double() if problem.index is None else problem.take(tensor)

    residuals, r2 = evaluate(problem, planes), r2 and problem.rows > 0
    if problem.weights is None and not problem.omit and not recorded:  # nothing to mask
        errors = residuals.square_().sum(-2)
        sums = [torch.full_like(errors, problem.rows), errors, torch.zeros_like(errors)]
        if r2:
            y = take(problem.y)
            base, y = y[..., 0, :], y - y[..., :1, :]
            mean = y.mean(-2)
            sums += [t.expand_as(errors) for t in (base, mean, y.sub_(mean.unsqueeze(-2)).square_().sum(-2))]
        return sums

    weights = residuals.new_ones(()) if problem.weights is None else take(problem.weights)
    valid = (weights >= 0) & (weights < math.inf)
    weights = weights.where(valid, 0.0).expand_as(residuals)
    if problem.omit:
        weights = weights.where(~(take(problem.y).isnan() | take(problem.X).isnan().any(-1, keepdim=True)), 0.0)
    squares = residuals.detach().square()
    finite = squares < math.inf
    spoilt = squares.where(~finite & (weights != 0), 0.0).where(valid, math.nan).sum(-2)
    weights = weights.where(finite, weights.detach()) if recorded else weights
    total = weights.sum(-2)
    sums = [total, (weights * residuals.where(finite, 0.0).square()).sum(-2), spoilt]
    if r2:
        y = take(problem.y).where(finite, 0.0)
        base = y.detach().take_along_dim(weights.argmax(-2, keepdim=True), -2)
        mean = _ratio((weights * (y - base)).sum(-2), total, 0.0)
        sums += [base.squeeze(-2), mean, (weights * (y - base - mean.unsqueeze(-2)).square()).sum(-2)]
    return sums


def _combine(blocks: list[list[Tensor]], r2: bool) -> Tensor:
    weights, errors, spoilt, *of_y = (torch.stack(sums) for sums in zip(*blocks, strict=True))
    divisor = weights.sum(0)
    if of_y:
        bases, means, spreads = of_y
        means = bases - bases.take_along_dim(weights.argmax(0, keepdim=True), 0) + means
        between = weights * (means - _ratio((weights * means).sum(0), divisor, 0.0)).square()
        divisor = (spreads + between).sum(0)
    ratio = _ratio(errors.sum(0), divisor, math.nan).where(spoilt.sum(0) == 0, spoilt.sum(0))
    return 1 - ratio if r2 else ratio


def _ratio(numerator: Tensor, divisor: Tensor, otherwise: float) -> Tensor:
    return (numerator / divisor.where(divisor != 0, 1.0)).where(divisor != 0, otherwise)
