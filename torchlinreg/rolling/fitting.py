"""`fit_rolling`: one regression for each window of a series."""

import sys
from fractions import Fraction
from typing import Any, NamedTuple

import torch

from .. import derivatives
from ..inputs.alignment import align, check_time_order
from ..inputs.arguments import to_problem
from ..inputs.axes import Axes, Axis, same_labels
from ..inputs.containers import ArrayLike
from ..inputs.labels import LabelTable, encode
from ..inputs.memory import check_model
from ..inputs.timeline import Timeline
from ..inputs.times import Times, to_length, to_times
from ..problem import Problem
from ..problem.windows import Decay, WindowRule
from ..runtime.host import needs_float64
from ..runtime.transforms import never_compiled
from ..solvers import window_order
from ..solvers.window_order import Layout
from . import RollingModel, to_count


@needs_float64
@never_compiled
def fit_rolling(
    X: ArrayLike,
    y: ArrayLike,
    window: int | None = None,
    *,
    groups: ArrayLike = None,
    times: ArrayLike = None,
    span: Any = None,
    halflife: Any = None,
    min_rows: int | None = None,
    intercept: bool = True,
    weights: ArrayLike = None,
    ridge: ArrayLike = 0.0,
    nan_policy: str = "raise",
) -> RollingModel:
    """Fit a regression to every window of a series, of a batch of series, or of the groups in a long table.

    Entry t minimises `sum(weights * (X @ coef + intercept - y)²) + ridge * sum(coef²)` over the window that ends at
    row t. The time does not grow with the window. Without `window` or `span`, that holds all rows so far.

    Args:
        X: (B, N, D). Without `times`, the rows of each group are in order, and an index of times must not decrease.
        y: (B, N) or (B, N, K).
        window: how many rows a window spans, absent ones included.
        groups: (N,) labels or a frame of key columns, as for `fit_groups`. A window holds rows of one label only.
        times: (N,) numbers or dates that put the rows in order. With `window`, equal times keep the order of the
            table. Without it they all get the same fit.
        span: in place of `window`, the rows whose time lies in (t - span, t]. For dates it is a duration: a
            timedelta, or text such as "30D" with one of the units W, D, h, min, s, ms, us and ns.
        halflife: each row's weight is multiplied by `0.5 ** (age / halflife)`. It is a duration, or a number in the
            units of numeric `times`. Any other number counts the group's rows.
        min_rows: an entry with fewer usable rows is NaN with rank 0. The default is `window`, or
            without one the number of parameters.
        intercept, weights, ridge, nan_policy: as for `fit`. A ridge holds for a whole series, and does not decay.

    Returns:
        A model whose `coef` is (B, N, D) or (B, N, D, K), in the order of the rows. It cannot be differentiated.

    Example:
        >>> import torch, torchlinreg as tlr
        >>> X = torch.arange(5.0)[:, None]
        >>> model = tlr.fit_rolling(X, X[:, 0] ** 2, window=2)
        >>> model.coef[:, 0]
        tensor([nan, 1., 3., 5., 7.])
        >>> model.predict(X, lag=1)
        tensor([nan, nan,  2.,  7., 14.])
        >>> tlr.fit_rolling(X, X[:, 0] ** 2, window=2, groups=list("ababa")).coef[:, 0]
        tensor([nan, nan, 2., 4., 6.])
    """
    found = to_windows(
        "fit_rolling", X, y, window, groups=groups, times=times, span=span, halflife=halflife, min_rows=min_rows,
        intercept=intercept, weights=weights, ridge=ridge, nan_policy=nan_policy,
    )  # fmt: skip
    solution = window_order.solve(found.table, found.layout, nan_policy)
    return RollingModel(solution, found.many_targets, found.axes, found.min_rows, found.timeline)


class Windowed(NamedTuple):
    table: Problem  # the rows as they were given
    many_targets: bool
    axes: Axes  # with time as the last batch dimension
    min_rows: int
    timeline: Timeline | None  # if there are groups or times
    layout: Layout


def to_windows(
    caller: str, X: ArrayLike, y: ArrayLike, window: int | None, *, groups: ArrayLike, times: ArrayLike, span: Any,
    halflife: Any, min_rows: int | None, intercept: bool, weights: ArrayLike, ridge: ArrayLike, nan_policy: str,
) -> Windowed:  # fmt: skip
    """Check the arguments of `fit_rolling`. The data itself is not read."""
    (X, y, weights, groups, times), axes, indexes = align(X=X, y=y, weights=weights, groups=groups, times=times)
    table, many_targets = to_problem(X, y, weights, ridge, intercept, nan_policy, axes=axes)
    derivatives.refuse(table, caller)
    if window is not None:
        window = to_count("window", window, 1, "; for a length of time, pass span and times instead")
    min_rows = to_count("min_rows", window or table.features + table.intercept if min_rows is None else min_rows, 0)
    if window and min_rows > window:
        raise ValueError(f"min_rows is {min_rows}, but a window has only {window} rows; pass at most that")
    if span is not None and window is not None:
        raise ValueError("window and span cannot be combined; pass a window of rows, or a span of time")
    if span is not None and times is None:
        raise ValueError("span needs the time of each row; pass times, such as X.index, or a window of rows")
    check_model("the model", table, table.count * table.rows)

    known, timeline = None if times is None else to_times(times, table.rows, table.device), None
    if groups is not None:
        labels, codes = encode("groups", groups, table.rows, table.device)
        timeline = Timeline(LabelTable(labels), codes.clone(), known and known.values)
    elif known:
        timeline = Timeline(None, torch.zeros_like(known.values, dtype=torch.int64), known.values)
    if not known:
        check_time_order(indexes, caller, None if timeline is None else timeline.codes)
    layout = _lay_out(table, timeline, window, known.length_of("span", span) if known and span is not None else None)
    decay = None if halflife is None else _to_decay(table, halflife, known, timeline)
    rule = layout.rule._replace(min_rows=max(1, min(min_rows, table.rows + 1)), decay=decay)

    # Time becomes the last batch dimension. Its labels are kept, unless the series in a list each have their own.
    index = next(iter(indexes.values()), None)
    time = Axis(None, index if all(same_labels(index, other) for other in indexes.values()) else None)
    axes = Axes.of_roles(axes._replace(batch=(*axes.batch, time)).by_role())
    return Windowed(table, many_targets, axes, min_rows, timeline, layout._replace(rule=rule))


def _lay_out(table: Problem, timeline: Timeline | None, window: int | None, span: Fraction | None) -> Layout:
    rule = WindowRule(min(window or table.rows, table.rows), 1)
    if timeline is None or not table.rows:
        return Layout(rule)
    places = torch.arange(table.rows, device=table.device)
    if timeline.labels is not None or span is not None:
        starts = timeline.starts(window, span)
        rule = rule._replace(length=int((places - starts).max()) + 1, starts=starts)
    positions = timeline.sorted.rows, timeline.by_row(places if window else timeline.ends_of_times())
    return Layout(rule, *(None if not table.on_gpu and each.equal(places) else each for each in positions))


def _to_decay(table: Problem, halflife: Any, times: Times | None, timeline: Timeline | None) -> Decay:
    length, is_duration = to_length("halflife", halflife)
    if times and timeline and (is_duration or times.tick is None):
        length, clock = times.length_of("halflife", halflife), times.values[timeline.sorted.rows]
    elif is_duration:
        raise TypeError(f"halflife is the duration {halflife!r}, which needs dates; pass times, or a number of rows")
    else:
        clock = torch.arange(table.rows, device=table.device)
    return Decay.of(clock, float(min(length, Fraction(sys.float_info.max))))
