"""Launch a kernel for `Backend.residual_products`. None needs room for a Gram matrix."""

import torch
from torch import Tensor

from ....problem import CHUNK, Problem
from ....runtime import threads
from ... import routing
from ..simd.job import round_up
from ..simd.vector import LANES
from .dense import Dense
from .prepared import Prepared, remembered
from .schedule import Launch, new_doubles
from .sizes import place, residuals_cost, vectors
from .tall import SEGMENT_TILES, one_pass, summing

# Long rows of a few targets have a kernel of their own. Others are a matrix product on a tile.
MIN_FEATURES, MAX_TARGETS = 96, 4
# Long rows that must be copied fill a tile of this many, which is a cache line of each column.
COPIED_ROWS = 16


def residual_products(problem: Problem, shift: Tensor, coef: Tensor, compensated: bool = False) -> Tensor:
    if not (coef.numel() and problem.rows):
        return new_doubles(*coef.shape).zero_()
    by_rows = problem.features >= MIN_FEATURES and problem.targets <= MAX_TARGETS and not compensated
    prepared = _prepare_by_rows(problem) if by_rows else _prepare_by_tiles(problem, compensated)
    out = new_doubles(problem.count, prepared.record.segments if by_rows else 1, *coef.shape[1:])
    shift = shift.double().expand(problem.count, -1).contiguous()
    prepared.run(problem, in_shift=shift, in_fit=coef.contiguous(), out_products=out)
    return out.sum(1) if out.shape[1] > 1 else out[:, 0]


def reads_in_place(problem: Problem) -> bool:
    """Whether long rows need no copy."""
    return problem.X.stride(-1) == 1 and not problem.omit


@remembered
def _prepare_by_tiles(problem: Problem, compensated: bool) -> Prepared:
    dense = summing(problem, solving=False, compensated=compensated, gram=False)
    return dense.prepared([("moments.read_fit", 1, 0), *one_pass(dense, 1), ("moments.write_products", 1, 1)])


@remembered
def _prepare_by_rows(problem: Problem) -> Prepared:
    from ..dense.residuals import BLOCK_ROWS, RUN_ROWS, ResidualsRecord, add_rows_for

    count, rows, targets, width = problem.count, problem.rows, problem.targets, vectors(problem.features)
    dense, in_place = Dense(problem, residuals_cost(problem)), reads_in_place(problem)
    if in_place:
        dense.allot_tile(RUN_ROWS, 0, 1)
    else:
        dense.allot_tile(COPIED_ROWS, width * LANES, (width + 1) | 1)
    record = ResidualsRecord(dense.record, in_place=in_place)
    record.add_rows = add_rows_for(problem.X.dtype if in_place else torch.float64, targets).address
    record.coef_step = step = (width + 1) | 1
    sizes = dict(at_shift=step, at_fit=targets * step, at_sums=targets * step)
    size = place(record, dense.work_size, sizes | dict(at_present=vectors(RUN_ROWS + BLOCK_ROWS)))

    tasks = max(min(4 * threads.available(), count * dense.cost // routing.THREAD_COST), 1)
    wanted = max(-(-tasks // count), -(-rows // (SEGMENT_TILES * RUN_ROWS)), 4 * dense.cost // routing.SLICE_COST)
    segments = min(wanted, max(1, 4 * CHUNK // (count * targets * step * LANES)))
    record.segment_length = round_up(-(-rows // segments), 2 * COPIED_ROWS)
    record.segments = -(-rows // record.segment_length)
    cost = dense.cost / record.segments
    launch = Launch("dense.residuals.sum_residuals", count * record.segments, cost, size * LANES)
    return Prepared(problem, dense.job, record, launch)
