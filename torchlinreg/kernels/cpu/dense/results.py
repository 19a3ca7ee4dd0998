"""Write fitted planes into a `Solution`, as `Solution.through` does."""

import math

import numpy as np
from numba.extending import register_jitable

from ....problem.solution import UNSETTLED
from ....problem.tolerances import MAX_REFINEMENTS
from ..simd.job import UNSETTLED_COUNT, VECTOR_BYTES
from ..simd.stage import call_at, stage
from ..simd.vector import (
    LANES,
    Doubles,
    Vectors,
    address_of,
    any_lane,
    doubles,
    fetch_add,
    integers,
    lane_numbers,
    singles,
    splat,
    sum_lanes,
    to_single,
    where,
)
from .record import Dense

# In `ranks`: not accurate yet, but the next refinement decides.
REFINING = UNSETTLED - 1


@register_jitable
def put(address: int, single: int, place: int, value: float) -> None:
    if single:
        singles(address)[place] = value
    else:
        doubles(address)[place] = value


@stage
def write_fits(
    dense: Dense, state: Vectors, problem: int, first: int, stop: int, origin: Vectors, y_origin: Doubles, rows: float
) -> None:
    """The targets from `first` to `stop`, from the state's `coef`, `offsets` and `ranks`."""
    job, features, single, step = dense.job, dense.features, dense.job.single, dense.coef_step
    item, coef = 4 if single else 8, state + dense.coef
    if first == 0:
        call_at(dense.copy_out, (address_of(origin), 0, 8, job.out_centre + problem * features * item, 0, 1, features))
    out = job.out_coef + (problem * dense.targets + first) * features * item
    source = address_of(coef + first * step)
    call_at(dense.copy_out, (source, step * VECTOR_BYTES, 8, out, features * item, stop - first, features))
    unsettled = False
    for k in range(first, stop):
        place, rank = problem * dense.targets + k, int(doubles(state + dense.ranks)[k]) if rows else 0
        rise, rounding, offset = splat(0.0), splat(0.0), doubles(state + dense.offsets)[k]
        for v in range((features + LANES - 1) // LANES):
            real = lane_numbers() < float(features - v * LANES)
            slopes, centre = where(real, coef[k * step + v], 0.0), where(real, origin[v], 0.0)
            rise += slopes * centre
            if single:
                rounding += slopes * (to_single(centre) - centre)
        if rank < 0 or not rows:
            offset, unsettled = math.nan, unsettled or rank == UNSETTLED
            for j in range(features):
                put(job.out_coef, single, place * features + j, math.nan)
        base = float(np.float32(y_origin[k])) if single else y_origin[k]
        put(job.out_intercept, single, place, y_origin[k] - sum_lanes(rise) + offset)
        put(job.out_level, single, 2 * place, base)
        put(job.out_level, single, 2 * place + 1, offset + (y_origin[k] - base) + sum_lanes(rounding))
        integers(job.out_counts)[2 * place], integers(job.out_counts)[2 * place + 1] = rank, int(rows)
    if unsettled:
        fetch_add(integers(job) + UNSETTLED_COUNT, 1)


@stage
def rank_targets(dense: Dense, state: Vectors, v: int, accepted: Vectors, rank: float, refinement: int) -> None:
    """accepted[0] is 1 for a settled target, 0 for one that refining may settle, and -1 for the others."""
    last = refinement == MAX_REFINEMENTS
    ranks = where(
        accepted[0] > 0.0, rank, where(accepted[0] == 0.0, float(UNSETTLED if last else REFINING), float(UNSETTLED))
    )
    state[dense.ranks + v] = ranks
    if any_lane((ranks == float(REFINING)) & (lane_numbers() < float(dense.targets - v * LANES))):
        integers(state)[refinement + 1] = 1
