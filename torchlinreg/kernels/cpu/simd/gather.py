"""The stage that reads a tile of any strides, compiled for each dtype on first use."""

from functools import cache
from typing import Any

import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from . import loads
from .job import Operand
from .stage import stage, variant_name
from .vector import I64, LANES, Integers, Vectors, lowered, vector

_ADDRESSES = types.UniTuple(types.int64, LANES)


@intrinsic
def lane_addresses(_: Any, bases: Any, row: Any, spacing: Any, last: Any, step: Any) -> Any:
    signature = _ADDRESSES(bases, *[types.int64] * 4)
    return lowered(signature, lambda b, *args: cgutils.pack_array(b, loads.lane_addresses(b, *args)))


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    return lowered(types.void(types.int64), loads.prefetch)


@cache
def gather_for(dtype: torch.dtype) -> Any:
    def runs_at(builder: Any, addresses: Any, offset: Any, length: int) -> list[Any]:
        moved = [builder.add(address, offset) for address in cgutils.unpack_tuple(builder, addresses)]
        return loads.read_runs(builder, dtype, moved, length)

    @intrinsic
    def copy_runs(_: Any, addresses: Any, offset: Any, out: Any, table: Any) -> Any:
        """out[table[e]] = the e-th of the LANES numbers that follow each lane's address."""

        def emit(builder: Any, addresses: Any, offset: Any, out: Any, table: Any) -> None:
            for e, value in enumerate(runs_at(builder, addresses, offset, LANES)):
                builder.store(value, builder.gep(out, [builder.load(builder.gep(table, [I64(e)]))]))

        return lowered(types.void(addresses, types.int64, out, table), emit)

    @intrinsic
    def read_one_each(_: Any, addresses: Any, offset: Any) -> Any:
        return lowered(vector(addresses, types.int64), lambda b, lanes, offset: runs_at(b, lanes, offset, 1)[0])

    @intrinsic
    def read_adjacent(_: Any, address: Any) -> Any:
        return lowered(vector(types.int64), lambda b, address: loads.read_adjacent(b, dtype, address))

    def gather(
        source: Operand, bases: Integers, row: int, spacing: int, last: int, rows: int,
        columns: int, ahead: int, out: Vectors, step: int, table: Integers, count_up: Integers,
    ) -> None:  # fmt: skip
        """out[c * step + n] = source[row + lane * spacing + n, c], in each lane's own problem.

        A lane that would start past row `last` starts there. `table[n * columns + c]` is
        `c * step + n`, and `count_up[n]` is n. Unless `ahead` is 0, data that far on is prefetched.
        """
        item, row_step, column_step = source.item, source.row_step, source.column_step
        lanes = lane_addresses(bases, row, spacing, last, row_step)
        # Each lane's numbers lie in `runs` contiguous runs of `length`.
        runs, length, run_step, out_step = rows, 0, row_step, 1
        if column_step == item or columns == 1:
            length = columns
            if row_step == columns * item:
                runs, length = 1, rows * columns
        if length < LANES and row_step == item:
            runs, length, run_step, out_step, table = columns, rows, column_step, step, count_up
        if length >= LANES:
            for run in range(runs):
                for start in range(0, length, LANES):
                    e = min(start, length - LANES)  # the last block overlaps the one before
                    offset = run * run_step + e * item
                    if ahead and start * item & 63 == 0:
                        for lane in range(LANES):
                            prefetch(lanes[lane] + offset + ahead)
                    copy_runs(lanes, offset, out + run * out_step, table + e)
            return
        adjacent = True
        for lane in range(1, LANES):
            adjacent &= lanes[lane] == lanes[0] + lane * item
        for n in range(rows):
            for c in range(columns):
                offset = n * row_step + c * column_step
                if adjacent:
                    prefetch(lanes[0] + offset + ahead)
                    out[c * step + n] = read_adjacent(lanes[0] + offset)
                else:
                    out[c * step + n] = read_one_each(lanes, offset)

    return stage(gather, variant_name(dtype))
