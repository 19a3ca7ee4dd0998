"""The kernels for cross-validation by Cholesky, with a ridge in each lane.

The rows are cut into pieces, each within one fold. After `find_shifts`, `sum_pieces` sums the
products of each piece. `validate` adds up those outside a piece's fold, or all for leave-one-out,
solves for LANES ridges, and predicts the piece. To be summed or predicted, its rows lie in the lanes.
"""

import ctypes
import math
from typing import Annotated, Any

from numba.extending import register_jitable

from .lanes.cholesky import factor, solve, substitute
from .lanes.products import add_gram
from .lanes.tile import estimate_shift, load_tile, prepare, shift_tile
from .simd.job import CONTRACTION, RIDGE, UNSETTLED_COUNT, JobRecord, integer_fields, record_type
from .simd.places import clear, locate
from .simd.stage import stage
from .simd.vector import BLOCK, LANES, Doubles, Vectors, any_lane, doubles, fetch_add, integers, splat, sum_lanes, where


class FoldRecord(ctypes.Structure):
    """`pieces` is (segments, 3): a start, a stop and a fold. `shifts` is (count, columns), and `sums`
    (count, segments, the size of `gram`).

    `errors` (count, segments, ridge_count, K) gets each piece's share of the mean errors, or NaN if
    that is not certified. The work space has room for a task's `totals` (LANES, K), two ridges' `gains`
    (2, tile_rows) and, for leave-one-out, the `inverses` of the factors (LANES / 2, triangle, 2).
    """

    _fields_ = [
        ("job", JobRecord),
        *integer_fields("pieces one_out ridges ridge_count groups group_size shifts sums errors totals gains inverses"),
    ]


Folds = Annotated[Any, record_type(FoldRecord)]


