"""The pocket perceptron's steps, with a problem's rows in the lanes. `classification.perceptron` explains them."""

import ctypes
from typing import Annotated, Any

from .simd.job import integer_fields, record_type
from .simd.stage import stage
from .simd.vector import LANES, Vectors, doubles, splat, sum_lanes, vectors, where

# The rows come in strips of this many, so that four sums are under way at a time.
STRIP = 4 * LANES
_ROUNDER = 2.0**52  # adding it drops a fraction


class PocketRecord(ctypes.Structure):
    """Steps `first` to `stop` are taken. `lines` (count, strips, size + 2, STRIP) end with the weights and the turns.

    `state` (count, 2 size + 1) holds the plane, the pocket and its errors. Both are doubles.
    """

    _fields_ = [
        *integer_fields("count task_size size strips first stop lines state"),
        *((name, ctypes.c_double) for name in ("rate", "min_margin")),
    ]


Pocket = Annotated[Any, record_type(PocketRecord)]


@stage
def find_errors(job: Pocket, work: Vectors, problem: int, step: int) -> int:
    """Put the plane's weighted errors into work[0], and return the misclassified row whose turn it is."""
    size = job.size
    lines = vectors(job.lines) + problem * job.strips * (size + 2) * 4
    plane = doubles(job.state) + problem * (2 * size + 1)
    errors, highest, place = splat(0.0), splat(-1.0), splat(0.0)
    for strip in range(job.strips):
        line = lines + strip * (size + 2) * 4
        m0, m1, m2, m3 = line[0], line[1], line[2], line[3]
        for c in range(1, size):
            line, factor = line + 4, plane[c]
            m0, m1, m2, m3 = m0 + line[0] * factor, m1 + line[1] * factor, m2 + line[2] * factor, m3 + line[3] * factor
        margins = m0, m1, m2, m3
        for i in range(4):
            wrong, turn = where(margins[i] <= job.min_margin, line[4 + i], 0.0), line[8 + i] * float(step + 1)
            turn -= (turn + _ROUNDER) - _ROUNDER
            turn = where(wrong > 0.0, where(turn < 0.0, turn + 1.0, turn), -1.0)
            errors, place = errors + wrong, where(turn > highest, float(4 * strip + i), place)
            highest = where(turn > highest, turn, highest)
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
        for step in range(job.first, job.stop):
            if pocket[size] == 0.0:
                break
            strip, row = divmod(find_errors(job, work, problem, step), STRIP)
            errors = sum_lanes(work[0])
            if errors < pocket[size]:
                pocket[size] = errors
                for c in range(size):
                    pocket[c] = plane[c]
            chosen = doubles(job.lines) + ((problem * job.strips + strip) * (size + 2) * STRIP + row)
            for c in range(1, size):
                plane[c] += job.rate * chosen[c * STRIP]
