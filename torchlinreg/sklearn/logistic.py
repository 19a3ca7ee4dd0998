"""The classifier, on top of `fit_logistic` and `fit_multinomial`."""

import math
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_array, check_X_y
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, assert_all_finite, check_is_fitted, validate_data

from ..classification import LogisticModel, MultinomialModel, fit_logistic, fit_multinomial
from ..inputs.alignment import align
from ..inputs.arguments import to_problem
from ..inputs.axes import Axes
from ..inputs.containers import ArrayLike, to_tensor
from ..model import ConvergenceError
from ..runtime.transforms import refuse_tracing
from .base import _FLOATS, FLAG, JOBS, TOL, Device, Rule, _as_stored, _numbers, check_parameters, one_of

# The share of the lasso that each value of scikit-learn's older parameter `penalty` stands for.
_L1_RATIOS = {"l1": 1.0, "l2": 0.0, None: 0.0}


class LogisticRegression(ClassifierMixin, BaseEstimator):
    """Minimises `C * sum(sample_weight * cross_entropy) + (1 - l1_ratio) / 2 * sum(coef_²) + l1_ratio * sum(|coef_|)`.

    The answer is the minimum, whatever `solver`, `tol`, `max_iter`, `warm_start` and `random_state` say. An `l1_ratio`
    above 0 needs two classes. With `C=np.inf`, separable classes raise `torchlinreg.ConvergenceError`.

    Attributes:
        classes_: (C,), sorted.
        coef_, intercept_: (C, D) and (C,), or for two classes (1, D) and (1,).
        model_: the `torchlinreg.MultinomialModel` or `LogisticModel`, whose labels are positions in `classes_`.

    Example:
        >>> from torchlinreg.sklearn import LogisticRegression
        >>> LogisticRegression().fit([[0], [1], [4], [5]], ["low", "low", "high", "high"]).predict([[6]]).tolist()
        ['high']
    """

    _RULES = {
        "penalty": one_of("deprecated", "l1", "l2", "elasticnet", None),
        "C": Rule(lambda C: isinstance(C, float | Real) and float(C) > 0, "pass a number above 0"),
        "l1_ratio": Rule(lambda r: r is None or (isinstance(r, float | Real) and 0 <= float(r) <= 1), "pass 0 to 1"),
        "class_weight": Rule(
            lambda weights: weights is None or isinstance(weights, dict) or str(weights) == "balanced",
            'pass None, "balanced", or a dict of a weight for each class',
        ),
        "solver": one_of("lbfgs", "newton-cg", "newton-cholesky", "sag", "saga", reason="the intercept has no penalty"),
        "max_iter": Rule(lambda n: isinstance(n, Integral) and int(n) >= 0, "pass a whole number of at least 0"),
        "dual": FLAG,
        "tol": TOL,
        "warm_start": FLAG,
        "n_jobs": JOBS,
    }

    def __init__(
        self, penalty: str | None = "deprecated", *, C: float = 1.0, l1_ratio: float | None = 0.0, dual: bool = False,
        tol: float = 1e-4, fit_intercept: bool = True, intercept_scaling: float = 1, class_weight: Any = None,
        random_state: Any = None, solver: str = "lbfgs", max_iter: int = 100, verbose: int = 0,
        warm_start: bool = False, n_jobs: int | None = None, device: Device = None,
    ) -> None:  # fmt: skip
        self.penalty, self.C, self.l1_ratio, self.dual, self.tol = penalty, C, l1_ratio, dual, tol
        self.fit_intercept, self.intercept_scaling, self.class_weight = fit_intercept, intercept_scaling, class_weight
        self.random_state, self.solver, self.max_iter, self.verbose = random_state, solver, max_iter, verbose
        self.warm_start, self.n_jobs, self.device = warm_start, n_jobs, device

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None) -> Self:
        refuse_tracing(type(self).__name__, X, y, sample_weight)
        check_parameters(self)
        (X, y, weights), axes, _ = align(X=X, y=y, sample_weight=sample_weight)
        validate_data(self, X, y, skip_check_array=True)
        design, y = check_X_y(_numbers("X", X), y, dtype=_FLOATS, estimator=self)
        check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        weights = self._row_weights(_numbers("sample_weight", weights), design, classes, y, codes)
        if len(used := np.unique(codes if weights is None else codes[weights > 0])) < 2:
            found = f"only one class, {classes[used].tolist()[0]!r}" if len(used) else "no class"
            raise ValueError(f"the rows whose weight is not zero hold {found}; pass rows of at least two classes")
        X = _as_stored(X, design)
        if self.device is not None:
            X = to_tensor("X", X, to_problem(design, codes, device=self.device)[0].device)
        try:
            self.model_ = self._fit(X, codes, weights, len(classes)).cpu()
        except ConvergenceError as error:
            message = "the classes are separable, or nearly, so the coefficients grow without limit; pass a smaller C"
            raise ConvergenceError(message, error.model) from None
        self.model_._axes = Axes(feature=axes.feature)
        self.classes_, self.n_iter_ = classes, np.ones(1, np.int32)
        self.coef_, self.intercept_ = (array.copy() for array in self._planes())
        return self

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """`X @ coef_.T + intercept_`, as (N, C), or (N,) for two classes."""
        refuse_tracing(type(self).__name__, X)
        check_is_fitted(self)
        array = check_array(_numbers("X", X), dtype=_FLOATS, ensure_all_finite=False, estimator=self)
        validate_data(self, X, skip_check_array=True, reset=False)
        if hasattr(self, "model_") and all(map(np.array_equal, (self.coef_, self.intercept_), self._planes())):
            scores = self.model_.decision_function(_as_stored(X, array)).numpy()
        else:  # the caller has set them
            scores = array @ self.coef_.T + self.intercept_
        if not np.isfinite(scores).all():
            assert_all_finite(array, input_name="X")
        return scores.reshape(-1) if len(self.coef_) == 1 else scores

    def predict(self, X: ArrayLike) -> np.ndarray:
        positions = self._logits(X).argmax(1).numpy()
        return self.classes_[positions]

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """(N, C), in the order of `classes_`."""
        return self._logits(X).softmax(1).numpy()

    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        return self._logits(X).log_softmax(1).numpy()

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None) -> float:
        """The weighted share of the rows that are classified rightly."""
        _, y, sample_weight = align(X=X, y=y, sample_weight=sample_weight).values
        return super().score(X, y, _numbers("sample_weight", sample_weight))

    def _logits(self, X: ArrayLike) -> torch.Tensor:
        scores = self.decision_function(X)
        return torch.from_numpy(scores if scores.ndim == 2 else np.stack([np.zeros_like(scores), scores], 1))

    def _planes(self) -> tuple[np.ndarray, np.ndarray]:
        return np.atleast_2d(self.model_.coef.numpy().T), np.atleast_1d(self.model_.intercept.numpy())

    def _row_weights(
        self, weights: ArrayLike, design: np.ndarray, classes: np.ndarray, y: np.ndarray, codes: np.ndarray
    ) -> np.ndarray | None:
        if weights is None and self.class_weight is None:
            return None
        weights = _check_sample_weight(weights, design, dtype=np.float64, ensure_non_negative=True)
        if self.class_weight != "balanced":
            return weights * compute_class_weight(self.class_weight, classes=classes, y=y)[codes]
        totals = np.bincount(codes, weights)
        return weights * (totals.mean() / np.where(totals > 0, totals, math.inf))[codes]

    def _fit(
        self, X: ArrayLike, codes: np.ndarray, weights: ArrayLike, classes: int
    ) -> LogisticModel | MultinomialModel:
        strength = 0.0 if self.penalty is None else 1 / float(self.C)
        share = _L1_RATIOS.get(self.penalty, float(self.l1_ratio or 0.0))
        options: dict[str, Any] = dict(intercept=self.fit_intercept, weights=weights, ridge=strength * (1 - share))
        if classes == 2:
            return fit_logistic(X, codes, lasso=strength * share, **options)
        if strength * share:
            raise ValueError(
                f"l1_ratio={share} is not supported with {classes} classes; pass l1_ratio=0, "
                "or fit each class against the rest with OneVsRestClassifier"
            )
        return fit_multinomial(X, codes, classes=range(classes), progress=bool(self.verbose), **options)
