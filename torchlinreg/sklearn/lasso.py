"""The estimators with a lasso. Their `alpha` goes with the mean of the squared errors, and `fit`'s with their sum."""

import math
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.model_selection import check_cv
from sklearn.utils import _safe_indexing
from sklearn.utils import metadata_routing as routing
from sklearn.utils.validation import column_or_1d

from ..inputs.axes import UNLABELLED
from ..inputs.containers import ArrayLike
from ..regression import fit
from ..selection import lasso_cv
from .base import FLAG, JOBS, MAX_ITER, TOL, Device, Regressor, Rule, one_of, refuse_non_finite, to_penalties

_STEERING = {"positive": FLAG, "max_iter": MAX_ITER, "tol": TOL, "selection": one_of("cyclic", "random")}


class ElasticNet(Regressor):
    """Half the mean squared error, plus `alpha * (l1_ratio * sum(|coef_|) + (1 - l1_ratio) * sum(coef_²) / 2)`.

    The answer is exact, whatever `tol`, `max_iter`, `selection`, `warm_start`, `precompute` and `random_state` say.

    Attributes:
        coef_, intercept_, model_: as in `LinearRegression`.
        n_iter_, dual_gap_: 1 and 0, or one of each for every target.

    Example:
        >>> from torchlinreg.sklearn import ElasticNet
        >>> ElasticNet(0.5, l1_ratio=1.0).fit([[-1, 0], [1, 0]], [-2, 2]).coef_
        array([1.5, 0. ])
    """

    _RULES = _STEERING | {
        "alpha": Rule(lambda alpha: isinstance(alpha, Real) and 0 <= float(alpha) < math.inf, "pass 0 or more"),
        "l1_ratio": Rule(lambda ratio: isinstance(ratio, Real) and 0 <= float(ratio) <= 1, "pass 0 to 1"),
    }

    def __init__(
        self, alpha: float = 1.0, *, l1_ratio: float = 0.5, fit_intercept: bool = True, precompute: Any = False,
        max_iter: int = 1000, copy_X: bool = True, tol: float = 1e-4, warm_start: bool = False, positive: bool = False,
        random_state: Any = None, selection: str = "cyclic", device: Device = None,
    ) -> None:  # fmt: skip
        self.alpha, self.l1_ratio, self.fit_intercept, self.precompute = alpha, l1_ratio, fit_intercept, precompute
        self.max_iter, self.copy_X, self.tol, self.warm_start = max_iter, copy_X, tol, warm_start
        self.positive, self.random_state, self.selection, self.device = positive, random_state, selection, device

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None, check_input: bool = True) -> Self:
        """The input is always checked."""
        X, y, weights, axes = self._checked(X, y, sample_weight)
        weights, total = _normalised(weights, len(y))
        strength, ratio, targets = total * float(self.alpha), float(self.l1_ratio), y.size // len(y)
        self.n_iter_: int | list[int] = 1 if targets == 1 else [1] * targets
        self.dual_gap_ = 0.0 if targets == 1 else np.zeros(targets)
        return self._fit(X, y, weights, strength * (1 - ratio), lasso=strength * ratio)._named(axes)

    @property
    def sparse_coef_(self) -> csr_matrix:
        return csr_matrix(np.atleast_2d(self.coef_))


class Lasso(ElasticNet):
    """`ElasticNet` with `l1_ratio=1`: half the mean squared error, plus `alpha * sum(|coef_|)`."""

    def __init__(
        self, alpha: float = 1.0, *, fit_intercept: bool = True, precompute: Any = False, copy_X: bool = True,
        max_iter: int = 1000, tol: float = 1e-4, warm_start: bool = False, positive: bool = False,
        random_state: Any = None, selection: str = "cyclic", device: Device = None,
    ) -> None:  # fmt: skip
        super().__init__(
            alpha, l1_ratio=1.0, fit_intercept=fit_intercept, precompute=precompute, copy_X=copy_X, max_iter=max_iter,
            tol=tol, warm_start=warm_start, positive=positive, random_state=random_state, selection=selection,
            device=device,
        )  # fmt: skip


