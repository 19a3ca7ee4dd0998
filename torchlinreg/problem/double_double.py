"""Numbers of twice float64's precision, each the unevaluated sum of a high and a low part.

These functions use only +, - and *, so they run on tensors and in Triton. No step may be fused or reordered.
"""

from typing import Any

from torch import Tensor

# 2^27 + 1, which splits a float64 into two halves whose products are exact.
SPLITTER = 134217729.0


def two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """The rounded sum, and its rounding error (Knuth)."""
    total = a + b
    of_b = total - a
    return total, (a - (total - of_b)) + (b - of_b)


def two_product(a: Any, b: Any) -> tuple[Any, Any]:
    """The rounded product, and its rounding error (Dekker). It is NaN for a factor beyond 1e300."""
    product, a_high, b_high = a * b, a * SPLITTER, b * SPLITTER
    a_high, b_high = a_high - (a_high - a), b_high - (b_high - b)
    a_low, b_low = a - a_high, b - b_high
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low


def multiply(a: Any, b: Any) -> tuple[Any, Any]:
    """Of two pairs."""
    product, error = two_product(a[0], b[0])
    return product, error + (a[0] * b[1] + a[1] * b[0])


def add(a: Any, b: Any) -> tuple[Any, Any]:
    """Of two pairs. After a cancellation the low part is not small, until `two_sum` is applied to the result."""
    total, error = two_sum(a[0], b[0])
    return total, a[1] + (b[1] + error)


def total(high: Tensor, low: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The sum along `dim`.

    Adding and subtracting a large number rounds the terms to a common grid, on which they add up exactly.
    What that leaves of them is summed in the same way, once more.
    """
    sums = []
    for _ in range(2):
        large = 4 * high.abs().sum(dim, keepdim=True)
        on_grid = (high + large).sub_(large)
        sums.append(on_grid.sum(dim))
        high = high - on_grid
    result, error = two_sum(*sums)
    return two_sum(result, error + (high + low).sum(dim))
