"""The launches of the optional primitives for summaries and classifiers. Other back ends may lack them."""

import math
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ....problem import CHUNK, Problem
from ....solution import Solution
from ....tolerances import ACCURACY, GRADIENT_ACCURACY
from ... import routing
from ..schedule import new_doubles, run, task_size
from ..simd import LANES
from .describe import direct_output, refine_if_free
from .rounds import lay_out, run_rounds
from .sizes import fit_cost

# The usual number of Newton's steps.
NEWTON_STEPS = 6


def fused_summary(
    problem: Problem, cov: str, codes: Tensor | None, span: int
) -> tuple[Solution, tuple[Tensor, ...], bool] | None:
    """The fit, its statistics, and a promise that no problem is left with a NaN intercept and unwritten statistics.

    `span` is the number of clusters or of lags. The statistics are `params` and their standard errors
    (2, B, K, P); `scale` to `df_tests` of `Estimates` (7, B, K); and its `filling` and `root`.
    """
    features, targets, robust = problem.features, problem.targets, cov != "classical"
    products = (features + 8) * (features + targets + targets * (features + 8) * robust)
    if not _suits_rounds(problem) or problem.rows <= features + problem.intercept or products * LANES > CHUNK:
        return None
    kernel, fillings, shape, size = _module("summary"), _module("fillings"), problem.shape, features + problem.intercept
    record = fillings.SummaryRecord(kind=fillings.KINDS[cov], accuracy=GRADIENT_ACCURACY[problem.dtype])
    rounds, record.entries = record.rounds, span + 2 if cov == "HAC" else span
    lay_out(rounds, problem if codes is None else replace(problem, ridge=codes), in_order=record.entries > 0)
    job, solution = rounds.job, Solution.empty(problem)
    at = job.at
    job.first_accuracy = job.accuracy = ACCURACY[torch.float64]  # the residuals may be as small as float32's rounding
    refine_if_free(job, fit_cost(at, problem.rows // LANES) * job.count)
    direct_output(job, solution)
    record.filling = (at.gram_columns + 1) * at.gram_step * robust
    record.table = -(-record.entries * (1 + targets * at.terms) // LANES)
    sums = max(at.gram_rows * at.gram_step, targets * (1 + record.filling))
    rounds.allot(kernel.EFFECTS + targets * at.terms, sums, fillings.PEAKS, (at.gram_columns + 1) * at.tile_step)
    lines, numbers = new_doubles(2, *shape, targets, size), new_doubles(7, *shape, targets)
    filling, root = new_doubles(*shape, targets, size * robust, size * robust), new_doubles(*shape, 1, size, size)
    record.out_lines, record.out_numbers = lines.data_ptr(), numbers.data_ptr()
    record.out_filling, record.out_root = filling.data_ptr(), root.data_ptr()
    run_rounds(record, kernel, 1 + (1 + targets) * robust, record.table)
    return solution, (lines, numbers, filling, root), not job.unsettled


def fused_logistic(problem: Problem) -> tuple[Solution, int | None] | None:
    """Logistic fits of one target, as in the kernel `logistic`, and the negative label if all are settled."""
    if not _suits_rounds(problem) or (problem.is_wide and not problem.has_ridge):
        return None
    kernel = _module("logistic")
    record = kernel.LogisticRecord()
    rounds = record.rounds
    lay_out(rounds, problem)
    job, solution = rounds.job, Solution.empty(problem)
    at = job.at
    job.noise = max(job.noise, kernel.DAMPING)
    direct_output(job, solution)
    rounds.allot(kernel.REACH + at.terms, at.gram_rows * at.gram_step, kernel.LABELS + at.terms, 2 * at.tile_rows)
    run_rounds(record, kernel, NEWTON_STEPS)
    return solution, None if job.unsettled or (record.zeros and record.minus_ones) else -bool(record.minus_ones)


def pocket_steps(lines: Tensor, max_steps: int, rate: float, min_margin: float) -> tuple[Tensor, Tensor]:
    """`classification.perceptron.pocket_steps`, for lines (b, size + 2, N) that end with the weights and the turns."""
    kernel, count, size = _module("pocket"), len(lines), lines.shape[1] - 2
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
    few = problem.count < LANES and problem.rows < 64 * problem.features  # LAPACK would factor them faster
    most = routing.MAX_LONE_FEATURES if few else routing.MAX_LANE_FEATURES
    return 0 < problem.features <= most and problem.count * problem.rows * problem.targets > 0


@cache
def _module(name: str) -> Any:
    """Importing a kernel compiles it. An import statement in each call would cost microseconds."""
    return import_module(f"..{name}", __package__)
