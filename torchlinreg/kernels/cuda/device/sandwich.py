"""The rows' scores. A program takes a run of rows of one problem, for one target, in tiles of T rows."""

import triton
import triton.language as tl

from ....problem.statistics import HIGH_LEVERAGE
from .loads import for_dot, load_fit, load_rows, load_tile, locate, rows_before

MIN_SLACK = tl.constexpr(1 - HIGH_LEVERAGE)


@triton.jit(do_not_specialize=["rows", "run", "segments", "pieces", "targets"])
def add_scores(
    x, y, w, slopes, centre, base, offset, unit, origin, drift, weight, inverse, scores, sums,
    rows, run, segments, pieces, targets,
    P: tl.constexpr, V: tl.constexpr, T: tl.constexpr, INTERCEPT: tl.constexpr, OMIT: tl.constexpr,
    POWER: tl.constexpr, SHORT: tl.constexpr,
):  # fmt: skip
    """`Backend.sum_scores`, with the `sums` of each segment apart.

    The constant follows the features in a tile, so that the loads of X stay aligned. It is stored before them.
    """
    program, features, c = tl.program_id(0).to(tl.int64), pieces * V, tl.arange(0, P)
    target, segment, problem = program % targets, program // targets % segments, program // targets // segments
    X, Y = locate(x, problem, V), locate(y, problem, 1)
    Y = Y[0] + target * Y[2], Y[1], Y[2]
    coef, x_centre, y_centre, above = load_fit(slopes, centre, base, offset, problem, target, features, P)
    one_row, units = tl.full((1,), 1, tl.int1), locate(unit, problem, 1)
    x_origin = load_tile(locate(origin, problem, 1), 0, one_row, features, P)
    x_drift = load_tile(locate(drift, problem, 1), 0, one_row, features, P)
    root = load_tile(locate(inverse, problem, 1), 0, c < features, features, P)
    above += tl.sum((x_origin - x_centre + x_drift) * coef)
    constant = 1 / tl.sqrt(tl.load(locate(weight, problem, 1)[0])) if INTERCEPT else 0.0
    scale = 1 / tl.load(units[0] + target * units[1])
    terms, place = 1 + features, tl.where(c == features, 0, c + 1)

    errors, meat, blind = tl.zeros((T, 1), tl.float64), tl.zeros((P, P), tl.float64), tl.zeros((P, P), tl.float64)
    stop = tl.minimum(segment * run + run, rows)
    for start in range(segment * run, stop, T):
        inside = rows_before(stop, start, T)
        z, t, weights = load_rows(X, Y, w, problem, start, inside, features, 1, P, 1, OMIT)
        present, roots = weights[:, None] != 0, tl.sqrt(weights)[:, None]
        z = tl.where(present, z - x_origin - x_drift, 0.0)
        if SHORT:
            z, t, roots = for_dot(z), for_dot(t), for_dot(roots)
        residual = tl.where(present, (t - y_centre - above - tl.sum(z * coef, 1)[:, None]) * roots * scale, 0.0)
        errors = tl.fma(residual, residual, errors)
        u = tl.where((c == features)[None, :], constant, tl.dot(z, root, out_dtype=tl.float64)) * roots
        if POWER > 0:
            slack = 1 - tl.sum(u * u, 1)[:, None]
            unseen = slack < MIN_SLACK
            residual = tl.where(unseen, 0.0, residual / (tl.sqrt(slack) if POWER == 1 else slack))
            blind = tl.dot(tl.trans(tl.where(unseen, u, 0.0)), u, blind, out_dtype=tl.float64)
        score = u * residual
        if scores is None:
            meat = tl.dot(tl.trans(score), score, meat, out_dtype=tl.float64)
        else:
            row = ((problem * rows + start + tl.arange(0, T)) * targets + target) * terms
            tl.store(scores + row[:, None] + place[None, :], score, inside[:, None] & (c < terms)[None, :])

    sums += program // targets * (targets + (targets + 1) * terms * terms)
    matrix, in_matrix = sums + targets + place[:, None] * terms + place[None, :], (c[:, None] < terms) & (c < terms)
    tl.store(sums + target, tl.sum(errors))
    tl.store(matrix + target * terms * terms, meat, in_matrix)
    if target == 0:
        tl.store(matrix + targets * terms * terms, blind, in_matrix)
