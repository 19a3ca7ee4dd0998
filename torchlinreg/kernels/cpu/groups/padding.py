"""The kernel that gathers the rows of some groups into a padded batch. A task is a run of the batch's rows."""

import ctypes
from typing import Annotated, Any

from ..simd.gather import prefetch
from ..simd.job import integer_fields, record_type
from ..simd.stage import call_at, stage
from ..simd.vector import Integers, Vectors, doubles, integers, singles

# Rows in random order are asked for this many ahead.
AHEAD = 16
# Longer rows are worth a call of `copy` each.
MAX_INLINE_COLUMNS = 4


class ColumnsRecord(ctypes.Structure):
    """An (N, columns) tensor with steps in bytes, and where it goes, as floats of `item` bytes.

    `copy` is `copying`'s stage, and `same` says that it converts nothing. Address 0 stands for ones.
    """

    _fields_ = integer_fields("address row_step column_step columns copy same out item")


class PaddingRecord(ctypes.Structure):
    """`order` and `edges` are those of `counting`. Group `members[i]` goes to the batch's rows from i * length on."""

    _fields_ = [
        *((name, ColumnsRecord) for name in ("x", "y", "weights")),
        *integer_fields("order edges members count length run"),
    ]


Columns = Annotated[Any, record_type(ColumnsRecord)]
Padding = Annotated[Any, record_type(PaddingRecord)]


@stage
def fill(source: Columns, first: int, rows: int, value: float) -> None:
    for i in range(first * source.columns, (first + rows) * source.columns):
        if source.item == 4:
            singles(source.out)[i] = value
        else:
            doubles(source.out)[i] = value


@stage
def is_consecutive(order: Integers, rows: int) -> bool:
    n = 1
    while n < rows and order[n] == order[0] + n:
        n += 1
    return n == rows


@stage
def take_rows(source: Columns, order: Integers, first: int, rows: int) -> None:
    """The batch's rows from `first` on get these."""
    address, row_step, column_step, columns = source.address, source.row_step, source.column_step, source.columns
    size = columns * source.item
    out = source.out + first * size
    if not address:
        fill(source, first, rows, 1.0)
    elif is_consecutive(order, rows):
        call_at(source.copy, (address + order[0] * row_step, row_step, column_step, out, size, rows, columns))
    elif not source.same or (columns > MAX_INLINE_COLUMNS and column_step == source.item):
        for n in range(rows):
            for line in range(0, min(size, 512), 64):
                prefetch(address + order[min(n + AHEAD, rows - 1)] * row_step + line)
            call_at(source.copy, (address + order[n] * row_step, 0, column_step, out + n * size, 0, 1, columns))
    else:
        for start in range(0, rows, 8 * AHEAD):
            for c in range(columns):
                for n in range(start, min(start + 8 * AHEAD, rows)):
                    here = address + order[n] * row_step + c * column_step
                    if source.item == 4:
                        singles(out)[n * columns + c] = singles(here)[0]
                    else:
                        doubles(out)[n * columns + c] = doubles(here)[0]


@stage
def pad_groups(job: Padding, unused: Vectors, task: int, fresh: bool) -> None:
    place, stop = task * job.run, min((task + 1) * job.run, job.count * job.length)
    while place < stop:
        member, row = divmod(place, job.length)
        edges, rows = integers(job.edges) + integers(job.members)[member], min(job.length - row, stop - place)
        real, order = max(0, min(rows, edges[1] - edges[0] - row)), integers(job.order) + (edges[0] + row)
        for operand in range(3):
            source = job.x if operand == 0 else job.y if operand == 1 else job.weights
            if not source.out:  # it is not wanted, or has no columns
                continue
            if real:
                take_rows(source, order, place, real)
            fill(source, place + real, rows - real, 0.0)
        place += rows
