"""The formulas that torch, Numba and Triton all run from this source.

They use only arithmetic, comparisons, `abs`, `where` and `power_of_two`, so they work on tensors and SIMD lanes alike.
"""

import math
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import where

INF = math.inf


def power_of_two(value: torch.Tensor) -> torch.Tensor:
    """The largest that is at most the size of a float64 `value`; 0 for a subnormal, and infinity for NaN."""
    return (value.view(torch.int64) & (0x7FF << 52)).view(torch.float64)


def rounding_size(mean: Any, deviation: Any) -> Any:
    """The size against which a nearly constant column was rounded, given its standard deviation.

    Rounding goes in steps, which are equal from one power of two to the next, at the column's largest value. In
    float32 the cut-off times this size is at most 2.5 steps. Ten consecutive numbers deviate by 2.9 steps, and a
    constant with two steps of rounding by at most 2.
    """
    size = abs(mean)
    most = power_of_two(size + deviation * 1.5) * 1.25
    return where(most < size, most, size)


def judge_level(intercept: Any, base: Any, offset: Any, at_centre: Any, magnitude: Any, tolerance: Any) -> Any:
    """Whether a fit's level, `base + offset`, is `intercept + centre @ coef` to within rounding. See `edits`.

    at_centre, magnitude: the sum of the terms of `centre @ coef`, and that of their absolute values.

    It is False if any of them is not finite. The base is no larger than the other terms together.
    """
    gap = ((intercept - base) + at_centre) - offset
    return abs(gap) - tolerance * (abs(intercept) + abs(offset) + magnitude) <= 0.0


def join_spreads(a: Any, b: Any) -> Any:
    """The (weight, anchor, mean, spread) of y over two sets of rows, from those of each.

    The anchor is a value of y from the heavier set, the mean is measured from it, and the spread is the weighted sum
    of squares about the mean. So a constant has no spread at all, and a y far from zero loses no digits.
    """
    swap, total = b[0] > a[0], a[0] + b[0]
    gap = (b[1] - a[1]) + (b[2] - a[2])
    move = gap * (where(swap, a[0], b[0]) / where(total > 0.0, total, 1.0))
    spread = a[3] + b[3] + move * gap * where(swap, b[0], a[0])
    return total, where(swap, b[1], a[1]), where(swap, b[2] - move, a[2] + move), spread


def error_ratio(errors: Any, divisor: Any) -> Any:
    """The summed errors over the weight, for a mean, or over the spread of y, for 1 - R².

    Infinite errors stay infinite. With a divisor of 0 it is NaN, and has zero gradient.
    """
    finite = errors < INF
    defined = finite & (divisor != 0.0)
    otherwise = where(finite, INF - INF, errors)  # Triton cannot take a global that is NaN
    return where(defined, where(defined, errors, 0.0) / where(defined, divisor, 1.0), otherwise)


def rebound(formula: Callable[..., Any], **names: Any) -> Any:
    """A copy of a formula that sees other values under these global names, such as a compiler's own `where`."""
    return types.FunctionType(formula.__code__, formula.__globals__ | names)
