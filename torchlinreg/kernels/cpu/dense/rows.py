"""Bring rows into a tile: read, weigh and centre them, and subtract a fit."""

import math

import torch

from ....problem import Omit
from ..simd.copying import copy_for
from ..simd.job import VECTOR_BYTES, Operand
from ..simd.matmul import WIDTH, multiply
from ..simd.places import clear
from ..simd.stage import call_at, stage
from ..simd.vector import (
    LANES,
    Doubles,
    Vectors,
    address_of,
    any_lane,
    doubles,
    integers,
    lane_numbers,
    splat,
    sqrt,
    sum_lanes,
    where,
)
from .record import DEPTH, PANEL, Dense

copy_doubles = copy_for(torch.float64)
OMIT_IN_Y = int(Omit.IN_X_OR_Y)
# Up to this many targets, a row's residuals are dot products.
FEW_TARGETS = 3


@stage
def transpose(source: Doubles, step: int, out: Doubles, out_step: int, lines: int, columns: int) -> None:
    """out[i, c] = source[c, i]. The steps count vectors."""
    copy_doubles(address_of(source), 8, step * VECTOR_BYTES, address_of(out), out_step * VECTOR_BYTES, lines, columns)


@stage
def load_columns(
    source: Operand, base: int, row: int, rows: int, first: int, count: int, tile: Vectors, step: int, at: int
) -> None:
    """Copy `count` columns to the tile's columns from `at` on. The rest of their last vector is zero."""
    last = (at + count - 1) // LANES
    for n in range(rows if (at + count) % LANES and last * LANES >= at else 0):
        tile[n * step + last] = splat(0.0)
    address, out = base + row * source.row_step + first * source.column_step, address_of(doubles(tile) + at)
    call_at(source.read, (address, source.row_step, source.column_step, out, step * VECTOR_BYTES, rows, count))


