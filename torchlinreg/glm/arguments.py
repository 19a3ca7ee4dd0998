"""The arguments that the fits under all losses share, checked and lined up as a `Problem`."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from ..inputs.arguments import broadcast_batches, to_problem, warn_if_feature_axis_is_missing, with_batch_dims
from ..inputs.axes import Axes
from ..inputs.containers import ArrayLike
from ..inputs.penalties import NAMES, Bounds, with_penalty
from ..problem import Problem


def to_penalised_problem(
    X: ArrayLike, y: ArrayLike, weights: ArrayLike, axes: Axes, intercept: bool, nan_policy: str,
    ridge: ArrayLike, lasso: ArrayLike, penalty_weights: ArrayLike, bounds: Bounds,
) -> tuple[Problem, bool]:  # fmt: skip
    """As `to_problem`."""
    problem, many_targets = to_problem(X, y, weights, ridge, intercept, nan_policy, axes=axes)
    problem = with_penalty(problem, many_targets, axes, lasso, penalty_weights, bounds)
    if many_targets:
        warn_if_feature_axis_is_missing(problem)
    return problem, many_targets


def widened(problem: Problem, **more: Tensor) -> Problem:
    """With the batch that the problem and `more` (B, m, n) tensors have together."""
    terms = {name: term for name, term in zip(NAMES, problem.penalty, strict=True) if isinstance(term, Tensor)}
    batch = broadcast_batches(X=problem.X, y=problem.y, weights=problem.weights, **terms, **more)
    widen = partial(with_batch_dims, batch=batch)
    weights, penalty = None if problem.weights is None else widen(problem.weights), problem.penalty.map(widen)
    return replace(problem, X=widen(problem.X), y=widen(problem.y), weights=weights, penalty=penalty, batch=batch)
