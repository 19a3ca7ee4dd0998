"""The result of fitting a classifier."""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..inputs.axes import Axes
from ..inputs.containers import ArrayLike
from ..model import LinearModel
from ..problem.solution import Solution
from ..runtime.transforms import is_traced, needs_derivative, never_compiled, refuse_tracing
from .losses import mean_loss


class LinearClassifier(LinearModel):
    """Hyperplanes that separate two classes. `torchlinreg.fit_perceptron` returns it.

    Attributes:
        classes: (B, 2), the negative and the positive label, as `y` had them.
        converged: like `intercept`. For a perceptron it means that no training row is misclassified.
    """

    _TENSORS = (*LinearModel._TENSORS, "classes", "converged")
    _Y_IS_A_QUANTITY = False

    def __init__(
        self, solution: Solution, many_targets: bool, axes: Axes,
        label_dtype: torch.dtype, negative: int, converged: Tensor | None = None,
    ) -> None:  # fmt: skip
        super().__init__(solution, many_targets, axes)
        classes = torch.tensor([negative, 1], dtype=label_dtype, device=self.coef.device)
        self.classes = classes.repeat(*self.batch_shape, 1) if self.batch_shape else classes
        shape = self.intercept.shape
        self.converged = classes.new_ones(shape, dtype=torch.bool) if converged is None else converged.reshape(shape)

    def decision_function(self, X: ArrayLike) -> Tensor:
        """`X @ coef + intercept`, as (B, N) or (B, N, K). It is positive for the positive label."""
        return super().predict(X)

    def predict(self, X: ArrayLike) -> Tensor:
        """The labels, as (B, N) or (B, N, K), in the dtype that `y` had."""
        scores, classes = self.decision_function(X).detach(), self.classes
        visible = scores.is_cpu and not is_traced()  # then it costs nothing to wait and look at a number
        if not visible and not classes.is_floating_point():
            refuse_tracing(f"predict with labels of {classes.dtype}, unlike decision_function,", scores)
        missing = None if visible and not math.isnan(scores.sum()) else scores.isnan()
        if missing is not None and not classes.is_floating_point() and missing.any():
            raise ValueError(
                f"X or the model holds NaN, for which labels of {classes.dtype} have no value; "
                "use decision_function, or fit on floating-point labels to get NaN predictions"
            )
        labels = (scores.gt_(0.0) if visible else scores > 0).type(classes.dtype)
        if self._has_minus_one() if visible else classes.is_signed():
            negative = classes[..., :1, None] if self._many_targets else classes[..., :1]
            labels = labels.mul_(1 - negative).add_(negative)
        return labels.masked_fill(missing, math.nan) if missing is not None and classes.is_floating_point() else labels

    def error(self, X: ArrayLike, y: ArrayLike, *, weights: ArrayLike = None, nan_policy: str = "raise") -> Tensor:
        """The weighted share of the rows that are misclassified, shaped like `intercept`."""
        return self._mean(X, y, weights, nan_policy, entropy=False)

    def residuals(self, *data: Any, **options: Any) -> NoReturn:
        """Not for a classifier, like `mse` and `r2`."""
        raise TypeError("a classifier has no residuals, mse or r2; use error(X, y), or decision_function(X)")

    mse = r2 = residuals

    def _has_minus_one(self) -> bool:
        classes = self.classes
        return classes.tolist()[0] < 0 if classes.ndim == 1 else classes.is_signed() and bool((classes < 0).any())

    @never_compiled
    def _mean(self, X: ArrayLike, y: ArrayLike, weights: ArrayLike, nan_policy: str, entropy: bool) -> Tensor:
        problem = self._problem(*self._data(X, y, weights), nan_policy)
        return self._like_y(mean_loss(*self._line_up(problem), nan_policy, entropy))


class LogisticModel(LinearClassifier):
    """A classifier whose `decision_function` is the log-odds. `torchlinreg.fit_logistic` returns it.

    `converged` is False only in the model of a `ConvergenceError`, for the problems that caused it.
    """

    def predict_proba(self, X: ArrayLike) -> Tensor:
        """The chance of the positive label, as (B, N) or (B, N, K)."""
        scores = self.decision_function(X)
        if not is_traced() and not needs_derivative(scores):
            return scores.sigmoid_()
        missing = scores.isnan()  # which passes zero gradient back
        return scores.masked_fill(missing, 0.0).sigmoid().masked_fill(missing, math.nan)

    def cross_entropy(
        self, X: ArrayLike, y: ArrayLike, *, weights: ArrayLike = None, nan_policy: str = "raise"
    ) -> Tensor:
        """The weighted mean of -log(the chance of the true label), shaped like `intercept`."""
        return self._mean(X, y, weights, nan_policy, entropy=True)
