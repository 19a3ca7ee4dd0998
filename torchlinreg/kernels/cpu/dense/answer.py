"""The last step of `solve_by_qr`: from a problem's triangle to its rank, coefficients and intercept."""

import math

from numba.extending import register_jitable

from ....problem import formulas
from ....problem.solution import UNSETTLED
from ..simd.places import ridge_of
from ..simd.stage import stage
from ..simd.vector import (
    LANES,
    Doubles,
    Vectors,
    any_lane,
    doubles,
    lane_numbers,
    magnitude,
    power_of_two,
    splat,
    sqrt,
    where,
)
from .elimination import solve_small
from .householder import PAIR_WEIGHT, ROWS, WEIGHT, load_centred, totals_of
from .record import Dense
from .results import write_fits

rounding_size = register_jitable(
    formulas.rebound(formulas.rounding_size, abs=magnitude, where=where, power_of_two=power_of_two)
)


@stage
def answer(
    dense: Dense, work: Vectors, state: Vectors, problem: int, factor: Vectors, origin: Vectors, drift: Vectors,
    totals: Doubles,
) -> None:  # fmt: skip
    """`poison` is NaN in the columns that are not finite, and 0 in the others."""
    job, small, features, step = dense.job, dense.small, dense.features, dense.step
    floors, poison, finite = state + dense.left, state + dense.right, math.isfinite(totals[WEIGHT])
    for v in range(small.width):
        total, squares = splat(0.0), splat(0.0)
        for i in range(small.rows):
            total += factor[i * step + v] * 0.0
            squares += factor[i * step + v] * factor[i * step + v]
        size = rounding_size(origin[v], sqrt(squares / totals[WEIGHT]))
        poison[v], floors[v] = total, size * math.sqrt(totals[PAIR_WEIGHT])
        finite &= not any_lane(where(lane_numbers() < float(features - v * LANES), total, 0.0) != 0.0)
    rank, coef, line = UNSETTLED, doubles(state + dense.coef), dense.coef_step * LANES
    if finite:
        most = features if ridge_of(job, work) > 0 else int(totals[ROWS]) - job.intercept
        scratch = state + dense.factor
        rank = solve_small(
            small, scratch, doubles(factor), step * LANES, doubles(floors), job.cutoff, dense.slack, most, coef, line
        )
    for k in range(dense.targets):
        offset = doubles(drift)[features + k] + doubles(poison)[features + k]
        for j in range(features if finite else 0):
            offset -= coef[k * line + j] * doubles(drift)[j]
        doubles(state + dense.offsets)[k] = offset
        doubles(state + dense.ranks)[k] = rank if math.isfinite(offset) else UNSETTLED
    write_fits(dense, state, problem, 0, dense.targets, origin, doubles(origin) + features, totals[ROWS])


@stage
def answer_triangle(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    origin = state + dense.sums
    drift = origin + (dense.features + 1) * dense.step
    answer(dense, work, state, problem, origin + dense.step, origin, drift, totals_of(dense, origin))


@stage
def answer_rows(dense: Dense, work: Vectors, state: Vectors, problem: int, step: int, refinement: int) -> None:
    """A wide problem's rows stand in for its triangle."""
    origin, drift, totals = state + dense.origin, state + dense.drift, doubles(state + dense.scalars)
    load_centred(dense, work, 0, dense.job.rows, origin, drift, totals)
    answer(dense, work, state, problem, work + dense.at_tile, origin, drift, totals)
