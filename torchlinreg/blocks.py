"""Blocks of consecutive windows, as `solvers.windows` hands them to a back end's `fused_windows`."""

from typing import NamedTuple

from torch import Tensor

from .problem import Problem
from .summaries import Triangle


class Blocks(NamedTuple):
    """Window i of a block fits `head[i:]`, the core and `tail[:i + 1]`. Both problems have b blocks."""

    head: Problem | None  # at least L - 1 rows; None for expanding windows
    core: Triangle  # with D rows in its factor
    tail: Problem  # L rows
    places: Tensor  # (b,), of each block's first window in the flattened results
    lengths: Tensor  # (b,), how many of its L windows there are
    min_rows: int  # a window with fewer usable rows is NaN with rank 0
