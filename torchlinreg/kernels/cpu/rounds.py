"""The frame of the kernels that go over a problem's rows several times, and think in between.

Such a kernel is two stages. `add_tile(record, work, row, rows, weighted)` adds a loaded tile to the
round's `sums` and `peaks`, and `conclude(record, work, first, lanes)` says whether another round
follows. Neither needs to know what the lanes hold:

- a problem each;
- `apart`, the rows of one problem. Before `conclude`, every lane gets the totals of all;
- with `segments` too, threads share out those rows, and Python launches each round.
"""

import ctypes
from typing import Annotated, Any

from .lanes.tile import estimate_shift, load_tile, prepare
from .simd.job import ROWS, JobRecord, integer_fields, record_type
from .simd.places import clear, locate
from .simd.stage import ask_at, call_at, stage
from .simd.vector import LANES, Vectors, any_lane, doubles, integers, largest_lane, splat, sum_lanes, vectors


class RoundsRecord(ctypes.Structure):
    """The work space goes on after the job's: the round's number, `kept`, the count of rows, `sums`, `peaks`.

    `kept` outlives a round. `peaks` are maxima, and at least 0. `spare` is the kernel's to use, and starts as zeros.
    """

    _fields_ = [
        ("job", JobRecord),
        *integer_fields("add_tile conclude apart kept sums peaks spare size"),
        # With segments: the problem, its work space, and each segment's totals. A round that must see the rows
        # `in_order` takes `segment` after segment in that work space.
        *integer_fields("problem home totals in_order segment again"),
    ]

    def allot(self, kept: int, sums: int, peaks: int, spare: int) -> None:
        self.kept = start = self.job.at.size + 1
        self.sums = start = start + kept + 1
        self.peaks = start = start + sums
        self.spare, self.size = start + peaks, start + peaks + spare


Rounds = Annotated[Any, record_type(RoundsRecord)]


@stage
def round_number(rounds: Rounds, work: Vectors) -> int:
    return int(integers(work + (rounds.kept - 1))[0])


@stage
def copy(target: Vectors, source: Vectors, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


@stage
def begin(rounds: Rounds, work: Vectors, first: int, fresh: bool) -> None:
    """Find the problems from `first` on, and shift each by the mean of its first usable rows."""
    job = rounds.job
    at, row = job.at, 0
    if fresh:
        prepare(job, work)
        clear(work + rounds.spare, rounds.size - rounds.spare)
    locate(job, work, first, 1 - rounds.apart)
    clear(work + at.shift, at.bases - at.shift)
    clear(work + rounds.kept, rounds.spare - rounds.kept)
    integers(work + (rounds.kept - 1))[0] = 0
    earlier = work + at.scratch
    while job.intercept and row < job.rows and any_lane(earlier[0] == 0.0):
        rows = min(job.shift_rows if row == 0 else at.tile_rows, job.rows - row)
        load_tile(job, work, row, rows, 0, job.rows)
        estimate_shift(job, work, rows, earlier)
        row, earlier[0] = row + rows, work[at.state + ROWS]


@stage
def add_rows(rounds: Rounds, work: Vectors, row: int, stop: int) -> None:
    job, span = rounds.job, LANES if rounds.apart else 1
    work[job.at.state + ROWS] = splat(0.0)
    while row < stop:
        rows = max(1, min(job.at.tile_rows, (stop - row) // span))
        weighted = load_tile(job, work, row, rows, rows * rounds.apart, stop)
        call_at(rounds.add_tile, (rounds, work, row, rows, weighted))
        row += rows * span
    work[rounds.sums - 1] += work[job.at.state + ROWS]


@stage
def join_lanes(rounds: Rounds, work: Vectors) -> None:
    for i in range(rounds.sums - 1, rounds.peaks):
        work[i] = splat(sum_lanes(work[i]))
    for i in range(rounds.peaks, rounds.spare):
        work[i] = splat(largest_lane(work[i]))


@stage
def end_round(rounds: Rounds, work: Vectors, first: int) -> bool:
    work[rounds.job.at.state + ROWS] = work[rounds.sums - 1]
    again = ask_at(rounds.conclude, (rounds, work, first, 1 if rounds.apart else min(LANES, rounds.job.count - first)))
    clear(work + (rounds.sums - 1), rounds.spare - rounds.sums + 1)
    integers(work + (rounds.kept - 1))[0] += 1
    return bool(again)


@stage
def run_rounds(rounds: Rounds, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive problems, from the first round to the last."""
    job = rounds.job
    start = task * job.task_size
    for first in range(start, min(start + job.task_size, job.count), 1 if rounds.apart else LANES):
        begin(rounds, work, first, fresh and first == start)
        again = True
        while again:
            add_rows(rounds, work, 0, job.rows)
            if rounds.apart:
                join_lanes(rounds, work)
            again = end_round(rounds, work, first)


@stage
def add_segment(rounds: Rounds, work: Vectors, task: int, fresh: bool) -> None:
    """A task is one segment, for one round."""
    job, home, size = rounds.job, vectors(rounds.home), rounds.spare - rounds.sums + 1
    row = (rounds.segment + task) * job.segment_rows
    if rounds.in_order:
        add_rows(rounds, home, row, min(row + job.segment_rows, job.rows))
        return
    if fresh:
        prepare(job, work)
        copy(work, home, job.at.tables)
        copy(work + (rounds.kept - 1), home + (rounds.kept - 1), rounds.sums - rounds.kept)
        clear(work + rounds.spare, rounds.size - rounds.spare)
    clear(work + (rounds.sums - 1), size)
    add_rows(rounds, work, row, min(row + job.segment_rows, job.rows))
    join_lanes(rounds, work)
    for i in range(size):
        doubles(rounds.totals)[task * size + i] = doubles(work + (rounds.sums - 1 + i))[0]


@stage
def between_rounds(rounds: Rounds, unused: Vectors, task: int, fresh: bool) -> None:
    """Begin a problem in segments or, if `again` is set, end its round."""
    home, size, first = vectors(rounds.home), rounds.spare - rounds.sums + 1, rounds.sums - 1
    if not rounds.again:
        begin(rounds, home, rounds.problem, True)
        rounds.again, rounds.in_order = 1, 0
        return
    if rounds.in_order:
        join_lanes(rounds, home)
    else:
        totals = doubles(rounds.totals)
        for segment in range(1, rounds.job.segments):
            for i in range(size):
                more = totals[segment * size + i]
                totals[i] = totals[i] + more if first + i < rounds.peaks else max(totals[i], more)
        for i in range(size):
            home[first + i] = splat(totals[i])
    rounds.again = end_round(rounds, home, rounds.problem)
