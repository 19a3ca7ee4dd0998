"""A classifier's mean loss. Where it is NaN, its gradient is zero."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..faults import raise_first_fault
from ..prediction import evaluate, is_recorded
from ..problem import Problem, spans
from ..solution import Planes
from .labels import negative_label, plain_negative_label

# From the scores, and from where the label is positive.
Loss = Callable[[Tensor, Tensor], Tensor]


def mean_loss(loss: Loss, problem: Problem, planes: Planes, nan_policy: str) -> Tensor:
    """(B, K). Large inputs go in blocks, unless autograd is recording and would keep them all anyway."""
    plain = plain_negative_label(problem.y) is not None
    if not plain:
        negative_label(problem.target_by_target())
    width, recorded = 4 * problem.targets + problem.features * bool(problem.omit), is_recorded(problem, planes)
    if recorded or problem.count * problem.rows * width <= problem.work_space:
        losses, total = _sums(loss, problem, planes, plain)
    else:
        losses, total = sums = planes.coef.new_zeros(2, problem.count, problem.targets, dtype=torch.float64)
        for place, part in problem.chunks(problem.rows * width):
            for rows in spans(part.rows, width, problem.work_space):
                sums[:, place] += torch.stack(_sums(loss, part.row_range(rows), planes, plain))
        losses, total = sums.unflatten(1, problem.batch) if problem.batch else sums[:, 0]
    if not (sound := total > 0).all():
        raise_first_fault(problem, ~sound, nan_policy, certain=False)
        losses, total = losses.where(sound, math.nan), total.where(sound, 1.0)
    return (losses / total).to(problem.dtype)


def _sums(loss: Loss, problem: Problem, planes: Planes, plain: bool) -> tuple[Tensor, Tensor]:
    """Each (B, K): the weighted losses, and the weights, which are NaN if a row that is used is not finite."""

    def take(tensor: Tensor) -> Tensor:
        if problem.index is None:
            return tensor
        return problem.only(tensor) if problem.count == 1 else problem.take(tensor)

    scores, y = evaluate(problem.with_targets(problem.y[..., :0]), planes), take(problem.y)
    positive = y if y.dtype is torch.bool else y > 0 if y.is_signed() else y != 0
    weights = None if problem.weights is None else take(problem.weights).double()
    # On the CPU it costs nothing to wait and see whether anything has to be masked.
    finite = plain and scores.is_cpu and math.isfinite(scores.detach().sum())
    if finite and weights is None:
        losses = loss(scores, positive).sum(-2, dtype=torch.float64)
        return losses, torch.full_like(losses, problem.rows)
    weights = scores.new_ones((), dtype=torch.float64) if weights is None else weights
    valid = (weights >= 0) & (weights < math.inf)
    if not finite:
        known = scores.isfinite() & y.isfinite()
        if problem.omit:
            weights = weights.where(~(y.isnan() | take(problem.X).isnan().any(-1, keepdim=True)), 0.0)
        scores, valid = scores.where(known, 0.0), valid & (known | (weights == 0))
    losses = (loss(scores, positive) * weights.where(valid, 0.0)).sum(-2)
    return losses, weights.where(valid, math.nan).sum(-2).expand_as(losses)
