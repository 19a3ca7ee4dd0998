"""Hand a tile of rows to a stage that is made for their dtype, without a copy where each row is contiguous."""

import ctypes
from typing import Annotated, Any

from ..simd.job import VECTOR_BYTES, integer_fields, record_type
from ..simd.stage import call_at, stage
from ..simd.vector import LANES, Vectors, address_of, doubles, integers
from .record import DenseRecord
from .rows import load_columns, load_tile, load_weights

# The stages read so many rows side by side.
BLOCK_ROWS = 4


class LongRowsRecord(ctypes.Structure):
    """For the kernels of `residuals` and `rough`. X is read `in_place`, or else from the tile."""

    _anonymous_ = ("dense",)
    _fields_ = [
        ("dense", DenseRecord),
        *integer_fields("visit in_place at_present"),
        *integer_fields("at_shift at_fit at_sums"),  # the work space of `residuals`
        # For `rough`: the problem and the rows of its sketch that are in hand, and three addresses.
        *integer_fields("problem sketch_rows first depth panel_step sketch out_sums out_gram"),
    ]


LongRows = Annotated[Any, record_type(LongRowsRecord)]


@stage
def visit_tile(record: LongRows, work: Vectors, row: int, rows: int) -> None:
    """Call `visit(record, work, address of the row, step to the next, row, count of the rows that have a weight)`.

    The positions of those are listed at `at_present`, and then a block of repeats. Their weights and targets are in
    the work space.
    """
    dense, job, tile = record.dense, record.dense.job, work + record.dense.at_tile
    bases, present = integers(work + job.at.bases), integers(work + record.at_present)
    if record.in_place:
        load_weights(dense, work, row, rows, work + dense.at_weights)
        load_columns(job.y, bases[LANES], row, rows, 0, dense.targets, tile, dense.step, dense.y_at)
        base, row_step = bases[0] + row * job.x.row_step, job.x.row_step
    else:
        load_tile(dense, work, row, rows, 0, dense.targets, doubles(work + dense.at_scratch))
        base, row_step = address_of(tile), dense.step * VECTOR_BYTES
    count = 0
    for n in range(rows):
        present[count] = n
        count += doubles(work + dense.at_weights)[n] != 0.0
    for n in range(count, count + BLOCK_ROWS):
        present[n] = present[0]
    call_at(record.visit, (record, work, base, row_step, row, count))
