"""Solve the running QR factors by back substitution, certify their rank, and make the parts of a `Solution`.

`x - x` is NaN unless x is finite. Tracing would take `x * 0` for 0.
"""

import math

from ....problem.solution import UNSETTLED
from ....problem.tolerances import RANGE, RANK_MARGIN
from ..simd.job import RANK, RIDGE, USABLE
from ..simd.stage import call_at, stage
from ..simd.vector import Vectors, any_lane, splat, to_single, where
from .factors import COUNT, WEIGHT
from .record import MIN_ROWS, Windows


@stage
def invert(windows: Windows, work: Vectors, factor: Vectors) -> None:
    """Put the diagonal of the inverse Gram matrix in `inverse`, given the reciprocals of R's in `centred`."""
    at = windows.job.at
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
def certify(windows: Windows, work: Vectors, factor: Vectors) -> None:
    """Put D in the RANK where that is surely the rank, and else UNSETTLED.

    It is `tolerances.judge_design`'s test, with the sum of D roots bounded by the root of D times the sum.
    """
    job = windows.job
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


@stage
def substitute(windows: Windows, work: Vectors, factor: Vectors, slopes: Vectors) -> None:
    at = windows.job.at
    features, width, reciprocals = at.features, at.columns - 1, work + at.centred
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


@stage
def is_certified(windows: Windows, work: Vectors, factor: Vectors) -> bool:
    """`certify`, and whether all the windows that need a fit have their rank."""
    at = windows.job.at
    certify(windows, work, factor)
    enough = factor[(at.features + 3) * (at.columns - 1) + COUNT] >= work[windows.own + MIN_ROWS]
    return not any_lane((work[at.state + RANK] < 0.0) & enough)


@stage
def solve(windows: Windows, work: Vectors, factor: Vectors, slopes: Vectors, grown: bool) -> None:
    """Find the slopes and the rank. If the window has only `grown`, the last inverse bounds the new one."""
    substitute(windows, work, factor, slopes)
    if grown and is_certified(windows, work, factor):
        return
    invert(windows, work, factor)
    if not is_certified(windows, work, factor) and windows.low_rank:
        call_at(windows.low_rank, (windows, work, factor, slopes))


@stage
def finish(windows: Windows, work: Vectors, factor: Vectors, slopes: Vectors) -> None:
    """Fill in the results after the slopes, which are NaN with too few rows or with data that is not finite.

    A lane's `accepted` becomes 0 if a target is unsettled, and its USABLE if one is not finite.
    """
    job = windows.job
    features, targets, width = job.at.features, job.at.targets, job.at.columns - 1
    origin, totals, drift = factor + (features + 1) * width, factor + (features + 3) * width, work + job.at.raw
    intercepts, centre = slopes + targets * features, slopes + targets * (features + 1)
    levels, counts, poison = centre + features, centre + (features + 2 * targets), totals[WEIGHT] - totals[WEIGHT]
    for j in range(features):
        centre[j] = to_single(origin[j]) if job.single else origin[j]
        drift[j], poison = (origin[j] - centre[j]) + origin[width + j], poison + (origin[j] - origin[j])
    enough, rank = totals[COUNT] >= work[windows.own + MIN_ROWS], work[job.at.state + RANK]
    for k in range(targets):
        mean = origin[features + k]
        coef, base = slopes + k * features, to_single(mean) if job.single else mean
        offset, intercept = (mean - base) + origin[width + features + k], base
        for j in range(features):
            offset, intercept = offset - coef[j] * drift[j], intercept - coef[j] * centre[j]
        finite = poison + (mean - mean) == 0.0
        wanted = enough & finite
        found = where(wanted, where(offset - offset == 0.0, rank, float(UNSETTLED)), 0.0)
        blank = where(wanted & (found > -0.5), 1.0, math.nan)
        for j in range(features):
            coef[j] *= blank
        intercepts[k], levels[2 * k], levels[2 * k + 1] = (intercept + offset) * blank, base, offset * blank
        counts[2 * k], counts[2 * k + 1] = where(finite, found, float(windows.not_finite)), totals[COUNT]
        work[job.at.state + USABLE] = where(finite, work[job.at.state + USABLE], 0.0)
        work[job.at.accepted] = where(found < 0.0, 0.0, work[job.at.accepted])
