"""The stages of `evaluation` that sum a tile's residuals into the MSE or R².

Each lane keeps sums of its own, so an item ends by joining its lanes, and `finish_scores` joins the segments.
"""

import math
from typing import Any

import torch
from numba.extending import register_jitable

from ..simd.copying import copy_for
from ..simd.job import VECTOR_BYTES
from ..simd.places import clear
from ..simd.stage import call_at, stage
from ..simd.vector import (
    LANES,
    Vectors,
    address_of,
    any_lane,
    doubles,
    fetch_add,
    integers,
    lane_numbers,
    splat,
    vectors,
    where,
)
from .evaluation import locate
from .record import OUT, R2, SUMS, Evaluation, X

copy_doubles = copy_for(torch.float64)


@register_jitable
def join(a: Any, b: Any) -> Any:
    """Join the (weight, anchor, mean less the anchor, squares about the mean) of two sets of rows.

    The anchor is a value of y from the heavier set. So a constant has no spread at all, and a y far
    from zero loses no digits.
    """
    swap, total = b[0] > a[0], a[0] + b[0]
    gap = (b[1] - a[1]) + (b[2] - a[2])
    move = gap * where(total > 0.0, where(swap, a[0], b[0]) / total, 0.0)
    spread = a[3] + b[3] + move * gap * where(swap, b[0], a[0])
    return total, where(swap, b[1], a[1]), where(swap, b[2] - move, a[2] + move), spread


@stage
def drop_gaps(job: Evaluation, work: Vectors, line: int, row: int, weights: Vectors, residuals: Vectors) -> None:
    """Of the rows from `row` on whose residual is NaN, give weight 0 to those with a NaN in X."""
    copied = doubles(work + job.at_centre)
    for n in range(LANES):
        if doubles(weights)[n] > 0.0 and math.isnan(doubles(residuals)[n]):
            address = integers(work)[X] + line * job.x_line + (row + n) * job.x_row
            call_at(job.copy_x, (address, 0, job.x_column, address_of(copied), 0, 1, job.features))
            for c in range(job.features):
                if math.isnan(copied[c]):
                    doubles(weights)[n] = 0.0
                    break


@stage
def add_tile(job: Evaluation, work: Vectors, row: int, rows: int, lines: int) -> None:
    """Add the tile to `sums`, which is (SUMS, lines in whole vectors). A bad weight becomes NaN."""
    step, zero, spare = (lines + LANES - 1) // LANES * LANES, splat(0.0), work + job.at_lanes
    weighted, omit, with_spread = job.weights != 0, job.omit, job.kind == R2
    for line in range(lines):
        rise, ys = work + (job.at_rise + line * job.step), work + (job.at_y + line * job.step)
        weights, level = work + (job.at_weights + line * job.step * (job.weights_line != 0)), work + job.at_level
        base, offset = doubles(level)[2 * line], doubles(level)[2 * line + 1]
        errors, total, own = zero, zero, (zero, zero, zero, zero)
        for v in range((rows + LANES - 1) // LANES):
            y, weight = ys[v], splat(1.0)
            if weighted:
                weight = where((weights[v] >= 0.0) & (weights[v] < math.inf), weights[v], math.nan)
            if (v + 1) * LANES > rows:
                weight = where(lane_numbers() < float(rows - v * LANES), weight, 0.0)
            residual = (y - base) - (rise[v] + offset)
            if omit:
                weight = where(y == y, weight, weight * 0.0)
                if any_lane((residual != residual) & (weight > 0.0)):
                    spare[0], spare[1] = weight, residual
                    drop_gaps(job, work, line, row + v * LANES, spare, spare + 1)
                    weight = spare[0]
            errors, total = errors + where(weight != 0.0, residual * residual, 0.0) * weight, total + weight
            if with_spread:
                own = join(own, (weight, where(weight != 0.0, y, 0.0), zero, zero))
        sums = work + (job.at_sums + line)
        if with_spread:
            own = join((sums[step], sums[2 * step], sums[3 * step], sums[4 * step]), own)
            sums[2 * step], sums[3 * step], sums[4 * step] = own[1], own[2], own[3]
        sums[0], sums[step] = sums[0] + errors, sums[step] + total


@stage
def join_parts(job: Evaluation, sums: Vectors, parts: int, part_step: int, step: int) -> None:
    """Join `parts` sets of sums into the first. Each is (SUMS, `step` vectors), with a line in each lane."""
    for part in range(1, parts):
        for v in range(step):
            a, b = sums + v, sums + (part * part_step + v)
            if job.kind == R2:
                mine = a[step], a[2 * step], a[3 * step], a[4 * step]
                _, a[2 * step], a[3 * step], a[4 * step] = join(mine, (b[step], b[2 * step], b[3 * step], b[4 * step]))
            a[0], a[step] = a[0] + b[0], a[step] + b[step]


@stage
def write_scores(job: Evaluation, work: Vectors, sums: Vectors, lines: int) -> None:
    """Infinite errors stay infinite. Without any weight, or for R² of a constant, the score is NaN."""
    step = (lines + LANES - 1) // LANES
    for v in range(step):
        errors, divisor = sums[v], sums[v + step * (4 if job.kind == R2 else 1)]
        ratio = where(errors < math.inf, where(divisor != 0.0, errors / divisor, math.nan), errors)
        sums[v] = 1.0 - ratio if job.kind == R2 else ratio
        if any_lane((ratio - ratio != 0.0) & (lane_numbers() < float(lines - v * LANES))):
            fetch_add(integers(job), 1)
    call_at(job.copy_out, (address_of(sums), 0, 8, integers(work)[OUT], 0, 1, lines))


@stage
def score_tile(job: Evaluation, work: Vectors, item: int, row: int, rows: int, lines: int) -> None:
    """After an item's last tile, its scores are written or its sums go to `partials`."""
    step, start = (lines + LANES - 1) // LANES, item % job.segments * job.segment_rows
    size = step * (SUMS if job.kind == R2 else 2)
    if row == start:
        clear(work + job.at_sums, size * LANES)
    add_tile(job, work, row, rows, lines)
    if row + rows < min(start + job.segment_rows, job.rows):
        return
    sums, parts = work + job.at_lanes, min(LANES, job.rows)
    copy_doubles(
        address_of(work + job.at_sums), 8, VECTOR_BYTES, address_of(sums), size * VECTOR_BYTES, parts, size * LANES
    )
    join_parts(job, sums, parts, size, step)
    if job.segments == 1:
        write_scores(job, work, sums, lines)
        return
    for v in range(size):
        vectors(job.partials)[item * job.partial_size + v] = sums[v]


@stage
def finish_scores(job: Evaluation, work: Vectors, block: int, fresh: bool) -> None:
    """A task is one block of lines."""
    lines, sums = locate(job, work, block), vectors(job.partials) + block * job.segments * job.partial_size
    join_parts(job, sums, job.segments, job.partial_size, (lines + LANES - 1) // LANES)
    write_scores(job, work, sums, lines)
