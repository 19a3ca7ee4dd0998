"""Lay out the tile of `dense.long_rows`."""

from collections.abc import Callable
from typing import Any

import torch

from ....problem import Problem
from ..simd.job import JobRecord
from ..simd.vector import LANES
from .dense import Dense
from .sizes import place, vectors

# Rows that must be copied fill a tile of this many, which is two cache lines of each float32 column.
COPIED_ROWS = 32


def reads_in_place(problem: Problem) -> bool:
    return problem.X.stride(-1) == 1 and not problem.omit


def lay_out(problem: Problem, tile_rows: int, stage_for: Callable[[torch.dtype], Any]) -> tuple[JobRecord, Any, int]:
    """The job, the record, and the size of the work space so far. `tile_rows` is for rows that are read in place."""
    from ..dense.long_rows import BLOCK_ROWS, LongRowsRecord

    dense, in_place = Dense(problem, 0), reads_in_place(problem)
    record = LongRowsRecord(dense.record, stage_for(problem.X.dtype if in_place else torch.float64).address, in_place)
    rows, copied = (tile_rows, 0) if in_place else (COPIED_ROWS, record.x_width)
    record.job, record.tile_rows, record.y_at = dense.job, rows, copied * LANES
    record.step = (copied + record.y_width) | 1
    sizes = dict(at_weights=rows // LANES, at_roots=rows // LANES, at_tile=rows * record.step, at_scratch=1)
    return dense.job, record, place(record, dense.work_size, sizes | dict(at_present=vectors(rows + BLOCK_ROWS)))
