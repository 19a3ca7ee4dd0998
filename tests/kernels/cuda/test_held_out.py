"""The Triton kernel of cross-validation."""

import pytest
import torch

import torchlinreg as tlr
from tests.kernels.cuda.test_guard import assert_falls_back, assert_right, data, slightly, spoil
from tests.kernels.test_products import ridge_path_case
from tests.reference import F32, F64, NAN, assert_close, randn
from torchlinreg import kernels
from torchlinreg.kernels.cuda import guard, shapes

KERNEL = "sum_held_out_errors"


@pytest.mark.parametrize(
    "case",
    [
        (70, 3, 1, 3, F32, False, True),
        (35, 16, 2, 17, F64, True, True),
        (9, 4, 18, 2, F32, True, False),
        (33, 33, 1, 1, torch.float16, False, False),
    ],
    ids=str,
)
def test_held_out_errors(triton_device, triton_launched, monkeypatch, case):
    monkeypatch.setattr(shapes, "MAX_CHAIN", 2)  # so that the first case has two segments
    arguments, wanted = ridge_path_case(*case, triton_device)
    assert_close(kernels.load("cuda").held_out_errors(*arguments).cpu(), wanted, 1e-12)
    assert triton_launched == [KERNEL] or case[1] > 16  # too wide for some cards


def errors(X, y, folds=None):
    return (tlr.ridge_cv(X, y, [0.0, 3.0], folds=folds).cv_mse,)


@pytest.mark.parametrize("folds", [None, 3])
def test_the_launches_go_by_the_folds_and_not_by_the_batch(guarded_device, launches, folds):
    assert_right(lambda X, y: errors(X, y, folds), *data(guarded_device))
    assert launches.count(KERNEL) == (folds or 1)
    assert any(trusted and variant[0] == KERNEL for variant, trusted in guard._verdicts.items())


@pytest.mark.parametrize("hard", ["nearly collinear", "exact fit", "spike", "wide"])
def test_hard_data_is_not_taken_for_a_wrong_kernel(guarded_device, launches, hard):
    X, y = randn(1, 5 if hard == "wide" else 12, 6), randn(1, 12)
    if hard == "nearly collinear":
        X[..., 1] = X[..., 0] + 1e-11 * X[..., 1]
    X[0, 3, 2] *= 1e6 if hard == "spike" else 1
    y = X.sum(2) if hard == "exact fit" else y[:, : X.shape[1]]
    assert errors(X.to(guarded_device), y.to(guarded_device))[0].isfinite().all()
    assert KERNEL in launches and False not in guard._verdicts.values()


@pytest.mark.parametrize("change", [slightly, lambda t: t.fill_(0.0), lambda t: t.fill_(NAN)], ids=["off", "0", "NaN"])
def test_the_result_is_compared(guarded_device, launches, monkeypatch, change):
    spoil(monkeypatch, KERNEL, -1, change)
    assert_falls_back(launches, KERNEL, f"kernel {KERNEL} with", errors, *data(guarded_device))
