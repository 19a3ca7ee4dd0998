"""Cholesky factors from summed moments. A program takes G problems, each as a tile of P x P."""

import triton
import triton.language as tl

from .results import judge_design, reciprocal_of_pivot


@triton.jit(do_not_specialize=["count", "features", "sides", "centre_step"])
def factor_sums(
    totals, shift, ridges, right, out, solved, certified, count, features, sides, centre_step,
    noise, cutoff, accuracy, P: tl.constexpr, G: tl.constexpr, INTERCEPT: tl.constexpr,
):  # fmt: skip
    """`Backend.solve_gram` from the sums of problems with one target, as `operands.as_moments` reads them."""
    place = tl.program_id(0).to(tl.int64) * G + tl.arange(0, G)
    problem, c, step = tl.minimum(place, count - 1), tl.arange(0, P), features + 2
    row, column, block = c[None, :, None], c[None, None, :], totals + problem * step * step
    in_x, in_gram = (c < features)[None, :], (row < features) & (column < features)
    weight = tl.load(block)
    sums = tl.load(block[:, None] + ((1 + c) * step)[None, :], in_x, 0.0)
    raw = tl.load(block[:, None] + ((1 + c) * (step + 1))[None, :], in_x, 0.0)
    if ridges is not None:
        raw += tl.where(in_x, tl.load(ridges + problem)[:, None], 0.0)
    mean = sums / weight[:, None] if INTERCEPT else tl.zeros_like(sums)
    centred, about = raw - mean * sums, tl.load(shift + problem[:, None] * (features + 1) + c[None, :], in_x, 0.0)
    origin = about + mean
    drift, scales = about - origin + mean, tl.sqrt(centred + weight[:, None] * origin * origin)

    lower = (1 + tl.maximum(row, column)) * step + 1 + tl.minimum(row, column)
    gram = tl.load(block[:, None, None] + lower, in_gram, 0.0) - sums[:, :, None] * mean[:, None, :]
    upper, transposed_inverse = _cholesky(tl.where(row == column, centred[:, :, None], gram), features, P)

    diagonal = tl.sum(transposed_inverse * transposed_inverse, 1)
    inflation, fragility = tl.sum(diagonal * raw, 1), tl.sum(tl.sqrt(diagonal) * scales, 1)
    magnitude = tl.sum(diagonal, 1) + 1 / weight
    contraction, usable = judge_design(inflation, fragility, magnitude, features + tl.zeros_like(weight), noise, cutoff)
    tl.store(certified + place, (usable & (contraction < accuracy)).to(tl.uint8), place < count)

    inside = (place < count)[:, None] & in_x
    if out is not None:
        columns, squares = place[:, None] * features + c[None, :], (place * features * features)[:, None, None]
        tl.store(out[0] + columns, origin, inside)
        tl.store(out[1] + columns, drift, inside)
        tl.store(out[2] + place, weight, place < count)
        tl.store(out[3] + columns, scales, inside)
        in_square = (place < count)[:, None, None] & in_gram
        tl.store(out[4] + squares + (row * features + column), upper, in_square)
        tl.store(out[5] + squares + (column * features + row), transposed_inverse, in_square)
    if right is not None:
        from_centre = origin - tl.load(right[0] + problem[:, None] * centre_step + c[None, :], in_x, 0.0) + drift
        for j in range(sides):
            start = (place * sides + j) * (1 + features)
            vector = right[1] + start
            constant = tl.load(vector, place < count, 0.0) if INTERCEPT else tl.zeros_like(weight)
            slopes = tl.load(vector[:, None] + 1 + c[None, :], inside, 0.0) - constant[:, None] * from_centre
            half = tl.sum(transposed_inverse * slopes[:, None, :], 2)
            slopes = tl.sum(transposed_inverse * half[:, :, None], 1)
            if INTERCEPT:
                constant = constant / weight - tl.sum(slopes * from_centre, 1)
            tl.store(solved + start, constant, place < count)
            tl.store(solved + start[:, None] + 1 + c[None, :], slopes, inside)


@triton.jit
def _cholesky(tile, features, P: tl.constexpr):
    """R and inv(R)^T, with zeros in the padding.

    Gaussian elimination turns [A, I] into [U, inv(L)], where A = L U. Column j of inv(L) takes the place of the zeros
    below pivot j, so one tile holds both. Dividing each row by the root of its pivot then gives the results.
    """
    c = tl.arange(0, P)
    row, column = c[None, :, None], c[None, None, :]
    for j in range(features):
        pivot_row = tl.sum(tl.where(row == j, tile, 0.0), 1)
        pivot = tl.sum(tl.where((c == j)[None, :], pivot_row, 0.0), 1)
        multipliers = tl.where((c > j)[None, :], pivot_row * -reciprocal_of_pivot(pivot)[:, None], 0.0)[:, :, None]
        tile = tl.where((row > j) & (column == j), multipliers, tl.fma(multipliers, pivot_row[:, None, :], tile))
    pivots = tl.sum(tl.where(row == column, tile, 0.0), 2)
    scale = tl.where((c < features)[None, :], tl.sqrt(reciprocal_of_pivot(pivots)), 0.0)[:, :, None]
    tile *= scale
    return tl.where(column >= row, tile, 0.0), tl.where(column < row, tile, tl.where(column == row, scale, 0.0))
