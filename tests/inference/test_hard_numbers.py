"""Statistics on data where rounding can pass for an answer."""

import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchlinreg as tlr
from tests.inference.test_summary import COVS, options, peer
from tests.inputs.test_integers import NOW, clocks
from tests.reference import DATA, F32, F64, NAN, array, assert_close, exact, randn, rational
from tests.solvers.test_properties import seeded
from torchlinreg.inference import leverage
from torchlinreg.inference import rows as by_rows

ROBUST = COVS[1:]
GOODNESS = "r2", "adj_r2", "fvalue", "f_pvalue"
seeds, dtypes = st.integers(0, 2**32), st.sampled_from([F32, F64])


def dummies(rows, count, dtype=F64):
    return torch.eye(count, dtype=dtype)[torch.arange(rows) % count]


def assert_ratio(got, want, tol):
    assert_close(array(got) / array(want), np.ones(np.shape(want)), tol)


@pytest.mark.parametrize("cov", COVS)
@pytest.mark.parametrize("dtype", [F32, F64])
def test_a_design_that_spans_the_constant(cov, dtype, device):
    """By a column, by dummies, twice over, by rounded shares, and not at all."""
    x, groups, shares = randn(200, 2), dummies(200, 3), randn(200, 3).softmax(1)
    X = torch.stack([
        torch.cat(parts, 1) for parts in (
            (x, groups[:, 1:], 0 * x[:, :1], 0 * x[:, :1] - 2.5), (groups, x, 0 * x[:, :1]),
            (groups, x, 0 * x[:, :1] + 1), (shares, x, x[:, :1]), (x + 1e3, randn(200, 4)),
        )
    ]).to(dtype)  # fmt: skip
    y, weights = (4 + randn(5, 200, 2)).to(dtype), torch.rand(200).double()
    y[:, 5, 1], weights[:9] = NAN, 0
    X_, y_, weights_ = (t.to(device) for t in (X, y, weights))
    s = tlr.summarize(X_, y_, weights=weights_, intercept=False, nan_policy="omit", **options(cov, 200))
    plain = [X[0, :, :4]] * 3 + [X[3, :, 1:5], X[4]]
    for b, k in np.ndindex(5, 2):
        want = peer(plain[b], y[b, :, k], weights, b < 4, **options(cov, 200))
        for ours, theirs in zip(GOODNESS, ("rsquared", "rsquared_adj", "fvalue", "f_pvalue"), strict=True):
            assert_close(getattr(s[b], ours)[k], getattr(want, theirs), 1e-5 if dtype is F32 else 1e-7)


@seeded
@given(seeds, st.sampled_from(COVS), st.integers(0, 24), st.integers(1, 4), st.booleans())
def test_any_combination_may_be_the_constant(seed, cov, bits, features, shared):
    torch.manual_seed(seed)
    x, y = (randn(1 if shared else 3, 90, features) * 64).round(), (randn(3, 90) * 64).round()
    mixture = torch.randint(-3, 4, (features + 1,) * 2).triu(1) + torch.eye(features + 1, dtype=F64)
    X = torch.cat([x, torch.ones_like(x[..., :1])], -1) @ mixture
    s = tlr.summarize(X, y + 2.0**bits, intercept=False, **options(cov, 90))
    want = peer(x[-1], y[-1], **options(cov, 90))
    assert_close(
        torch.stack([s.r2[-1], s.fvalue[-1], s.f_pvalue[-1]]), [want.rsquared, want.fvalue, want.f_pvalue], 1e-6
    )


def test_what_is_nearly_the_constant_is_not():
    y, heavy = 4 + randn(40), torch.ones(40).index_fill(0, torch.arange(2), 1e14)
    assert tlr.summarize(1e11 + randn(40, 1), y, intercept=False).r2 > 0.8
    assert tlr.summarize(1.7e9 + 128 * torch.arange(10.0)[:, None], y[:10], intercept=False).r2 > 0.8
    s = tlr.summarize(3 + torch.randn(40, 2), y.float(), weights=heavy, intercept=False)
    assert s._goodness.df_model == s.model.rank
    assert tlr.summarize(torch.ones(40, 1), y, intercept=False, cov="HC1").fvalue.isnan()


