"""A vector of float64 lanes for Numba, which does not vectorise across problems by itself.

LLVM lowers the type to whatever the processor has. Arithmetic may fuse a multiply with an add and
takes no other liberty, so NaN and infinity behave as usual.
"""

import operator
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
register_model(MaskType)(
    lambda dmm, t: models.PrimitiveModel(dmm, t, ir.VectorType(ir.IntType(1), LANES))
)
register_model(CursorType)(models.PointerModel)

# Annotations, from which `stage` reads a kernel's signature.
Vectors = Annotated[Any, CursorType(vector)]
Doubles = Annotated[Any, CursorType(types.float64)]
Integers = Annotated[Any, CursorType(types.int64)]


def broadcast(builder: Any, scalar: Any) -> Any:
    """LLVM code for a vector with `scalar` in every lane; a vector passes as it is."""
    if isinstance(scalar.type, ir.VectorType):
        return scalar
    one = builder.insert_element(
        ir.Constant(ir.VectorType(scalar.type, LANES), None), scalar, I32(0)
    )
    return shuffle(builder, one, one, [0] * LANES)


def shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def call_llvm(builder: Any, name: str, result: Any, *values: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, name), values, **options
    )


def _define(
    op: Any, operands: list[tuple[Any, Any]], result: Any, emit: Callable[..., Any]
) -> None:
    type_callable(op)(lambda _: lambda a, b: result if (a, b) in operands else None)
    for pair in operands:
        lower_builtin(op, *pair)(lambda _, b, __, args: emit(b, *(broadcast(b, v) for v in args)))


def _arithmetic(instruction: str) -> Callable[..., Any]:
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",))


def _comparison(symbol: str) -> Callable[..., Any]:
    # As in Python, NaN is unequal to everything and fails every other comparison.
    method = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
    return lambda builder, a, b: getattr(builder, method)(symbol, a, b)


def _define_operators() -> None:
    numbers = [(vector, vector), (vector, types.float64), (types.float64, vector)]
    for name, instruction in dict(add="fadd", sub="fsub", mul="fmul", truediv="fdiv").items():
        for spelling in name, f"i{name}":
            _define(getattr(operator, spelling), numbers, vector, _arithmetic(instruction))
    for name, symbol in dict(lt="<", le="<=", gt=">", eq="==", ne="!=").items():
        _define(getattr(operator, name), numbers, mask, _comparison(symbol))
    _define(operator.and_, [(mask, mask)], mask, lambda builder, a, b: builder.and_(a, b))
    _define(operator.or_, [(mask, mask)], mask, lambda builder, a, b: builder.or_(a, b))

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


def _function(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    return signature, lambda _, builder, __, args: emit(builder, *args)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return _function(vector(types.float64), broadcast)


@intrinsic
def sqrt(_: Any, value: Any) -> Any:
    return _function(vector(vector), lambda b, v: call_llvm(b, f"llvm.sqrt.v{LANES}f64", VECTOR, v))


@intrinsic
def where(_: Any, condition: Any, yes: Any, no: Any) -> Any:
    """Lane by lane; either choice may be a float."""
    return _function(
        vector(mask, yes, no), lambda b, c, p, q: b.select(c, broadcast(b, p), broadcast(b, q))
    )


@intrinsic
def any_lane(_: Any, condition: Any) -> Any:
    bits = ir.IntType(LANES)
    return _function(
        types.boolean(mask), lambda b, c: b.icmp_unsigned("!=", b.bitcast(c, bits), bits(0))
    )


@intrinsic
def to_single(_: Any, value: Any) -> Any:
    """Each lane rounded to the nearest float32."""
    narrow = ir.VectorType(ir.FloatType(), LANES)
    return _function(vector(vector), lambda b, v: b.fpext(b.fptrunc(v, narrow), VECTOR))


@intrinsic
def power_of_two(_: Any, value: Any) -> Any:
    """The largest power of two that is at most |value|; 0 for a subnormal, infinity for NaN."""
    exponent = ir.Constant(ir.VectorType(I64, LANES), [0x7FF << 52] * LANES)
    return _function(
        vector(vector),
        lambda b, v: b.bitcast(b.and_(b.bitcast(v, exponent.type), exponent), VECTOR),
    )


@intrinsic
def fetch_add(_: Any, counter: Any, amount: Any) -> Any:
    """Add to `counter[0]` atomically, and return what it was."""
    signature = types.int64(counter, types.int64)
    return _function(signature, lambda b, p, n: b.atomic_rmw("add", p, n, "monotonic"))


@intrinsic
def call_at(_: Any, address: Any, arguments: Any) -> Any:
    """Call the stage at `address` with a tuple of arguments."""

    def emit(builder: Any, address: Any, packed: Any) -> None:
        values = cgutils.unpack_tuple(builder, packed)
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(address, kind.as_pointer()), values)

    return _function(types.void(types.int64, arguments), emit)
