"""`cholesky`'s stages for one size, as straight-line code on registers.

With few rows the solve costs more than the sums, and most of that is loops and memory. So the same
Python functions run once in the interpreter, on values that write LLVM code instead of computing.
"""

import operator
from functools import cache
from types import FunctionType, SimpleNamespace
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from . import cholesky, simd
from .job import Job, layout
from .simd import BLOCK, I64, LANES, VECTOR, Vectors, lowered
from .stage import stage


class _Value:
    """A vector or mask of LLVM code. Numbers that are known now stay Python floats."""

    def __init__(self, builder: Any, code: Any) -> None:
        self.builder, self.code = builder, code

    def apply(self, emit: Any, *operands: Any) -> "_Value":
        return _Value(self.builder, emit(self.builder, *map(_code, operands)))

    def __bool__(self) -> bool:
        raise TypeError("an unrolled stage cannot branch on its data")


def _code(value: Any) -> Any:
    return value.code if isinstance(value, _Value) else ir.Constant(VECTOR, [float(value)] * LANES)


def _method(op: Any, reflected: bool) -> Any:
    def method(self: _Value, other: Any) -> Any:
        if op is operator.mul and isinstance(other, float) and other == 0:
            return 0.0  # only the identity matrix and a missing intercept bring such zeros
        return self.apply(simd.OPERATORS[op], *((other, self) if reflected else (self, other)))

    return method


for _op in simd.OPERATORS:
    setattr(_Value, f"__{_op.__name__.strip('_')}__", _method(_op, reflected=False))
    setattr(_Value, f"__r{_op.__name__.strip('_')}__", _method(_op, reflected=True))


class _Cursor:
    """The work space. It is loaded on first use, and what is stored stays in `cells`."""

    def __init__(self, builder: Any, work: Any, cells: dict[int, Any], start: int = 0) -> None:
        self.builder, self.work, self.cells, self.start = builder, work, cells, start

    def __add__(self, distance: int) -> "_Cursor":
        return _Cursor(self.builder, self.work, self.cells, self.start + distance)

    def __getitem__(self, i: int) -> Any:
        if self.start + i not in self.cells:
            self[i] = _Value(self.builder, self.builder.load(self.builder.gep(self.work, [I64(self.start + i)])))
        return self.cells[self.start + i]

    def __setitem__(self, i: int, value: Any) -> None:
        self.cells[self.start + i] = value


def _add_products(
    a: Any, a_step: int, height: int, b: Any, b_step: int, diagonal: bool, length: int, out: Any, step: int, sign: float
) -> None:
    for i in range(height):
        for j in range(i + 1 if diagonal else BLOCK):
            for n in range(length):
                out[i * step + j] += sign * a[i * a_step + n] * b[j * b_step + n]


def _interpreted(builder: Any) -> dict[str, Any]:
    """The names in `cholesky`, with its stages as plain functions that write to `builder`."""
    apply = _Value(builder, None).apply
    names: dict[str, Any] = vars(cholesky) | dict(
        splat=lambda value: value,
        sqrt=lambda value: apply(simd.emit_sqrt, value),
        to_single=lambda value: apply(simd.emit_to_single, value),
        where=lambda *operands: apply(lambda b, *codes: b.select(*codes), *operands),
        any_lane=lambda condition: apply(simd.emit_any_lane, condition),
        add_products=_add_products,
    )
    for name in "substitute", "back_substitute", "decompose", "inverse_diagonal", "certify", "factor", "solve":
        names[name] = FunctionType(names[name].source.__code__, names)
    return names


@cache
def unrolled_for(features: int, targets: int, intercept: bool, single: bool) -> Any:
    at = layout(features, targets, 8)

    def emit(builder: Any, work: Any, numbers: Any) -> Any:
        simd.align_spills(builder)
        noise, cutoff, accuracy = (
            _Value(builder, simd.broadcast(builder, number)) for number in cgutils.unpack_tuple(builder, numbers)
        )
        job = SimpleNamespace(
            at=at, intercept=intercept, single=single, noise=noise, cutoff=cutoff, first_accuracy=accuracy
        )
        names, cursor = _interpreted(builder), _Cursor(builder, work, {})
        names["factor"](job, cursor)
        hopeful = names["solve"](job, cursor, 0).code
        with builder.if_then(builder.not_(hopeful)):
            for place in (*range(at.shift + 1, at.raw), *range(at.coef, at.state)):
                builder.store(_code(cursor[place]), builder.gep(work, [I64(place)]))
        return hopeful

    @intrinsic
    def attempt(_: Any, work: Any, numbers: Any) -> Any:
        return lowered(types.boolean(work, numbers), emit)

    def unrolled(job: Job, work: Vectors) -> bool:
        """`factor` and `solve`, ready for `store`. If refining would help, nothing is changed."""
        return attempt(work, (job.noise, job.cutoff, job.first_accuracy))

    return stage(unrolled, f"_{features}_{targets}_{intercept}_{single}")
