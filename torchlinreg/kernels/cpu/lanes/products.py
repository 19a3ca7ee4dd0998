"""The register-blocked inner loop behind the moments and the Cholesky factor."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..simd.job import Job
from ..simd.loads import prefetch
from ..simd.stage import stage
from ..simd.vector import BLOCK, I64, LANES, VECTOR, Vectors, broadcast

# A panel of this many tile columns stays in a 1 MB cache while the other columns pass by.
PANEL = 20 * BLOCK
_FUSE = ("contract",)


def _emit_block(builder: Any, height: int, diagonal: bool, args: Any) -> None:
    a, a_step, b, b_step, length, out, out_step, sign = args

    def line(start: Any, step: Any, number: int) -> Any:
        return builder.gep(start, [builder.mul(step, I64(number))])

    pairs = [(i, j) for i in range(height) for j in range(i + 1 if diagonal else BLOCK)]
    for i in range(height):  # with many columns `out` is far away, and is needed once the loop ends
        for j in range(BLOCK):
            prefetch(builder, builder.ptrtoint(builder.gep(line(out, out_step, i), [I64(j)]), I64))
    zero = ir.Constant(VECTOR, [0.0] * LANES)
    sums = {pair: cgutils.alloca_once_value(builder, zero) for pair in pairs}
    a_lines = [line(a, a_step, i) for i in range(height)]
    b_lines = [line(b, b_step, j) for j in range(height if diagonal else BLOCK)]
    with cgutils.for_range(builder, length) as loop:
        right = [builder.load(builder.gep(start, [loop.index])) for start in b_lines]
        for i, j in pairs:
            if j == 0:
                left = right[i] if diagonal else builder.load(builder.gep(a_lines[i], [loop.index]))
            product = builder.fmul(left, right[j], flags=_FUSE)
            builder.store(builder.fadd(builder.load(sums[i, j]), product, flags=_FUSE), sums[i, j])
    for i, j in pairs:
        place, total = builder.gep(line(out, out_step, i), [I64(j)]), builder.load(sums[i, j])
        total = builder.fmul(total, broadcast(builder, sign), flags=_FUSE)
        builder.store(builder.fadd(builder.load(place), total, flags=_FUSE), place)


@intrinsic
def _block(_: Any, height: Any, diagonal: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        done = builder.append_basic_block()
        shape = builder.select(args[1], builder.neg(args[0]), args[0])
        values = cgutils.unpack_tuple(builder, args[2])
        switch = builder.switch(shape, done)
        for case in range(-BLOCK, BLOCK + 1):
            if case:
                block = builder.append_basic_block()
                switch.add_case(I64(case), block)
                builder.position_at_end(block)
                _emit_block(builder, abs(case), case < 0, values)
                builder.branch(done)
        builder.position_at_end(done)

    return types.void(types.int64, types.boolean, arguments), emit


@stage
def add_products(
    a: Vectors, a_step: int, height: int, b: Vectors, b_step: int, diagonal: bool, length: int,
    out: Vectors, out_step: int, sign: float,
) -> None:  # fmt: skip
    """out[i, j] += sign * dot(a[i, :length], b[j, :length]), for i < height <= BLOCK, j < BLOCK.

    With `diagonal`, `a` is `b` and only j <= i is computed.
    """
    _block(height, diagonal, (a, a_step, b, b_step, length, out, out_step, sign))


@stage
def add_gram(job: Job, work: Vectors, rows: int, first: int, stop: int, out: Vectors) -> None:
    """Add the products of the tile's columns first..stop with the terms, and their squares.

    Column i's square goes to out[i, min(i, gram_columns)]. If `first` is no multiple of
    BLOCK, only the products with the terms can be relied on.
    """
    tile, step = work + job.at.tile, job.at.tile_step
    out_step, width = job.at.gram_step, job.at.gram_columns
    for panel in range(0, width, PANEL):
        for i in range(first, stop, BLOCK):
            height, a, line = min(BLOCK, stop - i), tile + i * step, out + i * out_step
            for j in range(panel, min(panel + PANEL, width, i + 1), BLOCK):
                add_products(a, step, height, tile + j * step, step, i == j, rows, line + j, out_step, 1.0)
    for i in range(max(first, width), stop):
        a = tile + i * step
        add_products(a, step, 1, a, step, True, rows, out + (i * out_step + width), 0, 1.0)
