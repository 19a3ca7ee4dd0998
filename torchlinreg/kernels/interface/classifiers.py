"""A part of `Backend`."""

from typing import Protocol

from torch import Tensor

from ...problem import Problem
from ...problem.solution import Solution

MODULES = {"fused_logistic": ["cpu.launch.classifiers"], "pocket_steps": ["cpu.launch.classifiers"]}


class Part(Protocol):
    def fused_logistic(self, problem: Problem) -> tuple[Solution, int | None] | None:
        """Logistic fits of one target, and the negative label if all are settled. The others are a start, or NaN."""

    def pocket_steps(
        self, lines: Tensor, max_steps: int, rate: float, min_margin: float
    ) -> tuple[Tensor, Tensor] | None:
        """The loop of `classification.perceptron`, for lines (b, size + 2, N) that end with weights and turns."""
