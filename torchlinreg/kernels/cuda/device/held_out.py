"""The squared errors of a ridge path. A program takes a run of one problem's rows, for R ridges and Q targets."""

import triton
import triton.language as tl

from .loads import for_dot, load_rows, load_tile, locate, rows_before


@triton.jit(do_not_specialize=["rows", "run", "segments", "pieces", "targets", "rank", "ridges"])
def sum_held_out_errors(
    x, y, w, shift, drift, basis, filters, cross, of_intercept, min_complement, out,
    rows, run, segments, pieces, targets, rank, ridges,
    P: tl.constexpr, Q: tl.constexpr, R: tl.constexpr, T: tl.constexpr, V: tl.constexpr, OMIT: tl.constexpr,
):  # fmt: skip
    """`Backend.held_out_errors` for each segment of the rows, into `out` (b, segments, A, K).

    The fields of `RidgePath` and `LeaveOneOut` are contiguous. The programs that read the same rows are neighbours.
    """
    program, features = tl.program_id(0).to(tl.int64), pieces * V
    target_blocks, ridge_blocks = tl.cdiv(targets, Q), tl.cdiv(ridges, R)
    place, block = program // (target_blocks * ridge_blocks), program % (target_blocks * ridge_blocks)
    problem, segment, first = place // segments, place % segments, block % target_blocks * Q
    c, k, a = tl.arange(0, P), first + tl.arange(0, Q), block // target_blocks * R + tl.arange(0, R)
    own_targets = tl.minimum(targets - first, Q).to(tl.int32)

    X, Y = locate(x, problem, V), locate(y, problem, 1)
    Y = Y[0] + first * Y[2], Y[1], Y[2]
    shift, drift = shift + problem * (features + targets), drift + problem * (features + targets)
    x_shift, x_drift = tl.load(shift + c, c < features, 0.0), tl.load(drift + c, c < features, 0.0)
    y_shift, y_drift = tl.load(shift + features + k, k < targets, 0.0), tl.load(drift + features + k, k < targets, 0.0)
    vectors = load_tile((basis + problem * rank * features, 1, features), 0, c < features, rank, P)
    in_filters = (c < rank)[:, None] & (a < ridges)[None, :]
    own_filters = tl.load(filters + (problem * ridges + a[None, :]) * rank + c[:, None], in_filters, 0.0)
    if of_intercept is not None:
        share = tl.load(of_intercept + problem)
        least = tl.load(min_complement + problem * ridges + a, a < ridges, 0.0)

    totals = tl.zeros((T if Q == 1 else Q, R), tl.float64)  # for one target, row by row until the end
    stop = tl.minimum(segment * run + run, rows)
    for start in range(segment * run, stop, T):
        z, t, weight = load_rows(
            X, Y, w, problem, start, rows_before(stop, start, T), features, own_targets, P, Q, OMIT
        )
        present = (weight != 0)[:, None]
        z = for_dot(tl.where(present, z - x_shift[None, :] - x_drift[None, :], 0.0))
        t = tl.where(present, t - y_shift[None, :] - y_drift[None, :], 0.0)
        scores = tl.dot(z, vectors, out_dtype=tl.float64)
        factors = tl.broadcast_to(weight[:, None], (T, R))
        if of_intercept is not None:
            of_slopes = tl.dot(scores * scores, own_filters, out_dtype=tl.float64)
            complement = (1 - weight * share)[:, None] - factors * of_slopes
            factors = tl.where(complement >= least[None, :], 1 / complement, float("nan"))
        for i in range(own_targets):
            line = tl.load(cross + (problem * targets + first + i) * rank + c, c < rank, 0.0)
            fitted = tl.dot(scores * line[None, :], own_filters, out_dtype=tl.float64)
            residuals = tl.sum(tl.where((k == first + i)[None, :], t, 0.0), 1)[:, None] - fitted
            if of_intercept is not None:
                residuals *= factors
            squares = residuals * residuals * weight[:, None]
            if Q == 1:
                totals += squares
            else:
                totals += tl.where((k == first + i)[:, None], tl.sum(squares, 0)[None, :], 0.0)
    if Q == 1:
        totals = tl.sum(totals, 0)[None, :]
    places = out + (place * ridges + a[None, :]) * targets + k[:, None]
    tl.store(places, totals, (k < targets)[:, None] & (a < ridges)[None, :])
