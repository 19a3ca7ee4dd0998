"""Groups and windows of long tables, against a few lines of NumPy. Errors are the largest in some sampled slopes.

The peers for windows take differences of running sums. The case after a spike shows what that costs them.
"""

from functools import partial

import numpy as np
import torch

import torchlinreg as tlr

from ..cases import Case, Floor, Job

F64 = torch.float64
ROWS, GROUPS, STOCKS, WINDOW, HALFLIFE = 1_000_000, 10_000, 400, 250, 60
# One row is this many times too large, as when a price is entered in the wrong unit.
SPIKE = 1e8


def series(rows, features, dtype=F64):
    X = torch.randn(rows, features, dtype=dtype)
    return X, X.sum(1) + 1 + torch.randn(rows, dtype=dtype)


def slopes(X, y, weights=None):
    roots = torch.ones_like(y) if weights is None else weights.sqrt()
    design = torch.cat([X, torch.ones_like(X[:, :1])], 1) * roots[:, None]
    return torch.linalg.lstsq(design, (y * roots)[:, None], driver="gelsd").solution[:-1, 0]


def sampled_error(places, want):
    """The error of a model, an array of slopes or a polars frame of coefficients, at these places of its batch."""
    want = torch.stack(want).numpy()

    def error(result):
        if isinstance(result, tlr.LinearModel):
            result = result.coef.numpy()
        elif not isinstance(result, np.ndarray):
            frame = (result.sort("group") if "group" in result.columns else result).unnest("coefficients")
            result = frame.select(f"x{j}" for j in range(want.shape[1])).to_numpy()
        return float(np.nan_to_num(np.abs(result[places] - want).max(), nan=np.inf))

    return error


def job(X, y, places, rows, **options):
    """The data is that of our call: X, y and the keyword arguments."""
    inputs = [X, y, *(value for value in options.values() if isinstance(value, torch.Tensor))]
    return Job(inputs, sampled_error(places, [slopes(X[some], y[some]) for some in rows]), (X, y, options))


