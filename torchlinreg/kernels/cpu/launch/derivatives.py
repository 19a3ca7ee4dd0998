"""Launch the kernels behind the derivatives."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .... import threads
from ....problem import Problem
from ....summaries import Adjoint
from ....tolerances import GRADIENT_ACCURACY, summation_noise
from ... import portable, routing
from ..job import round_up
from ..schedule import new_doubles, run, run_groups, task_size
from ..simd import LANES
from ..strided import STEP
from .describe import describe, is_narrow, sources, specialise
from .sizes import fills_lanes, fit_cost, layout_for


def fused_inverse(problem: Problem, centre: Tensor, right: Tensor) -> tuple[Tensor, Tensor] | None:
    at = layout_for(problem, problem.rows)
    cost = fit_cost(at, problem.rows) + right.shape[1] * at.terms**2
    # The other way is through torch, whose overhead outweighs some idle lanes.
    large = problem.rows > routing.MAX_LANE_ROWS or problem.features > routing.MAX_LANE_FEATURES
    if large or not fills_lanes(problem, cost, routing.TORCH_COST):
        return None
    from ..inverse import InverseRecord

    job, centre, right = describe(problem, at), centre.contiguous(), right.contiguous()
    job.noise, job.accuracy = summation_noise(problem.rows / at.tile_rows), GRADIENT_ACCURACY[problem.dtype]
    if cost * job.count > routing.NARROW_COST * LANES:
        specialise(job, problem, down_rows=False)
    solved, accurate = new_doubles(*right.shape), torch.empty(job.count, dtype=torch.int64, device="cpu")
    record = InverseRecord(job, right.shape[1], *(t.data_ptr() for t in (centre, right, solved, accurate)))
    run_groups("inverse.invert_batch", record, record.job, cost, at.size)
    return solved, accurate.bool()


def row_gradients(problem: Problem, adjoint: Adjoint, out: Sequence[Tensor | None]) -> None:
    count, rows, lines = problem.count, problem.rows, adjoint.fit.shape[1]
    if lines > routing.MAX_ROW_TARGETS or problem.features > routing.MAX_ROW_FEATURES:
        return portable.row_gradients(problem, adjoint, out)
    from .. import rows as kernel

    team, columns = threads.available(), problem.features + problem.targets + 1
    cost = (8 * columns + 4 * lines * (problem.features + 1)) * rows
    narrow = is_narrow(problem) and lines <= 2 and rows >= STEP * LANES and cost * count > routing.NARROW_COST * LANES
    apart = narrow or rows >= 8 * LANES * LANES or (rows >= STEP * LANES and count < LANES * team)
    at = layout_for(problem, 1 if narrow else rows // LANES if apart else rows)
    adjoint = Adjoint(*(part.contiguous() for part in adjoint))
    described = describe(problem, at)
    record = kernel.RowsRecord(described, lines, *(part.data_ptr() for part in adjoint))
    record.allot()
    job, kinds = record.job, tuple(None if t is None else int(t.dtype is torch.float32) for t in out)
    for name, tensor, kind in zip(("dx", "dy", "dw"), out, kinds, strict=True):
        if tensor is not None:
            setattr(record, name, tensor.data_ptr())
            setattr(record, f"{name}_kind", kind)
    if narrow:
        from ..narrow_rows import narrow_rows_for

        job.narrow = narrow_rows_for(sources(job, problem, True), problem.targets, lines, kinds).address
    if not apart:
        return run_groups("rows.map_rows", record, job, cost, record.size)
    tasks = max(
        min(4 * team, cost * count // LANES // routing.THREAD_COST), cost * count // LANES // routing.TASK_COST, 1
    )
    job.segment_rows = round_up(-(-rows // -(-tasks // count)), STEP * LANES)
    job.segments = -(-rows // job.segment_rows)
    parts, cost_each = count * job.segments, cost / LANES / job.segments
    job.task_size = task_size(parts, cost_each)
    run("rows.map_rows", record, -(-parts // job.task_size), cost_each * job.task_size, record.size * LANES)
