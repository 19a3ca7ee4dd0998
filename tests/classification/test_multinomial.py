"""`fit_multinomial` against scikit-learn and the conditions for a minimum."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import datasets, linear_model, metrics
from torch.nn.functional import one_hot, pad

import torchlinreg as tlr
from tests.reference import F32, F64, NAN, assert_close, randn
from torchlinreg.solvers import multinomial
from torchlinreg.solvers.multinomial import Design, Objective


def labelled(*shape, classes=3):
    X = randn(*shape)
    return X, torch.distributions.Categorical(logits=X @ randn(shape[-1], classes) / shape[-1] ** 0.5).sample()


def assert_stationary(model, X, y, weights=None, ridge=0.0, intercept=True, tol=1e-8):
    pulls = (model.predict_proba(X) - one_hot(y, len(model.classes))) * (1 if weights is None else weights[:, None])
    terms = pad(X, (1, 0), value=float(intercept))
    gradient = terms.T @ pulls + ridge * pad(model.coef, (0, 0, 1, 0))
    assert (gradient.abs() <= tol * terms.abs().T @ pulls.abs()).all()


def failure(*data, match="separate", **options):
    with pytest.raises(tlr.ConvergenceError, match=match) as caught:
        tlr.fit_multinomial(*data, **options)
    return caught.value.model


@pytest.fixture(params=["Hessian", "no Hessian"])
def either_way(request, monkeypatch):
    if request.param == "no Hessian":
        monkeypatch.setattr(multinomial, "MAX_UNKNOWNS", 0)
        monkeypatch.delattr(Objective, "exact")


def test_unscaled_wine_matches_scikit_learn(either_way):
    X, y = datasets.load_wine(return_X_y=True)
    weights = 0.5 + np.arange(len(y)) % 3
    want = linear_model.LogisticRegression(C=0.5, solver="newton-cholesky", tol=1e-13).fit(X, y, weights)
    model = tlr.fit_multinomial(X, y, weights=weights, ridge=2.0)
    assert_close(model.coef, want.coef_.T, 1e-7)
    assert_close(model.predict_proba(X), chances := want.predict_proba(X), 1e-8)
    assert_close(model.to_module()(torch.tensor(X)).softmax(1), chances, 1e-8)
    assert_close(model.error(X, y, weights=weights), 1 - want.score(X, y, weights))
    assert_close(model.cross_entropy(X, y), metrics.log_loss(y, chances), 1e-8)
    assert model.predict(X).tolist() == want.predict(X).tolist() and model.rank == 13 and model.n_rows == 178


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("rows, features, ridges", [(120, 3, [0.0, 5.0, 1.0]), (20, 30, [0.1, 5.0, 1.0])])
def test_a_batch_with_absent_rows_and_an_empty_problem(rows, features, ridges, intercept, device):
    (X, y), weights = labelled(3, rows, features), torch.rand(3, rows, dtype=F64)
    weights[weights < 0.1], weights[2], weights[:2, :3], y[:, :3] = 0, 0, 1, torch.arange(3)
    data = X.where(weights[..., None] > 0, NAN).to(device), y.where(weights > 0, -100).to(device)
    model = tlr.fit_multinomial(*data, weights=weights.to(device), ridge=ridges, intercept=intercept).cpu()
    assert model.classes.tolist() == [0, 1, 2] and model.converged.all() and model.coef[2].isnan().all()
    assert torch.equal(model.n_rows, weights.count_nonzero(1)) and model.rank.tolist() == [features, features, 0]
    assert_close(torch.cat([model.coef, model.intercept[:, None]], 1)[:2].sum(2), torch.zeros(2, features + 1))
    for b in range(2):
        assert_stationary(model[b], X[b], y[b], weights[b], ridges[b], intercept)


@pytest.mark.parametrize("offset, hole, in_place", [(2.0, 0.0, True), (2.0, NAN, False), (1e6, 0.0, False)])
def test_long_problems_go_in_runs(offset, hole, in_place, small_work_space, monkeypatch):
    (X, y), weights, seen, decide = labelled(2, 160, 3), torch.arange(160) >= 9, [], Design._can_read_in_place
    monkeypatch.setattr(Design, "_can_read_in_place", lambda design: seen.append(decide(design)) or seen[-1])
    model = tlr.fit_multinomial((X + offset).where(weights[:, None], hole), y, weights=weights)
    assert set(seen) == {in_place}
    assert_stationary(model[1], X[1, 9:] + offset, y[1, 9:])


def test_units_collinear_columns_and_data_far_from_zero():
    X, y = labelled(200, 3)
    X = (64 * X).round() / 64
    want = tlr.fit_multinomial(X, y)
    designs = X * torch.tensor([1e-200, 1, 1e200], dtype=F64), (X + 8192).float(), (64 * X).long() + 2**60
    for design in designs:
        found = tlr.fit_multinomial(design, y).predict_proba(design)
        assert found.dtype is (F32 if design.dtype is F32 else F64)
        assert_close(found, want.predict_proba(X), 1e-5 if design.dtype is F32 else 1e-8)
    model = tlr.fit_multinomial(torch.cat([X, 2 * X[:, :1]], 1), y)
    assert_close(model.coef, want.coef[[0, 1, 2, 0]] * torch.tensor([[0.2], [1], [1], [0.4]], dtype=F64), 1e-8)
    assert model.rank == 3


@pytest.mark.parametrize("ridge", [0.0, 1.0])
@pytest.mark.parametrize("far", [1e6, 1e12, 1e20])
def test_an_outlier_on_its_own_side_has_no_say(far, ridge):
    X, y = labelled(200, 3)
    want = tlr.fit_multinomial((X := X.float())[1:], y[1:], ridge=ridge)
    X[0, 0], y[0] = far, want.coef[0].argmax()
    assert_close(tlr.fit_multinomial(X, y, ridge=ridge).coef, want.coef, 1e-5)


def test_extreme_weights():
    X, y = labelled(200, 2)
    factors = torch.tensor([1e-310, 1.0, 1e300], dtype=F64)
    model = tlr.fit_multinomial(X[None], y[None], weights=factors[:, None].expand(3, 200), ridge=factors)
    assert_close(model.coef, model.coef[[1, 1, 1]], 1e-8)
    weights = torch.ones(200, dtype=F64).index_fill(0, torch.tensor(0), 1e14)
    two = tlr.fit_multinomial(X, y > 0, weights=weights).predict_proba(X)[:, 1]
    assert_close(two, tlr.fit_logistic(X, y > 0, weights=weights).predict_proba(X), 1e-7)


def test_separation_is_found_for_one_class_and_for_a_rare_category(either_way):
    X, y = map(torch.tensor, datasets.load_iris(return_X_y=True))
    mixed = y[torch.randperm(150)]
    model = failure(X[None], torch.stack([y, mixed]), match="separate some of the classes in problem 0.*ridge")
    assert model.converged.tolist() == [False, True]
    assert_stationary(model[1], X, mixed)
    assert_stationary(tlr.fit_multinomial(X, y, ridge=1e-4), X, y, ridge=1e-4, tol=1e-6)
    category = (torch.arange(150) < 20) & (mixed != 2)
    assert not failure(torch.cat([X, category[:, None]], 1), mixed).converged
    assert not failure(*labelled(10, 12)).converged


def test_a_class_that_a_problem_lacks():
    X, y = labelled(2, 120, 2, classes=4)
    y[1][y[1] == 1] = 3
    model, alone = tlr.fit_multinomial(X, y), tlr.fit_multinomial(X[1], y[1])
    assert model.intercept[1, 1] == -torch.inf and not model.coef[1, :, 1].any()
    for lacking in model[1], model[1].to(F32).to(F64):
        assert_close(lacking.predict_proba(X[1])[:, [0, 2, 3]], alone.predict_proba(X[1]), 1e-6)
    assert model[1].cross_entropy(X[0], y[0]) == torch.inf
    assert tlr.fit_multinomial(X[0], 0 * y[0]).predict_proba(X[0]).eq(1).all()


def test_labels_of_any_kind():
    (X, y), names = labelled(90, 2), np.array(["oak", "ash", "elm"])
    want, words = tlr.fit_multinomial(X, y), names[y.numpy()]
    for labels in words, words.tolist(), pd.Series(words, dtype="category"):
        model = pickle.loads(pickle.dumps(tlr.fit_multinomial(X, labels)))
        assert model.classes.tolist() == ["ash", "elm", "oak"] and (model.predict(X) == names[want.predict(X)]).all()
        assert_close(model.error(X, labels), want.error(X, y))
    assert model.to_frame().columns[0] == ("ash", "intercept")
    assert_close(tlr.fit_multinomial(X, words, classes=names).coef, want.coef, 1e-8)
    gap = tlr.fit_multinomial(X, [None, *words[1:]], nan_policy="omit")
    assert_close(gap.coef, tlr.fit_multinomial(X[1:], words[1:]).coef, 1e-8)
    assert tlr.fit_multinomial(X, y.double()).predict(X[:2] * torch.tensor([[NAN], [1]])).isnan().tolist() == [1, 0]


def test_the_cross_entropy_follows_edits_and_has_gradients():
    X, y = labelled(40, 2)
    model = tlr.fit_multinomial(X, y, ridge=1.0)
    model.coef, X[0] = (2 * model.coef).requires_grad_(), NAN
    found = model.cross_entropy(X, y, nan_policy="omit")
    want = torch.nn.functional.cross_entropy(X[1:] @ model.coef + model.intercept, y[1:])
    assert_close(found, want)
    assert_close(*(torch.autograd.grad(loss, model.coef)[0] for loss in (found, want)))


def test_a_bad_number_spoils_only_its_problem(capsys):
    X, y = labelled(2, 60, 2)
    X[1, 7, 1] = NAN
    model = tlr.fit_multinomial(X, y, nan_policy="propagate", progress=True)
    assert model.coef[1].isnan().all() and "steps" in capsys.readouterr().err
    assert_stationary(model[0], X[0], y[0])
    with pytest.raises(ValueError, match="X holds NaN in problem 1 at row 7, column 1"):
        tlr.fit_multinomial(X, y)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda X, y: tlr.fit_multinomial(X, y + 0.5), "y holds the label 0.5"),
        (lambda X, y: tlr.fit_multinomial(X, y.double().where(y > 0, NAN)), "y holds NaN"),
        (lambda X, y: tlr.fit_multinomial(X, one_hot(y)), "argmax"),
        (lambda X, y: tlr.fit_multinomial(X, y, classes=[0, 1]), "label 2, which is not among the classes"),
        (lambda X, y: tlr.fit_multinomial(X, y, classes=[0, 1, 2, 1]), "classes must list each class once"),
        (lambda X, y: tlr.fit_multinomial(X, y, weights=0 * y), "no classes"),
        (lambda X, y: tlr.fit_multinomial(X, y, weights=y - 1), "weights holds -1"),
        (lambda X, y: tlr.fit_multinomial(X.requires_grad_(), y), "X requires grad"),
        (lambda X, y: tlr.fit_multinomial(X, y, ridge=1.0).error(X, y + 1), "label 3"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(randn(30, 2), torch.arange(30) % 3)
