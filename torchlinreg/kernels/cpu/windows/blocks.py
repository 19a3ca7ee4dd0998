"""The kernel for rolling windows: each lane fits the windows of one item, by updates of a QR factor.

`problem.windows` explains blocks, heads and cores. Moments would need a second look at a window's rows to reach
QR's accuracy. A window is the join of a suffix of the head with a prefix: the core and the item's first own rows.
"""

import math

from ..lanes.cholesky import load_ridges
from ..lanes.tile import prepare
from ..simd.job import RIDGE, USABLE
from ..simd.places import clear
from ..simd.stage import call_at, stage
from ..simd.vector import LANES, Vectors, any_lane, doubles, integers, splat, sqrt, where
from .factors import COUNT, fade, join
from .items import ask_ahead, assign, describe_items, load_rows, root_of, start_of
from .output import keep_triangle, write
from .record import (
    FACTORS,
    FADED,
    FIRST,
    HEAD,
    HEAD_STOP,
    MIN_ROWS,
    OWN,
    ROOTS,
    SKIPPED,
    SPARE_FACTORS,
    STOP,
    WANTED,
    Windows,
)  # fmt: skip
from .solve import finish, solve
from .tree import add_core


@stage
def start_with_ridge(windows: Windows, work: Vectors, factor: Vectors) -> None:
    """Rows join it from below: that way round, a ridge that dwarfs the data leaves coef its digits."""
    at = windows.job.at
    clear(factor, windows.size)
    for j in range(at.features):
        factor[(j + 1) * (at.columns - 1) + j] = sqrt(work[at.state + RIDGE])


@stage
def scan_head(windows: Windows, work: Vectors, suffixes: Vectors, scratch: Vectors, rows: int, last: int) -> None:
    """Suffix i gets the head's rows from i on. The rows past the `last` suffix go straight into that one."""
    job, size = windows.job, windows.size
    clear(suffixes + last * size, size)
    for stop in range(rows, 0, -job.at.tile_rows):
        start = max(0, stop - job.at.tile_rows)
        load_rows(windows, work, HEAD, HEAD_STOP, start, stop - start, OWN)
        for row in range(stop - 1, start - 1, -1):
            source, target = suffixes + min(row + 1, last) * size, suffixes + min(row, last) * size
            call_at(windows.add_row, (windows, work + (job.at.tile + row - start), source, target, scratch))


@stage
def collect_suffix(windows: Windows, work: Vectors, row: int, suffixes: Vectors, suffix: Vectors) -> None:
    """Copy into each lane the suffix of its window that ends `row` past its first own row."""
    own, slots, size = integers(work + windows.own), work + (windows.own + ROOTS), windows.size
    for lane in range(LANES):
        entry = min(max(own[OWN * LANES + lane] + row, own[FIRST * LANES + lane]), own[STOP * LANES + lane] - 1)
        doubles(slots)[lane] = start_of(windows, entry) - own[HEAD * LANES + lane]
    left = slots[0]
    for lane in range(LANES):  # all the lanes that want the same slot take it together
        slot = doubles(slots)[lane]
        same, source = left == slot, suffixes + int(slot) * size
        if any_lane(same):
            for i in range(windows.job.at.columns - 1, size):
                suffix[i] = where(same, source[i], suffix[i])
            left = where(same, -1.0, left)


@stage
def move_on(windows: Windows, work: Vectors, row: int, prefix: Vectors) -> None:
    """Let the prefix decay up to `row` past the first own row. FADED gets the roots for all that time."""
    own, roots = integers(work + windows.own), work + (windows.own + ROOTS)
    for lane in range(LANES):
        later = min(own[OWN * LANES + lane] + row, own[STOP * LANES + lane] - 1)
        doubles(roots)[lane] = root_of(windows, max(later - 1, own[OWN * LANES + lane]), later)
    fade(windows, prefix, roots)
    work[windows.own + FADED] = work[windows.own + FADED] * roots[0] if row else splat(1.0)


