"""Launch a kernel of `rounds`, with problems in the lanes, or the rows of one, or its rows on all threads."""

from typing import Any

from ....problem import CHUNK, Problem
from ....problem.solution import Solution
from ....problem.tolerances import summation_noise
from ....runtime import threads
from ... import routing
from ..simd.job import round_up
from ..simd.vector import LANES
from .describe import describe, direct_output, point_at
from .schedule import Launch, new_doubles, task_size
from .sizes import layout_for, row_cost

# A segment has at most this many rows, where memory allows, to bound the rounding of its sums.
SEGMENT_ROWS = 2**15
# The work between two rounds, in rows, beside one row for each column; and what adding up the lanes adds to it.
CONCLUDING_ROWS, JOINING_ROWS = 12, 6
# With more work in a round, a problem goes in segments even on one thread, so that Ctrl-C gets through.
MAX_ROUND_COST = routing.SLICE_COST // 50


class RoundsPlan:
    """The launches for tensors of one form. Between the two steps, the kernel's launcher allots the work space."""

    def __init__(self, record: Any, problem: Problem, in_order: bool = False) -> None:
        """Choose what the lanes hold, and describe the problem in `record.rounds`."""
        count, rows, team = problem.count, problem.rows, threads.available()
        long = rows > routing.MAX_LANE_ROWS or rows * row_cost(layout_for(problem, rows)) > MAX_ROUND_COST * 4
        apart = count == 1 or in_order or long
        if not apart:  # idle lanes and threads cost as much as busy ones
            between = CONCLUDING_ROWS + problem.features
            together = -(-count // (team * LANES)) * (rows + between)
            apart = -(-count // team) * (rows / LANES + between + JOINING_ROWS) < together
        at = layout_for(problem, -(-rows // LANES) if apart else rows)
        self.record, self.described = record, describe(problem, at)  # the copy below points to its arrays
        record.rounds.apart, record.rounds.job = apart, self.described
        job, segment = record.rounds.job, min(rows, SEGMENT_ROWS) / LANES if apart else rows
        job.shift_rows = min(max(4, problem.features), at.tile_rows)
        job.noise = summation_noise(segment / at.tile_rows + rows // SEGMENT_ROWS)

    def schedule(self, kernel: Any, passes: int, table: int = 0) -> None:
        """`kernel` is a module with the two stages. It takes about so many passes, and `table` more vectors."""
        rounds, team = self.record.rounds, threads.available()
        job, lanes, self.size = rounds.job, 1 if rounds.apart else LANES, (rounds.size + table) * LANES
        rounds.add_tile, rounds.conclude = kernel.add_tile.address, kernel.conclude.address
        count, cost = job.count, row_cost(job.at) * (job.rows * lanes // LANES + 1)
        threads_idle = count < 2 * team and count % team and cost > 3 * routing.THREAD_COST
        if rounds.apart and (threads_idle or cost > MAX_ROUND_COST):
            worthwhile = min(4 * team, cost // routing.THREAD_COST, job.rows // (16 * LANES * job.at.terms))
            segments = round_up(max(worthwhile, -(-job.rows // SEGMENT_ROWS)), team)
            segments = min(segments, max(1, 2 * CHUNK // (rounds.spare - rounds.sums + 1)))
            job.segment_rows = round_up(-(-job.rows // segments), LANES)
            job.segments = -(-job.rows // job.segment_rows)
            self.launch = Launch("rounds.add_segment", job.segments, cost / job.segments, rounds.size * LANES)
        else:
            cost = passes * (cost + row_cost(job.at) * (CONCLUDING_ROWS + job.at.terms)) / lanes
            job.task_size = task_size(count, cost, lanes) if count > lanes else lanes
            self.launch = Launch("rounds.run_rounds", -(-count // job.task_size), cost * job.task_size, self.size)

    def filled(self, problem: Problem, solution: Solution) -> Any:
        """A record for one call, on the whole batch."""
        record = type(self.record).from_buffer_copy(self.record)
        point_at(job := record.rounds.job, problem)
        direct_output(job, solution)
        return record

    def run(self, record: Any) -> bool:
        """Returns whether all problems are settled."""
        rounds = record.rounds
        job = rounds.job
        if not job.segments:
            self.launch(record)
            return not job.unsettled
        home, totals = new_doubles(self.size), new_doubles(job.segments, rounds.spare - rounds.sums + 1)
        rounds.home, rounds.totals = home.data_ptr(), totals.data_ptr()
        between, one_segment = (Launch(f"rounds.{name}", 1, 1, 0) for name in ("between_rounds", "add_segment"))
        for problem in range(job.count):
            rounds.problem = problem
            between(record)
            while rounds.again:
                for segment in range(job.segments if rounds.in_order else 1):
                    rounds.segment = segment
                    (one_segment if rounds.in_order else self.launch)(record)
                between(record)
        return not job.unsettled


def suits_rounds(problem: Problem) -> bool:
    return 0 < problem.features <= routing.MAX_LANE_FEATURES and problem.count * problem.rows * problem.targets > 0
