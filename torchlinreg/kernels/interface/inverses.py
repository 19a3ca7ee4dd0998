"""A part of `Backend`."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from ...problem import Problem
from ...problem.solution import Solution
from ...problem.statistics import Adjoint, GramFactor, RightSides

MODULES = {
    "solve_gram": ["portable.inverse", "cpu.launch.inverse", "cuda.inverse"],
    "row_gradients": ["portable.gradients", "cpu.launch.derivatives", "cuda.gradients"],
    "fused_summary": ["cpu.launch.summary"],
}


class Part(Protocol):
    def solve_gram(self, problem: Problem, right: RightSides | None, out: GramFactor | None) -> tuple[Tensor, Tensor]:
        """Sum and factor each Gram matrix, with its ridge: the solutions (b, J, 1 + D), and which (b,) are certified.

        It leaves the factor in the contiguous `out`, if there is one. Certified means full rank, and
        `GRADIENT_ACCURACY` with no refinement. The problem has one target, which only says which rows are absent.
        """

    def row_gradients(self, problem: Problem, adjoint: Adjoint, out: Sequence[Tensor | None]) -> None:
        """Fill dX (b, N, D), dy (b, N, K) and dw (b, N, 1), each contiguous float32 or float64, or None.

        Like `moments` it takes any number of rows, and it reads them once.
        """

    def fused_summary(
        self, problem: Problem, cov: str, codes: Tensor | None, span: int
    ) -> tuple[Solution, tuple[Tensor, ...], bool] | None:
        """The fit, its statistics, and a promise that no problem is left with a NaN intercept and no statistics.

        `span` is the number of clusters or of lags. The statistics are `params` and their standard errors
        (2, B, K, P); `scale` to `df_tests` of `inference.summary.Estimates` (7, B, K); and its `filling` and `root`.
        """
