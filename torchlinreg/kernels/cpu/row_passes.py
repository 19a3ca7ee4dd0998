"""The launches of the kernels in `tall`, and the arrays that they share."""

import torch
from torch import Tensor

from ... import threads
from ...problem import CHUNK, Problem
from ...tolerances import summation_noise
from .. import routing
from .describe import describe, specialise
from .job import round_up
from .schedule import new_doubles, run
from .simd import LANES
from .sizes import LONG_TILE, layout_for, row_cost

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
