"""`summarize_rolling`: the statistics of each window, from its triangle."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..inputs.containers import ArrayLike
from ..problem import Omit, Problem, rank_rule, spans
from ..problem.solution import Solution
from ..problem.triangle import Triangle
from ..problem.windows import WindowRule
from ..rolling import RollingModel
from ..rolling.fitting import to_windows
from ..runtime.host import needs_float64
from ..runtime.transforms import never_compiled
from ..solvers import triangles, window_order, windows
from ..solvers.closed_form.orthogonal import Evened
from ..solvers.streams.precision import eps_of_columns
from ..solvers.window_order import Layout
from . import factors
from .estimate import check_summary, has_targets_apart
from .options import check_data
from .records import Kind, each
from .rounding import Rounding
from .summary import Summary

# A run of entries reads one window's rows before its own. It is at least so many times as long.
MIN_WINDOWS_PER_RUN = 8


@needs_float64
@never_compiled
def summarize_rolling(
    X: ArrayLike,
    y: ArrayLike,
    window: int | None = None,
    *,
    groups: ArrayLike = None,
    times: ArrayLike = None,
    span: Any = None,
    min_rows: int | None = None,
    intercept: bool = True,
    weights: ArrayLike = None,
    ridge: ArrayLike = 0.0,
    nan_policy: str = "raise",
) -> Summary:
    """`summarize`, with classical errors, for each entry of `fit_rolling`.

    Entry t minimises `sum(weights * (X @ coef + intercept - y)²) + ridge * sum(coef²)` over the window that ends at
    row t. The arguments are those of `fit_rolling`. There is no `halflife`, as weights that fade are no precisions.

    Returns:
        A summary with the batch (B, N), whose `model` is a `RollingModel`. It keeps a P×P triangle for each entry.

    Example:
        >>> import torchlinreg as tlr
        >>> s = tlr.summarize_rolling([[0], [1], [2], [3], [4]], [1.0, 3.0, 4.0, 8.0, 8.0], window=4)
        >>> s.tvalues[:, 1]
        tensor([   nan,    nan,    nan, 5.1854, 3.6566], dtype=torch.float64)
    """
    found = to_windows(
        "summarize_rolling", X, y, window, groups=groups, times=times, span=span, halflife=None, min_rows=min_rows,
        intercept=intercept, weights=weights, ridge=ridge, nan_policy=nan_policy,
    )  # fmt: skip
    table, time = found.table, len(found.table.batch)
    check_summary(table, table.count * table.rows, table.count * table.rows)
    arranged = window_order.arrange(table, found.layout)
    series, rounding = arranged.series, Rounding.of(table, eps_of_columns(table, y))
    solved = windows.solve(
        replace(series, dtype=torch.float64), arranged.layout.rule, partial(check_data, table, nan_policy)
    )
    solution = own = Solution(*map(arranged.by_row, solved))

    if apart := table.targets > 1 and has_targets_apart(table):  # the targets come before the time
        series, rounding = series.target_by_target(), rounding.target_by_target()
        own = each(lambda part: part.transpose(time, time + 1), solution.targets_apart())
    elif series.omit and table.targets > 1:
        series = replace(series, omit=Omit.IN_X)
    entries = replace(series, batch=(*series.batch, table.rows), penalty=series.penalty.map(lambda t: t.unsqueeze(-3)))
    runs = _runs(replace(series, intercept=True), arranged.layout, table.rows)
    analysis = factors.from_triangles(entries, own, rounding._replace(y=rounding.y.unsqueeze(-3)), runs)
    if apart:
        analysis = each(lambda part: part.transpose(time, time + 1), analysis).targets_rejoined()

    model = RollingModel(
        arranged.origin.restore(solution), found.many_targets, found.axes, found.min_rows, found.timeline
    )
    kind = Kind("classical", table.intercept, penalised=table.penalty.has_ridge)
    return Summary(model, table.dtype, kind, *analysis.with_origin(arranged.origin))


def _runs(series: Problem, layout: Layout, rows: int) -> Iterator[factors.Run]:
    """The triangles of the entries of a table of so many `rows`. Only those of a few series are alive at once.

    Of a long series with short windows, only those of a run are.
    """
    size, rule = factors.numbers_each(series), layout.rule
    is_local = layout.entries is None and MIN_WINDOWS_PER_RUN * rule.length * size <= series.work_space
    for owners, part in series.chunks(series.rows * size // 2):
        whole = None if is_local and part.count == 1 else _triangles(part, rule)
        for run in spans(part.count * rows, size, series.work_space):
            chosen: slice | Tensor = run
            if layout.entries is not None:
                places = torch.arange(run.start, run.stop, device=series.device)
                chosen = places // rows * series.rows + layout.entries[places % rows]
            if whole is None:
                some = slice(rule.start(run.start), run.stop)
                chosen = slice(run.start - some.start, None)
            found, evened = whole or _triangles(part.row_range(some), rule.row_range(some))
            place = slice(owners.start * rows + run.start, owners.start * rows + run.stop)
            yield place, triangles.pick(found, chosen), evened and partial(_picked, evened, chosen)


def _triangles(series: Problem, rule: WindowRule) -> tuple[Triangle, Evened | None]:
    evened = cache(partial(_evened, series, rule)) if rank_rule.has_real_weights(series) else None
    return windows.triangles(series, rule), evened


def _picked(evened: Evened, chosen: slice | Tensor) -> Triangle | None:
    return (found := evened()) and triangles.pick(found, chosen)


def _evened(series: Problem, rule: WindowRule) -> Triangle | None:
    """As `orthogonal.Evened` has them."""
    if not (uneven := rank_rule.uneven(series)).any():
        return None
    rows = windows.triangles(series.evened(), rule)
    return rows._replace(rows=(rows.rows.view(series.count, -1) * uneven[:, None]).flatten())
