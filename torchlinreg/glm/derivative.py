"""The derivatives of a minimum, under any loss.

A Newton step from the minimum stays there, and to first order it does not matter where the step starts. So the minimum
has the derivatives of that one step with its start held fixed. The step is a weighted regression, which
`derivatives` can differentiate.
"""

from dataclasses import replace

import torch

from ..model import prediction
from ..problem import Omit, Problem
from ..problem.loss import Loss
from ..problem.solution import Predictor


def newton_regression(problem: Problem, loss: Loss, predictor: Predictor) -> Problem:
    """Newton's step from `predictor`, in operations that autograd follows.

    Each target is a problem of its own, on a new last batch dimension. The targets and the weights are float64, and a
    row that is absent or has no score has the weight 0.
    """
    design = replace(problem.with_targets(problem.y[..., :0]), weights=None, omit=Omit.NOWHERE, dtype=torch.float64)
    scores, y = prediction.evaluate(design, predictor), problem.y.double()
    usable = scores.isfinite() & y.isfinite()
    scores = scores.where(usable, 0.0)
    steps, weights = loss.step(scores, loss.encode(y.where(usable, 0.0)))
    weights = (weights if problem.weights is None else weights * problem.weights).where(usable, 0.0)
    regression = replace(problem, y=scores + steps, omit=Omit.NOWHERE, compensated=False).target_by_target()
    return replace(regression, weights=weights.mT.unsqueeze(-1))
