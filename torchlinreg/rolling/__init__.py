"""The model of `fit_rolling`, whose methods take the whole series."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from ..groups import GroupModel, refuse_label
from ..inputs.alignment import align, check_time_order
from ..inputs.axes import Axes, Axis, same_labels
from ..inputs.containers import ArrayLike
from ..inputs.labels import Locator
from ..inputs.screening import check_values
from ..inputs.timeline import Timeline
from ..model import LinearModel
from ..problem.membership import Windows
from ..problem.solution import Solution
from ..runtime.transforms import can_read, never_compiled, refuse_tracing, to_numpy

_WHOLE_SERIES = "pass the whole series that was fitted, or predict new rows with the last fit, model.latest()"


class RollingModel(LinearModel):
    """The fits of all windows, with time as the last batch dimension. `torchlinreg.fit_rolling` returns it.

    Its methods take the whole series, and pair each row with the entry that is `lag` rows earlier in its group. With
    `times`, `lag` counts distinct times, and takes the last entry of that time. An index that picks single entries,
    such as `model[..., -1]`, gives an ordinary `LinearModel`.

    Attributes:
        min_rows: an entry with fewer usable rows is NaN.
    """

    _CONTEXT = (*LinearModel._CONTEXT, "min_rows", "_timeline")

    def __init__(
        self, solution: Solution, many_targets: bool, axes: Axes, min_rows: int, timeline: Timeline | None = None
    ) -> None:
        super().__init__(solution, many_targets, axes)
        self.min_rows, self._timeline = min_rows, timeline

    @property
    def loc(self) -> Locator["RollingModel"]:
        """`model.loc[label]` has the entries of that group's rows, in the order of the table."""
        return Locator(self._of_group)

    def latest(self) -> LinearModel:
        """The newest fit of each series, or with `groups` a `GroupModel` (B, G) of each group's."""
        timeline = self._timeline
        if timeline is None or timeline.labels is None:
            if not self.batch_shape[-1]:
                raise ValueError("this model has no entries, so none is the latest; fit at least one row")
            return self[..., -1 if timeline is None else int(timeline.latest())]
        rows = timeline.latest()
        newest = self._entries(rows)
        positions = timeline.codes[rows].to(self.coef.device).expand(newest.batch_shape)
        axes = with_rows(self._axes, None)
        return GroupModel._from_leaves([*newest._leaves(), positions], (axes, timeline.labels))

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
        if self._timeline is not None and self._timeline.labels is not None:
            refuse_label(index, "model")
        picked = super().__getitem__(index)
        if (rows := slice_of_rows(index, len(self.batch_shape))) is None:
            return LinearModel._from_leaves(picked._leaves(), (picked._axes,))
        if self._timeline is not None and rows != slice(None):
            picked._timeline = self._timeline[rows]
        return picked

    def __getstate__(self) -> dict[str, Any]:
        timeline = self._timeline and self._timeline.to_state()
        return super().__getstate__() | {"min_rows": self.min_rows, "timeline": timeline}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.min_rows = state["min_rows"]
        self._timeline = Timeline.from_state(state["timeline"]) if state.get("timeline") else None

    def _of_group(self, label: Any) -> "RollingModel":
        rows = rows_of_group(self._timeline, label)
        picked = self._entries(rows)
        picked._axes, picked._timeline = with_rows(self._axes, rows), self._timeline and self._timeline[rows]
        return picked

    def _entries(self, rows: Tensor) -> "RollingModel":
        axis, rows = len(self.batch_shape) - 1, rows.to(self.coef.device)
        return self._map(lambda t: t.index_select(axis, rows))

    @never_compiled
    def _lagged(self, timeline: Timeline, lag: int) -> "RollingModel":
        """With the fit that each row takes in the place of its own. Where it has none, that is a fit of no rows."""
        axis, rows = len(self.batch_shape) - 1, timeline.lagged(lag).to(self.coef.device)

        def blanked(tensor: Tensor) -> Tensor:
            missing = (rows < 0).view(-1, *[1] * (tensor.ndim - axis - 1))
            return tensor.masked_fill_(missing, math.nan if tensor.is_floating_point() else 0)

        return self._entries(rows.clamp(min=0))._map(blanked)

    def _aligned(self, **data: ArrayLike) -> list[ArrayLike]:
        *batch, (_, fitted) = self._axes.batch or (Axis(),)
        values, _, indexes = align(self._axes._replace(batch=tuple(batch)), self._many_targets, **data)
        if self._timeline is None:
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
        lag = to_count("lag", lag, 0, "; pass no groups or times, as the model keeps those of its fit")
        series, counts = self._problem(X, y, weights, nan_policy), self._counts
        if series.rows != counts.shape[-3]:
            raise ValueError(
                f"X has {series.rows} rows, but the model has an entry for each of {counts.shape[-3]}; {_WHOLE_SERIES}"
            )
        model = self
        if self._timeline is not None and lag:
            model = self._lagged(self._timeline, lag)
            lag, counts = 0, model._counts
        if score and not can_read(series.X):  # where a score does not look for faults by itself
            refuse_tracing("a score of a RollingModel", series.X)
            check_values(series, nan_policy)
        if series.batch and counts.ndim == 3:
            counts = counts[(None,) * len(series.batch)]
        least = min(max(self.min_rows, 1), torch.iinfo(torch.int64).max)
        members = Windows(counts, min(lag, series.rows), least, strict=nan_policy != "propagate")
        result = model._apply(series, score, nan_policy, members)
        return result.nan_to_num(math.nan, math.nan, math.nan) if score and not members.strict else result


def to_count(name: str, value: Any, least: int, advice: str = "") -> int:
    if type(value) is not int and (not isinstance(value, numbers.Integral) or isinstance(value, bool)):
        shown = f"a {type(value).__name__}" if getattr(value, "ndim", 0) else repr(value)
        raise TypeError(f"{name} must be a whole number of rows, got {shown}{advice}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def rows_of_group(timeline: Timeline | None, label: Any) -> Tensor:
    """The positions of one group's rows, ascending."""
    if timeline is None or timeline.labels is None:
        raise TypeError("loc takes the label of a group, but these windows have no groups; index by position instead")
    rows = (timeline.codes == timeline.labels.position(label)).nonzero()[:, 0]
    if not len(rows):
        raise KeyError(f"none of these rows has the label {label!r}")
    return rows


def with_rows(axes: Axes, rows: Tensor | None) -> Axes:
    """With the labels of only these `rows` along the last batch dimension, or with none."""
    *batch, (_, labels) = axes.batch or (Axis(),)
    if labels is not None and rows is not None:
        labels = tuple(labels[i] for i in rows.tolist()) if isinstance(labels, tuple) else labels[to_numpy(rows)]
    return Axes.of_roles(axes._replace(batch=(*batch, Axis(None, None if rows is None else labels))).by_role())


def slice_of_rows(index: Any, dims: int) -> slice | None:
    """How a valid index slices the last of `dims` axes. None unless it leaves that last, and at most slices it."""
    items = index if isinstance(index, tuple) else (index,)
    arrays = [torch.as_tensor(item) for item in items if not (item is None or item is ... or isinstance(item, slice))]
    used = sum(a.ndim if a.dtype is torch.bool else 1 for a in arrays) + sum(isinstance(item, slice) for item in items)
    if any(item is ... for item in items[:-1]) or used == dims:
        last = [item for item in items if item is not ...][-1]
        return last if isinstance(last, slice) else None
    return slice(None)
