"""The stage that multiplies centred rows with one line of slopes, straight from the caller's memory."""

from functools import cache
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..simd import loads
from ..simd.copying import reader_for
from ..simd.gather import prefetch
from ..simd.stage import call_at, stage, variant_name
from ..simd.vector import (
    I64,
    LANES,
    VECTOR,
    Vectors,
    address_of,
    doubles,
    emit_lane_sum,
    integers,
    lowered,
    shuffle,
    splat,
    vector,
)
from .record import CENTRE, COEF, Evaluation, X

AHEAD = 512  # bytes
_FUSE = ("contract",)
_ZERO = ir.Constant(VECTOR, [0.0] * LANES)


@cache
def dots_for(dtype: torch.dtype, model: torch.dtype, packed: int, spacing: int) -> Any:
    """`packed` is the number of features if the rows start only `spacing` numbers apart, and else 0."""

    def emit_rows(b: Any, rows: list[Any], coef: Any, centre: Any, features: Any) -> list[Any]:
        """For each address in `rows`, a vector whose lanes add up to its product."""
        sums = [cgutils.alloca_once_value(b, _ZERO) for _ in rows]

        def add(first: Any, count: Any) -> None:
            def read(kind: torch.dtype, address: Any) -> Any:
                return loads.read_some(b, kind, b.add(address, b.mul(first, I64(kind.itemsize))), count)

            slopes, origin = read(model, coef), read(model, centre)
            for total, row in zip(sums, rows, strict=True):
                product = b.fmul(b.fsub(read(dtype, row), origin), slopes, flags=_FUSE)
                b.store(b.fadd(b.load(total), product, flags=_FUSE), total)

        whole = b.and_(features, I64(-LANES))
        with cgutils.for_range_slice(b, I64(0), whole, I64(LANES)) as (first, _):
            add(first, I64(LANES))
        with b.if_then(b.icmp_signed("<", whole, features)):
            add(whole, b.sub(features, whole))
        return [b.load(total) for total in sums]

    @intrinsic
    def dot_rows(_: Any, address: Any, step: Any, last: Any, coef: Any, centre: Any, features: Any) -> Any:
        """A row in each lane. Lanes past `last` repeat that row."""

        def emit(b: Any, address: Any, step: Any, last: Any, *model: Any) -> Any:
            numbers = (b.select(b.icmp_signed("<", I64(n), last), I64(n), last) for n in range(LANES))
            sums = emit_rows(b, [b.add(address, b.mul(n, step)) for n in numbers], *model)
            while len(sums) > 1:
                pairs = zip(sums[::2], sums[1::2], strict=True)
                sums = [b.fadd(*(shuffle(b, p, q, list(range(e, 2 * LANES, 2))) for e in (0, 1))) for p, q in pairs]
            return sums[0]

        return lowered(vector(*[types.int64] * 6), emit)

    @intrinsic
    def dot_row(_: Any, address: Any, coef: Any, centre: Any, features: Any) -> Any:
        signature = types.float64(*[types.int64] * 4)
        return lowered(signature, lambda b, row, *model: emit_lane_sum(b, emit_rows(b, [row], *model)[0]))

    @intrinsic
    def dot_packed(_: Any, address: Any, coef: Any, centre: Any, count: Any, out: Any) -> Any:
        """`count` vectors of rows, each read in one piece and shuffled into columns."""

        def emit(b: Any, address: Any, coef: Any, centre: Any, count: Any, out: Any) -> None:
            slopes, origin = (loads.read_some(b, model, place, I64(packed)) for place in (coef, centre))
            with cgutils.for_range(b, count if packed else I64(0)) as loop:
                here = b.add(address, b.mul(loop.index, I64(LANES * spacing * dtype.itemsize)))
                piece, total = loads.load(b, dtype, max(1, (LANES - 1) * spacing + packed), here), _ZERO
                for c in range(packed):
                    column = loads.widen(b, dtype, shuffle(b, piece, piece, list(range(c, LANES * spacing, spacing))))
                    slope, mean = (shuffle(b, line, line, [c] * LANES) for line in (slopes, origin))
                    total = b.fadd(total, b.fmul(b.fsub(column, mean), slope, flags=_FUSE), flags=_FUSE)
                b.store(total, b.gep(out, [loop.index]))

        return lowered(types.void(*[types.int64] * 4, out), emit)

    read, item = reader_for(dtype), dtype.itemsize

    def dots(job: Evaluation, work: Vectors, row: int, rows: int, lines: int) -> None:
        """Fill the tile's `rise`. X must be contiguous along its rows or down its columns."""
        bases, features, row_step, column_step = integers(work), job.features, job.x_row, job.x_column
        whole, left = rows // LANES, rows % LANES
        for line in range(lines):
            x, out = bases[X] + line * job.x_line + row * row_step, work + (job.at_rise + line * job.step)
            coef, centre = bases[COEF] + line * job.coef_line, bases[CENTRE] + line * job.centre_line
            if row_step != item or (rows < 3 and column_step == item):
                if packed:
                    dot_packed(x, coef, centre, whole, out)
                for v in range(whole if packed else 0, whole + (left > 2)):
                    out[v] = dot_rows(x + v * LANES * row_step, row_step, rows - 1 - v * LANES, coef, centre, features)
                for n in range(whole * LANES, rows if left <= 2 else 0):
                    doubles(out)[n] = dot_row(x + n * row_step, coef, centre, features)
                continue
            slopes, origin = doubles(work + job.at_coef), doubles(work + job.at_centre)
            call_at(job.copy_model, (coef, 0, job.model_item, address_of(slopes), 0, 1, features))
            call_at(job.copy_model, (centre, 0, job.model_item, address_of(origin), 0, 1, features))
            for c in range(features % 4):
                here, s0, o0 = x + c * column_step, slopes[c], origin[c]
                for v in range(whole + (left > 0)):
                    term = (read(here + v * LANES * item, rows - v * LANES) - o0) * s0
                    out[v] = out[v] + term if c else term
            for c in range(features % 4, features, 4):  # four columns at a time, each a stream from memory
                s0, s1, s2, s3 = slopes[c], slopes[c + 1], slopes[c + 2], slopes[c + 3]
                o0, o1, o2, o3 = origin[c], origin[c + 1], origin[c + 2], origin[c + 3]
                for v in range(whole + (left > 0)):
                    here, count = x + c * column_step + v * LANES * item, rows - v * LANES
                    if v * LANES * item % 64 == 0:
                        for ahead in range(4):
                            prefetch(here + ahead * column_step + AHEAD)
                    total = (out[v] if c else splat(0.0)) + (read(here, count) - o0) * s0
                    total += (read(here + column_step, count) - o1) * s1
                    total += (read(here + 2 * column_step, count) - o2) * s2
                    out[v] = total + (read(here + 3 * column_step, count) - o3) * s3

    return stage(dots, variant_name(dtype, model, packed, spacing))
