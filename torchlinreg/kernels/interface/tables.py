"""A part of `Backend`."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
from torch import Tensor

from ...problem import Problem
from ...problem.solution import Solution
from ...problem.windows import WindowRule

MODULES = {
    "gather": ["portable.groups", "cpu.launch.groups"],
    "fused_groups": ["cuda.groups"],
    "fit_windows": ["portable.windows", "cpu.launch.windows", "cuda.windows"],
}


class Part(Protocol):
    def gather(
        self, table: Problem, codes: Tensor, groups: int, chosen: np.ndarray | None
    ) -> Iterator[tuple[Tensor, Problem]]:
        """The `chosen` groups, or all, as the padded batches of `plan_batches`: each one's groups, and their rows.

        `codes` (N,) has each row's group, in [0, groups). A batch is copied only when it is asked for.
        """

    def fused_groups(self, table: Problem, codes: Tensor, groups: int) -> Solution | None:
        """What `fused_fit` would make of those batches by Cholesky, without them. None if there is no kernel."""

    def fit_windows(self, series: Problem, windows: WindowRule, out: Solution) -> bool:
        """Fill the contiguous `out` (B, N) with the fit of each window, by QR. The series have rows and targets.

        A window's rank is UNSETTLED unless the back end can certify it, and NOT_FINITE if it holds a bad value, even
        if its rows are too few for a fit. The flag promises that neither occurs.
        """
