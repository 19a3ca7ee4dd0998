"""`fit_poisson` and its model."""

import math
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..inputs import origins
from ..inputs.alignment import align
from ..inputs.axes import Axes
from ..inputs.containers import ArrayLike
from ..inputs.penalties import Bounds
from ..kernels.portable import scores
from ..model import prediction, scoring
from ..problem import Problem, edits
from ..problem.loss import Poisson
from ..problem.solution import Solution
from ..runtime.host import needs_float64
from ..runtime.transforms import never_compiled
from ..solvers.reweighting import MAX_STEPS, Outcome
from .arguments import to_penalised_problem
from .derivative import detached
from .minimum import Minimum, Planes
from .model import IteratedModel
from .offsets import screen, to_offset

REASONS = {
    Outcome.ONE_SIDE: "y holds only zeros{where}, so the intercept has no finite value, with or without a ridge; "
    "add rows with a count above 0",
    Outcome.SEPARABLE: "a plane separates some rows whose y is 0 from all others{where}, as for a category without "
    "events, so the coefficients grow without limit; pass a ridge above 0, such as ridge=1.0",
    Outcome.RUNNING: f"Newton's method did not converge in {MAX_STEPS} steps{{where}}, because some fitted means are "
    "nearly 0 or the columns nearly collinear; pass a larger ridge, and check that any offset is a logarithm",
}


class PoissonModel(IteratedModel):
    """Planes that give the logarithm of a mean count. `torchlinreg.fit_poisson` returns it."""

    _CONTEXT = (*IteratedModel._CONTEXT, "_has_offset")
    _Y_IS_A_QUANTITY = False

    def __init__(self, solution: Solution, many_targets: bool, axes: Axes, converged: Tensor, has_offset: bool) -> None:
        super().__init__(solution, many_targets, axes, converged)
        self._has_offset = has_offset

    def predict(self, X: ArrayLike, offset: ArrayLike = None) -> Tensor:
        """The means `exp(X @ coef + intercept + offset)`, as (B, N) or (B, N, K). `offset` is a number or (B, N)."""
        X, offset = self._aligned(X=X, offset=self._required(offset))
        problem, offsets = self._problem(X), None
        if offset is not None:
            problem, offsets = to_offset(offset, problem)
        logs = self._by_target(self._apply(problem))
        logs = logs if offsets is None else (logs + offsets).to(logs.dtype)
        missing = logs.isnan()  # which passes zero gradient back
        return self._like_y(logs.masked_fill(missing, 0.0).exp().masked_fill(missing, math.nan))

    @never_compiled
    def deviance(
        self, X: ArrayLike, y: ArrayLike, offset: ArrayLike = None, *, weights: ArrayLike = None,
        nan_policy: str = "raise",
    ) -> Tensor:  # fmt: skip
        """The weighted mean of `2 (y log(y / mean) - y + mean)`, shaped like `intercept`."""
        X, y, weights, offset = self._aligned(X=X, y=y, weights=weights, offset=self._required(offset))
        problem, offsets = self._problem(*self._data(X, y, weights), nan_policy), None
        if offset is not None:
            problem, offsets = to_offset(offset, problem)
        problem, offsets = screen(problem, offsets, nan_policy)
        problem, predictor, intercept = self._line_up(problem)
        predictor = edits.checked(predictor, intercept)
        shifts = predictor.level.new_zeros(1, 1) if offsets is None else offsets
        shifts = shifts[(None,) * (len(problem.batch) + 2 - shifts.ndim)].expand(*problem.batch, problem.rows, 1)

        def deviances(run: Problem, rows: slice) -> Tensor:
            logs = prediction.evaluate(replace(run, y=run.y[..., :0], targets=0, dtype=torch.float64), predictor)
            counts, shift = (t.double() if run.index is None else run.take(t) for t in (run.y, shifts[..., rows, :]))
            finite = logs.isfinite() & counts.isfinite()
            found = Poisson(shift).deviances(logs.where(finite, 0.0), counts.where(finite, 0.0))
            return found.where(finite, math.nan)

        found = scores.summed(problem, deviances, False, prediction.is_recorded(problem, (*predictor, shifts)))
        scoring.explain(problem, found, nan_policy)
        return self._like_y(found.to(problem.dtype))

    def residuals(self, *data: Any, **options: Any) -> NoReturn:
        """Not for a model of counts, like `mse` and `r2`."""
        raise TypeError("a Poisson model has no residuals, mse or r2; use deviance(X, y), or y - predict(X)")

    mse = r2 = residuals

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"has_offset": self._has_offset}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._has_offset = state["has_offset"]

    def _required(self, offset: ArrayLike) -> ArrayLike:
        if offset is None and self._has_offset:
            raise ValueError("this model was fitted with an offset; pass that of these rows, or offset=0 for the rate")
        return offset


