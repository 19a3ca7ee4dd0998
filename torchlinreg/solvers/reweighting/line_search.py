"""Choose how much of a step to take, so that it lowers the objective.

It looks at the objective's slope along the step, and never at its value, of which one gross outlier leaves no digits.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .iterate import Iterate, between

# The share's binary logarithm lies in a range of this length from this on. Halving that so many times leaves 2%.
LOWEST_LOG, LOG_RANGE, HALVINGS = -122.0, 128.0, 12


def best_share(slope: Callable[[Tensor], Tensor], is_safe: Tensor) -> Tensor:
    """The shares (b,) to take of steps along which a convex objective has this `slope` at each share.

    It is 1 where `is_safe` says so, or where that surely lowers the objective and is at least half of the best share.
    Otherwise it is just short of the best.
    """
    whole = torch.ones_like(is_safe, dtype=torch.float64)
    if is_safe.all():
        return whole
    is_safe = is_safe | ((slope(whole / 2) + slope(whole) <= 0) & (slope(whole * 2) >= 0))
    if is_safe.all():
        return whole
    share = whole * 2**LOWEST_LOG
    for halving in range(1, HALVINGS + 1):
        further = share * 2 ** (LOG_RANGE / 2**halving)
        share = further.where(slope(further) < 0, share)
    return whole.where(is_safe, share)


def search(old: Iterate, new: Iterate, is_safe: Tensor) -> Iterate:
    """A plane on the line from `old` through `new`. Both are within the bounds."""
    penalty, coef, ahead = old.penalty(), old.predictor.coef.mT, new.predictor.coef.mT
    ridges, lassos = (penalty.by_feature(strength, coef) for strength in (penalty.ridge, penalty.lasso))

    def slope(share: Tensor) -> Tensor:
        share = share[:, None, None]
        slopes = coef.lerp(ahead, share)
        of_penalty = (ridges * slopes + lassos * slopes.sign()) * (ahead - coef)
        total = of_penalty.where((share <= 1) | (penalty.clamp(slopes) == slopes), math.inf).sum((1, 2))
        for run, after in zip(old.by_run(), new.by_run(), strict=True):
            move, weights = after.scores - run.scores, run.problem.weights
            steps, curvatures = run.loss.step(run.scores.addcmul(move, share), run.problem.y)
            falls = steps.mul_(curvatures).mul_(move)
            total -= (falls if weights is None else run.of_used(falls.mul_(weights), 0.0)).sum((1, 2))
        return total

    share = best_share(slope, is_safe)
    return new if (share == 1).all() else new.within_bounds(between(old.predictor, new.predictor, share))
