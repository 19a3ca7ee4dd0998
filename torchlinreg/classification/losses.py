"""A classifier's error or cross-entropy. Where it is NaN, its gradient is zero."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..kernels.portable import scores
from ..model import prediction, scoring
from ..problem import Problem, edits
from ..problem.solution import Predictor
from .labels import negative_label

# On the CPU each loss is given room for this many more numbers, so that a run of rows stays in the cache.
CACHE_ROOM = 28


def mean_loss(
    problem: Problem, predictor: Predictor, intercept: Tensor | None, nan_policy: str, entropy: bool
) -> Tensor:
    """(B, K). See `prediction.evaluate` for `intercept`."""
    recorded = intercept is None and prediction.is_recorded(problem, predictor)
    if problem.batch:  # or an edit would have the whole batch checked again for each run
        predictor, intercept = edits.checked(predictor, intercept), None
    negatives: set[float] = set()

    def losses_of(run: Problem, _: slice) -> Tensor:
        design = replace(run, y=run.y[..., :0], targets=0, dtype=torch.float64)
        decisions = prediction.evaluate(design, predictor, intercept)
        y = run.y.double() if run.index is None else run.take(run.y)
        # On the CPU it costs nothing to wait and see whether anything has to be masked.
        negatives.add(negative := _only_negative_label(y) if y.is_cpu and not recorded else math.nan)
        if math.isfinite(negative) and math.isfinite(decisions.sum()):
            return _losses(decisions, y.clamp(min=0.0) if negative < 0 else y, entropy)
        finite = decisions.isfinite() & y.isfinite()
        return _losses(decisions.where(finite, 0.0), (y > 0).double(), entropy).where(finite, math.nan)

    more_numbers = 0 if problem.on_gpu else CACHE_ROOM * problem.targets
    found = scores.summed(problem, losses_of, False, recorded, more_numbers=more_numbers)
    if not (negatives <= {0, 1} or negatives <= {-1, 1}):
        negative_label(problem.target_by_target())  # it raises if the rows that are used have other labels
    scoring.explain(problem, found, nan_policy)
    return found.to(problem.dtype)


def _only_negative_label(y: Tensor) -> float:
    """The least label if all others are 1, and else NaN."""
    least = y.amin().item() if y.numel() else math.nan
    return least if least in (-1, 0, 1) and (y - least).mul_(y - 1).abs_().sum() == 0 else math.nan


def _losses(decisions: Tensor, positive: Tensor, entropy: bool) -> Tensor:
    """`positive` is 0 or 1. It may overwrite the decisions."""
    if entropy:
        return -logsigmoid(decisions * (2 * positive - 1))
    return decisions.detach().gt_(0.0).sub_(positive).abs_()
