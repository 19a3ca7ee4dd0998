"""Choose and prepare the kernel for the first rung: a problem in each lane, or one problem at a time."""

from dataclasses import replace

from ....problem import Problem
from ....problem.solution import Method, Solution
from ....problem.tolerances import summation_noise
from ... import routing
from ..simd.job import LayoutRecord
from ..simd.vector import LANES
from .describe import describe, is_narrow, refine_if_free, specialise
from .orthogonal import solve_by_qr
from .prepared import Prepared, remembered
from .schedule import address_of_stage, groups_launch
from .sizes import fills_lanes, fit_cost, layout_for
from .tall import prepare_tall
from .wide import prepare_wide


def fused_fit(problem: Problem, method: Method) -> tuple[Solution, bool] | None:
    if method == "qr":
        return solve_by_qr(problem)
    return (_prepare_dual if method == "dual" else _prepare_cholesky)(problem).solve(problem)


@remembered
def _prepare_cholesky(problem: Problem) -> Prepared:
    if problem.rows > routing.MAX_LANE_ROWS or problem.features > routing.MAX_LANE_FEATURES:
        return prepare_tall(problem)
    at = layout_for(problem, problem.rows)
    cost = fit_cost(at, problem.rows)
    if not fills_lanes(problem, cost):
        return prepare_tall(problem)
    from ..lanes.unrolled import unrolled_for, unrolled_write_for

    job = describe(problem, at)
    job.noise = summation_noise(problem.rows / at.tile_rows)
    if cost * job.count > routing.NARROW_COST * LANES:
        specialise(job, problem, down_rows=False)
    if job.narrow and is_narrow(problem):
        job.unrolled = unrolled_for(at.features, at.targets, problem.intercept, bool(job.single)).address
    if job.unrolled and at.targets == 1:
        job.unrolled_write = unrolled_write_for(at.features, bool(job.single)).address
    if problem.compensated:
        job.compensated = address_of_stage("lanes.compensated.sum_compensated")
    refine_if_free(job, cost * -(-job.count // LANES))
    return Prepared(problem, job, job, groups_launch("lanes.batch.fit_batch", job, cost, at.size))


@remembered
def _prepare_dual(problem: Problem) -> Prepared:
    rows, features, targets = problem.rows, problem.features, problem.targets
    cost = (rows * (rows + 24 + 4 * targets) + 100) * (features + rows)
    if rows * (features + targets) + targets * features > routing.MAX_WIDE_NUMBERS or not fills_lanes(problem, cost):
        return prepare_wide(problem)
    from ..lanes.wide import WideRecord

    job = describe(replace(problem, X=problem.X.mT, y=problem.y.mT), LayoutRecord())
    job.noise = summation_noise(features / 32)
    record = WideRecord(job)
    record.allot(features, targets)
    return Prepared(problem, job, record, groups_launch("lanes.wide.fit_wide", record.job, cost, record.job.at.size))
