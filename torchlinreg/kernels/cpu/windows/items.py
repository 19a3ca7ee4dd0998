"""Cut a series' entries into items, give one to each lane, and read its rows.

An item whose first window holds no whole block has no core. Its head reaches up to its first entry, wherever that lies,
so short windows and small groups cost no more than their rows.
"""

from ..lanes.tile import load_tile
from ..simd.gather import prefetch
from ..simd.job import SINGLE
from ..simd.places import locate
from ..simd.stage import stage
from ..simd.vector import LANES, Vectors, doubles, integers
from .record import (
    BASES,
    FIRST,
    HEAD,
    HEAD_STOP,
    HIGH,
    ITEM,
    LOW,
    OWN,
    SERIES,
    SKIPPED,
    STOP,
    WANTED,
    Windows,
)  # fmt: skip

# The root of a weight that has faded further stays at this. Its square is 0, but its row still counts as present.
LEAST_ROOT = 1e-300


@stage
def start_of(windows: Windows, entry: int) -> int:
    return integers(windows.starts)[entry] if windows.starts else max(0, entry + 1 - windows.window)


@stage
def first_own_row(windows: Windows, entry: int, start: int) -> int:
    """That of the item whose first entry this is: where the core ends, if there is one."""
    boundary = entry - entry % windows.length if windows.nodes else 0
    return boundary if start <= boundary - windows.length else entry


@stage
def plan_items(windows: Windows, unused: Vectors, task: int, fresh: bool) -> None:
    """One task. Each item goes on while its windows start by its first own row, and their suffixes have slots."""
    starts, firsts, rows, entry, count = integers(windows.starts), integers(windows.firsts), windows.job.rows, 0, 0
    while entry < rows:
        own = first_own_row(windows, entry, starts[entry])
        stop, last_start = min(own + windows.length, rows), min(own, starts[entry] + windows.slots - 1)
        firsts[count], count = entry, count + 1
        while entry < stop and starts[entry] <= last_start:
            entry += 1
    firsts[count], windows.each = rows, count


@stage
def assign(windows: Windows, work: Vectors, first: int) -> None:
    """Give the lanes the items from `first` on. Lanes past the last repeat it."""
    job, own = windows.job, integers(work + windows.own)
    for lane in range(LANES):
        series, own[ITEM * LANES + lane] = divmod(min(first + lane, job.count - 1), windows.each)
        if lane == 0 or series != own[SERIES * LANES + lane - 1]:
            locate(job, work, series, 0)
        own[SERIES * LANES + lane] = series
        for operand in range(4):
            own[(BASES + operand) * LANES + lane] = integers(work + job.at.bases)[operand * LANES]
    for i in range(4 * LANES):
        integers(work + job.at.bases)[i] = own[BASES * LANES + i]


@stage
def describe_items(windows: Windows, work: Vectors, wanted: int) -> None:
    """Fill in the rest of `record`'s vectors for the items that the lanes have. Only the first `wanted` are fitted."""
    length = windows.length
    for lane in range(LANES):
        own, floats = integers(work + windows.own) + lane, doubles(work + windows.own) + lane
        item = own[ITEM * LANES]
        first, stop = item * length, min((item + 1) * length, windows.job.rows)
        if windows.starts:
            first, stop = integers(windows.firsts)[item], integers(windows.firsts)[item + 1]
        head = start_of(windows, first)
        row = head_stop = first_own_row(windows, first, head)
        low = high = 0
        if windows.nodes and row % length == 0 and head <= row - length:
            low, high = -(-start_of(windows, stop - 1) // length), row // length
            head_stop = low * length
        own[FIRST * LANES], own[STOP * LANES], own[OWN * LANES] = first, stop, row
        own[HEAD * LANES], own[HEAD_STOP * LANES], own[LOW * LANES], own[HIGH * LANES] = head, head_stop, low, high
        floats[SKIPPED * LANES], floats[WANTED * LANES] = first - row, stop - row if lane < wanted else 0


@stage
def root_of(windows: Windows, row: int, later: int) -> float:
    """`Decay.roots`."""
    clock = doubles(windows.clock)
    age = (clock[2 * later] - clock[2 * row]) + (clock[2 * later + 1] - clock[2 * row + 1])
    return 2.0 ** (max(age, 0.0) / windows.halflife * -0.5)


@stage
def ask_ahead(windows: Windows, work: Vectors, step: int) -> None:
    """Prefetch the `step`-th LANES rows after the lanes' items, a cache line for each column, and their results."""
    job, own = windows.job, integers(work + windows.own) + (LANES - 1)
    row, line = own[STOP * LANES] + step * LANES, 8 * LANES
    for operand in range(2):
        source, columns = (job.y, job.at.targets) if operand else (job.x, job.at.features)
        first = own[(BASES + operand) * LANES] + row * source.row_step
        for c in range(columns):
            prefetch(first + c * max(source.column_step, line))
    entry = own[SERIES * LANES] * job.rows + row
    for number in range(windows.part_count if windows.depth > 1 else 0):
        part = integers(windows.parts) + 4 * number
        size = part[1] * (4 if part[3] == SINGLE else 8)
        for offset in range(0, size * LANES, line):
            prefetch(part[0] + entry * size + offset)


@stage
def load_rows(windows: Windows, work: Vectors, start: int, stop: int, offset: int, rows: int, faded_to: int) -> None:
    """The tile gets `rows` rows from `offset` past each lane's row `start`. Those from its `stop` on are absent.

    These two and `faded_to` name vectors of `record`. Unless that is 0, the weights decay up to its row.
    """
    job, own = windows.job, integers(work + windows.own)
    bases, steps = integers(work + job.at.bases), (job.x.row_step, job.y.row_step, job.weights.row_step)
    for lane in range(LANES):
        inside = min(own[start * LANES + lane] + offset, job.rows - rows)
        for operand in range(3):
            bases[operand * LANES + lane] = own[(BASES + operand) * LANES + lane] + inside * steps[operand]
    load_tile(job, work, 0, rows, 0, rows + 1)
    for lane in range(LANES):
        wanted, roots = own[start * LANES + lane] + offset, doubles(work + job.at.tile) + lane
        present, shift = max(0, min(rows, own[stop * LANES + lane] - wanted)), wanted + rows - job.rows
        for c in range(job.at.columns if shift > 0 else 0):
            column = roots + c * job.at.tile_step * LANES
            for n in range(present):
                column[n * LANES] = column[(n + shift) * LANES]
        for n in range(present, rows):
            roots[n * LANES] = 0.0
        for n in range(present if windows.clock and faded_to else 0):
            root = roots[n * LANES] * root_of(windows, wanted + n, own[faded_to * LANES + lane])
            roots[n * LANES] = LEAST_ROOT if root < LEAST_ROOT and roots[n * LANES] != 0.0 else root
