"""The rank rule of `docs/accuracy.md`: what each column was rounded against, and what heavy rows cannot take away."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from . import Problem, formulas, spans
from .statistics import Elimination, column_norms
from .tolerances import DOUBLE_CUTOFF, fit_slack
from .triangle import Triangle

# Weights within this ratio can only cost a rank that is within its square root of the cut-off anyway.
WEIGHT_RANGE = 2.0**10
# The share of a floor that stands for the rounding of the centring. Rows that are lighter by 1e14 stay above it.
LOWERED_FLOOR = 1e-9


def floors_of(rows: Triangle, norms: Tensor) -> Tensor:
    """(b, D), for centred columns of these `norms`. Each was rounded against hypot(its norm, its floor)."""
    mean, deviation = rows.origin[:, : norms.shape[1]], norms / rows.weight.sqrt()[:, None]
    return formulas.rounding_size(mean, deviation) * rows.pair_weight.sqrt()[:, None]


def is_mixed(problem: Problem) -> bool:
    """Whether the columns differ in their cut-off."""
    return problem.coarse is not None and problem.cutoff > DOUBLE_CUTOFF


def column_cutoffs(problem: Problem) -> Tensor | float:
    """(D,), or one for all."""
    if not is_mixed(problem):
        return problem.cutoff
    cutoffs = [problem.cutoff if coarse else DOUBLE_CUTOFF for coarse in problem.coarse or ()]
    return torch.tensor(cutoffs, dtype=torch.float64, device=problem.device)


def under_rank_rule(rows: Triangle, problem: Problem) -> Elimination:
    """The triangles as `Backend.least_norm` takes them.

    That has one cut-off for all columns. So where they differ it gets the finest, and a coarser column a higher floor.
    """
    design, cutoff = rows.factor[..., : problem.features], problem.cutoff
    norms = column_norms(design) if design.shape[1] else design.sum(1)
    floors = floors_of(rows, norms)
    if is_mixed(problem):
        cutoff, ratios = DOUBLE_CUTOFF, column_cutoffs(problem) / DOUBLE_CUTOFF
        floors = torch.where(torch.as_tensor(ratios > 1), norms.hypot(floors) * ratios, floors)
    cutoffs, slacks = (torch.full_like(rows.weight, value) for value in (cutoff, fit_slack(problem.cutoff)))
    return Elimination(rows.factor, floors, cutoffs, slacks, rows.rows - int(problem.intercept))


def has_real_weights(problem: Problem) -> bool:
    return problem.weights is not None and problem.weights.dtype is not torch.bool


def uneven(problem: Problem, ratio: float = WEIGHT_RANGE) -> Tensor:
    """(b,): whether the weights above 0 span more than this ratio."""
    least = torch.full((problem.count,), math.inf, dtype=torch.float64, device=problem.device)
    most = torch.zeros_like(least)
    for run in spans(problem.rows if has_real_weights(problem) else 0, problem.count, problem.work_space):
        assert problem.weights is not None
        weights = problem.take(problem.weights[..., run, :])[..., 0]
        least, most = least.minimum(weights.where(weights > 0, math.inf).amin(1)), most.maximum(weights.amax(1))
    return most > ratio * least


def is_low(rank: Tensor, rows: Tensor, problem: Problem) -> Tensor:
    """Whether a settled rank is less than so many `rows` allow."""
    return (
        (rank >= 0) & (rank < problem.features) & ((rank < rows - int(problem.intercept)) | problem.penalty.has_ridge)
    )


class RowSpace(NamedTuple):
    """The directions that the rank rule keeps once the weights are evened out to a mask.

    A few heavy rows set the scale of each column's rounding, beside which all that the light rows determine can look
    like noise. With equal weights it does not, and columns that only rounding tells apart are still collinear.
    """

    factor: Tensor  # (b, m, D), of the evened rows
    inverse: Tensor  # (b, m, D), its pseudo-inverse, transposed
    rank: Tensor  # (b,)

    def confine(self, small: Elimination) -> Elimination:
        """The weighted problems within these directions, of which only the rounding of QR itself may cut any."""
        design, targets = small.factor.tensor_split([self.factor.shape[2]], 2)
        design = design.where(self._is_whole(), design @ self.inverse.mT @ self.factor)
        return small._replace(
            factor=torch.cat([design, targets], 2),
            floors=small.floors * LOWERED_FLOOR,
            cutoffs=small.cutoffs.clamp(max=DOUBLE_CUTOFF),
            max_ranks=self.rank,
        )

    def project(self, coef: Tensor) -> Tensor:
        """From the answers (b, K, D) of the confined problems to those of the problems themselves."""
        return coef.where(self._is_whole(), coef @ self.factor.mT @ self.inverse)

    def _is_whole(self) -> Tensor:
        return (self.rank == self.factor.shape[2])[:, None, None]
