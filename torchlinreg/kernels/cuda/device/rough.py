"""The products of the columns in float32, on the tensor cores. Only their sums and squares take float64.

A program takes one segment of the rows, and a pair of blocks of P columns. Each number is split into two TF32 parts,
and three products of those have float32's accuracy. No setting of torch changes that.
"""

import triton
import triton.language as tl

from .loads import load_tile, load_weights, locate, rows_before
from .results import as_device_code


def dither(row):
    """A factor within 2^-10 of 1 for each row. Equal terms would all round the same way, and their errors add up."""
    return 1 + ((row % 1024 * 397) % 1024 - 512) * 2.0**-19


_dither = as_device_code(dither)


@triton.jit
def _weigh(w, problem, start, inside):
    """The rows' weights and their dithered float32 roots, as columns. Too small a weight has the root 0."""
    row = tl.arange(0, inside.shape[0])
    weight = load_weights(w, problem, start + row, inside)[:, None]
    root = tl.sqrt(tl.where(weight.to(tl.float32) < 2e-38, 0.0, weight.to(tl.float32)))
    return weight, root * _dither(tl.cast(start % 1024, tl.int32) + row)[:, None]


@triton.jit
def _rounded(tile, shift, root, SINGLE: tl.constexpr):
    """root (tile - shift) in float32. If both are SINGLE precision numbers, that takes no float64 at all."""
    shifted = tile.to(tl.float32) - shift.to(tl.float32) if SINGLE else (tile - shift).to(tl.float32)
    return tl.where(root != 0, shifted * root, 0.0)


@triton.jit
def _add_powers(sums, squares, z, weight, w):
    z = tl.where(weight != 0, z, 0.0)
    weighted = z if w is None else z * weight
    return sums + weighted, tl.fma(weighted, z, squares)


@triton.jit(do_not_specialize=["rows", "run", "segments", "pairs", "pieces", "targets"])
def sum_rough_products(
    x, y, w, shift, products, totals, rows, run, segments, pairs, pieces, targets,
    P: tl.constexpr, Q: tl.constexpr, V: tl.constexpr, T: tl.constexpr, SINGLE: tl.constexpr,
):  # fmt: skip
    """Fill the lower part of a segment's `products`, and its `totals`: the sums, the squares and the count of rows."""
    program, features, c = tl.program_id(0).to(tl.int64), pieces * V, tl.arange(0, P)
    pair, place = (program % pairs).to(tl.int32), program // pairs
    segment, problem, lower = place % segments, place // segments, pair * 0
    while pair > lower:
        pair, lower = pair - lower - 1, lower + 1
    top, left = lower * P, pair * P
    X, Y, columns = locate(x, problem, V), locate(y, problem, 1), 1 + features + targets
    shift += problem * (features + targets)
    products += place * columns * (1 + features)
    totals += place * (2 * columns + 1)
    block, about = (X[0] + left * X[2], X[1], X[2]), tl.load(shift + left + c, left + c < features, 0.0)[None, :]
    gram, stop = tl.zeros((P, P), tl.float32), tl.minimum(segment * run + run, rows)
    if top > left:
        other, other_about = (X[0] + top * X[2], X[1], X[2]), tl.load(shift + top + c, top + c < features, 0.0)[None, :]
        for start in range(segment * run, stop, T):
            inside = rows_before(stop, start, T)
            root = _weigh(w, problem, start, inside)[1]
            z = _rounded(load_tile(block, start, inside, features - left, P), about, root, SINGLE)
            z_other = _rounded(load_tile(other, start, inside, features - top, P), other_about, root, SINGLE)
            gram = tl.dot(tl.trans(z_other), z, gram, input_precision="tf32x3")
    else:  # also the products with the targets, and with the constant that follows them in their tile
        q = tl.arange(0, Q)
        y_about = tl.where(q == targets, -1.0, tl.load(shift + features + q, q < targets, 0.0))[None, :]
        cross, corner, used = tl.zeros((Q, P), tl.float32), tl.zeros((T, Q), tl.float32), tl.zeros((T, 1), tl.int32)
        sums, squares = tl.zeros((T, P), tl.float64), tl.zeros((T, P), tl.float64)
        y_sums, y_squares = tl.zeros((T, Q), tl.float64), tl.zeros((T, Q), tl.float64)
        for start in range(segment * run, stop, T):
            inside = rows_before(stop, start, T)
            weight, root = _weigh(w, problem, start, inside)
            tile, y_tile = load_tile(block, start, inside, features - left, P), load_tile(Y, start, inside, targets, Q)
            z, t = _rounded(tile, about, root, SINGLE), _rounded(y_tile, y_about, root, False)
            gram = tl.dot(tl.trans(z), z, gram, input_precision="tf32x3")
            cross = tl.dot(tl.trans(t), z, cross, input_precision="tf32x3")
            corner = tl.fma(t, root, corner)
            sums, squares = _add_powers(sums, squares, tile - about, weight, w)
            y_sums, y_squares = _add_powers(y_sums, y_squares, y_tile - y_about, weight, w)
            used += (weight != 0).to(tl.int32)
        line, column, in_x = tl.where(q < targets, 1 + features + q, 0).to(tl.int64), 1 + left + c, left + c < features
        at = tl.maximum(line[:, None], column[None, :]) * (1 + features) + tl.minimum(line[:, None], column[None, :])
        tl.store(products + at, cross, (q <= targets)[:, None] & in_x[None, :])
        tl.store(totals + column, tl.sum(sums, 0), in_x)
        tl.store(totals + columns + column, tl.sum(squares, 0), in_x)
        if left == 0:
            tl.store(products + line * (1 + features), tl.sum(corner, 0), q <= targets)
            tl.store(totals + line, tl.sum(y_sums, 0), q <= targets)
            tl.store(totals + columns + line, tl.sum(y_squares, 0), q <= targets)
            tl.store(totals + 2 * columns, tl.sum(used))
    i, j = (top + c)[:, None].to(tl.int64), (left + c)[None, :]
    tl.store(products + (1 + i) * (1 + features) + 1 + j, gram, (i < features) & (j <= i))
