"""The Poisson, Huber and multinomial fits, beside reweighted least squares by hand and scikit-learn."""

import warnings
from functools import partial

import numpy as np
import torch
from sklearn import config_context
from sklearn.linear_model import LogisticRegression

import torchlinreg as tlr

from .cases import build, draw, size
from .classifiers import has_same_coef
from .fit import RIGHT, tensor_of
from .summary import MAX_LOOP, regressors
from .timing import race

DELTA, MAX_STEPS = 1.0, 200


def poisson_step(y, scores):
    """The weights and the targets of the next regression."""
    means = y + 0.5 if scores is None else scores.exp()
    return means, means.log() + (y - means) / means


def huber_step(y, scores):
    return torch.ones_like(y) if scores is None else (DELTA / (y - scores).abs()).clamp(max=1), y


def reweighted(step, dtype, case, X, y, weights):
    """The slopes (B, D)."""
    A, weights = regressors(case, X, weights)
    A, y, params = A.to(dtype), tensor_of(y).to(dtype)[..., None], None
    for _ in range(MAX_STEPS):
        own, targets = step(y, None if params is None else A @ params)
        left = (A * (own if weights is None else own * weights[..., None])).mT
        params, before = torch.cholesky_solve(left @ targets, torch.linalg.cholesky(left @ A)), params
        if before is not None and (params - before)[..., 1:, :].abs().max() < RIGHT[case.dtype] / 10:
            break
    return params[..., 1:, 0]


def scikit_learn(solver, case, X, y, weights):
    X, y = tensor_of(X).reshape(case.batch, case.rows, -1), tensor_of(y).reshape(case.batch, -1)
    weights = [None] * case.batch if weights is None else weights.reshape(y.shape).to(X.dtype).numpy()
    model = LogisticRegression(solver=solver, tol=RIGHT[case.dtype] / 100, max_iter=1000)
    with config_context(assume_finite=True, skip_parameter_validation=True), warnings.catch_warnings(action="ignore"):
        return np.stack([model.fit(*data).coef_.T for data in zip(X.numpy(), y.numpy(), weights, strict=True)])


def suits(case):
    has_minimum = case.rows >= 10 * case.features + 50 and case.design in ("random", "far")
    return has_minimum and case.targets == 1 and case.option != "ridge" and case.dtype in RIGHT


def measure(rng, numbers):
    case = draw(rng, numbers // 4, suits)
    X, y, weights = build(case)
    scores = (y - y.mean(-1, keepdim=True)) / y.std(-1, keepdim=True)
    X, options = case.held(X), dict(weights=weights, nan_policy=case.nan_policy)
    jobs = {
        "fit_poisson": (tlr.fit_poisson, poisson_step, torch.poisson((1 + scores / 2).exp())),
        "fit_huber": (partial(tlr.fit_huber, delta=DELTA), huber_step, y + 10 * (torch.rand_like(y) < 0.1)),
    }
    for call, (fit, step, targets) in jobs.items():
        targets = case.held(targets)
        peers = {f"torch {dtype}": partial(reweighted, step, dtype, case, X, targets, weights) for dtype in RIGHT}
        yield from race(call, case, partial(fit, X, targets, **options), peers, has_same_coef)

    if case.batch <= MAX_LOOP and case.option != "omit":
        count = 2 + size(rng, 10)
        labels = ((scores + torch.randn_like(scores)).sigmoid() * count).long().clamp(max=count - 1)
        labels[..., :count] = torch.arange(count)
        labels, solvers = case.held(labels), ["lbfgs"] + ["newton-cholesky"] * (count * case.features < 500)
        peers = {solver: partial(scikit_learn, solver, case, X, labels, weights) for solver in solvers}
        fit = partial(tlr.fit_multinomial, X, labels, ridge=1.0, **options)
        yield from race("fit_multinomial", f"{case} {count} classes", fit, peers, has_same_coef)
