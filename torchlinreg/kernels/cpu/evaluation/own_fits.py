"""The stages of `evaluation` for rows that each have a fit of their own, as in groups and windows."""

import math
from functools import cache
from typing import Any

import torch

from ..simd.copying import reader_for
from ..simd.stage import ask_at, call_at, stage, variant_name
from ..simd.vector import LANES, Vectors, address_of, doubles, integers, singles, sum_lanes
from .record import CENTRE, COEF, INTERCEPT, LEVEL, Evaluation, X

# Up to this many features, scalars multiply faster than vectors.
MAX_SCALAR_FEATURES = 3

_read_doubles = reader_for(torch.float64)


@stage
def check_fits(job: Evaluation, work: Vectors, first: int, count: int, lines: int) -> None:
    """Look for edits in `count` consecutive fits."""
    bases, steps = integers(work), (job.coef_fit, job.centre_fit, job.level_fit, job.intercept_fit)
    for line in range(lines):
        addresses = (
            bases[COEF] + first * job.coef_fit + line * job.coef_line,
            bases[CENTRE] + first * job.centre_fit + line * job.centre_line,
            bases[LEVEL] + first * job.level_fit + line * job.level_line,
            bases[INTERCEPT] + first * job.intercept_fit + line * job.intercept_line,
        )
        if ask_at(job.any_edited, (*addresses, *steps, count, job.features, job.tolerance)):
            job.edited = 1


@stage
def find_fits(job: Evaluation, work: Vectors, row: int, rows: int, lines: int) -> None:
    """Note each row's fit, which is negative if it has none, and look for edits in those fits."""
    fits, labels, table = integers(work + job.at_fits), integers(job.labels) + row, integers(job.table)
    if not job.table:
        first = row - job.lag
        for n in range(rows):
            fits[n] = first + n
        if job.intercept:
            check_fits(job, work, max(first, 0), min(rows, first + rows), lines)
        return
    lowest, highest = job.lowest, job.lowest + (job.table_size - 1)
    for n in range(rows):
        fits[n] = table[labels[n] - lowest] if lowest <= labels[n] <= highest else -1
        if fits[n] < 0:
            fits[n], job.unknown_label = 0, 1
    if job.intercept and job.rows < job.fits:
        for n in range(rows):
            check_fits(job, work, fits[n], 1, lines)
    elif job.intercept and row == 0:  # groups that are fewer than the rows are all checked at once
        check_fits(job, work, 0, job.fits, lines)


@cache
def own_rises_for(dtype: torch.dtype, few: int) -> Any:
    """`dtype` is the model's. `few` is the number of features if that is too small for vectors, and else 0."""
    read, item, numbers = reader_for(dtype), dtype.itemsize, singles if dtype is torch.float32 else doubles

    def own_rises(job: Evaluation, work: Vectors, row: int, rows: int, lines: int) -> None:
        """Fill the tile's `base`, and its `rise` with the offset added. That is NaN for a row with no fit."""
        find_fits(job, work, row, rows, lines)
        bases, fits, features = integers(work), integers(work + job.at_fits), few or job.features
        tile, whole = doubles(work + job.at_x), (features - 1) // LANES * LANES
        coef_step, centre_step, level_step, left = job.coef_fit, job.centre_fit, job.level_fit, features - whole
        for line in range(lines):
            if line == 0 or job.x_line:
                source = bases[X] + line * job.x_line + row * job.x_row
                call_at(job.copy_x, (source, job.x_row, job.x_column, address_of(tile), 8 * features, rows, features))
            rise = doubles(work + (job.at_rise + line * job.step))
            base = doubles(work + (job.at_base + line * job.step))
            coefs, centres = bases[COEF] + line * job.coef_line, bases[CENTRE] + line * job.centre_line
            levels = bases[LEVEL] + line * job.level_line
            for n in range(rows):
                fit, x = max(fits[n], 0), tile + n * features
                coef, centre = coefs + fit * coef_step, centres + fit * centre_step
                level = numbers(levels + fit * level_step)
                total = 1.0 * level[1] if fits[n] >= 0 else math.nan
                for j in range(few):
                    total += (x[j] - numbers(centre)[j]) * numbers(coef)[j]
                if not few:
                    sums = _read_doubles(address_of(x + whole), left) - read(centre + whole * item, left)
                    sums *= read(coef + whole * item, left)
                    for j in range(0, whole, LANES):
                        gaps = _read_doubles(address_of(x + j), LANES) - read(centre + j * item, LANES)
                        sums += gaps * read(coef + j * item, LANES)
                    total += sum_lanes(sums)
                rise[n], base[n] = total, level[0]

    return stage(own_rises, variant_name(dtype, few))
