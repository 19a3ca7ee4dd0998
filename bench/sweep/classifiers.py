"""`fit_logistic`, `fit_perceptron` and their models' methods, beside scikit-learn and loops written by hand."""

import warnings
from functools import partial

import numpy as np
import torch
from sklearn import config_context
from sklearn.linear_model import LogisticRegression

import torchlinreg as tlr

from .cases import build, draw
from .fit import RIGHT, breaks_lu, by_hand, is_close, tensor_of
from .summary import MAX_LOOP, regressors
from .timing import race

POCKET_STEPS = 200


def newton(xp, dtype, case, X, y, weights, ridge):
    """The slopes (B, D) from full Newton steps, in the array library `xp`."""
    A, weights = regressors(case, X, weights)
    A, y, weights = (
        A.to(dtype),
        tensor_of(y).to(dtype)[..., None],
        1.0 if weights is None else weights.to(dtype)[..., None],
    )
    penalty = ridge * (torch.arange(A.shape[-1]) > 0).to(dtype)[:, None]
    A, y, weights, penalty = (t.numpy() if xp is np and torch.is_tensor(t) else t for t in (A, y, weights, penalty))
    params, diagonal = xp.zeros_like(A[..., :1, :].mT), xp.diag(penalty[:, 0])
    for _ in range(25):
        chances = 1 / (1 + xp.exp(-(A @ params)))
        curvature = (A * (weights * chances * (1 - chances))).mT @ A + diagonal
        step = xp.linalg.solve(curvature, A.mT @ (weights * (y - chances)) - penalty * params)
        params = params + step
        if abs(step).max() < RIGHT[torch.promote_types(case.dtype, torch.float32)] ** 0.5:
            break
    return params[..., 1:, 0]


def scikit_learn(solver, tol, case, X, y, weights, ridge):
    X, y = tensor_of(X).reshape(case.batch, case.rows, -1), tensor_of(y).reshape(case.batch, -1)
    if case.option == "omit":
        weights, X = ~X.isnan().any(-1), X.nan_to_num()
    weights = [None] * case.batch if weights is None else weights.reshape(y.shape).to(X.dtype).numpy()
    model = LogisticRegression(C=1 / ridge if ridge else np.inf, solver=solver, tol=tol)
    with config_context(assume_finite=True, skip_parameter_validation=True), warnings.catch_warnings(action="ignore"):
        return np.stack([model.fit(*data).coef_[0] for data in zip(X.numpy(), y.numpy(), weights, strict=True)])


def has_same_coef(model, coef):
    gaps = (torch.as_tensor(coef).reshape(model.coef.shape) - model.coef).norm(dim=-1)
    return (gaps <= RIGHT[model.coef.dtype] * (1 + model.coef.norm(dim=-1))).all()


def pocket(xp, case, X, y, weights):
    """The least errors (B,) of the textbook's pocket algorithm, started from the regression."""
    A, weights = regressors(case, X, weights)
    lines = (A * (2 * tensor_of(y).to(A.dtype) - 1)[..., None]).reshape(case.batch, case.rows, -1)
    weights = torch.ones(case.batch, case.rows, dtype=A.dtype) if weights is None else weights.reshape(case.batch, -1)
    lines, weights, problems = xp.asarray(lines), xp.asarray(weights), xp.arange(case.batch)
    if case.rows <= case.features:
        plane = lines.mT @ xp.linalg.pinv(lines @ lines.mT, hermitian=True).sum(2)[..., None]
    else:
        plane = xp.linalg.pinv(lines.mT @ lines, hermitian=True) @ lines.sum(1)[..., None]
    best, least = plane, weights.sum(1)
    for _ in range(POCKET_STEPS + 1):
        wrong = ((lines @ plane)[..., 0] <= 0) * weights
        errors = wrong.sum(1)
        best, least = xp.where((errors < least)[:, None, None], plane, best), xp.minimum(errors, least)
        if not least.any():
            break
        plane = plane + 0.01 * lines[problems, wrong.argmax(1)][..., None]
    return least


def methods(case, model, X, y, weights):
    """The model's methods as plain expressions, by name."""
    scores = by_hand(case, model, X, y, weights)["predict"]

    def mean(losses):
        if weights is not None:
            return (losses * weights).sum(-1) / weights.sum(-1)
        return losses.nanmean(-1) if case.option == "omit" else losses.mean(-1)

    def error():
        found = scores()
        wrong = ((found > 0) != tensor_of(y)).to(found.dtype)
        return mean(wrong + 0 * found if case.option == "omit" else wrong)

    def cross_entropy():
        found = scores()
        return mean(
            torch.nn.functional.binary_cross_entropy_with_logits(found, tensor_of(y).to(found.dtype), reduction="none")
        )

    labels = {} if case.option == "omit" else dict(predict=lambda: (scores() > 0).to(model.classes.dtype))
    return labels | dict(predict_proba=lambda: scores().sigmoid_(), error=error, cross_entropy=cross_entropy)


def measure(rng, numbers):
    case = draw(
        rng, numbers, lambda case: case.targets == 1 and case.rows >= 12 and case.batch * case.features**2 < numbers
    )
    X, scores, weights = build(case)
    scores = scores.float() - scores.float().mean(-1, keepdim=True)
    y = (2 * scores / scores.std(-1, keepdim=True)).sigmoid().bernoulli()
    y[..., 0], y[..., 1] = 0, 1
    X, y = case.held(X), case.held(y.to(rng.choice([torch.bool, torch.int64, torch.float32])))
    options = dict(weights=weights, nan_policy=case.nan_policy)
    ridge = float(case.option == "ridge" or case.rows < 10 * case.features + 50 or case.design == "ill")
    libraries = [np] if breaks_lu(case.batch, case.features) else [torch, np]
    peers = {f"{xp.__name__} {dtype}": partial(newton, xp, dtype) for xp in libraries for dtype in RIGHT}
    if case.batch <= MAX_LOOP:
        tol = 1e-8 if case.dtype is torch.float64 else 1e-4
        peers |= {f"{solver}": partial(scikit_learn, solver, tol) for solver in ("lbfgs", "newton-cholesky")}
    fit = partial(tlr.fit_logistic, X, y, ridge=ridge, **options)
    with np.errstate(all="ignore"):
        peers = {name: partial(peer, case, X, y, weights, ridge) for name, peer in peers.items()}
        yield from race("fit_logistic", f"{case} {ridge=}", fit, peers, has_same_coef)
    model = fit()
    for name, peer in methods(case, model, X, y, weights).items():
        ours = partial(getattr(model, name), X, **{} if name.startswith("predict") else dict(y=y, **options))
        check = (lambda a, b: (a != b).float().mean() < 1e-3) if name == "predict" else is_close
        yield from race(f"classifier {name}", case, ours, {"torch by hand": peer}, check)
    if case.batch * case.rows * (case.features + 4) < numbers // 4:
        fit = partial(tlr.fit_perceptron, X, y, max_steps=POCKET_STEPS, **options)
        peers = {xp.__name__: partial(pocket, xp, case, X, y, weights) for xp in (torch, np)}
        yield from race("fit_perceptron", case, fit, peers, lambda *answers: True)
