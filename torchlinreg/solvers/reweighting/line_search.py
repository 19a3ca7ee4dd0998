"""Shorten a step until it lowers the objective.

It looks at the objective's slope along the step, and never at its value, of which one gross outlier leaves no digits.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...problem.solution import Predictor
from .iterate import Iterate

# The share of a step is found by halving this range of its binary logarithm so many times, which leaves 2%.
LOG_RANGE, HALVINGS = 128.0, 12


def best_share(slope: Callable[[Tensor], Tensor], is_safe: Tensor) -> Tensor:
    """The shares (b,) to take of steps along which a convex objective has this `slope` at each share.

    It is 1 where that is sure to lower the objective, or `is_safe` says so, and else just short of the minimum.
    """
    whole = torch.ones_like(is_safe, dtype=torch.float64)
    if is_safe.all() or (is_safe := is_safe | (slope(whole / 2) + slope(whole) <= 0)).all():
        return whole
    share = whole * 2**-LOG_RANGE
    for halving in range(1, HALVINGS + 1):
        further = share * 2 ** (LOG_RANGE / 2**halving)
        share = further.where(slope(further) <= 0, share)
    return whole.where(is_safe, share)


def search(old: Iterate, new: Iterate, is_safe: Tensor) -> tuple[Iterate, Tensor]:
    """A plane on the way from `old` to `new`, and its share (b,) of that way."""
    (coef, centre, level), ahead = old.predictor, new.predictor
    ridges, turn = old.problem.ridges(), ahead.coef - coef

    def slope(share: Tensor) -> Tensor:
        share = share[:, None, None]
        total = (coef.lerp(ahead.coef, share) * ridges[:, None, None] * turn).sum((1, 2))
        for run, after in zip(old.by_run(), new.by_run(), strict=True):
            move, weights = after.scores - run.scores, run.problem.weights
            steps, curvatures = run.loss.step(run.scores.addcmul(move, share), run.problem.y)
            falls = steps.mul_(curvatures).mul_(move)
            total -= (falls if weights is None else run.of_used(falls.mul_(weights), 0.0)).sum((1, 2))
        return total

    share = best_share(slope, is_safe)
    if (share == 1).all():
        return new, share
    level = level + pad(((ahead.centre - centre) * coef).sum(2, keepdim=True), (1, 0))  # at the new centre
    kept = share[:, None, None]
    return new.at(Predictor(coef.lerp(ahead.coef, kept), ahead.centre, level.lerp(ahead.level, kept))), share
