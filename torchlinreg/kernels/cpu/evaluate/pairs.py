"""The kernel that takes each row with a fit of its own, for the models of groups and of windows.

An item is one segment of the rows of one series; a table of groups is one series. For a score, each
segment keeps tallies (TALLY, K) for each slot, which is a group or a series.
"""

import ctypes
import math
from functools import cache
from typing import Annotated, Any

import torch
from numba.extending import register_jitable

from ..simd.copying import reader_for
from ..simd.job import integer_fields, record_type
from ..simd.stage import ask_at, call_at, stage, variant_name
from ..simd.vector import LANES, Doubles, Vectors, address_of, doubles, integers, singles, sum_lanes
from .record import MSE, R2, RESIDUALS

OPERANDS = "x", "y", "weights", "coef", "centre", "level", "intercept", "counts"
X, Y, WEIGHTS, COEF, CENTRE, LEVEL, INTERCEPT, COUNTS, OPERAND_COUNT = range(9)
# A tally: of y it has an anchor from the heavier rows, the mean less that, and the squares about the mean.
WEIGHT, ERRORS, ANCHOR, MEAN, SPREAD, TALLY = range(6)
# Up to this many features, scalars multiply faster than vectors.
MAX_FEW = 3


class PairsRecord(ctypes.Structure):
    """Steps are in bytes: from one row or fit to the next, and from one column of X or target to the next.

    `axes` points to the size and the operands' steps of each batch dimension, innermost first. With
    `labels`, a row's fit is `table[label - lowest]`; else it is the row's own number less `lag`.
    `declined` is set for an unknown label, and for a score of data that is not finite. If there is an
    intercept, the stage `any_edited` looks at the fits, and `edited` ends the job.
    """

    _fields_ = integer_fields(
        f"{' '.join(OPERANDS)} {' '.join(f'{name}_row {name}_column' for name in OPERANDS)} axes axis_count "
        "kind omit features targets rows lag min_rows labels lowest table table_size "
        "find_rises copy_x copy_y copy_weights copy_out out out_item declined any_edited edited "
        "tile_rows segments segment_rows items task_size slots tallies "
        # The work space, in doubles. It starts with the addresses of the operands for the current series.
        "at_x at_fits at_weights at_y at_rise at_base"
    )
    _fields_ += [("tolerance", ctypes.c_double)]


Pairs = Annotated[Any, record_type(PairsRecord)]


_read_doubles = reader_for(torch.float64)


@cache
def rises_for(dtype: torch.dtype, few: int, one_target: int) -> Any:
    """`few` is the number of features if that is too small for vectors, and else 0."""
    read, item, numbers = reader_for(dtype), dtype.itemsize, singles if dtype is torch.float32 else doubles

    def find_rises(job: Pairs, work: Doubles, rows: int) -> None:
        """A prediction is rise + base. It is NaN for a row with no fit."""
        bases, fits, features, targets = (
            integers(work),
            integers(work + job.at_fits),
            few or job.features,
            1 if one_target else job.targets,
        )
        tile, rise, base, whole = (
            work + job.at_x,
            work + job.at_rise,
            work + job.at_base,
            (features - 1) // LANES * LANES,
        )
        coefs, centres, levels = bases[COEF], bases[CENTRE], bases[LEVEL]
        by_fit, by_target = (
            (job.coef_row, job.centre_row, job.level_row),
            (job.coef_column, job.centre_column, job.level_column),
        )
        for n in range(rows):
            fit, x, blank = max(fits[n], 0), tile + n * features, -0.0 if fits[n] >= 0 else math.nan
            coef, centre, level = coefs + fit * by_fit[0], centres + fit * by_fit[1], levels + fit * by_fit[2]
            for k in range(targets):
                total = blank + numbers(level)[1]
                for j in range(few):
                    total += (x[j] - numbers(centre)[j]) * numbers(coef)[j]
                if not few:
                    left = features - whole
                    sums = _read_doubles(address_of(x + whole), left) - read(centre + whole * item, left)
                    sums *= read(coef + whole * item, left)
                    for j in range(0, whole, LANES):
                        gaps = _read_doubles(address_of(x + j), LANES) - read(centre + j * item, LANES)
                        sums += gaps * read(coef + j * item, LANES)
                    total += sum_lanes(sums)
                rise[n * targets + k], base[n * targets + k] = total, numbers(level)[0]
                coef, centre, level = coef + by_target[0], centre + by_target[1], level + by_target[2]

    return stage(find_rises, variant_name(dtype, few, one_target))


