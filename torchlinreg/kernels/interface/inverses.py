"""The part of `Backend` behind gradients and standard errors: the inverse of a Gram matrix, and its uses."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from ...problem import Problem
from ...problem.statistics import Adjoint, GramFactor, RightSides, ScoreSums, WhitenedFit

MODULES = {
    "solve_gram": ["portable.inverse", "cpu.launch.inverse", "cuda.inverse"],
    "row_gradients": ["portable.gradients", "cpu.launch.rows", "cuda.gradients"],
    "sum_scores": ["portable.sandwich", "cpu.launch.rows", "cuda.sandwich"],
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

    def sum_scores(self, problem: Problem, fit: WhitenedFit, power: int, out: Tensor | None = None) -> ScoreSums:
        """One pass over any number of rows. Each squared score is divided by (1 - leverage)^power, for 0, 1 or 2.

        Given a contiguous float64 `out` (b, N, K, 1 + D), the scores go there instead, and the meat is 0.
        """
