"""The launches of the optional primitives, for groups, windows, streams and folds. Other back ends may lack them."""

from copy import copy
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .... import threads
from ....problem import Problem
from ...portable import shapes as portable
from ..job import JobRecord, round_up
from ..schedule import new_doubles, run
from ..simd import LANES
from .tall import RowPasses

# With fewer targets most lanes would be idle, and with less work the kernel is not worth compiling.
MIN_STRIP_TARGETS, MIN_STRIP_COST = 2 * LANES, 2**22
# With more columns, planning a chunk's launches costs nothing beside running them.
MAX_PLANNED_COLUMNS = 128


def packed_sums(problem: Problem, max_cancelled: float) -> tuple[Tensor, bool] | None:
    """`solvers.stream.pack`, or None for a shape that gains nothing. Chunks of one shape share a plan."""
    X, y, weights, width = problem.X, problem.y, problem.weights, problem.features + problem.targets
    if problem.batch or width > MAX_PLANNED_COLUMNS:
        return None
    forms = [None if t is None else (t.dtype, t.shape, t.stride()) for t in (X, y, weights)]
    plan = _plan(*forms, problem.intercept, problem.omit, threads.available())
    if not plan:  # with float64 results the shift is chosen with more care
        plan.append(RowPasses(replace(problem, dtype=torch.float64)))
    passes = copy(plan[0])
    passes.job = job = JobRecord.from_buffer_copy(plan[0].job)
    sums = plan[0].sums.numel()
    work, packed = new_doubles(sums + plan[0].estimates.numel()), new_doubles(1, (width + 1) * (problem.features + 2))
    job.x.address, job.y.address = X.data_ptr(), y.data_ptr()
    job.weights.address = 0 if weights is None else weights.data_ptr()
    job.sums, job.estimates, job.states = work.data_ptr(), work.data_ptr() + 8 * sums, packed.data_ptr()
    job.accuracy = max_cancelled
    passes.find_shifts()
    passes.sum_rows()
    run("chunks.pack_sums", job, 1, 1, 0)
    return packed, not job.unsettled


@lru_cache(maxsize=8)
def _plan(*form: Any) -> list[RowPasses]:
    """A place for the passes that were set up for the first chunk of this form. They are only ever copied."""
    return []


def multiply_targets(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for float64 (b, m, n) and (b, n, K). On some processors torch's BLAS has half this speed."""
    if not _suits_strips(left, right, 1):
        return left @ right
    from ..strips import PANEL

    out = new_doubles(*left.shape[:2], right.shape[2])
    _run_strips("multiply", dict(left=left, right=right, out=out), 0, 1, 2 * PANEL + left.shape[1])
    return out


def held_out_errors(scores: Tensor, y: Tensor, coef: Tensor, filters: Tensor, gains: Tensor, slack: float) -> Tensor:
    ridges = filters.shape[1]
    if not _suits_strips(scores, coef, ridges):
        return portable.held_out_errors(scores, y, coef, filters, gains, slack)
    from ..strips import HEIGHT, PANEL

    out, gains = new_doubles(len(y), ridges, y.shape[2]), pad(gains, (0, -y.shape[1] % HEIGHT))
    arrays = dict(left=scores, right=coef, out=out, y=y, filters=filters, gains=gains)
    if fewer := _fewer_filters(filters, slack):
        arrays["mix"], arrays["filters"] = fewer
    bases = arrays["filters"].shape[1]
    _run_strips("sum_errors", arrays, ridges, bases, 2 * coef.shape[1] + (2 + bases) * PANEL + ridges)
    return out


def _fewer_filters(filters: Tensor, slack: float) -> tuple[Tensor, Tensor] | None:
    """(b, A, Q) and (b, Q, r) whose product is within `slack` of each filter, if that saves work.

    Ridges far below the squared singular values filter almost alike, and so do those far above.
    """
    _, ridges, rank = filters.shape
    by_ridge = filters.amax(2, keepdim=True)
    by_column = (filters / by_ridge).amax(1, keepdim=True)
    even = filters / by_ridge / by_column
    if not (even > 0).all():
        return None
    left, values, right = torch.linalg.svd(even, full_matrices=False)
    left, rest = left * values[:, None], even.clone()
    for bases in range(1, ridges * rank // (ridges + rank) + 1):  # mixing costs A Q a row, and saves (A - Q) r
        if (
            rest.baddbmm_(left[..., bases - 1 : bases], right[:, bases - 1 : bases], alpha=-1).abs() <= slack * even
        ).all():
            return left[..., :bases] * by_ridge, right[:, :bases] * by_column
    return None


def _suits_strips(left: Tensor, right: Tensor, repeats: int) -> bool:
    return right.shape[2] >= MIN_STRIP_TARGETS and left.numel() * right.shape[2] * repeats >= MIN_STRIP_COST


def _run_strips(name: str, arrays: dict[str, Tensor], ridges: int, bases: int, work_lines: int) -> None:
    from ..strips import HEIGHT, WIDTH, StripRecord

    (count, rows, inner), targets = arrays["left"].shape, arrays["right"].shape[2]
    left, whole = arrays["left"], rows // HEIGHT
    arrays["left"] = bands = new_doubles(count, -(-rows // HEIGHT), inner, HEIGHT)
    bands[:, :whole] = left[:, : whole * HEIGHT].unflatten(1, (whole, HEIGHT)).mT
    bands[:, whole:] = pad(left[:, None, whole * HEIGHT :].mT, (0, HEIGHT - rows % HEIGHT))
    arrays = {field: array.contiguous() for field, array in arrays.items()}
    job = StripRecord(-(-targets // (WIDTH * LANES)), rows, round_up(rows, HEIGHT), inner, targets, ridges, bases)
    for field, array in arrays.items():
        setattr(job, field, array.data_ptr())
    run(f"strips.{name}", job, count * job.strips, bases * rows * inner * WIDTH, work_lines * WIDTH * LANES)
