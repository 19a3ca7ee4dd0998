"""What stands in for all the rows of a stream so far.

A piece becomes a `Triangle`, as QR's accuracy cannot be had from moments without a second look at the rows. Only
float32 needs no more than float64 moments (`gram`). Small pieces wait until together they are worth either.
The triangles are those of the centred data even without an intercept, as a summary needs the means.
Once the weights have been uneven, a second stream takes the same rows with equal weights; see `rank_rule.RowSpace`.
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
from ...problem import Problem, rank_rule
from ...problem.double_double import two_sum
from ...problem.rank_rule import WEIGHT_RANGE, has_real_weights
from ...problem.solution import Solution, solve_in_chunks
from ...problem.statistics import column_norms
from ...problem.tolerances import RANK_MARGIN
from ...problem.triangle import Triangle
from ...runtime.pages import on_huge_pages
from .. import triangles
from ..penalised import small
from . import gram, tree
from .precision import Columns

# The moments of at most this many pieces are factored together.
MAX_SUMMED = 64
# A piece waits if it has few numbers, or few rows for each feature. Waiting ends at FULL times either.
FEW_NUMBERS, FEW_ROWS, FULL = 2**13, 2, 4
# What a problem costs beside its rows, counted as so many more features.
SPARE_FEATURES = 8
# So many waiting pieces are joined into one.
MAX_WAITING = 64


class Stream(NamedTuple):
    """It never changes, so a piece that fails half way leaves no trace, and streams can share parts."""

    features: int
    apart: bool  # whether each target is a problem of its own, because they omit different rows
    levels: tree.Levels = ()
    summed: tuple[gram.Sums, ...] = ()
    waiting: tuple[Problem, ...] = ()  # checked copies of pieces of one form
    waiting_rows: int = 0
    # (2, b): of all the pieces, the least geometric mean and the largest mean of the weights, as logarithms.
    # None while all weights are 0 or 1.
    weight_range: Tensor | None = None
    even: "Stream | None" = None  # all rows but those that wait, with their weights evened out
    is_determined: bool = False  # whether the weighted rows are known to determine all slopes with a wide margin

    @property
    def is_empty(self) -> bool:
        return not (self.levels or self.summed or self.waiting)

    def with_rows(self, piece: Problem, nan_policy: str) -> "Stream":
        """A small `piece` waits for more rows. It is then changed to hold copies of its tensors."""
        piece, origin = origins.subtract(piece)
        if origin is not origins.NO_ORIGIN:
            return self._with_reduced(piece, nan_policy, origin)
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

    def with_totals(self, rows: Triangle, even: Triangle | None = None) -> "Stream":
        """With the `totals` of another stream."""
        stream = self._noting_weights(rows, uneven=even is not None)
        if stream.even:
            stream = stream._replace(even=stream.even._with_triangle(even or with_mean_weight_one(rows)))
        return stream._with_triangle(rows)

    def decayed(self, factor: float) -> "Stream":
        """With the weights of all its rows multiplied by `factor`. The evened rows stay as they are."""
        stream = self._flushed()
        if stream.summed:
            stream = stream._replace(summed=())._with_triangle(gram.to_triangle(stream.summed))
        known = _log_means(stream._merged()) if stream.weight_range is None else stream.weight_range
        return stream._replace(
            levels=tree.aged(stream.levels, -math.log(factor)), weight_range=known + math.log(factor)
        )

    def _with_triangle(self, rows: Triangle) -> "Stream":
        return self._replace(levels=tree.with_leaf(self.levels, rows, self.features))

    def all_rows(self) -> Problem | None:
        """The rows themselves, as long as they all still wait."""
        return None if self.levels or self.summed else _joined(self.waiting)

    def totals(self) -> list[Triangle]:
        """The triangles of all the rows so far, and then those of the evened rows, if there are any."""
        stream = self._flushed()
        return [each._merged() for each in (stream, stream.even) if each]

    def _merged(self) -> Triangle:
        """Of all rows but those that wait."""
        return tree.total(self.levels, [gram.to_triangle(self.summed)] if self.summed else [], self.features)

    def _flushed(self) -> "Stream":
        if not self.waiting:
            return self
        return self._replace(waiting=(), waiting_rows=0)._with_reduced(_joined(self.waiting), "propagate")

    def _with_reduced(self, piece: Problem, nan_policy: str, origin: origins.Origin = origins.NO_ORIGIN) -> "Stream":
        """With the moments of `piece` where they will do, and otherwise with its triangle."""
        problem, sums = piece.target_by_target() if self.apart else piece, None
        if origin is origins.NO_ORIGIN and not self.even:
            sums = gram.of_piece(problem, kernels.backend_for(problem))
        found, stream = sums or self._triangle_of(piece, nan_policy, origin), self
        if has_real_weights(piece) or self.weight_range is not None:
            stream = self._noting_weights(found)._noting_light_rows(found, problem)
        if stream.even:  # then moments would lose the light rows
            found = self._triangle_of(piece, nan_policy, origin) if sums else found
            evened = replace(piece, weights=None if piece.weights is None else piece.weights != 0)
            stream = stream._replace(even=stream.even._with_reduced(evened, "propagate", origin))
        if isinstance(found, Triangle):
            return stream._with_triangle(found)
        summed = (*stream.summed, found)
        if len(summed) < min(MAX_SUMMED, problem.work_space // found.moments.products.numel()):
            return stream._replace(summed=summed)
        return stream._replace(summed=())._with_triangle(gram.to_triangle(summed))

    def _triangle_of(self, piece: Problem, nan_policy: str, origin: origins.Origin) -> Triangle:
        """Of large integers, from which `origin` was subtracted, its origin and drift together hold the exact mean."""
        centred = piece if piece.intercept else replace(piece, intercept=True)
        rows = triangles.shortest(centred.target_by_target() if self.apart else centred)
        _check_finite(rows, piece, nan_policy)
        if origin is origins.NO_ORIGIN:
            return rows
        X, y = (
            torch.zeros_like(data[..., :1, :]) if start is None else start
            for data, start in zip((piece.X, piece.y), origin, strict=True)
        )
        start = replace(piece, X=X, y=y, weights=None, rows=1)
        mean, rest = two_sum((start.target_by_target() if self.apart else start).load()[0][:, 0], rows.origin)
        return rows._replace(origin=mean, drift=rows.drift + rest)

    def _noting_weights(self, new: Triangle | gram.Sums, uneven: bool = False) -> "Stream":
        """Begin the evened stream if the `new` rows are `uneven`, or make the weights so. They are not added."""
        if self.even:
            return self
        known, has_rows, (least, most) = self.weight_range, bool(self.levels or self.summed), _log_means(new)
        if known is None and has_rows:
            known = _log_means(self._merged())
        if known is not None:
            least, most = least.fmin(known[0]), most.fmax(known[1])
        if not (uneven or (most - least > math.log(WEIGHT_RANGE)).any()):
            return self._replace(weight_range=torch.stack([least, most]))
        return self._with_even()

    def _noting_light_rows(self, new: Triangle | gram.Sums, piece: Problem) -> "Stream":
        """Begin the evened stream if a few light rows of the `piece`, which the means miss, may determine a slope."""
        if self.even or self.is_determined or not has_real_weights(piece):
            return self
        if (self.levels or self.summed) and not rank_rule.uneven(piece).any():
            return self
        both = self._with_triangle(new) if isinstance(new, Triangle) else self._replace(summed=(*self.summed, new))
        if _is_determined(both._merged(), piece):
            return self._replace(is_determined=True)
        return self._with_even() if rank_rule.uneven(piece).any() else self

    def _with_even(self) -> "Stream":
        """The rows so far stand in for their evened selves."""
        even = Stream(self.features, self.apart)
        if self.levels or self.summed:
            even = even._with_triangle(with_mean_weight_one(self._merged()))
        return self._replace(even=even)


def _is_determined(rows: Triangle, piece: Problem) -> bool:
    """Whether every problem would have full rank even under a cut-off that is `WEIGHT_RANGE` times as large."""
    rows = rows if piece.intercept else triangles.about_zero(rows, piece.features)
    return not piece.features or inverse_if_determined(rows, piece, WEIGHT_RANGE) is not None


def inverse_if_determined(rows: Triangle, problem: Problem, margin: float) -> Tensor | None:
    """That of the design's factor, if every problem would have full rank under a cut-off `margin` times as large."""
    if rows.factor.shape[1] < problem.features:
        return None
    R = rows.factor[..., : problem.features]
    inverse = triangles.inverse(R)
    scales = column_norms(R).hypot(rows.origin[:, : problem.features] * rows.weight.sqrt()[:, None])
    fragility = torch.linalg.vector_norm(inverse * scales[..., None], dim=2).sum(1)
    return inverse if (fragility < RANK_MARGIN / (problem.cutoff * margin)).all() else None


