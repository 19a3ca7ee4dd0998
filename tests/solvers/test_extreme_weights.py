"""Weights from the least subnormal number to 1e300, anywhere among the rows, against exact answers."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchlinreg as tlr
from tests.reference import F32, F64, NAN, array, assert_close, conditioned, exact, randn, rational
from tests.solvers.test_properties import seeded
from torchlinreg import kernels

LEAST = 5e-324
# The heavy rows' weight and the light rows'. Either is multiplied by a few, so that a subnormal one has few digits.
LEVELS = [
    (LEAST, LEAST),
    (1e-315, 1e-315),
    (1.0, LEAST),
    (1e-300, LEAST),
    (1e299, 1e299),
    (1e299, LEAST),
    (1e299, 1e-99),
]
few = settings(seeded, max_examples=12)


def problem_with(levels, heavy, rows, dtype=F64, unit=1.0):
    """X, y and the weights. `heavy` is a slice."""
    X, steps = randn(rows, 2) + 2, torch.randint(1, 9, (rows,)).double()
    weights = steps * levels[1]
    weights[heavy] = steps[heavy] * levels[0]
    return (X * unit).to(dtype), ((X.sum(1) + randn(rows)) * unit).to(dtype), weights


@st.composite
def problems(draw, rows=300):
    """The heavy rows are a single one, which the fit passes through, or enough to determine it."""
    torch.manual_seed(draw(st.integers(0, 2**32)))
    start, length = draw(st.integers(0, rows - 20)), draw(st.sampled_from([1, 20, rows]))
    dtype, unit = draw(st.sampled_from([F32, F64])), draw(st.sampled_from([1e-6, 1.0, 1e6]))
    X, y, weights = problem_with(draw(st.sampled_from(LEVELS)), slice(start, start + length), rows, dtype, unit)
    return X, y, draw(st.sampled_from([weights, weights, weights.flip(0)]))


@pytest.fixture(params=["cpu", "portable"])
def back_end(request, monkeypatch):
    monkeypatch.setattr(kernels, "backend_for", lambda problem: kernels.load(request.param))


def assert_exact(model, X, y, weights, **options):
    """`Exact.error` would square numbers that are out of range."""
    truth = exact(X, y, weights, **options)
    assert model.rank == truth.rank
    assert np.linalg.norm((array(model.coef) - truth.coef) * (truth.scales / truth.size)) <= truth.allowed(X.dtype)


def merged_and_saved(X, y, weights, length):
    whole = tlr.Accumulator()
    for piece in zip(X.split(length), y.split(length), weights.split(length), strict=True):
        part = tlr.Accumulator()
        part.update(*piece)
        whole.merge(pickle.loads(pickle.dumps(part)))
    return whole.fit()


def exact_scores(model, X, y, weights):
    """The MSE and R² of the model's own residuals."""
    errors, y, weights = rational(model.residuals(X, y)) ** 2, rational(y), rational(weights)
    spread = weights @ (y - weights @ y / weights.sum()) ** 2
    return float(weights @ errors / weights.sum()), float(1 - weights @ errors / spread)


def assert_scores(model, X, y, weights):
    mse, r2 = exact_scores(model, X, y, weights)
    assert_close(model.mse(X, y, weights=weights) / mse, 1.0, 1e-12)
    assert_close(model.r2(X, y, weights=weights), r2, 1e-12)


@few
@given(problem=problems(), ridged=st.booleans())
def test_fits(fit, solver, problem, ridged):
    X, y, weights = problem
    ridge = float(weights.median()) * ridged
    assert_exact(fit(X, y, weights=weights, ridge=ridge, solver=solver), X, y, weights, ridge=ridge)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_subnormal_float32_weights(fit, dtype):
    X, y, weights = problem_with((2.0**-149,) * 2, slice(0), 300, dtype)
    assert_exact(fit(X, y, weights=weights.float()), X, y, weights)


@few
@given(problem=problems(), length=st.sampled_from([30, 128]))
def test_streams(back_end, problem, length):
    assert_exact(merged_and_saved(*problem, length), *problem)


@few
@given(problem=problems(rows=100), window=st.sampled_from([None, 40]))
def test_windows(back_end, problem, window):
    X, y, weights = problem
    model = tlr.fit_rolling(X, y, window, weights=weights)
    for stop in 40, 70, 100:
        rows = slice(stop - (window or stop), stop)
        # The rank rule may cut what lighter rows add to two heavy ones.
        if (weights[rows] > 1e-9 * weights[rows].max()).sum() != 2:
            assert_exact(model[stop - 1], X[rows], y[rows], weights[rows])


