"""Labelled arguments are matched by their labels, or refused with the cause: in pandas, polars, Arrow and xarray."""

import datetime
import io
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import xarray as xr
from matplotlib.figure import Figure
from torch.utils import _pytree as pytree

import torchlinreg as tlr
from tests.reference import DATA, F32, F64, NAN, array, assert_close, randn
from torchlinreg import plot
from torchlinreg.inputs.containers import to_tensor

DAYS = pd.date_range("2020-01-01", periods=24)
SHOPS = np.array(list("pqr") * 8)
FRAMES = {
    "pandas": lambda frame: frame,
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
    "record batch": pa.RecordBatch.from_pandas,
    "xarray": xr.DataArray,
}
FITS = {
    "fit": tlr.fit,
    "descent": lambda X, y: tlr.fit(X, y, solver="gd"),
    "ridge_cv": lambda X, y: tlr.ridge_cv(X, y, [0.1, 1.0]),
    "stream": lambda X, y, **ridge: tlr.Accumulator().update(X, y).fit(**ridge),
    "summary": lambda X, y: tlr.summarize(X, y).model,
    "groups": lambda X, y: tlr.fit_groups(X, y, SHOPS),
    "rolling": lambda X, y, **ridge: tlr.fit_rolling(X, y, 8, **ridge),
    "logistic": lambda X, y, ridge=1.0: tlr.fit_logistic(X, y, ridge=ridge),
    "perceptron": lambda X, y: tlr.fit_perceptron(X, y, max_steps=3),
}


def table():
    """Features a, b, c, and targets u, v that are 0 or 1."""
    X = pd.DataFrame(array(randn(24, 3)), columns=list("abc"))
    return X, pd.DataFrame({"u": X.a > X.b, "v": X.c > 0}).astype(float)


def cube():
    coords = dict(lat=[10, 20, 30], lon=[1, 2, 3], time=DAYS)
    X = xr.DataArray(array(randn(3, 3, 24, 2)), coords | dict(feature=["a", "b"]))
    return X, xr.DataArray(array(randn(3, 3, 24)), coords)


def results(model, X, y):
    if isinstance(model, tlr.LinearClassifier):
        return model.decision_function(X), model.error(X, y)
    rest = (SHOPS,) if isinstance(model, tlr.GroupModel) else ()
    return model.predict(X, *rest), model.residuals(X, y, *rest), model.mse(X, y, *rest), model.r2(X, y, *rest)


def assert_same(found, want):
    for pair in zip(found, want, strict=True):
        assert_close(*pair)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("kind", FITS)
def test_every_model_matches_columns_and_targets(kind):
    X, Y = table()
    for first in FRAMES.values():
        model = FITS[kind](first(X), first(Y))
        assert (model.feature_names, model.target_names) == (("a", "b", "c"), ("u", "v"))
        want = results(model, array(X), array(Y))
        for later in FRAMES.values():
            assert_same(results(model, later(X.assign(d=1.0)[list("cdab")]), later(Y[["v", "u"]])), want)
        with pytest.raises(ValueError, match=r"X lacks the columns \['b'\]"):
            results(model, first(X.rename(columns={"b": "z"})), Y)
        with pytest.raises(ValueError, match=r"y lacks the targets \['v'\]"):
            results(model, X, first(Y.rename(columns={"v": "z"})))
    for copy in saved(model), model.to(F64), pytree.tree_map(torch.clone, model):
        assert_same(results(copy, X[list("cab")], Y[["v", "u"]]), want)


def test_one_fit_of_a_batch_keeps_the_names():
    X, Y = table()
    for model in tlr.fit([X, X], [Y, Y])[1], tlr.fit_groups(X, Y, SHOPS)[0], tlr.fit_rolling(X, Y)[..., -1]:
        assert_close(model.mse(X[list("cab")][:9], Y[["v", "u"]][:9]), model.mse(array(X)[:9], array(Y)[:9]))
    assert tlr.fit_groups(X, Y, SHOPS).to_frame().columns[4] == ("v", "intercept")


