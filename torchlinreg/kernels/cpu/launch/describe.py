"""Describe a problem and its results to a kernel."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ....problem import Problem
from ....problem.solution import Solution
from ....problem.tolerances import ACCURACY, LAST_DIGITS
from ... import routing
from ..lanes.narrow import Shape, narrow_for
from ..simd.copying import copy_for
from ..simd.gather import gather_for
from ..simd.job import JobRecord, LayoutRecord, OperandRecord
from ..simd.strided import STEP, Source
from ..simd.vector import LANES

# How far ahead of each lane its data is asked for.
PREFETCH_BYTES = 8192


def describe(problem: Problem, at: LayoutRecord, dense: bool = False) -> JobRecord:
    """The job's fields that all kernels read. `problem` must outlive the job."""
    job, reader = JobRecord(), _copier if dense else _gatherer
    job.at, job.count, job.rows = at, problem.count, problem.rows
    job.intercept, job.omit, job.cutoff = problem.intercept, problem.omit, problem.cutoff
    job.x, job.y = _operand(problem.X, reader), _operand(problem.y, reader)
    if problem.weights is not None:
        job.weights = _operand(problem.weights, reader)
    if isinstance(problem.penalty.ridge, Tensor):
        job.ridges = _operand(problem.penalty.ridge, None)
    job.first_accuracy = job.accuracy = ACCURACY[problem.dtype]
    if problem.dtype is torch.float32:
        # Any usable row will do as the shift, with nine digits to spare.
        job.single = job.shift_rows = 1
    else:
        job.shift_rows = min(max(4, problem.features), at.tile_rows)
    if len(problem.batch) > 1:
        _describe_axes(job, problem)
    point_at(job, problem)
    return job


def point_at(job: JobRecord, problem: Problem) -> None:
    """The fields in which problems of one form differ."""
    job.x.address, job.y.address, index = problem.X.data_ptr(), problem.y.data_ptr(), problem.index
    if problem.weights is not None:
        job.weights.address = problem.weights.data_ptr()
    if isinstance(problem.penalty.ridge, Tensor):
        job.ridges.address = problem.penalty.ridge.data_ptr()
    else:
        job.ridge = problem.penalty.ridge
    if index is None or isinstance(index, range):
        job.index, job.start = 0, index.start if index else 0
    else:
        job.kept_index = index = index.contiguous()
        job.index, job.start = index.data_ptr(), 0


def direct_output(job: JobRecord, solution: Solution) -> None:
    coef, intercept, centre, level, counts = solution
    job.out_coef, job.out_intercept = coef.data_ptr(), intercept.data_ptr()
    job.out_centre, job.out_level = centre.data_ptr(), level.data_ptr()
    job.out_counts = counts.data_ptr()


def refine_if_free(job: JobRecord, cost: int) -> None:
    if cost <= routing.FREE_REFINEMENT and job.compensated:
        job.first_accuracy = LAST_DIGITS


def specialise(job: JobRecord, problem: Problem, down_rows: bool) -> None:
    """Give the job a `narrow` stage, if the problem has few enough columns for one."""
    if is_narrow(problem, routing.MAX_NARROW_SUMS) and problem.rows >= STEP:
        shape = Shape(sources(job, problem, down_rows), problem.omit, down_rows)
        job.narrow = narrow_for(shape).address


def is_narrow(problem: Problem, most: int = routing.MAX_UNROLLED_SUMS) -> bool:
    terms = problem.features + 1
    return terms > 1 and terms * (terms + 1) // 2 + problem.targets * (terms + 1) <= most


def sources(job: JobRecord, problem: Problem, down_rows: bool) -> tuple[Source, ...]:
    """The operands as a generated stage reads them. This also sets how far ahead it prefetches."""
    found, rows_on = [], PREFETCH_BYTES // (LANES * max(job.x.row_step, 1))
    for name, tensor in ("x", problem.X), ("y", problem.y), ("weights", problem.weights):
        if tensor is not None:
            operand, columns, (row_step, column_step) = getattr(job, name), tensor.shape[-1], tensor.stride()[-2:]
            known_row_step = row_step if row_step <= columns + 3 else None
            known_column_step = 0 if columns == 1 else column_step if column_step <= 1 else None
            found.append(Source(name, tensor.dtype, columns, known_row_step, known_column_step))
            later_problems = operand.batch_step * -(-rows_on // problem.rows)
            operand.ahead = LANES * (operand.row_step * rows_on if down_rows else later_problems)
    return tuple(found)


def _gatherer(tensor: Tensor) -> Any:
    return gather_for(tensor.dtype)


def _copier(tensor: Tensor) -> Any:
    return copy_for(tensor.dtype, turns=tensor.stride(-2) == 1 and tensor.shape[-1] > 2)


def _operand(tensor: Tensor, reader: Callable[[Tensor], Any] | None) -> OperandRecord:
    steps, item = tensor.stride(), tensor.itemsize
    batch_step = steps[0] * item if len(steps) == 3 and tensor.shape[0] > 1 else 0
    read = reader(tensor).address if reader else 0
    return OperandRecord(0, read, item, batch_step, steps[-2] * item, steps[-1] * item)


def batch_steps(batch: tuple[int, ...], tensors: Sequence[object]) -> list[list[int]]:
    """For each batch dimension, innermost first: its size, then each tensor's step along it."""
    return [
        [size, *(t.stride(axis) * t.itemsize if isinstance(t, Tensor) and t.shape[axis] > 1 else 0 for t in tensors)]
        for axis, size in reversed(list(enumerate(batch)))
    ]


def joined_axes(axes: list[list[int]]) -> list[list[int]]:
    """Join those dimensions that can be, as each costs a division a problem."""
    joined: list[list[int]] = []
    for size, *steps in axes:
        if joined and steps == [joined[-1][0] * step for step in joined[-1][1:]]:
            joined[-1][0] *= size
        elif size > 1:
            joined.append([size, *steps])
    return joined


def _describe_axes(job: JobRecord, problem: Problem) -> None:
    axes = joined_axes(batch_steps(problem.batch, (problem.X, problem.y, problem.weights, problem.penalty.ridge)))
    outermost = axes.pop() if axes else [1, 0, 0, 0, 0]
    job.x.batch_step, job.y.batch_step, job.weights.batch_step, job.ridges.batch_step = outermost[1:]
    job.kept_axes = (ctypes.c_int64 * (5 * len(axes)))(*(n for entry in axes for n in entry))
    job.axes, job.axis_count = ctypes.addressof(job.kept_axes), len(axes)
