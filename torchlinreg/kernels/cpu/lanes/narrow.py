"""A pass over the rows, generated for one `Shape`: its columns, dtypes and strides.

It does the work of `load_tile`, `estimate_shift`, `shift_tile`, `subtract_fit` and `add_gram` about
twice as fast, because every offset is a constant, no block is padded, and the next rows are asked
for while these are multiplied. Each shape is compiled apart, so only large jobs use it.
"""

from collections.abc import Iterator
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
_FUSE = ("contract",)
_ZERO, _ONE, _NAN = (ir.Constant(VECTOR, [float(value)] * LANES) for value in (0, 1, "nan"))


class Shape(NamedTuple):
    sources: tuple[Source, ...]  # X, y and, if there are any, the weights
    omit: Omit
    tile_rows: int
    down_rows: bool  # see `Reader`


class _Pass:
    """LLVM code for the pass. Its tile is row by row: the weight, then the shifted columns."""

    def __init__(self, builder: Any, shape: Shape, work: Any, rows: Any, readers: list[Reader]) -> None:
        self.b, self.shape, self.work, self.rows, self.readers = builder, shape, work, rows, readers
        self.at = layout(shape.sources[0].columns, shape.sources[1].columns, shape.tile_rows)
        self.weighted = len(readers) == 3 or bool(shape.omit)

    def run(self, mode: Any) -> None:
        b, at = self.b, self.at
        if not self.shape.down_rows:  # else all lanes share a shift, which is found beforehand
            with b.if_then(b.icmp_signed("==", mode, I64(FIRST_PASS))):
                self._first_usable_row() if self.weighted else self._mean_of_first_rows()
        with b.if_else(b.icmp_signed("==", mode, I64(REFINEMENT))) as branches:
            for branch, refinement in zip(branches, (True, False), strict=True):
                with branch:
                    for pair in self._pairs(refinement):
                        b.store(_ZERO, self._slot(self._place(*pair)))
        with cgutils.for_range_slice(b, I64(0), self.rows, I64(at.tile_rows)) as (first, _):
            stop = self._least(b.add(first, I64(at.tile_rows)), self.rows)
            tile = b.gep(self._slot(at.tile), [b.mul(self._within(first), I64(-at.columns))])
            with cgutils.for_range_slice(b, first, stop, I64(STEP)) as (start, _):
                self._fill(tile, self._within(start))
            with b.if_else(b.icmp_signed("==", mode, I64(REFINEMENT))) as branches:
                for branch, refinement in zip(branches, (True, False), strict=True):
                    with branch:
                        self._add_products(tile, first, stop, refinement)
        if not self.weighted:
            self._add(at.state + ROWS, broadcast(b, b.sitofp(self.rows, ir.DoubleType())))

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

    def _fill(self, tile: Any, start: Any) -> None:
        b, usable = self.b, {}
        line = b.gep(tile, [b.mul(start, I64(self.at.columns))])
        for (n, c), value in self._read(start):
            if c == 0:
                usable[n] = self._nonzero(value)
            else:
                value = b.fsub(value, b.load(self._slot(self.at.shift + c)))
                value = b.select(usable[n], value, _ZERO) if self.weighted else value
            b.store(value, b.gep(line, [I64(n * self.at.columns + c)]))

    def _add_products(self, tile: Any, first: Any, stop: Any, refinement: bool) -> None:
        """One loop over the tile's rows for each group of sums that fits into the registers."""
        b, at, pairs = self.b, self.at, self._pairs(refinement)
        loops = -(-len(pairs) // (BLOCK * BLOCK - BLOCK // 2))
        for number in range(loops):
            group = pairs[number * len(pairs) // loops : (number + 1) * len(pairs) // loops]
            places = [self._place(*pair) for pair in group]
            places += [at.state + ROWS] * (self.weighted and number == 0)
            sums = [cgutils.alloca_once_value(b, _ZERO) for _ in places]
            with cgutils.for_range_slice(b, first, stop, I64(1)) as (n, _):
                line = b.gep(tile, [b.mul(n, I64(at.columns))])
                if refinement and number == 0:
                    self._subtract_fit(line)
                for reader in self.readers:
                    reader.prefetch(n, slice(number, None, loops))
                for total, term in zip(sums, self._terms(line, group), strict=False):
                    b.store(b.fadd(b.load(total), term, flags=_FUSE), total)
            for place, total in zip(places, sums, strict=True):
                self._add(place, b.load(total))

    def _pairs(self, refinement: bool) -> list[Cell]:
        """The columns to multiply, in an order in which neighbours share their operands."""
        terms = self.at.terms
        lines = range(terms if refinement else 0, self.at.columns)
        pairs = [(i, j) for i in lines for j in range(i + 1) if j < terms or (j == i and not refinement)]
        return sorted(pairs, key=lambda pair: ((pair[0] - 1) // (BLOCK - 1), pair[1]))

    def _place(self, i: int, j: int) -> int:
        return int(self.at.gram + i * self.at.gram_step + min(j, self.at.gram_columns))

    def _terms(self, line: Any, pairs: list[Cell]) -> Iterator[Any]:
        """One row's products, and then 1 where the row is usable. LLVM merges what repeats."""
        b, weight = self.b, self.b.load(line) if self.weighted else _ONE
        for i, j in pairs:
            left, right = (b.load(b.gep(line, [I64(c)])) if c else _ONE for c in (i, j))
            yield b.fmul(b.fmul(left, weight), right, flags=_FUSE)
        yield b.select(self._nonzero(weight), _ONE, _ZERO)

    def _subtract_fit(self, line: Any) -> None:
        b, at = self.b, self.at
        for k in range(at.targets):
            target = b.gep(line, [I64(at.terms + k)])
            residual = b.load(target)
            for j in range(at.terms):
                value = b.load(b.gep(line, [I64(j)])) if j else _ONE
                term = b.fmul(value, b.load(self._slot(at.coef + k * at.terms + j)), flags=_FUSE)
                residual = b.fsub(residual, term, flags=_FUSE)
            b.store(residual, target)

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
    def emit(builder: Any, job: Any, work: Any, bases: Any, row: Any, rows: Any, mode: Any) -> None:
        align_spills(builder)
        readers = [Reader(builder, job, bases, source, row, shape.down_rows) for source in shape.sources]
        _Pass(builder, shape, work, rows, readers).run(mode)

    @intrinsic
    def run_pass(_: Any, job: Any, work: Any, bases: Any, row: Any, rows: Any, mode: Any) -> Any:
        return lowered(types.void(job, work, bases, row, rows, mode), emit)

    def narrow(job: Job, work: Vectors, row: int, rows: int, mode: int) -> None:
        """Set `gram` to the products of `rows` >= STEP rows in each lane, from `row` on."""
        run_pass(job, work, integers(work + job.at.bases), row, rows, mode)

    return stage(narrow, variant_name(shape.sources, int(shape.omit), *shape[2:]))
