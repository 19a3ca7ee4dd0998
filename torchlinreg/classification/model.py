"""The result of fitting a classifier."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..faults import raise_first_fault
from ..inputs import ArrayLike, Names
from ..model import LinearModel
from ..solution import Solution
from .labels import negative_label, row_weights


class LinearClassifier(LinearModel):
    """Planes that separate two classes. `torchlinreg.fit_perceptron` returns it.

    Attributes:
        classes: (B, 2), the negative and the positive label, as `y` had them.
        converged: like `intercept`. For a perceptron it means that no training row is misclassified.
    """

    _TENSORS = (*LinearModel._TENSORS, "classes", "converged")

    def __init__(
        self, solution: Solution, many_targets: bool, feature_names: Names | None, classes: Tensor, converged: Tensor
    ) -> None:
        super().__init__(solution, many_targets, feature_names)
        self.classes = classes.repeat(*self.batch_shape, 1)
        self.converged = converged.reshape(self.intercept.shape)

    def decision_function(self, X: ArrayLike) -> Tensor:
        """`X @ coef + intercept`, as (B, N) or (B, N, K). It is positive for the positive label."""
        return super().predict(X)

    def predict(self, X: ArrayLike) -> Tensor:
        """The labels, as (B, N) or (B, N, K), in the dtype that `y` had."""
        scores = self.decision_function(X)
        negative, positive = (c.reshape(*c.shape, *[1] * (1 + self._many_targets)) for c in self.classes.unbind(-1))
        labels = torch.where(scores > 0, positive, negative)
        if labels.is_floating_point():
            return labels.masked_fill_(scores.isnan(), math.nan)
        if scores.isnan().any():
            raise ValueError(
                f"X or the model holds NaN, for which labels of {labels.dtype} have no value; "
                "use decision_function, or fit on floating-point labels to get NaN predictions"
            )
        return labels

    def error(self, X: ArrayLike, y: ArrayLike, *, weights: ArrayLike = None, nan_policy: str = "raise") -> Tensor:
        """The weighted share of the rows that are misclassified, shaped like `intercept`."""
        return self._mean(lambda scores, positive: (scores > 0) != positive, X, y, weights, nan_policy)

    def residuals(self, *data: Any, **options: Any) -> NoReturn:
        """Not for a classifier, like `mse` and `r2`."""
        raise TypeError("a classifier has no residuals, mse or r2; use error(X, y), or decision_function(X)")

    mse = r2 = residuals

    def _mean(
        self, loss: Callable[[Tensor, Tensor], Tensor], X: ArrayLike, y: ArrayLike, weights: ArrayLike, nan_policy: str
    ) -> Tensor:
        problem, _ = self._data(X, y, weights, nan_policy)
        apart, shape = problem.target_by_target(), (*problem.batch, problem.targets, problem.rows)
        negative_label(apart)
        scores = self.decision_function(X)
        scores, labels = scores.mT if self._many_targets else scores.unsqueeze(-2), problem.y.mT
        shares, finite = row_weights(apart).reshape(shape), scores.isfinite() & labels.isfinite()
        # Where the result is NaN, its gradient is zero.
        losses = loss(scores.where(finite, 0.0).double(), labels > 0)
        total = shares.sum(-1)
        spoilt = (~finite & (shares != 0)).any(-1) | ~(total > 0)
        if spoilt.any():
            raise_first_fault(problem, spoilt, nan_policy, certain=False)
        mean = (shares * losses).sum(-1) / total.masked_fill(spoilt, 1.0)
        return self._like_y(mean.masked_fill(spoilt, math.nan).to(problem.dtype))


class LogisticModel(LinearClassifier):
    """A classifier whose `decision_function` is the log-odds. `torchlinreg.fit_logistic` returns it.

    `converged` is False only in the model of a `ConvergenceError`, for the problems that caused it.
    """

    def predict_proba(self, X: ArrayLike) -> Tensor:
        """The chance of the positive label, as (B, N) or (B, N, K)."""
        scores = self.decision_function(X)
        missing = scores.isnan()
        return scores.masked_fill(missing, 0.0).sigmoid().masked_fill(missing, math.nan)

    def cross_entropy(
        self, X: ArrayLike, y: ArrayLike, *, weights: ArrayLike = None, nan_policy: str = "raise"
    ) -> Tensor:
        """The weighted mean of -log(the chance of the true label), shaped like `intercept`."""
        return self._mean(
            lambda scores, positive: -logsigmoid(scores.where(positive, -scores)), X, y, weights, nan_policy
        )
