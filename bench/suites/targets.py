"""One design with many targets. Errors are the worst target's slopes', against the pseudo-inverse in float64."""

from functools import partial

import numpy as np
import torch

import torchlinreg as tlr

from ..cases import Case, Floor, Job

CHECKED = 16  # targets of each case whose answers are checked
TOLERANCES = {"float32": 1e-6, "float64": 1e-12}
# From some 20 features on, both sides are one matrix product at the processor's limit, and ours is always in float64.
PINV_FLOORS = {"float32": 0.7, "float64": 1}


def slopes(X, y):
    X, y = X.double(), y.double()
    return torch.linalg.pinv(X - X.mean(0), rtol=1e-10) @ (y - y.mean(0))


def worst(found, wanted):
    gap = torch.as_tensor(found)[: len(wanted), :CHECKED] - wanted
    return (gap.norm(dim=0) / wanted.norm(dim=0)).max().item()


def data(rows, features, targets, dtype):
    X = torch.randn(rows, features, dtype=getattr(torch, dtype))
    return X, torch.rand(rows, targets, dtype=X.dtype).addmm_(X, torch.randn(features, targets, dtype=X.dtype))


def complete(*shape):
    X, y = data(*shape)
    A = torch.cat([X, torch.ones_like(X[:, :1])], 1)  # which the peers get for free
    return Job([X, y], partial(worst, wanted=slopes(X, y[:, :CHECKED])), (X, y, A))


def by_pinv(data, library):
    y, A = (t.numpy() if library is np else t for t in data[1:])
    return lambda: library.linalg.pinv(A) @ y


def one_nan(*shape):
    """The first target lacks the first row. A model is checked against the rows that it says it has used."""
    X, y = data(*shape)
    spoilt, wanted = y.clone(), slopes(X, y[:, :CHECKED])
    spoilt[0, 0], without = torch.nan, torch.cat([slopes(X[1:], y[1:, :1]), wanted[:, 1:]], 1)
    return Job([X, y], lambda m: worst(m.coef, wanted if m.n_rows.min() == len(X) else without), (X, y, spoilt))


PINV = {
    "tlr": lambda data: lambda: tlr.fit(*data[:2]).coef,
    "pinv(X) @ y, NumPy": partial(by_pinv, library=np),
    "pinv(X) @ y, torch": partial(by_pinv, library=torch),
}
NAN = {
    "tlr, one NaN": lambda data: partial(tlr.fit, data[0], data[2], nan_policy="omit"),
    "tlr, clean data": lambda data: partial(tlr.fit, *data[:2]),
}


def cases(dtype):
    for rows, features in (640, 7), (350, 24), (260, 64):
        floor = Floor(f"70,000 targets, {dtype}", "tlr", ("pinv",), PINV_FLOORS[dtype])
        build = partial(complete, rows, features, 70_000, dtype)
        yield Case(f"{rows}×{features}, 70,000 targets, {dtype}", build, PINV, TOLERANCES[dtype], [floor])
    floor = Floor(f"one NaN among 200 targets, {dtype}", "tlr, one NaN", ("tlr, clean data",), 1 / 3)
    build = partial(one_nan, 350, 4400, 200, dtype)
    yield Case(f"350×4,400, 200 targets, {dtype}", build, NAN, TOLERANCES[dtype], [floor])


CASES = [*cases("float32"), *cases("float64")]
