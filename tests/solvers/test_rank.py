"""Promises 3, 4 and 5: the rank, the answer of least norm, and isolation."""

import pytest
import torch

from tests.reference import F32, F64, NAN, assert_close, assert_promised, exact, randn
from torchlinreg.kernels import routing
from torchlinreg.solvers.closed_form import orthogonal


def low_rank(rows, features, rank, dtype=F64):
    """Small integers, so that the rank is exact in every dtype."""
    return (torch.randint(-9, 10, (rows, rank)) @ torch.randint(-3, 4, (rank, features))).to(dtype)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("rows, features", [(25, 6), (5, 9), (6, 35)])
def test_every_rank_in_one_batch(fit, solver, dtype, intercept, rows, features):
    X = torch.stack([low_rank(rows, features, rank, dtype) for rank in range(7)])
    y = randn(7, rows, dtype=dtype)
    model = fit(X, y, intercept=intercept, solver=solver)
    for i in range(7):
        assert_promised(model[i], X[i], y[i], intercept=intercept)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("spread", [4, 30])
def test_the_norm_is_least_in_the_callers_units(fit, solver, dtype, spread):
    a, b, c, d = (10 * randn(4, 30)).round()
    X = torch.stack([a, b, a + b, 2 * a, c, d, c - d], 1).repeat(6, 1, 1)
    X = (X * 2.0 ** torch.randint(-spread, spread + 1, (6, 1, 7))).to(dtype)
    y = randn(6, 30, dtype=dtype)
    model = fit(X, y, solver=solver)
    for i in range(6):
        assert_promised(model[i], X[i], y[i])


@pytest.mark.parametrize("size", [1e2, 1e8])
@pytest.mark.parametrize("dtype", [F32, F64])
def test_a_rounded_total_leaves_a_small_column_alone(fit, solver, dtype, size):
    a, b = size * torch.rand(2, 200, dtype=dtype)
    flag = (torch.rand(200) > 0.5).to(dtype)
    X, y = torch.stack([flag, a, b, a + b], 1), (a - b) / size + flag + randn(200, dtype=dtype)
    model, (on_flag, on_a, on_b) = fit(X, y, solver=solver), exact(X[:, :3], y).coef
    shared = (on_a + on_b) / 3
    assert model.rank == 3
    assert_close(
        model.coef * torch.tensor([1, size, size, size]),
        [on_flag, *(size * v for v in (on_a - shared, on_b - shared, shared))],
        1e-6,
    )


@pytest.mark.parametrize("rows", [8, 3000, 70_000])
@pytest.mark.parametrize("dtype", [F32, F64])
def test_the_rank_does_not_depend_on_the_rows_or_the_units(fit, solver, dtype, rows):
    x, noise, other = randn(3, rows)
    eps = torch.finfo(dtype).eps
    for units in 1, torch.tensor([1e-9, 1e7, 1e3], dtype=F64):
        for gap, rank in (0, 2), (1e4 * eps, 3):
            X = (torch.stack([x, 0.3 * x + gap * noise, other], 1) * units).to(dtype)
            assert fit(X, randn(rows, dtype=dtype), solver=solver).rank == rank


@pytest.mark.parametrize("rows", [30, 50_001])
@pytest.mark.parametrize("dtype", [F32, F64])
def test_dummies_beside_an_intercept(fit, solver, dtype, rows):
    group = torch.arange(rows) * 3 // rows
    model = fit(torch.eye(3, dtype=dtype)[group], (2.0 * group).to(dtype), solver=solver)
    assert model.rank == 2
    assert_close(model.coef, [-2, 0, 2], 1e-6 if dtype == F32 else 1e-13)


def test_the_rank_follows_the_dtype_of_X_alone(fit, solver):
    x = randn(100, dtype=F32)
    X, y = torch.stack([x, x / 3], 1), randn(100)
    assert fit(X, y, solver=solver).rank == 1
    assert fit(X.double(), y, solver=solver).rank == 2
    assert fit(X.double(), y, rcond=1e-6, solver=solver).rank == 1
    assert fit(X, y, rcond=0, solver=solver).rank == 2


def test_a_column_that_varies_only_by_rounding_is_constant(fit, solver):
    X, y = randn(50, 2, dtype=F32), randn(50, dtype=F32)
    X[:, 0] = torch.where(X[:, 0] > 0, 1000, torch.tensor(1000.0).nextafter(torch.tensor(0.0)))
    model = fit(X, y, solver=solver)
    assert model.rank == 1
    assert_close(model.coef, [0, *exact(X[:, 1:], y).coef], 1e-6)


def test_many_unrelated_columns_do_not_cost_a_rank(fit, solver):
    X = torch.cat([1.7e9 + 3600 * torch.rand(400, 1, dtype=F64), randn(400, 40)], 1).float()
    assert fit(X, randn(400, dtype=F32), solver=solver).rank == 41


