"""The kernels for cross-validating many targets: a target in each lane, and a strip of WIDTH vectors a task."""

import ctypes
from typing import Annotated, Any

from .simd.gather import prefetch
from .simd.job import integer_fields, record_type
from .simd.matmul import WIDTH, multiply
from .simd.places import clear
from .simd.stage import stage
from .simd.vector import LANES, Doubles, Vectors, address_of, doubles, splat

# So many rows are worked on at a time, which keeps them in the cache and bounds the rounding of long sums.
PANEL = 64
AHEAD = 64  # lines


class StripRecord(ctypes.Structure):
    """left (count, rows, inner) has these `steps`. The other arrays are contiguous:

    right (count, inner, targets), and for `sum_errors` y (count, rows, targets), filters (count, bases, inner),
    gains (count, ridges, rows) and, unless each ridge has a filter of its own, mix (count, ridges, bases).
    """

    _fields_ = integer_fields(
        "strips rows inner targets batch_step row_step inner_step bands band_rows ridges bases "
        "left right out y filters gains mix"
    )


Strips = Annotated[Any, record_type(StripRecord)]


@stage
def load_strip(job: Strips, address: int, line: int, first: int, height: int, out: Vectors) -> None:
    """`height` lines of an array (lines, targets), from target `first` on and padded with zeros."""
    count = job.targets - first
    for n in range(height):
        source, target = doubles(address) + ((line + n) * job.targets + first), doubles(out + n * WIDTH)
        for k in range(WIDTH):  # the lines lie too far apart for the processor to guess the next
            prefetch(address_of(source + (AHEAD * job.targets + k * LANES)))
        for k in range(WIDTH * LANES):
            target[k] = source[k] if k < count else 0.0


@stage
def store_strip(job: Strips, values: Vectors, line: int, first: int, height: int) -> None:
    for n in range(height):
        source, target = doubles(values + n * WIDTH), doubles(job.out) + ((line + n) * job.targets + first)
        for k in range(min(WIDTH * LANES, job.targets - first)):
            target[k] = source[k]


@stage
def multiply_strip(job: Strips, work: Vectors, task: int, fresh: bool) -> None:
    """out (count, rows, targets) = left @ right. A task is a strip of one band of the rows."""
    place, first, out = task // job.strips, task % job.strips * WIDTH * LANES, work + PANEL * WIDTH
    problem, row = place // job.bands, place % job.bands * job.band_rows
    left, height = (
        doubles(job.left) + (problem * job.batch_step + row * job.row_step),
        min(job.band_rows, job.rows - row),
    )
    for start in range(0, job.inner, PANEL):
        depth, lines = min(PANEL, job.inner - start), left + start * job.inner_step
        load_strip(job, job.right, problem * job.inner + start, first, depth, work)
        multiply(lines, job.row_step, job.inner_step, work, WIDTH, out, WIDTH, height, depth, WIDTH, 1.0, start > 0)
    store_strip(job, out, problem * job.rows + row, first, height)


@stage
def blend(mix: Doubles, bases: int, fitted: Vectors, out: Vectors) -> None:
    """A panel that is the sum of mix[i] times panel i of `fitted`."""
    for i in range(0, PANEL * WIDTH, 4):
        a = b = c = d = splat(0.0)
        for basis in range(bases):
            own, share = fitted + (basis * PANEL * WIDTH + i), mix[basis]
            a, b, c, d = a + own[0] * share, b + own[1] * share, c + own[2] * share, d + own[3] * share
        out[i], out[i + 1], out[i + 2], out[i + 3] = a, b, c, d


@stage
def add_squares(gains: Doubles, height: int, y: Vectors, fitted: Vectors, total: Vectors) -> None:
    for k in range(WIDTH):
        squares = splat(0.0)
        for n in range(height):
            residual = (y[n * WIDTH + k] - fitted[n * WIDTH + k]) * gains[n]
            squares += residual * residual
        total[k] += squares


@stage
def sum_errors(job: Strips, work: Vectors, task: int, fresh: bool) -> None:
    """out (count, ridges, targets) = `Backend.held_out_errors`, with `left` as its scores."""
    problem, first, inner = task // job.strips, task % job.strips * WIDTH * LANES, job.inner
    coef, filtered, y = work, work + inner * WIDTH, work + 2 * inner * WIDTH
    size = PANEL * WIDTH
    mixed, fitted, totals = y + size, y + 2 * size, y + (2 + job.bases) * size
    load_strip(job, job.right, problem * inner, first, inner, coef)
    clear(totals, job.ridges * WIDTH)
    for start in range(0, job.rows, PANEL):
        height, scores = (
            min(PANEL, job.rows - start),
            doubles(job.left) + (problem * job.batch_step + start * job.row_step),
        )
        gains = doubles(job.gains) + (problem * job.ridges * job.rows + start)
        load_strip(job, job.y, problem * job.rows + start, first, height, y)
        for basis in range(job.bases):
            filters = doubles(job.filters) + (problem * job.bases + basis) * inner
            for j in range(inner):
                factor = filters[j]
                for k in range(WIDTH):
                    filtered[j * WIDTH + k] = coef[j * WIDTH + k] * factor
            own = fitted + basis * size
            multiply(
                scores, job.row_step, job.inner_step, filtered, WIDTH, own, WIDTH, height, inner, WIDTH, 1.0, False
            )
        for ridge in range(job.ridges):
            own = fitted + ridge * size
            if job.mix:
                own = mixed
                blend(doubles(job.mix) + (problem * job.ridges + ridge) * job.bases, job.bases, fitted, mixed)
            add_squares(gains + ridge * job.rows, height, y, own, totals + ridge * WIDTH)
    store_strip(job, totals, problem * job.ridges, first, job.ridges)
