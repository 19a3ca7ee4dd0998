"""The fused kernels behind `summarize` and the classifiers: seeded random problems against independent references."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchlinreg as tlr
from tests.classification.test_classifiers import assert_stationary, noisy, params
from tests.inference.test_routes import data
from tests.reference import F32, F64, NAN, array, assert_close, randn
from tests.runtime.test_process import linux_only, run_python
from tests.solvers.test_properties import seeded
from torchlinreg import kernels
from torchlinreg.classification import newton
from torchlinreg.kernels import routing

# Problems in the lanes; the rows of one in the lanes; those rows in segments.
LAYOUTS = [((19, 43), "run_rounds"), ((2, 203), "run_rounds"), ((1, 3001), "add_segment")]


@pytest.fixture
def only_the_kernels(monkeypatch, launched):
    monkeypatch.setattr(routing, "THREAD_COST", 2000)
    monkeypatch.delattr(newton, "solve")
    return launched


@pytest.mark.parametrize("shape, kernel", LAYOUTS)
@pytest.mark.parametrize("features", [1, 6])
def test_logistic_fits_in_every_layout(shape, kernel, features, only_the_kernels):
    X, y = noisy(*shape, features)
    assert_stationary(tlr.fit_logistic(X + 3, y, ridge=0.5), X + 3, y, 0.5, 1e-13)
    assert kernel in only_the_kernels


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
    assert launched & {"run_rounds", "take_steps"}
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
        tlr.problem.CHUNK = 2**18
        def peak_after(X, y):
            tlr.fit_logistic(X, y).cross_entropy(X, y), tlr.fit_perceptron(X, y, max_steps=1, intercept=False)
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        X, y = torch.empty(2_000_000, 2).normal_(), torch.empty(2_000_000).bernoulli_()
        X[:, 1] = X[:, 0]  # which the kernel does not settle
        before = peak_after(X[:600_000], y[:600_000])
        print(peak_after(X, y) - before)
    """, MALLOC_MMAP_THRESHOLD_="65536")  # fmt: skip
    assert float(grown) < 10  # megabytes; one double for each further row would be 11


@pytest.mark.parametrize("call", [tlr.summarize, tlr.fit_logistic, tlr.fit_perceptron])
def test_a_result_that_cannot_fit_is_refused(call):
    with pytest.raises(ValueError, match=r"would take.*X as \(1000000, 1, 9, 1\)"):
        call(randn(1, 1, 9, 1).expand(10**6, 1, 9, 1), randn(1, 1, 9).expand(1, 10**6, 9) > 0)
