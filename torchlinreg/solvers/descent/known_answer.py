"""The stopping test where the answer is known: how far some slopes are from it."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ...problem.rank_rule import WEIGHT_RANGE
from .conjugate import Conjugate, Stopping
from .objective import Objective, dot


class KnownAnswer(Stopping):
    """A yardstick, which never enters a step. Where the minimiser is not `unique` (b, K), fitted values are compared.

    Half of the tolerance is left for rounding the result.
    """

    def __init__(self, objective: Objective, goal: Tensor, unique: Tensor, tol: float) -> None:
        self.objective, self.goal = objective, goal.nan_to_num(0.0)
        self.radius = vector_norm(self.goal, dim=-1).clamp_(min=1.0).mul_(tol / 2)
        if not objective.has_full_rank:
            self.unique, self.fit_radius = unique | objective.absent, fit_tolerance(objective, tol) / 2
            self.gradient = objective.at(self.goal).gradient

    def judge(self, descent: Conjugate) -> None:
        self.arrived = self.resting = self.is_near(descent.slopes)

    def is_near(self, slopes: Tensor, offset: Tensor | None = None) -> Tensor:
        """(b, K), for planes that pass a standardised `offset` above the mean."""
        gap = slopes - self.goal
        distance = vector_norm(gap, dim=-1)
        near = (distance if offset is None else distance.hypot(offset)) <= self.radius
        if self.objective.has_full_rank:
            return near
        misfit = self.objective.along(gap).value
        misfit = misfit if offset is None else misfit + offset.square() / 2
        # A descent may fit better than the answer, in directions that the rank rule has cut.
        is_better = misfit + dot(gap, self.gradient) < 0
        return near.where(self.unique, (2 * misfit <= self.fit_radius**2) | is_better)


def fit_tolerance(objective: Objective, tol: float) -> Tensor | float:
    """How far fitted values may be off, (b, 1) or one for all.

    A few rows that far outweigh all others make up the whole norm of y. Then the tolerance shrinks by the
    others' share of that norm, so that they are fitted as closely.
    """
    if not objective.is_uneven or objective.problem.weights is None:
        return tol
    weights = objective.problem.weights[..., 0]
    next_lighter = weights.where(weights < 1 / WEIGHT_RANGE, 0.0).amax(1, keepdim=True)
    ordered = weights.sort(1, descending=True).values
    median = ordered.take_along_dim(objective.rows[:, None] // 2, 1)
    light = torch.maximum(next_lighter, median)
    share = (light * objective.rows[:, None] / objective.columns.weight).where(light < 1 / WEIGHT_RANGE, 1.0)
    return tol * share.clamp(max=1).sqrt()