@register_jitable(forceinline=True)
def _add_spread(tally: Any, step: int, weight: float, anchor: float, mean: float, spread: float) -> None:
    """As `scores.join` does for vectors. The tally's numbers lie `step` apart, and its weight is left as it was."""
    before = tally[WEIGHT * step]
    gap, share = (anchor - tally[ANCHOR * step]) + (mean - tally[MEAN * step]), 1.0 / (before + weight)
    tally[SPREAD * step] += spread + before * share * weight * gap * gap
    if weight > before:
        tally[ANCHOR * step], tally[MEAN * step] = anchor, mean - before * share * gap
    else:
        tally[MEAN * step] += weight * share * gap


@stage
def counts_row(job: Pairs, work: Doubles, n: int, k: int) -> bool:
    """Whether a row of positive weight whose residual is not finite enters its score. It may decline the job."""
    x, y, fit = (
        work + (job.at_x + n * job.features),
        work[job.at_y + n * job.targets + k],
        integers(work)[job.at_fits + n],
    )
    gap, finite = y != y, abs(y) < math.inf
    for c in range(job.features):
        gap, finite = gap or x[c] != x[c], finite and abs(x[c]) < math.inf
    if work[job.at_rise + n * job.targets + k] == math.inf or not (finite or (gap and job.omit)):
        job.declined = 1
    counts = integers(integers(work)[COUNTS] + max(fit, 0) * job.counts_row + k * job.counts_column)
    return finite and fit >= 0 and counts[1] >= job.min_rows


