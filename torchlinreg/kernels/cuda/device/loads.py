"""How the kernels read a problem. Every offset is int64.

X, y and the weights each arrive as (pointer, batch step, row step, column step), and no weights as
None. Problem b starts at b batch steps, or at `places[b]` of them if `places` follows as a fifth.
X's batch and row steps count in V numbers, which proves to the compiler that it may load V at once.
"""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))


@triton.jit
def locate(operand, problem, V: tl.constexpr):
    """(pointer, row step, column step) of a problem, or of a vector of them."""
    if len(operand) == 5:
        problem = tl.load(operand[4] + problem)
    return operand[0] + problem * operand[1] * V, tl.cast(operand[2], tl.int64) * V, tl.cast(operand[3], tl.int64)


@triton.jit
def widen(value):
    if value.dtype.is_bf16():
        value = value.to(tl.float32)
    return value.to(tl.float64)


@triton.jit
def rows_before(stop, start, T: tl.constexpr):
    """Which rows of the tile at `start` lie before `stop`. Only the scalar needs 64 bits."""
    return tl.arange(0, T) < tl.minimum(stop - start, T).to(tl.int32)


@triton.jit
def load_tile(matrix, start, inside, columns, WIDTH: tl.constexpr):
    """(T, WIDTH) of a located matrix from row `start` on, in float64, with zeros outside it."""
    row, column = tl.arange(0, inside.shape[0])[:, None], tl.arange(0, WIDTH)[None, :]
    pointers = matrix[0] + start * matrix[1] + (row * matrix[1] + column * matrix[2])
    return widen(tl.load(pointers, inside[:, None] & (column < columns), 0))


@triton.jit
def load_weights(w, problem, row, inside):
    """Zero outside the problem, and NaN for a weight that is negative or not finite."""
    if w is None:
        weight = inside.to(tl.float64)
    else:
        start, row_step, _ = locate(w, problem, 1)
        weight = widen(tl.load(start + row * row_step, inside, 0))
        weight = tl.where((weight >= 0) & (weight < INF), weight, float("nan"))
    return weight


@triton.jit
def has_nan(tile):
    return tl.max((tile != tile).to(tl.int32), 1) != 0


@triton.jit
def load_rows(X, Y, w, problem, start, inside, features, targets, P: tl.constexpr, Q: tl.constexpr, OMIT: tl.constexpr):
    """Tiles (T, P) of X and (T, Q) of y, and the rows' weights (T,). OMIT is a `problem.Omit`."""
    x, y = load_tile(X, start, inside, features, P), load_tile(Y, start, inside, targets, Q)
    weight = load_weights(w, problem, start + tl.arange(0, inside.shape[0]), inside)
    # A product, so that a bad weight spoils its problem even on a row that is dropped.
    if OMIT >= 1:
        weight *= tl.where(has_nan(x), 0.0, 1.0)
    if OMIT == 2:
        weight *= tl.where(has_nan(y), 0.0, 1.0)
    return x, y, weight


@triton.jit
def anchor_row(anchors, problem):
    """The row by which a problem is shifted. It has a weight, if any row has."""
    return problem * 0 if anchors is None else tl.load(locate(anchors, problem, 1)[0])


@triton.jit
def load_fit(slopes, centre, base, offset, problem, target, features, P: tl.constexpr):
    """One target's parts of an `operands.Fits`, in float64: two lines (1, P) and two numbers."""
    whole, bases, offsets = tl.full((1,), 1, tl.int1), locate(base, problem, 1), locate(offset, problem, 1)
    return (
        load_tile(locate(slopes, problem, 1), target, whole, features, P),
        load_tile(locate(centre, problem, 1), target, whole, features, P),
        widen(tl.load(bases[0] + target * bases[1])),
        widen(tl.load(offsets[0] + target * offsets[1])),
    )


@triton.jit
def for_dot(values):
    """Triton 3.6 cannot multiply float64 that it traces to a load below 32 bits. A sum of one term ends the trace."""
    return tl.sum(tl.expand_dims(values, -1), -1)
