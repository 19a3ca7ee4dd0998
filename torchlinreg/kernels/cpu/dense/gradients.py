"""The rule of `derivatives.rule` for a problem of full rank, after its sums have been factored again.

The job's outputs are the solution here. In the state, `slopes` and `offsets` hold the fit, `shift` its
centre and levels, and `coef` and `ranks` the gradient of the slopes and of the offset. A target whose
result is NaN is not `known`, and its lines are zero. `unsettled` counts problems whose factor is too inaccurate.
"""

import math

import torch

from ..simd.job import UNSETTLED_COUNT, VECTOR_BYTES
from ..simd.matmul import WIDTH, multiply
from ..simd.places import clear
from ..simd.stage import call_at, stage
from ..simd.vector import LANES, Doubles, Vectors, address_of, doubles, fetch_add, integers, splat, sum_lanes, where
from .record import ANY_KNOWN, CONTRACTION, DEPTH, PANEL, USABLE, WEIGHT, Dense
from .results import put
from .rows import load_columns, load_weights, subtract_fit, transpose
from .tall import certify
from .triangular import solve_factored
from .wide import load_run

MAX_SINGLE, MAX_DOUBLE = torch.finfo(torch.float32).max, torch.finfo(torch.float64).max


@stage
def read_lines(dense: Dense, address: int, problem: int, lines: int, columns: int, out: Doubles, step: int) -> None:
    """One problem of a contiguous (count, lines, columns) in the results' dtype. `step` counts numbers."""
    item = 4 if dense.job.single else 8
    here = address + problem * lines * columns * item
    call_at(dense.copy_in, (here, columns * item, item, address_of(out), 8 * step, lines, columns))


@stage
def write_block(
    dense: Dense, tile: Vectors, step: int, address: int, place: int, width: int, lines: int, columns: int
) -> None:
    """To the number `place` on, of a gradient whose lines have `width` numbers."""
    item = 4 if dense.job.single else 8
    if address:
        call_at(
            dense.copy_out,
            (address_of(tile), step * VECTOR_BYTES, 8, address + place * item, width * item, lines, columns),
        )


