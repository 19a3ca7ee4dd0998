"""The kernels of `Backend.rough_gram`: write some rows of a float32 sketch, and add up their products.

Row s of the sketch is the sum of the weighted rows s, s + `sketch_rows` and so on, each times a random factor.
Its columns are X and y, less their shift, and then the constant. They are stored in panels of SPAN columns.
"""

import math
from functools import cache
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from ..simd.copying import reader_for
from ..simd.gather import prefetch
from ..simd.matmul import WIDTH, multiply_block
from ..simd.places import clear, locate
from ..simd.stage import stage, variant_name
from ..simd.vector import LANES, Doubles, Vectors, doubles, integers, lowered, singles, vector, vectors
from .long_rows import BLOCK_ROWS, LongRows, visit_tile

# A vector holds twice as many float32 numbers.
SINGLES = 2 * LANES
SPAN = WIDTH * SINGLES
# A task writes so many rows of the sketch, and a product sums so many in the registers.
TASK_ROWS, CHAIN = 32, 128
# The factors' sizes differ from 1 by up to this. Equal terms would all round the same way, and their errors add up.
DITHER = 2.0**-10

read_doubles = reader_for(torch.float64)


@intrinsic
def add_singles(_: Any, place: Any, value: Any) -> Any:
    """Add a vector to the LANES float32 numbers at `place`."""

    def emit(b: Any, place: Any, value: Any) -> None:
        kind = ir.VectorType(ir.FloatType(), LANES)
        place = b.bitcast(place, kind.as_pointer())
        b.store(b.fadd(b.load(place), b.fptrunc(value, kind)), place)

    return lowered(types.void(place, vector), emit)


@stage
def random_factor(row: int) -> float:
    """Close to 1 or to -1, by a hash of the row's number."""
    mixed = row & 0x7FFFFFFF
    for _ in range(3):
        mixed = (mixed ^ mixed >> 15) * 0x2C1B3C6D & 0x7FFFFFFF
    return (1 + DITHER * ((mixed >> 14 & 0xFFFF) / 0x8000 - 1)) * (1 - 2 * (mixed >> 30))


@register_jitable
def entry(i: int, base: int, row_step: int, present: Any, rows: int, weights: Doubles, factors: Doubles) -> Any:
    """The address of a listed row, its place in a panel, its weight and its factor. A repeat adds nothing."""
    n = present[i]
    return base + n * row_step, n * SPAN, weights[n] * (i < rows), factors[n] * (i < rows)


@cache
def add_rows_for(dtype: torch.dtype) -> Any:
    """The stage for `visit_tile` that adds the rows to the sketch, and their sums and squares to those of its task."""
    read, run = reader_for(dtype), dtype.itemsize * LANES

    @register_jitable(forceinline=True)
    def add_columns(block: Any, v: int, count: int, shift: int, out: Any, sums: Vectors, squares: Vectors) -> None:
        about, total, square = read_doubles(shift + 8 * LANES * v, count), sums[v], squares[v]
        for address, line, weight, factor in block:
            z = read(address + v * run, count) - about
            total, square = total + z * weight, square + z * weight * z
            add_singles(out + line, z * factor)
        sums[v], squares[v] = total, square

    def add_rows(record: LongRows, work: Vectors, base: int, row_step: int, row: int, rows: int) -> None:
        dense, features, targets = record.dense, record.dense.features, record.dense.targets
        present, weights = integers(work + record.at_present), doubles(work + dense.at_weights)
        line, factors = row % record.sketch_rows - record.first, doubles(work + dense.at_roots)
        for i in range(rows):
            factors[present[i]] = math.sqrt(weights[present[i]]) * random_factor(row + present[i])
        sums = vectors(record.out_sums) + line // TASK_ROWS * 2 * dense.coef_step
        squares, sketch = sums + dense.coef_step, singles(record.sketch) + line * SPAN
        shift, (whole, rest) = dense.in_shift + 8 * record.problem * (features + targets), divmod(features, LANES)
        for i in range(0, rows, BLOCK_ROWS):
            tile = base, row_step, present, rows, weights, factors
            block = entry(i, *tile), entry(i + 1, *tile), entry(i + 2, *tile), entry(i + 3, *tile)
            out, column, ahead = sketch, 0, BLOCK_ROWS * row_step
            for v in range(whole):
                for address, _, _, _ in block:
                    prefetch(address + ahead + v * run)
                add_columns(block, v, LANES, shift, out + column, sums, squares)
                out, column = (out, column + LANES) if column + LANES < SPAN else (out + record.panel_step, 0)
            if rest:
                add_columns(block, whole, rest, shift, out + column, sums, squares)
        for c in range(features, features + targets + 1):
            y = doubles(work + dense.at_tile) + (dense.y_at + c - features)
            for i in range(rows):
                n = present[i]
                z = y[n * dense.step * LANES] - doubles(shift)[c] if c < features + targets else 1.0
                doubles(sums)[c] += weights[n] * z
                doubles(squares)[c] += weights[n] * z * z
                sketch[c // SPAN * record.panel_step + n * SPAN + c % SPAN] += z * factors[n]
        doubles(sums)[features + targets + 1] += rows

    return stage(add_rows, variant_name(dtype))


@stage
def write_sketch(record: LongRows, work: Vectors, task: int, fresh: bool) -> None:
    dense, start = record.dense, record.first + task * TASK_ROWS
    locate(dense.job, work, record.problem, 0)
    for panel in range((dense.features + dense.targets) // SPAN + 1):
        clear(vectors(singles(record.sketch) + panel * record.panel_step) + task * TASK_ROWS * WIDTH, TASK_ROWS * WIDTH)
    for row in range(start, dense.job.rows, record.sketch_rows):
        visit_tile(record, work, row, min(TASK_ROWS, record.sketch_rows - start, dense.job.rows - row))


@stage
def multiply_panels(record: LongRows, work: Vectors, task: int, fresh: bool) -> None:
    """A task is a pair of panels. Their products are added below the diagonal of `out_gram`, from its entry (1, 1)."""
    lower = int((math.sqrt(8 * task + 1) - 1) / 2)
    upper, columns = task - lower * (lower + 1) // 2, record.dense.features + record.dense.targets + 1
    height, sketch = min(SPAN, columns - lower * SPAN), singles(record.sketch)
    for start in range(0, record.depth, CHAIN):
        left, depth = sketch + (lower * record.panel_step + start * SPAN), min(CHAIN, record.depth - start)
        right = vectors(sketch + (upper * record.panel_step + start * SPAN))
        for i in range(0, height, LANES):
            width = WIDTH if upper < lower else i // SINGLES + 1
            block = left + i, 1, SPAN, right, WIDTH, depth, work + i * WIDTH, WIDTH, 1.0, start > 0
            multiply_block(LANES, width, block)
    for i in range(height):
        out = singles(record.out_gram) + ((1 + lower * SPAN + i) * (columns + 1) + 1 + upper * SPAN)
        products = singles(work + i * WIDTH)
        for j in range(SPAN if upper < lower else i + 1):
            out[j] += products[j]
