"""Solve the running QR factors by back substitution, certify their rank, and write the `Solution`."""

import ctypes
import math
from typing import Annotated, Any

from ....problem.solution import UNSETTLED
from ....problem.tolerances import RANGE, RANK_MARGIN
from ..dense.record import EliminationRecord
from ..simd.job import RANK, RIDGE, USABLE, JobRecord, integer_fields, record_type
from ..simd.stage import call_at, stage
from ..simd.vector import LANES, Integers, Vectors, any_lane, doubles, integers, singles, splat, to_single, where
from .factors import COUNT, WEIGHT


class SolveRecord(ctypes.Structure):
    """`results` lies in the work space, and holds the parts of a `Solution` for `depth` windows, part after part.
    If the job has only some of the solution's `all_targets`, the depth is 1.

    `low_rank` is that module's stage, which works from `scratch` on, or 0 to leave low rank unsettled.
    `not_finite` is the rank that marks a window with a bad value.
    """

    _fields_ = [
        ("job", JobRecord),
        ("small", EliminationRecord),
        *integer_fields("min_rows not_finite all_targets depth results low_rank scratch"),
        ("slack", ctypes.c_double),
    ]


Solver = Annotated[Any, record_type(SolveRecord)]


@stage
def invert(solver: Solver, work: Vectors, factor: Vectors) -> None:
    """Put the diagonal of the inverse Gram matrix in `inverse`, given the reciprocals of R's in `centred`."""
    at = solver.job.at
    features, width, row = at.features, at.columns - 1, work + at.scratch
    for j in range(features):  # row j of R's inverse
        for c in range(j, features):
            row[c] = splat(1.0 if c == j else -0.0)
        squares = splat(0.0)
        for i in range(j, features):
            value, R = row[i] * work[at.centred + i], factor + (i + 1) * width
            squares += value * value
            for c in range(i + 1, features):
                row[c] -= value * R[c]
        work[at.inverse + j] = squares


@stage
def certify(solver: Solver, work: Vectors, factor: Vectors) -> bool:
    """Put D in the RANK where that is surely the rank, and else UNSETTLED. Returns whether all that are wanted are.

    It is `tolerances.judge_design`'s test, with the sum of D roots bounded by the root of D times the sum.
    """
    job = solver.job
    features, width, inverse = job.at.features, job.at.columns - 1, work + job.at.inverse
    origin, totals = factor + (features + 1) * width, factor + (features + 3) * width
    fragility, magnitude = splat(0.0), 1.0 / totals[WEIGHT]
    for j in range(features):
        scale = totals[WEIGHT] * origin[j] * origin[j]
        for i in range(1, j + 2):
            scale += factor[i * width + j] * factor[i * width + j]
        fragility, magnitude = fragility + inverse[j] * scale, magnitude + inverse[j]
    full_rank = fragility * (features * job.cutoff * job.cutoff) < RANK_MARGIN * RANK_MARGIN
    determined = (totals[COUNT] > features + job.intercept - 0.5) | (work[job.at.state + RIDGE] > 0.0)
    work[job.at.state + RANK] = where(full_rank & determined & (magnitude < RANGE), float(features), float(UNSETTLED))
    return not any_lane((work[job.at.state + RANK] < 0.0) & (totals[COUNT] > solver.min_rows - 0.5))


@stage
def solve(solver: Solver, work: Vectors, factor: Vectors, slot: int, grown: bool) -> None:
    """Find the slopes and the rank. If the window has only `grown`, the last inverse bounds the new one."""
    at = solver.job.at
    features, width, reciprocals = at.features, at.columns - 1, work + at.centred
    slopes = work + (solver.results + slot * at.targets * features)
    for j in range(features):
        reciprocals[j] = 1.0 / factor[(j + 1) * width + j]
    for k in range(at.targets):
        coef = slopes + k * features
        for j in range(features - 1, -1, -1):
            R = factor + (j + 1) * width
            value = R[features + k]
            for c in range(features - 1, j, -1):
                value -= R[c] * coef[c]
            coef[j] = value * reciprocals[j]
    if grown and certify(solver, work, factor):
        return
    invert(solver, work, factor)
    if not certify(solver, work, factor) and solver.low_rank:
        call_at(solver.low_rank, (solver, work, factor, slopes))


@stage
def finish(solver: Solver, work: Vectors, factor: Vectors, slot: int) -> None:
    """Fill in the other results, which are NaN with too few rows or with data that is not finite.

    A lane's `accepted` becomes 0 if a target is unsettled, and its USABLE if one is not finite.
    """
    job, depth = solver.job, solver.depth
    features, targets, width = job.at.features, job.at.targets, job.at.columns - 1
    origin, totals, drift = factor + (features + 1) * width, factor + (features + 3) * width, work + job.at.raw
    slopes = work + solver.results
    intercepts = slopes + depth * targets * features
    centres = intercepts + depth * targets
    levels = centres + depth * features
    counts, centre, poison = levels + 2 * depth * targets, centres + slot * features, totals[WEIGHT] * 0.0
    for j in range(features):
        centre[j] = to_single(origin[j]) if job.single else origin[j]
        drift[j], poison = (origin[j] - centre[j]) + origin[width + j], poison + origin[j] * 0.0
    enough, rank = totals[COUNT] > solver.min_rows - 0.5, work[job.at.state + RANK]
    for k in range(targets):
        place, mean = slot * targets + k, origin[features + k]
        coef, base = slopes + place * features, to_single(mean) if job.single else mean
        offset, intercept = (mean - base) + origin[width + features + k], base
        for j in range(features):
            offset, intercept = offset - coef[j] * drift[j], intercept - coef[j] * centre[j]
        finite = poison + mean * 0.0 == 0.0
        wanted = enough & finite
        found = where(wanted, where(offset * 0.0 == 0.0, rank, float(UNSETTLED)), 0.0)
        blank = where(wanted & (found > -0.5), 1.0, math.nan)
        for j in range(features):
            coef[j] *= blank
        intercepts[place], levels[2 * place], levels[2 * place + 1] = (intercept + offset) * blank, base, offset * blank
        counts[2 * place], counts[2 * place + 1] = where(finite, found, float(solver.not_finite)), totals[COUNT]
        work[job.at.state + USABLE] = where(finite, work[job.at.state + USABLE], 0.0)
        work[job.at.accepted] = where(found < 0.0, 0.0, work[job.at.accepted])


@stage
def write(solver: Solver, work: Vectors, places: Integers, slots: Integers) -> None:
    """Each lane's first `slots` results go to the `Solution`'s entries from its place on."""
    job, values = solver.job, work + solver.results
    features, targets = job.at.features, job.at.targets
    addresses = job.out_coef, job.out_intercept, job.out_centre, job.out_level, job.out_counts
    sizes = targets * features, targets, features, 2 * targets, 2 * targets
    for part in range(5):
        address, size = addresses[part], sizes[part]
        step = size if part == 2 else size // targets * solver.all_targets
        for lane in range(LANES):
            own, first, length = doubles(values) + lane, places[lane] * step, slots[lane] * size
            if part == 4:
                for i in range(length):
                    integers(address)[first + i] = own[i * LANES]
            elif job.single:
                for i in range(length):
                    singles(address)[first + i] = own[i * LANES]
            else:
                for i in range(length):
                    doubles(address)[first + i] = own[i * LANES]
        values = values + solver.depth * size