@stage
def read_fitted(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """The gradient of the slopes comes out with the constant eliminated. `moved` is the mean less the centre."""
    job, features, targets, x_width, line = dense.job, dense.features, dense.targets, dense.x_width, dense.coef_step
    centre, levels, known = state + dense.shift, doubles(state + dense.levels), doubles(state + dense.known)
    clear(centre, x_width + dense.y_width)
    clear(state + dense.known, dense.y_width)
    clear(state + dense.coef, targets * line)
    clear(state + dense.slopes, targets * line)
    read_lines(dense, job.out_centre, problem, 1, features, doubles(centre), 0)
    read_lines(dense, job.out_coef, problem, targets, features, doubles(state + dense.slopes), line * LANES)
    read_lines(dense, dense.d_coef, problem, targets, features, doubles(state + dense.coef), line * LANES)
    read_lines(dense, job.out_level, problem, 1, 2 * targets, levels, 0)
    read_lines(dense, dense.d_level, problem, 1, 2 * targets, levels + 2 * targets, 0)
    read_lines(dense, dense.d_intercept, problem, 1, targets, levels + 4 * targets, 0)
    for v in range(x_width):
        state[dense.moved + v] = (state[dense.origin + v] - centre[v]) + state[dense.drift + v]
    scalars = doubles(state + dense.scalars)
    scalars[ANY_KNOWN], integers(state)[1] = 0.0, 1
    for k in range(targets):
        gradient, d_intercept = state + (dense.coef + k * line), levels[4 * targets + k]
        constant = (levels[2 * (targets + k) + 1] + d_intercept) * job.intercept
        if math.isfinite(levels[2 * k + 1]):
            scalars[ANY_KNOWN] = known[k] = 1.0
            doubles(centre + x_width)[k], doubles(state + dense.offsets)[k] = levels[2 * k], levels[2 * k + 1]
            for v in range(x_width):
                gradient[v] = gradient[v] - centre[v] * d_intercept - state[dense.moved + v] * constant
        else:
            doubles(state + dense.offsets)[k] = constant = 0.0
            clear(gradient, x_width)
            clear(state + (dense.slopes + k * line), x_width)
        doubles(state + dense.ranks)[k] = constant


@stage
def judge_factor(dense: Dense, state: Vectors, contraction: float, usable: float) -> None:
    if doubles(state + dense.scalars)[ANY_KNOWN] and not (usable and contraction < dense.job.accuracy):
        fetch_add(integers(dense.job) + UNSETTLED_COUNT, 1)


@stage
def solve_tall(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """A step is a panel of targets, whose gradients become u."""
    first, features, z = step * PANEL, dense.features, work + dense.at_scratch
    count, lines = min(PANEL, dense.targets - first), state + (dense.coef + first * dense.coef_step)
    weight = doubles(state + (dense.sums + dense.x_totals + 2 * dense.x_width))[0]
    if step == 0:
        certify(dense, state, weight, z)
        judge_factor(dense, state, doubles(z)[0], doubles(z + 1)[0])
    if not doubles(state + dense.scalars)[ANY_KNOWN]:
        return
    clear(z, features * WIDTH)
    transpose(doubles(lines), dense.coef_step, doubles(z), WIDTH, features, count)
    solve_factored(dense, state, z, (count + LANES - 1) // LANES)
    transpose(doubles(z), WIDTH, doubles(lines), dense.coef_step, count, features)
    for v in range((count + LANES - 1) // LANES if dense.job.intercept else 0):
        constant = state[dense.ranks + step * WIDTH + v] / weight
        for j in range(features):
            constant -= z[j * WIDTH + v] * doubles(state + dense.moved)[j]
        state[dense.ranks + step * WIDTH + v] = constant


@stage
def map_rows(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """A step is a segment of a tall problem."""
    job, features, targets, x_width, y_width = dense.job, dense.features, dense.targets, dense.x_width, dense.y_width
    tile, tile_step, y_step, line = work + dense.at_tile, dense.step, y_width | 1, dense.coef_step
    r, v, weights = work + dense.at_other, work + (dense.at_other + dense.tile_rows * y_step), work + dense.at_weights
    u, slopes, centre, bases = (
        state + dense.coef,
        state + dense.slopes,
        state + dense.shift,
        integers(work + job.at.bases),
    )
    if step == 0 and dense.dridge:
        total = splat(0.0)
        for k in range(targets):
            for c in range(k * line, k * line + x_width):
                total -= u[c] * slopes[c]
        doubles(dense.dridge)[problem] = sum_lanes(total)
    stop = min((step + 1) * dense.segment_length, job.rows) if dense.dx or dense.dy or dense.dw else 0
    for row in range(step * dense.segment_length, stop, dense.tile_rows):
        rows, place = min(dense.tile_rows, stop - row), problem * job.rows + row
        load_weights(dense, work, row, rows, weights)
        load_columns(job.x, bases[0], row, rows, 0, features, tile, tile_step, 0)
        load_columns(job.y, bases[LANES], row, rows, 0, targets, r, y_step, 0)
        for n in range(rows):
            for c in range(x_width):
                tile[n * tile_step + c] -= centre[c]
            for c in range(y_width):
                r[n * y_step + c] = (r[n * y_step + c] - centre[x_width + c]) - state[dense.offsets + c]
                v[n * y_step + c] = 0.0 - state[dense.ranks + c]
        subtract_fit(tile, tile_step, rows, features, slopes, line, targets, r, y_step, work + dense.at_scratch)
        subtract_fit(tile, tile_step, rows, features, u, line, targets, v, y_step, work + dense.at_scratch)
        for n in range(rows):
            weight, product = doubles(weights)[n], splat(0.0)
            for c in range(y_width):
                residual, effect = r[n * y_step + c], 0.0 - v[n * y_step + c]
                counts = ((residual - residual) + (effect - effect) == 0.0) & (state[dense.known + c] != 0.0)
                product += where(counts, residual * effect, 0.0)
                r[n * y_step + c], v[n * y_step + c] = (
                    where(counts, residual * weight, 0.0),
                    where(counts, effect * weight, 0.0),
                )
            if dense.dw:
                dw = sum_lanes(product)
                put(
                    dense.dw,
                    job.single,
                    place + n,
                    dw if abs(dw) <= (MAX_SINGLE if job.single else MAX_DOUBLE) else 0.0,
                )
        write_block(dense, v, y_step, dense.dy, place * targets, targets, rows, targets)
        if dense.dx:
            multiply(doubles(r), y_step * LANES, 1, u, line, tile, tile_step, rows, targets, x_width, 1.0, False)
            multiply(doubles(v), y_step * LANES, 1, slopes, line, tile, tile_step, rows, targets, x_width, -1.0, True)
            write_block(dense, tile, tile_step, dense.dx, place * features, features, rows, features)


@stage
def solve_wide(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """A step is a panel of targets. From alpha in `duals` and -Z g in the sums, it leaves beta in `change`,
    the roots times alpha in `y`, and the gradient of y in the sums."""
    rows, y_step, z, scalars = dense.order, dense.y_width | 1, work + dense.at_scratch, doubles(state + dense.scalars)
    width, sums = min(WIDTH, dense.y_width - step * WIDTH), state + (dense.sums + dense.y_lines)
    if step == 0:
        judge_factor(dense, state, scalars[CONTRACTION], scalars[USABLE])
    for n in range(rows):
        for v in range(width):
            z[n * WIDTH + v] = 0.0 - sums[n * y_step + step * WIDTH + v]
    solve_factored(dense, state, z, width)
    for n in range(rows):
        root = doubles(state + dense.roots)[n]
        for v in range(step * WIDTH, step * WIDTH + width):
            cell, known, beta = n * y_step + v, state[dense.known + v] != 0.0, z[(n - step) * WIDTH + v]
            state[dense.duals + cell] = where(known, state[dense.duals + cell], 0.0)
            state[dense.change + cell] = where(known, beta, 0.0)
            state[dense.y + cell] = where(known, state[dense.duals + cell] * root, 0.0)
            sums[cell] = where(known, (beta + state[dense.ranks + v] * (root / scalars[WEIGHT])) * root, 0.0)


@stage
def map_columns(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """A step is a segment of a wide problem."""
    features, targets, rows, y_step, line = (
        dense.features,
        dense.targets,
        dense.order,
        dense.y_width | 1,
        dense.coef_step,
    )
    tile, dy, beta = work + dense.at_tile, state + (dense.sums + dense.y_lines), state + dense.change
    if step == 0:
        write_block(dense, dy, y_step, dense.dy, problem * rows * targets, targets, rows, targets)
        total = splat(0.0)
        for n in range(rows):
            for cell in range(n * y_step, n * y_step + dense.y_width):
                total -= state[dense.duals + cell] * beta[cell]
        if dense.dridge:
            doubles(dense.dridge)[problem] = sum_lanes(total)
    stop = min((step + 1) * dense.segment_length, features) if dense.dx else 0
    for first in range(step * dense.segment_length, stop, DEPTH):
        count, at, numbers = min(DEPTH, stop - first), first // LANES, y_step * LANES
        width, unreached, slopes = (count + LANES - 1) // LANES, state + (dense.coef + at), state + (dense.slopes + at)
        if doubles(state + dense.scalars)[ANY_KNOWN]:
            load_run(dense, work, state, first, count, state)
            multiply(doubles(beta), 1, numbers, tile, dense.step, unreached, line, targets, rows, width, -1.0, True)
        multiply(
            doubles(state + dense.y), numbers, 1, unreached, line, tile, dense.step, rows, targets, width, 1.0, False
        )
        multiply(doubles(dy), numbers, 1, slopes, line, tile, dense.step, rows, targets, width, -1.0, True)
        write_block(dense, tile, dense.step, dense.dx, problem * rows * features + first, features, rows, count)
