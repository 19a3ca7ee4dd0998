"""A part of `Backend`."""

from typing import Protocol

from torch import Tensor

from ...problem import Problem
from ...problem.membership import Padded, Sorted
from ...problem.solution import Solution
from ...problem.windows import Windows

MODULES = {
    "sort_rows": ["portable.groups", "cpu.launch.groups"],
    "pad_groups": ["portable.groups", "cpu.launch.groups"],
    "fit_windows": ["portable.windows", "cpu.launch.windows", "cuda.windows"],
}


class Part(Protocol):
    def sort_rows(self, codes: Tensor, groups: int) -> Sorted:
        """A stable sort of `codes` (N,), which lie in [0, groups)."""

    def pad_groups(self, table: Problem, rows: Sorted, members: Tensor, length: int, masked: bool) -> Padded:
        """These groups as a batch, in which padding has weight 0. Unless `masked`, all have `length` rows."""

    def fit_windows(self, series: Problem, windows: Windows, out: Solution) -> bool:
        """Fill the contiguous `out` (B, N) with the fit of each window, by QR. The series have rows and targets.

        A window's rank is UNSETTLED unless the back end can certify it, and NOT_FINITE if it holds a bad value, even
        if its rows are too few for a fit. The flag promises that neither occurs.
        """
