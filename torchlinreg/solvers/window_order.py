"""Lay a table's rows out as one series in which each window is a run of rows, and fit those.

Large integers are measured from an origin, as in `inputs.origins`. Where one origin lies too far from some of them,
each window gets one of its own rows.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import kernels
from ..inputs import origins
from ..inputs.arguments import check_ridge
from ..inputs.screening import check_values
from ..problem import Problem
from ..problem.solution import Solution
from ..problem.windows import WindowRule
from . import windows

# One origin serves a series whose integers lie this close to it: the rank rule still sees a difference of 1.
MAX_DISTANCE = 2.0**44


class Layout(NamedTuple):
    """The windows of a table. None stands for 0, 1, ..., N - 1."""

    rule: WindowRule  # for the series
    rows: Tensor | None = None  # which row of the table each row of the series is
    entries: Tensor | None = None  # (N,), which window of the series belongs to each row of the table


class Arranged(NamedTuple):
    series: Problem  # in distances from the origin
    layout: Layout
    origin: origins.Origin  # of each table row's window: (B, N or 1, 1, D) and (B, N or 1, 1, K)

    def by_row(self, by_window: Tensor) -> Tensor:
        """From (B, the windows of the series, ...) to (B, N, ...)."""
        entries = self.layout.entries
        return by_window if entries is None else _select(by_window, len(self.series.batch), entries)


def solve(table: Problem, layout: Layout, nan_policy: str) -> Solution:
    """The solution (B, N), as `windows.solve` has it."""

    def check() -> None:
        check_values(table, nan_policy)
        if table.on_gpu and isinstance(table.penalty.ridge, Tensor):
            check_ridge(table.penalty.ridge)

    series, layout, origin = arrange(table, layout)
    parts = list(windows.solve(series, layout.rule, check))
    del series  # like each part in turn, so that its memory serves for the next
    if layout.entries is not None:
        for i in range(len(parts)):
            parts[i] = _select(parts[i], len(table.batch), layout.entries)
    return origin.restore(Solution(*parts))


def arrange(table: Problem, layout: Layout) -> Arranged:
    moved, origin = origins.subtract(table)
    distances = (data for data, start in zip((moved.X, moved.y), origin, strict=True) if start is not None)
    share_first_row = layout.rule.starts is None and layout.rule.length == table.rows and layout.rows is None
    if share_first_row or not any((data.abs() > MAX_DISTANCE).any() for data in distances):
        by_time = origins.Origin(*(None if part is None else part.unsqueeze(-3) for part in origin))
        return Arranged(_some_rows(moved, layout.rows), layout, by_time)
    usable = origins.usable_rows(table, table.X[(0,) * len(table.batch)])
    layout, runs, firsts, pivots = _in_runs(layout, usable if layout.rows is None else usable[layout.rows])
    choose = partial(_near_pivots, runs=runs, firsts=firsts, pivots=pivots, entries=layout.entries)
    series, origin = origins.subtract(_some_rows(table, layout.rows), choose)
    return Arranged(series, layout, origin)


def _some_rows(table: Problem, rows: Tensor | None) -> Problem:
    if rows is None:
        return table
    integers = (
        found and found._replace(remainders=_select(found.remainders.reshape(data.shape), -2, rows))
        for found, data in zip(table.integers, (table.X, table.y), strict=True)
    )
    X, y, weights = (None if t is None else _select(t, -2, rows) for t in (table.X, table.y, table.weights))
    return replace(table, X=X, y=y, weights=weights, rows=len(rows), integers=tuple(integers))  # type: ignore[arg-type]


def _select(tensor: Tensor, axis: int, positions: Tensor) -> Tensor:
    """`index_select`. What the problems of a batch share stays shared."""
    shape, axis = list(tensor.shape), axis % tensor.ndim
    own = tensor[tuple(slice(None if step else 1) for step in tensor.stride()[:axis])]
    shape[axis] = len(positions)
    return kernels.load("cpu" if own.is_cpu else "portable").take(own, axis, positions).expand(shape)


def _in_runs(layout: Layout, usable: Tensor) -> tuple[Layout, Tensor, Tensor, Tensor]:
    """Cut the windows into runs that share a `usable` row, their pivot, and give each run a copy of all its rows.

    Returns the new layout, the run of each of its rows, and the first row and the pivot of each run.

    Number the usable rows from 1. A window's pivot is the one whose number ends in the most binary zeros, so a run has
    about as many windows as these have rows.
    """
    rule, places, counts = layout.rule, torch.arange(len(usable), device=usable.device), usable.cumsum(0)
    starts = rule.all_starts(len(usable), usable.device)
    zeros = (torch.frexp((pad(counts, (1, 0))[starts] ^ counts).double()).exponent - 1).clamp(min=0)
    numbers, run_of_window, sizes = (counts >> zeros << zeros).unique_consecutive(True, True)
    stops = sizes.cumsum(0)
    begins = starts[stops - sizes]
    firsts = (stops - begins).cumsum(0) - (stops - begins)
    runs, moves = torch.repeat_interleave(stops - begins), firsts - begins
    rows = torch.arange(len(runs), device=runs.device) - moves[runs]
    entries = places + moves[run_of_window]
    decay = rule.decay and rule.decay._replace(clock=rule.decay.clock[rows])
    copied = Layout(
        rule._replace(starts=(starts[rows] + moves[runs]).maximum(firsts[runs]), decay=decay),
        rows if layout.rows is None else layout.rows[rows],
        entries if layout.entries is None else entries[layout.entries],
    )
    return copied, runs, firsts, torch.searchsorted(counts, numbers).maximum(begins) + moves


def _near_pivots(
    data: Tensor, usable: Tensor, runs: Tensor, firsts: Tensor, pivots: Tensor, entries: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`origins.Choose`. A series that lacks a pivot takes the run's last usable row before it, or else the next."""
    places = torch.arange(len(runs), device=runs.device)
    before = places.where(usable, -1).cummax(-1).values[..., pivots]
    after = places.where(usable, len(runs) - 1).flip(-1).cummin(-1).values.flip(-1)[..., pivots]
    origin = data.take_along_dim(before.where(before >= firsts, after)[..., runs, None], -2)
    return origin, origin[..., entries, None, :]
