"""The kernel of `Backend.matmul`. A vector holds consecutive columns of one row of `right`."""

import ctypes
from typing import Annotated, Any

from ..simd.gather import prefetch
from ..simd.job import VECTOR_BYTES, OperandRecord, integer_fields, record_type
from ..simd.matmul import WIDTH, multiply
from ..simd.stage import call_at, stage
from ..simd.vector import LANES, Vectors, address_of, doubles, splat

# A task is a block of the result, of so many rows and vectors. Its step is odd, to spread it over the cache.
BLOCK_ROWS, BLOCK_VECTORS = 256, 2 * WIDTH
STEP = BLOCK_VECTORS + 1
# So many rows of `right` are copied at a time, which keeps them in the cache and bounds the rounding of long sums.
DEPTH = 64


class ProductRecord(ctypes.Structure):
    """`left` is (count, rows, inner), with steps that count numbers.

    `out` is contiguous, (count, rows, columns). Its numbers have `item` bytes, and the stage `write` copies them there.
    """

    _fields_ = [
        ("right", OperandRecord),
        *integer_fields("left batch_step row_step inner_step rows inner columns row_blocks column_blocks"),
        *integer_fields("out item write"),
    ]


Product = Annotated[Any, record_type(ProductRecord)]


@stage
def copy_rows(job: Product, problem: int, row: int, rows: int, first: int, columns: int, out: Vectors) -> None:
    """A part of `right`, padded with zeros to whole vectors."""
    right = job.right
    address = right.address + problem * right.batch_step + row * right.row_step + first * right.column_step
    for c in range(columns if right.row_step == right.item else 0):  # ask for the next rows of each column
        for offset in range(rows * right.item, 2 * rows * right.item, 64):
            prefetch(address + c * right.column_step + offset)
    for n in range(rows):
        out[n * STEP + (columns - 1) // LANES] = splat(0.0)
    call_at(
        right.read, (address, right.row_step, right.column_step, address_of(out), STEP * VECTOR_BYTES, rows, columns)
    )


@stage
def multiply_block(job: Product, work: Vectors, task: int, fresh: bool) -> None:
    place, column_block = divmod(task, job.column_blocks)
    problem, row_block = divmod(place, job.row_blocks)
    row, first = row_block * BLOCK_ROWS, column_block * BLOCK_VECTORS * LANES
    height, columns = min(BLOCK_ROWS, job.rows - row), min(BLOCK_VECTORS * LANES, job.columns - first)
    width, right, sums = (columns + LANES - 1) // LANES, work, work + DEPTH * STEP
    for start in range(0, job.inner, DEPTH):
        depth = min(DEPTH, job.inner - start)
        copy_rows(job, problem, start, depth, first, columns, right)
        left = doubles(job.left) + (problem * job.batch_step + row * job.row_step + start * job.inner_step)
        multiply(left, job.row_step, job.inner_step, right, STEP, sums, STEP, height, depth, width, 1.0, start > 0)
    out = job.out + ((problem * job.rows + row) * job.columns + first) * job.item
    call_at(job.write, (address_of(sums), STEP * VECTOR_BYTES, 8, out, job.columns * job.item, height, columns))
