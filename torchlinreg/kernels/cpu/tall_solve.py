"""The last of the kernels in `tall`, which problems with very many features do without."""

from .cholesky import factor, load_ridges, solve, store
from .job import HOPEFUL_COUNT, RANK, ROWS, Job
from .simd import LANES, Vectors, doubles, fetch_add, integers, splat, vectors
from .stage import stage
from .tall import estimate_of
from .tile import clear, locate


@stage
def solve_sums(job: Job, unused: Vectors, task: int, fresh: bool) -> None:
    """A task is LANES problems. Its work space in `states` is kept for the refinements."""
    at = job.at
    size = at.gram_rows * at.gram_step
    work, first = vectors(job.states) + task * at.tables, task * LANES
    lanes, start = min(LANES, job.count - first), at.terms * at.gram_step if job.refinement else 0
    locate(job, work, first, 1)
    clear(work + (at.gram + start), size - start)
    clear(work + (at.state + ROWS), 1)
    for lane in range(LANES):
        for c in range(at.columns):
            doubles(work + (at.shift + c))[lane] = estimate_of(job, first + min(lane, lanes - 1))[c]
    for lane in range(lanes):
        gram = doubles(work + at.gram) + lane
        for segment in range(job.segments):
            sums = doubles(job.sums) + ((first + lane) * job.segments + segment) * (size + 1)
            for i in range(start, size):
                gram[i * LANES] += sums[i]
            doubles(work + (at.state + ROWS))[lane] += sums[size]
    if not job.refinement:
        load_ridges(job, work)
        factor(job, work)
    if solve(job, work, job.refinement):
        fetch_add(integers(job) + HOPEFUL_COUNT, 1)
    work[at.state + RANK] = splat(float(at.features))
    store(job, work, first)
    for lane in range(lanes):
        estimate = estimate_of(job, first + lane)
        for c in range(at.columns):
            estimate[c] = doubles(work + (at.shift + c))[lane]
        for i in range(at.targets * at.terms):
            estimate[at.columns + i] = doubles(work + (at.coef + i))[lane]
