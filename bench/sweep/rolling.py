"""`fit_rolling` and its model's methods, beside polars-ols and differences of cumulative sums."""

from functools import partial

import torch

import torchlinreg as tlr

from .by_hand import design, has_same_slopes, in_each_dtype, polars_frame, polars_slopes, solve, suits_polars
from .cases import build, draw, size
from .fit import is_close, tensor_of
from .timing import race


def cumulative(case, X, y, weights, window, dtype):
    A, weighted, y = design(case, X, y, weights, dtype)
    sums = (weighted[..., None] * torch.cat([A, y], -1)[..., None, :]).cumsum_(-3)
    if window:
        sums[..., window:, :, :] = sums[..., window:, :, :] - sums[..., :-window, :, :]
    return solve(case, *sums.tensor_split([A.shape[-1]], -1))


def with_polars(X, y, window):
    frame, target, features = polars_frame(X, y)
    fit = target.rolling_ols(*features, window_size=window or len(X), add_intercept=True, mode="coefficients")
    return lambda: polars_slopes(frame.select(fit))


def methods(case, model, X, y, weights):
    """With a lag of 1, as in a backtest."""
    axis = int(case.batch > 1)
    coef, intercept = (t.narrow(axis, 0, case.rows - 1).contiguous() for t in (model.coef, model.intercept))

    def predict():
        rows = tensor_of(X)[..., 1:, :]
        later = torch.linalg.vecdot(rows if case.targets == 1 else rows[..., None], coef, dim=axis + 1) + intercept
        return torch.cat([torch.full_like(later.narrow(axis, 0, 1), torch.nan), later], axis)

    def mse():
        squares = (tensor_of(y) - predict()).square_()
        if weights is None:
            return squares.nanmean(axis)
        counted = (weights if case.targets == 1 else weights[..., None]) * ~squares.isnan()
        return (squares * counted).nansum(axis) / counted.sum(axis)

    return dict(predict=predict, mse=mse)


def measure(rng, numbers):
    def suits(case):
        sums = case.batch * case.rows * (case.features + 1) * (case.features + 1 + case.targets)
        return case.rows > 4 * case.features + 20 and sums < numbers

    case = draw(rng, numbers, suits)
    X, y, weights = build(case)
    least = 2 * case.features + 4
    window = rng.choice([None, *[least + size(rng, min(case.rows // 2, 5000))] * 4])
    peers = {"polars-ols": with_polars(X, y, window)} if suits_polars(case) else {}
    X, y, options = case.held(X), case.held(y), dict(weights=weights, nan_policy=case.nan_policy)
    peers |= in_each_dtype("torch cumsum", case, partial(cumulative, case, X, y, weights, window))
    fit = partial(tlr.fit_rolling, X, y, window, min_rows=least, ridge=float(case.option == "ridge"), **options)
    label = f"{case} window {window}"
    yield from race("fit_rolling", label, fit, peers, has_same_slopes)
    model = fit()
    ours = dict(predict=partial(model.predict, X, 1), mse=partial(model.mse, X, y, 1, **options))
    for name, peer in methods(case, model, X, y, weights).items():
        yield from race(f"rolling {name}", label, ours[name], {"torch by hand": peer}, is_close)
