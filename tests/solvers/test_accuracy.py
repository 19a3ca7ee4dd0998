"""Promises 1 and 2, against rational arithmetic."""

import pytest
import torch

from tests.reference import F32, F64, array, assert_close, assert_promised, conditioned, exact, randn


@pytest.mark.parametrize(
    "dtype, kappa", [(F32, 1), (F32, 3e2), (F32, 1e5), *((F64, 10.0**p) for p in (0, 1, 3, 5, 6, 9, 12))]
)
def test_every_condition_number(fit, solver, dtype, kappa):
    problems = [conditioned(41, 5, kappa, dtype, noise) for noise in (0, 0, 1e-6, 0.1, 10)]
    model = fit(*map(torch.stack, zip(*problems, strict=True)), solver=solver)
    assert model.coef.dtype == dtype
    for i, (X, y) in enumerate(problems):
        assert_promised(model[i], X, y)


@pytest.mark.parametrize("kappa", [3, 7, 15, 40])
def test_the_worst_of_many_near_the_point_of_refinement(fit, kappa):
    X, y = map(torch.stack, zip(*(conditioned(150, 3, kappa, noise=0) for _ in range(48)), strict=True))
    model = fit(X.repeat(8, 1, 1), y.repeat(8, 1))  # too many for refinement to be free
    for i in range(48):
        assert_promised(model[i], X[i], y[i])


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("rows, features", [(30, 4), (5, 4), (4, 4), (6, 14), (7, 34)])
def test_weights_and_ridges(fit, solver, dtype, intercept, rows, features):
    X, y = randn(3, rows, features, dtype=dtype) + 3, randn(3, rows, dtype=dtype)
    weights, ridge = torch.rand(3, rows, dtype=dtype) + 0.1, torch.tensor([0, 0.25, 50])
    weights[:, 1] = 0
    if features > 30:  # few digits, or the exact answer takes long
        X, weights = X.round(), (4 * weights).round()
    model = fit(X, y, weights=weights, ridge=ridge, intercept=intercept, solver=solver)
    assert model.n_rows.tolist() == (weights != 0).sum(1).tolist()
    for i in range(3):
        assert_promised(model[i], X[i], y[i], weights=weights[i], ridge=ridge[i], intercept=intercept)


def test_weights_act_like_repeated_rows(fit, solver):
    X, y, counts = randn(12, 3), randn(12), torch.randint(0, 4, (12,))
    weighted = fit(X, y, weights=counts, ridge=0.5, solver=solver)
    repeated = fit(X.repeat_interleave(counts, 0), y.repeat_interleave(counts), ridge=0.5, solver=solver)
    assert_close(weighted.coef, repeated.coef, 1e-13)
    assert_close(weighted.intercept, repeated.intercept, 1e-13)


