"""The stage that copies a matrix of any dtype and strides into contiguous lines of floats."""

from functools import cache
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from . import loads
from .stage import stage, variant_name
from .vector import I64, LANES, lowered, shuffle, vector


def reader_for(dtype: torch.dtype) -> Any:
    @intrinsic
    def read(_: Any, address: Any, count: Any) -> Any:
        """The `count` numbers that follow an address, then zeros. A constant count of LANES needs no mask."""
        return lowered(vector(types.int64, types.int64), lambda b, *args: loads.read_some(b, dtype, *args))

    return read


def copy_for(source: torch.dtype, target: torch.dtype = torch.float64, turns: bool = True) -> Any:
    """`target` is float32 or float64. Unless it `turns`, it is slow on contiguous columns, but compiles sooner."""
    return _copy_for(source, target, turns)


@cache
def _copy_for(source: torch.dtype, target: torch.dtype, turns: bool) -> Any:
    element, size = ir.FloatType() if target is torch.float32 else ir.DoubleType(), target.itemsize

    def emit_write(b: Any, value: Any, address: Any, count: Any) -> None:
        loads.write_some(b, b.fptrunc(value, ir.VectorType(element, LANES)), address, count)

    def emit_run(b: Any, address: Any, out: Any, count: Any) -> None:
        emit_write(b, loads.read_some(b, source, address, count), out, count)

    def emit_one(b: Any, address: Any, out: Any) -> None:
        number = loads.load(b, source, 1, address)
        value = b.extract_element(loads.widen(b, source, shuffle(b, number, number, [0] * LANES)), I64(0))
        b.store(b.fptrunc(value, element), b.inttoptr(out, element.as_pointer()), align=1)

    def emit_block(b: Any, address: Any, step: Any, out: Any, out_step: Any, lines: Any, columns: Any) -> None:
        """At most LANES x LANES numbers, whose columns are contiguous. Past the last column, that is read again."""
        last = b.sub(columns, I64(1))
        starts = [b.mul(step, b.select(b.icmp_signed("<", I64(c), last), I64(c), last)) for c in range(LANES)]
        runs = [loads.read_some(b, source, b.add(address, start), lines) for start in starts]
        for i, line in enumerate(loads.transposed(b, runs)):
            with b.if_then(b.icmp_signed("<", I64(i), lines), likely=True):
                emit_write(b, line, b.add(out, b.mul(out_step, I64(i))), columns)

    @intrinsic
    def copy_run(_: Any, address: Any, out: Any, count: Any) -> Any:
        return lowered(types.void(*[types.int64] * 3), emit_run)

    @intrinsic
    def copy_one(_: Any, address: Any, out: Any) -> Any:
        return lowered(types.void(types.int64, types.int64), emit_one)

    @intrinsic
    def copy_block(_: Any, address: Any, step: Any, out: Any, out_step: Any, lines: Any, columns: Any) -> Any:
        return lowered(types.void(*[types.int64] * 6), emit_block)

    item = source.itemsize

    def copy(address: int, line_step: int, column_step: int, out: int, out_step: int, lines: int, columns: int) -> None:
        """out[i, c] = source[i, c]. Addresses and steps are in bytes. Nothing else is read or written."""
        if (column_step == item or columns == 1) and line_step == columns * item and out_step == columns * size:
            lines, columns, column_step = 1, lines * columns, item
        if column_step == item and columns > 1:
            whole = columns // LANES * LANES
            for i in range(lines):
                here, there = address + i * line_step, out + i * out_step
                for c in range(0, whole, LANES):
                    copy_run(here + c * item, there + c * size, LANES)
                if whole < columns:
                    copy_run(here + whole * item, there + whole * size, columns - whole)
        elif turns and line_step == item and min(lines, columns) > 2:
            for band in range(0, columns, 4 * LANES):  # so that both sides move in runs of some cache lines
                for i in range(0, lines, LANES):
                    for c in range(band, min(band + 4 * LANES, columns), LANES):
                        here, there = address + i * item + c * column_step, out + i * out_step + c * size
                        height, width = min(LANES, lines - i), min(LANES, columns - c)
                        if height + width == 2 * LANES:
                            copy_block(here, column_step, there, out_step, LANES, LANES)
                        else:
                            copy_block(here, column_step, there, out_step, height, width)
        else:
            steps = line_step, out_step, column_step, size
            if lines > columns:  # the longer loop goes inside
                lines, columns, steps = columns, lines, (column_step, size, line_step, out_step)
            for i in range(lines):
                for c in range(columns):
                    copy_one(address + i * steps[0] + c * steps[2], out + i * steps[1] + c * steps[3])

    return stage(copy, variant_name(source, target, turns))
