"""A cached launch serves only the calls that it was made for."""

import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch

import torchlinreg as tlr
from tests.reference import F32, NAN, assert_close, assert_promised, constructed, randn
from torchlinreg.kernels.cpu.launch import cache, schedule


@pytest.fixture(autouse=True)
def kept_work_space(monkeypatch):
    monkeypatch.setattr(schedule, "KEPT_WORK", 2**14)


def everything(X, y, weights=None, nan_policy="raise", **options):
    model, policy = tlr.fit(X, y, weights=weights, nan_policy=nan_policy, **options), dict(nan_policy=nan_policy)
    scores = [method(X, y, weights=weights, **policy) for method in (model.mse, model.r2)]
    return model.coef, model.intercept, model.rank, model.predict(X), model.residuals(X, y), *scores


def test_a_second_call_prepares_no_launch_and_reads_its_own_data():
    everything(*constructed((), 30, 3)[:2])
    prepared = dict(cache.launches)
    X, y, coef, intercept = constructed((), 30, 3)
    found = everything(X, y)
    assert prepared and cache.launches == prepared
    assert_close(found[0], coef)
    assert_close(found[3], X @ coef.double() + intercept)


def test_calls_that_differ_in_one_respect(monkeypatch):
    X, y, weights = randn(2, 6, 6), randn(2, 6, 2), torch.rand(2, 6)
    gap = X.index_fill(1, torch.tensor(1), NAN)
    calls = [
        ((X, y), {}), ((X.mT, y), {}), ((X.float(), y), {}), ((X, y.float()), {}), ((X.long(), y), {}),
        ((X[..., :3], y), {}), ((X[..., ::2], y), {}), ((X[:1], y), {}), ((X, y[..., 0]), {}), ((X, y[..., :1]), {}),
        ((X, y, weights), {}), ((X, y, weights > 0.2), {}), ((X, y, weights[0]), {}), ((X, y), dict(intercept=False)),
        ((X, y), dict(ridge=1.0)), ((X, y), dict(ridge=2)), ((X, y), dict(ridge=torch.tensor([1.0, 2.0]))),
        ((X, y), dict(ridge=torch.tensor([3.0, 0.0]))), ((X, y), dict(rcond=0.3)), ((X, y), dict(solver="pinv")),
        ((gap, y[..., 0]), dict(nan_policy="omit")), ((gap, y[..., 0]), dict(nan_policy="propagate")),
        ((torch.complex(X, X).conj().imag, y), {}), ((torch.complex(X, X).imag, y), {}),
    ]  # fmt: skip
    for _ in range(2):
        remembered = [everything(*data, **options) for data, options in calls]
    monkeypatch.setattr(cache, "MAX_LAUNCHES", 0)
    cache.launches.clear()
    for found, (data, options) in zip(remembered, calls, strict=True):
        torch.testing.assert_close(found, everything(*data, **options), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("batch", [(), (9,)])
def test_what_depends_on_the_numbers_is_not_remembered(batch):
    X, y = randn(*batch, 20, 3), randn(*batch, 20)
    model = tlr.fit(X, y)
    model.mse(X, y)
    X[..., 2] = 2 * X[..., 0]
    low = tlr.fit(X, y)
    assert_promised(*(t[-1] if batch else t for t in (low, X, y)))
    assert (tlr.fit(X, y, solver="cholesky").rank == -1).all()
    X[..., 4, 1] = NAN
    for call in tlr.fit, model.mse:
        with pytest.raises(ValueError, match=r"X holds NaN.* row 4, column 1"):
            call(X, y)


def test_gradients_names_and_warnings_are_not_lost():
    X, y = randn(9, 2), randn(9)
    model = tlr.fit(X, y)
    model.predict(X)
    assert tlr.fit(X.clone().requires_grad_(), y).coef.requires_grad
    assert tlr.fit(pd.DataFrame(X.numpy(), columns=["a", "b"], copy=False), y).feature_names == ("a", "b")
    model.coef = (2 * model.coef).requires_grad_()
    assert model.predict(X).requires_grad
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            tlr.fit(randn(3, 9), randn(3, 9))
    assert len(caught) == 2


def test_the_cache_keeps_no_data_and_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MAX_LAUNCHES", 20)
    for rows in range(10, 40):
        X = randn(5, rows, 2).numpy().copy()
        X[0, :, 1] = X[0, :, 0]
        everything(X, randn(5, rows))
        assert len(cache.launches) <= 20
    alive = weakref.ref(X)
    del X
    gc.collect()
    assert alive() is None


def test_threads_share_launches_but_no_work_space():
    problems = [constructed((), 200, 9, 1, F32) for _ in range(8)]

    def error(problem):
        return max((tlr.fit(*problem[:2]).coef - problem[2]).abs().max() for _ in range(200))

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(error, problems)) < 1e-6
