"""What each column of a triangle was rounded against, from which the rank rule follows. See `docs/accuracy.md`."""

import torch
from torch import Tensor

from . import Problem, formulas
from .statistics import Elimination, column_norms
from .tolerances import DOUBLE_CUTOFF, fit_slack
from .triangle import Triangle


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
