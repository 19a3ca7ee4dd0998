"""Bring a tile of rows into the work space: find, read, weigh and shift them."""

import math

from ....problem import Omit
from ..simd.job import ROWS, Job
from ..simd.places import clear
from ..simd.stage import call_at, stage
from ..simd.vector import LANES, Vectors, any_lane, doubles, integers, splat, sqrt, where

_OMIT_IN_X = int(Omit.IN_X)


@stage
def prepare(job: Job, work: Vectors) -> None:
    """Set up a thread's work space: the tables for `gather`, and zeros in the padding columns."""
    at = job.at
    table = integers(work + at.tables)
    for operand in range(3):  # weights, X, y
        columns = 1 if operand == 0 else at.features if operand == 1 else at.targets
        for n in range(at.tile_rows):
            for c in range(columns):
                table[n * columns + c] = c * at.tile_step + n
        table = table + at.tile_rows * columns
    clear(work + (at.tile + at.columns * at.tile_step), (at.gram_rows - at.columns) * at.tile_step)


@stage
def gather_tile(job: Job, work: Vectors, row: int, rows: int, spacing: int, stop: int) -> None:
    """Read `rows` rows from row + lane * spacing on, as they are. No lane starts at `stop` or later."""
    at = job.at
    tile, step, bases = work + at.tile, at.tile_step, integers(work + at.bases)
    count_up = integers(work + at.tables)
    # Prefetch the next tile: more rows of these problems, or the first rows of the next ones.
    rows_on, problems_on = max(rows, spacing * LANES), 0
    if spacing == 0 and row + rows == stop:
        rows_on, problems_on = -row, LANES
    for operand in range(3):
        source, base, first, columns = job.weights, bases + 2 * LANES, 0, 1
        if operand == 1:
            source, base, first, columns = job.x, bases, 1, at.features
        elif operand == 2:
            source, base, first, columns = job.y, bases + LANES, at.terms, at.targets
        ahead = rows_on * source.row_step + problems_on * source.batch_step
        out, table = tile + first * step, count_up + first * at.tile_rows
        if source.address:
            arguments = source, base, row, spacing, stop - 1, rows, columns, ahead, out, step, table, count_up
            call_at(source.read, arguments)


@stage
def load_rows(job: Job, work: Vectors, row: int, rows: int, spacing: int, stop: int) -> bool:
    """Gather a tile, give its absent rows weight 0, and count the others.

    Lanes that would start at `stop` or later get weight 0. Returns whether any weight may differ
    from 1.
    """
    at = job.at
    tile, step, state = work + at.tile, at.tile_step, work + at.state
    gather_tile(job, work, row, rows, spacing, stop)
    if not job.weights.address:
        for n in range(rows):
            tile[n] = splat(1.0)
        if not job.omit and row + (LANES - 1) * spacing < stop:
            state[ROWS] += float(rows)
            return False
    for lane in range(LANES):
        if row + lane * spacing >= stop:
            for n in range(rows):
                doubles(tile + n)[lane] = 0.0
    if job.omit:
        for c in range(1, at.terms if job.omit == _OMIT_IN_X else at.columns):
            column = tile + c * step
            for n in range(rows):
                valid = (tile[n] > 0.0) & (tile[n] < math.inf)
                tile[n] = where((column[n] != column[n]) & valid, 0.0, tile[n])
    count = state[ROWS]
    for n in range(rows):
        count += where(tile[n] != 0.0, 1.0, 0.0)
    state[ROWS] = count
    return True


@stage
def load_tile(job: Job, work: Vectors, row: int, rows: int, spacing: int, stop: int) -> bool:
    """`load_rows` with the roots of the weights. That of one that is negative or not finite spoils its lane."""
    if not load_rows(job, work, row, rows, spacing, stop):
        return False
    tile, fractional = work + job.at.tile, splat(0.0)
    for n in range(rows):
        fractional = where((tile[n] != 0.0) & (tile[n] != 1.0), 1.0, fractional)
    if any_lane(fractional != 0.0):  # masks need no root
        for n in range(rows):
            tile[n] = sqrt(tile[n])
    return True


@stage
def estimate_shift(job: Job, work: Vectors, rows: int, earlier: Vectors) -> None:
    """In lanes that had no rows before this tile, shift by the weighted mean of its first rows.

    As a running mean it is exact for a constant column. `earlier[0]` counts the rows before the
    tile. The weight behind the estimate is left in shift[0].
    """
    tile, step, shift, columns = (work + job.at.tile, job.at.tile_step, work + job.at.shift, job.at.columns)
    unset, total = earlier[0] == 0.0, splat(0.0)
    for n in range(rows):
        if not any_lane(unset & (total == 0.0) if n >= job.shift_rows else unset):
            break
        weight = where(unset, tile[n] * tile[n], 0.0)
        total += weight
        share = weight / total
        for c in range(1, columns):
            shift[c] = where(weight > 0.0, shift[c] + (tile[c * step + n] - shift[c]) * share, shift[c])
    shift[0] = total


@stage
def shift_tile(job: Job, work: Vectors, rows: int, weighted: bool) -> None:
    """Subtract the shift and multiply by the root of the weight. Absent rows become zero."""
    tile, step, shifts = work + job.at.tile, job.at.tile_step, work + job.at.shift
    for c in range(1, job.at.columns if weighted or job.intercept else 0):
        column, shift = tile + c * step, shifts[c]
        if weighted:
            for n in range(rows):
                column[n] = where(tile[n] != 0.0, (column[n] - shift) * tile[n], 0.0)
        else:
            for n in range(rows):
                column[n] -= shift


@stage
def next_tile(job: Job, work: Vectors, row: int, settle_shift: bool) -> int:
    """Load and shift the tile at `row`, with one problem in each lane. Returns its rows."""
    rows, earlier = min(job.at.tile_rows, job.rows - row), work + job.at.scratch
    earlier[0] = work[job.at.state + ROWS]
    weighted = load_tile(job, work, row, rows, 0, job.rows)
    if settle_shift and job.intercept and any_lane(earlier[0] == 0.0):
        estimate_shift(job, work, rows, earlier)
    shift_tile(job, work, rows, weighted)
    return rows


@stage
def subtract_fit(job: Job, work: Vectors, rows: int) -> None:
    """Replace the tile's targets by their residuals, four rows at a time."""
    tile, step, terms = work + job.at.tile, job.at.tile_step, job.at.terms
    for k in range(job.at.targets):
        coef = work + (job.at.coef + k * terms)
        for n in range(0, rows, 4):
            target = tile + ((terms + k) * step + n)
            r0, r1, r2, r3 = target[0], target[1], target[2], target[3]
            for j in range(terms):
                x, slope = tile + (j * step + n), coef[j]
                r0, r1, r2, r3 = (r0 - x[0] * slope, r1 - x[1] * slope, r2 - x[2] * slope, r3 - x[3] * slope)
            target[0], target[1], target[2], target[3] = r0, r1, r2, r3
