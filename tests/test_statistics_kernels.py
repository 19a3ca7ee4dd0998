"""The fused kernels behind `summarize` and the classifiers: seeded random problems against independent references."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import F32, F64, NAN, array, assert_close, conditioned, exact, randn
from test_classification import assert_stationary, noisy, params
from test_process import linux_only, run_python
from test_properties import seeded
from test_summary import COVS, assert_matches, options, peer

import torchlinreg as tlr
from torchlinreg import kernels
from torchlinreg.classification import newton
from torchlinreg.inference import whitened
from torchlinreg.kernels import routing

# Problems in the lanes; the rows of one in the lanes; those rows in segments.
LAYOUTS = [((19, 43), "run_rounds"), ((2, 203), "run_rounds"), ((1, 3001), "add_segment")]


@pytest.fixture
def only_the_kernels(monkeypatch, launched):
    monkeypatch.setattr(routing, "THREAD_COST", 2000)
    monkeypatch.delattr(whitened, "estimate")
    monkeypatch.delattr(newton, "solve")
    return launched


@pytest.mark.parametrize("cov", COVS)
@pytest.mark.parametrize("shape, kernel", LAYOUTS)
@pytest.mark.parametrize("features, intercept", [(6, True), (5, False)])
def test_summaries_in_every_layout(cov, shape, kernel, features, intercept, only_the_kernels):
    X, y, weights = randn(*shape, features) + 1, randn(*shape, 2), torch.rand(shape).double()
    weights[weights < 0.1], weights[:, :7] = 0, 0
    X[weights == 0] = NAN
    s = tlr.summarize(X, y, weights=weights, intercept=intercept, **options(cov, shape[1]))
    want = peer(X[-1], y[-1, :, 1], weights[-1], intercept, **options(cov, shape[1]))
    assert_matches(s[-1], want, 1)
    assert_close(s.stderr[-1, :, 1], want.bse)  # an indexed summary computes them again
    assert kernel in only_the_kernels


@pytest.mark.parametrize("shape, kernel", LAYOUTS)
@pytest.mark.parametrize("features", [1, 6])
def test_logistic_fits_in_every_layout(shape, kernel, features, only_the_kernels):
    X, y = noisy(*shape, features)
    assert_stationary(tlr.fit_logistic(X + 3, y, ridge=0.5), X + 3, y, 0.5, 1e-13)
    assert kernel in only_the_kernels


@pytest.mark.parametrize("cov", COVS)
def test_what_the_kernel_leaves_is_filled_in(cov):
    X, y = randn(3, 4, 50, 3), randn(3, 4, 50)
    X[0, 1, :, 2], X[2, 3] = X[0, 1, :, 1], conditioned(50, 3, 1e5)[0]
    s = tlr.summarize(X, y, **options(cov, 50))
    assert s.stderr.isnan().nonzero().tolist() == [[0, 1, 2], [0, 1, 3]]
    assert_matches(s[1, 1], peer(X[1, 1], y[1, 1], **options(cov, 50)))
    assert_close(s.stderr[2, 3], peer(X[2, 3], y[2, 3], **options(cov, 50)).bse, 1e-5)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_the_error_of_a_nearly_exact_fit(dtype):
    X = randn(300, 3, dtype=dtype)
    y = X.sum(1) + 1e-6 * randn(300, dtype=dtype)
    want = np.linalg.norm(exact(X, y).residuals(X, y)) / 296**0.5
    assert_close(tlr.summarize(X, y).residual_std / want, 1.0, 1e-6 if dtype is F32 else 1e-9)


@st.composite
def data(draw):
    """X and weights as they are passed, and the rows that they mean, in moderate units."""
    torch.manual_seed(draw(st.integers(0, 2**32)))
    batch, features = draw(st.sampled_from([1, 3, 17])), draw(st.integers(1, 11))
    rows, intercept = 12 * features + draw(st.integers(25, 500)), draw(st.booleans())
    Z = (randn(batch, rows, features) ** draw(st.sampled_from([1, 3])) * 64).round() / 64
    units = 2.0 ** torch.randint(-30, 31, (features,)).double() if draw(st.booleans()) else torch.ones(features)
    X = ((Z + intercept * draw(st.sampled_from([0, 1024]))) * units).to(draw(st.sampled_from([F32, F64])))
    X = X.mT.contiguous().mT if draw(st.booleans()) else X
    absent, weights = draw(st.sampled_from(["", "mask", "weights", "omit"])), torch.rand(batch, rows).double()
    weights = (weights > 0.2) * weights ** (absent == "weights") if absent else torch.ones_like(weights)
    X[weights == 0] = NAN
    passed = dict(mask=dict(weights=weights > 0), weights=dict(weights=weights), omit=dict(nan_policy="omit"))
    return X, passed.get(absent, {}) | dict(intercept=intercept), Z, weights, array(units)


@seeded
@given(data=data(), cov=st.sampled_from(COVS), span=st.integers(0, 20))
def test_standard_errors(data, cov, span):
    X, passed, Z, weights, units = data
    y = (Z.sum(-1) + randn(*Z.shape[:2])).to(X.dtype)
    own = dict(cov=cov) | dict(cluster=dict(clusters=np.arange(X.shape[1]) % (span + 15)), HAC=dict(lags=span)).get(
        cov, {}
    )
    s, want = tlr.summarize(X, y, **passed, **own), peer(Z[-1], y[-1], weights[-1], passed["intercept"], **own)
    slopes, tol = slice(passed["intercept"], None), 1e-6 if X.dtype is F32 else 1e-9
    assert_close(array(s.stderr[-1, slopes]) * units / want.bse[slopes], np.ones(len(units)), tol)
    assert_close(s.r2[-1], want.rsquared, tol)
    assert_close(s.fvalue[-1], want.fvalue, 100 * tol)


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


@pytest.mark.parametrize("shape", [(11, 21), (1, 9001)])
@pytest.mark.parametrize("negative", [0, -1])
def test_losses_in_the_kernel_and_in_torch(shape, negative, launched, small_work_space):
    (X, positive), weights = noisy(*shape, 2), torch.rand(shape).double()
    y = torch.where(positive, 1.0, negative)
    model, X = tlr.fit_logistic(X, y, ridge=1.0), X * 10 ** (2 * randn(*shape, 1))
    margins = model.decision_function(X) * (2.0 * positive - 1)
    X[:, 3, 0], y[:, 4], y[:, 5], weights[:, 5] = NAN, NAN, 7, 0
    used = weights.index_fill(1, torch.tensor([3, 4]), 0)
    for method, losses in (model.error, margins < 0), (model.cross_entropy, torch.logaddexp(-margins, 0 * margins)):
        for labels in y, y.where(y != negative, -1.0 - negative):  # the kernel takes only the model's own
            found = method(X, labels, weights=weights, nan_policy="omit")
            assert_close(found, (losses * used).sum(1) / used.sum(1), 1e-13)
    assert "lose_tile" in launched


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
