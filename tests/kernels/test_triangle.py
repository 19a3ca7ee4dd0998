"""`Backend.triangle` beside the rows themselves."""

import pytest
import torch

from tests.reference import F64, NAN, assert_close, randn
from torchlinreg import kernels
from torchlinreg.inputs.arguments import to_problem


def assert_stands_for(found, X, y, weights, intercept, tol=1e-13):
    """X (b, N, D), y (b, N, K) and the weights (b, N) are on the host, and hold zeros in absent rows."""
    found, features = found._make(field.cpu() for field in found), X.shape[2]
    data, weights = torch.cat([X, y], 2).double(), weights.double()
    total = weights.sum(1)
    data = data - found.origin[:, None]
    mean = (weights[:, None] @ data / total[:, None, None]).nan_to_num() * intercept
    rows = (data - mean) * weights.sqrt()[..., None]
    norms = rows.norm(dim=1, keepdim=True).clamp(min=1e-300)
    rows, factor, residual = rows / norms, found.factor / norms, found.residual / norms[:, 0, features:]
    assert_close(factor[..., :features].mT @ factor, rows[..., :features].mT @ rows, tol)
    assert_close(factor[..., features:].square().sum(1) + residual**2, rows[..., features:].square().sum(1), tol)
    assert torch.equal(found.factor, found.factor.triu()) and torch.equal(found.rows, weights.count_nonzero(1))
    assert ((found.drift - mean[:, 0]).abs() * total.sqrt()[:, None] <= tol * norms[:, 0]).all()
    assert_close(found.weight, total, tol)
    assert_close(found.pair_weight, (total - weights.square().sum(1) / total).nan_to_num(), tol)
    assert_close(found.log_weight, weights.where(weights > 0, 1.0).log().sum(1), tol)


@pytest.mark.parametrize("name", ["cpu", "portable"])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    "count, rows, features, targets", [(3, 2, 3, 1), (2, 300, 8, 9), (1, 9001, 5, 12), (1, 700, 130, 3), (2, 40, 0, 2)]
)
def test_a_triangle_stands_for_its_rows(launched, name, intercept, count, rows, features, targets):
    X, y, weights = randn(count, rows, features) + 9, randn(count, rows, targets), randn(count, rows).mul(3).exp()
    weights[:, 3::5] = 0
    problem, _ = to_problem(X, y.masked_fill(weights[..., None] == 0, NAN), weights, intercept=intercept)
    assert_stands_for(kernels.load(name).triangle(problem), X, y, weights, intercept)
    assert name == "portable" or ("reduce_in_turn" if features > 100 else "reduce_segment") in launched


@pytest.mark.parametrize("name", ["cpu", "portable"])
@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
def test_a_small_residual_keeps_its_digits(name, scale):
    X = torch.randint(-9, 10, (1500, 3)).double().repeat(2, 1)
    errors = torch.ones(3000, dtype=F64) * 2.0**-30
    errors[1500:] *= -1
    weights = torch.full((3000,), scale**0.7, dtype=F64)
    found = kernels.load(name).triangle(to_problem(X, (X.sum(1) + errors) * scale, weights)[0])
    assert_close(found.residual / (errors.norm() * scale**1.35), [[1.0]], 1e-6)
    assert_close(found.log_weight, weights.log().sum()[None], 1e-13)
