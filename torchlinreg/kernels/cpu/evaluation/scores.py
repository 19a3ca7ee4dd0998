"""The stages of `evaluation` that sum a tile's residuals into the MSE or R².

Each lane, or each group, keeps sums of its own. An item ends by laying those out with a score in each lane, as
(job.sums, scores in whole vectors), and `finish_scores` joins the segments.
"""

import math
from typing import Any

import torch
from numba.extending import register_jitable

from ....problem import formulas
from ....problem.tolerances import RANGE
from ..simd.copying import copy_for
from ..simd.job import VECTOR_BYTES
from ..simd.places import clear
from ..simd.stage import call_at, stage, variant_name
from ..simd.vector import LANES, Vectors, address_of, any_lane, doubles, integers, lane_numbers, splat, vectors, where
from .record import N_ROWS, OUT, SUMS, Evaluation, X
from .tiles import locate


@register_jitable
def _scalar_where(condition: Any, yes: Any, no: Any) -> Any:
    return yes if condition else no


MAX_TOTAL = RANGE**0.25  # as in `problem.weights`
copy_doubles = copy_for(torch.float64)
error_ratio = register_jitable(formulas.rebound(formulas.error_ratio, where=where))
join_lanes = register_jitable(formulas.rebound(formulas.join_spreads, where=where))
join_scalars = register_jitable(forceinline=True)(formulas.rebound(formulas.join_spreads, where=_scalar_where))


@stage
def drop_rows(job: Evaluation, work: Vectors, line: int, row: int, values: Vectors) -> None:
    """Give weight 0 to the rows that a NaN in X makes absent, and to those that `Windows` leaves out.

    `values` holds the weights, the residuals and y of the LANES rows from `row` on.
    """
    weights, residuals, y = doubles(values), doubles(values + 1), doubles(values + 2)
    bases, x = integers(work), doubles(work + job.at_centre)
    for n in range(LANES):
        if not weights[n] > 0.0:
            continue
        gap, finite = False, abs(y[n]) < math.inf
        if not abs(residuals[n]) < math.inf:
            address = bases[X] + line * job.x_line + (row + n) * job.x_row
            call_at(job.copy_x, (address, 0, job.x_column, address_of(x), 0, 1, job.features))
            for c in range(job.features):
                gap, finite = gap | (x[c] != x[c]), finite & (abs(x[c]) < math.inf)
        if gap and job.omit:
            weights[n] = 0.0
        elif job.n_rows and (finite or not job.strict):
            fit = row + n - job.lag
            if fit < 0 or integers(bases[N_ROWS] + line * job.n_rows_line + fit * job.n_rows_fit)[0] < job.min_rows:
                weights[n] = 0.0


