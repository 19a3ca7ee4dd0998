"""`fit_huber` and its model."""

import math

import torch
from torch import Tensor

from ..derivatives import refuse
from ..inputs import origins
from ..inputs.alignment import align
from ..inputs.arguments import to_strength
from ..inputs.axes import Axes
from ..inputs.containers import ArrayLike, to_tensor
from ..inputs.penalties import Bounds
from ..problem import Problem
from ..problem.loss import Huber
from ..problem.solution import Solution
from ..runtime.host import needs_float64
from ..runtime.transforms import never_compiled
from ..solvers.reweighting import Outcome, deltas
from .arguments import to_penalised_problem, widened
from .derivative import detached
from .minimum import Minimum, Planes, apart
from .model import IteratedModel

REASONS = {
    Outcome.RUNNING: "Newton's method did not converge{where}, because delta is as small as the rounding of y, or the "
    "columns are nearly collinear; pass a larger delta, or a ridge"
}


class HuberModel(IteratedModel):
    """A regression that outliers in y do not pull far. `torchlinreg.fit_huber` returns it.

    Attributes:
        delta: like `intercept`, the residual beyond which the loss is linear.
    """

    _TENSORS = (*IteratedModel._TENSORS, "delta")

    def __init__(self, solution: Solution, many_targets: bool, axes: Axes, converged: Tensor, delta: Tensor) -> None:
        super().__init__(solution, many_targets, axes, converged)
        self.delta = self._like_y(delta.view(converged.shape).to(self.coef.dtype))


@needs_float64
@never_compiled
def fit_huber(
    X: ArrayLike,
    y: ArrayLike,
    delta: ArrayLike = None,
    *,
    intercept: bool = True,
    weights: ArrayLike = None,
    ridge: ArrayLike = 0.0,
    lasso: ArrayLike = 0.0,
    penalty_weights: ArrayLike = None,
    bounds: Bounds = None,
    nan_policy: str = "raise",
) -> HuberModel:
    """Fit one robust regression, or a batch of them, by Newton's method.

    Each problem minimises `sum(weights * huber(residuals))` plus the penalty of `fit`. As in `torch.nn.HuberLoss`,
    `huber(r)` is `r² / 2` up to `|r| = delta`, and `delta * (|r| - delta / 2)` beyond.

    Args:
        X, y, intercept, weights, ridge, lasso, penalty_weights, bounds, nan_policy: as in `fit`.
        delta: a number, (B,) or (B, K), above 0. By default each problem has its own, as in statsmodels' `RLM`:
            1.345 times the noise, which is `median(abs(residuals)) / 0.6745` at the answer. Weights count as repeats
            of their rows. Only a fit with a given `delta` can be differentiated.

    Raises:
        ConvergenceError: if `delta` is too small to be told from the rounding of `y`.

    Example:
        >>> import torchlinreg as tlr
        >>> model = tlr.fit_huber([[0], [1], [2], [3], [4], [5]], [1, 3, 500, 7, 9, 11], delta=0.01)
        >>> model.coef.round(decimals=2), model.intercept.round(decimals=2)
        (tensor([2.], dtype=torch.float64), tensor(1., dtype=torch.float64))
    """
    (X, y, weights), axes, _ = align(X=X, y=y, weights=weights)
    terms = ridge, lasso, penalty_weights, bounds
    problem, many_targets = to_penalised_problem(X, y, weights, axes, intercept, nan_policy, *terms)
    if delta is None:
        refuse(problem, "fit_huber without a delta")
    else:
        problem, delta = _to_delta(delta, problem, many_targets, axes)
    problem, origin = origins.subtract(problem)
    data, loss = detached(problem, Huber(delta))
    start, own = Planes.of_regression(data, nan_policy), loss if problem.targets == 1 else loss.target_by_target()
    result, found = deltas.fit(apart(data), own.parameter, start.to_start())
    minimum = Minimum.of(problem, Huber(delta), start, result)
    model = HuberModel(origin.restore(minimum.solution()), many_targets, axes, minimum.converged, found)
    minimum.check(model, REASONS, many_targets)
    return model


def _to_delta(value: ArrayLike, problem: Problem, many_targets: bool, axes: Axes) -> tuple[Problem, Tensor]:
    """The problem, whose batch delta may widen, and delta as (B, 1, 1 or K)."""
    given = to_tensor("delta", value).detach()
    if len(bad := given[~((given > 0) & (given < math.inf))]):
        raise ValueError(f"delta must be finite and above 0, or None for each problem's own; got {bad[0].item()}")
    delta = to_strength("delta", value, problem.batch, problem.targets if many_targets else None, problem.device, axes)
    if not isinstance(delta, Tensor):
        delta = torch.full([1] * problem.y.ndim, delta, dtype=torch.float64, device=problem.device)
    return widened(problem, delta=delta), delta
