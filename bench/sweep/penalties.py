"""A lasso, bounds and `lasso_cv`, beside loops over scikit-learn's and SciPy's solvers."""

import warnings
from functools import partial

import numpy as np
import torch
from scipy.optimize import nnls
from sklearn import config_context
from sklearn.linear_model import LassoCV, lasso_path

import torchlinreg as tlr

from .cases import build, draw
from .fit import RIGHT, centred, has_same_coef, tensor_of
from .timing import race

MAX_LOOP = 3000
TOLERANCE = {torch.float32: 1e-6, torch.float64: 1e-12}


def looped(solve, A, b):
    """The slopes (B, D, K) from `solve` of one design and one target."""
    designs, targets = (t.reshape(-1, *t.shape[-2:]).numpy() for t in (A, b))
    slopes = [[solve(design, column) for column in own.T] for design, own in zip(designs, targets, strict=True)]
    return torch.tensor(np.array(slopes)).mT.reshape(*A.shape[:-2], A.shape[-1], -1)


def coordinate_descent(lasso, tol, A, b):
    A, b = np.asfortranarray(A), np.ascontiguousarray(b)
    return lasso_path(A, b, alphas=[lasso / len(A)], tol=tol, max_iter=10_000, check_input=False)[1][:, 0]


def nonnegative(A, b):
    if len(A) > 2 * A.shape[1]:  # its own steps would go over all the rows
        triangle = np.linalg.qr(np.column_stack([A, b]), mode="r")
        A, b = triangle[:-1, :-1], triangle[:-1, -1]
    return nnls(A, b)[0]


def validated(tol, X, y):
    model = LassoCV(tol=tol, max_iter=10_000).fit(tensor_of(X).numpy(), tensor_of(y).numpy())
    return (torch.from_numpy(model.coef_)[:, None],)


def suits(case):
    is_unique = case.design in ("random", "far") and case.rows >= 2 * case.features + 10
    return is_unique and case.batch * case.targets <= MAX_LOOP and case.option != "ridge" and case.dtype in RIGHT


def measure(rng, numbers):
    case = draw(rng, numbers // 4, lambda case: suits(case) and case.targets * case.rows * case.features < numbers)
    X, y, weights = build(case)
    X, y, lasso, tol = case.held(X), case.held(y), case.rows * 10 ** rng.uniform(-2, 0), TOLERANCE[case.dtype]
    fit = partial(tlr.fit, X, y, weights=weights, nan_policy=case.nan_policy)
    jobs = {
        "fit with a lasso": (partial(fit, lasso=lasso), "lasso_path", partial(coordinate_descent, lasso, tol)),
        "fit with bounds": (partial(fit, bounds=(0, None)), "nnls", nonnegative),
    }
    with config_context(assume_finite=True, skip_parameter_validation=True), warnings.catch_warnings(action="ignore"):
        for call, (ours, name, solve) in jobs.items():
            peer = partial(centred, partial(looped, solve), case, X, y, weights)
            yield from race(call, case, ours, {name: peer}, has_same_coef)
        if case.batch == case.targets == 1 and case.option == "plain":
            peers = {"LassoCV": partial(validated, tol, X, y)}
            yield from race("lasso_cv", case, partial(tlr.lasso_cv, X, y), peers, has_same_coef)
