"""`fit_rolling` gives each window the fit of its own rows."""

import pytest
import torch
from torch.nn.functional import pad

import torchlinreg as tlr
from tests.other_shapes import assert_same_fit, copies, on_each_back_end  # noqa: F401
from tests.reference import DATA, F32, F64, INF, NAN, assert_close, assert_promised, conditioned, randn
from torchlinreg.solvers import windows

VARIANTS = "plain", "no intercept", "weights", "gaps", "ridges", "propagate"


def one_by_one(X, y, window, min_rows, weights=None, ridge=0.0, **options):
    """Every window of (B, N, D) and (B, N, K) as a problem of `fit`."""
    window = window or X.shape[1]
    weights = torch.ones(X.shape[:2]) if weights is None else weights
    X, y, weights = (pad(t, (0, 0, window - 1, 0)).unfold(1, window, 1).mT for t in (X, y, weights[..., None]))
    ridge = ridge[:, None] if torch.is_tensor(ridge) else ridge
    model = tlr.fit(X, y, weights=weights[..., 0], ridge=ridge, **options)
    short = model.n_rows < min_rows
    model.coef.mT[short], model.intercept[short], model.rank[short] = NAN, NAN, 0
    return model


@pytest.mark.parametrize(
    "window, variant",
    [(70, "plain"), (1000, "gaps")] + [(window, variant) for window in (7, 131, 420, None) for variant in VARIANTS],
)
def test_each_window_is_a_fit_of_its_rows(on, window, variant):
    X, y, options = randn(2, 530, 2) + 3, randn(2, 530, 2), dict(intercept=variant != "no intercept")
    if variant == "weights":
        options["weights"] = torch.rand(2, 530, dtype=F64) * (torch.rand(2, 530) < 0.7)
        options["weights"][0, 100:260] = 0
        X[options["weights"] == 0] = INF
    elif variant in ("gaps", "propagate"):
        X[0, 300, 1] = y[1, 5, 0] = y[1, 200:210, 1] = NAN
        options["nan_policy"] = "omit" if variant == "gaps" else "propagate"
    elif variant == "ridges":
        options["ridge"] = torch.tensor([[0.0, 2.0], [50.0, 1e12]])
    min_rows = None if variant == "plain" else 2
    model = on(tlr.fit_rolling)(X, y, window, min_rows=min_rows, **options)
    assert_same_fit(model, one_by_one(X, y, window, min_rows or window or 3, **options), 1e-8)


@pytest.mark.parametrize("window", [9, 100, 300, None])
def test_a_long_series_in_small_pieces(small_work_space, window):
    X, y = randn(2, 2, 700).mT.float(), randn(2, 700, 1).float()
    X[1, 350] = NAN
    model = tlr.fit_rolling(X, y, window, min_rows=5, nan_policy="omit")
    want = one_by_one(X, y, window, 5, nan_policy="omit")
    assert_same_fit(model, want, 1e-5)


@pytest.mark.parametrize("window", [100, 400, None])
@pytest.mark.parametrize(
    "dtype, kappa, offset, unit",
    [
        (F32, 1e3, 0, 1),
        (F32, 1, 1e4, 1),
        (F64, 1e10, 0, 1),
        (F64, 1, 1e11, 1),
        (F64, 10, 1, 1e180),
        (F64, 10, 1, 1e-170),
    ],
)
def test_the_promises_hold(on, window, dtype, kappa, offset, unit):
    X, y = conditioned(600, 3, kappa, dtype)
    X = (X + offset) * unit
    model = on(tlr.fit_rolling)(X, y, window)
    for t in 431, 599:
        rows = slice(t + 1 - window if window else 0, t + 1)
        assert_promised(model[t], X[rows], y[rows])


@pytest.mark.parametrize("window", [20, 100, 300])
def test_a_spike_leaves_no_trace(on, window):
    X, y, weights = randn(700, 2), randn(700), torch.ones(700, dtype=F64)
    calm = on(tlr.fit_rolling)(X, y, window, weights=weights)
    X[128, 0], y[127], weights[126] = 1e150, -1e100, 1e200
    assert_same_fit(on(tlr.fit_rolling)(X, y, window, weights=weights)[128 + window :], calm[128 + window :], 1e-13)


def test_a_light_outlier_costs_no_digits(on):
    X, y, weights = randn(200, 2), randn(200), torch.ones(200, dtype=F64)
    X[0], weights[0] = 1e12, 1e-30
    assert_promised(on(tlr.fit_rolling)(X, y, weights=weights)[50], X[:51], y[:51], weights=weights[:51])


@pytest.mark.parametrize("dtype", [F32, F64])
def test_windows_of_low_rank(on, dtype):
    X, y = randn(1, 900, 3, dtype=dtype), randn(1, 900, 1, dtype=dtype)
    X[0, :400, 2], X[0, 500:850, 1] = 0.1, 3 * X[0, 500:850, 0]
    for window in 150, 300, None:
        model = on(tlr.fit_rolling)(X, y, window)
        assert_same_fit(model, one_by_one(X, y, window, window or 4), 1e-5 if dtype == F32 else 1e-9)
        assert model.rank[0, 399] == 2 and model.rank[0, 899] == 3


