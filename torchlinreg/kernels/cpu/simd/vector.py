"""A vector of float64 lanes for Numba, which does not vectorise across problems by itself.

LLVM lowers the type to whatever the processor has. Arithmetic may fuse a multiply with an add and
takes no other liberty, so NaN and infinity behave as usual.
"""

import operator
import platform
from collections.abc import Callable
from typing import Annotated, Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# BLOCK² accumulators and BLOCK + 1 operands must fit into the registers: 32 vectors with AVX-512,
# 16 with AVX2 or NEON.
LANES, BLOCK = (8, 5) if "+avx512f" in _FEATURES else (4, 3)
# Without an instruction for it, LLVM would convert float16 by a library call that Numba cannot link.
CONVERTS_HALF = "+f16c" in _FEATURES or platform.machine().lower() in ("aarch64", "arm64")

I32, I64 = ir.IntType(32), ir.IntType(64)
VECTOR = ir.VectorType(ir.DoubleType(), LANES)


class VectorType(types.Type):
    """LANES float64 numbers."""


class MaskType(types.Type):
    """LANES booleans."""


class CursorType(types.CPointer):
    """A pointer that can be indexed, and moved by adding an integer. Nothing checks its bounds."""

    def __init__(self, dtype: types.Type) -> None:
        super().__init__(dtype)
        self.name = f"Cursor({dtype})"


vector, mask = VectorType("Lanes"), MaskType("LaneMask")
register_model(VectorType)(lambda dmm, t: models.PrimitiveModel(dmm, t, VECTOR))
register_model(MaskType)(lambda dmm, t: models.PrimitiveModel(dmm, t, ir.VectorType(ir.IntType(1), LANES)))
register_model(CursorType)(models.PointerModel)

# Annotations, from which `stage` reads a kernel's signature.
Vectors = Annotated[Any, CursorType(vector)]
Doubles = Annotated[Any, CursorType(types.float64)]
Integers = Annotated[Any, CursorType(types.int64)]


def broadcast(builder: Any, scalar: Any) -> Any:
    """LLVM code for a vector with `scalar` in every lane; a vector passes as it is."""
    if isinstance(scalar.type, ir.VectorType):
        return scalar
    one = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, LANES), None), scalar, I32(0))
    return shuffle(builder, one, one, [0] * LANES)


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def call_llvm(builder: Any, name: str, result: Any, *values: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values, **options)


def _define(op: Any, operands: list[tuple[Any, Any]], result: Any, emit: Callable[..., Any]) -> None:
    type_callable(op)(lambda _: lambda a, b: result if (a, b) in operands else None)
    for pair in operands:
        lower_builtin(op, *pair)(lambda _, b, __, args: emit(b, *(broadcast(b, v) for v in args)))


