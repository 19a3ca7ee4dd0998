"""A classifier's error or cross-entropy, in plain torch. Where it is NaN, its gradient is zero."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ..inputs.faults import raise_first_fault
from ..model.prediction import evaluate, is_recorded
from ..problem import Problem, spans
from ..problem.solution import Predictor
from .labels import negative_label

# From here on, log(1 + exp(x)) is x in float64.
LINEAR_FROM = 40


def mean_loss(problem: Problem, predictor: Predictor, nan_policy: str, entropy: bool) -> Tensor:
    """(B, K). Large inputs go in blocks, unless autograd is recording and would keep them all anyway."""
    negative_label(problem.target_by_target())
    width, recorded = 4 * problem.targets + problem.features * bool(problem.omit), is_recorded(problem, predictor)
    if recorded or problem.count * problem.rows * width <= problem.work_space:
        losses, total = _sums(problem, predictor, entropy)
    else:
        losses, total = sums = predictor.coef.new_zeros(2, problem.count, problem.targets, dtype=torch.float64)
        for place, part in problem.chunks(problem.rows * width):
            for rows in spans(part.rows, width, problem.work_space):
                sums[:, place] += torch.stack(_sums(part.row_range(rows), predictor, entropy))
        losses, total = sums.unflatten(1, problem.batch) if problem.batch else sums[:, 0]
    if not (sound := total > 0).all():
        raise_first_fault(problem, ~sound, nan_policy, certain=False)
        losses, total = losses.where(sound, math.nan), total.where(sound, 1.0)
    return (losses / total).to(problem.dtype)


def _sums(problem: Problem, predictor: Predictor, entropy: bool) -> tuple[Tensor, Tensor]:
    """Each (B, K): the weighted losses, and the weights, which are NaN if a row that is used is not finite."""

    def take(tensor: Tensor) -> Tensor:
        return tensor.double() if problem.index is None else problem.take(tensor)

    scores, y = evaluate(problem.with_targets(problem.y[..., :0]), predictor).double(), take(problem.y)
    weights, finite = (
        y.new_ones(()) if problem.weights is None else take(problem.weights),
        scores.isfinite() & y.isfinite(),
    )
    valid = (weights >= 0) & (weights < math.inf)
    if problem.omit:
        weights = weights.where(~(y.isnan() | take(problem.X).isnan().any(-1, keepdim=True)), 0.0)
    scores, valid = scores.where(finite, 0.0), valid & (finite | (weights == 0))
    losses = softplus(scores.where(y <= 0, -scores), threshold=LINEAR_FROM) if entropy else (scores > 0) != (y > 0)
    return (losses * weights.where(valid, 0.0)).sum(-2), weights.where(valid, math.nan).sum(-2)
