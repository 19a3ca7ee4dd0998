"""Each route of the classifiers, against independent references and against the other routes."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchlinreg as tlr
from tests.classification.test_classifiers import assert_stationary, noisy, params, peer
from tests.inference.test_routes import data
from tests.kernels.cuda.watch import Watch
from tests.reference import F32, F64, NAN, array, assert_close, randn
from tests.runtime.test_process import linux_only, run_python
from tests.solvers.test_properties import seeded
from torchlinreg import kernels
from torchlinreg.classification.labels import negative_label
from torchlinreg.inputs.arguments import to_problem
from torchlinreg.solvers.reweighting import newton, one_factor


@pytest.fixture
def no_safeguards(monkeypatch):
    monkeypatch.delattr(newton, "_safeguarded_steps")


@pytest.mark.parametrize("shape", [(19, 43), (2, 203), (1, 3001)])
@pytest.mark.parametrize("features", [1, 6])
def test_plain_steps_settle_ordinary_problems(shape, features, no_safeguards):
    X, y = noisy(*shape, features)
    assert_stationary(tlr.fit_logistic(X + 3, y, ridge=0.5), X + 3, y, 0.5, 1e-13)


@pytest.mark.parametrize("skew", [1.0, 1e-3], ids=["unrefined", "refined"])
@pytest.mark.parametrize("intercept", [True, False])
def test_plain_steps_add_up_the_moments_of_runs(skew, intercept, small_work_space, no_safeguards):
    (X, y), weights = noisy(401, 2), torch.rand(401).double()
    order = X[:, 0].argsort()  # so that each run has another mean
    X, y = (X @ torch.tensor([[1, 1], [0, skew]], dtype=F64))[order] + 5 * intercept, y[order]
    weights[:40], weights[200:260], X[:40] = 0, 0, NAN  # whole runs are absent, and so is the first
    model, used = tlr.fit_logistic(X, y, weights=weights, intercept=intercept), weights > 0
    assert_close(params(model), peer(X[used], y[used], weights[used], intercept=intercept), 1e-8)
    assert model.n_rows == 301


@pytest.fixture
def many_features(monkeypatch):
    monkeypatch.setattr(one_factor, "MIN_FEATURES", 1)
    monkeypatch.setattr(one_factor, "MIN_NUMBERS", 1)


@pytest.mark.parametrize("intercept, ridge", [(True, 0.0), (False, 2.0)])
def test_one_factor_serves_many_features(intercept, ridge, many_features, monkeypatch):
    (X, y), weights = noisy(2, 500, 6), torch.rand(500).double()
    X, weights[:9] = X.cumsum(2) + 3 * intercept, 0
    monkeypatch.delattr(newton.Iterate, "step")
    model = tlr.fit_logistic(X.where(weights[:, None] > 0, NAN), y, weights=weights, ridge=ridge, intercept=intercept)
    assert_close(params(model[1]), peer(X[1], y[1], weights, ridge, intercept), 1e-10)


def test_one_factor_hands_on_separation_and_outliers(many_features):
    X, y = noisy(2, 300, 3, dtype=F32)
    want = tlr.fit_logistic(X[1, 1:], y[1, 1:])
    X[0, :, 2], y[0, :4], X[1, 0, 0], y[1, 0] = torch.arange(300) < 4, True, 1e13, True
    with pytest.raises(tlr.ConvergenceError, match=r"separates the classes in problem 0.*1 of 2") as caught:
        tlr.fit_logistic(X, y)
    assert_close(params(caught.value.model[1]), params(want), 1e-5)


def test_a_logistic_fit_does_not_depend_on_when_its_neighbours_finish(stand_in):
    X = randn(12, 200, 2, dtype=F32)
    y = X.sum(-1) * torch.linspace(0, 4, 12)[:, None] + randn(12, 200) > 0
    stand_in("portable")
    assert_close(tlr.fit_logistic(X, y).coef[0], tlr.fit_logistic(X[:1], y[:1]).coef[0])


def test_a_gpu_takes_logistic_steps_with_few_waits_for_any_batch(stand_in, no_safeguards):
    (X, y), watches = noisy(3, 100, 3, dtype=F32), []
    stand_in("portable")
    for copies in 1, 20:
        data = X.repeat(copies, 1, 1), y.repeat(copies, 1).float()
        with Watch() as watch:
            tlr.fit_logistic(*data)
        watches.append((len(watch.launches), len(watch.waits)))
    assert watches[0] == watches[1] and watches[0][1] <= 8


def test_a_gpu_takes_perceptron_steps_with_few_launches_and_waits(stand_in):
    (X, y), watches = noisy(3, 100, 3, dtype=F32), []
    stand_in("portable")
    for steps in 0, 64:
        with Watch() as watch:
            tlr.fit_perceptron(X, y, max_steps=steps)
        watches.append(watch)
    assert len(watches[1].launches) - len(watches[0].launches) <= 64 * 16
    assert len(watches[1].waits) - len(watches[0].waits) <= 4


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, F64])
def test_the_labels_of_all_runs_are_checked_at_once(dtype, small_work_space):
    y, weights = torch.ones(3, 400, dtype=dtype), torch.ones(3, 400)
    y[2, 399], y[0, 5], y[1, 7], weights[0, 5], weights[1, 7] = -1, 0, 9, 0, 0
    problem, _ = to_problem(randn(3, 400, 1), y, weights)
    with Watch() as watch:
        assert negative_label(problem) == -1
    assert len(watch.waits) <= 1
    weights[1, 7] = 1
    with pytest.raises(ValueError, match="the label 9"):
        negative_label(problem)


@pytest.mark.parametrize("weighted", [False, True])
def test_the_pocket_in_torch_drops_the_problems_that_have_finished(weighted, monkeypatch):
    X = randn(9, 50, 2)
    y = X[..., 0] - 0.8 + randn(9, 50) * (torch.arange(9) < 3)[:, None] > 0
    settings = dict(max_steps=200, weights=torch.rand(9, 50).double() if weighted else None)
    want = tlr.fit_perceptron(X, y, **settings)
    monkeypatch.setattr(kernels, "backend_for", lambda problem: kernels.load("portable"))
    model = tlr.fit_perceptron(X, y, **settings)
    assert_close(model.decision_function(X), want.decision_function(X))
    assert torch.equal(model.converged, want.converged) and 0 < want.converged.sum() < 9


@seeded
@given(data=data(), strength=st.sampled_from([0.0, 0.3, 1.0]), negative=st.sampled_from([0, -1]))
def test_logistic_minima(data, strength, negative):
    """A Newton step in NumPy, from our answer and on the rows in moderate units, must not move it."""
    X, passed, Z, weights, _ = data
    positive = strength * Z.sum(-1) / Z.shape[-1] ** 0.5 + 2 * randn(*Z.shape[:2]) > 0
    model = tlr.fit_logistic(X, torch.where(positive, 1, negative), **passed)
    used = weights[-1] > 0
    A, w, y = (
        np.c_[np.ones((len(used), passed["intercept"] + 0)), Z[-1]][used],
        array(weights[-1, used]),
        array(positive[-1, used]),
    )
    scores = array(model.to(F64).decision_function(X)[-1, used])
    chances = 1 / (1 + np.exp(-scores))
    step = np.linalg.solve(A.T * (w * chances * (1 - chances)) @ A, A.T @ (w * (y - chances)))
    assert np.abs(step).max() < (1e-6 if X.dtype is F32 else 1e-12)
    assert model.n_rows[-1] == used.sum() and model.classes[-1].tolist() == [negative, 1]


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    "fit, settings", [(tlr.fit_logistic, dict(ridge=0.3)), (tlr.fit_perceptron, dict(max_steps=12))]
)
def test_the_classifiers_agree_in_the_kernel_in_torch_and_in_runs(
    fit, settings, intercept, request, monkeypatch, launched
):
    X, y = noisy(2, 350, 4)
    X[0, 5], settings = NAN, settings | dict(intercept=intercept, nan_policy="omit", weights=torch.rand(350).double())
    want = fit(X, y, **settings)
    assert fit is tlr.fit_logistic or "take_steps" in launched
    monkeypatch.setattr(kernels, "backend_for", lambda problem: kernels.load("portable"))
    whole = fit(X, y, **settings)
    request.getfixturevalue("small_work_space")
    in_runs = fit(X, y, **settings)
    for b, model in (0, whole), (1, whole), (0, in_runs), (1, in_runs):
        assert_close(params(model[b]), params(want[b]))
    mean = (want.decision_function(X).gt(0).ne(y) * (weights := settings["weights"] * ~X[..., 0].isnan())).sum(1)
    assert_close(want.error(X, y, weights=settings["weights"], nan_policy="omit"), mean / weights.sum(1))


def test_separation_is_found_in_runs(small_work_space):
    X, y = noisy(160, 2)
    X[:, 1], y[-5:] = torch.arange(160) >= 155, True
    with pytest.raises(tlr.ConvergenceError, match="separates"):
        tlr.fit_logistic(X, y)


def test_a_wide_perceptron_with_a_repeated_row():
    X, y = noisy(2, 12, 60)
    X[0, 0], y[0, 0] = X[0, 1], ~y[0, 1]
    model = tlr.fit_perceptron(X, y, max_steps=20)
    assert model.error(X, y).tolist() == [1 / 12, 0] and model.converged.tolist() == [False, True]


@linux_only
def test_the_classifiers_memory_does_not_grow_with_the_rows():
    grown = run_python("""
        import resource
        from torchlinreg.kernels import routing
        routing.NARROW_COST = routing.MIN_PACKED_ROWS = 2**60  # compile no stage for this shape
        tlr.problem.CHUNK = 2**18
        def peak_after(X, y):
            tlr.fit_logistic(X, y, ridge=1.0)  # the plain steps; without a ridge the low rank takes the safeguards
            tlr.fit_logistic(X, y).cross_entropy(X, y), tlr.fit_perceptron(X, y, max_steps=1, intercept=False)
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        X, y = torch.empty(2_000_000, 2).normal_(), torch.empty(2_000_000).bernoulli_()
        X[:, 1] = X[:, 0]
        before = peak_after(X[:600_000], y[:600_000])
        print(peak_after(X, y) - before)
    """, MALLOC_MMAP_THRESHOLD_="65536")  # fmt: skip
    assert float(grown) < 10  # megabytes; one double for each further row would be 11


@pytest.mark.parametrize("call", [tlr.summarize, tlr.fit_logistic, tlr.fit_perceptron])
def test_a_result_that_cannot_fit_is_refused(call):
    with pytest.raises(ValueError, match=r"would take.*X as \(1000000, 1, 9, 1\)"):
        call(randn(1, 1, 9, 1).expand(10**6, 1, 9, 1), randn(1, 1, 9).expand(1, 10**6, 9) > 0)
