"""Solve the windows without a certificate by pivoted elimination, lane by lane. It is compiled on first need.

From `scratch` on, the work space holds that of the elimination, then one lane's [R z], floors and slopes.
"""

import math

from ....problem.tolerances import RANGE
from ..dense.answer import rounding_size
from ..dense.elimination import solve_small
from ..simd.job import RANK, RIDGE
from ..simd.stage import stage
from ..simd.vector import LANES, Doubles, Vectors, doubles, largest_lane, splat
from .factors import COUNT, PAIRS, WEIGHT
from .record import MIN_ROWS, Windows


@stage
def unpack(windows: Windows, factor: Doubles, R: Doubles, floors: Doubles) -> bool:
    """Copy one lane. Returns whether no square in R has underflowed or overflowed."""
    features, width = windows.job.at.features, windows.job.at.columns - 1
    origin, totals = factor + (features + 1) * width * LANES, factor + (features + 3) * width * LANES
    in_range, root = 1 / RANGE < totals[WEIGHT * LANES] < RANGE, math.sqrt(totals[PAIRS * LANES])
    for c in range(width):
        size, squares = 0.0, 0.0
        for i in range(features):
            R[i * width + c] = factor[((i + 1) * width + c) * LANES] if i <= c else 0.0
            size, squares = size + abs(R[i * width + c]), squares + R[i * width + c] ** 2
        if c < features:
            deviation = math.sqrt(squares / totals[WEIGHT * LANES]) if in_range else 0.0
            floors[c] = largest_lane(rounding_size(splat(origin[c * LANES]), splat(deviation))) * root
            in_range &= size == 0.0 or 1 / RANGE < size * size < RANGE
    return in_range


@stage
def solve_deficient(windows: Windows, work: Vectors, factor: Vectors, slopes: Vectors) -> None:
    job, small, scratch = windows.job, windows.small, work + windows.scratch
    features, width, R = small.features, small.features + small.targets, doubles(scratch + small.size)
    floors, coef = R + features * width, R + features * (width + 1)
    rank, rows = doubles(work + (job.at.state + RANK)), doubles(factor + ((features + 3) * width + COUNT))
    min_rows = doubles(work + (windows.own + MIN_ROWS))
    for lane in range(LANES):
        if rank[lane] < 0 and rows[lane] >= min_rows[lane] and unpack(windows, doubles(factor) + lane, R, floors):
            most = features if doubles(work + (job.at.state + RIDGE))[lane] > 0 else int(rows[lane]) - job.intercept
            rank[lane] = solve_small(small, scratch, R, width, floors, job.cutoff, windows.slack, most, coef, features)
            for i in range(small.targets * features):
                doubles(slopes + i)[lane] = coef[i]
