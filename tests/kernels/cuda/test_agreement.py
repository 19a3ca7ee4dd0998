"""Each public call gives the CPU's answer on a GPU. This is the first thing to run on a new card."""

import os
import re

import pytest
import torch

import torchlinreg as tlr
from tests.reference import F32, F64, NAN
from tests.test_examples import run_example
from torchlinreg import kernels


def numbers(model):
    return model.coef, model.intercept


def fitted(X, y, **options):
    return numbers(tlr.fit(X, y, **options))


def omitting(X, y):
    return fitted(X, y.where(y < 6, NAN), weights=X[..., 0].abs(), nan_policy="omit")


def backward(X, y):
    X, y = X.clone().requires_grad_(), y.clone().requires_grad_()
    return torch.autograd.grad(tlr.fit(X, y).predict(X).square().sum(), (X, y))


def streamed(X, y):
    stream = tlr.Accumulator()
    for piece in zip(X, y, strict=True):
        stream.update(*piece)
    return numbers(stream.fit())


def grouped(X, y):
    return numbers(tlr.fit_groups(X, y, torch.arange(len(X), device=X.device) % 7))


# The shape and dtype of X, the call, and the Triton kernels that must serve it.
CALLS = {
    "few features": ((70, 30, 4), F32, fitted, {"fit_lanes"}),
    "32 features": ((4, 200, 32), F32, fitted, {"fit_tiles"}),
    "128 features": ((2, 400, 128), F32, fitted, set()),
    "tall, few features": ((9000, 3), F32, fitted, {"fit_lanes", "solve_sums"}),
    "tall": ((3000, 16), F32, fitted, {"fit_tiles", "solve_sums"}),
    "float64": ((9, 60, 8), F64, fitted, {"fit_lanes", "sum_residuals", "solve_sums"}),
    "weights and gaps": ((9, 60, 5), F32, omitting, {"find_anchors", "fit_lanes"}),
    "low rank": ((9, 60, 3), F32, lambda X, y: fitted(X[..., [0, 1, 2, 0]], y), {"factor_rows", "solve_factor"}),
    "wide": ((4, 16, 100), F32, lambda X, y: fitted(X, y, ridge=1.0), {"fit_wide"}),
    "backward": ((9, 60, 6), F32, backward, {"evaluate_rows", "fill_gradients"}),
    "scores": (
        (9, 60, 6),
        F32,
        lambda X, y: ((m := tlr.fit(X, y)).mse(X, y), m.r2(X, y)),
        {"sum_errors", "finish_errors"},
    ),
    "descent": ((4, 60, 3), F64, lambda X, y: fitted(X, y, solver=tlr.GradientDescent(tol=1e-12)), set()),
    "groups": ((500, 3), F32, grouped, {"sum_groups"}),
    "rolling": ((2, 100, 2), F32, lambda X, y: numbers(tlr.fit_rolling(X, y, 30)[:, 29:]), {"merge_blocks"}),
    "stream": ((3, 4, 300, 3), F32, streamed, {"fit_lanes"}),
    "ridge_cv": ((4, 60, 6), F32, lambda X, y: [tlr.ridge_cv(X, y, [0.1, 10.0]).cv_mse], {"sum_held_out_errors"}),
    "summarize": ((9, 60, 3), F32, lambda X, y: [tlr.summarize(X, y, cov="HC3").stderr], {"add_scores"}),
    "logistic": ((4, 100, 3), F32, lambda X, y: numbers(tlr.fit_logistic(X, y > 4)), {"reweight_rows"}),
    "complex lstsq": ((9, 40, 3), F32, lambda X, y: [tlr.linalg.lstsq(X + 1j * X.flip(1), y + 0j).solution], set()),
    "lasso and bounds": ((9, 60, 5), F32, lambda X, y: fitted(X, y, lasso=3.0, bounds=(-0.05, None)), set()),
    "lasso_cv": ((2, 60, 4), F32, lambda X, y: [tlr.lasso_cv(X, y, 4, folds=2).cv_mse], set()),
    "Poisson": ((4, 60, 3), F32, lambda X, y: numbers(tlr.fit_poisson(X, y.abs())), set()),
    "Huber": ((4, 60, 3), F32, lambda X, y: numbers(tlr.fit_huber(X, y)), set()),
    "multinomial": ((90, 3), F32, lambda X, y: numbers(tlr.fit_multinomial(X, y.long() % 3, ridge=1.0)), set()),
    "summaries of groups": ((300, 2), F32, lambda X, y: [tlr.summarize_groups(X, y, X[:, 1] > 1).stderr], set()),
    "summaries of windows": ((80, 2), F32, lambda X, y: [tlr.summarize_rolling(X, y, 30).stderr[29:]], set()),
    "half-life": ((80, 2), F32, lambda X, y: numbers(tlr.fit_rolling(X, y, halflife=9)[20:]), set()),
}
TOLERANCES = {F32: 1e-5, F64: 1e-10}


def trusted_kernels():
    from torchlinreg.kernels.cuda import guard

    return {variant[0] for variant, trusted in guard._verdicts.items() if trusted}


@pytest.fixture
def uses_triton(cuda, monkeypatch):
    """Whether the kernels serve this test. It then starts with none of them trusted."""
    if kernels._name_for_gpu(os.environ[kernels.CUDA_SWITCH], cuda) == "portable":
        return False
    monkeypatch.setattr("torchlinreg.kernels.cuda.guard._verdicts", {})
    return True


@pytest.mark.parametrize("name", CALLS)
def test_a_call(cuda, uses_triton, record_property, name):
    shape, dtype, call, wanted_kernels = CALLS[name]
    X = torch.randn(shape, dtype=dtype) + 1
    y = X[..., 0] + 3 + torch.randn(shape[:-1], dtype=dtype)
    pairs = zip(call(X.to(cuda), y.to(cuda)), call(X, y), strict=True)
    differences = torch.stack([(found.cpu() - wanted).abs().max() / wanted.abs().max() for found, wanted in pairs])
    record_property("difference", f"{differences.max():.0e}")
    assert differences.max() <= TOLERANCES[dtype]
    if uses_triton:
        record_property("kernels", "+".join(sorted(trusted_kernels())))
        assert wanted_kernels <= trusted_kernels()


def test_the_photograph(cuda, uses_triton, monkeypatch, capsys, tmp_path):
    printed = run_example(
        "photograph.py", monkeypatch, capsys, str(tmp_path / "fits.png"), "--device=cuda", "--crop=20"
    )
    assert re.search(r"torchlinreg.fit +[\d.]+ ms +0\n", printed)
    assert float(re.search(r"CPU: 0 other ranks, predictions within (\S+)", printed)[1]) < 1e-6
    assert not uses_triton or {"fit_lanes", "evaluate_rows"} <= trusted_kernels()
