"""What stands in for all the rows of a stream so far.

A chunk becomes a `Triangle`, as QR's accuracy cannot be had from moments without a second look at
the rows. Float32 results need no more than float64 moments, which are several times quicker to
sum; those wait, and become one triangle together. Triangles are merged in a tree, so that rounding
grows with the logarithm of the number of chunks.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..faults import raise_first_fault
from ..problem import CHUNK, Problem, spans
from ..summaries import Triangle, merge
from ..tolerances import RANGE
from . import triangles

# At most this many summaries wait to be merged, at each level of the tree.
MAX_FAN = 64
# Centring may cancel this share of a column's sum of squares (3 bits). More means an outlying shift.
MAX_CANCELLED = 7 / 8
# W - sum(w²) / W has lost too many digits below this share of W.
MIN_PAIR_SHARE = 1e-6


class Sums(NamedTuple):
    packed: Tensor  # (b, (1 + D + K) (D + 2)): the products of `Moments`, flattened, then its shift and its rows
    pair_weight: Tensor | None  # (b,); None where all weights are 0 or 1


@dataclass(frozen=True)
class Stream:
    """It never changes, so a chunk that fails half way leaves no trace, and streams can share parts."""

    features: int
    intercept: bool
    levels: tuple[tuple[Triangle, ...], ...] = ((),)
    waiting: tuple[Sums, ...] = ()

    def with_rows(self, chunk: Problem, apart: bool, nan_policy: str) -> "Stream":
        """If `apart`, each target is a problem of its own."""
        problem, backend = chunk.target_by_target() if apart else chunk, kernels.backend_for(chunk)
        if sums := _sum(problem, backend):
            waiting = (*self.waiting, sums)
            if len(waiting) < _fan(sums.packed):
                return Stream(self.features, self.intercept, self.levels, waiting)
            return replace(self, waiting=()).with_triangle(_to_triangle(waiting, self.features, self.intercept))
        rows = triangles.of_rows(problem, backend)
        spoilt = ~(rows.factor.sum(1) * 0 + rows.drift * 0 + rows.weight[:, None]).isfinite()
        if spoilt.any():
            raise_first_fault(chunk, spoilt.reshape(chunk.count, -1), nan_policy, certain=True)
        return self.with_triangle(rows)

    def with_triangle(self, rows: Triangle) -> "Stream":
        levels = [*self.levels, ()]
        for height, level in enumerate(levels):
            levels[height] = level = (*level, rows)
            if len(level) < _fan(rows.factor):
                break
            levels[height], rows = (), self._merged(level)
        return replace(self, levels=tuple(levels if levels[-1] else levels[:-1]))

    def total(self) -> Triangle:
        parts = [rows for level in self.levels for rows in level]
        if self.waiting:
            return self._merged((*parts, _to_triangle(self.waiting, self.features, self.intercept)))
        return self._merged(tuple(parts))

    def _merged(self, parts: tuple[Triangle, ...]) -> Triangle:
        count = len(parts[0].weight)
        return merge(parts, count, self.features) if len(parts) > 1 and count else parts[0]


def _fan(summary: Tensor) -> int:
    return max(2, min(MAX_FAN, CHUNK // max(1, summary.numel())))


def _sum(problem: Problem, backend: kernels.Backend) -> Sums | None:
    """The chunk's moments, if they are finite and accurate enough."""
    features, weights = problem.features, problem.weights
    weighted = weights is not None and weights.dtype is not torch.bool
    if problem.dtype is not torch.float32 or not 0 < 4 * features <= problem.rows or (weighted and problem.omit):
        return None
    if problem.count != 1 and not 0 < problem.count * features * (features + problem.targets) <= CHUNK:
        return None
    fused = getattr(backend, "packed_sums", None)
    packed, accurate = (fused and fused(problem, MAX_CANCELLED)) or pack(problem, backend)
    if not accurate:
        return None
    if weights is None or not weighted:
        return Sums(packed, None)
    weight = packed[:, 0]
    runs = spans(problem.rows, problem.count)
    pairs = weight - sum(problem.take(weights[..., run, :]).square().sum((1, 2)) for run in runs) / weight
    return Sums(packed, pairs) if ((pairs > MIN_PAIR_SHARE * weight) & (weight * weight > 1 / RANGE)).all() else None


def pack(problem: Problem, backend: kernels.Backend) -> tuple[Tensor, bool]:
    """`Sums.packed`, and whether all columns are finite and keep their digits when centred."""
    # With float64 results the shift is chosen with more care.
    products, squares, shift, rows, _ = backend.moments(replace(problem, dtype=torch.float64))
    raw = torch.cat([products.diagonal(0, 1, 2)[:, 1:], squares], 1)
    spare = raw * products[:, :1, 0] - products[:, 1:, 0].square() * (problem.intercept / MAX_CANCELLED)
    packed = torch.cat([products.flatten(1), shift, rows[:, None]], 1)
    return packed, bool(((spare >= 0) & (spare < math.inf)).all())


def _to_triangle(waiting: tuple[Sums, ...], features: int, intercept: bool) -> Triangle:
    """The products within the chunks are added up and factored; `merge` sees to those between them."""
    packed = torch.stack([sums.packed for sums in waiting], 1)
    columns = packed.shape[2] // (features + 2)
    products, shift, rows = packed.split([columns * (features + 1), columns - 1, 1], 2)
    products, rows = products.unflatten(2, (columns, -1)), rows[..., 0].long()
    weight, totals = products[:, :, 0, 0], products[:, :, 1:, 0]
    mean = (totals / weight[..., None]).where(weight[..., None] > 0, 0.0) * intercept
    within = products[:, :, 1:, 1:].sum(1).baddbmm_(totals.mT, mean[..., :features], alpha=-1)
    pairs = (weight - 1).clamp(min=0)
    for chunk, sums in enumerate(waiting):
        if sums.pair_weight is not None:
            pairs[:, chunk] = sums.pair_weight
    by_chunk = (field.flatten(0, 1) for field in (shift, mean, weight, pairs, rows))
    return merge([Triangle(triangles.factor_of_products(within, features), *by_chunk)], len(weight), features)
