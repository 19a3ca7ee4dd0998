"""Launch the kernels that take each row through a small result: for its gradients, or for its scores.

Their lanes hold a problem each or, where the problems are few or long, the rows of one segment of one problem.
"""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from ....problem import Problem
from ....problem.statistics import Adjoint, ScoreSums, WhitenedFit
from ....runtime import threads
from ... import routing
from ...portable import gradients, sandwich
from ..simd.job import JobRecord, round_up
from ..simd.strided import STEP
from ..simd.vector import LANES
from .describe import describe, is_narrow, sources
from .matmul import matmul
from .schedule import new_doubles, run, run_groups, task_size
from .sizes import layout_for, row_cost

# Each lane has its own tile, and its own copy of a problem's small matrices. With more columns in the one, or more
# numbers in the others, they would leave the cache, and the matrix products of plain torch take over.
MAX_COLUMNS, MAX_NUMBERS = 1024, 2**15
# The meats of more targets than this are faster as one matrix product.
MAX_SCORE_TARGETS = 16


def row_gradients(problem: Problem, adjoint: Adjoint, out: Sequence[Tensor | None]) -> None:
    count, rows, vectors = problem.count, problem.rows, adjoint.fit.shape[1]
    if problem.features + vectors > MAX_COLUMNS or 2 * vectors * problem.features > MAX_NUMBERS:
        return gradients.row_gradients(problem, adjoint, out)
    from ..lanes.narrow_rows import narrow_rows_for
    from ..lanes.rows import RowsRecord

    cost = (8 * (problem.features + problem.targets + 1) + 4 * vectors * (problem.features + 1)) * rows
    narrow = is_narrow(problem) and vectors <= 2 and rows >= STEP * LANES and cost * count > routing.NARROW_COST * LANES
    segmented = narrow or _suits_segments(problem)
    described = describe(problem, layout_for(problem, 1 if narrow else rows // LANES if segmented else rows))
    adjoint = Adjoint(*(part.contiguous() for part in adjoint))
    record = RowsRecord(described, vectors, *(part.data_ptr() for part in adjoint))
    record.allot()
    job, kinds = record.job, tuple(None if t is None else int(t.dtype is torch.float32) for t in out)
    for name, tensor, kind in zip(("dx", "dy", "dw"), out, kinds, strict=True):
        if tensor is not None:
            setattr(record, name, tensor.data_ptr())
            setattr(record, f"{name}_kind", kind)
    if narrow:
        job.narrow = narrow_rows_for(sources(job, problem, True), problem.targets, vectors, kinds).address
    if segmented:
        _cut_into_segments(job, cost, rows)
    _run("lanes.rows.map_rows", record, job, cost, record.size)


def sum_scores(problem: Problem, fit: WhitenedFit, power: int, out: Tensor | None = None) -> ScoreSums:
    size = ScoreSums.size(problem.features, problem.targets)
    if size > MAX_NUMBERS or problem.targets > MAX_SCORE_TARGETS or not (problem.features and problem.rows):
        return sandwich.sum_scores(problem, fit, power, out, matmul)
    from ..lanes.sandwich import ScoresRecord

    segmented = _suits_segments(problem) or problem.count == 1
    at = layout_for(problem, problem.rows // LANES if segmented else problem.rows)
    described, cost = describe(problem, at), (2 + problem.targets) * row_cost(at) * problem.rows
    fit = WhitenedFit(*(part.contiguous() for part in fit._replace(centre=fit.centre.expand_as(fit.coef))))
    record = ScoresRecord(described, power, *(part.data_ptr() for part in fit))
    record.allot()
    if segmented:
        _cut_into_segments(record.job, cost, problem.work_space // (problem.count * size))
    sums = new_doubles(problem.count, max(1, record.job.segments), size)
    record.out_sums, record.out_scores = sums.data_ptr(), 0 if out is None else out.data_ptr()
    _run("lanes.sandwich.sum_scores", record, record.job, cost, record.size)
    return ScoreSums.view(sums.sum(1) if sums.shape[1] > 1 else sums[:, 0], problem.features, problem.targets)


def _suits_segments(problem: Problem) -> bool:
    """Whether the rows fill long tiles in all lanes, or at least short ones while the problems would not."""
    few = problem.count < LANES * threads.available()
    return problem.rows >= (STEP if few else 8 * LANES) * LANES


def _cut_into_segments(job: JobRecord, cost: int, most: int) -> None:
    """Enough for all threads and none longer than a task, up to `most` a problem. `cost` is that of LANES problems."""
    total = cost * job.count // LANES
    tasks = max(min(4 * threads.available(), total // routing.THREAD_COST), total // routing.TASK_COST, 1)
    segments = max(1, min(most, -(-tasks // job.count)))
    job.segment_rows = round_up(-(-job.rows // segments), STEP * LANES)
    job.segments = -(-job.rows // job.segment_rows)


def _run(name: str, record: ctypes.Structure, job: JobRecord, cost: int, work_vectors: int) -> None:
    if not job.segments:
        return run_groups(name, record, job, cost, work_vectors)
    parts, cost_each = job.count * job.segments, cost / LANES / job.segments
    job.task_size = task_size(parts, cost_each)
    run(name, record, -(-parts // job.task_size), cost_each * job.task_size, work_vectors * LANES)
