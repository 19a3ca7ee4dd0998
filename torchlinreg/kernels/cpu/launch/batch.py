"""Launch the kernel for many problems, or hand those that would leave its lanes idle to `tall`."""

from ....problem import Problem
from ....solution import Solution
from ....tolerances import summation_noise
from ... import routing
from ..job import LayoutRecord
from ..schedule import run_groups
from ..simd import LANES
from ..unrolled import unrolled_for, unrolled_write_for
from .describe import describe, direct_output, refine_if_free, specialise
from .sizes import fills_lanes, fit_cost, layout_for
from .tall import fit_apart


def fused_cholesky(problem: Problem) -> tuple[Solution, bool] | None:
    at = layout_for(problem, problem.rows)
    cost = fit_cost(at, problem.rows)
    if fills_lanes(problem, at, cost):
        return _fit_batch(problem, at, cost)
    return fit_apart(problem, at)


def _fit_batch(problem: Problem, at: LayoutRecord, cost: int) -> tuple[Solution, bool]:
    job, solution = describe(problem, at), Solution.empty(problem)
    direct_output(job, solution)
    job.noise = summation_noise(problem.rows / at.tile_rows)
    if cost * job.count > routing.NARROW_COST * LANES:
        specialise(job, problem, down_rows=False)
    if job.narrow:
        job.unrolled = unrolled_for(at.features, at.targets, problem.intercept, bool(job.single)).address
    if job.narrow and at.targets == 1:
        job.unrolled_write = unrolled_write_for(at.features, bool(job.single)).address
    refine_if_free(job, cost * -(-job.count // LANES))
    run_groups("batch.fit_batch", job, job, cost, job.at.size)
    return solution, not job.unsettled
