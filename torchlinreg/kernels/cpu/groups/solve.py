"""Solve the normal equations of each group from the sums of `scatter`, with a group in each lane."""

from ..lanes.cholesky import factor, load_ridges, solve, store
from ..simd.job import COMPENSATING, RANK, RIDGE, ROWS, USABLE
from ..simd.places import clear, locate
from ..simd.stage import stage
from ..simd.vector import LANES, Vectors, any_lane, doubles, singles, splat, where
from .scatter import Scatter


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
    work[at.state + USABLE] = where(sums[0] > float(record.max_rows), 0.0, work[at.state + USABLE])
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
