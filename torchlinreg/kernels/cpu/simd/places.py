"""Find a problem's data, and clear the work space for it."""

from .job import Job
from .stage import stage
from .vector import LANES, Vectors, doubles, integers, splat


@stage
def clear(start: Vectors, count: int) -> None:
    for i in range(count):
        start[i] = splat(-0.0)  # with +0.0 LLVM calls memset, which is slow to start


@stage
def locate(job: Job, work: Vectors, first: int, spacing: int) -> None:
    """Point each lane at problem first + lane * spacing. Lanes past the end repeat the last."""
    bases, index, start, last = integers(work + job.at.bases), job.index, job.start, job.count - 1
    axes, axis_count = integers(job.axes), job.axis_count
    addresses = job.x.address, job.y.address, job.weights.address, job.ridges.address
    steps = job.x.batch_step, job.y.batch_step, job.weights.batch_step, job.ridges.batch_step
    if not index and not axis_count:  # the same as below, but it vectorises
        for operand in range(4):
            for lane in range(LANES):
                position = start + min(first + lane * spacing, last)
                bases[operand * LANES + lane] = addresses[operand] + position * steps[operand]
        return
    for lane in range(LANES):
        position = min(first + lane * spacing, last)
        rest = integers(index)[position] if index else start + position
        for operand in range(4):
            bases[operand * LANES + lane] = addresses[operand]
        for axis in range(axis_count):
            rest, i = divmod(rest, axes[5 * axis])
            for operand in range(4):
                bases[operand * LANES + lane] += i * axes[5 * axis + 1 + operand]
        for operand in range(4):
            bases[operand * LANES + lane] += rest * steps[operand]


@stage
def ridge_of(job: Job, work: Vectors) -> float:
    """That of the problem in the first lane."""
    return doubles(integers(work + job.at.bases)[3 * LANES])[0] if job.ridges.address else job.ridge
