"""LLVM code that reads and writes rows whose strides are known when it is generated."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from . import loads
from .job import DOUBLE, INTEGER, SINGLE, JobRecord, OperandRecord
from .vector import I64, LANES, shuffle

STEP = 4  # rows read at a time in each lane
# The rows of all lanes are shuffled as one piece if that fits into this many registers.
MAX_PIECE = 4

Cell = tuple[int, int]  # (row, column)


class Source(NamedTuple):
    """One of X, y and weights. A step, in elements, is None if it is large and read from the job."""

    operand: str  # its field in the job
    dtype: torch.dtype
    columns: int
    row_step: int | None
    column_step: int | None


class Reader:
    """Reads one source from `row` on.

    With `down_rows` the lanes take consecutive rows of one problem, so a lane's n-th row is row
    `n * LANES + lane`. Otherwise each lane has its own problem.
    """

    def __init__(self, builder: Any, job: Any, bases: Any, source: Source, row: Any, down_rows: bool) -> None:
        self.b, self.source, self.down_rows, self.item = builder, source, down_rows, source.dtype.itemsize
        record = builder.add(builder.ptrtoint(job, I64), I64(getattr(JobRecord, source.operand).offset))
        self.row_step, self.column_step, self.ahead = (
            builder.load(builder.inttoptr(builder.add(record, I64(field.offset)), I64.as_pointer()))
            for field in (OperandRecord.row_step, OperandRecord.column_step, OperandRecord.ahead)
        )
        if source.row_step is not None:
            self.row_step = I64(source.row_step * self.item)
        bases = builder.gep(bases, [I64(LANES * ("x", "y", "weights").index(source.operand))])
        self.lanes = loads.lane_addresses(builder, bases, row, I64(0), None, self.row_step)
        if down_rows:
            self.lanes = [builder.add(self.lanes[0], builder.mul(I64(lane), self.row_step)) for lane in range(LANES)]

    def read(self, start: Any) -> Iterator[tuple[Cell, Any]]:
        """The cells of each lane's rows start..start + STEP."""
        b, source = self.b, self.source
        rows_known = source.row_step is not None and not self.down_rows
        # Cells at known distances from each other form a group, which is read in runs.
        groups: dict[Cell, dict[Cell, int]] = {}
        for n in range(STEP):
            for c in range(source.columns):
                offset = n * rows_known * (source.row_step or 0) + c * (source.column_step or 0)
                groups.setdefault((n * (not rows_known), c * (source.column_step is None)), {})[n, c] = offset
        for (n, c), offsets in groups.items():
            rows = b.mul(b.add(start, I64(n)), I64(LANES if self.down_rows else 1))
            distance = b.add(b.mul(rows, self.row_step), b.mul(I64(c), self.column_step))
            yield from zip(offsets, self._read_group(distance, list(offsets.values())), strict=True)

    def prefetch(self, n: Any, share: slice = slice(None)) -> None:
        """Ask for as much later data as one row in every lane amounts to, in the order of memory."""
        b, source = self.b, self.source
        address = b.add(b.add(self.lanes[0], self.ahead), b.mul(n, b.mul(self.row_step, I64(LANES))))
        if source.row_step is None:
            lines = [b.mul(I64(lane), self.row_step) for lane in range(LANES)]
        elif source.column_step is None:
            column_step = b.mul(self.column_step, I64(1 if self.down_rows else LANES))
            lines = [b.mul(I64(c), column_step) for c in range(source.columns)]
        else:
            lines = [I64(line) for line in range(0, LANES * source.row_step * self.item, 64)]
        for line in lines[share] if source.columns else ():
            loads.prefetch(b, b.add(address, line), level=1)

    def _read_group(self, distance: Any, offsets: list[int]) -> Iterator[Any]:
        b, dtype, step, span = self.b, self.source.dtype, self.source.row_step, max(offsets) + 1
        if self.down_rows and step is not None and step * self.item <= 8 * MAX_PIECE:
            piece = loads.load(b, dtype, (LANES - 1) * step + span, b.add(self.lanes[0], distance))
            for offset in offsets:
                yield loads.widen(b, dtype, shuffle(b, piece, piece, [offset + lane * step for lane in range(LANES)]))
            return
        found: dict[int, Any] = {}
        for offset in offsets:
            if offset not in found:
                length = min(LANES, 1 << span.bit_length() - 1, 1 << (span - offset - 1).bit_length())
                first = min(offset, span - length)  # never past the group's last element
                addresses = [b.add(lane, b.add(distance, I64(first * self.item))) for lane in self.lanes]
                found |= enumerate(loads.read_runs(b, dtype, addresses, length), first)
            yield found[offset]


def item_size(kind: int) -> int:
    return 4 if kind == SINGLE else 8


def write_rows(builder: Any, address: Any, kind: int, columns: list[Any]) -> None:
    """Store LANES consecutive rows, one from each lane, as one of `output`'s kinds."""
    item, element = item_size(kind), {SINGLE: ir.FloatType(), DOUBLE: ir.DoubleType(), INTEGER: I64}[kind]

    def store(value: Any, elements: Iterable[int], offset: int) -> None:
        value = shuffle(builder, value, value, list(elements))
        builder.store(
            value, builder.inttoptr(builder.add(address, I64(offset * item)), value.type.as_pointer()), align=1
        )

    def narrowed(values: list[Any]) -> list[Any]:
        convert = builder.fptosi if kind == INTEGER else builder.fptrunc
        return [convert(value, ir.VectorType(element, LANES)) for value in values]

    width = len(columns)
    if width * item <= 8 * MAX_PIECE:
        pieces = narrowed(columns + columns[:1] * ((1 << (width - 1).bit_length()) - width))
        while len(pieces) > 1:
            both = list(range(2 * pieces[0].type.count))
            pieces = [shuffle(builder, a, b, both) for a, b in zip(pieces[::2], pieces[1::2], strict=True)]
        store(pieces[0], (c * LANES + lane for lane in range(LANES) for c in range(width)), 0)
        return
    for first in range(0, width, LANES):
        some = columns[first : first + LANES]
        for lane, row in enumerate(narrowed(loads.transposed(builder, some + some[:1] * (LANES - len(some))))):
            store(row, range(len(some)), lane * width + first)
