"""What gradient descent minimises, in standardised units, and how far a point is from the goal."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import mse_loss

from ...kernels import portable
from ...problem import Problem
from ...problem.rank_rule import column_cutoffs, floors_of
from ...problem.solution import UNSETTLED, Solution
from ...problem.statistics import column_norms
from ...problem.tolerances import RANGE

DEFAULT_TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-6}


class Point(NamedTuple):
    slopes: Tensor  # (b, K, D)
    offset: Tensor | None = None  # (b, K), of the plane above the mean; None for the best, which is 0


class Objective:
    """Problems with weighted, centred columns and targets of unit norm, in float64."""

    def __init__(self, problem: Problem, closed: Solution, tol: float | None) -> None:
        self.problem, self.tol = problem, tol or DEFAULT_TOLERANCE[problem.dtype]
        closed = Solution(*(part.to(problem.device) for part in closed))
        mean = torch.cat([closed.centre[:, :1], closed.level[:, None, :, 0]], 2)
        self.rows = portable.centred_rows(problem, mean)[0]
        features, root = problem.features, problem.ridges().sqrt()[:, None]
        # Problems and targets with no answer take no part, and stay NaN.
        self.absent = closed.intercept.isnan()
        # (b, D + K, N): rows run along the last axis, where torch's kernels are fastest.
        data = self.rows.factor.mT
        self.mean = (self.rows.origin + self.rows.drift).nan_to_num(0.0, 0.0, 0.0)
        self.unique, norms = closed.rank == features, vector_norm(data, dim=-1)
        in_range = (norms < RANGE**0.5) & (norms > RANGE**-0.5)
        all_in_range, all_unique = torch.stack([in_range.all(), (self.unique | self.absent).all()]).tolist()
        if not all_in_range:  # the squares may have overflowed or underflowed, or the data is not finite
            norms = column_norms(data.nan_to_num_(0.0, 0.0, 0.0).mT)
        x_norms, y_norms = norms.tensor_split([features], 1)
        x_norms = x_norms.hypot(root)
        live = x_norms > 0
        if not all_unique:  # a column that varies only by rounding is constant, and gets no slope
            rounding = column_cutoffs(problem) * x_norms.hypot(floors_of(self.rows, x_norms))
            live &= (x_norms > rounding) | self.unique.any(1, keepdim=True)
        self.x_scale, self.y_scale = x_norms.where(live, 1.0), y_norms.where(y_norms > 0, 1.0)
        divisors = torch.cat([x_norms.where(live, torch.inf), self.y_scale.masked_fill(self.absent, torch.inf)], 1)
        self.X, self.y = data.div_(divisors[..., None]).tensor_split([features], 1)
        self.ridge_roots = (root / self.x_scale)[:, None]
        self.weight = self.rows.weight.where(self.rows.weight > 0, 1.0)[:, None]
        self.units = self.x_scale[:, None] / self.y_scale[..., None]

        self.goal = (closed.coef * self.units).masked_fill(self.absent[..., None], 0.0)
        self.least = None if all_unique else self(Point(self.goal))[0]
        # Half the tolerance is left for rounding the result.
        self.radius = (vector_norm(self.goal, dim=-1).clamp(min=1.0) * self.tol / 2).masked_fill(self.absent, torch.inf)

    def __call__(self, point: Point) -> tuple[Tensor, Tensor]:
        """The objective and its squared-error part, each (b, K)."""
        errors = mse_loss(point.slopes.bmm(self.X), self.y, reduction="none").sum(-1)
        if point.offset is not None:  # the rows are centred, so its error is orthogonal to theirs
            errors = errors + point.offset.square()
        if not self.problem.penalty.has_ridge:
            return errors, errors
        return errors + (self.ridge_roots * point.slopes).square().sum(-1), errors

    def apply(self, slopes: Tensor) -> list[Tensor]:
        """The fitted values (b, K, N), and with a ridge the further terms (b, K, D) whose squares the objective has."""
        fitted = slopes.bmm(self.X)
        return [fitted, self.ridge_roots * slopes] if self.problem.penalty.has_ridge else [fitted]

    def has_arrived(self, point: Point, value: Tensor) -> Tensor:
        """(b, K), given the objective's `value`. Where the minimiser is not unique, the fitted values are compared."""

        def with_offset(distance: Tensor) -> Tensor:
            return distance if point.offset is None else distance.hypot(point.offset)

        gap = point.slopes - self.goal
        arrived = with_offset(vector_norm(gap, dim=-1)) <= self.radius
        if self.least is None:
            return arrived
        fits_alike = with_offset(sums_of_squares(self.apply(gap))[0].sqrt_()) <= self.tol / 2
        return arrived.where(self.unique | self.absent, fits_alike | (value < self.least))

    def standardise(self, coef: Tensor, intercept: Tensor) -> Point:
        x_mean, y_mean = self.mean.tensor_split([self.problem.features], 1)
        offset = intercept + (coef * x_mean[:, None]).sum(-1) - y_mean
        return Point(coef * self.units, (offset * self.weight.sqrt() / self.y_scale).masked_fill(self.absent, 0.0))

    def in_callers_units(self, value: Tensor) -> Tensor:
        """A value of the objective as a weighted mean."""
        return value * (self.y_scale / self.weight.sqrt()).square()

    def mean_over_targets(self, errors: Tensor) -> Tensor:
        return self.in_callers_units(errors).masked_fill(self.absent, torch.nan).nanmean(-1)

    def solution(self, point: Point) -> Solution:
        coef, rows = point.slopes / self.units, self.rows
        x_drift, y_drift = rows.drift.tensor_split([self.problem.features], 1)
        offset = y_drift - (coef * x_drift[:, None]).sum(-1)
        if point.offset is not None:
            offset = offset + point.offset * self.y_scale / self.weight.sqrt()
        rank = torch.where(self.absent, UNSETTLED, 0)
        return Solution.through(self.problem, coef, rows.origin, offset, rank, rows.rows)


def sums_of_squares(parts: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Each (b, K), for parts like those of `Objective.apply`: that of all, and that of the rows' part alone."""
    of_rows, *of_ridge = (vector_norm(part, dim=-1).square_() for part in parts)
    return sum(of_ridge, of_rows), of_rows
