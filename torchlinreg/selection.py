"""`ridge_cv` and `lasso_cv`: choose a penalty by cross-validation."""

import math
import numbers
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from . import derivatives
from .inputs import origins
from .inputs.alignment import align
from .inputs.arguments import to_problem
from .inputs.axes import Axes
from .inputs.containers import ArrayLike, to_tensor
from .inputs.labels import encode
from .inputs.memory import check_model
from .inputs.penalties import Bounds, with_penalty
from .model import LinearModel
from .problem import Problem
from .problem.penalty import Penalty
from .problem.solution import Solution
from .runtime import devices
from .runtime.host import needs_float64
from .runtime.progress import progress_bar
from .runtime.transforms import never_compiled
from .solvers.cross_validation import lasso, validation
from .solvers.cross_validation.folds import Fold


class _CVModel(LinearModel):
    _cv_mse: Tensor

    @property
    def cv_mse(self) -> Tensor:
        """(A, B) or (A, B, K): for each candidate, the weighted mean squared error over all held-out rows."""
        return self._cv_mse.movedim(len(self.batch_shape), 0)


class RidgeCVModel(_CVModel):
    """A ridge regression whose ridge was chosen by `torchlinreg.ridge_cv`.

    Attributes:
        ridge: the ridge that was chosen, shaped like `intercept`.
    """

    _TENSORS = (*LinearModel._TENSORS, "ridge", "_cv_mse", "_ridges")

    def __init__(
        self, solution: Solution, many_targets: bool, axes: Axes, ridge: Tensor, errors: Tensor, ridges: Tensor
    ) -> None:
        super().__init__(solution, many_targets, axes)
        self.ridge, self._cv_mse = self._like_y(ridge), self._like_y(errors)
        self._ridges = ridges.expand(*self.batch_shape, -1)  # like every tensor here, it is indexed with the batch

    @property
    def ridges(self) -> Tensor:
        """(A,): the candidates. They are NaN for an empty batch, and for a model that was stored without them."""
        lines = self._ridges.reshape(-1, self._ridges.shape[-1])
        return lines[0] if len(lines) else lines.new_full(lines.shape[1:], math.nan)

    def __setstate__(self, state: dict[str, Any]) -> None:
        unknown = state["cv_mse"].new_full(state["cv_mse"].shape[: state["level"].ndim - 1], math.nan)
        super().__setstate__({"ridges": unknown} | state)


class LassoCVModel(_CVModel):
    """A regression whose lasso was chosen by `torchlinreg.lasso_cv`.

    Attributes:
        lasso: the lasso that was chosen, shaped like `intercept`.
    """

    _TENSORS = (*LinearModel._TENSORS, "lasso", "_cv_mse", "_lassos")

    def __init__(self, solution: Solution, many_targets: bool, axes: Axes, choice: lasso.Choice) -> None:
        super().__init__(solution, many_targets, axes)
        chosen, lassos, errors = (part.to(solution.coef.dtype) for part in choice)
        self.lasso, self._cv_mse, self._lassos = map(self._like_y, (chosen, errors.mT, lassos.mT))

    @property
    def lassos(self) -> Tensor:
        """The candidates of each problem and target, shaped like `cv_mse`."""
        return self._lassos.movedim(len(self.batch_shape), 0)


@needs_float64
@never_compiled
def ridge_cv(
    X: ArrayLike,
    y: ArrayLike,
    ridges: ArrayLike,
    *,
    folds: ArrayLike = None,
    per_target: bool = True,
    intercept: bool = True,
    weights: ArrayLike = None,
    nan_policy: str = "raise",
    progress: bool = False,
) -> RidgeCVModel:
    """Fit with the ridge of least cross-validated error, chosen for each problem and each target.

    Each fit minimises `sum(weights * (X @ coef + intercept - y)²) + ridge * sum(coef²)` over its
    training rows. Of ridges with equal errors, the first is taken.

    Args:
        X: (B, N, D), tall or wide.
        y: (B, N) or (B, N, K).
        ridges: (A,), the candidates: finite and at least 0.
        folds: None for exact leave-one-out, a number of contiguous folds, or each row's fold, (N,).
        per_target: with False, a problem's targets share the ridge of least mean error.
        intercept, weights, nan_policy: as for `fit`. The weights also weigh the held-out errors.
        progress: show a progress bar.

    Returns:
        The fit of all rows, with `ridge`, `ridges` and `cv_mse`. It is NaN where no held-out row can be
        predicted from the others. It cannot be differentiated.

    Example:
        >>> import torch, torchlinreg as tlr
        >>> X = torch.arange(6.0)[:, None]
        >>> y = torch.stack([2 * X[:, 0], torch.tensor([1.0, -1, -1, 1, 1, -1])], 1)
        >>> tlr.ridge_cv(X, y, [0.5, 1000.0]).ridge.tolist()
        [0.5, 1000.0]
    """
    (X, y, weights, folds), axes, _ = align(X=X, y=y, weights=weights, folds=folds)
    problem, many_targets = to_problem(X, y, weights, 0.0, intercept, nan_policy)
    candidates = _to_candidates("ridges", ridges, problem.device)
    derivatives.refuse(replace(problem, penalty=Penalty(candidates)), "ridge_cv")
    _check(problem, per_target, len(candidates), ridges=candidates)
    held_out = None if folds is None else _to_folds(folds, problem)
    if held_out and len(held_out) == problem.rows:  # leave-one-out trains only once
        held_out = None
    problem, origin = origins.subtract(problem)
    with progress_bar(progress, "ridge_cv", problem.count * problem.rows * problem.targets, "held out") as report:
        solution, *found = validation.solve(problem, candidates, held_out, per_target, nan_policy, report)
    chosen, errors, candidates = (part.to(problem.dtype) for part in (*found, candidates.clone()))
    return RidgeCVModel(origin.restore(solution), many_targets, axes, chosen.contiguous(), errors, candidates)


