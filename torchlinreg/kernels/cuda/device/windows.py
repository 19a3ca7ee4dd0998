"""Rolling windows: each thread updates one QR factor in its registers, by Givens rotations.

A thread starts from its window's core, and adds the items that `problem.windows.Level` names. Neighbouring threads
share most of those, so the cache serves them. As in `lanes`, a number is a vector with an entry for each thread.

A triangle is (factor, origin, drift, weight, rows), as in `problem.triangle.Triangle`. The factor is a tuple of
D rows, each from its diagonal on. In memory these numbers are the rows of a matrix with a column for each triangle.
An owner is a series with a run of K of its targets.
"""

import triton
import triton.language as tl

from ....problem import windows
from .lanes import _load_row
from .loads import load_weights, locate, widen
from .results import UNSETTLED, judge_design

NOT_FINITE = tl.constexpr(windows.NOT_FINITE)
# A smaller square is dropped. A certified column's own sum of squares is above 1 / RANGE.
NEGLIGIBLE = tl.constexpr(1e-290)
SIZES = ["total", "each", "first_stop", "step", "width", "block", "merges", "cores_each", "owners", "runs"]


@triton.jit(do_not_specialize=[*SIZES, "targets", "min_rows"])
def merge_rows(
    x, y, w, ridges, cores, merged, out,
    total, each, first_stop, step, width, block, merges, cores_each, owners, runs, targets, min_rows, cutoff,
    D: tl.constexpr, K: tl.constexpr, V: tl.constexpr, INTERCEPT: tl.constexpr, OMIT: tl.constexpr,
    THREADS: tl.constexpr,
):  # fmt: skip
    """`each` windows of rows for each owner, with stops `step` apart. They are stored in `merged`, or solved."""
    place, owner, stop = _assign(total, each, first_stop, step, THREADS)
    series, first_target = owner // runs, tl.minimum(owner % runs * K, targets - K)
    ridge = _load_ridge(ridges, series)
    triangle = _start(cores, cores_each, owners, owner, stop // block, ridge, D, K)
    X, Y = locate(x, series, V), locate(y, series, 1)
    Y = Y[0] + first_target * Y[2], Y[1], Y[2]
    within = (stop % block).to(tl.int32)
    for j in range(merges):
        row = stop - within + j - tl.where(j < within, 0, width)
        values = _load_row(X, Y, tl.maximum(row, 0), D, K, V)
        triangle = _add_row(triangle, values, load_weights(w, series, row, row >= 0), D, K, INTERCEPT, OMIT)
    if out is None:
        _store(merged + place, total, place < total, triangle, D, K)
    else:
        # The last run overlaps the one before, which stores the targets that they share.
        entry, skipped = series * each + stop - 1, tl.where(place < total, owner % runs * K - first_target, K)
        _solve(out, entry, first_target, skipped, targets, triangle, ridge, min_rows, cutoff, D, K, INTERCEPT)


@triton.jit(do_not_specialize=[*SIZES, "items"])
def merge_blocks(
    blocks, ridges, cores, merged, total, each, first_stop, step, width, block, merges, cores_each, owners, runs, items,
    D: tl.constexpr, K: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """The same for windows of `blocks`, of which each owner has `items`."""
    place, owner, stop = _assign(total, each, first_stop, step, THREADS)
    triangle = _start(cores, cores_each, owners, owner, stop // block, _load_ridge(ridges, owner // runs), D, K)
    within, stride = (stop % block).to(tl.int32), tl.cast(owners, tl.int64) * items
    for j in range(merges):
        item = stop - within + j - tl.where(j < within, 0, width)
        source = blocks + owner * items + item
        means, between = _join_means(triangle[1:], _load_means(source, stride, item >= 0, D, K), D + K)
        factor = _rotate(triangle[0], between, D, K)
        for i in range(D):  # not unrolled, which would take long to compile
            factor = _rotate(factor, _load_factor_row(source, stride, item >= 0, i, D, K), D, K)
        triangle = (factor,) + means  # noqa: RUF005 (Triton has no unpacking)
    _store(merged + place, total, place < total, triangle, D, K)


@triton.jit
def _assign(total, each, first_stop, step, THREADS: tl.constexpr):
    """Each thread's place among all the windows, their owner, and its stop. Threads past the last repeat it."""
    place = tl.program_id(0).to(tl.int64) * THREADS + tl.arange(0, THREADS)
    own = tl.minimum(place, total - 1)
    return place, own // each, first_stop + own % each * step


@triton.jit
def _load_ridge(ridges, series):
    return tl.zeros(series.shape, tl.float64) if ridges is None else tl.load(ridges + series)


@triton.jit
def _start(cores, cores_each, owners, owner, core, ridge, D: tl.constexpr, K: tl.constexpr):
    """The core, which holds the ridge already. Where `cores_each` is 0 there is none, and it is the ridge alone."""
    source, stride, exists = (
        cores + owner * cores_each + core,
        tl.cast(owners, tl.int64) * cores_each,
        core < cores_each,
    )
    diagonal, factor = tl.where(exists, 0.0, tl.sqrt(ridge)), ()
    for i in tl.static_range(D):
        row = _load_factor_row(source, stride, exists, i, D, K)
        factor += ((row[i] + diagonal,) + row[i + 1 :],)  # noqa: RUF005
    return (factor,) + _load_means(source, stride, exists, D, K)  # noqa: RUF005


@triton.jit
def _load_factor_row(source, stride, exists, i, D: tl.constexpr, K: tl.constexpr):
    """All D + K numbers of row i, with the zeros before its diagonal."""
    start, row = i * (D + K) - i * (i + 1) // 2, ()
    for c in tl.static_range(D + K):
        row += (tl.load(source + (start + c) * stride, exists & (tl.full(exists.shape, c, tl.int32) >= i), 0.0),)
    return row


@triton.jit
def _load_means(source, stride, exists, D: tl.constexpr, K: tl.constexpr):
    source, numbers = source + (D * (D + 1) // 2 + D * K) * stride, ()
    for i in tl.static_range(2 * (D + K) + 2):
        numbers += (tl.load(source + i * stride, exists, 0.0),)
    return numbers[: D + K], numbers[D + K : 2 * (D + K)], numbers[2 * (D + K)], numbers[2 * (D + K) + 1]


@triton.jit
def _store(target, stride, inside, triangle, D: tl.constexpr, K: tl.constexpr):
    numbers = ()
    for i in tl.static_range(D):
        numbers += triangle[0][i]
    numbers += triangle[1] + triangle[2] + triangle[3:]
    for i in tl.static_range(len(numbers)):
        tl.store(target + i * tl.cast(stride, tl.int64), numbers[i], inside)


@triton.jit
def _add_row(triangle, values, weight, D: tl.constexpr, K: tl.constexpr, INTERCEPT: tl.constexpr, OMIT: tl.constexpr):
    """Without an intercept the origin stays 0, unless a number is not finite. That always spoils it."""
    for c in tl.static_range(0 if OMIT == 0 else D if OMIT == 1 else D + K):  # see `loads.load_rows`
        weight *= tl.where(widen(values[c]) != widen(values[c]), 0.0, 1.0)
    present, root, origin, drift, weighted = weight != 0, tl.sqrt(weight), (), (), ()
    for c in tl.static_range(D + K):
        value = tl.where(present, widen(values[c]), 0.0)
        origin += (value if INTERCEPT else value * 0.0,)
        drift += (tl.zeros_like(value),)
        weighted += (value * root,)
    means, between = _join_means(triangle[1:], (origin, drift, weight, present.to(tl.float64)), D + K)
    return (_rotate(triangle[0], between if INTERCEPT else weighted, D, K),) + means  # noqa: RUF005


@triton.jit
def _join_means(a, b, C: tl.constexpr):
    """The joint (origin, drift, weight, rows), and the row that the distance between the two means adds to the factor.

    The new mean starts from the heavier one, so that a light outlier costs it no digits.
    """
    weight, swap = a[2] + b[2], b[2] > a[2]
    light = tl.where(swap, a[2], b[2])
    share = tl.where(weight == 0, 0.0, light / weight)  # it may underflow
    root, move = tl.sqrt(tl.fma(-light, share, light)), tl.where(swap, -share, share)
    origin, drift, between = (), (), ()
    for c in tl.static_range(C):
        gap = (b[0][c] - a[0][c]) + (b[1][c] - a[1][c])
        start, rest = tl.where(swap, b[0][c], a[0][c]), tl.fma(move, gap, tl.where(swap, b[1][c], a[1][c]))
        origin += (start + rest,)
        drift += ((start - origin[c]) + rest,)
        between += (gap * root,)
    return (origin, drift, weight, a[3] + b[3]), between


@triton.jit
def _rotate(factor, row, D: tl.constexpr, K: tl.constexpr):
    """The factor with one more row. Each rotation takes the row's first number to 0, and drops it."""
    rotated = ()
    for i in tl.static_range(D):
        top, square = factor[i], row[0] * row[0]
        idle, norm = square < NEGLIGIBLE, tl.sqrt(tl.fma(top[0], top[0], square))
        scale = 1 / norm
        cos, sin = tl.where(idle, 1.0, top[0] * scale), tl.where(idle, 0.0, row[0] * scale)
        upper, lower = (tl.where(idle, top[0], norm),), ()
        for c in tl.static_range(1, D + K - i):
            upper += (tl.fma(cos, top[c], sin * row[c]),)
            lower += (tl.fma(cos, row[c], -sin * top[c]),)
        rotated += (upper,)
        row = lower
    return rotated


@triton.jit
def _is_full_rank(triangle, reciprocals, cutoff, D: tl.constexpr):
    """The test of `tolerances.judge_design`, which needs the squared norms of the rows of the factor's inverse."""
    factor, origin, weight = triangle[0], triangle[1], triangle[3]
    zero = tl.zeros_like(weight)
    fragility, magnitude = zero, 1 / weight
    for j in tl.static_range(D):
        inverse, squares, scale = (reciprocals[j],), reciprocals[j] * reciprocals[j], weight * origin[j] * origin[j]
        for c in tl.static_range(j + 1, D):
            dot = zero
            for i in tl.static_range(j, c):
                dot = tl.fma(inverse[i - j], factor[i][c - i], dot)
            inverse += (-dot * reciprocals[c],)
            squares = tl.fma(inverse[c - j], inverse[c - j], squares)
        for i in tl.static_range(j + 1):
            scale = tl.fma(factor[i][j - i], factor[i][j - i], scale)
        fragility += tl.sqrt(squares * scale)
        magnitude += squares
    return judge_design(zero, fragility, magnitude, zero, zero, cutoff)[1]


@triton.jit
def _solve(
    out, entry, first_target, skipped, targets, triangle, ridge, min_rows, cutoff,
    D: tl.constexpr, K: tl.constexpr, INTERCEPT: tl.constexpr,
):  # fmt: skip
    """Store the `Solution` of the run's targets but the first `skipped`; see `Solution.through`."""
    factor, origin, drift, weight, rows = triangle
    poison, reciprocals, centre = (weight + ridge) * 0.0, (), ()
    for j in tl.static_range(D):
        poison += origin[j] * 0.0
        reciprocals += (1 / factor[j][0],)
        centre += (origin[j].to(out[0].dtype.element_ty),)
        tl.store(out[2] + entry * D + j, centre[j], (first_target == 0) & (skipped == 0))
    determined = (rows >= (D + 1 if INTERCEPT else D)) | (ridge > 0)
    full_rank, enough = _is_full_rank(triangle, reciprocals, cutoff, D) & determined, rows >= min_rows

    for k in tl.static_range(K):
        base, coef = origin[D + k].to(out[0].dtype.element_ty), ()
        offset, at_centre = (origin[D + k] - base) + drift[D + k], tl.zeros_like(weight)
        for j in tl.static_range(D - 1, -1, -1):
            value = factor[j][D + k - j]
            for c in tl.static_range(j + 1, D):
                value = tl.fma(-factor[j][c - j], coef[c - j - 1], value)
            coef = (value * reciprocals[j],) + coef  # noqa: RUF005
            offset = tl.fma(coef[0], (centre[j] - origin[j]) - drift[j], offset)
            at_centre += coef[0] * centre[j]
        rank = tl.where(enough, tl.where(full_rank & (offset * 0.0 == 0), D, UNSETTLED), 0)
        rank = tl.where(poison + origin[D + k] * 0.0 == 0, rank, NOT_FINITE)
        place, inside, offset = (
            entry * targets + first_target + k,
            skipped <= k,
            tl.where(rank > 0, offset, float("nan")),
        )
        for j in tl.static_range(D):
            tl.store(out[0] + place * D + j, tl.where(rank > 0, coef[j], float("nan")), inside)
        tl.store(out[1] + place, base - at_centre + offset, inside)
        tl.store(out[3] + 2 * place, base, inside)
        tl.store(out[3] + 2 * place + 1, offset, inside)
        tl.store(out[4] + 2 * place, rank, inside)
        tl.store(out[4] + 2 * place + 1, rows, inside)
