"""A model is the numbers that it shows, however they were changed, and an untouched one keeps its digits."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils import _pytree as pytree

import torchlinreg as tlr
from tests.kernels.cuda.watch import Watch
from tests.reference import F32, F64, INF, NAN, assert_close, randn
from torchlinreg import kernels
from torchlinreg.kernels import routing
from torchlinreg.problem import edits

GROUPS = torch.arange(24) % 3
FITS = {
    "fit": tlr.fit,
    "batch": lambda X, y: tlr.fit(torch.stack([X, X + 1]), y[None]),
    "descent": lambda X, y: tlr.fit(X, y, solver="gd"),
    "ridge_cv": lambda X, y: tlr.ridge_cv(X, y, [1e-3, 1.0]),
    "stream": lambda X, y: tlr.Accumulator().update(X, y).fit(),
    "summary": lambda X, y: tlr.summarize(X, y).model,
    "groups": lambda X, y: tlr.fit_groups(X, y, GROUPS),
    "rolling": lambda X, y: tlr.fit_rolling(X, y, 8, min_rows=1),
    "logistic": lambda X, y: tlr.fit_logistic(X, y > y.median(0)[0], ridge=1.0),
    "perceptron": lambda X, y: tlr.fit_perceptron(X, y > y.median(0)[0], max_steps=3),
}
EDITS = {
    "in place": lambda m: m.coef.clamp_(-0.1, 0.1),
    "data": lambda m: m.intercept.data.add_(0.5),
    "one number through numpy": lambda m: np.put(m.coef.numpy(), -1, 7.0),
    "assigned": lambda m: setattr(m, "coef", m.coef.flip(-1).contiguous() + 1),
    "a number": lambda m: setattr(m, "intercept", 2),
    "an array": lambda m: setattr(m, "coef", np.ones(m.coef.shape)),
    "a parameter": lambda m: setattr(m, "intercept", torch.nn.Parameter(m.intercept - 1, requires_grad=False)),
}


def data(targets=(), mean=5.0, dtype=F64):
    X = randn(24, 2)
    return (X + mean).to(dtype), (X @ randn(2, *targets) + 3 + randn(24, *targets)).to(dtype)


def rest(model):
    return (GROUPS,) if isinstance(model, tlr.GroupModel) else ()


def predict(model, X):
    return model.decision_function(X) if isinstance(model, tlr.LinearClassifier) else model.predict(X, *rest(model))


def shown(model, X):
    """X @ coef + intercept."""
    many = model.intercept.ndim > len(model.batch_shape)
    coef, intercept = (t.double() if many else t.double()[..., None] for t in (model.coef, model.intercept))
    if isinstance(model, tlr.GroupModel | tlr.RollingModel):
        own = GROUPS if rest(model) else slice(None)
        values = (X.double()[..., None] * coef[own]).sum(-2) + intercept[own]
    else:
        values = X.double() @ coef + intercept[..., None, :]
    return values if many else values[..., 0]


@pytest.fixture(params=["kernel", "torch"])
def route(request, monkeypatch):
    """A function that chooses how the models fitted so far are evaluated."""
    portable = kernels.load("portable")
    return lambda: request.param == "torch" and monkeypatch.setattr(kernels, "backend_for", lambda problem: portable)


@pytest.mark.parametrize("targets", [(), (2,)])
@pytest.mark.parametrize("kind", FITS)
def test_every_method_follows_every_edit(kind, targets, route):
    X, y = data(targets)
    fitted = FITS[kind](X, y)
    route()
    for edit in EDITS.values():
        model = pytree.tree_map(torch.clone, fitted)
        before = predict(model, X)
        edit(model)
        want = shown(model, X)
        assert not torch.allclose(want, before)
        for copy in model, pickle.loads(pickle.dumps(model)), model.to(F64):
            assert_close(predict(copy, X), want)
        assert_close(predict(model.to(F32), X), want, 1e-5)
        if isinstance(model, tlr.LinearClassifier):
            assert torch.equal(model.predict(X), want > 0)
            assert_close(model.error(X, y > 3), ((want > 0) != (y > 3)).double().mean(0))
            continue
        assert_close(model.residuals(X, y, *rest(model)), y - want)
        errors = (y - want).square().movedim(-1 - len(targets), 0)
        assert_close(model.mse(X, y, *rest(model)), (errors.unflatten(0, (8, 3)) if rest(model) else errors).mean(0))


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("kind", ["batch", "groups", "few rows of many groups", "rolling"])
def test_the_kernels_find_one_edit_among_many_fits(kind, dtype, monkeypatch):
    monkeypatch.setattr(routing, "MIN_PACKED_ROWS", 100)
    X, y, labels = randn(1500, 2, dtype=dtype) + 5, randn(1500, dtype=dtype), torch.arange(1500) // 5
    model, given = {
        "batch": lambda: (tlr.fit(X.view(300, 5, 2), y.view(300, 5)), (X.view(300, 5, 2),)),
        "groups": lambda: (tlr.fit_groups(X, y, labels), (X, labels)),
        "few rows of many groups": lambda: (tlr.fit_groups(X, y, labels), (X[1400:], labels[1400:])),
        "rolling": lambda: (tlr.fit_rolling(X, y, 5), (X, 3)),
    }[kind]()
    with monkeypatch.context() as patch:
        patch.setattr(edits, "as_shown", None)  # an untouched model stays in the kernel
        before = model.predict(*given)
    position = 1496 if kind == "rolling" else 299
    for change in 1.0, INF, NAN:
        model.intercept[position] += change
        moved = (model.predict(*given) - before).flatten()
        assert_close(moved[-1], change, 1e-4)
        assert_close(moved[10:-5], torch.zeros(len(moved) - 15), 0)


def test_edits_in_inference_mode():
    X, y = data()
    with torch.inference_mode():
        model = tlr.fit(X, y)
        model.predict(X)
        model.coef[0] = 0
        assert_close(model.predict(X), shown(model, X))
        model = tlr.fit(X, y)
    model.coef = model.coef.clone().requires_grad_()
    assert_close(torch.autograd.grad(model.predict(X).sum(), model.coef)[0], X.sum(0))


@pytest.mark.parametrize("kind", ["fit", "groups", "rolling", "logistic"])
def test_the_average_of_two_models(kind):
    X, y = data((2,))
    first, second = FITS[kind](X, y), FITS[kind](*data((2,), mean=-3.0))
    mean = pytree.tree_map(lambda a, b: (a + b) / 2 if a.is_floating_point() else a, first, second)
    assert_close(predict(mean, X), (predict(first, X) + predict(second, X)) / 2)


@pytest.mark.parametrize("targets", [(), (2,)])
def test_an_edited_model_forgets_where_it_was_fitted(targets, route):
    X, y = data(targets)
    far, empty, near = tlr.fit(1e3 * X + 1.7e15, y), tlr.fit(X * NAN, y, nan_policy="propagate"), tlr.fit(X, y)
    route()
    for model in far, empty:
        model.coef, model.intercept = near.coef, near.intercept
        assert_close(model.predict(X), near.predict(X))


def test_an_intercept_may_be_infinite(route):
    X, y = data((2,))
    model = tlr.fit(X, y)
    route()
    model.intercept[0] = -INF
    assert_close(model.predict(X), shown(model, X))


def test_a_labelled_assignment_is_matched():
    X, y = data()
    model = tlr.fit_groups(pd.DataFrame(X, columns=["a", "b"]), y, np.array(list("pqr"))[GROUPS])
    model.coef = pd.DataFrame({"b": [1, 2, 3], "a": [4, 5, 6]}, index=list("rqp"))
    assert model.coef.tolist() == [[6, 3], [5, 2], [4, 1]] and model.coef.dtype == F64
    model.intercept = torch.zeros(2, dtype=F64)
    with pytest.raises(ValueError, match=r"model\.intercept has been given the shape \(2,\)"):
        model.predict(X, np.array(list("pqr"))[GROUPS])


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("targets", [(), (2,)])
@pytest.mark.parametrize("kind", ["fit", "batch", "groups", "rolling", "logistic"])
def test_gradients_reach_leaves(kind, targets, edited):
    X, y = data(targets)
    model = FITS[kind](X, y)
    model.coef.mul_(1 + edited)
    leaves = model.coef.requires_grad_(), model.intercept.requires_grad_()
    want = shown(model, X)
    pairs = [(predict(model, X).square(), want.square())]
    if kind == "logistic":
        pairs += [(model.cross_entropy(X, y > 3), torch.nn.functional.softplus(want.where(y <= 3, -want)) / 24)]
    else:
        pairs += [(model.mse(X, y, *rest(model)), (y - want).square() / (8 if rest(model) else 24))]
    for pair in pairs:
        found, expected = (torch.autograd.grad(loss.sum(), leaves, retain_graph=True) for loss in pair)
        for each in zip(found, expected, strict=True):
            assert_close(*each, 1e-10)


def test_assigned_numbers_under_the_transforms():
    X, y = data()
    fitted = tlr.fit(X, y)

    def loss(coef, by_model=True):
        model = pytree.tree_map(lambda t: t, fitted)
        model.coef = coef
        return (model.predict(X) if by_model else shown(model, X)).square().sum()

    both = torch.stack([fitted.coef, fitted.coef + 1])
    for transform in torch.func.grad, torch.func.jacfwd, torch.func.hessian:
        mapped = torch.func.vmap(transform(loss), (0, None))
        assert_close(mapped(both, True), mapped(both, False), 1e-10)


@pytest.mark.parametrize("edit", ["scaled by one", "detached", "shifted by zero", "data", "widened"])
def test_an_edit_of_a_differentiable_fit(edit):
    X, y = data(dtype=F32 if edit == "widened" else F64)
    inputs = X.requires_grad_(), y.requires_grad_(), torch.zeros((), dtype=F64, requires_grad=True)
    model, knob = tlr.fit(X, y), inputs[2]
    if edit == "shifted by zero":
        model.intercept += knob
    elif edit == "data":
        model.intercept.data += 1
    elif edit == "widened":
        model.intercept = model.intercept + knob.float()
        model = model.to(F64)
    else:
        model.coef = (model.coef.detach() if edit == "detached" else model.coef) * (1 + knob)
    options = dict(retain_graph=True, materialize_grads=True)
    found, want = (torch.autograd.grad(p.pow(3).sum(), inputs, **options) for p in (model.predict(X), shown(model, X)))
    for each in zip(found, want, strict=True):
        assert_close(*each, 1e-3 if edit == "widened" else 1e-9)


def test_a_differentiable_fit_that_is_turned_about_its_centre():
    X, y = data()
    model = tlr.fit(X, y.requires_grad_())
    model.coef.data *= 0.5
    model.intercept.data += X.mean(0) @ model.coef.data
    assert_close(model.predict(X), shown(model, X))


def test_a_differentiable_fit_keeps_the_digits_of_its_gradient():
    X, y = (8 * randn(2, 24, 2)).round(), randn(2, 24, dtype=F32).requires_grad_()
    near, far = (
        torch.autograd.grad(tlr.fit(design, y)[1].predict(design[0]).square().sum(), y)[0]
        for design in (X.float(), X.float() + 1e6)
    )
    assert_close(far, near, 1e-5)


@pytest.mark.parametrize("dtype, far, tol", [(F64, 2.0**40, 1e-11), (F32, 2.0**17, 1e-5)])
@pytest.mark.parametrize("kind", ["fit", "batch", "ridge_cv", "stream", "summary", "groups", "rolling"])
def test_an_untouched_model_keeps_its_digits(kind, dtype, far, tol, route):
    X, y = data((2,), dtype=dtype)
    X = (64 * X).round() / 64
    want, model = predict(FITS[kind](X, y), X), FITS[kind](X + far, y)
    route()
    copies = [model, model.to(F64), pickle.loads(pickle.dumps(model)), pytree.tree_map(torch.clone, model)]
    for copy in copies:
        assert_close(predict(copy, X + far), want, tol)
    model.coef.requires_grad_()
    assert_close(predict(model, X + far), want, tol)


def test_a_widened_model_shows_the_intercept_that_it_uses():
    X, y = data(mean=1e4, dtype=F32)
    model = tlr.fit(X, y).to(F64)
    assert_close(model.predict(X), shown(model, X), 1e-10)


def test_a_widened_model_of_format_1_keeps_its_predictions():
    X, y = data(mean=1e4, dtype=F32)
    model, loaded = tlr.fit(X, y), tlr.LinearModel.__new__(tlr.LinearModel)
    tensors = {
        name: t.double() for name, t in model.__getstate__().items() if name in ("coef", "intercept", "centre", "level")
    }
    loaded.__setstate__(tensors | dict(format_version=1, feature_names=None, counts=model._counts))
    assert_close(loaded.predict(X), model.predict(X.double()))


def test_very_many_targets_stay_in_the_kernel(monkeypatch):
    X, y = randn(40, 3), randn(40, 3000)
    X -= X.mean(0)
    model = tlr.fit(X, y - y.mean(0))
    monkeypatch.setattr(edits, "as_shown", None)
    assert_close(model.predict(X), shown(model, X))


@pytest.mark.parametrize("neighbour", ["empty", "edited", "near zero"])
@pytest.mark.parametrize("far", [2.0**50, -(2.0**50)])
def test_a_problem_costs_its_neighbours_no_digits(neighbour, far, route):
    X, y = (100 * randn(3, 24, 1)).round(), randn(3, 24)
    weights, want = torch.ones(3, 24), tlr.fit(X[2], y[2]).residuals(X[0], y[2])
    X += far
    X[1] -= far * (neighbour == "near zero")
    weights[1] = neighbour != "empty"
    model = tlr.fit(X, y, weights=weights)
    model.coef[1] += neighbour == "edited"
    route()
    padding = torch.zeros(int(neighbour == "empty"), 1, dtype=F64)
    shared, padded = torch.cat([X[0], padding]), torch.cat([y[2], padding[:, 0]])
    for design in shared, shared.clone().requires_grad_():
        assert_close(model.residuals(design, padded)[2, :24], want, 1e-12)


def test_an_edited_target_costs_the_others_no_digits(route):
    X, y = data((2,))
    X = (64 * X).round()
    want, model = tlr.fit(X, y).predict(X), tlr.fit(X + 2.0**45, y)
    route()
    model.coef[:, 0], model.intercept[0] = 0, math.pi
    assert_close(model.predict(X + 2.0**45), torch.stack([torch.full_like(want[:, 0], math.pi), want[:, 1]], 1))


def test_the_host_does_not_wait_to_find_an_edit():
    X, y = data((2,))
    model = tlr.fit(X, y).to("meta")
    with Watch() as watch:
        assert model.predict(X.to("meta")).shape == y.shape
    assert not watch.waits
