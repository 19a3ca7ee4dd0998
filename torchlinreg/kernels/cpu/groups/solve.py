"""Solve the normal equations of each group from the sums of `scatter`, with a group in each lane."""

import math

from ....problem.tolerances import RANGE
from ..lanes.cholesky import factor, load_ridges, solve, store
from ..lanes.output import write
from ..simd.job import COMPENSATING, CONTRACTION, DOUBLE, INTEGER, RANK, RIDGE, ROWS, USABLE
from ..simd.places import clear, locate
from ..simd.stage import stage
from ..simd.vector import LANES, Vectors, any_lane, doubles, singles, splat, sqrt, where
from .scatter import Scatter

# The largest estimated error, relative to itself, of a factor and a residual that are given out.
TRIANGLE_ACCURACY = 1e-10


@stage
def add_runs(record: Scatter, address: int, size: int, first: int, count: int, out: Vectors) -> None:
    """Each lane's `out` gets the totals of its group's first `count` sums, of the (runs, groups, size) at `address`."""
    clear(out, count)
    for run in range(record.runs):
        for lane in range(LANES):
            sums = doubles(address) + (run * record.job.count + min(first + lane, record.job.count - 1)) * size
            for i in range(count):
                doubles(out + i)[lane] += sums[i]


@stage
def write_triangles(record: Scatter, work: Vectors, first: int) -> None:
    """The Cholesky factors, with a residual of NaN where the rounding of the sums may show in it or in the factor."""
    job, at = record.job, record.job.at
    gram, width, lanes, out = work + at.gram, at.columns - 1, min(LANES, job.count - first), work + at.size
    error = where(work[at.state + USABLE] != 0.0, work[at.state + CONTRACTION] + job.noise, math.inf)
    write(record.rows, INTEGER, first, 1, lanes, work + (at.state + ROWS), 1)
    write(record.weight, DOUBLE, first, 1, lanes, work + at.raw, 1)
    write(record.origin, DOUBLE, first * width, width, lanes, work + (at.shift + 1), width)
    for c in range(width):
        out[c] = gram[(c + 1) * at.gram_step] * gram[0]
    write(record.drift, DOUBLE, first * width, width, lanes, out, width)
    for j in range(1, at.terms):
        for c in range(1, at.columns):
            out[c - 1] = gram[c * at.gram_step + j] if c > j else splat(0.0)
        out[j - 1] = 1.0 / gram[j * at.gram_step + j]
        write(record.factor, DOUBLE, (first * at.features + j - 1) * width, at.features * width, lanes, out, width)
    for k in range(at.targets):
        line, squares = gram + (at.terms + k) * at.gram_step, work[at.centred + at.terms + k]
        for j in range(1, at.terms):
            squares -= line[j] * line[j]
        sure = (error * work[at.raw + at.terms + k] < TRIANGLE_ACCURACY * squares) & (squares > 1 / RANGE)
        out[k] = where(sure, sqrt(squares), math.nan)
    write(record.residual, DOUBLE, first * at.targets, at.targets, lanes, out, at.targets)


@stage
def solve_sums(record: Scatter, work: Vectors, first: int) -> None:
    job, at = record.job, record.job.at
    sums = work + at.size
    add_runs(record, record.sums, record.size, first, record.size, sums)
    clear(work + at.gram, at.gram_rows * at.gram_step)
    for c in range(at.columns):
        line, before = work + (at.gram + c * at.gram_step), min(c, at.terms)
        for j in range(before):
            line[j] = sums[j]
        line[min(c, at.gram_columns)], sums = sums[before], sums + (before + 1)
    work[at.state + ROWS], work[at.state + RANK] = sums[0], splat(float(at.features))
    for lane in range(LANES):
        shift = doubles(record.shifts) + min(first + lane, job.count - 1) * (at.columns - 1)
        for c in range(1, at.columns):
            doubles(work + (at.shift + c))[lane] = shift[c - 1]
    locate(job, work, first, 1)
    load_ridges(job, work)
    factor(job, work)
    work[at.state + USABLE] = where(work[at.state + ROWS] > float(record.max_rows), 0.0, work[at.state + USABLE])
    if record.rows and not record.refining:
        write_triangles(record, work, first)
    solve(job, work, 0)


@stage
def keep_pending(record: Scatter, work: Vectors, first: int) -> None:
    """Note the groups that a refinement in float64 may settle, and their fits."""
    at, pending = record.job.at, splat(0.0)
    width, products = at.columns - 1, at.targets * at.terms
    for k in range(at.targets):
        pending = where(work[at.accepted + k] == 0.0, work[at.state + USABLE], pending)
    work[at.size] = where(work[at.state + COMPENSATING] == 0.0, pending, 0.0)
    for lane in range(min(LANES, record.job.count - first)):
        singles(record.pending)[first + lane] = doubles(work + at.size)[lane]
        fit = doubles(record.fits) + (first + lane) * (width + products)
        for i in range(width + products if doubles(work + at.size)[lane] else 0):
            fit[i] = doubles(work + (at.shift + 1 + i if i < width else at.coef + i - width))[lane]


@stage
def refine(record: Scatter, work: Vectors, first: int) -> None:
    """The groups that are pending take a step. The others stand still, and keep their verdict."""
    at, sums = record.job.at, work + (record.job.at.size + 1)
    pending, products = work[at.size] != 0.0, at.targets * at.terms
    add_runs(record, record.products, products, first, products, sums)
    for k in range(at.targets):
        settled = where(work[at.accepted + k] != 0.0, work[at.state + USABLE], 0.0)
        work[at.state + USABLE] = where(pending, work[at.state + USABLE], settled)
        for j in range(at.terms):
            at_rest = work[at.state + RIDGE] * work[at.coef + k * at.terms + j] if j else splat(0.0)
            work[at.gram + (at.terms + k) * at.gram_step + j] = where(pending, sums[k * at.terms + j], at_rest)
    solve(record.job, work, 1)


@stage
def solve_groups(record: Scatter, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive groups. When `refining`, it comes back to those that were pending."""
    job = record.job
    for first in range(task * job.task_size, min((task + 1) * job.task_size, job.count), LANES):
        if record.refining:
            for lane in range(LANES):
                doubles(work + (job.at.size + record.size))[lane] = singles(record.pending)[
                    min(first + lane, job.count - 1)
                ]
            if not any_lane(work[job.at.size + record.size] != 0.0):
                continue
        solve_sums(record, work, first)
        if record.refining:
            work[job.at.size] = work[job.at.size + record.size]
            refine(record, work, first)
        else:
            keep_pending(record, work, first)
        store(job, work, first)