@stage
def next_rows(folds: Folds, work: Vectors, row: int, stop: int) -> int:
    """Load and shift a tile. Returns how many rows each lane got."""
    rows = max(1, min(folds.job.at.tile_rows, (stop - row) // LANES))
    shift_tile(folds.job, work, rows, load_tile(folds.job, work, row, rows, rows, stop))
    return rows


@stage
def start_problem(folds: Folds, work: Vectors, problem: int, fresh: bool) -> None:
    job = folds.job
    if fresh:
        prepare(job, work)
    locate(job, work, problem, 0)
    for c in range(job.at.columns):
        work[job.at.shift + c] = splat(doubles(folds.shifts)[problem * job.at.columns + c])


@stage
def find_shifts(folds: Folds, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive problems. A shift comes from the first tile that has a usable row."""
    job = folds.job
    shift, no_rows = work + job.at.shift, work + job.at.scratch
    if fresh:
        prepare(job, work)
    for problem in range(task * job.task_size, min((task + 1) * job.task_size, job.count)):
        locate(job, work, problem, 0)
        clear(shift, job.at.columns)
        row, heaviest, no_rows[0] = 0, 0, splat(0.0)
        while job.intercept and row < job.rows and not any_lane(shift[0] != 0.0):
            rows = max(1, min(job.at.tile_rows if row else job.shift_rows, (job.rows - row) // LANES))
            load_tile(job, work, row, rows, rows, job.rows)
            estimate_shift(job, work, rows, no_rows)
            row += rows * LANES
        for lane in range(LANES):
            heaviest = lane if doubles(shift)[lane] > doubles(shift)[heaviest] else heaviest
        for c in range(job.at.columns):
            doubles(folds.shifts)[problem * job.at.columns + c] = doubles(shift + c)[heaviest]


@stage
def sum_pieces(folds: Folds, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive pieces."""
    job, gram = folds.job, work + folds.job.at.gram
    size, first = job.at.gram_rows * job.at.gram_step, task * job.task_size
    for item in range(first, min(first + job.task_size, job.count * job.segments)):
        start_problem(folds, work, item // job.segments, fresh and item == first)
        piece = integers(folds.pieces) + 3 * (item % job.segments)
        clear(gram, size)
        row = piece[0]
        while row < piece[1]:
            rows = next_rows(folds, work, row, piece[1])
            add_gram(job, work, rows, 0, job.at.columns, gram)
            row += rows * LANES
        for i in range(size):
            doubles(folds.sums)[item * size + i] = sum_lanes(gram[i])


@stage
def train(folds: Folds, work: Vectors, problem: int, fold: int) -> float:
    """Solve for the ridges in the work space. Returns the weight of all the problem's rows."""
    job, weight = folds.job, 0.0
    size, gram = job.at.gram_rows * job.at.gram_step, work + job.at.gram
    total = doubles(gram)
    for i in range(size):
        total[i] = 0.0
    for piece in range(job.segments):
        sums = doubles(folds.sums) + (problem * job.segments + piece) * size
        weight += sums[0]
        for i in range(size if folds.one_out or integers(folds.pieces)[3 * piece + 2] != fold else 0):
            total[i] += sums[i]
    for i in range(size - 1, -1, -1):
        gram[i] = splat(total[i])
    factor(job, work)
    solve(job, work, 0)
    return weight


@stage
def invert(folds: Folds, work: Vectors, ridges: int) -> None:
    """The factors' inverses, line by line, with two ridges side by side."""
    at = folds.job.at
    terms, step, lines = at.terms, at.gram_step, work + at.scratch
    for first in range(0, terms, BLOCK):
        height = min(BLOCK, terms - first)
        for c in range(height):
            for i in range(first, (terms + BLOCK - 1) // BLOCK * BLOCK):
                lines[c * step + i] = splat(1.0 if i == first + c else 0.0)
        substitute(work + at.gram, step, lines, height, first, terms)
        for lane in range(0, ridges, 2):
            out = doubles(work + folds.inverses) + lane * (terms * (terms + 1) // 2)
            for i in range(first, terms):
                for c in range(min(height, i + 1 - first)):
                    place, pair = i * (i + 1) + 2 * (first + c), doubles(lines + (c * step + i)) + lane
                    out[place], out[place + 1] = pair[0], pair[1]


@register_jitable(forceinline=True)
def _products(pairs: Any, spacing: int, rows: Any, step: int, length: int) -> Any:
    """Four vectors of rows times each of two lines, whose entries come in `pairs`."""
    a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = splat(0.0)
    for j in range(length):
        x, a, b = rows + j * step, pairs[j * spacing], pairs[j * spacing + 1]
        a0, a1, a2, a3 = a0 + a * x[0], a1 + a * x[1], a2 + a * x[2], a3 + a * x[3]
        b0, b1, b2, b3 = b0 + b * x[0], b1 + b * x[1], b2 + b * x[2], b3 + b * x[3]
    return a0, a1, a2, a3, b0, b1, b2, b3


@stage
def find_gains(folds: Folds, work: Vectors, rows: int, lane: int) -> None:
    """1 / (1 - leverage) for two ridges; NaN where the leverage's own error would show."""
    job = folds.job
    at, gains = job.at, work + folds.gains
    inverse = doubles(work + folds.inverses) + lane * (at.terms * (at.terms + 1) // 2)
    for n in range(0, rows, 4):
        p0 = p1 = p2 = p3 = q0 = q1 = q2 = q3 = splat(1.0)
        for i in range(1 - job.intercept, at.terms):
            z = _products(inverse + i * (i + 1), 2, work + (at.tile + n), at.tile_step, i + 1)
            p0, p1, p2, p3 = p0 - z[0] * z[0], p1 - z[1] * z[1], p2 - z[2] * z[2], p3 - z[3] * z[3]
            q0, q1, q2, q3 = q0 - z[4] * z[4], q1 - z[5] * z[5], q2 - z[6] * z[6], q3 - z[7] * z[7]
        p, q = gains + n, gains + (at.tile_rows + n)
        p[0], p[1], p[2], p[3], q[0], q[1], q[2], q[3] = p0, p1, p2, p3, q0, q1, q2, q3
    for side in range(2):
        own, error = gains + side * at.tile_rows, doubles(work + (at.state + CONTRACTION))[lane + side] + job.noise
        for n in range(rows):
            own[n] = where(own[n] > (1.0 - own[n]) * (error / job.first_accuracy), 1.0 / own[n], math.nan)


@stage
def add_errors(folds: Folds, work: Vectors, rows: int, lane: int, totals: Doubles) -> None:
    """Add the tile's squared errors for two ridges to `totals` (2, K)."""
    at = folds.job.at
    for k in range(at.targets):
        coef, first, second = doubles(work + (at.coef + k * at.terms)) + lane, splat(0.0), splat(0.0)
        for n in range(0, rows, 4):
            fitted = _products(coef, LANES, work + (at.tile + n), at.tile_step, at.terms)
            y, gains = work + (at.tile + (at.terms + k) * at.tile_step + n), work + (folds.gains + n)
            for i in range(4):
                a, b = (y[i] - fitted[i]) * gains[i], (y[i] - fitted[4 + i]) * gains[at.tile_rows + i]
                first, second = first + a * a, second + b * b
        totals[k] += sum_lanes(first)
        totals[at.targets + k] += sum_lanes(second)


@stage
def validate(folds: Folds, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive items, each of which is one piece with a group of up to LANES ridges."""
    job, totals = folds.job, doubles(work + folds.totals)
    at, first = job.at, task * job.task_size
    for n in range(2 * at.tile_rows):
        work[folds.gains + n] = splat(1.0)
    for item in range(first, min(first + job.task_size, job.count * job.segments * folds.groups)):
        place, group = divmod(item, folds.groups)
        piece, ridges = (
            integers(folds.pieces) + 3 * (place % job.segments),
            min(folds.group_size, folds.ridge_count - group * folds.group_size),
        )
        start_problem(folds, work, place // job.segments, fresh and item == first)
        for lane in range(LANES):
            doubles(work + (at.state + RIDGE))[lane] = doubles(folds.ridges)[
                group * folds.group_size + min(lane, ridges - 1)
            ]
        weight, row, certified = train(folds, work, place // job.segments, piece[2]), piece[0], True
        for k in range(at.targets):
            certified &= not any_lane(work[at.accepted + k] == 0.0)
        if certified and folds.one_out:
            invert(folds, work, ridges)
        clear(work + folds.totals, at.targets)
        while certified and row < piece[1]:
            rows = next_rows(folds, work, row, piece[1])
            row, padding = row + rows * LANES, -rows % 4
            for c in range(at.columns if padding else 0):
                clear(work + (at.tile + c * at.tile_step + rows), padding)
            for lane in range(0, ridges, 2):
                if folds.one_out:
                    find_gains(folds, work, rows + padding, lane)
                add_errors(folds, work, rows + padding, lane, totals + lane * at.targets)
        out = doubles(folds.errors) + (place * folds.ridge_count + group * folds.group_size) * at.targets
        for i in range(ridges * at.targets):
            certified &= totals[i] / weight < math.inf
            out[i] = totals[i] / weight if certified else math.nan
        if not certified:
            fetch_add(integers(job) + UNSETTLED_COUNT, 1)
