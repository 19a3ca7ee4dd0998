"""Launch the kernel that maps rows to their gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....problem import Problem
from ....problem.statistics import Adjoint
from ....runtime import threads
from ... import portable, routing
from ..simd.job import round_up
from ..simd.strided import STEP
from ..simd.vector import LANES
from .describe import describe, is_narrow, sources
from .schedule import run, run_groups, task_size
from .sizes import layout_for


def row_gradients(problem: Problem, adjoint: Adjoint, out: Sequence[Tensor | None]) -> None:
    count, rows, lines = problem.count, problem.rows, adjoint.fit.shape[1]
    if lines > routing.MAX_ROW_TARGETS or problem.features > routing.MAX_ROW_FEATURES:
        return portable.row_gradients(problem, adjoint, out)
    from ..lanes import rows as kernel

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
        from ..lanes.narrow_rows import narrow_rows_for

        job.narrow = narrow_rows_for(sources(job, problem, True), problem.targets, lines, kinds).address
    if not apart:
        return run_groups("lanes.rows.map_rows", record, job, cost, record.size)
    tasks = max(
        min(4 * team, cost * count // LANES // routing.THREAD_COST), cost * count // LANES // routing.TASK_COST, 1
    )
    job.segment_rows = round_up(-(-rows // -(-tasks // count)), STEP * LANES)
    job.segments = -(-rows // job.segment_rows)
    parts, cost_each = count * job.segments, cost / LANES / job.segments
    job.task_size = task_size(parts, cost_each)
    run("lanes.rows.map_rows", record, -(-parts // job.task_size), cost_each * job.task_size, record.size * LANES)
