"""Launch the kernel for wide problems."""

from dataclasses import replace

from ....problem import Problem
from ....solution import Solution
from ....tolerances import summation_noise
from ... import routing
from ..job import LayoutRecord
from ..schedule import run_groups
from ..simd import LANES
from .describe import describe, direct_output


def fused_dual(problem: Problem) -> tuple[Solution, bool] | None:
    rows, features, targets = problem.rows, problem.features, problem.targets
    cost = (rows * (rows // 2 + 12 + 2 * targets) + 50) * (features + rows)
    lanes_idle = problem.count < LANES // 2 and cost > routing.TORCH_COST
    if rows * (features + targets) + targets * features > routing.MAX_WIDE_NUMBERS or lanes_idle:
        return None
    from ..wide import WideRecord

    job, solution = describe(replace(problem, X=problem.X.mT, y=problem.y.mT), LayoutRecord()), Solution.empty(problem)
    direct_output(job, solution)
    job.noise = summation_noise(features / 32)
    record = WideRecord(job)
    record.allot(features, targets)
    run_groups("wide.fit_wide", record, record.job, cost, record.job.at.size)
    return solution, not record.job.unsettled
