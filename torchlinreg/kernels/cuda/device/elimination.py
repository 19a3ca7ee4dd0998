"""The rank and the least-norm answer for one target of one factor. `portable.elimination` explains the four steps.

Matrices are padded to (P, P). Entry [s, c] of a table is the coefficient of column c on the basis column s.
"""

import triton
import triton.language as tl

from ....problem import tolerances
from .householder import TINY
from .loads import load_tile, locate
from .results import store_target

TIE, EXCHANGE_ABOVE = tl.constexpr(tolerances.TIE), tl.constexpr(tolerances.EXCHANGE_ABOVE)
DOUBLE_CUTOFF = tl.constexpr(tolerances.DOUBLE_CUTOFF)


@triton.jit(do_not_specialize=["rows", "features", "targets"])
def solve_factor(
    factor, floors, cutoffs, slacks, max_ranks, coef, ranks, origins, drifts, counts, out, rows, features, targets,
    P: tl.constexpr,
):  # fmt: skip
    """`Backend.least_norm`. Given the triangles' means and their `counts` of rows, it fills in the solution `out`."""
    program, c = tl.program_id(0).to(tl.int64), tl.arange(0, P)
    problem, target = program // targets, program % targets
    F, cutoff = locate(factor, problem, 1), tl.load(cutoffs + problem)
    design = load_tile(F, 0, c < rows, features, P)
    z = tl.load(F[0] + c * F[1] + (features + target) * F[2], c < rows, 0.0)
    floor = tl.load(floors + problem * features + c, c < features, 0.0)
    poison = tl.sum(tl.sum(design * 0, 0) + floor * 0)
    design, scales, spreads = _scale_columns(tl.where(poison == 0, design, 0.0), tl.where(poison == 0, floor, 0.0))
    z, z_scale, _ = _scale_columns(z[:, None], tl.zeros((1,), tl.float64))
    z, most = tl.sum(z, 1), tl.minimum(tl.load(max_ranks + problem), rows)

    rank, in_basis, table, is_real, basic = _find_basis(design, z, features, cutoff, most)
    x = basic
    if rank == features:
        x = _back_substitute(design, z, features)
    allowed = tl.load(slacks + problem) + 4 * cutoff * tl.sum(tl.abs(basic))
    attempt = tl.where(rank == features, 3, 0)
    while attempt < 3:
        units = tl.where(attempt < 2, scales, tl.where(spreads > 0, 1 / spreads, 1.0))
        entries = tl.where(attempt == 0, tl.where(is_real, table, 0.0), table) * units[None, :] * (1 / units)[:, None]
        noise = tl.where(attempt == 0, cutoff, 0.0)
        spread = _spread(entries, basic / units, (c < features) & ~in_basis, rank, features, noise) * units
        moved = tl.sum(design * (spread - basic)[None, :], 1)
        holds = tl.sqrt(tl.sum(moved * moved)) + cutoff / 4 * tl.sum(tl.abs(spread) * spreads) <= allowed
        x, attempt = tl.where(holds, spread, x), tl.where(holds, 3, attempt + 1)

    x = tl.where(c < features, x * (tl.sum(z_scale) / scales) + (poison + tl.sum(z * 0)), 0.0)
    tl.store(coef + program * features + c, x, c < features)
    tl.store(ranks + problem, rank, target == 0)
    if out is not None:
        origin, drift = locate(origins, problem, 1)[0], locate(drifts, problem, 1)[0]
        _store_fit(out, origin, drift, tl.load(counts + problem), problem, target, x, rank, features, targets)


@triton.jit
def _column(matrix, chosen):
    return tl.sum(tl.where(chosen[None, :], matrix, 0.0), 1)


@triton.jit
def _entry(vector, chosen):
    return tl.sum(tl.where(chosen, vector, 0.0))


@triton.jit
def _scale_columns(matrix, floors):
    """The columns over the scales of their rounding, those scales, and the norms that the columns then have."""
    largest = tl.maximum(tl.maximum(tl.max(tl.abs(matrix), 0), floors), tl.full((), TINY, tl.float64))
    matrix, floors = matrix * (1 / largest)[None, :], floors * (1 / largest)
    squares = tl.sum(matrix * matrix, 0)
    scales = tl.sqrt(tl.fma(floors, floors, squares))
    shrink = tl.where(scales != 0, 1 / scales, 0.0)
    return matrix * shrink[None, :], tl.where(scales != 0, scales * largest, 1.0), tl.sqrt(squares) * shrink


