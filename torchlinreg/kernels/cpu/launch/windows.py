"""Launch the kernels for rolling windows."""

import ctypes
from dataclasses import replace

import torch

from ....problem import Problem, spans
from ....problem.penalty import NO_PENALTY
from ....problem.rank_rule import has_real_weights, is_mixed
from ....problem.solution import Solution
from ....problem.tolerances import fit_slack
from ....problem.triangle import Triangle
from ....problem.windows import NOT_FINITE, WindowRule
from ....runtime import threads
from ....runtime.devices import CPU
from ...portable import windows as portable
from ..simd.job import DOUBLE, INTEGER, SINGLE, layout
from ..simd.vector import LANES
from ..windows.record import FACTORS, SPARE_FACTORS, WindowRecord
from .describe import describe
from .orthogonal import small_layout
from .schedule import address_of_stage, new_doubles, run, run_groups

# A thread's work space holds a dozen factors or more in each lane: with this many numbers each, 50 MB.
MAX_FACTOR_NUMBERS = 2**16
# Targets go in runs whose factors stay in the cache, as long as a run has enough results to be worth its launches.
RUN_NUMBERS, MIN_RUN_RESULTS = 2**10, 2**16
TILE_ROWS = 32
# The results of some windows are written together, if they take at most this many vectors.
RESULT_VECTORS = 256
# Rows join a factor one by one for up to twice this many, whose rounding stays well below the rank rule.
MAX_BLOCK = 128
# The factors of a block's head are kept until its windows are solved. They may hold this many numbers.
MAX_BLOCK_NUMBERS, MIN_BLOCK = 2**17, 8
# Stages are compiled for a size with up to this many columns, if there are at least so many windows.
MAX_UNROLLED_COLUMNS, MIN_UNROLLED_WINDOWS = 9, 2**16

_KINDS = {torch.float64: DOUBLE, torch.float32: SINGLE, torch.int64: INTEGER}


