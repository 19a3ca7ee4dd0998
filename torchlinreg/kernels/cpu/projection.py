"""The kernel for one design and very many targets: a matrix times y, one target in each lane.

`estimates` holds a `Projector`'s matrices (count, D + 2, N) and `sums` the weights (count, N).
`states` holds (count, 3) integers: the anchor row, the rank and the count of rows. The work space
is a strip of `columns` vectors of targets; `job.x` is y with a step of LANES targets.
"""

import math

from ...solution import UNSETTLED
from .job import UNSETTLED_COUNT, Job, LayoutRecord
from .output import INTEGER, write
from .products import block_products
from .simd import BLOCK, LANES, Doubles, Vectors, any_lane, doubles, fetch_add, integers, splat, to_single, where
from .stage import call_at, stage
from .tile import clear, locate

add_products = stage(block_products, "_shared", a=Doubles)


def strip_layout(features: int, targets: int, vectors: int, tile_rows: int) -> LayoutRecord:
    at = LayoutRecord(features, targets, features + 2, vectors, tile_rows, tile_rows | 1)
    at.coef = at.shift + vectors
    at.scratch = at.coef + at.terms * vectors
    at.bases = at.scratch + at.terms + 4
    at.tables = at.bases + 4
    at.tile = at.tables + tile_rows // LANES
    at.size = at.tile + vectors * at.tile_step
    return at


@stage
def store_strip(job: Job, work: Vectors, design: int, first: int) -> None:
    at = job.at
    features, out, facts = at.features, work + at.scratch, integers(job.states) + 3 * design
    for v in range(at.columns):
        probe = splat(0.0)
        for j in range(at.terms):
            out[j] = work[at.coef + j * at.columns + v]
            probe += out[j] * 0.0
        anchor, finite = work[at.shift + v], probe == 0.0
        if any_lane(probe != 0.0):
            fetch_add(integers(job) + UNSETTLED_COUNT, 1)
            for j in range(at.terms):
                out[j] = where(finite, out[j], math.nan)
        rest = out + features  # the offset and the intercept, both less the anchor
        level = to_single(anchor + rest[0]) if job.single else anchor + rest[0]
        rest[1], rest[2], rest[3] = anchor + rest[1], level, (anchor - level) + rest[0]
        rest[4], rest[5] = (where(finite, float(facts[1]), float(UNSETTLED if facts[2] else 0)), splat(float(facts[2])))
        place = design * at.targets + first + v * LANES
        write(job.out_coef, job.single, place * features, features, LANES, out, features)
        write(job.out_intercept, job.single, place, 1, LANES, rest + 1, 1)
        write(job.out_level, job.single, 2 * place, 2, LANES, rest + 2, 2)
        write(job.out_counts, INTEGER, 2 * place, 2, LANES, rest + 4, 2)


@stage
def project(job: Job, work: Vectors, task: int, fresh: bool) -> None:
    """A task is one strip of one design. The last strip overlaps the one before it."""
    at, y = job.at, job.x
    tile, step, shift, sums = work + at.tile, at.tile_step, work + at.shift, work + at.coef
    bases, count_up, width, total = (integers(work + at.bases), integers(work + at.tables), at.columns, job.rows)
    for n in range(at.tile_rows):
        count_up[n] = n
    design, strip = divmod(task, job.segments)
    first = min(strip * width * LANES, at.targets - width * LANES)
    locate(job, work, design, 0)
    for lane in range(LANES):
        bases[lane] += (first + lane) * job.y.column_step
    clear(shift, width * (1 + at.terms))
    if job.intercept:
        anchor = integers(job.states)[3 * design]
        call_at(y.gather, (y, bases, anchor, 0, anchor, 1, width, 0, shift, 1, count_up, count_up))
    matrix, weights = (doubles(job.estimates) + design * at.terms * total, doubles(job.sums) + design * total)
    for row in range(0, total, at.tile_rows):
        rows = min(at.tile_rows, total - row)
        ahead = rows * y.row_step if row + rows < total else width * y.column_step - row * y.row_step
        call_at(y.gather, (y, bases, row, 0, row, rows, width, ahead, tile, step, count_up, count_up))
        for block in range(0, width, BLOCK):
            columns = tile + block * step
            for n in range(rows):
                for v in range(BLOCK):
                    columns[v * step + n] = (
                        columns[v * step + n] - shift[block + v] if weights[row + n] != 0.0 else splat(0.0)
                    )
            for j in range(0, at.terms, BLOCK):
                height, out = min(BLOCK, at.terms - j), sums + (j * width + block)
                add_products(matrix + (j * total + row), total, height, columns, step, False, rows, out, width, 1.0)
    store_strip(job, work, design, first)
