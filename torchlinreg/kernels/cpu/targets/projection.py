"""The kernel of `Backend.project`: a short matrix times y, with a target in each lane.

Reading y takes most of the time. So unlike `product`, it multiplies y as it arrives from memory, and
writes each target's results in their final form.
"""

import ctypes
import math
from functools import cache
from typing import Annotated, Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ....problem.solution import UNSETTLED
from ..lanes.output import write
from ..simd import loads
from ..simd.job import INTEGER, JobRecord, integer_fields, record_type
from ..simd.places import clear, locate
from ..simd.stage import call_at, stage
from ..simd.vector import (
    BLOCK,
    I64,
    LANES,
    Doubles,
    Vectors,
    address_of,
    broadcast,
    doubles,
    integers,
    lowered,
    splat,
    to_single,
    where,
)

# Two vectors of targets times this many lines of the matrix fill the registers.
MAX_HEIGHT = BLOCK * BLOCK // 2
_FUSE = ("contract",)


class ProjectionRecord(ctypes.Structure):
    """A task is one of the `blocks` of `width` vectors of targets, an even number. `job.x` is y in steps of a vector.

    `matrix` (count, N, lines) is the projector's, transposed and padded to a multiple of the `height`
    that the stage `multiply` takes at a time. `anchor_rank_rows` is (count, 3).
    """

    _fields_ = [
        ("job", JobRecord),
        *integer_fields("matrix weights centre anchor_rank_rows lines height width blocks multiply in_place"),
    ]

    def allot(self, features: int, targets: int, tile_rows: int) -> None:
        at = self.job.at
        at.features, at.targets, at.tile_rows, at.tile_step = features, targets, tile_rows, tile_rows | 1
        at.coef = at.shift + self.width
        at.scratch = at.coef + self.lines * self.width
        at.bases = at.scratch + features + 6
        at.tables = at.bases + 4
        at.tile = at.tables + tile_rows // LANES
        at.size = at.tile + 2 * at.tile_step


Projection = Annotated[Any, record_type(ProjectionRecord)]


@cache
def multiply_for(dtype: torch.dtype, height: int) -> Any:
    def emit(b: Any, arguments: Any) -> None:
        matrix, lines, weights, rows, address, row_step, vector_step, ahead, shift, sums = cgutils.unpack_tuple(
            b, arguments
        )
        places = {(v, j): b.gep(sums, [b.add(b.mul(lines, I64(v)), I64(j))]) for v in range(2) for j in range(height)}
        totals = {cell: cgutils.alloca_once_value(b, b.load(place)) for cell, place in places.items()}
        with cgutils.for_range(b, rows) as loop:
            present = b.fcmp_unordered("!=", b.load(b.gep(weights, [loop.index])), ir.DoubleType()(0.0))
            with b.if_then(present, likely=True):
                start, values = b.add(address, b.mul(loop.index, row_step)), []
                for v in range(2):
                    place = b.add(start, b.mul(vector_step, I64(v)))
                    if v * LANES * dtype.itemsize % 64 == 0:
                        loads.prefetch(b, b.add(place, ahead))
                    values.append(b.fsub(loads.read_adjacent(b, dtype, place), b.load(b.gep(shift, [I64(v)]))))
                for j in range(height):
                    factor = broadcast(b, b.load(b.gep(matrix, [b.add(b.mul(loop.index, lines), I64(j))])))
                    for v, value in enumerate(values):
                        product = b.fmul(factor, value, flags=_FUSE)
                        b.store(b.fadd(b.load(totals[v, j]), product, flags=_FUSE), totals[v, j])
        for cell, place in places.items():
            b.store(b.load(totals[cell]), place)

    @intrinsic
    def block(_: Any, arguments: Any) -> Any:
        return lowered(types.void(arguments), emit)

    def multiply(
        matrix: Doubles, lines: int, weights: Doubles, rows: int, address: int, row_step: int,
        vector_step: int, ahead: int, shift: Vectors, sums: Vectors,
    ) -> None:  # fmt: skip
        """sums[v, j] += matrix[n, j] * (y[n, v] - shift[v]) over the rows that have weight, for two vectors v."""
        block((matrix, lines, weights, rows, address, row_step, vector_step, ahead, shift, sums))

    return stage(multiply, f"_{str(dtype).removeprefix('torch.')}_{height}")


