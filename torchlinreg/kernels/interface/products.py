"""A part of `Backend`."""

from typing import Protocol

from torch import Tensor

from ...problem import Problem
from ...problem.ridge_path import LeaveOneOut, RidgePath
from ...problem.solution import Solution
from ...problem.statistics import Projector

MODULES = {
    "project": ["portable.projection", "cpu.launch.projection"],
    "matmul": ["portable.matmul", "cpu.launch.matmul"],
    "held_out_errors": ["portable.held_out", "cpu.launch.held_out", "cuda.held_out"],
}


class Part(Protocol):
    def project(self, problem: Problem, projector: Projector) -> Solution:
        """Apply solved designs to any number of targets. One that is not finite is UNSETTLED."""

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """`left @ right` for float64 (b, m, n) and (b, n, K), of any strides."""

    def held_out_errors(self, problem: Problem, path: RidgePath, one_out: LeaveOneOut | None = None) -> Tensor:
        """(b, A, K): for each ridge and target, the weighted sum of the rows' squared residuals.

        With `one_out`, each residual is first divided by 1 - leverage. It takes any number of rows.
        """
