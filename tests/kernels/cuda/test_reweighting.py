"""The Triton kernel for the working targets and weights of a Newton step."""

import pytest
import torch

import torchlinreg as tlr
from tests.kernels.cuda.test_guard import assert_falls_back, slightly, spoil
from tests.reference import F32, INF, NAN, assert_close, randn
from torchlinreg import kernels
from torchlinreg.inputs.arguments import to_problem
from torchlinreg.problem.loss import Logistic


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("count, rows, first", [(17, 5, True), (5, 33, False), (2, 515, False)])
def test_reweight(triton_device, triton_launched, count, rows, first, weighted):
    scores, signs = 10 * randn(count, rows, 1), randn(count, rows, 1).sign()
    scores[0, :4, 0], signs[0, :4, 0] = torch.tensor([800, -800, 40, 0]), 1
    previous, weights = None if first else randn(count, rows, 1), None
    if weighted:
        weights = torch.rand_like(scores)
        scores[1, :3, 0], weights[1, :3] = torch.tensor([NAN, INF, 1e9]), 0
    inputs = scores, previous, signs, weights
    found = kernels.load("cuda").reweight(Logistic(), *(t if t is None else t.to(triton_device) for t in inputs))
    assert triton_launched == ["reweight_logistic"]
    for ours, wanted in zip(found, kernels.load("portable").reweight(Logistic(), *inputs), strict=True):
        torch.testing.assert_close(ours.cpu(), wanted, rtol=1e-12, atol=1e-300, equal_nan=True)


def data(device):
    X = randn(3, 30, 2, dtype=F32)
    return X.to(device), (X.sum(2) + 3 * randn(3, 30) > 0).to(device)


def test_a_logistic_fit(triton_device, triton_launched, monkeypatch):
    monkeypatch.delattr("torchlinreg.solvers.reweighting._safeguarded_steps")
    (X, y), weights = data("cpu"), torch.rand(3, 30)
    X[0, 4], weights[1, 7] = NAN, 0
    model = tlr.fit_logistic(
        *(t.to(triton_device) for t in (X, y)), weights=weights.to(triton_device), nan_policy="omit"
    )
    assert "reweight_logistic" in triton_launched
    monkeypatch.undo()
    assert_close(model.coef.cpu(), tlr.fit_logistic(X, y, weights=weights, nan_policy="omit").coef, 1e-6)


@pytest.mark.parametrize("change", [slightly, lambda t: t.fill_(0.0), lambda t: t.fill_(NAN)], ids=["off", "0", "NaN"])
@pytest.mark.parametrize("position", [-3, -2, -1])
def test_each_result_is_compared(guarded_device, launches, monkeypatch, position, change):
    def reweight(scores, signs):
        return kernels.backend_for(to_problem(scores, signs)[0]).reweight(Logistic(), scores, None, signs, None)

    spoil(monkeypatch, "reweight_logistic", position, change)
    inputs = randn(3, 20, 1).to(guarded_device), randn(3, 20, 1).sign().to(guarded_device)
    assert_falls_back(launches, "reweight_logistic", "kernel reweight_logistic with", reweight, *inputs)
