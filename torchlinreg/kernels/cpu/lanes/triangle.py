"""`Backend.fused_triangle`: the Cholesky factors of many small problems, with one in each lane."""

import math

from ....problem.tolerances import RANGE
from ....problem.triangle import MIN_CENTRED_SHARE
from ..simd.job import CONTRACTION, ROWS, USABLE, Job
from ..simd.places import clear, locate
from ..simd.stage import stage
from ..simd.vector import LANES, Vectors, splat, sqrt, vectors, where
from .batch import sum_products
from .cholesky import factor, load_ridges
from .tile import prepare


@stage
def write_lines(job: Job, work: Vectors, out: Vectors, step: int) -> None:
    """The lines of `triangle.unpack`, its totals, and 1 where the factor is certified; all `step` vectors apart."""
    at = job.at
    gram, width, state = work + at.gram, at.columns - 1, work + at.state
    certified = where(state[CONTRACTION] < job.accuracy, state[USABLE], 0.0)
    for c in range(1, at.columns):
        line, column, left = gram + c * at.gram_step, out + (c - 1) * step, work[at.centred + c]
        for i in range(1, at.terms):
            entry = line[i] if i < c else 1.0 / line[i] if i == c else splat(0.0)
            column[i * width * step], left = entry, left - entry * entry
        column[0], column[at.terms * width * step] = work[at.shift + c], line[0] * gram[0]
        column[(at.terms + 1) * width * step] = sqrt(where(left > 0.0, left, 0.0))
        raw, centred = work[at.raw + c], work[at.centred + c]
        certified = where((raw > 1 / RANGE) & (raw < RANGE) & (centred > MIN_CENTRED_SHARE * raw), certified, 0.0)
    totals = out + (at.terms + 2) * width * step
    totals[0], totals[step], totals[2 * step], totals[3 * step] = work[at.raw], state[ROWS], splat(0.0), splat(math.nan)
    totals[4 * step] = certified


@stage
def factor_batch(job: Job, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive problems. In `out_coef` the batch is the last axis, of `segments` vectors."""
    if fresh:
        prepare(job, work)
    for first in range(task * job.task_size, min((task + 1) * job.task_size, job.count), LANES):
        locate(job, work, first, 1)
        load_ridges(job, work)
        clear(work + job.at.shift, job.at.columns)
        sum_products(job, work, 0)
        factor(job, work)
        write_lines(job, work, vectors(job.out_coef) + first // LANES, job.segments)
