"""Logistic regression against scikit-learn and its own optimality conditions; the pocket perceptron."""

import pickle
import runpy

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.utils import _pytree as pytree

import torchlinreg as tlr
from tests.reference import DATA, F32, NAN, ROOT, array, assert_close, randn
from torchlinreg.problem.loss import Logistic

BOTH = pytest.mark.parametrize("fit", [tlr.fit_logistic, tlr.fit_perceptron])


def noisy(*shape, dtype=torch.float64):
    X = randn(*shape, dtype=dtype)
    return X, X.sum(-1) + 0.3 + 2 * randn(*shape[:-1]) > 0


def peer(X, y, weights=None, ridge=0.0, intercept=True):
    model = LogisticRegression(
        C=1 / ridge if ridge else np.inf, solver="newton-cholesky", tol=1e-13, fit_intercept=intercept
    )
    model.fit(array(X), array(y), None if weights is None else array(weights))
    return np.r_[model.intercept_, model.coef_[0]]


def params(model):
    return torch.cat([model.intercept[None], model.coef])


def assert_stationary(model, X, y, ridge=0.0, tol=1e-9):
    """Each entry of the gradient is small beside the terms that it adds up."""
    signs = 2.0 * y - 1
    pulls = signs * (-signs * model.decision_function(X)).sigmoid()
    terms = torch.cat([torch.ones_like(X[..., :1]), X], -1) * pulls[..., None]
    gradient = terms.sum(-2) - ridge * torch.nn.functional.pad(model.coef, (1, 0))
    assert (gradient.abs() <= tol * terms.abs().sum(-2)).all()


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("dtype, tol", [(F32, 1e-6), (torch.float64, 1e-9)])
def test_weights_masks_and_a_ridge_for_each_problem(intercept, dtype, tol, device):
    (X, y), weights, ridge = noisy(4, 80, 3, dtype=dtype), 3 * torch.rand(4, 80), torch.tensor([0, 0.5, 0, 30])
    weights[weights < 0.5] = 0
    padded, labels = X.masked_fill(weights[..., None] == 0, NAN), y.long().masked_fill(weights == 0, -100)
    model = tlr.fit_logistic(
        padded.to(device), labels.to(device), weights=weights.to(device), ridge=ridge, intercept=intercept
    )
    assert (
        model.coef.dtype is dtype
        and model.converged.all()
        and torch.equal(model.n_rows.cpu(), weights.count_nonzero(1))
    )
    for b in range(4):
        assert_close(params(model[b]), peer(X[b], y[b], weights[b], ridge[b].item(), intercept), tol)


@pytest.mark.parametrize("designs", [1, 3])
def test_targets_with_their_own_gaps_in_chunks(designs, small_work_space):
    X, y = randn(designs, 90, 2), (randn(3, 90, 2) > 0).double()
    y[torch.rand(y.shape) < 0.1], X[0, 4, 0] = NAN, NAN
    model = tlr.fit_logistic(X, y, nan_policy="omit", ridge=[[0.0, 2.0]])
    errors = model.error(X, y, nan_policy="omit")
    for b, k in np.ndindex(3, 2):
        used = ~y[b, :, k].isnan() & ~X[b % designs].isnan().any(1)
        rows, labels = X[b % designs][used], y[b, used, k]
        assert_close(params(model[b])[:, k], want := peer(rows, labels, ridge=2.0 * k), 1e-9)
        assert_close(errors[b, k], np.mean((array(rows) @ want[1:] + want[0] > 0) != array(labels)))


def test_a_shared_design_whose_problems_finish_at_different_steps():
    X = randn(1, 200, 2)
    y = X.sum(-1) * torch.linspace(0, 8, 12)[:, None] + randn(12, 200) > 0
    assert_stationary(tlr.fit_logistic(X, y), X, y)


@BOTH
def test_problems_without_an_answer_are_nan(fit, device):
    (X, y), mask = noisy(3, 40, 2), torch.ones(3, 40, dtype=torch.bool)
    X[0, 7, 1], mask[1] = NAN, False
    with pytest.raises(ValueError, match="X holds NaN in problem 0 at row 7"):
        fit(X.to(device), y.to(device), weights=mask.to(device))
    model = fit(X.to(device), y.double().to(device), weights=mask.to(device), nan_policy="propagate").to("cpu")
    assert model.coef[:2].isnan().all() and model.predict(X)[:2].isnan().all()
    assert model.error(X, y, nan_policy="propagate").isnan().tolist() == [True, True, False]
    assert_close(model.coef[2], fit(X[2], y[2]).coef)


@BOTH
@pytest.mark.parametrize("shape", [(0, 9, 2), (2, 0, 2), (2, 9, 0)])
def test_degenerate_shapes(fit, shape):
    X, y = randn(*shape), (torch.arange(shape[1]) < 3).expand(shape[:2])
    assert_close(fit(X, y).error(X, y), np.full(shape[0], 1 / 3 if shape[1] else NAN))


