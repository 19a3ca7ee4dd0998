"""Predictions and residuals. A program takes a tile of T rows of one problem."""

import triton
import triton.language as tl

from .loads import load_plane, load_tile, locate, rows_before, widen


@triton.jit(do_not_specialize=["rows", "tiles", "pieces", "lines"])
def evaluate_rows(
    x, y, slopes, centre, base, offset, out, rows, tiles, pieces, lines,
    P: tl.constexpr, V: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """`Backend.fused_evaluate` for one tile: residuals, or predictions if `y` is None."""
    program, features = tl.program_id(0).to(tl.int64), pieces * V
    problem, start = program // tiles, program % tiles * T
    row, inside = start + tl.arange(0, T), rows_before(rows, start, T)
    tile = load_tile(locate(x, problem, V), start, inside, features, P)
    for j in range(lines):
        coef, x_centre, y_centre, above = load_plane(slopes, centre, base, offset, problem, j, features, P)
        rise = tl.sum((tile - x_centre) * coef, 1) + above
        if y is None:
            value = rise + y_centre
        else:
            Y = locate(y, problem, 1)
            value = widen(tl.load(Y[0] + row * Y[1] + j * Y[2], inside, 0)) - y_centre - rise
        tl.store(out + (problem * rows + row) * lines + j, value, inside)