def test_what_is_no_label():
    X, Y = table()
    assert_close(tlr.fit(X, Y.u).mse(X, Y.u.rename("other")), tlr.fit(X, Y.u).mse(X, Y.u))
    unnamed = pd.DataFrame(array(Y))
    assert_close(tlr.fit(X, Y).mse(X, unnamed), tlr.fit(X, unnamed).mse(X, Y))
    assert_close(tlr.fit(X, Y, ridge=pd.Series([0.0, 9.0])).coef, tlr.fit(X, Y, ridge=[0, 9]).coef)
    assert_close(tlr.fit(xr.DataArray(array(X)), xr.DataArray(array(Y))).coef, tlr.fit(X, Y).coef)


def test_a_stream_learns_the_names_that_its_first_piece_lacked():
    X, Y = table()
    stream = tlr.Accumulator().update(array(X)[:8], pd.DataFrame(array(Y)[:8])).update(X[8:16], Y[8:16])
    assert_close(stream.update(X[16:][list("cab")], Y[16:][["v", "u"]]).fit().coef, tlr.fit(X, Y).coef)


def test_repeated_names_serve_only_in_their_order():
    X, Y = table()
    model = tlr.fit(twice := X.set_axis(list("aab"), axis=1), Y.u)
    assert_close(model.predict(twice), tlr.fit(X, Y.u).predict(X))
    with pytest.raises(ValueError, match="repeat a label"):
        model.predict(X.set_axis(list("baa"), axis=1))


@pytest.mark.parametrize(
    "names",
    [
        DAYS[:2],
        DAYS[:2].tz_localize("Asia/Tokyo"),
        pd.interval_range(0, 2),
        pd.MultiIndex.from_arrays([[1, 2], DAYS[:2]]),
    ],
)
def test_targets_with_any_names_are_saved_for_torch_load(names):
    X, Y = table()
    Y.columns = names
    for model in saved(tlr.fit(X, Y)), saved(tlr.summarize(X, Y)).model, saved(tlr.Accumulator().update(X, Y)).fit():
        assert_close(model.mse(X, Y.iloc[:, ::-1]), model.mse(X, array(Y)))


@pytest.mark.parametrize("library", ["pandas", "polars", "arrow"])
@pytest.mark.parametrize("column, message", [
    (DAYS, "dates"), (DAYS.tz_localize("UTC"), "dates"), (DAYS.date, "dates"), (DAYS - DAYS[0], "time spans"),
    ([datetime.time(9)] * 24, "holds a time"), (SHOPS, "text"), (pd.Categorical(SHOPS), "categorical"),
    ([[1.0, 2.0]] * 24, "holds"),
], ids=lambda value: value if isinstance(value, str) else "")  # fmt: skip
def test_a_column_without_numbers_is_refused_by_name(library, column, message):
    X, Y = table()
    frame = FRAMES[library](X.assign(odd=column))
    with pytest.raises(TypeError, match=f"column 'odd' of X .*{message}"):
        tlr.fit(frame, Y.u)
    with pytest.raises(TypeError, match=f"y .*{message}"):
        tlr.fit(X, frame["odd"])


@pytest.mark.parametrize("library", [pl.DataFrame, pa.table])
def test_nulls_are_nan(library):
    columns = {
        "small": pa.array([1, None], pa.int8()), "flag": [True, None], "money": [Decimal("1.5"), None],
        "nothing": [None, None], "single": pa.array([2.0, None], pa.float32()),
    }  # fmt: skip
    assert_close(to_tensor("X", library(pa.table(columns))), [[1, 1, 1.5, NAN, 2], [NAN] * 5])
    for name, dtype in ("small", F64), ("flag", F64), ("single", F32):
        assert to_tensor("X", library(pa.table(columns).select([name]))).dtype == dtype