@stage
def load_weights(dense: Dense, work: Vectors, row: int, rows: int, out: Vectors) -> None:
    """Past the last row they are 0. One that is negative or not finite becomes NaN."""
    source = dense.job.weights
    if source.address:
        base = integers(work + dense.job.at.bases)[2 * LANES] + row * source.row_step
        call_at(source.read, (base, 0, source.row_step, address_of(out), 0, 1, rows))
    for v in range((rows + LANES - 1) // LANES):
        weight = where((out[v] >= 0.0) & (out[v] < math.inf), out[v], math.nan) if source.address else splat(1.0)
        out[v] = where(lane_numbers() < float(rows - v * LANES), weight, 0.0)


@stage
def drop_gaps(tile: Vectors, step: int, rows: int, width: int, weights: Doubles) -> None:
    """Give weight 0 to the rows that hold a NaN."""
    for n in range(rows):
        found = splat(0.0)
        for v in range(width):
            found = where(tile[n * step + v] == tile[n * step + v], found, 1.0)
        weights[n] *= 0.0 if any_lane(found != 0.0) else 1.0


@stage
def sum_weights(weights: Vectors, rows: int, roots: Vectors, totals: Doubles) -> None:
    """Take the roots, and set totals[:2] to the weight and the count of usable rows."""
    total, count = splat(0.0), splat(0.0)
    for v in range((rows + LANES - 1) // LANES):
        weight = weights[v]
        total, count = total + weight, count + where(weight != 0.0, 1.0, 0.0)
        roots[v] = sqrt(weight) if any_lane((weight != 0.0) & (weight != 1.0)) else weight
    totals[0], totals[1] = sum_lanes(total), sum_lanes(count)


@stage
def zero_absent(tile: Vectors, step: int, rows: int, width: int, weights: Doubles) -> None:
    for n in range(rows):
        if weights[n] == 0.0:
            clear(tile + n * step, width)


@stage
def load_tile(dense: Dense, work: Vectors, row: int, rows: int, target: int, targets: int, totals: Doubles) -> None:
    """Fill the tile with all of X and some targets, and its weights and roots. Absent rows are zero."""
    job, step = dense.job, dense.step
    bases, tile, weights = integers(work + job.at.bases), work + dense.at_tile, work + dense.at_weights
    load_weights(dense, work, row, rows, weights)
    load_columns(job.x, bases[0], row, rows, 0, dense.features, tile, step, 0)
    if job.omit:
        drop_gaps(tile, step, rows, dense.x_width, doubles(weights))
    load_columns(job.y, bases[LANES], row, rows, target, targets, tile, step, dense.y_at)
    if job.omit == OMIT_IN_Y and dense.targets:
        if not targets:
            load_columns(job.y, bases[LANES], row, rows, 0, 1, tile, step, dense.y_at)
        drop_gaps(tile + dense.y_at // LANES, step, rows, 1, doubles(weights))
    sum_weights(weights, rows, work + dense.at_roots, totals)
    if totals[1] < rows:
        zero_absent(tile, step, rows, (dense.y_at + targets + LANES - 1) // LANES, doubles(weights))


@stage
def find_means(
    tile: Vectors, step: int, rows: int, width: int, weights: Doubles, total: float, origin: Vectors, drift: Vectors
) -> None:
    """Each column's mean, as a rounded `origin` and what that misses. It is exact for a constant column.

    With a `total` weight of 0 both are 0.
    """
    heaviest, share = 0, 1.0 / total
    for n in range(rows):
        heaviest = n if weights[n] > weights[heaviest] else heaviest
    for v in range(width):
        column, about, mean = tile + v, tile[heaviest * step + v], splat(0.0)
        for _ in range(2 if total else 0):
            about += mean
            even, odd = splat(0.0), (column[0] - about) * (weights[0] * share) if rows & 1 else splat(0.0)
            for n in range(rows & 1, rows, 2):
                even += (column[n * step] - about) * (weights[n] * share)
                odd += (column[(n + 1) * step] - about) * (weights[n + 1] * share)
            mean = even + odd
        origin[v], drift[v] = about if total else splat(0.0), mean


@stage
def centre_tile(
    tile: Vectors, step: int, rows: int, width: int, roots: Doubles, origin: Vectors, drift: Vectors
) -> None:
    for v in range(width):
        column, about, rest = tile + v, origin[v], drift[v]
        for n in range(rows):
            column[n * step] = ((column[n * step] - about) - rest) * roots[n]


@stage
def shift_tile(
    tile: Vectors, step: int, rows: int, width: int, roots: Doubles, shift: Vectors, sums: Vectors, squares: Vectors
) -> None:
    """Subtract `shift` and multiply by the roots. Add up the columns' weighted sums and squares."""
    for v in range(width):
        column, about = tile + v, shift[v]
        sum_a, sum_b, squares_a, squares_b = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
        if rows & 1:
            column[0] = a = (column[0] - about) * roots[0]
            sum_a, squares_a = a * roots[0], a * a
        for n in range(rows & 1, rows, 2):
            a, b = (column[n * step] - about) * roots[n], (column[(n + 1) * step] - about) * roots[n + 1]
            column[n * step], column[(n + 1) * step] = a, b
            sum_a, sum_b = sum_a + a * roots[n], sum_b + b * roots[n + 1]
            squares_a, squares_b = squares_a + a * a, squares_b + b * b
        sums[v], squares[v] = sums[v] + (sum_a + sum_b), squares[v] + (squares_a + squares_b)


@stage
def subtract_fit(
    tile: Vectors, step: int, rows: int, columns: int, coef: Vectors, coef_step: int, targets: int,
    out: Vectors, out_step: int, scratch: Vectors,
) -> None:  # fmt: skip
    """out[n, k] -= tile[n, :columns] @ coef[k, :columns]. The rest of both last vectors must be zero."""
    for k in range(targets if targets <= FEW_TARGETS else 0):
        line, width = coef + k * coef_step, (columns + LANES - 1) // LANES
        for n in range(0, rows, 2):
            upper, lower = tile + n * step, tile + min(n + 1, rows - 1) * step
            a, b = splat(0.0), splat(0.0)
            for v in range(width):
                a, b = a + upper[v] * line[v], b + lower[v] * line[v]
            doubles(out + n * out_step)[k] -= sum_lanes(a)
            if n + 1 < rows:
                doubles(out + (n + 1) * out_step)[k] -= sum_lanes(b)
    for k in range(0, 0 if targets <= FEW_TARGETS else targets, PANEL):
        count = min(PANEL, targets - k)
        for c in range(0, columns, DEPTH):
            depth, width = min(DEPTH, columns - c), (count + LANES - 1) // LANES
            transpose(doubles(coef + k * coef_step) + c, coef_step, doubles(scratch), WIDTH, depth, count)
            left, here = doubles(tile) + c, out + k // LANES
            multiply(left, step * LANES, 1, scratch, WIDTH, here, out_step, rows, depth, width, -1.0, True)


@stage
def subtract_fitted(
    dense: Dense, work: Vectors, state: Vectors, sums: Vectors, rows: int, first: int, targets: int
) -> None:
    """Turn the targets beside a centred tile into their weighted residuals, and add those to y's totals."""
    tile, step, roots, own = work + dense.at_tile, dense.step, doubles(work + dense.at_roots), first // LANES
    y, width, coef = (
        tile + dense.x_width,
        (targets + LANES - 1) // LANES,
        state + (dense.coef + first * dense.coef_step),
    )
    centre_tile(
        y, step, rows, width, roots, state + (dense.origin + dense.x_width + own), state + (dense.offsets + own)
    )
    subtract_fit(tile, step, rows, dense.features, coef, dense.coef_step, targets, y, step, work + dense.at_scratch)
    multiply(roots, 0, 1, y, step, sums + (dense.y_totals + own), 0, 1, rows, width, 1.0, True)
