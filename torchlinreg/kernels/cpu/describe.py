"""Describe a problem and its results to a kernel."""

import ctypes

import torch
from torch import Tensor

from ...problem import Problem
from ...solution import Solution
from ...tolerances import ACCURACY
from .. import routing
from .gather import gather_for
from .job import JobRecord, LayoutRecord, OperandRecord
from .narrow import STEP, Shape, Source, narrow_for
from .simd import LANES
from .unrolled import unrolled_for

# How far ahead of each lane its data is asked for.
PREFETCH_BYTES = 12288


def describe(problem: Problem, at: LayoutRecord) -> JobRecord:
    """The job's fields that all kernels read. `problem` must outlive the job."""
    job = JobRecord()
    job.at, job.count, job.rows = at, problem.count, problem.rows
    job.intercept, job.omit, job.cutoff = problem.intercept, problem.omit, problem.cutoff
    job.x, job.y = _operand(problem.X), _operand(problem.y)
    if problem.weights is not None:
        job.weights = _operand(problem.weights)
    if isinstance(problem.ridge, Tensor):
        job.ridges = _operand(problem.ridge)
    else:
        job.ridge = problem.ridge
    job.first_accuracy = job.accuracy = ACCURACY[problem.dtype]
    if problem.dtype is torch.float32:
        # Any usable row will do as the shift, with nine digits to spare.
        job.single = job.shift_rows = 1
    else:
        job.shift_rows = min(max(4, problem.features), at.tile_rows)
    if isinstance(problem.index, range):
        job.start = problem.index.start
    elif problem.index is not None:
        job.kept_index = problem.index.contiguous()
        job.index = job.kept_index.data_ptr()
    if len(problem.batch) > 1:
        _describe_axes(job, problem)
    return job


def direct_output(job: JobRecord, solution: Solution) -> None:
    coef, intercept, centre, level, counts = solution
    job.out_coef, job.out_intercept = coef.data_ptr(), intercept.data_ptr()
    job.out_centre, job.out_level = centre.data_ptr(), level.data_ptr()
    job.out_counts = counts.data_ptr()


def specialise(job: JobRecord, problem: Problem, down_rows: bool) -> None:
    """Give the job a `narrow` stage, if the problem has few enough columns for one."""
    terms, targets = problem.features + 1, problem.targets
    if terms * (terms + 1) // 2 + targets * (terms + 1) > routing.MAX_NARROW_SUMS or problem.rows < STEP or terms == 1:
        return
    sources = []
    for tensor, operand in (problem.X, job.x), (problem.y, job.y), (problem.weights, job.weights):
        if tensor is not None:
            columns, (row_step, column_step) = tensor.shape[-1], tensor.stride()[-2:]
            column_step = column_step if columns > 1 else 0
            known = (step if step <= most else None for step, most in ((row_step, columns + 3), (column_step, 1)))
            sources.append(Source(tensor.dtype, columns, *known))
            operand.pace, operand.line_step = LANES * operand.row_step, 64
            rows_on = PREFETCH_BYTES // (LANES * max(job.x.row_step, 1))
            if down_rows:
                operand.ahead = operand.pace * rows_on
            else:
                operand.ahead = operand.batch_step * LANES * -(-rows_on // problem.rows)
    job.narrow = narrow_for(Shape(tuple(sources), problem.omit, job.at.tile_rows)).address
    if not down_rows:
        job.unrolled = unrolled_for(problem.features, targets, problem.intercept, bool(job.single)).address


def _operand(tensor: Tensor) -> OperandRecord:
    dtype, steps = tensor.dtype, tensor.stride()
    item = dtype.itemsize
    batch_step = steps[0] * item if len(steps) == 3 and tensor.shape[0] > 1 else 0
    return OperandRecord(
        tensor.data_ptr(), gather_for(dtype).address, item, batch_step, steps[-2] * item, steps[-1] * item
    )


def _describe_axes(job: JobRecord, problem: Problem) -> None:
    """Several batch dimensions: join those that can be, as each costs a division a problem."""
    tensors = problem.X, problem.y, problem.weights, problem.ridge
    axes: list[list[int]] = []  # innermost first: the size, then each tensor's step
    for axis, size in reversed(list(enumerate(problem.batch))):
        steps = [t.stride(axis) * t.itemsize if isinstance(t, Tensor) and t.shape[axis] > 1 else 0 for t in tensors]
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1:]]:
            axes[-1][0] *= size
        elif size > 1:
            axes.append([size, *steps])
    outermost = axes.pop() if axes else [1, 0, 0, 0, 0]
    job.x.batch_step, job.y.batch_step, job.weights.batch_step, job.ridges.batch_step = outermost[1:]
    job.kept_axes = (ctypes.c_int64 * (5 * len(axes)))(*(n for entry in axes for n in entry))
    job.axes, job.axis_count = ctypes.addressof(job.kept_axes), len(axes)