def test_other_containers_of_polars():
    X, Y = table()
    assert_close(tlr.fit(pl.Series(array(X)), pl.from_pandas(Y.u)).coef, tlr.fit(X, Y.u).coef)
    with pytest.raises(TypeError, match=r"X\.collect\(\)"):
        tlr.fit(pl.from_pandas(X).lazy(), Y.u)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64, bool])
def test_a_frame_of_one_block_is_not_copied(dtype):
    values = np.ones((24, 3), dtype)
    for held in pd.DataFrame(values, copy=False), pd.Series(values[:, 0], copy=False), xr.DataArray(values):
        assert to_tensor("X", held).data_ptr() == values.ctypes.data


@pytest.mark.parametrize("hold", [pd.Series.copy, xr.DataArray], ids=["pandas", "xarray"])
def test_every_argument_must_have_the_same_rows(hold):
    X, Y = table()
    other, groups = hold(pd.Series(np.arange(24) % 3)[::-1]), tlr.fit_groups(X, Y.u, np.arange(24) % 3)
    calls = [lambda fit=fit: fit(X, hold(Y.u[::-1])) for fit in FITS.values()]
    calls += [
        lambda: tlr.fit_groups(X, Y.u, other),
        lambda: groups.predict(X, other),
        lambda: groups.r2(array(X), Y.u, other),
        lambda: tlr.ridge_cv(array(X), array(Y), [1.0], weights=Y.u, folds=other),
        lambda: tlr.summarize(X, Y.u, cov="cluster", clusters=other),
        lambda: tlr.fit_logistic(X, Y.u, ridge=1.0).error(X, Y.u, weights=other),
        lambda: tlr.fit(X, Y.u, weights=pd.DataFrame([Y.u[::-1], Y.v[::-1]])),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"row index of \w+ differs"):
            call()
    with pytest.raises(ValueError, match=r"weights has shape \(24, 1\)"):
        tlr.fit(X, Y.u, weights=Y[["u"]])


def test_a_frame_of_problems_is_matched():
    X, Y = table()
    weights = (Y + 1).T
    want = tlr.fit(array(X)[None], array(Y).T, weights=array(weights), ridge=[0, 9])
    model = tlr.fit(array(X)[None], Y.T, weights=weights[::-1], ridge=pd.Series({"v": 9, "u": 0}))
    assert_close(model.coef, want.coef)
    assert_close(model.mse(X, Y.T[::-1]), want.mse(X, Y.T))


@pytest.mark.parametrize("change", [
    lambda y: y.transpose("lon", "lat", "time"), lambda y: y.transpose("time", "lon", "lat"),
    lambda y: y.isel(lat=[2, 0, 1]),
])  # fmt: skip
def test_xarray_is_matched_by_dims_and_coords(change):
    X, y = cube()
    weights, ridge = abs(y), abs(y.isel(time=0))
    want = tlr.fit(array(X), array(y), weights=array(weights), ridge=array(ridge))
    model = tlr.fit(X, change(y), weights=change(weights), ridge=change(abs(y)).isel(time=0))
    assert_close(model.coef, want.coef)
    assert_close(saved(model).mse(X.isel(feature=[1, 0]), change(y)), want.mse(array(X), array(y)))
    stream = tlr.Accumulator().update(X[:, :, :9], y[..., :9])
    later = X.isel(time=slice(9, None), lon=[1, 2, 0]).transpose()
    assert_close(saved(stream).update(later, change(y[..., 9:])).fit().coef, tlr.fit(X, y).coef)