@pytest.mark.parametrize("dtype, far", [(F32, 1e5), (F64, 1e12)])
def test_data_far_from_zero(fit, solver, dtype, far):
    X = (far + randn(60, 3)).to(dtype)
    y = (3 * far + (X.double() - far) @ randn(3) + 0.1 * randn(60)).to(dtype)
    model, truth = fit(X, y, solver=solver), exact(X, y)
    assert_promised(model, X, y)
    residuals, tol = truth.residuals(X, y), 1e-6 if dtype == F32 else 1e-13
    assert_close(model.residuals(X, y), residuals, 3 * tol)
    assert_close(model.mse(X, y), (residuals**2).mean(), tol)
    assert_close(model.r2(X, y), 1 - (residuals**2).mean() / (array(y) - 3 * far).var(), tol)
    assert_close(model.predict(X) / far, (array(y) - residuals) / far, torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("size", [1e4, 1e9])
@pytest.mark.parametrize("weight", [1, 1e-20])
def test_an_outlier_in_the_first_row(fit, solver, dtype, size, weight):
    X, y, weights = randn(40, 3, dtype=dtype), randn(40, dtype=dtype), torch.ones(40, dtype=dtype)
    X[0, 0], y[0], weights[0] = size, -size, weight
    assert_promised(fit(X, y, weights=weights, solver=solver), X, y, weights=weights)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("row", [0, 17])
def test_one_dominant_weight(fit, solver, dtype, row):
    X, y, weights = randn(30, 3, dtype=dtype) + 2, randn(30, dtype=dtype), torch.ones(30, dtype=dtype)
    weights[row] = 1e18
    assert_promised(fit(X, y, weights=weights, solver=solver), X, y, weights=weights)


@pytest.mark.parametrize("x_unit", [1e-200, 1e-155, 1, 1e155, 1e200])
@pytest.mark.parametrize("y_unit", [1e-100, 1, 1e100])
def test_squares_that_leave_the_range_of_float64(fit, solver, x_unit, y_unit):
    X, y = randn(20, 2) + 1, randn(20)
    model, plain = fit(X * x_unit, y * y_unit, solver=solver), exact(X, y)
    assert_close(model.coef * x_unit / y_unit, plain.coef, 1e-13)
    assert_close(model.intercept / y_unit, plain.intercept, 1e-13)


@pytest.mark.parametrize("unit", [1e-300, 1e-170, 1e170, 1e300])
def test_extreme_targets_and_weights(fit, solver, unit):
    X, y, weights = randn(20, 2), randn(20), torch.rand(20, dtype=F64)
    assert_close(fit(X, y * unit, solver=solver).coef / unit, exact(X, y).coef, 1e-13)
    assert_close(fit(X, y, weights=weights * unit, solver=solver).coef, exact(X, y, weights).coef, 1e-13)


@pytest.mark.parametrize("ridge", [1e-30, 1e30])
@pytest.mark.parametrize("rows, features", [(20, 3), (5, 34)])
def test_extreme_ridges(fit, solver, ridge, rows, features):
    X, y = (3 * randn(rows, features)).round(), randn(rows).round()
    scale = max(ridge, 1)
    assert_close(fit(X, y, ridge=ridge, solver=solver).coef * scale, exact(X, y, ridge=ridge).coef * scale, 1e-12)


def test_a_kahan_matrix_has_no_small_pivot_but_is_not_trusted(fit):
    size, sine = 18, 0.8
    R = (torch.eye(size, dtype=F64) - 0.6 * torch.ones(size, size, dtype=F64).triu(1)) * sine ** torch.arange(size)[
        :, None
    ]
    X = (torch.linalg.qr(randn(24, size)).Q @ R * 2**20).round()
    y = X @ randn(size).round()
    assert_promised(fit(X, y, intercept=False), X, y, intercept=False)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_sorted_and_repetitive_tall_data(fit, solver, dtype):
    """Equal terms round the same way every time, which is the worst case for a long sum."""
    i = torch.arange(40_000)
    X = torch.stack([(i < 500) * 0.1, (i % 3 == 0) * 0.7, (i % 3 == 1) * 0.3 + (i % 50 == 0) * 0.1], 1).to(dtype)
    y = (X.double() @ randn(3) + 0.3).to(dtype)
    distinct, counts = torch.cat([X, y[:, None]], 1).unique(dim=0, return_counts=True)
    assert_promised(fit(X, y, solver=solver), distinct[:, :3], distinct[:, 3], weights=counts)


@pytest.mark.parametrize("unit", [1, 1e3, 1e7])
@pytest.mark.parametrize("dtype", [F32, F64])
def test_a_wide_problem_with_one_large_column(fit, solver, dtype, unit):
    X, y = (8 * randn(6, 36)).round().to(dtype), randn(6, dtype=dtype)
    X[:, 4] *= unit
    assert_promised(fit(X, y, solver=solver), X, y)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("value", [0.0, 0.1])
def test_a_constant_target_needs_no_second_rung(fit, dtype, value):
    model = fit(randn(30, 3, dtype=dtype), torch.full((30,), value, dtype=dtype), solver="cholesky")
    assert model.rank == 3 and not model.coef.any()
    assert model.intercept == torch.tensor(value, dtype=dtype)
