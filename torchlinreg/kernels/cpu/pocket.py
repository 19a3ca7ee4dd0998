"""The pocket perceptron's steps, with a problem's rows in the lanes. `classification.perceptron` explains them."""

import ctypes
from typing import Annotated, Any

from .job import integer_fields, record_type
from .simd import LANES, Vectors, doubles, splat, sum_lanes, vectors, where
from .stage import stage

# The rows are padded to a multiple of this, so that four sums are under way at a time.
STRIP = 4 * LANES
_ROUNDER = 2.0**52  # adding it drops a fraction


class PocketRecord(ctypes.Structure):
    """Doubles: lines (count, size + 2, rows), which end with the weights and the turns; state (count, 2 size + 1),
    which holds the plane, the pocket and its error. Steps `first` to `stop` are taken."""

    _fields_ = [
        *integer_fields("count task_size size rows first stop lines state"),
        *((name, ctypes.c_double) for name in ("rate", "min_margin")),
    ]


Pocket = Annotated[Any, record_type(PocketRecord)]


@stage
def find_errors(job: Pocket, work: Vectors, problem: int, step: int) -> int:
    """Put the plane's weighted errors into work[0], and return the misclassified row whose turn it is."""
    length = job.rows // LANES
    lines, plane = (
        vectors(job.lines) + problem * (job.size + 2) * length,
        doubles(job.state) + problem * (2 * job.size + 1),
    )
    weights, turns = lines + job.size * length, lines + (job.size + 1) * length
    errors, highest, place = splat(0.0), splat(-1.0), splat(0.0)
    for n in range(0, length, 4):
        m0, m1, m2, m3 = lines[n], lines[n + 1], lines[n + 2], lines[n + 3]
        for c in range(1, job.size):
            line, factor = lines + (c * length + n), plane[c]
            m0, m1, m2, m3 = m0 + line[0] * factor, m1 + line[1] * factor, m2 + line[2] * factor, m3 + line[3] * factor
        margins = m0, m1, m2, m3
        for i in range(4):
            wrong = where(margins[i] <= job.min_margin, weights[n + i], 0.0)
            turn = turns[n + i] * float(step + 1)
            turn -= (turn + _ROUNDER) - _ROUNDER
            turn = where(wrong > 0.0, where(turn < 0.0, turn + 1.0, turn), -1.0)
            errors, place = errors + wrong, where(turn > highest, float(n + i), place)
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
        lines, plane = (
            doubles(job.lines) + problem * (size + 2) * job.rows,
            doubles(job.state) + problem * (2 * size + 1),
        )
        pocket = plane + size
        for step in range(job.first, job.stop):
            if pocket[size] == 0.0:
                break
            row = find_errors(job, work, problem, step)
            errors = sum_lanes(work[0])
            if errors < pocket[size]:
                pocket[size] = errors
                for c in range(size):
                    pocket[c] = plane[c]
            for c in range(1, size):
                plane[c] += job.rate * lines[c * job.rows + row]