def _log_means(rows: Triangle | gram.Sums) -> Tensor:
    """As `Stream.weight_range`, and NaN without rows. Unlike the least weight, these ignore a stray light row."""
    mean = (rows.weight / rows.rows).log()
    return torch.stack([mean.fmin(rows.log_weight / rows.rows), mean])


def with_mean_weight_one(rows: Triangle) -> Triangle:
    return triangles.scaled(rows, (rows.rows.double().sqrt() / rows.weight.sqrt()).where(rows.rows > 0, 1.0))


def solve_totals(
    problem: Problem, totals: list[Triangle], apart: bool, batch: tuple[int, ...], exact: Columns
) -> Solution:
    """Solve a stream's `totals`. `problem` gives all but the data, and its ridge may widen their `batch`.

    The `exact` features are measured from their mean, as their distance from zero has cost them no digits.
    """
    features, backend = problem.features, kernels.backend_for(problem)
    if not problem.intercept:
        totals = [triangles.about_zero(rows, features) for rows in totals]
    split = not apart and problem.penalty.per_target
    if apart or split:
        problem, batch = problem.target_by_target(), (*batch, problem.targets)
    # Which triangle each problem takes, once the ridge has broadcast the batch.
    own = torch.arange(math.prod(batch), device=problem.device).view(*batch, 1, 1)

    def solution_of(some: list[Triangle], part: Problem) -> Solution:
        if exact:
            start = some[0].origin * torch.tensor([*exact, *[False] * part.targets], device=part.device)
            some = [rows._replace(origin=rows.origin - start) for rows in some]
        found = small.solution_of(some[0], part, backend, evened=(lambda: some[1]) if some[1:] else None)
        return origins.Origin(start[:, None, :features]).restore(found) if exact else found

    def solve(part: Problem) -> Solution:
        if part.count == len(totals[0].weight) == own.numel() == problem.count:
            return solution_of(totals, part)
        positions = part.take(own).long().flatten().expand(part.count)
        if split:
            return solution_of([triangles.target_by_target(rows, features, positions) for rows in totals], part)
        return solution_of([triangles.pick(rows, positions) for rows in totals], part)

    solution = solve_in_chunks(problem, 8 * (features + 1) * (features + problem.targets), solve)
    solution.counts.clamp_(min=0)  # UNSETTLED, for data that is not finite
    return solution.targets_rejoined() if apart or split else solution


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
