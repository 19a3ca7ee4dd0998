"""A factor for each whole block of rows, and a binary tree over those, so that a core is the join of a few nodes."""

from ..lanes.tile import prepare
from ..simd.places import clear
from ..simd.stage import call_at, stage
from ..simd.vector import LANES, Vectors, doubles, integers
from .factors import fade, join, load, save
from .items import assign, load_rows, root_of
from .record import FACTORS, FIRST, HIGH, ITEM, LOW, OWN, PLACES, ROOTS, SERIES, STOP, Windows


@stage
def choose_nodes(windows: Windows, work: Vectors, start: int, step: int) -> None:
    """PLACES gets node start + step * ITEM of each lane's series."""
    own = integers(work + windows.own)
    for lane in range(LANES):
        own[PLACES * LANES + lane] = (
            own[SERIES * LANES + lane] * windows.nodes + start + step * own[ITEM * LANES + lane]
        )


@stage
def reduce_blocks(windows: Windows, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive leaves of the trees."""
    job, own, factor = windows.job, integers(work + windows.own), work + (windows.own + FACTORS)
    at, scratch = job.at, factor + windows.size
    if fresh:
        prepare(job, work)
    for first in range(task * job.task_size, min((task + 1) * job.task_size, job.count), LANES):
        assign(windows, work, first)
        for lane in range(LANES):
            row = own[ITEM * LANES + lane] * windows.length
            own[FIRST * LANES + lane], own[STOP * LANES + lane] = row, row + windows.length
            own[OWN * LANES + lane] = row + windows.length - 1
        clear(factor, 2 * windows.size)
        for start in range(0, windows.length, at.tile_rows):
            rows = min(at.tile_rows, windows.length - start)
            load_rows(windows, work, FIRST, STOP, start, rows, OWN)
            for row in range(rows):
                call_at(windows.add_row, (windows, work + (at.tile + row), factor, factor, scratch))
        choose_nodes(windows, work, 0, 1)
        save(windows, own + PLACES * LANES, factor)


@stage
def join_level(windows: Windows, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive nodes of the next level."""
    job, own, factor = windows.job, integers(work + windows.own), work + (windows.own + FACTORS)
    roots, rows = work + (windows.own + ROOTS), windows.length << windows.height
    for first in range(task * job.task_size, min((task + 1) * job.task_size, job.count), LANES):
        assign(windows, work, first)
        for side in range(2):
            choose_nodes(windows, work, windows.level + side, 2)
            load(windows, own + PLACES * LANES, factor + side * windows.size)
        if windows.clock:
            for lane in range(LANES):
                last = 2 * (own[ITEM * LANES + lane] + 1) * rows - 1
                doubles(roots)[lane] = root_of(windows, last - rows, last)
            fade(windows, factor, roots)
        join(windows, factor, factor + windows.size, factor)
        choose_nodes(windows, work, windows.level + (windows.leaves >> windows.height), 1)
        save(windows, own + PLACES * LANES, factor)


@stage
def add_core(windows: Windows, work: Vectors, prefix: Vectors, node: Vectors) -> None:
    """Its weights decay up to each lane's first own row."""
    own, roots, start, height = integers(work + windows.own), work + (windows.own + ROOTS), 0, 0
    while start < windows.nodes:
        for side in range(2):  # of the nodes that lie within the core, the outermost have no parent that does
            wanted = False
            for lane in range(LANES):
                low, high = -(-own[LOW * LANES + lane] >> height), own[HIGH * LANES + lane] >> height
                taken, number = low < high and (high if side else low) & 1 == 1, high - 1 if side else low
                place = own[SERIES * LANES + lane] * windows.nodes + start + number
                own[PLACES * LANES + lane], wanted = place if taken else -1, wanted or taken
                last, row = ((number + 1) * windows.length << height) - 1, own[OWN * LANES + lane]
                doubles(roots)[lane] = root_of(windows, last, row) if taken and windows.clock else 1.0
            if wanted:
                load(windows, own + PLACES * LANES, node)
                if windows.clock:
                    fade(windows, node, roots)
                join(windows, prefix, node, prefix)
        start, height = start + (windows.leaves >> height), height + 1
