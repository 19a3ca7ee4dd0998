"""What stands in for all the rows of a stream so far.

A piece becomes a `Triangle`, as QR's accuracy cannot be had from moments without a second look at the rows. Only
float32 needs no more than float64 moments (`gram`). Small pieces wait until together they are worth either.
Triangles are merged in a tree, so that rounding grows with the logarithm of the number of pieces.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import kernels
from ...inputs import origins
from ...inputs.faults import raise_first_fault
from ...inputs.screening import check_values
from ...problem import Problem, work_space_of
from ...problem.double_double import two_sum
from ...problem.solution import Solution, solve_in_chunks
from ...problem.triangle import Triangle
from ...runtime.pages import on_huge_pages
from .. import triangles
from ..closed_form import orthogonal
from . import gram
from .precision import Columns

# The moments of at most this many pieces are factored together.
MAX_SUMMED = 64
# At most this many triangles wait at each level of the tree.
MAX_FAN = 16
# A piece waits if it has few numbers, or few rows for each feature. Waiting ends at FULL times either.
FEW_NUMBERS, FEW_ROWS, FULL = 2**13, 2, 4
# What a problem costs beside its rows, counted as so many more features.
SPARE_FEATURES = 8
# So many waiting pieces are joined into one.
MAX_WAITING = 64


class Stream(NamedTuple):
    """It never changes, so a piece that fails half way leaves no trace, and streams can share parts."""

    features: int
    intercept: bool
    apart: bool  # whether each target is a problem of its own, because they omit different rows
    levels: tuple[tuple[Triangle, ...], ...] = ()  # of the tree, from the leaves up
    summed: tuple[gram.Sums, ...] = ()
    waiting: tuple[Problem, ...] = ()  # checked copies of pieces of one form
    waiting_rows: int = 0

    def with_rows(self, piece: Problem, nan_policy: str) -> "Stream":
        """A small `piece` waits for more rows. It is then changed to hold copies of its tensors."""
        piece, origin = origins.subtract(piece)
        if origin is not origins.NO_ORIGIN:
            return self._with_moved(piece, origin, nan_policy)
        if not _is_small(piece, piece.rows, 1):
            return self._with_reduced(piece, nan_policy)
        check_values(piece, nan_policy)
        stream = self._flushed() if self.waiting and _form(piece) != _form(self.waiting[0]) else self
        piece.X, piece.y = piece.X.clone(), piece.y.clone()
        piece.weights = None if piece.weights is None else piece.weights.clone()
        waiting = (*stream.waiting, piece)
        rows = stream.waiting_rows + piece.rows
        stream = stream._replace(
            waiting=waiting if len(waiting) < MAX_WAITING else (_joined(waiting),), waiting_rows=rows
        )
        return stream if _is_small(piece, rows, FULL) else stream._flushed()

    def with_triangle(self, rows: Triangle) -> "Stream":
        """A level that becomes full is merged into one triangle of the next."""
        levels = [*self.levels, ()]
        for height, level in enumerate(levels):
            levels[height] = level = (*level, rows)
            if len(level) < max(2, min(MAX_FAN, work_space_of(rows.factor.device) // max(1, rows.factor.numel()))):
                break
            levels[height], rows = (), triangles.merged(level, self.features)
        return self._replace(levels=tuple(levels if levels[-1] else levels[:-1]))

    def all_rows(self) -> Problem | None:
        """The rows themselves, as long as they all still wait."""
        return None if self.levels or self.summed else _joined(self.waiting)

    def total(self) -> Triangle:
        """The triangles of all the rows so far."""
        stream = self._flushed()
        summed = [gram.to_triangle(stream.summed, self.intercept)] if stream.summed else []
        return triangles.merged(summed + [rows for level in stream.levels for rows in level], self.features)

    def _flushed(self) -> "Stream":
        if not self.waiting:
            return self
        return self._replace(waiting=(), waiting_rows=0)._with_reduced(_joined(self.waiting), "propagate")

    def _with_moved(self, piece: Problem, origin: origins.Origin, nan_policy: str) -> "Stream":
        """With the triangle of a piece of large integers. Its origin and drift together hold their mean exactly."""
        X, y = (
            torch.zeros_like(data[..., :1, :]) if start is None else start
            for data, start in zip((piece.X, piece.y), origin, strict=True)
        )
        problems = piece, replace(piece, X=X, y=y, weights=None, rows=1)
        problem, start = (each.target_by_target() for each in problems) if self.apart else problems
        rows = triangles.shortest(problem)
        _check_finite(rows, piece, nan_policy)
        mean, rest = two_sum(start.load()[0][:, 0], rows.origin)
        return self.with_triangle(rows._replace(origin=mean, drift=rows.drift + rest))

    def _with_reduced(self, piece: Problem, nan_policy: str) -> "Stream":
        """With the moments of `piece` where they will do, and otherwise with its triangle."""
        problem = piece.target_by_target() if self.apart else piece
        if sums := gram.of_piece(problem, kernels.backend_for(problem)):
            summed = (*self.summed, sums)
            if len(summed) < min(MAX_SUMMED, problem.work_space // sums.moments.products.numel()):
                return self._replace(summed=summed)
            return self._replace(summed=()).with_triangle(gram.to_triangle(summed, self.intercept))
        rows = triangles.shortest(problem)
        _check_finite(rows, piece, nan_policy)
        return self.with_triangle(rows)


def solve_stream(problem: Problem, stream: Stream, batch: tuple[int, ...], exact: Columns) -> Solution:
    """Solve a stream's triangles. `problem` gives all but the data, and its ridge may widen their `batch`.

    The `exact` features are measured from their mean, as their distance from zero has cost them no digits.
    """
    features, backend, rows = problem.features, kernels.backend_for(problem), stream.total()
    split = not stream.apart and problem.penalty.per_target
    if stream.apart or split:
        problem, batch = problem.target_by_target(), (*batch, problem.targets)
    # Which triangle each problem takes, once the ridge has broadcast the batch.
    own = torch.arange(math.prod(batch), device=problem.device).view(*batch, 1, 1)

    def solution_of(some: Triangle, part: Problem) -> Solution:
        if not exact:
            return orthogonal.solution_of(some, part, backend)
        start = some.origin * torch.tensor([*exact, *[False] * part.targets], device=part.device)
        found = orthogonal.solution_of(some._replace(origin=some.origin - start), part, backend)
        return origins.Origin(start[:, None, :features]).restore(found)

    def solve(part: Problem) -> Solution:
        if part.count == len(rows.weight) == own.numel() == problem.count:
            return solution_of(rows, part)
        positions = part.take(own).long().flatten().expand(part.count)
        some = triangles.target_by_target(rows, features, positions) if split else triangles.pick(rows, positions)
        return solution_of(some, part)

    solution = solve_in_chunks(problem, 8 * (features + 1) * (features + problem.targets), solve)
    solution.counts.clamp_(min=0)  # UNSETTLED, for data that is not finite
    return solution.targets_rejoined() if stream.apart or split else solution


def _check_finite(rows: Triangle, piece: Problem, nan_policy: str) -> None:
    """Raise for the first number of `piece` that `nan_policy` forbids, if its triangle shows that there is one."""
    if nan_policy == "propagate" and piece.weights is None:
        return
    lines = rows.factor if piece.features else rows.residual[:, None]
    if not math.isfinite(lines.sum() + rows.weight.sum()):
        spoilt = ~(lines.sum(1) * 0 + rows.weight[:, None]).isfinite()
        raise_first_fault(piece, spoilt.reshape(piece.count, -1), nan_policy, certain=bool(spoilt.any()))


def _is_small(piece: Problem, rows: int, times: int) -> bool:
    """Whether so many `rows` of this form are below `times` the limits of waiting."""
    numbers, space = piece.count * rows * (piece.features + piece.targets), piece.work_space
    return numbers < min(times * FEW_NUMBERS, space) or (_has_few_rows(piece, rows, times) and numbers < times * space)


def _has_few_rows(piece: Problem, rows: int, times: int) -> bool:
    return rows < times * FEW_ROWS * (piece.features + SPARE_FEATURES)


def _form(piece: Problem) -> tuple[Any, ...]:
    """What pieces must have in common to be joined."""
    X, y, weights = piece.X, piece.y, piece.weights
    form = piece.omit, X.dtype, y.dtype, weights is None or weights.dtype
    return (*form, X.shape[:-2], y.shape[:-2], weights is None or weights.shape[:-2]) if piece.batch else form


def _joined(pieces: tuple[Problem, ...]) -> Problem:
    if len(pieces) == 1:
        return pieces[0]
    X, y = _stacked([piece.X for piece in pieces]), _stacked([piece.y for piece in pieces])
    weights = [piece.weights for piece in pieces if piece.weights is not None]
    return replace(pieces[0], X=X, y=y, weights=_stacked(weights) if weights else None, rows=X.shape[-2])


def _stacked(parts: list[Tensor]) -> Tensor:
    *batch, _, columns = parts[0].shape
    out = parts[0].new_empty(*batch, sum(part.shape[-2] for part in parts), columns)
    return torch.cat(parts, -2, out=on_huge_pages(out))
