"""The moments of groups of rows, read where they lie in the table.

The sorted rows are cut at the edges of the groups, and after every `run` rows. A program sums one piece, so its work
is bounded however uneven the groups are. The first pieces are those with which each group starts. Then comes one for
each cut, which continues the group that `owners` names, or is empty.
"""

import triton
import triton.language as tl

from .loads import for_dot, load_tile, load_weights, locate, rows_before
from .tiles import is_unsettled, places_of_shifts, places_of_sums


@triton.jit(do_not_specialize=["groups", "run", "pieces", "targets"])
def sum_groups(
    x, y, w, order, edges, owners, fit, blocks, shifts, groups, run, pieces, targets,
    P: tl.constexpr, Q: tl.constexpr, V: tl.constexpr, INTERCEPT: tl.constexpr, T: tl.constexpr,
    STAGES: tl.constexpr, SHORT: tl.constexpr,
):  # fmt: skip
    """The sums of `tiles.fit_tiles`, about each group's first row. No row in `order` is absent.

    Given a `Solution` as the `fit`, they are about its centre, with its residuals in the place of y. The groups that
    it has settled are then left out.
    """
    piece, features = tl.program_id(0).to(tl.int64), pieces * V
    continues = piece >= groups
    group = tl.where(continues, tl.load(owners + (piece - groups), continues, 0), piece)
    first, end = tl.load(edges + group), tl.load(edges + group + 1)
    start = tl.where(continues, (piece - groups + 1) * run, first)
    stop = tl.where(continues & (start <= first), start, tl.minimum(end, (start // run + 1) * run))
    X, Y = locate(x, piece * 0, V), locate(y, piece * 0, 1)
    c, k = tl.arange(0, P), tl.arange(0, Q)
    if fit is None:
        anchor, shifted = tl.load(order + first, first < end, 0), tl.full((1,), INTERCEPT, tl.int1) & (first < end)
        x_shift, y_shift = load_tile(X, anchor, shifted, features, P), load_tile(Y, anchor, shifted, targets, Q)
        x_place, y_place = places_of_shifts(shifts, group, features, targets, P, Q)
        if piece < groups:
            tl.store(x_place, tl.sum(x_shift, 0), c < features)
            tl.store(y_place, tl.sum(y_shift, 0), k < targets)
    else:
        if tl.max(is_unsettled(fit, group, targets, Q).to(tl.int32)) == 0:
            return
        place = group * targets + k
        slopes = tl.load(
            fit[0] + place[None, :] * features + c[:, None], (k < targets)[None, :] & (c < features)[:, None], 0.0
        )
        x_shift = tl.load(fit[2] + group * features + c, c < features, 0.0)[None, :]
        y_shift = tl.load(fit[3] + 2 * place, k < targets, 0.0)[None, :]
        offset = tl.load(fit[3] + 2 * place + 1, k < targets, 0.0)[None, :]

    gram, cross = tl.zeros((P, P), tl.float64), tl.zeros((T if Q == 1 else Q, P), tl.float64)
    x_sums, y_sums, y_squares = tl.zeros((T, P), tl.float64), tl.zeros((T, Q), tl.float64), tl.zeros((T, Q), tl.float64)
    weights = tl.zeros((T,), tl.float64)
    for at in tl.range(start, stop, T, num_stages=STAGES):
        inside = rows_before(stop, at, T)
        rows = tl.load(order + at + tl.arange(0, T), inside, 0)
        z = tl.where(inside[:, None], _gather_tile(X, rows, inside, features, P) - x_shift, 0.0)
        t, weight = _gather_tile(Y, rows, inside, targets, Q) - y_shift, load_weights(w, piece * 0, rows, inside)
        if SHORT:
            z, t, weight = for_dot(z), for_dot(t), for_dot(weight)
        if fit is not None:
            t = (
                t
                - offset
                - (tl.sum(z * tl.trans(slopes), 1)[:, None] if Q == 1 else tl.dot(z, slopes, out_dtype=tl.float64))
            )
        t = tl.where(inside[:, None], t, 0.0)
        wz, wt = z, t
        if w is not None:
            wz, wt = z * weight[:, None], t * weight[:, None]
        gram = tl.dot(tl.trans(wz), z, gram, out_dtype=tl.float64)
        cross = tl.fma(wt, z, cross) if Q == 1 else tl.dot(tl.trans(wt), z, cross, out_dtype=tl.float64)
        x_sums += wz
        y_sums += wt
        y_squares = tl.fma(wt, t, y_squares)
        weights += weight

    right, used = tl.sum(cross, 0)[None, :] if Q == 1 else cross, tl.maximum(stop - start, 0)
    sums = gram, right, tl.sum(x_sums, 0), tl.sum(y_sums, 0), tl.sum(y_squares, 0), tl.sum(weights), used
    pointers, masks = places_of_sums(blocks, piece, features, targets, P, Q)
    for i in tl.static_range(7):
        tl.store(pointers[i], sums[i], masks[i])


@triton.jit
def _gather_tile(matrix, rows, inside, columns, WIDTH: tl.constexpr):
    """`load_tile` for any `rows` (T,)."""
    return load_tile((matrix[0] + rows[:, None] * matrix[1], 0, matrix[2]), 0, inside, columns, WIDTH)