@triton.jit
def _find_basis(rest, z, features, cutoff, most):
    """Steps 1 and 2: the rank, the basis, the table, which of its entries are no noise, and the answer on the basis."""
    c, table, basic = tl.arange(0, z.shape[0]), tl.zeros_like(rest), tl.zeros_like(z)
    is_open, in_basis, is_real, variances = c < features, c < 0, table != 0, tl.zeros_like(z)
    rank, more = tl.full((), 0, tl.int32), tl.full((), 1, tl.int32)
    while more != 0:
        squares, size = tl.sum(rest * rest, 0), 1 + tl.sum(tl.abs(table), 0)
        dependent = is_open & ((squares <= (cutoff * size) * (cutoff * size)) | (rank + 0 * c >= most))
        noise = 2 * tl.sqrt(squares) + DOUBLE_CUTOFF * size
        is_real |= dependent[None, :] & (table * table > (noise * noise)[None, :] * variances[:, None])
        is_open &= ~dependent
        more = tl.max(is_open.to(tl.int32))
        is_pivot = is_open & (c == tl.argmax(tl.where(is_open, squares * (1 - TIE * c.to(tl.float64)), -1.0), 0))
        is_open, in_basis, rank = is_open & ~is_pivot, in_basis | is_pivot, rank + more

        inverse = tl.where(more != 0, 1 / _entry(squares, is_pivot), 0.0)
        pivot, line = _column(rest, is_pivot), _column(table, is_pivot) - is_pivot.to(tl.float64)
        variances = tl.fma(line * line, inverse, variances)
        shares, share = (
            tl.where(is_open, tl.sum(rest * pivot[:, None], 0) * -inverse, 0.0),
            tl.sum(z * pivot) * -inverse,
        )
        rest, table = tl.fma(pivot[:, None], shares[None, :], rest), tl.fma(line[:, None], shares[None, :], table)
        z, basic = tl.fma(pivot, share, z), tl.fma(line, share, basic)
    return rank, in_basis, tl.where(in_basis[None, :], 0.0, table), is_real, basic


@triton.jit
def _back_substitute(R, z, features):
    """It leaves a smaller residual than the table does, which amounts to an inverse."""
    c = tl.arange(0, z.shape[0])
    for step in range(features):
        is_last = c == features - 1 - step
        column = _column(R, is_last)
        x = _entry(z, is_last) / _entry(column, is_last)
        z = tl.where(is_last, x, tl.fma(column, -x, z))
    return z


@triton.jit
def _spread(table, wanted, is_free, rank, features, noise):
    """Step 3: the x of least norm with x_basis + table @ x_free = wanted."""
    c = tl.arange(0, wanted.shape[0])
    largest, exchanges = tl.max(tl.abs(table), 0), 4 * rank
    while tl.where(tl.max(largest) > EXCHANGE_ABOVE, exchanges, 0) > 0:
        enters = c == tl.argmax(largest, 0)
        old = _column(table, enters)
        leaves = c == tl.argmax(tl.abs(old), 0)
        # The column that leaves the basis, in terms of the new one.
        new = tl.where(enters, 1.0, tl.where(leaves, 0.0, -old)) / _entry(old, leaves)
        shares, kept = tl.sum(tl.where(leaves[:, None], table, 0.0), 0), tl.where(leaves[:, None], 0.0, table)
        table = tl.fma(new[:, None], shares[None, :], kept)
        table = tl.where((tl.abs(table) > noise * tl.abs(kept)) & ~enters[None, :], table, 0.0)
        table = tl.where(leaves[None, :], new[:, None], table)
        wanted = tl.fma(new, _entry(wanted, leaves), tl.where(leaves, 0.0, wanted))
        is_free, largest, exchanges = (is_free & ~enters) | leaves, tl.max(tl.abs(table), 0), exchanges - 1

    # The inverse of I + table @ table^T, a free column at a time, by the formula of Sherman and Morrison.
    inverse = (c[:, None] == c[None, :]).to(tl.float64)
    for _ in range(features - rank):
        is_next = c == tl.argmax(is_free.to(tl.int32), 0)
        column, is_free = _column(table, is_next), is_free & ~is_next
        image = tl.sum(inverse * column[None, :], 1)
        inverse = tl.fma(image[:, None], (image / -(1 + tl.sum(image * column)))[None, :], inverse)
    x_basis, x_free = tl.zeros_like(wanted), tl.zeros_like(wanted)
    for _ in tl.static_range(2):  # the second round makes up for the squared condition number
        step = tl.sum(inverse * (wanted - x_basis - tl.sum(table * x_free[None, :], 1))[:, None], 0)
        x_basis, x_free = x_basis + step, x_free + tl.sum(table * step[:, None], 0)
    return x_basis + x_free


@triton.jit
def _store_fit(out, origins, drifts, used, problem, target, coef, rank, features, targets):
    """`problem.triangle.through_mean` for one target. `origins` and `drifts` point to this problem's."""
    c, place = tl.arange(0, coef.shape[0]), problem * targets + target
    origin, drift = tl.load(origins + c, c < features, 0.0), tl.load(drifts + c, c < features, 0.0)
    y_origin, y_drift = tl.load(origins + features + target), tl.load(drifts + features + target)
    centre = origin.to(out[0].dtype.element_ty)
    at_centre, rise = tl.sum(coef * centre), tl.sum(coef * (centre - origin - drift))
    accepted = ((rise + y_drift) * 0 == 0) & (used > 0)
    kept = store_target(out, place, place >= 0, accepted, used, rank, y_origin, y_drift, at_centre, rise, True)
    tl.store(out[0] + place * features + c, tl.where(kept, coef, float("nan")), c < features)
    tl.store(out[2] + problem * features + c, centre, c < tl.where(target == 0, features, 0))
