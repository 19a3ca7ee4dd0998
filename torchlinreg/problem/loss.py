"""The losses that `solvers.reweighting` minimises. Each is a convex function of a row's score, x @ coef + intercept."""

from typing import Protocol

from torch import Tensor
from torch.nn.functional import logsigmoid

# The chance of the true label is taken as at least this, which bounds the working response. That adds a little
# curvature, and leaves the gradient exact.
MIN_CHANCE = 1e-10


class Loss(Protocol):
    """The methods work row by row, in float64, and return new tensors. Their `y` comes from `encode`."""

    # A Newton step that moves no score further than this is certain to lower the loss.
    safe_move: float

    def encode(self, y: Tensor) -> Tensor:
        """The targets as the other methods take them."""

    def values(self, scores: Tensor, y: Tensor) -> Tensor:
        """The loss."""

    def quadratic(self, scores: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The parabola that agrees with the loss at `scores`: where it is least, and its second derivative."""

    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        """How far the score lies towards the side on which the loss falls for ever."""


def label_signs(labels: Tensor) -> Tensor:
    """+1 for the positive label, and -1 for the other."""
    return (labels > 0).double().mul_(2).sub_(1)


class Logistic:
    """-log p, where p = sigmoid(sign * score) is the chance of the true label.

    With q = 1 - p, its derivatives are -sign * q and p * q.
    """

    safe_move = 1.0  # the curvature then changes by at most a factor of e

    def encode(self, y: Tensor) -> Tensor:
        return label_signs(y)

    def values(self, scores: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(scores * y).neg_()

    def quadratic(self, scores: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        margins = scores * y
        chances = margins.sigmoid().clamp_(min=MIN_CHANCE)
        return scores.addcdiv(y, chances), margins.neg_().sigmoid_().mul_(chances)

    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        return scores * y
