"""The launches of the kernels in `tall`, and the arrays that they share."""

import torch
from torch import Tensor

from .... import threads
from ....problem import CHUNK, Problem
from ....solution import Solution
from ....summaries import Moments
from ....tolerances import summation_noise
from ... import routing
from ..job import LayoutRecord, round_up
from ..schedule import new_doubles, run
from ..simd import LANES
from .describe import describe, direct_output, refine_if_free, specialise
from .sizes import LONG_TILE, fit_cost, layout_for, row_cost

# One task sums at most this many rows, where memory allows, to bound the rounding.
SEGMENT_ROWS = 64 * LONG_TILE * LANES
# A band of fewer lines would spend more on reading the rows than on multiplying them.
BAND_LINES = 32


class RowPasses:
    def __init__(self, problem: Problem) -> None:
        count, rows, team = problem.count, problem.rows, threads.available()
        at = layout_for(problem, -(-rows // LANES))
        size, tile = at.gram_rows * at.gram_step + 1, at.tile_rows * LANES
        self.job = job = describe(problem, at)
        self.cost = row_cost(at) * -(-rows // LANES)
        if self.cost * count > routing.NARROW_COST:
            specialise(job, problem, down_rows=True)

        # A few tasks for each thread, as long as a task outweighs adding up its sums.
        tasks = min(4 * team, self.cost * count // routing.THREAD_COST) if team > 1 else 1
        segments = max(
            min(
                -(-tasks // count),
                max(rows // max(2 * tile, 16 * at.terms), min(team, rows // tile) * (at.targets > at.features)),
            ),
            -(-rows // SEGMENT_ROWS),
        )
        most = max(1, 2 * CHUNK // (count * size))
        if segments > 1:  # whole rounds of the team
            segments = min(round_up(segments, team), most - most % team if most > team else most)
        job.segment_rows = round_up(-(-rows // segments), LANES)
        job.segments = -(-rows // job.segment_rows)
        job.bands = max(1, min(-(-team // (count * job.segments)), at.terms // BAND_LINES))
        job.noise = summation_noise(job.segment_rows / tile + job.segments)
        self.sums = new_doubles(count, job.segments, size)
        self.estimates = new_doubles(count, at.columns + at.targets * at.terms)
        job.sums, job.estimates = self.sums.data_ptr(), self.estimates.data_ptr()

    def find_shifts(self) -> None:
        job = self.job
        run("tall.find_shifts", job, job.count, 16 * job.shift_rows * job.at.columns, job.at.size * LANES)

    def sum_rows(self) -> None:
        job = self.job
        if job.refinement:
            job.bands = 1
        parts = job.segments * job.bands
        run("tall.sum_rows", job, job.count * parts, self.cost / parts, job.at.size * LANES)

    def totals(self, first: int = 0) -> tuple[Tensor, Tensor]:
        """The lines of products from `first` on, and the counts of rows."""
        step = self.job.at.gram_step
        sums = self.sums[..., first * step :]
        sums = sums.sum(1) if self.job.segments > 1 else sums[:, 0]
        return sums[:, :-1].unflatten(1, (-1, step)), sums[:, -1].to(torch.int64)


def fit_apart(problem: Problem, at: LayoutRecord) -> tuple[Solution, bool] | None:
    """`Backend.fused_cholesky`, with the rows of each problem in the lanes."""
    count, features = problem.count, problem.features
    if features > (routing.MAX_LONE_FEATURES if count < LANES else routing.MAX_LANE_FEATURES):
        return None
    numbers_each = at.tables + at.gram_rows * at.gram_step * -(-problem.rows // SEGMENT_ROWS)
    if count == 1 or count * numbers_each <= CHUNK:
        return _fit_tall(problem)
    solution, settled = Solution.empty(problem), True
    for place, part in problem.chunks(numbers_each):
        fitted, all_settled = _fit_tall(part)
        solution.flat().put(place, fitted)
        settled &= all_settled
    return solution, settled


def _fit_tall(problem: Problem) -> tuple[Solution, bool]:
    passes, solution = RowPasses(problem), Solution.empty(problem)
    job, at = passes.job, passes.job.at
    direct_output(job, solution)
    refine_if_free(job, fit_cost(at, problem.rows // LANES) * job.count)
    groups = -(-job.count // LANES)
    states = new_doubles(groups * at.tables * LANES)
    job.states = states.data_ptr()
    passes.find_shifts()
    while not job.refinement or job.hopeful:
        job.unsettled = job.hopeful = 0
        passes.sum_rows()
        run("tall_solve.solve_sums", job, groups, fit_cost(at, job.segments * LANES), 0)
        job.refinement += 1
    return solution, not job.unsettled


def moments(problem: Problem) -> Moments:
    passes = RowPasses(problem)
    passes.find_shifts()
    passes.sum_rows()
    at, (products, rows) = passes.job.at, passes.totals()
    targets = torch.arange(at.terms, at.columns, device="cpu")
    squares = products[:, targets, targets.clamp(max=at.gram_columns)]
    shift = passes.estimates[:, 1 : at.columns]
    return Moments(products[:, : at.columns, : at.terms], squares, shift, rows, passes.job.noise)


def residual_products(problem: Problem, shift: Tensor, coef: Tensor) -> Tensor:
    passes = RowPasses(problem)
    at = passes.job.at
    passes.estimates[:, 1:] = torch.cat([shift, coef.flatten(1)], 1)
    passes.job.refinement = 1
    passes.sum_rows()
    return passes.totals(at.terms)[0][:, : at.targets, : at.terms]