def test_the_kernels_settle_all_but_extreme_scales(launched, monkeypatch):
    monkeypatch.setattr(windows, "_solve_unsettled", None)
    X, y = randn(3, 1000, 4).cumsum(1) + 1e6, randn(3, 1000)
    for window in 6, 65, 500, None:
        assert tlr.fit_rolling(X, y, window).rank[:, 500:].eq(4).all()
    assert {"reduce_blocks", "join_level", "fit_windows"} <= launched and "solve_deficient" not in launched
    X[0, :, 0], X[1, 600, 1] = 7, NAN
    for intercept in True, False:
        ranks = tlr.fit_rolling(X, y, 300, intercept=intercept, nan_policy="propagate").rank
        assert ranks[:, 700].tolist() == [4 - intercept, 0, 4]
    assert "solve_deficient" in launched


@pytest.mark.parametrize("intercept", [True, False])
def test_a_tiny_column_is_not_taken_for_zeros(intercept):
    X, y = randn(60, 3), randn(60)
    X[:, 0], X[:, 2] = 1e-170 * (-1) ** torch.arange(60), 2 * X[:, 1]
    assert_promised(tlr.fit_rolling(X, y, 20, intercept=intercept)[59], X[40:], y[40:], intercept=intercept)


@pytest.mark.parametrize("lag", [0, 1, 4, 99])
def test_predictions_and_scores(lag):
    X, y, weights = randn(2, 30, 2) + 1e8, randn(2, 30), torch.rand(2, 30, dtype=F64)
    model, want = tlr.fit_rolling(X, y, 8), torch.full((2, 30), NAN, dtype=F64)
    for t in range(7 + lag, 30):
        want[:, t] = tlr.fit(X[:, t - lag - 7 : t - lag + 1], y[:, t - lag - 7 : t - lag + 1]).predict(X[:, t, None])[
            :, 0
        ]
    assert_close(model.predict(X, lag), want)
    assert_close(model.residuals(X, y, lag=lag), y - want)
    assert_close(model[0].predict(X, lag)[0], want[0])
    w, errors, later = weights[:, 7 + lag :], (y - want)[:, 7 + lag :] ** 2, y[:, 7 + lag :]
    spread = (w * (later - (w * later).sum(1, True) / w.sum(1, True)) ** 2).sum(1)
    assert_close(model.mse(X, y, lag, weights=weights), (w * errors).sum(1) / w.sum(1))
    assert_close(model.r2(X, y, lag, weights=weights), 1 - (w * errors).sum(1) / spread)


def test_scores_of_gaps_and_their_gradients():
    X, y = randn(30, 2), randn(30)
    y[20] = NAN
    model = tlr.fit_rolling(X, y, 8, min_rows=6, nan_policy="omit")
    assert model.mse(X, y, nan_policy="propagate").isnan()
    with pytest.raises(ValueError, match="y holds NaN at row 20"):
        model.mse(X, y)
    assert_close(model.mse(X, y, 1, nan_policy="omit"), model.residuals(X, y, 1).square().nanmean())
    assert torch.autograd.gradcheck(lambda X: model.r2(X, y, 1, nan_policy="omit"), X.requires_grad_(), fast_mode=True)


def test_the_model():
    X, y = randn(2, 20, 2), randn(2, 20)
    model = tlr.fit_rolling(X, y, 5)
    for copy in copies(model):
        assert type(copy) is tlr.RollingModel and torch.equal(copy.mse(X, y, 1), model.mse(X, y, 1))
    for series in (
        model[0],
        model[:, 3:],
        model[..., 3:],
        model[[1, 0]],
        model[0, ...],
        model[torch.tensor([True, False])],
    ):
        assert type(series) is tlr.RollingModel
    for single in model[:, -1], model[..., 7], model[0][3], model[:, [4, 9]], model[model.rank > 0], model[0, 5, ...]:
        assert type(single) is tlr.LinearModel
    assert_close(model[..., -1].predict(X[:, :3]), tlr.fit(X[:, -5:], y[:, -5:]).predict(X[:, :3]))
    assert "RollingModel" in repr(model)


@pytest.mark.parametrize("gap", [0.0, NAN])
def test_series_that_share_a_design_are_its_targets(on, monkeypatch, gap):
    X, y, batches, solve = randn(1, 1, 90, 2), randn(2, 3, 90, 2), [], windows._solve
    X[..., 7, 0], y[1, 2, 30, 1] = NAN, gap
    options = dict(min_rows=5, weights=torch.rand(90), ridge=torch.ones(1, 1), nan_policy="omit")
    want = tlr.fit_rolling(X.repeat(2, 3, 1, 1), y, 20, **options)
    monkeypatch.setattr(
        windows, "_solve", lambda problem, *rest: batches.append(problem.batch) or solve(problem, *rest)
    )
    model = on(tlr.fit_rolling)(X, y, 20, **options)
    assert batches == [(2, 3, 2) if gap else ()]
    assert_same_fit(model, want)
    assert_close(model.residuals(X, y, 1), want.residuals(X, y, 1))


