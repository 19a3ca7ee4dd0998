"""Read any dtype and any strides into float64 lanes, each lane from an address of its own."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .job import Operand
from .simd import I32, I64, LANES, VECTOR, Integers, Vectors, call_llvm, shuffle, vector
from .stage import stage

_BYTES = ir.IntType(8).as_pointer()
_ADDRESSES = types.UniTuple(types.int64, LANES)
_FLOATS = {"float16": ir.HalfType(), "float32": ir.FloatType(), "float64": ir.DoubleType()}


def _stored_as(name: str, item: int) -> Any:
    return _FLOATS.get(name) or ir.IntType(8 * item)


def _widen(builder: Any, name: str, value: Any) -> Any:
    """LLVM code that turns a vector of the dtype `name` into float64."""
    if name == "bfloat16":  # the upper half of a float32
        words = ir.VectorType(I32, LANES)
        upper = builder.shl(builder.zext(value, words), ir.Constant(words, [16] * LANES))
        return builder.fpext(builder.bitcast(upper, ir.VectorType(ir.FloatType(), LANES)), VECTOR)
    if name in _FLOATS:
        return value if name == "float64" else builder.fpext(value, VECTOR)
    return (builder.sitofp if name.startswith("int") else builder.uitofp)(value, VECTOR)


def _load(builder: Any, kind: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _prefetch(builder: Any, address: Any) -> None:
    """Ask for a cache line. A prefetch never faults, so the address may lie past the data."""
    pointer = builder.inttoptr(address, _BYTES)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose LANES vectors by swapping blocks of 1, 2, 4... lanes."""
    block = 1
    while block < LANES:
        low = [LANES + e - block if e & block else e for e in range(LANES)]
        high = [LANES + e if e & block else e + block for e in range(LANES)]
        rows = [
            shuffle(builder, rows[i & ~block], rows[i | block], high if i & block else low)
            for i in range(LANES)
        ]
        block *= 2
    return rows


@intrinsic
def lane_addresses(_: Any, bases: Any, row: Any, spacing: Any, last: Any, step: Any) -> Any:
    """bases[lane] + min(row + lane * spacing, last) * step, as a tuple."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bases, row, spacing, last, step = args
        found = []
        for lane in range(LANES):
            own = builder.add(row, builder.mul(spacing, I64(lane)))
            own = builder.select(builder.icmp_signed("<", own, last), own, last)
            found.append(
                builder.add(builder.load(builder.gep(bases, [I64(lane)])), builder.mul(own, step))
            )
        return context.make_tuple(builder, _ADDRESSES, found)

    return _ADDRESSES(bases, *[types.int64] * 4), emit


def _readers(name: str, item: int) -> tuple[Any, Any, Any]:
    stored = _stored_as(name, item)
    packed = ir.VectorType(stored, LANES)

    def moved(builder: Any, addresses: Any, offset: Any) -> list[Any]:
        return [builder.add(a, offset) for a in cgutils.unpack_tuple(builder, addresses)]

    @intrinsic
    def read_runs(_: Any, addresses: Any, offset: Any, ahead: Any, out: Any, table: Any) -> Any:
        """out[table[e]] = the e-th of the LANES numbers that follow each lane's address."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            addresses, offset, ahead, out, table = args
            runs = []
            for address in moved(builder, addresses, offset):
                _prefetch(builder, builder.add(address, ahead))
                runs.append(_widen(builder, name, _load(builder, packed, address)))
            for e, value in enumerate(_transposed(builder, runs)):
                builder.store(value, builder.gep(out, [builder.load(builder.gep(table, [I64(e)]))]))

        return types.void(addresses, types.int64, types.int64, out, table), emit

    @intrinsic
    def read_adjacent(_: Any, address: Any, ahead: Any) -> Any:
        """The LANES numbers that follow one address."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            _prefetch(builder, builder.add(*args))
            return _widen(builder, name, _load(builder, packed, args[0]))

        return vector(types.int64, types.int64), emit

    @intrinsic
    def read_scattered(_: Any, addresses: Any, offset: Any) -> Any:
        """The one number at each lane's address."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value = ir.Constant(packed, None)
            for lane, address in enumerate(moved(builder, *args)):
                value = builder.insert_element(value, _load(builder, stored, address), I32(lane))
            return _widen(builder, name, value)

        return vector(addresses, types.int64), emit

    return read_runs, read_adjacent, read_scattered


def _gather_with(read_runs: Any, read_adjacent: Any, read_scattered: Any) -> Callable[..., None]:
    def gather(
        source: Operand, bases: Integers, row: int, spacing: int, last: int, rows: int,
        columns: int, ahead: int, out: Vectors, step: int, table: Integers, count_up: Integers,
    ) -> None:  # fmt: skip
        """out[c * step + n] = source[row + lane * spacing + n, c], in each lane's own problem.

        A lane that would start past row `last` starts there. `table[n * columns + c]` is
        `c * step + n`, and `count_up[n]` is n. Data `ahead` bytes on is prefetched.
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
                    read_runs(
                        lanes, run * run_step + e * item, ahead, out + run * out_step, table + e
                    )
            return
        adjacent = True
        for lane in range(1, LANES):
            adjacent &= lanes[lane] == lanes[0] + lane * item
        for n in range(rows):
            for c in range(columns):
                offset = n * row_step + c * column_step
                if adjacent:
                    out[c * step + n] = read_adjacent(lanes[0] + offset, ahead)
                else:
                    out[c * step + n] = read_scattered(lanes, offset)

    return gather


@cache
def gather_for(dtype: torch.dtype) -> int:
    """The address of the `gather` stage for `dtype`."""
    name = str(dtype).removeprefix("torch.")
    return int(stage(_gather_with(*_readers(name, dtype.itemsize)), f"_{name}").address)
