"""The steps of `portable.pocket`, one problem at a time, so that its rows stay in the cache. A vector holds rows."""

import ctypes
from typing import Annotated, Any

from .simd.job import integer_fields, record_type
from .simd.stage import stage
from .simd.vector import LANES, Vectors, doubles, splat, sum_lanes, vectors, where

# The rows come in blocks of four vectors, so that four sums are under way at a time.
BLOCK_ROWS = 4 * LANES
_ROUNDER = 2.0**52  # adding it drops a fraction


class PocketRecord(ctypes.Structure):
    """`examples` (count, blocks, size + 2, BLOCK_ROWS) holds the rows' vectors, then their weights and keys.

    `state` (count, 2 size + 1) holds the plane, the pocket and the pocket's errors. Both are doubles.
    """

    _fields_ = [
        *integer_fields("count task_size size blocks first_step stop_step examples state"),
        *((name, ctypes.c_double) for name in ("rate", "min_margin")),
    ]


Pocket = Annotated[Any, record_type(PocketRecord)]


@stage
def find_errors(job: Pocket, work: Vectors, problem: int, step: int) -> int:
    """Put the plane's weighted errors into work[0], and return the misclassified row of the highest priority."""
    size = job.size
    examples = vectors(job.examples) + problem * job.blocks * (size + 2) * 4
    plane = doubles(job.state) + problem * (2 * size + 1)
    errors, highest, place = splat(0.0), splat(-1.0), splat(0.0)
    for block in range(job.blocks):
        at = examples + block * (size + 2) * 4
        m0, m1, m2, m3 = at[0], at[1], at[2], at[3]
        for c in range(1, size):
            at, factor = at + 4, plane[c]
            m0, m1, m2, m3 = m0 + at[0] * factor, m1 + at[1] * factor, m2 + at[2] * factor, m3 + at[3] * factor
        margins, weights, keys = (m0, m1, m2, m3), at + 4, at + 8
        for i in range(4):
            wrong, priority = where(margins[i] <= job.min_margin, weights[i], 0.0), keys[i] * float(step + 1)
            priority -= (priority + _ROUNDER) - _ROUNDER
            priority = where(wrong > 0.0, where(priority < 0.0, priority + 1.0, priority), -1.0)
            errors, place = errors + wrong, where(priority > highest, float(4 * block + i), place)
            highest = where(priority > highest, priority, highest)
    work[0], work[1], work[2], best = errors, highest, place, 0
    for lane in range(LANES):
        if doubles(work + 1)[lane] > doubles(work + 1)[best]:
            best = lane
    return int(doubles(work + 2)[best]) * LANES + best


@stage
def take_steps(job: Pocket, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive problems."""
    size = job.size
    for problem in range(task * job.task_size, min((task + 1) * job.task_size, job.count)):
        plane = doubles(job.state) + problem * (2 * size + 1)
        pocket = plane + size
        for step in range(job.first_step, job.stop_step):
            if pocket[size] == 0.0:
                break
            block, row = divmod(find_errors(job, work, problem, step), BLOCK_ROWS)
            errors = sum_lanes(work[0])
            if errors < pocket[size]:
                pocket[size] = errors
                for c in range(size):
                    pocket[c] = plane[c]
            chosen = doubles(job.examples) + ((problem * job.blocks + block) * (size + 2) * BLOCK_ROWS + row)
            for c in range(1, size):
                plane[c] += job.rate * chosen[c * BLOCK_ROWS]
