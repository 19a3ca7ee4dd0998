"""`fit_rolling`, its model's methods and `summarize_rolling`, beside polars-ols and differences of cumulative sums."""

from functools import partial

import torch
from scipy.signal import lfilter

import torchlinreg as tlr

from . import by_hand
from .by_hand import design, has_same_slopes, in_each_dtype, polars_frame, polars_slopes, solve, suits_polars
from .cases import build, draw, size
from .fit import is_close, tensor_of
from .timing import race


def in_windows(window, products):
    """Their sums over each window of rows (B, N, P, Q)."""
    sums = products.cumsum_(-3)
    if window:
        sums[..., window:, :, :] = sums[..., window:, :, :] - sums[..., :-window, :, :]
    return sums


def since(starts, products):
    sums = products.cumsum(-3)
    return sums - (sums - products).index_select(-3, starts)


def in_spans(times, span, products):
    return since(torch.searchsorted(times, times - span, right=True), products)


def in_groups(groups, window, products):
    labels, order = groups.sort(stable=True)
    starts = torch.searchsorted(labels, labels).maximum(torch.arange(len(groups)) - window + 1)
    return torch.empty_like(products).index_copy_(-3, order, since(starts, products.index_select(-3, order)))


def decayed(halflife, products):
    return torch.from_numpy(lfilter([1], [1, -(0.5 ** (1 / halflife))], products.numpy(), axis=-3))


def cumulative(add_up, case, X, y, weights, dtype):
    A, weighted, y = design(case, X, y, weights, dtype)
    sums = add_up(weighted[..., None] * torch.cat([A, y], -1)[..., None, :])
    return solve(case, *sums.tensor_split([A.shape[-1]], -1))


def cumulative_errors(case, X, y, window, dtype):
    return by_hand.standard_errors(in_windows(window, by_hand.products(case, X, y, dtype)))


def other_windows(rng, rows, length):
    """Our options for one kind of window, and how a peer adds up its rows."""
    times, groups = torch.randint(1, 4, (rows,)).cumsum(0), torch.randint(size(rng, rows // length), (rows,))
    return rng.choice([
        (dict(span=2 * length, times=times), partial(in_spans, times, 2 * length)),
        (dict(groups=groups, window=length), partial(in_groups, groups, length)),
        (dict(halflife=length), partial(decayed, length)),
    ])  # fmt: skip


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
    peers |= in_each_dtype("torch cumsum", case, partial(cumulative, partial(in_windows, window), case, X, y, weights))
    fit = partial(tlr.fit_rolling, X, y, min_rows=least, ridge=float(case.option == "ridge"), **options)
    label = f"{case} window {window}"
    yield from race("fit_rolling", label, partial(fit, window), peers, has_same_slopes)
    windows, add_up = other_windows(rng, case.rows, window or least)
    peers = in_each_dtype("sums by hand", case, partial(cumulative, add_up, case, X, y, weights))
    yield from race(f"fit_rolling with {next(iter(windows))}", label, partial(fit, **windows), peers, has_same_slopes)
    if by_hand.suits_errors(case):
        peers = in_each_dtype("torch cumsum", case, partial(cumulative_errors, case, X, y, window))
        summarize = partial(tlr.summarize_rolling, X, y, window, min_rows=least)
        yield from race("summarize_rolling", label, lambda: summarize().stderr, peers, by_hand.has_same_errors)
    model = fit(window)
    ours = dict(predict=partial(model.predict, X, 1), mse=partial(model.mse, X, y, 1, **options))
    for name, peer in methods(case, model, X, y, weights).items():
        yield from race(f"rolling {name}", label, ours[name], {"torch by hand": peer}, is_close)
