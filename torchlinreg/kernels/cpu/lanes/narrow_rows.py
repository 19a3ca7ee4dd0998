"""The stages of `rows` for one shape, from memory to memory with no tile in between."""

from functools import cache
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..simd.job import layout
from ..simd.stage import stage, variant_name
from ..simd.strided import STEP, Reader, Source, item_size, write_rows
from ..simd.tracing import Cursor, Value, code_of, interpreted
from ..simd.vector import I64, LANES, Vectors, align_spills, integers, lowered
from . import rows as generic
from .rows import Rows, RowsRecord


@cache
def narrow_rows_for(sources: tuple[Source, ...], targets: int, vectors: int, kinds: tuple[int | None, ...]) -> Any:
    """`kinds` are those of dx, dy and dw, and None where one is not wanted."""
    record = RowsRecord(vectors=vectors, dx=kinds[0] is not None, dw=kinds[2] is not None, dw_kind=kinds[2] or 0)
    record.job.at = at = layout(sources[0].columns, targets, 8)
    record.job.weights.address = sources[-1].operand == "weights"
    record.allot()
    first_column = dict(weights=0, x=1, y=at.terms)
    results = (at.tile + at.tile_step, at.features), (at.tile + at.terms * at.tile_step, targets), (record.at_dw, 1)

    def emit(b: Any, job: Any, work: Any, bases: Any, span: Any, addresses: Any) -> None:
        align_spills(b)
        row, rows, earlier = cgutils.unpack_tuple(b, span)
        readers = [Reader(b, job, bases, source, row, down_rows=True) for source in sources]
        with cgutils.for_range_slice(b, I64(0), rows, I64(STEP)) as (start, _):
            cursor = Cursor(b, work, {})
            for reader in readers:
                for n in range(STEP):
                    reader.prefetch(b.add(start, I64(n)))
                for (n, c), value in reader.read(start):
                    cursor[at.tile + (first_column[reader.source.operand] + c) * at.tile_step + n] = Value(b, value)
            interpreted(generic, b)["differentiate_tile"](record, cursor, STEP)
            for kind, address, (place, width) in zip(kinds, cgutils.unpack_tuple(b, addresses), results, strict=True):
                if kind is None:
                    continue
                for n in range(STEP):
                    before = b.add(b.add(earlier, row), b.mul(b.add(start, I64(n)), I64(LANES)))
                    here = b.add(address, b.mul(before, I64(width * item_size(kind))))
                    write_rows(b, here, kind, [code_of(cursor[place + c * at.tile_step + n]) for c in range(width)])

    @intrinsic
    def run_rows(_: Any, job: Any, work: Any, bases: Any, span: Any, addresses: Any) -> Any:
        return lowered(types.void(job, work, bases, span, addresses), emit)

    def narrow_rows(record: Rows, work: Vectors, problem: int, row: int, rows: int) -> None:
        """Map `rows` rows in each lane, a multiple of STEP. The work space must have tiles of 8 rows."""
        job = record.job
        span, addresses = (row, rows, problem * job.rows), (record.dx, record.dy, record.dw)
        run_rows(job, work, integers(work + job.at.bases), span, addresses)

    return stage(narrow_rows, variant_name(sources, targets, vectors, kinds))
