"""What the estimators share: checking parameters and data as scikit-learn does, fitting, and predicting."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array, check_X_y
from sklearn.utils.validation import _check_sample_weight, assert_all_finite, check_is_fitted, validate_data

from ..inputs import columns
from ..inputs.alignment import align
from ..inputs.axes import NO_AXES, Axes
from ..inputs.containers import ArrayLike, to_tensor
from ..inputs.tables import as_table, holds_containers, is_pandas, numpy_block
from ..model import LinearModel
from ..regression import fit
from ..runtime.transforms import refuse_tracing

Device = torch.device | str | None


_FLOATS = (np.float64, np.float32)


class Rule(NamedTuple):
    """The values that a parameter may have, and what to say of any other."""

    accepts: Callable[[Any], bool]
    advice: str


def one_of(*allowed: Any, reason: str = "") -> Rule:
    advice = f"pass {' or '.join(map(repr, allowed))}"
    return Rule(lambda value: value in allowed, f"{reason}; {advice}" if reason else advice)


FLAG = Rule(lambda flag: isinstance(flag, bool | np.bool_), "pass True or False")
JOBS = Rule(lambda jobs: jobs is None or isinstance(jobs, Integral), "pass None or a whole number")
MAX_ITER = Rule(lambda n: n is None or (isinstance(n, Integral) and int(n) > 0), "pass None, or 1 or more")
TOL = Rule(lambda tol: isinstance(tol, float | Real) and float(tol) >= 0, "pass a number of at least 0")


def check_parameters(estimator: Any) -> None:
    for name, rule in estimator._RULES.items():
        if not rule.accepts(value := getattr(estimator, name)):
            raise ValueError(f"{name}={value!r} is not supported: {rule.advice}")
    if not isinstance(estimator.fit_intercept, bool | np.bool_):
        raise TypeError(f"fit_intercept must be True or False, got {estimator.fit_intercept!r}")


class Regressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    _RULES: ClassVar[dict[str, Rule]]

    def predict(self, X: ArrayLike) -> np.ndarray:
        """`X @ coef_.T + intercept_`, taken from the mean of the training data to keep its digits."""
        refuse_tracing(type(self).__name__, X)
        if not hasattr(self, "model_"):
            check_is_fitted(self)
        if (array := _floats(X, 2)) is None:
            array = check_array(_numbers("X", X), dtype=_FLOATS, ensure_all_finite=False, estimator=self)
        if array is not X or hasattr(self, "feature_names_in_") or X.shape[1] != getattr(self, "n_features_in_", 0):
            validate_data(self, X, skip_check_array=True, reset=False)
        model = getattr(self, "model_", None)
        if model and np.array_equal(self.coef_, self._coef(model)) and np.all(self.intercept_ == self._offset(model)):
            predictions = model.predict(_as_stored(X, array)).numpy().reshape(len(array), *self.coef_.shape[:-1])
        else:  # the caller has set them
            predictions = array @ self.coef_.T + self.intercept_
        if not np.isfinite(predictions).all():
            assert_all_finite(array, input_name="X")
        return predictions

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None) -> float:
        """The mean R² of the targets, which are matched by their names."""
        known = Axes(target=self.model_._axes.target) if hasattr(self, "model_") else NO_AXES
        _, y, sample_weight = align(known, X=X, y=y, sample_weight=sample_weight).values
        return super().score(X, _numbers("y", y), _numbers("sample_weight", sample_weight))

    def _checked(self, X: ArrayLike, y: ArrayLike, weights: ArrayLike) -> tuple[Any, Any, Any, Axes]:
        """The data as arrays, and the names of its features and targets."""
        refuse_tracing(type(self).__name__, X, y, weights)
        check_parameters(self)
        (X, y, weights), axes, _ = align(X=X, y=y, sample_weight=weights)
        validate_data(self, X, y, skip_check_array=True)
        design, targets = _floats(X, 2), _floats(y, 1, 2)
        if design is None or targets is None or len(design) != len(targets):
            # A scan of X for NaN would take as long as the fit, which shows them anyway.
            design, targets = check_X_y(
                _numbers("X", X), _numbers("y", y), dtype=_FLOATS, ensure_all_finite=False, multi_output=True,
                y_numeric=True, estimator=self,
            )  # fmt: skip
        if weights is not None:
            weights = _numbers("sample_weight", weights)
            weights = _check_sample_weight(weights, design, dtype=np.float64, ensure_non_negative=True)
        return _as_stored(X, design), targets, weights, Axes(feature=axes.feature, target=axes.target)

    def _named(self, axes: Axes) -> Self:
        self.model_._axes = axes
        return self

    def _keep(self, model: LinearModel, X: ArrayLike, y: np.ndarray) -> Self:
        if not np.isfinite(model.intercept.numpy(force=True)).all():
            refuse_non_finite(X, y)
            raise ValueError("the fit is not finite; check that sample_weight is not all zero, and X and y not huge")
        dtype = torch.float32 if getattr(X, "dtype", None) == np.float32 else torch.float64
        self.model_ = model if model.coef.is_cpu and model.coef.dtype is dtype else model.to("cpu", dtype)
        self.coef_, self.intercept_ = self._coef(self.model_).copy(), self._offset(self.model_)
        return self

    def _coef(self, model: LinearModel) -> np.ndarray:
        """scikit-learn's ridges drop the axis of a single target."""
        return model.coef.numpy().T.reshape(-1) if model.intercept.numel() == 1 else model.coef.numpy().T

    def _offset(self, model: LinearModel) -> Any:
        return model.intercept.numpy().copy()[()] if self.fit_intercept else 0.0

    def _bounds(self) -> tuple[float, None] | None:
        return (0.0, None) if getattr(self, "positive", False) else None

    def _fit(self, X: ArrayLike, y: np.ndarray, weights: ArrayLike, ridge: ArrayLike = 0.0, **options: Any) -> Self:
        options |= dict(intercept=self.fit_intercept, weights=weights, nan_policy="propagate", device=self.device)
        options["bounds"] = self._bounds()
        if X.shape == y.shape:  # with a batch dimension on y, fit does not suspect a missing feature axis
            return self._keep(fit(X, y[None], ridge=ridge if np.ndim(ridge) == 0 else ridge[None], **options)[0], X, y)
        return self._keep(fit(X, y, ridge=ridge, **options), X, y)


