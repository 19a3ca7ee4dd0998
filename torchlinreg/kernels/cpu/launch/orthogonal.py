"""Prepare and launch the kernels for QR and for the answer of least norm."""

from dataclasses import replace

import torch
from torch import Tensor

from ....problem import Problem
from ....problem.penalty import NO_PENALTY
from ....problem.solution import Solution
from ....problem.statistics import Elimination
from ....problem.tolerances import fit_slack
from ....problem.triangle import TOTALS, Triangle, unpack
from ....runtime.devices import CPU
from ... import routing
from ..dense.record import EliminationRecord, EliminationsRecord
from ..simd.job import round_up
from ..simd.matmul import WIDTH
from ..simd.vector import LANES
from .dense import Dense, Phase
from .prepared import Prepared, remembered
from .schedule import new_doubles, run, task_size
from .sizes import place, vectors

TILE_ROWS = 128
# So many tiles are folded into one triangle, and so many of those into the next. More would round too much.
FAN = 16
# With so many vectors of columns, threads take the tiles of one triangle in turn.
MIN_PANELS_IN_TURN = 16


def solve_by_qr(problem: Problem) -> tuple[Solution, bool] | None:
    if not problem.features or (problem.is_wide and problem.penalty.has_ridge):
        return None
    return _prepare_answer(problem).solve(problem)


def triangle(problem: Problem) -> Triangle:
    count, features, problem = problem.count, problem.features, replace(problem, penalty=NO_PENALTY)
    lines, totals = new_doubles(count, features + 3, features + problem.targets), new_doubles(count, TOTALS)
    if count:
        _prepare_triangle(problem).run(problem, out_coef=lines, out_counts=totals)
    return unpack(lines, totals)


def least_norm(small: Elimination) -> tuple[Tensor, Tensor]:
    small = Elimination(*(part.contiguous() for part in small))
    (count, rows, columns), features = small.factor.shape, small.floors.shape[1]
    coef, ranks = new_doubles(count, columns - features, features), torch.empty(count, dtype=torch.int64, device=CPU)
    layout, cost = small_layout(rows, features, columns - features, triangular=rows == features)
    job = EliminationsRecord(layout, count, task_size(count, cost), *(t.data_ptr() for t in (*small, coef, ranks)))
    run("dense.elimination.least_norm", job, -(-count // job.task_size), cost * job.task_size, layout.size * LANES)
    return coef, ranks


@remembered
def _prepare_triangle(problem: Problem) -> Prepared:
    dense, phases = _reducing(problem, EliminationRecord(), 0)
    return dense.prepared([*phases, ("householder.write_triangle", 1, 0)])


@remembered
def _prepare_answer(problem: Problem) -> Prepared:
    wide = routing.is_wide(problem)
    small, cost = small_layout(problem.rows if wide else problem.features, problem.features, problem.targets, not wide)
    dense, phases = _reducing(problem, small, cost, wide)
    dense.record.small, dense.record.slack = small, fit_slack(problem.cutoff)
    return dense.prepared([("answer.answer_rows", 1, 0)] if wide else [*phases, ("answer.answer_triangle", 1, 0)])


def _reducing(problem: Problem, small: EliminationRecord, cost: int, whole: bool = False) -> tuple[Dense, list[Phase]]:
    """The layout for QR, or with `whole` for all the rows in one tile. `cost` is that of solving `small`."""
    rows, features, width = problem.rows, problem.features, vectors(problem.features + problem.targets)
    dense = Dense(problem, 1000 + cost + rows * (20 * width + (0 if whole else features * (width + 6))))
    record, step = dense.record, width | 1
    record.step, record.y_at, record.level_rows = step, features, max(FAN * TILE_ROWS, 8 * features)
    record.tile_rows = round_up(max(1, rows if whole else min(rows, TILE_ROWS)), LANES)
    record.sums_size, phases = 0 if whole else (features + 3) * step + 1, []
    if dense.shares and record.x_width >= MIN_PANELS_IN_TURN and rows <= record.level_rows:
        phases = [("householder.begin_triangle", 1, 0), ("householder.reduce_in_turn", -(-rows // TILE_ROWS), 0)]
    elif not whole:
        longest = min(FAN * record.level_rows, max(TILE_ROWS, rows * routing.SLICE_COST // dense.cost))
        dense.split(rows, longest, max(TILE_ROWS, 2 * features), record.sums_size * LANES)
        phases = [
            ("householder.reduce_segment", record.segments, 0),
            ("householder.merge_segments", record.segments > 1, 0),
        ]
    second = record.sums_size * (record.segment_length > record.level_rows)
    work = dict(weights=record.tile_rows // LANES, roots=record.tile_rows // LANES, tile=(record.tile_rows + 1) * step)
    work |= dict(scratch=3 + (1 + WIDTH) * LANES + record.tile_rows + 1, other=step + 1 + second)
    state = dict(origin=step, drift=step, left=step, right=step, stats=vectors(record.x_width + 2), factor=small.size)
    dense.allot(work, state | dict(sums=record.segments * record.sums_size))
    return dense, phases


def small_layout(rows: int, features: int, targets: int, triangular: bool) -> tuple[EliminationRecord, int]:
    """The work space of `dense.elimination` for a factor of this size, and the cost of solving it."""
    slots, columns = min(rows, features), features + targets
    small = EliminationRecord(rows, features, targets, slots, triangular, vectors(columns), round_up(vectors(rows), 2))
    small.line_step = (small.row_width + vectors(slots)) | 1
    numbers = dict(
        scales=columns, spreads=columns, reciprocals=features, inverse=features,
        clean=features * slots,  # the coefficients of dependent columns, without those that are noise
        table=columns * slots,  # the same in the units of the norm, for the targets too
        gram=slots * slots, units=features, variances=slots, status=columns,
        order=2 * features,  # the basis, then the dependent columns; twice, for the exchanges
        vectors=2 * features + slots,
    )  # fmt: skip
    sizes = dict(
        scaled=rows * (small.width | 1), lines=(columns + 1) * small.line_step, panel=features * WIDTH * triangular
    )
    small.size = place(small, 0, sizes | {name: vectors(size) for name, size in numbers.items()})
    return small, 2000 + columns * slots * (rows // 4 + 40)
