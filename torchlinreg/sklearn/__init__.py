"""scikit-learn estimators on top of `fit` and its relatives. NumPy goes in, and NumPy comes out.

They take scikit-learn's parameters, plus `device`. One that only steers scikit-learn's own solvers is
met by the exact answer, and one that they cannot honour is refused by `fit`.
"""

from numbers import Real
from typing import Any, Self

import numpy as np

from ..runtime.extras import require

require("sklearn", "sklearn", "torchlinreg.sklearn")

from sklearn.metrics import check_scoring, get_scorer
from sklearn.model_selection import GridSearchCV, check_cv
from sklearn.utils import _safe_indexing
from sklearn.utils import metadata_routing as routing

from ..inputs.alignment import match_ridge
from ..inputs.arguments import to_problem
from ..inputs.containers import ArrayLike, to_tensor
from ..model import LinearModel
from ..regression import fit
from ..selection import ridge_cv
from .base import FLAG, JOBS, MAX_ITER, TOL, Device, Regressor, Rule, one_of, refuse_non_finite, to_penalties
from .lasso import ElasticNet, Lasso, LassoCV
from .logistic import LogisticRegression

__all__ = ["ElasticNet", "Lasso", "LassoCV", "LinearRegression", "LogisticRegression", "Ridge", "RidgeCV"]

# The default of `LinearRegression.tol`, below which scikit-learn takes a singular value for 0.
_RANK_TOL = 1e-6
# scikit-learn counts the steps of the first kind for each target.
_COUNTED_SOLVERS, _OTHER_SOLVERS = ("lsqr", "sag", "saga"), ("auto", "cholesky", "svd", "sparse_cg", "lbfgs")


class LinearRegression(Regressor):
    """Least squares: minimises `sum(sample_weight * (X @ coef_.T + intercept_ - y)²)`.

    `X` is never written to, whatever `copy_X` says, and `torch.set_num_threads` sets the threads, whatever
    `n_jobs` says. The rank is decided from the rounding of `X` for any `tol` up to the default. `device` is
    where to compute. With `positive`, no entry of `coef_` is below 0.

    Attributes:
        coef_: (D,), or (K, D) for a `y` of shape (N, K).
        intercept_: a number, or (K,).
        rank_: of the centred `X`; with `positive`, of its columns whose coefficient is above 0.
        model_: the `torchlinreg.LinearModel`.

    Example:
        >>> from torchlinreg.sklearn import LinearRegression
        >>> LinearRegression().fit([[0], [1], [2]], [1, 3, 5]).predict([[3]])
        array([7.])
    """

    _RULES = {
        "positive": FLAG,
        "tol": Rule(
            lambda tol: isinstance(tol, float | Real) and 0 <= float(tol) <= _RANK_TOL,
            f"the rank is decided from the rounding of X; pass 0 to {_RANK_TOL}, or use torchlinreg.fit with rcond",
        ),
        "n_jobs": JOBS,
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


class Ridge(Regressor):
    """Least squares plus `alpha * sum(coef_²)`, with one `alpha` or one for each target.

    The answer is exact, whatever `solver`, `tol`, `max_iter` and `random_state` say.

    Attributes:
        solver_: `solver`, with "cholesky" for "auto", or "lbfgs" if `positive`, as in scikit-learn.
        n_iter_: 1, or (K,) ones for "lsqr", "sag" and "saga". The rest is as in `LinearRegression`, but `rank_`.
    """

    _RULES = {"positive": FLAG, "solver": one_of(*_OTHER_SOLVERS, *_COUNTED_SOLVERS), "max_iter": MAX_ITER, "tol": TOL}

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
        alpha, targets = to_penalties("alpha", match_ridge(self.alpha, axes, 0)), y.size // len(y)
        if len(alpha) not in (1, targets):
            raise ValueError(f"alpha has {len(alpha)} values, but y has {targets} targets; pass one, or one for each")
        self.solver_ = self.solver if self.solver != "auto" else "lbfgs" if self.positive else "cholesky"
        self.n_iter_ = np.ones(targets, np.int32) if self.solver in _COUNTED_SOLVERS else 1
        ridge = alpha[0] if len(alpha) == 1 else alpha
        solver = "pinv" if self.solver == "svd" and not self.positive else "auto"
        return self._fit(X, y, weights, ridge=ridge, solver=solver)._named(axes)


class RidgeCV(Regressor):
    """`Ridge` with the best of `alphas`: by exact leave-one-out MSE, or by a grid search over `cv`.

    Attributes:
        alpha_, best_score_: numbers, or (K,) with `alpha_per_target`.
        coef_, intercept_, model_: as in `LinearRegression`.
    """

    _RULES = {
        "gcv_mode": one_of(None, "auto", "svd", "eigen"),
        "store_cv_results": one_of(False, reason="only the mean error of each alpha is kept, in model_.cv_mse"),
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
        refuse_non_finite(X, y)
        alphas = to_penalties("alphas", self.alphas)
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

    def _leave_one_out(self, X: ArrayLike, y: np.ndarray, weights: ArrayLike, alphas: np.ndarray) -> Self:
        if self.scoring not in (None, "neg_mean_squared_error"):
            raise ValueError(f"scoring={self.scoring!r} is not supported with cv=None; pass a cv, or scoring=None")
        if len(X) < 2:
            raise ValueError("X has 1 sample, so none can be left out; pass more rows, or use Ridge")
        design = X if self.device is None else to_tensor("X", X, to_problem(X, y, device=self.device)[0].device)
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
        self, X: ArrayLike, y: np.ndarray, weights: ArrayLike, alphas: np.ndarray, metadata: dict[str, Any]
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

    def _mean_r2(self, X: ArrayLike, y: np.ndarray, alphas: np.ndarray, folds: list[Any]) -> np.ndarray:
        """The grid search's default scores, with all alphas in one call."""
        y, total = y.reshape(len(y), -1), np.zeros(len(alphas))
        for train, test in folds:
            X_train, X_test = (
                X[None, rows] if type(X) is np.ndarray else [_safe_indexing(X, rows)] for rows in (train, test)
            )
            models = fit(X_train, y[None, train], ridge=alphas, intercept=self.fit_intercept, device=self.device)
            total += models.r2(X_test, y[None, test]).numpy().mean(1)
        return total / len(folds)
