"""A fit for every window of a batch of series.

Short windows are ordinary problems, as overlapping views. Longer ones are taken in blocks of L
consecutive ends. The windows of a block share a core of whole earlier blocks, and each adds a
suffix of the head before that core and a prefix of the block's own rows:

    rows      | head | core ............ | tail |
    window i     |--------------------------|        head[i:], core, tail[:i + 1]

So each window costs a few merges of triangles, however long it is, and no row is ever subtracted.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import kernels
from ..blocks import Blocks
from ..problem import Omit, Problem, spans
from ..solution import UNSETTLED, Solution
from ..summaries import Triangle
from . import ladder, orthogonal, scans, triangles

# Up to this many rows, or this many for each feature, summing a window afresh is quicker than merging.
SHORT_WINDOW, SHORT_WINDOW_PER_FEATURE = 64, 8
# Rows join a triangle one by one for up to twice this many, whose rounding stays well below the rank rule.
MAX_BLOCK = 128
# A block's suffixes are kept until its windows are solved. They may hold this many numbers.
MAX_BLOCK_NUMBERS, MIN_BLOCK = 2**17, 8


def solve(problem: Problem, window: int, min_rows: int) -> Solution:
    """The solution (B, N); NaN with rank 0 where a window is not finite or has under `min_rows` usable rows.

    All targets must use the same rows and ridge, and the weights must be valid.
    """
    solution = Solution.empty(replace(problem, batch=(*problem.shape, problem.rows), index=None))
    if not (problem.count and problem.rows and problem.targets):
        return solution
    window, by_series = min(window, problem.rows), solution.reshaped(problem.count, problem.rows)
    is_short = window <= max(SHORT_WINDOW, SHORT_WINDOW_PER_FEATURE * problem.features)
    for place, part in problem.chunks(problem.rows * _numbers_per_row(problem)):
        (_solve_afresh if is_short else _solve_blocks)(part, window, min_rows, Solution(*(t[place] for t in by_series)))
    return solution


def _numbers_per_row(problem: Problem) -> int:
    return (problem.features + 4) * (problem.targets + 1)


def _solve_afresh(series: Problem, window: int, min_rows: int, out: Solution) -> None:
    first = min(max(min_rows - 1, 0), series.rows)
    for part in out:
        part[:, :first] = math.nan if part.is_floating_point() else 0
    if first:
        out.counts[:, :first, :, 1] = _usable_so_far(series, first)
    for run in spans(series.rows - first, series.count * _numbers_per_row(series)):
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
    backend, flat = kernels.backend_for(series), out.flat()
    join = partial(triangles.join, like=series, backend=backend)
    triangle_size = (series.features + 3) * (series.features + series.targets)
    fused = getattr(backend, "fused_windows", None)
    longest = max(MIN_BLOCK, min(MAX_BLOCK, MAX_BLOCK_NUMBERS // triangle_size))
    for blocks in _blocks(series, window, min_rows, longest, join):
        pending = fused(blocks, flat) if fused else None
        if pending is None:
            pending = torch.arange(blocks.tail.count, device=series.device)
        for some in spans(len(pending), 8 * blocks.tail.rows * triangle_size):
            _solve_by_scans(blocks, pending[some], flat, join, backend)


def _blocks(series: Problem, window: int, min_rows: int, longest: int, join: scans.Join) -> Iterator[Blocks]:
    count, rows, device, widths = series.count, series.rows, series.device, (series.features, series.targets)
    pieces = -(-window // longest)
    length = window // pieces if window < rows else -(-rows // pieces)
    total = -(-rows // length)
    whole, rest = divmod(window, length) if window < rows else (total + 1, 0)
    cores = None
    if whole > 1:
        earlier = series.row_range(slice((total - 1) * length)).segments(length)
        each_block = _square(triangles.of_rows(earlier, kernels.backend_for(series)), series.features)
        each_block = triangles.each(lambda field: field.unflatten(0, (count, total - 1)), each_block)
        cores = scans.padded(scans.sliding(each_block, whole - 1, join), 1, 0)
    for run in spans(total, count * max(length * _numbers_per_row(series), series.features**2)):
        start, size = run.start * length, run.stop - run.start
        ends = torch.arange(run.start, run.stop, device=device) * length
        core = scans.run(cores, run.start, run.stop) if cores else triangles.empty((count, size), *widths, device)
        yield Blocks(
            _views(series, start - window + 1, length + rest - 1, length, size) if window < rows else None,
            triangles.each(lambda field: field.flatten(0, 1), core),
            _views(series, start, length, length, size),
            (torch.arange(count, device=device)[:, None] * rows + ends).flatten(),
            (rows - ends).clamp(max=length).repeat(count),
            min_rows,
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
    ridge = series.ridges()[:, None, None, None] if isinstance(series.ridge, Tensor) else series.ridge
    batch = series.count, count
    return replace(series, X=X, y=y, weights=weights, ridge=ridge, batch=batch, rows=length, omit=omit, index=None)


def _solve_by_scans(blocks: Blocks, chosen: Tensor, out: Solution, join: scans.Join, backend: kernels.Backend) -> None:
    """Some of the blocks in plain torch, at any rank and scale."""
    tail, length = blocks.tail.select(chosen), blocks.tail.rows
    items = triangles.concatenate([triangles.pick(blocks.core, chosen[:, None]), _each_row(tail)], 1)
    windows = scans.run(scans.prefixes(items, join), 1, length + 1)
    if blocks.head is not None:
        heads = scans.padded(scans.suffixes(_each_row(blocks.head.select(chosen)), join), 0, 1)
        windows = join(windows, scans.run(heads, 0, length))
    block, end = (torch.arange(length, device=chosen.device) < blocks.lengths[chosen, None]).nonzero(as_tuple=True)
    windows = triangles.pick(windows, (block, end))
    # A window that will be blank anyway should not take the slow road of low rank.
    short = windows.rows < blocks.min_rows
    windows.factor[short] = torch.eye(*windows.factor.shape[1:], dtype=torch.float64, device=chosen.device)
    fitted = orthogonal.solution_of(windows, tail.select(block), backend)
    out.put(blocks.places[chosen][block] + end, _blank_if_short(fitted, blocks.min_rows))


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
