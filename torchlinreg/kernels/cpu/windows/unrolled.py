"""The stages that each window goes through, for one size, as straight-line code on registers.

With few columns, most of their time would go to loops and memory.
"""

from collections.abc import Iterable
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from numba import types
from numba.extending import intrinsic

from ....problem.windows import NOT_FINITE
from ..simd.job import USABLE, layout
from ..simd.stage import stage, variant_name
from ..simd.tracing import Cursor, code_of, interpreted
from ..simd.vector import I64, Vectors, align_spills, lowered
from . import factors, solve
from .record import Windows


class Shape(NamedTuple):
    features: int
    targets: int
    tile_rows: int
    intercept: bool

    def as_record(self, **job: Any) -> Any:
        at = layout(self.features, self.targets, self.tile_rows)
        described = SimpleNamespace(at=at, intercept=self.intercept, **job)
        return SimpleNamespace(job=described, own=at.size, keeps_triangles=False, not_finite=NOT_FINITE)


def _store(cursor: Cursor, places: Iterable[int]) -> None:
    for place in places:
        cursor.builder.store(code_of(cursor[place]), cursor.builder.gep(cursor.work, [I64(place)]))


@cache
def add_row_for(shape: Shape) -> Any:
    def emit(builder: Any, *pointers: Any) -> None:
        row, source, target = (Cursor(builder, pointer, {}) for pointer in pointers)
        zeros = Cursor(builder, None, dict.fromkeys(range(factors.size_of(shape.features, shape.targets)), 0.0))
        interpreted(factors, builder)["add_row"](shape.as_record(), row, source, target, zeros)
        _store(target, target.cells)

    @intrinsic
    def traced(_: Any, row: Any, source: Any, target: Any) -> Any:
        return lowered(types.void(row, source, target), emit)

    def add_row(windows: Windows, row: Vectors, source: Vectors, target: Vectors, scratch: Vectors) -> None:
        traced(row, source, target)

    return stage(add_row, variant_name(shape))


@cache
def answer_for(shape: Shape, joins: bool, single: bool, cutoff: float) -> Any:
    """`blocks.answer` for a fit of full rank whose ridge is in the prefix. It leaves the suffix as it is."""

    def emit(builder: Any, *pointers: Any) -> None:
        align_spills(builder)
        work, window, suffix, results = (Cursor(builder, pointer, {}) for pointer in pointers)
        record, stages = shape.as_record(single=single, cutoff=cutoff), interpreted(solve, builder)
        if joins:
            interpreted(factors, builder)["join"](record, window, suffix, window)
        stages["substitute"](record, work, window, results)
        stages["invert"](record, work, window)
        stages["certify"](record, work, window)
        stages["finish"](record, work, window, results)
        _store(results, results.cells)
        _store(work, (record.job.at.accepted, record.job.at.state + USABLE))

    @intrinsic
    def traced(_: Any, work: Any, prefix: Any, suffix: Any, results: Any) -> Any:
        return lowered(types.void(work, prefix, suffix, results), emit)

    def answer(work: Vectors, prefix: Vectors, suffix: Vectors, results: Vectors) -> None:
        traced(work, prefix, suffix, results)

    return stage(answer, variant_name(shape, joins, single, cutoff))
