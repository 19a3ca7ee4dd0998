"""Hand the states that `answers` cannot certify to `elimination`, lane by lane. It is compiled on first need.

Past `AnswerRecord.spare`, a thread's work space holds its own `EliminationRecord` of one problem,
that problem's arrays, and the work space of its elimination.
"""

import ctypes
import math
from typing import Any

from numba import types
from numba.extending import intrinsic

from ...tolerances import RANGE
from .answers import Answers
from .elimination import EliminationRecord, least_norm
from .elimination import Job as Elimination
from .job import RANK, RIDGE
from .simd import LANES, Doubles, Vectors, address_of, doubles, integers
from .stage import stage
from .states import COUNT, PAIRS, WEIGHT

RECORD_WORDS = ctypes.sizeof(EliminationRecord) // 8


@intrinsic
def record_at(_: Any, address: Any, like: Any) -> Any:
    return like(types.int64, like), lambda _, builder, __, args: builder.inttoptr(args[0], args[1].type)


@stage
def unpack(answers: Answers, state: Doubles, small: Elimination) -> bool:
    """Copy one lane's factor and floors. Returns whether no square in them has underflowed or overflowed."""
    features, width = answers.job.at.features, answers.job.at.columns - 1
    origin, totals = state + (features + 1) * width * LANES, state + (features + 3) * width * LANES
    factor, in_range = doubles(small.factor), 1 / RANGE < totals[WEIGHT * LANES] < RANGE
    for c in range(width):
        size = 0.0
        for i in range(features):
            factor[i * width + c] = state[((i + 1) * width + c) * LANES] if i <= c else 0.0
            size += abs(factor[i * width + c])
        if c < features:
            doubles(small.floors)[c] = abs(origin[c * LANES]) * math.sqrt(totals[PAIRS * LANES])
            in_range &= size == 0.0 or 1 / RANGE < size * size < RANGE
    return in_range


@stage
def solve_deficient(answers: Answers, shared: Elimination, work: Vectors, state: Vectors, slopes: Vectors) -> None:
    at, start = answers.job.at, address_of(work + answers.spare)
    features, width, small = at.features, at.columns - 1, record_at(start, shared)
    for i in range(RECORD_WORDS):
        integers(start)[i] = integers(shared)[i]
    small.ranks = start + 8 * RECORD_WORDS
    small.max_ranks, small.floors = small.ranks + 8, small.ranks + 16
    small.factor = small.floors + 8 * features
    small.coef = small.factor + 8 * features * width
    rank, rows = doubles(work + (at.state + RANK)), doubles(state + ((features + 3) * width + COUNT))
    for lane in range(LANES):
        if rank[lane] < 0 and rows[lane] >= answers.min_rows and unpack(answers, doubles(state) + lane, small):
            held = doubles(work + (at.state + RIDGE))[lane] > 0
            integers(small.max_ranks)[0] = features if held else int(rows[lane]) - answers.job.intercept
            least_norm(small, doubles(small.coef) + at.targets * features, 0, True)
            rank[lane] = integers(small.ranks)[0]
            for i in range(at.targets * features if rank[lane] < features else 0):
                doubles(slopes + i)[lane] = doubles(small.coef)[i]