@stage
def answer(
    windows: Windows, work: Vectors, prefix: Vectors, suffix: Vectors, results: Vectors, joins: bool, grown: bool
) -> bool:
    """Find the results of the prefix, to which it `joins` the suffix. Returns whether it has solved the factor."""
    job, size, window = windows.job, windows.size, prefix
    if joins:
        window = prefix + size
        join(windows, prefix, suffix, window)
    if windows.keeps_triangles:
        keep_triangle(windows, work, window, results)
        return False
    if windows.clock and (job.ridge > 0 or job.ridges.address):  # which does not decay
        for i in range(size):
            prefix[3 * size + i] = window[i]
        window = prefix + 4 * size
        start_with_ridge(windows, work, window)
        join(windows, window, prefix + 3 * size, window)
    solved = any_lane(window[(job.at.features + 3) * (job.at.columns - 1) + COUNT] >= work[windows.own + MIN_ROWS])
    if solved:
        solve(windows, work, window, results, grown)
    finish(windows, work, window, results)
    return solved


@stage
def fit_items(windows: Windows, work: Vectors) -> None:
    """Those that the lanes have been given."""
    job, size, own, prefix = windows.job, windows.size, integers(work + windows.own), work + (windows.own + FACTORS)
    at, scratch, suffixes, decays = job.at, prefix + 2 * size, prefix + SPARE_FACTORS * size, windows.clock != 0
    rows = head = last = 0
    in_step = not (windows.starts or decays)  # whether the lanes take suffix 0, 1, 2, ... together
    for lane in range(LANES):
        start, first, stop = own[HEAD * LANES + lane], own[OWN * LANES + lane], own[STOP * LANES + lane]
        rows, head = max(rows, stop - first), max(head, own[HEAD_STOP * LANES + lane] - start)
        last = max(last, start_of(windows, stop - 1) - start)
        in_step &= start == first + 1 - windows.window or start == own[HEAD_STOP * LANES + lane]
    load_ridges(job, work)
    if decays:
        clear(prefix, size)
    else:
        start_with_ridge(windows, work, prefix)
    add_core(windows, work, prefix, prefix + size)
    scan_head(windows, work, suffixes, scratch, head, last)

    grown, slot, place = False, 0, 0
    for row in range(rows):
        if row == 0 or place == at.tile_rows:
            load_rows(windows, work, OWN, STOP, row, min(at.tile_rows, rows - row), 0)
            place = 0
        ask_ahead(windows, work, row)
        if decays:
            move_on(windows, work, row, prefix)
        call_at(windows.add_row, (windows, work + (at.tile + place), prefix, prefix, scratch))
        suffix, results = suffixes + min(row, last) * size, work + (windows.results + slot * windows.result_size)
        if head and not in_step:
            suffix = prefix + 3 * size
            collect_suffix(windows, work, row, suffixes, suffix)
            if decays:
                fade(windows, suffix, work + (windows.own + FADED))
        wanted = (work[windows.own + SKIPPED] <= float(row)) & (work[windows.own + WANTED] > float(row))
        work[windows.own + MIN_ROWS] = where(wanted, float(windows.min_rows), math.inf)
        if windows.unrolled:
            call_at(windows.unrolled, (work, prefix, suffix, results))
        else:
            grown = answer(windows, work, prefix, suffix, results, head > 0, grown) and not (head or decays)
        slot, place = slot + 1, place + 1
        if slot == windows.depth or row == rows - 1:
            write(windows, work, row + 1 - slot, slot)
            slot = 0


@stage
def fit_windows(windows: Windows, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive items."""
    job = windows.job
    if fresh:
        prepare(job, work)
        clear(work + (windows.own + FACTORS), SPARE_FACTORS * windows.size)
    for first in range(task * job.task_size, min((task + 1) * job.task_size, job.count), LANES):
        if windows.low_rank and not integers(windows.pending)[first // LANES]:
            continue
        assign(windows, work, first)
        describe_items(windows, work, job.count - first)
        work[job.at.accepted], work[job.at.state + USABLE] = splat(1.0), splat(1.0)
        fit_items(windows, work)
        integers(windows.pending)[first // LANES] = any_lane(work[job.at.accepted] == 0.0)
        integers(windows.spoilt)[first // LANES] = any_lane(work[job.at.state + USABLE] == 0.0)
