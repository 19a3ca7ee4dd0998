"""The working targets and weights of a Newton step."""

import math

from torch import Tensor

from ...problem.loss import Loss


def reweight(
    loss: Loss, scores: Tensor, previous: Tensor | None, y: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    targets, curvatures = loss.quadratic(scores, y)
    moves = scores.abs() if previous is None else (scores - previous).abs_()
    if weights is not None:  # an absent row's score may be anything, and on a CPU arithmetic is quicker than a mask
        curvatures.mul_(weights)
        moves.mul_(weights.sign()).nan_to_num_(0.0, math.inf)
    return targets, curvatures.nan_to_num_(0.0, math.inf), moves.amax((1, 2))
