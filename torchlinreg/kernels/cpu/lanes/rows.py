"""The kernel that maps each row to its gradients.

A lane holds a problem or, with `segments`, some rows of one. Both read and write whole tiles, so
the last tile overlaps the one before it. `narrow_rows` traces the stages that work on a tile.
"""

import ctypes
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..simd import loads
from ..simd.job import SINGLE, Job, JobRecord, integer_fields, record_type
from ..simd.places import locate
from ..simd.stage import call_at, stage
from ..simd.strided import STEP
from ..simd.vector import I64, LANES, Integers, Vectors, integers, lowered, splat, to_single, where
from .output import read, write
from .tile import gather_tile, prepare


class RowsRecord(ctypes.Structure):
    """The parts of an `Adjoint`, and three results (count, N, n) with their kinds; 0 where absent.

    `predictor`, `scalars` and `results` lie in the work space.
    """

    _fields_ = [
        ("job", JobRecord),
        *integer_fields("lines origin fit response dx dx_kind dy dy_kind dw dw_kind predictor scalars results size"),
    ]

    def allot(self) -> None:
        at = self.job.at
        self.predictor = at.size
        self.scalars = self.predictor + 2 * self.lines * at.terms
        self.results = self.scalars + 2 * self.lines * at.tile_step
        self.size = self.results + at.tile_step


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
def project_rows(job: Job, work: Vectors, rows: int, plane: Vectors, out: Vectors) -> None:
    """out[n] = [1, x[n] - shift] @ plane, four rows at a time."""
    tile, step, shift = work + job.at.tile, job.at.tile_step, work + job.at.shift
    for n in range(0, rows, 4):
        s0 = s1 = s2 = s3 = plane[0]
        for j in range(1, job.at.terms):
            x, centre, slope = tile + (j * step + n), shift[j], plane[j]
            s0, s1 = s0 + (x[0] - centre) * slope, s1 + (x[1] - centre) * slope
            s2, s3 = s2 + (x[2] - centre) * slope, s3 + (x[3] - centre) * slope
        out[n], out[n + 1], out[n + 2], out[n + 3] = s0, s1, s2, s3


@stage
def differentiate_tile(record: Rows, work: Vectors, rows: int) -> None:
    """Replace the tile's features and targets by their gradients. That of the weights goes to `results`."""
    job, lines = record.job, record.lines
    at = job.at
    tile, step, terms, dw = work + at.tile, at.tile_step, at.terms, work + record.results
    fit, response, scalars = work + record.predictor, work + (record.predictor + lines * terms), work + record.scalars
    for j in range(lines):
        r, v, y = scalars + 2 * j * step, scalars + (2 * j + 1) * step, tile + (terms + j) * step
        is_target, base = j < at.targets, work[at.shift + terms + min(j, at.targets - 1)]
        project_rows(job, work, rows, response + j * terms, v)
        if is_target:
            project_rows(job, work, rows, fit + j * terms, r)
        for n in range(rows):
            residual, effect = (y[n] - base) - r[n] if is_target else splat(0.0), v[n]
            finite = (residual - residual) + (effect - effect) == 0.0
            product, weight = where(finite, residual * effect, 0.0), tile[n] if job.weights.address else splat(1.0)
            dw[n] = dw[n] + product if j else product
            r[n], v[n] = where(finite, weight * residual, 0.0), where(finite, weight * effect, 0.0)
            if is_target:
                y[n] = v[n]
    for n in range(rows if record.dw else 0):
        rounded = to_single(dw[n]) if record.dw_kind == SINGLE else dw[n]
        dw[n] = where(rounded - rounded == 0.0, dw[n], 0.0)
    for c in range(1, terms if record.dx else 0):
        column = tile + c * step
        for j in range(lines):
            r, v, u, slope = (
                scalars + 2 * j * step,
                scalars + (2 * j + 1) * step,
                response[j * terms + c],
                fit[j * terms + c],
            )
            for n in range(rows):
                column[n] = (column[n] if j else splat(-0.0)) + r[n] * u - v[n] * slope


@stage
def map_group(record: Rows, work: Vectors, first: int, start: int, stop: int) -> None:
    """Rows start..stop of the problems from `first` on, or of that one."""
    job, lines = record.job, record.lines
    at, apart = job.at, job.segments > 0
    lanes, width, size = 1 if apart else min(LANES, job.count - first), at.columns - 1, lines * at.terms
    locate(job, work, first, 0 if apart else 1)
    read(record.origin, first * width, width, lanes, work + (at.shift + 1), width)
    read(record.fit, first * size, size, lanes, work + record.predictor, size)
    read(record.response, first * size, size, lanes, work + (record.predictor + size), size)
    tile, tables, span = work + at.tile, integers(work + at.tables), LANES if apart else 1
    if job.narrow:
        whole = (stop - start) // (STEP * LANES) * STEP
        call_at(job.narrow, (record, work, first, start, whole))
        if start + whole * LANES < stop:
            call_at(job.narrow, (record, work, first, stop - STEP * LANES, STEP))
        return
    while start < stop:
        rows = max(1, min(at.tile_rows, (stop - start) // span))
        row, spacing = min(start, stop - rows * span), rows if apart else 0
        gather_tile(job, work, row, rows, spacing, stop)
        differentiate_tile(record, work, rows)
        for which in range(3):
            address, kind, values, column, n = record.dw, record.dw_kind, work + record.results, 0, 1
            if which == 1:
                address, kind, values, column, n = record.dx, record.dx_kind, tile + at.tile_step, 1, at.features
            elif which == 2:
                address, kind, values, column, n = (
                    record.dy,
                    record.dy_kind,
                    tile + at.terms * at.tile_step,
                    at.terms,
                    at.targets,
                )
            if address:
                place, step = (first * job.rows + row) * n, (rows if apart else job.rows) * n
                scatter(
                    address,
                    kind,
                    place,
                    step,
                    LANES if apart else lanes,
                    values,
                    tables + column * at.tile_rows,
                    rows * n,
                )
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
