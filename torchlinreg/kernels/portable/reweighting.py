"""The working targets and weights of a Newton step."""

import math

from torch import Tensor

from ...problem.loss import Loss


def reweight(
    loss: Loss, scores: Tensor, previous: Tensor | None, y: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    steps, curvatures = loss.step(scores, y)
    changes = loss.changes(scores, scores.new_zeros(()) if previous is None else previous, y)
    if weights is not None:  # an absent row's score may be anything
        curvatures, changes = curvatures.mul_(weights), changes.where(weights != 0, 0.0)
    return steps.add_(scores), curvatures.nan_to_num_(0.0, math.inf), changes.nan_to_num_(0.0, math.inf).amax((1, 2))
