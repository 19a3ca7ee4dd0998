"""The kernels for rolling windows: each lane fits the windows that end in one block, by updates of a QR factor.

`problem.windows` explains blocks, heads and cores. Moments would need a second look at a window's rows to reach
QR's accuracy. `reduce_blocks` makes a factor of each whole block, and `join_level` builds a binary tree over those,
level after level, so that a core is the join of a few of its nodes. A window is then the join of a suffix of the head
with a prefix: the core and the block's first rows.

From `own` on, the work space holds the integers below, and then L + 3 factors: the prefix, a window, one for
scratch, and one for each suffix of the head.
"""

import ctypes
from typing import Annotated, Any

from ..lanes.cholesky import load_ridges
from ..lanes.tile import load_tile, prepare
from ..simd.job import RIDGE, USABLE, integer_fields, record_type
from ..simd.places import clear, locate
from ..simd.stage import stage
from ..simd.vector import LANES, Vectors, any_lane, doubles, integers, splat, sqrt
from .factors import COUNT, add_row, join, join_means, load, save, update_qr
from .solve import SolveRecord, finish, solve, write

# Vectors of integers: the addresses of each lane's series in the four operands, and so on.
BASES, SERIES, BLOCK, PLACES, SLOTS, FACTORS = 0, 4, 5, 6, 7, 8


class WindowRecord(ctypes.Structure):
    """The job's problems are the series, but its count is that of the lanes' items, `each` for a series.

    `tree` is (series, nodes, size - C), and its `level` that is being joined starts at that node.
    A core has up to `core` blocks. `pending` and `spoilt` have a flag for each LANES blocks, which says
    that a window of theirs is unsettled, or not finite.
    """

    _fields_ = [
        ("solver", SolveRecord),
        *integer_fields("own size each length head core tree leaves nodes level level_size pending spoilt"),
    ]


Windows = Annotated[Any, record_type(WindowRecord)]


@stage
def assign(windows: Windows, work: Vectors, first: int) -> None:
    """Give the lanes the items from `first` on. Lanes past the last repeat it."""
    job, own = windows.solver.job, integers(work + windows.own)
    for lane in range(LANES):
        series, own[BLOCK * LANES + lane] = divmod(min(first + lane, job.count - 1), windows.each)
        if lane == 0 or series != own[SERIES * LANES + lane - 1]:
            locate(job, work, series, 0)
        own[SERIES * LANES + lane] = series
        for operand in range(4):
            own[(BASES + operand) * LANES + lane] = integers(work + job.at.bases)[operand * LANES]
    for i in range(4 * LANES):
        integers(work + job.at.bases)[i] = own[BASES * LANES + i]


@stage
def load_rows(windows: Windows, work: Vectors, offset: int, rows: int) -> None:
    """The tile gets `rows` rows from `offset` past the start of each lane's block. Those outside are absent."""
    job, own = windows.solver.job, integers(work + windows.own)
    bases, steps = integers(work + job.at.bases), (job.x.row_step, job.y.row_step, job.weights.row_step)
    for lane in range(LANES):
        inside = max(0, min(own[BLOCK * LANES + lane] * windows.length + offset, job.rows - rows))
        for operand in range(3):
            bases[operand * LANES + lane] = own[(BASES + operand) * LANES + lane] + inside * steps[operand]
    load_tile(job, work, 0, rows, 0, rows + 1)
    for lane in range(LANES):
        wanted = own[BLOCK * LANES + lane] * windows.length + offset
        shift = wanted - max(0, min(wanted, job.rows - rows))
        for c in range(job.at.columns if shift else 0):
            column = doubles(work + (job.at.tile + c * job.at.tile_step)) + lane
            for i in range(rows):
                n = i if shift > 0 else rows - 1 - i
                column[n * LANES] = column[(n + shift) * LANES] if 0 <= n + shift < rows else 0.0


@stage
def choose_nodes(windows: Windows, work: Vectors, start: int, step: int) -> None:
    """PLACES gets node start + step * BLOCK of each lane's series."""
    own = integers(work + windows.own)
    for lane in range(LANES):
        own[PLACES * LANES + lane] = (
            own[SERIES * LANES + lane] * windows.nodes + start + step * own[BLOCK * LANES + lane]
        )


