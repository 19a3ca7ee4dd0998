"""Launch the kernels behind the derivatives."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....problem import Problem
from ....problem.solution import Fitted
from ....problem.statistics import Adjoint
from ....problem.tolerances import GRADIENT_ACCURACY, summation_noise
from ....runtime import threads
from ....runtime.devices import CPU
from ....runtime.pages import on_huge_pages
from ... import portable, routing
from ..dense.record import PANEL
from ..simd.copying import copy_for
from ..simd.job import round_up
from ..simd.strided import STEP
from ..simd.vector import LANES
from .describe import describe, is_narrow, sources, specialise
from .prepared import Prepared, remembered
from .schedule import MAX_WORK, new_doubles, run, run_groups, task_size
from .sizes import dense_cost, fills_lanes, fit_cost, layout_for, vectors
from .tall import LONG_TILE, factoring_tall
from .wide import factoring_wide


def fused_gradients(problem: Problem, fitted: Fitted, needs: Sequence[bool]) -> list[Tensor | None] | None:
    prepared = _prepare_gradients(problem)
    if prepared is None or (needs[2] and problem.is_wide) or routing.sums_targets_first(problem, needs):
        return None
    shapes = (problem.rows, problem.features), (problem.rows, problem.targets), (problem.rows, 1), (1, 1)
    out = [
        on_huge_pages(torch.empty(size=(*problem.batch, *shape), dtype=dtype, device=CPU)) if need else None
        for shape, dtype, need in zip(shapes, (*[problem.dtype] * 3, torch.float64), needs, strict=True)
    ]
    arrays = dict(out_coef=fitted.coef, out_centre=fitted.centre, out_level=fitted.level)
    arrays |= dict(d_coef=fitted.d_coef, d_intercept=fitted.d_intercept, d_level=fitted.d_level)
    arrays |= {name: t for name, t in zip(("dx", "dy", "dw", "dridge"), out, strict=True) if t is not None}
    job = prepared.run(problem, **{name: t.contiguous() for name, t in arrays.items()})
    return None if job.unsettled else out


@remembered
def _prepare_gradients(problem: Problem) -> Prepared | None:
    """None where the rule in torch is faster: its lanes and generated stages, for all its overhead."""
    held = problem.targets * 3 * (min(problem.rows, max(problem.features, LONG_TILE)) + problem.features)  # all at once
    if not (problem.features and problem.count and problem.rows and problem.targets) or held > MAX_WORK:
        return None
    extra = problem.rows * (vectors(problem.features) + 4) * (12 + 4 * problem.targets)
    if not problem.is_wide and problem.count * (dense_cost(problem) + extra) > routing.TORCH_COST:
        short = problem.rows <= routing.MAX_LANE_ROWS and problem.targets <= routing.MAX_ROW_TARGETS
        if (is_narrow(problem) and problem.targets <= 2) or (
            short and problem.features <= routing.MAX_ROW_FEATURES and problem.count >= LANES
        ):
            return None
    dense, phases = (factoring_wide if problem.is_wide else factoring_tall)(problem)
    record, panels = dense.record, -(-problem.targets // PANEL)
    dense.cost += extra
    dense.job.accuracy, record.copy_in = GRADIENT_ACCURACY[problem.dtype], copy_for(problem.dtype, turns=False).address
    state = dict(
        slopes=record.targets * record.coef_step, levels=5 * record.y_width, known=record.y_width, moved=record.x_width
    )
    phases.append(("gradients.read_fitted", 1, 0))
    if problem.is_wide:
        dense.allot({}, state | dict(shift=record.x_width + record.y_width))
        phases += [
            ("wide.solve_duals", panels, 0),
            ("wide.sum_fitted", record.segments * record.bands, 1),
            dense.adding(1),
        ]
        return dense.prepared(
            [*phases, ("gradients.solve_wide", panels, 0), ("gradients.map_columns", record.segments, 0)]
        )
    dense.allot(dict(other=2 * record.tile_rows * (record.y_width | 1) + 2 * record.x_width + 1), state)
    return dense.prepared([*phases, ("gradients.solve_tall", panels, 0), ("gradients.map_rows", record.segments, 0)])


def fused_inverse(problem: Problem, centre: Tensor, right: Tensor) -> tuple[Tensor, Tensor] | None:
    at = layout_for(problem, problem.rows)
    cost = fit_cost(at, problem.rows) + right.shape[1] * at.terms**2
    # The other way is through torch, whose overhead outweighs some idle lanes.
    large = problem.rows > routing.MAX_LANE_ROWS or problem.features > routing.MAX_LANE_FEATURES
    if large or not fills_lanes(problem, cost, routing.TORCH_COST):
        return None
    from ..lanes.inverse import InverseRecord

    job, centre, right = describe(problem, at), centre.contiguous(), right.contiguous()
    job.noise, job.accuracy = summation_noise(problem.rows / at.tile_rows), GRADIENT_ACCURACY[problem.dtype]
    if cost * job.count > routing.NARROW_COST * LANES:
        specialise(job, problem, down_rows=False)
    solved, accurate = new_doubles(*right.shape), torch.empty(job.count, dtype=torch.int64, device="cpu")
    record = InverseRecord(job, right.shape[1], *(t.data_ptr() for t in (centre, right, solved, accurate)))
    run_groups("lanes.inverse.invert_batch", record, record.job, cost, at.size)
    return solved, accurate.bool()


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
