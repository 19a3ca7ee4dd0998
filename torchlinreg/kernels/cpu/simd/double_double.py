"""`problem.double_double` on vectors. Its two exact operations must escape the fusion that stages allow."""

from types import FunctionType
from typing import Any

from numba import types
from numba.extending import intrinsic

from ....problem import double_double
from .compiler import helper
from .vector import LANES, VECTOR, call_llvm, magnitude, sum_lanes, vector


def _exact(emit: Any) -> Any:
    @intrinsic
    def operation(_: Any, a: Any, b: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return context.make_tuple(builder, signature.return_type, emit(builder, *args))

        return types.UniTuple(vector, 2)(vector, vector), lower

    return operation


def _emit_sum(builder: Any, a: Any, b: Any) -> list[Any]:
    total = builder.fadd(a, b)
    of_b = builder.fsub(total, a)
    return [total, builder.fadd(builder.fsub(a, builder.fsub(total, of_b)), builder.fsub(b, of_b))]


def _emit_product(builder: Any, a: Any, b: Any) -> list[Any]:
    product = builder.fmul(a, b)
    return [product, call_llvm(builder, f"llvm.fma.v{LANES}f64", VECTOR, a, b, builder.fneg(product))]


two_sum, two_product = _exact(_emit_sum), _exact(_emit_product)
add, multiply = (
    helper(FunctionType(function.__code__, globals())) for function in (double_double.add, double_double.multiply)
)


@helper
def sum_pair_lanes(pair: Any) -> tuple[float, float]:
    """The sum over the lanes, by one round of `double_double.total`."""
    large = 4.0 * sum_lanes(magnitude(pair[0]))
    on_grid = (pair[0] + large) - large
    return sum_lanes(on_grid), sum_lanes((pair[0] - on_grid) + pair[1])
