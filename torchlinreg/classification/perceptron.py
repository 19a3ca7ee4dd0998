"""`fit_perceptron`: from the caller's arrays to a model."""

import numbers

from ..derivatives import refuse
from ..glm.minimum import apart
from ..inputs import origins
from ..inputs.alignment import align
from ..inputs.arguments import to_problem, warn_if_feature_axis_is_missing
from ..inputs.containers import ArrayLike
from ..runtime.host import needs_float64
from ..runtime.transforms import never_compiled
from ..solvers import perceptron
from .model import LinearClassifier
from .start import regress


@needs_float64
@never_compiled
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
    (X, y, weights), axes, _ = align(X=X, y=y, weights=weights)
    problem, many_targets = to_problem(X, y, weights, intercept=intercept, nan_policy=nan_policy)
    if many_targets:
        warn_if_feature_axis_is_missing(problem)
    refuse(problem, "fit_perceptron")
    problem, origin = origins.subtract(problem, targets=False)
    start, negative = regress(problem, nan_policy)
    predictor, converged = perceptron.solve(apart(problem), start.predictor, start.counts, max_steps)
    solution = origin.restore(start._replace(predictor=predictor).solution(problem))
    return LinearClassifier(solution, many_targets, axes, problem.y.dtype, negative, converged)
