"""Solve a wide problem as `portable.dual` does. A tile holds all the rows of some columns.

`y`, `duals` and `change` have a line for each row, and so have the sums of a refinement. `stats` has
four lines of targets: 1 where y is not constant, then for each segment `moved`, `size` and the offset.
"""

from ..simd.certificates import judge_cancellation, judge_rows, judge_step
from ..simd.matmul import WIDTH, multiply
from ..simd.places import clear, ridge_of
from ..simd.stage import stage
from ..simd.vector import (
    LANES,
    Vectors,
    address_of,
    any_lane,
    doubles,
    integers,
    lane_numbers,
    largest_lane,
    splat,
    sum_lanes,
    where,
)
from .gram import add_gram, band_edge, clear_lines, compare_data
from .record import (
    CONTRACTION,
    DEPTH,
    EVERYTHING,
    FOURTHS,
    HEAVIEST,
    KNOWN,
    NOTHING,
    PANEL,
    ROWS,
    SCALES,
    USABLE,
    WEIGHT,
    Dense,
)
from .results import rank_targets, write_fits
from .rows import (
    OMIT_IN_Y,
    centre_tile,
    drop_gaps,
    find_means,
    load_columns,
    load_weights,
    subtract_fit,
    sum_weights,
    transpose,
    zero_absent,
)
from .triangular import solve_factored


@stage
def sum_squares(tile: Vectors, step: int, rows: int, width: int, out: Vectors) -> None:
    for v in range(width):
        total = splat(0.0)
        for n in range(rows):
            total += tile[n * step + v] * tile[n * step + v]
        out[v] = total


