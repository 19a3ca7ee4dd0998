"""Launch the kernels for rolling windows."""

from typing import NamedTuple

import torch

from ....problem import Problem, spans
from ....problem.rank_rule import has_real_weights, is_mixed
from ....problem.solution import Solution
from ....problem.tolerances import fit_slack
from ....problem.windows import NOT_FINITE, WindowRule
from ....runtime import threads
from ....runtime.devices import CPU
from ...portable import windows as portable
from ..simd.job import layout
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
# Rows join a factor one by one for up to twice this many, whose rounding stays well below the rank rule.
MAX_BLOCK = 128
# The factors of a block's head are kept until its windows are solved. They may hold this many numbers.
MAX_BLOCK_NUMBERS, MIN_BLOCK = 2**17, 8


class Blocks(NamedTuple):
    """See `problem.windows`."""

    length: int  # L, in rows
    total: int  # in a series; the last may reach past its end
    head: int  # rows: at least L - 1, or none for expanding windows
    core: int  # blocks, as far as the series has them


def fit_windows(series: Problem, windows: WindowRule, out: Solution) -> bool:
    features, targets, settled = series.features, series.targets, True
    cached = max(RUN_NUMBERS // (features + 3), MIN_RUN_RESULTS // (series.count * series.rows), features)
    step = min(cached, MAX_FACTOR_NUMBERS // max(features, 4) - features)
    if step < 1 or windows.starts is not None or windows.decay or not isinstance(out, Solution):
        return portable.fit_windows(series, windows, out)
    if targets <= step:
        return _fit(series, windows, out, targets)
    for run in spans(targets, 1, -(-targets // -(-targets // step))):
        some = Solution(out.coef[..., run, :], out.intercept[..., run], out.centre, *(t[..., run, :] for t in out[3:]))
        settled &= _fit(series.with_targets(series.y[..., run]), windows, some, targets)
    return settled


def _plan_blocks(series: Problem, window: int) -> Blocks:
    """As long as may be, while each lane of each thread still gets one."""
    numbers = (series.features + 3) * (series.features + series.targets)
    for_each_lane = -(-series.count * series.rows // (LANES * threads.available()))
    pieces = -(-window // max(MIN_BLOCK, min(for_each_lane, MAX_BLOCK, MAX_BLOCK_NUMBERS // numbers)))
    length = window // pieces if window < series.rows else -(-window // pieces)
    total = -(-series.rows // length)
    if window == series.rows:
        return Blocks(length, total, 0, total - 1)
    return Blocks(length, total, length + window % length - 1, window // length - 1)


def _fit(series: Problem, windows: WindowRule, out: Solution, all_targets: int) -> bool:
    """For a run of the targets, whose results are a view into those of `all_targets`."""
    from ..windows.blocks import FACTORS, WindowRecord
    from ..windows.factors import TOTALS

    features, targets, count = series.features, series.targets, series.count
    width = features + targets
    blocks = _plan_blocks(series, windows.length)
    record, at = WindowRecord(), layout(features, targets, TILE_ROWS)
    solver, described = record.solver, describe(series, at)
    solver.job, solver.min_rows, solver.results = described, windows.min_rows, at.size
    job, results = solver.job, targets * (features + 5) + features
    direct_output(job, out)
    solver.depth = max(1, min(TILE_ROWS, RESULT_VECTORS // results)) if targets == all_targets else 1
    solver.all_targets, solver.not_finite = all_targets, NOT_FINITE
    record.own, record.size = at.size + solver.depth * results, (features + 3) * width + TOTALS
    record.length, record.head, record.core = blocks.length, blocks.head, blocks.core
    solver.scratch = record.own + FACTORS + (3 + blocks.length * bool(blocks.head)) * record.size
    row_cost = 4 * (features + 8) * (width + 16)
    join_cost = row_cost * (features + 4) // 8

    def launch(name: str, each: int, cost: int, vectors: int) -> None:
        record.each, job.count = each, count * each
        run_groups(f"windows.blocks.{name}", record, job, cost, vectors)

    if blocks.core:
        levels = [(blocks.total - 1) >> height for height in range(blocks.core.bit_length())]
        record.leaves, record.nodes = levels[0], sum(levels)
        tree = new_doubles(count, record.nodes, record.size - width)
        record.tree, vectors = tree.data_ptr(), record.own + FACTORS + 2 * record.size
        launch("reduce_blocks", levels[0], blocks.length * row_cost, vectors)
        for record.level_size in levels[:-1]:
            launch("join_level", record.level_size // 2, join_cost + 3 * LANES * record.size, vectors)
            record.level += record.level_size

    flags = torch.empty(2, -(-count * blocks.total // LANES), dtype=torch.int64, device=CPU)
    record.pending, record.spoilt = flags.data_ptr(), flags.data_ptr() + flags.nbytes // 2
    cost = blocks.length * (3 * row_cost + join_cost * bool(blocks.head))
    launch("fit_windows", blocks.total, cost, solver.scratch)
    any_pending, any_spoilt = flags.any(1).tolist()
    if not any_pending:
        return not any_spoilt
    if is_mixed(series):  # the kernel knows one cut-off
        return False
    solver.small, low_rank_cost = small_layout(features, features, targets, triangular=True)
    solver.low_rank, solver.slack = address_of_stage("windows.low_rank.solve_deficient"), fit_slack(series.cutoff)
    vectors = solver.scratch + solver.small.size + 2 + features * (1 + width + targets) // LANES
    launch("fit_windows", blocks.total, cost + blocks.length * LANES * low_rank_cost, vectors)
    return not (flags.any() or has_real_weights(series))
