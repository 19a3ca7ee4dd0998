"""The other passes over the rows. A program takes tiles of T rows of one problem."""

import triton
import triton.language as tl

from .loads import load_fit, load_rows, locate, rows_before
from .results import UNSETTLED


@triton.jit(do_not_specialize=["rows", "pieces", "targets"])
def find_anchors(
    x, y, w, anchors, rows, pieces, targets,
    P: tl.constexpr, Q: tl.constexpr, V: tl.constexpr, OMIT: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """The first row that is not absent, or else the last row."""
    problem = tl.program_id(0).to(tl.int64)
    X, Y = locate(x, problem, V), locate(y, problem, 1)
    start = problem * 0
    found = start + rows - 1
    while start < found:
        weight = load_rows(X, Y, w, problem, start, rows_before(rows, start, T), pieces * V, targets, P, Q, OMIT)[2]
        found = tl.min(tl.where(weight != 0, start + tl.arange(0, T), found))
        start += T
    tl.store(anchors + problem, found)


@triton.jit(do_not_specialize=["rows", "run", "segments", "pieces", "targets"])
def sum_residuals(
    x, y, w, slopes, centre, base, offset, counts, partial, rows, run, segments, pieces, targets,
    P: tl.constexpr, V: tl.constexpr, OMIT: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """`Backend.residual_products` for `run` rows and one target. Neighbours share X through the cache.

    Given a solution's `counts`, it leaves out the targets that are settled.
    """
    program, features, c = tl.program_id(0).to(tl.int64), pieces * V, tl.arange(0, P)
    target, segment, problem = program % targets, program // targets % segments, program // targets // segments
    if counts is not None:  # noqa: SIM102 (the compiler decides this test, and the program the next)
        if tl.load(counts + 2 * (problem * targets + target)) != UNSETTLED:
            return
    X, Y = locate(x, problem, V), locate(y, problem, 1)
    Y = Y[0] + target * Y[2], Y[1], Y[2]
    coef, x_centre, y_centre, above = load_fit(slopes, centre, base, offset, problem, target, features, P)

    sums, products = tl.zeros((T, 1), tl.float64), tl.zeros((T, P), tl.float64)
    stop = tl.minimum(segment * run + run, rows)
    for start in range(segment * run, stop, T):
        z, t, weight = load_rows(X, Y, w, problem, start, rows_before(stop, start, T), features, 1, P, 1, OMIT)
        present = weight[:, None] != 0
        z = tl.where(present, z - x_centre, 0.0)
        residual = t - y_centre - above - tl.sum(z * coef, 1)[:, None]
        residual = tl.where(present, weight[:, None] * residual, 0.0)
        sums += residual
        products = tl.fma(residual, z, products)
    partial += program * (1 + features)
    tl.store(partial, tl.sum(sums))
    tl.store(partial + 1 + c, tl.sum(products, 0), c < features)
