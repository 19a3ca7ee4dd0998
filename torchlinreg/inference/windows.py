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
from ..rolling import RollingModel
from ..rolling.fitting import to_windows
from ..runtime.host import needs_float64
from ..runtime.transforms import never_compiled
from ..solvers import triangles, window_order, windows
from ..solvers.streams.precision import eps_of_columns
from ..solvers.window_order import Layout
from . import factors
from .estimate import check_summary, has_targets_apart
from .options import check_data
from .records import Kind, each
from .rounding import Rounding
from .summary import Summary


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
    """The triangles of the entries of a table of so many `rows`. Only those of a few series are alive at once."""
    size = factors.numbers_each(series)
    for owners, part in series.chunks(series.rows * size // 2):
        whole, evened = windows.triangles(part, layout.rule), cache(partial(_evened, part, layout))
        for run in spans(part.count * rows, size, series.work_space):
            chosen: slice | Tensor = run
            if layout.entries is not None:
                places = torch.arange(run.start, run.stop, device=series.device)
                chosen = places // rows * series.rows + layout.entries[places % rows]

            def even(evened: Any = evened, chosen: slice | Tensor = chosen) -> Triangle | None:
                return (found := evened()) and triangles.pick(found, chosen)

            place = slice(owners.start * rows + run.start, owners.start * rows + run.stop)
            yield place, triangles.pick(whole, chosen), even if rank_rule.has_real_weights(series) else None


def _evened(series: Problem, layout: Layout) -> Triangle | None:
    """As `orthogonal.Evened` has them."""
    if not (uneven := rank_rule.uneven(series)).any():
        return None
    rows = windows.triangles(series.evened(), layout.rule)
    return rows._replace(rows=(rows.rows.view(series.count, -1) * uneven[:, None]).flatten())
