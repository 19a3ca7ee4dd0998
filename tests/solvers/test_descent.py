"""Gradient descent ends within its tolerance of the exact answer, or raises."""

import pickle
from contextlib import nullcontext

import pytest
import torch

import torchlinreg as tlr
from tests.kernels.cuda.watch import Watch
from tests.reference import F32, F64, NAN, assert_close, conditioned, exact, randn

TOLERANCE = {F32: 1e-3, F64: 1e-6}


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_problems_of_every_scale(fit, dtype, intercept, mode):
    with mode():
        X, y = map(torch.stack, zip(*(conditioned(40, 4, kappa) for kappa in (1, 10, 100, 1000)), strict=True))
        X, y = ((X + 2) * 10 ** (4 * randn(4, 1, 4))).to(dtype), (y * 10 ** (4 * randn(4, 1))).to(dtype)
        weights, ridge = torch.rand(4, 40), torch.tensor([0, 0.1, 0, 5])
        model = fit(X, y, weights=weights, ridge=ridge, intercept=intercept, solver="gd")
    assert model.converged.tolist() == [True] * 4 and model.rank is None and not model.coef.requires_grad
    assert_close(model.losses[-1] / model.mse(X, y, weights=weights), [1] * 4, 1e-4)
    for i in range(4):
        assert exact(X[i], y[i], weights[i], ridge[i], intercept).error(model.coef[i]) <= TOLERANCE[dtype]
        assert torch.equal(model[i].losses, model.losses[:, i])


def test_it_really_descends_by_autograd(monkeypatch):
    X, y = conditioned(60, 6, 30)
    calls, grad = [], torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda *a: calls.append(1) or grad(*a))
    losses = tlr.fit(X, y, solver="gd").losses
    assert len(calls) == len(losses) >= 7 and (losses.diff() < 0).all()
    assert_close(losses[0], y.var(correction=0))


def test_a_step_on_a_gpu_reads_the_rows_once(triton_device):
    (X, y), watches = (t.to(triton_device) for t in conditioned(64, 16, 1e4)), []
    tlr.fit(X, y, solver=tlr.GradientDescent(1))  # a first launch is checked
    for steps in 1, 4:
        with Watch() as watch:
            tlr.fit(X, y, solver=tlr.GradientDescent(steps))
        watches.append(watch)
    assert watches[1].launches.count("sum_residuals") - watches[0].launches.count("sum_residuals") == 3
    assert len(watches[1].launches) - len(watches[0].launches) <= 3 * 20
    assert watches[1].bytes - watches[0].bytes <= X.nbytes * 3


def test_tol_and_max_steps():
    X, y = conditioned(60, 12, 100)
    truth, short = exact(X, y), tlr.fit(X, y, solver=tlr.GradientDescent(max_steps=2))
    assert len(short.losses) == 3 and not short.converged
    assert truth.error(tlr.fit(X, y, solver=tlr.GradientDescent(tol=1e-10)).coef) <= 1e-10
    assert not tlr.fit(X, y, solver=tlr.GradientDescent(max_steps=0)).coef.any()


def test_a_problem_out_of_reach_raises_and_is_named():
    X, y = map(torch.stack, zip(conditioned(80, 25, 2), conditioned(80, 25, 1e12), strict=True))
    with pytest.raises(tlr.ConvergenceError, match=r'1 of 2 problems, first 1.*solver="auto"') as caught:
        tlr.fit(X, y, solver="gd")
    model = pickle.loads(pickle.dumps(caught.value)).model
    assert model.converged.tolist() == [True, False] and model.losses[-1, 1] < model.losses[0, 1]


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("heavy", [1, 2, 5])
def test_heavy_rows_act_as_constraints(device, dtype, heavy):
    X, y, weights = randn(60, 8, dtype=dtype) + 3, randn(60, dtype=dtype), torch.ones(60, dtype=F64)
    weights[10 : 10 + heavy], X[10 : 10 + heavy, 0] = 1e14, 1.0
    model = tlr.fit(X.to(device), y.to(device), weights=weights.to(device), solver="gd")
    assert exact(X, y, weights).error(model.coef) <= TOLERANCE[dtype]


def test_heavy_rows_do_not_excuse_the_others_at_low_rank():
    X, y, weights = randn(60, 8), randn(60), torch.ones(60, dtype=F64)
    weights[:3], X[:, 1] = 1e14, X[:, 0]
    residuals = y - tlr.fit(X, y, weights=weights, solver="gd").predict(X)
    assert_close(residuals, exact(X, y, weights).residuals(X, y), 1e-4)


