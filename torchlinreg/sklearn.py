"""scikit-learn estimators on top of `fit` and `ridge_cv`. NumPy goes in, and NumPy comes out.

They take scikit-learn's parameters, plus `device`. One that only steers scikit-learn's own solvers is
met by the exact answer, and one that they cannot honour is refused by `fit`.
"""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch

from .runtime.extras import require

require("sklearn", "sklearn", "torchlinreg.sklearn")

from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics import check_scoring, get_scorer
from sklearn.model_selection import GridSearchCV, check_cv
from sklearn.utils import check_array, check_X_y
from sklearn.utils import metadata_routing as routing
from sklearn.utils.validation import _check_sample_weight, assert_all_finite, check_is_fitted, validate_data

from .inputs.alignment import align, match_ridge
from .inputs.arguments import to_problem
from .inputs.axes import NO_AXES, Axes
from .inputs.containers import ArrayLike, to_tensor
from .inputs.tables import as_table, holds_containers, is_pandas
from .model import LinearModel
from .regression import fit
from .runtime.transforms import refuse_tracing
from .selection import ridge_cv

__all__ = ["LinearRegression", "Ridge", "RidgeCV"]

Device = torch.device | str | None
_FLOATS = (np.float64, np.float32)
# The default of `LinearRegression.tol`, below which scikit-learn takes a singular value for 0.
_RANK_TOL = 1e-6
# scikit-learn counts the steps of the first kind for each target.
_COUNTED_SOLVERS, _OTHER_SOLVERS = ("lsqr", "sag", "saga"), ("auto", "cholesky", "svd", "sparse_cg", "lbfgs")


class _Rule(NamedTuple):
    """The values that a parameter may have, and what to say of any other."""

    accepts: Callable[[Any], bool]
    advice: str


def _one_of(*allowed: Any, reason: str = "") -> _Rule:
    advice = f"pass {' or '.join(map(repr, allowed))}"
    return _Rule(lambda value: value in allowed, f"{reason}; {advice}" if reason else advice)


_UNCONSTRAINED = _one_of(False, reason="coefficients cannot be constrained")


class _Regressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    _RULES: ClassVar[dict[str, _Rule]]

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
            predictions = model.predict(array).numpy().reshape(len(array), *self.coef_.shape[:-1])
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
        for name, rule in self._RULES.items():
            if not rule.accepts(value := getattr(self, name)):
                raise ValueError(f"{name}={value!r} is not supported: {rule.advice}")
        if not isinstance(self.fit_intercept, bool | np.bool_):
            raise TypeError(f"fit_intercept must be True or False, got {self.fit_intercept!r}")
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
        return design, targets, weights, Axes(feature=axes.feature, target=axes.target)

    def _named(self, axes: Axes) -> Self:
        self.model_._axes = axes
        return self

    def _keep(self, model: LinearModel, X: np.ndarray, y: np.ndarray) -> Self:
        if not np.isfinite(model.intercept.numpy(force=True)).all():
            _refuse_non_finite(X, y)
            raise ValueError("the fit is not finite; check that sample_weight is not all zero, and X and y not huge")
        dtype = torch.float32 if X.dtype == np.float32 else torch.float64
        self.model_ = model if model.coef.is_cpu and model.coef.dtype is dtype else model.to("cpu", dtype)
        self.coef_, self.intercept_ = self._coef(self.model_).copy(), self._offset(self.model_)
        return self

    def _coef(self, model: LinearModel) -> np.ndarray:
        """scikit-learn's ridges drop the axis of a single target."""
        return model.coef.numpy().T.reshape(-1) if model.intercept.numel() == 1 else model.coef.numpy().T

    def _offset(self, model: LinearModel) -> Any:
        return model.intercept.numpy().copy()[()] if self.fit_intercept else 0.0

    def _fit(self, X: np.ndarray, y: np.ndarray, weights: ArrayLike, ridge: ArrayLike = 0.0, **options: Any) -> Self:
        options |= dict(intercept=self.fit_intercept, weights=weights, nan_policy="propagate", device=self.device)
        if X.shape == y.shape:  # with a batch dimension on y, fit does not suspect a missing feature axis
            return self._keep(fit(X, y[None], ridge=ridge if np.ndim(ridge) == 0 else ridge[None], **options)[0], X, y)
        return self._keep(fit(X, y, ridge=ridge, **options), X, y)


