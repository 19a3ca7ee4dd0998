"""The step that takes the place of `householder`'s for rows that have been reduced to triangles already."""

import math

from ..simd.job import VECTOR_BYTES
from ..simd.places import clear, ridge_of
from ..simd.stage import stage
from ..simd.vector import Vectors, address_of, doubles, integers
from .householder import absorb
from .record import Dense
from .rows import copy_doubles


@stage
def join_stored(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """Each row of X is a packed triangle. They are folded into the penalty."""
    job, total, other = dense.job, state + dense.sums, work + dense.at_other
    lines, columns = dense.features + 2, dense.features + dense.targets
    clear(total, dense.sums_size)
    for j in range(dense.features):
        doubles(total + (1 + j) * dense.step)[j] = math.sqrt(ridge_of(job, work))
    for row in range(job.rows):
        packed = integers(work + job.at.bases)[0] + row * job.x.row_step
        clear(other, dense.sums_size)
        copy_doubles(packed, 8 * columns, 8, address_of(other), dense.step * VECTOR_BYTES, lines, columns)
        for i in range(3):
            doubles(other + lines * dense.step)[i] = doubles(packed)[lines * columns + i]
        absorb(dense, total, other, work + dense.at_scratch)
