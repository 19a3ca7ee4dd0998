"""Rolling windows: each thread updates one QR factor in its registers, by Givens rotations.

A thread starts from its window's core, and adds the items that `problem.windows.Level` names. Neighbouring threads
share most of those, so the cache serves them. As in `lanes`, a number is a vector with an entry for each thread.

A triangle is (factor, origin, drift, weight, rows), as in `problem.triangle.Triangle`. The factor is a tuple of
D rows, each from its diagonal on. In memory these numbers are the rows of a matrix with a column for each triangle.
An owner is a series with a run of K of its targets. `decay` is None, or the clock and the half-life of a `Decay`.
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
SIZES = ["total", "each", "first", "step", "width", "block", "merges", "cores_each", "owners", "runs"]


@triton.jit(do_not_specialize=[*SIZES, "targets", "min_rows"])
def merge_rows(
    x, y, w, ridges, bounds, decay, cores, merged, out,
    total, each, first, step, width, block, merges, cores_each, owners, runs, targets, min_rows, cutoff,
    D: tl.constexpr, K: tl.constexpr, V: tl.constexpr, INTERCEPT: tl.constexpr, OMIT: tl.constexpr,
    THREADS: tl.constexpr,
):  # fmt: skip
    """`each` windows of rows for each owner, whose numbers are `step` apart. They are stored in `merged`, or solved."""
    place, owner, number = _assign(total, each, first, step, THREADS)
    series, first_target = owner // runs, tl.minimum(owner % runs * K, targets - K)
    ends, core = _split(bounds, number, width, block)
    triangle = _load_core(cores, cores_each, owners, owner, core, D, K)
    if decay is not None:
        triangle = _faded(triangle, _root(decay, ends[3] // block * block, ends[3]), D)
    X, Y = locate(x, series, V), locate(y, series, 1)
    Y = Y[0] + first_target * Y[2], Y[1], Y[2]
    turn = _first_turn(ends, merges)
    for j in range(merges):
        row, present = _item(ends, turn + j, merges)
        values, weight = _load_row(X, Y, row, D, K, V), load_weights(w, series, row, present)
        root = None if decay is None else _root(decay, row + 1, ends[3])
        triangle = _add_row(triangle, values, weight, root, D, K, INTERCEPT, OMIT)
    if out is None:
        _store(merged + place, total, place < total, triangle, D, K)
    else:
        ridge = tl.zeros(series.shape, tl.float64)
        if ridges is not None:
            ridge = tl.load(ridges + series)
            triangle = (_with_ridge(triangle[0], ridge, D, K),) + triangle[1:]  # noqa: RUF005
        # The last run overlaps the one before, which stores the targets that they share.
        entry, skipped = series * each + number - 1, tl.where(place < total, owner % runs * K - first_target, K)
        _solve(out, entry, first_target, skipped, targets, triangle, ridge, min_rows, cutoff, D, K, INTERCEPT)


@triton.jit(do_not_specialize=[*SIZES, "items", "item_rows"])
def merge_blocks(
    blocks, bounds, decay, cores, merged, total, each, first, step, width, block, merges, cores_each, owners, runs,
    items, item_rows, D: tl.constexpr, K: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """The same for windows of `blocks`, of which each owner has `items`."""
    place, owner, number = _assign(total, each, first, step, THREADS)
    ends, core = _split(bounds, number, width, block)
    triangle, stride = _load_core(cores, cores_each, owners, owner, core, D, K), tl.cast(owners, tl.int64) * items
    if decay is not None:
        triangle = _faded(triangle, _root(decay, ends[3] // block * block * item_rows, ends[3] * item_rows), D)
    turn = _first_turn(ends, merges)
    for j in range(merges):
        item, present = _item(ends, turn + j, merges)
        source = blocks + owner * items + item
        own = _load_means(source, stride, present, D, K)
        if decay is not None:
            own, root = _faded_means(own, _root(decay, (item + 1) * item_rows, ends[3] * item_rows))
        means, between = _join_means(triangle[1:], own, D + K)
        factor = _rotate(triangle[0], between, D, K)
        for i in range(D):  # not unrolled, which would take long to compile
            row = _load_factor_row(source, stride, present, i, D, K)
            if decay is not None:
                row = _times(row, root)
            factor = _rotate(factor, row, D, K)
        triangle = (factor,) + means  # noqa: RUF005 (Triton has no unpacking)
    _store(merged + place, total, place < total, triangle, D, K)


@triton.jit
def _assign(total, each, first, step, THREADS: tl.constexpr):
    """Each thread's place among all the windows, their owner, and its number. Threads past the last repeat it."""
    place = tl.program_id(0).to(tl.int64) * THREADS + tl.arange(0, THREADS)
    own = tl.minimum(place, total - 1)
    return place, own // each, first + own % each * step


