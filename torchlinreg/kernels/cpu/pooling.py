"""The kernel that adds the moments of a stream's chunk to those before it. See `solvers.pooling`."""

import ctypes
import math
from typing import Annotated, Any

from .job import integer_fields, record_type
from .simd import Doubles, doubles
from .stage import stage


class PoolRecord(ctypes.Structure):
    """`moments` are as `dense.moments` writes them, and `pairs` (count,) the chunk's pair weights, if it has weights.

    `old` and `new` are packed triangles. `unsettled` is set if a column is not finite, or if centring
    cancels more than `max_cancelled` of its squares.
    """

    _fields_ = [
        *integer_fields("unsettled count task_size features targets intercept moments pairs old new"),
        ("max_cancelled", ctypes.c_double),
    ]


Pool = Annotated[Any, record_type(PoolRecord)]


@stage
def pool(job: Pool, gaps: Doubles, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive problems. The means are joined as in `states.join_means`."""
    features, width = job.features, job.features + job.targets
    terms, drift, totals = features + 1, (features + 1) * width, (features + 2) * width
    for problem in range(task * job.task_size, min((task + 1) * job.task_size, job.count)):
        products = doubles(job.moments) + problem * ((1 + width) * (terms + 1) + job.targets)
        old, new = doubles(job.old) + problem * (totals + 3), doubles(job.new) + problem * (totals + 3)
        shift, weight, means = products + (1 + width) * terms, products[0], gaps + width
        total, swap = old[totals] + weight, weight > old[totals]
        share = min(weight, old[totals]) / total if total else 0.0
        between = share * max(weight, old[totals])
        for c in range(width):
            line = products + (1 + c) * terms
            squares = line[1 + c] if c < features else shift[1 + c + job.targets]
            means[c] = line[0] / weight if weight and job.intercept else 0.0
            if not 0 <= squares - line[0] * means[c] / job.max_cancelled < math.inf:
                job.unsettled = 1
            gaps[c] = (shift[c] - old[c]) + (means[c] - old[drift + c])
            base, rest = (shift[c], means[c] - gaps[c] * share) if swap else (old[c], old[drift + c] + gaps[c] * share)
            new[c] = base + rest
            new[drift + c] = (base - new[c]) + rest
        for j in range(features):
            before, after, gap = old + (1 + j) * width, new + (1 + j) * width, gaps[j] * between
            for c in range(j):
                after[c] = 0.0
            for c in range(j, width):
                line = products + (1 + c) * terms
                after[c] = before[c] + ((line[1 + j] - line[0] * means[j]) + gap * gaps[c])
        pairs = doubles(job.pairs)[problem] if job.pairs else max(weight - 1, 0.0)
        heavy, light = (pairs, old[totals + 2]) if swap else (old[totals + 2], pairs)
        new[totals], new[totals + 1] = total, old[totals + 1] + shift[width]
        new[totals + 2] = heavy * (1 - share) + light * share + 2 * between
