"""Lay out and prepare the dense kernels for the normal equations."""

import ctypes

import torch
from torch import Tensor

from .... import threads
from ....problem import CHUNK, Problem
from ....summaries import Moments
from ....tolerances import MAX_REFINEMENTS, summation_noise
from ... import routing
from ..copying import copy_for
from ..dense.record import DEPTH, FLAGS, PANEL, SCALARS, DenseRecord
from ..job import LayoutRecord, round_up
from ..matmul import WIDTH
from ..schedule import MAX_WORK, Launch, address_of_stage, new_doubles, task_size
from ..simd import LANES
from ..strided import STEP
from .describe import describe, is_narrow, refine_if_free, specialise
from .prepared import Prepared, remembered
from .sizes import dense_cost, layout_for, vectors

# A step sums at most this many tiles one after another, where memory allows, to bound the rounding.
SEGMENT_TILES = 64
# The rows of a tile. With many columns a longer one makes up for loading and storing the sums.
SHORT_TILE, LONG_TILE, MANY_COLUMNS = 64, 128, 128
# A band of fewer lines would spend more on reading the rows than on multiplying them.
BAND_LINES = 64
# A step reads at most this many targets beside X, which keeps the tile in the cache.
MAX_RUN = 10 * PANEL

Phase = tuple[str, int, int]  # a stage of `dense` as "module.name", its steps, and its refinement


