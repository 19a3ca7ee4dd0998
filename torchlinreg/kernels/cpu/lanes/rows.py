"""`Backend.row_gradients`: the kernel that maps each row to its gradients.

A lane holds a problem or, with `segments`, some rows of one. Both read and write whole tiles, so
the last tile overlaps the one before it. `narrow_rows` traces the stages that work on a tile.
"""

import ctypes
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..simd import loads
from ..simd.job import SINGLE, JobRecord, integer_fields, record_type
from ..simd.places import locate
from ..simd.stage import call_at, stage
from ..simd.strided import STEP
from ..simd.vector import I64, LANES, Integers, Vectors, integers, lowered, splat, to_single, where
from .output import read, write
from .tile import gather_tile, prepare


class RowsRecord(ctypes.Structure):
    """The addresses of an `Adjoint` with so many `vectors`, and of three results (count, N, n); 0 where absent.

    Each result has a kind, as for `output.write`. The last fields are places in the work space.
    """

    _fields_ = [
        ("job", JobRecord),
        *integer_fields("vectors origin fit response dx dx_kind dy dy_kind dw dw_kind"),
        *integer_fields("at_fit at_response at_r at_v at_dw size"),
    ]

    def allot(self) -> None:
        at = self.job.at
        self.at_fit = at.size
        self.at_response = self.at_fit + self.vectors * at.terms
        self.at_r = self.at_response + self.vectors * at.terms  # like `at_v`, a column of a tile for each vector
        self.at_v = self.at_r + self.vectors * at.tile_step
        self.at_dw = self.at_v + self.vectors * at.tile_step
        self.size = self.at_dw + at.tile_step


Rows = Annotated[Any, record_type(RowsRecord)]


@intrinsic
def _store_runs(_: Any, address: Any, step: Any, last: Any, single: Any, tile: Any, table: Any) -> Any:
    def emit(b: Any, address: Any, step: Any, last: Any, single: Any, tile: Any, table: Any) -> None:
        runs = loads.transposed(b, [b.load(b.gep(tile, [b.load(b.gep(table, [I64(e)]))])) for e in range(LANES)])
        with b.if_else(single) as branches:
            for branch, kind in zip(branches, (ir.FloatType(), ir.DoubleType()), strict=True):
                with branch:
                    for lane, run in enumerate(runs):
                        own = b.select(b.icmp_signed("<", I64(lane), last), I64(lane), last)
                        run = b.fptrunc(run, ir.VectorType(kind, LANES))
                        b.store(run, b.inttoptr(b.add(address, b.mul(own, step)), run.type.as_pointer()), align=1)

    return lowered(types.void(types.int64, types.int64, types.int64, types.boolean, tile, table), emit)


@stage
def scatter(
    address: int, kind: int, start: int, step: int, lanes: int, tile: Vectors, table: Integers, length: int
) -> None:
    """out[start + lane * step + e] = tile[table[e]][lane]. Lanes past the last must repeat it."""
    item = 4 if kind == SINGLE else 8
    if length < LANES:
        for e in range(length):
            write(address, kind, start + e, step, lanes, tile + table[e], 1)
        return
    for block in range(0, length, LANES):
        e = min(block, length - LANES)
        _store_runs(address + (start + e) * item, step * item, lanes - 1, kind == SINGLE, tile, table + e)


@stage
def multiply_tile(record: Rows, work: Vectors, rows: int, j: int) -> None:
    """Set column j of r to the rows' products with fit[j], and that of v to those with response[j]."""
    at = record.job.at
    fit, response = work + (record.at_fit + j * at.terms), work + (record.at_response + j * at.terms)
    for n in range(0, rows, 4):
        r0 = r1 = r2 = r3 = fit[0]
        v0 = v1 = v2 = v3 = response[0]
        for c in range(1, at.terms):
            x, slope, u = work + (at.tile + c * at.tile_step + n), fit[c], response[c]
            r0, r1, r2, r3 = r0 + x[0] * slope, r1 + x[1] * slope, r2 + x[2] * slope, r3 + x[3] * slope
            v0, v1, v2, v3 = v0 + x[0] * u, v1 + x[1] * u, v2 + x[2] * u, v3 + x[3] * u
        r, v = work + (record.at_r + j * at.tile_step + n), work + (record.at_v + j * at.tile_step + n)
        r[0], r[1], r[2], r[3], v[0], v[1], v[2], v[3] = r0, r1, r2, r3, v0, v1, v2, v3


