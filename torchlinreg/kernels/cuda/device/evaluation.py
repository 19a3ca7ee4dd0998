"""Predictions, residuals and scores.

A model's coef, centre, level and intercept are operands (see `loads`) whose rows are the targets. `steps` leads from
one fit to the next in each of the four. The intercept is None if there is nothing to check.
"""

import triton
import triton.language as tl

from ....problem import formulas, weights
from .loads import INF, has_nan, load_weights, locate, rows_before, widen

MAX_TOTAL = tl.constexpr(weights.MAX_TOTAL)


@triton.jit
def _where(condition, yes, no):
    return tl.where(condition, yes, no)


@triton.jit
def _abs(value):
    return tl.abs(value)


def _jit(formula):
    """A formula as device code, which may only see constexpr globals.

    The interpreter needs `tl` among them, and replaces its functions, so those are reached through wrappers.
    """
    return triton.jit(formulas.rebound(formula, where=_where, abs=_abs, Any=tl.tensor, tl=tl, INF=INF))


judge_level = _jit(formulas.judge_level)
join_spreads = _jit(formulas.join_spreads)
error_ratio = _jit(formulas.error_ratio)


@triton.jit
def load_lines(starts, column_step, inside, features, P: tl.constexpr):
    """(n, P) in float64 from n pointers, with zeros past the features."""
    column = tl.arange(0, P)[None, :]
    return widen(tl.load(starts[:, None] + column * column_step, inside[:, None] & (column < features), 0))


@triton.jit
def locate_fits(operand, step, problem, fit, target):
    """(a pointer for each fit, the column step)"""
    start, target_step, column_step = locate(operand, problem, 1)
    return start + target * target_step + fit * step, column_step


@triton.jit
def load_fits(coef, centre, level, intercept, steps, tolerance, problem, fit, target, features, P: tl.constexpr):
    """The slopes and centres (n, P), bases and offsets (n,) of n fits. The offset is NaN where `fit` is negative.

    An edited fit gets the centre 0, as in `edits`.
    """
    known = fit >= 0
    starts, column_step = locate_fits(coef, steps[0], problem, fit, target)
    slopes = load_lines(starts, column_step, known, features, P)
    starts, column_step = locate_fits(centre, steps[1], problem, fit, target)
    origin = load_lines(starts, column_step, known, features, P)
    starts, column_step = locate_fits(level, steps[2], problem, fit, target)
    base, offset = widen(tl.load(starts, known, 0)), widen(tl.load(starts + column_step, known, 0))
    if intercept is not None:
        shown = widen(tl.load(locate_fits(intercept, steps[3], problem, fit, target)[0], known, 0))
        terms = origin * slopes
        intact = judge_level(shown, base, offset, tl.sum(terms, 1), tl.sum(tl.abs(terms), 1), tolerance)
        origin = tl.where(intact[:, None], origin, 0.0)
        base, offset = tl.where(intact, base, 0.0), tl.where(intact, offset, shown)
    return slopes, origin, base, tl.where(known, offset, float("nan"))


