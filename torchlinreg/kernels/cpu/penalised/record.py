"""The job of the active-set kernel, and the state of its search."""

import ctypes
from typing import Annotated, Any

from ..simd.job import integer_fields, record_type

ARRAYS = "design", "floors", "targets", "lassos", "weights", "lower", "upper", "start", "ridges"

# What is kept of each column, as FACTS doubles. All but UNIT and BACK are in the tableau's units.
(
    X,  # its coefficient
    LOWER, UPPER,  # its bounds
    SIGN,  # of its piece, while it is free; 0 if it has no lasso
    WEIGHT, KINK,  # of the lasso, and that times the lasso
    ROOT,  # of its ridge, until the row for that is in use
    NORM, PER_NORM,  # with the ridge; and the reciprocal, or 0
    SCALE,  # against which it was rounded
    SCORE,  # its gain over its norm
    DIRECTION,  # in which it gains
    GOAL,  # the result of the last `back_substitute`
    UNIT,  # what it has been multiplied by
    BACK,  # what brings its coefficient back to the caller's units
    FACTS,
) = range(16)  # fmt: skip

# The work space starts with these integers: the free columns, the rows in use, and the columns that were last refused.
FREE, USED, REFUSED = range(3)
# Then come these doubles: the norms of the first target and of the residual, the largest lasso, the least pivot so far
# over its column's scale, the noise, and what the target has been multiplied by. DIAGONAL is that least pivot for
# the design as it is, if that is a triangle without a ridge, and else 0.
SIZE, DISTANCE, MOST_LASSO, WEAKEST, NOISE, Y_UNIT, DIAGONAL, STATE = range(3, 11)


class ArrayRecord(ctypes.Structure):
    """Doubles of three dimensions, with their steps. Address 0 means absent."""

    _fields_ = integer_fields("address first second third")


class FitsRecord(ctypes.Structure):
    """`PenalisedFits` with `each` fits to a design and `count` in all, and the contiguous `Minimisers`."""

    _fields_ = [
        *((name, ArrayRecord) for name in ARRAYS),
        *integer_fields("coef ranks refused count each length rows features task_size patience round_steps"),
        # The vectors of one column, and where the parts of the work space start. `order` lists the free columns,
        # then the held ones, then the target.
        *integer_fields("step original tableau pull right order facts"),
        *((name, ctypes.c_double) for name in ("cutoff", "noise", "huge")),
    ]


Array = Annotated[Any, record_type(ArrayRecord)]
Fits = Annotated[Any, record_type(FitsRecord)]