@stage
def differentiate_feature(record: Rows, work: Vectors, rows: int, c: int) -> None:
    """Replace the tile's column c by its gradient, from the weighted r and v."""
    at = record.job.at
    for n in range(0, rows, 4):
        a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = splat(-0.0)
        for j in range(record.vectors):
            r, v = work + (record.at_r + j * at.tile_step + n), work + (record.at_v + j * at.tile_step + n)
            u, slope = work[record.at_response + j * at.terms + c], work[record.at_fit + j * at.terms + c]
            a0, a1, a2, a3 = a0 + r[0] * u, a1 + r[1] * u, a2 + r[2] * u, a3 + r[3] * u
            b0, b1, b2, b3 = b0 + v[0] * slope, b1 + v[1] * slope, b2 + v[2] * slope, b3 + v[3] * slope
        x = work + (at.tile + c * at.tile_step + n)
        x[0], x[1], x[2], x[3] = a0 - b0, a1 - b1, a2 - b2, a3 - b3


@stage
def differentiate_tile(record: Rows, work: Vectors, rows: int) -> None:
    """Replace the tile's features and targets by their gradients. That of the weights goes to `at_dw`."""
    job, at = record.job, record.job.at
    tile, step, terms, dw = work + at.tile, at.tile_step, at.terms, work + record.at_dw
    for c in range(1, at.columns):
        column, origin = tile + c * step, work[at.shift + c]
        for n in range(rows):
            column[n] -= origin
    for j in range(record.vectors):
        r, v, y = work + (record.at_r + j * step), work + (record.at_v + j * step), tile + (terms + j) * step
        multiply_tile(record, work, rows, j)
        for n in range(rows):
            residual, effect = y[n] - r[n] if j < at.targets else splat(0.0), v[n]
            finite = (residual - residual) + (effect - effect) == 0.0
            product, weight = where(finite, residual * effect, 0.0), tile[n] if job.weights.address else splat(1.0)
            dw[n] = dw[n] + product if j else product
            r[n], v[n] = where(finite, weight * residual, 0.0), where(finite, weight * effect, 0.0)
            if j < at.targets:
                y[n] = v[n]
    for n in range(rows if record.dw else 0):
        rounded = to_single(dw[n]) if record.dw_kind == SINGLE else dw[n]
        dw[n] = where(rounded - rounded == 0.0, dw[n], 0.0)
    for c in range(1, terms if record.dx else 0):
        differentiate_feature(record, work, rows, c)


@stage
def write_tile(record: Rows, work: Vectors, rows: int, first: int, spacing: int, lanes: int) -> None:
    """The tile's row n of each lane is row `first + lane * spacing + n` of all the problems' rows."""
    at = record.job.at
    tables, features, targets = integers(work + at.tables), at.features, at.targets
    if record.dw:
        scatter(record.dw, record.dw_kind, first, spacing, lanes, work + record.at_dw, tables, rows)
    if record.dx:
        values, table = work + (at.tile + at.tile_step), tables + at.tile_rows
        scatter(record.dx, record.dx_kind, first * features, spacing * features, lanes, values, table, rows * features)
    if record.dy:
        values, table = work + (at.tile + at.terms * at.tile_step), tables + at.terms * at.tile_rows
        scatter(record.dy, record.dy_kind, first * targets, spacing * targets, lanes, values, table, rows * targets)


@stage
def map_group(record: Rows, work: Vectors, first: int, start: int, stop: int) -> None:
    """Rows start..stop of the problems from `first` on. With segments, all lanes share the rows of that one."""
    job, at, shared = record.job, record.job.at, record.job.segments > 0
    lanes, width, size = 1 if shared else min(LANES, job.count - first), at.columns - 1, record.vectors * at.terms
    locate(job, work, first, 0 if shared else 1)
    read(record.origin, first * width, width, lanes, work + (at.shift + 1), width)
    read(record.fit, first * size, size, lanes, work + record.at_fit, size)
    read(record.response, first * size, size, lanes, work + record.at_response, size)
    if job.narrow:
        whole = (stop - start) // (STEP * LANES) * STEP
        call_at(job.narrow, (record, work, first, start, whole))
        if start + whole * LANES < stop:
            call_at(job.narrow, (record, work, first, stop - STEP * LANES, STEP))
        return
    span = LANES if shared else 1
    while start < stop:
        rows = max(1, min(at.tile_rows, (stop - start) // span))
        row = min(start, stop - rows * span)
        gather_tile(job, work, row, rows, rows if shared else 0, stop)
        differentiate_tile(record, work, rows)
        write_tile(record, work, rows, first * job.rows + row, rows if shared else job.rows, LANES if shared else lanes)
        start += rows * span


@stage
def map_rows(record: Rows, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive problems, or segments of problems."""
    job = record.job
    if fresh:
        prepare(job, work)
    if job.segments:
        for part in range(task * job.task_size, min((task + 1) * job.task_size, job.count * job.segments)):
            problem, segment = divmod(part, job.segments)
            start = segment * job.segment_rows
            map_group(record, work, problem, start, min(start + job.segment_rows, job.rows))
    else:
        for first in range(task * job.task_size, min((task + 1) * job.task_size, job.count), LANES):
            map_group(record, work, first, 0, job.rows)