def fit_windows(series: Problem, windows: WindowRule, out: Solution | Triangle) -> bool:
    features, targets, settled = series.features, series.targets, True
    cached = max(RUN_NUMBERS // (features + 3), MIN_RUN_RESULTS // (series.count * series.rows), features)
    most = MAX_FACTOR_NUMBERS // max(features, 4) - features
    if most < (1 if isinstance(out, Solution) else targets):
        return portable.fit_windows(series, windows, out)
    if isinstance(out, Triangle):
        return _Launches(replace(series, penalty=NO_PENALTY), windows, out).run()
    if targets <= (step := min(cached, most)):
        return _Launches(series, windows, out).run()
    for some in spans(targets, 1, -(-targets // -(-targets // step))):
        part = Solution(
            out.coef[..., some, :], out.intercept[..., some], out.centre, *(t[..., some, :] for t in out[3:])
        )
        settled &= _Launches(series.with_targets(series.y[..., some]), windows, part).run()
    return settled


class _Launches:
    """For all the targets, or for a run of them, whose results are then a view into those of all."""

    def __init__(self, series: Problem, windows: WindowRule, out: Solution | Triangle) -> None:
        from ..windows.factors import size_of

        self.series, self.record, at = series, WindowRecord(), layout(series.features, series.targets, TILE_ROWS)
        record, self.described = self.record, describe(series, at)
        record.job, record.own, record.keeps_triangles = self.described, at.size, isinstance(out, Triangle)
        record.window, record.min_rows, record.not_finite = windows.length, windows.min_rows, NOT_FINITE
        record.size = size_of(series.features, series.targets, record.keeps_triangles)
        if windows.starts is not None:
            record.starts = windows.starts.data_ptr()
        if windows.decay:
            record.clock, record.halflife = windows.decay.clock.data_ptr(), windows.decay.halflife
        self.has_heads = windows.starts is not None or windows.length < series.rows
        self.row_cost = 4 * (series.features + 8) * (series.features + series.targets + 16)
        self.join_cost = self.row_cost * (series.features + 4) // 8
        self._choose_blocks()
        self._direct_output(out)
        self._choose_stages()

    def run(self) -> bool:
        series, record = self.series, self.record
        tree = self._build_tree() if record.window > record.length else None  # noqa: F841 (the kernel reads it)
        items = -(-series.rows // record.length)
        if record.starts:
            firsts = torch.empty(series.rows + 1, dtype=torch.int64, device=CPU)
            record.firsts = firsts.data_ptr()
            run("windows.items.plan_items", record, 1, 1, 0)
            items = record.each
        flags = torch.empty(2, -(-series.count * items // LANES), dtype=torch.int64, device=CPU)
        record.pending, record.spoilt = flags.data_ptr(), flags.data_ptr() + flags.nbytes // 2
        rows = -(-series.rows // items)
        cost = rows * (3 * self.row_cost + self.join_cost * self.has_heads)
        self._launch("blocks.fit_windows", items, cost, record.scratch)
        any_pending, any_spoilt = flags.any(1).tolist()
        if not any_pending:
            return not any_spoilt
        if record.keeps_triangles or is_mixed(series):  # the kernel knows one cut-off
            return False
        features, targets = series.features, series.targets
        record.small, low_rank_cost = small_layout(features, features, targets, triangular=True)
        record.low_rank, record.slack = address_of_stage("windows.low_rank.solve_deficient"), fit_slack(series.cutoff)
        record.unrolled, vectors = 0, record.small.size + 2 + features * (1 + features + 2 * targets) // LANES
        self._launch("blocks.fit_windows", items, cost + rows * LANES * low_rank_cost, record.scratch + vectors)
        return not (flags.any() or has_real_weights(series) or record.clock)

    def _launch(self, name: str, each: int, cost: int, vectors: int) -> None:
        self.record.each, self.record.job.count = each, self.series.count * each
        run_groups(f"windows.{name}", self.record, self.record.job, cost, vectors)

    def _choose_blocks(self) -> None:
        """As long as may be, while each lane of each thread still gets one. They divide a window with little left."""
        series, record = self.series, self.record
        for_each_lane = -(-series.count * series.rows // (LANES * threads.available()))
        most = max(MIN_BLOCK, MAX_BLOCK_NUMBERS // record.size)
        pieces = -(-record.window // max(MIN_BLOCK, min(for_each_lane, MAX_BLOCK, most)))
        record.length = record.window // pieces if self.has_heads else -(-record.window // pieces)
        # The start of a window in time may move on faster than its end.
        record.slots = min(2 * record.length, most) if record.starts else record.length if self.has_heads else 1

    def _direct_output(self, out: Solution | Triangle) -> None:
        record, time = self.record, 0 if isinstance(out, Triangle) else len(self.series.shape)
        sizes = [part.shape[time + 1 :].numel() for part in out]
        steps = [part.stride(time) if part.numel() else 0 for part in out]
        parts = [(t.data_ptr(), *pair, _KINDS[t.dtype]) for t, *pair in zip(out, sizes, steps, strict=True)]
        self.parts = (ctypes.c_int64 * (4 * len(parts)))(*(number for part in parts for number in part))
        record.parts, record.part_count, record.result_size = ctypes.addressof(self.parts), len(parts), sum(sizes)
        record.depth = max(1, min(TILE_ROWS, RESULT_VECTORS // sum(sizes))) if sizes == steps else 1
        record.results = record.own + FACTORS + (SPARE_FACTORS + record.slots) * record.size
        record.scratch = record.results + record.depth * (sum(sizes) + max(sizes)) + LANES

    def _choose_stages(self) -> None:
        from ..windows import unrolled

        series, record = self.series, self.record
        record.add_row = address_of_stage("windows.factors.add_row")
        small = 0 < series.features <= MAX_UNROLLED_COLUMNS - series.targets
        if small and series.count * series.rows >= MIN_UNROLLED_WINDOWS and not record.keeps_triangles:
            shape = unrolled.Shape(series.features, series.targets, TILE_ROWS, series.intercept)
            record.add_row = unrolled.add_row_for(shape).address
            if not (record.clock and series.penalty.has_ridge):
                record.unrolled = unrolled.answer_for(
                    shape, self.has_heads, bool(record.job.single), series.cutoff
                ).address

    def _build_tree(self) -> torch.Tensor:
        series, record = self.series, self.record
        record.leaves, heights = (series.rows - 1) // record.length, ((record.window - 1) // record.length).bit_length()
        record.nodes = sum(record.leaves >> height for height in range(heights))
        tree = new_doubles(series.count, record.nodes, record.size - series.features - series.targets)
        record.tree, vectors = tree.data_ptr(), record.own + FACTORS + 2 * record.size
        self._launch("tree.reduce_blocks", record.leaves, record.length * self.row_cost, vectors)
        for record.height in range(heights - 1):
            nodes = record.leaves >> record.height
            self._launch("tree.join_level", nodes // 2, self.join_cost + 3 * LANES * record.size, vectors)
            record.level += nodes
        return tree