@stage
def weigh_rows(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """Find the weights, and centre y. The weights follow the roots."""
    job, rows, width, y_step = dense.job, dense.order, dense.y_width, dense.y_width | 1
    bases, tile, y = integers(work + job.at.bases), work + dense.at_tile, state + dense.y
    weights, scalars = state + (dense.roots + dense.gram_step), doubles(state + dense.scalars)
    compare_data(dense, work, state)
    integers(state)[KNOWN] = EVERYTHING if integers(state)[KNOWN] else NOTHING  # the sums are of X alone
    load_weights(dense, work, 0, rows, weights)
    for first in range(0, dense.features if job.omit else 0, DEPTH):
        count = min(DEPTH, dense.features - first)
        load_columns(job.x, bases[0], 0, rows, first, count, tile, dense.step, 0)
        drop_gaps(tile, dense.step, rows, (count + LANES - 1) // LANES, doubles(weights))
    load_columns(job.y, bases[LANES], 0, rows, 0, dense.targets, y, y_step, 0)
    drop_gaps(y, y_step, rows if job.omit == OMIT_IN_Y else 0, 1, doubles(weights))
    sum_weights(weights, rows, state + dense.roots, scalars + WEIGHT)
    zero_absent(y, y_step, rows, width, doubles(weights))
    origin, drift = state + (dense.origin + dense.x_width), state + (dense.drift + dense.x_width)
    find_means(y, y_step, rows, width, doubles(weights), scalars[WEIGHT] if job.intercept else 0.0, origin, drift)
    centre_tile(y, y_step, rows, width, doubles(state + dense.roots), origin, drift)
    sum_squares(y, y_step, rows, width, state + (dense.centred + dense.x_width))
    for v in range(width):
        varies = splat(0.0)
        for n in range(rows):
            varies = where(y[n * y_step + v] != 0.0, 1.0, varies)
        state[dense.stats + v] = varies


@stage
def load_run(dense: Dense, work: Vectors, state: Vectors, first: int, count: int, centres: Vectors) -> None:
    """Fill the tile with centred columns. Unless `centres` is the state itself, their means are found and put there."""
    job, rows, tile, width = dense.job, dense.order, work + dense.at_tile, (count + LANES - 1) // LANES
    weights, scalars = doubles(state + (dense.roots + dense.gram_step)), doubles(state + dense.scalars)
    load_columns(job.x, integers(work + job.at.bases)[0], 0, rows, first, count, tile, dense.step, 0)
    zero_absent(tile, dense.step, rows if scalars[ROWS] < rows else 0, width, weights)
    origin, drift = state + (dense.origin + first // LANES), state + (dense.drift + first // LANES)
    if address_of(centres) != address_of(state):
        origin, drift = centres, centres + DEPTH // LANES
        find_means(tile, dense.step, rows, width, weights, scalars[WEIGHT] if job.intercept else 0.0, origin, drift)
    centre_tile(tile, dense.step, rows, width, doubles(state + dense.roots), origin, drift)


@stage
def sum_columns(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """A step is one band of one segment. The first band also keeps the columns' means and squares."""
    if integers(state)[KNOWN]:
        return
    segment, band = divmod(step, dense.bands)
    sums, top, bottom = (
        state + (dense.sums + segment * dense.sums_size),
        band_edge(dense, band),
        band_edge(dense, band + 1),
    )
    tile, turned, centres = work + dense.at_tile, work + dense.at_other, work + dense.at_scratch
    clear_lines(sums, dense.gram_step, top, bottom)
    stop = min((segment + 1) * dense.segment_length, dense.features) if band == 0 or top < bottom else 0
    for c in range(min(DEPTH, dense.features) if dense.order % LANES else 0):
        turned[c * dense.gram_step + dense.order // LANES] = splat(0.0)
    for first in range(segment * dense.segment_length, stop, DEPTH):
        count, at = min(DEPTH, stop - first), first // LANES
        load_run(dense, work, state, first, count, centres)
        width = 0 if band else (count + LANES - 1) // LANES
        sum_squares(tile, dense.step, dense.order, width, state + (dense.raw + at))
        for v in range(width):
            state[dense.origin + at + v], state[dense.drift + at + v] = centres[v], centres[DEPTH // LANES + v]
        transpose(doubles(tile), dense.step, doubles(turned), dense.gram_step, count, dense.order)
        x, step = dense.job.x, dense.gram_step
        later, more = (
            integers(work + dense.job.at.bases)[0] + (first + count) * x.column_step,
            min(count, stop - first - count),
        )
        add_gram(turned, step, count, top, bottom, sums, step, x, later, dense.order * (more > 0), more)


@stage
def fill_in(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """Sum up the columns, and set up the factorisation with its singular directions filled in."""
    scalars, ridge, roots = doubles(state + dense.scalars), ridge_of(dense.job, work), doubles(state + dense.roots)
    trace, scales, heaviest, fourths = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
    for v in range(dense.x_width):
        squares, origin = state[dense.raw + v], state[dense.origin + v]
        trace, scales = trace + squares, scales + squares + origin * scalars[WEIGHT] * origin
        state[dense.centred + v] = squares = where(
            lane_numbers() < float(dense.features - v * LANES), squares + ridge, 0.0
        )
        heaviest, fourths = where(squares > heaviest, squares, heaviest), fourths + squares * squares
    scalars[SCALES], scalars[HEAVIEST] = sum_lanes(scales), largest_lane(heaviest)
    scalars[FOURTHS], typical = sum_lanes(fourths) / scalars[ROWS], sum_lanes(trace) / scalars[ROWS] + ridge
    for n in range(dense.order):
        along = roots[n] * typical / scalars[WEIGHT] if dense.job.intercept else 0.0
        square = doubles(state + (dense.sums + n * dense.gram_step))[n]
        doubles(state + dense.left)[n] = -along
        doubles(state + dense.diagonal)[n] = square + (ridge if roots[n] else typical) + along * roots[n]


@stage
def solve_duals(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """A step is a panel of targets. The first one also certifies the factor."""
    job, rows, y_step, z, ridge = (
        dense.job,
        dense.order,
        dense.y_width | 1,
        work + dense.at_scratch,
        ridge_of(dense.job, work),
    )
    width, scalars = min(WIDTH, dense.y_width - step * WIDTH), doubles(state + dense.scalars)
    for n in range(rows):
        for v in range(width):
            cell = n * y_step + step * WIDTH + v
            z[n * WIDTH + v] = state[dense.y + cell]
            if refinement:
                z[n * WIDTH + v] += state[dense.sums + dense.y_lines + cell] - state[dense.duals + cell] * ridge
    solve_factored(dense, state, z, width)
    for n in range(rows):
        for v in range(width):
            cell, change = n * y_step + step * WIDTH + v, z[n * WIDTH + v]
            state[dense.change + cell] = change
            state[dense.duals + cell] = state[dense.duals + cell] + change if refinement else change
    if step == 0 and not refinement:
        reach, inflation, inverse = 0.0, 0.0, doubles(state + dense.inverse)
        for n in range(rows):
            reach += inverse[n] if doubles(state + dense.roots)[n] else 0.0
            inflation += inverse[n] * doubles(state + dense.diagonal)[n]
        verdict = judge_rows(
            splat(inflation), splat(reach), splat(scalars[SCALES]), splat(ridge), float(rows), job.noise, job.cutoff
        )
        scalars[CONTRACTION], scalars[USABLE] = largest_lane(verdict[0]), 1.0 if any_lane(verdict[1]) else 0.0


@stage
def expand(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """Add Z^T `change` to `coef`, for one run of the targets and one segment."""
    segment, band = divmod(step, dense.bands)
    target, line, change = band * dense.run, dense.y_width * LANES, work + dense.at_scratch
    stats, last = doubles(state + dense.stats) + (1 + 3 * segment) * line, min(target + dense.run, dense.targets)
    for k in range(target, last):
        stats[k] = stats[line + k] = stats[2 * line + k] = 0.0
    stop = min((segment + 1) * dense.segment_length, dense.features) if target < last else 0
    for first in range(segment * dense.segment_length, stop, DEPTH):
        count, at = min(DEPTH, stop - first), first // LANES
        width, tile = (count + LANES - 1) // LANES, work + dense.at_tile
        load_run(dense, work, state, first, count, state)
        for top in range(target, last, LANES):
            left, height = doubles(state + dense.change) + top, min(LANES, last - top)
            multiply(
                left,
                1,
                (dense.y_width | 1) * LANES,
                tile,
                dense.step,
                change,
                width,
                height,
                dense.order,
                width,
                1.0,
                False,
            )
            for k in range(top, top + height):
                coef = state + (dense.coef + k * dense.coef_step + at)
                moved, size, offset = splat(0.0), splat(0.0), splat(0.0)
                for v in range(width):
                    more = change[(k - top) * width + v]
                    coef[v] = slope = coef[v] + more if refinement else more
                    moved, size = moved + more * more, size + slope * state[dense.centred + at + v] * slope
                    offset -= slope * state[dense.drift + at + v]
                stats[k] += sum_lanes(moved)
                stats[line + k] += sum_lanes(size)
                stats[2 * line + k] += sum_lanes(offset)


@stage
def judge_targets(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """A step is a panel of targets, which it judges and writes out."""
    job, x_width, y_width, ridge = dense.job, dense.x_width, dense.y_width, ridge_of(dense.job, work)
    scalars, verdict, y_step = doubles(state + dense.scalars), work + dense.at_scratch, y_width | 1
    rank = float(dense.features) if ridge > 0 else scalars[ROWS] - job.intercept
    for v in range(step * WIDTH, min((step + 1) * WIDTH, y_width)):
        sum_squares(state + (dense.change + v), y_step, dense.order, 1, verdict)
        sum_squares(state + (dense.duals + v), y_step, dense.order, 1, verdict + 1)
        moved, size, offset = verdict[0] * ridge, splat(0.0), state[dense.drift + x_width + v]
        for segment in range(dense.segments):
            stats = state + (dense.stats + (1 + 3 * segment) * y_width + v)
            moved, size, offset = moved + stats[0], size + stats[y_width], offset + stats[2 * y_width]
        spread, blank = state[dense.centred + x_width + v], state[dense.stats + v] == 0.0
        state[dense.offsets + v], size = offset, where(size < spread, spread, size)
        hopeful = (splat(scalars[USABLE]) != 0.0) & judge_cancellation(
            splat(scalars[FOURTHS]), verdict[1], size, job.accuracy
        )
        # An error in one coefficient may land on the largest column.
        accepted = judge_step(splat(scalars[CONTRACTION]), moved * scalars[HEAVIEST], size, blank, job.accuracy)
        verdict[0] = where(hopeful, where(accepted, 1.0, 0.0), -1.0)
        rank_targets(dense, state, v, verdict, rank, refinement)
    origin, stop = state + dense.origin, min((step + 1) * PANEL, dense.targets)
    write_fits(dense, state, problem, step * PANEL, stop, origin, doubles(origin + x_width), scalars[ROWS])


@stage
def sum_fitted(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """-Z coef, for one run of the targets and one segment."""
    segment, band = divmod(step, dense.bands)
    target, y_step, tile = band * dense.run, dense.y_width | 1, work + dense.at_tile
    targets = max(0, min(dense.run, dense.targets - target))
    out = state + (dense.sums + segment * dense.sums_size + dense.y_lines + target // LANES)
    for n in range(dense.order):
        clear(out + n * y_step, (targets + LANES - 1) // LANES)
    stop = min((segment + 1) * dense.segment_length, dense.features) if targets else 0
    for first in range(segment * dense.segment_length, stop, DEPTH):
        count, coef = min(DEPTH, stop - first), state + (dense.coef + target * dense.coef_step + first // LANES)
        load_run(dense, work, state, first, count, state)
        subtract_fit(
            tile, dense.step, dense.order, count, coef, dense.coef_step, targets, out, y_step, work + dense.at_scratch
        )
