"""`cholesky`'s stages for one size, as straight-line code on registers.

With few rows the solve costs more than the sums, and most of that is loops and memory.
"""

from functools import cache
from types import SimpleNamespace
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..simd import loads
from ..simd import vector as simd
from ..simd.job import Job, layout
from ..simd.stage import stage
from ..simd.strided import item_size, write_rows
from ..simd.tracing import Cursor, Value, code_of, interpreted
from ..simd.vector import BLOCK, I64, LANES, Vectors, lowered
from . import cholesky


def _add_products(
    a: Any, a_step: int, height: int, b: Any, b_step: int, diagonal: bool, length: int, out: Any, step: int, sign: float
) -> None:
    for i in range(height):
        for j in range(i + 1 if diagonal else BLOCK):
            for n in range(length):
                out[i * step + j] += sign * a[i * a_step + n] * b[j * b_step + n]


@cache
def unrolled_for(features: int, targets: int, intercept: bool, single: bool) -> Any:
    at = layout(features, targets, 8)

    def emit(builder: Any, work: Any, numbers: Any) -> Any:
        simd.align_spills(builder)
        noise, cutoff, accuracy = (
            Value(builder, simd.broadcast(builder, number)) for number in cgutils.unpack_tuple(builder, numbers)
        )
        job = SimpleNamespace(
            at=at, intercept=intercept, single=single, noise=noise, cutoff=cutoff, first_accuracy=accuracy
        )
        names, cursor = interpreted(cholesky, builder, add_products=_add_products), Cursor(builder, work, {})
        names["factor"](job, cursor)
        hopeful = names["solve"](job, cursor, 0).code
        with builder.if_then(builder.not_(hopeful)):
            for place in (*range(at.shift + 1, at.raw), *range(at.coef, at.state)):
                builder.store(code_of(cursor[place]), builder.gep(work, [I64(place)]))
        return hopeful

    @intrinsic
    def attempt(_: Any, work: Any, numbers: Any) -> Any:
        return lowered(types.boolean(work, numbers), emit)

    def unrolled(job: Job, work: Vectors) -> bool:
        """`factor` and `solve`, ready for `store`. If refining would help, nothing is changed."""
        return attempt(work, (job.noise, job.cutoff, job.first_accuracy))

    return stage(unrolled, f"_{features}_{targets}_{intercept}_{single}")


@cache
def unrolled_write_for(features: int, single: bool) -> Any:
    at = layout(features, 1, 8)

    def emit(builder: Any, work: Any, first: Any, addresses: Any) -> Any:
        def write(address: Any, kind: int, start: int, step: int, lanes: int, values: Cursor, count: int) -> None:
            size = count * item_size(kind)
            here = builder.add(address, builder.mul(first, I64(size)))
            for line in range(0, LANES * size, 64):
                loads.prefetch(builder, builder.add(here, I64(line + 4 * LANES * size)))
            write_rows(builder, here, kind, [code_of(values[i]) for i in range(count)])

        names = "out_coef", "out_intercept", "out_centre", "out_level", "out_counts"
        outputs = dict(zip(names, cgutils.unpack_tuple(builder, addresses), strict=True))
        job, cursor = SimpleNamespace(at=at, single=int(single), **outputs), Cursor(builder, work, {})
        return interpreted(cholesky, builder, write=write)["write_results"](job, cursor, 0, LANES).code

    @intrinsic
    def write_all(_: Any, work: Any, first: Any, addresses: Any) -> Any:
        return lowered(types.boolean(work, first, addresses), emit)

    def unrolled_write(job: Job, work: Vectors, first: int) -> bool:
        """`write_results` for LANES problems of one target, whose results lie side by side."""
        return write_all(work, first, (job.out_coef, job.out_intercept, job.out_centre, job.out_level, job.out_counts))

    return stage(unrolled_write, f"_{features}_{single}")
