"""Launch a kernel of `rounds`, with problems in the lanes, or the rows of one, or its rows on all threads."""

import ctypes
from typing import Any

from .... import threads
from ....problem import CHUNK, Problem
from ....tolerances import summation_noise
from ... import routing
from ..job import round_up
from ..schedule import new_doubles, run, task_size
from ..simd import LANES
from .describe import describe
from .sizes import layout_for, row_cost
from .tall import SEGMENT_ROWS

# The work between two rounds, in rows, beside one row for each column; and what adding up the lanes adds to it.
CONCLUDING_ROWS, JOINING_ROWS = 12, 6
# With more work in a round, a problem goes in segments even on one thread, so that Ctrl-C gets through.
MAX_ROUND_COST = routing.SLICE_COST // 50


def lay_out(rounds: Any, problem: Problem, in_order: bool = False) -> None:
    """Choose what the lanes hold, and describe the problem in a `RoundsRecord`."""
    count, rows, team = problem.count, problem.rows, threads.available()
    apart = count == 1 or in_order or rows > routing.MAX_LANE_ROWS
    if not apart:  # idle lanes and threads cost as much as busy ones
        between = CONCLUDING_ROWS + problem.features
        apart = -(-count // team) * (rows / LANES + between + JOINING_ROWS) < -(-count // (team * LANES)) * (
            rows + between
        )
    at = layout_for(problem, -(-rows // LANES) if apart else rows)
    rounds.apart, rounds.job = apart, (job := describe(problem, at))
    rounds.described = job  # the copy points to its arrays
    rounds.job.shift_rows = min(max(4, problem.features), at.tile_rows)
    segment = min(rows, SEGMENT_ROWS) / LANES if apart else rows
    rounds.job.noise = summation_noise(segment / at.tile_rows + rows // SEGMENT_ROWS)


def run_rounds(record: ctypes.Structure, kernel: Any, passes: int, table: int = 0) -> None:
    """`kernel` is a module with the two stages. It takes about so many passes, and `table` more vectors."""
    rounds = record.rounds
    job, size, team = rounds.job, (rounds.size + table) * LANES, threads.available()
    rounds.add_tile, rounds.conclude = kernel.add_tile.address, kernel.conclude.address
    count, lanes = job.count, 1 if rounds.apart else LANES
    cost = row_cost(job.at) * (job.rows * lanes // LANES + 1)
    threads_idle = count < 2 * team and count % team and cost > 4 * routing.THREAD_COST
    if rounds.apart and (threads_idle or cost > MAX_ROUND_COST):
        _run_segments(record, cost, size)
        return
    cost = passes * (cost + row_cost(job.at) * (CONCLUDING_ROWS + job.at.terms))
    job.task_size = task_size(count, cost / lanes, lanes) if count > lanes else lanes
    run("rounds.run_rounds", record, -(-count // job.task_size), cost * job.task_size / lanes, size)


def _run_segments(record: ctypes.Structure, cost: int, size: int) -> None:
    rounds, team = record.rounds, threads.available()
    job, each = rounds.job, rounds.spare - rounds.sums + 1
    worthwhile = min(4 * team, cost // routing.THREAD_COST, job.rows // (16 * LANES * job.at.terms))
    segments = min(round_up(max(worthwhile, -(-job.rows // SEGMENT_ROWS)), team), max(1, 2 * CHUNK // each))
    job.segment_rows = round_up(-(-job.rows // segments), LANES)
    job.segments = segments = -(-job.rows // job.segment_rows)
    home, totals = new_doubles(size), new_doubles(segments, each)
    rounds.home, rounds.totals = home.data_ptr(), totals.data_ptr()
    for problem in range(job.count):
        rounds.problem = problem
        run("rounds.between_rounds", record, 1, 1, 0)
        while rounds.again:
            for first in range(segments if rounds.in_order else 0):
                rounds.segment = first
                run("rounds.add_segment", record, 1, 1, 0)
            if not rounds.in_order:
                rounds.segment = 0
                run("rounds.add_segment", record, segments, cost / segments, rounds.size * LANES)
            run("rounds.between_rounds", record, 1, 1, 0)
