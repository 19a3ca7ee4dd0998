"""A stable counting sort of the rows by group. A task is one run of the rows, with counters of its own."""

import ctypes
from typing import Annotated, Any

from ..simd.job import integer_fields, record_type
from ..simd.stage import stage
from ..simd.vector import Vectors, integers


class CountingRecord(ctypes.Structure):
    """`counters` is (runs, groups), and `edges` (groups + 1,) gets where each group starts in the `order`."""

    _fields_ = integer_fields("rows run runs groups codes counters order edges")


Counting = Annotated[Any, record_type(CountingRecord)]


@stage
def count_rows(job: Counting, unused: Vectors, task: int, fresh: bool) -> None:
    codes, counters = integers(job.codes), integers(job.counters) + task * job.groups
    for group in range(job.groups):
        counters[group] = 0
    for row in range(task * job.run, min((task + 1) * job.run, job.rows)):
        counters[codes[row]] += 1


@stage
def add_counts(job: Counting, unused: Vectors, task: int, fresh: bool) -> None:
    """One task. Each counter becomes the place of its run's first row of that group."""
    counters, edges, place = integers(job.counters), integers(job.edges), 0
    for group in range(job.groups):
        edges[group] = place
        for i in range(group, job.runs * job.groups, job.groups):
            counters[i], place = place, place + counters[i]
    edges[job.groups] = place


@stage
def place_rows(job: Counting, unused: Vectors, task: int, fresh: bool) -> None:
    codes, counters, order = integers(job.codes), integers(job.counters) + task * job.groups, integers(job.order)
    for row in range(task * job.run, min((task + 1) * job.run, job.rows)):
        order[counters[codes[row]]] = row
        counters[codes[row]] += 1


@stage
def sort_rows(job: Counting, unused: Vectors, task: int, fresh: bool) -> None:
    """All three steps, for a single run."""
    count_rows(job, unused, 0, True)
    add_counts(job, unused, 0, True)
    place_rows(job, unused, 0, True)
