"""The Triton kernel for a refinement in double-double arithmetic."""

import pytest
import torch

import torchlinreg as tlr
from tests.kernels.cuda.test_guard import assert_falls_back, fitted, spoil
from tests.reference import NAN, assert_promised, conditioned


@pytest.mark.parametrize("rows, features, kappa", [(37, 3, 2e3), (601, 9, 2e3), (45, 5, 1e9)])
def test_the_last_digits(triton_device, triton_launched, monkeypatch, rows, features, kappa):
    monkeypatch.setattr("torchlinreg.kernels.cuda.shapes.MAX_CHAIN", 2 if rows > 100 else 2048)
    (X, y), weights = conditioned(rows, features, kappa, noise=1e-3), torch.rand(rows)
    X, y = X + 1, torch.stack([y, X.sum(1) + tlr.fit(X, y).residuals(X, y) * 1e3])
    X[5, 1], weights[5] = NAN, 0
    triton_launched.clear()
    model = tlr.fit(X[None].to(triton_device), y.to(triton_device), weights=weights.to(triton_device)).to("cpu")
    assert "sum_compensated" in triton_launched
    for k in range(2):
        assert_promised(model[k], X, y[k], weights=weights, last_digits=True)


@pytest.mark.parametrize("position", [-2, -1])
def test_both_parts_are_compared(guarded_device, launches, monkeypatch, position):
    spoil(monkeypatch, "sum_compensated", position, lambda result: result.add_(1e-20 if position == -1 else 1e-9))
    data = (t.to(guarded_device) for t in conditioned(30, 3, 1e3, noise=1))
    assert_falls_back(launches, "sum_compensated", "kernel sum_compensated with", fitted, *data)
