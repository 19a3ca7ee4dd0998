"""The moments of a stream's float32 chunks, which are several times quicker to sum than their triangles.

Float32 results need no more than float64 moments. The pool is a packed `Triangle` whose factor holds
the upper part of the centred products instead.
"""

import math
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vecdot

from ...kernels import Backend, portable
from ...problem import Problem, spans
from ...problem.tolerances import EPS64, RANGE
from ...problem.triangle import Triangle, merge
from ...runtime.plans import Plan
from .. import triangles
from ..eigen import eigh

# Centring may cancel this share of a column's sum of squares (3 bits). More means an outlying shift.
MAX_CANCELLED = 7 / 8
# W - sum(w²) / W has lost too many digits below this share of W.
MIN_PAIR_SHARE = 1e-6
# The rounding of the pooled products of unit columns. It is far below what the rank rule cuts in float32.
NOISE = 4 * EPS64


def add(chunk: Problem, pool: Tensor | None, backend: Backend) -> Tensor | None:
    """The pool with this chunk, if its moments are finite and accurate enough."""
    if not _suits(chunk):
        return None
    size = (chunk.features + 2) * (chunk.features + chunk.targets) + 3
    pool = torch.zeros(chunk.count, size, dtype=torch.float64, device=chunk.device) if pool is None else pool
    chunk = replace(chunk, dtype=torch.float64)  # with float64 results the shift is chosen with more care

    def in_torch(X: Tensor, y: Tensor, weights: Tensor | None, pool: Tensor, pairs: Tensor | None = None) -> Any:
        return _add(chunk, pool, pairs, backend)

    step = _with_pairs(chunk, backend.plan_pooling(chunk, MAX_CANCELLED) or in_torch)
    return step(chunk.X, chunk.y, None if chunk.weights is None else chunk.weights[..., 0], pool)


def plan(chunk: Problem, backend: Backend) -> Plan | None:
    """`add` as a function of (X, y, weights, pool), if the back end has a kernel."""
    step = backend.plan_pooling(replace(chunk, dtype=torch.float64), MAX_CANCELLED) if _suits(chunk) else None
    return step and _with_pairs(chunk, step)


def _suits(chunk: Problem) -> bool:
    features, count = chunk.features, chunk.count
    fits = count == 1 or 0 < count * features * (features + chunk.targets) <= chunk.work_space
    fits &= not (chunk.omit and _has_real_weights(chunk))  # their pair weight would depend on the data
    return chunk.dtype is torch.float32 and 0 < 2 * features <= chunk.rows and fits


def _has_real_weights(chunk: Problem) -> bool:
    return chunk.weights is not None and chunk.weights.dtype is not torch.bool


def _with_pairs(chunk: Problem, step: Plan) -> Plan:
    """`step`, which gets the pair weights (b,) as well unless they follow from the number of rows."""
    batch, runs = chunk.batch, list(spans(chunk.rows, chunk.count, chunk.work_space))

    def weighted(X: Tensor, y: Tensor, weights: Tensor, pool: Tensor) -> Any:
        parts = (t.double() for t in (weights.split(runs[0].stop, -1) if len(runs) > 1 else [weights]))
        weight, squares = (
            reduce(torch.add, sums) for sums in zip(*((t.sum(-1), vecdot(t, t)) for t in parts), strict=True)
        )
        pairs = weight.addcdiv(squares, weight, value=-1)
        if not ((pairs > MIN_PAIR_SHARE * weight) & (squares > 1 / RANGE)).all():
            return None
        return step(X, y, weights, pool, pairs.expand(batch).reshape(-1).contiguous())

    return weighted if _has_real_weights(chunk) else step


def _add(chunk: Problem, pool: Tensor, pairs: Tensor | None, backend: Backend) -> Tensor | None:
    # A GPU's kernels shift by one row, which often cancels too much. Plain torch shifts by the mean.
    (products, squares, shift, rows, _), features = (
        (portable if chunk.on_gpu else backend).moments(chunk),
        chunk.features,
    )
    weight, sums, old = products[:, :1, 0], products[:, 1:, 0], triangles.unpack(pool, features)
    mean = (sums / weight).where(weight != 0, 0.0) * chunk.intercept
    spare = torch.cat([products.diagonal(0, 1, 2)[:, 1:], squares], 1) - sums * mean / MAX_CANCELLED
    pairs = (weight[:, 0] - 1).clamp(min=0) if pairs is None else pairs
    own = Triangle(old.factor[:, :0], shift, mean, weight[:, 0], pairs, rows)
    both = merge([old._replace(factor=own.factor), own], chunk.count, features, lambda between, _: between)
    within = products[:, 1:, 1:].mT.baddbmm(mean[:, :features, None], sums[:, None], alpha=-1).triu()
    pooled = both._replace(factor=old.factor + within.baddbmm(both.factor[..., :features].mT, both.factor))
    return triangles.pack([pooled])[:, 0] if ((spare >= 0) & (spare < math.inf)).all() else None


def to_triangle(pool: Tensor, features: int, backend: Backend) -> Triangle:
    """It has half of float64's digits, which is all that float32 data has."""
    if (packed := backend.factor_pools(pool, features, NOISE)) is not None:
        return triangles.unpack(packed, features)
    rows = triangles.unpack(pool, features)
    norms = rows.factor.diagonal(0, 1, 2).clamp(min=0).sqrt()[..., None]
    inverse = norms.reciprocal().nan_to_num(posinf=0.0)
    gram, right = (rows.factor * inverse).tensor_split([features], 2)
    gram = gram * inverse.mT
    gram.diagonal(0, 1, 2).fill_(1 + NOISE)  # which mostly lets Cholesky through at any rank
    R, failed = torch.linalg.cholesky_ex(gram, upper=True)
    if not failed.any():
        targets = torch.linalg.solve_triangular(R.mT, right, upper=False)
        return rows._replace(factor=torch.cat([R * norms.mT, targets], 2))
    values, vectors = eigh(gram, "U")
    real = (values > NOISE * (1 + values[:, -1:]))[..., None]
    roots = values[..., None].sqrt().where(real, 0.0)
    lines = torch.cat([roots * vectors.mT * norms.mT, (vectors.mT @ right / roots).where(real, 0.0)], 2)
    return rows._replace(factor=triangles.triangulate(lines, features))
