"""Prepare the dense kernel for a wide problem."""

from ....problem import Problem
from ....problem.tolerances import MAX_REFINEMENTS, summation_noise
from ..dense.record import DEPTH, PANEL
from ..simd.job import round_up
from ..simd.matmul import WIDTH
from ..simd.vector import LANES
from .dense import Dense, Phase
from .prepared import Prepared
from .sizes import dense_cost, place, vectors

# A step sums at most this many columns, where memory allows, to bound the rounding.
SEGMENT_COLUMNS = 64 * DEPTH


def factoring_wide(problem: Problem) -> tuple[Dense, list[Phase]]:
    """The layout of the solve, and its phases up to the factor."""
    rows, features = problem.rows, problem.features
    dense = Dense(problem, dense_cost(problem, True, False))
    record, depth = dense.record, min(DEPTH, round_up(features, LANES))
    record.order, record.gram_step, record.step = rows, vectors(rows) | 1, depth // LANES | 1
    by_row, y_width = rows * (record.y_width | 1), record.y_width
    record.sums_size = place(record, round_up(rows, LANES) * record.gram_step, dict(y_lines=by_row))
    dense.split(features, SEGMENT_COLUMNS, max(2 * DEPTH, 2 * rows), record.sums_size * LANES)
    dense.band()
    dense.job.noise = summation_noise(features / 32)
    work = dict(tile=rows * record.step, other=depth * record.gram_step, scratch=max(rows * WIDTH, DEPTH * WIDTH))
    state = dict.fromkeys(("origin", "drift", "raw", "centred"), record.x_width + y_width) | dense.factor_sizes()
    state |= dict(diagonal=record.gram_step, roots=2 * record.gram_step, y=by_row, duals=by_row, change=by_row)
    dense.allot(work, state | dict(stats=(1 + 3 * record.segments) * y_width, sums=record.segments * record.sums_size))
    record.right, steps = record.roots, record.segments * record.bands
    phases = [("wide.weigh_rows", 1, 0), ("wide.sum_columns", steps, 0), dense.adding(0), ("wide.fill_in", 1, 0)]
    return dense, phases + dense.factor_phases()


def prepare_wide(problem: Problem) -> Prepared:
    dense, phases = factoring_wide(problem)
    steps, panels = dense.record.segments * dense.record.bands, -(-problem.targets // PANEL)
    for r in range(MAX_REFINEMENTS + 1):
        phases += [("wide.sum_fitted", steps, r), dense.adding(r)] if r else []
        phases += [("wide.solve_duals", panels, r), ("wide.expand", steps, r), ("wide.judge_targets", panels, r)]
    return dense.prepared(phases)
