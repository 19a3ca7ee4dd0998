"""`fit`: from the caller's arrays to a model."""

import torch

from . import derivatives
from .inputs import origins
from .inputs.alignment import align
from .inputs.arguments import check_choice, to_problem, warn_if_feature_axis_is_missing
from .inputs.axes import Axes
from .inputs.containers import ArrayLike
from .inputs.faults import name_problem
from .inputs.memory import check_model
from .inputs.penalties import Bounds, check_min_rows, with_penalty
from .model import ConvergenceError, DescentModel, LinearModel
from .problem import Problem
from .problem.penalty import Penalty
from .runtime.host import needs_float64
from .runtime.transforms import never_compiled
from .solvers import descent
from .solvers.closed_form import ladder
from .solvers.descent import GradientDescent
from .solvers.penalised import apply_min_rows

SOLVERS = (*ladder.SOLVERS, "gd")


@needs_float64
def fit(
    X: ArrayLike,
    y: ArrayLike,
    *,
    intercept: bool = True,
    weights: ArrayLike = None,
    ridge: ArrayLike = 0.0,
    lasso: ArrayLike = 0.0,
    penalty_weights: ArrayLike = None,
    bounds: Bounds = None,
    min_rows: int = 1,
    solver: str | GradientDescent = "auto",
    nan_policy: str = "raise",
    rcond: float | None = None,
    device: torch.device | str | None = None,
) -> LinearModel:
    """Fit one linear regression, or a batch of them.

    Each problem minimises, within the `bounds`,

        sum(weights * (X @ coef + intercept - y)²) / 2 + sum(penalty_weights * (ridge * coef² / 2 + lasso * |coef|))

    Where that leaves `coef` open, it is the one of least norm, or with a lasso or bounds any one.
    B stands for any batch dimensions: an argument has none or all of them, and sizes of 1
    broadcast, so a shared design is `X[None]`.

    Args:
        X: (B, N, D): a tensor, a NumPy array, a data frame, a DataArray or nested lists.
            Arguments that have labels are matched by them.
        y: (B, N) if it has fewer dimensions than `X`, and otherwise (B, N, K) for K targets.
        intercept: whether to fit one. It is never penalised.
        weights: (B, N), finite and at least 0, or a bool mask. A row of weight 0 is absent,
            whatever it holds.
        ridge: a number, (B,) or (B, K); the `alpha` of scikit-learn's `Ridge`.
        lasso: shaped like `ridge`; the `alpha` of scikit-learn's `Lasso` times the sum of the weights.
        penalty_weights: (D,) or (B, D), finite and at least 0. A 0 leaves its feature unpenalised.
        bounds: (lower, upper) for `coef`, each None, a number, (D,) or (B, D). Equal bounds fix a
            coefficient. One at zero or at a bound is exactly there, and `rank` counts the others.
        min_rows: a problem with fewer usable rows is NaN. With 0, one without any gets the
            allowed values nearest 0.
        solver: "auto" runs fused kernels, and passes each problem that they cannot certify on to
            QR. "lstsq" and "pinv" give the same answers through `torch.linalg`. "cholesky" is the
            fused kernels alone: what they cannot certify is NaN with rank -1. "gd" or a
            `GradientDescent` descends with autograd. A lasso or bounds need "auto".
        nan_policy: "raise" names the first NaN or infinity. "omit" drops the rows that hold NaN,
            for each problem and target separately. "propagate" makes the result NaN.
        rcond: the relative size below which a combination of columns counts as zero. The default
            is the rounding of `X`'s dtype; raise it for data that earlier steps have rounded.
        device: where to compute, if not where the data is. Data moves there in chunks, and the
            results come back.

    Returns:
        The model: float32 for float32 and half-precision `X` unless `y` is float64, else float64.

    Raises:
        ValueError, TypeError: for bad input.
        ConvergenceError: if gradient descent without `max_steps` does not reach its tolerance.

    Example:
        >>> import torch, torchlinreg as tlr
        >>> X = torch.tensor([[0.0], [1.0], [2.0]])
        >>> model = tlr.fit(X, 2 * X[:, 0] + 1)
        >>> model.coef, model.intercept
        (tensor([2.]), tensor(1.))
    """
    if not isinstance(solver, GradientDescent):
        check_choice("solver", solver, SOLVERS)
    (X, y, weights), axes, _ = align(X=X, y=y, weights=weights)
    problem, many_targets = to_problem(X, y, weights, ridge, intercept, nan_policy, rcond, device, axes=axes)
    problem = with_penalty(problem, many_targets, axes, lasso, penalty_weights, bounds)
    check_min_rows(min_rows)
    if not problem.penalty.is_plain:
        _check_solver(problem.penalty, solver)
    check_model("the model", problem, problem.count)
    if many_targets:
        warn_if_feature_axis_is_missing(problem)
    # An optimizer of the caller's works in the caller's own units.
    is_textbook = isinstance(solver, GradientDescent) and solver.optimizer
    problem, origin = (problem, origins.NO_ORIGIN) if is_textbook else origins.subtract(problem)
    if isinstance(solver, str) and solver != "gd":
        solution = origin.restore(derivatives.solve(problem, solver, nan_policy))
        return LinearModel(apply_min_rows(solution, problem.penalty, min_rows), many_targets, axes)
    derivatives.refuse(problem, "gradient descent")
    settings = solver if isinstance(solver, GradientDescent) else GradientDescent()
    return _fit_by_descent(problem, origin, settings, nan_policy, min_rows, many_targets, axes)


def _check_solver(penalty: Penalty, solver: str | GradientDescent) -> None:
    if not penalty.is_smooth and solver != "auto":
        name = "bounds" if penalty.lasso is None else "lasso"
        raise ValueError(f'{name} cannot be combined with solver={solver!r}; pass solver="auto"')
    if solver not in ("auto", "lstsq", "pinv"):
        raise ValueError(f'penalty_weights cannot be combined with solver={solver!r}; pass solver="auto"')


@never_compiled
def _fit_by_descent(
    problem: Problem, origin: origins.Origin, settings: GradientDescent, nan_policy: str, min_rows: int,
    many_targets: bool, axes: Axes,
) -> DescentModel:  # fmt: skip
    solution, losses, converged = descent.solve(problem, settings, nan_policy)
    solution = apply_min_rows(origin.restore(solution), problem.penalty, min_rows)
    model = DescentModel(solution, many_targets, axes, losses, converged)
    if settings.max_steps is None and not converged.all():
        missed = (~converged).flatten().nonzero()[:, 0]
        which = f" for {len(missed)} of {problem.count} problems, first {name_problem(missed[0], problem.batch)}"
        raise ConvergenceError(
            f"gradient descent did not reach its tolerance in {len(losses) - 1} steps"
            f"{which if problem.batch else ''}, because the columns are nearly collinear; "
            'use solver="auto", add a ridge, or raise tol',
            model,
        )
    return model
