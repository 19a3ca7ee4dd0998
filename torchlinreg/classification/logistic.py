"""`fit_logistic`: from the caller's arrays to a model, or to the reason why there is none."""

from dataclasses import replace

from ..glm.arguments import to_penalised_problem
from ..glm.derivative import detached
from ..glm.minimum import Minimum, Planes
from ..glm.offsets import screen_offset, to_offset
from ..inputs import origins
from ..inputs.alignment import align
from ..inputs.containers import ArrayLike
from ..inputs.penalties import Bounds
from ..problem import Problem
from ..problem.loss import Logistic
from ..problem.solution import Predictor
from ..runtime.host import needs_float64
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


@needs_float64
@never_compiled
def fit_logistic(
    X: ArrayLike,
    y: ArrayLike,
    *,
    intercept: bool = True,
    weights: ArrayLike = None,
    ridge: ArrayLike = 0.0,
    lasso: ArrayLike = 0.0,
    penalty_weights: ArrayLike = None,
    bounds: Bounds = None,
    nan_policy: str = "raise",
) -> LogisticModel:
    """Fit one logistic regression, or a batch of them, by Newton's method.

    Each problem minimises `sum(weights * cross_entropy)` plus the penalty of `fit`. Where that leaves
    `coef` open, it is the one of least norm.

    Args:
        X, intercept, weights, lasso, penalty_weights, bounds, nan_policy: as in `fit`.
        y: (B, N), or (B, N, K) for K separate questions. Labels are 0 and 1, -1 and +1, or bool.
        ridge: a number, (B,) or (B, K); scikit-learn's `1 / C`.

    Raises:
        ConvergenceError: if a problem has no minimum, because its classes are separable and there is
            no penalty, or because it has one class. The error's `model` has the answers of all other
            problems, and `model.converged` says which those are.

    Example:
        >>> import torchlinreg as tlr
        >>> model = tlr.fit_logistic([[0], [0], [0], [1], [1], [1], [1]], [0, 0, 1, 0, 1, 1, 1])
        >>> model.predict_proba([[0], [1]]), model.predict([[0], [1]])
        (tensor([0.3333, 0.7500], dtype=torch.float64), tensor([0, 1]))
    """
    (X, y, weights), axes, _ = align(X=X, y=y, weights=weights)
    terms = ridge, lasso, penalty_weights, bounds
    problem, many_targets = to_penalised_problem(X, y, weights, axes, intercept, nan_policy, *terms)
    problem, origin = origins.subtract(problem, targets=False)
    minimum, negative = minimise_logistic(problem, nan_policy)
    solution = origin.restore(minimum.solution())
    model = LogisticModel(solution, many_targets, axes, problem.y.dtype, negative, minimum.converged)
    minimum.check(model, REASONS, many_targets)
    return model


def minimise_logistic(problem: Problem, nan_policy: str, offset: ArrayLike = None) -> tuple[Minimum, int]:
    """The minimum, and the caller's negative label. `offset` is the caller's, once it has been through `align`."""
    problem, offsets = (problem, None) if offset is None else screen_offset(*to_offset(offset, problem), nan_policy)
    data, _ = detached(problem, loss := Logistic(offsets))
    # At zero every row has the curvature 1/4, so Newton's first step is twice this regression.
    ((coef, centre, level), counts), negative = regress(replace(data, penalty=data.penalty.times(4.0)), nan_policy)
    return Minimum.find(problem, loss, Planes(Predictor(2 * coef, centre, 2 * level), counts)), negative
