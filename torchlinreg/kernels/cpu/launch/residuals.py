"""Launch a kernel for `Backend.residual_products`. None needs room for a Gram matrix."""

from functools import partial

from torch import Tensor

from ....problem import CHUNK, Problem
from ....runtime import threads
from ... import routing
from ..simd.job import round_up
from ..simd.vector import LANES
from .long_rows import COPIED_ROWS, lay_out
from .prepared import Prepared, remembered
from .schedule import Launch, new_doubles
from .sizes import place, residuals_cost
from .tall import SEGMENT_TILES, one_pass, summing

# Long rows of a few targets have a kernel of their own. Others are a matrix product on a tile.
MIN_FEATURES, MAX_TARGETS = 96, 4


def residual_products(problem: Problem, shift: Tensor, coef: Tensor, compensated: bool = False) -> Tensor:
    if not (coef.numel() and problem.rows):
        return new_doubles(*coef.shape).zero_()
    by_rows = problem.features >= MIN_FEATURES and problem.targets <= MAX_TARGETS and not compensated
    prepared = _prepare_by_rows(problem) if by_rows else _prepare_by_tiles(problem, compensated)
    out = new_doubles(problem.count, prepared.record.segments if by_rows else 1, *coef.shape[1:])
    shift = shift.double().expand(problem.count, -1).contiguous()
    prepared.run(problem, in_shift=shift, in_fit=coef.contiguous(), out_products=out)
    return out.sum(1) if out.shape[1] > 1 else out[:, 0]


@remembered
def _prepare_by_tiles(problem: Problem, compensated: bool) -> Prepared:
    dense = summing(problem, solving=False, compensated=compensated, gram=False)
    return dense.prepared([("moments.read_fit", 1, 0), *one_pass(dense, 1), ("moments.write_products", 1, 1)])


@remembered
def _prepare_by_rows(problem: Problem) -> Prepared:
    from ..dense.residuals import RUN_ROWS, add_rows_for

    count, rows, targets, cost = problem.count, problem.rows, problem.targets, residuals_cost(problem)
    job, record, size = lay_out(problem, RUN_ROWS, partial(add_rows_for, targets=targets))
    record.coef_step = step = (record.x_width + 1) | 1
    size = place(record, size, dict(at_shift=step, at_fit=targets * step, at_sums=targets * step))

    tasks = max(min(4 * threads.available(), count * cost // routing.THREAD_COST), 1)
    wanted = max(-(-tasks // count), -(-rows // (SEGMENT_TILES * RUN_ROWS)), 4 * cost // routing.SLICE_COST)
    segments = min(wanted, max(1, 4 * CHUNK // (count * targets * step * LANES)))
    record.segment_length = round_up(-(-rows // segments), COPIED_ROWS)
    record.segments = -(-rows // record.segment_length)
    launch = Launch("dense.residuals.sum_residuals", count * record.segments, cost / record.segments, size * LANES)
    return Prepared(problem, job, record, launch)
