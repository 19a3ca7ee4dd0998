"""Standard errors for groups and windows, a gap among many targets, and a fit after each row."""

from functools import partial

import numpy as np
import torch

import torchlinreg as tlr

from ..cases import Case, Floor, Job

ROWS, GROUPS, WINDOW = 1_000_000, 10_000, 250
PIECE_ROWS, FIRST_ROWS, LATER_ROWS = 1000, 2000, 600


def table(features):
    X = torch.randn(ROWS, features, dtype=torch.float64)
    return X, X.sum(1) + 1 + torch.randn(ROWS, dtype=torch.float64)


def standard_errors(X, y):
    """By QR of the rows themselves."""
    R = np.linalg.qr(np.c_[np.ones(len(X)), X, y], mode="r")
    return abs(R[-1, -1]) / (len(X) - len(R) + 1) ** 0.5 * np.linalg.norm(np.linalg.inv(R[:-1, :-1]), axis=1)


def job(X, y, places, rows, *more):
    want = np.stack([standard_errors(X[some], y[some]) for some in rows])
    return Job([X, y, *more], lambda result: np.abs(np.asarray(result[1])[places] / want - 1).max(), (X, y, *more))


def grouped(features):
    groups, places = torch.randint(GROUPS, (ROWS,)), list(range(0, GROUPS, 1000))
    return job(*table(features), places, [groups == g for g in places], groups)


def windowed(features):
    places = list(range(ROWS - 1, WINDOW, -100_000))
    return job(*table(features), places, [slice(t + 1 - WINDOW, t + 1) for t in places])


def from_sums(X, y, add_up):
    """The parameters and their errors. `add_up` takes a product for each row, and gives its sum for each fit."""
    columns = [np.ones(len(X)), *np.ascontiguousarray(X.T), y]
    sums = {(i, j): add_up(a * b if i else b) for i, a in enumerate(columns) for j, b in enumerate(columns) if i <= j}
    order = range(len(columns))
    moments = np.array([[sums[min(i, j), max(i, j)] for j in order] for i in order]).transpose(2, 0, 1)
    inverse, right = np.linalg.inv(moments[:, :-1, :-1]), moments[:, :-1, -1]
    params = np.einsum("bij,bj->bi", inverse, right)
    variance = (moments[:, -1, -1] - np.einsum("bi,bi->b", params, right)) / (moments[:, 0, 0] - len(columns) + 1)
    return params, np.sqrt(variance[:, None] * np.einsum("bii->bi", inverse))


def by_bincount(data):
    X, y, groups = (t.numpy() for t in data)
    return partial(from_sums, X, y, partial(np.bincount, groups))


def by_cumsum(data):
    def window_sums(products):
        sums = products.cumsum()
        sums[WINDOW:] -= sums[:-WINDOW]
        sums[: WINDOW - 1] = sums[WINDOW - 1]  # so that the first windows are not singular
        return sums

    return partial(from_sums, *(t.numpy() for t in data), window_sums)


def errors(summarize, data):
    def call():
        summary = summarize(*data)
        return summary.params, summary.stderr

    return call


def many_targets(rows, features):
    X = torch.randn(rows, features, dtype=torch.float64)
    clean = X.sum(1, keepdim=True) + torch.randn(rows, 1000, dtype=torch.float64)
    y, used = clean.clone(), torch.arange(rows) != rows // 5
    y[~used, 617] = torch.nan
    want = np.stack([standard_errors(X, y[:, 3]), standard_errors(X[used], y[used, 617])], 1)
    return Job([X, y], lambda stderr: np.abs(stderr[:, [3, 617]].numpy() / want - 1).max(), (X, y, clean))


def at_once(X, y):
    return tlr.summarize(X, y, nan_policy="omit").stderr


def in_pieces(X, y):
    accumulator = tlr.Accumulator(nan_policy="omit")
    for piece in zip(X.split(PIECE_ROWS), y.split(PIECE_ROWS), strict=True):
        accumulator.update(*piece)
    return accumulator.summarize().stderr


def one_gap(what, call, rows, features):
    name = f"{what} of {rows:,}×{features}, one NaN in 1,000 targets"
    contenders = {
        "tlr": lambda data: partial(call, *data[:2]),
        "without the NaN": lambda data: partial(call, data[0], data[2]),
    }
    floor = Floor(name, "tlr", ("without the NaN",), 1 / 3)
    return Case(name, partial(many_targets, rows, features), contenders, 1e-10, [floor])


def arriving(features):
    X = torch.randn(FIRST_ROWS + LATER_ROWS, features, dtype=torch.float64)
    y = X.sum(1) + 1 + torch.randn(len(X), dtype=torch.float64)
    want = tlr.fit(X, y, solver="lstsq").coef.numpy()
    return Job([X, y], lambda coef: np.abs(np.asarray(coef) / want - 1).max(), (X, y))


def row_by_row(data):
    first = tlr.Accumulator().update(*(t[:FIRST_ROWS] for t in data))
    rows = list(zip(*(t[FIRST_ROWS:].split(1) for t in data), strict=True))

    def call():
        accumulator = tlr.Accumulator().merge(first)
        return [accumulator.update(*row).fit() for row in rows][-1].coef

    return call


def by_fresh_cholesky(data):
    A, y = torch.nn.functional.pad(data[0], (1, 0), value=1.0), data[1][:, None]
    first = [A[:FIRST_ROWS].T @ t[:FIRST_ROWS] for t in (A, y)]

    def call():
        gram, right = (t.clone() for t in first)
        for a, value in zip(A[FIRST_ROWS:], y[FIRST_ROWS:], strict=True):
            params = torch.cholesky_solve(right.addr_(a, value), torch.linalg.cholesky(gram.addr_(a, a)))
        return params[1:, 0]

    return call


def case(name, build, ours, peer, contender, floor):
    return Case(name, build, {"tlr": ours, peer: contender}, 1e-10, [Floor(name, "tlr", (peer,), floor)])


CASES = [
    *(
        case(
            f"errors of 10,000 groups, 1,000,000×{d}", partial(grouped, d),
            partial(errors, tlr.summarize_groups), "bincount", by_bincount, 3,
        )
        for d in (3, 4)
    ),
    *(
        case(
            f"errors of windows of {WINDOW}, 1,000,000×{d}", partial(windowed, d),
            partial(errors, partial(tlr.summarize_rolling, window=WINDOW)), "cumulative sums", by_cumsum, 2,
        )
        for d in (3, 4)
    ),
    *(one_gap("errors", at_once, *shape) for shape in [(2000, 20), (5000, 60)]),
    *(one_gap("a stream", in_pieces, *shape) for shape in [(10_000, 20), (20_000, 60)]),
    case(
        f"a fit after each of {LATER_ROWS} rows, 500 features", partial(arriving, 500),
        row_by_row, "an outer product and Cholesky", by_fresh_cholesky, 1 / 1.5,
    ),
]  # fmt: skip
