"""A fit under a lasso and bounds meets the conditions for a minimum, on any data and each back end."""

import numpy as np
import pytest
import torch
from scipy.optimize import nnls

import torchlinreg as tlr
from tests.other_shapes import assert_same_fit, on_each_back_end  # noqa: F401
from tests.reference import F32, F64, INF, NAN, array, assert_close, conditioned, exact, randn
from torchlinreg import kernels
from torchlinreg.solvers import triangles
from torchlinreg.solvers.penalised import reduction, working_set

NON_NEGATIVE = dict(intercept=False, bounds=(0, None))


def assert_minimum(
    model, X, y, weights=None, ridge=0.0, lasso=0.0, penalty_weights=1.0, bounds=(None, None), intercept=True, tol=1e-9
):
    """No allowed move of one coefficient lowers the objective of any problem. Each has one target."""
    X, y, coef, level = map(array, (X, y, model.coef, model.intercept))
    w = np.ones(y.shape) if weights is None else array(weights)
    lower, upper = (side if bound is None else array(bound) for bound, side in zip(bounds, (-INF, INF), strict=True))
    assert (lower <= coef).all() and (coef <= upper).all()
    ridge, kink = (array(strength)[..., None] * array(penalty_weights) for strength in (ridge, lasso))
    residuals, total = (X @ coef[..., None])[..., 0] + level[..., None] - y, w.sum(-1, keepdims=True)
    columns = X - intercept * (w[..., None, :] @ X) / total[..., None]
    slope = ((w * residuals)[..., None, :] @ columns)[..., 0, :] + ridge * coef
    down = np.where(coef > lower, slope + np.where(coef > 0, kink, -kink), 0)
    up = np.where(coef < upper, -slope - np.where(coef < 0, -kink, kink), 0)
    norms = np.sqrt((w[..., None, :] @ X**2)[..., 0, :] + ridge)
    size = np.sqrt((w * y**2).sum(-1, keepdims=True)) + (norms * abs(coef.clip(-1e3, 1e3))).sum(-1, keepdims=True)
    assert (np.maximum(down, up) <= tol * norms * size).all()
    assert not intercept or (abs((w * residuals).sum(-1, keepdims=True)) <= tol * np.sqrt(total) * size).all()


def random_problems(seed):
    """Small integers, so that columns are exactly collinear and gains exactly tied, under a mix of all options."""
    random = np.random.default_rng(seed)

    def one_of(*choices):
        return choices[random.integers(len(choices))]

    def integers(most, *shape):
        return torch.tensor(random.integers(-most, most + 1, shape), dtype=F64)

    rows, features = one_of((1, 3), (2, 1), (5, 2), (9, 9), (30, 7), (6, 17), (40, 19), (5, 131))
    batch, most = one_of(1, 3, 9), one_of(1, 1, 40)
    designs = one_of(1, batch)
    X = integers(most, designs, rows, features) + one_of(0, 0, most, 100)
    for column in random.integers(features, size=one_of(0, 1, 3)):
        X[..., column] = X[..., random.integers(features, size=2)] @ integers(1, 2)
    y = (X @ integers(1, batch, features, 1))[..., 0] * one_of(0, 1) + integers(most, batch, rows) * one_of(0, 1, 1)
    lower = integers(2, one_of(1, batch), features) / 2
    upper = (lower + integers(2, *lower.shape).abs()).where(integers(1, *lower.shape) != 0, INF)
    options = dict(
        intercept=one_of(True, False),
        weights=one_of(None, integers(2, designs, rows).abs().index_fill(1, torch.tensor(0), 1.0)),
        ridge=one_of(0.0, 0.0, 1e-6, integers(1, batch).abs()),
        lasso=one_of(0.0, 1e-6, 1.0, most * integers(3, batch).abs()),
        penalty_weights=one_of(1.0, integers(2, one_of(1, batch), features).abs()),
        bounds=one_of((None, None), (0, None), (-1, 1), (None, -0.5), (lower, upper)),
    )
    return X, y, options


