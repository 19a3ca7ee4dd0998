"""The kernels for few or tall problems: the lanes hold different rows of one problem.

`find_shifts` runs first. Then `sum_rows` sums segments of the rows in parallel, and `solve_sums`
adds them up, in a fixed order, and solves. A refinement repeats the last two. They pass on

    estimates (count, columns + K * terms): the shift, then `coef`
    sums (count, segments, gram_rows * gram_step + 1): the products, then the count of rows
"""

import math

from .job import ROWS, Job
from .narrow import REFINEMENT, SHIFTED
from .products import block_products, gram_stage
from .simd import BLOCK, LANES, Doubles, Vectors, any_lane, doubles, splat, sum_lanes
from .stage import call_at, stage
from .strided import STEP
from .tile import clear, estimate_shift, load_tile, locate, prepare, shift_tile, subtract_fit

add_gram = gram_stage(stage(block_products, "_across", out=Doubles), "_across", Doubles)


@stage
def estimate_of(job: Job, problem: int) -> Doubles:
    return doubles(job.estimates) + problem * (job.at.columns + job.at.targets * job.at.terms)


@stage
def find_shifts(job: Job, work: Vectors, problem: int, fresh: bool) -> None:
    """A task is one problem. Its shift comes from the first tile that has a usable row."""
    at = job.at
    shift, no_rows = work + at.shift, work + at.scratch
    if fresh:
        prepare(job, work)
    locate(job, work, problem, 0)
    clear(shift, at.columns)
    row, no_rows[0], work[at.state + ROWS] = 0, splat(0.0), splat(0.0)
    while job.intercept and row < job.rows and not any_lane(shift[0] != 0.0):
        rows = max(1, min(job.shift_rows if row == 0 else at.tile_rows, (job.rows - row) // LANES))
        load_tile(job, work, row, rows, rows, job.rows)
        estimate_shift(job, work, rows, no_rows)
        row += rows * LANES
    heaviest = 0
    for lane in range(LANES):
        if doubles(shift)[lane] > doubles(shift)[heaviest]:
            heaviest = lane
    for c in range(at.columns):
        estimate_of(job, problem)[c] = doubles(shift + c)[heaviest]


@stage
def band_edge(job: Job, band: int) -> int:
    """Where a band of the products' lines starts. All bands hold about as many products."""
    if band == job.bands:
        return job.at.columns
    return int(job.at.terms * math.sqrt(band / job.bands)) // BLOCK * BLOCK


@stage
def sum_rows(job: Job, work: Vectors, task: int, fresh: bool) -> None:
    """A task is one band of the products of one segment of one problem."""
    at = job.at
    size = at.gram_rows * at.gram_step
    if fresh:
        prepare(job, work)
    part, band = divmod(task, job.bands)
    problem, segment = divmod(part, job.segments)
    locate(job, work, problem, 0)
    estimate, out = estimate_of(job, problem), doubles(job.sums) + part * (size + 1)
    for c in range(at.columns):
        work[at.shift + c] = splat(estimate[c])
    first, last = band_edge(job, band), band_edge(job, band + 1)
    if job.refinement:
        first = at.terms
        for i in range(at.targets * at.terms):
            work[at.coef + i] = splat(estimate[at.columns + i])
    for i in range(first * at.gram_step, size if last == at.columns else last * at.gram_step):
        out[i] = 0.0
    work[at.state + ROWS] = splat(0.0)
    row, stop = segment * job.segment_rows, min((segment + 1) * job.segment_rows, job.rows)
    rows = (stop - row) // LANES
    if job.narrow and rows >= STEP:
        clear(work + at.gram, size)  # its padding too
        call_at(job.narrow, (job, work, row, rows, REFINEMENT if job.refinement else SHIFTED))
        for i in range(first * at.gram_step, size):
            out[i] = sum_lanes(work[at.gram + i])
        row += rows * LANES
    while row < stop:
        rows = max(1, min(at.tile_rows, (stop - row) // LANES))
        shift_tile(job, work, rows, load_tile(job, work, row, rows, rows, stop))
        if job.refinement:
            subtract_fit(job, work, rows)
        add_gram(job, work, rows, first, last, out)
        row += rows * LANES
    if band == 0:
        out[size] = sum_lanes(work[at.state + ROWS])
