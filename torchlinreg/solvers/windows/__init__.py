"""A fit for every window of a batch of series.

Where the back end has no kernel, or leaves a series unsettled, this does it in plain torch: short
windows as ordinary problems, in overlapping views, and longer ones in `blocks`.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import kernels
from ...inputs.screening import check_values
from ...problem import Omit, Problem, spans
from ...problem.blocks import plan_blocks
from ...problem.solution import UNSETTLED, Solution
from ...problem.triangle import Triangle
from .. import triangles
from ..closed_form import ladder, orthogonal, regrouping
from . import scans

# Up to this many rows, or this many for each feature, summing a window afresh is quicker than merging.
SHORT_WINDOW, SHORT_WINDOW_PER_FEATURE = 64, 8


def solve(problem: Problem, window: int, min_rows: int, nan_policy: str) -> Solution:
    """The solution (B, N); NaN with rank 0 where a window is not finite or has under `min_rows` usable rows.

    As in `regrouping`, targets with their own rows or ridge become series,
    and series that share a design its targets.
    """
    check_values(problem, nan_policy)
    shared = problem.count > 1 and len(regrouping.shared_axes(problem)) == sum(size > 1 for size in problem.batch)
    gaps = problem.omit and (shared or problem.targets > 1) and bool(problem.y.isnan().any())
    if problem.targets > 1 and (problem.penalty.per_target or gaps):
        axis, apart = len(problem.batch), _solve(problem.target_by_target(), window, min_rows)
        return Solution(*(part.transpose(axis, axis + 1) for part in apart)).targets_rejoined()
    if problem.omit and not gaps and (shared or problem.targets > 1):
        problem = replace(problem, omit=Omit.IN_X)
    return (_solve_as_targets if shared and not gaps else _solve)(problem, window, min_rows)


def _solve_as_targets(problem: Problem, window: int, min_rows: int) -> Solution:
    first = (0,) * len(problem.batch)
    single = replace(
        problem.with_targets(problem.y.expand(*problem.batch, -1, -1).movedim(-2, 0).flatten(1)),
        X=problem.X[first],
        weights=None if problem.weights is None else problem.weights[first],
        penalty=problem.penalty.map(lambda t: t[first]),
        batch=(),
    )
    solution = _solve(single, window, min_rows)
    solution = solution._replace(centre=solution.centre.expand(-1, problem.count, -1))
    sizes = ((*problem.batch, part.shape[1] // problem.count) for part in solution)
    return Solution(
        *(part.unflatten(1, size).movedim(0, len(first)) for part, size in zip(solution, sizes, strict=True))
    )


def _solve(problem: Problem, window: int, min_rows: int) -> Solution:
    solution = Solution.empty(replace(problem, batch=(*problem.shape, problem.rows), index=None))
    if not (problem.count and problem.rows and problem.targets):
        return solution
    window = min(window, problem.rows)
    settled = kernels.backend_for(problem).fused_windows(problem, window, min_rows, solution)
    if settled:
        return solution
    by_series = solution.reshaped(problem.count, problem.rows)
    is_short = window <= max(SHORT_WINDOW, SHORT_WINDOW_PER_FEATURE * problem.features)
    for place, part in problem.chunks(problem.rows * _numbers_per_row(problem)):
        out = Solution(*(t[place] for t in by_series))
        if settled is None or (out.rank == UNSETTLED).any():
            (_solve_afresh if is_short else _solve_blocks)(part, window, min_rows, out)
    return solution


def _numbers_per_row(problem: Problem) -> int:
    return (problem.features + 4) * (problem.targets + 1)


def _solve_afresh(series: Problem, window: int, min_rows: int, out: Solution) -> None:
    first = min(max(min_rows - 1, 0), series.rows)
    for part in out:
        part[:, :first] = math.nan if part.is_floating_point() else 0
    if first:
        out.counts[:, :first, :, 1] = _usable_so_far(series, first)
    for run in spans(series.rows - first, series.count * _numbers_per_row(series), series.work_space):
        windows = _views(series, first + run.start - window + 1, window, 1, run.stop - run.start)
        fitted = ladder.solve(windows, "auto", "propagate")
        out.put((slice(None), slice(first + run.start, first + run.stop)), _blank_if_short(fitted, min_rows))


def _usable_so_far(series: Problem, rows: int) -> Tensor:
    weights = torch.cat([part.load()[1] for part in series.row_range(slice(rows)).row_chunks()], 1)
    return (weights != 0).cumsum(1)


def _blank_if_short(solution: Solution, min_rows: int) -> Solution:
    blank = ((solution.counts[..., 1] < min_rows) | (solution.rank == UNSETTLED)).nonzero(as_tuple=True)
    solution.coef[blank] = solution.intercept[blank] = solution.level[..., 1][blank] = math.nan
    solution.rank[blank] = 0
    return solution


def _solve_blocks(series: Problem, window: int, min_rows: int, out: Solution) -> None:
    backend, blocks, count = kernels.backend_for(series), plan_blocks(series, window), series.count
    length = blocks.length
    if blocks.core:
        earlier = series.row_range(slice((blocks.total - 1) * length)).segments(length)
        each_block = _square(triangles.of_rows(earlier, backend), series.features)
        each_block = triangles.each(lambda field: field.unflatten(0, (count, -1)), each_block)
        cores = scans.padded(scans.sliding(each_block, blocks.core), 1, 0)
    else:
        cores = triangles.empty((count, blocks.total), series.features, series.targets, series.device)
    numbers_each = 8 * count * length * (series.features + 3) * (series.features + series.targets)
    for run in spans(blocks.total, numbers_each, series.work_space):
        start, size = run.start * length, run.stop - run.start
        tail = _views(series, start, length, length, size)
        core = triangles.each(lambda field: field.flatten(0, 1)[:, None], scans.run(cores, run.start, run.stop))
        windows = scans.run(scans.prefixes(triangles.concatenate([core, _each_row(tail)], 1)), 1, length + 1)
        if blocks.head:
            heads = scans.suffixes(_each_row(_views(series, start - window + 1, blocks.head, length, size)))
            windows = triangles.join(windows, scans.run(scans.padded(heads, 0, 1), 0, length))
        windows = triangles.each(lambda field: field.flatten(0, 1), windows)
        # A window that will be blank anyway should not take the slow road of low rank.
        identity = torch.eye(*windows.factor.shape[1:], dtype=torch.float64, device=series.device)
        windows = windows._replace(factor=identity.where(windows.rows[:, None, None] < min_rows, windows.factor))
        fitted = orthogonal.solution_of(windows, replace(tail, batch=(count, size * length)), backend)
        fitted = _blank_if_short(fitted, min_rows).reshaped(count, size * length)
        out.put(
            (slice(None), slice(start, start + size * length)), Solution(*(t[:, : series.rows - start] for t in fitted))
        )


def _views(series: Problem, start: int, length: int, step: int, count: int) -> Problem:
    """A batch (series, count) of runs of rows, `step` apart. Rows outside the series are absent."""
    stop = start + (count - 1) * step + length
    inside = series.row_range(slice(max(start, 0), max(stop, 0)))
    omit, weights = series.omit, inside.weights
    if series.count == 1 and inside.rows == stop - start:  # a long series is read where it lies
        X, y, weights = series.only(inside.X), series.only(inside.y), None if weights is None else series.only(weights)
    else:
        (data, loaded), omit, before = inside.load(), Omit.NOWHERE, min(max(-start, 0), stop - start)
        if inside.rows < stop - start:
            data, weights = (pad(t, (0, 0, before, stop - start - before - inside.rows)) for t in (data, loaded))
        elif series.omit or weights is not None:
            weights = loaded
        X, y = data.tensor_split([series.features], 2)
    X, y = (t.unfold(1, length, step).mT for t in (X, y))
    weights = None if weights is None else weights.unfold(1, length, step).mT
    penalty = series.penalty.map(lambda t: series.take(t)[:, None])
    batch = series.count, count
    return replace(series, X=X, y=y, weights=weights, penalty=penalty, batch=batch, rows=length, omit=omit, index=None)


def _each_row(runs: Problem) -> Triangle:
    data, weights = runs.load()
    rows = triangles.empty((runs.count, runs.rows), runs.features, runs.targets, runs.device)
    if runs.intercept:
        rows = rows._replace(origin=data)
    else:
        rows.factor[:, :, :1] = (data * weights.sqrt())[:, :, None]
    return rows._replace(weight=weights[..., 0], rows=(weights[..., 0] != 0).long())


def _square(rows: Triangle, features: int) -> Triangle:
    return rows._replace(factor=pad(rows.factor, (0, 0, 0, features - rows.factor.shape[1])))
