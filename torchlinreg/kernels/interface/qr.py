"""A part of `Backend`."""

from typing import Protocol

from torch import Tensor

from ...problem import Problem
from ...problem.solution import Solution
from ...problem.statistics import Elimination
from ...problem.triangle import Triangle

MODULES = {
    "triangle": ["portable.qr", "cpu.launch.orthogonal", "cuda.qr"],
    "least_norm": ["portable.elimination", "cpu.launch.orthogonal", "cuda.elimination"],
    "fused_orthogonal": ["cpu.launch.orthogonal", "cuda.elimination"],
}


class Part(Protocol):
    def triangle(self, problem: Problem) -> Triangle:
        """The QR factor of the weighted, centred [X y], for any number of rows. It leaves the penalty out."""

    def least_norm(self, small: Elimination) -> tuple[Tensor, Tensor]:
        """The coefficients (b, K, D) of least norm, and the ranks (b,).

        The factor is finite. It must be a triangle if it is square, unless its `max_ranks` is below D.
        """

    def fused_orthogonal(self, problem: Problem) -> tuple[Solution, bool] | None:
        """All of `solvers.closed_form.orthogonal` under "auto", or None if there is no kernel for this shape."""