@needs_float64
@never_compiled
def lasso_cv(
    X: ArrayLike,
    y: ArrayLike,
    lassos: ArrayLike = 100,
    *,
    folds: ArrayLike = 5,
    per_target: bool = True,
    intercept: bool = True,
    weights: ArrayLike = None,
    ridge: ArrayLike = 0.0,
    penalty_weights: ArrayLike = None,
    bounds: Bounds = None,
    nan_policy: str = "raise",
    progress: bool = False,
) -> LassoCVModel:
    """Fit with the lasso of least cross-validated error, chosen for each problem and each target.

    Each fit minimises the objective of `fit` over its training rows, with the lasso and the ridge multiplied by
    those rows' share of the weight. Of lassos with equal errors, the first is taken.

    Args:
        X: (B, N, D), tall or wide.
        y: (B, N) or (B, N, K).
        lassos: (A,) candidates, finite and at least 0, or a number A. That gives each target a geometric grid, from
            the least lasso that holds all its penalised coefficients, down to a thousandth of it.
        folds: a number of contiguous folds, or each row's fold, (N,).
        per_target: with False, a problem's targets share the largest grid, and the lasso of least mean error.
        intercept, weights, ridge, penalty_weights, bounds, nan_policy: as for `fit`. The weights also weigh the
            held-out errors.
        progress: show a progress bar.

    Returns:
        The fit of all rows, with `lasso`, `lassos` and `cv_mse`. It is NaN where a fold leaves no row to train on.
        It cannot be differentiated.

    Example:
        >>> import torch, torchlinreg as tlr
        >>> X = torch.stack([torch.arange(10.0), torch.tensor([1.0, -1] * 5)], 1)
        >>> model = tlr.lasso_cv(X, 2 * X[:, 0])
        >>> model.coef.round(decimals=1), model.cv_mse.shape
        (tensor([2., 0.]), torch.Size([100]))
    """
    (X, y, weights, folds), axes, _ = align(X=X, y=y, weights=weights, folds=folds)
    problem, many_targets = to_problem(X, y, weights, ridge, intercept, nan_policy, axes=axes)
    # With a lasso, which the search replaces, the penalty's weights are kept.
    problem = with_penalty(problem, many_targets, axes, 1.0, penalty_weights, bounds)
    if isinstance(lassos, numbers.Integral) and not isinstance(lassos, bool):
        if (lassos := int(lassos)) < 1:
            raise ValueError(f"lassos must be at least 1, or a list of candidates; got {lassos}")
    else:
        lassos = _to_candidates("lassos", lassos, problem.device)
        problem.penalty = problem.penalty._replace(lasso=lassos)
    derivatives.refuse(problem, "lasso_cv")
    problem.penalty = problem.penalty._replace(lasso=None)
    _check(problem, per_target, 2 * (lassos if isinstance(lassos, int) else len(lassos)))
    if folds is None:
        raise ValueError(f"lasso_cv has no formula for folds=None; pass a number of folds, up to {problem.rows}")
    held_out = _to_folds(folds, problem)
    problem, origin = origins.subtract(problem)
    with progress_bar(progress, "lasso_cv", problem.count * problem.rows * problem.targets, "held out") as report:
        search = lasso.Search(lassos, held_out, 1 if per_target else problem.targets, report)
        solution, choice = lasso.solve(problem, search, nan_policy)
    return LassoCVModel(origin.restore(solution), many_targets, axes, choice)


def _check(problem: Problem, per_target: object, numbers_each: int, **candidates: Tensor) -> None:
    """The model has so many more numbers for each target."""
    if not isinstance(per_target, bool):
        raise TypeError(f"per_target must be True or False, got {per_target!r}")
    if problem.rows < 2:
        raise ValueError(f"X has {problem.rows} rows, but cross-validation needs at least 2; pass more, or use fit")
    check_model("the model with its errors", problem, problem.count, 8 * (1 + numbers_each), **candidates)


def _to_candidates(name: str, value: ArrayLike, device: torch.device) -> Tensor:
    values = to_tensor(name, value)
    if values.ndim != 1 or not len(values):
        raise ValueError(f"{name} has shape {tuple(values.shape)}; pass a list of candidates, such as [0.1, 1, 10]")
    if bad := [number for number in values.tolist() if not 0 <= number < math.inf]:
        raise ValueError(f"{name} must be finite and at least 0, got {float(bad[0])}")
    if values.is_cpu and device.type == "cuda":  # from page-locked memory, the host need not wait for the copy
        return devices.pinned(values.double()).to(device, non_blocking=True)
    return values.to(device).double()


def _to_folds(folds: ArrayLike, problem: Problem) -> list[Fold]:
    rows = problem.rows
    if isinstance(folds, numbers.Integral):
        if not 2 <= (count := int(folds)) <= rows:
            raise ValueError(f"folds must be from 2 to the {rows} rows of X, got {folds}")
        size, longer = divmod(rows, count)
        return [slice(*pair) for pair in pairwise(fold * size + min(fold, longer) for fold in range(count + 1))]
    if not hasattr(folds, "__len__"):
        raise TypeError(f"folds must be None, a whole number of folds or each row's fold, got {folds!r}")
    labels, codes = encode("folds", folds, rows, problem.device)
    if len(labels) < 2:
        raise ValueError("folds puts all rows into one fold, which leaves none to train on; pass at least two")
    return list(codes.argsort(stable=True).split(codes.bincount().tolist()))