class LinearRegression(_Regressor):
    """Least squares: minimises `sum(sample_weight * (X @ coef_.T + intercept_ - y)²)`.

    `X` is never written to, whatever `copy_X` says, and `torch.set_num_threads` sets the threads, whatever
    `n_jobs` says. The rank is decided from the rounding of `X` for any `tol` up to the default. `device` is
    where to compute.

    Attributes:
        coef_: (D,), or (K, D) for a `y` of shape (N, K).
        intercept_: a number, or (K,).
        rank_: of the centred `X`.
        model_: the `torchlinreg.LinearModel`.

    Example:
        >>> from torchlinreg.sklearn import LinearRegression
        >>> LinearRegression().fit([[0], [1], [2]], [1, 3, 5]).predict([[3]])
        array([7.])
    """

    _RULES = {
        "positive": _UNCONSTRAINED,
        "tol": _Rule(
            lambda tol: isinstance(tol, float | Real) and 0 <= float(tol) <= _RANK_TOL,
            f"the rank is decided from the rounding of X; pass 0 to {_RANK_TOL}, or use torchlinreg.fit with rcond",
        ),
        "n_jobs": _Rule(lambda jobs: jobs is None or isinstance(jobs, Integral), "pass None or a whole number"),
    }

    def __init__(
        self, *, fit_intercept: bool = True, copy_X: bool = True, tol: float = _RANK_TOL, n_jobs: int | None = None,
        positive: bool = False, device: Device = None,
    ) -> None:  # fmt: skip
        self.fit_intercept, self.copy_X, self.tol, self.n_jobs = fit_intercept, copy_X, tol, n_jobs
        self.positive, self.device = positive, device

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None) -> Self:
        X, y, weights, axes = self._checked(X, y, sample_weight)
        self.rank_ = int(self._fit(X, y, weights).model_._counts[0, 0])
        return self._named(axes)

    def _coef(self, model: LinearModel) -> np.ndarray:
        return model.coef.numpy().T


class Ridge(_Regressor):
    """Least squares plus `alpha * sum(coef_²)`, with one `alpha` or one for each target.

    The answer is exact, whatever `solver`, `tol`, `max_iter` and `random_state` say.

    Attributes:
        solver_: `solver`, with "cholesky" for "auto" as in scikit-learn.
        n_iter_: 1, or (K,) ones for "lsqr", "sag" and "saga". The rest is as in `LinearRegression`, but `rank_`.
    """

    _RULES = {
        "positive": _UNCONSTRAINED,
        "solver": _one_of(*_OTHER_SOLVERS, *_COUNTED_SOLVERS),
        "max_iter": _Rule(lambda n: n is None or (isinstance(n, Integral) and int(n) > 0), "pass None, or 1 or more"),
        "tol": _Rule(lambda tol: isinstance(tol, float | Real) and float(tol) >= 0, "pass a number of at least 0"),
    }

    def __init__(
        self, alpha: ArrayLike = 1.0, *, fit_intercept: bool = True, copy_X: bool = True, max_iter: int | None = None,
        tol: float = 1e-4, solver: str = "auto", positive: bool = False, random_state: Any = None,
        device: Device = None,
    ) -> None:  # fmt: skip
        self.alpha, self.fit_intercept, self.copy_X, self.max_iter = alpha, fit_intercept, copy_X, max_iter
        self.tol, self.solver, self.positive, self.random_state = tol, solver, positive, random_state
        self.device = device

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None) -> Self:
        X, y, weights, axes = self._checked(X, y, sample_weight)
        alpha, targets = _penalties("alpha", match_ridge(self.alpha, axes, 0)), y.size // len(y)
        if len(alpha) not in (1, targets):
            raise ValueError(f"alpha has {len(alpha)} values, but y has {targets} targets; pass one, or one for each")
        self.solver_ = "cholesky" if self.solver == "auto" else self.solver
        self.n_iter_ = np.ones(targets, np.int32) if self.solver in _COUNTED_SOLVERS else 1
        ridge = alpha[0] if len(alpha) == 1 else alpha
        return self._fit(X, y, weights, ridge=ridge, solver="pinv" if self.solver == "svd" else "auto")._named(axes)


