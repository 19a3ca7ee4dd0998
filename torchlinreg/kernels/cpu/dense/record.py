"""The record that all dense kernels share. Sizes, steps and places count vectors, unless they are named as numbers."""

import ctypes
from typing import Annotated, Any

from ..simd.job import JobRecord, integer_fields, record_type
from ..simd.matmul import WIDTH
from ..simd.vector import LANES

# The columns of a triangle, or the targets, that one step solves for.
PANEL = WIDTH * LANES
# `rows.subtract_fit` multiplies so many columns at a time.
DEPTH = 128

# A state starts with these integers. Flag r > 0 is set if refinement r is wanted, COMPENSATING if it needs
# double-double arithmetic, and SPLITTING if `split` would do. FACTORED counts the finished panels.
# The next are the addresses of the data whose sums the state holds. KNOWN says which of those
# sums are this problem's too.
COMPENSATING = 0
SPLITTING, FACTORED, HELD_X, HELD_WEIGHTS, HELD_Y, KNOWN, FLAGS = range(4, 11)
NOTHING, DESIGN, EVERYTHING = range(3)
# The numbers at `scalars`.
WEIGHT, ROWS, SCALES, HEAVIEST, FOURTHS, CONTRACTION, USABLE, SCALARS = range(8)


class EliminationRecord(ctypes.Structure):
    """A small problem's sizes, and the places in its work space: see `launch.orthogonal`."""

    _fields_ = integer_fields(
        "rows features targets slots triangular width row_width line_step size "
        "scaled lines scales spreads reciprocals inverse panel clean table gram units variances status order vectors"
    )


class EliminationsRecord(ctypes.Structure):
    """The addresses of an `Elimination`'s contiguous parts, and of the results."""

    _fields_ = [
        ("small", EliminationRecord),
        *integer_fields("count task_size factor floors cutoffs slacks max_ranks coef ranks"),
    ]


class DenseRecord(ctypes.Structure):
    _fields_ = [
        ("job", JobRecord),
        ("small", EliminationRecord),
        *integer_fields(
            # `phases` points to the stage, the number of steps and the refinement of each phase.
            # With a `shared` state the threads work on one problem, and without each has its own at `at_state`.
            "phases phase_count steps shared at_state "
            # Numbers. `order` is that of the factor. A step covers a segment of the rows, or of a wide
            # problem's columns, and a band of the Gram matrix's lines with a `run` of the targets.
            "features targets order tile_rows y_at segments segment_length level_rows bands run copy_out "
            # The vectors that a line of X or y has, and the steps between lines.
            "x_width y_width step gram_step coef_step "
            # A thread's work space, after the lanes' own layout.
            "at_weights at_roots at_tile at_scratch at_other at_residuals at_rests "
            # A problem's state. From `shift` to `centred` each has the columns of X, then those of y.
            "scalars shift origin drift raw centred diagonal reciprocals inverse left right "
            "offsets ranks coef factor roots y duals change stats "
            # `segments` of `sums_size` each: the Gram matrix's lines and X's totals, then the same for y.
            # A compensated refinement keeps the low parts of y's from `y_lows` on.
            "sums sums_size x_totals y_lines y_totals y_lows "
            # The addresses of the arguments and results of `moments`.
            "in_shift in_fit out_moments out_products "
            "split"  # the stage `split.add_split`, if the problem has enough targets for it
        ),
        ("slack", ctypes.c_double),
    ]


Dense = Annotated[Any, record_type(DenseRecord)]
Eliminations = Annotated[Any, record_type(EliminationsRecord)]
Small = Annotated[Any, record_type(EliminationRecord)]
