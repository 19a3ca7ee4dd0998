"""Launch the kernels for rolling windows."""

import torch

from ....problem import Problem, spans
from ....problem.blocks import plan_blocks
from ....problem.solution import Solution
from ....problem.tolerances import fit_slack
from ....runtime import threads
from ....runtime.devices import CPU
from ..simd.job import LayoutRecord, layout
from ..simd.vector import LANES
from .describe import describe, direct_output
from .orthogonal import small_layout
from .schedule import address_of_stage, new_doubles, run_groups

# A thread's work space holds a dozen factors or more in each lane: with this many numbers each, 50 MB.
MAX_FACTOR_NUMBERS = 2**16
# Targets go in runs whose factors stay in the cache, as long as a run has enough results to be worth its launches.
RUN_NUMBERS, MIN_RUN_RESULTS = 2**10, 2**16
TILE_ROWS = 16
# The results of some windows are written together, if they take at most this many vectors.
RESULT_VECTORS = 256


def fused_windows(series: Problem, window: int, min_rows: int, out: Solution) -> bool | None:
    features, targets, settled = series.features, series.targets, True
    cached = max(RUN_NUMBERS // (features + 3), MIN_RUN_RESULTS // (series.count * series.rows), features)
    step = min(cached, MAX_FACTOR_NUMBERS // max(features, 4) - features)
    if step < 1:
        return None
    if targets <= step:
        return _fit(series, window, min_rows, out, targets)
    for run in spans(targets, 1, -(-targets // -(-targets // step))):
        some = Solution(out.coef[..., run, :], out.intercept[..., run], out.centre, *(t[..., run, :] for t in out[3:]))
        settled &= _fit(series.with_targets(series.y[..., run]), window, min_rows, some, targets)
    return settled


def state_layout(problem: Problem) -> tuple[LayoutRecord, int, int]:
    """For the stages of `states`: the work space, the vectors of one state, and the cost of adding a row to it."""
    from ..windows.states import TOTALS

    features, width = problem.features, problem.features + problem.targets
    at = layout(features, problem.targets, TILE_ROWS)
    return at, (features + 3) * width + TOTALS, 4 * (features + 8) * (width + 16)


def _fit(series: Problem, window: int, min_rows: int, out: Solution, all_targets: int) -> bool:
    features, targets, count = series.features, series.targets, series.count
    width = features + targets
    from ..windows.blocks import STATES, WindowRecord

    blocks = plan_blocks(series, window, -(-count * series.rows // (LANES * threads.available())))
    record, (at, size, row_cost) = WindowRecord(), state_layout(series)
    answers, described = record.answers, describe(series, at)
    answers.job, answers.min_rows, answers.results = described, max(1, min(min_rows, series.rows + 1)), at.size
    job, results = answers.job, targets * (features + 5) + features
    direct_output(job, out)
    answers.depth = max(1, min(TILE_ROWS, RESULT_VECTORS // results)) if targets == all_targets else 1
    answers.all_targets = all_targets
    record.own, record.size = at.size + answers.depth * results, size
    record.length, record.head, record.core = blocks.length, blocks.head, blocks.core
    answers.spare = record.own + STATES + (3 + blocks.length * bool(blocks.head)) * record.size
    join_cost = row_cost * (features + 4) // 8

    def launch(name: str, each: int, cost: int, vectors: int) -> None:
        record.each, job.count = each, count * each
        run_groups(f"windows.blocks.{name}", record, job, cost, vectors)

    if blocks.core:
        levels = [(blocks.total - 1) >> height for height in range(blocks.core.bit_length())]
        record.leaves, record.nodes = levels[0], sum(levels)
        tree = new_doubles(count, record.nodes, record.size - width)
        record.tree, vectors = tree.data_ptr(), record.own + STATES + 2 * record.size
        launch("reduce_blocks", levels[0], blocks.length * row_cost, vectors)
        for record.level_size in levels[:-1]:
            launch("join_level", record.level_size // 2, join_cost + 3 * LANES * record.size, vectors)
            record.level += record.level_size

    pending = torch.empty(-(-count * blocks.total // LANES), dtype=torch.int64, device=CPU)
    record.pending = pending.data_ptr()
    cost = blocks.length * (3 * row_cost + join_cost * bool(blocks.head))
    launch("fit_windows", blocks.total, cost, answers.spare)
    if not pending.any():
        return True
    answers.small, low_rank_cost = small_layout(features, features, targets, triangular=True)
    answers.low_rank, answers.slack = address_of_stage("windows.deficient.solve_deficient"), fit_slack(series.cutoff)
    vectors = answers.spare + answers.small.size + 2 + features * (1 + width + targets) // LANES
    launch("fit_windows", blocks.total, cost + blocks.length * LANES * low_rank_cost, vectors)
    return not pending.any()
