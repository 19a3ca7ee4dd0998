"""The record of the kernel in `evaluation`.

A line is one target of one model. A tile holds some rows of some lines, with vectors down the rows.
The lines of a tile are targets or, where there is only one, neighbours along the batch.
"""

import ctypes
from typing import Annotated, Any

from ..simd.job import integer_fields, record_type

OPERANDS = "x", "y", "weights", "coef", "centre", "level", "intercept", "out"
X, Y, WEIGHTS, COEF, CENTRE, LEVEL, INTERCEPT, OUT = range(len(OPERANDS))
OPERAND_COUNT = len(OPERANDS)
PREDICTIONS, RESIDUALS, MSE, R2 = range(4)
# What a score keeps of some rows: the squared errors and the weight; for R² also those of `scores.join`.
SUMS = 5


class EvaluationRecord(ctypes.Structure):
    """Addresses and steps are in bytes, and an address of 0 means absent."""

    _fields_ = integer_fields(
        # These are read by position: the count of tasks with a score that is not finite, then two tables.
        f"unsettled {' '.join(OPERANDS)} {' '.join(f'{name}_line' for name in OPERANDS)} "
        "x_row x_column y_row weights_row out_row level_step model_item "
        # `axes` points to the size and the operands' steps of each other batch dimension, innermost first.
        "axes axis_count kind omit features lines rows "
        # Stages. `find_rise` fills a tile with (x - centre) @ coef, and `use_tile` writes or sums it.
        "find_rise use_tile copy_x copy_y copy_weights copy_model copy_out "
        # An item is one segment of the rows of one block of lines. `partials` has room for each one's sums.
        "tile_lines tile_rows depth blocks segments segment_rows items task_size partials partial_size "
        # The work space, in vectors. It starts with the operands' addresses for the current item.
        "step at_level at_rise at_y at_weights at_sums at_lanes at_x at_coef at_centre "
        # If there is an intercept, the stage `any_edited` looks at each line, and `edited` ends the job.
        "any_edited edited"
    )
    _fields_ += [("tolerance", ctypes.c_double)]


Evaluation = Annotated[Any, record_type(EvaluationRecord)]
