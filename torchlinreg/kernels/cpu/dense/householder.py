"""Reduce rows to their `Triangle` by blocked Householder QR, a tile at a time.

A triangle is D + 3 lines of `step` vectors: its origin, its factor, its drift, and the residuals under y's columns.
Then comes a vector that starts with its totals. A tile has y right after X.
"""

import math

from ..simd.job import VECTOR_BYTES
from ..simd.matmul import WIDTH, multiply
from ..simd.places import clear, ridge_of
from ..simd.stage import stage
from ..simd.vector import (
    LANES,
    Doubles,
    Integers,
    Vectors,
    address_of,
    doubles,
    fetch_add,
    integers,
    lane_numbers,
    power_of_two,
    splat,
    sqrt,
    where,
)
from .record import Dense
from .rows import centre_tile, copy_doubles, find_means, load_tile
from .steps import wait_for

# A panel's columns are scaled to about 1. What is left of one that others explain shrinks by eps
# with each reflection, and is dropped once its square is below this.
NEGLIGIBLE = 1e-60
# The totals of a triangle or a tile.
WEIGHT, ROWS, PAIR_WEIGHT, LOG_WEIGHT, TOTALS = range(5)
# Weights are multiplied, which saves a logarithm for each, while they and their product are within this factor of 1.
MAX_PRODUCT = 1e100
# Weights that decay may add up to a subnormal number, which has no reciprocal. Their shares are taken after a boost.
TINY, BOOST = 1e-300, 2.0**100
# The scratch space: the reflections' leads and factors, their products, their effect on a strip, and themselves.
LEADS, FACTORS, SCALES, PRODUCTS, EFFECT, PANEL = 0, 1, 2, 3, 3 + LANES, 3 + LANES + LANES * WIDTH


@stage
def is_returned(dense: Dense) -> bool:
    """Whether the triangle is the result. One that is solved on the spot needs no residuals or logarithms."""
    return dense.small.size == 0


@stage
def totals_of(dense: Dense, triangle: Vectors) -> Doubles:
    return doubles(triangle + (dense.features + 3) * dense.step)


