"""`fit_rolling`: one regression for each window of a series."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from . import derivatives
from .inputs.alignment import align, check_time_order
from .inputs.arguments import to_problem
from .inputs.axes import Axes, Axis, same_labels
from .inputs.containers import ArrayLike
from .inputs.memory import check_model
from .inputs.screening import check_values
from .model import LinearModel
from .problem.membership import Windows
from .problem.solution import Solution
from .runtime.transforms import can_read, never_compiled, refuse_tracing
from .solvers import window_origins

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
        return self._by_window(self._design(X), None, None, lag)

    def residuals(self, X: ArrayLike, y: ArrayLike, lag: int = 0) -> Tensor:
        """`y - predict(X, lag)`, without the rounding of the prediction."""
        return self._by_window(*self._data(X, y, None), lag)

    def mse(
        self, X: ArrayLike, y: ArrayLike, lag: int = 0, *, weights: ArrayLike = None, nan_policy: str = "raise"
    ) -> Tensor:
        """Each series' weighted mean squared residual, (B,) or (B, K), over the rows whose entry had enough rows."""
        return self._by_window(*self._data(X, y, weights), lag, "mse", nan_policy)

    def r2(
        self, X: ArrayLike, y: ArrayLike, lag: int = 0, *, weights: ArrayLike = None, nan_policy: str = "raise"
    ) -> Tensor:
        """`1 - mse / (the weighted variance of y)` over the same rows."""
        return self._by_window(*self._data(X, y, weights), lag, "r2", nan_policy)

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

    def _by_window(
        self, X: ArrayLike, y: ArrayLike, weights: ArrayLike, lag: int,
        score: str | None = None, nan_policy: str = "propagate",
    ) -> Tensor:  # fmt: skip
        """`_apply`, with entry t - `lag` for row t."""
        lag, series, counts = _to_count("lag", lag, 0), self._problem(X, y, weights, nan_policy), self._counts
        if series.rows != counts.shape[-3]:
            raise ValueError(
                f"X has {series.rows} rows, but the model has an entry for each of {counts.shape[-3]}; {_WHOLE_SERIES}"
            )
        if score and not can_read(series.X):  # where a score does not look for faults by itself
            refuse_tracing("a score of a RollingModel", series.X)
            check_values(series, nan_policy)
        if series.batch and counts.ndim == 3:
            counts = counts[(None,) * len(series.batch)]
        least = min(max(self.min_rows, 1), torch.iinfo(torch.int64).max)
        members = Windows(counts, min(lag, series.rows), least, strict=nan_policy != "propagate")
        result = self._apply(series, score, nan_policy, members)
        return result.nan_to_num(math.nan, math.nan, math.nan) if score and not members.strict else result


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
    solution = window_origins.solve(problem, window or problem.rows, min_rows, nan_policy)
    return RollingModel(solution, many_targets, axes, min_rows)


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
