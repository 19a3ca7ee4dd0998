"""The Triton kernels behind a model's methods."""

import pytest

import torchlinreg as tlr
from tests.kernels.cuda.test_guard import assert_falls_back, data, fitted, slightly, spoil
from tests.reference import F32, NAN, assert_close, constructed, randn


@pytest.mark.parametrize("rows, features, targets", [(21, 3, 1), (70, 20, 3)])
def test_predictions_and_residuals(triton_device, triton_launched, rows, features, targets):
    X, y, coef, intercept = (t.to(triton_device) for t in constructed((2,), rows, features, targets, F32))
    model, want = tlr.fit(X, y), X.double() @ coef.double() + intercept[:, None]
    X[1, 2, 0], want[1, 2] = NAN, NAN
    assert_close(model.predict(X), want, 1e-4)
    assert_close(model.residuals(X, y), y - want, 1e-4)
    assert triton_launched[1:] == ["evaluate_rows"] * 2


def test_predictions_of_targets_with_their_own_centres(triton_device, triton_launched):
    X, y = (t.to(triton_device) for t in (randn(2, 30, 3) + 1e6, randn(2, 30, 2)))
    y[:, :20, 1] = NAN
    model = tlr.fit(X, y, nan_policy="omit")
    assert_close(model.predict(X), model.to("cpu").predict(X.cpu().requires_grad_()).detach())
    assert "evaluate_rows" in triton_launched and model._centre.shape[1] == 2


@pytest.mark.parametrize("change", [slightly, lambda t: t.fill_(0.0), lambda t: t.fill_(NAN)], ids=["off", "0", "NaN"])
@pytest.mark.parametrize("position", [-1])
def test_each_result_is_compared(guarded_device, launches, monkeypatch, position, change):
    spoil(monkeypatch, "evaluate_rows", position, change)
    assert_falls_back(launches, "evaluate_rows", "kernel evaluate_rows with", fitted, *data(guarded_device))