@triton.jit
def _split(bounds, number, width, block):
    """`Level.split`: (the first item, where the core begins, its items, the stop), and the number of the core."""
    if bounds is None:
        start, stop = number - width, number
        core = stop // block
        low, high = core - (width // block - 1), core
    else:
        start, stop = tl.load(bounds + 2 * number), tl.load(bounds + 2 * number + 1)
        low, high = (start + block - 1) // block, stop // block
        core = low + high
    return (start, low * block, tl.maximum(high - low, 0) * block, stop), core


@triton.jit
def _first_turn(ends, merges):
    """Which of its items a window adds first, so that its neighbours read the same item at the same time."""
    return (merges - ends[0] % merges) % merges


@triton.jit
def _item(ends, j, merges):
    """The item j (modulo `merges`) that a window adds to its core, or 0, and whether there is one."""
    item = ends[0] + tl.where(j < merges, j, j - merges)
    item += tl.where(item >= ends[1], ends[2], 0)
    present = (item >= 0) & (item < ends[3])
    return tl.where(present, item, 0), present


@triton.jit
def _root(decay, stop, later):
    """`Decay.roots` for the rows before these two."""
    then, now = decay[0] + 2 * tl.maximum(stop - 1, 0), decay[0] + 2 * tl.maximum(later - 1, 0)
    age = (tl.load(now) - tl.load(then)) + (tl.load(now + 1) - tl.load(then + 1))
    return tl.exp2(tl.maximum(age, 0.0) / tl.load(decay[1]) * -0.5)


@triton.jit
def _faded_means(means, root):
    """With the weight multiplied by root², and the number by which to multiply the factor: 0 if no weight is left."""
    weight = means[2] * (root * root)
    return (means[0], means[1], weight, means[3]), tl.where(weight == 0, 0.0, root)


@triton.jit
def _faded(triangle, root, D: tl.constexpr):
    means, root = _faded_means(triangle[1:], root)
    factor = ()
    for i in tl.static_range(D):
        factor += (_times(triangle[0][i], root),)
    return (factor,) + means  # noqa: RUF005


@triton.jit
def _times(row, number):
    products = ()
    for c in tl.static_range(len(row)):
        products += (row[c] * number,)
    return products


@triton.jit
def _with_ridge(factor, ridge, D: tl.constexpr, K: tl.constexpr):
    root = tl.sqrt(ridge)
    for i in range(D):
        row = ()
        for c in tl.static_range(D + K):
            row += (tl.where(tl.full(root.shape, c, tl.int32) == i, root, 0.0),)
        factor = _rotate(factor, row, D, K)
    return factor


@triton.jit
def _load_core(cores, cores_each, owners, owner, core, D: tl.constexpr, K: tl.constexpr):
    """Where `cores_each` is 0 there is none, and it has no rows."""
    source, stride, exists = (
        cores + owner * cores_each + core,
        tl.cast(owners, tl.int64) * cores_each,
        core < cores_each,
    )
    factor = ()
    for i in tl.static_range(D):
        factor += (_load_factor_row(source, stride, exists, i, D, K)[i:],)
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
def _add_row(
    triangle, values, weight, fade, D: tl.constexpr, K: tl.constexpr, INTERCEPT: tl.constexpr, OMIT: tl.constexpr
):
    """Without an intercept the origin stays 0, unless a number is not finite. That always spoils it."""
    for c in tl.static_range(0 if OMIT == 0 else D if OMIT == 1 else D + K):  # see `loads.load_rows`
        weight *= tl.where(widen(values[c]) != widen(values[c]), 0.0, 1.0)
    present = weight != 0
    if fade is not None:
        weight *= fade * fade
    root, origin, drift, weighted = tl.sqrt(weight), (), (), ()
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