@stage
def store_block(projection: Projection, work: Vectors, design: int, first: int) -> None:
    job = projection.job
    features, out, counts = job.at.features, work + job.at.scratch, integers(projection.anchor_rank_rows) + 3 * design
    rank, rows = counts[1], counts[2]
    centre, rest = doubles(projection.centre) + design * features, out + features
    for v in range(projection.width):
        sums, anchor = work + (job.at.coef + v * projection.lines), work[job.at.shift + v]
        offset = sums[features] if rows else splat(math.nan)
        level = to_single(anchor + offset) if job.single else anchor + offset
        intercept = offset = (anchor - level) + offset  # taken from the level, so that the two agree to the last digits
        for j in range(features):
            intercept -= sums[j] * centre[j]
        finite = intercept * 0.0 == 0.0
        for j in range(features):
            out[j] = where(finite, sums[j], math.nan)
        rest[0], rest[1] = where(finite, level + intercept, math.nan), level
        rest[2] = where(finite, offset, math.nan)
        rest[3], rest[4] = where(finite, float(rank), float(UNSETTLED if rows else 0)), splat(float(rows))
        place = design * job.at.targets + first + v * LANES
        write(job.out_coef, job.single, place * features, features, LANES, out, features)
        write(job.out_intercept, job.single, place, 1, LANES, rest, 1)
        write(job.out_level, job.single, 2 * place, 2, LANES, rest + 1, 2)
        write(job.out_counts, INTEGER, 2 * place, 2, LANES, rest + 3, 2)


@stage
def project(projection: Projection, work: Vectors, task: int, fresh: bool) -> None:
    """A design's last block of targets overlaps the one before it."""
    job, width, lines = projection.job, projection.width, projection.lines
    at, y, total = job.at, job.x, job.rows
    tile, shift, bases, count_up = (
        work + at.tile,
        work + at.shift,
        integers(work + at.bases),
        integers(work + at.tables),
    )
    for n in range(at.tile_rows):
        count_up[n] = n
    design, block = divmod(task, projection.blocks)
    first = min(block * width * LANES, at.targets - width * LANES)
    locate(job, work, design, 0)
    for lane in range(LANES):
        bases[lane] += (first + lane) * job.y.column_step
    clear(shift, width * (1 + lines))
    if job.intercept:
        anchor = integers(projection.anchor_rank_rows)[3 * design]
        call_at(y.read, (y, bases, anchor, 0, anchor, 1, width, 0, shift, 1, count_up, count_up))
    for row in range(0, total, at.tile_rows):
        rows, here = min(at.tile_rows, total - row), design * total + row
        matrix, weights = doubles(projection.matrix) + here * lines, doubles(projection.weights) + here
        for v in range(0, width, 2):
            if projection.in_place:  # the targets are adjacent, so vectors are read as they lie
                address = bases[0] + row * y.row_step + v * y.column_step
                row_step, vector_step, ahead = y.row_step, y.column_step, rows * y.row_step
            else:
                moved = bases + LANES
                for lane in range(LANES):
                    moved[lane] = bases[lane] + v * y.column_step
                ahead = 2 * y.column_step
                call_at(y.read, (y, moved, row, 0, row, rows, 2, ahead, tile, at.tile_step, count_up, count_up))
                address, row_step, vector_step, ahead = address_of(tile), 8 * LANES, 8 * LANES * at.tile_step, 0
            for j in range(0, lines, projection.height):
                sums = work + (at.coef + v * lines + j)
                call_at(
                    projection.multiply,
                    (matrix + j, lines, weights, rows, address, row_step, vector_step, ahead, shift + v, sums),
                )
    store_block(projection, work, design, first)
