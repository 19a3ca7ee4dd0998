"""What gradient descent minimises: half of the squared errors and the ridge, in standardised units."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import kernels
from ...problem import Problem, formulas
from ...problem.rank_rule import column_cutoffs, uneven
from ...problem.solution import UNSETTLED, Predictor, Solution
from ...problem.statistics import plus_dots
from ...problem.tolerances import RANGE
from .columns import Columns, with_plain_weights


class Measured(NamedTuple):
    """Half the squared errors at some slopes, and their gradient."""

    slopes: Tensor  # (b, K, D)
    value: Tensor  # (b, K)
    gradient: Tensor  # (b, K, D)


class _Targets(NamedTuple):
    """The data as the passes over the rows get it."""

    rows: Problem
    origin: Tensor  # (b, D + K)
    scale: Tensor  # (b, K), the norms of y
    drift: Tensor  # (b, K), of y

    def rescaled(self) -> "_Targets":
        """With a copy of y whose norm is about 1."""
        unit = formulas.power_of_two(self.scale).clamp(min=torch.finfo(torch.float64).tiny)
        rows = self.rows.with_targets(self.rows.y / unit[:, None])
        origin = self.origin / pad(unit, (rows.features, 0), value=1.0)
        return _Targets(rows, origin, self.scale / unit, self.drift / unit)


class _HalfSquaredErrors(torch.autograd.Function):
    """A fused loss: while a row is in the cache, the forward pass also sums what the backward pass needs of it."""

    @staticmethod
    def forward(context: Any, slopes: Tensor, measure: Callable[[Tensor], Measured]) -> Tensor:
        _, value, context.gradient = measure(slopes.detach())
        return value.detach()

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor, None]:
        return outer[..., None] * context.gradient, None


class Objective:
    """Problems whose weighted, centred columns and targets have unit norm. A column's ridge counts into its norm.

    The rows stay as they are; only slopes and gradients change their units. Slopes are (b, K, D), in float64.

    Attributes:
        absent: (b, K), the targets that have no answer. They take no part, and end as NaN.
        live: (b, D), the columns that vary by more than their rounding. The others get no slope.
        has_full_rank: whether the closed form has found that in all problems.
        is_uneven: whether some problem's weights differ so much that the rank rule takes a second opinion.
    """

    def __init__(self, problem: Problem, full_rank: Tensor | None = None) -> None:
        """`full_rank` (b, K) is the closed form's verdict, if there is one."""
        problem, self.rows, roots = with_plain_weights(problem)
        self.problem, self.backend, features = problem, kernels.backend_for(problem), problem.features
        columns = Columns.of(problem)
        # Bad data, a bad ridge and a lack of rows all leave NaN in these.
        x_drift, y_drift = columns.drift.tensor_split([features], 1)
        self.absent = (y_drift + (x_drift + roots * 0).sum(1, keepdim=True)).isnan()

        in_range = columns.norms.clamp(RANGE**-0.5, RANGE**0.5) == columns.norms
        no = self.absent.new_zeros(())
        is_uneven = uneven(problem).any() if problem.is_weighted else no
        is_full = no if full_rank is None else (full_rank | self.absent).all()
        answers = torch.stack([in_range.all(), self.absent.any(), is_uneven, is_full]).tolist()  # one wait for a GPU
        all_in_range, self._has_absent, self.is_uneven, self.has_full_rank = answers
        may_overflow = not all_in_range and torch.float64 in (problem.X.dtype, problem.y.dtype)
        if may_overflow:
            columns = columns.with_careful_norms(problem)
        self.columns = columns = columns.made_finite() if self._has_absent else columns

        x_norms, y_norms = columns.norms.tensor_split([features], 1)
        x_norms = x_norms.hypot(roots)
        self.live = x_norms > 0
        self.x_scale, self.y_scale = x_norms.where(self.live, 1.0), y_norms.where(y_norms > 0, 1.0)
        if not self.has_full_rank:
            self.live &= self._varies(full_rank)
        self._roots, self._one = roots, roots.new_ones(())
        self._per_scale = (self.live / self.x_scale)[:, None]
        self._downhill, self._x_drift = -self._per_scale, columns.drift[:, None, :features]
        self._last: Measured | None = None
        # What the passes need, kept for each number of lines.
        self._planes: dict[int, Tensor] = {}
        self._zero_targets: dict[int, tuple[Problem, Tensor]] = {}

        # A pass multiplies X by y. Where that might overflow or underflow, it gets a copy of y in other units.
        self._targets = _Targets(problem, columns.origin, self.y_scale, columns.drift[:, features:])
        if may_overflow and (columns.norms.clamp(RANGE**-0.5, RANGE**0.5) != columns.norms)[columns.norms > 0].any():
            self._targets = self._targets.rescaled()

    def _varies(self, full_rank: Tensor | None) -> Tensor:
        varies = self.resolution < 1
        if full_rank is not None:
            varies |= full_rank.any(1, keepdim=True)
        return varies | self.evened.live if self.is_uneven and (self.live & ~varies).any() else varies

    @cached_property
    def resolution(self) -> Tensor:
        """(b, D). By the rank rule, a combination v of columns is zero if its norm is at most `|v| @ resolution`."""
        return column_cutoffs(self.problem) * self.x_scale.hypot(self.columns.floors(self.problem)) / self.x_scale

    @cached_property
    def evened(self) -> "Objective":
        """With the weight 1 for each row that has any."""
        return Objective(self.problem.evened())

    def errors(self, slopes: Tensor, afresh: bool = True) -> Tensor:
        """Half the squared errors (b, K), under autograd.

        Unless it is summed `afresh`, which takes a second pass, the value follows from the last one that was: the
        trapezoid rule on the two gradients is exact for a quadratic.
        """
        return _HalfSquaredErrors.apply(slopes, partial(self._measure, afresh))

    def penalty(self, slopes: Tensor) -> Tensor | float:
        return dot(self.ridges * slopes, slopes, 0.5) if self.problem.penalty.has_ridge else 0.0

    def at(self, slopes: Tensor) -> Measured:
        """The objective and its gradient."""
        return self._differentiate(self.errors, slopes)

    def along(self, directions: Tensor) -> Measured:
        """The same for targets of 0, and any number of lines: half the curvature, and the change of the gradient."""
        return self._differentiate(
            lambda leaf: _HalfSquaredErrors.apply(leaf, self._measure_without_targets), directions
        )

    def _differentiate(self, errors: Callable[[Tensor], Tensor], slopes: Tensor) -> Measured:
        with torch.enable_grad():
            value = errors(leaf := slopes.detach().requires_grad_())
            if self.problem.penalty.has_ridge:
                value = value + self.penalty(leaf)
        (gradient,) = torch.autograd.grad(value, leaf, self._one.expand_as(value))
        return Measured(slopes, value.detach(), gradient)

    def _measure(self, afresh: bool, slopes: Tensor) -> Measured:
        rows, origin, scale, _ = self._targets
        gradient = self._gradient(rows, origin, slopes * scale[..., None]).div_(scale[..., None])
        if self._has_absent:
            gradient.masked_fill_(self.absent[..., None], 0.0)
        if afresh or self._last is None:
            self._last = Measured(slopes, self.summed_errors(slopes), gradient)
            return self._last
        change = dot(slopes - self._last.slopes, gradient + self._last.gradient, 1 / 2)
        return Measured(slopes, change.add_(self._last.value).clamp_(min=0), gradient)

    def _measure_without_targets(self, slopes: Tensor) -> Measured:
        (_, lines, features), problem = slopes.shape, self.problem
        if lines not in self._zero_targets:
            zeros = problem.y.new_zeros(1, 1, lines).expand(1, problem.rows, lines)
            self._zero_targets[lines] = problem.with_targets(zeros), pad(self.columns.origin[:, :features], (0, lines))
        gradient = self._gradient(*self._zero_targets[lines], slopes)
        if self._has_absent:
            gradient.masked_fill_(self.absent.all(1)[:, None, None], 0.0)
        return Measured(slopes, dot(slopes, gradient, 1 / 2), gradient)

    def _gradient(self, rows: Problem, origin: Tensor, slopes: Tensor) -> Tensor:
        """One pass. It centres by the origin alone, which leaves the drift times the sum of the residuals."""
        if (lines := slopes.shape[1]) not in self._planes:
            self._planes[lines] = slopes.new_zeros(len(slopes), lines, 1 + rows.features)
        torch.mul(slopes, self._per_scale, out=self._planes[lines][..., 1:])
        sums, products = self.backend.residual_products(rows, origin, self._planes[lines]).tensor_split([1], 2)
        return products.addcmul(self._x_drift, sums, value=-1).mul_(self._downhill)

    def summed_errors(self, slopes: Tensor) -> Tensor:
        """`errors` from the residuals themselves, without a gradient."""
        rows, origin, scale, drift = self._targets
        coef, (centre, base) = slopes * self._per_scale * scale[..., None], origin.tensor_split([rows.features], 1)
        level = torch.stack([base, plus_dots(drift, coef, self._x_drift[:, 0], -1)], -1)
        mean = self.backend.evaluate(replace(rows, dtype=torch.float64), Predictor(coef, centre[:, None], level), "mse")
        errors = mean.mul_(self.columns.weight / 2).div_(scale.square())
        return errors.masked_fill_(self.absent, 0.0) if self._has_absent else errors

    @cached_property
    def ridges(self) -> Tensor:
        """(b, 1, D), in standardised units."""
        return (self._roots / self.x_scale).square().where(self.live, 0.0)[:, None]

    @cached_property
    def units(self) -> Tensor:
        """(b, K, D), by which the caller's coefficients are multiplied to give slopes."""
        return self.x_scale[:, None] / self.y_scale[..., None]

    def standardised(self, height: Tensor) -> Tensor:
        """The norm (b, K) of a constant that is added to all fitted values."""
        return height * (self.columns.weight.sqrt() / self.y_scale)

    def as_mean(self, value: Tensor) -> Tensor:
        """A value of the objective as a weighted mean of squares, in the caller's units."""
        return 2 * value * (self.y_scale / self.columns.weight.sqrt()).square()

    def loss(self, errors: Tensor) -> Tensor:
        """The MSE, averaged over the targets."""
        means = self.as_mean(errors)
        return means.masked_fill_(self.absent, torch.nan).nanmean(-1) if self._has_absent else means.mean(-1)

    def solution(self, coef: Tensor, height: Tensor | float = 0.0) -> Solution:
        """The planes with the caller's `coef` (b, K, D) that pass `height` (b, K) above the mean."""
        x_drift, y_drift = self.columns.drift.tensor_split([self.problem.features], 1)
        offset = plus_dots(y_drift + height, coef, x_drift, -1)
        rank = torch.where(self.absent, UNSETTLED, 0)
        return Solution.through(self.problem, coef, self.columns.origin, offset, rank, self.rows)


def dot(left: Tensor, right: Tensor, factor: float = 1.0) -> Tensor:
    """`factor * vecdot`, in one launch."""
    rows, columns = (t.flatten(0, 1) for t in (left[..., None, :], right[..., None]))
    return torch.baddbmm(left.new_empty(()), rows, columns, beta=0, alpha=factor).view(left.shape[:2])
