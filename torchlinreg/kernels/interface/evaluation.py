"""A part of `Backend`."""

from typing import Protocol

from torch import Tensor

from ...problem import Problem
from ...problem.membership import Membership
from ...problem.solution import Predictor

MODULES = {"evaluate": ["portable.evaluation", "cpu.launch.evaluation", "cuda.evaluate"]}


class Part(Protocol):
    def evaluate(
        self, problem: Problem, predictor: Predictor, score: str | None = None,
        intercept: Tensor | None = None, members: Membership | None = None,
    ) -> Tensor:  # fmt: skip
        """The residuals (B, N, K), or the predictions if the problem has no targets. It takes any number of rows.

        score: "mse" or "r2", to get that instead, as (B, K), or (G, K) for groups. A row that is used and not finite
            makes it NaN or infinite, and so does any bad weight.
        intercept: the B K intercepts that the model shows, contiguous. The result then follows any edit; see `edits`.
        members: which fit each row takes, if not that of its problem. The whole batch must be meant.
        """
