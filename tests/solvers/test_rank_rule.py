"""The rank rule in every call: each column's own dtype, steps of rounding, and heavy rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchlinreg as tlr
from tests.reference import F32, F64, assert_close, exact, randn
from tests.solvers.test_properties import seeded


def streamed(X, y, weights=None, size=150, **options):
    accumulator = tlr.Accumulator()
    for start in range(0, len(X), size):
        accumulator.update(*(None if t is None else t[start : start + size] for t in (X, y, weights)))
    return tlr.Accumulator().load_state_dict(accumulator.state_dict()).fit(**options)


def projected(X, y, **options):
    model = tlr.fit(X, y[:, None].expand(-1, 3000), **options)
    return model.coef[:, 0], model.rank.flatten()[0]


def of_model(fit):
    def call(*data, **options):
        model = fit(*data, **options)
        return model.coef, model.rank

    return call


# Each gives the slopes and the rank of all the rows.
CALLS = {
    "fit": of_model(tlr.fit),
    "lstsq": of_model(lambda *data, **options: tlr.fit(*data, solver="lstsq", **options)),
    "many targets": projected,
    "groups": of_model(lambda X, y, **options: tlr.fit_groups(X, y, torch.zeros(len(y), dtype=int), **options)[0]),
    "windows": of_model(lambda X, y, **options: tlr.fit_rolling(X, y, **options)[-1]),
    "stream": of_model(streamed),
    "recorded": of_model(lambda X, y, **options: tlr.fit(X, y.clone().requires_grad_(), **options)),
    "cross-validation": of_model(lambda X, y, **options: tlr.ridge_cv(X, y, [0.0], **options)),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def mixed_frame(rows=200):
    """Only rounding tells `x` from `tenth`, and `second` would be constant in float32. Also the two real columns."""
    x, second = randn(rows, dtype=F32).numpy(), 1_700_000_000 + np.arange(rows)
    frame = pd.DataFrame({"x": x, "tenth": x * np.float32(0.1), "second": second})
    return frame, torch.tensor(np.c_[x, second]), 2 * torch.tensor(x) + 0.05 * torch.arange(rows) + randn(rows)


@every_call
def test_each_column_has_the_cutoff_of_its_dtype(call):
    frame, real, y = mixed_frame()
    (coef, rank), (slope, trend) = call(frame, y), exact(real, y).coef
    assert rank == 2
    assert_close(coef.detach(), [slope / 1.01, slope / 10.1, trend], 1e-6)


def test_mixed_dtypes_in_the_other_results():
    frame, real, y = mixed_frame()
    labels = y + 3 * randn(200) > 5
    for results in (
        lambda X: tlr.ridge_cv(X, y, [0.0]).cv_mse,
        lambda X: tlr.ridge_cv(X, y, [0.0], folds=4).cv_mse,
        lambda X: tlr.fit_logistic(X, labels).coef[-1],
        lambda X: tlr.summarize(X, y).stderr[-1],
        lambda X: tlr.fit(X, y, solver="gd").coef[-1],
        lambda X: torch.autograd.grad(tlr.fit(X, leaf := y.clone().requires_grad_()).coef[-1], leaf)[0],
        lambda X: torch.func.grad(lambda y: tlr.fit(X, y).coef[-1])(y),
    ):
        assert_close(results(frame), results(real), 1e-5)


@every_call
@settings(seeded, max_examples=8)
@given(exponent=st.integers(-30, 40), mantissa=st.integers(8, 2**23 - 16), sign=st.sampled_from([-1, 1]))
def test_ten_steps_are_a_column_and_two_steps_of_rounding_are_not(call, exponent, mantissa, sign):
    def column(steps):
        return (sign * 2.0 ** (exponent - 23) * (2**23 + mantissa + steps).double()).float()[:, None]

    X, y = column(torch.arange(10)), torch.arange(10.0).square()
    coef, rank = call(X, y)
    assert rank == 1
    assert_close(coef.detach() / torch.tensor(exact(X, y).coef), [1.0], 1e-6)
    assert call(column(torch.tensor([-2, 2, 1, -2, 2] * 2)), y)[1] == 0


def constrained(seed, rows, heavy, ratio, unit=1.0, collinear=False):
    """Four float32 columns, of which the last may be a third of the first. Some rows outweigh the others."""
    torch.manual_seed(seed)
    X, y, weights = 3 + randn(rows, 4, dtype=F32), randn(rows, dtype=F32), 1 + torch.rand(rows)
    weights[torch.randperm(rows)[:heavy]] *= ratio
    if collinear:
        X[:, 3] = X[:, 0] / 3
    return X, y, weights * unit


def shared_with_a_third(coef):
    return [0.9 * coef[0], *coef[1:], 0.3 * coef[0]]


@every_call
@settings(seeded, max_examples=10)
@given(
    seed=st.integers(0, 2**16), rows=st.sampled_from([12, 400]), heavy=st.integers(1, 3),
    ratio=st.sampled_from([1e14, 1e13, 1e11, 1e6]), unit=st.sampled_from([1.0, 1e-14]), collinear=st.booleans(),
)  # fmt: skip
def test_heavy_rows_take_no_rank_and_give_none(call, seed, rows, heavy, ratio, unit, collinear):
    X, y, weights = constrained(seed, rows, heavy, ratio, unit, collinear)
    (coef, rank), wanted = call(X, y, weights=weights), exact(X[:, : 4 - collinear], y, weights).coef
    assert rank == 4 - collinear
    assert_close(coef.detach(), shared_with_a_third(wanted) if collinear else wanted, 1e-5)


@every_call
def test_the_rounding_of_heavy_rows_may_exceed_all_that_the_light_ones_hold(call):
    X, y, weights = constrained(0, 40, 0, 1.0)
    X[:6, 1:3], weights[:6], y[:6] = 3.0, 1e14, 1.0
    X[:, 0] += 1000
    X[:, 1] = 3 + (X[:, 1] - 3) / 100
    X[:, 3] = X[:, 0] / 3
    coef, rank = call(X, y, weights=weights)
    assert rank == 3
    assert_close(coef.detach(), shared_with_a_third(exact(X[:, :3], y, weights).coef), 1e-4)


@pytest.mark.parametrize("ridge", [0.0, 0.5])
@pytest.mark.parametrize("rows, features", [(40, 4), (8, 20), (8, 300)])
def test_heavy_rows_with_a_ridge_or_many_features(fit, solver, ridge, rows, features):
    X, y, weights = 3 + randn(3, rows, features, dtype=F32), randn(3, rows, dtype=F32), torch.ones(3, rows)
    weights[1:, :3], X[2, 5] = 1e14, X[2, 6]
    model, wanted = (fit(X.to(dtype), y, weights=weights, ridge=ridge, solver=solver) for dtype in (F32, F64))
    assert model.rank.equal(wanted.rank)
    assert_close(model.coef, wanted.coef, 1e-5)


def test_heavy_rows_in_every_window():
    X, y, weights = constrained(1, 60, 0, 1.0, collinear=True)
    weights[::9] = 1e14
    model = tlr.fit_rolling(X, y, 20, weights=weights)
    assert (model.rank[19:] == 3).all()
    for t in (19, 36, 59):
        wanted = exact(*(part[t - 19 : t + 1] for part in (X[:, :3], y, weights))).coef
        assert_close(model.coef[t], shared_with_a_third(wanted), 1e-5)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (1, 2, 0)])
@pytest.mark.parametrize("merges", [False, True])
def test_heavy_rows_in_a_piece_of_their_own(order, merges):
    X, y, weights = constrained(2, 6003, 0, 1.0, collinear=True)
    weights[:3], weights[3:3003] = 1e14, 1.0
    pieces = (X[:3], y[:3], weights[:3]), (X[3:3003], y[3:3003]), (X[3003:], y[3003:], weights[3003:])
    total = tlr.Accumulator()
    for i in order:
        total.merge(tlr.Accumulator().update(*pieces[i])) if merges else total.update(*pieces[i])
    model, wanted = total.fit(), tlr.fit(X[:, :3].double(), y, weights=weights).coef.tolist()
    assert model.rank == 3
    assert_close(model.coef, shared_with_a_third(wanted), 1e-5)


def test_ordinary_weights_cost_a_stream_no_second_statistic():
    X, y = randn(3000, 4, dtype=F32), randn(3000, dtype=F32)
    assert "even_factor" not in tlr.Accumulator().update(X, y).update(X, y, torch.rand(3000)).state_dict()


@pytest.mark.parametrize("collinear", [False, True])
@pytest.mark.parametrize(
    "results",
    [
        lambda X, y, w: tlr.ridge_cv(X, y, [0.0, 1.0], weights=w).cv_mse,
        lambda X, y, w: tlr.ridge_cv(X, y, [0.0, 1.0], weights=w, folds=4).cv_mse,
        lambda X, y, w: tlr.summarize(X, y, weights=w).stderr[2],
        lambda X, y, w: tlr.fit_perceptron(X, y > 0, weights=w).rank.clamp(max=3),
        lambda X, y, w: torch.autograd.grad(tlr.fit(X, y.requires_grad_(), weights=w).coef[1], y)[0][w < 3],
    ],
    ids=["leave-one-out", "folds", "summary", "perceptron", "gradient"],
)
def test_heavy_rows_in_the_other_results(results, collinear):
    X, y, weights = constrained(3, 40, 3, 1e14, collinear=collinear)
    real = X[:, : 4 - collinear].double()
    real[:, 0] *= (10 / 9) ** (collinear / 2)  # which a ridge cannot tell from the column and its third
    assert_close(results(X, y, weights), results(real, y.double(), weights), 1e-4)


@pytest.mark.parametrize("collinear", [False, True])
def test_heavy_rows_in_a_logistic_fit(collinear):
    """Each heavy row comes with both labels, which holds its score at 0."""
    X, y, weights = constrained(4, 80, 0, 1.0, collinear=collinear)
    X[2:4], y[:2], y[2:4], weights[:4] = X[:2].clone(), 1.0, -1.0, 1e14
    model, wanted = (tlr.fit_logistic(part, y > 0, weights=weights) for part in (X, X[:, : 4 - collinear].double()))
    assert model.rank == 4 - collinear
    assert_close(model.coef[1:3], wanted.coef[1:3], 1e-4)


@pytest.mark.parametrize("options", [{}, dict(ridge=0.5), dict(intercept=False)], ids=str)
@pytest.mark.parametrize("ratio, tol", [(1e7, 1e-5), (1e10, 1e-4), (1e14, 0.1)])
def test_the_gradients_of_heavy_rows_are_as_good_as_in_float64(fit, options, ratio, tol):
    """Even there a heavy row's residual has the error eps, which its weight multiplies."""
    X, y, weights = constrained(5, 40, 3, ratio)

    def gradient(X):
        return torch.autograd.grad(fit(X.requires_grad_(), y, weights=weights, **options).coef[0], X)[0]

    assert_close(gradient(X), gradient(X.detach().double()), tol)
