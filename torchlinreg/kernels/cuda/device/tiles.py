"""More columns: a program multiplies tiles of T rows on the float64 tensor cores.

Only X is padded to the tile's P columns. The constant and the Q padded targets are kept beside it,
or 16 features would need a tile of 32 and four times the work.
"""

import triton
import triton.language as tl

from .loads import anchor_row, for_dot, load_rows, load_tile, locate, rows_before
from .results import UNSETTLED, certify, reciprocal_of_pivot, store_target


@triton.jit(do_not_specialize=["rows", "run", "segments", "pieces", "targets"])
def fit_tiles(
    x, y, w, anchors, ridges, out, partial, rows, run, segments, pieces, targets, noise, cutoff,
    P: tl.constexpr, Q: tl.constexpr, V: tl.constexpr, INTERCEPT: tl.constexpr, OMIT: tl.constexpr,
    FINAL: tl.constexpr, T: tl.constexpr, STAGES: tl.constexpr, SHORT: tl.constexpr,
):  # fmt: skip
    """Sum `run` rows of one problem of `pieces * V` features. Solve it into `out`, store `partial` sums, or both."""
    program, features = tl.program_id(0).to(tl.int64), pieces * V
    problem, segment = program // segments, program % segments
    X, Y = locate(x, problem, V), locate(y, problem, 1)
    anchor, shifted = anchor_row(anchors, problem), tl.full((1,), INTERCEPT, tl.int1)
    x_shift, y_shift = load_tile(X, anchor, shifted, features, P), load_tile(Y, anchor, shifted, targets, Q)

    # What no tensor core sums is kept row by row, so that threads exchange it only after the loop.
    gram, cross = tl.zeros((P, P), tl.float64), tl.zeros((T if Q == 1 else Q, P), tl.float64)
    x_sums, y_sums, y_squares = tl.zeros((T, P), tl.float64), tl.zeros((T, Q), tl.float64), tl.zeros((T, Q), tl.float64)
    weights, used = tl.zeros((T,), tl.float64), tl.zeros((T,), tl.int32)
    stop = tl.minimum(segment * run + run, rows)
    for start in tl.range(segment * run, stop, T, num_stages=STAGES):
        z, t, weight = load_rows(X, Y, w, problem, start, rows_before(stop, start, T), features, targets, P, Q, OMIT)
        present = weight != 0
        z, t = tl.where(present[:, None], z - x_shift, 0.0), tl.where(present[:, None], t - y_shift, 0.0)
        if SHORT:
            z, t, weight = for_dot(z), for_dot(t), for_dot(weight)
        wz, wt = z, t
        if w is not None:
            wz, wt = z * weight[:, None], t * weight[:, None]
        gram = tl.dot(tl.trans(wz), z, gram, out_dtype=tl.float64)
        cross = tl.fma(wt, z, cross) if Q == 1 else tl.dot(tl.trans(wt), z, cross, out_dtype=tl.float64)
        x_sums += wz
        y_sums += wt
        y_squares = tl.fma(wt, t, y_squares)
        weights += weight
        used += present.to(tl.int32)

    right = tl.sum(cross, 0)[None, :] if Q == 1 else cross
    sums = gram, right, tl.sum(x_sums, 0), tl.sum(y_sums, 0), tl.sum(y_squares, 0), tl.sum(weights), tl.sum(used)
    shifts = tl.sum(x_shift, 0), tl.sum(y_shift, 0)
    if partial is not None:
        pointers, masks = places_of_sums(partial[0], program, features, targets, P, Q)
        for i in tl.static_range(7):
            tl.store(pointers[i], sums[i], masks[i])
        x_place, y_place = places_of_shifts(partial[1], problem, features, targets, P, Q)
        if segment == 0:
            tl.store(x_place, shifts[0], masks[2])
            tl.store(y_place, shifts[1], masks[3])
    if out is not None:
        _solve(out, problem, sums, shifts, ridges, None, features, targets, noise, cutoff, P, Q, INTERCEPT, FINAL)


