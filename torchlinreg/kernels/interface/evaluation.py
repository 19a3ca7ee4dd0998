"""A part of `Backend`."""

from typing import Protocol

from torch import Tensor

from ...problem import Problem
from ...problem.membership import Pairing
from ...problem.solution import Predictor
from ...runtime.plans import Plan

MODULES = {
    "fused_evaluate": ["cpu.launch.evaluation", "cuda.evaluate"],
    "plan_evaluation": ["cpu.launch.evaluation"],
    "plan_pairs": ["cpu.launch.pairs"],
    "plan_loss": ["cpu.launch.evaluation"],
}


class Part(Protocol):
    def fused_evaluate(self, problem: Problem, predictor: Predictor, kind: str) -> tuple[Tensor, bool] | None:
        """The "predictions" or "residuals" (B, N, K), or the "mse" or "r2" (B, K); None if there is no kernel.

        The flag promises that all scores are finite. It takes any number of rows.
        """

    def plan_evaluation(self, problem: Problem, predictor: Predictor, kind: str, many_targets: bool) -> Plan | None:
        """The same as a function of (X, y, weights, *predictor, intercept). It has K only if `many_targets`.

        Given an intercept, it returns `edits.EDITED` if the planes disagree with it.
        """

    def plan_pairs(self, problem: Problem, predictor: Predictor, pairing: Pairing, kind: str) -> Plan | None:
        """`plan_evaluation` with a fit for each row. It also takes `counts`, and any labels and table.

        It returns None for an unknown label, and for a score of data that is not finite.
        """

    def plan_loss(
        self, problem: Problem, predictor: Predictor, many_targets: bool, entropy: bool, signed: bool
    ) -> Plan | None:
        """`plan_evaluation` for a classifier's error or cross-entropy. It is NaN for other labels than the model's."""