@triton.jit(do_not_specialize=["rows", "lag", "tiles", "pieces", "targets"])
def evaluate_rows(
    x, y, coef, centre, level, intercept, steps, tolerance, fits, out, rows, lag, tiles, pieces, targets,
    P: tl.constexpr, V: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """The residuals, or the predictions if `y` is None. A program takes a tile of T rows of one problem.

    Row n takes fit `fits[n]`, or n - `lag`. If both are None, the problem has one fit.
    """
    program, features = tl.program_id(0).to(tl.int64), pieces * V
    problem, start = program // tiles, program % tiles * T
    row, inside = start + tl.arange(0, T), rows_before(rows, start, T)
    X = locate(x, problem, V)
    tile = load_lines(X[0] + row * X[1], X[2], inside, features, P)
    if fits is not None:
        fit = tl.load(fits + row, inside, -1)
    elif lag is not None:
        fit = tl.where(inside, row - lag, -1)
    else:
        fit = tl.zeros((1,), tl.int64)
    for target in range(targets):
        slopes, origin, base, offset = load_fits(
            coef, centre, level, intercept, steps, tolerance, problem, fit, target, features, P
        )
        rise = tl.sum((tile - origin) * slopes, 1) + offset
        if y is None:
            value = rise + base
        else:
            Y = locate(y, problem, 1)
            value = widen(tl.load(Y[0] + row * Y[1] + target * Y[2], inside, 0)) - base - rise
        tl.store(out + (problem * rows + row) * targets + target, value, inside)


@triton.jit
def pool_spreads(weight, anchor, mean, spread):
    """`join_spreads` of all the columns of (m, n), in sums whose order is the same in every thread."""
    heaviest = tl.max(tl.where(weight == tl.max(weight, 1)[:, None], anchor, -INF), 1)
    means, total = (anchor - heaviest[:, None]) + mean, tl.sum(weight, 1)
    overall = tl.sum(weight * means, 1) / tl.where(total > 0, total, 1.0)
    gaps = means - overall[:, None]
    return total, heaviest, overall, tl.sum(spread + weight * gaps * gaps, 1)


@triton.jit(do_not_specialize=["rows", "lag", "min_rows", "segments", "pieces", "targets"])
def sum_errors(
    x, y, w, coef, centre, level, intercept, steps, tolerance, order, edges, n_rows, sums,
    rows, lag, min_rows, segments, pieces, targets,
    P: tl.constexpr, V: tl.constexpr, T: tl.constexpr, OMIT: tl.constexpr, STRICT: tl.constexpr, R2: tl.constexpr,
):  # fmt: skip
    """`portable.scores.sums_of`, as (problems or groups, K, segments, 5 for R² or else 2).

    A program takes one target in one segment of the rows. Those of one segment are neighbours, to share X in the cache.
    The rows of group g are `order[edges[g]:edges[g + 1]]`. Windows have `n_rows`, whose rows are the fits.
    """
    program, features = tl.program_id(0).to(tl.int64), pieces * V
    target, segment, slot = program % targets, program // targets % segments, program // targets // segments
    if edges is None:
        problem, first, stop, fit = slot, slot * 0, slot * 0 + rows, tl.zeros((1,), tl.int64)
    else:
        problem, first, stop, fit = slot * 0, tl.load(edges + slot), tl.load(edges + slot + 1), tl.zeros((1,), tl.int64)
        fit += slot
    run = tl.cdiv(tl.cdiv(stop - first, segments), T) * T
    first += segment * run
    stop = tl.minimum(stop, first + run)
    if n_rows is None:
        same = load_fits(coef, centre, level, intercept, steps, tolerance, problem, fit, target, features, P)
    X, Y, zero = locate(x, problem, V), locate(y, problem, 1), tl.zeros((T,), tl.float64)
    errors, total, anchor, mean, spread = zero, zero, zero, zero, zero
    for start in range(first, stop, T):
        row, inside = start + tl.arange(0, T).to(tl.int64), rows_before(stop, start, T)
        if order is not None:
            row = tl.load(order + row, inside, 0)
        tile = load_lines(X[0] + row * X[1], X[2], inside, features, P)
        observed = widen(tl.load(Y[0] + row * Y[1] + target * Y[2], inside, 0))
        weight = load_weights(w, problem, row, inside)
        # Products, so that a bad weight spoils its score even in a row that is dropped.
        if OMIT:
            weight *= tl.where(has_nan(tile) | (observed != observed), 0.0, 1.0)
        if n_rows is None:
            slopes, origin, base, offset = same
        else:
            own, counts = tl.where(inside, row - lag, -1), locate(n_rows, problem, 1)
            slopes, origin, base, offset = load_fits(
                coef, centre, level, intercept, steps, tolerance, problem, own, target, features, P
            )
            counted = tl.load(counts[0] + own * counts[1] + target * counts[2], own >= 0, 0) >= min_rows
            if STRICT:
                counted |= has_nan(tile * 0.0) | (observed * 0.0 != 0)
            weight *= tl.where(counted, 1.0, 0.0)
        residual = observed - base - (tl.sum((tile - origin) * slopes, 1) + offset)
        square = residual * residual
        errors = tl.fma(tl.where(weight != 0, square, 0.0), weight, errors)
        weight = tl.where(weight > 0, weight, 0.0)
        if R2:
            observed = tl.where((weight > 0) & (square < INF), observed, 0.0)
            total, anchor, mean, spread = join_spreads((total, anchor, mean, spread), (weight, observed, zero, zero))
        else:
            total += weight
    place = sums + ((slot * targets + target) * segments + segment) * (5 if R2 else 2) + tl.arange(0, 1)
    tl.store(place, tl.sum(errors[None, :], 1))
    if R2:
        pooled = pool_spreads(total[None, :], anchor[None, :], mean[None, :], spread[None, :])
        for i in tl.static_range(4):
            tl.store(place + 1 + i, pooled[i])
    else:
        tl.store(place + 1, tl.sum(total[None, :], 1))


@triton.jit(do_not_specialize=["scores", "segments"])
def finish_errors(sums, out, scores, segments, M: tl.constexpr, N: tl.constexpr, R2: tl.constexpr):
    """The scores from the results of `sum_errors`. A program takes M of them, and N segments at a time.

    A score whose total weight is out of range is NaN.
    """
    score = tl.program_id(0).to(tl.int64) * M + tl.arange(0, M)
    zero = tl.zeros((M, N), tl.float64)
    errors, total, anchor, mean, spread = zero, zero, zero, zero, zero
    for first in range(0, segments, N):
        segment = first + tl.arange(0, N)[None, :]
        place = sums + (score[:, None] * segments + segment) * (5 if R2 else 2)
        inside = (score[:, None] < scores) & (segment < segments)
        errors += tl.load(place, inside, 0)
        weight = tl.load(place + 1, inside, 0)
        if R2:
            more = weight, tl.load(place + 2, inside, 0), tl.load(place + 3, inside, 0), tl.load(place + 4, inside, 0)
            total, anchor, mean, spread = join_spreads((total, anchor, mean, spread), more)
        else:
            total += weight
    whole = tl.sum(total, 1)
    if R2:
        value = 1 - error_ratio(tl.sum(errors, 1), pool_spreads(total, anchor, mean, spread)[3])
    else:
        value = error_ratio(tl.sum(errors, 1), whole)
    value = tl.where((whole < 1 / MAX_TOTAL) | (whole > MAX_TOTAL), float("nan"), value)
    tl.store(out + score, value, score < scores)
