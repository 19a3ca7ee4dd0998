"""`Backend.residual_products` for rows of any length, in two passes over tiles of T rows and P columns.

A program takes one target. Neighbours share X through the cache.
"""

import triton
import triton.language as tl

from .loads import has_nan, load_tile, load_weights, locate, rows_before, widen


@triton.jit
def _load_block(X, start, inside, first, features, origin, P: tl.constexpr):
    """(T, P) of the rows less their origin, from column `first` on."""
    left = tl.minimum(features - first, P).to(tl.int32)
    tile = load_tile((X[0] + first * X[2], X[1], X[2]), start, inside, left, P)
    return tile - tl.load(origin + first + tl.arange(0, P), tl.arange(0, P) < left, 0.0)[None, :]


@triton.jit(do_not_specialize=["rows", "tiles", "pieces", "targets"])
def weigh_residuals(
    x, y, w, shift, coef, out, rows, tiles, pieces, targets,
    P: tl.constexpr, V: tl.constexpr, OMIT: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """The residuals of one tile of rows times their weights, into `out` (b, K, N). An absent row's is 0."""
    program, features, c = tl.program_id(0).to(tl.int64), pieces.to(tl.int64) * V, tl.arange(0, P)
    target, start, problem = program % targets, program // targets % tiles * T, program // targets // tiles
    X, Y, inside = locate(x, problem, V), locate(y, problem, 1), rows_before(rows, start, T)
    shift += problem * (features + targets)
    coef += (problem * targets + target) * (1 + features)

    fitted, gaps = tl.zeros((T, P), tl.float64), tl.zeros((T, P), tl.float64)
    for block in range(tl.cdiv(features, P)):
        first = tl.cast(block, tl.int64) * P
        z = _load_block(X, start, inside, first, features, shift, P)
        fitted = tl.fma(z, tl.load(coef + 1 + first + c, first + c < features, 0.0)[None, :], fitted)
        if OMIT >= 1:
            gaps = tl.where(z != z, z, gaps)
    row = start + tl.arange(0, T)
    t, weight = widen(tl.load(Y[0] + row * Y[1] + target * Y[2], inside, 0)), load_weights(w, problem, row, inside)
    if OMIT >= 1:
        weight *= tl.where(has_nan(gaps), 0.0, 1.0)
    if OMIT == 2:
        weight *= tl.where(t != t, 0.0, 1.0)
    residual = t - tl.load(shift + features + target) - tl.load(coef) - tl.sum(fitted, 1)
    tl.store(out + (problem * targets + target) * rows + row, tl.where(weight != 0, weight * residual, 0.0), inside)


@triton.jit(do_not_specialize=["rows", "run", "segments", "blocks", "pieces", "targets"])
def sum_columns(
    x, shift, residuals, partial, rows, run, segments, blocks, pieces, targets,
    P: tl.constexpr, V: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """The products of those with one block of columns over `run` rows, into `partial` (b, segments, K, 1 + D)."""
    program, features, c = tl.program_id(0).to(tl.int64), pieces.to(tl.int64) * V, tl.arange(0, P)
    target, first, rest = program % targets, program // targets % blocks * P, program // targets // blocks
    segment, problem = rest % segments, rest // segments
    X = locate(x, problem, V)
    shift += problem * (features + targets)
    residuals += (problem * targets + target) * rows

    sums, products = tl.zeros((T, 1), tl.float64), tl.zeros((T, P), tl.float64)
    stop = tl.minimum(segment * run + run, rows)
    for start in range(segment * run, stop, T):
        inside = rows_before(stop, start, T)
        residual = tl.load(residuals + start + tl.arange(0, T), inside, 0.0)[:, None]
        z = tl.where(residual != 0, _load_block(X, start, inside, first, features, shift, P), 0.0)
        sums += residual
        products = tl.fma(residual, z, products)
    partial += (rest * targets + target) * (1 + features)
    tl.store(partial, tl.sum(sums), first == 0)
    tl.store(partial + 1 + first + c, tl.sum(products, 0), first + c < features)