@needs_float64
@never_compiled
def fit_poisson(
    X: ArrayLike,
    y: ArrayLike,
    *,
    offset: ArrayLike = None,
    intercept: bool = True,
    weights: ArrayLike = None,
    ridge: ArrayLike = 0.0,
    lasso: ArrayLike = 0.0,
    penalty_weights: ArrayLike = None,
    bounds: Bounds = None,
    nan_policy: str = "raise",
) -> PoissonModel:
    """Fit one Poisson regression, or a batch of them, by Newton's method.

    Each problem minimises `sum(weights * (mean - y * log(mean)))` plus the penalty of `fit`, where
    `log(mean) = X @ coef + intercept + offset`. Where that leaves `coef` open, it is the one of least norm.

    Args:
        X, intercept, weights, ridge, lasso, penalty_weights, bounds, nan_policy: as in `fit`.
        y: (B, N) or (B, N, K), at least 0. They need not be whole numbers.
        offset: (B, N) or a number, for all targets. Usually it is the logarithm of each row's exposure.

    Raises:
        ConvergenceError: if a problem has no minimum, because y is 0 in all rows, or in all rows of a category that
            has no penalty. The error's `model` has the answers of all other problems, and `model.converged` says
            which those are.

    Example:
        >>> import torchlinreg as tlr
        >>> model = tlr.fit_poisson([[0], [0], [1], [1]], [1, 3, 5, 7])
        >>> model.predict([[0], [1], [2]])
        tensor([ 2.0000,  6.0000, 18.0000], dtype=torch.float64)
    """
    (X, y, weights, offset), axes, _ = align(X=X, y=y, weights=weights, offset=offset)
    terms = ridge, lasso, penalty_weights, bounds
    problem, many_targets = to_penalised_problem(X, y, weights, axes, intercept, nan_policy, *terms)
    problem, origin = origins.subtract(problem, targets=False)
    minimum = minimise_poisson(problem, offset, nan_policy)
    model = PoissonModel(origin.restore(minimum.solution()), many_targets, axes, minimum.converged, offset is not None)
    minimum.check(model, REASONS, many_targets)
    return model


def minimise_poisson(problem: Problem, offset: ArrayLike, nan_policy: str) -> Minimum:
    """`offset` is the caller's, once it has been through `align`."""
    problem, offsets = (problem, None) if offset is None else to_offset(offset, problem)
    problem, offsets = screen(problem, offsets, nan_policy)
    data, loss = detached(problem, Poisson(offsets))
    y = data.y.double()
    if problem.is_weighted:
        typical = y.where(origins.usable_rows(data, y)[..., None], math.nan).nanmean(-2, keepdim=True)
    else:
        typical = y.mean(-2, keepdim=True)
    typical = typical.where((typical > 0) & (typical < math.inf), 1.0)
    # The start is a regression on log(y + 1/2). Small rates get less than 1/2, so that their units do not matter.
    logs = (y + typical.clamp(max=1.0) / 2).log_()
    start = Planes.of_regression(replace(data, y=logs if loss.parameter is None else logs - loss.parameter), nan_policy)
    return Minimum.find(problem, Poisson(offsets, log_typical=typical.log()), start)
