"""Shapes, containers and bad input."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

import torchlinreg as tlr
from tests.reference import F32, F64, NAN, array, assert_close, assert_promised, exact, randn


@pytest.mark.parametrize("solver", ["auto", "lstsq", "pinv", "cholesky", "gd"])
@pytest.mark.parametrize("x, y, batch, targets", [
    ((8, 2), (8,), (), ()), ((8, 2), (8, 1), (), (1,)), ((8, 2), (8, 8), (), (8,)), ((1, 8, 2), (8, 8), (8,), ()),
    ((3, 8, 2), (8,), (3,), ()), ((8, 2), (3, 8, 4), (3,), (4,)), ((3, 1, 8, 2), (1, 4, 8), (3, 4), ()),
    ((1, 3, 1, 8, 2), (2, 3, 4, 8, 2), (2, 3, 4), (2,)), ((0, 8, 2), (0, 8), (0,), ()), ((8, 2), (8, 0), (), (0,)),
    ((3, 8, 0), (3, 8), (3,), ()), ((8, 0), (8, 300), (), (300,)), ((2, 2, 3), (2, 2), (2,), ()),
])  # fmt: skip
def test_shapes_and_broadcasting(fit, solver, x, y, batch, targets):
    X, y = randn(*x), randn(*y)
    model = fit(X, y, solver=solver)
    assert model.batch_shape == batch and model.coef.shape == (*batch, x[-1], *targets)
    assert (
        model.intercept.shape == model.n_rows.shape == model.mse(X, y).shape == model.r2(X, y).shape == batch + targets
    )
    assert model.predict(X).shape == model.residuals(X, y).shape == (*batch, x[-2], *targets)
    Y = (y if targets else y[..., None]).expand(*batch, x[-2], -1)
    Z = X - X.mean(-2, keepdim=True)
    want = Z @ torch.linalg.pinv(Z, rtol=1e-10) @ Y + Y.mean(-2, keepdim=True)
    assert_close(model.predict(X), want if targets else want[..., 0], 1e-5 if solver == "gd" else 1e-11)


@pytest.mark.parametrize("ridge", [(2, 3), (1, 3), (2, 1), (2,)])
def test_a_ridge_for_each_problem_and_target(fit, solver, ridge):
    X, y, ridge = randn(2, 9, 2), randn(2, 9, 3), torch.rand(ridge, dtype=F64)
    model, each = fit(X, y, ridge=ridge, solver=solver), ridge.reshape(len(ridge), -1).expand(2, 3)
    for i in range(2):
        for k in range(3):
            truth = exact(X[i], y[i, :, k], ridge=each[i, k])
            assert_close(model.coef[i, :, k], truth.coef)
            assert_close(model.residuals(X, y)[i, :, k], truth.residuals(X[i], y[i, :, k]))


def test_targets_that_share_a_ridge(fit):
    X, y, ridge = randn(9, 2) + 5, randn(9, 40), torch.tensor([0.0, 3.0, 0.5])[torch.randint(3, (40,))]
    model = fit(X, y, ridge=ridge)
    for k in range(0, 40, 5):
        assert_close(model.residuals(X, y)[:, k], exact(X, y[:, k], ridge=ridge[k]).residuals(X, y[:, k]))


def test_weights_or_ridges_alone_can_make_the_batch(fit, solver):
    X, y, weights, ridge = randn(9, 2), randn(9), torch.rand(3, 9), torch.tensor([0.0, 1.0, 5.0])
    by_weights, by_ridge = fit(X, y, weights=weights, solver=solver), fit(X[None], y, ridge=ridge, solver=solver)
    for i in range(3):
        assert_promised(by_weights[i], X, y, weights=weights[i])
        assert_promised(by_ridge[i], X, y, ridge=ridge[i])


def test_overlapping_windows(fit):
    series = randn(60, 3)
    windows = series.unfold(0, 12, 1).mT
    assert_promised(fit(windows[..., :2], windows[..., 2])[31], series[31:43, :2], series[31:43, 2])


@pytest.mark.parametrize("x, y, result", [
    (F32, F32, F32), (torch.float16, torch.bfloat16, F32), (F32, torch.int64, F32), (F32, torch.bool, F32),
    (F32, F64, F64), (F64, F32, F64), (torch.int32, F32, F64),
])  # fmt: skip
def test_the_dtype_of_the_results(x, y, result):
    X, y = (9 * randn(9, 2)).to(x), randn(9).to(y)
    model = tlr.fit(X, y, weights=torch.ones(9, dtype=F64))
    assert model.coef.dtype == model.intercept.dtype == model.predict(X).dtype == model.mse(X, y).dtype == result


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


def packed(values):
    records = np.zeros(values.shape, [("flag", "u1"), ("value", "f8")])
    records["value"] = values
    return records["value"]


@pytest.mark.parametrize("hold", [
    read_only, packed, np.asfortranarray, np.ma.masked_invalid, np.ndarray.tolist, lambda a: a[::-1].copy()[::-1],
    lambda a: a.astype(">f8"), lambda a: a.astype(np.longdouble), lambda a: a.astype(object),
    lambda a: np.vectorize(Decimal)(a), lambda a: torch._neg_view(-torch.tensor(a)),
    lambda a: torch.nn.Parameter(torch.tensor(a), requires_grad=False),
    *(lambda a, t=t: (pd.DataFrame if a.ndim == 2 else pd.Series)(a).astype(t) for t in (float, "Float64", object)),
])  # fmt: skip
def test_containers(hold):
    X, y, weights = array(randn(12, 3)), array(randn(12)), array(torch.rand(12))
    held = [hold(values.copy()) for values in (X, y, weights)]
    model = tlr.fit(held[0], held[1], weights=held[2])
    assert_promised(model, X, y, weights=weights)
    assert_close(model.predict(held[0]), X @ array(model.coef) + model.intercept.item())
    assert_close(np.array(held[0].tolist() if torch.is_tensor(held[0]) else held[0], dtype=float), X, 0)


def test_a_memory_mapped_file(tmp_path):
    X, y = array(randn(12, 3)), array(randn(12))
    np.save(tmp_path / "X.npy", X)
    assert_promised(tlr.fit(np.load(tmp_path / "X.npy", mmap_mode="r"), y), X, y)


def test_a_frame_of_mixed_columns_with_gaps():
    frame = pd.DataFrame({
        "count": pd.array([1, 4, None, 2, 8, 5, 7, 3], "Int64"), "flag": [True, False] * 4,
        "maybe": pd.array([True, True, False, None, False, False, True, False], "boolean"),
        "loose": [0.5, 2, 1, 7, pd.NA, 3, 9, 1.5],
    })  # fmt: skip
    y, keep = randn(8), [0, 1, 5, 6, 7]
    model = tlr.fit(frame, y, nan_policy="omit")
    assert model.feature_names == ("count", "flag", "maybe", "loose")
    assert_promised(model, frame.iloc[keep].astype(float), y[keep])


def test_float32_frames_stay_float32():
    frame = pd.DataFrame({"a": pd.array([1, 2, None, 5], "Float32"), "b": np.float32([3, 1, 2, 2])})
    assert tlr.fit(frame, np.float32([1, 2, 3, 4]), nan_policy="omit").coef.dtype == F32


def test_masked_entries_are_nan():
    X, y = np.arange(12).reshape(6, 2) ** 2, array(randn(6))
    assert_promised(tlr.fit(np.ma.masked_equal(X, 0), y, nan_policy="omit"), X[1:], y[1:])


def test_columns_are_picked_by_name():
    frame, y = pd.DataFrame(array(randn(9, 2)), columns=["a", "b"]), randn(9)
    model = tlr.fit(frame, y)
    assert torch.equal(model.predict(frame.assign(note="text")[["note", "b", "a"]]), model.predict(frame))
    with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
        model.mse(frame[["a"]], y)


def test_rows_that_are_labelled_differently_are_refused():
    frame, y = pd.DataFrame(array(randn(9, 2))), pd.Series(array(randn(9)))
    with pytest.raises(ValueError, match="index of weights differs from that of X"):
        tlr.fit(frame, y, weights=y.abs()[::-1])
    with pytest.raises(ValueError, match="index of y differs"):
        tlr.fit(frame, y).residuals(frame, y[::-1])


class Wrapped(torch.Tensor):
    """Like a masked or a distributed tensor, it decides by itself what its storage means."""

    @classmethod
    def __torch_dispatch__(cls, *arguments, **options):
        return NotImplemented


def frame_with(column):
    return pd.DataFrame({"fine": np.arange(6.0), "odd": column})


@pytest.mark.parametrize("change, message", [
    (dict(X=torch.ones(6)), r"X\[..., None\]"), (dict(X=3.0), "X has shape"), (dict(X=None), "X holds a NoneType"),
    (dict(y=torch.ones(5)), r"y has shape \(5,\).* 6 rows"), (dict(y=torch.ones(1)), "y has shape"),
    (dict(y=torch.ones(4, 6)), "y has shape"), (dict(y=1.0), "y has shape"),
    (dict(weights=torch.ones(6, 1)), "weights has shape"), (dict(weights=2.0), "weights has shape"),
    (dict(X=torch.ones(3, 6, 2), y=torch.ones(4, 6)), r"batch.*X has \(3,\), y has \(4,\)"),
    (dict(X=torch.ones(3, 4, 6, 2), y=torch.ones(4, 6)), "batch"),
    (dict(X=torch.ones(3, 6, 2), ridge=torch.ones(2)), r"ridge has \(2,\)"),
    (dict(ridge=-1), "ridge.*-1"), (dict(ridge=NAN), "ridge.*nan"), (dict(ridge=float("inf")), "ridge.*inf"),
    (dict(ridge=[1.0, 2.0]), "ridge has shape"), (dict(ridge="big"), "ridge is text"), (dict(ridge=None), "ridge"),
    (dict(solver="qr"), "solver.*'lstsq'.*'qr'"), (dict(solver=tlr.GradientDescent), "solver"),
    (dict(nan_policy="drop"), "nan_policy.*'omit'"), (dict(intercept="no"), "intercept.*'no'"),
    (dict(rcond=-1), "rcond"), (dict(rcond=1.5), "rcond"), (dict(device="gpu"), "device 'gpu'"),
    (dict(X=torch.ones(6, 2) * 1j), "X.*complex"), (dict(y=np.ones(6) * 1j), "y is complex"),
    (dict(X=torch.ones(6, 2).to_sparse()), "to_dense"), (dict(X=scipy.sparse.eye(6).tocsr()), "toarray"),
    (dict(X=[[1, 2], [3]]), "X cannot be read"), (dict(y=list("123456")), "y is text"),
    (dict(y=torch.Tensor._make_subclass(Wrapped, torch.ones(6))), "y is a Wrapped.*plain tensor"),
    (dict(y=torch.ones(6, device="meta")), "y is on meta"),
    (dict(X=frame_with(list("abcdef"))), "'odd' of X is text.*get_dummies"),
    (dict(X=frame_with(pd.Series(list("123456"), dtype=object))), "'odd' of X is text"),
    (dict(X=frame_with(pd.Categorical(range(6)))), "'odd' of X is categorical"),
    (dict(X=frame_with(pd.date_range("2020", periods=6))), "'odd' of X is dates.*subtract"),
    (dict(X=frame_with(pd.date_range("2020", periods=6, tz="UTC"))), "'odd' of X is dates"),
    (dict(X=frame_with(pd.date_range("2020", periods=6).date)), "'odd' of X is dates"),
    (dict(y=pd.Series(range(6), dtype="category")), "y is categorical"),
    (dict(y=pd.Categorical(range(6))), "y is categorical"),
    (dict(X=torch.full((6, 2), 1.7e308, dtype=F64) * torch.tensor([1, -1] * 3)[:, None]), "overflow"),
])  # fmt: skip
def test_bad_input_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tlr.fit(**{"X": randn(6, 2), "y": randn(6)} | change)


def test_signals_without_a_feature_axis_warn():
    X, y = randn(2, 4, 50)
    with pytest.warns(UserWarning, match=r"X\[..., None\]") as caught:
        tlr.fit(X, y)
    assert caught[0].filename == __file__
    assert tlr.fit(X, y, ridge=1.0).coef.shape == (50, 50)
