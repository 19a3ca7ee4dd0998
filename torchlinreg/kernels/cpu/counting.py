"""A stable counting sort of the rows by group. A task is one run of the rows, with counters of its own."""

import ctypes
from typing import Annotated, Any

from .job import integer_fields, record_type
from .simd import Vectors, integers
from .stage import stage


class CountingRecord(ctypes.Structure):
    """`counters` is (tasks, groups)."""

    _fields_ = integer_fields("rows run groups codes counters order")


Counting = Annotated[Any, record_type(CountingRecord)]


@stage
def count_rows(job: Counting, unused: Vectors, task: int, fresh: bool) -> None:
    codes, counters = integers(job.codes), integers(job.counters) + task * job.groups
    for row in range(task * job.run, min((task + 1) * job.run, job.rows)):
        counters[codes[row]] += 1


@stage
def place_rows(job: Counting, unused: Vectors, task: int, fresh: bool) -> None:
    """By now a counter holds the place of the task's first row of that group."""
    codes, counters, order = integers(job.codes), integers(job.counters) + task * job.groups, integers(job.order)
    for row in range(task * job.run, min((task + 1) * job.run, job.rows)):
        order[counters[codes[row]]] = row
        counters[codes[row]] += 1
