"""`fit` and the model's methods, beside what a user would write by hand."""

from functools import partial

import numpy as np
import torch

import torchlinreg as tlr

from .cases import build, draw
from .timing import race

# How far a peer's answer may be from ours: a thousand times what we promise.
RIGHT = {torch.float32: 1e-3, torch.float64: 1e-8}


def tensor_of(held):
    """The peers start from what the caller holds, too. torch cannot solve in half precision."""
    if not torch.is_tensor(held):
        held = torch.from_dlpack(held if isinstance(held, np.ndarray) else np.asarray(held))
    return held if held.itemsize > 2 else held.float()


def centred(solve, case, X, y, weights):
    """(coef, intercept) from `solve` on the weighted, centred data."""
    X, y = tensor_of(X), tensor_of(y)
    y = y[..., None] if case.targets == 1 else y
    if case.option == "omit":
        weights, X = ~X.isnan().any(-1), X.nan_to_num()
    if weights is None:
        x_mean, y_mean = X.mean(-2, keepdim=True), y.mean(-2, keepdim=True)
        coef = solve(X - x_mean, y - y_mean)
    else:
        weights = weights.to(X.dtype)
        share, root = (weights / weights.sum(-1, keepdim=True))[..., None, :], weights.sqrt()[..., None]
        x_mean, y_mean = share @ X, share @ y
        coef = solve((X - x_mean) * root, (y - y_mean) * root)
    return coef, y_mean - x_mean @ coef


def breaks_lu(batch, size):
    """Whether torch's LU can hang, as it does on batches of large matrices once the threads have been set."""
    return batch > 1 and size >= 128


def solvers(case):
    ridge, wide = case.option == "ridge", case.rows <= case.features

    def normal(solve, eye, A, b):
        gram = A @ A.mT + 1 if wide else A.mT @ A  # centring leaves the rows' products singular along the ones
        gram = gram + eye(gram.shape[-1], dtype=gram.dtype) if ridge else gram
        return A.mT @ solve(gram, b) if wide else solve(gram, A.mT @ b)

    def lstsq(driver, A, b):
        return torch.linalg.lstsq(A, b, 1e-5 if A.itemsize == 4 else 1e-12, driver=driver).solution

    found = {
        "torch solve": partial(normal, torch.linalg.solve, torch.eye),
        "torch Cholesky": partial(normal, lambda G, b: torch.cholesky_solve(b, torch.linalg.cholesky(G)), torch.eye),
    }
    if breaks_lu(case.batch, min(case.rows, case.features)):
        del found["torch solve"]
    if not ridge:
        found |= {f"torch {driver}": partial(lstsq, driver) for driver in ("gels", "gelsy", "gelsd")}
    if not ridge and case.targets > 1:
        found["torch pinv"] = lambda A, b: torch.linalg.pinv(A, rtol=1e-5 if A.itemsize == 4 else 1e-12) @ b
    found["numpy solve"] = lambda A, b: torch.from_numpy(normal(np.linalg.solve, np.eye, A.numpy(), b.numpy()))
    return found


def by_hand(case, model, X, y, weights):
    """The model's methods as plain expressions, by name."""
    coef, intercept = model.coef.contiguous(), model.intercept.unsqueeze(-2) if case.targets > 1 else model.intercept
    if case.batch > 1 and case.targets == 1:
        coef, intercept = coef[..., None], intercept[..., None, None]
    product = torch.baddbmm if case.batch > 1 else torch.addmm if case.targets > 1 else torch.addmv
    axis = -1 if case.targets == 1 else -2
    weights = weights if weights is None or case.targets == 1 else weights[..., None]

    def predict():
        found = product(intercept, tensor_of(X), coef)
        return found[..., 0] if case.batch > 1 and case.targets == 1 else found

    def mean(values, keepdim=False):
        if weights is not None:
            return (values * weights).sum(axis, keepdim) / weights.sum(axis, keepdim)
        return values.nanmean(axis, keepdim) if case.option == "omit" else values.mean(axis, keepdim)

    def r2():
        target = tensor_of(y)
        residuals = target - predict()
        target = target + 0 * residuals if case.option == "omit" else target
        return 1 - mean(residuals.square_()) / mean((target - mean(target, True)).square_())

    return dict(predict=predict, mse=lambda: mean((tensor_of(y) - predict()).square_()), r2=r2)


def is_close(ours, theirs):
    return torch.allclose(ours, theirs, RIGHT[ours.dtype], RIGHT[ours.dtype], equal_nan=True)


def has_same_coef(model, answer):
    coef = model.coef.reshape(answer[0].shape)
    return ((answer[0] - coef).norm(dim=-2) <= RIGHT[coef.dtype] * (1 + coef.norm(dim=-2))).all()


def measure(rng, numbers):
    case = draw(rng, numbers)
    X, y, weights = build(case)
    X, y, options = case.held(X), case.held(y), dict(weights=weights, nan_policy=case.nan_policy)
    fit = partial(tlr.fit, X, y, ridge=float(case.option == "ridge"), **options)
    peers = {name: partial(centred, solve, case, X, y, weights) for name, solve in solvers(case).items()}
    yield from race("fit", case, fit, peers, has_same_coef)
    model = fit()
    for name, peer in by_hand(case, model, X, y, weights).items():
        ours = partial(model.predict, X) if name == "predict" else partial(getattr(model, name), X, y, **options)
        yield from race(name, case, ours, {"torch by hand": peer}, is_close)
