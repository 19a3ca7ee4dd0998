"""How many kernels each call launches on a GPU, and how often it waits. Neither may grow with the batch."""

import pytest
import torch

import torchlinreg as tlr
from tests.kernels.cuda.watch import Watch
from tests.reference import F32, NAN, randn


def backward(X, y):
    X = X.detach().requires_grad_()
    return torch.autograd.grad(tlr.fit(X, y).coef, X, X[:, 0].detach())


def groups(X, y):
    return tlr.fit_groups(X.flatten(0, 1), y.flatten(), torch.arange(y.numel()) % (2 * len(X)))


def with_gap(X, y):
    return tlr.fit(X, y.index_fill(1, torch.tensor(0), NAN), weights=y.abs(), nan_policy="omit")


# The rows and features of a problem, the call, and its most launches and waits.
CALLS = {
    "few features": ((24, 3), tlr.fit, 2, 1),
    "more features": ((40, 12), tlr.fit, 2, 1),
    "float64": ((24, 3), lambda X, y: tlr.fit(X, y.double()), 5, 1),
    "weights and gaps": ((24, 3), with_gap, 5, 1),
    "wide": ((6, 40), tlr.fit, 2, 1),
    "many targets": ((24, 3), lambda X, y: tlr.fit(X[:1], y.repeat(16, 1)), 8, 1),
    "low rank": ((24, 3), lambda X, y: tlr.fit(X[..., [0, 1, 1]], y), 36, 3),
    "backward": ((24, 3), backward, 16, 2),
    "fit and predict": ((24, 3), lambda X, y: tlr.fit(X, y).predict(X), 3, 1),
    "fit and r2": ((24, 3), lambda X, y: tlr.fit(X, y).r2(X, y), 5, 2),
    "groups": ((24, 2), groups, 24, 1),
    "rolling": ((24, 1), lambda X, y: tlr.fit_rolling(X, y, 8), 2, 1),
    "stream": ((1400, 2), lambda X, y: tlr.Accumulator().update(X, y), 6, 1),
    "ridge_cv": ((24, 3), lambda X, y: tlr.ridge_cv(X, y, [0.1, 10.0]), 60, 3),
    "lasso and bounds": ((24, 3), lambda X, y: tlr.fit(X, y, lasso=1.0, bounds=(0, None)), 1250, 4),
    "unmixing": ((24, 3), lambda X, y: tlr.fit(X[:1], y, intercept=False, bounds=(0, None)), 1250, 4),
    "lasso_cv": ((24, 3), lambda X, y: tlr.lasso_cv(X, y, 3, folds=2), 3700, 7),
    "summarize": ((24, 3), lambda X, y: tlr.summarize(X, y, cov="HC3").stderr, 60, 2),
    "logistic": ((48, 2), lambda X, y: tlr.fit_logistic(X, y > 0), 125, 5),
    "32 steps of the perceptron": ((48, 2), lambda X, y: tlr.fit_perceptron(X, y > 0, max_steps=32), 510, 7),
    "16 steps of descent": ((24, 3), lambda X, y: tlr.fit(X, y, solver=tlr.GradientDescent(16)), 480, 1),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_keeps_to_its_launches_and_waits(guarded_device, monkeypatch, name):
    from torchlinreg.kernels.cuda import guard

    if guarded_device.type == "cuda":
        pytest.skip("the GPU counts its own waits")
    monkeypatch.setattr(guard, "launch", lambda _, *a, **c: guard.launch_unchecked(*a, **c))  # as once trusted
    shape, call, most_launches, most_waits = CALLS[name]
    X, y, counts = randn(2, *shape, dtype=F32), randn(2, shape[0], dtype=F32), []
    for data in (X, y), (X.repeat(2, 1, 1), y.repeat(2, 1)):
        with Watch() as watch:
            call(*data)
        counts.append((len(watch.launches), len(watch.waits)))
    assert counts[0] == counts[1] and not watch.loops
    assert len(watch.launches) <= most_launches and len(watch.waits) <= most_waits, (watch.launches, watch.waits)
