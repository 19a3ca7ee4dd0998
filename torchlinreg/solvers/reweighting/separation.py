"""Find the problems that have no minimum, because the plane can move for ever in a way that lowers the loss."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...problem import Problem
from .. import runs
from .iterate import Iterate, largest

# Past this margin a row's gradient is below 1e-10, and is soon lost in the rounding of the others'.
SURE_MARGIN = 23.0
# A score this far on one side of 0 is not there by rounding.
CLEAR_MARGIN = 1e-4


def is_beyond_doubt(iterate: Iterate) -> Tensor | bool:
    """(b,): whether a short step from here proves that there is a minimum."""
    penalty = iterate.problem.penalty
    if penalty.has_ridge and not penalty.tensors:
        return True
    return (iterate.problem.ridges() > 0) | (iterate.largest_margin() <= SURE_MARGIN)


def has_one_side(iterate: Iterate) -> Tensor:
    """(b,): whether the intercept alone can lower every row's loss for ever."""
    extremes = (
        torch.stack([run.of_used(sign * run.loss.sides(run.problem.y), -1.0).amax((1, 2)) for sign in (1, -1)])
        for run in iterate.by_run()
    )
    return (largest(extremes) < 0).any(0) & iterate.problem.intercept


def is_separable(iterate: Iterate, rank: Tensor, thoroughly: Tensor) -> Tensor:
    """(b,): whether the plane separates all rows or, tested `thoroughly` only, is free to move away from some.

    It is free if there is no ridge, and the rows of which it is not yet sure have a lower rank than all rows.
    """
    unpenalised = iterate.problem.ridges() == 0
    if not unpenalised.any():
        return unpenalised
    wrong = (run.of_used(-run.scores * run.loss.sides(run.problem.y), -math.inf) for run in iterate.by_run())
    separable = unpenalised & (largest(values.amax((1, 2)) for values in wrong) < -CLEAR_MARGIN)
    doubtful = (unpenalised & thoroughly & ~separable & (iterate.largest_margin() > SURE_MARGIN)).nonzero()[:, 0]
    if len(doubtful):
        some = iterate.select(doubtful)

        def unsure_rows() -> Iterator[Problem]:
            for run in some.by_run():
                unsure, weights = run.margins() <= SURE_MARGIN, run.problem.weights
                yield replace(run.problem, weights=unsure if weights is None else weights * unsure)

        separable[doubtful] = runs.fit(some.problem, unsure_rows, "auto").rank[:, 0] < rank[doubtful]
    return separable
