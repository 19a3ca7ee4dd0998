"""Each row of `docs/switching.md` is run on both sides."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from scipy.optimize import nnls
from sklearn import linear_model
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from statsmodels.regression.rolling import RollingOLS

import torchlinreg as tlr
import torchlinreg.sklearn
from tests.reference import ROOT, assert_close

ROWS = [line.split(" | ")[:2] for line in re.findall(r"(?m)^\| (`.*)", (ROOT / "docs/switching.md").read_text())]


@pytest.fixture(scope="module")
def names():
    random = np.random.default_rng(0)
    X, w = random.normal(size=(150, 3)) * [1, 3, 0.8], random.uniform(0.5, 2, 150)
    y, counts = X @ [0.5, -0.3, 0.02] + 0.4 + random.standard_t(4, 150), random.poisson(np.exp(X[:, 0]))
    data = dict(A=torch.tensor(X), b=torch.tensor(y), X=X, x=X[:, 0], y=y, w=w, counts=counts)
    data |= dict(gappy=np.where(w < 0.7, np.nan, y), df=pd.DataFrame(dict(key=counts % 2, x=X[:, 0], y=y)))
    peers = dict(np=np, torch=torch, sm=sm, nnls=nnls, RollingOLS=RollingOLS, make_pipeline=make_pipeline)
    peers |= dict(vars(linear_model), StandardScaler=StandardScaler)
    return data | peers | dict(tlr=tlr, torchlinreg=torchlinreg, alpha=0.2, alphas=[0.1, 10.0, 1000.0], C=0.1)


@pytest.mark.parametrize("theirs, ours", ROWS, ids=[theirs[1:30] for theirs, _ in ROWS])
def test_both_sides_give_the_same_numbers(names, theirs, ours):
    assert_close(eval(ours.strip("`"), names), eval(theirs.strip("`"), names), 1e-7)


def test_the_rcond_of_fit_is_no_truncation(names):
    X, y = names["X"], names["y"]
    assert np.linalg.lstsq(X, y, rcond=0.3)[2] < tlr.fit(X, y, intercept=False, rcond=0.3).rank == 3


def test_windows_that_are_not_yet_full_are_fitted_with_min_rows(names):
    X, y = names["X"], names["y"]
    assert np.isnan(RollingOLS(y, X, 60).fit().params[58]).all()
    assert_close(tlr.fit_rolling(X, y, 60, min_rows=4).coef[58], tlr.fit(X[:59], y[:59]).coef)