class LassoCV(Regressor):
    """`Lasso` for one target, with the `alpha` of least mean error over the splits of `cv`.

    `alphas` are the candidates, or the length of a geometric grid from the least that leaves `coef_` zero down to `eps`
    times that.

    Attributes:
        alphas_: (A,), the candidates in descending order.
        mse_path_: (A, splits), their mean squared errors on each split's test rows.
        alpha_: the one that was chosen. The rest is as in `Lasso`.
    """

    _RULES = _STEERING | {
        "eps": Rule(lambda eps: isinstance(eps, Real) and 0 < float(eps) < math.inf, "pass a number above 0"),
        "alphas": Rule(lambda n: not isinstance(n, Integral) or int(n) > 0, "pass 1 or more, or a list"),
        "n_jobs": JOBS,
    }

    def __init__(
        self, *, eps: float = 1e-3, alphas: ArrayLike = 100, fit_intercept: bool = True, precompute: Any = "auto",
        max_iter: int = 1000, tol: float = 1e-4, copy_X: bool = True, cv: Any = None, verbose: bool | int = False,
        n_jobs: int | None = None, positive: bool = False, random_state: Any = None, selection: str = "cyclic",
        device: Device = None,
    ) -> None:  # fmt: skip
        self.eps, self.alphas, self.fit_intercept, self.precompute = eps, alphas, fit_intercept, precompute
        self.max_iter, self.tol, self.copy_X, self.cv, self.verbose = max_iter, tol, copy_X, cv, verbose
        self.n_jobs, self.positive, self.random_state, self.selection = n_jobs, positive, random_state, selection
        self.device = device

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike = None, **metadata: Any) -> Self:
        """With scikit-learn's metadata routing, `metadata` such as `groups` goes to the splitter."""
        routing._raise_for_params(metadata, self, "fit")
        X, y, weights, axes = self._checked(X, y, sample_weight)
        y, (weights, total) = column_or_1d(y, warn=True), _normalised(weights, len(y))
        refuse_non_finite(X, y)
        if routing._routing_enabled():
            metadata = routing.process_routing(self, "fit", **metadata).splitter.split
        splits = list(check_cv(self.cv).split(X, y, **metadata))
        self.alphas_ = self._candidates(X, y, weights, total)
        self.mse_path_ = np.stack([self._errors(X, y, weights, *split) for split in splits], 1)
        if not (is_known := np.isfinite(self.mse_path_).all(0)).any():
            raise ValueError("no split of cv has sample_weight on both of its sides; pass another cv")
        self.alpha_ = float(self.alphas_[self.mse_path_[:, is_known].mean(1).argmin()])
        self.n_iter_, self.dual_gap_ = 1, 0.0
        return self._fit(X, y, weights, lasso=total * self.alpha_)._named(axes._replace(target=UNLABELLED))

    def get_metadata_routing(self) -> Any:
        router = routing.MetadataRouter(owner=type(self).__name__).add_self_request(self)
        to_split = routing.MethodMapping().add(caller="fit", callee="split")
        return router.add(splitter=check_cv(self.cv), method_mapping=to_split)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = False
        return tags

    def _candidates(self, X: ArrayLike, y: np.ndarray, weights: np.ndarray | None, total: float) -> np.ndarray:
        if not isinstance(self.alphas, Integral):
            return np.sort(to_penalties("alphas", self.alphas))[::-1].copy()
        options = dict(intercept=self.fit_intercept, weights=weights, bounds=self._bounds())
        top = float(lasso_cv(X, y.astype(np.float64), 1, folds=2, **options).lassos[0]) / total  # type: ignore[arg-type]
        if not top:  # scikit-learn's stand-in
            return np.full(int(self.alphas), np.finfo(np.float64).resolution)
        return np.geomspace(top, top * self.eps, int(self.alphas))

    def _errors(self, X: ArrayLike, y: np.ndarray, weights: np.ndarray | None, train: Any, test: Any) -> np.ndarray:
        """(A,). Each alpha has a copy of y as its target, and the training rows are those with a weight."""
        train, test = (np.arange(len(y))[rows] for rows in (train, test))
        used = np.bincount(train, minlength=len(y)) * (1.0 if weights is None else weights)
        copies = np.broadcast_to(y.astype(np.float64)[:, None], (len(y), len(self.alphas_)))
        lassos, bounds = self.alphas_ * used.sum(), self._bounds()
        path = fit(
            X, copies, weights=used, lasso=lassos, bounds=bounds, intercept=self.fit_intercept, device=self.device
        )
        return path.mse(
            _safe_indexing(X, test), copies[test], weights=None if weights is None else weights[test]
        ).numpy()


def _normalised(weights: np.ndarray | None, rows: int) -> tuple[np.ndarray | None, float]:
    """The weights with the largest near 1, so that a penalty times their sum stays in range, and that sum."""
    if weights is None:
        return None, float(rows)
    weights = np.ldexp(weights, -np.frexp(weights.max())[1])
    return weights, float(weights.sum())
