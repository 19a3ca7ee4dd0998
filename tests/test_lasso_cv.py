"""`lasso_cv` finds the errors that one `fit` for each fold and lasso would."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LassoCV

import torchlinreg as tlr
from tests.other_shapes import assert_same_fit, copies, on_each_back_end  # noqa: F401
from tests.reference import F32, F64, NAN, array, assert_close, randn
from torchlinreg.solvers.penalised import reduction

LASSOS = [0.25, 16.0, 2.0]


def refitted(X, y, folds, weights, ridge=0.0, **options):
    """The errors (A, B, K)."""
    used = weights[..., None] * ~y.isnan()
    errors = torch.zeros(len(LASSOS), len(y), y.shape[2], dtype=F64)
    for fold in folds.unique():
        is_kept = folds != fold
        share = used[:, is_kept].sum(1) / used.sum(1)
        for total, lasso in zip(errors, LASSOS, strict=True):
            model = tlr.fit(X, y, weights=weights * is_kept, lasso=lasso * share, ridge=ridge * share, **options)
            total += (used * model.residuals(X, y).square().nan_to_num())[:, ~is_kept].sum(1) / used.sum(1)
    return errors


@pytest.mark.parametrize("features", [4, 36, 131])
@pytest.mark.parametrize("variant", ["plain", "shared design", "all penalties", "gaps"])
def test_the_errors_are_those_of_refitting(on, monkeypatch, features, variant):
    X, weights, folds = randn(2, 26, features) + 5, torch.rand(2, 26, dtype=F64), torch.arange(26) % 3
    y, options = X[..., :2] + randn(2, 26, 2) * torch.tensor([0.1, 3]), {}
    if variant == "shared design":
        monkeypatch.setattr(reduction, "MIN_PRODUCTS", 0)
        X, weights = X[:1], weights[:1]
    elif variant == "all penalties":
        options = dict(ridge=0.5, penalty_weights=torch.arange(features) % 3, bounds=(-0.1, None), intercept=False)
        options["penalty_weights"][1:] += 1
        options["penalty_weights"][8:] *= 10
    elif variant == "gaps":
        y[0, 3, 1], weights[1, :4], options = NAN, 0.0, dict(nan_policy="omit")
    model = on(tlr.lasso_cv)(X, y, LASSOS, folds=folds, weights=weights, **options)
    want = refitted(X, y, folds, weights, **options)
    assert_close(model.cv_mse, want, 1e-8)
    assert_close(model.cv_mse.gather(0, want.argmin(0, keepdim=True))[0], model.cv_mse.amin(0))
    assert_close(model.lasso, torch.tensor(LASSOS)[model.cv_mse.argmin(0)])
    assert_same_fit(model, tlr.fit(X, y, weights=weights, lasso=model.lasso, **options))


def test_the_errors_of_a_nearly_perfect_fit(on, monkeypatch):
    monkeypatch.setattr(reduction, "MIN_PRODUCTS", 0)
    X, noise = randn(100, 3), randn(100)
    errors = on(tlr.lasso_cv)(X, X.sum(1) + 1e-9 * noise, [0.0]).cv_mse
    assert_close(errors * 1e18, tlr.ridge_cv(X, noise, [0.0], folds=5).cv_mse, 1e-6)


def test_the_grid_and_the_choice_are_scikit_learns(on):
    X = randn(60, 8) + randn(60, 1)
    y = X[:, :3].sum(1) + randn(60)
    model, want = on(tlr.lasso_cv)(X, y, 12), LassoCV(alphas=12, tol=1e-13, max_iter=10**5).fit(array(X), array(y))
    assert_close(model.lassos, 60 * want.alphas_)
    assert_close(model.cv_mse, want.mse_path_.mean(1), 1e-8)
    assert_close(model.coef, want.coef_, 1e-8)


def test_the_grid_starts_where_the_first_penalised_coefficient_moves(on):
    X, y = randn(3, 30, 4), randn(3, 30) * torch.tensor([[1e-8], [1], [1e8]], dtype=F64)
    options = dict(penalty_weights=[0, 1, 3, 0.5], bounds=([-9e9, 0, -9e9, -9e9], None))
    top = on(tlr.lasso_cv)(X, y, 2, **options).lassos[0]
    assert not tlr.fit(X, y, lasso=top * (1 + 1e-9), **options).coef[:, 1:].any()
    assert tlr.fit(X, y, lasso=top * (1 - 1e-9), **options).coef[:, 1:].any(1).all()


@pytest.mark.parametrize("gap", [False, True])
def test_one_lasso_for_all_targets_in_small_pieces(small_work_space, gap):
    X, y = randn(3, 24, 5), randn(3, 24, 4) * torch.arange(1, 5)
    y[1, 0, 0] = NAN if gap else 0.0
    model = tlr.lasso_cv(X, y, 4, folds=6, per_target=False, nan_policy="omit")
    assert_close(model.lassos, tlr.lasso_cv(X, y, 4, nan_policy="omit").lassos.amax(2, keepdim=True).expand(4, 3, 4))
    assert_close(model.lasso, model.lassos.take_along_dim(model.cv_mse.mean(2, True).argmin(0, True), 0)[0])
    assert_close(model.cv_mse[:, 1], tlr.lasso_cv(X[1], y[1], model.lassos[:, 1, 0], folds=6, nan_policy="omit").cv_mse)


@pytest.mark.parametrize("scale", [2.0**-1060, 2.0**1000])
def test_extreme_weights(on, scale):
    X, y, weights = randn(30, 3), randn(30), 2.0 ** torch.randint(3, (30,)).double()
    model = on(tlr.lasso_cv)(X, y, array(LASSOS) * scale, weights=weights * scale)
    want = tlr.lasso_cv(X, y, LASSOS, weights=weights)
    assert_close(model.cv_mse, want.cv_mse)
    assert_same_fit(model, want)


def test_a_problem_without_an_answer_spoils_only_itself(on):
    X, y, weights = randn(4, 20, 3), randn(4, 20), torch.ones(4, 20)
    X[1, 2, 0], weights[2, 4:], y[3] = NAN, 0, 7.0  # a bad value, all rows in one fold, and nothing to explain
    model = on(tlr.lasso_cv)(X, y, 5, weights=weights, nan_policy="propagate")
    assert_same_fit(model[0], tlr.lasso_cv(X[0], y[0], 5))
    assert model.coef[1:3].isnan().all() and model.lasso[1:3].isnan().all()
    assert not model.coef[3].any() and model.intercept[3] == 7
    with pytest.raises(ValueError, match="problem 1 at row 2, column 0"):
        tlr.lasso_cv(X, y)


def test_the_model_and_the_progress_bar(capsys):
    model = tlr.lasso_cv(randn(2, 20, 3, dtype=F32), randn(2, 20, 5, dtype=F32), 4, progress=True)
    assert "lasso_cv: 100%" in capsys.readouterr().err
    assert model.lassos.shape == model.cv_mse.shape == (4, 2, 5) and model.lasso.dtype == F32
    for copy in copies(model):
        assert torch.equal(copy[1].lassos, model.lassos[:, 1]) and torch.equal(copy.lasso, model.lasso)


@pytest.mark.parametrize("options", [dict(lassos=0), dict(lassos=[-1.0]), dict(lassos=0.5), dict(folds=None)], ids=str)
def test_bad_arguments_are_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tlr.lasso_cv(np.eye(6), np.ones(6), **options)
