"""The rank and the answer of a small problem. `portable.elimination` explains the method.

`scaled` is the factor with each column over its rounding scale. `lines` has a line for each column:
what the basis leaves of it, then from vector `row_width` on its coefficients on the basis.
"""

import torch

from ....problem.tolerances import TIE
from ..simd.copying import reader_for
from ..simd.places import clear
from ..simd.stage import stage
from ..simd.vector import (
    LANES,
    Doubles,
    Vectors,
    address_of,
    doubles,
    integers,
    magnitude,
    splat,
    sqrt,
    sum_lanes,
    where,
)
from .least_norm import BASIS, DEPENDENT, OPEN, clean_table, table_of, try_units
from .record import Eliminations, Small
from .rows import transpose
from .shortcut import find_basis

read = reader_for(torch.float64)


@stage
def scale_columns(small: Small, work: Vectors, factor: Doubles, step: int, floors: Doubles) -> None:
    scaled, width = work + small.scaled, small.width | 1
    for v in range(small.width):
        floor, count = (
            read(address_of(floors + v * LANES), small.features - v * LANES),
            small.features + small.targets - v * LANES,
        )
        largest, squares = where(floor > 1e-300, floor, 1e-300), splat(0.0)
        for i in range(small.rows):
            scaled[i * width + v] = value = read(address_of(factor + (i * step + v * LANES)), count)
            largest = where(magnitude(value) > largest, magnitude(value), largest)
        shrink = 1.0 / largest
        for i in range(small.rows):
            scaled[i * width + v] = value = scaled[i * width + v] * shrink
            squares += value * value
        scale = sqrt(squares + (floor * shrink) * (floor * shrink))
        shrink = where(scale != 0.0, 1.0 / scale, 0.0)
        for i in range(small.rows):
            scaled[i * width + v] *= shrink
        work[small.scales + v], work[small.spreads + v] = (
            where(scale != 0.0, scale * largest, 1.0),
            sqrt(squares) * shrink,
        )


@stage
def eliminate(small: Small, work: Vectors, cutoff: float, max_rank: int) -> int:
    """Sort the columns into a basis and those that depend on it. Returns the rank."""
    features, columns, slots, width, step = (
        small.features,
        small.features + small.targets,
        small.slots,
        small.row_width,
        small.line_step,
    )
    status, order, variances = (
        integers(work + small.status),
        integers(work + small.order),
        doubles(work + small.variances),
    )
    clear(work + small.lines, (columns + 1) * step)
    transpose(doubles(work + small.scaled), small.width | 1, doubles(work + small.lines), step, columns, small.rows)
    for c in range(columns):
        status[c] = OPEN
    rank, dependents, inverse, pivot = 0, 0, 0.0, work + (small.lines + columns * step)  # zeros, for the first round
    while True:
        best, best_squares = -1, 0.0
        for c in range(columns):
            if status[c] != OPEN:
                continue
            line, even, odd = work + (small.lines + c * step), splat(0.0), splat(0.0)
            for v in range(0, width, 2):
                even, odd = even + line[v] * pivot[v], odd + line[v + 1] * pivot[v + 1]
            share, even, odd, sizes = sum_lanes(even + odd) * inverse, splat(0.0), splat(0.0), splat(0.0)
            for v in range(0, width, 2):
                line[v], line[v + 1] = a, b = line[v] - pivot[v] * share, line[v + 1] - pivot[v + 1] * share
                even, odd = even + a * a, odd + b * b
            for v in range(width, width + (rank + LANES - 1) // LANES):
                line[v] = a = line[v] - pivot[v] * share
                sizes += magnitude(a)
            if c >= features:
                continue
            squares, size = sum_lanes(even + odd), 1.0 + sum_lanes(sizes)
            if squares <= (cutoff * size) ** 2 or rank >= min(max_rank, slots):
                dependents += 1
                status[c], order[features - dependents] = DEPENDENT, c
                clean_table(small, work, c, rank, squares, size)
            elif squares * (1 - TIE * c) > best_squares * (1 - TIE * best):
                best, best_squares = c, squares
        if best < 0:
            return rank
        pivot, inverse = work + (small.lines + best * step), 1.0 / best_squares
        status[best], order[rank], doubles(pivot + width)[rank], variances[rank] = BASIS, best, -1.0, 0.0
        rank += 1
        for i in range(rank):
            variances[i] += doubles(pivot + width)[i] ** 2 * inverse


@stage
def solve_small(
    small: Small, work: Vectors, factor: Doubles, step: int, floors: Doubles, cutoff: float, slack: float,
    max_rank: int, coef: Doubles, coef_step: int,
) -> int:  # fmt: skip
    """Fill a line of `coef` for each target, and return the rank. These steps count numbers."""
    features, order, scales = small.features, integers(work + small.order), doubles(work + small.scales)
    scale_columns(small, work, factor, step, floors)
    # A square factor of too few rows may be those rows themselves, and no triangle.
    rank = find_basis(small, work, cutoff, max_rank) if small.triangular and max_rank >= features else -1
    if rank < 0:
        rank = eliminate(small, work, cutoff, max_rank)
    for k in range(small.targets):  # the answer on the basis alone, should no attempt hold
        basic = table_of(small, work, features + k)
        for j in range(features):
            coef[k * coef_step + order[j]] = basic[j] * (scales[features + k] / scales[order[j]]) if j < rank else 0.0
    for attempt in range(3 if 0 < rank < features else 0):
        if try_units(small, work, rank, attempt, cutoff, slack, coef, coef_step):
            break
    return rank


@stage
def least_norm(job: Eliminations, work: Vectors, task: int, fresh: bool) -> None:
    """The kernel of `Backend.least_norm`. A task is `task_size` consecutive problems."""
    small = job.small
    features, columns = small.features, small.features + small.targets
    for i in range(task * job.task_size, min((task + 1) * job.task_size, job.count)):
        factor, floors = doubles(job.factor) + i * small.rows * columns, doubles(job.floors) + i * features
        cutoff, slack, most = doubles(job.cutoffs)[i], doubles(job.slacks)[i], integers(job.max_ranks)[i]
        coef = doubles(job.coef) + i * small.targets * features
        integers(job.ranks)[i] = solve_small(small, work, factor, columns, floors, cutoff, slack, most, coef, features)
