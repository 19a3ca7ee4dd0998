"""Solve with an upper triangle U, and find the Cholesky factor U^T U a panel of columns at a time.

U[k, j] is `upper[j // PANEL * panel_step + k * row_step + j % PANEL]`, and the reciprocals of its
diagonal lie apart. The right-hand sides are a panel too: lines of WIDTH vectors.
"""

import math

from ..simd.matmul import WIDTH, multiply
from ..simd.places import clear
from ..simd.stage import stage
from ..simd.vector import LANES, Doubles, Vectors, doubles, fetch_add, integers, splat
from .record import FACTORED, PANEL, Dense
from .rows import transpose
from .steps import wait_for


@stage
def substitute(
    upper: Doubles, row_step: int, panel_step: int, reciprocals: Doubles, z: Vectors, width: int,
    first: int, start: int, stop: int, factoring: bool,
) -> None:  # fmt: skip
    """Solve U^T x = z in place, for the lines from `start` to `stop`. Those before `first` count as zero.

    With `factoring`, `z` is the panel of U that has these lines on its diagonal, whose reciprocals are found here.
    """
    for j in range(start, stop, LANES):
        block, height = upper + (j // PANEL * panel_step + j % PANEL), min(LANES, stop - j)
        skipped = j % PANEL // LANES if factoring else 0
        lines, corner = z + j * WIDTH, block + j * row_step
        if j > first:
            left, right = block + first * row_step, z + (first * WIDTH + skipped)
            multiply(
                left, 1, row_step, right, WIDTH, lines + skipped, WIDTH, height, j - first, width - skipped, -1.0, True
            )
        for i in range(height):
            for v in range(skipped, width):
                value = lines[i * WIDTH + v]
                for k in range(i):
                    value -= lines[k * WIDTH + v] * corner[k * row_step + i]
                if factoring and v == skipped:
                    lines[i * WIDTH + v] = value
                    reciprocals[j + i] = 1.0 / math.sqrt(corner[i * row_step + i])
                lines[i * WIDTH + v] = value * reciprocals[j + i]


@stage
def back_substitute(
    upper: Doubles, row_step: int, panel_step: int, reciprocals: Doubles, z: Vectors, width: int, order: int
) -> None:
    """Solve U x = z in place."""
    for j in range((order - 1) // LANES * LANES, -1, -LANES):
        block, height = upper + (j // PANEL * panel_step + j % PANEL), min(LANES, order - j)
        lines, corner = z + j * WIDTH, block + j * row_step
        for i in range(height - 1, -1, -1):
            for v in range(width):
                value = lines[i * WIDTH + v]
                for k in range(height - 1, i, -1):
                    value -= lines[k * WIDTH + v] * corner[i * row_step + k]
                lines[i * WIDTH + v] = value * reciprocals[j + i]
        if j:
            multiply(block, row_step, 1, lines, WIDTH, z, WIDTH, j, height, width, -1.0, True)


@stage
def invert_panel(
    upper: Doubles, row_step: int, panel_step: int, reciprocals: Doubles, z: Vectors, first: int, order: int,
    out: Vectors,
) -> None:  # fmt: skip
    """Fill one panel of `out`, the diagonal of inv(U^T U). `z` is scratch."""
    count = min(PANEL, order - first)
    width = (count + LANES - 1) // LANES
    clear(z + first * WIDTH, (order - first) * WIDTH)
    for i in range(count):
        doubles(z + (first + i) * WIDTH)[i] = 1.0
    substitute(upper, row_step, panel_step, reciprocals, z, width, first, first, order, False)
    for v in range(width):
        total = splat(0.0)
        for j in range(first + v * LANES, order):
            total += z[j * WIDTH + v] * z[j * WIDTH + v]
        out[first // LANES + v] = total


@stage
def factor_panel(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """The matrix is the Gram matrix less the outer product of `left` and `right`, with `diagonal` on its diagonal.

    A panel follows those before it as they are finished. Where the matrix is not positive definite, U is NaN.
    """
    first, size, finished = step * PANEL, dense.order * PANEL, integers(state) + FACTORED
    stop, upper, reciprocals = (
        min(first + PANEL, dense.order),
        doubles(state + dense.factor),
        doubles(state + dense.reciprocals),
    )
    panel, width = state + (dense.factor + step * dense.order * WIDTH), (stop - first + LANES - 1) // LANES
    for j in range(stop if stop % LANES else 0):
        panel[j * WIDTH + width - 1] = splat(0.0)
    lines = state + (dense.sums + first * dense.gram_step)
    transpose(doubles(lines), dense.gram_step, doubles(panel), WIDTH, stop, stop - first)
    for j in range(stop if dense.job.intercept else 0):
        for v in range(width):
            panel[j * WIDTH + v] -= state[dense.right + step * WIDTH + v] * doubles(state + dense.left)[j]
    for j in range(first, stop):
        doubles(panel + j * WIDTH)[j - first] = doubles(state + dense.diagonal)[j]
    for earlier in range(step):
        wait_for(finished, earlier + 1)
        substitute(upper, PANEL, size, reciprocals, panel, width, 0, earlier * PANEL, (earlier + 1) * PANEL, False)
    substitute(upper, PANEL, size, reciprocals, panel, width, 0, first, stop, True)
    fetch_add(finished, 1)


@stage
def invert_factor(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    upper, reciprocals, z = doubles(state + dense.factor), doubles(state + dense.reciprocals), work + dense.at_scratch
    invert_panel(upper, PANEL, dense.order * PANEL, reciprocals, z, step * PANEL, dense.order, state + dense.inverse)


@stage
def solve_factored(dense: Dense, state: Vectors, z: Vectors, width: int) -> None:
    upper, reciprocals, order = doubles(state + dense.factor), doubles(state + dense.reciprocals), dense.order
    substitute(upper, PANEL, order * PANEL, reciprocals, z, width, 0, 0, order, False)
    back_substitute(upper, PANEL, order * PANEL, reciprocals, z, width, order)