def test_any_mix_of_options_with_ties_and_collinear_columns(on):
    for seed in range(120):
        X, y, options = random_problems(seed)
        assert_minimum(on(tlr.fit)(X, y, **options), X, y, **options)


@pytest.mark.parametrize("templates", ["bumps", "decays"])
def test_templates_that_are_numerically_singular(on, templates):
    t, places = torch.linspace(0, 1, 60, dtype=F64)[:, None], torch.linspace(0, 1, 35, dtype=F64)
    X = (-((t - places) ** 2) * 20).exp() if templates == "bumps" else (-t * 100**places).exp()
    y = (randn(12, 35) - 1).clamp(min=0) @ X.T + randn(12, 60) * torch.tensor([0, 1e-6, 0.1]).repeat(4)[:, None]
    coef = on(tlr.fit)(X[None], y, **NON_NEGATIVE).coef
    least = torch.tensor([nnls(array(X), target, maxiter=10**4)[1] ** 2 for target in array(y)], dtype=F64)
    assert (coef >= 0).all() and ((coef @ X.T - y).square().sum(1) <= least + 1e-12 * y.square().sum(1)).all()


@pytest.mark.parametrize("options", [dict(lasso=0.01), dict(lasso=2.0, ridge=0.3, bounds=(-0.1, 0.2)), NON_NEGATIVE])
def test_far_more_features_than_rows(on, options):
    X, y = randn(3, 12, 300) + 0.5, randn(3, 12)
    assert_minimum(on(tlr.fit)(X, y, **options), X, y, **options)


@pytest.mark.parametrize("unit", [1e-170, 1e170])
def test_a_working_set_in_units_whose_products_are_out_of_range(on, unit):
    X, y, options = randn(8, 200), randn(8), dict(intercept=False, bounds=(0, 0.01))
    assert_minimum(on(tlr.fit)(X * unit, y * unit, **options), X, y, **options)


@pytest.fixture
def widths(monkeypatch):
    """How many columns the CPU's active set has been given in each call."""
    found, backend = [], kernels.load("cpu")
    solve = backend.active_set
    monkeypatch.setattr(backend, "active_set", lambda fits: found.append(fits.design.shape[2]) or solve(fits))
    return found


@pytest.mark.parametrize("rows", [300, 700])
def test_a_large_sparse_fit_solves_only_for_some_columns(widths, rows):
    X = randn(2, rows, 600) + randn(2, rows, 1)
    y = X[..., :30] @ randn(30) + randn(2, rows)
    assert_minimum(tlr.fit(X, y, lasso=0.1 * rows), X, y, lasso=0.1 * rows)
    assert 1 < len(widths) < 6 and max(widths) < 400
    X[0, 5, 599] = NAN
    assert tlr.fit(X, y, lasso=0.1 * rows, nan_policy="propagate").intercept.isnan().tolist() == [True, False]


def test_columns_at_their_bounds_leave_the_working_set(widths):
    X, y = randn(20, 3000), randn(20)
    assert_minimum(tlr.fit(X, y, bounds=(-1e-3, 1e-3)), X, y, bounds=(-1e-3, 1e-3))
    assert 0 < max(widths) < 500


def test_any_mix_of_options_through_small_working_sets(monkeypatch):
    monkeypatch.setattr(working_set, "MANY_FEATURES", 2)
    monkeypatch.setattr(working_set, "MIN_WORKING_SET", 2)
    for seed in range(120):
        X, y, options = random_problems(seed)
        assert_minimum(tlr.fit(X, y, **options), X, y, **options)


