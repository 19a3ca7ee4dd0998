"""The record of the kernel in `evaluation`.

A line is one target of one model. A tile holds some rows of some lines, with vectors down the rows.
The lines of a tile are targets or, where there is only one, neighbours along the batch.
A row's rise is `(x - centre) @ coef`: its prediction less the fit's level.
"""

import ctypes
from typing import Annotated, Any

from ..simd.job import integer_fields, record_type

FIT_OPERANDS = "coef", "centre", "level", "intercept", "n_rows"
OPERANDS = "x", "y", "weights", *FIT_OPERANDS, "out"
X, Y, WEIGHTS, COEF, CENTRE, LEVEL, INTERCEPT, N_ROWS, OUT = range(len(OPERANDS))
OPERAND_COUNT = len(OPERANDS)
# What a score keeps of some rows: the squared errors and the weight; for R² also the rest of `join_spreads`.
SUMS = 5


class EvaluationRecord(ctypes.Structure):
    """Addresses and steps are in bytes, and an address of 0 means absent."""

    _fields_ = integer_fields(
        # These two tables are read by position.
        f"{' '.join(OPERANDS)} {' '.join(f'{name}_line' for name in OPERANDS)} "
        "x_row x_column y_row weights_row out_row level_step model_item omit features lines rows "
        # `axes` points to the size and the inputs' steps of each other batch dimension, innermost first. Position i
        # among those is index[i], or start + i, and its results lie i times `out_position` on.
        "axes axis_count index start out_position "
        # How many of the SUMS a score needs, and 0 for predictions and residuals.
        "sums "
        # Where each row has its own fit: how many there are, the steps between them, and a `Groups` or `Windows`.
        f"fits {' '.join(f'{name}_fit' for name in FIT_OPERANDS)} labels lowest table table_size lag min_rows strict "
        # Stages. `find_rise` fills a tile with the rises, and `use_tile` writes or sums its results.
        "find_rise use_tile copy_x copy_y copy_weights copy_model copy_out "
        # An item is one segment of the rows of one block of lines. `partials` has room for each one's sums.
        "tile_lines tile_rows depth blocks segments segment_rows items task_size partials partial_size "
        # The work space, in vectors. It starts with the operands' addresses for the current item.
        "step at_level at_rise at_base at_fits at_y at_weights at_sums at_lanes at_x at_coef at_centre "
        # If there is an intercept, the stage `any_edited` looks at the fits. Either flag ends the job.
        "any_edited edited unknown_label"
    )
    _fields_ += [("tolerance", ctypes.c_double)]


Evaluation = Annotated[Any, record_type(EvaluationRecord)]
