"""`fit_rolling`: one regression for each window of a series."""

import math
import numbers
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from . import derivatives, kernels
from .inputs.alignment import align, check_time_order
from .inputs.arguments import NAN_POLICIES, check_choice, to_problem
from .inputs.axes import Axes, Axis, same_labels
from .inputs.containers import ArrayLike
from .inputs.memory import check_model
from .inputs.screening import check_values
from .model import LinearModel, prediction, scoring
from .problem import Omit, Problem
from .problem.membership import Pairing
from .problem.solution import Predictor, Solution
from .runtime import plans
from .runtime.transforms import never_compiled, refuse_tracing
from .solvers import windows

_WHOLE_SERIES = "pass the whole series that was fitted, or predict new rows with the last fit, model[..., -1]"


class RollingModel(LinearModel):
    """The fits of all windows, with time as the last batch dimension. `torchlinreg.fit_rolling` returns it.

    Its methods take the whole series, and pair row t with entry t - `lag`. An index that picks single
    times, such as `model[..., -1]`, gives an ordinary `LinearModel`.

    Attributes:
        min_rows: an entry with fewer usable rows is NaN.
    """

    _CONTEXT = (*LinearModel._CONTEXT, "min_rows")

    def __init__(self, solution: Solution, many_targets: bool, axes: Axes, min_rows: int) -> None:
        super().__init__(solution, many_targets, axes)
        self.min_rows = min_rows

    def predict(self, X: ArrayLike, lag: int = 0) -> Tensor:
        """Row t of `X` (B, N, D) by entry t - `lag`, as (B, N) or (B, N, K). `lag=1` is out of sample."""
        return self._pair("predictions", self._design(X), None, None, lag, "propagate")

    def residuals(self, X: ArrayLike, y: ArrayLike, lag: int = 0) -> Tensor:
        """`y - predict(X, lag)`, without the rounding of the prediction."""
        return self._pair("residuals", *self._tensors(X, y, None), lag, "propagate")

    def mse(
        self, X: ArrayLike, y: ArrayLike, lag: int = 0, *, weights: ArrayLike = None, nan_policy: str = "raise"
    ) -> Tensor:
        """Each series' weighted mean squared residual, (B,) or (B, K), over the rows whose entry had enough rows."""
        return self._pair("mse", *self._tensors(X, y, weights), lag, nan_policy)

    def r2(
        self, X: ArrayLike, y: ArrayLike, lag: int = 0, *, weights: ArrayLike = None, nan_policy: str = "raise"
    ) -> Tensor:
        """`1 - mse / (the weighted variance of y)` over the same rows."""
        return self._pair("r2", *self._tensors(X, y, weights), lag, nan_policy)

    def __getitem__(self, index: Any) -> Any:
        picked = super().__getitem__(index)
        if _keeps_last_axis(index, len(self.batch_shape)):
            return picked
        return LinearModel._from_leaves(picked._leaves(), (picked._axes,))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"min_rows": self.min_rows}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.min_rows = state["min_rows"]

    def _aligned(self, **data: ArrayLike) -> list[ArrayLike]:
        *batch, (_, fitted) = self._axes.batch or (Axis(),)
        values, _, indexes = align(self._axes._replace(batch=tuple(batch)), self._many_targets, **data)
        check_time_order(indexes, "a rolling model")
        for name, index in indexes.items() if fitted is not None else ():
            if not same_labels(index, fitted):
                raise ValueError(f"the row index of {name} differs from that of the fit; {_WHOLE_SERIES}")
        return values

    def _pair(
        self, kind: str, X: Tensor, y: Tensor | None, weights: Tensor | None, lag: int, nan_policy: str
    ) -> Tensor:
        """`LinearModel._apply`, with each row's own fit."""

        def plan(predictor: Predictor) -> plans.Plan | None:
            series, predictor = self._series(self._problem(X, y, weights, nan_policy), predictor)
            counts = self._counts[(None,) * (predictor.coef.ndim - self._counts.ndim)]
            pairing = Pairing(counts, self._many_targets, lag=lag, min_rows=max(self.min_rows, 1))
            return kernels.backend_for(series).plan_pairs(series, predictor, pairing, kind)

        check_choice("nan_policy", nan_policy, NAN_POLICIES)
        lag = _to_count("lag", lag, 0)
        settings = "windows", kind, lag, self.min_rows, nan_policy
        if (result := self._by_plan((X, y, weights), settings, plan, self._counts)) is not None:
            return result
        series, predictor = self._series(self._problem(X, y, weights, nan_policy), self._predictor())
        if kind in scoring.SCORES:
            return self._like_y(self._score(series, predictor, lag, nan_policy, r2=kind == "r2"))
        return self._like_y(_evaluate(series, predictor, lag))

    def _series(self, series: Problem, predictor: Predictor) -> tuple[Problem, Predictor]:
        """The checked data and the planes, with the same batch dimensions before that of time."""
        if series.rows != self.batch_shape[-1]:
            raise ValueError(
                f"X has {series.rows} rows, but the model has an entry for each of {self.batch_shape[-1]}; "
                f"{_WHOLE_SERIES}"
            )
        one_time = (t.new_empty(()).expand(t.shape[:-3] + t.shape[-2:]) for t in predictor)  # shapes, with no numbers
        series, like = self._line_up(series, Predictor(*one_time))
        prediction.check_size(series, like)
        return series, Predictor(*(t[(None,) * (like.coef.ndim + 1 - t.ndim)] for t in predictor))

    def _score(self, series: Problem, predictor: Predictor, lag: int, nan_policy: str, r2: bool) -> Tensor:
        refuse_tracing("a score of a RollingModel", series.X)
        residuals = _evaluate(replace(series, dtype=torch.float64), predictor, lag)
        check_values(series, nan_policy)
        lag, y = min(lag, series.rows), series.y.double().expand_as(residuals)
        counted = self._counts[..., : series.rows - lag, :, 1] >= max(self.min_rows, 1)
        counted = torch.nn.functional.pad(counted, (0, 0, lag, 0))
        if series.omit:
            counted = counted & ~(y.isnan() | series.X.isnan().any(-1, keepdim=True))
        weights = (counted * (1.0 if series.weights is None else series.weights)).double().expand_as(residuals)
        finite = residuals.detach().square().isfinite()
        defined = (finite | (weights == 0)).all(-2) & (weights != 0).any(-2)
        weights = weights.where(finite, 0.0)
        error, divisor = (weights * residuals.where(finite, 0.0).square()).sum(-2), weights.sum(-2)
        if r2 and series.rows:
            y = y.where(finite, 0.0)
            y = y - y.detach().take_along_dim(weights.argmax(-2, keepdim=True), -2)
            mean = (weights * y).sum(-2) / divisor.where(defined, 1.0)
            divisor = (weights * (y - mean.unsqueeze(-2)).square()).sum(-2)
            defined = defined & (divisor != 0)
        ratio = (error / divisor.where(defined, 1.0)).where(defined, math.nan)
        return (1 - ratio if r2 else ratio).to(series.dtype)


