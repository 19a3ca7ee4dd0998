"""The kernels for cross-validating many targets: a target in each lane, and a strip of WIDTH vectors a task.

Both multiply a matrix, laid out in bands of HEIGHT rows, with the strip, a band at a time in registers.
"""

import ctypes
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .gather import prefetch
from .job import integer_fields, record_type
from .places import clear
from .simd import I64, LANES, VECTOR, Doubles, Vectors, address_of, broadcast, doubles, lowered, splat
from .stage import stage

# HEIGHT * WIDTH sums and WIDTH + 1 operands fill the 32 or 16 registers.
HEIGHT, WIDTH = (8, 3) if LANES == 8 else (4, 3)
# So many rows are worked on at a time, which keeps them in the cache and bounds the rounding of long sums.
PANEL = 64
AHEAD = 64  # lines
_FUSE = ("contract",)


class StripRecord(ctypes.Structure):
    """All arrays are contiguous, and `padded` is `rows` in whole bands.

    left (count, padded / HEIGHT, inner, HEIGHT), right (count, inner, targets), and for `sum_errors`
    y (count, rows, targets), filters (count, bases, inner), gains (count, ridges, padded) and, unless
    each ridge has a filter of its own, mix (count, ridges, bases).
    """

    _fields_ = integer_fields("strips rows padded inner targets ridges bases left right out y filters gains mix")


Strips = Annotated[Any, record_type(StripRecord)]


def _emit_band(builder: Any, left: Any, right: Any, inner: Any, out: Any) -> None:
    cells = [(n, k) for n in range(HEIGHT) for k in range(WIDTH)]
    sums = {cell: cgutils.alloca_once_value(builder, ir.Constant(VECTOR, [0.0] * LANES)) for cell in cells}
    with cgutils.for_range(builder, inner) as loop:
        column, line = (builder.gep(p, [builder.mul(loop.index, I64(n))]) for p, n in ((left, HEIGHT), (right, WIDTH)))
        factors = [builder.load(builder.gep(line, [I64(k)])) for k in range(WIDTH)]
        for n, k in cells:
            if k == 0:
                value = broadcast(builder, builder.load(builder.gep(column, [I64(n)])))
            product = builder.fmul(value, factors[k], flags=_FUSE)
            builder.store(builder.fadd(builder.load(sums[n, k]), product, flags=_FUSE), sums[n, k])
    for n, k in cells:
        place = builder.gep(out, [I64(n * WIDTH + k)])
        builder.store(builder.fadd(builder.load(place), builder.load(sums[n, k])), place)


@intrinsic
def _add_band(_: Any, left: Any, right: Any, inner: Any, out: Any) -> Any:
    """out (HEIGHT, WIDTH) += left (inner, HEIGHT)^T right (inner, WIDTH)."""
    return lowered(types.void(left, right, types.int64, out), _emit_band)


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
def multiply(job: Strips, work: Vectors, task: int, fresh: bool) -> None:
    """out (count, rows, targets) = left @ right."""
    problem, first, inner = task // job.strips, task % job.strips * WIDTH * LANES, job.inner
    left, out = doubles(job.left) + problem * job.padded * inner, work + PANEL * WIDTH
    clear(out, job.padded * WIDTH)
    for start in range(0, inner, PANEL):
        length = min(PANEL, inner - start)
        load_strip(job, job.right, problem * inner + start, first, length, work)
        for row in range(0, job.padded, HEIGHT):
            _add_band(left + (row * inner + start * HEIGHT), work, length, out + row * WIDTH)
    store_strip(job, out, problem * job.rows, first, job.rows)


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
    """out (count, ridges, targets) = `portable.held_out.held_out_errors`, with `left` as its scores."""
    problem, first, inner = task // job.strips, task % job.strips * WIDTH * LANES, job.inner
    coef, filtered, y = work, work + inner * WIDTH, work + 2 * inner * WIDTH
    size = PANEL * WIDTH
    mixed, fitted, totals = y + size, y + 2 * size, y + (2 + job.bases) * size
    load_strip(job, job.right, problem * inner, first, inner, coef)
    clear(totals, job.ridges * WIDTH)
    for start in range(0, job.rows, PANEL):
        height, scores = min(PANEL, job.rows - start), doubles(job.left) + (problem * job.padded + start) * inner
        gains = doubles(job.gains) + (problem * job.ridges * job.padded + start)
        load_strip(job, job.y, problem * job.rows + start, first, height, y)
        clear(fitted, job.bases * size)
        for basis in range(job.bases):
            filters = doubles(job.filters) + (problem * job.bases + basis) * inner
            for j in range(inner):
                factor = filters[j]
                for k in range(WIDTH):
                    filtered[j * WIDTH + k] = coef[j * WIDTH + k] * factor
            for row in range(0, height, HEIGHT):
                _add_band(scores + row * inner, filtered, inner, fitted + (basis * size + row * WIDTH))
        for ridge in range(job.ridges):
            own = fitted + ridge * size
            if job.mix:
                own = mixed
                blend(doubles(job.mix) + (problem * job.ridges + ridge) * job.bases, job.bases, fitted, mixed)
            add_squares(gains + ridge * job.padded, height, y, own, totals + ridge * WIDTH)
    store_strip(job, totals, problem * job.ridges, first, job.ridges)
