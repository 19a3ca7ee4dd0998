"""What gradient descent minimises, in standardised units, and how far a point is from the goal."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import portable
from ..problem import Problem
from ..solution import UNSETTLED, Solution
from ..summaries import column_norms

DEFAULT_TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-6}


class Point(NamedTuple):
    slopes: Tensor  # (b, K, D)
    offset: Tensor  # (b, K), of the plane above the mean


class Objective:
    """Problems with weighted, centred columns and targets of unit norm, in float64."""

    def __init__(self, problem: Problem, closed: Solution, tol: float | None) -> None:
        self.problem, self.tol = problem, tol or DEFAULT_TOLERANCE[problem.dtype]
        closed = Solution(*(part.to(problem.device) for part in closed))
        self.rows, _ = portable.centred_rows(problem)
        features, root = problem.features, problem.ridges().sqrt()[:, None]
        # Problems and targets with no answer take no part, and stay NaN.
        self.absent = closed.intercept.isnan()
        data = self.rows.factor.nan_to_num_(0.0, 0.0, 0.0)
        self.mean = (self.rows.origin + self.rows.drift).nan_to_num(0.0, 0.0, 0.0)
        x_norms, y_norms = column_norms(data).tensor_split([features], 1)
        x_norms = x_norms.hypot(root)
        # A column that varies only by rounding is constant, and gets no slope.
        floors = self.mean[:, :features] * self.rows.pair_weight.sqrt()[:, None]
        live = x_norms > problem.cutoff * x_norms.hypot(floors)
        self.x_scale, self.y_scale = x_norms.where(live, 1.0), y_norms.where(y_norms > 0, 1.0)
        X, y = data.mT.tensor_split([features], 1)
        # (b, D, N) and (b, K, N): rows run along the last axis, where torch's kernels are fastest.
        self.X = torch.div(X, x_norms.where(live, torch.inf)[..., None], out=X.new_empty(X.shape))
        self.y = (y / self.y_scale[..., None]).masked_fill_(self.absent[..., None], 0.0)
        self.penalty = (root / self.x_scale).square()[:, None]
        self.weight = self.rows.weight.where(self.rows.weight > 0, 1.0)[:, None]
        self.units = self.x_scale[:, None] / self.y_scale[..., None]

        slopes = (closed.coef * self.units).masked_fill(self.absent[..., None], 0.0)
        self.goal = Point(slopes, torch.zeros_like(self.y_scale))
        self.unique = closed.rank == features
        self.all_unique = bool((self.unique | self.absent).all())
        self.least = self(self.goal)[0]
        self.size = slopes.square().sum(-1).clamp(min=1.0)

    def __call__(self, point: Point) -> tuple[Tensor, Tensor]:
        """The objective and its squared-error part, each (b, K)."""
        # The rows are centred, so the offset's error is orthogonal to theirs.
        residuals = torch.baddbmm(self.y, point.slopes, self.X, alpha=-1)
        errors = (residuals * residuals).sum(-1) + point.offset.square()
        if not self.problem.has_ridge:
            return errors, errors
        return errors + (self.penalty * point.slopes.square()).sum(-1), errors

    def curvature(self, direction: Tensor) -> Tensor:
        """The objective's second derivative along `direction`."""
        return 2 * ((direction @ self.X).square().sum(-1) + (self.penalty * direction.square()).sum(-1))

    def has_arrived(self, point: Point) -> Tensor:
        """(b, K). Where the minimiser is not unique, the fitted values are compared instead."""
        gap, offset = point.slopes - self.goal.slopes, point.offset.square()
        # Half the tolerance is left for rounding the result.
        limit = (self.tol / 2) ** 2
        arrived = gap.square().sum(-1) + offset <= limit * self.size
        if not self.all_unique:
            excess = self(point)[0] - self.least
            near = (self.curvature(gap) / 2 + offset <= limit) | (excess < 0)
            arrived = arrived.where(self.unique, near)
        return arrived | self.absent

    def standardise(self, coef: Tensor, intercept: Tensor) -> Point:
        x_mean, y_mean = self.mean.tensor_split([self.problem.features], 1)
        offset = intercept + (coef * x_mean[:, None]).sum(-1) - y_mean
        return Point(coef * self.units, (offset * self.weight.sqrt() / self.y_scale).masked_fill(self.absent, 0.0))

    def in_callers_units(self, value: Tensor) -> Tensor:
        """A value of the objective as a weighted mean."""
        return value * self.y_scale.square() / self.weight

    def mean_over_targets(self, errors: Tensor) -> Tensor:
        return self.in_callers_units(errors).masked_fill(self.absent, torch.nan).nanmean(-1)

    def solution(self, point: Point) -> Solution:
        coef, rows = point.slopes / self.units, self.rows
        x_drift, y_drift = rows.drift.tensor_split([self.problem.features], 1)
        offset = point.offset * self.y_scale / self.weight.sqrt() + y_drift - (coef * x_drift[:, None]).sum(-1)
        rank = torch.where(self.absent, UNSETTLED, 0)
        return Solution.through(self.problem, coef, rows.origin, offset, rank, rows.rows)