@stage
def weigh_rows(job: Pairs, work: Doubles, rows: int) -> None:
    """`rise` becomes the weighted squared residuals, and `base` their weights."""
    y, squares, weights, given, targets = (
        work + job.at_y,
        work + job.at_rise,
        work + job.at_base,
        work + job.at_weights,
        job.targets,
    )
    size, finite, valid = rows * targets, True, True
    for i in range(size):
        squares[i] = square = ((y[i] - weights[i]) - squares[i]) ** 2
        weights[i], finite = 1.0, finite & (square < math.inf)
    if job.weights:
        for n in range(rows):
            weights[n], valid = given[n], valid & (given[n] >= 0.0) & (given[n] < math.inf)
        for n in range(rows if targets > 1 else 0):
            for k in range(targets):
                weights[n * targets + k] = given[n]
    for i in range(0 if finite else size):
        if not (squares[i] < math.inf or (weights[i] > 0.0 and counts_row(job, work, i // targets, i % targets))):
            squares[i] = weights[i] = 0.0
    for i in range(size if job.weights else 0):
        squares[i] *= weights[i]
    if not valid:
        job.declined = 1


def _add_up(values: Doubles, count: int) -> float:
    total = 0.0
    for i in range(count):
        total += values[i]
    return total


add_up = stage(_add_up, reorder=True)


@stage
def add_rows(job: Pairs, work: Doubles, rows: int, tallies: Doubles) -> None:
    fits, y, squares, weights = integers(work + job.at_fits), work + job.at_y, work + job.at_rise, work + job.at_base
    targets, with_spread, step = job.targets, job.kind == R2, TALLY * job.targets if job.labels else 0
    if targets == 1 and not (step or with_spread):
        tallies[WEIGHT], tallies[ERRORS] = (
            tallies[WEIGHT] + add_up(weights, rows),
            tallies[ERRORS] + add_up(squares, rows),
        )
        return
    for n in range(rows):
        tally, first = tallies + max(fits[n], 0) * step, n * targets
        for k in range(targets if with_spread else 0):
            if weights[first + k] > 0.0:
                _add_spread(tally + k, targets, weights[first + k], y[first + k], 0.0, 0.0)
        if targets == 1:
            tally[WEIGHT], tally[ERRORS] = tally[WEIGHT] + weights[n], tally[ERRORS] + squares[n]
            continue
        for k in range(targets):
            tally[WEIGHT * targets + k] += weights[first + k]
            tally[ERRORS * targets + k] += squares[first + k]


@stage
def load_rows(job: Pairs, work: Doubles, row: int, rows: int) -> None:
    """Fill the tile with the rows' fits and their data."""
    bases, fits, labels, table = integers(work), integers(work + job.at_fits), integers(job.labels), integers(job.table)
    lowest, highest, lag = job.lowest, job.lowest + (job.table_size - 1), job.lag
    for n in range(rows if job.labels else 0):
        fits[n] = table[labels[row + n] - lowest] if lowest <= labels[row + n] <= highest else -1
        if fits[n] < 0:
            job.declined = 1
    for n in range(0 if job.labels else rows):
        fits[n] = row + n - lag
    x, y, weights = bases[X] + row * job.x_row, bases[Y] + row * job.y_row, bases[WEIGHTS] + row * job.weights_row
    call_at(job.copy_x, (x, job.x_row, job.x_column, address_of(work + job.at_x), 8 * job.features, rows, job.features))
    if job.y:
        call_at(
            job.copy_y, (y, job.y_row, job.y_column, address_of(work + job.at_y), 8 * job.targets, rows, job.targets)
        )
    if job.weights:
        call_at(job.copy_weights, (weights, 0, job.weights_row, address_of(work + job.at_weights), 0, 1, rows))


@stage
def check_fits(job: Pairs, work: Doubles, first: int, count: int) -> None:
    bases, steps = integers(work), (job.coef_row, job.centre_row, job.level_row, job.intercept_row)
    for k in range(job.targets):
        fits = (
            bases[COEF] + first * job.coef_row + k * job.coef_column,
            bases[CENTRE] + first * job.centre_row + k * job.centre_column,
            bases[LEVEL] + first * job.level_row + k * job.level_column,
            bases[INTERCEPT] + first * job.intercept_row + k * job.intercept_column,
        )
        if ask_at(job.any_edited, (*fits, *steps, count, job.features, job.tolerance)):
            job.edited = 1


@stage
def check_tile(job: Pairs, work: Doubles, row: int, rows: int) -> None:
    """Look for edits in the fits that these rows take. Groups that are fewer than the rows are all checked at once."""
    if not job.labels:
        check_fits(job, work, max(row - job.lag, 0), min(rows, row + rows - job.lag))
    elif job.rows < job.slots:
        for n in range(rows):
            check_fits(job, work, max(integers(work)[job.at_fits + n], 0), 1)
    elif row == 0:
        check_fits(job, work, 0, job.slots)


@stage
def pair_rows(job: Pairs, work: Doubles, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive items."""
    bases, rise, base, y = integers(work), work + job.at_rise, work + job.at_base, work + job.at_y
    for item in range(task * job.task_size, min((task + 1) * job.task_size, job.items)):
        series, segment = divmod(item, job.segments)
        rest, axes = series, integers(job.axes)
        for operand in range(OPERAND_COUNT):
            bases[operand] = integers(job)[operand]
        for axis in range(job.axis_count):
            rest, i = divmod(rest, axes[axis * (1 + OPERAND_COUNT)])
            for operand in range(OPERAND_COUNT):
                bases[operand] += i * axes[axis * (1 + OPERAND_COUNT) + 1 + operand]
        tallies = doubles(job.tallies) + (segment * job.slots + series) * job.targets * TALLY
        for i in range(0 if job.kind < MSE else job.targets * TALLY * (job.slots if job.labels else 1)):
            tallies[i] = 0.0
        stop = min((segment + 1) * job.segment_rows, job.rows)
        for row in range(segment * job.segment_rows, stop, job.tile_rows):
            rows = min(job.tile_rows, stop - row)
            load_rows(job, work, row, rows)
            if job.intercept:
                check_tile(job, work, row, rows)
            if job.edited:
                return
            call_at(job.find_rises, (job, work, rows))
            if job.kind >= MSE:
                weigh_rows(job, work, rows)
                add_rows(job, work, rows, tallies)
                continue
            residuals, out = job.kind == RESIDUALS, job.out + (series * job.rows + row) * job.targets * job.out_item
            for i in range(rows * job.targets):
                rise[i] = (y[i] - base[i]) - rise[i] if residuals else rise[i] + base[i]
            call_at(job.copy_out, (address_of(rise), 0, 8, out, 0, 1, rows * job.targets))


@stage
def finish_tallies(job: Pairs, unused: Vectors, task: int, fresh: bool) -> None:
    """Join the segments. Without any weight, or for R² of a constant, the score is NaN."""
    targets, count = job.targets, job.slots * job.targets
    for i in range(count):
        tally = doubles(job.tallies) + (i // targets * TALLY * targets + i % targets)
        for segment in range(1, job.segments):
            other = tally + segment * count * TALLY
            weight = other[WEIGHT * targets]
            if weight > 0.0:
                _add_spread(
                    tally, targets, weight, other[ANCHOR * targets], other[MEAN * targets], other[SPREAD * targets]
                )
                tally[WEIGHT * targets] += weight
                tally[ERRORS * targets] += other[ERRORS * targets]
        divisor = tally[SPREAD * targets] if job.kind == R2 else tally[WEIGHT * targets]
        ratio = tally[ERRORS * targets] / divisor if divisor != 0.0 else math.nan
        tally[0] = 1.0 - ratio if job.kind == R2 else ratio
    call_at(job.copy_out, (job.tallies, 8 * TALLY * targets, 8, job.out, targets * job.out_item, job.slots, targets))
