"""The kernel for many problems: one in each lane, from the rows to the results."""

from .cholesky import add_products, factor, solve, store
from .job import ROWS, Job
from .products import gram_stage
from .simd import LANES, Vectors, splat
from .stage import stage
from .tile import clear, locate, next_tile, prepare, subtract_fit

add_gram = gram_stage(add_products, "_lanes", Vectors)


@stage
def fit_batch(job: Job, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive problems."""
    at = job.at
    gram = work + at.gram
    if fresh:
        prepare(job, work)
    for first in range(task * job.task_size, min((task + 1) * job.task_size, job.count), LANES):
        locate(job, work, first, 1)
        clear(work + at.shift, at.columns)
        refinement, hopeful = 0, True
        while hopeful:
            start = at.terms if refinement else 0
            clear(gram + start * at.gram_step, (at.gram_rows - start) * at.gram_step)
            work[at.state + ROWS] = splat(0.0)
            for row in range(0, job.rows, at.tile_rows):
                rows = next_tile(job, work, row, refinement == 0)
                if refinement:
                    subtract_fit(job, work, rows)
                add_gram(job, work, rows, start, at.columns, gram)
            if not refinement:
                factor(job, work)
            hopeful = solve(job, work, refinement)
            refinement += 1
        store(job, work, first)
