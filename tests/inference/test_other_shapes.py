"""The summary of a group, a window or a stream is `summarize` of its rows."""

import copy
import io

import numpy as np
import pandas as pd
import pytest
import torch

import torchlinreg as tlr
from tests.inference.test_members import assert_same
from tests.inference.test_summary import COVS, options
from tests.reference import DATA, F32, F64, NAN, assert_close, randn

# Each changes the data, or adds options. All three shapes take them.
CASES = "plain", "no intercept", "own constant", "weights", "gaps", "low rank", "ridge", "far", "integers", "exact"


def table(case, rows):
    """X, y, the options that have a value for each row, and the others."""
    X, y, by_row, settings = randn(rows, 3), randn(rows, 2), {}, {}
    if case in ("no intercept", "own constant"):
        settings = dict(intercept=False)
        X[:, 1] = 2 if case == "own constant" else X[:, 1]
    elif case == "weights":
        by_row = dict(weights=torch.rand(rows).double() * (torch.arange(rows) % 7 != 0))
    elif case == "gaps":
        X[3::11, 0], y[5::9, 1], settings = NAN, NAN, dict(nan_policy="omit")
    elif case == "low rank":
        X[:, 2] = X[:, 0]
    elif case == "ridge":
        settings = dict(ridge=2.0)
    elif case == "far":
        X, y = X + 1e4, y + 1e4
    elif case == "integers":
        X = (100 * X).long() + 2**60
    elif case == "exact":
        y[:, 1] = X.sum(1)
    return X, y, by_row, settings


def of_rows(rows, X, y, by_row, settings):
    return tlr.summarize(X[rows], y[rows], **{name: values[rows] for name, values in by_row.items()}, **settings)


