"""The Triton kernels of the backward pass."""

import pytest
import torch

import torchlinreg as tlr
from tests.derivatives.test_gradients import assert_same_gradients, leaves, results, textbook
from tests.kernels.cuda.test_guard import assert_falls_back, data, slightly, spoil
from tests.reference import F32, F64, INF, NAN, assert_close, randn
from torchlinreg import kernels
from torchlinreg.inputs.arguments import to_problem
from torchlinreg.problem.statistics import Adjoint


@pytest.mark.parametrize("wanted", ["Xyw", "X", "yw"])
@pytest.mark.parametrize("rows, features, targets, vectors, dtype", [(9, 3, 1, 1, F32), (70, 20, 2, 4, F64)])
def test_row_gradients(triton_device, triton_launched, wanted, rows, features, targets, vectors, dtype):
    X, y, weights = randn(2, rows, features, dtype=dtype), randn(2, rows, targets, dtype=dtype), torch.rand(2, rows)
    X[0, 1, 2], y[1, 2, 0], weights[0, 1], weights[1, 3] = NAN, INF, 0, 0
    tables = randn(2, features + targets), randn(2, vectors, 1 + features), randn(2, vectors, 1 + features)
    found = []
    for name, device in ("cuda", triton_device), ("portable", "cpu"):
        problem, _ = to_problem(X.to(device), y.to(device), weights.to(device) if "w" in wanted else None)
        like = dict(X=X, y=y, w=y[..., :1])
        out = [t.new_full(t.shape, NAN, device=device) if key in wanted else None for key, t in like.items()]
        kernels.load(name).row_gradients(problem, Adjoint(*(t.to(device) for t in tables)), out)
        found.append(torch.cat([t for t in out if t is not None], 2))
    assert triton_launched == ["fill_gradients"] and found[0].isfinite().all()
    assert_close(*found, 1e-6 if dtype == F32 else 1e-12)


@pytest.mark.parametrize("dtype, tol", [(F32, 1e-5), (F64, 1e-11)])
@pytest.mark.parametrize("shapes", [((3, 30, 3), (3, 30, 1), (3, 30), (3,)), ((1, 40, 10), (2, 40, 2), (2, 40))])
def test_the_backward_pass_of_a_fit(triton_device, triton_launched, shapes, dtype, tol):
    def fit(X, y, weights, ridge):
        ridge = ridge.to(triton_device) if torch.is_tensor(ridge) else ridge
        return tlr.fit(X.to(triton_device), y.to(triton_device), weights=weights.to(triton_device), ridge=ridge).to(
            "cpu"
        )

    assert_same_gradients(results(fit), textbook, leaves(*shapes, dtype=dtype), tol)
    assert "fill_gradients" in triton_launched


def gradients(X, y):
    X, y, weights = (t.clone().requires_grad_() for t in (X, y, torch.ones_like(y)))
    return torch.autograd.grad(tlr.fit(X, y, weights=weights).coef.square().sum(), (X, y, weights))


@pytest.mark.parametrize("change", [slightly, lambda t: t.fill_(0.0), lambda t: t.fill_(NAN)], ids=["off", "0", "NaN"])
@pytest.mark.parametrize("position", [-3, -2, -1])
def test_each_result_is_compared(guarded_device, launches, monkeypatch, position, change):
    spoil(monkeypatch, "fill_gradients", position, change)
    assert_falls_back(launches, "fill_gradients", "kernel fill_gradients with", gradients, *data(guarded_device))