def test_xarray_that_cannot_be_matched():
    X, y = cube()
    model = tlr.fit(X, y)
    for message, call in [
        ("row index of y differs", lambda: tlr.fit(X, y.assign_coords(time=DAYS.shift(1)))),
        (r"y lacks the labels or coords \[30\]", lambda: tlr.fit(X, y.assign_coords(lat=[10, 20, 40]))),
        (r"only y has the labels or coords \[30\]", lambda: tlr.fit(X[:2], y)),
        ("has the dim 'x' where", lambda: tlr.fit(X, y.rename(lon="x"))),
        ("transpose X", lambda: tlr.fit(X[0, 0].T, y[0, 0])),
        ("transpose X", lambda: model.predict(X.transpose("lon", "lat", ...))),
        ("another order than the model's", lambda: model.predict(X[::-1])),
        ("another order than the model's", lambda: model[1:, 0].predict(X[:0:-1, 0])),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    want = model.predict(array(X))
    assert_close(model.predict(X.transpose("feature", ...).rename(time="day").transpose(..., "feature")), want)
    assert_close(model[1:, 0].predict(X[1:, 0]), want[1:, 0])
    assert_close(model[0, 0].predict(X[0, 0].T), want[0, 0])
    assert_close(tlr.fit(X[0, 0].expand_dims("any"), y[0]).coef, tlr.fit(array(X)[0, :1], array(y)[0]).coef)


def test_lists_of_frames_and_series():
    X, Y = table()
    want, back = tlr.fit(array(X)[None], array(Y).T), slice(None, None, -1)
    model = tlr.fit([X, pl.from_pandas(X[list("cab")])], (Y.u, Y.v))
    assert_close(model.coef, want.coef)
    assert_close(model.predict([X[list("bca")], X]), want.predict(array(X)))
    assert_close(tlr.fit([X, X[back]], [Y.u, Y.v[back]]).coef, want.coef)
    assert_close(model[0].predict([X.iloc[0], X.iloc[1][back]]), want[0].predict(array(X)[:2]))
    for design in [X, X], [X], array(X)[None]:
        with pytest.raises(ValueError, match=r"row index of y\[1\] differs"):
            tlr.fit(design, [Y.u, Y.v[back]])
    with pytest.raises(ValueError, match=r"only X\[1\] has the columns \['c'\]"):
        tlr.fit([X[["a", "b"]], X], [Y.u, Y.v])
    with pytest.raises(TypeError, match=r"column 'b' of X\[1\] is dates"):
        tlr.fit([X, X.assign(b=DAYS)], [Y.u, Y.v])


def test_nested_lists_keep_their_masks():
    X, y = randn(1, 2, 9, 1), np.ma.masked_equal([[1, 2, -9, 4, 5, 6, 7, 8, 9], [-9, -9, 1, 2, 4, 8, 9, 9, 9]], -9)
    want = tlr.fit(X, y[None], nan_policy="omit")
    for held in [list(y)], [[list(y[0]), y[1]]]:
        assert_close(tlr.fit(X, held, nan_policy="omit").coef, want.coef)
    with pytest.raises(ValueError, match="clusters has a missing label"):
        tlr.summarize(X[0], y.data, cov="cluster", clusters=list(y))


@pytest.mark.parametrize("kind", ["fit", "stream", "rolling", "logistic"])
def test_a_ridge_for_each_target_is_matched(kind):
    X, Y = table()
    ridge, want = pd.Series({"v": 50.0, "w": 3.0, "u": 0.5}), FITS[kind](X, Y, ridge=[0.5, 50.0]).coef
    assert_close(FITS[kind](X, Y, ridge=ridge).coef, want)
    assert_close(FITS[kind](X, Y, ridge=xr.DataArray(ridge)).coef, want)
    assert_close(FITS[kind]([X, X, X], [Y, Y, Y], ridge=ridge).coef[1], want)
    with pytest.raises(ValueError, match=r"ridge lacks the targets \['u'\]"):
        FITS[kind](X, Y, ridge=ridge[:2])


@pytest.mark.parametrize("labels", [pd.Index(list("pqr")), pd.Index([0, 1, 2]), DAYS[:3], DAYS[:3].tz_localize("UTC")])
def test_a_ridge_for_each_group_is_matched(labels):
    (X, Y), groups = table(), labels[np.arange(24) % 3]
    ridge = pd.DataFrame({"u": [0.0, 5, 50], "v": [9.0, 1, 2]}, labels)
    for given, plain in (ridge.iloc[[2, 0, 1], ::-1], array(ridge)), (ridge.u[::-1], array(ridge.u)):
        assert_close(tlr.fit_groups(X, Y, groups, ridge=given).coef, tlr.fit_groups(X, Y, groups, ridge=plain).coef)
    with pytest.raises(ValueError, match="ridge lacks"):
        tlr.fit_groups(X, Y, groups, ridge=ridge.u[1:2])
    with pytest.raises(ValueError, match="ridge lacks"):
        tlr.fit_groups(X, Y, groups, ridge=ridge.set_axis(list("xyz")))


def test_contrasts_are_matched():
    X, Y = table()
    summary, frame = tlr.summarize(X, Y), pd.DataFrame({"c": [0.0, 1], "b": [-1.0, 0], "a": [1.0, 0]})
    plain = [[0, 1, -1, 0], [0, 0, 0, 1]]
    lists = [frame.iloc[0], frame.iloc[1]], [{"b": -1, "a": 1}, {"c": 1}], pd.DataFrame(plain)
    for contrast in *(hold(frame) for hold in FRAMES.values()), *lists:
        assert_same(summary.t_test(contrast), summary.t_test(plain))
    with pytest.raises(ValueError, match=r"contrast names \['z'\]"):
        summary.t_test(pl.DataFrame({"a": [1], "z": [1]}))
    with pytest.raises(ValueError, match="transpose"):
        summary.t_test(pd.DataFrame(np.eye(4), index=summary.names[::-1]))


TIMES = {
    "dates": DAYS,
    "zoned": DAYS.tz_localize("UTC"),
    "periods": DAYS.to_period("D"),
    "spans": DAYS - DAYS[0],
    "objects": pd.Index(DAYS.date),
    "arrow": DAYS.astype("timestamp[us][pyarrow]"),
    "panel": pd.MultiIndex.from_product([["p", "q"], DAYS[:12]]),
    "ties": DAYS[:12].repeat(2),
}


@pytest.mark.parametrize("kind", TIMES)
def test_time_must_not_decrease(kind):
    X, Y = (part.set_index(TIMES[kind]) for part in table())
    model, plain = tlr.fit_rolling(X, Y.u, 8), tlr.fit_rolling(array(X), array(Y.u), 8)
    assert_close(saved(model).predict(X), plain.predict(X))
    assert tlr.summarize(X, Y.u, cov="HAC", lags=2).stderr.isfinite().all()
    X, y = X[::-1], Y.u[::-1]
    for call in (
        lambda: tlr.fit_rolling(X, y, 8),
        lambda: tlr.fit_rolling([array(X)], [y]),
        lambda: tlr.fit_rolling(array(X), xr.DataArray(y)),
        lambda: plain.predict(X),
        lambda: plain.mse(array(X), y),
        lambda: tlr.summarize(array(X), y, cov="HAC", lags=2),
    ):
        with pytest.raises(ValueError, match=r"time index of .* decreases at row .*sort"):
            call()
    assert_close(tlr.summarize(X, y, cov="HC1").params, tlr.summarize(X[::-1], y[::-1]).params)


def test_a_rolling_model_knows_its_rows():
    X, Y = table()
    model = tlr.fit_rolling(X, Y.u, 8)
    assert_close(model[10:].predict(X[10:]), model.predict(X)[10:])
    for part, rows in (model, X[::-1]), (saved(model[10:]), X[:14]):
        with pytest.raises(ValueError, match="row index of X differs from that of the fit"):
            part.predict(rows)


COLUMNS = {
    "polars": pl.Series,
    "polars categories": lambda labels: pl.Series(labels, dtype=pl.Categorical),
    "arrow": pa.array,
    "arrow dictionary": lambda labels: pa.array(labels).dictionary_encode(),
    "arrow chunks": lambda labels: pa.chunked_array(
        [pa.array(part).dictionary_encode() for part in (labels[:2], labels[2:])]
    ),
    "null in the dictionary": lambda labels: pa.array(labels).dictionary_encode("encode"),
    "xarray": lambda labels: xr.DataArray(np.array(labels, object)),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_group_labels_in_every_library(kind):
    (X, Y), labels = table(), list("rqp") * 8
    model, want = tlr.fit_groups(X, Y.u, COLUMNS[kind](labels)), tlr.fit_groups(X, Y.u, labels)
    assert saved(model).labels.tolist() == ["p", "q", "r"]
    assert_close(model.predict(X, labels), want.predict(X, COLUMNS[kind](labels)))
    gap, used = COLUMNS[kind]([*labels[:23], None]), np.arange(24) < 23
    for call in lambda: tlr.fit_groups(X, Y.u, gap), lambda: tlr.ridge_cv(X, Y.u, [1.0], folds=gap):
        with pytest.raises(ValueError, match="missing label at row 23"):
            call()
    errors = (tlr.summarize(X, Y.u, weights=used, cov="cluster", clusters=each).stderr for each in (gap, labels))
    assert_close(*errors)


def test_labels_in_other_forms():
    (X, Y), days = table(), DAYS[np.arange(24) % 3]
    assert saved(tlr.fit_groups(X, Y.u, pa.array(days).dictionary_encode())).labels.tolist() == DAYS[:3].tolist()
    assert tlr.fit_groups(X, Y.u, pd.MultiIndex.from_arrays([SHOPS, days.day])).labels[2] == ("r", 3)
    with pytest.raises(ValueError, match="missing label at row 0"):
        tlr.fit_groups(X, Y.u, pl.Series([None] * 24, dtype=pl.Categorical))


def test_ordered_categories_keep_their_order():
    (X, Y), order = table(), ["q", "z", "r", "p"]
    ordered = pd.Categorical(SHOPS, order, ordered=True)
    for groups in ordered, pl.Series(SHOPS, dtype=pl.Enum(order)), pa.array(ordered):
        assert tlr.fit_groups(X, Y.u, groups).labels.tolist() == ["q", "r", "p"]


@pytest.mark.parametrize("labels, hold", [
    ([5, 2**63, 2**63 + 1], list), ([-1, 2**63, 2**63 + 1], tuple), ([0.5, 2**53, 2**53 + 1], list),
    ([5, 2**70, 2**70 + 1], list), ([5, 2**63, 2**63 + 1], lambda labels: pa.array(labels, pa.uint64())),
    ([5, 2**70, 2**70 + 1], lambda labels: pl.Series(labels, dtype=pl.Int128)),
])  # fmt: skip
def test_large_integers_stay_apart(labels, hold):
    (X, Y), plain = table(), np.arange(24) % 3
    model, want = tlr.fit_groups(X, Y.u, hold(labels * 8)), tlr.fit_groups(X, Y.u, plain)
    assert saved(model).labels.tolist() == labels
    assert_close(model.predict(X, labels * 8), want.predict(X, plain))
    assert_close(*(tlr.summarize(X, Y.u, cov="cluster", clusters=each).stderr for each in (hold(labels * 8), plain)))


def test_signed_and_unsigned_labels_are_compared_exactly():
    (X, Y), labels = table(), 2**62 + np.arange(24) % 3
    model = tlr.fit_groups(X, Y.u, labels)
    assert_close(model.predict(X, labels.astype(np.uint64)), model.predict(X, labels))


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("library", FRAMES)
def test_streams_match_columns_and_targets(library, gaps):
    (X, Y), hold = table(), FRAMES[library]
    Y.loc[20, "v"] = NAN if gaps else 0
    want, later = tlr.fit(X, Y, nan_policy="omit"), (hold(X[9:][list("cab")]), hold(Y[9:][["v", "u"]]))
    first = tlr.Accumulator(nan_policy="omit").update(X[:9], Y[:9])
    second = tlr.Accumulator(nan_policy="omit").update(*later)
    for stream in saved(first).update(*later), saved(first).merge(second), saved(first).merge(saved(second)):
        assert_close(stream.fit().coef, want.coef)
        assert stream.fit().target_names == ("u", "v")
    with pytest.raises(ValueError, match=r"y lacks the targets \['v'\]"):
        first.update(X, hold(Y.rename(columns={"v": "z"})))


def test_merging_matches_problems_and_wide_pieces():
    X, y = cube()
    first, second = tlr.Accumulator().update(X[:, :, :9], y[..., :9]), tlr.Accumulator()
    second.update(X[[1, 2, 0], ::-1, 9:, ::-1], y[..., 9:])
    assert_close(saved(first).merge(second).fit().coef, tlr.fit(X, y).coef)
    with pytest.raises(ValueError, match="same dims"):
        first.merge(tlr.Accumulator().update(X.transpose("lon", ...), y))
    X, y = pd.DataFrame(array(randn(6, 200))), randn(6)
    merged = tlr.Accumulator().update(X[:3], y[:3]).merge(tlr.Accumulator().update(X.iloc[3:, ::-1], y[3:]))
    assert_close(merged.fit().coef, tlr.fit(X, y).coef)


def test_format_2_still_opens():
    """Each was fitted to u = a + 2b and v = -a, but the classifiers to whether those are above 1 and -1."""
    X = pd.DataFrame({"b": [0.0, 0, 1, 1, 2, 2], "a": [0.0, 1, 0, 1, 0, 2]}, DAYS[:6])
    Y, stored = pd.DataFrame({"v": -X.a, "u": X.a + 2 * X.b}), torch.load(DATA / "labelled_format_2.pt")
    resumed = stored["accumulator"], tlr.Accumulator().load_state_dict(stored["state"])
    models = [stored[name] for name in ("linear", "descent", "ridge_cv")] + [stored["summary"].model]
    for model in *models, *(each.update(X, Y).fit() for each in resumed), stored["groups"][0]:
        assert_close(model.r2(X, Y), [1, 1], 1e-6)
    assert_close(stored["rolling"].mse(X, Y), [0, 0])
    for name in "logistic", "perceptron":
        assert stored[name].error(X, Y > [-1, 1]).tolist() == [0, 0]
    with pytest.raises(ValueError, match="another order than the model's"):
        stored["batch"].predict(xr.DataArray(X).expand_dims(lat=[20, 10]))


def test_a_summary_of_format_1_hands_its_target_names_to_its_model():
    X, Y = table()
    state = tlr.summarize(X, array(Y)).__getstate__() | dict(format_version=1, target_names=("u", "v"))
    (summary := tlr.Summary.__new__(tlr.Summary)).__setstate__(state)
    assert summary.model.target_names == ("u", "v") and summary.to_frame().index[4] == ("v", "intercept")


@pytest.mark.parametrize("library", ["pandas", "polars", "arrow"])
def test_plots_match_columns_and_targets(library):
    (X, Y), hold = table(), FRAMES[library]
    later = hold(X.assign(d=1.0)[list("cdab")]), hold(Y[["v", "u"]])
    model = tlr.fit(X, Y, solver="gd")
    ax = plot.fit(model, *later, target=0, ax=Figure().subplots())
    assert ax.get_ylabel() == "u"
    assert_close(ax.collections[0].get_offsets()[:, 1], array(Y.u)[model.predict(X)[:, 0].argsort()])
    least = plot.descent(model, *later, ridge=[0.0, 9.0], ax=Figure().subplots()).lines[1].get_ydata()[0]
    assert_close(least, tlr.fit(X, Y, ridge=[0.0, 9.0]).mse(X, Y).mean())
