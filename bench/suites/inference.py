"""Standard errors for groups and windows, against a few lines of NumPy. Errors are relative, in sampled fits."""

from functools import partial

import numpy as np
import torch

import torchlinreg as tlr

from ..cases import Case, Floor, Job

ROWS, GROUPS, WINDOW = 1_000_000, 10_000, 250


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


def ours(summarize, data):
    def call():
        summary = summarize(*data)
        return summary.params, summary.stderr

    return call


def case(name, build, summarize, peer, contender, floor):
    contenders = {"tlr": partial(ours, summarize), peer: contender}
    return Case(name, build, contenders, 1e-10, [Floor(name, "tlr", (peer,), floor)])


CASES = [
    *(
        case(f"errors of 10,000 groups, 1,000,000×{d}", partial(grouped, d), tlr.summarize_groups, "bincount", by_bincount, 3)
        for d in (3, 4)
    ),
    *(
        case(
            f"errors of windows of {WINDOW}, 1,000,000×{d}", partial(windowed, d),
            partial(tlr.summarize_rolling, window=WINDOW), "cumulative sums", by_cumsum, 2,
        )
        for d in (3, 4)
    ),
]  # fmt: skip
