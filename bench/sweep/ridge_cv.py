"""`ridge_cv` beside scikit-learn, and beside one eigendecomposition for each fold."""

from functools import partial

import numpy as np
import torch
from sklearn.linear_model import RidgeCV

import torchlinreg as tlr

from .by_hand import design, in_each_dtype
from .cases import build, draw
from .fit import RIGHT
from .timing import race


def centred(X, y, weights):
    """Both times the root of the weights, and their means."""
    share = (weights / weights.sum(-2, keepdim=True)).mT
    x_mean, y_mean, root = share @ X, share @ y, weights.sqrt()
    return (X - x_mean) * root, (y - y_mean) * root, x_mean, y_mean


def decomposed(Z):
    """The squared singular values (B, 1, r) and the right vectors (B, D, r), from the smaller Gram matrix."""
    if Z.shape[-1] <= Z.shape[-2]:
        squares, basis = torch.linalg.eigh(Z.mT @ Z)
    else:
        squares, left = torch.linalg.eigh(Z @ Z.mT)
        basis = Z.mT @ left[..., 1:] * (squares := squares[..., 1:]).rsqrt()[..., None, :].nan_to_num(0, 0)
    return squares[..., None, :], basis


def by_hand(case, X, y, weights, ridges, folds, dtype):
    """The mean errors (B, A, K). It also fits, as `ridge_cv` does."""
    A, weighted, y = design(case, X, y, weights, dtype)
    X, weights, ridges = A[..., :-1], weighted[..., -1:], ridges.to(dtype)[:, None]

    def trained(X, y, weights):
        Z, z, x_mean, y_mean = centred(X, y, weights)
        squares, basis = decomposed(Z)
        return basis, (squares + ridges).reciprocal(), basis.mT @ (Z.mT @ z), x_mean, y_mean

    def errors_of(rows, basis, filters, coef, x_mean, y_mean):
        scores, own = (X[..., rows, :] - x_mean) @ basis, weights[..., rows, :]
        gains = own.mT
        if not folds:
            gains = gains / (1 - own.mT * (filters @ scores.square().mT + 1 / own.sum(-2, keepdim=True))).square()
        fitted = scores.unsqueeze(-3) @ (filters[..., None] * coef.unsqueeze(-3))
        return (gains[..., None, :] @ fitted.sub_((y[..., rows, :] - y_mean).unsqueeze(-3)).square_()).squeeze(-2)

    basis, filters, coef, x_mean, y_mean = whole = trained(X, y, weights)
    errors = 0 if folds else errors_of(slice(None), *whole)
    for rows in torch.arange(case.rows).tensor_split(folds) if folds else ():
        start, stop = int(rows[0]), int(rows[-1]) + 1
        rest = (torch.cat([t[..., :start, :], t[..., stop:, :]], -2) for t in (X, y, weights))
        errors = errors + errors_of(slice(start, stop), *trained(*rest))
    slopes = basis @ (filters.mT.take_along_dim(errors.argmin(-2, keepdim=True), -1) * coef)
    return errors / weights.sum(-2, keepdim=True), slopes, y_mean - x_mean @ slopes


def scikit_learn(X, y, ridges):
    errors = -RidgeCV(ridges.numpy(), alpha_per_target=True).fit(X, y).best_score_
    return (torch.from_numpy(np.reshape(errors, (1, -1))),)


def has_same_errors(model, answer):
    """The least for each target."""
    ours = model.cv_mse.amin(0).flatten()
    return torch.allclose(answer[0].amin(-2).flatten().to(ours.dtype), ours, RIGHT[ours.dtype], 0)


def measure(rng, numbers):
    count, folds = rng.choice([3, 10, 10, 30]), rng.choice([None, None, 5, 5, 10])

    def suits(case):
        return case.rows >= 20 and case.option != "ridge" and case.batch * case.rows * case.targets * count < numbers

    case = draw(rng, numbers, suits)
    X, y, weights = build(case)
    ridges, peers = torch.logspace(-2, 3, count, dtype=torch.float64), {}
    if case.batch == 1 and not folds and case.option == "plain" and case.dtype.itemsize > 2:
        peers["scikit-learn"] = partial(scikit_learn, X.numpy(), y.numpy(), ridges)
    X, y = case.held(X), case.held(y)
    peers |= in_each_dtype("torch eigh", case, partial(by_hand, case, X, y, weights, ridges, folds))
    ours = partial(tlr.ridge_cv, X, y, ridges, folds=folds, weights=weights, nan_policy=case.nan_policy)
    yield from race("ridge_cv", f"{case} {count} ridges, {folds or 'all'} folds", ours, peers, has_same_errors)
