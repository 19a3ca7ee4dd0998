"""Wide problems: a program solves one from the Gram matrix of its rows. `portable.dual` explains the method.

A tile holds T columns of all the rows, padded to P. So a column is centred where it is loaded.
The targets are padded to Q.
"""

import triton
import triton.language as tl

from .loads import for_dot, has_nan, load_tile, load_weights, locate
from .results import DOUBLE_ACCURACY, SINGLE_ACCURACY, judge_cancellation, judge_rows, judge_step, store_target
from .tiles import solve_positive


@triton.jit(do_not_specialize=["rows", "pieces", "targets"])
def fit_wide(
    x, y, w, ridges, out, rows, pieces, targets, noise, cutoff,
    P: tl.constexpr, Q: tl.constexpr, V: tl.constexpr, T: tl.constexpr, INTERCEPT: tl.constexpr, OMIT: tl.constexpr,
):  # fmt: skip
    """One pass for the Gram matrix, and one for the slopes. Float64 results take a third, to refine them."""
    problem, features = tl.program_id(0).to(tl.int64), pieces * V
    r, c, k = tl.arange(0, P), tl.arange(0, T), tl.arange(0, Q)
    X, Y, inside = locate(x, problem, V), locate(y, problem, 1), r < rows
    weights = load_weights(w, problem, r.to(tl.int64), inside)
    if OMIT >= 1:  # see `loads.load_rows`
        for start in range(0, features, T):
            weights *= tl.where(has_nan(load_tile(_from_column(X, start), 0, inside, features - start, T)), 0.0, 1.0)
    if OMIT == 2:
        weights *= tl.where(has_nan(load_tile(Y, 0, inside, targets, Q)), 0.0, 1.0)
    weight, used = tl.sum(weights), tl.sum((weights != 0).to(tl.int32))
    heaviest = tl.min(tl.where(weights == tl.max(weights), r, rows - 1))
    by_row = weights != 0, weights / weight, tl.sqrt(weights), heaviest
    ridge = weight * 0 if ridges is None else tl.load(ridges + problem)

    gram, zeros = tl.zeros((P, P), tl.float64), tl.zeros((T,), tl.float64)
    total, scales, largest, fourths = zeros, zeros, zeros, zeros
    for start in range(0, features, T):
        z, shift, mean = _centred(X, start, features, by_row, T, INTERCEPT)
        gram = tl.dot(z, tl.trans(z), gram, out_dtype=tl.float64)
        squares = tl.sum(z * z, 0)
        total += squares
        scales += squares + weight * (shift + mean) * (shift + mean)
        squares = tl.where(start + c < features, squares + ridge, 0.0)
        largest, fourths = tl.maximum(largest, squares), tl.fma(squares, squares, fourths)

    typical, on_diagonal = tl.sum(total) / used + ridge, r[:, None] == r[None, :]
    gram += tl.where(on_diagonal, tl.where(weights != 0, ridge, typical)[None, :], 0.0)
    if INTERCEPT:
        direction = tl.sqrt(by_row[1] * typical)
        gram = tl.fma(direction[:, None], direction[None, :], gram)
    diagonal = tl.sum(tl.where(on_diagonal, gram, 0.0), 0)
    t, y_shift, y_mean = _centred(Y, 0, targets, by_row, Q, INTERCEPT)
    t = tl.trans(t)
    step, inverse = solve_positive(gram, diagonal, t, rows)
    inverse_diagonal, each = tl.sum(tl.where(on_diagonal, inverse, 0.0), 0), tl.zeros((Q,), tl.float64)
    inflation = tl.sum(tl.where(inside, inverse_diagonal * diagonal, 0.0)) + each
    reach = tl.sum(tl.where(weights != 0, inverse_diagonal, 0.0)) + each
    contraction, usable = judge_rows(inflation, reach, tl.sum(scales) + each, ridge + each, rows + each, noise, cutoff)

    REFINE: tl.constexpr = out[0].dtype.element_ty == tl.float64
    dual = step
    if REFINE:
        residual = t - ridge * dual
        for start in range(0, features, T):
            z = _centred(X, start, features, by_row, T, INTERCEPT)[0]
            residual = tl.dot(-tl.dot(dual, z, out_dtype=tl.float64), tl.trans(z), residual, out_dtype=tl.float64)
        step = tl.dot(residual, inverse, out_dtype=tl.float64)

    place, chosen = problem * targets + k, k < targets
    explained, moved, at_centre, rise = each, each, each, each
    for start in range(0, features, T):
        z, shift, mean = _centred(X, start, features, by_row, T, INTERCEPT)
        change = tl.dot(step, z, out_dtype=tl.float64)
        coef = tl.dot(dual, z, change, out_dtype=tl.float64) if REFINE else change
        centre, column = (shift + mean).to(out[0].dtype.element_ty), start + c
        explained += tl.sum(coef * coef * (tl.sum(z * z, 0) + ridge)[None, :], 1)
        moved += tl.sum(change * change, 1)
        at_centre += tl.sum(coef * centre[None, :], 1)
        rise += tl.sum(coef * (centre - shift - mean)[None, :], 1)
        slopes = out[0] + place[:, None] * features + column[None, :]
        tl.store(slopes, coef, chosen[:, None] & (column < features)[None, :])
        tl.store(out[2] + problem * features + column, centre, column < features)

    dual = dual + step if REFINE else step
    size, blank = tl.maximum(explained, tl.sum(t * t, 1)), tl.max((t != 0).to(tl.int32), 1) == 0
    step_size = tl.max(largest) * (moved + ridge * tl.sum(step * step, 1))
    ACCURACY: tl.constexpr = DOUBLE_ACCURACY if REFINE else SINGLE_ACCURACY
    accepted = usable & judge_cancellation(tl.sum(fourths) / used + each, tl.sum(dual * dual, 1), size, ACCURACY)
    accepted &= judge_step(contraction, step_size, size, blank, ACCURACY)
    rank = tl.where(ridge > 0, features, used - (1 if INTERCEPT else 0))
    store_target(out, place, chosen, accepted, used, rank, y_shift, y_mean, at_centre, rise, True)
    tl.debug_barrier()  # all slopes are stored, before those without a certificate become NaN
    for start in range(0, features, T):
        slopes = out[0] + place[:, None] * features + (start + c)[None, :]
        tl.store(slopes, float("nan"), (chosen & ~accepted)[:, None] & (start + c < features)[None, :])


@triton.jit
def _from_column(matrix, start):
    return matrix[0] + start * matrix[2], matrix[1], matrix[2]


@triton.jit
def _centred(matrix, start, columns, by_row, T: tl.constexpr, INTERCEPT: tl.constexpr):
    """T weighted, centred columns (P, T). Each one's mean (T,) is the sum of the other two results."""
    present, shares, roots, heaviest = by_row
    matrix = _from_column(matrix, start)
    shift = load_tile(matrix, heaviest, tl.full((1,), INTERCEPT, tl.int1), columns - start, T)
    z = tl.where(present[:, None], load_tile(matrix, 0, present, columns - start, T) - shift, 0.0)
    mean = tl.sum(z * shares[:, None], 0) if INTERCEPT else tl.zeros((T,), tl.float64)
    return for_dot((z - mean[None, :]) * roots[:, None]), tl.sum(shift, 0), mean
