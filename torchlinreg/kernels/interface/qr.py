"""A part of `Backend`."""

from typing import Protocol

from torch import Tensor

from ...problem import Problem
from ...problem.solution import Solution
from ...problem.statistics import Elimination
from ...problem.triangle import Triangle
from ...runtime.plans import Plan

MODULES = {
    "triangle": ["portable.qr", "cpu.launch.orthogonal"],
    "least_norm": ["portable.elimination", "cpu.launch.orthogonal"],
    "fused_orthogonal": ["cpu.launch.orthogonal"],
    "plan_pooling": ["cpu.launch.streams"],
    "factor_pools": ["cpu.launch.streams"],
    "add_rows": ["cpu.launch.streams"],
    "fused_triangles": ["cpu.launch.streams"],
}


class Part(Protocol):
    def triangle(self, problem: Problem) -> Triangle:
        """The QR factor, of any number of rows."""

    def least_norm(self, small: Elimination) -> tuple[Tensor, Tensor]:
        """The coefficients (b, K, D) of least norm, and the ranks (b,)."""

    def fused_orthogonal(self, problem: Problem) -> tuple[Solution, bool] | None:
        """The same for `solvers.orthogonal` under "auto"."""

    def plan_pooling(self, chunk: Problem, max_cancelled: float) -> Plan | None:
        """`solvers.pooling.add`, as a function of (X, y, weights, pool[, the pair weights])."""

    def factor_pools(self, pool: Tensor, features: int, noise: float) -> Tensor | None:
        """`solvers.pooling.to_triangle`, packed, if Cholesky succeeds."""

    def add_rows(self, chunk: Problem, states: Tensor | None, propagate: bool) -> Tensor | None:
        """The states of `solvers.triangles.of_states` with the chunk's rows added, one by one.

        None if another way is quicker, a square is out of range, or a value is not finite and must not `propagate`.
        """

    def fused_triangles(self, stack: Problem) -> Solution | None:
        """Merge and solve the triangles of `solvers.triangles.pack`, which are the rows of `stack.X`."""