@pytest.mark.parametrize("levels", LEVELS)
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_scores(back_end, small_work_space, levels, unit):
    X, y, weights = problem_with(levels, slice(100, 200), 300, unit=unit)
    assert_scores(tlr.fit(X, y), X, y, weights)


@pytest.mark.parametrize("score", ["mse", "r2"])
def test_each_group_has_a_scale_of_its_own(back_end, score):
    (X, y, steps), groups = problem_with((1.0, 1.0), slice(0), 90, unit=1e6), torch.arange(90) % 3
    weights = steps * torch.tensor([LEAST, 1.0, 1e299], dtype=F64)[groups]
    model = tlr.fit_groups(X, y, groups, weights=weights)
    assert_close(model.coef, tlr.fit_groups(X, y, groups, weights=steps).coef, 1e-12)
    found, wanted = (getattr(model, score)(X, y, groups, weights=w) for w in (weights, steps))
    assert_close(found / wanted, torch.ones(3), 1e-12)


def test_an_absent_row_does_not_set_the_scale(back_end):
    X, y, weights = problem_with((1e299, LEAST), slice(1), 50)
    model, y[0] = tlr.fit(X, y), NAN
    assert_close(model.mse(X, y, weights=weights, nan_policy="omit"), exact_scores(model, X[1:], y[1:], weights[1:])[0])


@pytest.mark.parametrize("factor", [LEAST, 2.0**990])
@pytest.mark.parametrize("score", ["mse", "r2", "cross_entropy"])
def test_the_gradients_of_scores(score, factor):
    X, y, steps = problem_with((1.0, 1.0), slice(0), 50, unit=1e6)
    y = (y > y.median()).double() if score == "cross_entropy" else y
    model, X = (tlr.fit_logistic if score == "cross_entropy" else tlr.fit)(X, y), X.requires_grad_()
    found, wanted = (getattr(model, score)(X, y, weights=w) for w in (steps * factor, steps))
    assert_close(found / wanted, 1.0, 1e-12)
    (found,), (wanted,) = torch.autograd.grad(found, X), torch.autograd.grad(wanted, X)
    assert_close(found / wanted.abs().max(), wanted / wanted.abs().max(), 1e-12)


@pytest.mark.parametrize(
    ("levels", "heavy"), [((LEAST, LEAST), slice(0)), ((1.0, LEAST), slice(69, 70)), ((1e299, 1e-99), slice(69, 70))]
)
def test_triton_fits(triton_device, triton_launched, levels, heavy):
    X, y, weights = (t.to(triton_device) for t in problem_with(levels, heavy, 70))
    assert_exact(tlr.fit(X, y, weights=weights), X, y, weights)
    assert_exact(tlr.fit(X, y, weights=weights, solver="pinv"), X, y, weights)
    assert_exact(tlr.fit_rolling(X[60:], y[60:], weights=weights[60:])[-1], X[60:], y[60:], weights[60:])
    assert {"factor_rows", "merge_rows"} <= set(triton_launched)


@pytest.mark.parametrize("level", [LEAST, 1e299])
def test_triton_scores(triton_device, triton_launched, level):
    X, y, weights = problem_with((level, level), slice(0), 70, unit=1e6)
    X, y, weights = (t.to(triton_device) for t in (X, y, weights))
    assert_scores(tlr.fit(X, y), X, y, weights)
    assert "finish_errors" in triton_launched


# One problem for each, and weights of a few times that. A power of two leaves their ratios exact.
FACTORS = torch.tensor([LEAST, 2.0**-1000, 1.0, 2.0**990], dtype=F64)


def batch_of_factors(rows, features, unit=1.0):
    X, steps = randn(4, rows, features) + 2, torch.randint(1, 9, (4, rows)).double()
    return X * unit, (X.sum(2) + 2 * randn(4, rows)) * unit, steps


def assert_alike(found, wanted, tol=1e-10):
    """For each problem, beside its largest number."""
    size = wanted.flatten(1).abs().amax(1).view(-1, *[1] * (wanted.ndim - 1))
    assert_close(found / size, wanted / size, tol)


@pytest.mark.parametrize("ridge", [0.0, 2.0])
def test_logistic_regression(back_end, ridge):
    X, y, steps = batch_of_factors(100, 3)
    found = tlr.fit_logistic(X, y > 6, weights=steps * FACTORS[:, None], ridge=ridge * FACTORS)
    assert_alike(found.coef, tlr.fit_logistic(X, y > 6, weights=steps, ridge=ridge).coef)


@pytest.mark.parametrize("factor", FACTORS.tolist())
def test_the_last_digits_and_the_losses_of_descent(back_end, factor):
    (X, y), steps = conditioned(60, 4, 1e8), torch.randint(1, 9, (60,)).double()
    truth = exact(X, y, steps)
    assert truth.error(tlr.fit(X, y, weights=steps * factor).coef) <= truth.allowed(F64, last_digits=True)
    X, y, steps = (t[0] for t in batch_of_factors(60, 3, 1e6))
    found, wanted = (tlr.fit(X, y, weights=w, solver="gd").losses[0] for w in (steps * factor, steps))
    assert_close(found / wanted, 1.0)


