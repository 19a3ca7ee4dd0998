"""Run a kernel's tasks on as many threads as they are worth.

A kernel is a stage `(job, work, task, fresh)`. `work` is its thread's own work space, and `fresh`
says that the thread has not used it yet. Tasks write to separate places, so the results do not
depend on which thread takes which.
"""

import ctypes
import importlib
import threading
from functools import cache, cached_property
from typing import Annotated, Any

import torch

from ....problem import CHUNK
from ....runtime import openmp, threads
from ....runtime.devices import CPU
from ....runtime.pages import on_huge_pages
from ... import routing
from ..simd.job import JobRecord, integer_fields, record_type
from ..simd.stage import call_at, entry_point, stage
from ..simd.vector import LANES, fetch_add, integers

# Numba's calling convention puts places for the result and for an exception before the arguments.
_Kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)
_RESULT = ctypes.c_int64()
_RESULT_ADDRESS = ctypes.addressof(_RESULT)
# The work spaces of all threads together, in doubles (96 MB), unless one alone needs more.
MAX_WORK = 6 * CHUNK
# Each calling thread keeps a work space and a state of 128 KB, as making one takes as long as a small kernel runs.
KEPT_WORK = 2**14


class _Own(threading.local):
    @cached_property
    def work(self) -> torch.Tensor:
        return new_doubles(KEPT_WORK)

    @cached_property
    def state(self) -> torch.Tensor:
        return new_doubles(KEPT_WORK)


_own = _Own()


class ScheduleRecord(ctypes.Structure):
    _fields_ = integer_fields("next_task next_thread stop_task kernel job work work_bytes")


Schedule = Annotated[Any, record_type(ScheduleRecord)]


def work_through(schedule: Schedule) -> None:
    """What each thread runs. The record's first two fields are claimed atomically."""
    work, fresh = schedule.work + fetch_add(integers(schedule) + 1, 1) * schedule.work_bytes, True
    while True:
        task = fetch_add(integers(schedule), 1)
        if task >= schedule.stop_task:
            return
        call_at(schedule.kernel, (schedule.job, work, task, fresh))
        fresh = False


@cache
def _thread_entry(leading_arguments: int) -> int:
    """The address of `work_through`, with the arguments that the OpenMP runtime passes."""
    if not leading_arguments:
        return entry_point(work_through)
    as_stage = stage(work_through)

    def microtask(thread: int, member: int, schedule: Schedule) -> None:
        as_stage(schedule)

    return entry_point(microtask)


class Launch:
    """The kernel "module.stage", ready to run in slices so that Ctrl-C gets through. See `routing` for costs."""

    def __init__(self, name: str, tasks: int, cost_each: float, work_doubles: int, team: int | None = None) -> None:
        (self.address, self.kernel), self.tasks, self.work_doubles = _load(name), tasks, work_doubles
        if tasks != 1:
            affordable = min(int(tasks * cost_each / routing.THREAD_COST), MAX_WORK // max(work_doubles, 1))
            self.team = max(1, min(team or threads.available(), tasks, affordable))
            self.step = self.team * max(2, int(routing.SLICE_COST / cost_each))

    def state(self, size: int) -> torch.Tensor:
        """Room for what the tasks share. Between two slices a signal handler might use the kept one."""
        return _own.state if size < KEPT_WORK and (self.tasks == 1 or self.tasks <= self.step) else new_doubles(size)

    def __call__(self, job: ctypes.Structure) -> None:
        if self.tasks == 1:
            work = _own.work if self.work_doubles < KEPT_WORK else new_doubles(self.work_doubles)
            self.kernel(_RESULT_ADDRESS, 0, ctypes.addressof(job), work.data_ptr(), 0, 1)
            return
        size = self.team * self.work_doubles
        work = _own.work if size < KEPT_WORK else new_doubles(size)
        shared = self.address, ctypes.addressof(job), work.data_ptr(), 8 * self.work_doubles
        entry = _thread_entry(openmp.runtime.leading_arguments)
        for start in range(0, self.tasks, self.step):
            schedule = ScheduleRecord(start, 0, min(start + self.step, self.tasks), *shared)
            openmp.runtime.run(entry, ctypes.addressof(schedule), self.team)


def run(name: str, job: ctypes.Structure, tasks: int, cost_each: float, work_doubles: int) -> None:
    Launch(name, tasks, cost_each, work_doubles)(job)


def run_groups(name: str, record: ctypes.Structure, job: JobRecord, cost: int, work_vectors: int) -> None:
    """`job` is part of `record`."""
    groups_launch(name, job, cost, work_vectors)(record)


def groups_launch(name: str, job: JobRecord, cost: int, work_vectors: int) -> Launch:
    """For a kernel that takes LANES problems at a time, at `cost` for those."""
    job.task_size = size = task_size(job.count, cost / LANES, LANES) if job.count > LANES else LANES
    return Launch(name, -(-job.count // size), cost * size // LANES, work_vectors * LANES)


def task_size(count: int, cost_each: float, multiple: int = 1) -> int:
    """How many consecutive items make a task: enough to be worth claiming, but some for each thread."""
    worthwhile = int(routing.TASK_COST / cost_each / multiple)
    return multiple * max(1, min(worthwhile, count // (4 * multiple * threads.available())))


def address_of_stage(name: str) -> int:
    return _load(name)[0]


@cache
def _load(name: str) -> tuple[int, Any]:
    """Importing a kernel's module compiles it, or loads it from the cache."""
    module, _, function = name.rpartition(".")
    address = getattr(importlib.import_module(f"..{module}", __package__), function).address
    return address, _Kernel(address)


def new_doubles(*shape: int) -> torch.Tensor:
    return on_huge_pages(torch.empty(*shape, dtype=torch.float64, device=CPU))  # torch aligns it to 64 bytes
