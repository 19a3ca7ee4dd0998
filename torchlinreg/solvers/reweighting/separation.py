"""Find the problems that have no minimum, because the plane can move for ever in a way that lowers the loss."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ...problem import Problem
from ...problem.loss import Huber, Poisson
from ...problem.penalty import NO_PENALTY, Penalty
from .iterate import Iterate, largest, regress

# Past this margin a row's gradient is below 1e-10, and is soon lost in the rounding of the others'.
SURE_MARGIN = 23.0
# A score this far on one side of 0 is not there by rounding.
CLEAR_MARGIN = 1e-4


def is_beyond_doubt(iterate: Iterate) -> Tensor | bool:
    """(b,): whether a short step from here proves that there is a minimum."""
    penalty = iterate.problem.penalty
    if isinstance(iterate.loss, Huber) or (penalty.has_ridge and not penalty.tensors):
        return True
    loss, scores = iterate.loss, iterate.scores
    if isinstance(loss, Poisson) and scores is not None and not iterate.problem.on_gpu:  # a quicker look comes first
        lowest = loss.with_offset(scores).amin(1, keepdim=True)
        if (loss.log_typical - lowest <= SURE_MARGIN).all():
            return True
    unsure = iterate.largest_margin() <= SURE_MARGIN
    return unsure | _is_held(iterate).all((1, 2)) if penalty.tensors else unsure


def has_one_side(iterate: Iterate) -> Tensor:
    """(b,): whether the intercept alone can lower every row's loss for ever."""
    extremes = (
        torch.stack([run.of_used(sign * run.loss.sides(run.problem.y), -1.0).amax((1, 2)) for sign in (1, -1)])
        for run in iterate.by_run()
    )
    return (largest(extremes) < 0).any(0) & iterate.problem.intercept


def is_separable(iterate: Iterate, rank: Tensor, thoroughly: Tensor) -> Tensor:
    """(b,): whether the plane separates all rows or, tested `thoroughly` only, is free to move away from some.

    It is free if the rows of which it is not yet sure have a lower rank than all rows, in the columns that nothing
    holds back.
    """
    held = _is_held(iterate)
    if (all_held := held.all((1, 2))).all():
        return ~all_held
    wrong = (run.of_used(-run.scores * run.loss.sides(run.problem.y), -math.inf) for run in iterate.by_run())
    separable = ~held.any((1, 2)) & (largest(values.amax((1, 2)) for values in wrong) < -CLEAR_MARGIN)
    doubtful = (~all_held & thoroughly & ~separable & (iterate.largest_margin() > SURE_MARGIN)).nonzero()[:, 0]
    if len(doubtful):
        some, is_plain = iterate.select(doubtful), iterate.problem.penalty.is_plain
        # A ridge on the other columns keeps them out of the rank rule.
        penalty = NO_PENALTY if is_plain else Penalty(1.0, weights=held[doubtful].double())

        def rank_below(margin: float) -> Tensor:
            def rows() -> Iterator[Problem]:
                for run in some.by_run():
                    chosen, weights = run.margins() <= margin, run.problem.weights
                    yield replace(run.problem, weights=chosen if weights is None else weights * chosen, penalty=penalty)

            return regress(replace(some.problem, penalty=penalty), rows, "auto").rank[:, 0]

        separable[doubtful] = rank_below(SURE_MARGIN) < (rank[doubtful] if is_plain else rank_below(math.inf))
    return separable


def _is_held(iterate: Iterate) -> Tensor:
    """(b, D, 1): whether a penalty or a bound keeps a slope from going on in its direction for ever."""
    penalty, coef = iterate.penalty(), iterate.predictor.coef.mT
    held = (penalty.by_feature(penalty.ridge, coef) + penalty.by_feature(penalty.lasso, coef) > 0).expand_as(coef)
    for side, bound in (-1, penalty.lower), (1, penalty.upper):
        if bound is not None:
            held = held | (coef == bound) | ((side * coef >= 0) & bound.isfinite())
    return held
