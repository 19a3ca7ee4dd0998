"""Predictions, residuals and scores: differentiable torch, in float64, from the model's centre.

Where a value is NaN, the gradient that passes through it is zero. Large inputs are taken in blocks,
unless autograd is recording and would keep them all anyway.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .arguments import broadcast_batches, with_batch_dims
from .faults import raise_first_fault
from .problem import CHUNK, Problem, spans


class Planes(NamedTuple):
    """The parts of a `Solution` that a prediction needs."""

    coef: Tensor  # (B, K, D)
    centre: Tensor  # (B, 1 or K, D)
    level: Tensor  # (B, K, 2)


class _Block(NamedTuple):
    X: Tensor
    y: Tensor  # with no targets when only predicting
    weights: Tensor | None
    planes: Planes
    recording: bool


def line_up(problem: Problem, planes: Planes) -> tuple[Problem, Planes]:
    """Give the data and the model the same batch dimensions, and the results their dtype."""
    batch = broadcast_batches(X=problem.X, y=problem.y, weights=problem.weights, model=planes.coef)
    X, y = with_batch_dims(problem.X, batch), with_batch_dims(problem.y, batch)
    weights = None if problem.weights is None else with_batch_dims(problem.weights, batch)
    dtype = torch.promote_types(problem.dtype, planes.coef.dtype)
    problem = replace(problem, X=X, y=y, weights=weights, batch=batch, dtype=dtype)
    return problem, Planes(*(with_batch_dims(part, batch) for part in planes))


def evaluate(problem: Problem, planes: Planes) -> Tensor:
    """(B, N, K): the residuals, or the predictions if the problem has no targets."""
    if whole := _whole(problem, planes):
        return _evaluate(whole).to(problem.dtype)
    targets = planes.coef.shape[-2]
    out = torch.empty(problem.count, problem.rows, targets, dtype=problem.dtype, device=problem.device)
    for place, blocks in _blocks(problem, planes):
        for rows, block in blocks:
            out[place, rows] = _evaluate(block)
    return out.reshape(*problem.batch, problem.rows, targets)


def score(problem: Problem, planes: Planes, nan_policy: str, r2: bool) -> Tensor:
    """(B, K): the weighted mean squared error, or R²."""
    if whole := _whole(problem, planes):
        result = _combine([_sums(whole, nan_policy, r2)], r2)
    else:
        parts = [
            _combine([_sums(block, nan_policy, r2) for _, block in blocks], r2).expand(place.stop - place.start, -1)
            for place, blocks in _blocks(problem, planes)
        ]
        result = torch.cat(parts).reshape(*problem.batch, problem.targets)
    if (nan_policy != "propagate" or problem.weights is not None) and not result.isfinite().all():
        raise_first_fault(problem, ~result.isfinite(), nan_policy, certain=False)
    return result.to(problem.dtype)


def _numbers_per_row(problem: Problem, planes: Planes) -> int:
    return problem.features * planes.centre.shape[-2] + 3 * planes.coef.shape[-2]


def _whole(problem: Problem, planes: Planes) -> _Block | None:
    tensors = problem.X, problem.y, problem.weights, *planes
    recording = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    if not recording and problem.count * problem.rows * _numbers_per_row(problem, planes) > CHUNK:
        return None
    weights = None if problem.weights is None else problem.weights.double()
    return _Block(problem.X.double(), problem.y.double(), weights, Planes(*(t.double() for t in planes)), recording)


def _blocks(problem: Problem, planes: Planes) -> Iterator[tuple[slice, Iterator[tuple[slice, _Block]]]]:
    """Runs of problems, each with its runs of rows. Blocks are small, to stay in the cache."""
    width = 8 * _numbers_per_row(problem, planes)

    def row_blocks(part: Problem) -> Iterator[tuple[slice, _Block]]:
        own = Planes(*map(part.take, planes))
        for rows in spans(part.rows, width):
            some = part.row_range(rows)
            weights = None if some.weights is None else some.take(some.weights)
            yield rows, _Block(some.take(some.X), some.take(some.y), weights, own, False)

    return ((place, row_blocks(part)) for place, part in problem.chunks(problem.rows * width))


def _evaluate(block: _Block) -> Tensor:
    inputs = block.X, block.y, *block.planes
    if not block.recording:
        return _from_centre(*inputs)
    plain = _from_centre(*(t.detach() for t in inputs))
    return _from_centre(*(t.where(t.isfinite(), 0.0) for t in inputs)).where(plain.isfinite(), plain)


def _from_centre(X: Tensor, y: Tensor, coef: Tensor, centre: Tensor, level: Tensor) -> Tensor:
    if centre.shape[-2] == 1:
        rise = torch.einsum("...nd,...kd->...nk", X - centre, coef)
    else:
        rise = ((X.unsqueeze(-2) - centre.unsqueeze(-3)) * coef.unsqueeze(-3)).sum(-1)
    base, offset = level.unsqueeze(-3).unbind(-1)
    return (y - base) - (rise + offset) if y.shape[-1] else (rise + offset) + base


def _sums(block: _Block, nan_policy: str, r2: bool) -> list[Tensor]:
    """Each (B, K): the weight, the squared error and what spoils it; then y's mean and spread."""
    residuals, y = _evaluate(block), block.y
    weights = residuals.new_ones(()) if block.weights is None else block.weights
    valid = (weights >= 0) & (weights < math.inf)
    weights = weights.where(valid, 0.0).expand_as(residuals)
    if nan_policy == "omit":
        weights = weights.where(~(y.isnan() | block.X.isnan().any(-1, keepdim=True)), 0.0)
    squares = residuals.detach().square()
    finite = squares.isfinite()
    spoilt = squares.where(~finite & (weights != 0), 0.0).where(valid, math.nan).sum(-2)
    weights = weights.where(finite, weights.detach()) if block.recording else weights
    total = weights.sum(-2)
    sums = [total, (weights * residuals.where(finite, 0.0).square()).sum(-2), spoilt]
    if r2 and y.shape[-2]:
        y = y.where(finite, 0.0)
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