@triton.jit(do_not_specialize=["features", "targets"])
def solve_sums(
    totals, shift, ridges, products, out, features, targets, noise, cutoff,
    P: tl.constexpr, Q: tl.constexpr, INTERCEPT: tl.constexpr, FINAL: tl.constexpr, STRICT: tl.constexpr = False,
):  # fmt: skip
    """Solve one problem from the total of its partial sums.

    Given the `products` of `Backend.residual_products`, it refines the targets in `out` that are UNSETTLED instead.
    If it is STRICT, those that need a compensated refinement stay so.
    """
    problem = tl.program_id(0).to(tl.int64)
    if products is not None:  # noqa: SIM102 (the compiler decides this test, and the program the next)
        if tl.max(is_unsettled(out, problem, targets, Q).to(tl.int32)) == 0:
            return
    pointers, masks = places_of_sums(totals, problem, features, targets, P, Q)
    # Multiplied by the identity, 16 rows at a time, the matrix arrives in the tensor cores' layout. In
    # that the solve needs fewest registers, and all of it at once would not fit into shared memory.
    gram, c, step = tl.zeros((P, P), tl.float64), tl.arange(0, P), features + 2
    corner = totals + (problem * (1 + features + targets) + 1) * step + 1
    for first in range(0, features, 16):
        row = first + tl.arange(0, 16)
        lower = tl.maximum(row[:, None], c[None, :]) * step + tl.minimum(row[:, None], c[None, :])
        some = tl.load(corner + lower, (row < features)[:, None] & (c < features)[None, :], 0.0)
        gram = tl.dot((c[:, None] == row[None, :]).to(tl.float64), some, gram, out_dtype=tl.float64)
    sums = (gram,)
    for i in tl.static_range(1, 7):
        sums += (tl.load(pointers[i], masks[i], 0.0),)
    x_place, y_place = places_of_shifts(shift, problem, features, targets, P, Q)
    shifts = tl.load(x_place, masks[2], 0.0), tl.load(y_place, masks[3], 0.0)
    _solve(
        out, problem, sums, shifts, ridges, products, features, targets, noise, cutoff, P, Q, INTERCEPT, FINAL, STRICT
    )


@triton.jit
def is_unsettled(out, problem, targets, Q: tl.constexpr):
    k = tl.arange(0, Q)
    return tl.load(out[4] + 2 * (problem * targets + k), k < targets, 0) == UNSETTLED


@triton.jit
def places_of_sums(blocks, number, features, targets, P: tl.constexpr, Q: tl.constexpr):
    """Pointers and masks. A block is `Moments.products` with a last column for the squares and the rows."""
    c, k, step = tl.arange(0, P), tl.arange(0, Q), features + 2
    block = blocks + number * (1 + features + targets) * step
    x_lines, y_lines = block + (1 + c) * step, block + (1 + features + k) * step
    in_x, in_y, always = c < features, k < targets, number >= 0
    gram, right = x_lines[:, None] + 1 + c[None, :], y_lines[:, None] + 1 + c[None, :]
    lower = in_x[:, None] & (c[:, None] >= c[None, :])
    return (
        (gram, right, x_lines, y_lines, y_lines + features + 1, block, block + features + 1),
        (lower, in_y[:, None] & in_x[None, :], in_x, in_y, in_y, always, always),
    )


@triton.jit
def places_of_shifts(shift, problem, features, targets, P: tl.constexpr, Q: tl.constexpr):
    start = shift + problem * (features + targets)
    return start + tl.arange(0, P), start + features + tl.arange(0, Q)


