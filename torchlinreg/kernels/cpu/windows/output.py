"""Write the results of the lanes' windows to memory, where each lane's are consecutive."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ....problem.solution import UNSETTLED
from ....problem.tolerances import RANGE
from ..simd import loads
from ..simd.job import DOUBLE, INTEGER, SINGLE
from ..simd.stage import stage
from ..simd.vector import I32, I64, LANES, Vectors, broadcast, call_llvm, doubles, integers, lowered, magnitude, where
from .factors import COUNT, RESIDUALS, WEIGHT
from .record import FROM, OWN, PLACES, SERIES, SKIPPED, TO, WANTED, Windows


def _turner(element: ir.Type, item: int) -> Any:
    kind, integer_vector = ir.VectorType(element, LANES), ir.VectorType(I64, LANES)

    def emit(b: Any, values: Any, own: Any, first: Any) -> None:
        runs = loads.transposed(b, [b.load(b.gep(values, [b.add(first, I64(i))])) for i in range(LANES)])
        numbers = b.add(integer_vector(list(range(LANES))), broadcast(b, first))
        for lane, run in enumerate(runs):
            place, low, high = (b.load(b.gep(own, [I64(name * LANES + lane)])) for name in (PLACES, FROM, TO))
            inside = b.and_(*(b.icmp_signed(sign, numbers, broadcast(b, n)) for sign, n in ((">=", low), ("<", high))))
            address, convert = b.add(place, b.mul(first, I64(item))), b.fptosi if element is I64 else b.fptrunc
            arguments = convert(run, kind), b.inttoptr(address, kind.as_pointer()), I32(1), inside
            call_llvm(b, f"llvm.masked.store.v{LANES}{element.intrinsic_name}.p0", ir.VoidType(), *arguments)

    @intrinsic
    def turn(_: Any, values: Any, own: Any, first: Any) -> Any:
        """Of LANES `values` from `first` on, each lane stores those FROM ... TO, in the array that PLACES names."""
        return lowered(types.void(values, own, types.int64), emit)

    return turn


turn_doubles, turn_singles, turn_integers = _turner(ir.DoubleType(), 8), _turner(ir.FloatType(), 4), _turner(I64, 8)


@stage
def write(windows: Windows, work: Vectors, row: int, count: int) -> None:
    """The `count` results from `row` past each lane's first own row, as far as they are wanted."""
    own, floats, results = integers(work + windows.own), doubles(work + windows.own), work + windows.results
    values = results + windows.depth * windows.result_size
    for number in range(windows.part_count):
        part = integers(windows.parts) + 4 * number
        address, size, step, kind = part[0], part[1], part[2], part[3]
        for i in range(size):
            for slot in range(count):
                values[slot * size + i] = results[slot * windows.result_size + i]
        for lane in range(LANES):
            entry = own[SERIES * LANES + lane] * windows.job.rows + own[OWN * LANES + lane] + row
            own[PLACES * LANES + lane] = address + entry * step * (4 if kind == SINGLE else 8)
            own[FROM * LANES + lane] = (int(floats[SKIPPED * LANES + lane]) - row) * size
            own[TO * LANES + lane] = min(int(floats[WANTED * LANES + lane]) - row, count) * size
        for first in range(0, count * size, LANES):
            if kind == DOUBLE:
                turn_doubles(values, own, first)
            elif kind == INTEGER:
                turn_integers(values, own, first)
            else:
                turn_singles(values, own, first)
        results = results + size


@stage
def keep_triangle(windows: Windows, work: Vectors, factor: Vectors, results: Vectors) -> None:
    """The results become the fields of a `Triangle`. If a square has left float64's range, its rows are UNSETTLED."""
    at = windows.job.at
    features, width = at.features, at.columns - 1
    for i in range(windows.result_size):
        results[i] = factor[width + i]
    origin, totals = results + features * width, results + (features + 2) * width
    poison, weight = totals[WEIGHT] * 0.0, totals[WEIGHT]
    in_range = (totals[COUNT] == 0.0) | ((weight > 1 / RANGE) & (weight < RANGE))
    for c in range(width):
        size, spoilt = weight * 0.0, poison + origin[c] * 0.0
        for i in range(features):
            results[i * width + c] = results[i * width + c] + spoilt if i <= c else spoilt
            size += magnitude(results[i * width + c])
        if c < features:
            poison, in_range = spoilt, in_range & ((size == 0.0) | ((size * size > 1 / RANGE) & (size * size < RANGE)))
        else:
            totals[RESIDUALS + c - features] += spoilt
    settled = in_range | (poison != 0.0)
    totals[COUNT], work[at.accepted] = (
        where(settled, totals[COUNT], float(UNSETTLED)),
        where(settled, work[at.accepted], 0.0),
    )
