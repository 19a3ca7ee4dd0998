"""The Triton kernel for the working targets and weights of a Newton step."""

import pytest
import torch

import torchlinreg as tlr
from tests.kernels.cuda.test_guard import assert_falls_back, slightly, spoil
from tests.kernels.test_reweighting import assert_agrees_with_torch
from tests.reference import F32, NAN, assert_close, randn
from torchlinreg import kernels
from torchlinreg.inputs.arguments import to_problem
from torchlinreg.problem.loss import Huber, Logistic, Poisson


@pytest.mark.parametrize("kind", [Logistic, Poisson, Huber])
@pytest.mark.parametrize("count, rows, full", [(17, 5, False), (5, 33, True), (2, 515, True)])
def test_reweight(triton_device, triton_launched, kind, count, rows, full):
    assert_agrees_with_torch("cuda", triton_device, kind, count, rows, full)
    assert triton_launched == ["reweight_rows"]


def data(device):
    X = randn(3, 30, 2, dtype=F32)
    return X.to(device), (X.sum(2) + 3 * randn(3, 30) > 0).to(device)


def test_a_logistic_fit(triton_device, triton_launched, monkeypatch):
    monkeypatch.delattr("torchlinreg.solvers.reweighting.newton._safeguarded_steps")
    (X, y), weights = data("cpu"), torch.rand(3, 30)
    X[0, 4], weights[1, 7] = NAN, 0
    model = tlr.fit_logistic(
        *(t.to(triton_device) for t in (X, y)), weights=weights.to(triton_device), nan_policy="omit"
    )
    assert "reweight_rows" in triton_launched
    monkeypatch.undo()
    assert_close(model.coef.cpu(), tlr.fit_logistic(X, y, weights=weights, nan_policy="omit").coef, 1e-6)


@pytest.mark.parametrize("change", [slightly, lambda t: t.fill_(0.0), lambda t: t.fill_(NAN)], ids=["off", "0", "NaN"])
@pytest.mark.parametrize("position", [-3, -2, -1])
def test_each_result_is_compared(guarded_device, launches, monkeypatch, position, change):
    def reweight(scores, signs):
        return kernels.backend_for(to_problem(scores, signs)[0]).reweight(Logistic(), scores, None, signs, None)

    spoil(monkeypatch, "reweight_rows", position, change)
    inputs = randn(3, 20, 1).to(guarded_device), randn(3, 20, 1).sign().to(guarded_device)
    assert_falls_back(launches, "reweight_rows", "kernel reweight_rows with", reweight, *inputs)
