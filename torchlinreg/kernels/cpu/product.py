"""The kernel of `Backend.matmul`. A vector holds consecutive columns of one row of `right`.

With many rows in `left`, the arithmetic takes the time: `right` is copied in blocks that stay in the
cache. With few, reading `right` does: it is then multiplied as it arrives from memory.
"""

import ctypes
from functools import cache
from typing import Annotated, Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .simd import loads
from .simd.gather import prefetch
from .simd.job import VECTOR_BYTES, OperandRecord, integer_fields, record_type
from .simd.matmul import multiply
from .simd.places import clear
from .simd.stage import call_at, stage, variant_name
from .simd.vector import BLOCK, I64, LANES, Doubles, Vectors, address_of, broadcast, doubles, lowered, splat

# The sums of so many rows of `left` with two vectors of `right` fill the registers.
STREAMED_HEIGHT = BLOCK * BLOCK // 2
_FUSE = ("contract",)


class ProductRecord(ctypes.Structure):
    """A task is a block of the result, `height` rows by `width` vectors. It takes `depth` rows of `right` at a time.

    The steps of `left` count numbers. `shift`, `present` and `out` are the addresses of contiguous
    float64 arrays. `stream` is a stage from `stream_for`, for `stream_height` rows. Absent ones are 0.
    """

    _fields_ = [
        ("right", OperandRecord),
        *integer_fields("left batch_step row_step inner_step rows inner columns height width depth"),
        *integer_fields("row_blocks column_blocks shift present out stream stream_height"),
    ]


Product = Annotated[Any, record_type(ProductRecord)]


@cache
def stream_for(dtype: torch.dtype, height: int) -> Any:
    def emit(b: Any, arguments: Any) -> None:
        left, left_step, present, depth, address, row_step, shift, sums, step = cgutils.unpack_tuple(b, arguments)
        places = {(i, v): b.gep(sums, [b.add(b.mul(step, I64(i)), I64(v))]) for i in range(height) for v in range(2)}
        totals = {cell: cgutils.alloca_once_value(b, b.load(place)) for cell, place in places.items()}
        ahead = b.mul(depth, row_step)
        with cgutils.for_range(b, depth) as loop:
            is_present = b.fcmp_unordered("!=", b.load(b.gep(present, [loop.index])), ir.DoubleType()(0.0))
            with b.if_then(is_present, likely=True):
                start, values = b.add(address, b.mul(loop.index, row_step)), []
                for v, offset in enumerate((0, LANES * dtype.itemsize)):
                    place = b.add(start, I64(offset))
                    if offset % 64 == 0:
                        loads.prefetch(b, b.add(place, ahead))
                    values.append(b.fsub(loads.read_adjacent(b, dtype, place), b.load(b.gep(shift, [I64(v)]))))
                for i in range(height):
                    factor = broadcast(b, b.load(b.gep(left, [b.add(b.mul(loop.index, left_step), I64(i))])))
                    for v, value in enumerate(values):
                        product = b.fmul(factor, value, flags=_FUSE)
                        b.store(b.fadd(b.load(totals[i, v]), product, flags=_FUSE), totals[i, v])
        for cell, place in places.items():
            b.store(b.load(totals[cell]), place)

    @intrinsic
    def block(_: Any, arguments: Any) -> Any:
        return lowered(types.void(arguments), emit)

    def stream(
        left: Doubles, left_step: int, present: Doubles, depth: int, address: int, row_step: int,
        shift: Vectors, sums: Vectors, step: int,
    ) -> None:  # fmt: skip
        """sums[i, v] += left[n, i] * (right[n, v] - shift[v]) for two vectors v. It prefetches the next rows."""
        block((left, left_step, present, depth, address, row_step, shift, sums, step))

    return stage(stream, variant_name(dtype, height))


@stage
def copy_block(job: Product, address: int, depth: int, columns: int, block: Vectors, step: int) -> None:
    """`depth` rows of `right` from this address on, in float64 and padded with zeros to whole vectors."""
    right = job.right
    for c in range(columns if right.row_step == right.item else 0):  # ask for the next block's part of each
        for offset in range(depth * right.item, 2 * depth * right.item, 64):
            prefetch(address + c * right.column_step + offset)
    for n in range(depth):
        block[n * step + (columns - 1) // LANES] = splat(0.0)
    steps = right.row_step, right.column_step
    call_at(right.read, (address, steps[0], steps[1], address_of(block), step * VECTOR_BYTES, depth, columns))


@stage
def multiply_block(job: Product, work: Vectors, task: int, fresh: bool) -> None:
    place, column_block = divmod(task, job.column_blocks)
    problem, row_block = divmod(place, job.row_blocks)
    row, first, right, step = row_block * job.height, column_block * job.width * LANES, job.right, job.width | 1
    height, columns = min(job.height, job.rows - row), min(job.width * LANES, job.columns - first)
    width, shift, sums, block = (columns + LANES - 1) // LANES, work, work + step, work + (1 + job.height) * step
    streamed = columns // (2 * LANES) * 2 if job.stream else 0  # vectors; the others are copied
    rest = width - streamed
    clear(work, (1 + job.height) * step)
    for c in range(columns if job.shift else 0):
        doubles(shift)[c] = doubles(job.shift)[problem * job.columns + first + c]
    for start in range(0, job.inner, job.depth):
        depth, present = min(job.depth, job.inner - start), doubles(job.present) + (problem * job.inner + start)
        left = doubles(job.left) + (problem * job.batch_step + row * job.row_step + start * job.inner_step)
        address = right.address + problem * right.batch_step + start * right.row_step + first * right.column_step
        for v in range(0, streamed, 2):
            here = address + v * LANES * right.column_step
            for i in range(0, height, job.stream_height):
                own = sums + (i * step + v)
                call_at(
                    job.stream, (left + i, job.inner_step, present, depth, here, right.row_step, shift + v, own, step)
                )
        if rest == 0:
            continue
        copy_block(job, address + streamed * LANES * right.column_step, depth, columns - streamed * LANES, block, step)
        for n in range(depth if job.shift or job.present else 0):
            is_present = not job.present or present[n] != 0.0
            for v in range(rest):
                block[n * step + v] = block[n * step + v] - shift[streamed + v] if is_present else splat(0.0)
        multiply(left, job.row_step, job.inner_step, block, step, sums + streamed, step, height, depth, rest, 1.0, True)
    for i in range(height):
        out, line = doubles(job.out) + ((problem * job.rows + row + i) * job.columns + first), doubles(sums + i * step)
        for c in range(columns):
            out[c] = line[c]
