"""Few columns: each thread keeps all the sums of its own rows in registers.

G neighbouring threads take neighbouring rows of one problem, so together they read one run of
memory. A number here is a vector with an entry for each thread, and a matrix is a tuple of tuples,
which the compiler unrolls. The sums have a line for each of [1, X, y]: the lower triangle of the
products with [1, X], and for a target then its square.
"""

import triton
import triton.language as tl

from .loads import anchor_row, load_weights, locate, widen
from .results import certify, reciprocal_of_pivot, store_target


@triton.jit(do_not_specialize=["count", "rows", "run", "segments"])
def fit_lanes(
    x, y, w, anchors, ridges, out, partial, count, rows, run, segments, noise, cutoff,
    D: tl.constexpr, K: tl.constexpr, V: tl.constexpr, INTERCEPT: tl.constexpr, OMIT: tl.constexpr,
    FINAL: tl.constexpr, THREADS: tl.constexpr, G: tl.constexpr, AHEAD: tl.constexpr,
):  # fmt: skip
    """Sum `run` rows of THREADS / G problems. Solve them into `out`, store their `partial` sums, or both."""
    program, thread = tl.program_id(0).to(tl.int64), tl.arange(0, THREADS)
    first, segment = program // segments * (THREADS // G), program % segments
    problem = tl.minimum(first + thread // G, count - 1)
    X, Y = locate(x, problem, V), locate(y, problem, 1)
    zero = tl.zeros((THREADS,), tl.float64)
    shift = _shift(X, Y, anchor_row(anchors, problem), zero, D, K, V, INTERCEPT)
    sums = ()
    for i in tl.static_range(1 + D + K):
        line = ()
        for _ in tl.static_range(i + 1 if i <= D else D + 2):
            line += (zero,)
        sums += (line,)

    used, stop = tl.zeros((THREADS,), tl.int32), tl.minimum(segment * run + run, rows)
    for start in range(segment * run, stop, G * AHEAD):
        loaded = ()  # all loads come first, to keep several in flight
        for ahead in tl.static_range(AHEAD):
            row = start + ahead * G + thread % G
            values = _load_row(X, Y, tl.minimum(row, stop - 1), D, K, V)
            loaded += ((values, load_weights(w, problem, row, row < stop)),)
        for ahead in tl.static_range(AHEAD):
            sums, used = _add_row(sums, used, loaded[ahead][0], loaded[ahead][1], shift, D, K, w is not None, OMIT)

    totals = ()
    for i in tl.static_range(1 + D + K):
        line = ()
        for j in tl.static_range(i + 1 if i <= D else D + 2):
            line += (tl.sum(tl.reshape(sums[i][j], (THREADS // G, G)), 1),)
        totals += (line,)
    total_used = tl.sum(tl.reshape(used, (THREADS // G, G)), 1)

    # From here on there is an entry for each problem. Reading the shift again costs less than moving it.
    place = first + tl.arange(0, THREADS // G)
    each = tl.minimum(place, count - 1)
    anchor, nothing = anchor_row(anchors, each), tl.zeros((THREADS // G,), tl.float64)
    origin = _shift(locate(x, each, V), locate(y, each, 1), anchor, nothing, D, K, 1, INTERCEPT)
    if partial is not None:
        block = partial[0] + (place * segments + segment) * ((1 + D + K) * (D + 2))
        tl.store(block + D + 1, total_used, place < count)
        for i in tl.static_range(1 + D + K):
            for j in tl.static_range(i + 1 if i <= D else D + 2):
                tl.store(block + (i * (D + 2) + j), totals[i][j], place < count)
        if segment == 0:
            for j in tl.static_range(D + K):
                tl.store(partial[1] + place * (D + K) + j, origin[j], place < count)
    if out is not None:
        ridge = nothing if ridges is None else tl.load(ridges + each)
        _solve(out, place, place < count, totals, origin, total_used, ridge, noise, cutoff, D, K, INTERCEPT, FINAL)


@triton.jit
def _load_row(X, Y, row, D: tl.constexpr, K: tl.constexpr, V: tl.constexpr):
    """The D + K numbers of a row, as they are stored."""
    values, start = (), X[0] + row * X[1]
    for j in tl.static_range(0, D, V):
        if V == 1:
            values += (tl.load(start + j * X[2]),)
        else:
            piece = tl.load(start[:, None] + (j + tl.arange(0, V))[None, :])
            if V == 2:
                a, b = tl.split(piece)
                values += (a, b)
            else:
                even, odd = tl.split(tl.reshape(piece, (piece.shape[0], 2, 2)))
                a, c = tl.split(even)
                b, d = tl.split(odd)
                values += (a, b, c, d)
    for k in tl.static_range(K):
        values += (tl.load(Y[0] + row * Y[1] + k * Y[2]),)
    return values


@triton.jit
def _shift(X, Y, anchor, zero, D: tl.constexpr, K: tl.constexpr, V: tl.constexpr, INTERCEPT: tl.constexpr):
    values, shift = _load_row(X, Y, anchor, D, K, V), ()
    for j in tl.static_range(D + K):
        shift += (widen(values[j]) if INTERCEPT else zero,)
    return shift


@triton.jit
def _add_row(
    sums, used, values, weight, shift, D: tl.constexpr, K: tl.constexpr, WEIGHTED: tl.constexpr, OMIT: tl.constexpr
):
    if OMIT:  # see `loads.load_rows`
        gap = tl.zeros(weight.shape, tl.int1)
        for j in tl.static_range(D + K if OMIT == 2 else D):
            gap |= widen(values[j]) != widen(values[j])
        weight *= tl.where(gap, 0.0, 1.0)
    present, z = weight != 0, ()
    for j in tl.static_range(D + K):
        z += (tl.where(present, widen(values[j]) - shift[j], 0.0),)
    added = ((sums[0][0] + weight,),)
    for i in tl.static_range(D + K):
        weighted = z[i] * weight if WEIGHTED else z[i]
        line = (sums[1 + i][0] + weighted,)
        for j in tl.static_range(i if i < D else D):
            line += (tl.fma(weighted, z[j], sums[1 + i][1 + j]),)
        line += (tl.fma(weighted, z[i], sums[1 + i][1 + (i if i < D else D)]),)
        added += (line,)
    return added, used + present.to(tl.int32)


@triton.jit
def _sweep(matrix, k: tl.constexpr, D: tl.constexpr, K: tl.constexpr):
    """One step of symmetric Gauss-Jordan. All D leave -inv(gram), and below it the coefficients."""
    reciprocal, column, swept = reciprocal_of_pivot(matrix[k][k]), (), ()
    for i in tl.static_range(D + K):
        column += (matrix[i if i > k else k][k if i > k else i],)
    for i in tl.static_range(D + K):
        line, share = (), column[i] * reciprocal
        for j in tl.static_range(i + 1 if i < D else D):
            if i == k:
                line += (-reciprocal if j == k else column[j] * reciprocal,)
            else:
                line += (share if j == k else tl.fma(-share, column[j], matrix[i][j]),)
        swept += (line,)
    return swept


@triton.jit
def _solve(
    out, problem, inside, sums, shift, rows, ridge, noise, cutoff,
    D: tl.constexpr, K: tl.constexpr, INTERCEPT: tl.constexpr, FINAL: tl.constexpr,
):  # fmt: skip
    weight, zero = sums[0][0], tl.zeros_like(ridge)
    magnitude, mean, gram = 1 / weight, (), ()
    for i in tl.static_range(D + K):
        mean += (sums[1 + i][0] * magnitude if INTERCEPT else zero,)
        line = ()
        for j in tl.static_range(i + 1 if i < D else D):
            entry = tl.fma(sums[1 + i][0], -mean[j], sums[1 + i][1 + j])
            line += (entry + ridge if i == j else entry,)
        gram += (line,)
    swept = gram
    for k in tl.static_range(D):
        swept = _sweep(swept, k, D, K)

    inflation, fragility, raw, centre = zero, zero, (), ()
    for j in tl.static_range(D):
        diagonal, origin = -swept[j][j], shift[j] + mean[j]
        raw += (sums[1 + j][1 + j] + ridge,)
        centre += (origin.to(out[0].dtype.element_ty),)
        inflation += diagonal * raw[j]
        fragility += tl.sqrt(diagonal * (gram[j][j] + weight * origin * origin))
        magnitude += diagonal
        tl.store(out[2] + problem * D + j, centre[j], inside)

    for k in tl.static_range(D, D + K):
        explained, moved, at_centre, rise = zero, sums[1 + k][D + 1], zero, zero
        for j in tl.static_range(D):
            coef = swept[k][j]
            explained += coef * coef * gram[j][j]
            moved += coef * coef * raw[j]
            at_centre += coef * centre[j]
            rise += coef * (centre[j] - shift[j] - mean[j])
        design, place = (inflation, fragility, magnitude), problem * K + (k - D)
        accepted = certify(out, design, explained, moved, sums[1 + k][0], mean[k], sums[1 + k][D + 1], D, noise, cutoff)
        kept = store_target(out, place, inside, accepted, rows, D, shift[k], mean[k], at_centre, rise, FINAL)
        for j in tl.static_range(D):
            tl.store(out[0] + place * D + j, tl.where(kept, swept[k][j], float("nan")), inside)
