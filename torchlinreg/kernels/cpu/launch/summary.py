"""Launch the kernel for summaries."""

from dataclasses import replace

import torch
from torch import Tensor

from ....problem import CHUNK, Problem
from ....problem.penalty import Penalty
from ....problem.solution import Solution
from ....problem.tolerances import ACCURACY, GRADIENT_ACCURACY
from ..simd.vector import LANES
from .describe import refine_if_free
from .prepared import remembered
from .rounds import RoundsPlan, suits_rounds
from .schedule import new_doubles
from .sizes import fit_cost


def fused_summary(
    problem: Problem, cov: str, codes: Tensor | None, span: int
) -> tuple[Solution, tuple[Tensor, ...], bool] | None:
    problem = problem if codes is None else replace(problem, penalty=Penalty(codes))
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
    if not suits_rounds(problem) or problem.rows <= features + problem.intercept or products * LANES > CHUNK:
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
