"""A pass over the rows, generated for one `Shape`: its columns, dtypes and strides.

It does the work of `load_tile`, `estimate_shift`, `shift_tile`, `subtract_fit` and `add_gram` about
twice as fast, because every offset is a constant, no block is padded, and the next rows are asked
for while these are multiplied. Each shape is compiled apart, so only large jobs use it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ....problem import Omit
from ..simd.job import ROWS, Job, layout
from ..simd.stage import stage, variant_name
from ..simd.strided import STEP, Cell, Reader, Source
from ..simd.vector import BLOCK, I64, LANES, VECTOR, Vectors, align_spills, broadcast, integers, lowered

FIRST_PASS, SHIFTED, REFINEMENT = range(3)  # find a shift and sum; sum; sum the residuals' products
# So many sums leave enough registers to read the rows.
MAX_DIRECT_SUMS = BLOCK * (BLOCK - 1)
_FUSE = ("contract",)
_ZERO, _ONE, _NAN = (ir.Constant(VECTOR, [float(value)] * LANES) for value in (0, 1, "nan"))


class Shape(NamedTuple):
    sources: tuple[Source, ...]  # X, y and, if there are any, the weights
    omit: Omit
    down_rows: bool  # see `Reader`


class _Pass:
    """LLVM code for the pass. A row is its weight, then the shifted columns. Many sums need a tile of such rows."""

    def __init__(self, builder: Any, shape: Shape, work: Any, rows: Any, readers: list[Reader]) -> None:
        self.b, self.shape, self.work, self.rows, self.readers = builder, shape, work, rows, readers
        # Only the tile depends on the number of rows, so `run` is told of that, and one stage serves them all.
        self.at = layout(shape.sources[0].columns, shape.sources[1].columns, 8)
        self.weighted = len(readers) == 3 or bool(shape.omit)

    def run(self, mode: Any, tile_start: Any, tile_rows: Any) -> None:
        b, at = self.b, self.at
        if not self.shape.down_rows:  # else all lanes share a shift, which is found beforehand
            with b.if_then(b.icmp_signed("==", mode, I64(FIRST_PASS))):
                self._first_usable_row() if self.weighted else self._mean_of_first_rows()
        refining, direct = b.icmp_signed("==", mode, I64(REFINEMENT)), len(self._pairs(False)) <= MAX_DIRECT_SUMS
        for refinement in self._either(refining):
            for pair in self._pairs(refinement):
                b.store(_ZERO, self._slot(self._place(*pair)))
        with cgutils.for_range_slice(b, I64(0), self.rows, tile_rows) as (first, _):
            stop = self._least(b.add(first, tile_rows), self.rows)
            tile = b.gep(self.work, [b.sub(tile_start, b.mul(self._within(first), I64(at.columns)))])
            if not direct:
                self._fill(tile, first, stop)
            for refinement in self._either(refining):
                if direct:
                    self._add_directly(first, stop, refinement)
                else:
                    self._add_from_tile(tile, first, stop, refinement)
        if not self.weighted:
            count = broadcast(b, b.sitofp(self.rows, ir.DoubleType()))
            self._add(at.state + ROWS, count)
            with b.if_then(b.not_(refining)):
                b.store(count, self._slot(at.gram))

    def _either(self, condition: Any) -> Iterator[bool]:
        """True and then False, each while its branch is written."""
        with self.b.if_else(condition) as branches:
            for branch, value in zip(branches, (True, False), strict=True):
                with branch:
                    yield value

    def _mean_of_first_rows(self) -> None:
        b, cells = self.b, dict(self._read(I64(0)))
        for c in range(1, self.at.columns):
            total = b.fadd(b.fadd(cells[0, c], cells[1, c]), b.fadd(cells[2, c], cells[3, c]))
            b.store(b.fmul(total, ir.Constant(VECTOR, [0.25] * LANES)), self._slot(self.at.shift + c))

    def _first_usable_row(self) -> None:
        b, bits, shift = self.b, ir.IntType(LANES), self._slot(self.at.shift)
        done = b.append_basic_block()
        with cgutils.for_range_slice(b, I64(0), self.rows, I64(STEP)) as (start, _):
            cells = dict(self._read(self._within(start)))
            for n in range(STEP):
                taken = b.and_(b.not_(self._nonzero(b.load(shift))), self._nonzero(cells[n, 0]))
                for c in range(self.at.columns):
                    slot = b.gep(shift, [I64(c)])
                    b.store(b.select(taken, cells[n, c], b.load(slot)), slot)
            with b.if_then(b.icmp_signed("==", b.bitcast(self._nonzero(b.load(shift)), bits), bits(-1))):
                b.branch(done)
        b.branch(done)
        b.position_at_end(done)

    def _read(self, start: Any) -> Iterator[tuple[Cell, Any]]:
        """The cells of STEP rows, numbered as in the tile. If there are weights, they come first."""
        b, (X, y, *weights), at = self.b, self.readers, self.at
        data: Any = (
            ((n, first + c), v) for source, first in ((X, 1), (y, at.terms)) for (n, c), v in source.read(start)
        )
        found = dict(weights[0].read(start)) if weights else {(n, 0): _ONE for n in range(STEP)}
        if weights and weights[0].source.dtype.is_signed:
            found = {cell: b.select(b.fcmp_ordered("<", w, _ZERO), _NAN, w) for cell, w in found.items()}
        if self.shape.omit:
            data, complete = list(data), [_ONE] * STEP
            for (n, c), value in data:
                if c < at.terms or self.shape.omit is Omit.IN_X_OR_Y:
                    complete[n] = b.select(b.fcmp_ordered("==", value, value), complete[n], _ZERO)
            found = {cell: b.fmul(w, complete[cell[0]]) for cell, w in found.items()}
        if self.weighted:
            yield from found.items()
        yield from data

    def _shifted(self, start: Any, fresh: Any = None) -> Iterator[tuple[Cell, Any]]:
        """The cells of the tile for STEP rows. An absent row is zero, and so is any before row `fresh`."""
        b, usable = self.b, {}
        if fresh is not None:
            usable = {n: broadcast(b, b.icmp_signed(">=", b.add(start, I64(n)), fresh)) for n in range(STEP - 1)}
        for (n, c), value in self._read(start):
            if c:
                value = b.fsub(value, b.load(self._slot(self.at.shift + c)))
            value = b.select(usable[n], value, _ZERO) if n in usable else value
            if c == 0:
                usable[n] = self._nonzero(value)
            yield (n, c), value

    def _add_directly(self, first: Any, stop: Any, refinement: bool) -> None:
        """With no tile in between, one loop reads and multiplies, so memory is never idle."""
        b, pairs = self.b, self._pairs(refinement)
        with self._sums(pairs, True) as add, cgutils.for_range_slice(b, first, stop, I64(STEP)) as (fresh, _):
            start = self._within(fresh)
            self._prefetch(fresh, STEP, slice(None))
            cells = dict(self._shifted(start, fresh))
            for n in range(STEP):
                row = [cells.get((n, c), _ONE) for c in range(self.at.columns)]
                if refinement and not self.weighted:  # a row that was summed before must have no residual
                    row[0] = b.select(b.icmp_signed(">=", b.add(start, I64(n)), fresh), _ONE, _ZERO)
                add(self._with_residuals(row) if refinement else row)

    def _fill(self, tile: Any, first: Any, stop: Any) -> None:
        b, columns = self.b, self.at.columns
        with cgutils.for_range_slice(b, first, stop, I64(STEP)) as (fresh, _):
            start = self._within(fresh)
            line = b.gep(tile, [b.mul(start, I64(columns))])
            self._prefetch(fresh, STEP, slice(0, None, 2))
            for (n, c), value in self._shifted(start):
                b.store(value, b.gep(line, [I64(n * columns + c)]))

    def _add_from_tile(self, tile: Any, first: Any, stop: Any, refinement: bool) -> None:
        """One loop over the tile's rows for each group of sums that fits into the registers."""
        b, at, pairs = self.b, self.at, self._pairs(refinement)
        loops = -(-len(pairs) // (BLOCK * BLOCK - BLOCK // 2))
        for number in range(loops):
            group = pairs[number * len(pairs) // loops : (number + 1) * len(pairs) // loops]
            subtracts = refinement and number == 0
            with self._sums(group, number == 0) as add, cgutils.for_range_slice(b, first, stop, I64(1)) as (n, _):
                line, row = b.gep(tile, [b.mul(n, I64(at.columns))]), [_ONE] * at.columns
                for c in range(at.columns):
                    if self.weighted if c == 0 else subtracts or any(c in pair for pair in group):
                        row[c] = b.load(b.gep(line, [I64(c)]))
                if subtracts:
                    row = self._with_residuals(row)
                    for c in range(at.terms, at.columns):
                        b.store(row[c], b.gep(line, [I64(c)]))
                self._prefetch(n, 1, slice(1 + 2 * number, None, 2 * loops))
                add(row)

    @contextmanager
    def _sums(self, pairs: list[Cell], counts: bool) -> Iterator[Callable[[list[Any]], None]]:
        """A function that adds one row's products to registers, which go to `gram` at the end."""
        b = self.b
        places = [self._place(*pair) for pair in pairs] + [self.at.state + ROWS] * (self.weighted and counts)
        sums = [cgutils.alloca_once_value(b, _ZERO) for _ in places]

        def add(row: list[Any]) -> None:
            for total, term in zip(sums, self._terms(row, pairs), strict=False):
                b.store(b.fadd(b.load(total), term, flags=_FUSE), total)

        yield add
        for place, total in zip(places, sums, strict=True):
            self._add(place, b.load(total))

    def _pairs(self, refinement: bool) -> list[Cell]:
        """The columns to multiply, in an order in which neighbours share their operands."""
        terms = self.at.terms
        lines = range(terms if refinement else 0, self.at.columns)
        pairs = [(i, j) for i in lines for j in range(i + 1) if j < terms or (j == i and not refinement)]
        pairs = pairs if self.weighted or refinement else pairs[1:]  # without weights, the first is the count
        return sorted(pairs, key=lambda pair: ((pair[0] - 1) // (BLOCK - 1), pair[1]))

    def _place(self, i: int, j: int) -> int:
        return int(self.at.gram + i * self.at.gram_step + min(j, self.at.gram_columns))

    def _terms(self, row: list[Any], pairs: list[Cell]) -> Iterator[Any]:
        """One row's products, and then 1 where the row is usable. LLVM merges what repeats."""
        b = self.b
        for i, j in pairs:
            left = b.fmul(row[i], row[0]) if self.weighted and i else row[i]
            yield b.fmul(left, row[j], flags=_FUSE) if j else left
        yield b.select(self._nonzero(row[0]), _ONE, _ZERO)

    def _with_residuals(self, row: list[Any]) -> list[Any]:
        b, at, row = self.b, self.at, list(row)
        for k in range(at.targets):
            for j in range(at.terms):
                value = _ONE if j == 0 and self.weighted else row[j]
                term = b.fmul(value, b.load(self._slot(at.coef + k * at.terms + j)), flags=_FUSE)
                row[at.terms + k] = b.fsub(row[at.terms + k], term, flags=_FUSE)
        return row

    def _prefetch(self, first: Any, rows: int, share: slice) -> None:
        """Each loop asks for its share of the later data, as memory is fastest at an even pace."""
        for reader in self.readers:
            for n in range(rows):
                reader.prefetch(self.b.add(first, I64(n)), share)

    def _within(self, start: Any) -> Any:
        """The last STEP rows overlap those before them."""
        return self._least(start, self.b.sub(self.rows, I64(STEP)))

    def _least(self, p: Any, q: Any) -> Any:
        return self.b.select(self.b.icmp_signed("<", p, q), p, q)

    def _nonzero(self, value: Any) -> Any:
        return self.b.fcmp_unordered("!=", value, _ZERO)

    def _add(self, place: int, value: Any) -> None:
        self.b.store(self.b.fadd(self.b.load(self._slot(place)), value), self._slot(place))

    def _slot(self, place: int) -> Any:
        return self.b.gep(self.work, [I64(place)])


@cache
def narrow_for(shape: Shape) -> Any:
    def emit(builder: Any, job: Any, work: Any, bases: Any, row: Any, rows: Any, settings: Any) -> None:
        align_spills(builder)
        readers = [Reader(builder, job, bases, source, row, shape.down_rows) for source in shape.sources]
        _Pass(builder, shape, work, rows, readers).run(*cgutils.unpack_tuple(builder, settings))

    @intrinsic
    def run_pass(_: Any, job: Any, work: Any, bases: Any, row: Any, rows: Any, settings: Any) -> Any:
        return lowered(types.void(job, work, bases, row, rows, settings), emit)

    def narrow(job: Job, work: Vectors, row: int, rows: int, mode: int) -> None:
        """Set `gram` to the products of `rows` >= STEP rows in each lane, from `row` on."""
        run_pass(job, work, integers(work + job.at.bases), row, rows, (mode, job.at.tile, job.at.tile_rows))

    return stage(narrow, variant_name(shape.sources, int(shape.omit), shape.down_rows))