def test_collinear_columns_get_the_least_norm(device):
    X, y = noisy(100, 2)
    model = tlr.fit_logistic(torch.cat([X, 2 * X[:, :1], torch.ones(100, 1)], 1).to(device), y.to(device))
    level, a, b = peer(X, y)
    assert_close(params(model), [level, a / 5, b, 2 * a / 5, 0], 1e-9)
    assert model.rank == 2


@pytest.mark.parametrize("dtype, offset", [(F32, 2e6), (torch.float64, 1e11)])
def test_data_far_from_zero(dtype, offset):
    X = randn(500, 1, dtype=dtype) + offset
    y = 6 * (X[:, 0] - offset) + randn(500) > 0
    level, slope = peer(X - offset, y)
    want = (level + slope * (X[:, 0] - offset).double()).sigmoid()
    assert_close(tlr.fit_logistic(X, y).predict_proba(X), want, 1e-6)


@pytest.mark.parametrize("far", [1e3, 1e12])
@pytest.mark.parametrize("side", [True, False])
def test_an_outlier_on_either_side(far, side):
    X, y = noisy(3000, 2)
    X[0, 0], y[0] = far, side
    assert_stationary(tlr.fit_logistic(X, y), X, y)


def test_the_safeguard_where_full_steps_diverge(monkeypatch):
    X = randn(300, 20, 3) / randn(300, 20, 3).square()
    y = X.sum(-1) + randn(300, 20) > 0
    y[:, 0], y[:, 1] = True, False
    assert_stationary(tlr.fit_logistic(X, y, ridge=0.01), X, y, 0.01, 1e-6)
    monkeypatch.setattr(Logistic, "SAFE_CHANGE", np.inf)
    with pytest.raises(tlr.ConvergenceError, match="did not converge"):
        tlr.fit_logistic(X, y, ridge=0.01)


def test_an_ill_conditioned_design():
    X, y = noisy(20, 200, 3)
    skewed = torch.stack([X[..., 0], X[..., 0] + 1e-9 * X[..., 1], X[..., 2]], -1)
    assert_close(tlr.fit_logistic(skewed, y).predict_proba(skewed), tlr.fit_logistic(X, y).predict_proba(X), 1e-5)


@pytest.mark.parametrize("dtype", [F32, torch.float64])
@pytest.mark.parametrize("kind", ["wholly", "by a dummy", "by a difference", "with collinear columns"])
def test_separation(kind, dtype, device):
    X, y = noisy(8, 120, 3, dtype=dtype)
    bump = (torch.arange(120) < 9) * torch.rand(120).add(1)
    X[1:, :, 2] = {"wholly": y[1:] + 0.1 * X[1:, :, 2].tanh(), "by a dummy": bump.sign()}.get(kind, X[1:, :, 1] + bump)
    y[1:, :9] |= kind != "wholly"
    X = torch.cat([X, X[..., :1]], -1) if kind == "with collinear columns" else X
    with pytest.raises(tlr.ConvergenceError, match=r"separates the classes in problem 1.*ridge.*7 of 8") as caught:
        tlr.fit_logistic(X.to(device), y.to(device))
    assert caught.value.model.converged.tolist() == [True] + [False] * 7
    assert_close(caught.value.model.coef[0], tlr.fit_logistic(X[0], y[0]).coef, 1e-6)
    for ridge in 1.0, 1e-6:
        model = tlr.fit_logistic(X.double().to(device), y.to(device), ridge=ridge).to("cpu")
        assert_stationary(model, X.double(), y, ridge, 1e-6)


def test_nearly_separable_data_has_a_minimum():
    X = torch.cat([torch.linspace(-1, 1, 200).double(), torch.tensor([1e-6, -1e-6])])[:, None]
    y = torch.cat([X[:200, 0] > 0, torch.tensor([False, True])])
    model = tlr.fit_logistic(X, y)
    assert model.coef > 1000
    assert_stationary(model, X, y, tol=1e-7)


def test_more_features_than_rows():
    X, y = noisy(2, 20, 50)
    assert_stationary(tlr.fit_logistic(X, y, ridge=1.0), X, y, 1.0)
    with pytest.raises(tlr.ConvergenceError, match="separates"):
        tlr.fit_logistic(X, y)


def test_one_class():
    X, y = randn(30, 2), torch.ones(30)
    with pytest.raises(tlr.ConvergenceError, match="one class"):
        tlr.fit_logistic(X, y, ridge=1.0)
    assert tlr.fit_logistic(X, y, intercept=False).converged
    assert (tlr.fit_perceptron(X, -y).predict(X) == -1).all()


