"""Prepare the dense kernels that sum a problem's rows: for its fit or its moments."""

from ....problem import CHUNK, Problem
from ....problem.statistics import Moments
from ....problem.tolerances import MAX_REFINEMENTS, summation_noise
from ... import routing
from ..dense.record import DEPTH, PANEL
from ..simd.job import round_up
from ..simd.matmul import WIDTH
from ..simd.strided import STEP
from ..simd.vector import LANES
from .dense import Dense, Phase
from .describe import is_narrow, refine_if_free, specialise
from .prepared import Prepared, remembered
from .schedule import address_of_stage, new_doubles
from .sizes import dense_cost, layout_for, place, residuals_cost

# A step sums at most this many tiles one after another, where memory allows, to bound the rounding.
SEGMENT_TILES = 64
# The rows of a tile. With many columns a longer one makes up for loading and storing the sums.
SHORT_TILE, LONG_TILE, MANY_COLUMNS = 64, 128, 128
# With so many features and targets, three matrix products are faster than double-double arithmetic.
MIN_SPLIT = 8


def summing(problem: Problem, solving: bool, compensated: bool = False, gram: bool = True) -> Dense:
    """The layout of the pass over the rows, and if `solving` of the solve. Without the `gram` it only refines."""
    rows, features, targets = problem.rows, problem.features, problem.targets
    # Compiling a stage for the shape takes longer the more columns it has.
    least = routing.NARROW_COST * (1 if is_narrow(problem) else 10)
    narrow = is_narrow(problem, routing.MAX_NARROW_SUMS) and dense_cost(problem, False) * problem.count > least
    narrow &= rows >= 2 * STEP * LANES
    at = layout_for(problem, -(-rows // LANES)) if narrow else None
    cost = dense_cost(problem, solving, narrow) if gram or narrow else residuals_cost(problem, compensated)
    dense = Dense(problem, cost, at)
    record, job = dense.record, dense.job
    if narrow:
        specialise(job, problem, down_rows=True)
    x_width, y_width = record.x_width, record.y_width
    record.order, record.y_at, record.gram_step = features * gram, x_width * LANES, x_width | 1
    record.tile_rows = min(LONG_TILE if features >= MANY_COLUMNS else SHORT_TILE, round_up(max(rows, 1), LANES))
    record.tile_rows = min(record.tile_rows, round_up(CHUNK // (features + 1) + 1, LANES))
    job.shift_rows = min(record.tile_rows, LANES if job.single else max(2 * LANES, 2 * features))
    lines = round_up(record.order, LANES) * record.gram_step
    parts = dict(x_totals=2 * x_width + 1, y_lines=targets * record.gram_step, y_totals=2 * y_width)
    if compensated:
        job.compensated = address_of_stage("dense.compensated.add_compensated")
        parts["y_lows"] = targets * record.gram_step + y_width
    record.sums_size = place(record, lines, parts)
    tile = job.at.tile_rows * LANES if narrow else record.tile_rows
    dense.split(rows, SEGMENT_TILES * tile, max(2 * tile, 8 * record.order), record.sums_size * LANES)
    if narrow:
        record.run = round_up(targets, LANES)
    else:
        dense.band()
    chain = job.at.tile_rows if narrow else record.tile_rows
    job.noise = summation_noise(record.segment_length / tile + record.segments.bit_length() + (chain / 64) ** 2)
    record.step, width = (x_width + max(1, record.run // LANES)) | 1, x_width + y_width
    work = dict(weights=record.tile_rows // LANES, roots=record.tile_rows // LANES, tile=record.tile_rows * record.step)
    work |= dict(scratch=max(2 * features, DEPTH * (targets > 1)) * WIDTH + record.step + 3 + WIDTH)
    if compensated and solving and min(features, targets) >= MIN_SPLIT:
        record.split, work["rests"] = address_of_stage("dense.split.add_split"), work["tile"]
    work |= dict(other=2 * x_width + 1, residuals=3 * record.tile_rows // LANES * compensated)
    state = dict.fromkeys(("shift", "origin", "drift", "raw", "centred"), width) | dict(stats=y_width, right=x_width)
    dense.allot(work, state | (dense.factor_sizes() if solving else {}) | dict(sums=record.segments * record.sums_size))
    record.diagonal = record.centred
    return dense


def one_pass(dense: Dense, refinement: int) -> list[Phase]:
    return [("sums.sum_rows", dense.record.segments * dense.record.bands, refinement), dense.adding(refinement)]


def factoring_tall(problem: Problem) -> tuple[Dense, list[Phase]]:
    """The layout of a tall problem's solve, and its phases up to the factor."""
    dense = summing(problem, solving=True, compensated=problem.compensated)
    phases = [("sums.find_shift", dense.record.bands, 0), *one_pass(dense, 0), ("tall.centre_sums", 1, 0)]
    return dense, phases + dense.factor_phases()


def prepare_tall(problem: Problem) -> Prepared:
    (dense, phases), panels = factoring_tall(problem), -(-problem.targets // PANEL)
    refine_if_free(dense.job, dense.cost * problem.count)
    for refinement in range(MAX_REFINEMENTS + 1):
        phases += [*(one_pass(dense, refinement) if refinement else []), ("tall.solve_targets", panels, refinement)]
    return dense.prepared(phases)


def moments(problem: Problem) -> Moments:
    columns = problem.features + problem.targets
    sizes = [(1 + columns) * (1 + problem.features), columns, 1, problem.targets]
    out = new_doubles(problem.count, sum(sizes))
    noise = _prepare_moments(problem).run(problem, out_moments=out).noise if problem.count else 0.0
    products, shift, rows, squares = out.split_with_sizes(sizes, 1)
    products = products.view(problem.count, 1 + columns, 1 + problem.features)
    return Moments(products, squares, shift, rows.long().squeeze_(1), noise)


@remembered
def _prepare_moments(problem: Problem) -> Prepared:
    dense = summing(problem, solving=False)
    shifting = "sums.find_shift", dense.record.bands, 0
    return dense.prepared([shifting, *one_pass(dense, 0), ("moments.write_moments", 1, 0)])
