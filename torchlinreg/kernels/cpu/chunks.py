"""The last kernel for a chunk of a stream, after those in `tall`: it checks the sums and packs them."""

import math

from .job import Job
from .simd import Vectors, doubles
from .stage import stage


@stage
def pack_sums(job: Job, unused: Vectors, task: int, fresh: bool) -> None:
    """Write one problem's line of `solvers.stream.Sums.packed` to `states`.

    `unsettled` is set if a column is not finite, or if centring cancels more than `accuracy` of its squares.
    """
    at = job.at
    size, terms, columns = at.gram_rows * at.gram_step, at.terms, at.columns
    total, out = doubles(job.sums), doubles(job.states)
    for segment in range(1, job.segments):
        for i in range(size + 1):
            total[i] += total[segment * (size + 1) + i]
    for c in range(columns):
        line = total + c * at.gram_step
        for j in range(terms):
            out[c * terms + j] = line[j] if j <= c else 0.0
        if c:
            out[columns * terms + c - 1] = doubles(job.estimates)[c]
            spare = line[min(c, at.gram_columns)] * total[0] - line[0] * line[0] * job.intercept / job.accuracy
            if not 0 <= spare < math.inf:
                job.unsettled = 1
    out[columns * terms + columns - 1] = total[size]
