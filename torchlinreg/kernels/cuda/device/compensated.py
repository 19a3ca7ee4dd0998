"""The products of X with a fit's residuals, in double-double arithmetic."""

import triton
import triton.language as tl

from ....problem import double_double
from .loads import load_rows, locate, rows_before
from .results import as_device_code

two_sum, two_product = as_device_code(double_double.two_sum), as_device_code(double_double.two_product)
add = as_device_code(double_double.add, two_sum=two_sum)
multiply = as_device_code(double_double.multiply, two_product=two_product)


@triton.jit
def _total(pair, AXIS: tl.constexpr):
    """`double_double.total` of a tile. The result keeps its axis."""
    large = 4 * tl.sum(tl.abs(pair[0]), AXIS, keep_dims=True)
    coarse = (pair[0] + large) - large
    rest = pair[0] - coarse
    large = 4 * tl.sum(tl.abs(rest), AXIS, keep_dims=True)
    fine = (rest + large) - large
    result, error = two_sum(tl.sum(coarse, AXIS, keep_dims=True), tl.sum(fine, AXIS, keep_dims=True))
    return two_sum(result, error + tl.sum((rest - fine) + pair[1], AXIS, keep_dims=True))


@triton.jit
def _add_up(total, term):
    high, low = add(total, term)
    return two_sum(high, low)


@triton.jit(do_not_specialize=["rows", "run", "segments", "pieces", "targets"])
def sum_compensated(
    x, y, w, shift, fit, highs, lows, rows, run, segments, pieces, targets,
    P: tl.constexpr, V: tl.constexpr, OMIT: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """`Backend.residual_products` for `run` rows and one target."""
    program, features, c = tl.program_id(0).to(tl.int64), pieces * V, tl.arange(0, P)[None, :]
    target, segment, problem = program % targets, program // targets % segments, program // targets // segments
    X, Y = locate(x, problem, V), locate(y, problem, 1)
    Y = Y[0] + target * Y[2], Y[1], Y[2]
    shift += problem * (features + targets)
    fit += (problem * targets + target) * (1 + features)
    x_shift, y_shift = tl.load(shift + c, c < features, 0.0), tl.load(shift + features + target)
    offset, coef = tl.load(fit), tl.load(fit + 1 + c, c < features, 0.0)

    zero = tl.zeros((T, 1), tl.float64)
    sums, products = (zero, zero), (tl.zeros((T, P), tl.float64), tl.zeros((T, P), tl.float64))
    stop = tl.minimum(segment * run + run, rows)
    for start in range(segment * run, stop, T):
        z, t, weight = load_rows(X, Y, w, problem, start, rows_before(stop, start, T), features, 1, P, 1, OMIT)
        weight = weight[:, None]
        terms, t = two_sum(tl.where(weight != 0, z, x_shift), -x_shift), tl.where(weight != 0, t, y_shift)
        residual = _add_up(add(two_sum(t, -y_shift), (-offset, zero)), _total(multiply(terms, (-coef, zero)), 1))
        residual = multiply(residual, (weight, zero))
        sums, products = _add_up(sums, residual), _add_up(products, multiply(residual, terms))
    sums, products, place = _total(sums, 0), _total(products, 0), program * (1 + features)
    tl.store(highs + place, tl.sum(sums[0]))
    tl.store(lows + place, tl.sum(sums[1]))
    tl.store(highs + place + 1 + c, products[0], c < features)
    tl.store(lows + place + 1 + c, products[1], c < features)
