"""Integers are exact however far from zero they lie, in every call."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchlinreg as tlr
from tests.other_shapes import on_each_back_end  # noqa: F401
from tests.reference import NAN, assert_close, exact, randn
from tests.solvers.test_properties import seeded
from torchlinreg import sklearn as estimators

NOW = 1_700_000_000_000_000_123


def clocks(rows=40, start=NOW):
    """Times in whole nanoseconds beside a small column, the same measured from their start, and a target."""
    near = torch.stack([3 * torch.arange(rows) + torch.randint(3, (rows,)), torch.randint(-5, 6, (rows,))], 1)
    return near + torch.tensor([start, 0]), near.double(), near.double() @ randn(2) + randn(rows)


def assert_same(found, X, want, near, y, *more):
    assert_close(found.coef, want.coef)
    assert_close(found.predict(X, *more), want.predict(near, *more))
    assert_close(found.residuals(X, y, *more), want.residuals(near, y, *more))
    assert_close(found.r2(X, y, *more), want.r2(near, y, *more))


@seeded
@given(st.integers(-(2**63), 2**63 - 2**50), st.integers(0, 40), st.integers(0, 2**32))
def test_any_start_and_step(start, bits, seed):
    torch.manual_seed(seed)
    near, y, weights = torch.randint(100, (12, 2)) << bits, randn(12), torch.rand(12)
    X, weights[0] = near + start, 0
    X[0] = -(2**63)  # as NaT is
    truth = exact(near, y, weights)
    model = tlr.fit(X, y, weights=weights)
    assert truth.error(model.coef) <= 1e-13
    assert_close(model.residuals(X, y)[1:], truth.residuals(near, y)[1:], 1e-11)


def test_every_solver(fit, solver):
    X, near, y = clocks()
    assert_same(fit(X, y, solver=solver), X, tlr.fit(near, y), near, y)


def test_batches_unsigned_integers_and_descent():
    X, near, y = clocks()
    both, want = torch.stack([X, X - torch.tensor([2 * NOW, 0])]), tlr.fit(near, y)
    assert_close(tlr.fit(both, y[None]).predict(both), want.predict(near).expand(2, -1))
    assert_close(torch.func.vmap(tlr.fit)(both, y.expand(2, -1)).coef[1], want.coef)
    huge = near.numpy().astype(np.int64).view(np.uint64) + np.array([2**64 - 1001, 5], dtype=np.uint64)
    assert_close(tlr.fit(huge, y).predict(huge), want.predict(near))
    assert_close(tlr.fit(X, y, solver="gd").predict(X), want.predict(near), 1e-4)
    weights = torch.rand(40).double().requires_grad_()
    found, wanted = (torch.autograd.grad(tlr.fit(t, y, weights=weights).mse(t, y), weights)[0] for t in (X, near))
    assert_close(found, wanted)


def test_times_as_the_target():
    X, near, y = clocks()
    model, want = tlr.fit(y[:, None], X[:, 0]), tlr.fit(y[:, None], near[:, 0])
    assert_close(model.coef, want.coef)
    assert_close(model.residuals(y[:, None], X[:, 0]), want.residuals(y[:, None], near[:, 0]))
    assert_close(model.r2(y[:, None], pd.Series(X[:, 0], dtype="Int64")), want.r2(y[:, None], near[:, 0]))
    assert abs(model.intercept - want.intercept - NOW) <= 512


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frames(library):
    X, near, y = clocks()
    frame = library({"x": near[:, 1].numpy(), "t": X[:, 0].numpy()})
    assert_same(tlr.fit(frame, y), frame, tlr.fit(near.flip(1), y), near.flip(1), y)
    assert_close(tlr.fit([frame, frame], y[None]).coef[1], tlr.fit(near.flip(1), y).coef)


def test_a_column_with_nulls():
    X, near, y = clocks()
    frame = pl.DataFrame({"t": [None, *X[1:, 0].tolist()], "n": X[:, 1].numpy()})
    assert_close(tlr.fit(frame, y, nan_policy="omit").coef, tlr.fit(near[1:], y[1:]).coef)


def test_groups_that_lie_years_apart(on):
    (X, near, y), groups = clocks(), torch.arange(40) % 3
    X[:, 0] += groups * 10**17
    assert_same(on(tlr.fit_groups)(X, y, groups), X, tlr.fit_groups(near, y, groups), near, y, groups)


@pytest.mark.parametrize("window, jump", [(None, 0), (7, 0), (7, 10**17)])
def test_windows(on, window, jump):
    (X, near, y), weights = clocks(), (torch.arange(40) % 7 != 0) * 0.5
    X[19:, 0] += jump
    found, want = (on(tlr.fit_rolling)(t, y, window, weights=weights, min_rows=5) for t in (X, near))
    times = [t for t in range(40) if not (jump and 19 <= t < 25)]
    assert_close(found.coef[times], want.coef[times])
    assert_close(found.predict(X)[times], want.predict(near)[times])
    assert torch.equal(found.n_rows, want.n_rows)


@pytest.mark.parametrize("nan_policy", ["raise", "omit"])
def test_streams_that_are_saved_and_merged(nan_policy):
    (X, near, y), file = clocks(), io.BytesIO()
    y = torch.stack([y, -y], 1)
    y[3, 1] = NAN if nan_policy == "omit" else 0
    frame, first = pd.DataFrame({"t": X[:, 0], "x": near[:, 1]}), tlr.Accumulator(nan_policy=nan_policy)
    for rows in slice(1), slice(1, 20):
        first.update(frame[rows], y[rows])
    torch.save(tlr.Accumulator(nan_policy=nan_policy).update(frame[["x", "t"]][20:], y[20:]), file)
    file.seek(0)
    model, want = first.merge(torch.load(file)).fit(), tlr.fit(near, y, nan_policy=nan_policy)
    assert_close(model.coef, want.coef)
    assert_close(model.predict(frame), want.predict(near))


def test_cross_validation_and_the_classifiers():
    X, near, y = clocks()
    found, want = (tlr.ridge_cv(t, y, [0.1, 10.0]) for t in (X, near))
    assert_same(found, X, want, near, y)
    assert_close(found.cv_mse, want.cv_mse)
    labels = (y + 40 * randn(40) > y.mean()).long()
    for call in tlr.fit_logistic, tlr.fit_perceptron:
        found, want = call(X, labels), call(near, labels)
        assert_close(found.decision_function(X), want.decision_function(near), 1e-7)
        assert found.error(X, labels) == want.error(near, labels) and found.predict(X).dtype is torch.int64


def test_without_an_intercept_a_slope_is_right_or_refused():
    X, _, y = clocks()
    with pytest.raises(ValueError, match="column 0 of X holds integers that lie too close together"):
        tlr.fit(X, y, intercept=False)
    for design in X[:, :1], X + torch.arange(40)[:, None] * torch.tensor([10**14, 0]):
        assert_close(tlr.fit(design, y, intercept=False).coef, tlr.fit(design.double(), y, intercept=False).coef)


@pytest.mark.parametrize("kind", ["array", "pandas", "polars"])
@pytest.mark.parametrize("name, options", [("LinearRegression", {}), ("RidgeCV", {}), ("RidgeCV", dict(cv=3))])
def test_the_estimators(kind, name, options):
    X, near, y = (t.numpy() for t in clocks())
    X = dict(pandas=pd.DataFrame, polars=pl.DataFrame)[kind](dict(t=X[:, 0], x=near[:, 1])) if kind != "array" else X
    found, want = (getattr(estimators, name)(**options).fit(design, y) for design in (X, near))
    assert_close(found.coef_, want.coef_)
    assert_close(found.predict(X), want.predict(near))
