"""The passes that add each row of a table to the sums of its group, compiled for the dtypes and numbers of columns.

A row is one LLVM vector [1, x, y], of whatever length that has, and a group's sums are another.
"""

import ctypes
from functools import cache
from typing import Annotated, Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from ....problem import Omit
from ..simd import loads
from ..simd.gather import prefetch
from ..simd.job import JobRecord, integer_fields, record_type, round_up
from ..simd.stage import call_at, stage, variant_name
from ..simd.vector import I64, LANES, Vectors, address_of, broadcast, doubles, integers, lowered, shuffle, singles

# A group's sums are asked for this many rows ahead.
AHEAD = 24
# A refinement picks its rows from so many at a time, and lists them in the work space.
SIFTED_ROWS = 1024
# The doubles of a cache line.
LINE = 8
DOUBLE = ir.DoubleType()
CONTRACT = ("contract",)


class ScatterRecord(ctypes.Structure):
    """The job's problems are the groups, but its operands the whole table. Each `run` of rows has sums of its own.

    `sums` is (runs, groups, `Shape.size`), and `products`, for a refinement, (runs, groups, K (D + 1)).
    `shifts` (groups, D + K) holds each group's first row. `fits` (groups, D + K + K (D + 1)) has the centre and the
    coefficients of a group whose float32 flag in `pending` says that it is to be refined.
    """

    _fields_ = [
        ("job", JobRecord),
        *integer_fields("codes run runs size sums products shifts fits pending max_rows refining row_pass"),
        *integer_fields("factor origin drift weight rows residual"),  # of a `Triangle`, if one is wanted
    ]


Scatter = Annotated[Any, record_type(ScatterRecord)]


