"""The pass of a refinement for many targets: three matrix products in the place of double-double arithmetic.

Each column of X and of the residuals is split into a multiple of some 2^-26 of its norm, and the rest. Whatever their
order, the sums of products of those multiples fit into float64 exactly. Only the products with the small rests are
rounded. The residuals themselves are plain float64, which limits this to condition numbers of a few hundred.
"""

from ..simd import double_double
from ..simd.matmul import multiply
from ..simd.stage import stage
from ..simd.vector import LANES, Vectors, doubles, power_of_two, splat, sqrt
from .record import Dense
from .rows import subtract_fitted

# Adding and subtracting this many times a power of two rounds to a multiple of 2^-25 of it.
ROUNDER = 1.5 * 2.0**27


@stage
def split_columns(tile: Vectors, rests: Vectors, step: int, rows: int, width: int, squares: Vectors) -> None:
    """Round the columns, and add what that takes away to `rests`. `squares` bound their sums of squares."""
    for v in range(width):
        large = power_of_two(sqrt(squares[v])) * ROUNDER
        for at in range(v, rows * step, step):
            rounded = (tile[at] + large) - large
            tile[at], rests[at] = rounded, rests[at] + (tile[at] - rounded)


@stage
def add_split(dense: Dense, work: Vectors, state: Vectors, sums: Vectors, rows: int, first: int, targets: int) -> None:
    """As `compensated.add_compensated`, but the low parts are not kept below the last digits of the high ones."""
    step, x_width, width, zero = dense.step, dense.x_width, (targets + LANES - 1) // LANES, splat(0.0)
    tile, rests, roots = work + dense.at_tile, work + dense.at_rests, doubles(work + dense.at_roots)
    for n in range(rows):
        row, rest = tile + n * step, rests + n * step
        for v in range(x_width):
            centred = double_double.two_sum(row[v], zero - state[dense.origin + v])
            row[v], rest[v] = double_double.multiply(centred, (splat(roots[n]), zero))
        for v in range(x_width, x_width + width):
            rest[v] = zero
    subtract_fitted(dense, work, state, sums, rows, first, targets)
    split_columns(tile, rests, step, rows, x_width, state + dense.raw)
    split_columns(tile + x_width, rests + x_width, step, rows, width, state + (dense.raw + x_width + first // LANES))

    highs, lows = sums + (dense.y_lines + first * dense.gram_step), sums + (dense.y_lows + first * dense.gram_step)
    y, y_rests = doubles(tile + x_width), doubles(rests + x_width)
    multiply(y, 1, step * LANES, tile, step, highs, dense.gram_step, targets, rows, x_width, 1.0, True)
    multiply(y, 1, step * LANES, rests, step, lows, dense.gram_step, targets, rows, x_width, 1.0, True)
    for n in range(rows):
        for at in range(n * step, n * step + x_width):
            tile[at] += rests[at]
    multiply(y_rests, 1, step * LANES, tile, step, lows, dense.gram_step, targets, rows, x_width, 1.0, True)