@pytest.mark.parametrize("folds", [None, 4])
@pytest.mark.parametrize("features", [3, 30])
@pytest.mark.parametrize("unit", [2.0**-20, 2.0**10])
def test_cross_validation(back_end, folds, features, unit):
    X, y, steps = batch_of_factors(16, features, unit)
    together = tlr.ridge_cv(X, y, [0.0, 1.0], weights=steps * FACTORS[:, None], folds=folds).cv_mse
    for i, factor in enumerate(FACTORS.tolist()):
        # The ridge of 1 is all that counts beside faint weights, and nothing beside huge ones.
        ridges = torch.tensor([0.0, 1.0, 64.0, min(1 / factor, 1e100)], dtype=F64)
        wanted = tlr.ridge_cv(X[i], y[i], ridges, weights=steps[i], folds=folds).cv_mse
        found = tlr.ridge_cv(X[i], y[i], ridges[:3] * factor, weights=steps[i] * factor, folds=folds).cv_mse
        assert_close(torch.cat([found, together[:, i]]) / wanted[[0, 1, 2, 0, 3]], torch.ones(5), 1e-7)


@pytest.mark.parametrize("ridge", [0.0, 2.0])
@pytest.mark.parametrize("features", [3, 30])
@pytest.mark.parametrize("unit", [1.0, 1e6])
def test_derivatives(back_end, ridge, features, unit):
    X, y, steps = batch_of_factors(16, features, unit)

    def derivatives(factors):
        def coef(X, y, weights, ridge):
            return tlr.fit(X, y, weights=weights, ridge=ridge).coef

        inputs = X, y, steps * factors[:, None], ridge * factors
        leaves = [t.clone().requires_grad_() for t in inputs]
        dX, dy, dw, dridge = torch.autograd.grad(coef(*leaves).sum(), leaves)
        tangent = torch.func.jvp(lambda X: coef(X, *inputs[1:]), (X,), (X.flip(1),))[1]
        # The derivatives in subnormal weights are too large for float64.
        in_weights = [(dw * factors[:, None])[1:3], (dridge * factors)[1:3, None]]
        return dX, dy, tangent, *(in_weights if features == 3 else [])

    for found, wanted in zip(derivatives(FACTORS), derivatives(torch.ones_like(FACTORS)), strict=True):
        assert_alike(found, wanted)


@pytest.mark.parametrize("levels", [(1.0, LEAST), (2.0**990, 2.0**-300)])
def test_gradients_beside_one_heavy_row(back_end, levels):
    X, y, weights = problem_with(levels, slice(1), 30)
    moderate = (weights / levels[1]).clamp(max=1e40)
    leaves = X.requires_grad_(), y.requires_grad_()
    found, wanted = (torch.autograd.grad(tlr.fit(X, y, weights=w).coef.sum(), leaves) for w in (weights, moderate))
    assert_close(found[0][1:], wanted[0][1:])
    assert_close(found[1][1:], wanted[1][1:])


@pytest.mark.parametrize("dtype", [F32, F64])
def test_a_fold_that_holds_out_all_but_faint_rows(back_end, dtype):
    X, y, weights = problem_with((1.0, LEAST), slice(12), 60, dtype)
    moderate = torch.cat([weights[:12], weights[12:] / 2.0**-900])
    found, wanted = (tlr.ridge_cv(X, y, [0.0, 1.0], weights=w, folds=5).cv_mse for w in (weights, moderate))
    assert_close(found, wanted, 1e-6)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("share", [0.8, 0.99])
@pytest.mark.parametrize("length", [100, 3000])
def test_a_stream_whose_pieces_are_mostly_heavy(dtype, share, length):
    """The means of the weights look even, and only the light rows tell the last two columns apart."""
    X, is_heavy = torch.randint(-9, 10, (3 * length, 3)).to(dtype), torch.arange(3 * length) % 100 < 100 * share
    X[is_heavy, 2] = X[is_heavy, 1]
    y, weights = X @ torch.tensor([1, 2, 5], dtype=dtype), torch.where(is_heavy, 1e14, 1.0)
    accumulator = tlr.Accumulator()
    for piece in zip(X.split(length), y.split(length), weights.split(length), strict=True):
        accumulator.update(*piece)
    for model in accumulator.fit(), merged_and_saved(X, y, weights, length):
        assert model.rank == 3
        assert_close(model.coef, [1, 2, 5], 1e-6)
