"""LLVM code that reads numbers of any dtype into float64 lanes, each lane from its own address."""

from typing import Any

import torch
from llvmlite import ir

from .vector import CONVERTS_HALF, I32, I64, LANES, VECTOR, broadcast, call_llvm, shuffle

_FLOATS = {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType()}
_SINGLES = ir.VectorType(ir.FloatType(), 2 * LANES)


def lane_addresses(builder: Any, bases: Any, row: Any, spacing: Any, last: Any, step: Any) -> list[Any]:
    """bases[lane] + min(row + lane * spacing, last) * step."""
    found = []
    for lane in range(LANES):
        own = builder.add(row, builder.mul(spacing, I64(lane)))
        if last is not None:
            own = builder.select(builder.icmp_signed("<", own, last), own, last)
        found.append(builder.add(builder.load(builder.gep(bases, [I64(lane)])), builder.mul(own, step)))
    return found


def prefetch(builder: Any, address: Any, level: int = 2) -> None:
    """Ask for a line in that level of cache. A prefetch never faults, so the address may lie past the data."""
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(4 - level), I32(1))


def read_adjacent(builder: Any, dtype: torch.dtype, address: Any) -> Any:
    """The LANES numbers that follow one address."""
    return widen(builder, dtype, load(builder, dtype, LANES, address))


def read_some(builder: Any, dtype: torch.dtype, address: Any, count: Any) -> Any:
    """The first `count` of those, then zeros. Memory past them is not touched."""
    kind = ir.VectorType(_FLOATS.get(dtype) or ir.IntType(8 * dtype.itemsize), LANES)
    arguments = builder.inttoptr(address, kind.as_pointer()), I32(1), _first_lanes(builder, count), kind(None)
    return widen(builder, dtype, call_llvm(builder, f"llvm.masked.load.{_type_name(kind)}.p0", kind, *arguments))


def write_some(builder: Any, value: Any, address: Any, count: Any) -> None:
    """Store the first `count` lanes."""
    arguments = value, builder.inttoptr(address, value.type.as_pointer()), I32(1), _first_lanes(builder, count)
    call_llvm(builder, f"llvm.masked.store.{_type_name(value.type)}.p0", ir.VoidType(), *arguments)


def _first_lanes(builder: Any, count: Any) -> Any:
    numbers = ir.Constant(ir.VectorType(I64, LANES), list(range(LANES)))
    return builder.icmp_signed("<", numbers, broadcast(builder, count))


def _type_name(kind: Any) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def read_runs(builder: Any, dtype: torch.dtype, addresses: list[Any], length: int) -> list[Any]:
    """Vector e holds the e-th number after each lane's address. `length` is a power of two."""
    # Each piece is a vector, with the (e, lane) of each of its elements.
    pieces = [
        (load(builder, dtype, length, address), [(e, lane) for e in range(length)])
        for lane, address in enumerate(addresses)
    ]
    # Shuffling is cheapest in full registers, and before the numbers are widened.
    while len(pieces) > 1 and len(pieces[0][1]) * dtype.itemsize < 8 * LANES:
        half = len(pieces) // 2
        pieces = [_pick(builder, a, b, a[1] + b[1]) for a, b in zip(pieces[:half], pieces[half:], strict=True)]
    pieces = _sort(builder, pieces)
    wanted = [[(e, lane) for lane in range(LANES)] for e in range(length)]
    return [
        widen(builder, dtype, _pick(builder, piece, piece, labels)[0])
        for labels in wanted
        for piece in pieces
        if labels[0] in piece[1]
    ]


def transposed(builder: Any, vectors: list[Any]) -> list[Any]:
    """LANES vectors, with the roles of vector and lane swapped."""
    pieces = [(vector, [(e, i) for e in range(LANES)]) for i, vector in enumerate(vectors)]
    return [vector for vector, _ in _sort(builder, pieces)]


def _sort(builder: Any, pieces: list[Any]) -> list[Any]:
    """Swap elements between pairs of pieces until each holds all the lanes of its e's."""
    if len(pieces) == 1:
        return pieces
    half, low, high = len(pieces) // 2, [], []
    for a, b in zip(pieces[:half], pieces[half:], strict=True):
        labels = sorted(a[1] + b[1])
        low.append(_pick(builder, a, b, labels[: len(labels) // 2]))
        high.append(_pick(builder, a, b, labels[len(labels) // 2 :]))
    return _sort(builder, low) + _sort(builder, high)


def _pick(builder: Any, a: Any, b: Any, labels: list[tuple[int, int]]) -> Any:
    picked = shuffle(builder, a[0], b[0], [(a[1] + b[1]).index(label) for label in labels])
    if a is not b and picked.type == _SINGLES:  # or LLVM merges this shuffle into the next, making both dearer
        picked = call_llvm(builder, f"llvm.arithmetic.fence.v{2 * LANES}f32", _SINGLES, picked)
    return picked, labels


def load(builder: Any, dtype: torch.dtype, length: int, address: Any) -> Any:
    kind = ir.VectorType(_FLOATS.get(dtype) or ir.IntType(8 * dtype.itemsize), length)
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def widen(builder: Any, dtype: torch.dtype, value: Any) -> Any:
    if dtype is torch.bfloat16:  # the upper half of a float32
        words = ir.VectorType(I32, LANES)
        upper = builder.shl(builder.zext(value, words), ir.Constant(words, [16] * LANES))
        return builder.fpext(builder.bitcast(upper, ir.VectorType(ir.FloatType(), LANES)), VECTOR)
    if dtype is torch.float16:
        if CONVERTS_HALF:
            return builder.fpext(builder.bitcast(value, ir.VectorType(ir.HalfType(), LANES)), VECTOR)
        return _half_from_bits(builder, value)
    if dtype.is_floating_point:
        return value if dtype is torch.float64 else builder.fpext(value, VECTOR)
    return (builder.sitofp if dtype.is_signed else builder.uitofp)(value, VECTOR)


def _half_from_bits(b: Any, value: Any) -> Any:
    """Move the sign, exponent and fraction to their places, and make up for the exponent's bias."""
    words = ir.VectorType(I64, LANES)
    bits = b.zext(value, words)
    size, sign = (b.and_(bits, words([mask] * LANES)) for mask in (0x7FFF, 0x8000))
    special = b.select(b.icmp_unsigned(">=", size, words([0x7C00] * LANES)), words([0x7FF << 52] * LANES), words(None))
    moved = b.or_(b.or_(b.shl(size, words([42] * LANES)), b.shl(sign, words([48] * LANES))), special)
    return b.fmul(b.bitcast(moved, VECTOR), VECTOR([2.0**1008] * LANES))