def leveraged(X, y, weights, power, intercept=True):
    """The exact standard errors, and the F statistic."""
    A, y, weights = rational(np.c_[np.ones((len(y), int(intercept))), array(X)]), rational(y), rational(weights)
    spread = inverse((A.T * weights) @ A) @ (A.T * weights)
    params, slack = spread @ y, 1 - (A * spread.T).sum(1)
    covariance = (spread * ((y - A @ params) ** 2 / slack**power)) @ spread.T
    slopes = params[intercept:]
    wald = slopes @ inverse(covariance[intercept:, intercept:]) @ slopes
    return covariance.diagonal().astype(float) ** 0.5, float(wald / len(slopes))


def inverse(matrix):
    size = len(matrix)
    both = np.c_[matrix, np.eye(size, dtype=int).astype(object) * Fraction(1)]
    for j in range(size):
        line = both[j] / both[j, j]
        both -= np.outer(both[:, j], line)
        both[j] = line
    return both[:, size:]


@seeded
@given(seeds, dtypes, st.integers(1, 2), st.integers(1, 11), st.booleans(), st.booleans())
def test_leverages_just_below_one(seed, dtype, power, digits, intercept, by_weight):
    torch.manual_seed(seed)
    X, y = ((64 * randn(2, 14, 2)).round().to(dtype) / 64 for _ in range(2))
    weights = torch.randint(1, 4, (14,)).double()
    if by_weight:
        weights[3] = 10.0 ** min(digits, 9)
    else:
        X[1, 3, 0], X[1, 9, 1] = 10.0**digits, -(10.0 ** (digits // 2))
    s = tlr.summarize(X, y, weights=weights, intercept=intercept, cov=f"HC{power + 1}")
    stderr, fvalue = leveraged(X[1], y[1, :, 1], weights, power, intercept)
    assert_ratio(s.stderr[1, :, 1], stderr, 1e-6)
    assert_ratio(s.fvalue[1, 1], fvalue, 1e-4)


@pytest.mark.parametrize("power", [1, 2])
def test_leverages_of_one_beside_those_just_below(power, device, small_work_space, monkeypatch):
    """Rows 0 and 1 have dummies of their own, of which the second is hidden in a combination."""
    x, y, own = (8 * randn(3, 20, 2)).round(), (8 * randn(3, 20, 2)).round(), torch.eye(20, dtype=F64).expand(3, -1, -1)
    x[2, 7, 0], y[2, 11, 1] = 9_999_999, NAN
    X = torch.cat([x, own[..., :1], x[..., 1:] + own[..., 1:2]], -1)
    refitted, without_row = [], leverage._without_row
    monkeypatch.setattr(
        leverage, "_without_row", lambda *given: refitted.extend(given[2].tolist()) or without_row(*given)
    )
    s = tlr.summarize(X.to(device), y.to(device), nan_policy="omit", cov=f"HC{power + 1}")
    assert set(refitted) == {1, 7} and s.stderr[:, 2:].isnan().all() and s.fvalue.isnan().all()
    rows = [n for n in range(2, 20) if n != 11]
    want = leveraged(x[2, rows], y[2, rows, 1], np.ones(17), power)[0]
    for each in s[2], pickle.loads(pickle.dumps(s))[2]:
        assert_ratio(each.stderr[:2, 1], want[:2], 1e-7)
        assert_ratio(each.t_test([0, 0, 1, 0, 1]).stderr[1], want[2], 1e-7)


@seeded
@given(seeds, dtypes, st.integers(2, 6), st.sampled_from([0, 1e3, 1e9]), st.booleans(), st.sampled_from([60, 3000]))
def test_regressors_that_are_the_clusters(seed, dtype, count, level, intercept, rows):
    torch.manual_seed(seed)
    clusters, y = torch.arange(rows) % count, randn(3, rows, 2) + level
    X = randn(3, count, count - intercept, dtype=dtype)[:, clusters]
    s = tlr.summarize(X, y.to(dtype), weights=torch.rand(rows), intercept=intercept, cov="cluster", clusters=clusters)
    assert s.stderr.isnan().all() and s.fvalue.isnan().all() and s.conf_int().isnan().all()
    assert s.t_test(randn(count)).pvalue.isnan().all()


@pytest.mark.parametrize("cov", ROBUST)
@pytest.mark.parametrize("dtype, level", [(F32, 0), (F64, 0), (F64, 1e9)])
def test_the_mean_of_a_single_row(cov, dtype, level, device):
    X, y = torch.eye(3, dtype=dtype)[torch.tensor([0] + [1, 2] * 15)], randn(20, 31, dtype=dtype)
    s = tlr.summarize(X[None, :, :2].to(device), (y + level).to(device), **options(cov, 31))
    assert s.t_test([1, 1, 0]).stderr.isnan().all() and s.t_test([1, 0, 1]).stderr.isfinite().all()
    if cov not in ("HC2", "HC3"):
        assert_close(s.stderr[0], peer(X[:, :2], y[0], **options(cov, 31)).bse, 1e-5)


@seeded
@given(seeds, st.sampled_from([F32, F64, torch.float16]), st.sampled_from(COVS), st.data())
def test_an_exact_fit_has_no_tests_and_a_close_one_has(seed, dtype, cov, data):
    torch.manual_seed(seed)
    rows, features = data.draw(st.sampled_from([(9, 2), (100, 3), (100, 20), (4000, 5)]))
    offset, level, intercept, weighted, low_rank = (data.draw(st.booleans()) for _ in range(5))
    X, coef = (randn(8, rows, features) + 10 * offset).to(dtype), randn(8, features, 1).to(dtype)
    if low_rank:
        X[..., -1] = X[..., 0]
    coef[:, 0], coef[:2] = 0, 0
    y = (X @ coef)[..., 0] + 37.1 * (level and intercept)
    given = dict(intercept=intercept, weights=randn(rows).exp() if weighted else None) | options(cov, rows)
    s = tlr.summarize(X, y, **given)
    assert s.stderr.isnan().all() and s.pvalues.isnan().all() and s.f_pvalue.isnan().all()
    assert s.r2[:2].isnan().all() and (s.r2[2:] > 0.9).all()
    size = (X.abs() @ coef.abs())[..., 0].amax(1, keepdim=True) + 37.1
    y += (1e-11 if dtype is F64 else 20 * torch.finfo(dtype).eps) * size * randn(8, rows)
    assert tlr.summarize(X, y, **given).stderr[:, intercept + 1 : features - low_rank].isfinite().all()


@pytest.mark.parametrize("dtype", [F32, F64])
def test_a_constant_target(dtype, device):
    X, y = randn(6, 100, 3, dtype=dtype), torch.full((6, 100, 2), 3.7, dtype=dtype)
    y[..., 1] += torch.randint(-1, 2, (6, 100)) * 2 * torch.finfo(dtype).eps
    for design, intercept in (X, True), (torch.cat([X, dummies(100, 3, dtype).expand(6, -1, -1)], -1), False):
        s = tlr.summarize(design.to(device), y.to(device), intercept=intercept)
        assert all(getattr(s, name).isnan().all() for name in (*GOODNESS, "tvalues"))


def test_each_column_is_rounded_by_its_own_dtype():
    x, noise = array(randn(50, 2)), 1e-9 * array(randn(50))
    X = pd.DataFrame({"single": x[:, 0].astype("float32"), "double": x[:, 1]})
    y = pd.DataFrame({"of single": 2 * x[:, 0], "of double": 2 * x[:, 1] + noise})
    y["single"] = y["of double"].astype("float32")
    assert tlr.summarize(X, y).fvalue.isnan().tolist() == [True, False, True]
    X, y = torch.cat([dummies(50, 2, F32), torch.randn(50, 1)], 1), randn(50)
    assert_close(tlr.summarize(X, y + 1e9, intercept=False).stderr, peer(X, y, intercept=False).bse, 1e-5)


def test_the_rounding_of_a_row_that_the_fit_passes_through_does_not_count():
    X, y, weights = torch.randn(40, 2), torch.randn(40), torch.ones(40)
    X[0, 0] = y[0] = 1e9
    weights[1] = 1e10
    s = tlr.summarize(X, y, weights=weights)
    sigma = np.linalg.norm(exact(X, y, weights).residuals(X, y) * array(weights) ** 0.5) / 37**0.5
    assert s.stderr.isfinite().all()
    assert_ratio(s.residual_std, sigma, 1e-5)


@pytest.mark.parametrize("cov", COVS)
def test_healthy_rows_are_not_read_again(cov, device, monkeypatch):
    monkeypatch.delattr(by_rows, "measured")
    assert tlr.summarize(torch.randn(9, 50, 3).to(device) + 99, torch.randn(9, 50).to(device), **options(cov, 50))


@pytest.mark.parametrize("cov", COVS)
def test_large_integers(cov, device):
    X, near, y = clocks()
    y = torch.stack([y, randn(40)], 1)
    y[0, 1] = NAN
    both = torch.stack([X, X - torch.tensor([NOW, 0])]).to(device)
    s = tlr.summarize(both, y[None].to(device), nan_policy="omit", **options(cov, 40))
    want = peer(near, y[:, 1], **options(cov, 40))
    assert_close(s.model.predict(both)[0, 1:, 1], want.fittedvalues)
    assert_close(s.fvalue[:, 1], [want.fvalue] * 2)
    assert_close(s.stderr[1, :, 1], want.bse)
    assert_ratio(s.params[0, :, 1], [want.params[0] - NOW * want.params[1], *want.params[1:]], 1e-9)
    assert_ratio(s.conf_int().mean(-1), s.params, 1e-9)
    assert_ratio(s.stderr[0, :, 1], [NOW * want.bse[1], *want.bse[1:]], 1e-9)
    for each in s[0], pickle.loads(pickle.dumps(s[0])):
        found, wanted = each.t_test([1, NOW + 50, 2], 1), want.t_test(([1, 50, 2], 1))
        assert_close(
            torch.stack(found)[:, 1], np.ravel([wanted.effect[0], wanted.sd[0, 0], wanted.tvalue[0, 0], wanted.pvalue])
        )


def test_large_integers_in_frames_and_as_the_target():
    X, near, y = clocks()
    frame = pd.DataFrame({"t": X[:, 0], "x": near[:, 1]})
    s, want = tlr.summarize(frame, y), peer(near, y)
    assert_close(s.tvalues[1:], want.tvalues[1:])
    assert_close(s.t_test({"intercept": 1, "t": NOW}).stderr, want.bse[0])
    s, want = tlr.summarize(y[:, None], X[:, 0]), peer(y[:, None], near[:, 0])
    assert_close(s.stderr, want.bse)
    assert_close(s.t_test([1, 0], NOW).tvalue, want.tvalues[0])
    assert abs(s.params[0] - want.params[0] - NOW) <= 512
    with pytest.raises(ValueError, match="holds integers that lie too close together"):
        tlr.summarize(X, y, intercept=False)


def test_a_stored_summary_of_format_3():
    """It has an origin and a row of leverage near 1."""
    near, y = np.array([[0], [1], [2], [3], [9_999_999]]), np.array([1.0, 3.0, 4.0, 8.0, 5.0])
    s, (stderr, fvalue) = torch.load(DATA / "summary_format_3.pt"), leveraged(near, y, np.ones(5), 2)
    assert_ratio(s.t_test([[1, NOW], [0, 1]]).stderr, stderr, 1e-9)
    assert_ratio(s.fvalue, fvalue, 1e-9)
    assert str(s) == str(tlr.summarize(near + NOW, y, cov="HC3"))