def reloaded(stored):
    file = io.BytesIO()
    torch.save(stored, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("case", [*CASES, *COVS[1:], "frequencies", "poisson"])
def test_groups(case):
    X, y, by_row, settings = table(case, 150)
    groups = np.array(list("cab"))[np.arange(150) ** 2 % 7 % 3]
    if case in COVS:
        settings = options(case, 150)
        by_row = dict(clusters=settings.pop("clusters")) if case == "cluster" else {}
    elif case == "frequencies":
        by_row = dict(frequencies=torch.randint(3, (150,)))
    elif case == "poisson":
        y, by_row, settings = (2 * y).abs().round(), dict(offset=randn(150) / 4), dict(family="poisson")
    s = tlr.summarize_groups(X, y, groups, **by_row, **settings)
    assert s.labels.tolist() == ["a", "b", "c"]
    for label in s.labels:
        want, rows = of_rows(groups == label, X, y, by_row, settings), np.flatnonzero(groups == label)[-3:]
        assert_same(s.loc[label], want, 1e-7)
        assert_close(s.predict(X[rows], groups[rows]).stderr, want.predict(X[rows]).stderr, 1e-7)


@pytest.mark.parametrize("case", ["plain", "weights", "gaps", "low rank", "far", "integers", "exact"])
def test_many_rows_are_summed_where_they_lie(case, monkeypatch, launched):
    (X, y, by_row, settings), groups = table(case, 300), torch.arange(300) % 10
    groups[0] = 10 if case == "weights" else 0  # a group without a usable row
    y = y[:, 1] if case == "gaps" else y
    want = tlr.summarize_groups(X, y, groups, **by_row, **settings)
    monkeypatch.setattr("torchlinreg.kernels.cpu.launch.groups.MIN_SCATTERED_ROWS", 1)
    launched.clear()
    assert_same(tlr.summarize_groups(X, y, groups, **by_row, **settings), want, 1e-8)
    assert "solve_groups" in launched and ("pad_groups" in launched) == (case in ("weights", "low rank", "exact"))
    if case == "gaps":  # only the group with a gap needs its targets apart
        y = randn(300, 2).index_put((torch.tensor(5), torch.tensor(1)), torch.tensor(NAN, dtype=F64))
        s = tlr.summarize_groups(X, y, groups, **settings)
        for g in 4, 5:
            assert_same(s[g], of_rows(groups == g, X, y, by_row, settings))


def test_groups_of_any_size_spoil_no_other(device):
    sizes = torch.tensor([1, 3, 4, 40, 700, 2])
    groups = torch.arange(6).repeat_interleave(sizes)[torch.randperm(750)]
    X, y = randn(750, 2), randn(750)
    s = tlr.summarize_groups(X.to(device), y.to(device), groups.to(device))
    assert s.stderr.isnan().all(1).tolist() == (sizes < 4).tolist()
    for g in range(6):
        assert_same(s[g], tlr.summarize(X[groups == g], y[groups == g]))


def test_groups_keep_their_labels():
    keys = pd.DataFrame({"firm": list("xy") * 20, "year": [1] * 20 + [2] * 20})
    X, y = pd.DataFrame(randn(40, 2), columns=["a", "b"]), randn(40)
    s, rows = reloaded(tlr.summarize_groups(X, y, keys)), ((keys.firm == "y") & (keys.year == 1)).to_numpy(copy=True)
    want = tlr.summarize(X[rows], y[rows])
    assert_same(s.loc["y", 1], want)
    assert s.to_frame().index.names == ["firm", "year", "parameter"] and "group ('x', 2)" in repr(s)
    assert_close(s.to_frame().loc["y", 1], want.to_frame())
    with pytest.raises(KeyError):
        s.loc["z", 1]
    with pytest.raises((KeyError, TypeError, IndexError), match=r"\.loc"):
        tlr.summarize_groups(X, y, keys.firm)["x"]


@pytest.mark.parametrize("case", CASES)
def test_windows(case):
    X, y, by_row, settings = table(case, 60)
    s = tlr.summarize_rolling(X, y, 15, min_rows=8, **by_row, **settings)
    assert s.params[:7].isnan().all() and s.stderr[:7].isnan().all()
    for t in 11, 14, 15, 37, 59:
        want = of_rows(slice(max(0, t - 14), t + 1), X, y, by_row, settings)
        assert_same(s[t], want, 1e-7)
        if t < 59:
            assert_close(s.predict(X, lag=1).stderr[t + 1], want.predict(X[t + 1 : t + 2]).stderr[0], 1e-7)


@pytest.mark.parametrize("window", [dict(), dict(window=9), dict(span=25)])
def test_windows_in_a_batch_of_long_tables(window, device, small_work_space):
    X, y, groups, times = randn(2, 90, 2), randn(2, 90), torch.arange(90) % 2, torch.randperm(90)
    s = tlr.summarize_rolling(X.to(device), y.to(device), groups=groups, times=times, **window)
    for t in (times >= 80).nonzero()[:, 0].tolist():
        rows = times.argsort()
        rows = rows[
            (groups[rows] == groups[t]) & (times[rows] <= times[t]) & (times[rows] > times[t] - window.get("span", 99))
        ]
        rows = rows[-window.get("window", 99) :]
        assert_same(s[:, t], tlr.summarize(X[:, rows], y[:, rows]))


def test_a_spike_costs_later_windows_no_digits(monkeypatch):
    monkeypatch.setattr("torchlinreg.problem.CHUNK", 2**16)  # so that they come in two runs
    X, y = randn(3000, 2), randn(3000)
    X[100], y[100] = 1e9, 1e12
    s = tlr.summarize_rolling(X, y, 50)
    for t in 150, 1637, 1638, 2999:
        assert_same(s[t], tlr.summarize(X[t - 49 : t + 1], y[t - 49 : t + 1]), 1e-11)


def test_windows_keep_the_index_of_their_table():
    X = pd.DataFrame(randn(20, 2), pd.date_range("2020", periods=20, name="day"), ["a", "b"])
    s = tlr.summarize_rolling(X, pd.Series(randn(20), X.index), 8)
    assert_same(reloaded(s)[10:], s[10:])
    assert s.to_frame().index.names == ["day", "parameter"] and "entry 19" in repr(s)
    assert_close(s.to_frame()["t"].unstack()[["intercept", "a", "b"]].loc[X.index], s.tvalues)


@pytest.mark.parametrize("case", CASES)
def test_streams(case, device):
    X, y, by_row, settings = table(case, 5000)
    want, ridge = of_rows(slice(None), X, y, by_row, settings), settings.pop("ridge", 0.0)
    first, second = tlr.Accumulator(**settings), tlr.Accumulator(**settings)
    for accumulator, rows in (first, slice(2)), (first, slice(2, 3000)), (second, slice(3000, None)):
        accumulator.update(*(t[rows].to(device) for t in (X, y, *by_row.values())))
    assert_same(reloaded(first).merge(second).summarize(ridge), want, 1e-7)


@pytest.mark.parametrize("dtype, noise, tol", [(F32, 1e-4, 1e-5), (F64, 1e-10, 1e-4)])
def test_small_residuals_keep_their_digits(dtype, noise, tol):
    X = randn(9000, 2, dtype=dtype)
    y = X.sum(1) + noise * randn(9000, dtype=dtype)
    want = tlr.summarize(X, y).stderr
    assert_close(tlr.Accumulator().update(X, y).summarize().stderr / want, [1, 1, 1], tol)
    assert_close(tlr.summarize_rolling(X, y).stderr[-1] / want, [1, 1, 1], tol)
    assert_close(tlr.summarize_groups(X, y, [0] * 9000).stderr[0] / want, [1, 1, 1], tol)


def test_a_stream_without_the_sums_fits_but_has_no_summary():
    decayed = tlr.Accumulator().update(randn(9, 1), randn(9)).decay(0.5)
    old = tlr.Accumulator().load_state_dict(torch.load(DATA / "accumulator_format_1.pt"))
    for accumulator, reason in (decayed, "have decayed"), (old, "format 1 or 2"):
        merged = tlr.Accumulator().update(randn(9, 1), randn(9)).merge(accumulator)
        for each in accumulator, merged, reloaded(merged), copy.copy(accumulator).update(randn(9, 1), randn(9)):
            assert each.fit().coef.isfinite().all()
            with pytest.raises(ValueError, match=reason):
                each.summarize()
    with pytest.raises(ValueError, match="format 1 or 2"):
        tlr.Accumulator().load_state_dict(torch.load(DATA / "labelled_format_2.pt")["state"]).summarize()
