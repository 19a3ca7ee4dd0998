"""`torchlinreg.sklearn` against scikit-learn's own estimators and checks."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn import config_context, linear_model
from sklearn.base import is_regressor
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, ShuffleSplit, TimeSeriesSplit, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from tests.reference import DATA, array, assert_close, exact, randn
from torchlinreg import sklearn as ours

ALPHAS = np.logspace(-1, 3, 9)
REGRESSORS = [name for name in ours.__all__ if is_regressor(getattr(ours, name)())]
SETTINGS = [
    ("LinearRegression", {}),
    ("Ridge", dict(alpha=3.0)),
    ("Ridge", dict(solver="svd")),
    ("LinearRegression", dict(positive=True)),
    ("Lasso", dict(alpha=0.3, tol=1e-14)),
    ("ElasticNet", dict(alpha=0.2, l1_ratio=0.7, positive=True, tol=1e-14)),
    ("RidgeCV", dict(alphas=ALPHAS)),
    ("RidgeCV", dict(alphas=ALPHAS, alpha_per_target=True)),
    ("RidgeCV", dict(alphas=ALPHAS, scoring="neg_mean_squared_error", gcv_mode="svd")),
    ("RidgeCV", dict(alphas=ALPHAS[::3], cv=3)),
    ("RidgeCV", dict(cv=KFold(2, shuffle=True, random_state=0), scoring="neg_mean_absolute_error")),
]


def data(*targets):
    X = randn(40, 4) + 1
    return array(X), array(X @ randn(4, *targets) + 3 * randn(40, *targets))


@parametrize_with_checks(
    [ours.LinearRegression(), ours.Ridge(), ours.RidgeCV(), ours.Lasso(), ours.ElasticNet(), ours.LassoCV(alphas=5)]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("name, options", SETTINGS)
@pytest.mark.parametrize("targets", [(), (1,), (3,)])
@pytest.mark.parametrize("intercept, weighted", [(True, False), (True, True), (False, True)])
def test_attributes_and_predictions(name, options, targets, intercept, weighted):
    (X, y), weights = data(*targets), array(0.5 + 2 * torch.rand(40)) if weighted else None
    got, want = (
        getattr(module, name)(fit_intercept=intercept, **options).fit(X, y, weights) for module in (ours, linear_model)
    )
    assert isinstance(got.predict(X), np.ndarray)
    assert_close(got.predict(X), want.predict(X))
    for attribute in "coef_", "intercept_", "rank_", "alpha_", "best_score_":
        if hasattr(want, attribute):
            assert_close(getattr(got, attribute), getattr(want, attribute))


@pytest.mark.parametrize(
    "options",
    [
        dict(alphas=8, eps=0.01),
        dict(alphas=8, positive=True, fit_intercept=False, cv=ShuffleSplit(3, random_state=0)),
        dict(alphas=[0.1, 1.0, 0.01], cv=TimeSeriesSplit(3)),
    ],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_lasso_cv_has_the_errors_of_any_splits(options, weighted):
    (X, y), weights = data(), array(0.5 + 2 * torch.rand(40)) if weighted else None
    got, want = (module.LassoCV(tol=1e-14, **options).fit(X, y, weights) for module in (ours, linear_model))
    for attribute in "alphas_", "mse_path_", "alpha_", "coef_", "intercept_":
        assert_close(getattr(got, attribute), getattr(want, attribute))


def test_lasso_cv_routes_groups_to_its_splitter():
    (X, y), groups = data(), np.arange(40) % 4
    with config_context(enable_metadata_routing=True):
        got, want = (
            m.LassoCV(alphas=4, tol=1e-14, cv=GroupKFold(2)).fit(X, y, groups=groups) for m in (ours, linear_model)
        )
    assert_close(got.mse_path_, want.mse_path_)


def test_a_positive_ridge():
    X, y = data()
    got = ours.Ridge(3.0, positive=True, solver="svd").fit(X, y)
    assert_close(got.coef_, linear_model.ElasticNet(3 / 40, l1_ratio=1e-14, positive=True, tol=1e-14).fit(X, y).coef_)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", REGRESSORS)
def test_devices_and_float32(name, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    X, y = data() if name == "LassoCV" else data(2)
    tight = dict(tol=1e-12) if name in ("ElasticNet", "Lasso", "LassoCV") else {}
    got = getattr(ours, name)(device=device).fit(X.astype(np.float32), y)
    assert got.coef_.dtype == got.predict(X.astype(np.float32)).dtype == np.float32
    assert_close(got.coef_, getattr(linear_model, name)(**tight).fit(X, y).coef_, 1e-5)


@pytest.mark.parametrize("name", REGRESSORS)
def test_arrays_and_frames_that_skip_scikit_learns_conversion_are_still_checked(name):
    (X, y), estimator = data(), getattr(ours, name)()
    frame = pd.DataFrame(X, columns=list("abcd"))
    assert list(estimator.fit(frame, pd.Series(y)).feature_names_in_) == list("abcd")
    with pytest.raises(ValueError, match="feature names should match"):
        estimator.predict(frame[list("bacd")])
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        assert_close(estimator.predict(X), estimator.predict(frame))
    assert not hasattr(estimator.fit(X, y), "feature_names_in_")
    y[3] = np.inf
    with pytest.raises(ValueError, match="y contains infinity"):
        estimator.fit(X, y)


@pytest.mark.parametrize(
    "name, options",
    [
        *(("LinearRegression", options) for options in (dict(tol=0), dict(tol=1e-12), dict(n_jobs=-1))),
        *(("Ridge", dict(solver=s, tol=0.5, max_iter=1)) for s in ("lsqr", "sparse_cg", "sag", "saga", "lbfgs")),
        ("RidgeCV", dict(gcv_mode="eigen")),
    ],
)
def test_options_that_steer_scikit_learns_solvers_leave_the_exact_answer(name, options):
    X, y = data(2)
    assert_close(getattr(ours, name)(**options).fit(X, y).coef_, getattr(linear_model, name)().fit(X, y).coef_)


@pytest.mark.parametrize("solver", ["auto", "cholesky", "svd", "lsqr", "sparse_cg", "sag", "saga"])
def test_ridge_reports_its_solver(solver):
    X, y = data(2)
    got, want = (module.Ridge(solver=solver, tol=0.1).fit(X, y) for module in (ours, linear_model))
    assert got.solver_ == want.solver_ and np.shape(got.n_iter_) == np.shape(want.n_iter_)


def absolute_error(weighted):
    return get_scorer("neg_mean_absolute_error").set_score_request(sample_weight=weighted)


ROUTED = {
    "leave one out": lambda: ({}, {}),
    "folds": lambda: (dict(cv=3), {}),
    "groups": lambda: (dict(cv=GroupKFold(3)), dict(groups=np.arange(40) % 5)),
    "a weighted scorer": lambda: (dict(cv=3, scoring=absolute_error(True)), {}),
    "an unweighted scorer": lambda: (dict(cv=3, scoring=absolute_error(False)), {}),
}


@pytest.mark.parametrize("case", ROUTED)
@config_context(enable_metadata_routing=True)
def test_metadata_routing(case):
    (X, y), (options, metadata) = data(), ROUTED[case]()
    metadata["sample_weight"] = array(0.5 + 2 * torch.rand(40))
    found = []
    for module in ours, linear_model:
        ridge = module.RidgeCV(**options).set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        fitted = cross_validate(ridge, X, y, cv=2, params=metadata, return_estimator=True)["estimator"][0]
        found.append([fitted.alpha_, fitted.best_score_, *fitted.coef_])
    assert_close(*found)


@pytest.mark.parametrize("cv", [None, 3])
def test_metadata_that_nobody_asked_for_is_refused(cv):
    X, y = data()
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        ours.RidgeCV(cv=cv).fit(X, y, groups=np.arange(40))
    with config_context(enable_metadata_routing=True), pytest.raises(UnsetMetadataPassedError):
        ours.RidgeCV(cv=cv, scoring="neg_mean_squared_error").fit(X, y, np.ones(40))


def test_estimators_pickled_by_version_0_1():
    X, y, estimators = pickle.loads((DATA / "estimators_0_1.pickle").read_bytes())
    assert [type(estimator).__name__ for estimator in estimators] == ["LinearRegression", "Ridge", "RidgeCV"]
    for estimator in estimators:
        want = getattr(linear_model, type(estimator).__name__)().fit(X, y).predict(X)
        assert_close(estimator.predict(X), want)
        assert_close(estimator.fit(X, y).predict(X), want)


def test_an_alpha_for_each_target():
    X, y = data(3)
    assert_close(ours.Ridge([0, 1, 50]).fit(X, y).coef_, linear_model.Ridge(np.array([0, 1, 50])).fit(X, y).coef_)


def test_a_search_over_a_pipeline():
    X, y = data()
    got, want = (
        GridSearchCV(make_pipeline(StandardScaler(), module.Ridge()), {"ridge__alpha": ALPHAS[::2]}, cv=3).fit(X, y)
        for module in (ours, linear_model)
    )
    assert_close(got.cv_results_["mean_test_score"], want.cv_results_["mean_test_score"])


def test_predictions_keep_their_digits_but_follow_changed_attributes():
    X, y = data()
    X, y = (X + 1e5).astype(np.float32), y.astype(np.float32)
    fitted = ours.LinearRegression().fit(X, y)
    assert_close(y - fitted.predict(X), exact(X, y).residuals(X, y), 1e-5)
    fitted.coef_[:], fitted.intercept_ = 0, 2.0
    assert (fitted.predict(X) == 2).all()


@pytest.mark.parametrize(
    "name, options",
    [
        ("LinearRegression", dict(positive="yes")),
        ("LinearRegression", dict(n_jobs="all")),
        ("LinearRegression", dict(tol=2e-6)),
        ("LinearRegression", dict(tol=-1.0)),
        ("LinearRegression", dict(device="abacus")),
        ("Ridge", dict(solver="liblinear")),
        ("Ridge", dict(max_iter=0)),
        ("Ridge", dict(tol="small")),
        ("Ridge", dict(alpha=-1)),
        ("Ridge", dict(alpha=[1, 2])),
        ("Lasso", dict(alpha=-1.0)),
        ("ElasticNet", dict(l1_ratio=2)),
        ("LassoCV", dict(alphas=0)),
        ("LassoCV", dict(eps=0.0)),
        ("RidgeCV", dict(alphas=[])),
        ("RidgeCV", dict(scoring="r2")),
        ("RidgeCV", dict(gcv_mode="qr")),
        ("RidgeCV", dict(store_cv_results=True)),
        ("RidgeCV", dict(alpha_per_target=True, cv=3)),
        ("RidgeCV", dict(device="abacus")),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(name, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}"):
        getattr(ours, name)(**options).fit(*data())


@pytest.mark.parametrize("name", ["LinearRegression", "Ridge", "RidgeCV"])
def test_labels_are_never_read_by_position(name):
    X = pd.DataFrame(array(randn(30, 2)), columns=["a", "b"])
    Y, weights = pd.DataFrame({"u": X.a + 1, "v": X.b - X.a}), pd.Series(np.arange(30.0))
    fitted = getattr(ours, name)().fit(X, Y)
    assert fitted.score(X, Y[["v", "u"]]) == fitted.score(X, Y.to_numpy()) > 0.9
    assert_close(fitted.model_.predict(X[["b", "a"]]), fitted.predict(X))
    for call in fitted.score, getattr(ours, name)().fit:
        with pytest.raises(ValueError, match="row index of y differs"):
            call(X, Y[::-1])
        with pytest.raises(ValueError, match="row index of sample_weight differs"):
            call(X, Y, weights[::-1])
        with pytest.raises(ValueError, match="contains NaN"):
            call(X, np.ma.masked_greater(Y.to_numpy(), 1))
    with pytest.raises(TypeError, match="'day' of X is dates"):
        fitted.fit(pl.from_pandas(X.assign(day=pd.date_range("2020", periods=30))), Y.to_numpy())


def test_an_alpha_for_each_named_target():
    X, Y = array(randn(30, 2)), pd.DataFrame(array(randn(30, 2)), columns=["u", "v"])
    assert_close(ours.Ridge(pd.Series({"v": 50.0, "u": 0.0})).fit(X, Y).coef_, ours.Ridge([0, 50.0]).fit(X, Y).coef_)
