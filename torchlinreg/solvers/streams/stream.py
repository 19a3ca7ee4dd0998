"""What stands in for all the rows of a stream so far.

A chunk becomes a `Triangle`, as QR's accuracy cannot be had from moments without a second look at
the rows; float32 chunks are pooled first. Small chunks wait until together they are worth that, and
short ones of many problems update a running triangle.
Triangles are merged in a tree, so that rounding grows with the logarithm of the number of chunks.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import kernels
from ...inputs.faults import raise_first_fault
from ...inputs.screening import check_values
from ...kernels import Backend, routing
from ...problem import Problem, work_space_of
from ...problem.solution import Solution, solve_in_chunks
from ...problem.triangle import Triangle
from ...runtime.pages import on_huge_pages
from ...runtime.plans import Plan
from .. import triangles
from ..closed_form import orthogonal
from . import pooling

# At most this many chunks are pooled, and this many triangles wait at each level of the tree.
MAX_POOLED, MAX_FAN = 64, 16
# A chunk waits if it has few numbers, or few rows for each feature. Waiting ends at FULL times either.
FEW_NUMBERS, FEW_ROWS, FULL = 2**13, 2, 4
# What a problem costs beside its rows, counted as so many more features.
SPARE_FEATURES = 8
# With up to this many fits, pooling a chunk costs less than letting it wait.
FEW_FITS = 32
# So many waiting chunks are joined into one.
MAX_WAITING = 64
# Triangles that have grown by so many rows join the tree.
MAX_RUNNING = 256


class Pool(NamedTuple):
    """See `pooling`."""

    moments: Tensor
    backend: Backend
    chunks: int


class Running(NamedTuple):
    """Triangles that grow row by row."""

    states: Tensor
    problems: int
    rows: int


class Stream(NamedTuple):
    """It never changes, so a chunk that fails half way leaves no trace, and streams can share parts."""

    features: int
    apart: bool  # whether each target is a problem of its own, because they omit different rows
    levels: tuple[tuple[Triangle, ...], ...] = ()
    pool: Pool | None = None
    waiting: tuple[Problem, ...] = ()  # checked copies of chunks of one form
    waiting_rows: int = 0
    running: Running | None = None

    def with_rows(self, chunk: Problem, nan_policy: str) -> "Stream":
        """If `chunk` has to wait, it gets copies of its tensors."""
        if not _is_small(chunk, chunk.rows, 1):
            return self._with_reduced(chunk, nan_policy)
        check_values(chunk, nan_policy)
        stream = self._flushed() if self.waiting and _form(chunk) != _form(self.waiting[0]) else self
        chunk.X, chunk.y = chunk.X.clone(), chunk.y.clone()
        chunk.weights = None if chunk.weights is None else chunk.weights.clone()
        waiting = (*stream.waiting, chunk)
        rows = stream.waiting_rows + chunk.rows
        stream = stream._replace(
            waiting=waiting if len(waiting) < MAX_WAITING else (_joined(waiting),), waiting_rows=rows
        )
        return stream if _is_small(chunk, rows, FULL) else stream._flushed()

    def with_pool(self, moments: Tensor, backend: Backend) -> "Stream":
        """`moments` are those of this stream's pool with one more chunk."""
        if (chunks := self.pool.chunks + 1 if self.pool else 1) < MAX_POOLED:
            return Stream(*self[:3], Pool(moments, backend, chunks), *self[4:])
        return self._replace(pool=None).with_triangle(pooling.to_triangle(moments, self.features, backend))

    def with_triangle(self, rows: Triangle) -> "Stream":
        levels = [*self.levels, ()]
        for height, level in enumerate(levels):
            levels[height] = level = (*level, rows)
            if len(level) < max(2, min(MAX_FAN, work_space_of(rows.factor.device) // max(1, rows.factor.numel()))):
                break
            levels[height], rows = (), triangles.merged(level, self.features)
        return self._replace(levels=tuple(levels if levels[-1] else levels[:-1]))

    def all_rows(self) -> Problem | None:
        """The rows themselves, as long as they all still wait."""
        return None if self.levels or self.pool or self.running else _joined(self.waiting)

    def parts(self) -> list[Triangle]:
        stream = self._flushed()
        pooled = [pooling.to_triangle(stream.pool.moments, self.features, stream.pool.backend)] if stream.pool else []
        running = [triangles.of_states(*stream.running[:2], self.features)] if stream.running else []
        return pooled + running + [rows for level in stream.levels for rows in level]

    def packed(self) -> Tensor | None:
        """`triangles.pack` of the parts, unless one is short. No rows may be waiting."""
        pool = None if self.levels or self.running else self.pool
        if pool and (packed := pool.backend.factor_pools(pool.moments, self.features, pooling.NOISE)) is not None:
            return packed[:, None]
        short = any(rows.factor.shape[1] != self.features for level in self.levels for rows in level)
        return None if short else triangles.pack(self.parts())

    def total(self) -> Triangle:
        return triangles.merged(self.parts(), self.features)

    def _flushed(self) -> "Stream":
        if not self.waiting:
            return self
        return self._replace(waiting=(), waiting_rows=0)._with_reduced(_joined(self.waiting), "propagate")

    def _with_reduced(self, chunk: Problem, nan_policy: str) -> "Stream":
        problem, backend = chunk.target_by_target() if self.apart else chunk, kernels.backend_for(chunk)
        states, _, earlier = self.running or (None, 0, 0)
        if (states := backend.add_rows(problem, states, nan_policy == "propagate")) is not None:
            if earlier + problem.rows < MAX_RUNNING:
                return self._replace(running=Running(states, problem.count, earlier + problem.rows))
            return self._replace(running=None).with_triangle(triangles.of_states(states, problem.count, self.features))
        if (moments := pooling.add(problem, self.pool.moments if self.pool else None, backend)) is not None:
            return self.with_pool(moments, backend)
        rows = triangles.shortest(problem)
        if not math.isfinite(rows.factor.sum() + rows.drift.sum() + rows.weight.sum()):
            spoilt = ~(rows.factor.sum(1) * 0 + rows.drift * 0 + rows.weight[:, None]).isfinite()
            raise_first_fault(chunk, spoilt.reshape(chunk.count, -1), nan_policy, certain=bool(spoilt.any()))
        return self.with_triangle(rows)


def solve_stream(problem: Problem, stream: Stream, batch: tuple[int, ...]) -> Solution:
    """Solve a stream's triangles. `problem` gives all but the data, and its ridge may widen their `batch`."""
    features, targets, backend = problem.features, problem.targets, kernels.backend_for(problem)
    stream, apart = stream._flushed(), stream.apart
    split = not apart and problem.penalty.per_target
    if apart or split:
        problem, batch = problem.target_by_target(), (*batch, targets)
    solution = None
    if not (split or problem.on_gpu) and (packed := stream.packed()) is not None:
        parts, size = packed.shape[1:]
        solution = backend.fused_triangles(replace(problem, X=packed.view(*batch, parts, size), rows=parts))
    if solution is None:
        rows = stream.total()
        own = torch.arange(math.prod(batch), device=problem.device).view(*batch, 1, 1)

        def solve(part: Problem) -> Solution:
            positions = part.take(own).long().flatten().expand(part.count)
            some = triangles.target_by_target(rows, features, positions) if split else triangles.pick(rows, positions)
            return orthogonal.solution_of(some, part, backend)

        solution = solve_in_chunks(problem, 8 * (features + 1) * (features + problem.targets), solve)
    solution.counts.clamp_(min=0)  # UNSETTLED, for data that is not finite
    return solution.targets_rejoined() if apart or split else solution


def plan_pooling(chunk: Problem) -> Plan | None:
    """`pooling.plan`, unless chunks of this form are too short to be pooled one by one."""
    is_short = _has_few_rows(chunk, chunk.rows, 1) and chunk.count * chunk.targets > FEW_FITS
    return None if is_short or routing.is_updated(chunk) else pooling.plan(chunk, kernels.backend_for(chunk))


def _is_small(chunk: Problem, rows: int, times: int) -> bool:
    numbers, space = chunk.count * rows * (chunk.features + chunk.targets), chunk.work_space
    return numbers < min(times * FEW_NUMBERS, space) or (_has_few_rows(chunk, rows, times) and numbers < times * space)


def _has_few_rows(chunk: Problem, rows: int, times: int) -> bool:
    return rows < times * FEW_ROWS * (chunk.features + SPARE_FEATURES)


def _form(chunk: Problem) -> tuple[Any, ...]:
    """What chunks must have in common to be joined."""
    X, y, weights = chunk.X, chunk.y, chunk.weights
    form = chunk.omit, X.dtype, y.dtype, weights is None or weights.dtype
    return (*form, X.shape[:-2], y.shape[:-2], weights is None or weights.shape[:-2]) if chunk.batch else form


def _joined(chunks: tuple[Problem, ...]) -> Problem:
    if len(chunks) == 1:
        return chunks[0]
    X, y = _stacked([chunk.X for chunk in chunks]), _stacked([chunk.y for chunk in chunks])
    weights = [chunk.weights for chunk in chunks if chunk.weights is not None]
    return replace(chunks[0], X=X, y=y, weights=_stacked(weights) if weights else None, rows=X.shape[-2])


def _stacked(parts: list[Tensor]) -> Tensor:
    *batch, _, columns = parts[0].shape
    out = parts[0].new_empty(*batch, sum(part.shape[-2] for part in parts), columns)
    return torch.cat(parts, -2, out=on_huge_pages(out))