@pytest.mark.parametrize("x_unit, y_unit", [(1e200, 1e200), (1e-200, 1e-200), (1e160, 1.0), (1.0, 1e-170)])
def test_units_whose_squares_are_out_of_range(x_unit, y_unit):
    X, y = conditioned(30, 3, 10)
    model = tlr.fit((X + 5) * x_unit, y * y_unit, solver="gd")
    assert exact(X, y).error(model.coef * (x_unit / y_unit)) <= 1e-6


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("rows", [4, 30])
def test_the_mse_matches_where_the_answer_is_not_unique(fit, dtype, rows):
    X, y = randn(20, rows, 6, dtype=dtype), randn(20, rows, dtype=dtype)
    X[..., 0], X[..., 1] = 0.1, 100 * X[..., 2] + X[..., 3]
    assert_close(fit(X, y, solver="gd").mse(X, y), fit(X, y).mse(X, y), 1e-6 if dtype == F32 else 1e-12)


@pytest.mark.parametrize("policy", ["omit", "propagate"])
@pytest.mark.parametrize("ridge", [0.0, [[1.0, 2.0]]])
def test_targets_and_gaps(fit, policy, ridge):
    X, y = randn(3, 20, 2), randn(3, 20, 2)
    X[0, 3], y[1, 5, 1] = NAN, NAN
    model, want = (fit(X, y, ridge=ridge, nan_policy=policy, solver=solver) for solver in ("gd", "auto"))
    assert_close(model.coef, want.coef, 1e-6)
    assert_close(model.losses[-1], want.mse(X, y, nan_policy=policy).nanmean(-1), 1e-6)
    assert torch.equal(model.n_rows, want.n_rows) and model.converged.shape == (3,)


@pytest.mark.parametrize("make", [
    lambda p: torch.optim.SGD(p, lr=0.05, momentum=0.5), lambda p: torch.optim.Adam(p, lr=0.1),
    lambda p: torch.optim.LBFGS(p, max_iter=2, lr=0.3),
])  # fmt: skip
def test_an_optimizer_takes_the_textbook_steps(make):
    X, y, weights = randn(2, 20, 3) + 1, 3 * randn(2, 20), torch.rand(2, 20, dtype=F64)
    coef, intercept = (torch.zeros(shape, dtype=F64, requires_grad=True) for shape in ((2, 3), (2,)))
    optimizer = make([coef, intercept])

    def closure():
        optimizer.zero_grad()
        errors = weights * ((X @ coef[..., None])[..., 0] + intercept[:, None] - y) ** 2
        (loss := ((errors.sum(1) + 0.7 * (coef**2).sum(1)) / weights.sum(1)).sum()).backward()
        return loss

    for _ in range(4):
        optimizer.step(closure)
    with torch.inference_mode():
        model = tlr.fit(X, y, weights=weights, ridge=0.7, solver=tlr.GradientDescent(4, optimizer=make))
    assert_close(model.coef, coef)
    assert_close(model.intercept, intercept)
    assert_close(
        model.losses[[0, 4]], torch.stack([(weights * y**2).sum(1) / weights.sum(1), model.mse(X, y, weights=weights)])
    )


def test_the_progress_bar_is_shown_on_request(capsys):
    X, y = randn(9, 2), randn(9)
    tlr.fit(X, y, solver="gd")
    assert capsys.readouterr().err == ""
    tlr.fit(X, y, solver=tlr.GradientDescent(progress=True))
    assert "mse=" in capsys.readouterr().err


def test_input_that_requires_grad_is_refused():
    X, y = randn(9, 2), randn(9).requires_grad_()
    with pytest.raises(ValueError, match=r"y requires grad.*detach"):
        tlr.fit(X, y, solver="gd")
    with torch.no_grad():
        assert tlr.fit(X, y, solver="gd").converged and y.grad is None


@pytest.mark.parametrize("settings, message", [
    (dict(max_steps=-1), "max_steps"), (dict(max_steps=2.5), "max_steps"), (dict(tol=0), "tol"),
    (dict(optimizer=torch.optim.Adam), "needs max_steps"), (dict(optimizer="adam", max_steps=1), "function"),
    (dict(optimizer=lambda p: p, max_steps=1), "must return"),
])  # fmt: skip
def test_bad_settings_are_named(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tlr.fit(randn(9, 2), randn(9), solver=tlr.GradientDescent(**settings))
