"""The kernel that reduces problems to their `Triangle`, one in each lane, by Householder QR.

It writes (count, D + 2, D + K) to `sums`: the factor, the origin and the drift; and (count, 3) to
`estimates`: the weight, the pair weight and the count of rows.
"""

from .job import ROWS, Job
from .output import DOUBLE, write
from .simd import LANES, Vectors, power_of_two, splat, sqrt, where
from .stage import stage
from .tile import clear, locate, next_tile, prepare

# Columns are scaled to about 1. What is left of one that others explain shrinks by eps with each
# reflection; below this its square would soon underflow, and it is dropped.
NEGLIGIBLE = 1e-200


@stage
def survey(job: Job, work: Vectors) -> None:
    """A first pass: the mean goes to `shift`, each column's size to `raw`, the weight to centred[0]."""
    at = job.at
    tile, shift, sizes, sums = work + at.tile, work + at.shift, work + at.raw, work + at.centred
    clear(shift, 3 * at.columns)
    work[at.state + ROWS] = splat(0.0)
    for row in range(0, job.rows, at.tile_rows):
        rows = next_tile(job, work, row, True)
        for c in range(at.columns):
            column, total, size = tile + c * at.tile_step, splat(0.0), sizes[c]
            for n in range(rows):
                total += column[n] * tile[n]
                power = power_of_two(column[n])
                size = where(power > size, power, size)
            sums[c] += total
            sizes[c] = size
    for c in range(at.columns):
        sizes[c] = where(sizes[c] > 0.0, sizes[c], 1.0)
        if job.intercept and c:
            shift[c] += where(sums[0] == 0.0, 0.0, sums[c] / sums[0])


@stage
def reflect(job: Job, work: Vectors, rows: int) -> None:
    """Fold the tile into R. R[j, c] is kept at gram[c, j]."""
    at = job.at
    gram, gram_step, tile, step = work + at.gram, at.gram_step, work + at.tile, at.tile_step
    columns = at.columns
    for j in range(0 if job.intercept else 1, at.terms):
        v, head, tail = tile + j * step, gram[j * gram_step + j], splat(0.0)
        for n in range(rows):
            tail += v[n] * v[n]
        idle, norm = tail < NEGLIGIBLE, sqrt(head * head + tail)
        diagonal = where(idle, head, where(head > 0.0, 0.0 - norm, norm))
        lead = head - diagonal  # the reflection is I + scale * [lead; v] [lead; v]^T
        scale = where(idle, 0.0, 1.0 / (diagonal * lead))
        gram[j * gram_step + j] = diagonal
        for c in range(j + 1, columns, 3):  # three columns at a time; past the end, a spare one
            a, b, d = (tile + c * step, tile + min(c + 1, columns) * step, tile + min(c + 2, columns) * step)
            top_a, top_b, top_d = (
                gram + (c * gram_step + j),
                gram + (min(c + 1, columns) * gram_step + j),
                gram + (min(c + 2, columns) * gram_step + j),
            )
            dot_a, dot_b, dot_d = splat(0.0), splat(0.0), splat(0.0)
            for n in range(rows):
                dot_a, dot_b, dot_d = dot_a + v[n] * a[n], dot_b + v[n] * b[n], dot_d + v[n] * d[n]
            dot_a = (dot_a + lead * top_a[0]) * scale
            dot_b = (dot_b + lead * top_b[0]) * scale
            dot_d = (dot_d + lead * top_d[0]) * scale
            top_a[0], top_b[0], top_d[0] = (top_a[0] + dot_a * lead, top_b[0] + dot_b * lead, top_d[0] + dot_d * lead)
            for n in range(rows):
                u = v[n]
                a[n], b[n], d[n] = a[n] + dot_a * u, b[n] + dot_b * u, d[n] + dot_d * u


@stage
def reduce_batch(job: Job, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive problems."""
    at = job.at
    gram, tile, sizes, out = work + at.gram, work + at.tile, work + at.raw, work + at.centred
    width = at.columns - 1
    size = (at.features + 2) * width
    if fresh:
        prepare(job, work)
    for first in range(task * job.task_size, min((task + 1) * job.task_size, job.count), LANES):
        locate(job, work, first, 1)
        survey(job, work)
        clear(gram, at.gram_rows * at.gram_step)
        weight, count, before, pairs = out[0], work[at.state + ROWS], splat(0.0), splat(0.0)
        share = where(weight == 0.0, 0.0, 1.0 / weight)
        for row in range(0, job.rows, at.tile_rows):
            rows = next_tile(job, work, row, False)
            for n in range(rows):
                pairs += tile[n] * tile[n] * before
                before += tile[n] * tile[n] * share
            for c in range(at.columns):
                column, scale = tile + c * at.tile_step, 1.0 / sizes[c]
                for n in range(rows):
                    column[n] *= scale
            reflect(job, work, rows)

        lanes, start = min(LANES, job.count - first), first * size
        for j in range(1, at.terms):
            for c in range(1, at.columns):
                out[c] = gram[c * at.gram_step + j] * sizes[c]
            write(job.sums, DOUBLE, start + (j - 1) * width, size, lanes, out + 1, width)
        write(job.sums, DOUBLE, start + size - 2 * width, size, lanes, work + (at.shift + 1), width)
        for c in range(1, at.columns):
            out[c] = where(gram[0] == 0.0, 0.0, gram[c * at.gram_step] / gram[0] * (sizes[c] / sizes[0]))
        write(job.sums, DOUBLE, start + size - width, size, lanes, out + 1, width)
        totals = work + at.scratch
        totals[0], totals[1], totals[2] = weight, 2.0 * pairs, count
        write(job.estimates, DOUBLE, first * 3, 3, lanes, totals, 3)
