"""A part of `Backend`."""

from typing import Protocol

from torch import Tensor

from ...problem import Problem
from ...problem.membership import Padded, Sorted
from ...problem.solution import Solution

MODULES = {
    "sort_rows": ["portable.groups", "cpu.launch.groups"],
    "pad_groups": ["portable.groups", "cpu.launch.groups"],
    "fused_windows": ["cpu.launch.windows"],
}


class Part(Protocol):
    def sort_rows(self, codes: Tensor, groups: int) -> Sorted:
        """A stable sort of `codes` (N,), which lie in [0, groups)."""

    def pad_groups(self, table: Problem, rows: Sorted, members: Tensor, length: int, masked: bool) -> Padded:
        """These groups as a batch, in which padding has weight 0. Unless `masked`, all have `length` rows."""

    def fused_windows(self, series: Problem, window: int, min_rows: int, out: Solution) -> bool | None:
        """Fill `out` as `solvers.windows` does. Returns whether all is settled, or None if there is no kernel."""
