"""Every public call and method as a function of (X, y), for the tests that must hold for all of them."""

import torch

import torchlinreg as tlr


def data(rows, seed=0):
    generator = torch.Generator().manual_seed(seed)
    X, noise = (torch.randn(rows, *shape, dtype=torch.float64, generator=generator) for shape in ((3,), ()))
    return X + seed, X[:, 0] + 2 * noise


def labels(rows):
    return [0, 1, 2] * (rows // 3)


def _gradient(X, y):
    X = X.detach().requires_grad_()
    return torch.autograd.grad(tlr.fit(X, y).mse(X, y), X)[0]


FITS = {
    "fit": lambda X, y: tlr.fit(X, y).coef,
    "fit with options": lambda X, y: tlr.fit(X, y, weights=y.abs(), ridge=y[0].abs(), nan_policy="omit").intercept,
    "pinv": lambda X, y: tlr.fit(X.view(-1, 6, 3), y.view(-1, 6), solver="pinv").to(torch.float32)[1].coef,
    "backward": _gradient,
    "descent": lambda X, y: tlr.fit(X, y, solver="gd").coef,
    "fit_groups": lambda X, y: tlr.fit_groups(X, y, labels(len(X))).coef,
    "fit_rolling": lambda X, y: tlr.fit_rolling(X, y, 8).coef,
    "ridge_cv": lambda X, y: tlr.ridge_cv(X, y, [0.1, 10.0]).cv_mse,
    "lasso": lambda X, y: tlr.fit(X, y, lasso=y[0].abs(), penalty_weights=X[0].abs(), bounds=(-0.1, None)).coef,
    "lasso_cv": lambda X, y: tlr.lasso_cv(X, y, 3).cv_mse,
    "summarize": lambda X, y: tlr.summarize(X, y, cov="cluster", clusters=labels(len(X))).stderr,
    "Summary.predict": lambda X, y: tlr.summarize(X, y).predict(X).conf_int(),
    "Summary.f_test": lambda X, y: tlr.summarize(X, y).f_test(["x0", "x1"], y[:2]).fvalue,
    "summarize_groups": lambda X, y: tlr.summarize_groups(X, y, labels(len(X))).stderr,
    "summarize_rolling": lambda X, y: tlr.summarize_rolling(X, y, 8).stderr,
    "Accumulator.summarize": lambda X, y: tlr.Accumulator().update(X, y).summarize().stderr,
    "Accumulator.decay": lambda X, y: tlr.Accumulator().update(X, y).decay(0.5).fit(1.0).coef,
    "fit_logistic": lambda X, y: tlr.fit_logistic(X[:, [0, 0, 1]], y > 0).coef,
    "fit_multinomial": lambda X, y: tlr.fit_multinomial(X, labels(len(X)), ridge=1.0).coef,
    "fit_poisson": lambda X, y: tlr.fit_poisson(X, y.abs(), offset=X[:, 0]).coef,
    "fit_huber": lambda X, y: tlr.fit_huber(X, y).coef,
    "fit_perceptron": lambda X, y: tlr.fit_perceptron(X, y > 0, max_steps=5).coef,
    "lstsq": lambda X, y: tlr.linalg.lstsq(X, y).solution,
    "Accumulator": lambda X, y: tlr.Accumulator().update(X, y).fit().coef,
}


def models(X, y):
    return {
        "linear": tlr.fit(X, y),
        "groups": tlr.fit_groups(X, y, labels(len(X))),
        "rolling": tlr.fit_rolling(X, y, 8),
        "logistic": tlr.fit_logistic(X, (y > 0).to(y.dtype)),
        "multinomial": tlr.fit_multinomial(X, labels(len(X)), ridge=1.0),
        "poisson": tlr.fit_poisson(X, y.abs()),
        "perceptron": tlr.fit_perceptron(X, y > 0, max_steps=5),
    }


# Each first takes the model of `models` that its name begins with.
METHODS = {
    "linear predict": lambda m, X, y: m.predict(X),
    "linear residuals": lambda m, X, y: m.residuals(X, y),
    "linear mse": lambda m, X, y: m.mse(X, y, weights=y.abs()),
    "linear r2": lambda m, X, y: m.r2(X, y, nan_policy="omit"),
    "groups predict of one": lambda m, X, y: m[0].predict(X),
    "groups predict": lambda m, X, y: m.predict(X, (y > 0).long()),
    "groups mse": lambda m, X, y: m.mse(X, y, labels(len(X))),
    "groups labels": lambda m, X, y: torch.as_tensor(m[(y > 0).long()].labels),
    "rolling predict": lambda m, X, y: m.predict(X, lag=1),
    "rolling residuals": lambda m, X, y: m.residuals(X, y),
    "rolling r2": lambda m, X, y: m.r2(X, y),
    "logistic predict": lambda m, X, y: m.predict(X),
    "logistic predict_proba": lambda m, X, y: m.predict_proba(X),
    "logistic cross_entropy": lambda m, X, y: m.cross_entropy(X, y > 0),
    "multinomial predict": lambda m, X, y: m.predict(X),
    "multinomial predict_proba": lambda m, X, y: m.predict_proba(X),
    "multinomial cross_entropy": lambda m, X, y: m.cross_entropy(X, (y > 0).long()),
    "poisson predict": lambda m, X, y: m.predict(X, X[:, 0]),
    "poisson deviance": lambda m, X, y: m.deviance(X, y.abs()),
    "perceptron decision_function": lambda m, X, y: m.decision_function(X),
    "perceptron predict": lambda m, X, y: m.predict(X),
    "perceptron error": lambda m, X, y: m.error(X, y > 0),
}


def call(name, fitted, X, y):
    return FITS[name](X, y) if name in FITS else METHODS[name](fitted[name.split()[0]], X, y)


def results(rows):
    X, y = data(rows)
    fitted = models(X, y)
    return {name: call(name, fitted, X, y).numpy() for name in FITS | METHODS}
