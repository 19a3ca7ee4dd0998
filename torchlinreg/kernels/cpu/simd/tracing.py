"""Run stages in the Python interpreter, on values that write LLVM code instead of computing.

With every size a constant, their loops vanish and their work space becomes registers. Such stages
must not branch on the data.
"""

import operator
from types import FunctionType, ModuleType
from typing import Any

from llvmlite import ir

from . import vector as simd
from .vector import I64, LANES, VECTOR


class Value:
    """A vector or mask of LLVM code. Numbers that are known now stay Python floats."""

    def __init__(self, builder: Any, code: Any) -> None:
        self.builder, self.code = builder, code

    def apply(self, emit: Any, *operands: Any) -> "Value":
        return Value(self.builder, emit(self.builder, *map(code_of, operands)))

    def __bool__(self) -> bool:
        raise TypeError("a traced stage cannot branch on its data")


def code_of(value: Any) -> Any:
    return value.code if isinstance(value, Value) else ir.Constant(VECTOR, [float(value)] * LANES)


def _method(op: Any, reflected: bool) -> Any:
    def method(self: Value, other: Any) -> Any:
        if op is operator.mul and isinstance(other, float) and other == 0:
            return 0.0  # such as the zeros of an identity matrix
        return self.apply(simd.OPERATORS[op], *((other, self) if reflected else (self, other)))

    return method


for _op in simd.OPERATORS:
    setattr(Value, f"__{_op.__name__.strip('_')}__", _method(_op, reflected=False))
    setattr(Value, f"__r{_op.__name__.strip('_')}__", _method(_op, reflected=True))


class Cursor:
    """The work space. It is loaded on first use, and what is stored stays in `cells`."""

    def __init__(self, builder: Any, work: Any, cells: dict[int, Any], start: int = 0) -> None:
        self.builder, self.work, self.cells, self.start = builder, work, cells, start

    def __add__(self, distance: int) -> "Cursor":
        return Cursor(self.builder, self.work, self.cells, self.start + distance)

    def __getitem__(self, i: int) -> Any:
        if self.start + i not in self.cells:
            self[i] = Value(self.builder, self.builder.load(self.builder.gep(self.work, [I64(self.start + i)])))
        return self.cells[self.start + i]

    def __setitem__(self, i: int, value: Any) -> None:
        self.cells[self.start + i] = value


def interpreted(module: ModuleType, builder: Any, **replaced: Any) -> dict[str, Any]:
    """The names in `module`, with its own stages as plain functions that write to `builder`."""
    apply = Value(builder, None).apply
    names: dict[str, Any] = vars(module) | dict(
        splat=lambda value: value,
        sqrt=lambda value: apply(simd.emit_sqrt, value),
        to_single=lambda value: apply(simd.emit_to_single, value),
        where=lambda *operands: apply(lambda b, *codes: b.select(*codes), *operands),
        any_lane=lambda condition: apply(simd.emit_any_lane, condition),
    )
    for name, value in vars(module).items():
        source = getattr(value, "source", None)
        if isinstance(source, FunctionType) and source.__module__ == module.__name__:
            names[name] = FunctionType(source.__code__, names)
    names |= replaced
    return names
