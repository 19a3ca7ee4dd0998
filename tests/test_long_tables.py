"""Windows in a long table, by count, span and half-life: each is the fit of its own rows."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import torchlinreg as tlr
from tests.other_shapes import assert_same_fit, copies, on_each_back_end  # noqa: F401
from tests.reference import F32, F64, INF, NAN, assert_close, randn
from torchlinreg.kernels.cpu.launch import windows as launcher
from torchlinreg.rolling.fitting import to_windows
from torchlinreg.solvers import window_order, windows


def table(rows=400):
    """Groups of very different sizes that interleave, and times in bursts, with ties and long gaps."""
    groups = (torch.rand(rows) ** 6 * 12).long()
    times = (torch.rand(rows) ** 12 * 60).long().cumsum(0)[torch.randperm(rows)]
    return randn(rows, 2) + 3, randn(rows, 2), groups, times


def membership(groups, times=None, window=None, span=None, halflife=None):
    """(N, N): which rows each entry fits, and their weights."""
    order = torch.arange(len(groups)) if times is None else times.argsort(stable=True).argsort()
    together = groups[:, None] == groups
    place = (together & (order[:, None] > order)).sum(1)
    rows_ago = place[:, None] - place
    ago = rows_ago if times is None else times[:, None] - times
    inside = together & ((rows_ago >= 0) & (rows_ago < window) if window else (ago >= 0) & (ago < (span or INF)))
    return inside, (0.5 ** (ago.double() / (halflife or INF))).where(inside, 0.0)


def refits(X, y, shares, min_rows, weights=1.0, **options):
    model = tlr.fit(X[None], y[None], weights=shares * weights, **options)
    short = model.n_rows < min_rows
    model.coef.mT[short], model.intercept[short], model.rank[short] = NAN, NAN, 0
    return model


RULES = [
    dict(window=5), dict(window=70), {}, dict(span=30), dict(span=700),
    dict(halflife=300), dict(window=45, halflife=200), dict(span=900, halflife=400),
]  # fmt: skip


@pytest.mark.parametrize("rule", RULES, ids=str)
@pytest.mark.parametrize("variant", ["plain", "no intercept", "gaps", "propagate", "ridge"])
def test_each_window_is_a_fit_of_its_rows(on, rule, variant):
    (X, y, groups, times), options = table(), dict(intercept=variant != "no intercept")
    if variant in ("gaps", "propagate"):
        X[300, 1] = y[5, 0] = y[200:210, 1] = NAN
        options["nan_policy"] = "omit" if variant == "gaps" else "propagate"
    elif variant == "ridge":
        options |= dict(ridge=0.7, weights=torch.rand(400, dtype=F64) * (torch.rand(400) < 0.7))
    model = on(tlr.fit_rolling)(X, y, groups=groups, times=times, min_rows=2, **rule, **options)
    assert_same_fit(model, refits(X, y, membership(groups, times, **rule)[1], 2, **options), 1e-7)


@pytest.mark.parametrize("rule", [dict(window=70), dict(span=700, halflife=400), {}], ids=str)
@pytest.mark.parametrize("dtype, intercept", [(F32, True), (F64, False)])
def test_the_unrolled_stages_agree(monkeypatch, rule, dtype, intercept):
    from torchlinreg.kernels.cpu.windows import unrolled

    X, y, groups, times = table()
    X[100, 0], y[7, 1], X[groups == 1, 1] = NAN, INF, 0
    options = dict(groups=groups if rule else None, times=times, intercept=intercept, nan_policy="propagate", **rule)
    want, made, answer_for = tlr.fit_rolling(X.to(dtype), y.to(dtype), **options), [], unrolled.answer_for
    monkeypatch.setattr(launcher, "MIN_UNROLLED_WINDOWS", 0)
    monkeypatch.setattr(unrolled, "answer_for", lambda *shape: made.append(shape) or answer_for(*shape))
    assert_same_fit(tlr.fit_rolling(X.to(dtype), y.to(dtype), **options), want, 1e-5 if dtype is F32 else 1e-9)
    assert made


@pytest.mark.parametrize("unit", [1, 1e-170])
@pytest.mark.parametrize("rule", [dict(window=70), dict(span=700)], ids=str)
def test_the_triangle_of_each_window(on, rule, unit):
    (X, y, groups, times), weights = table(200), torch.rand(200, dtype=F64) * (torch.rand(200) < 0.8)
    defaults = dict(window=None, span=None, halflife=None, min_rows=None, intercept=True, ridge=1.0, nan_policy="raise")

    def squares(X, y, **options):
        found = to_windows("this test", X, y, **options)
        arranged = window_order.arrange(found.table, found.layout)
        return described(map(arranged.by_row, windows.triangles(arranged.series, arranged.layout.rule)))

    def described(fields):
        factor, origin, drift, weight, pairs, rows, residual, logs = fields
        products = (factor / unit).mT @ (factor[..., :2] / unit)
        total = (factor[..., 2:] / unit).square().sum(1) + (residual / unit).square()
        return torch.cat(
            [products.flatten(1), (origin + drift) / unit, total, torch.stack([weight, pairs, rows, logs], 1)], 1
        )

    got = on(squares)(X * unit, y * unit, groups=groups, times=times, weights=weights, **defaults | rule)
    each = membership(groups, times, **rule)[1] * weights
    problem = tlr.inputs.arguments.to_problem(X[None] * unit, y[None] * unit, each)[0]
    used = each.any(1)
    assert_close(got[used], described(tlr.kernels.load("portable").triangle(problem))[used], 1e-10)


@pytest.mark.parametrize("dtype", [F32, F64, torch.int64])
def test_rows_are_taken_bit_for_bit(monkeypatch, launched, dtype):
    monkeypatch.setattr("torchlinreg.kernels.cpu.launch.groups.MIN_TAKEN_ROWS", 1)
    values = torch.randint(-(2**63), 2**63 - 1, (1, 300, 2, 3)).to(dtype)
    for tensor in values, values[..., 1:], values[..., 0], values[0, :, 0].T.contiguous().T[None]:
        for positions in torch.randint(300, (500,)), torch.tensor([4, 6, 5, 7]), torch.arange(3, 200):
            launched.clear()
            assert tlr.kernels.load("cpu").take(tensor, 1, positions).equal(tensor[:, positions])
            assert "pad_groups" in launched


def as_frame(rows=60):
    """Two stocks' rows in no order, by day, with a weekend after every five."""
    days = pd.bdate_range("2024-03-01", periods=rows // 2, tz="America/New_York").repeat(2)
    frame = pd.DataFrame({"stock": ["IBM", "GE"] * (rows // 2), "date": days, "x": randn(rows), "y": randn(rows)})
    return frame.iloc[torch.randperm(rows).numpy()]


@pytest.mark.parametrize("times", [None, "ties"])
@pytest.mark.parametrize("lag", [0, 1, 3])
def test_a_lag_stays_in_its_group_and_out_of_sample(on, times, lag):
    X, y, groups, clock = table(120)
    times, y = times and clock, y[:, 0]
    model = tlr.fit_rolling(X, y, 9, groups=groups, times=times, min_rows=4)
    moments, want = torch.arange(120) if times is None else times, torch.full((120,), NAN, dtype=F64)
    for t in range(120):
        earlier = moments[(groups == groups[t]) & (moments <= moments[t])].unique()
        if lag < len(earlier):
            entry = ((groups == groups[t]) & (moments == earlier[-1 - lag])).nonzero()[-1, 0] if lag else t
            want[t] = model.intercept[entry] + X[t] @ model.coef[entry]
    assert_close(on(lambda X: model.to(X.device).predict(X, lag))(X), want)
    assert_close(on(lambda X, y: model.to(X.device).mse(X, y, lag))(X, y), (y - want).square().nanmean())


@pytest.mark.parametrize("span", ["7D", "168h", datetime.timedelta(7), pd.Timedelta("7D"), np.timedelta64(1, "W")])
def test_dates_count_elapsed_time(span):
    """The clocks change on 10 March, so seven days then reach back over six dates."""
    frame = as_frame().assign(other=lambda frame: frame.x**2)
    hours = torch.tensor((frame.date - frame.date.min()).to_numpy() // np.timedelta64(1, "h"))
    X, y, groups = (
        torch.tensor(frame[["x"]].values),
        torch.tensor(frame[["y", "other"]].values),
        torch.tensor(frame.index % 2),
    )
    want = refits(X, y, membership(groups, hours, span=168, halflife=48)[1], 2)
    for data in frame, pl.from_pandas(frame):
        options = dict(groups=data["stock"], times=data["date"], span=span, halflife="2D")
        assert_same_fit(tlr.fit_rolling(data[["x"]], data[["y", "other"]], **options), want)
    assert want.n_rows.max() == 6


def test_the_model_of_a_long_table():
    frame = as_frame()
    model = tlr.fit_rolling(frame[["x"]], frame.y, 10, groups=frame.stock, times=frame.date)
    own = frame[frame.stock == "IBM"]
    newest = own.sort_values("date").tail(10)
    for copy in model, *copies(model):
        assert copy.to_frame().index.equals(frame.index)
        assert copy.loc["IBM"].to_frame().equals(model.to_frame().loc[own.index])
        assert_same_fit(copy.latest().loc["IBM"], tlr.fit(newest[["x"]], newest.y))
    assert_close(model.loc["IBM"].predict(own[["x"]], 1), model.predict(frame[["x"]], 1)[frame.index % 2 == 0])
    for fitted in model, model.latest():
        for index in "IBM", ["IBM", "GE"], slice("IBM", None):
            with pytest.raises(TypeError, match=r"for a label use model\.loc\['IBM'\]"):
                fitted[index]
        with pytest.raises(KeyError, match="no group has the label 'HP'"):
            fitted.loc["HP"]
    with pytest.raises(TypeError, match="got a Series; pass no groups"):
        model.predict(frame[["x"]], frame.stock)


def test_several_keys():
    frame = as_frame().assign(month=lambda frame: frame.date.dt.month)
    X, y, keys = frame[["x"]], frame.y, frame[["stock", "month"]]
    model, april = tlr.fit_groups(X, y, keys), frame[(frame.stock == "IBM") & (frame.month == 4)]
    assert model.labels.tolist() == [("GE", 3), ("GE", 4), ("IBM", 3), ("IBM", 4)]
    assert model.to_frame().index.names == ["stock", "month"]
    assert_same_fit(model.loc["IBM", 4], tlr.fit(april[["x"]], april.y))
    assert_same_fit(tlr.fit_rolling(X, y, groups=keys, times=frame.date).latest(), model)
    for copy in copies(model):
        assert_close(copy.predict(april[["x"]], april[["month", "stock"]]), model[3].predict(april[["x"]]))


@pytest.mark.parametrize(
    "options, cause",
    [
        (lambda f: dict(window="30D"), "pass span and times"),
        (lambda f: dict(span="30D"), "span needs the time of each row"),
        (lambda f: dict(window=5, span="30D", times=f.date), "cannot be combined"),
        (lambda f: dict(span=30, times=f.date), "times are dates"),
        (lambda f: dict(span="30D", times=f.x), "times are numbers"),
        (lambda f: dict(span="1M", times=f.date), "no fixed length"),
        (lambda f: dict(halflife="2D"), "needs dates"),
        (lambda f: dict(halflife=0), "above 0"),
        (lambda f: dict(times=f.date.where(f.x > 0)), "times is missing"),
        (lambda f: dict(times="date"), "pass a column"),
        (lambda f: dict(groups="stock"), "pass the column itself"),
        (lambda f: dict(groups=[f.stock, f.date]), "several keys as one frame"),
    ],
)
def test_bad_input(options, cause):
    frame = as_frame()
    with pytest.raises((TypeError, ValueError), match=cause):
        tlr.fit_rolling(frame[["x"]], frame.y, **options(frame))