@pytest.mark.parametrize("dtype, tol", [(F32, 1e-6), (F64, 1e-9)])
@pytest.mark.parametrize("kappa", [10, 1e3])
@pytest.mark.parametrize("min_products", [0, INF], ids=["moments", "QR"])
def test_the_free_coefficients_have_their_promised_digits(on, monkeypatch, min_products, kappa, dtype, tol):
    monkeypatch.setattr(reduction, "MIN_PRODUCTS", min_products)
    X, y = conditioned(70, 6, kappa, dtype)
    upper = torch.full((6,), INF).index_fill(0, torch.tensor(0), 0.0)
    y = y * np.sign(exact(X, y)[0][0])  # so that the first coefficient presses against its bound
    want = torch.tensor([0, *map(float, exact(X[:, 1:], y)[0])], dtype=F64)
    model = on(tlr.fit)(X.repeat(9, 1, 1), y.repeat(9, 1), bounds=(None, upper))
    assert (model.coef - want).norm(dim=1).max() <= tol * want.norm() and not model.coef[:, 0].any()
    assert model.coef.dtype == dtype and (model.rank == 5).all()


@pytest.mark.parametrize("min_products", [0, INF], ids=["moments", "QR"])
def test_units_and_extreme_weights_change_nothing(on, monkeypatch, min_products):
    monkeypatch.setattr(reduction, "MIN_PRODUCTS", min_products)
    X, y, w = randn(9, 20, 5) + randn(9, 20, 1), randn(9, 20), 2.0 ** torch.randint(3, (9, 20)).double()
    want = tlr.fit(X, y, weights=w, lasso=4.0, ridge=2.0, bounds=(-0.125, None))
    for scale in 2.0**-1060, 2.0**-500, 2.0**1000:
        assert_same_fit(
            on(tlr.fit)(X, y, weights=w * scale, lasso=4 * scale, ridge=2 * scale, bounds=(-0.125, None)), want
        )
    want = tlr.fit(X, y, lasso=2.0, bounds=(-0.125, None))
    assert (want.coef == 0).any() and (want.coef == -0.125).any() and (want.coef > 0).any()
    units = 10 ** torch.tensor([-100, -9, 0, 15, 100], dtype=F64)
    for unit in 1e-100, 1e100:
        options = dict(lasso=2 * unit, penalty_weights=units, bounds=(-0.125 * unit / units, None))
        assert_close(on(tlr.fit)(X * units, y * unit, **options).coef * units / unit, want.coef)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_light_rows_decide_what_heavy_rows_leave_open(on, dtype):
    X, y, weights = randn(20, 4, dtype=dtype) + 3, randn(20, dtype=dtype), torch.ones(20, dtype=dtype)
    weights[:2] = 1e14
    want = list(map(float, exact(X, y, weights)[0]))
    assert_close(on(tlr.fit)(X, y, weights=weights, bounds=(-100, 100)).coef, want, 1e-6)


@pytest.mark.parametrize("batch", [1, 16])
def test_faint_first_rows_whose_targets_are_far_from_the_rest(on, monkeypatch, batch):
    monkeypatch.setattr(reduction, "MIN_PRODUCTS", 0)
    X, y, weights = randn(batch, 200, 3), randn(batch, 200), torch.ones(200, dtype=F64)
    y[:, :100], weights[:100] = y[:, :100] + 1e12, 1e-28
    want = list(map(float, exact(X[0], y[0], weights)[0]))
    assert_close(on(tlr.fit)(X, y, weights=weights, bounds=(-9, 9)).coef[0], want)


def test_the_lanes_factor_a_large_batch_and_leave_only_hard_problems_to_qr(launched, monkeypatch):
    counts, shortest = [], triangles.shortest
    monkeypatch.setattr(triangles, "shortest", lambda problem: counts.append(problem.count) or shortest(problem))
    X, y, weights = randn(3001, 41, 5) + 2, randn(3001, 41), torch.rand(3001, 41, dtype=F64)
    X[7, :, 0], X[3000, :, 1] = X[7, :, 1], 4.0
    options = dict(weights=weights, lasso=0.5, bounds=(-0.1, None))
    assert_minimum(tlr.fit(X, y, **options), X, y, **options)
    assert {"factor_batch", "minimise"} <= launched and counts == [2]


