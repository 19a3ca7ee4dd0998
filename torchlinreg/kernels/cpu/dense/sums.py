"""The pass over a tall problem's rows: its products about a shift, or for a refinement those with its residuals.

X's totals are its columns' weighted sums, their squares, and a vector that starts with the weight
and the count of rows. y's are its sums and squares.
"""

from ..lanes.narrow import REFINEMENT, SHIFTED
from ..simd.job import ROWS as LANE_ROWS
from ..simd.matmul import multiply
from ..simd.places import clear
from ..simd.stage import call_at, stage
from ..simd.strided import STEP
from ..simd.vector import LANES, Vectors, doubles, integers, splat, sum_lanes
from .gram import add_gram, band_edge, clear_lines, compare_data, has_low_parts
from .record import COMPENSATING, EVERYTHING, HELD_Y, KNOWN, Dense
from .rows import find_means, load_tile, shift_tile, subtract_fitted


@stage
def find_shift(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """A step is a band. The shift is the mean of the first rows that have any weight."""
    job, x_width = dense.job, dense.x_width
    if step == 0:
        compare_data(dense, work, state)
    target, tile, scratch = step * dense.run, work + dense.at_tile, work + dense.at_scratch
    targets, totals = max(0, min(dense.run, dense.targets - target)), doubles(scratch)
    row, rows, totals[0] = 0, 0, 0.0
    while job.intercept and totals[0] == 0.0 and row < job.rows:
        rows = min(dense.tile_rows if row else job.shift_rows, job.rows - row)
        load_tile(dense, work, row, rows, target, targets, totals)
        row += rows
    weights, total, shift = doubles(work + dense.at_weights), totals[0], state + dense.shift
    find_means(tile, dense.step, rows, 0 if step else x_width, weights, total, shift, scratch)
    y_shift = shift + (x_width + target // LANES)
    find_means(tile + x_width, dense.step, rows, (targets + LANES - 1) // LANES, weights, total, y_shift, scratch)


@stage
def sum_in_lanes(
    dense: Dense, work: Vectors, state: Vectors, sums: Vectors, row: int, rows: int, refinement: int
) -> None:
    """With few columns a generated stage is faster. It takes `rows` rows in each lane."""
    job, features, x_width = dense.job, dense.features, dense.x_width
    at, shift = job.at, doubles(state + (dense.origin if refinement else dense.shift))
    for c in range(1, at.columns):
        work[at.shift + c] = splat(shift[c - 1 if c < at.terms else dense.y_at + c - at.terms])
    for k in range(at.targets if refinement else 0):
        work[at.coef + k * at.terms] = splat(doubles(state + dense.offsets)[k])
        for j in range(features):
            work[at.coef + k * at.terms + 1 + j] = splat(doubles(state + (dense.coef + k * dense.coef_step))[j])
    work[at.state + LANE_ROWS] = splat(0.0)
    call_at(job.narrow, (job, work, row, rows, REFINEMENT if refinement else SHIFTED))
    x_totals, y_totals = doubles(sums + dense.x_totals), doubles(sums + dense.y_totals)
    if not refinement and not integers(state)[KNOWN]:
        x_totals[2 * x_width * LANES] += sum_lanes(work[at.gram])
        x_totals[2 * x_width * LANES + 1] += sum_lanes(work[at.state + LANE_ROWS])
        for i in range(features):
            line = work + (at.gram + (1 + i) * at.gram_step)
            x_totals[i] += sum_lanes(line[0])
            x_totals[x_width * LANES + i] += sum_lanes(line[1 + i])
            for j in range(i + 1):
                doubles(sums + i * dense.gram_step)[j] += sum_lanes(line[1 + j])
    for k in range(at.targets):
        line = work + (at.gram + (at.terms + k) * at.gram_step)
        y_totals[k] += sum_lanes(line[0])
        if not refinement:
            y_totals[dense.y_width * LANES + k] += sum_lanes(line[min(at.terms + k, at.gram_columns)])
        for j in range(features):
            doubles(sums + (dense.y_lines + k * dense.gram_step))[j] += sum_lanes(line[1 + j])


@stage
def sum_rows(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """A step is one band of one segment."""
    job, x_width, gram_step, known = dense.job, dense.x_width, dense.gram_step, integers(state)[KNOWN]
    segment, band = divmod(step, dense.bands)
    sums, first, last = (
        state + (dense.sums + segment * dense.sums_size),
        band_edge(dense, band),
        band_edge(dense, band + 1),
    )
    target = band * dense.run
    targets = max(0, min(dense.run, dense.targets - target))
    if refinement:
        integers(state)[HELD_Y] = 0
    elif known == EVERYTHING:
        return
    if refinement or known:
        last = first
    # Only one band keeps X's totals.
    x_totals = sums + dense.x_totals if band == 0 and not (refinement or known) else work + dense.at_other
    if band and first == last and not targets:
        return
    lines, y_totals = sums + (dense.y_lines + target * gram_step), sums + (dense.y_totals + target // LANES)
    width, totals = (targets + LANES - 1) // LANES, doubles(work + dense.at_scratch)
    clear_lines(sums, gram_step, first, last)
    clear(x_totals, 2 * x_width + 1)
    clear(lines, targets * gram_step)
    clear(y_totals, width)
    clear(y_totals + dense.y_width, width)

    compensating, to_low = refinement and has_low_parts(state), dense.y_lows - dense.y_lines
    if compensating:
        clear(lines + to_low, targets * gram_step)
        clear(y_totals + to_low, width)
    row, stop = segment * dense.segment_length, min((segment + 1) * dense.segment_length, job.rows)
    if job.narrow and not compensating and stop - row >= STEP * LANES:
        sum_in_lanes(dense, work, state, sums, row, (stop - row) // LANES, refinement)
        row = stop - (stop - row) % LANES
    tile, roots, tile_step = work + dense.at_tile, doubles(work + dense.at_roots), dense.step
    y, shift = tile + x_width, state + (dense.origin if refinement else dense.shift)
    while row < stop:
        rows = min(dense.tile_rows, stop - row)
        load_tile(dense, work, row, rows, target, targets, totals)
        if compensating:
            adder = job.compensated if integers(state)[COMPENSATING] else dense.split
            call_at(adder, (dense, work, state, sums, rows, target, targets))
            row += rows
            continue
        doubles(x_totals + 2 * x_width)[0] += totals[0]
        doubles(x_totals + 2 * x_width)[1] += totals[1]
        shift_tile(tile, tile_step, rows, x_width, roots, shift, x_totals, x_totals + x_width)
        if refinement:
            subtract_fitted(dense, work, state, sums, rows, target, targets)
        else:
            y_shift = shift + (x_width + target // LANES)
            shift_tile(y, tile_step, rows, width, roots, y_shift, y_totals, y_totals + dense.y_width)
        later, more = integers(work + job.at.bases)[0] + (row + rows) * job.x.row_step, min(rows, stop - row - rows)
        add_gram(tile, tile_step, rows, first, last, sums, gram_step, job.x, later, more, dense.features)
        multiply(doubles(y), 1, tile_step * LANES, tile, tile_step, lines, gram_step, targets, rows, x_width, 1.0, True)
        row += rows
