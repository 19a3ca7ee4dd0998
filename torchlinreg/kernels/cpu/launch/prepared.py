"""A job with its launch, kept for the next problem of the same form."""

import ctypes
import math
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor

from ....problem import Problem
from ....problem.solution import Solution
from ....runtime import pages, threads
from ....runtime.devices import CPU
from ..simd.job import JobRecord
from . import cache
from .describe import direct_output, point_at
from .schedule import Launch


class Prepared:
    """`record` is `job`, or starts with a copy of it. The threads share a state of `shared` doubles, if any."""

    def __init__(
        self, problem: Problem, job: JobRecord, record: ctypes.Structure, launch: Launch, shared: int = 0
    ) -> None:
        self.record, self.launch, self.shared, self.nested = record, launch, shared, record is not job
        self.dtype, self.shapes = problem.dtype, Solution.shapes(problem)
        self.large = 8 * max(map(math.prod, self.shapes)) >= pages.LARGE
        self.job, job.kept_index = job, None  # it keeps the table of the batch's axes alive

    def run(self, problem: Problem, **outputs: Tensor) -> JobRecord:
        """`outputs` are named as the fields of the job or of the record that take their addresses."""
        record, job = self.copy()
        point_at(job, problem)
        for name, tensor in outputs.items():
            setattr(job if hasattr(job, name) else record, name, tensor.data_ptr())
        self.start(record)
        return job

    def solve(self, problem: Problem) -> tuple[Solution, bool]:
        record, job = self.copy()
        point_at(job, problem)
        solution = Solution.of_shapes(self.shapes, self.dtype, CPU)
        direct_output(job, solution.on_huge_pages() if self.large else solution)
        self.start(record)
        return solution, not job.unsettled

    def copy(self) -> tuple[Any, JobRecord]:
        record: Any = type(self.record).from_buffer_copy(self.record)
        return record, record.job if self.nested else record

    def start(self, record: Any) -> None:
        if self.shared:
            state = self.launch.state(self.shared)
            record.shared = state.data_ptr()
        self.launch(record)


def form_of(problem: Problem, tensors: tuple[object, ...], *settings: object) -> tuple[object, ...]:
    """All that a launch depends on, if it is pointed at its tensors and told its ridge on each call."""
    form: tuple[object, ...] = (
        settings, threads.available(), problem.shape, problem.batch, problem.intercept, problem.omit,
        problem.cutoff, problem.dtype, problem.compensated, problem.penalty.has_ridge,
    )  # fmt: skip
    for t in tensors:
        form += (t.dtype, t.shape, t.stride()) if t is not None and isinstance(t, Tensor) else (None,)
    return form


def remembered(prepare: Callable[..., Any]) -> Callable[..., Any]:
    """Call `prepare(problem, *settings)` once for each form of problem."""

    @wraps(prepare)
    def find(problem: Problem, *settings: object) -> Any:
        form = form_of(problem, (problem.X, problem.y, problem.weights, problem.penalty.ridge), prepare, *settings)
        return cache.remember(form, lambda: prepare(problem, *settings))

    return find
