"""The part of `Backend` that serves the iterative fits."""

from typing import Protocol

from torch import Tensor

from ...problem.loss import Loss
from ..portable.pocket import Examples

MODULES = {
    "reweight": ["portable.reweighting", "cuda.reweighting"],
    "pocket_steps": ["portable.pocket", "cpu.launch.classifiers"],
}


class Part(Protocol):
    def reweight(
        self, loss: Loss, scores: Tensor, previous: Tensor | None, y: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The targets and weights of the regression that is Newton's step from `scores`, and the last step's size.

        That size (b,) is the largest |scores - previous| of each problem, where None stands for zeros. All other
        tensors are (b, n, 1), contiguous and float64. A row of weight 0 has no say, and one whose score is NaN gets
        the weight 0.
        """

    def pocket_steps(self, examples: Examples, max_steps: int, rate: float) -> tuple[Tensor, Tensor]:
        """The best plane (b, size) that the pocket algorithm meets, from [1, 0, ..., 0] on, and its errors (b,)."""
