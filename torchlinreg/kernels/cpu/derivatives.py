"""The primitives of `kernels.Backend` that map rows to gradients or residuals."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...problem import Problem
from ...summaries import Adjoint
from ...tolerances import GRADIENT_ACCURACY, summation_noise
from .. import portable, routing, threads
from .describe import describe, specialise
from .job import round_up
from .schedule import new_doubles, run, run_groups
from .simd import LANES
from .sizes import fills_lanes, fit_cost, layout_for


def fused_inverse(problem: Problem, centre: Tensor, right: Tensor) -> tuple[Tensor, Tensor] | None:
    at = layout_for(problem, problem.rows)
    cost = fit_cost(at, problem.rows) + right.shape[1] * at.terms**2
    if not fills_lanes(problem, at, cost):
        return None
    from .inverse import InverseRecord

    job, centre, right = describe(problem, at), centre.contiguous(), right.contiguous()
    job.noise, job.accuracy = summation_noise(problem.rows / at.tile_rows), GRADIENT_ACCURACY[problem.dtype]
    if cost * job.count > routing.NARROW_COST * LANES:
        specialise(job, problem, down_rows=False)
    solved, accurate = new_doubles(*right.shape), torch.empty(job.count, dtype=torch.int64, device="cpu")
    record = InverseRecord(job, right.shape[1], *(t.data_ptr() for t in (centre, right, solved, accurate)))
    run_groups("inverse.invert_batch", record, record.job, cost, at.size)
    return solved, accurate.bool()


def row_gradients(problem: Problem, adjoint: Adjoint, out: Sequence[Tensor | None]) -> None:
    if not _map_rows(problem, "GRADIENTS", adjoint, out):
        portable.row_gradients(problem, adjoint, out)


def fused_evaluate(problem: Problem, origin: Tensor, fit: Tensor, out: Tensor) -> bool:
    mode = "RESIDUALS" if problem.targets else "PREDICTIONS"
    problem = replace(problem, weights=None, targets=fit.shape[1])
    return _map_rows(problem, mode, Adjoint(origin, fit, fit), (None, out, None))


def _map_rows(problem: Problem, mode: str, adjoint: Adjoint, out: Sequence[Tensor | None]) -> bool:
    count, rows, lines = problem.count, problem.rows, adjoint.fit.shape[1]
    if lines > routing.MAX_ROW_LINES or problem.features > routing.MAX_ROW_FEATURES:
        return False
    from . import rows as kernel

    team = threads.available()
    apart = rows >= 8 * LANES * LANES or (rows >= 4 * LANES and count < LANES * team)
    at, adjoint = layout_for(problem, rows // LANES if apart else rows), Adjoint(*(t.contiguous() for t in adjoint))
    job = describe(problem, at)
    record = kernel.RowsRecord(job, getattr(kernel, mode), lines, *(t.data_ptr() for t in adjoint))
    record.allot()
    for name, tensor in zip(("dx", "dy", "dw"), out, strict=True):
        if tensor is not None:
            setattr(record, name, tensor.data_ptr())
            setattr(record, f"{name}_kind", tensor.dtype is torch.float32)
    cost = (16 * at.columns + 6 * lines * at.terms) * rows
    if not apart:
        run_groups("rows.map_rows", record, record.job, cost, record.size)
        return True
    wanted = max(
        -(-min(4 * team, cost * count // LANES // routing.THREAD_COST) // count), cost // LANES // routing.TASK_COST, 1
    )
    record.job.segment_rows = round_up(-(-rows // wanted), LANES)
    record.job.segments = segments = -(-rows // record.job.segment_rows)
    run("rows.map_rows", record, count * segments, cost / LANES / segments, record.size * LANES)
    return True
