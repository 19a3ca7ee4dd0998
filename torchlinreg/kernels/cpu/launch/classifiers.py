"""Launch the kernels for the classifiers."""

import math

from torch import Tensor

from ....problem import Problem
from ....problem.solution import Solution
from ... import routing
from ..simd.vector import LANES
from .prepared import remembered
from .rounds import RoundsPlan, suits_rounds
from .schedule import run, task_size

# The usual number of Newton's steps.
NEWTON_STEPS = 6
# Every lane factors a lone problem, so past this the steps of `classification.newton` are faster.
MAX_LONE_FEATURES = 120


def fused_logistic(problem: Problem) -> tuple[Solution, int | None] | None:
    if (problem.is_wide and not problem.penalty.has_ridge) or not (plan := _plan_logistic(problem)):
        return None
    solution = Solution.empty(problem)
    record = plan.filled(problem, solution)
    settled = plan.run(record) and not (record.zeros and record.minus_ones)
    return solution, -record.minus_ones if settled else None


@remembered
def _plan_logistic(problem: Problem) -> RoundsPlan | None:
    if not suits_rounds(problem) or (problem.count < LANES and problem.features > MAX_LONE_FEATURES):
        return None
    from .. import logistic

    plan = RoundsPlan(record := logistic.LogisticRecord(), problem)
    job, at = record.rounds.job, record.rounds.job.at
    job.noise = max(job.noise, logistic.DAMPING)
    sums = at.gram_rows * at.gram_step
    record.rounds.allot(logistic.REACH + at.terms, sums, logistic.LABELS + at.terms, at.tile_rows)
    plan.schedule(logistic, NEWTON_STEPS)
    return plan


def pocket_steps(lines: Tensor, max_steps: int, rate: float, min_margin: float) -> tuple[Tensor, Tensor]:
    from .. import pocket as kernel

    count, size = len(lines), lines.shape[1] - 2
    whole, rest = divmod(lines.shape[2], kernel.STRIP)
    strips, state = (
        lines.new_zeros(count, whole + bool(rest), size + 2, kernel.STRIP),
        lines.new_zeros(count, 2 * size + 1),
    )
    strips[:, :whole] = lines[..., : whole * kernel.STRIP].unflatten(2, (whole, kernel.STRIP)).transpose(1, 2)
    strips[:, whole:, :, :rest] = lines[:, None, :, whole * kernel.STRIP :]
    state[:, : size + 1 : size], state[:, -1] = 1.0, math.inf
    job = kernel.PocketRecord(
        count, 0, size, strips.shape[1], 0, 0, strips.data_ptr(), state.data_ptr(), rate, min_margin
    )
    cost = (size + 12) * lines.shape[2] // LANES + 100
    steps = max(1, min(max_steps + 1, routing.SLICE_COST // (8 * cost)))
    job.task_size = task_size(count, cost * steps)
    for first in range(0, max_steps + 1, steps):
        job.first, job.stop = first, min(first + steps, max_steps + 1)
        run("pocket.take_steps", job, -(-count // job.task_size), cost * steps * job.task_size, 3 * LANES)
        if job.stop <= max_steps and not state[:, -1].any():
            break
    return state[:, size:-1], state[:, -1]