class Dense:
    """A dense kernel's record while it is being laid out. `cost` is that of one problem."""

    def __init__(self, problem: Problem, cost: int, at: LayoutRecord | None = None) -> None:
        self.problem, self.cost, team = problem, cost, threads.available()
        self.job = describe(problem, at or LayoutRecord(size=4), dense=True)
        self.record = record = DenseRecord(features=problem.features, targets=problem.targets, segments=1, bands=1)
        record.x_width, record.y_width = vectors(problem.features), vectors(problem.targets)
        record.coef_step, record.copy_out = (
            record.x_width | 1,
            copy_for(torch.float64, problem.dtype, turns=False).address,
        )
        self.work_size, self.state_size = self.job.at.size, vectors(FLAGS)
        by_target = dict(offsets=record.y_width, ranks=record.y_width, coef=record.targets * record.coef_step)
        self.allot({}, dict(scalars=vectors(SCALARS), **by_target))
        # Threads share a problem if there are too few to go round, if one would keep Ctrl-C waiting, or if
        # there is no room for a state each.
        idle = -problem.count % team / (problem.count + -problem.count % team)
        worthwhile = min(team, cost // (routing.SHARING_COST * (1 if problem.count == 1 else 4)))
        large = cost > routing.SLICE_COST or 3 * team * min(problem.rows, problem.features) ** 2 > MAX_WORK
        self.shares = (idle > 0.2 and worthwhile > problem.count % team) or large
        self.team = max(1, worthwhile) if self.shares else 1

    def split(self, length: int, unit: int, longest: int, shortest: int, doubles_each: int) -> None:
        """Cut `length` rows or columns into segments of whole units, whose sums take `doubles_each`."""
        record, team = self.record, self.team
        wanted = (
            min(team * max(1, min(4, self.cost // (team * routing.TASK_COST))), length // shortest) if team > 1 else 1
        )
        segments = max(wanted, -(-length // longest), 1)
        if segments > 1:  # whole rounds of the team
            most = max(1, 2 * CHUNK // doubles_each)
            segments = min(round_up(segments, team), most - most % team if most > team else most)
        record.segment_length = round_up(-(-max(length, 1) // segments), unit)
        record.segments = -(-max(length, 1) // record.segment_length)

    def band(self) -> None:
        """Where segments are too few or too long, the lines and the targets are cut as well."""
        record = self.record
        wanted = max(-(-self.team // record.segments), 4 * self.cost // (record.segments * routing.SLICE_COST))
        most = max(record.order, record.targets) // BAND_LINES
        record.bands = max(1, min(wanted, most), -(-record.targets // MAX_RUN))
        record.run = round_up(-(-record.targets // record.bands), LANES)

    def factor_sizes(self) -> dict[str, int]:
        order = self.record.order
        width = vectors(order)
        return dict(reciprocals=width, inverse=width, left=width, factor=-(-order // PANEL) * order * WIDTH)

    def factor_phases(self) -> list[Phase]:
        panels = -(-self.record.order // PANEL)
        return [("triangular.factor_panel", panels, 0), ("triangular.invert_factor", panels, 0)]

    def adding(self, refinement: int) -> Phase:
        return "gram.add_segments", self.record.bands * (self.record.segments > 1), refinement

    def allot(self, work: dict[str, int], state: dict[str, int]) -> None:
        """Place more parts, whose sizes are in vectors."""
        self.work_size = place(self.record, self.work_size, {f"at_{name}": size for name, size in work.items()})
        self.state_size = place(self.record, self.state_size, state)

    def prepared(self, phases: list[Phase]) -> Prepared:
        record, job, count = self.record, self.job, self.problem.count
        table = [(address_of_stage(f"dense.{name}"), steps, gate) for name, steps, gate in phases if steps]
        record.kept_phases = (ctypes.c_int64 * (3 * len(table)))(*(number for row in table for number in row))
        record.phases, record.phase_count = ctypes.addressof(record.kept_phases), len(table)
        record.steps, record.at_state = sum(row[1] for row in table), self.work_size
        if self.shares:
            tasks, size = count * record.steps, self.work_size
            cost = self.cost / max(row[1] for row in table)
        else:
            job.task_size = task_size(count, self.cost) if count * self.cost > 2 * routing.THREAD_COST else count
            tasks, cost, size = -(-count // job.task_size), self.cost * job.task_size, self.work_size + self.state_size
        record.job = job
        launch = Launch("dense.steps.run_steps", tasks, cost, size * LANES, self.team if self.shares else None)
        return Prepared(self.problem, job, record, launch, self.shares * self.state_size * LANES)


def place(record: ctypes.Structure, start: int, sizes: dict[str, int]) -> int:
    for name, size in sizes.items():
        setattr(record, name, start)
        start += size
    return start


def summing(problem: Problem, solving: bool) -> Dense:
    """The layout of the pass over the rows, and if `solving` of the solve."""
    rows, features, targets = problem.rows, problem.features, problem.targets
    # Compiling a stage for the shape takes longer the more columns it has.
    least = routing.NARROW_COST * (1 if is_narrow(problem) else 10)
    narrow = is_narrow(problem, routing.MAX_NARROW_SUMS) and dense_cost(problem, False) * problem.count > least
    narrow &= rows >= 2 * STEP * LANES
    dense = Dense(
        problem, dense_cost(problem, solving, narrow), layout_for(problem, -(-rows // LANES)) if narrow else None
    )
    record, job = dense.record, dense.job
    if narrow:
        specialise(job, problem, down_rows=True)
    x_width, y_width = record.x_width, record.y_width
    record.order, record.y_at, record.gram_step = features, x_width * LANES, x_width | 1
    record.tile_rows = min(LONG_TILE if features >= MANY_COLUMNS else SHORT_TILE, round_up(max(rows, 1), LANES))
    job.shift_rows = min(record.tile_rows, LANES if job.single else max(2 * LANES, 2 * features))
    lines = round_up(features, LANES) * record.gram_step
    parts = dict(x_totals=2 * x_width + 1, y_lines=targets * record.gram_step, y_totals=2 * y_width)
    record.sums_size = place(record, lines, parts)
    tile = job.at.tile_rows * LANES if narrow else record.tile_rows
    dense.split(rows, LANES, SEGMENT_TILES * tile, max(2 * tile, 8 * features), record.sums_size * LANES)
    if narrow:
        record.run = round_up(targets, LANES)
    else:
        dense.band()
    chain = job.at.tile_rows if narrow else record.tile_rows
    job.noise = summation_noise(record.segment_length / tile + record.segments.bit_length() + (chain / 64) ** 2)
    record.step, width = (x_width + max(1, record.run // LANES)) | 1, x_width + y_width
    work = dict(weights=record.tile_rows // LANES, roots=record.tile_rows // LANES, tile=record.tile_rows * record.step)
    work |= dict(scratch=max(2 * features, DEPTH * (targets > 1)) * WIDTH + record.step + 3, other=2 * x_width + 1)
    state = dict.fromkeys(("shift", "origin", "drift", "raw", "centred"), width) | dict(stats=y_width, right=x_width)
    dense.allot(work, state | (dense.factor_sizes() if solving else {}) | dict(sums=record.segments * record.sums_size))
    record.diagonal = record.centred
    return dense


def one_pass(dense: Dense, refinement: int) -> list[Phase]:
    return [("sums.sum_rows", dense.record.segments * dense.record.bands, refinement), dense.adding(refinement)]


def factoring_tall(problem: Problem) -> tuple[Dense, list[Phase]]:
    """The layout of a tall problem's solve, and its phases up to the factor."""
    dense = summing(problem, solving=True)
    phases = [("sums.find_shift", dense.record.bands, 0), *one_pass(dense, 0), ("tall.centre_sums", 1, 0)]
    return dense, phases + dense.factor_phases()


def prepare_tall(problem: Problem) -> Prepared:
    (dense, phases), panels = factoring_tall(problem), -(-problem.targets // PANEL)
    refine_if_free(dense.job, dense.cost * problem.count)
    for refinement in range(MAX_REFINEMENTS + 1):
        phases += [*(one_pass(dense, refinement) if refinement else []), ("tall.solve_targets", panels, refinement)]
    return dense.prepared(phases)


def factoring_wide(problem: Problem) -> tuple[Dense, list[Phase]]:
    """The same for a wide problem."""
    rows, features = problem.rows, problem.features
    dense = Dense(problem, dense_cost(problem, True, False))
    record, depth = dense.record, min(DEPTH, round_up(features, LANES))
    record.order, record.gram_step, record.step = rows, vectors(rows) | 1, depth // LANES | 1
    by_row, y_width = rows * (record.y_width | 1), record.y_width
    record.sums_size = place(record, round_up(rows, LANES) * record.gram_step, dict(y_lines=by_row))
    dense.split(features, LANES, SEGMENT_TILES * DEPTH, max(2 * DEPTH, 2 * rows), record.sums_size * LANES)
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


def moments(problem: Problem) -> Moments:
    columns = problem.features + problem.targets
    sizes = [(1 + columns) * (1 + problem.features), columns, 1, problem.targets]
    out = new_doubles(problem.count, sum(sizes))
    noise = _prepare_moments(problem).run(problem, out_coef=out).noise if problem.count else 0.0
    products, shift, rows, squares = out.split(sizes, 1)
    return Moments(products.unflatten(1, (1 + columns, -1)), squares, shift, rows[:, 0].long(), noise)


def residual_products(problem: Problem, shift: Tensor, coef: Tensor) -> Tensor:
    out = coef.clone(memory_format=torch.contiguous_format)
    if out.numel():
        _prepare_residuals(problem).run(
            problem, out_coef=out, out_centre=shift.double().expand(problem.count, -1).contiguous()
        )
    return out


def taking_moments(problem: Problem) -> tuple[Dense, list[Phase]]:
    dense = summing(problem, solving=False)
    return dense, [("sums.find_shift", dense.record.bands, 0), *one_pass(dense, 0), ("moments.write_moments", 1, 0)]


@remembered
def _prepare_moments(problem: Problem) -> Prepared:
    dense, phases = taking_moments(problem)
    return dense.prepared(phases)


@remembered
def _prepare_residuals(problem: Problem) -> Prepared:
    dense = summing(problem, solving=False)
    return dense.prepared([("moments.read_fit", 1, 0), *one_pass(dense, 1), ("moments.write_products", 1, 1)])
