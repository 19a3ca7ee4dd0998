"""The records through which Python hands a kernel its work.

Python fills them in with ctypes, and kernels read the same bytes as Numba records. Addresses and
steps are in bytes. The columns of a problem are numbered 0 for the constant, 1..D for the features
and D + 1.. for the targets; `terms` is D + 1 and `columns` is D + 1 + K.
"""

import ctypes
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from numba import from_dtype

from .vector import BLOCK, LANES

VECTOR_BYTES = 8 * LANES


def integer_fields(names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in names.split()]


def _float_fields(names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_double) for name in names.split()]


class OperandRecord(ctypes.Structure):
    """A (B, N, C) tensor. `read` is the stage of `gather` or `copying` for its dtype; address 0 means absent."""

    _fields_ = integer_fields("address read item batch_step row_step column_step ahead")


class LayoutRecord(ctypes.Structure):
    """Where things lie in a thread's work space, counted in vectors. See `layout`."""

    _fields_ = integer_fields(
        "features targets terms columns tile_rows tile_step gram_rows gram_columns gram_step "
        "gram shift raw centred inverse coef accepted state scratch bases tables tile compensated size"
    )


class JobRecord(ctypes.Structure):
    _fields_ = [
        # The first two are counted up atomically, by position: see UNSETTLED_COUNT.
        *integer_fields("unsettled progress task_size"),
        ("at", LayoutRecord),
        *((name, OperandRecord) for name in ("x", "y", "weights", "ridges")),
        # Problem i is index[i], or start + i. `axes` points to (size, four steps) for each batch
        # dimension but the first, innermost first.
        *integer_fields(
            "count start index axes axis_count rows intercept omit single shift_rows narrow unrolled unrolled_write"
        ),
        *integer_fields("compensated"),  # the stage for a refinement in double-double arithmetic, if there is one
        *_float_fields("ridge cutoff noise first_accuracy accuracy"),
        *integer_fields("out_coef out_intercept out_centre out_level out_counts"),
        *integer_fields("segments segment_rows"),  # where several tasks share the rows of one problem
    ]


def record_type(record: type[ctypes.Structure]) -> Any:
    return from_dtype(np.dtype(record))


Operand = Annotated[Any, record_type(OperandRecord)]
Job = Annotated[Any, record_type(JobRecord)]

# The kinds of numbers in a result. `job.single` is one of the first two.
DOUBLE, SINGLE, INTEGER = range(3)
UNSETTLED_COUNT, PROGRESS = range(2)
# The vectors at `state`. ROWS counts the usable rows; USABLE is 1 where the factor is certified, and
# COMPENSATING where float64 cannot refine the solution enough.
ROWS, RIDGE, CONTRACTION, USABLE, RANK, COMPENSATING, STATE_SIZE = range(7)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


@lru_cache(maxsize=256)
def layout(features: int, targets: int, tile_rows: int) -> LayoutRecord:
    """The work space for LANES problems. What outlives a pass over the rows comes before `bases`."""
    terms, columns = features + 1, features + 1 + targets
    # Blocks of products are always BLOCK wide, so they read and write a little past the terms.
    gram_columns = round_up(terms + 1, BLOCK)
    gram_rows = max(columns, gram_columns)
    # Odd steps keep the rows of a block out of each other's cache sets.
    gram_step, tile_step = (gram_columns + 1) | 1, tile_rows | 1
    sizes = [
        gram_rows * gram_step,  # gram: products, then their Cholesky factor
        columns,  # shift
        columns,  # raw: each column's sum of squares about the first shift
        columns,  # centred: the same about the mean
        terms,  # inverse: the diagonal of the inverse of the products
        targets * terms,  # coef: the offset, then the slopes
        targets,  # accepted: 1 where a target is settled
        STATE_SIZE,  # state
        BLOCK * gram_step,  # scratch
        4,  # bases: the address of each lane's problem in X, y, weights and ridges
        tile_rows * columns // LANES,  # tables: see `gather`
        gram_rows * tile_step,  # tile: column by column; column 0 holds sqrt(weight)
        2 * tile_rows + targets * terms,  # compensated: see `lanes.compensated`
    ]
    starts = np.cumsum([0, *sizes]).tolist()
    shape = features, targets, terms, columns, tile_rows, tile_step
    return LayoutRecord(*shape, gram_rows, gram_columns, gram_step, *starts)
