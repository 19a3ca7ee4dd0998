"""Launch the kernels that take in a stream's chunks, and that solve its triangles."""

from dataclasses import replace

import torch
from torch import Tensor

from ....problem import Problem
from ....problem.solution import Solution
from ....problem.tolerances import fit_slack
from ....runtime.pages import on_huge_pages
from ....runtime.plans import Plan
from ... import routing
from ..simd.vector import LANES
from .describe import describe
from .orthogonal import reducing, small_layout
from .prepared import Prepared, remembered
from .schedule import new_doubles, run, run_groups, task_size
from .sizes import vectors
from .tall import taking_moments
from .windows import state_layout


def plan_pooling(chunk: Problem, max_cancelled: float) -> Plan:
    prepared, count, width = _prepare_pooling(chunk), chunk.count, chunk.features + chunk.targets
    moments, shared = count * ((1 + width) * (chunk.features + 2) + chunk.targets), prepared.shared
    size = shared + moments + 2 * count * width

    def pool(X: Tensor, y: Tensor, weights: Tensor | None, old: Tensor, pairs: Tensor | None = None) -> Tensor | None:
        (record, job), work, new = prepared.copy(), prepared.launch.state(size), on_huge_pages(torch.empty_like(old))
        job.x.address, job.y.address, job.accuracy = X.data_ptr(), y.data_ptr(), max_cancelled
        if weights is not None:
            job.weights.address, job.out_counts = weights.data_ptr(), 0 if pairs is None else pairs.data_ptr()
        start = work.data_ptr()
        record.shared, job.out_coef = start if shared else 0, (address := start + 8 * shared)
        job.out_intercept, job.out_centre, job.out_level = address + 8 * moments, old.data_ptr(), new.data_ptr()
        prepared.launch(record)
        return None if job.unsettled else new

    return pool


@remembered
def _prepare_pooling(chunk: Problem) -> Prepared:
    dense, phases = taking_moments(chunk)
    return dense.prepared([*phases, ("pooling.pool", 1, 0)])


def factor_pools(pool: Tensor, features: int, noise: float) -> Tensor | None:
    (count, size), width = pool.shape, (pool.shape[1] - 3) // (features + 2)
    if features > routing.NARROW:
        return None
    from ..pools import PoolsRecord

    out, cost = pool.clone(), features * (features + 4) * (vectors(width) + 4)
    job = PoolsRecord(0, count, task_size(count, cost), features, width, size, out.data_ptr(), noise)
    run("pools.factor_pools", job, -(-count // job.task_size), cost * job.task_size, 0)
    return None if job.failed else out


def fused_triangles(stack: Problem) -> Solution | None:
    return _prepare_stored(stack).solve(stack)[0] if stack.features and stack.count and stack.targets else None


@remembered
def _prepare_stored(stack: Problem) -> Prepared:
    features = stack.features
    small, cost = small_layout(features, features, stack.targets, triangular=True)
    cost += stack.rows * features * features * (vectors(features + stack.targets) + 6)
    dense, _ = reducing(replace(stack, rows=features + 1), small, cost)  # the rows of one triangle and of its mean
    dense.job.rows, dense.record.small, dense.record.slack = stack.rows, small, fit_slack(stack.cutoff)
    dense.allot(dict(other=dense.record.sums_size), {})
    return dense.prepared([("stored.join_stored", 1, 0), ("answer.answer_triangle", 1, 0)])


def add_rows(chunk: Problem, states: Tensor | None, propagate: bool) -> Tensor | None:
    if not routing.is_updated(chunk):
        return None
    from ..windows.updates import UpdateRecord

    at, size, row_cost = state_layout(chunk)
    new, described = new_doubles(-(-chunk.count // LANES), size, LANES), describe(chunk, at)
    record = UpdateRecord(described, 0 if states is None else states.data_ptr(), new.data_ptr(), size, propagate)
    run_groups("windows.updates.add_rows", record, record.job, chunk.rows * row_cost + 8 * size, at.size + 2 * size)
    return None if record.job.unsettled else new