def late_rows(rows, first=0):
    first = max(first, rows // 2)
    return list(range(rows - 1, first, -((rows - first) // 7)))


def grouped(rows, features, count):
    groups, places = torch.randint(count, (rows,)), list(range(0, count, count // 20))
    return job(*series(rows, features), places, [groups == g for g in places], groups=groups)


def windowed(rows, features, window, spike=1.0):
    (X, y), places = series(rows, features), late_rows(rows, window or 0)
    X[1000] *= spike
    return job(X, y, places, [slice(max(0, t + 1 - (window or rows)), t + 1) for t in places], window=window)


def panel(features):
    """The stocks' rows interleave at random, and those of each are in order."""
    groups, places = torch.randint(STOCKS, (ROWS,)), late_rows(ROWS)
    rows = [(groups[: t + 1] == groups[t]).nonzero()[-WINDOW:, 0] for t in places]
    return job(*series(ROWS, features), places, rows, window=WINDOW, groups=groups)


def ticks(features):
    """Irregular times with ties, in no order. A span holds some 250 rows."""
    times, places, span = torch.randint(10 * ROWS, (ROWS,)), late_rows(ROWS), 10 * WINDOW
    rows = [(times > times[t] - span) & (times <= times[t]) for t in places]
    return job(*series(ROWS, features), places, rows, times=times, span=span)


def decaying(features):
    (X, y), places, ages = series(ROWS, features), late_rows(ROWS), torch.arange(100 * HALFLIFE, dtype=F64).flip(0)
    rows = [slice(t + 1 - len(ages), t + 1) for t in places]
    want = [slopes(X[some], y[some], 0.5 ** (ages / HALFLIFE)) for some in rows]
    return Job([X, y], sampled_error(places, want), (X, y, dict(halflife=HALFLIFE)))


def betas(spike=1.0):
    X, y = (t.unflatten(0, (500, 4000)) for t in series(500 * 4000, 1))
    X[:, 1000] *= spike
    places = list(range(0, 500, 50)), list(range(3999, 2000, -200))
    want = [slopes(X[b, t + 1 - WINDOW : t + 1], y[b, t + 1 - WINDOW : t + 1]) for b, t in zip(*places, strict=True)]
    return Job([X, y], sampled_error(places, want), (X, y, dict(window=WINDOW)))


def ours(fit):
    return lambda data: partial(fit, *data[:2], **data[2])


def from_sums(X, y, add_up, wanted=slice(None)):
    """The slopes by the normal equations. `add_up` takes a product for each row, and gives its sum for each fit.

    Only the `wanted` fits have enough rows to be solved.
    """
    columns, terms = [np.ones(len(X)), *np.ascontiguousarray(X.T), y], X.shape[1] + 1
    pairs = [(i, j) for i in range(terms) for j in range(i, terms + 1)]
    sums = {(i, j): add_up(columns[i] * columns[j] if i else columns[j]) for i, j in pairs}
    moments = np.array([[sums[min(i, j), max(i, j)][wanted] for j in range(terms + 1)] for i in range(terms)])
    found = np.full((len(sums[0, 0]), terms - 1), np.nan)
    found[wanted] = np.linalg.solve(moments[:, :-1].transpose(2, 0, 1), moments[:, -1:].transpose(2, 0, 1))[:, 1:, 0]
    return found


def by_bincount(data):
    return partial(from_sums, data[0].numpy(), data[1].numpy(), partial(np.bincount, data[2]["groups"].numpy()))


def between(starts, stops, products):
    """The sums of these runs of rows."""
    sums = np.zeros(len(products) + 1)
    np.cumsum(products, out=sums[1:])
    return sums[stops] - sums[starts]


def in_windows(window, products):
    sums = products.cumsum()
    if window:
        sums[window:] -= sums[:-window]
    return sums


def by_cumulative_sums(data):
    """For the windows of one series whose rows are in order."""
    X, y, window = data[0].numpy(), data[1].numpy(), data[2]["window"]
    return partial(from_sums, X, y, partial(in_windows, window), slice((window or 2 * X.shape[1]) - 1, None))


def by_sorting_groups(data):
    (X, y), groups, window = (t.numpy() for t in data[:2]), data[2]["groups"].numpy(), data[2]["window"]

    def fit():
        order = groups.astype(np.int16).argsort(kind="stable")  # by radix, for such narrow keys
        labels, found = groups[order], np.empty(X.shape)
        found[order] = from_sums(X.take(order, 0), y[order], partial(in_windows, window), slice(window - 1, None))
        found[order[window - 1 :][labels[window - 1 :] != labels[: 1 - window]]] = np.nan
        return found

    return fit


def by_sorting_times(data):
    (X, y), times, span = (t.numpy() for t in data[:2]), data[2]["times"].numpy(), data[2]["span"]

    def fit():
        order, found = times.argsort(), np.empty(X.shape)
        starts, stops = (np.searchsorted(times[order], times[order] - back, "right") for back in (span, 0))
        wanted = slice(int(np.argmax(stops - starts > 2 * X.shape[1])), None)
        found[order] = from_sums(X.take(order, 0), y[order], partial(between, starts, stops), wanted)
        return found

    return fit


def by_lfilter(data):
    from scipy.signal import lfilter

    add_up = partial(lfilter, [1.0], [1.0, -(0.5 ** (1 / data[2]["halflife"]))])
    return partial(from_sums, data[0].numpy(), data[1].numpy(), add_up, slice(2 * data[0].shape[1], None))


def by_cholesky(data):
    """For many features. The moments of a full window are the last one's, with a row added and a row subtracted."""
    from scipy.linalg import blas, lapack

    X, y, window = data[0].numpy(), data[1].numpy(), data[2]["window"]

    def fit():
        design, found = np.c_[np.ones(len(X)), X], np.full(X.shape, np.nan)
        gram, right = blas.dsyrk(1.0, design[: window - 1].T, lower=1), y[: window - 1] @ design[: window - 1]
        for t in range(window - 1, len(X)):
            gram, right = blas.dsyr(1.0, design[t], lower=1, a=gram, overwrite_a=1), right + y[t] * design[t]
            found[t], old = lapack.dposv(gram, right, lower=1)[1][1:], t + 1 - window
            gram, right = blas.dsyr(-1.0, design[old], lower=1, a=gram, overwrite_a=1), right - y[old] * design[old]
        return found

    return fit


def by_numbagg(data):
    from numbagg import move_cov, move_var

    x, y, window = data[0][..., 0].numpy(), data[1].numpy(), data[2]["window"]

    def fit():
        return (move_cov(x, y, window=window) / move_var(x, window=window))[..., None]

    fit()  # which compiles
    return fit


def case(name, build, fit, peer, contender, floor, label=None):
    floors = [Floor(label or name, "tlr", (peer,), floor)]
    return Case(name, build, {"tlr": ours(fit), peer: contender}, 1e-12, floors)


SUMS = "cumulative sums"
CASES = [
    *(
        case(f"1,000,000×{features}, {label}", partial(build, features), *contenders, label)
        for label, build, *contenders in [
            (f"{GROUPS:,} groups", partial(grouped, ROWS, count=GROUPS), tlr.fit_groups, "bincount", by_bincount, 4),
            (f"windows of {WINDOW} in {STOCKS} groups", panel, tlr.fit_rolling, SUMS, by_sorting_groups, 2),
            ("spans of time", ticks, tlr.fit_rolling, SUMS, by_sorting_times, 2),
            (f"a half-life of {HALFLIFE} rows", decaying, tlr.fit_rolling, "lfilter", by_lfilter, 3),
        ]
        for features in (3, 4)
    ),
    case("rolling betas of 500 series of 4,000", betas, tlr.fit_rolling, "numbagg", by_numbagg, 0.5),
    case("rolling betas, after a spike", partial(betas, SPIKE), tlr.fit_rolling, "numbagg", by_numbagg, 0.5),
    case(
        f"1,000,000×4, windows of {WINDOW}, after a spike", partial(windowed, ROWS, 4, WINDOW, SPIKE),
        tlr.fit_rolling, SUMS, by_cumulative_sums, 2,
    ),
    *(
        case(
            f"{rows:,}×{features}, windows of {window:,}", partial(windowed, rows, features, window),
            tlr.fit_rolling, "Cholesky", by_cholesky, 0.2,
        )
        for rows, features, window in [(3000, 260, 2100), (6000, 140, 700)]
    ),
]  # fmt: skip
