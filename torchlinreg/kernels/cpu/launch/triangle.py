"""Launch the kernel for `Backend.fused_triangle`."""

from torch import Tensor

from ....problem import Problem
from ....problem.tolerances import summation_noise
from ....problem.triangle import TOTALS, Triangle, unpack
from ... import routing
from ..simd.vector import LANES
from .describe import describe, specialise
from .schedule import groups_launch, new_doubles
from .sizes import fills_lanes, fit_cost, layout_for, vectors


def fused_triangle(problem: Problem, accuracy: float) -> tuple[Triangle, Tensor] | None:
    if problem.rows > routing.MAX_LANE_ROWS or problem.features > routing.MAX_LANE_FEATURES:
        return None
    at = layout_for(problem, problem.rows)
    cost = fit_cost(at, problem.rows)
    if not fills_lanes(problem, cost):
        return None
    job, shape = describe(problem, at), (problem.features + 3, problem.features + problem.targets)
    job.noise, job.accuracy = summation_noise(problem.rows / at.tile_rows), accuracy
    if cost * job.count > routing.NARROW_COST * LANES:
        specialise(job, problem, down_rows=False)
    job.segments = vectors(job.count) | 1  # an odd step keeps a problem's numbers out of each other's cache sets
    out = new_doubles(shape[0] * shape[1] + TOTALS + 1, job.segments * LANES)
    job.out_coef = out.data_ptr()
    groups_launch("lanes.triangle.factor_batch", job, cost, at.size)(job)
    lines, totals, certified = out.T[: job.count].tensor_split([-TOTALS - 1, -1], 1)
    return unpack(lines.unflatten(1, shape), totals), certified[:, 0] != 0
