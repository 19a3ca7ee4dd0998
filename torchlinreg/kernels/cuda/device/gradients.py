"""The gradients of the rows. A program takes a tile of T rows of one problem."""

import triton
import triton.language as tl

from .loads import INF, load_tile, locate, rows_before, widen


@triton.jit(do_not_specialize=["rows", "tiles", "pieces", "targets", "vectors"])
def fill_gradients(
    x, y, w, origin, fit, response, dX, dy, dw, rows, tiles, pieces, targets, vectors,
    P: tl.constexpr, V: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """`Backend.row_gradients` for one tile; `statistics.Adjoint` has the formulas."""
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
    for j in range(vectors):
        first, is_target = (problem * vectors + j) * (1 + features), j < targets
        slopes = tl.load(fit + first + 1 + c, c < features, 0.0)[None, :]
        u = tl.load(response + first + 1 + c, c < features, 0.0)[None, :]
        in_y = rows_before(tl.where(is_target, rows, start), start, T)
        t = widen(tl.load(Y[0] + row * Y[1] + j * Y[2], in_y, 0))
        r = t - tl.load(origin + features + j, is_target, 0.0) - tl.load(fit + first) - tl.sum(z * slopes, 1)
        r, v = tl.where(is_target, r, 0.0), tl.load(response + first) + tl.sum(z * u, 1)
        finite = (tl.abs(r) < INF) & (tl.abs(v) < INF)
        w_gradient += tl.where(finite, r * v, 0.0)
        r, v = tl.where(finite, weight * r, 0.0), tl.where(finite, weight * v, 0.0)
        x_gradient = tl.fma(r[:, None], u, tl.fma(-v[:, None], slopes, x_gradient))
        if dy is not None:
            tl.store(dy + place * targets + j, v, in_y)
    if dX is not None:
        tl.store(dX + place[:, None] * features + c[None, :], x_gradient, inside[:, None] & (c < features)[None, :])
    if dw is not None:
        rounded = w_gradient.to(dw.dtype.element_ty)
        tl.store(dw + place, tl.where(tl.abs(rounded) < INF, rounded, 0.0), inside)
