"""The Triton kernel for float32 products, and the rung that it serves on cards whose float64 is slow."""

import pytest
import torch

import torchlinreg as tlr
from tests.kernels.cuda.test_guard import assert_falls_back, fitted, spoil
from tests.kernels.cuda.watch import Watch
from tests.kernels.test_many_features import awkward, check_rough_gram
from tests.reference import F32, F64, assert_close, conditioned
from tests.solvers.test_rough import assert_promised, design, known
from torchlinreg import kernels
from torchlinreg.kernels import routing
from torchlinreg.runtime import devices


@pytest.fixture
def slow_card(monkeypatch):
    monkeypatch.setattr(devices, "capability", lambda device: (8, 9))
    monkeypatch.setattr(routing, "MIN_GPU_ROUGH_FEATURES", 0)


@pytest.mark.parametrize(
    "sizes, kind",
    [((21, 132, 1, F32), "plain"), ((37, 67, 3, F64), "weights"), ((19, 70, 1, F32), "omit"),
     ((533, 5, 2, F32), "columns")],
)  # fmt: skip
def test_the_products(triton_device, triton_launched, sizes, kind):
    found, wanted = check_rough_gram(kernels.load("cuda"), *awkward(*sizes, kind, triton_device), True)
    assert_close(found, wanted.tril(), 2e-3)  # the guard compares them more closely, with each row's factor
    assert triton_launched == ["sum_rough_products"]


@pytest.mark.parametrize("dtype", [F32, F64])
def test_a_fit(triton_device, triton_launched, slow_card, dtype):
    X, y, coef = known(design("far", 70, 9), dtype)
    model = tlr.fit(X.to(triton_device), y.to(triton_device))
    assert set(triton_launched) - {"sum_compensated"} == {"sum_rough_products", "sum_residuals"}
    assert_promised(model, X, y, coef)


def test_only_what_it_cannot_certify_goes_on(triton_device, triton_launched, slow_card):
    X, y = (
        torch.stack(parts) for parts in zip(*(conditioned(40, 3, kappa, F32) for kappa in (3, 1e4, 3)), strict=True)
    )
    X[2, :, 0] = X[2, :, 1]
    found, wanted = (tlr.fit(X.to(triton_device), y.to(triton_device), solver=name) for name in ("auto", "pinv"))
    assert_close(found.coef, wanted.coef, 1e-5)
    assert found.rank.tolist() == [3, 3, 2] and triton_launched[0] == "sum_rough_products"


def test_a_bad_ridge_is_refused(triton_device, slow_card):
    with pytest.raises(ValueError, match="ridge"):
        tlr.fit(*(t.to(triton_device) for t in conditioned(40, 3, 3, F32)), ridge=-torch.ones((), device=triton_device))


@pytest.mark.parametrize("card, solver", [((9, 0), "auto"), ((8, 9), "cholesky")])
def test_fast_cards_and_calls_that_never_wait_do_without(triton_device, triton_launched, monkeypatch, card, solver):
    monkeypatch.setattr(devices, "capability", lambda device: card)
    monkeypatch.setattr(routing, "MIN_GPU_ROUGH_FEATURES", 0)
    tlr.fit(*(t.to(triton_device) for t in conditioned(40, 3, 3, F32)), solver=solver)
    assert triton_launched == ["fit_lanes"]


@pytest.mark.parametrize("position, change", [(-2, 1e-4), (-1, 1e-9)])
def test_each_result_is_compared(guarded_device, launches, slow_card, monkeypatch, position, change):
    spoil(monkeypatch, "sum_rough_products", position, lambda result: result.mul_(1 + change))
    data = (t.to(guarded_device) for t in conditioned(30, 3, 10, F32))
    assert_falls_back(launches, "sum_rough_products", "kernel sum_rough_products with", fitted, *data)


def test_its_launches_and_waits(guarded_device, slow_card, monkeypatch):
    from torchlinreg.kernels.cuda import guard

    if guarded_device.type == "cuda":
        pytest.skip("the GPU counts its own waits")
    monkeypatch.setattr(guard, "launch", lambda _, *a, **c: guard.launch_unchecked(*a, **c))  # as once trusted
    (X, y), counts = conditioned(40, 3, 3, F32), []
    for count in 2, 4:
        data = X.repeat(count, 1, 1), y.repeat(count, 1)
        with Watch() as watch:
            tlr.fit(*data)
        counts.append((len(watch.launches), len(watch.waits)))
    assert counts[0] == counts[1] and counts[0][0] <= 175 and counts[0][1] == 1 and not watch.loops
