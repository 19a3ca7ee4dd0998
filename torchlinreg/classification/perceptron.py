"""`fit_perceptron`: the pocket algorithm, in coordinates where the columns are white."""

import math
import numbers

import torch
from torch import Tensor

from ..arguments import to_problem, warn_if_feature_axis_is_missing
from ..derivatives import refuse
from ..inputs import ArrayLike, column_names
from ..kernels import routing
from ..problem import Problem
from ..solvers.whitening import whiten
from .labels import Planes, finish, regress, row_signs
from .model import LinearClassifier

# An update raises the margin of a typical row by this much. The regression's margins are near 1,
# so a whole step would throw the start away.
RATE = 0.1
# A row counts as misclassified up to this margin, so that rounding the model does not undo a success.
MIN_MARGIN = 1e-6
# How often the host looks whether problems have finished.
LOOK_EVERY = 16
# Multiples of the golden ratio, modulo 1, pick rows evenly with no random state.
GOLDEN = (math.sqrt(5) - 1) / 2


def fit_perceptron(
    X: ArrayLike,
    y: ArrayLike,
    *,
    intercept: bool = True,
    max_steps: int = 1000,
    weights: ArrayLike = None,
    nan_policy: str = "raise",
) -> LinearClassifier:
    """Fit one pocket perceptron, or a batch of them.

    It starts from the regression on labels of -1 and +1. Each step moves the plane towards one
    misclassified row, and the plane with the least (weighted) 0-1 error so far is kept. A problem
    stops once it has no error. The result depends neither on the columns' units nor on chance.

    Args:
        X, intercept, weights, nan_policy: as in `fit`.
        y: (B, N), or (B, N, K) for K separate questions. Labels are 0 and 1, -1 and +1, or bool.
        max_steps: the most updates that a problem gets.

    Example:
        >>> import torchlinreg as tlr
        >>> X, y = [[0], [1], [2], [3], [40]], [-1, -1, 1, 1, 1]
        >>> tlr.fit_perceptron(X, y).predict(X)
        tensor([-1, -1,  1,  1,  1])
    """
    if not isinstance(max_steps, numbers.Integral) or isinstance(max_steps, bool):
        raise TypeError(f"max_steps must be an integer, got {max_steps!r}")
    if max_steps < 0:
        raise ValueError(f"max_steps must be at least 0, got {max_steps}")
    problem, many_targets = to_problem(X, y, weights, intercept=intercept, nan_policy=nan_policy)
    if many_targets:
        warn_if_feature_axis_is_missing(problem)
    refuse(problem, "fit_perceptron")
    start = regress(problem, nan_policy)
    coef, centre, level = planes = start.planes()
    converged = torch.zeros_like(level, dtype=torch.bool)
    running = (~level.isnan()).nonzero()[:, 0]
    numbers_each = routing.cache_factor(problem) * problem.rows * (problem.features + 4)
    for place, part in start.problem.select(running).chunks(numbers_each):
        index = running[place]
        coef[index], level[index], converged[index] = _train(
            part, Planes(coef[index], centre[index], level[index]), max_steps
        )
    solution = finish(start, planes, problem.dtype)
    return LinearClassifier(solution, many_targets, column_names(X), start.classes, converged)


def _train(problem: Problem, start: Planes, max_steps: int) -> tuple[Tensor, ...]:
    """The best slopes (b, D) and heights (b,) at the same centres, and whether they make no error."""
    coef, centre, level = start
    design, (data, weights), signs = whiten(problem), problem.load(), row_signs(problem)[:, None]
    X, inverse = data[..., :-1].sub_(centre[:, None]).mT, design.inverse * design.weight.sqrt()
    # (b, 2 + D, N): each row's margin at the start, its constant and its white columns, all times its sign.
    first = (coef[:, None] @ X).add_(level[:, None, None])
    lines = torch.cat([first, torch.full_like(first, problem.intercept), inverse.mT @ X], 1).mul_(signs)
    plane, errors = _pocket(lines, weights[..., 0], max_steps)
    return coef + (inverse @ plane[:, 2:, None])[..., 0], level + plane[:, 1], errors == 0


def _pocket(lines: Tensor, weights: Tensor, max_steps: int) -> tuple[Tensor, Tensor]:
    """The best combinations (b, 2 + D) of the lines, in which the first always has the factor 1."""
    count, size, _ = lines.shape
    plane = lines.new_zeros(count, size)
    plane[:, 0] = 1.0
    rates = (1 - plane[0]) * RATE / (size - 1)
    pocket, least = plane.clone(), torch.full_like(plane[:, 0], math.inf)
    index = torch.arange(count, device=lines.device)
    # Absent rows take no turn, so that padding changes nothing.
    turns = (weights != 0).cumsum(1).double().mul_(GOLDEN).frac_()
    for step in range(max_steps + 1):
        wrong = ((plane[:, None] @ lines)[:, 0] <= MIN_MARGIN) * weights
        errors, best = wrong.sum(1), least[index]
        pocket[index], least[index] = plane.where((errors < best)[:, None], pocket[index]), errors.minimum(best)
        chosen = (turns * (step + 1)).frac_().add_(1.0).mul_(wrong.sign_()).argmax(1)
        plane = plane.addcmul(lines.take_along_dim(chosen[:, None, None], 2)[..., 0], rates)
        if step % LOOK_EVERY == 0 and not (running := least[index] > 0).all():
            index, plane, lines, weights, turns = (part[running] for part in (index, plane, lines, weights, turns))
            if not len(index):
                break
    return pocket, least
