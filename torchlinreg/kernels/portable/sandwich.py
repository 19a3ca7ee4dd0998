"""The rows' scores, and the sums of their products, from which robust standard errors are made."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.linalg import vecdot

from ...problem import Problem, spans
from ...problem.statistics import HIGH_LEVERAGE, ScoreSums, WhitenedFit
from .multiplication import matmul

Multiply = Callable[[Tensor, Tensor], Tensor]


def sum_scores(
    problem: Problem, fit: WhitenedFit, power: int, out: Tensor | None = None, multiply: Multiply = matmul
) -> ScoreSums:
    """A back end may pass its own `Backend.matmul`."""
    count, features, targets = problem.count, problem.features, problem.targets
    sums = ScoreSums.zeros(count, features, targets, problem.device)
    width = (1 + features) * (2 + min(targets, 1 + features)) + 2 * targets
    for rows in spans(problem.rows, count * width, problem.work_space):
        u, residuals = whitened_rows(problem.row_range(rows), fit, multiply)
        sums.errors.add_(residuals.square().sum(1))
        if power:
            slack = 1 - vecdot(u, u)[..., None]
            unseen = slack < 1 - HIGH_LEVERAGE
            if problem.on_gpu or unseen.any():  # on the CPU it costs nothing to look
                sums.blind[:, 0] += (u * unseen).mT @ u
            residuals /= slack.masked_fill_(unseen, torch.inf).pow_(power / 2)
        if out is not None:
            out[:, rows] = residuals[..., None] * u[:, :, None]
        elif targets <= 1 + features:
            scores = (residuals.mT.contiguous()[..., None] * u[:, None]).flatten(0, 1)
            sums.meat.add_(multiply(scores.mT, scores).view_as(sums.meat))
        else:  # the meats of many targets are one product
            pairs = (u[..., None] * u[:, :, None]).flatten(2)
            sums.meat.add_(multiply(residuals.square_().mT, pairs).view_as(sums.meat))
    return sums


def whitened_rows(problem: Problem, fit: WhitenedFit, multiply: Multiply = matmul) -> tuple[Tensor, Tensor]:
    """The whitened terms u (b, n, 1 + D), and the weighted residuals (b, n, K) in their units."""
    data, weights = problem.load()
    X, y = data.tensor_split([problem.features], 2)
    X.sub_(fit.origin).sub_(fit.drift)
    offset = fit.level[..., 1] + vecdot(fit.origin - fit.centre + fit.drift, fit.coef)
    residuals = (y - fit.level[:, None, :, 0] - offset[:, None]).baddbmm_(X, fit.coef.mT, alpha=-1)
    constant = fit.weight.rsqrt() * problem.intercept
    u = torch.cat([constant.expand(-1, problem.rows, 1), multiply(X, fit.inverse.expand(len(X), -1, -1))], 2)
    if problem.is_weighted:
        root = weights.sqrt()
        u, residuals = u.mul_(root), residuals.mul_(root).masked_fill_(root == 0, 0.0)
    return u, residuals.div_(fit.unit.mT)
