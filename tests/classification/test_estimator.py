"""`torchlinreg.sklearn.LogisticRegression` against scikit-learn's."""

import numpy as np
import pytest
from sklearn import datasets, linear_model
from sklearn.utils.estimator_checks import check_estimator

import torchlinreg as tlr
from tests.reference import assert_close
from torchlinreg.sklearn import LogisticRegression


def wine(classes):
    X, y = datasets.load_wine(return_X_y=True, as_frame=True)
    return (X - X.mean()) / X.std(), (y % classes).map(dict(enumerate(["red", "blue", "green"])))


@pytest.mark.parametrize(
    "classes, options",
    [
        (3, dict(C=0.3, class_weight="balanced")),
        (2, dict(class_weight={"red": 3}, fit_intercept=False)),
        (2, dict(C=0.1, l1_ratio=0.6, solver="saga")),
    ],
)
def test_it_matches_scikit_learn(classes, options):
    (X, y), weights = wine(classes), 1 + np.arange(178) % 2
    ours = LogisticRegression(**options, max_iter=1).fit(X, y, weights)
    exact = dict(solver="newton-cholesky", tol=1e-12, max_iter=20_000, random_state=0)
    theirs = linear_model.LogisticRegression(**exact | options).fit(X, y, weights)
    for name in "coef_", "intercept_":
        assert_close(getattr(ours, name), getattr(theirs, name), 1e-7)
    for name in "decision_function", "predict_proba", "predict_log_proba":
        assert_close(getattr(ours, name)(X), getattr(theirs, name)(X), 1e-7)
    assert (ours.predict(X) == theirs.predict(X)).all() and ours.score(X, y) == theirs.score(X, y)
    ours.coef_ *= 0
    assert_close(ours.decision_function(X).reshape(178, -1)[5], ours.intercept_)


def test_refusals():
    with pytest.raises(ValueError, match=r"l1_ratio=1\.0 is not supported with 3 classes"):
        LogisticRegression(l1_ratio=1.0).fit(*wine(3))
    with pytest.raises(ValueError, match="liblinear"):
        LogisticRegression(solver="liblinear").fit(*wine(2))
    with pytest.raises(tlr.ConvergenceError, match="smaller C"):
        LogisticRegression(C=np.inf).fit(*wine(3))


@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_checks():
    check_estimator(LogisticRegression())
