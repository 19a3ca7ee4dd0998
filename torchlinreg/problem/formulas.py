"""The formulas of a model's evaluation that torch, Numba and Triton all run from this source.

They use only arithmetic, comparisons, `abs` and `where`, so they work on tensors, SIMD lanes and scalars alike.
"""

import math
import types
from collections.abc import Callable
from typing import Any

from torch import where

INF = math.inf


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
    return types.FunctionType(formula.__code__, globals() | names)