def _add_tile_for(own_fits: bool) -> Any:
    def add_tile(job: Evaluation, work: Vectors, row: int, rows: int, lines: int) -> None:
        """Add the tile to the lanes' sums, which are (SUMS, lines in whole vectors). A bad weight becomes NaN.

        For groups it only leaves the weighted squares in `rise`, and the weights in `base`.
        """
        step, zero, spare = (lines + LANES - 1) // LANES * LANES, splat(0.0), work + job.at_lanes
        weighted, omit, with_spread = job.weights != 0, job.omit, job.sums == SUMS
        grouped, windows = own_fits and job.table != 0, own_fits and job.n_rows != 0
        # A window with too few rows has NaN residuals, unless its fit has been edited.
        may_drop, may_be_edited = omit != 0 or windows, windows and not job.intercept
        for line in range(lines):
            rise, ys = work + (job.at_rise + line * job.step), work + (job.at_y + line * job.step)
            weights, level = work + (job.at_weights + line * job.step * (job.weights_line != 0)), work + job.at_level
            bases, base = work + (job.at_base + line * job.step), splat(doubles(level)[2 * line])
            offset = 0.0 if own_fits else doubles(level)[2 * line + 1]
            errors, total, own = zero, zero, (zero, zero, zero, zero)
            for v in range((rows + LANES - 1) // LANES):
                y, weight = ys[v], splat(1.0)
                if weighted:
                    weight = where((weights[v] >= 0.0) & (weights[v] < math.inf), weights[v], math.nan)
                if (v + 1) * LANES > rows:
                    weight = where(lane_numbers() < float(rows - v * LANES), weight, 0.0)
                residual = (y - (bases[v] if own_fits else base)) - (rise[v] + offset)
                if may_drop:
                    weight = where(y == y, weight, weight * 0.0) if omit else weight
                    if may_be_edited or any_lane((residual != residual) & (weight > 0.0)):
                        spare[0], spare[1], spare[2] = weight, residual, y
                        drop_rows(job, work, line, row + v * LANES, spare)
                        weight = spare[0]
                squares = where(weight != 0.0, residual * residual, 0.0) * weight
                if grouped:
                    rise[v], bases[v] = squares, weight
                    continue
                errors, total = errors + squares, total + weight
                if with_spread:
                    own = join_lanes(own, (weight, where(weight != 0.0, y, 0.0), zero, zero))
            if grouped:
                continue
            sums = work + (job.at_sums + line)
            if with_spread:
                own = join_lanes((sums[step], sums[2 * step], sums[3 * step], sums[4 * step]), own)
                sums[2 * step], sums[3 * step], sums[4 * step] = own[1], own[2], own[3]
            sums[0], sums[step] = sums[0] + errors, sums[step] + total

    return stage(add_tile, variant_name(own_fits))


add_tile, add_tile_of_own_fits = _add_tile_for(False), _add_tile_for(True)


@stage
def join_parts(job: Evaluation, sums: Vectors, parts: int, part_step: int, step: int) -> None:
    """Join `parts` sets of sums into the first. Each is (job.sums, `step` vectors), with a score in each lane."""
    for part in range(1, parts):
        for v in range(step):
            a, b = sums + v, sums + (part * part_step + v)
            if job.sums == SUMS:
                mine = a[step], a[2 * step], a[3 * step], a[4 * step]
                theirs = b[step], b[2 * step], b[3 * step], b[4 * step]
                _, a[2 * step], a[3 * step], a[4 * step] = join_lanes(mine, theirs)
            a[0], a[step] = a[0] + b[0], a[step] + b[step]


@stage
def write_scores(job: Evaluation, work: Vectors, sums: Vectors, scores: int) -> None:
    """A score whose total weight is out of range is NaN."""
    step = (scores + LANES - 1) // LANES
    for v in range(step):
        weight, ratio = sums[v + step], error_ratio(sums[v], sums[v + step * (job.sums - 1)])
        ratio = where((weight < 1 / MAX_TOTAL) | (weight > MAX_TOTAL), math.nan, ratio)
        sums[v] = 1.0 - ratio if job.sums == SUMS else ratio
    call_at(job.copy_out, (address_of(sums), 0, 8, integers(work)[OUT], 0, 1, scores))


@stage
def score_tile(job: Evaluation, work: Vectors, item: int, row: int, rows: int, lines: int) -> None:
    """After an item's last tile, its scores are written or its sums go to `partials`."""
    step, start = (lines + LANES - 1) // LANES, item % job.segments * job.segment_rows
    size = step * job.sums
    if row == start:
        clear(work + job.at_sums, size * LANES)
    if job.fits:
        add_tile_of_own_fits(job, work, row, rows, lines)
    else:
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
def score_groups(job: Evaluation, work: Vectors, item: int, row: int, rows: int, lines: int) -> None:
    """`score_tile` with sums (groups, lines, job.sums), so that a row adds to one place in memory.

    The tile has all the targets, and the sums always go to `partials`.
    """
    start, count, all_sums = item * job.segment_rows, job.sums, doubles(work + job.at_sums)
    if row == start:
        clear(work + job.at_sums, job.partial_size)
    add_tile_of_own_fits(job, work, row, rows, lines)
    fits = integers(work + job.at_fits)
    for line in range(lines):
        squares, y = doubles(work + (job.at_rise + line * job.step)), doubles(work + (job.at_y + line * job.step))
        weights = doubles(work + (job.at_base + line * job.step))
        for n in range(rows):
            sums, weight = all_sums + (fits[n] * lines + line) * count, weights[n]
            if count == SUMS and weight > 0.0:
                before = sums[1], sums[2], sums[3], sums[4]
                _, sums[2], sums[3], sums[4] = join_scalars(before, (weight, y[n], -0.0, -0.0))
            sums[0], sums[1] = sums[0] + squares[n], sums[1] + weight
    if row + rows == min(start + job.segment_rows, job.rows):
        size = job.partial_size * VECTOR_BYTES
        out = job.partials + item * size
        copy_doubles(address_of(all_sums), 8, 8 * count, out, size // count, count, job.fits * lines)


@stage
def finish_scores(job: Evaluation, work: Vectors, block: int, fresh: bool) -> None:
    """A task is one block of lines."""
    scores = locate(job, work, block) * (job.fits if job.table else 1)
    sums = vectors(job.partials) + block * job.segments * job.partial_size
    join_parts(job, sums, job.segments, job.partial_size, (scores + LANES - 1) // LANES)
    write_scores(job, work, sums, scores)
