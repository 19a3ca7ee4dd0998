"""Each plot holds the numbers that it claims to show."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure

import torchlinreg as tlr
from tests.reference import NAN, array, assert_close, exact, randn
from torchlinreg import plot


@pytest.fixture
def ax():
    return Figure().subplots()


def test_a_line_with_its_residuals_on_a_new_figure():
    X, y = pd.DataFrame(dict(dose=[2, 0, 1, NAN], other=0)), pd.Series([4.0, 0, 5, 1], name="effect")
    plt.switch_backend("agg")
    ax = plot.fit(tlr.fit(X[["dose"]], y, nan_policy="omit"), X, y)
    plt.close(ax.figure)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("dose", "effect")
    assert_close(ax.lines[0].get_xydata(), [[0, 1], [1, 3], [2, 5]])
    assert_close(ax.collections[1].get_segments(), [[[0, 1], [0, 0]], [[1, 3], [1, 5]], [[2, 5], [2, 4]]])


def test_several_features_are_drawn_by_their_prediction(ax):
    X, y = randn(20, 3), randn(20, 2)
    assert plot.fit(tlr.fit(X, y), X, y, target=1, ax=ax) is ax
    fitted = array(y[:, 1]) - exact(X, y[:, 1]).residuals(X, y[:, 1])
    assert_close(ax.collections[0].get_offsets(), np.c_[fitted, array(y[:, 1])][fitted.argsort()])


def test_descent_ends_at_the_closed_form(ax):
    X, y, options = randn(30, 3), randn(30, 2), dict(weights=torch.rand(30), ridge=5.0)
    model = tlr.fit(X, y, solver="gd", **options)
    losses, closed = plot.descent(model, X, y, ax=ax, **options).lines
    assert_close(losses.get_ydata(), model.losses)
    assert_close(closed.get_ydata()[0], model.losses[-1], 1e-5)


@pytest.mark.parametrize("least, scale", [(0.1, "log"), (0.0, "symlog")])
def test_the_cross_validation_curve(least, scale, ax):
    X, y, ridges = randn(30, 3), randn(30, 2), [10.0, least, 1.0]
    model = tlr.ridge_cv(X, y, ridges)
    curve, chosen = plot.ridge_cv(model, target=1, ax=ax).lines
    assert_close(curve.get_xydata(), np.c_[ridges, array(model.cv_mse[:, 1])][[1, 2, 0]])
    assert chosen.get_xdata()[0] == ridges[model.cv_mse[:, 1].argmin()] and ax.get_xscale() == scale


def test_the_lasso_path_and_its_cross_validation(ax):
    X, y, lassos = randn(30, 3), randn(30, 2), torch.tensor([3.0, 0.1, 1.0])
    path = tlr.fit(X[None], y[None], lasso=lassos)
    *lines, _ = plot.lasso_path(path, lassos, target=1, ax=ax).lines
    assert [line.get_label() for line in lines] == ["x0", "x1", "x2"]
    assert_close(lines[2].get_xydata(), np.c_[array(lassos), array(path.coef[:, 2, 1])][[1, 2, 0]])
    model = tlr.lasso_cv(X, y, 7)
    curve, chosen = plot.lasso_cv(model, target=1, ax=ax).lines[-2:]
    assert_close(curve.get_xydata(), np.c_[array(model.lassos[:, 1]), array(model.cv_mse[:, 1])][::-1])
    assert chosen.get_xdata()[0] == model.lasso[1]


def test_rolling_coefficients_go_by_time_with_their_band(ax):
    X, y, times = pd.DataFrame(dict(market=array(randn(40)))), randn(40), torch.randperm(40)
    firms = np.array(["a", "b"] * 20)
    summary = tlr.summarize_rolling(X, y, 6, groups=firms, times=times, min_rows=4).loc["b"]
    line, _ = plot.rolling(summary, times=times[1::2], level=0.9, ax=ax).lines
    order = times[1::2].argsort()
    assert_close(line.get_xydata()[3:], torch.stack([times[1::2], summary.params[:, 1]], -1)[order][3:])
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert_close(np.unique(band), np.unique(array(summary.conf_int(0.9)[order][3:, 1])))


def test_rolling_coefficients_take_the_dates_of_the_frame(ax):
    days = pd.date_range("2020-01-01", periods=9, name="day")
    model = tlr.fit_rolling(pd.DataFrame(array(randn(9, 2)), days, ["a", "b"]), randn(9), 5)
    a, b, _ = plot.rolling(model, ax=ax).lines
    assert (a.get_xdata() == days).all() and (ax.get_xlabel(), b.get_label()) == ("day", "b")
    assert_close(b.get_ydata()[4:], model.coef[4:, 1])


@pytest.mark.parametrize("intercept", [True, False])
def test_intervals(intercept, ax):
    summary = tlr.summarize(randn(30, 2), randn(30, 3), intercept=intercept)
    plot.intervals(summary, level=0.8, target=2, ax=ax)
    assert_close(np.array(ax.collections[0].get_segments())[..., 0], summary.conf_int(0.8)[-2:, 2])
    assert_close(ax.lines[0].get_xdata(), summary.model.coef[:, 2])


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda X, y: plot.fit(tlr.fit(X, y), X, y), r"model\[0\]"),
        (lambda X, y: plot.fit(tlr.fit(X, y)[0], X, y), r"X\[0\]"),
        (lambda X, y: plot.fit(tlr.fit(X[0], y.T), X[0], y.T), "target is None"),
        (lambda X, y: plot.descent(tlr.fit(X, y)[0], X[0], y[0]), 'solver="gd"'),
        (lambda X, y: plot.ridge_cv(tlr.fit(X, y)[0], [1]), "from ridge_cv"),
        (lambda X, y: plot.ridge_cv(tlr.ridge_cv(X, y, [1, 2])[0], [1]), "ridges has shape"),
        (lambda X, y: plot.lasso_path(tlr.fit(X, y), [1, 2, 3]), "each of the 2 fits"),
        (lambda X, y: plot.lasso_path(tlr.fit(X, y)[0], [1]), "a single fit"),
        (lambda X, y: plot.rolling(tlr.fit_rolling(X, y, 5)), r"model\[0\]"),
        (lambda X, y: plot.rolling(tlr.fit_rolling(X[0], y[0], 5, groups=y[0] > 0)), r"loc\[label\]"),
        (lambda X, y: plot.intervals(tlr.summarize(X, y)), r"summary\[0\]"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(randn(2, 9, 3), randn(2, 9))