@pytest.mark.parametrize("rows", [25, 4])
def test_each_problem_and_target_has_its_own_fit_in_any_arrangement(on, small_work_space, rows):
    X, y, lassos, lower = randn(2, 1, rows, 6), randn(1, 3, rows, 7), torch.rand(2, 3, 7), -torch.rand(1, 3, 6)
    y[0, 1, 0, 2] = NAN
    for policy in "propagate", "omit":
        model = on(tlr.fit)(X, y, lasso=lassos, ridge=0.1, bounds=(lower, None), nan_policy=policy)
        for i, j, k in (0, 0, 0), (1, 2, 6), (1, 1, 2), (0, 1, 3):
            options = dict(lasso=lassos[i, j, k], ridge=0.1, bounds=(lower[0, j], None), nan_policy=policy)
            want = tlr.fit(X[i, 0], y[0, j, :, k], **options)
            torch.testing.assert_close(model.coef[i, j, :, k], want.coef, equal_nan=True)
            torch.testing.assert_close(model.intercept[i, j, k], want.intercept, equal_nan=True)
        assert model.intercept.isnan().sum() == 2 * (policy == "propagate")


@pytest.mark.parametrize("shape", [(40, 8), (9, 200)])
def test_a_path_of_lassos_in_any_order(on, shape):
    X, y, lassos = randn(1, *shape), randn(1, shape[0]), torch.tensor([3.0, 0.0, 100.0, 0.01, 3.0, 1.0])
    model = on(tlr.fit)(X, y, lasso=lassos)
    assert_minimum(model, X, y, lasso=lassos)
    assert not model.coef[2].any()


@pytest.mark.parametrize("rows", [12, 3])
def test_gradients_in_every_argument(rows):
    X = randn(2, rows, 5)
    y = X @ torch.tensor([4, -4, 0, 0.5, -0.5], dtype=F64) + 0.05 * randn(2, rows)
    shapes = (2, rows), (2,), (2,), (5,), (5,), (5,)
    weights, ridge, lasso, shares, lower, upper = (0.5 + torch.rand(shape, dtype=F64) for shape in shapes)

    def call(X, y, weights, ridge, lasso, shares, lower, upper):
        model = tlr.fit(X, y, weights=weights, ridge=ridge, lasso=lasso, penalty_weights=shares, bounds=(lower, upper))
        return model.coef, model.intercept

    inputs = X, y, weights, ridge, lasso, shares, -lower, upper
    assert torch.autograd.gradcheck(call, [t.requires_grad_() for t in inputs], fast_mode=True)


def test_groups_and_streams_take_the_same_penalties():
    X, y, groups = randn(60, 4) + 50, randn(60), torch.arange(60) % 3
    options = dict(lasso=1.0, ridge=0.5, penalty_weights=[0, 1, 2, 1], bounds=(-0.1, None))
    want = tlr.fit(X.view(20, 3, 4).transpose(0, 1), y.view(20, 3).T, **options)
    assert_same_fit(tlr.fit_groups(X, y, groups, **options), want)
    assert_same_fit(tlr.Accumulator().update(X[:30:3], y[:30:3]).update(X[30::3], y[30::3]).fit(**options), want[0])


def test_problems_with_too_few_rows(on):
    X, y, present = randn(3, 6, 2), randn(3, 6), torch.arange(6) < torch.tensor([[6], [2], [0]])
    fit = on(lambda X, y, present, n: tlr.fit(X, y, weights=present, bounds=([0.5, -1], None), min_rows=n))
    assert fit(X, y, present, 3).intercept.isnan().tolist() == [False, True, True]
    assert fit(X, y, present, 0).coef[2].tolist() == [0.5, 0]


@pytest.mark.parametrize(
    "options",
    [
        dict(lasso=-1.0), dict(lasso=INF), dict(penalty_weights=[1, NAN]), dict(penalty_weights=[1, 1, 1]),
        dict(bounds=(1, 0)), dict(bounds=(None, -INF)), dict(bounds=((0, 1), (0, 1))), dict(bounds=0),
        dict(min_rows=-1), dict(lasso=1.0, solver="pinv"), dict(bounds=(0, 1), solver="gd"),
    ],
    ids=str,
)  # fmt: skip
def test_bad_arguments_are_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tlr.fit(randn(9, 2), randn(9), **options)
