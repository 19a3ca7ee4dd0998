"""`fit_logistic`: from the caller's arrays to a model, or to the reason why there is none."""

import torch

from ..inputs import origins
from ..inputs.alignment import align
from ..inputs.arguments import to_problem, warn_if_feature_axis_is_missing
from ..inputs.containers import ArrayLike
from ..inputs.faults import name_problem
from ..model import ConvergenceError
from ..problem.loss import Logistic
from ..runtime.transforms import never_compiled
from ..solvers import reweighting
from ..solvers.reweighting import MAX_STEPS, Outcome
from .model import LogisticModel
from .start import check_fit, regress

_REASONS = {
    Outcome.ONE_CLASS: "y holds one class only{where}, so the intercept has no finite value, with or without a ridge; "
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
    check_fit(problem, "fit_logistic")
    problem, origin = origins.subtract(problem, targets=False)
    # At zero every row has the curvature 1/4, so Newton's first step is twice this regression.
    # The curvature is nowhere larger, so that step needs no safeguard.
    start = regress(problem, nan_policy, ridge_factor=4.0)
    first = start.predictor._replace(coef=2 * start.predictor.coef, level=2 * start.predictor.level)
    predictor, outcomes = reweighting.solve(start.problem, Logistic(), first, start.counts[:, 0])
    solution, converged = origin.restore(start.solution(predictor, problem)), outcomes == Outcome.CONVERGED
    model = LogisticModel(solution, many_targets, axes, problem.y.dtype, start.negative, converged)
    if not converged.all():
        failed = torch.nonzero(~converged)[:, 0]
        where = f" in problem {name_problem(failed[0] // problem.targets, problem.batch)}" if problem.batch else ""
        where += f" for target {int(failed[0]) % problem.targets}" * many_targets
        message = _REASONS[Outcome(int(outcomes[failed[0]]))].format(where=where)
        if len(outcomes) > 1:
            message += f". {len(failed)} of {len(outcomes)} fits failed; see this error's model.converged"
        raise ConvergenceError(message, model)
    return model
