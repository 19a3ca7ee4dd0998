"""A part of `Backend`."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from ...problem import Problem
from ...problem.solution import Solution
from ...problem.statistics import Projector

MODULES = {
    "project": ["portable.projection", "cpu.launch.projection"],
    "matmul": ["portable.matmul", "cpu.launch.strips"],
    "held_out_errors": ["portable.matmul", "cpu.launch.strips"],
    "fused_validation": ["cpu.launch.folds"],
}


class Part(Protocol):
    def project(self, problem: Problem, projector: Projector) -> tuple[Solution, bool]:
        """Apply solved designs to their targets. The flag promises that all are settled."""

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """`left @ right` for float64 (b, m, n) and (b, n, K)."""

    def held_out_errors(
        self, scores: Tensor, y: Tensor, coef: Tensor, filters: Tensor, gains: Tensor, slack: float
    ) -> Tensor:
        """(b, A, K): for each of A ridges, the sum over the rows of `(gains * (y - (scores * filters) @ coef))²`.

        scores: (b, n, r).  y: (b, n, K).  coef: (b, r, K).  filters: (b, A, r).  gains: (b, A, n).
        A back end may change each filter by the share `slack`, if that saves work.
        """

    def fused_validation(
        self, problem: Problem, ridges: Tensor, edges: Sequence[int] | None, accuracy: float
    ) -> tuple[Tensor, bool] | None:
        """The mean held-out errors (b, A, K) of the folds between `edges`, or of leave-one-out.

        They are NaN where `accuracy` is not certified, and the flag promises that they nowhere are.
        """
