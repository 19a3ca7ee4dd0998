"""How many digits of the worst coefficient each library gets right, against an answer in rational arithmetic."""

import math

import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression

import torchlinreg as tlr
from tests.reference import conditioned, exact


def quintic(noise):
    """Like NIST's Wampler sets: each coefficient is 1, and the residuals are orthogonal to the powers of x."""
    X = torch.arange(25.0).double()[:, None] ** torch.arange(1, 6)
    sixth_difference = torch.tensor([1.0, -6, 15, -20, 15, -6, 1]).double().repeat(3)
    return X, 1 + X.sum(1) + noise * torch.nn.functional.pad(sixth_difference, (2, 2))


def unix_times():
    times = 1.8e9 + 60 * torch.arange(500.0).double()
    other, noise = torch.randn(2, 500).double()
    return torch.stack([times, other], 1), 1e-4 * (times - 1.8e9) + other + 0.1 * noise


def with_intercept(*arguments, **options):
    X, y = conditioned(*arguments, **options)
    return X, y + 1


PROBLEMS = {
    "A quintic, fitted exactly": lambda: quintic(0),
    "A quintic under large noise": lambda: quintic(1e6),
    "A trend in Unix times": unix_times,
    "500×8, κ = 1e3": lambda: with_intercept(500, 8, 1e3),
    "500×8, κ = 1e6": lambda: with_intercept(500, 8, 1e6),
    "500×8, κ = 1e9": lambda: with_intercept(500, 8, 1e9),
    "500×8, κ = 1e3, float32": lambda: with_intercept(500, 8, 1e3, torch.float32),
}


def with_ones(X):
    return torch.cat([torch.ones_like(X[:, :1]), X], 1)


def ours(X, y):
    model = tlr.fit(X, y)
    return [model.intercept, *model.coef]


def scikit_learn(X, y):
    model = LinearRegression(tol=0).fit(X.numpy(), y.numpy())
    return [model.intercept_, *model.coef_]


def normal_equations(X, y):
    A = with_ones(X)
    return torch.linalg.solve_ex(A.mT @ A, A.mT @ y).result


# Each peer's cut-off is switched off, which is the best for these problems of full rank.
SOLVERS = {
    "torchlinreg": ours,
    "NumPy": lambda X, y: np.linalg.lstsq(with_ones(X).numpy(), y.numpy(), rcond=1e-300)[0],
    "torch": lambda X, y: torch.linalg.lstsq(with_ones(X), y, driver="gels").solution,
    "scikit-learn": scikit_learn,
    "Normal equations": normal_equations,
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_digits(record, name):
    torch.manual_seed(0)
    X, y = PROBLEMS[name]()
    truth = exact(X, y)
    wanted, unit = np.r_[truth.intercept, truth.coef], torch.finfo(X.dtype).eps / 2
    errors = {label: np.abs(np.array([*map(float, f(X, y))]) / wanted - 1).max() for label, f in SOLVERS.items()}
    assert errors["torchlinreg"] <= (1e-6 if X.dtype is torch.float32 else 1e-13)
    digits = {label: f"{max(0, -math.log10(max(error, unit))):.1f}" for label, error in errors.items()}
    record("digits", {"case": name, **digits})
