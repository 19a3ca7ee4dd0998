"""Launch the kernels for summaries and classifiers."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from .... import plans
from ....problem import CHUNK, Problem
from ....solution import Planes, Solution
from ....tolerances import ACCURACY, GRADIENT_ACCURACY
from ... import routing
from ..schedule import address_of_stage, new_doubles, run, task_size
from ..simd import LANES
from .describe import refine_if_free
from .evaluation import plan_evaluation
from .prepared import remembered
from .rounds import RoundsPlan
from .sizes import fit_cost

# The usual number of Newton's steps.
NEWTON_STEPS = 6
# Every lane factors a lone problem, so past this the steps of `classification.newton` are faster.
MAX_LONE_FEATURES = 120


def fused_summary(
    problem: Problem, cov: str, codes: Tensor | None, span: int
) -> tuple[Solution, tuple[Tensor, ...], bool] | None:
    problem = problem if codes is None else replace(problem, ridge=codes)
    if not (plan := _plan_summary(problem, cov, span)):
        return None
    solution, size, shape = Solution.empty(problem), problem.features + problem.intercept, problem.batch
    record, targets, filled = plan.filled(problem, solution), problem.targets, size * (cov != "classical")
    lines, numbers = new_doubles(2, *shape, targets, size), new_doubles(7, *shape, targets)
    filling, root = new_doubles(*shape, targets, filled, filled), new_doubles(*shape, 1, size, size)
    record.out_lines, record.out_numbers = lines.data_ptr(), numbers.data_ptr()
    record.out_filling, record.out_root = filling.data_ptr(), root.data_ptr()
    return solution, (lines, numbers, filling, root), plan.run(record)


@remembered
def _plan_summary(problem: Problem, cov: str, span: int) -> RoundsPlan | None:
    features, targets, robust = problem.features, problem.targets, cov != "classical"
    products = (features + 8) * (features + targets + targets * (features + 8) * robust)
    if not _suits_rounds(problem) or problem.rows <= features + problem.intercept or products * LANES > CHUNK:
        return None
    from .. import fillings, summary

    record = fillings.SummaryRecord(kind=fillings.KINDS[cov], accuracy=GRADIENT_ACCURACY[problem.dtype])
    record.entries = span + 2 if cov == "HAC" else span
    plan = RoundsPlan(record, problem, record.entries > 0)
    job, at = record.rounds.job, record.rounds.job.at
    job.first_accuracy = job.accuracy = ACCURACY[torch.float64]  # the residuals may be as small as float32's rounding
    refine_if_free(job, fit_cost(at, problem.rows // LANES) * job.count)
    record.filling = (at.gram_columns + 1) * at.gram_step * robust
    record.table = -(-record.entries * (1 + targets * at.terms) // LANES)
    sums, spare = max(at.gram_rows * at.gram_step, targets * (1 + record.filling)), (at.gram_columns + 1) * at.tile_step
    record.rounds.allot(summary.EFFECTS + targets * at.terms, sums, fillings.PEAKS, spare * robust)
    plan.schedule(summary, 1 + (1 + targets) * robust, record.table)
    return plan


def fused_logistic(problem: Problem) -> tuple[Solution, int | None] | None:
    if (problem.is_wide and not problem.has_ridge) or not (plan := _plan_logistic(problem)):
        return None
    solution = Solution.empty(problem)
    record = plan.filled(problem, solution)
    settled = plan.run(record) and not (record.zeros and record.minus_ones)
    return solution, -record.minus_ones if settled else None


@remembered
def _plan_logistic(problem: Problem) -> RoundsPlan | None:
    if not _suits_rounds(problem) or (problem.count < LANES and problem.features > MAX_LONE_FEATURES):
        return None
    from .. import logistic

    plan = RoundsPlan(record := logistic.LogisticRecord(), problem)
    job, at = record.rounds.job, record.rounds.job.at
    job.noise = max(job.noise, logistic.DAMPING)
    sums = at.gram_rows * at.gram_step
    record.rounds.allot(logistic.REACH + at.terms, sums, logistic.LABELS + at.terms, at.tile_rows)
    plan.schedule(logistic, NEWTON_STEPS)
    return plan


def plan_loss(problem: Problem, planes: Planes, many_targets: bool, entropy: bool, signed: bool) -> plans.Plan | None:
    if plan := plan_evaluation(problem, planes, "mse", many_targets):
        from .. import losses

        plan.job.kind = (losses.ENTROPY if entropy else losses.ERROR) + losses.SIGNED * signed
        plan.job.use_tile = address_of_stage("losses.lose_tile")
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


def _suits_rounds(problem: Problem) -> bool:
    return 0 < problem.features <= routing.MAX_LANE_FEATURES and problem.count * problem.rows * problem.targets > 0
