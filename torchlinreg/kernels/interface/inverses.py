"""A part of `Backend`."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from ...problem import Problem
from ...problem.solution import Fitted, Solution
from ...problem.statistics import Adjoint

MODULES = {
    "row_gradients": ["portable.gradients", "cpu.launch.derivatives", "cuda.gradients"],
    "fused_gradients": ["cpu.launch.derivatives"],
    "fused_inverse": ["cpu.launch.derivatives"],
    "fused_summary": ["cpu.launch.summary"],
}


class Part(Protocol):
    def row_gradients(self, problem: Problem, adjoint: Adjoint, out: Sequence[Tensor | None]) -> None:
        """Fill dX (b, N, D), dy (b, N, K) and dw (b, N, 1), each contiguous float32 or float64, or None.

        Like `moments` it takes any number of rows, and it reads them once.
        """

    def fused_gradients(self, problem: Problem, fitted: Fitted, needs: Sequence[bool]) -> list[Tensor | None] | None:
        """All of `derivatives.rule` in one go: each problem's own dX, dy, dw and dridge, where needed.

        None if there is no kernel for this shape, or if Cholesky is not accurate enough for some problem.
        """

    def fused_inverse(self, problem: Problem, centre: Tensor, right: Tensor) -> tuple[Tensor, Tensor] | None:
        """All of `derivatives.inverse.by_cholesky` in one go, or None if there is no kernel for this shape."""

    def fused_summary(
        self, problem: Problem, cov: str, codes: Tensor | None, span: int
    ) -> tuple[Solution, tuple[Tensor, ...], bool] | None:
        """The fit, its statistics, and a promise that no problem is left with a NaN intercept and no statistics.

        `span` is the number of clusters or of lags. The statistics are `params` and their standard errors
        (2, B, K, P); `scale` to `df_tests` of `inference.summary.Estimates` (7, B, K); and its `filling` and `root`.
        """
