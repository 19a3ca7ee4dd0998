"""The other passes over the rows. A program takes tiles of T rows of one problem."""

import triton
import triton.language as tl

from .loads import INF, load_plane, load_rows, load_tile, locate, rows_before, widen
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
    coef, x_centre, y_centre, above = load_plane(slopes, centre, base, offset, problem, target, features, P)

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


@triton.jit(do_not_specialize=["rows", "tiles", "pieces", "targets", "lines"])
def fill_gradients(
    x, y, w, origin, fit, response, dX, dy, dw, rows, tiles, pieces, targets, lines,
    P: tl.constexpr, V: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """`Backend.row_gradients` for one tile; `summaries.Adjoint` has the formulas."""
    program, features, c = tl.program_id(0).to(tl.int64), pieces * V, tl.arange(0, P)
    problem, start = program // tiles, program % tiles * T
    row, inside, Y = start + tl.arange(0, T), rows_before(rows, start, T), locate(y, problem, 1)
    place = problem * rows + row
    origin += problem * (features + targets)
    z = load_tile(locate(x, problem, V), start, inside, features, P) - tl.load(origin + c, c < features, 0.0)[None, :]
    weight = tl.full((T,), 1, tl.float64)
    if w is not None:
        W = locate(w, problem, 1)
        weight = widen(tl.load(W[0] + row * W[1], inside, 0))

    x_gradient, w_gradient = tl.zeros((T, P), tl.float64), tl.zeros((T,), tl.float64)
    for j in range(lines):
        line, is_target = (problem * lines + j) * (1 + features), j < targets
        slopes = tl.load(fit + line + 1 + c, c < features, 0.0)[None, :]
        answers = tl.load(response + line + 1 + c, c < features, 0.0)[None, :]
        in_y = rows_before(tl.where(is_target, rows, start), start, T)
        t = widen(tl.load(Y[0] + row * Y[1] + j * Y[2], in_y, 0))
        r = t - tl.load(origin + features + j, is_target, 0.0) - tl.load(fit + line) - tl.sum(z * slopes, 1)
        r, v = tl.where(is_target, r, 0.0), tl.load(response + line) + tl.sum(z * answers, 1)
        finite = (tl.abs(r) < INF) & (tl.abs(v) < INF)
        w_gradient += tl.where(finite, r * v, 0.0)
        r, v = tl.where(finite, weight * r, 0.0), tl.where(finite, weight * v, 0.0)
        x_gradient = tl.fma(r[:, None], answers, tl.fma(-v[:, None], slopes, x_gradient))
        if dy is not None:
            tl.store(dy + place * targets + j, v, in_y)
    if dX is not None:
        tl.store(dX + place[:, None] * features + c[None, :], x_gradient, inside[:, None] & (c < features)[None, :])
    if dw is not None:
        rounded = w_gradient.to(dw.dtype.element_ty)
        tl.store(dw + place, tl.where(tl.abs(rounded) < INF, rounded, 0.0), inside)


@triton.jit(do_not_specialize=["rows", "tiles", "pieces", "lines"])
def evaluate_rows(
    x, y, slopes, centre, base, offset, out, rows, tiles, pieces, lines,
    P: tl.constexpr, V: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """`Backend.fused_evaluate` for one tile: residuals, or predictions if `y` is None."""
    program, features = tl.program_id(0).to(tl.int64), pieces * V
    problem, start = program // tiles, program % tiles * T
    row, inside = start + tl.arange(0, T), rows_before(rows, start, T)
    tile = load_tile(locate(x, problem, V), start, inside, features, P)
    for j in range(lines):
        coef, x_centre, y_centre, above = load_plane(slopes, centre, base, offset, problem, j, features, P)
        rise = tl.sum((tile - x_centre) * coef, 1) + above
        if y is None:
            value = rise + y_centre
        else:
            Y = locate(y, problem, 1)
            value = widen(tl.load(Y[0] + row * Y[1] + j * Y[2], inside, 0)) - y_centre - rise
        tl.store(out + (problem * rows + row) * lines + j, value, inside)