@triton.jit
def solve_positive(gram, diagonal, right, size):
    """`right @ inv(gram)` and `inv(gram)`, or NaN unless the first `size` rows of `gram` are positive definite.

    It is symmetric Gauss-Jordan elimination. With a unit diagonal no pivot exceeds 1, so that a whole step, with
    its pivot's row and column, is one update of rank 1 that cancels nothing. The steps leave 2I - inv(gram).
    """
    c = tl.arange(0, gram.shape[0])
    scale = tl.where(c < size, tl.sqrt(reciprocal_of_pivot(diagonal)), 0.0)
    gram, right = gram * scale[:, None] * scale[None, :], right * scale[None, :]
    for j in range(size):
        is_pivot = c == j
        column = tl.sum(tl.where(is_pivot[None, :], gram, 0.0), 1)
        reciprocal = reciprocal_of_pivot(tl.sum(tl.where(is_pivot, column, 0.0)))
        column -= is_pivot.to(tl.float64)
        row = column[None, :] * -reciprocal
        gram = tl.fma(column[:, None], row, gram)
        right = tl.fma(tl.sum(tl.where(is_pivot[None, :], right, 0.0), 1)[:, None], row, right)
    inverse = tl.where(c[:, None] == c[None, :], 2 - gram, -gram)
    return right * scale[None, :], inverse * scale[:, None] * scale[None, :]


@triton.jit
def _solve(
    out, problem, sums, shifts, ridges, products, features, targets, noise, cutoff,
    P: tl.constexpr, Q: tl.constexpr, INTERCEPT: tl.constexpr, FINAL: tl.constexpr, STRICT: tl.constexpr = False,
):  # fmt: skip
    gram, right, x_sum, y_sum, y_square, weight, rows = sums
    c, k = tl.arange(0, P), tl.arange(0, Q)
    on_diagonal = (c[:, None] == c[None, :]) & (c[None, :] < features)
    if ridges is not None:
        ridge = tl.load(ridges + problem)
        gram += tl.where(on_diagonal, ridge, 0.0)
    raw = tl.sum(tl.where(on_diagonal, gram, 0.0), 0)
    x_mean, y_mean = tl.zeros_like(x_sum), tl.zeros_like(y_sum)
    if INTERCEPT:
        x_mean, y_mean = x_sum / weight, y_sum / weight
        gram -= x_sum[:, None] * x_mean[None, :]
        right -= y_sum[:, None] * x_mean[None, :]
    centred, origin = raw - x_mean * x_sum, shifts[0] + x_mean

    place = problem * targets + k
    chosen = k < targets if products is None else is_unsettled(out, problem, targets, Q)
    slopes, inside = out[0] + place[:, None] * features + c[None, :], chosen[:, None] & (c < features)[None, :]
    residual = y_square - y_mean * y_sum - tl.sum(right * tl.load(slopes, inside, 0.0), 1) if STRICT else None
    if products is not None:  # the right side of a step: the products with the centred columns, less the penalty's
        lines = products + place * (1 + features)
        residual_sum = tl.load(lines, chosen, 0.0)
        right = tl.load(lines[:, None] + 1 + c[None, :], inside, 0.0)
        right += residual_sum[:, None] * (origin - shifts[0] - x_mean)[None, :]
        if ridges is not None:
            right -= ridge * tl.load(slopes, inside, 0.0)

    right, inverse = solve_positive(gram, centred, right, features)
    diagonal = tl.sum(tl.where(on_diagonal, inverse, 0.0), 0)
    fragility = tl.sum(tl.sqrt(diagonal * (centred + weight * origin * origin)))
    design = tl.sum(diagonal * raw), fragility, tl.sum(diagonal) + 1 / weight
    moved, rise = tl.sum(right * right * raw[None, :], 1), tl.zeros_like(y_sum)
    if products is None:
        moved += y_square
    else:
        right += tl.load(slopes, inside, 0.0)
        if INTERCEPT:
            rise = residual_sum / weight
        tl.debug_barrier()  # all threads have read what is stored over below
    explained = tl.sum(right * right * centred[None, :], 1)
    accepted = certify(out, design, explained, moved, y_sum, y_mean, y_square, features, noise, cutoff, residual)

    centre = origin.to(out[0].dtype.element_ty)
    at_centre = tl.sum(right * centre[None, :], 1)
    rise += tl.sum(right * (centre - shifts[0] - x_mean)[None, :], 1)
    kept = store_target(out, place, chosen, accepted, rows, features, shifts[1], y_mean, at_centre, rise, FINAL)
    tl.store(out[2] + problem * features + c, centre, c < features)
    tl.store(slopes, tl.where(kept[:, None], right, float("nan")), inside)
