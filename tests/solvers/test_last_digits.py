"""The default solver gives float64 all the digits that the data holds, whatever the residual."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchlinreg as tlr
from tests.reference import F64, NAN, array, assert_promised, conditioned, constructed, exact, randn
from tests.solvers.test_properties import seeded
from torchlinreg.kernels import routing
from torchlinreg.solvers.closed_form import refinement


@pytest.mark.parametrize("kappa", [30, 300, 1e4, 1e7, 3e9])
@pytest.mark.parametrize("noise", [0, 1e3])
def test_every_condition_number_in_one_batch(fit, kappa, noise):
    X, y = map(torch.stack, zip(*(conditioned(37, 4, k, noise=noise) for k in (kappa, 2, kappa)), strict=True))
    X[2] += 3
    model = fit(X, y)
    for i in range(3):
        assert_promised(model[i], X[i], y[i], last_digits=True)


@seeded
@given(st.integers(0, 2**32), st.floats(1, 10), st.integers(-8, 4), st.integers(2, 11), st.data())
def test_any_design(seed, exponent, noise, features, data):
    """The residual is orthogonal to X, so that the slopes stay small beside it."""
    torch.manual_seed(seed)
    rows, count = features + data.draw(st.integers(2, 150)), data.draw(st.sampled_from([1, 16]))
    intercept, weighted, ridged = (data.draw(st.booleans()) for _ in range(3))
    X, y = conditioned(rows, features, 10**exponent, noise=0)
    weights = randn(rows).mul(2).exp() if weighted else None
    X = (X + 10.0 ** data.draw(st.integers(-2, 2)) * intercept) * randn(features).mul(5).exp()
    options, error = dict(weights=weights, intercept=intercept), randn(rows)
    y = y + 10.0**noise * tlr.fit(X, error, **options).residuals(X, error)
    options["ridge"] = ridged * 10 ** (-2 * exponent)
    model = tlr.fit(X.repeat(count, 1, 1), y.repeat(count, 1), **options)
    assert_promised(model[-1], X, y, last_digits=True, **options)


@pytest.mark.parametrize("multiple", [2**9, 2**23])
@pytest.mark.parametrize("batch, rows, features, targets", [((), 70_001, 3, 1), ((), 901, 70, 31), ((17,), 301, 9, 2)])
def test_large_problems_with_a_known_answer(fit, launched, monkeypatch, batch, rows, features, targets, multiple):
    monkeypatch.setattr(routing, "SHARING_COST", 1000)
    X, y, coef, intercept = constructed(batch, rows, features, targets)
    X[..., 1] += multiple * X[..., 0]
    coef[..., 0, :] -= multiple * coef[..., 1, :]
    X, y = (torch.cat([t, torch.full_like(t[..., :2, :], NAN)], -2) for t in (X / 4, y))
    model, scales = fit(X, y, weights=(torch.arange(rows + 2) < rows) * 0.3), X[..., :-2, :, None].std(-3)
    assert ((model.coef - 4 * coef) * scales).norm(dim=-2).div((4 * coef * scales).norm(dim=-2)).max() < 1e-13
    assert (model.intercept - intercept).abs().max() < 1e-13 * multiple * 1e4


@pytest.mark.parametrize("batch, stage", [((), "add_compensated"), ((16,), "sum_compensated")])
def test_the_first_rung_compensates_by_itself(launched, batch, stage):
    X, y = conditioned(60, 3, 1e4, noise=10)
    model = tlr.fit(X.repeat(*batch, 1, 1), y.repeat(*batch, 1))
    assert stage in launched and "answer_triangle" not in launched
    assert_promised(model[0] if batch else model, X, y, last_digits=True)


@pytest.mark.parametrize("noise", [0, 1e5])
def test_a_small_fit_has_all_digits_in_every_parameter(noise):
    """A polynomial whose intercept is a millionth of its mean."""
    X = torch.arange(21, dtype=F64)[:, None] ** torch.arange(1, 6)
    y = 1 + X.sum(1) + (noise * randn(21)).round()
    model, truth = tlr.fit(X, y), exact(X, y)
    np.testing.assert_allclose(np.r_[array(model.coef), model.intercept], np.r_[truth.coef, truth.intercept], 1e-15)


def test_very_many_targets_with_gaps_groups_and_gradients(monkeypatch):
    monkeypatch.setattr(routing, "MIN_PROJECTED", 0)
    X, y = conditioned(30, 3, 1e8)
    Y = y[:, None] + randn(30, 300)
    assert_promised(tlr.fit(X[None], Y.T)[299], X, Y[:, 299], last_digits=True)
    Y[3, 1] = NAN
    model = tlr.fit(X[None], Y.T[:3], nan_policy="omit")[1]
    assert_promised(model, X, Y[:, 1], weights=Y[:, 1].isfinite(), last_digits=True)
    assert_promised(tlr.fit_groups(X, y, torch.arange(30) // 20)[0], X[:20], y[:20], last_digits=True)
    assert_promised(tlr.summarize(X, y).model, X, y, last_digits=True)
    assert_promised(torch.func.vmap(tlr.fit)(X[None], y[None])[0], X, y, last_digits=True)


def test_only_what_needs_it_is_refined(monkeypatch):
    monkeypatch.delattr(refinement, "_refined")
    X, y = conditioned(30, 3, 1e7)
    assert tlr.fit(X, y, solver="lstsq").rank == 3 and tlr.fit(X[:, [0, 0, 1]], y).rank == 2


@pytest.mark.parametrize("scale", [1e-155, 1e152])
def test_data_whose_products_leave_the_range_keeps_the_answer_of_qr(scale):
    X, y = conditioned(30, 3, 1e7)
    assert_promised(tlr.fit(X * scale, y * scale), X * scale, y * scale)


@pytest.mark.parametrize("weight", [None, 0.3, 1e-200])
def test_a_large_problem_is_factored_once(launched, monkeypatch, weight):
    monkeypatch.setattr(routing, "MIN_KEPT_PRODUCTS", 0)
    if weight != 1e-200:  # such weights are scaled, and need another factor
        monkeypatch.delattr(refinement.triangles, "of_rows")
    X, y = map(torch.stack, zip(*(conditioned(37, 4, 1e8, noise=1) for _ in range(3)), strict=True))
    X[0, :, 0], weights = X[0, :, 1], weight and torch.rand(37, dtype=F64) * weight
    model = tlr.fit(X, y, weights=weights)
    assert "answer_triangle" not in launched and model.rank.tolist() == [3, 4, 4]
    for i in 1, 2:
        assert_promised(model[i], X[i], y[i], weights=weights, last_digits=True)


@pytest.mark.parametrize("rows, targets, weighted", [(1001, 9, False), (40_001, 11, True), (501, 301, True)])
def test_many_targets_are_refined_by_matrix_products(launched, monkeypatch, rows, targets, weighted):
    """The first half of the rows has the opposite residuals of the second, so each half's products are large."""
    monkeypatch.setattr(routing, "SHARING_COST", 1000)
    half, coef = (conditioned(rows, 11, 100)[0] * 2**20).round() + 2**22, torch.randint(-5, 6, (11, targets)).double()
    noise, weights = half[:, :1] - 2**22 + randn(rows, targets).round(), torch.rand(rows, dtype=F64).repeat(2)
    X, scales = half.repeat(2, 1), half.std(0)[:, None]
    model = tlr.fit(X, X @ coef + 1000 * torch.cat([noise, -noise]), weights=weights if weighted else None)
    assert "add_split" in launched
    assert ((model.coef - coef) * scales).norm(dim=0).max() < 1e-13 * 1000 * noise.std()