def test_many_targets_go_in_runs(launched):
    X, y = randn(2, 300, 2), randn(2, 300, 500)
    X[0, :100, 0] = 0
    model, want = tlr.fit_rolling(X, y, 30), tlr.fit_rolling(X, y[..., ::83], 30)
    assert "solve_deficient" in launched and torch.equal(model.rank[..., ::83], want.rank)
    assert_close(model.residuals(X, y)[..., ::83], want.residuals(X, y[..., ::83]))
    assert_close(model.intercept[..., ::83], want.intercept)


def test_odd_shapes(on):
    assert on(tlr.fit_rolling)(randn(0, 2), randn(0), 3).coef.shape == (0, 2)
    y = randn(2, 3, 200)
    assert_close(on(tlr.fit_rolling)(randn(200, 0), y[0, 0], 90).intercept[89:], y[0, 0].unfold(0, 90, 1).mean(1))
    with pytest.raises(ValueError, match="y holds infinity"):
        on(tlr.fit_rolling)(randn(2, 0), torch.tensor([INF, 0.0]), intercept=False)
    X = randn(2, 1, 200, 2)
    assert_same_fit(on(tlr.fit_rolling)(X, y, 90)[1, 2], tlr.fit_rolling(X[1, 0], y[1, 2], 90))
    X, y = randn(1, 30, 40), randn(1, 30, 1)
    assert_same_fit(on(tlr.fit_rolling)(X, y, 10), one_by_one(X, y, 10, 10))


def test_bad_input():
    X, y = randn(2, 20, 2), randn(2, 20)
    model, huge = tlr.fit_rolling(X, y, 5), X[:1].expand(10**7, 20, 2)
    for error, match, call in [
        (ValueError, "window must be at least 1", lambda: tlr.fit_rolling(X, y, 0)),
        (TypeError, "window must be a whole number", lambda: tlr.fit_rolling(X, y, "5D")),
        (ValueError, "min_rows is 6", lambda: tlr.fit_rolling(X, y, 5, min_rows=6)),
        (
            ValueError,
            "weights holds -1",
            lambda: tlr.fit_rolling(X, y, weights=-torch.ones(20), nan_policy="propagate"),
        ),
        (ValueError, "fit_rolling cannot be differentiated", lambda: tlr.fit_rolling(X.clone().requires_grad_(), y)),
        (
            ValueError,
            r"the model would take .* X as \(10000000, 20, 2\)",
            lambda: tlr.fit_rolling(huge, y[:1, :, None].expand(1, 20, 10**6)),
        ),
        (ValueError, "lag must be at least 0", lambda: model.predict(X, -1)),
        (ValueError, "X has 3 rows", lambda: model.predict(X[:, :3])),
    ]:
        with pytest.raises(error, match=match):
            call()
    y[1, 2] = INF
    with pytest.raises(ValueError, match=r"y holds infinity \(inf\) in problem 1 at row 2"):
        tlr.fit_rolling(X, y, 30, nan_policy="omit")


def test_a_saved_model_still_opens():
    model = torch.load(DATA / "rolling_model_format_1.pt")
    assert model.min_rows == 2
    assert_close(model.predict(torch.arange(4.0)[:, None], lag=1), [NAN, NAN, 2.0, 7.0])


@pytest.mark.parametrize("features", [1, 9])
@pytest.mark.parametrize("intercept", [True, False])
def test_a_bad_value_that_no_full_window_shows(on, features, intercept):
    X, y, weights = randn(5, features), randn(5, 2), torch.ones(5)
    X[3], weights[3] = NAN, INF
    for match, options in [
        ("X holds NaN at row 3", {}),
        ("weights holds inf at row 3", dict(weights=weights, nan_policy="omit")),
        (r"weights holds -1\.0 at row 0", dict(weights=-torch.ones(5), nan_policy="omit")),
        ("ridge must be finite", dict(ridge=torch.tensor(-1.0), nan_policy="omit")),
    ]:
        with pytest.raises(ValueError, match=match):
            on(tlr.fit_rolling)(X, y, 9, intercept=intercept, **options)


@pytest.mark.parametrize("window", [30, 80])
def test_many_features(on, window):
    """On a GPU the shorter windows are summed afresh."""
    X, y, ridge = randn(2, 100, 9), randn(2, 100, 2), torch.tensor([0.0, 3.0])
    X[0, 50, 3] = NAN
    for policy in "omit", "propagate":
        model = on(tlr.fit_rolling)(X, y, window, min_rows=7, ridge=ridge, nan_policy=policy)
        assert_same_fit(model, one_by_one(X, y, window, 7, ridge=ridge, nan_policy=policy))
