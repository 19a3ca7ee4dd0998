"""Every route of `summarize` gives the same statistics."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchlinreg as tlr
from tests.inference.test_summary import COVS, assert_matches, options, peer
from tests.reference import F32, F64, NAN, array, assert_close, conditioned, exact, randn
from tests.solvers.test_properties import seeded
from torchlinreg.kernels import routing
from torchlinreg.solvers import whitening

# Problems in the lanes; the rows of one in the lanes; those rows in segments.
LAYOUTS = [((61, 43), "invert_batch"), ((2, 203), "write_panel"), ((1, 3001), "write_panel")]


@pytest.fixture
def only_the_kernels(monkeypatch, launched):
    monkeypatch.setattr(routing, "THREAD_COST", 2000)
    monkeypatch.delattr(whitening, "_by_qr")
    return launched


@pytest.mark.parametrize("cov", COVS)
@pytest.mark.parametrize("shape, kernel", LAYOUTS)
@pytest.mark.parametrize("features, intercept", [(6, True), (5, False)])
def test_summaries_in_every_layout(cov, shape, kernel, features, intercept, only_the_kernels):
    X, y, weights = randn(*shape, features) + 1, randn(*shape, 2), torch.rand(shape).double()
    weights[weights < 0.1], weights[:, :7] = 0, 0
    X[weights == 0] = NAN
    s = tlr.summarize(X, y, weights=weights, intercept=intercept, **options(cov, shape[1]))
    want = peer(X[-1], y[-1, :, 1], weights[-1], intercept, **options(cov, shape[1]))
    assert_matches(s[-1], want, 1)
    assert_close(s.stderr[-1, :, 1], want.bse)  # an indexed summary computes them again
    assert kernel in only_the_kernels and ("sum_scores" in only_the_kernels) == (cov != "classical")


@pytest.mark.parametrize("cov", COVS)
def test_qr_takes_what_cholesky_cannot_certify(cov):
    X, y = randn(3, 4, 50, 3), randn(3, 4, 50)
    X[0, 1, :, 2], X[2, 3] = X[0, 1, :, 1], conditioned(50, 3, 1e5)[0]
    s = tlr.summarize(X, y, **options(cov, 50))
    assert s.stderr.isnan().nonzero().tolist() == [[0, 1, 2], [0, 1, 3]]
    assert_matches(s[1, 1], peer(X[1, 1], y[1, 1], **options(cov, 50)))
    assert_close(s.stderr[2, 3], peer(X[2, 3], y[2, 3], **options(cov, 50)).bse, 1e-5)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_the_error_of_a_nearly_exact_fit(dtype):
    X = randn(300, 3, dtype=dtype)
    y = X.sum(1) + 1e-6 * randn(300, dtype=dtype)
    want = np.linalg.norm(exact(X, y).residuals(X, y)) / 296**0.5
    assert_close(tlr.summarize(X, y).residual_std / want, 1.0, 1e-6 if dtype is F32 else 1e-9)


@st.composite
def data(draw):
    """X and weights as they are passed, and the rows that they mean, in moderate units."""
    torch.manual_seed(draw(st.integers(0, 2**32)))
    batch, features = draw(st.sampled_from([1, 3, 17])), draw(st.integers(1, 11))
    rows, intercept = 12 * features + draw(st.integers(25, 500)), draw(st.booleans())
    Z = (randn(batch, rows, features) ** draw(st.sampled_from([1, 3])) * 64).round() / 64
    units = 2.0 ** torch.randint(-30, 31, (features,)).double() if draw(st.booleans()) else torch.ones(features)
    X = ((Z + intercept * draw(st.sampled_from([0, 1024]))) * units).to(draw(st.sampled_from([F32, F64])))
    X = X.mT.contiguous().mT if draw(st.booleans()) else X
    absent, weights = draw(st.sampled_from(["", "mask", "weights", "omit"])), torch.rand(batch, rows).double()
    weights = (weights > 0.2) * weights ** (absent == "weights") if absent else torch.ones_like(weights)
    X[weights == 0] = NAN
    passed = dict(mask=dict(weights=weights > 0), weights=dict(weights=weights), omit=dict(nan_policy="omit"))
    return X, passed.get(absent, {}) | dict(intercept=intercept), Z, weights, array(units)


@seeded
@given(data=data(), cov=st.sampled_from(COVS), span=st.integers(0, 20))
def test_standard_errors(data, cov, span):
    X, passed, Z, weights, units = data
    y = (Z.sum(-1) + randn(*Z.shape[:2])).to(X.dtype)
    own = dict(cov=cov) | dict(cluster=dict(clusters=np.arange(X.shape[1]) % (span + 15)), HAC=dict(lags=span)).get(
        cov, {}
    )
    s, want = tlr.summarize(X, y, **passed, **own), peer(Z[-1], y[-1], weights[-1], passed["intercept"], **own)
    slopes, tol = slice(passed["intercept"], None), 1e-6 if X.dtype is F32 else 1e-9
    assert_close(array(s.stderr[-1, slopes]) * units / want.bse[slopes], np.ones(len(units)), tol)
    assert_close(s.r2[-1], want.rsquared, tol)
    assert_close(s.fvalue[-1], want.fvalue, 100 * tol)
