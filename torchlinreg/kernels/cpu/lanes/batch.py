"""The kernel for many problems: one in each lane, from the rows to the results."""

from ..simd.job import COMPENSATING, RANK, ROWS, Job
from ..simd.places import clear, locate
from ..simd.stage import ask_at, call_at, stage
from ..simd.vector import LANES, Vectors, any_lane, splat
from .cholesky import factor, load_ridges, solve, store
from .narrow import FIRST_PASS, REFINEMENT, SHIFTED
from .products import add_gram
from .tile import next_tile, prepare, subtract_fit


@stage
def sum_products(job: Job, work: Vectors, refinement: int) -> None:
    """One pass over the rows: all the products, or for a refinement those with the residuals."""
    at = job.at
    work[at.state + ROWS] = splat(0.0)
    if refinement and job.compensated and any_lane(work[at.state + COMPENSATING] != 0.0):
        call_at(job.compensated, (job, work))
        return
    if job.narrow:
        mode = REFINEMENT if refinement else FIRST_PASS if job.intercept else SHIFTED
        call_at(job.narrow, (job, work, 0, job.rows, mode))
        return
    gram, first = work + at.gram, at.terms if refinement else 0
    clear(gram + first * at.gram_step, (at.gram_rows - first) * at.gram_step)
    for row in range(0, job.rows, at.tile_rows):
        rows = next_tile(job, work, row, refinement == 0)
        if refinement:
            subtract_fit(job, work, rows)
        add_gram(job, work, rows, first, at.columns, gram)


@stage
def fit_batch(job: Job, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive problems."""
    if fresh:
        prepare(job, work)
        work[job.at.state + RANK] = splat(float(job.at.features))
    for first in range(task * job.task_size, min((task + 1) * job.task_size, job.count), LANES):
        locate(job, work, first, 1)
        load_ridges(job, work)
        clear(work + job.at.shift, job.at.columns)
        sum_products(job, work, 0)
        if not job.unrolled or ask_at(job.unrolled, (job, work)):
            factor(job, work)
            refinement = 0
            while solve(job, work, refinement):
                refinement += 1
                sum_products(job, work, refinement)
        store(job, work, first)
