"""The kernel for a stream of many small problems: each lane adds a chunk's rows to its state of `states`."""

import ctypes
from typing import Annotated, Any

from ....problem.tolerances import RANGE
from ..lanes.tile import load_tile, prepare
from ..simd.job import UNSETTLED_COUNT, JobRecord, integer_fields, record_type
from ..simd.places import clear, locate
from ..simd.stage import stage
from ..simd.vector import LANES, Vectors, any_lane, fetch_add, integers, magnitude, splat, vectors, where
from .states import WEIGHT, add_row


class UpdateRecord(ctypes.Structure):
    """`old` and `new` hold a state of `size` vectors for each LANES problems. An `old` of 0 stands for no rows."""

    _fields_ = [("job", JobRecord), *integer_fields("old new size propagate")]


Update = Annotated[Any, record_type(UpdateRecord)]


@stage
def is_sound(update: Update, state: Vectors) -> bool:
    """Whether no square has left the range, and all is finite but for NaN in the data that is to propagate."""
    features, width = update.job.at.features, update.job.at.columns - 1
    origin = state + (features + 1) * width
    poison, faults = splat(0.0), origin[2 * width + WEIGHT] * 0.0
    for j in range(features):
        poison += origin[j] * 0.0
    for c in range(width):
        size = splat(0.0)
        for i in range(min(c + 1, features)):
            size += magnitude(state[(i + 1) * width + c])
        own = poison + origin[c] * 0.0
        fault = own + size * 0.0
        if c < features:
            fault = where((size * size > RANGE) | ((size > 0.0) & (size * size < 1 / RANGE)), 1.0, fault)
        faults += where(own != 0.0, 0.0, fault) if update.propagate else fault
    return not any_lane(faults != 0.0)


@stage
def add_rows(update: Update, work: Vectors, task: int, fresh: bool) -> None:
    """A task is `task_size` consecutive problems."""
    job, size = update.job, update.size
    spare = work + job.at.size
    if fresh:
        prepare(job, work)
        clear(spare, 2 * size)
    for first in range(task * job.task_size, min((task + 1) * job.task_size, job.count), LANES):
        place = first // LANES * size
        source, state = vectors(update.old) + place if update.old else spare + size, vectors(update.new) + place
        locate(job, work, first, 1)
        for start in range(0, job.rows, job.at.tile_rows):
            rows = min(job.at.tile_rows, job.rows - start)
            load_tile(job, work, start, rows, 0, job.rows)
            for row in range(rows):
                add_row(job, work + (job.at.tile + row), source, state, spare)
                source = state
        if not is_sound(update, state):
            fetch_add(integers(update) + UNSETTLED_COUNT, 1)