@BOTH
@pytest.mark.parametrize("intercept", [True, False])
def test_predictions_come_in_the_callers_labels(fit, intercept):
    X, y = noisy(2, 60, 2)
    want = fit(X, y, intercept=intercept).decision_function(X) > 0
    for code in lambda t: t, lambda t: t.to(torch.uint8), lambda t: 2 * t.long() - 1, lambda t: 2.0 * t - 1:
        model = fit(X, code(y), intercept=intercept)
        assert model.predict(X).dtype is code(y).dtype and torch.equal(model.predict(X), code(want))
        assert_close(model.error(X, code(y)), (want != y).double().mean(1))


def test_cross_entropy_and_its_gradient():
    (X, y), weights = noisy(50, 2), torch.rand(50).double()
    model = tlr.fit_logistic(X, y)
    losses = torch.nn.functional.binary_cross_entropy(model.predict_proba(X), y.double(), reduction="none")
    assert_close(model.cross_entropy(X, y, weights=weights), losses @ weights / weights.sum())
    assert torch.autograd.gradcheck(
        lambda *t: model.cross_entropy(t[0], y, weights=t[1]), (X.requires_grad_(), weights.requires_grad_())
    )


def test_the_perceptron_separates_in_any_units(device):
    X = 2 * torch.rand(20, 300, 3).double() - 1
    y = (X[..., 0] - 0.7).sign()
    X[..., 0] += 0.05 * y
    X = ((X @ randn(3, 3) + 1000) * torch.tensor([1e-5, 1, 1e6])).to(device)
    y = y.to(device)
    assert tlr.fit_perceptron(X, y, max_steps=0).error(X, y).median() > 0
    model = tlr.fit_perceptron(X, y)
    assert model.converged.all() and torch.equal(model.predict(X), y)


def test_the_pocket_starts_from_the_regression_and_never_gets_worse():
    X, y = noisy(30, 100, 3)
    assert_close(tlr.fit_perceptron(X, y, max_steps=0).coef, tlr.fit(X, 2.0 * y - 1).coef)
    state = torch.get_rng_state()
    errors = torch.stack([tlr.fit_perceptron(X, y, max_steps=steps).error(X, y) for steps in (0, 3, 30, 300)])
    assert (errors.diff(dim=0) <= 0).all() and errors[-1].mean() < errors[0].mean() - 0.01
    assert torch.equal(state, torch.get_rng_state())


def test_padding_does_not_change_the_perceptron():
    (X, y), mask = noisy(60, 2), torch.rand(60) < 0.7
    padded = tlr.fit_perceptron(X.masked_fill(~mask[:, None], NAN), y, weights=mask, max_steps=100)
    assert_close(params(padded), params(tlr.fit_perceptron(X[mask], y[mask], max_steps=100)))


@BOTH
def test_the_model_is_a_model(fit):
    X, y = noisy(3, 40, 2)
    model = fit(X, y)
    for copy in pickle.loads(pickle.dumps(model)), pytree.tree_map(torch.clone, model), model.to(F32), model[:]:
        assert type(copy) is type(model) and torch.equal(copy.predict(X), model.predict(X))
    assert torch.equal(model[1].predict(X[1]), model.predict(X)[1]) and type(model).__name__ in repr(model)
    frame = pd.DataFrame(array(X[0]), columns=["a", "b"])
    assert torch.equal(fit(frame, pd.Series(y[0].numpy())).predict(frame[["b", "a"]]), model.predict(X)[0])


def test_saved_models_open():
    logistic, perceptron = torch.load(DATA / "classifiers_format_1.pt")
    assert_close(logistic.predict_proba([[0], [1]]), [1 / 3, 3 / 4])
    assert perceptron.predict([[0], [1]]).tolist() == [-1, 1]


@BOTH
@pytest.mark.parametrize(
    "call, message",
    [
        (lambda fit, X, y: fit(X, y + 1), "y holds the label 2"),
        (lambda fit, X, y: fit(X, torch.arange(30) % 3 - 1), "both -1 and 0"),
        (lambda fit, X, y: tlr.fit_perceptron(X.requires_grad_(), y), "X requires grad"),
        (lambda fit, X, y: fit(X, y).error(X, y + 0.5), "y holds the label"),
        (lambda fit, X, y: fit(X, y).error(X * NAN, y), "X holds NaN"),
        (lambda fit, X, y: fit(X, y).predict(X * NAN), "use decision_function"),
        (lambda fit, X, y: fit(X, y).r2(X, y), "use error"),
        (lambda fit, X, y: tlr.fit_perceptron(X, y, max_steps=-1), "max_steps must be"),
    ],
)
def test_bad_input(fit, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(fit, *noisy(30, 2))


def test_each_model_of_the_example_wins_under_its_own_measure(capsys):
    runpy.run_path(str(ROOT / "examples" / "three_models.py"))
    training = np.array([line.split()[-3:] for line in capsys.readouterr().out.splitlines()[2:5]], float)
    assert training.argmin(0).tolist() == [0, 1, 2]