def _arithmetic(instruction: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",))


def _comparison(symbol: str) -> Callable[..., Any]:
    # As in Python, NaN is unequal to everything and fails every other comparison.
    method = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
    return lambda builder, a, b: getattr(builder, method)(symbol, a, b)


_ARITHMETIC = {operator.add: "fadd", operator.sub: "fsub", operator.mul: "fmul", operator.truediv: "fdiv"}
_COMPARISONS = {operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">="}
_COMPARISONS |= {operator.eq: "==", operator.ne: "!="}
_LOGIC = {operator.and_: ir.IRBuilder.and_, operator.or_: ir.IRBuilder.or_}
# What writes the LLVM code for each operator.
OPERATORS: dict[Any, Callable[..., Any]] = {
    **{op: _arithmetic(instruction) for op, instruction in _ARITHMETIC.items()},
    **{op: _comparison(symbol) for op, symbol in _COMPARISONS.items()},
    **_LOGIC,
}


def _define_operators() -> None:
    numbers = [(vector, vector), (vector, types.float64), (types.float64, vector)]
    for op, emit in OPERATORS.items():
        _define(op, [(mask, mask)] if op in _LOGIC else numbers, vector if op in _ARITHMETIC else mask, emit)
        if op in _ARITHMETIC:
            _define(getattr(operator, f"i{op.__name__}"), numbers, vector, emit)
    type_callable(operator.add)(lambda _: lambda a, b: a if _is_move(a, b) else None)
    lower_builtin(operator.add, CursorType, types.Integer)(lambda _, b, __, v: b.gep(v[0], v[1:]))


def _is_move(cursor: Any, distance: Any) -> bool:
    return isinstance(cursor, CursorType) and isinstance(distance, types.Integer)


_define_operators()


def _cursor_to(dtype: Any) -> Any:
    """A function that views an address, or the memory under another cursor, as `dtype`."""

    @intrinsic
    def view(_: Any, place: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            cast = builder.inttoptr if isinstance(place, types.Integer) else builder.bitcast
            return cast(args[0], context.get_value_type(signature.return_type))

        return CursorType(dtype)(place), emit

    return view


vectors, doubles = _cursor_to(vector), _cursor_to(types.float64)
singles, integers = _cursor_to(types.float32), _cursor_to(types.int64)


def lowered(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    """What an `@intrinsic` returns, for `emit(builder, *values)`."""
    return signature, lambda _, builder, __, args: emit(builder, *args)


def emit_sqrt(builder: Any, value: Any) -> Any:
    return call_llvm(builder, f"llvm.sqrt.v{LANES}f64", VECTOR, value)


def emit_any_lane(builder: Any, condition: Any) -> Any:
    return builder.icmp_unsigned("!=", builder.bitcast(condition, ir.IntType(LANES)), ir.IntType(LANES)(0))


def emit_to_single(builder: Any, value: Any) -> Any:
    """Each lane rounded to the nearest float32."""
    return builder.fpext(builder.fptrunc(value, ir.VectorType(ir.FloatType(), LANES)), VECTOR)


def emit_lane_sum(builder: Any, value: Any) -> Any:
    zero = ir.DoubleType()(-0.0)
    return call_llvm(builder, f"llvm.vector.reduce.fadd.v{LANES}f64", zero.type, zero, value, fastmath=("reassoc",))


def align_spills(builder: Any) -> None:
    """LLVM aligns the stack only for a variable that needs it; else spills straddle cache lines."""
    variable = cgutils.alloca_once(builder, VECTOR)
    variable.align = 8 * LANES
    builder.asm(ir.FunctionType(ir.VoidType(), [variable.type]), "", "r", [variable], side_effect=True)


def _unary(signature: Any, emit: Callable[..., Any]) -> Any:
    @intrinsic
    def unary(_: Any, value: Any) -> Any:
        return lowered(signature, emit)

    return unary


splat = _unary(vector(types.float64), broadcast)
sqrt = _unary(vector(vector), emit_sqrt)
to_single = _unary(vector(vector), emit_to_single)
any_lane = _unary(types.boolean(mask), emit_any_lane)
magnitude = _unary(vector(vector), lambda b, value: call_llvm(b, f"llvm.fabs.v{LANES}f64", VECTOR, value))
largest_lane = _unary(
    types.float64(vector), lambda b, value: call_llvm(b, f"llvm.vector.reduce.fmax.v{LANES}f64", ir.DoubleType(), value)
)
sum_lanes = _unary(types.float64(vector), emit_lane_sum)


@intrinsic
def where(_: Any, condition: Any, yes: Any, no: Any) -> Any:
    """Lane by lane; either choice may be a float."""
    return lowered(vector(mask, yes, no), lambda b, c, p, q: b.select(c, broadcast(b, p), broadcast(b, q)))


@intrinsic
def lane_numbers(_: Any) -> Any:
    return lowered(vector(), lambda b: ir.Constant(VECTOR, [float(lane) for lane in range(LANES)]))


@intrinsic
def power_of_two(_: Any, value: Any) -> Any:
    """The largest power of two that is at most |value|; 0 for a subnormal, infinity for NaN."""
    exponent = ir.Constant(ir.VectorType(I64, LANES), [0x7FF << 52] * LANES)
    return lowered(vector(vector), lambda b, v: b.bitcast(b.and_(b.bitcast(v, exponent.type), exponent), VECTOR))


@intrinsic
def address_of(_: Any, cursor: Any) -> Any:
    return lowered(types.int64(cursor), lambda b, pointer: b.ptrtoint(pointer, I64))


@intrinsic
def fetch_add(_: Any, counter: Any, amount: Any) -> Any:
    """Add to `counter[0]` atomically, and return what it was. Whoever sees the sum sees all earlier writes."""
    signature = types.int64(counter, types.int64)
    return lowered(signature, lambda b, p, n: b.atomic_rmw("add", p, n, "acq_rel"))


@intrinsic
def load_count(_: Any, counter: Any) -> Any:
    """Read what other threads count up with `fetch_add`."""
    return lowered(types.int64(counter), lambda b, pointer: b.load_atomic(pointer, "acquire", 8))
