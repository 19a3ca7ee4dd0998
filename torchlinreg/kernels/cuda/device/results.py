"""The certificate and the results of one target, for both layouts of the solve."""

import types

import torch
import triton
import triton.language as tl

from ....problem import solution, tolerances

UNSETTLED = tl.constexpr(solution.UNSETTLED)
SINGLE_ACCURACY, DOUBLE_ACCURACY = (tl.constexpr(tolerances.ACCURACY[t]) for t in (torch.float32, torch.float64))


def as_device_code(function, **callees):
    """A plain Python function as device code, which may only see constexpr globals."""
    scope = {name: tl.constexpr(value) for name, value in function.__globals__.items() if isinstance(value, float)}
    scope |= {"math": tl, "Any": tl.tensor, "__name__": function.__module__} | callees
    return triton.jit(types.FunctionType(function.__code__, scope))


judge_design = as_device_code(tolerances.judge_design)
judge_rows, judge_cancellation = as_device_code(tolerances.judge_rows), as_device_code(tolerances.judge_cancellation)
judge_residual = as_device_code(tolerances.judge_residual)
judge_step = as_device_code(tolerances.judge_step, judge_error=as_device_code(tolerances.judge_error))


@triton.jit
def reciprocal_of_pivot(pivot):
    """NaN, which no certificate passes, unless the matrix is positive definite."""
    return 1 / tl.where(pivot > 0, pivot, float("nan"))


@triton.jit
def certify(out, design, explained, moved, y_sum, y_mean, y_square, features, noise, cutoff, residual=None):
    """Whether a result is accurate enough for the dtype of `out`; `portable.cholesky` has the same in torch.

    design: (inflation, fragility, magnitude), see `tolerances.judge_design`.
    explained: the squared coefficients, times the columns' centred squares.
    moved: the squared norm of the last step, see `tolerances.judge_error`.
    residual: the squared norm of the residuals, if `tolerances.judge_residual` must hold too.
    """
    each = tl.zeros_like(moved)  # in a tile, one design serves a vector of targets
    inflation, fragility, magnitude = design[0] + each, design[1] + each, design[2] + each
    contraction, usable = judge_design(inflation, fragility, magnitude, features + each, noise, cutoff)
    size, blank = tl.maximum(explained, y_square - y_mean * y_sum), (y_square == 0) & (y_sum == 0)
    if residual is not None:
        usable &= judge_residual(contraction, residual, size, DOUBLE_ACCURACY)
    if out[0].dtype.element_ty == tl.float32:
        return usable & judge_step(contraction, moved, size, blank, SINGLE_ACCURACY)
    else:
        return usable & judge_step(contraction, moved, size, blank, DOUBLE_ACCURACY)


@triton.jit
def store_target(out, place, inside, accepted, rows, features, y_shift, y_mean, at_centre, rise, FINAL: tl.constexpr):
    """All of a `Solution` but its coef and centre; see `Solution.through`. Returns whether its numbers are kept.

    at_centre, rise: coef times the rounded centre, and times what the rounding added to it.
    Unless this is the FINAL step, a target that is UNSETTLED keeps its numbers, for the refinement to start from.
    """
    y_centre = (y_shift + y_mean).to(out[0].dtype.element_ty)
    rank = tl.where(accepted, features, tl.where(rows > 0, UNSETTLED, 0))
    kept = accepted if FINAL else rank != 0
    offset = tl.where(kept, (y_shift - y_centre) + y_mean + rise, float("nan"))
    tl.store(out[1] + place, y_centre - at_centre + offset, inside)
    tl.store(out[3] + 2 * place, y_centre, inside)
    tl.store(out[3] + 2 * place + 1, offset, inside)
    tl.store(out[4] + 2 * place, rank, inside)
    tl.store(out[4] + 2 * place + 1, rows, inside)
    return kept
