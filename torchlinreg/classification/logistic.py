"""`fit_logistic`: from the caller's arrays to a model, or to the reason why there is none."""

from dataclasses import replace

import torch

from ..derivatives import refuse
from ..glm.minimum import Minimum, Planes
from ..inputs import origins
from ..inputs.alignment import align
from ..inputs.arguments import to_problem, warn_if_feature_axis_is_missing
from ..inputs.containers import ArrayLike
from ..problem import Problem
from ..problem.loss import Logistic
from ..problem.solution import Predictor
from ..runtime.transforms import never_compiled
from ..solvers.reweighting import MAX_STEPS, Outcome
from .model import LogisticModel
from .start import regress

REASONS = {
    Outcome.ONE_SIDE: "y holds one class only{where}, so the intercept has no finite value, with or without a ridge; "
    "add rows of the other class",
    Outcome.SEPARABLE: "a plane separates the classes{where}, wholly or but for rows that lie on it, so the "
    "coefficients grow without limit; pass a ridge above 0, such as ridge=1.0",
    Outcome.RUNNING: f"Newton's method did not converge in {MAX_STEPS} steps{{where}}, because the classes are "
    "nearly separable or the columns nearly collinear; pass a larger ridge",
}


@never_compiled
def fit_logistic(
    X: ArrayLike,
    y: ArrayLike,
    *,
    intercept: bool = True,
    weights: ArrayLike = None,
    ridge: ArrayLike = 0.0,
    nan_policy: str = "raise",
) -> LogisticModel:
    """Fit one logistic regression, or a batch of them, by Newton's method.

    Each problem minimises `sum(weights * cross_entropy) + ridge / 2 * sum(coef²)`. Where that leaves
    `coef` open, it is the one of least norm.

    Args:
        X, intercept, weights, nan_policy: as in `fit`.
        y: (B, N), or (B, N, K) for K separate questions. Labels are 0 and 1, -1 and +1, or bool.
        ridge: a number, (B,) or (B, K); scikit-learn's `1 / C`.

    Raises:
        ConvergenceError: if a problem has no minimum, because its classes are separable and there is
            no ridge, or because it has one class. The error's `model` has the answers of all other
            problems, and `model.converged` says which those are.

    Example:
        >>> import torchlinreg as tlr
        >>> model = tlr.fit_logistic([[0], [0], [0], [1], [1], [1], [1]], [0, 0, 1, 0, 1, 1, 1])
        >>> model.predict_proba([[0], [1]]), model.predict([[0], [1]])
        (tensor([0.3333, 0.7500], dtype=torch.float64), tensor([0, 1]))
    """
    (X, y, weights), axes, _ = align(X=X, y=y, weights=weights)
    problem, many_targets = to_problem(X, y, weights, ridge, intercept, nan_policy, axes=axes)
    if many_targets:
        warn_if_feature_axis_is_missing(problem)
    refuse(problem, "fit_logistic")
    problem, origin = origins.subtract(problem, targets=False)
    minimum, negative = minimise_logistic(problem, nan_policy)
    solution = origin.restore(minimum.solution())
    model = LogisticModel(solution, many_targets, axes, problem.y.dtype, negative, minimum.converged)
    minimum.check(model, REASONS, many_targets)
    return model


@torch.no_grad()
def minimise_logistic(problem: Problem, nan_policy: str) -> tuple[Minimum, int]:
    """The minimum, and the caller's negative label."""
    # At zero every row has the curvature 1/4, so Newton's first step is twice this regression.
    # The curvature is nowhere larger, so that step needs no safeguard.
    penalty = problem.penalty._replace(ridge=4 * problem.penalty.ridge)
    ((coef, centre, level), counts), negative = regress(replace(problem, penalty=penalty), nan_policy)
    return Minimum.find(problem, Logistic(), Planes(Predictor(2 * coef, centre, 2 * level), counts)), negative
