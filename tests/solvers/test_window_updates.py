"""Windows with many features are updates of a shared fit. Here a few features count as many."""

import pytest
import torch

import torchlinreg as tlr
from tests.other_shapes import assert_same_fit, on_each_back_end  # noqa: F401
from tests.reference import F32, F64, INF, NAN, assert_promised, conditioned, randn
from tests.test_long_tables import membership, refits, table
from tests.test_rolling import one_by_one
from torchlinreg.problem.solution import UNSETTLED
from torchlinreg.solvers import window_updates, windows


@pytest.fixture(autouse=True)
def settled(monkeypatch):
    """For each call, which entries the updates have fitted."""
    found, solve = [], window_updates.solve

    def watched(series, rule, out):
        solve(series, rule, out)
        found.append((out.rank != UNSETTLED).all(2) & out.rank.any(2))

    monkeypatch.setattr(window_updates, "solve", watched)
    monkeypatch.setattr(window_updates, "MIN_FEATURES", 2)
    monkeypatch.setattr(window_updates, "MAX_RUN", 7)
    monkeypatch.setattr(windows, "MAX_LEFT_BY_UPDATES", 1)
    return found


@pytest.mark.parametrize(
    "window, variant",
    [(40, "plain"), (None, "weights"), (41, "no intercept"), (90, "omit"), (30, "propagate"), (50, "ridges")],
)
def test_each_window_is_a_fit_of_its_rows(on, settled, small_work_space, window, variant):
    X, y, options = randn(2, 200, 3) + 3, randn(2, 200, 2), dict(intercept=variant != "no intercept")
    if variant == "weights":
        options["weights"] = torch.rand(2, 200, dtype=F64) * (torch.rand(2, 200) < 0.7)
        X[options["weights"] == 0] = INF
    elif variant in ("omit", "propagate"):
        X[0, 100, 1], y[1, 5, 0], y[1, 150:153, 1], options["nan_policy"] = NAN, NAN, NAN, variant
    elif variant == "ridges":
        options["ridge"] = torch.tensor([2.0, 1e12])
    model = on(tlr.fit_rolling)(X, y, window, min_rows=2, **options)
    assert_same_fit(model, one_by_one(X, y, window, 2, **options), 1e-10)
    assert settled[0].float().mean() > 0.7


@pytest.mark.parametrize("rule", [dict(window=45, halflife=200), dict(span=700), dict(halflife=300)], ids=str)
def test_a_long_table(on, settled, rule):
    X, y, groups, times = table()
    model = on(tlr.fit_rolling)(X, y, groups=groups, times=times, min_rows=2, **rule)
    assert_same_fit(model, refits(X, y, membership(groups, times, **rule)[1], 2), 1e-7)
    assert settled[0].float().mean() > 0.4


@pytest.mark.parametrize("dtype, kappa, offset", [(F32, 1e3, 0), (F64, 1e10, 0), (F64, 1, 1e11)])
def test_the_promises_hold_beside_a_spike(settled, dtype, kappa, offset):
    X, y = conditioned(150, 5, kappa, dtype)
    X += offset
    X[59] *= 1e8
    y[59] = 1e30
    model = tlr.fit_rolling(X, y, 50)
    for t in 56, 58, 109, 111, 149:  # the first four share their common rows with windows that hold the spike
        assert settled[0][0, t]
        assert_promised(model[t], X[t - 49 : t + 1], y[t - 49 : t + 1])
    assert not settled[0][0, 59:63].any()


def test_the_kernel_takes_over_at_low_rank(monkeypatch, launched):
    monkeypatch.setattr(windows, "MAX_LEFT_BY_UPDATES", 1 / 16)
    X, y = randn(1, 100, 3), randn(1, 100, 1)
    tlr.fit_rolling(X, y, 40)
    assert "fit_windows" not in launched
    X[..., 2] = X[..., 0]
    assert_same_fit(tlr.fit_rolling(X, y, 40), one_by_one(X, y, 40, 40))
    assert "fit_windows" in launched


def test_a_bad_value_is_named():
    X = randn(100, 3)
    X[70, 1] = NAN
    with pytest.raises(ValueError, match="row 70"):
        tlr.fit_rolling(X, randn(100), 40)


def test_a_ridge_that_does_not_decay_leaves_each_window_to_its_factor(settled):
    X, y, groups, _ = table(100)
    model = tlr.fit_rolling(X, y, 30, groups=groups, halflife=9, ridge=2.0, min_rows=5)
    assert_same_fit(model, refits(X, y, membership(groups, window=30, halflife=9)[1], 5, ridge=2.0))
    assert not settled[0].any()


@pytest.mark.parametrize("window", [110, 200])
def test_features_that_are_really_many(on, monkeypatch, settled, window):
    """The shorter windows have too few rows to spare for a run."""
    monkeypatch.setattr(window_updates, "MAX_RUN", 32)
    (X, y), last = conditioned(window + 40, 100, 1e6), slice(-window, None)
    model = on(tlr.fit_rolling)(X, y, window)
    want = tlr.fit(X[last], y[last]).coef
    assert (model.coef[-1] - want).norm() < 1e-9 * want.norm()  # a few roundings, times the condition number
    assert settled[0].sum() == (41 if window == 200 else 0)