@pytest.mark.parametrize("degree", [10, 14, 18])
def test_the_least_norm_never_spoils_the_fit(fit, solver, degree):
    x = torch.linspace(0, 60, 300, dtype=F64)[:, None]
    X, y = (x ** torch.arange(1, degree + 1)).float(), (x[:, 0] / 10).cos().float()
    model = fit(X, y, solver=solver)
    assert model.rank < degree or degree == 10
    assert model.r2(X, y) > 0.9999


def test_all_solvers_agree_on_rounded_low_rank_products(fit):
    X, y = randn(200, 40, 4, dtype=F32) @ randn(200, 4, 9, dtype=F32), randn(200, 40, dtype=F32)
    auto, *others = (fit(X, y, solver=solver) for solver in ("auto", "lstsq", "pinv"))
    assert (auto.rank == 4).all()
    for other in others:
        assert torch.equal(other.rank, auto.rank)
        assert_close(other.coef, auto.coef, 1e-6)


def test_masks_that_leave_few_rows(fit, solver):
    X, y, mask = randn(5, 20, 3), randn(5, 20), torch.arange(20) >= 20 - torch.arange(5)[:, None]
    model = fit(X, y, weights=mask, solver=solver)
    assert model.rank.tolist() == [0, 0, 1, 2, 3] and model.n_rows.tolist() == [0, 1, 2, 3, 4]
    assert model.coef[0].isnan().all() and model.intercept[0].isnan()
    for i in range(1, 5):
        assert_promised(model[i], X[i], y[i], weights=mask[i])


def test_weights_that_decay_to_nothing(fit, solver):
    X, y, weights = low_rank(300, 3, 2), randn(300), torch.rand(300, dtype=F64)
    weights[128:] *= 1e-315
    want = fit(X[:128], y[:128], weights=weights[:128], solver=solver)
    assert_close(fit(X, y, weights=weights, solver=solver).coef, want.coef)


def test_cholesky_alone_gives_up_by_name(fit):
    X, y = randn(3, 20, 3), randn(3, 20)
    X[1, :, 2] = X[1, :, 0]
    model = fit(X, y, solver="cholesky")
    assert model.rank.tolist() == [3, -1, 3]
    assert model.coef[1].isnan().all() and model.intercept[1].isnan()
    assert_promised(model[2], X[2], y[2])


@pytest.mark.parametrize("rows, features", [(20, 3), (5, 40)])
def test_no_problem_touches_another(fit, solver, rows, features):
    X, y = randn(19, rows, features), randn(19, rows)
    before = fit(X, y, solver=solver)
    X[2], X[5, 3, 1], X[8, :, 1], X[11], y[14, 0] = 0, NAN, X[8, :, 0], 1e200 * X[11], torch.inf
    after, healthy = fit(X, y, nan_policy="propagate", solver=solver), torch.arange(19) % 3 != 2
    assert_close(after.coef[healthy], before.coef[healthy], 1e-13)
    assert after.intercept.isnan().nonzero().flatten().tolist() == [5, 14]


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("options", [{}, dict(intercept=False), dict(ridge=2.0**-20)], ids=str)
@pytest.mark.parametrize("kind", ["repeated", "few factors", "other units", "nearly repeated"])
def test_dependent_rows_of_a_wide_problem_are_filled_in(fit, monkeypatch, dtype, options, kind):
    monkeypatch.setattr(routing, "MIN_DEFLATED", 0)
    careful, solve = [], orthogonal.solve
    monkeypatch.setattr(orthogonal, "solve", lambda problem, *a: careful.append(problem.count) or solve(problem, *a))
    X, y = torch.randint(-9, 10, (3, 8, 33)).double() + 3, torch.randint(-9, 10, (3, 8)).to(dtype)
    X[1:, 1], X[2, 5] = X[1:, 0], NAN
    if kind == "few factors":
        X[2] = X[0, :, :3] @ X[0, :3]
    X[2, 1, 0] += 2.0 ** (-10 if dtype == F32 else -25) * (kind == "nearly repeated")
    X = (X * 2.0 ** (torch.arange(33) % 3 * (kind == "other units"))).to(dtype)
    weights = torch.tensor([1, 2, 1, 0.5, 1, 0, 3, 1])
    model = fit(X, y, weights=weights, **options)
    assert sum(careful) <= (kind == "nearly repeated")
    for i in 1, 2:
        assert_promised(model[i], X[i], y[i], weights=weights, **options)


@pytest.mark.parametrize("ridge", [0.0, 1e-9])
@pytest.mark.parametrize("features", [14, 40])
def test_a_column_that_lies_near_others_by_chance_counts_as_it_is(fit, solver, features, ridge):
    """With three digits of spread, some of many columns are within rounding of a few others."""
    X, y = (randn(30, 6, features) + 1e4).float(), randn(30, 6, dtype=F32)
    model, want = fit(X, y, ridge=ridge, solver=solver), fit(X.double(), y, ridge=ridge)
    assert torch.equal(model.rank, want.rank)
    assert ((model.coef - want.coef).norm(dim=1) / want.coef.norm(dim=1)).max() < 1e-6