def _floats(value: ArrayLike, *dimensions: int) -> np.ndarray | None:
    """What scikit-learn's checks, which take longer than a small fit, would pass as it is."""
    array = value.to_numpy() if is_pandas(value, "DataFrame", "Series") else value
    plain = type(array) is np.ndarray and array.dtype in _FLOATS and array.ndim in dimensions and array.size
    return array if plain else None


def _as_stored(X: ArrayLike, floats: np.ndarray) -> ArrayLike:
    """`X` itself, if its dtypes say more than its checked `floats`: that some integers are exact, or columns coarse."""
    if floats is X or floats.dtype != np.float64:
        return floats
    array = X if type(X) is np.ndarray else numpy_block(X)
    if array is not None:
        return array if array.dtype in (np.int64, np.uint64) else floats
    return X if any(columns.describe("X", X, to_tensor("X", floats))) else floats


def _numbers(name: str, value: ArrayLike) -> ArrayLike:
    """Read a table or a masked array as `fit` does. scikit-learn would take dates, categories and masked entries."""
    is_ours = np.ma.isMaskedArray(value) or holds_containers(value) or as_table(name, value) is not None
    return to_tensor(name, value).numpy() if is_ours else value


def refuse_non_finite(X: ArrayLike, y: np.ndarray) -> None:
    assert_all_finite(_numbers("X", X), input_name="X")
    assert_all_finite(y, input_name="y")


def to_penalties(name: str, value: ArrayLike) -> np.ndarray:
    penalties = to_tensor(name, value).double().numpy(force=True)
    if penalties.ndim > 1 or not penalties.size or not (np.isfinite(penalties) & (penalties >= 0)).all():
        raise ValueError(f"{name} must be a finite number of at least 0, or a list of them; got {value!r}")
    return penalties.reshape(-1)
