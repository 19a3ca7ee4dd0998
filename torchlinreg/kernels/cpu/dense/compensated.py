"""The pass of a refinement in double-double arithmetic, for one tile of a tall problem."""

from ..simd.double_double import add, multiply, sum_pair_lanes, two_sum
from ..simd.stage import stage
from ..simd.vector import LANES, Vectors, doubles, splat, where
from .record import Dense


@stage
def weigh_residuals(dense: Dense, work: Vectors, state: Vectors, rows: int, column: int, target: int) -> None:
    """Each row's weight times its residual. `at_residuals` gets all their high parts, and then the low ones."""
    tile, origin, zero = work + dense.at_tile, state + dense.origin, splat(0.0)
    coef, highs = state + (dense.coef + target * dense.coef_step), work + dense.at_residuals
    lows, y = highs + dense.tile_rows // LANES, highs + 2 * dense.tile_rows // LANES
    for n in range(rows):
        row, fitted = tile + n * dense.step, (zero, zero)
        for v in range(dense.x_width):
            fitted = add(fitted, multiply(two_sum(row[v], zero - origin[v]), (coef[v], zero)))
        doubles(highs)[n], doubles(lows)[n] = sum_pair_lanes(fitted)
        doubles(y)[n] = doubles(row)[column]
    y_origin, offset = doubles(origin)[dense.y_at + target], doubles(state + dense.offsets)[target]
    for v in range((rows + LANES - 1) // LANES):
        residual = add(add(two_sum(y[v], splat(-y_origin)), (splat(-offset), zero)), (zero - highs[v], zero - lows[v]))
        weight = work[dense.at_weights + v]
        high, low = multiply(two_sum(*residual), (weight, zero))
        highs[v], lows[v] = where(weight != 0.0, high, 0.0), where(weight != 0.0, low, 0.0)


@stage
def add_compensated(
    dense: Dense, work: Vectors, state: Vectors, sums: Vectors, rows: int, first: int, targets: int
) -> None:
    """Add the products of some targets' residuals with the terms. The low part of a sum lies `to_low` after it."""
    tile, highs, zero = work + dense.at_tile, work + dense.at_residuals, splat(0.0)
    lows, to_low = highs + dense.tile_rows // LANES, dense.y_lows - dense.y_lines
    for k in range(first, first + targets):
        weigh_residuals(dense, work, state, rows, dense.y_at + k - first, k)
        products = sums + (dense.y_lines + k * dense.gram_step)
        for v in range(dense.x_width):
            total, shift = (zero, zero), zero - state[dense.origin + v]
            for n in range(rows):
                residual = splat(doubles(highs)[n]), splat(doubles(lows)[n])
                total = add(total, multiply(residual, two_sum(tile[n * dense.step + v], shift)))
            products[v], products[to_low + v] = two_sum(*add(total, (products[v], products[to_low + v])))
        total = zero, zero
        for v in range((rows + LANES - 1) // LANES):
            total = add(total, (highs[v], lows[v]))
        high, low = sum_pair_lanes(total)
        old_high, old_low = doubles(sums + dense.y_totals) + k, doubles(sums + (dense.y_totals + to_low)) + k
        highs[0], lows[0] = two_sum(*add((splat(high), splat(low)), (splat(old_high[0]), splat(old_low[0]))))
        old_high[0], old_low[0] = doubles(highs)[0], doubles(lows)[0]
