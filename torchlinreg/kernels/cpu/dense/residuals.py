"""`Backend.residual_products` for many features and few targets, at the speed of the memory.

A few rows at a time are read twice, first for their residuals and then, from the cache, for their products.
"""

from functools import cache
from typing import Any

import torch
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from ..simd.copying import reader_for
from ..simd.gather import prefetch
from ..simd.places import clear, locate
from ..simd.stage import stage, variant_name
from ..simd.vector import LANES, VECTOR, CursorType, Vectors, doubles, integers, splat, sum_lanes, vector
from .long_rows import BLOCK_ROWS, LongRows, visit_tile

# Each row of a block has a sum in a register for each target.
MAX_TARGETS = 4
# So many rows are summed by themselves before they join the total, which bounds the rounding.
RUN_ROWS = 128


@intrinsic
def _registers(_: Any) -> Any:
    """A vector for each row of a block and each target. The compiler keeps them in registers."""
    size = BLOCK_ROWS * MAX_TARGETS
    return CursorType(vector)(), lambda _, builder, *__: cgutils.alloca_once(builder, VECTOR, size)


@cache
def add_rows_for(dtype: torch.dtype, targets: int) -> Any:
    """The stage for `visit_tile` that adds the rows' products to the sums.

    In the shift, the fit and the sums, a line of `coef_step` vectors ends with one that is for y or the constant.
    """
    read, run = reader_for(dtype), dtype.itemsize * LANES

    @register_jitable(forceinline=True)
    def add_fitted(places: Any, v: int, count: int, shift: Vectors, fit: Vectors, step: int, dots: Vectors) -> None:
        for n in range(BLOCK_ROWS):
            z = read(places[n] + v * run, count) - shift[v]
            for k in range(targets):
                dots[n * targets + k] += z * fit[k * step + v]

    @register_jitable(forceinline=True)
    def add_products(places: Any, v: int, count: int, shift: Vectors, sums: Vectors, step: int, r: Vectors) -> None:
        a, b = read(places[0] + v * run, count) - shift[v], read(places[1] + v * run, count) - shift[v]
        c, d = read(places[2] + v * run, count) - shift[v], read(places[3] + v * run, count) - shift[v]
        for k in range(targets):
            line = sums + (k * step + v)
            line[0] = line[0] + a * r[k] + b * r[targets + k] + c * r[2 * targets + k] + d * r[3 * targets + k]

    def add_rows(record: LongRows, work: Vectors, base: int, row_step: int, row: int, rows: int) -> None:
        dense, present, held = record.dense, integers(work + record.at_present), _registers()
        shift, fit, sums, step = work + record.at_shift, work + record.at_fit, work + record.at_sums, dense.coef_step
        (whole, rest), last, ahead = divmod(dense.features, LANES), step - 1, BLOCK_ROWS * row_step
        y, weights = doubles(work + dense.at_tile) + dense.y_at, doubles(work + dense.at_weights)
        for first in range(0, rows, BLOCK_ROWS):
            some = present + first
            a, b, c, d = some[0] * row_step, some[1] * row_step, some[2] * row_step, some[3] * row_step
            places = base + a, base + b, base + c, base + d
            for i in range(BLOCK_ROWS * targets):
                held[i] = splat(0.0)
            for v in range(whole):  # each loop asks for half of the next block
                prefetch(places[0] + ahead + v * run)
                prefetch(places[1] + ahead + v * run)
                add_fitted(places, v, LANES, shift, fit, step, held)
            if rest:
                add_fitted(places, whole, rest, shift, fit, step, held)
            for n in range(BLOCK_ROWS):
                weight = weights[some[n]] if first + n < rows else 0.0
                for k in range(targets):
                    above = y[some[n] * dense.step * LANES + k] - doubles(shift + last)[k]
                    residual = above - doubles(fit + (k * step + last))[0] - sum_lanes(held[n * targets + k])
                    held[n * targets + k] = splat(weight * residual)
                    doubles(sums + (k * step + last))[0] += weight * residual
            for v in range(whole):
                prefetch(places[2] + ahead + v * run)
                prefetch(places[3] + ahead + v * run)
                add_products(places, v, LANES, shift, sums, step, held)
            if rest:
                add_products(places, whole, rest, shift, sums, step, held)

    return stage(add_rows, variant_name(dtype, targets))


@stage
def load_fit(record: LongRows, work: Vectors, problem: int) -> None:
    dense, features, targets, step = record.dense, record.dense.features, record.dense.targets, record.dense.coef_step
    given, shift = doubles(dense.in_shift) + problem * (features + targets), work + record.at_shift
    clear(shift, step)
    clear(work + record.at_fit, targets * step)
    for j in range(features):
        doubles(shift)[j] = given[j]
    for k in range(targets):
        fit, line = doubles(dense.in_fit) + (problem * targets + k) * (1 + features), work + (record.at_fit + k * step)
        doubles(shift + (step - 1))[k], doubles(line + (step - 1))[0] = given[features + k], fit[0]
        for j in range(features):
            doubles(line)[j] = fit[1 + j]


@stage
def sum_residuals(record: LongRows, work: Vectors, task: int, fresh: bool) -> None:
    """A task is a segment of one problem's rows, and has its own products in `out_products`."""
    dense, features, step = record.dense, record.dense.features, record.dense.coef_step
    problem, segment = divmod(task, dense.segments)
    out, sums = doubles(dense.out_products) + task * dense.targets * (1 + features), work + record.at_sums
    locate(dense.job, work, problem, 0)
    load_fit(record, work, problem)
    for i in range(dense.targets * (1 + features)):
        out[i] = 0.0
    stop = min((segment + 1) * dense.segment_length, dense.job.rows)
    for start in range(segment * dense.segment_length, stop, RUN_ROWS):
        clear(sums, dense.targets * step)
        for row in range(start, min(start + RUN_ROWS, stop), dense.tile_rows):
            visit_tile(record, work, row, min(dense.tile_rows, stop - row))
        for k in range(dense.targets):
            total, line = out + k * (1 + features), doubles(sums + k * step)
            total[0] += line[(step - 1) * LANES]
            for j in range(features):
                total[1 + j] += line[j]
