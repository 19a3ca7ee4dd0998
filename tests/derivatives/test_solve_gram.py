"""`Backend.solve_gram` on the CPU, against the inverse of the Gram matrix in plain torch."""

import pytest
import torch

from tests.reference import F32, F64, NAN, assert_close, randn
from torchlinreg import kernels
from torchlinreg.inputs.arguments import to_problem
from torchlinreg.problem.statistics import GramFactor, RightSides


def assert_solves(backend, device, count, rows, features, sides, intercept, dtype):
    """Problem 0 has a repeated column and no ridge, and the others some absent rows."""
    X, weights = (randn(count, rows, features) + 5 * intercept).to(dtype), torch.rand(count, rows, dtype=F64)
    X[0, :, -1], X[1:, 2], weights[1:, 2] = X[0, :, 0] * (features > 1), NAN, 0
    ridges, centre = torch.arange(count, dtype=F64) / 4, (randn(count, features + 3) + 5)[:, :features] * intercept
    vectors, out = randn(count, sides, 1 + features), GramFactor.empty(count, features, device)
    problem, _ = to_problem(
        *(t.to(device) for t in (X, torch.zeros_like(X[..., 0]), weights)), intercept=intercept, ridge=ridges.to(device)
    )
    solved, certified = kernels.load(backend).solve_gram(
        problem, RightSides(centre.to(device), vectors.to(device)), out
    )
    assert certified.tolist() == [False] + [True] * (count - 1)

    X, weights, out = X[1:].double().nan_to_num(), weights[1:, :, None], GramFactor(*(t[1:].cpu() for t in out))
    penalty, total = torch.eye(features) * ridges[1:, None, None], weights.sum(1, keepdim=True)
    mean = weights.mT @ X / total * intercept
    R = torch.linalg.cholesky((X - mean).mT @ (weights * (X - mean)) + penalty, upper=True)
    scales = (R.square().sum(1, keepdim=True) + total * out.origin.square()).sqrt()
    wanted = mean, total, scales, R, torch.linalg.solve_triangular(R, torch.eye(features, dtype=F64), upper=True)
    for found, want in zip((out.origin + out.drift, *out[2:]), wanted, strict=True):
        assert_close(found, want, 1e-11)
    A, first = torch.cat([torch.ones_like(weights), X - centre[1:, None]], 2), 1 - intercept
    gram = A.mT @ (weights * A) + torch.nn.functional.pad(penalty, (1, 0, 1, 0))
    assert_close(solved[1:, :, first:].cpu() @ gram[:, first:, first:], vectors[1:, :, first:], 1e-10)
    assert intercept or not solved[1:, :, 0].any()


@pytest.mark.parametrize("intercept, dtype", [(True, F32), (False, F64)])
@pytest.mark.parametrize(
    "backend, kernel, sizes",
    [
        ("portable", None, (3, 29, 4, 2)),
        ("cpu", "invert_batch", (61, 23, 1, 1)),
        ("cpu", "invert_batch", (61, 47, 11, 3)),
        ("cpu", "write_panel", (2, 29, 3, 1)),
        ("cpu", "write_panel", (2, 301, 53, 29)),
    ],
)
def test_factors_and_solutions(launched, backend, kernel, sizes, intercept, dtype):
    assert_solves(backend, torch.device("cpu"), *sizes, intercept, dtype)
    assert kernel in launched if kernel else not launched
