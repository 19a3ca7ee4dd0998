"""The Triton kernels behind a model's methods."""

import pytest
import torch

import torchlinreg as tlr
from tests.kernels.cuda.test_guard import assert_falls_back, data, slightly, spoil
from tests.kernels.cuda.watch import Watch
from tests.reference import F32, F64, INF, NAN, assert_close, randn
from torchlinreg import kernels

pytest.importorskip("triton")
from torchlinreg.kernels.cuda import guard, shapes

KERNELS = ["evaluate_rows"] * 2 + ["sum_errors", "finish_errors"] * 2


def in_torch(call, *arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "backend_for", lambda problem: kernels.load("portable"))
        return call(*arguments, **options)


def everything(model, X, y, *rest, **options):
    scores = [method(X, y, *rest, **options) for method in (model.mse, model.r2)]
    return model.predict(X, *rest), model.residuals(X, y, *rest), *scores


def assert_as_in_torch(device, launched, model, *given, **options):
    def moved(value):
        return value.to(device) if torch.is_tensor(value) else value

    wanted = in_torch(everything, model, *given, **options)
    launched.clear()
    found = everything(model.to(device), *map(moved, given), **{name: moved(t) for name, t in options.items()})
    assert sorted(launched) == sorted(KERNELS)
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours.cpu(), theirs, 1e-6 if ours.dtype is F32 else 1e-11)


def with_gaps(X, y):
    weights = torch.rand(X.shape[-2]) + 0.1
    X[..., 3::11, -1], y[..., 4::7, 0], weights[5::9], X[..., 5::9, :] = NAN, NAN, 0, INF
    return dict(weights=weights, nan_policy="omit")


@pytest.mark.parametrize("rows, features, targets, dtype", [(21, 3, 1, F32), (70, 20, 3, F64)])
def test_a_fit_for_each_problem(triton_device, triton_launched, rows, features, targets, dtype):
    X, y = randn(2, rows, features, dtype=dtype) + 1e3, randn(2, rows, targets, dtype=dtype) + 1e4
    options = with_gaps(X, y) if targets > 1 else {}
    model = in_torch(tlr.fit, X, y, **options)
    model.coef[1, :, 0] *= 2
    assert_as_in_torch(triton_device, triton_launched, model, X, y, **options)


def test_segments_of_a_shared_design_far_from_zero(triton_device, triton_launched, monkeypatch):
    monkeypatch.setattr(shapes, "MIN_STEPS", 1)
    X, y, weights = randn(1, 600, 2) + 1e12, randn(2, 600) + 1e12, torch.rand(600, dtype=F64)
    y[1], y[0, 300], weights[300] = 0.1, 1e20, 1e-30
    model = in_torch(tlr.fit, X, y, weights=weights)
    assert_as_in_torch(triton_device, triton_launched, model, X, y, weights=weights)


def test_groups(triton_device, triton_launched, monkeypatch):
    monkeypatch.setattr(shapes, "MIN_STEPS", 1)
    X, y, groups = randn(300, 3) + 1e6, randn(300, 2), 3 * (4 * torch.rand(300) ** 4).long() - 2
    options = with_gaps(X, y)
    model = in_torch(tlr.fit_groups, X, y, groups, **options)
    model.intercept[0, 1] = 7
    assert_as_in_torch(triton_device, triton_launched, model, X, y, groups.where(groups != 4, -2), **options)
    for call, given in (model.to(triton_device).predict, [X]), (model.to(triton_device).r2, [X, y]):
        with pytest.raises(ValueError, match="1 unknown label"):
            call(*(t.to(triton_device) for t in (*given, groups.where(groups != 4, 5))))


@pytest.mark.parametrize("nan_policy", ["omit", "propagate"])
def test_windows(triton_device, triton_launched, nan_policy):
    X, y = randn(1, 70, 2) + 1e6, randn(2, 70, 2)
    model = in_torch(tlr.fit_rolling, X, y, 9)
    model.coef[0, :4], model.intercept[0, :4], X[0, 1, 0] = 1.0, 2.0, NAN
    assert_as_in_torch(triton_device, triton_launched, model, X, y, 2, nan_policy=nan_policy)
    with pytest.raises(ValueError, match=r"X holds NaN .* row 1,"):
        model.to(triton_device).mse(X.to(triton_device), y.to(triton_device), 2)


def test_bad_numbers_spoil_their_own_scores(triton_device, triton_launched):
    X, y, weights = randn(4, 9, 2), randn(4, 9), torch.ones(4, 9)
    model = in_torch(tlr.fit, X, y)
    X[0, 1, 0], y[1, 2], weights[2] = NAN, INF, 0
    assert_as_in_torch(triton_device, triton_launched, model, X, y, nan_policy="propagate")
    assert_as_in_torch(triton_device, triton_launched, model, X, y, weights=weights, nan_policy="propagate")
    weights[2, 3] = -1
    with pytest.raises(ValueError, match=r"weights holds -1\.0 in problem 2"):
        model.to(triton_device).mse(
            X.to(triton_device), y.to(triton_device), weights=weights.to(triton_device), nan_policy="propagate"
        )


def test_torch_adds_next_to_nothing(guarded_device, monkeypatch):
    X, y = data(guarded_device)
    model = in_torch(tlr.fit, X, y)
    monkeypatch.setattr(guard, "launch", lambda *_, **__: None)
    with Watch() as watch:
        model.predict(X), model.residuals(X, y), model.r2(X, y, nan_policy="propagate")
    assert not watch.launches and not watch.waits


@pytest.mark.parametrize(
    "kernel, change",
    [
        *((kernel, slightly) for kernel in sorted(set(KERNELS))),
        ("evaluate_rows", lambda t: t.fill_(0.0)),
        ("evaluate_rows", lambda t: t.fill_(NAN)),
        *(("sum_errors", lambda t, i=i: t[..., i].mul_(1 + 1e-9)) for i in range(5)),
    ],
)
def test_each_result_is_compared(guarded_device, launches, monkeypatch, kernel, change):
    def results(X, y):
        model = in_torch(tlr.fit, X, y)
        return [model.predict(X) if kernel == "evaluate_rows" else model.r2(X, y)]

    spoil(monkeypatch, kernel, -1, change)
    assert_falls_back(launches, kernel, f"kernel {kernel} with", results, *data(guarded_device))
