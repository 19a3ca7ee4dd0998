"""`summarize` against statsmodels, and against exact arithmetic where that is no reference."""

import io
import math
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch

import torchlinreg as tlr
from tests.reference import DATA, F32, NAN, array, assert_close, conditioned, exact, randn
from torchlinreg.inference import sandwich

COVS = ["classical", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC"]
FIELDS = dict(
    params="params", stderr="bse", tvalues="tvalues", pvalues="pvalues", r2="rsquared", adj_r2="rsquared_adj",
    df_resid="df_resid", fvalue="fvalue", f_pvalue="f_pvalue",
)  # fmt: skip


def options(cov, rows):
    return dict(cov=cov) | dict(cluster=dict(clusters=np.arange(rows) * 7 % 9), HAC=dict(lags=3)).get(cov, {})


def peer(X, y, weights=None, intercept=True, cov="classical", clusters=None, lags=None):
    X, y = array(X), array(y)
    weights = np.ones(len(y)) if weights is None else array(weights)
    used = (weights > 0) & ~np.isnan(y) & ~np.isnan(X).any(1)
    keywords = dict(groups=np.unique(clusters[used], return_inverse=True)[1]) if cov == "cluster" else {}
    model = sm.WLS(y[used], np.c_[np.ones((len(y), int(intercept))), X][used], weights[used])
    keywords |= dict(maxlags=lags) if cov == "HAC" else {}
    return model.fit(cov_type=cov.replace("classical", "nonrobust"), cov_kwds=keywords, use_t=True)


def assert_matches(s, want, target=..., tol=1e-9):
    for ours, theirs in FIELDS.items():
        assert_close(
            getattr(s, ours).movedim(-1, 0)[target] if target is not ... else getattr(s, ours),
            getattr(want, theirs),
            tol,
        )
    assert_close(s.conf_int(0.9)[:, target], want.conf_int(0.1), tol)
    assert_close(s.residual_std[target], want.scale**0.5, tol)


@pytest.mark.parametrize("cov", COVS)
@pytest.mark.parametrize("intercept", [True, False])
def test_weighted_and_masked_batches(cov, intercept, device):
    X, y, weights = randn(2, 2, 50, 3) + 2, randn(2, 2, 50), torch.rand(2, 2, 50).double()
    weights[weights < 0.2] = 0
    weights[0, 0, ::9] = 0  # a whole cluster
    X[weights == 0], y[weights == 0] = math.inf, NAN
    s = tlr.summarize(X.to(device), y.to(device), weights=weights.to(device), intercept=intercept, **options(cov, 50))
    assert s.pvalues.device.type == device
    for b in np.ndindex(2, 2):
        assert_matches(s[b], peer(X[b], y[b], weights[b], intercept, **options(cov, 50)))


@pytest.mark.parametrize("cov", COVS)
@pytest.mark.parametrize("designs", [(1, 1), (2, 1), (2, 3)])
@pytest.mark.parametrize("gaps", ["X", "y"])
def test_shared_designs_and_missing_data_in_chunks(cov, designs, gaps, small_work_space):
    X, y = randn(*designs, 70, 2), randn(2, 3, 70, 2)
    X[0, 0, 5, 1] = NAN
    if gaps == "y":
        y[torch.rand(y.shape) < 0.1] = NAN
    s = tlr.summarize(X, y, nan_policy="omit", **options(cov, 70))
    for *b, k in (0, 0, 0), (1, 2, 1), (0, 1, 1):
        b = tuple(b)
        assert_matches(s[b], peer(X.expand(2, 3, -1, -1)[b], y[b][:, k], **options(cov, 70)), k)


@pytest.mark.parametrize("cov", COVS)
def test_one_design_for_many_problems_and_a_tall_one(cov):
    X, y = randn(1, 40, 2), randn(600, 40)
    assert_matches(tlr.summarize(X, y, **options(cov, 40))[599], peer(X[0], y[599], **options(cov, 40)))
    assert_matches(tlr.summarize(X[0], y.T, **options(cov, 40)), peer(X[0], y[599], **options(cov, 40)), 599)
    X, y = randn(5000, 2), randn(5000)
    assert_matches(tlr.summarize(X, y, **options(cov, 5000)), peer(X, y, **options(cov, 5000)))


def test_labels_of_clusters():
    X, y, codes = randn(2, 30, 1), randn(2, 30), np.stack([np.arange(30) % 5, np.arange(30) // 4])
    want = np.stack([peer(X[b], y[b], cov="cluster", clusters=codes[b]).bse for b in range(2)])
    for labels in torch.tensor(codes) * 10**15, codes.astype(str), codes.astype("datetime64[D]"), codes / 3:
        assert_close(tlr.summarize(X, y, cov="cluster", clusters=labels).stderr, want)
    labels = pd.Series(list("abcde") * 6, dtype="category")
    assert_close(tlr.summarize(X[0], y[0], cov="cluster", clusters=labels).stderr, want[0])
    labels[29] = None
    with pytest.raises(ValueError, match="clusters has a missing label"):
        tlr.summarize(X, y, cov="cluster", clusters=labels)
    masked = tlr.summarize(X, y, weights=np.arange(30) < 29, cov="cluster", clusters=labels)
    assert_close(masked.stderr[0], peer(X[0, :29], y[0, :29], cov="cluster", clusters=codes[0, :29]).bse)


@pytest.mark.parametrize("cov", COVS)
@pytest.mark.parametrize("dtype", [F32, torch.float64])
def test_what_the_data_cannot_identify(cov, dtype, device):
    x, y = randn(60, 2, dtype=dtype) * torch.tensor([1e-6, 1e5]), randn(60, dtype=dtype)
    dummies = torch.eye(3, dtype=dtype)[torch.arange(60) % 3]
    X, tol = torch.cat([x, dummies, 0 * x[:, :1]], 1), 1e-5 if dtype is F32 else 1e-8
    s, want = (
        tlr.summarize(X.to(device), y.to(device), **options(cov, 60)),
        peer(X[:, :4] / X[:, :4].std(0), y, **options(cov, 60)),
    )
    assert s.stderr.isnan().tolist() == [True, False, False, True, True, True, True]
    assert_close(s.tvalues[1:3], want.tvalues[1:3], tol)
    assert_close(s.fvalue, want.fvalue, tol)
    assert_close(s.t_test({"x2": 1, "x4": -1}).pvalue, want.pvalues[3], tol)
    assert_close(s.t_test({"intercept": 1, "x4": 1}).stderr, want.bse[0], tol)
    assert s.t_test({"x2": 1, "x4": -0.999}).stderr.isnan()


@pytest.mark.parametrize("cov", COVS)
def test_a_wide_design_of_low_rank(cov, device):
    x, y = randn(40, 3), randn(40)
    X = torch.cat([x[:, :1], x[:, 1:].repeat(1, 60)], 1)
    s, want = tlr.summarize(X.to(device), y.to(device), **options(cov, 40)), peer(x, y, **options(cov, 40))
    assert s.stderr.isnan().tolist() == [False] * 2 + [True] * 120
    assert_close(s.stderr[:2], want.bse[:2], 1e-9)
    assert_close(s.fvalue, want.fvalue, 1e-9)
    assert_close(s.t_test([0, 0] + [1, 0] * 60).stderr, want.bse[2], 1e-9)


@pytest.mark.parametrize("dtype", [F32, torch.float64])
def test_a_rounded_combination_far_from_zero_spares_the_other_columns(dtype):
    x, y = randn(200, 80, 3, dtype=dtype) + 1000, randn(200, 80, dtype=dtype)
    s = tlr.summarize(torch.cat([x, 0.3 * x[..., :1] + 0.01 * x[..., 1:2]], -1), y)
    assert (s.stderr.isnan() == torch.tensor([False, True, True, False, True])).all()
    assert_close(s.stderr[:, 3], tlr.summarize(x, y).stderr[:, 3], 1e-3)


def test_a_row_of_leverage_one_spoils_only_its_own_parameter():
    X, y = torch.cat([randn(30, 1), torch.eye(30)[:, :1]], 1), randn(30)
    s = tlr.summarize(X, y, cov="HC3")
    assert s.stderr[2].isnan() and s.fvalue.isnan()
    assert_close(s.stderr[:2], peer(X[1:, :1], y[1:], cov="HC3").bse)


@pytest.mark.parametrize("cov", COVS)
def test_problems_without_an_answer_leave_the_others_alone(cov, device):
    X, y, mask = randn(4, 30, 2), randn(4, 30), torch.ones(4, 30, dtype=torch.bool)
    X[0, 3, 0], mask[1], mask[2, 3:] = NAN, False, False
    s = tlr.summarize(X.to(device), y.to(device), weights=mask.to(device), nan_policy="propagate", **options(cov, 30))
    assert s.stderr[:3].isnan().all() and s.pvalues[:3].isnan().all() and s.fvalue[:3].isnan().all()
    assert s.df_resid[1:].tolist() == [0, 0, 27] and "nan" in str(s)
    assert_matches(s[3], peer(X[3], y[3], **options(cov, 30)))


@pytest.mark.parametrize("cov", COVS)
def test_most_targets_have_no_rows(cov):
    X, y = randn(30, 2), randn(30, 40)
    y[:, 3:33], y[:, 0], y[4, 35] = NAN, 0, NAN
    s = tlr.summarize(X, y, nan_policy="omit", **options(cov, 30))
    assert s.params[:, 3:33].isnan().all() and s.stderr[:, 3:33].isnan().all() and s.r2[3:33].isnan().all()
    assert not s.df_resid[3:33].any() and not s.df_tests[3:33].any() and not s.params[:, 0].any()
    for target in 1, 35:
        assert_matches(s, peer(X, y[:, target], **options(cov, 30)), target)


@pytest.mark.parametrize("unit, fused", [(1.0, True), (1e-170, False), (1e170, False)])
def test_the_errors_of_many_targets_come_from_the_kernel_if_in_range(monkeypatch, unit, fused):
    X, y, weights = randn(40, 3), randn(40, 400) + 1e4, torch.rand(40).double()
    calls, sums = [], sandwich._sums
    monkeypatch.setattr(sandwich, "_sums", lambda *given: calls.append(1) or sums(*given))
    s, want = tlr.summarize(X, y * unit, weights=weights), peer(X, y[:, 399], weights)
    assert_close(s.stderr[:, 399] / unit, want.bse, 1e-9)
    assert_close(s.r2[399], want.rsquared, 1e-9)
    assert fused == (not calls)


@pytest.mark.parametrize("shape", [(0, 9, 2), (2, 0, 2), (2, 9, 0), (2, 5, 40)])
@pytest.mark.parametrize("cov", ["classical", "HC3", "cluster"])
def test_degenerate_shapes(shape, cov, device):
    y = randn(*shape[:2])
    s = tlr.summarize(randn(*shape).to(device), y.to(device), **options(cov, shape[1]))
    assert s.pvalues.shape == (shape[0], shape[2] + 1) and len(s.to_frame()) == s.params.numel() and str(s)
    if shape[2]:
        assert s.stderr.isnan().all()
    else:
        assert_close(s.stderr[0], peer(randn(9, 0), y[0], **options(cov, 9)).bse)


def test_an_ill_conditioned_design_far_from_zero(device):
    X, y = conditioned(60, 4, 1e7)
    X, y = X + 1000, y + 1e6
    truth, s = exact(X, y), tlr.summarize(X.to(device), y.to(device))
    sigma = np.linalg.norm(truth.residuals(X, y)) / 55**0.5
    # A slope's standard error is sigma over what the other columns leave of its own.
    left = [
        np.linalg.norm(exact(np.delete(array(X), j, 1), X[:, j]).residuals(np.delete(array(X), j, 1), X[:, j]))
        for j in range(4)
    ]
    assert_close(array(s.stderr[1:]) * left / sigma, np.ones(4), 1e-7)


@pytest.mark.parametrize("cov", ["classical", "HC3"])
@pytest.mark.parametrize("x_unit, y_unit", [(1e170, 1), (1e-170, 1), (1, 1e170), (1, 1e-170), (1e120, 1e-120)])
def test_units_do_not_matter(cov, x_unit, y_unit):
    X, y = randn(30, 2), randn(30)
    assert_close(tlr.summarize(X * x_unit, y * y_unit, cov=cov).tvalues, peer(X, y, cov=cov).tvalues)


def test_a_close_fit_in_large_units_does_not_underflow():
    X = randn(30, 2)
    y = X.sum(1) + 1e-9 * randn(30)
    ratios = tlr.summarize(X * 2.0**505, y, cov="HC0").tvalues / tlr.summarize(X, y, cov="HC0").tvalues
    assert_close(ratios, torch.ones(3), 1e-5)


def test_p_values_far_into_the_tail():
    X = randn(100, 1, dtype=F32)
    y = X[:, 0] + 0.01 * randn(100, dtype=F32)
    s, want = tlr.summarize(X, y), peer(X, y).pvalues[1]
    assert s.stderr.dtype is s.model.coef.dtype is F32 and 0 < want < 1e-150
    assert_close(s.pvalues[1] / want, 1.0, 1e-8)


def test_contrasts():
    X, y, lines = randn(3, 30, 2), randn(3, 30, 4), [[0, 1, -1], [1, 2, 3]]
    s = tlr.summarize(X, y, cov="HC1")
    got, want = s.t_test(lines, 0.5), peer(X[2], y[2, :, 3], cov="HC1").t_test((lines, [0.5, 0.5]))
    for ours, theirs in zip(got, (want.effect, want.sd, want.tvalue, want.pvalue), strict=True):
        assert_close(ours[2, :, 3], theirs)
    assert_close(s.t_test(lines[1]).stderr, got.stderr[:, 1])


def test_tables():
    X, y = (
        pd.DataFrame(array(randn(30, 2)), columns=["age", "dose"]),
        pd.DataFrame(array(randn(30, 2)), columns=["a", "b"]),
    )
    s, want = tlr.summarize(X, y), peer(X, y["b"])
    assert_close(
        s.to_frame().loc[("b", "dose")],
        [want.params[2], want.bse[2], want.tvalues[2], want.pvalues[2], *want.conf_int()[2]],
    )
    assert "[target b]" in str(s) and f"{want.bse[2]:.5g}" in str(s).splitlines()[-3]
    assert list(tlr.summarize(X, y["a"]).to_frame().index) == ["intercept", "age", "dose"]
    batch = tlr.summarize(randn(50, 100, 10, 2), randn(50, 100, 10))
    assert len(str(batch).splitlines()) < 30 and "4,997 more" in str(batch)
    assert batch.to_frame().loc[(7, 9, "x1"), "stderr"] == batch.stderr[7, 9, 2]


def test_saving():
    s, file = tlr.summarize(randn(3, 20, 2), randn(3, 20), cov="HC3"), io.BytesIO()
    torch.save(s, file)
    for copy in pickle.loads(pickle.dumps(s)), torch.load(io.BytesIO(file.getvalue())):
        assert str(copy) == str(s)
    frozen = torch.load(DATA / "summary_format_1.pt")
    stored, fields = s.__getstate__()["estimates"], frozen.__getstate__()["estimates"]
    assert stored.keys() == fields.keys() | {"log_likelihood"} and "filling" in stored
    assert_matches(frozen, peer([[0], [1], [2], [3]], [1, 3, 4, 8], cov="HC1"))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda X, y: tlr.summarize(X, y, cov="hc3"), "cov must be one of"),
        (lambda X, y: tlr.summarize(X, y, cov="HAC"), "needs lags"),
        (lambda X, y: tlr.summarize(X, y, cov="HAC", lags=-1), "lags must be"),
        (lambda X, y: tlr.summarize(X, y, cov="HAC", lags=1.5), "lags must be an integer"),
        (lambda X, y: tlr.summarize(X, y, clusters=[0] * 9), "clusters has no meaning"),
        (lambda X, y: tlr.summarize(X, y, cov="cluster", clusters=[0, 1]), "clusters has shape"),
        (lambda X, y: tlr.summarize(X, y, cov="cluster", clusters=np.zeros((2, 9))), "clusters has the batch"),
        (lambda X, y: tlr.summarize(X, y * NAN), "y holds NaN"),
        (lambda X, y: tlr.summarize(X.requires_grad_(), y), "X requires grad"),
        (lambda X, y: tlr.summarize(X, y).conf_int(95), "level must be"),
        (lambda X, y: tlr.summarize(X, y).t_test([1, -1]), "the intercept first"),
        (lambda X, y: tlr.summarize(X, y).t_test({"z": 1}), "contrast names"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(randn(9, 2), randn(9))


def test_extras_are_loaded_on_use_and_named_when_missing():
    script = """
import sys, pytest, torchlinreg as tlr, torchlinreg.plot
extras = {"scipy", "pandas", "sklearn", "matplotlib"}
assert not (extras | {"numba"}) & set(sys.modules)
s = tlr.summarize([[0], [1], [2]], [0, 1, 3])
sys.modules.update(dict.fromkeys([*extras, "scipy.special"]))
assert s.stderr.isfinite().all()
for extra, call in [
    ("stats", lambda: s.pvalues),
    ("stats", s.to_frame),
    ("sklearn", lambda: __import__("torchlinreg.sklearn")),
    ("plot", lambda: tlr.plot.fit(s.model, [[0]], [0])),
]:
    with pytest.raises(ImportError, match=f"extra '{extra}'"):
        call()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("cov", ["HC3", "HAC"])
def test_a_design_too_large_for_the_kernel(launched, cov):
    X, y = randn(500, 330), randn(500)
    assert_matches(tlr.summarize(X, y, **options(cov, 500)), peer(X, y, **options(cov, 500)))
    assert "write_panel" in launched and "sum_scores" not in launched


@pytest.mark.parametrize("cov", ["HC0", "HC1", "HC2", "HC3", "HAC"])
def test_fewer_degrees_of_freedom_than_features_still_give_an_f_statistic(device, cov):
    X, y = randn(12, 7), randn(12)
    assert_matches(tlr.summarize(X.to(device), y.to(device), **options(cov, 12)), peer(X, y, **options(cov, 12)))
