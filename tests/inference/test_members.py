"""Covariances, joint tests, predictions and likelihoods; frequencies, a ridge and the other families."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from scipy import stats

import torchlinreg as tlr
from tests.inference.test_summary import options, peer
from tests.reference import F32, F64, NAN, array, assert_close, randn
from torchlinreg.inference import estimate

MEMBERS = "params", "stderr", "pvalues", "r2", "adj_r2", "df_resid", "fvalue", "log_likelihood", "bic"


def assert_same(got, want, tol=1e-9):
    for name in MEMBERS:
        assert_close(getattr(got, name), getattr(want, name), tol)
    assert_close(got.cov_params(), want.cov_params(), tol)


def with_ones(X):
    return np.c_[np.ones(len(X)), array(X)]


@pytest.mark.parametrize("cov", ["classical", "HC3", "cluster", "HAC"])
def test_the_members_of_a_batch_with_targets(cov, device):
    X, y, weights, new = randn(2, 40, 3) + 1, randn(2, 40, 2), torch.rand(2, 40).double(), randn(5, 3)
    weights[:, 7] = 0
    s = tlr.summarize(X.to(device), y.to(device), weights=weights.to(device), **options(cov, 40))
    contrasts, values = np.array([[1.0, 2, 0, 0], [0, 1, -1, 0]]), np.array([0.5, -1])
    test, band = s.f_test(contrasts, values), s.predict(new.to(device))
    for b, k in np.ndindex(2, 2):
        want = peer(X[b], y[b, :, k], weights[b], **options(cov, 40))
        assert_close(s.cov_params()[b, k], want.cov_params())
        assert_close(torch.stack([s.log_likelihood, s.aic, s.bic])[:, b, k], [want.llf, want.aic, want.bic])
        joint, rows = want.f_test((contrasts, values)), want.t_test(with_ones(new))
        assert_close(torch.stack(test)[:, b, k], [joint.fvalue, joint.pvalue, 2])
        assert_close(band.mean[b, :, k], rows.effect)
        assert_close(band.stderr[b, :, k], rows.sd)
        assert_close(band.conf_int(0.9)[b, :, k], rows.conf_int(0.1))
        half = stats.t.ppf(0.975, int(s.df_tests[b, k])) * np.sqrt(rows.sd**2 + want.scale)
        assert_close(band.conf_int(observation=True)[b, :, k, 1], rows.effect + half)


def test_a_restriction_counts_once():
    s = tlr.summarize(pd.DataFrame(randn(30, 3), columns=list("abc")), randn(30))
    assert_close(torch.stack(s.f_test(["a", "b", {"a": 2, "b": -1}])), torch.stack(s.f_test(["b", "a"])))
    assert_close(s.f_test(list("abc")).fvalue, s.fvalue)
    assert_close(s.f_test(["a", "b"], pd.Series({"b": 2, "a": 1})).fvalue, s.f_test(["a", "b"], [1, 2]).fvalue)
    with pytest.raises(ValueError, match="contradicts itself"):
        s.f_test(["a", {"a": 2}], [1, 1])


def test_the_members_at_low_rank():
    X, y = randn(30, 2), randn(30)
    s, want = tlr.summarize(X[:, [0, 1, 1]], y), tlr.summarize(X, y)
    assert_close(s.cov_params()[:2, :2], want.cov_params()[:2, :2])
    assert s.cov_params()[2:].isnan().all() and s.cov_params()[:, 2:].isnan().all()
    assert_close(s.f_test(["x0", {"x1": 1, "x2": 1}]).fvalue, want.fvalue)
    assert s.f_test(["x0", "x1"]).fvalue.isnan() and s.predict(randn(2, 3)).stderr.isnan().all()
    assert_close(s.predict(X[:, [0, 1, 1]]).stderr, want.predict(X).stderr)
    assert_close(s.aic, want.aic)


@pytest.mark.parametrize("start", [1.7e9, 1_700_000_000_000_000_000])
def test_bands_and_joint_tests_far_from_zero(start):
    steps, y = torch.arange(50, dtype=F64 if isinstance(start, float) else torch.int64)[:, None], randn(50)
    far, near = tlr.summarize(start + steps, y), tlr.summarize(steps, y)
    assert_close(far.predict(start + steps).conf_int(), near.predict(steps).conf_int(), 1e-6)
    tests = (s.f_test(torch.cat([steps**0, x], 1)[[0, 49]]) for s, x in ((far, start + steps), (near, steps)))
    assert_close(*(test.fvalue for test in tests), 1e-6)


@pytest.mark.parametrize("settings", [{}, dict(cov="HC3"), dict(ridge=2.0), dict(nan_policy="omit")])
def test_a_summary_is_indexed_by_target(settings):
    X, y = randn(30, 2), pd.DataFrame(randn(30, 3), columns=list("uvw"))
    y.iloc[: "nan_policy" in settings, 1] = NAN
    s, want = tlr.summarize(X, y, **settings), tlr.summarize(X, y.v, **settings)
    batch = tlr.summarize(torch.stack([X + 1, X]), y.to_numpy()[None], **settings)
    for one in s["v"], s[1], s[-2], s[[2, 1]]["v"], batch[1, 1], batch[:, 1][1], batch[:, 1:][1, 0]:
        assert_same(one, want)
        assert_close(one.model.predict(X), want.predict(X).mean)
    assert_same(pickle.loads(pickle.dumps(s))["v"], want)
    assert s[1:].to_frame().index.unique("target").tolist() == ["v", "w"]
    with pytest.raises(KeyError, match="'z' is not among"):
        s["z"]


@pytest.mark.parametrize("settings", [{}, dict(cov="HC3", intercept=False), dict(ridge=2.0), options("cluster", 40)])
def test_gaps_in_a_few_targets_leave_the_others_together(settings, monkeypatch, small_work_space):
    X, y, settings = randn(2, 40, 2), randn(2, 40, 30), settings | dict(nan_policy="omit")
    X[1, 1:, 1] = 0  # without its first row, this design has low rank
    X[0, 3, 0] = y[1, 0, 4] = y[0, :, 0] = NAN
    fitted, solve = [], estimate._all_at_once
    monkeypatch.setattr(estimate, "_all_at_once", lambda part, *rest: fitted.append(part.targets) or solve(part, *rest))
    s = tlr.summarize(X, y, **settings)
    assert fitted[0] == 2 and sum(fitted) == 30
    for k in 0, 1, 4, 29:
        assert_same(s[:, k], want := tlr.summarize(X, y[..., k], **settings))
        assert_close(s.predict(X[1]).conf_int()[:, :, k], want.predict(X[1]).conf_int())
    y[0, 5, 20] = torch.inf
    with pytest.raises(ValueError, match="target 20"):
        tlr.summarize(X, y, **settings)


@pytest.mark.parametrize("cov", ["classical", "HC1", "HC3", "cluster"])
def test_frequencies_repeat_rows(cov, device):
    X, y, weights, counts = randn(30, 2), randn(30, 2), torch.rand(30).double(), torch.randint(4, (2, 30))
    s = tlr.summarize(
        X.to(device), y.to(device), weights=weights.to(device), frequencies=counts.to(device), **options(cov, 30)
    )
    rows = torch.arange(30).repeat_interleave(counts[1])
    clusters = dict(clusters=options(cov, 30)["clusters"][rows]) if cov == "cluster" else {}
    assert_same(s[1], tlr.summarize(X[rows], y[rows], weights=weights[rows], cov=cov, **clusters))


@pytest.mark.parametrize("rows, intercept", [(30, True), (30, False), (5, True)])
def test_a_ridge_gives_the_posterior(rows, intercept, device):
    X, y, weights, ridges = randn(rows, 6) + 1, randn(rows, 2), torch.rand(rows).double(), torch.tensor([0.5, 7.0])
    s = tlr.summarize(
        *(t.to(device) for t in (X, y)), weights=weights.to(device), ridge=ridges.to(device), intercept=intercept
    )
    A = torch.from_numpy(with_ones(X))[:, 1 - intercept :]
    gram = A.T * weights @ A
    for k in range(2):
        inverse = (gram + torch.diag(torch.tensor([0.0] * intercept + [ridges[k]] * 6))).inverse()
        params, df = inverse @ (A.T * weights @ y[:, k]), rows - (inverse @ gram).trace()
        assert_close(s.params[:, k], params)
        assert_close(s.df_resid[k], df)
        assert_close(s.cov_params()[k], weights @ (y[:, k] - A @ params).square() / df * inverse)


@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
@pytest.mark.parametrize("cov", ["classical", "HC0", "HC1", "cluster"])
@pytest.mark.parametrize("family", ["logistic", "poisson"])
def test_the_other_families(family, cov):
    X, weights, offset = randn(80, 2), 0.5 + torch.rand(80).double(), randn(80) / 4
    scores = X[:, 0] / 2 + offset
    y = scores.sigmoid().bernoulli() if family == "logistic" else torch.poisson(scores.exp())
    s = tlr.summarize(X, y, weights=weights, family=family, offset=offset, **options(cov, 80))
    link = sm.families.Binomial() if family == "logistic" else sm.families.Poisson()
    model = sm.GLM(array(y), with_ones(X), link, array(offset), var_weights=array(weights))
    keywords = dict(groups=options(cov, 80)["clusters"]) if cov == "cluster" else {}
    want = model.fit(cov_type=dict(classical="nonrobust", HC1="HC0").get(cov, cov), cov_kwds=keywords, tol=1e-13)
    assert_close(s.params, want.params, 1e-7)
    assert_close(s.cov_params(), want.cov_params() * (80 / 77 if cov == "HC1" else 1), 1e-7)
    assert s.r2.isnan() and s.residual_std.isnan() and "χ²" in repr(s)
    if cov != "HC1":
        assert_close(s.pvalues, want.pvalues, 1e-6)
        assert_close(s.f_pvalue, want.wald_test(np.eye(3)[1:], scalar=True).pvalue, 1e-6)
        band, ours = want.get_prediction(with_ones(X), offset=array(offset)), s.predict(X, offset=offset)
        assert_close(ours.conf_int(), band.conf_int(), 1e-6)
        assert_close(ours.stderr, band.se_mean, 1e-6)
    plain, want = tlr.summarize(X, y, family=family), sm.GLM(array(y), with_ones(X), link).fit()
    assert_close(torch.stack([plain.log_likelihood, plain.aic, plain.bic]), [want.llf, want.aic, want.bic_llf], 1e-7)


def test_a_problem_without_a_minimum_is_nan_in_the_errors_summary():
    X = randn(2, 60, 2)
    y = torch.stack([randn(60), X[1, :, 0]]) > 0
    with pytest.raises(tlr.ConvergenceError, match="problem 1") as error:
        tlr.summarize(X, y, family="logistic")
    assert error.value.model.params[1].isnan().all() and error.value.model.stderr[1].isnan().all()
    assert_same(error.value.model[0], tlr.summarize(X[0], y[0], family="logistic"), 1e-7)


def test_a_summary_changes_its_dtype():
    s = tlr.summarize(randn(30, 2), randn(30)).to(F32).cpu().detach()
    assert s.stderr.dtype == s.cov_params().dtype == s.model.coef.dtype == F32 and s.pvalues.dtype == F64


@pytest.mark.parametrize(
    "settings, message",
    [
        (dict(ridge=1.0, cov="HC1"), "ridge gives a posterior"),
        (dict(family="gamma"), "family must be"),
        (dict(family="poisson", cov="HC3"), 'has no cov="HC3"'),
        (dict(offset=1.0), "offset needs family"),
        (dict(frequencies=[1] * 9, cov="HAC", lags=1), "frequencies give the rows no order"),
        (dict(frequencies=[1.5] * 9), "frequencies holds 1.5"),
        (dict(frequencies=[1] * 8), "frequencies has shape"),
    ],
)
def test_options_that_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        tlr.summarize(randn(9, 2), torch.arange(9.0), **settings)
