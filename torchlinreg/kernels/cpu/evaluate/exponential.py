"""exp and log1p on lanes, to a few eps. LLVM would call the C library once for each lane."""

import math
from typing import Any

from llvmlite import ir
from numba.extending import intrinsic, register_jitable

from ..simd.vector import I64, LANES, VECTOR, lowered, splat, vector

_ROUNDER = 1.5 * 2.0**52 + 1023  # adding it leaves a biased exponent in the last bits
_LN2_HIGH = float.fromhex("0x1.62e42feep-1")  # so short that its multiples are exact
_LN2_LOW = 1.9082149292705877e-10
_EXP_SERIES = tuple(1 / math.factorial(n) for n in reversed(range(13)))
_ATANH_SERIES = tuple(2 / (2 * n + 1) for n in reversed(range(16)))


@intrinsic
def _last_bits_as_exponent(_: Any, value: Any) -> Any:
    places = ir.Constant(ir.VectorType(I64, LANES), [52] * LANES)
    return lowered(vector(vector), lambda b, v: b.bitcast(b.shl(b.bitcast(v, places.type), places), VECTOR))


@register_jitable(inline="always")
def exp(x: Any) -> Any:
    """For x within ±700."""
    rounded = x * (1 / math.log(2)) + _ROUNDER
    doublings = rounded - _ROUNDER
    rest, total = (x - doublings * _LN2_HIGH) - doublings * _LN2_LOW, splat(0.0)
    for factor in _EXP_SERIES:
        total = total * rest + factor
    return total * _last_bits_as_exponent(rounded)


@register_jitable(inline="always")
def log1p(x: Any) -> Any:
    """For x from 0 to 1, as 2 atanh(x / (2 + x))."""
    ratio, total = x / (2.0 + x), splat(0.0)
    for factor in _ATANH_SERIES:
        total = total * (ratio * ratio) + factor
    return total * ratio