class Shape(NamedTuple):
    dtypes: tuple[torch.dtype, ...]  # of X, y and any weights
    features: int
    targets: int
    omit: Omit

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The columns of the products that are summed, line by line. The count of rows comes after them."""
        terms = self.features + 1
        return [(c, j) for c in range(terms + self.targets) for j in (*range(min(c, terms)), c)]

    @property
    def size(self) -> int:
        return round_up(len(self.pairs) + 1, LINE)


class Passes(NamedTuple):
    """The addresses of the stages."""

    find_shifts: int
    sum_rows: int
    sum_residuals: int


class _Row:
    """LLVM code for one row of the table."""

    def __init__(self, b: Any, shape: Shape, row: Any, operands: Any) -> None:
        self.b, self.terms, self.columns = b, shape.features + 1, shape.features + 1 + shape.targets

        def read(operand: int, column: int) -> Any:
            address, row_step, column_step = (b.extract_value(operands, [operand, i]) for i in range(3))
            address = b.add(b.add(address, b.mul(row, row_step)), b.mul(I64(column), column_step))
            number = loads.load(b, shape.dtypes[operand], 1, address)
            return b.extract_element(
                loads.widen(b, shape.dtypes[operand], shuffle(b, number, number, [0] * LANES)), I64(0)
            )

        self.numbers = [*(read(0, j) for j in range(shape.features)), *(read(1, k) for k in range(shape.targets))]
        weight = DOUBLE(1.0) if len(shape.dtypes) < 3 else read(2, 0)
        valid = b.and_(b.fcmp_ordered(">=", weight, DOUBLE(0.0)), b.fcmp_ordered("<", weight, DOUBLE(float("inf"))))
        for number in self.numbers[: (0, shape.features, len(self.numbers))[shape.omit]]:
            weight = b.select(b.fcmp_unordered("uno", number, number), DOUBLE(0.0), weight)
        self.weight = b.select(valid, weight, DOUBLE(float("nan")))
        self.present = b.fcmp_unordered("!=", self.weight, DOUBLE(0.0))

    def values(self) -> Any:
        return self.joined(self.numbers)

    def joined(self, numbers: list[Any]) -> Any:
        values = ir.VectorType(DOUBLE, len(numbers))(None)
        for i, number in enumerate(numbers):
            values = self.b.insert_element(values, number, I64(i))
        return values

    def shifted(self, shift: Any) -> Any:
        """[1, x, y] less the D + K numbers at this address."""
        gaps = self.b.fsub(self.values(), self.load(shift, self.columns - 1))
        return shuffle(self.b, gaps, gaps.type([1.0] * gaps.type.count), [self.columns - 1, *range(self.columns - 1)])

    def weighted(self, values: Any) -> Any:
        weights = broadcast(self.b, self.weight)
        return self.b.fmul(values, shuffle(self.b, weights, weights, [0] * values.type.count))

    def load(self, pointer: Any, count: int) -> Any:
        return self.b.load(self.b.bitcast(pointer, ir.VectorType(DOUBLE, count).as_pointer()), align=8)

    def store(self, pointer: Any, values: Any) -> None:
        self.b.store(values, self.b.bitcast(pointer, values.type.as_pointer()), align=8)

    def add_to(self, pointer: Any, left: Any, right: Any) -> None:
        product = self.b.fmul(left, right, flags=CONTRACT)
        self.store(pointer, self.b.fadd(self.load(pointer, left.type.count), product, flags=CONTRACT))


def _keep(row: _Row, shape: Shape, shift: Any, _: Any) -> None:
    row.store(shift, row.values())


def _add_products(row: _Row, shape: Shape, shift: Any, sums: Any) -> None:
    z, counts = row.shifted(shift), shape.size - len(shape.pairs)
    left, right = zip(*shape.pairs, strict=True)
    left_factors = shuffle(row.b, row.weighted(z), z, [*left, *[row.columns] * counts])  # the 1 of z, with no weight
    row.add_to(sums, left_factors, shuffle(row.b, z, z, [*right, *[0] * counts]))


def _add_residual_products(row: _Row, shape: Shape, fit: Any, sums: Any) -> None:
    b, z, residuals = row.b, row.shifted(fit), []
    for k in range(shape.targets):
        residual = b.extract_element(z, I64(row.terms + k))
        for j in range(row.terms):
            coef = b.load(b.gep(fit, [I64(row.columns - 1 + k * row.terms + j)]))
            residual = b.fsub(residual, b.fmul(b.extract_element(z, I64(j)), coef, flags=CONTRACT), flags=CONTRACT)
        residuals += [residual] * row.terms
    row.add_to(sums, row.weighted(row.joined(residuals)), shuffle(b, z, z, list(range(row.terms)) * shape.targets))


def _for_present_row(shape: Shape, action: Any) -> Any:
    """A function of (row, operands, two pointers) that does `action` unless the row is absent, and says whether."""

    def emit(b: Any, number: Any, operands: Any, first: Any, second: Any) -> Any:
        row = _Row(b, shape, number, operands)
        with b.if_then(row.present, likely=True):
            action(row, shape, first, second)
        return row.present

    @intrinsic
    def apply(_: Any, row: Any, operands: Any, first: Any, second: Any) -> Any:
        return lowered(types.boolean(types.int64, operands, first, second), emit)

    return apply


@register_jitable
def operands_of(job: Any) -> Any:
    """The address and the steps of X, y and the weights."""
    x, y, w = job.x, job.y, job.weights
    return (
        (x.address, x.row_step, x.column_step),
        (y.address, y.row_step, y.column_step),
        (w.address, w.row_step, w.item),
    )


@stage
def clear_doubles(address: int, count: int) -> None:
    for i in range(count):
        doubles(address)[i] = 0.0


@stage
def go_through_rows(record: Scatter, work: Vectors, task: int, fresh: bool) -> None:
    """With the `row_pass`, which is one of the `Passes`."""
    call_at(record.row_pass, (record, work, task))


@cache
def passes_for(shape: Shape) -> Passes:
    keep, add, add_residuals = (_for_present_row(shape, f) for f in (_keep, _add_products, _add_residual_products))
    width, size, products = shape.features + shape.targets, shape.size, shape.targets * (shape.features + 1)

    def find_shifts(record: Scatter, work: Vectors, task: int) -> None:
        """One task. `pending` marks the groups that have had a row."""
        job, codes, seen, shifts = record.job, integers(record.codes), singles(record.pending), doubles(record.shifts)
        operands, left = operands_of(job), job.count
        for row in range(job.rows):
            if seen[codes[row]] == 0 and keep(row, operands, shifts + codes[row] * width, shifts):
                seen[codes[row]], left = 1.0, left - 1
                if not left:
                    return

    def sum_rows(record: Scatter, work: Vectors, task: int) -> None:
        """A task is a run of rows."""
        job, codes, shifts = record.job, integers(record.codes), doubles(record.shifts)
        operands, stop = operands_of(job), min((task + 1) * record.run, job.rows)
        sums = record.sums + 8 * task * job.count * size
        clear_doubles(sums, job.count * size)
        for row in range(task * record.run, stop):
            later = codes[min(row + AHEAD, stop - 1)]
            prefetch(address_of(shifts + later * width))
            for line in range(0, size, LINE):
                prefetch(sums + 8 * (later * size + line))
            add(row, operands, shifts + codes[row] * width, doubles(sums) + codes[row] * size)

    def sum_residuals(record: Scatter, work: Vectors, task: int) -> None:
        job, codes, pending, fits = record.job, integers(record.codes), singles(record.pending), doubles(record.fits)
        operands, sums = operands_of(job), record.products + 8 * task * job.count * products
        clear_doubles(sums, job.count * products)
        stop, rows = min((task + 1) * record.run, job.rows), integers(work)
        for start in range(task * record.run, stop, SIFTED_ROWS):
            count = 0
            for row in range(start, min(start + SIFTED_ROWS, stop)):  # without a branch, which would be mispredicted
                rows[count], count = row, count + (pending[codes[row]] != 0)
            for i in range(count):
                group = codes[rows[i]]
                add_residuals(rows[i], operands, fits + group * (width + products), doubles(sums) + group * products)

    return Passes(
        *(stage(function, variant_name(shape)).address for function in (find_shifts, sum_rows, sum_residuals))
    )