@stage
def add_residuals(dense: Dense, triangle: Vectors, lines: Vectors, rows: int) -> None:
    """Add y's columns of these lines to the triangle's residuals, as norms add."""
    step, norms = dense.step, triangle + (dense.features + 2) * dense.step
    for v in range(dense.features // LANES, (dense.features + dense.targets + LANES - 1) // LANES):
        size = power_of_two(norms[v])
        for n in range(rows):
            power = power_of_two(lines[n * step + v])
            size = where(power > size, power, size)
        size = where(size > 0.0, size, 1.0)
        scale = 1.0 / size
        squares = (norms[v] * scale) * (norms[v] * scale)
        for n in range(rows):
            value = lines[n * step + v] * scale
            squares += value * value
        norms[v] = sqrt(squares) * size


@stage
def sum_logarithms(weights: Doubles, rows: int) -> float:
    total, product = 0.0, 1.0
    for n in range(rows):
        weight = weights[n] if weights[n] else 1.0
        if 1 / MAX_PRODUCT < weight < MAX_PRODUCT and 1 / MAX_PRODUCT < product < MAX_PRODUCT:
            product *= weight
        else:
            total, product = total + math.log(product) + math.log(weight), 1.0
    return total + math.log(product)


@stage
def reflect_panel(top: Vectors, column: Vectors, step: int, rows: int, height: int, scratch: Vectors) -> None:
    """Fold one vector of the tile's columns into the factor's diagonal block `top`.

    Reflection j is I + factor [lead e_j; v] [lead e_j; v]^T, and v stays in lane j of the panel.
    """
    panel, size, lane = scratch + PANEL, splat(0.0), lane_numbers()
    for n in range(rows + height):
        power = power_of_two(column[n * step] if n < rows else top[(n - rows) * step])
        size = where(power > size, power, size)
    size = where(size > 0.0, size, 1.0)
    scratch[SCALES] = scale = 1.0 / size
    for n in range(rows):
        panel[n] = column[n * step] * scale
    for j in range(height):
        v, a, b, c, d = doubles(panel) + j, splat(0.0), splat(0.0), splat(0.0), splat(0.0)
        for n in range(rows % 4):
            a += panel[n] * v[n * LANES]
        for n in range(rows % 4, rows, 4):
            a, b = a + panel[n] * v[n * LANES], b + panel[n + 1] * v[(n + 1) * LANES]
            c, d = c + panel[n + 2] * v[(n + 2) * LANES], d + panel[n + 3] * v[(n + 3) * LANES]
        scratch[PRODUCTS + j] = products = (a + b) + (c + d)
        head, tail = doubles(top + j * step)[j] * doubles(scratch + SCALES)[j], doubles(scratch + (PRODUCTS + j))[j]
        if tail < NEGLIGIBLE:
            doubles(scratch + LEADS)[j] = doubles(scratch + FACTORS)[j] = 0.0
            continue
        diagonal = -math.copysign(math.sqrt(head * head + tail), head)
        lead, line = head - diagonal, top[j * step] * scale
        factor, unit = 1.0 / (diagonal * lead), power_of_two(splat(lead))
        effect = (products + line * lead) * factor
        top[j * step] = where(lane > float(j), line + effect * lead, where(lane == float(j), diagonal, 0.0)) * size
        # The same update brings v to a norm of about 1, so that its products with the other columns stay in range.
        effect = where(lane > float(j), effect, where(lane == float(j), 1.0 / unit - 1.0, 0.0))
        for n in range(rows):
            panel[n] += effect * v[n * LANES]
        scratch[PRODUCTS + j] = products / unit
        scratch[LEADS] = where(lane == float(j), lead / unit, scratch[LEADS])
        scratch[FACTORS] = where(lane == float(j), unit * factor * unit, scratch[FACTORS])


@stage
def fold(
    dense: Dense, triangle: Vectors, tile: Vectors, rows: int, first: int, scratch: Vectors, turns: Integers, turn: int
) -> None:
    """Fold `rows` lines into the factor. They are zero before column `first`, and are overwritten.

    Unless `turn` is -1, other threads fold tiles too, and `turns` counts those that are done with each panel.
    """
    step, width = dense.step, (dense.features + dense.targets + LANES - 1) // LANES
    panel, effect = doubles(scratch + PANEL), scratch + EFFECT
    for p in range(first // LANES, dense.x_width):
        top, height = triangle + (1 + p * LANES) * step, min(LANES, dense.features - p * LANES)
        if turn >= 0:
            wait_for(turns + p, turn)
        reflect_panel(top + p, tile + p, step, rows, height, scratch)
        for strip in range(p + 1, width, WIDTH):
            count = min(WIDTH, width - strip)
            multiply(panel, 1, LANES, tile + strip, step, effect, WIDTH, LANES, rows, count, 1.0, False)
            for j in range(height):
                lead, products = doubles(scratch + LEADS)[j], doubles(scratch + (PRODUCTS + j))
                for v in range(count):
                    line = top[j * step + strip + v]
                    value = effect[j * WIDTH + v] + line * lead
                    for i in range(j):
                        value += effect[i * WIDTH + v] * products[i]
                    effect[j * WIDTH + v] = value = value * doubles(scratch + FACTORS)[j]
                    top[j * step + strip + v] = line + value * lead
            multiply(panel, LANES, 1, effect, WIDTH, tile + strip, step, rows, height, count, 1.0, True)
        if turn >= 0:
            fetch_add(turns + p, 1)
    if is_returned(dense) and dense.targets:
        if dense.features % LANES:  # the first targets share the last panel, and have been reflected there
            size = 1.0 / scratch[SCALES]
            for n in range(rows):
                tile[n * step + dense.x_width - 1] = scratch[PANEL + n] * size
        if turn >= 0:
            wait_for(turns + dense.x_width, turn)
        add_residuals(dense, triangle, tile, rows)
        if turn >= 0:
            fetch_add(turns + dense.x_width, 1)


@stage
def join_means(dense: Dense, triangle: Vectors, origin: Vectors, drift: Vectors, totals: Doubles) -> None:
    """Move the triangle's mean to that of both sets of rows. `origin` becomes the row that stands for the gap."""
    own_drift, own = triangle + (dense.features + 1) * dense.step, totals_of(dense, triangle)
    weight, swap = own[WEIGHT] + totals[WEIGHT], totals[WEIGHT] > own[WEIGHT]
    heavy, light = (totals, own) if swap else (own, totals)
    share = light[WEIGHT] / weight if weight else 0.0
    kept = 1 - share
    root = math.sqrt(light[WEIGHT]) * math.sqrt(kept)  # the share, or a product with a weight, may be subnormal
    for v in range((dense.features + dense.targets + LANES - 1) // LANES):
        gap = (origin[v] - triangle[v]) + (drift[v] - own_drift[v])
        base, rest = (origin[v], drift[v] - gap * share) if swap else (triangle[v], own_drift[v] + gap * share)
        triangle[v] = base + rest
        own_drift[v], origin[v] = (base - triangle[v]) + rest, gap * root
    own[PAIR_WEIGHT] = heavy[PAIR_WEIGHT] * kept + light[PAIR_WEIGHT] * share + 2 * light[WEIGHT] * kept
    own[WEIGHT], own[ROWS], own[LOG_WEIGHT] = weight, own[ROWS] + totals[ROWS], own[LOG_WEIGHT] + totals[LOG_WEIGHT]


@stage
def absorb(dense: Dense, triangle: Vectors, other: Vectors, scratch: Vectors) -> None:
    """Fold one triangle into another, and spoil it."""
    features, step = dense.features, dense.step
    join_means(dense, triangle, other, other + (features + 1) * step, totals_of(dense, other))
    add_residuals(dense, triangle, other + (features + 2) * step, 1)
    for line in range(0, features + 1, dense.tile_rows):
        rows = min(dense.tile_rows, features + 1 - line)
        fold(dense, triangle, other + line * step, rows, max(0, line - 1), scratch, integers(0), -1)


@stage
def load_centred(
    dense: Dense, work: Vectors, row: int, rows: int, origin: Vectors, drift: Vectors, totals: Doubles
) -> None:
    """Fill the tile with weighted rows about their own mean. `totals` are as in a triangle."""
    tile, weights = work + dense.at_tile, doubles(work + dense.at_weights)
    width = (dense.features + dense.targets + LANES - 1) // LANES
    load_tile(dense, work, row, rows, 0, dense.targets, totals)
    weight, weighted = totals[WEIGHT], dense.job.weights.address != 0
    totals[LOG_WEIGHT] = sum_logarithms(weights, rows) if weighted and is_returned(dense) else 0.0
    boost = BOOST if 0.0 < weight < TINY else 1.0
    for n in range(rows if boost > 1.0 else 0):
        weights[n] *= boost
    find_means(tile, dense.step, rows, width, weights, weight * boost if dense.job.intercept else 0.0, origin, drift)
    centre_tile(tile, dense.step, rows, width, doubles(work + dense.at_roots), origin, drift)
    pairs, before, share = 0.0, 0.0, 1.0 / (weight * boost)
    for n in range(rows if weighted and weight else 0):
        pairs, before = pairs + weights[n] * before, before + weights[n] * share
    totals[PAIR_WEIGHT] = 2 * pairs / boost if weighted else max(totals[ROWS] - 1, 0.0)


@stage
def begin_triangle(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """The first segment starts with the penalty. On top, one that dwarfs the data leaves it all its digits."""
    triangle = state + (dense.sums + step * dense.sums_size)
    root = 0.0 if step else math.sqrt(ridge_of(dense.job, work))
    clear(triangle, dense.sums_size)
    for j in range(dense.features if root else 0):
        doubles(triangle + (1 + j) * dense.step)[j] = root
    for p in range(0 if step else dense.x_width + 2):
        integers(state + dense.stats)[p] = 0


@stage
def reduce_in_turn(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """A step is a tile, which follows the one before it through the triangle. That needs no merge."""
    triangle, tile, turns = state + dense.sums, work + dense.at_tile, integers(state + dense.stats)
    drift, totals = work + dense.at_other, doubles(work + (dense.at_other + dense.step))
    row = step * dense.tile_rows
    rows = min(dense.tile_rows, dense.job.rows - row)
    load_centred(dense, work, row, rows, tile + rows * dense.step, drift, totals)
    wait_for(turns, step)
    join_means(dense, triangle, tile + rows * dense.step, drift, totals)
    fetch_add(turns, 1)
    fold(dense, triangle, tile, rows + 1, 0, work + dense.at_scratch, turns + 1, step)


@stage
def reduce_segment(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """Each `level_rows` rows make a triangle of their own first, which bounds the rounding."""
    total, tile, scratch = state + (dense.sums + step * dense.sums_size), work + dense.at_tile, work + dense.at_scratch
    start, stop = step * dense.segment_length, min((step + 1) * dense.segment_length, dense.job.rows)
    drift, totals = work + dense.at_other, doubles(work + (dense.at_other + dense.step))
    begin_triangle(dense, work, state, problem, step, refinement)
    for level in range(start, stop, dense.level_rows):
        triangle, end = total if level == start else drift + (dense.step + 1), min(level + dense.level_rows, stop)
        clear(triangle, 0 if level == start else dense.sums_size)
        for row in range(level, end, dense.tile_rows):
            rows = min(dense.tile_rows, end - row)
            origin = tile + rows * dense.step
            load_centred(dense, work, row, rows, origin, drift, totals)
            join_means(dense, triangle, origin, drift, totals)
            fold(dense, triangle, tile, rows + (row > level and dense.job.intercept != 0), 0, scratch, integers(0), -1)
        if level > start:
            absorb(dense, total, triangle, scratch)


@stage
def merge_segments(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """Fold the segments' triangles into the first, in a tree."""
    gap, size = 1, dense.sums_size
    while gap < dense.segments:
        for segment in range(0, dense.segments - gap, 2 * gap):
            mine = state + (dense.sums + segment * size)
            absorb(dense, mine, mine + gap * size, work + dense.at_scratch)
        gap *= 2


@stage
def write_triangle(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """The lines go to `out_coef` (count, D + 3, D + K), and the totals to `out_counts` (count, TOTALS)."""
    lines, columns, triangle = dense.features + 3, dense.features + dense.targets, state + dense.sums
    out = dense.job.out_coef + 8 * problem * lines * columns
    copy_doubles(address_of(triangle), dense.step * VECTOR_BYTES, 8, out, 8 * columns, lines, columns)
    for i in range(TOTALS):
        doubles(dense.job.out_counts)[TOTALS * problem + i] = totals_of(dense, triangle)[i]
