"""Launch the kernels that pool the moments of a stream's chunks, and that solve its triangles."""

import torch
from torch import Tensor

from ....problem import Problem
from ....solution import Solution
from ....tolerances import fit_slack
from ..job import round_up
from ..matmul import WIDTH
from ..schedule import run, task_size
from ..simd import LANES
from .dense import Dense, packed_moments
from .orthogonal import TILE_ROWS, _layout
from .prepared import Prepared, remembered
from .sizes import vectors


def fused_pooling(chunk: Problem, pooled: Tensor, pairs: Tensor | None, max_cancelled: float) -> tuple[Tensor, bool]:
    from ..pooling import PoolRecord

    (moments, _), out, (count, cost) = packed_moments(chunk), torch.empty_like(pooled), pooled.shape
    size = task_size(count, 4 * cost) if count > 1 else 1
    arrays = moments.data_ptr(), 0 if pairs is None else pairs.data_ptr(), pooled.data_ptr(), out.data_ptr()
    job = PoolRecord(0, count, size, chunk.features, chunk.targets, chunk.intercept, *arrays, max_cancelled)
    run("pooling.pool", job, -(-count // size), 4 * cost * size, 2 * (chunk.features + chunk.targets))
    return out, not job.unsettled


def fused_triangles(stack: Problem) -> Solution | None:
    return _prepare_stored(stack).solve(stack)[0] if stack.features and stack.count and stack.targets else None


@remembered
def _prepare_stored(stack: Problem) -> Prepared:
    features, width = stack.features, vectors(stack.features + stack.targets)
    small, cost = _layout(features, features, stack.targets, triangular=True)
    dense = Dense(stack, 1000 + cost + stack.rows * features * features * (width + 6))
    record, step = dense.record, width | 1
    record.small, record.slack, record.step, record.y_at = small, fit_slack(stack.cutoff), step, features
    record.tile_rows, record.sums_size = round_up(min(features + 1, TILE_ROWS), LANES), (features + 2) * step + 1
    work = dict(scratch=max(small.size, 4 + (1 + WIDTH) * LANES + record.tile_rows), other=record.sums_size)
    dense.allot(work, dict(left=step, right=step, sums=record.sums_size))
    return dense.prepared([("stored.join_stored", 1, 0), ("answer.answer_triangle", 1, 0)])
