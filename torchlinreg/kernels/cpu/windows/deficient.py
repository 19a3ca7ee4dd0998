"""Hand the states that `answers` cannot certify to the elimination, lane by lane. It is compiled on first need.

From `spare` on, the work space holds that of the elimination, then one lane's factor, floors and slopes.
"""

import math

from ....problem.tolerances import RANGE
from ..dense.elimination import solve_small
from ..simd.job import RANK, RIDGE
from ..simd.stage import stage
from ..simd.vector import LANES, Doubles, Vectors, doubles
from .answers import Answers
from .states import COUNT, PAIRS, WEIGHT


@stage
def unpack(answers: Answers, state: Doubles, factor: Doubles, floors: Doubles) -> bool:
    """Copy one lane. Returns whether no square in its factor has underflowed or overflowed."""
    features, width = answers.job.at.features, answers.job.at.columns - 1
    origin, totals = state + (features + 1) * width * LANES, state + (features + 3) * width * LANES
    in_range, root = 1 / RANGE < totals[WEIGHT * LANES] < RANGE, math.sqrt(totals[PAIRS * LANES])
    for c in range(width):
        size = 0.0
        for i in range(features):
            factor[i * width + c] = state[((i + 1) * width + c) * LANES] if i <= c else 0.0
            size += abs(factor[i * width + c])
        if c < features:
            floors[c] = abs(origin[c * LANES]) * root
            in_range &= size == 0.0 or 1 / RANGE < size * size < RANGE
    return in_range


@stage
def solve_deficient(answers: Answers, work: Vectors, state: Vectors, slopes: Vectors) -> None:
    job, small, scratch = answers.job, answers.small, work + answers.spare
    features, width, factor = small.features, small.features + small.targets, doubles(scratch + small.size)
    floors, coef = factor + features * width, factor + features * (width + 1)
    rank, rows = doubles(work + (job.at.state + RANK)), doubles(state + ((features + 3) * width + COUNT))
    for lane in range(LANES):
        if rank[lane] < 0 and rows[lane] >= answers.min_rows and unpack(answers, doubles(state) + lane, factor, floors):
            most = features if doubles(work + (job.at.state + RIDGE))[lane] > 0 else int(rows[lane]) - job.intercept
            rank[lane] = solve_small(
                small, scratch, factor, width, floors, job.cutoff, answers.slack, most, coef, features
            )
            for i in range(small.targets * features):
                doubles(slopes + i)[lane] = coef[i]