def _evaluate(series: Problem, predictor: Predictor, lag: int) -> Tensor:
    """In torch, each row is a problem of its own."""
    lag = min(lag, series.rows)
    X, y = (t[..., lag:, None, :] for t in (series.X, series.y))
    each = replace(series, X=X, y=y, weights=None, omit=Omit.NOWHERE, batch=(*series.batch, series.rows - lag), rows=1)
    values = prediction.evaluate(each, Predictor(*(t[..., : series.rows - lag, :, :] for t in predictor))).squeeze(-2)
    return torch.nn.functional.pad(values, (0, 0, lag, 0), value=math.nan) if lag else values


@never_compiled
def fit_rolling(
    X: ArrayLike,
    y: ArrayLike,
    window: int | None = None,
    *,
    min_rows: int | None = None,
    intercept: bool = True,
    weights: ArrayLike = None,
    ridge: ArrayLike = 0.0,
    nan_policy: str = "raise",
) -> RollingModel:
    """Fit a regression to every window of a series, or of a batch of series.

    Entry t minimises `sum(weights * (X @ coef + intercept - y)²) + ridge * sum(coef²)` over the
    `window` rows that end at row t. The time does not grow with the window.

    Args:
        X: (B, N, D), with the rows in order of time. An index of times that decreases is refused.
        y: (B, N) or (B, N, K).
        window: how many rows a window spans, absent ones included. None takes all rows up to t.
        min_rows: an entry with fewer usable rows is NaN with rank 0. The default is `window`, or
            without one the number of parameters.
        intercept, weights, ridge, nan_policy: as for `fit`. A ridge holds for a whole series.

    Returns:
        A model whose `coef` is (B, N, D) or (B, N, D, K). It cannot be differentiated.

    Example:
        >>> import torch, torchlinreg as tlr
        >>> X = torch.arange(5.0)[:, None]
        >>> model = tlr.fit_rolling(X, X[:, 0] ** 2, window=2)
        >>> model.coef[:, 0]
        tensor([nan, 1., 3., 5., 7.])
        >>> model.predict(X, lag=1)
        tensor([nan, nan,  2.,  7., 14.])
    """
    (X, y, weights), axes, indexes = align(X=X, y=y, weights=weights)
    check_time_order(indexes, "fit_rolling")
    problem, many_targets = to_problem(X, y, weights, ridge, intercept, nan_policy, axes=axes)
    derivatives.refuse(problem, "fit_rolling")
    window = None if window is None else _to_count("window", window, 1)
    if min_rows is None:
        min_rows = window or problem.features + problem.intercept
    min_rows = _to_count("min_rows", min_rows, 0)
    if window and min_rows > window:
        raise ValueError(f"min_rows is {min_rows}, but a window has only {window} rows; pass at most that")
    check_model("the model", problem, problem.count * problem.rows)

    # Time becomes the last batch dimension. Its labels are kept, unless the series in a list each have their own.
    index = next(iter(indexes.values()), None)
    time = Axis(None, index if all(same_labels(index, other) for other in indexes.values()) else None)
    axes = Axes.of_roles(axes._replace(batch=(*axes.batch, time)).by_role())
    return RollingModel(
        windows.solve(problem, window or problem.rows, min_rows, nan_policy), many_targets, axes, min_rows
    )


def _to_count(name: str, value: Any, least: int) -> int:
    if type(value) is not int and (not isinstance(value, numbers.Integral) or isinstance(value, bool)):
        raise TypeError(f"{name} must be a whole number of rows, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def _keeps_last_axis(index: Any, dims: int) -> bool:
    """Whether a valid index leaves the last of `dims` axes last, and at most slices it."""
    items = index if isinstance(index, tuple) else (index,)
    arrays = [torch.as_tensor(item) for item in items if not (item is None or item is ... or isinstance(item, slice))]
    used = sum(a.ndim if a.dtype is torch.bool else 1 for a in arrays) + sum(isinstance(item, slice) for item in items)
    if any(item is ... for item in items[:-1]) or used == dims:
        return isinstance([item for item in items if item is not ...][-1], slice)
    return True