@stage
def reduce_blocks(windows: Windows, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive leaves of the trees."""
    job, factor = windows.solver.job, work + (windows.own + FACTORS)
    at, scratch = job.at, factor + windows.size
    if fresh:
        prepare(job, work)
    for first in range(task * job.task_size, min((task + 1) * job.task_size, job.count), LANES):
        assign(windows, work, first)
        clear(factor, 2 * windows.size)
        for start in range(0, windows.length, at.tile_rows):
            rows = min(at.tile_rows, windows.length - start)
            load_rows(windows, work, start, rows)
            for row in range(rows):
                add_row(job, work + (at.tile + row), factor, factor, scratch)
        choose_nodes(windows, work, 0, 1)
        save(job, windows.tree, integers(work + (windows.own + PLACES)), factor)


@stage
def join_level(windows: Windows, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive nodes of the next level."""
    job, factor, places = windows.solver.job, work + (windows.own + FACTORS), integers(work + (windows.own + PLACES))
    for first in range(task * job.task_size, min((task + 1) * job.task_size, job.count), LANES):
        assign(windows, work, first)
        for side in range(2):
            choose_nodes(windows, work, windows.level + side, 2)
            load(job, windows.tree, places, factor + side * windows.size)
        join(job, factor, factor + windows.size)
        choose_nodes(windows, work, windows.level + windows.level_size, 1)
        save(job, windows.tree, places, factor)


@stage
def start_prefix(windows: Windows, work: Vectors, prefix: Vectors, node: Vectors) -> None:
    """The ridge, with the core below: that way round, a ridge that dwarfs the data leaves coef its digits."""
    job, own = windows.solver.job, integers(work + windows.own)
    load_ridges(job, work)
    clear(prefix, windows.size)
    for j in range(job.at.features):
        prefix[(j + 1) * (job.at.columns - 1) + j] = sqrt(work[job.at.state + RIDGE])
    start, height = 0, 0
    while start < windows.nodes:
        for side in range(2):  # of the nodes that lie within the core, the outermost have no parent that does
            wanted = False
            for lane in range(LANES):
                block = own[BLOCK * LANES + lane]
                low, high = -(-max(0, block - windows.core) >> height), block >> height
                taken = low < high and (high if side else low) & 1 == 1
                place = own[SERIES * LANES + lane] * windows.nodes + start + (high - 1 if side else low)
                own[PLACES * LANES + lane], wanted = place if taken else -1, wanted or taken
            if wanted:
                load(job, windows.tree, own + PLACES * LANES, node)
                join(job, prefix, node)
        start, height = start + (windows.leaves >> height), height + 1


@stage
def scan_head(windows: Windows, work: Vectors, suffixes: Vectors, scratch: Vectors) -> None:
    """Suffix i gets the head's rows from i on. The rows past the last of them go straight into that one."""
    job, size, last = windows.solver.job, windows.size, windows.length - 1
    clear(suffixes + last * size, size)
    for stop in range(windows.head, 0, -job.at.tile_rows):
        start = max(0, stop - job.at.tile_rows)
        load_rows(windows, work, start - windows.head - windows.core * windows.length, stop - start)
        for row in range(stop - 1, start - 1, -1):
            source, target = suffixes + min(row + 1, last) * size, suffixes + min(row, last) * size
            add_row(job, work + (job.at.tile + row - start), source, target, scratch)


@stage
def write_windows(windows: Windows, work: Vectors, first: int, start: int, stop: int) -> None:
    """Those from `start` to `stop` of each lane's block."""
    job, own = windows.solver.job, integers(work + windows.own)
    for lane in range(LANES):
        row = own[BLOCK * LANES + lane] * windows.length + start
        own[PLACES * LANES + lane] = own[SERIES * LANES + lane] * job.rows + row
        own[SLOTS * LANES + lane] = min(stop - start, job.rows - row) if first + lane < job.count else 0
    write(windows.solver, work, own + PLACES * LANES, own + SLOTS * LANES)


@stage
def fit_windows(windows: Windows, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive blocks."""
    solver, size, prefix = windows.solver, windows.size, work + (windows.own + FACTORS)
    job, window, scratch, suffixes = (
        solver.job,
        prefix + size if windows.head else prefix,
        prefix + 2 * size,
        prefix + 3 * size,
    )
    at, width = job.at, job.at.columns - 1
    means = (at.features + 1) * width
    if fresh:
        prepare(job, work)
        clear(scratch, size)
    for first in range(task * job.task_size, min((task + 1) * job.task_size, job.count), LANES):
        if solver.low_rank and not integers(windows.pending)[first // LANES]:
            continue
        assign(windows, work, first)
        start_prefix(windows, work, prefix, prefix + size)
        if windows.head:
            scan_head(windows, work, suffixes, scratch)
        work[at.accepted], work[at.state + USABLE], grown, slot = splat(1.0), splat(1.0), False, 0
        for row in range(windows.length):
            if row % at.tile_rows == 0:
                load_rows(windows, work, row, min(at.tile_rows, windows.length - row))
            add_row(job, work + (at.tile + row % at.tile_rows), prefix, prefix, scratch)
            if windows.head:
                join_means(
                    prefix + means, suffixes + (row * size + means), window + means, suffixes + row * size, width
                )
            if any_lane(window[means + 2 * width + COUNT] > solver.min_rows - 0.5):
                if windows.head:
                    update_qr(
                        suffixes + row * size, at.features + 1, prefix + width, window + width, at.features, width
                    )
                solve(solver, work, window, slot, grown)
                grown = not windows.head
            finish(solver, work, window, slot)
            slot += 1
            if slot == solver.depth or row == windows.length - 1:
                write_windows(windows, work, first, row + 1 - slot, row + 1)
                slot = 0
        integers(windows.pending)[first // LANES] = any_lane(work[at.accepted] == 0.0)
        integers(windows.spoilt)[first // LANES] = any_lane(work[at.state + USABLE] == 0.0)
