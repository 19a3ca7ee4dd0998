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
    curve, chosen = plot.ridge_cv(model, ridges, target=1, ax=ax).lines
    assert_close(curve.get_xydata(), np.c_[ridges, array(model.cv_mse[:, 1])][[1, 2, 0]])
    assert chosen.get_xdata()[0] == ridges[model.cv_mse[:, 1].argmin()] and ax.get_xscale() == scale


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda X, y: plot.fit(tlr.fit(X, y), X, y), r"model\[0\]"),
        (lambda X, y: plot.fit(tlr.fit(X, y)[0], X, y), r"X\[0\]"),
        (lambda X, y: plot.fit(tlr.fit(X[0], y.T), X[0], y.T), "target is None"),
        (lambda X, y: plot.descent(tlr.fit(X, y)[0], X[0], y[0]), 'solver="gd"'),
        (lambda X, y: plot.ridge_cv(tlr.fit(X, y)[0], [1]), "from ridge_cv"),
        (lambda X, y: plot.ridge_cv(tlr.ridge_cv(X, y, [1, 2])[0], [1]), "ridges has shape"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(randn(2, 9, 3), randn(2, 9))