class RidgeCV(_Regressor):
    """`Ridge` with the best of `alphas`: by exact leave-one-out MSE, or by a grid search over `cv`.

    Attributes:
        alpha_, best_score_: numbers, or (K,) with `alpha_per_target`.
        coef_, intercept_, model_: as in `LinearRegression`.
    """

    _RULES = {
        "gcv_mode": _one_of(None, "auto", "svd", "eigen"),
        "store_cv_results": _one_of(False, reason="only the mean error of each alpha is kept, in model_.cv_mse"),
    }

    def __init__(
        self, alphas: ArrayLike = (0.1, 1.0, 10.0), *, fit_intercept: bool = True, scoring: Any = None, cv: Any = None,
        gcv_mode: str | None = None, store_cv_results: bool = False, alpha_per_target: bool = False,
        device: Device = None,
    ) -> None:  # fmt: skip
        self.alphas, self.fit_intercept, self.scoring, self.cv = alphas, fit_intercept, scoring, cv
        self.gcv_mode, self.store_cv_results, self.alpha_per_target = gcv_mode, store_cv_results, alpha_per_target
        self.device = device

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None, **metadata: Any) -> Self:
        """With scikit-learn's metadata routing, `metadata` such as `groups` goes to the splitter and the scorer."""
        routing._raise_for_params(metadata, self, "fit")
        X, y, weights, axes = self._checked(X, y, sample_weight)
        _refuse_non_finite(X, y)
        alphas = _penalties("alphas", self.alphas)
        if weights is not None:
            metadata["sample_weight"] = weights
        if self.cv is not None:
            return self._search(X, y, weights, alphas, metadata)._named(axes)
        if routing._routing_enabled():
            routing.process_routing(self, "fit", **metadata)  # it refuses what nobody has asked for
        return self._leave_one_out(X, y, weights, alphas)._named(axes)

    def get_metadata_routing(self) -> Any:
        router = routing.MetadataRouter(owner=type(self).__name__).add_self_request(self)
        router.add(scorer=self._scorer(), method_mapping=routing.MethodMapping().add(caller="fit", callee="score"))
        return router.add(splitter=self.cv, method_mapping=routing.MethodMapping().add(caller="fit", callee="split"))

    def _scorer(self) -> Any:
        """The default score takes the weights without being asked to, as in scikit-learn."""
        if self.scoring is None and routing._routing_enabled():
            return get_scorer("r2").set_score_request(sample_weight=True)
        return None if self.scoring is None else check_scoring(scoring=self.scoring)

    def _leave_one_out(self, X: np.ndarray, y: np.ndarray, weights: ArrayLike, alphas: np.ndarray) -> Self:
        if self.scoring not in (None, "neg_mean_squared_error"):
            raise ValueError(f"scoring={self.scoring!r} is not supported with cv=None; pass a cv, or scoring=None")
        if len(X) < 2:
            raise ValueError("X has 1 sample, so none can be left out; pass more rows, or use Ridge")
        design = to_tensor("X", X, to_problem(X, y, device=self.device)[0].device)
        model = ridge_cv(
            design, y, alphas, per_target=bool(self.alpha_per_target), intercept=self.fit_intercept, weights=weights
        )
        errors, chosen = model.cv_mse.cpu().double().numpy().reshape(len(alphas), -1), model.ridge.cpu().numpy()
        if weights is not None and self.scoring is None:  # scikit-learn then divides by N, not by the total weight
            errors = errors * weights.mean()
        chosen = alphas[np.abs(alphas[:, None] - chosen.reshape(-1)).argmin(0)]  # as given, not rounded to float32
        apart = self.alpha_per_target and y.ndim > 1
        self.alpha_ = chosen if apart and len(chosen) > 1 else float(chosen[0])
        self.best_score_ = -np.nanmin(errors if apart else errors.mean(1), 0)
        return self._keep(model, X, y)

    def _search(
        self, X: np.ndarray, y: np.ndarray, weights: ArrayLike, alphas: np.ndarray, metadata: dict[str, Any]
    ) -> Self:
        if self.alpha_per_target:
            raise ValueError("alpha_per_target=True is not supported with a cv; pass cv=None")
        folds, scores = self.cv, None
        if self.scoring is None and not metadata and (folds := list(check_cv(folds).split(X, y))):
            scores = self._mean_r2(X, y, alphas, folds)
        if scores is None or not np.isfinite(scores).all():  # scikit-learn has its own rules for a constant y
            ridge = Ridge(fit_intercept=self.fit_intercept, device=self.device)
            if routing._routing_enabled():
                ridge.set_fit_request(sample_weight=True)
            search = GridSearchCV(
                ridge, {"alpha": alphas}, cv=folds, scoring=self._scorer(), error_score="raise", refit=False
            ).fit(X, y, **metadata)
            self.alpha_, self.best_score_ = float(search.best_params_["alpha"]), search.best_score_
        else:
            self.alpha_, self.best_score_ = float(alphas[scores.argmax()]), scores.max()
        return self._fit(X, y, weights, self.alpha_)

    def _mean_r2(self, X: np.ndarray, y: np.ndarray, alphas: np.ndarray, folds: list[Any]) -> np.ndarray:
        """The grid search's default scores, with all alphas in one call."""
        y, total = y.reshape(len(y), -1), np.zeros(len(alphas))
        for train, test in folds:
            models = fit(X[None, train], y[None, train], ridge=alphas, intercept=self.fit_intercept, device=self.device)
            total += models.r2(X[None, test], y[None, test]).numpy().mean(1)
        return total / len(folds)


def _floats(value: ArrayLike, *dimensions: int) -> np.ndarray | None:
    """What scikit-learn's checks, which take longer than a small fit, would pass as it is."""
    array = value.to_numpy() if is_pandas(value, "DataFrame", "Series") else value
    plain = type(array) is np.ndarray and array.dtype in _FLOATS and array.ndim in dimensions and array.size
    return array if plain else None


def _numbers(name: str, value: ArrayLike) -> ArrayLike:
    """Read a table or a masked array as `fit` does. scikit-learn would take dates, categories and masked entries."""
    is_ours = np.ma.isMaskedArray(value) or holds_containers(value) or as_table(name, value) is not None
    return to_tensor(name, value).numpy() if is_ours else value


def _refuse_non_finite(X: np.ndarray, y: np.ndarray) -> None:
    assert_all_finite(X, input_name="X")
    assert_all_finite(y, input_name="y")


def _penalties(name: str, value: ArrayLike) -> np.ndarray:
    penalties = to_tensor(name, value).double().numpy(force=True)
    if penalties.ndim > 1 or not penalties.size or not (np.isfinite(penalties) & (penalties >= 0)).all():
        raise ValueError(f"{name} must be a finite number of at least 0, or a list of them; got {value!r}")
    return penalties.reshape(-1)
