"""The record of the kernels for rolling windows, and their work space.

Each lane takes one item: a run of up to `length` consecutive entries of a series, whose windows share a core.

From `own` on, the work space holds the vectors that are named below. Then come the factors: the prefix, a window, three
for scratch, and `slots` for the suffixes of the head.
"""

import ctypes
from typing import Annotated, Any

from ..dense.record import EliminationRecord
from ..simd.job import JobRecord, integer_fields, record_type

# Integers: the addresses of each lane's series in the four operands, that series, and the item within it.
BASES, SERIES, ITEM = 0, 4, 5
# The item's entries run from FIRST to STOP, and its own rows from OWN. Its head is the rows from HEAD to HEAD_STOP, and
# its core the blocks from LOW to HIGH. The last three are for scratch.
FIRST, STOP, OWN, HEAD, HEAD_STOP, LOW, HIGH, PLACES, FROM, TO = range(6, 16)
# Floats: FIRST and STOP less OWN; the rows that a fit needs, which is infinite where none is wanted; and two to spare.
SKIPPED, WANTED, MIN_ROWS, ROOTS, FADED, FACTORS = range(16, 22)
SPARE_FACTORS = 5


class WindowRecord(ctypes.Structure):
    """The job's problems are the series, but its count is that of the lanes' items, `each` for a series."""

    _fields_ = [
        ("job", JobRecord),
        ("small", EliminationRecord),
        # Of the `WindowRule`. Where there are `starts`, `firsts` has each item's first entry, and then the rows.
        *integer_fields("window min_rows starts firsts clock"),
        *integer_fields("own size each length slots"),
        # `tree` is (series, nodes, size - C), and its level of that `height`, which is being joined, starts at `level`.
        *integer_fields("tree leaves nodes level height"),
        # `results` lies in the work space, and holds the `result_size` numbers of each of `depth` windows: the parts of
        # a `Solution`, or if it `keeps_triangles` those of a `Triangle`. `parts` points to the address, the size, the
        # step and the kind of each. Where step and size differ, the depth is 1.
        *integer_fields("keeps_triangles results result_size depth parts part_count not_finite"),
        # A flag for each LANES items, which says that a window of theirs is unsettled, or not finite.
        *integer_fields("pending spoilt"),
        # Stages, of which the last two may be 0. `low_rank` works from `scratch` on.
        *integer_fields("add_row unrolled low_rank scratch"),
        *((name, ctypes.c_double) for name in ("halflife", "slack")),
    ]


Windows = Annotated[Any, record_type(WindowRecord)]
