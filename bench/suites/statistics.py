"""Standard errors, logistic fits and the scikit-learn estimator. Errors are the worst entry's."""

from functools import partial

import numpy as np
import torch

import torchlinreg as tlr

from ..cases import Case, Floor, Job

CHECKED = 50  # problems of each case whose answers are checked


def job(X, y, reference):
    """The reference is the peer, at a tight tolerance, on the first problems."""
    want = np.asarray(reference((X[:CHECKED].numpy(), y[:CHECKED].numpy()))())

    def error(result):
        return float(np.abs(np.asarray(result)[:CHECKED] - want).max())

    return Job([X, y], error, (X.numpy(), y.numpy()))


def regressions(shape, reference):
    X = torch.randn(shape, dtype=torch.float64)
    return job(X, 0.1 * X.sum(-1) + torch.randn_like(X[..., 0]) * X[..., 0].abs().add(0.5), reference)


def classes(shape):
    X = torch.randn(shape, dtype=torch.float64)
    chances = (X @ torch.randn_like(X[:, :1]).mT / shape[-1] ** 0.5 + 0.3).sigmoid()[..., 0]
    return job(X, chances.bernoulli(), partial(sklearn_logistic, tol=1e-12))


def statsmodels_hc3(data):
    from statsmodels.api import OLS

    designs = np.concatenate([np.ones_like(data[0][..., :1]), data[0]], -1)
    pairs = list(zip(data[1], designs, strict=True))
    return lambda: [OLS(y, A, hasconst=True).fit(cov_type="HC3", use_t=True).pvalues for y, A in pairs]


def sklearn_logistic(data, tol=1e-4):
    from sklearn import config_context
    from sklearn.linear_model import LogisticRegression

    def loop():
        model = LogisticRegression(C=1.0, solver="newton-cholesky", tol=tol)
        with config_context(assume_finite=True, skip_parameter_validation=True):
            return [model.fit(X, y).coef_[0] for X, y in zip(*data, strict=True)]

    return loop


def estimator(data, ours=False):
    if ours:
        from torchlinreg.sklearn import LinearRegression
    else:
        from sklearn.linear_model import LinearRegression
    return lambda: LinearRegression().fit(data[0][0], data[1][0]).coef_[None]


HC3 = {"tlr": lambda data: lambda: tlr.summarize(*data, cov="HC3").pvalues, "statsmodels": statsmodels_hc3}
LOGISTIC = {"tlr": lambda data: lambda: tlr.fit_logistic(*data, ridge=1.0).coef, "scikit-learn": sklearn_logistic}
ESTIMATOR = {"tlr": partial(estimator, ours=True), "scikit-learn": estimator}


def case(what, shape, build, contenders, floor=None):
    name = f"{what}, {f'{shape[0]:,} of ' * (shape[0] > 1)}{shape[1]:,}×{shape[2]}"
    floors = [Floor(name, "tlr", tuple(contenders)[1:], floor)] if floor else []
    return Case(name, partial(build, shape), contenders, 1e-9, floors)


SHAPES = {(2000, 200, 5): 10, (100, 2000, 20): 5, (1, 200_000, 20): 3, (1, 200, 5): None}
CASES = [
    *(case("HC3 p-values", s, partial(regressions, reference=statsmodels_hc3), HC3, f) for s, f in SHAPES.items()),
    *(case("logistic", shape, classes, LOGISTIC, floor) for shape, floor in SHAPES.items()),
    case("LinearRegression", (1, 500_000, 30), partial(regressions, reference=estimator), ESTIMATOR, 10),
]
