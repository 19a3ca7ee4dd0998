"""The kernel of `Backend.held_out_errors`. A vector holds consecutive rows of one column.

A tile of rows is centred and taken to the path's basis. Its leverages, and its predictions for each
ridge and target, are then matrix products.
"""

import ctypes
import math
from typing import Annotated, Any

from ..simd.job import VECTOR_BYTES, Operand, OperandRecord, integer_fields, record_type
from ..simd.matmul import WIDTH, multiply
from ..simd.places import clear
from ..simd.stage import call_at, stage
from ..simd.vector import LANES, Doubles, Vectors, address_of, doubles, splat, sqrt, sum_lanes, where

# The vectors of a tile's column, and their step. An odd one keeps the columns out of each other's cache sets.
TILE = 4 * WIDTH
STEP = TILE + 1
# So many targets are predicted by one product. Times any number of ridges, they fill its blocks.
TARGETS = LANES


class HeldOutRecord(ctypes.Structure):
    """A task is one of the `runs` of a problem's rows, with one of the `bands` of its targets.

    The fields of `RidgePath` and `LeaveOneOut` are the addresses of contiguous arrays, and `out` is
    (count, runs, ridges, targets). `filters` has `filter_count` lines: the ridges' own, or fewer of
    which theirs are combinations, given by `mix` (count, ridges, filter_count).
    """

    _fields_ = [
        *((name, OperandRecord) for name in ("x", "y", "weights")),
        *integer_fields("rows features targets rank ridges filter_count runs run_rows bands band_targets"),
        *integer_fields("shift drift basis filters cross of_intercept min_complement ridge_filters mix out"),
        # Where things lie in the work space, in vectors. It starts with the weights and their roots.
        *integer_fields("at_tile at_scores at_factors at_coef at_fitted at_mixed"),
    ]


HeldOut = Annotated[Any, record_type(HeldOutRecord)]


@stage
def read_columns(source: Operand, problem: int, row: int, rows: int, first: int, columns: int, out: Vectors) -> None:
    address = source.address + problem * source.batch_step + row * source.row_step + first * source.column_step
    steps = source.column_step, source.row_step
    call_at(source.read, (address, steps[0], steps[1], address_of(out), STEP * VECTOR_BYTES, columns, rows))


@stage
def centre(job: HeldOut, roots: Vectors, width: int, problem: int, first: int, columns: int, tile: Vectors) -> None:
    """Take columns of [X y] about their means, times the roots of the weights. Absent rows become 0."""
    place = problem * (job.features + job.targets) + first
    for c in range(columns):
        shift, drift, column = doubles(job.shift)[place + c], doubles(job.drift)[place + c], tile + c * STEP
        for v in range(width):
            column[v] = where(roots[v] != 0.0, (column[v] - shift - drift) * roots[v], 0.0)


@stage
def find_factors(job: HeldOut, work: Vectors, width: int, problem: int) -> None:
    """1 / (1 - leverage) for each ridge and row."""
    squares, scores, factors, rank = work + job.at_tile, work + job.at_scores, work + job.at_factors, job.rank
    for j in range(rank):
        for i in range(j * STEP, j * STEP + width):
            squares[i] = scores[i] * scores[i]
    filters = doubles(job.ridge_filters) + problem * job.ridges * rank
    multiply(filters, rank, 1, squares, STEP, factors, STEP, job.ridges, rank, width, 1.0, False)
    of_intercept = doubles(job.of_intercept)[problem]
    for a in range(job.ridges):
        least, own = doubles(job.min_complement)[problem * job.ridges + a], factors + a * STEP
        for v in range(width):
            complement = (1.0 - work[v] * of_intercept) - own[v]
            own[v] = where(complement >= least, 1.0 / complement, math.nan)


@stage
def predict(job: HeldOut, work: Vectors, width: int, problem: int, first: int, targets: int) -> None:
    """A line of fitted values for each of these targets and each filter."""
    rank, count, coef = job.rank, job.filter_count, doubles(work + job.at_coef)
    for k in range(targets):
        cross = doubles(job.cross) + (problem * job.targets + first + k) * rank
        for q in range(count):
            filters, line = doubles(job.filters) + (problem * count + q) * rank, coef + (k * count + q) * rank
            for j in range(rank):
                line[j] = filters[j] * cross[j]
    scores, fitted = work + job.at_scores, work + job.at_fitted
    multiply(coef, rank, 1, scores, STEP, fitted, STEP, targets * count, rank, width, 1.0, False)


@stage
def add_squares(job: HeldOut, work: Vectors, width: int, y: Vectors, fitted: Vectors, totals: Doubles) -> None:
    """One target's squared residuals, for each ridge."""
    factors, one_out = work + job.at_factors, job.of_intercept != 0
    for a in range(job.ridges):
        squares = splat(0.0)
        for v in range(width):
            residual = y[v] - fitted[a * STEP + v]
            if one_out:
                residual *= factors[a * STEP + v]
            squares += residual * residual
        totals[a * job.targets] += sum_lanes(squares)


@stage
def sum_errors(job: HeldOut, work: Vectors, task: int, fresh: bool) -> None:
    place, band = divmod(task, job.bands)
    problem, run = divmod(place, job.runs)
    features, rank, ridges, count = job.features, job.rank, job.ridges, job.filter_count
    first, start = band * job.band_targets, run * job.run_rows
    last, stop = min(first + job.band_targets, job.targets), min(start + job.run_rows, job.rows)
    roots, tile, mixed, totals = work + STEP, work + job.at_tile, work + job.at_mixed, doubles(job.out)
    totals, basis = totals + place * ridges * job.targets, doubles(job.basis) + problem * rank * features
    for a in range(ridges):
        for k in range(first, last):
            totals[a * job.targets + k] = 0.0
    for row in range(start, stop, TILE * LANES):
        rows = min(TILE * LANES, stop - row)
        width = (rows + LANES - 1) // LANES
        clear(work, width)
        if job.weights.address:
            read_columns(job.weights, problem, row, rows, 0, 1, work)
        for n in range(0 if job.weights.address else rows):
            doubles(work)[n] = 1.0
        for v in range(width):
            roots[v] = sqrt(work[v])
        read_columns(job.x, problem, row, rows, 0, features, tile)
        centre(job, roots, width, problem, 0, features, tile)
        multiply(basis, features, 1, tile, STEP, work + job.at_scores, STEP, rank, features, width, 1.0, False)
        if job.of_intercept:
            find_factors(job, work, width, problem)
        for target in range(first, last, TARGETS):
            targets = min(TARGETS, last - target)
            read_columns(job.y, problem, row, rows, target, targets, tile)
            centre(job, roots, width, problem, features + target, targets, tile)
            predict(job, work, width, problem, target, targets)
            for k in range(targets):
                fitted = work + (job.at_fitted + k * count * STEP)
                if job.mix:
                    mix = doubles(job.mix) + problem * ridges * count
                    multiply(mix, count, 1, fitted, STEP, mixed, STEP, ridges, count, width, 1.0, False)
                add_squares(job, work, width, tile + k * STEP, mixed if job.mix else fitted, totals + (target + k))
