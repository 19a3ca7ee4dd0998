"""The Triton kernel for wide problems."""

import pytest
import torch

import torchlinreg as tlr
from tests.kernels.cuda.test_fit import fit  # noqa: F401
from tests.kernels.cuda.test_guard import assert_falls_back, data, fitted, slightly, spoil
from tests.reference import F32, F64, INF, NAN, assert_close, assert_promised, randn
from tests.solvers.test_routes import LAYOUTS


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("rows, features, targets, options", [
    (5, 37, 1, {}), (17, 41, 3, dict(ridge=0.7)), (33, 70, 1, dict(intercept=False)), (2, 3, 2, {}),
])  # fmt: skip
def test_far_from_zero(fit, triton_launched, dtype, rows, features, targets, options):  # noqa: F811
    offset = 1e4 * options.get("intercept", True)
    X, y = randn(2, rows, features, dtype=dtype) + offset, randn(2, rows, targets, dtype=dtype) + offset
    model = fit(X, y, **options)
    assert triton_launched == ["fit_wide"] and (model.n_rows == rows).all()
    assert (model.rank == (features if "ridge" in options else rows - options.get("intercept", True))).all()
    want = tlr.fit(X.double(), y.double(), solver="pinv", **options)
    assert_close(model.coef, want.coef, 1e-6 if dtype == F32 else 1e-12)
    assert_close(model.residuals(X, y), want.residuals(X, y), 1e-5 if dtype == F32 else 1e-12)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_weights_ridges_and_absent_rows(fit, dtype):  # noqa: F811
    X, y, weights = randn(3, 7, 35, dtype=dtype) + 3, randn(3, 7, dtype=dtype), torch.rand(3, 7) + 0.1
    X[0, 1, 34] = y[1, 0] = NAN
    X[1, 2, 0], weights[1, 2], weights[0, 1], weights[2], ridge = INF, 0, 9, 0, torch.tensor([0.0, 2.0, 1.0])
    model = fit(X, y, weights=weights, ridge=ridge, nan_policy="omit")
    assert model.n_rows.tolist() == [6, 5, 0] and model.rank.tolist() == [5, 35, 0] and model.coef[2].isnan().all()
    for i, used in enumerate([[0, 2, 3, 4, 5, 6], [1, 3, 4, 5, 6]]):
        assert_promised(model[i], X[i, used], y[i, used], weights=weights[i, used], ridge=ridge[i].item())


def test_what_has_no_certificate_is_nan_alone(fit):  # noqa: F811
    X, y, weights = randn(5, 6, 34, dtype=F32), randn(5, 6, 2, dtype=F32), torch.ones(5, 6)
    X[1, 3], X[2, 0, 33], y[3, 5, 1], weights[4, 0], y[0, :, 1] = X[1, 2], NAN, INF, 1e-30, 7
    model = fit(X, y, weights=weights, nan_policy="propagate")
    assert model.rank[:4].tolist() == [[5, 5], [-1, -1], [-1, -1], [5, -1]]
    assert torch.equal(model.coef.isnan(), (model.rank < 0)[:, None].expand(-1, 34, -1))
    assert not model.coef[0, :, 1].any() and model.intercept[0, 1] == 7


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_strides(triton_device, name):
    X, y = randn(2, 4, 36, dtype=F32).to(triton_device), randn(2, 4, 2, dtype=F32).to(triton_device)
    found, want = (tlr.fit(*data, solver="cholesky") for data in (map(LAYOUTS[name], (X, y)), (X, y)))
    assert_close(found.coef.cpu(), want.coef.cpu(), 1e-6)


@pytest.mark.parametrize("position", range(-5, 0))
def test_each_result_is_compared(guarded_device, launches, monkeypatch, position):
    spoil(monkeypatch, "fit_wide", position, slightly)
    assert_falls_back(launches, "fit_wide", "kernel fit_wide with", fitted, *data(guarded_device, 4, 33))
