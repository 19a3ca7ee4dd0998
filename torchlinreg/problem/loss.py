"""The losses that `solvers.reweighting` minimises. Each is a convex function of a row's score, x @ coef + intercept.

The static methods are formulas that torch, Numba and Triton all run from this source, as in `formulas`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, exp, where
from torch.nn.functional import logsigmoid

from .tolerances import EPS64

# Exponents are cut off here, so that the product of the result with a large number is still finite.
MAX_EXPONENT = 660.0
# Added to an exponential that may have underflowed, so that no row loses all of its weight.
TINY = 1e-300
# The rounding of a score, as a share of its size.
SCORE_ROUNDING = 8 * EPS64
# Huber's steps do not shrink quadratically as the other losses' do, so its changes count this many times as much.
HUBER_CAUTION = 1e4
# An outlier's working target lies so many deltas away. A longer reach would cost the regression its digits.
HUBER_REACH = 1e8


def at_most(value: Any, limit: Any) -> Any:
    return value.clamp(max=limit)


def at_least(value: Any, limit: Any) -> Any:
    return value.clamp(min=limit)


@dataclass(frozen=True)
class Loss:
    """The methods work row by row on float64 tensors (b, n, 1), with `y` from `encode`.

    The tensors among the fields have the batch dimensions of their problem, as (B, N or 1, K or 1).
    """

    parameter: Tensor | None = None  # of the formulas
    # No row's own Newton step is longer than this. That adds a little curvature, and leaves the gradient exact.
    # It is a whole number.
    reach: float = 1e10
    first_reaches: tuple[float, ...] = ()  # shorter ones for the first steps, which start far from the minimum

    # A Newton step whose `change` is at most this needs no line search, as the curvature changes little.
    SAFE_CHANGE: ClassVar[float] = 0.5

    @staticmethod
    def parabola(score: Any, y: Any, parameter: Any, reach: Any) -> Any:
        """Of the parabola that touches the loss at `score`: the way to its minimum, and its second derivative."""
        raise NotImplementedError

    @staticmethod
    def change(score: Any, previous: Any, y: Any, parameter: Any, reach: Any) -> Any:
        """A measure of how badly the parabola at `previous` fits at `score`."""
        return abs(score - previous)

    def encode(self, y: Tensor) -> Tensor:
        """The targets as the other methods take them."""
        return y

    def sides(self, y: Tensor) -> Tensor:
        """+1 where the loss falls for ever as the score rises, -1 where it does as the score falls, and else 0."""
        return torch.zeros_like(y)

    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        """How far the score lies towards that side. The row's gradient is then about exp(-margin)."""
        return self.with_offset(scores) * self.sides(y)

    def with_offset(self, scores: Tensor) -> Tensor:
        """For a likelihood, whose parameter is the offset."""
        return scores if self.parameter is None else scores + self.parameter

    def deviances(self, scores: Tensor, y: Tensor) -> Tensor:
        """For a likelihood: twice the loss, less the least that it can be for this `y`."""
        raise NotImplementedError

    def step(self, scores: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The `parabola` for this loss's fields."""
        return self.parabola(scores, y, 0.0 if self.parameter is None else self.parameter, self.reach)

    def changes(self, scores: Tensor, previous: Tensor, y: Tensor) -> Tensor:
        """The `change` for this loss's fields."""
        return self.change(scores, previous, y, self.parameter, self.reach)

    @property
    def parameter_steps(self) -> tuple[int, int]:
        """From one problem to the next and from one row to the next, in the contiguous parameter of a flat batch."""
        problems, rows, _ = (1, 1, 1) if self.parameter is None else self.parameter.shape
        return rows * (problems > 1), int(rows > 1)

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """With `function` applied to each tensor among the fields."""
        mapped: dict[str, Any] = {name: function(t) for name, t in vars(self).items() if isinstance(t, Tensor)}
        return replace(self, **mapped) if mapped else self

    def target_by_target(self) -> Self:
        """As for `Problem.target_by_target`."""
        return self.map(lambda t: t.mT.unsqueeze(-1))


def label_signs(labels: Tensor) -> Tensor:
    """+1 for the positive label, and -1 for the other."""
    return (labels > 0).double().mul_(2).sub_(1)


class Logistic(Loss):
    """-log p, where p = sigmoid(sign * (score + parameter)) is the chance of the true label.

    With q = 1 - p, its derivatives are -sign * q and p * q.
    """

    @staticmethod
    def parabola(score: Any, y: Any, parameter: Any, reach: Any) -> Any:
        odds = exp(at_most(0.0 - (score + parameter) * y, MAX_EXPONENT)) + TINY  # q / p
        length = at_most(odds + 1.0, reach)
        return y * length, odds / ((odds + 1.0) * length)

    def encode(self, y: Tensor) -> Tensor:
        return label_signs(y)

    def sides(self, y: Tensor) -> Tensor:
        return y

    def deviances(self, scores: Tensor, y: Tensor) -> Tensor:
        return -2 * logsigmoid(self.with_offset(scores) * y)


@dataclass(frozen=True)
class Poisson(Loss):
    """mean - y log(mean), where mean = exp(score + parameter). Its derivatives are mean - y and mean."""

    log_typical: Tensor | float = 0.0  # of the counts, beside which a mean is judged to be negligible
    first_reaches: tuple[float, ...] = (2.0,)

    @staticmethod
    def parabola(score: Any, y: Any, parameter: Any, reach: Any) -> Any:
        mean = exp(at_most(score + parameter, MAX_EXPONENT))
        curvature = at_least(mean + TINY, y * (1.0 / reach))
        return (y - mean) / curvature, curvature

    def sides(self, y: Tensor) -> Tensor:
        return (y == 0).double().neg_()

    def margins(self, scores: Tensor, y: Tensor) -> Tensor:
        return super().margins(scores - self.log_typical, y)

    def deviances(self, scores: Tensor, y: Tensor) -> Tensor:
        logs, counted = self.with_offset(scores), y > 0
        gap = (logs - y.where(counted, 1.0).log()).where(counted, 0.0)  # in this form huge counts do not cancel
        return 2 * (y * (gap.expm1() - gap)).where(counted, logs.where(~counted, 0.0).exp())


@dataclass(frozen=True)
class Huber(Loss):
    """r² / 2 for a residual r up to delta, the parameter, and linear beyond. The reach is in units of delta."""

    reach: float = HUBER_REACH
    first_reaches: tuple[float, ...] = (1.0, 3.0)

    SAFE_CHANGE = 1e-2

    @staticmethod
    def parabola(score: Any, y: Any, parameter: Any, reach: Any) -> Any:
        residual = y - score
        pull = at_least(at_most(residual, parameter), 0.0 - parameter)
        # Under a short reach a far outlier aims at its own y, as in the classical reweighting by delta / |r|.
        length = at_least(at_most(abs(residual) / parameter, HUBER_REACH), reach)
        length = where(pull == residual, 1.0, length)
        return pull * length, 1.0 / length

    @staticmethod
    def change(score: Any, previous: Any, y: Any, parameter: Any, reach: Any) -> Any:
        """The error of the parabola's slope, in units of delta. It is never below what rounding could hide."""
        before, move, rounding = y - previous, score - previous, abs(score) * SCORE_ROUNDING
        old = at_least(at_most(before, parameter), 0.0 - parameter)
        new = at_least(at_most(y - score, parameter), 0.0 - parameter)
        error = abs(new - old + where(old == before, move, move * (1.0 / reach)))
        error = at_least(where(new == old, error, error - rounding), rounding * (1.0 / reach))
        return error * (HUBER_CAUTION / parameter)
