"""Bounds, the lasso and cross-validation. Errors are the worst sampled problem's, relative to its largest slope."""

from functools import partial

import numpy as np
import torch
from scipy.optimize import nnls
from sklearn.linear_model import Lasso, LassoCV, lars_path, lasso_path

import torchlinreg as tlr

from ..cases import Case, Floor, Job

F64 = torch.float64
CHECKED = 40  # problems of each batch whose answers are checked
# Coordinate descent stops at this duality gap. It then has six digits, where ours has nine or more.
TOL = 1e-8
RIDGES = np.logspace(-1, 3, 10)


def job(data, exact):
    """`exact` gives the slopes of the problem at a place in the batch."""
    places = np.linspace(0, len(data[1]) - 1, CHECKED).astype(int)
    wanted = np.stack([exact(place) for place in places])
    return Job(list(data[:2]), lambda coef: worst(np.asarray(coef)[places], wanted), data)


def worst(found, wanted):
    return float((np.abs(found - wanted).max(-1) / np.abs(wanted).max(-1).clip(1e-300)).max())


def mixtures(designs, count, rows, features):
    """Positive templates, of which about half are in each mixture."""
    X = torch.rand(designs, rows, features, dtype=F64)
    amounts = torch.randn(count, 1, features, dtype=F64).clamp(min=0)
    y = (amounts @ X.squeeze(0).mT)[:, 0] + 0.1 * torch.randn(count, rows, dtype=F64)
    return job((X, y), lambda b: nnls(X[b % designs].numpy(), y[b].numpy())[0])


def sparse(*shape, share=0.25):
    """Columns that share a factor, of which only this `share` matters."""
    X = torch.randn(*shape, dtype=F64) + 0.5 * torch.randn(*shape[:-1], 1, dtype=F64)
    coef = torch.randn(*shape[:-2], shape[-1], 1, dtype=F64)
    return X, (X @ (coef * (torch.rand_like(coef) < share)))[..., 0] + 1 + torch.randn(shape[:-1], dtype=F64)


def by_lars(X, y, alpha):
    return lars_path(X - X.mean(0), y - y.mean(), method="lasso", alpha_min=alpha, Gram="auto")[2][:, -1]


def lassos(count, rows, features, alpha):
    X, y = sparse(count, rows, features)
    return job((X, y, alpha), lambda b: by_lars(X[b].numpy(), y[b].numpy(), alpha))


def one_lasso(rows, features, alpha):
    X, y = sparse(rows, features, share=40 / features)
    wanted = Lasso(alpha, tol=1e-15, max_iter=10**4).fit(X.numpy(), y.numpy()).coef_
    return Job([X, y], lambda coef: worst(np.asarray(coef), wanted), (X, y, alpha))


def chosen_lasso(rows, features):
    X, y = sparse(rows, features)
    wanted = by_lars(X.numpy(), y.numpy(), LassoCV().fit(X.numpy(), y.numpy()).alpha_)
    return Job([X, y], lambda coef: worst(np.asarray(coef), wanted), (X, y))


def folded(rows, features, folds):
    """The error is that of `cv_mse`, against a refit without each fold."""
    (X, y), wanted = sparse(rows, features), {}
    for count in folds:
        A, errors = np.c_[X - X.mean(0), np.ones(rows)], 0.0
        gram, right = A.T @ A + RIDGES[:, None, None] * np.diag([1.0] * features + [0.0]), A.T @ y.numpy()
        for held, target in zip(np.split(A, count), np.split(y.numpy(), count), strict=True):
            coef = np.linalg.solve(gram - held.T @ held, (right - held.T @ target)[:, None])[..., 0]
            errors += np.square(coef @ held.T - target).sum(1)
        wanted[count] = errors / rows
    return Job([X, y], lambda result: worst(result[1].numpy(), wanted[result[0]]), (X, y))


def non_negative(data):
    return lambda: tlr.fit(*data, intercept=False, bounds=(0, None)).coef


def nnls_after_qr(data):
    def call():
        Q, R = np.linalg.qr(data[0][0].numpy())
        return [nnls(R, z)[0] for z in data[1].numpy() @ Q]

    return call


def nnls_loop(data):
    return lambda: [nnls(X, y)[0] for X, y in zip(*(t.numpy() for t in data), strict=True)]


def lasso(data):
    return lambda: tlr.fit(*data[:2], lasso=data[2] * data[1].shape[-1]).coef


def lasso_path_loop(data):
    """It gets centred columns in its own layout for free, and checks nothing."""
    X, y = ((t - t.mean(1, keepdim=True)).numpy() for t in data[:2])
    X, alphas = np.ascontiguousarray(X.transpose(0, 2, 1)), np.array([data[2]])
    solve = partial(lasso_path, alphas=alphas, precompute=False, check_input=False, tol=TOL)
    return lambda: [solve(A.T, target)[1][:, 0] for A, target in zip(X, y, strict=True)]


def scikit_learn(data):
    """It gets the columns in its own layout for free."""
    X = np.asfortranarray(data[0].numpy())
    return lambda: Lasso(data[2], tol=TOL).fit(X, data[1].numpy()).coef_


def lasso_cv(data):
    return lambda: tlr.lasso_cv(*data).coef


def scikit_learn_cv(data):
    """With its default tolerance, though that leaves it only about three digits."""
    return lambda: LassoCV().fit(*(t.numpy() for t in data)).coef_


def ridge_cv(folds, data):
    return lambda: (folds, tlr.ridge_cv(*data, RIDGES, folds=folds).cv_mse)


def case(name, build, ours, peer, contender, floor):
    return Case(name, build, {"tlr": ours, peer: contender}, 1e-9, [Floor(name, "tlr", (peer,), floor)])


CASES = [
    case(
        "200,000 non-negative fits of one 100×8 design", partial(mixtures, 1, 200_000, 100, 8),
        non_negative, "SciPy's nnls after one QR", nnls_after_qr, 15,
    ),
    case(
        "30,000 non-negative fits of 62×6", partial(mixtures, 30_000, 30_000, 62, 6),
        non_negative, "SciPy's nnls in a loop", nnls_loop, 12,
    ),
    case(
        "5,000 lassos of 82×20", partial(lassos, 5000, 82, 20, 0.1),
        lasso, "scikit-learn's lasso_path in a loop", lasso_path_loop, 25,
    ),
    case("one lasso, 3,000×1,500", partial(one_lasso, 3000, 1500, 0.1), lasso, "Lasso", scikit_learn, 1),
    case("one lasso, 600×8,000", partial(one_lasso, 600, 8000, 0.2), lasso, "Lasso", scikit_learn, 1),
    case("lasso_cv, 20,000×300", partial(chosen_lasso, 20_000, 300), lasso_cv, "LassoCV", scikit_learn_cv, 6),
    # Ten times the folds may take twelve times as long.
    case(
        "ridge_cv, 2,000×60, 1,000 folds", partial(folded, 2000, 60, (100, 1000)),
        partial(ridge_cv, 1000), "the same with 100 folds", partial(ridge_cv, 100), 1 / 12,
    ),
]  # fmt: skip
