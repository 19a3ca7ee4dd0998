"""`Backend.sum_scores`, against its definition in plain torch."""

import pytest
import torch

from tests.reference import F32, F64, NAN, assert_close, randn
from torchlinreg import kernels
from torchlinreg.inputs.arguments import to_problem
from torchlinreg.kernels import routing
from torchlinreg.problem.statistics import WhitenedFit


def assert_sums_scores(backend, device, count, rows, features, targets, intercept, power, dtype):
    """With any fit and a matrix that is not triangular. Row 1 is absent, and row 2 has a leverage above 1."""
    X, y, weights = (
        randn(count, rows, features).to(dtype),
        randn(count, rows, targets).to(dtype),
        torch.rand(count, rows),
    )
    origin, drift = 0.1 * intercept * randn(2, count, 1, features)
    coef, centre = randn(2, count, targets, features)
    level, unit = randn(count, targets, 2), 1 + torch.rand(count, targets, 1, dtype=F64)
    centre, level[..., 0] = centre * intercept, level[..., 0] * intercept
    fit = WhitenedFit(
        coef,
        centre,
        level,
        unit,
        origin,
        drift,
        9 + randn(count, 1, 1),
        randn(count, features, features) / 16 / features,
    )
    X[:, 2], weights[:, 1], weights[:, 2] = 1e4 * X[:, 2], 0, 1

    root = weights.double().sqrt()[..., None]
    u = root * torch.cat([intercept * fit.weight.rsqrt().expand(-1, rows, 1), (X - origin - drift) @ fit.inverse], 2)
    residuals = (
        root * (y - level.sum(-1)[:, None] - ((X[:, :, None] - centre[:, None]) * coef[:, None]).sum(-1)) / unit.mT
    )
    slack = 1 - u.square().sum(-1, keepdim=True)
    unseen = (slack < 0) & (power > 0)
    scores = (residuals / slack.abs() ** (power / 2) * ~unseen)[..., None] * u[:, :, None]

    X[:, 1] = NAN
    problem, _ = to_problem(X.to(device), y.to(device), weights.to(device), intercept=intercept)
    fit, out = WhitenedFit(*(t.to(device) for t in fit)), torch.empty_like(scores, device=device)
    sums, with_rows = (kernels.load(backend).sum_scores(problem, fit, power, given) for given in (None, out))
    assert_close(sums.meat.cpu(), torch.einsum("bnki,bnkj->bkij", scores, scores), 1e-11)
    assert_close(out.cpu(), scores, 1e-11)
    for found in sums, with_rows:
        assert_close(found.errors.cpu(), residuals.square().sum(1), 1e-11)
        assert_close(found.blind[:, 0].cpu(), (u * unseen).mT @ u, 1e-11)
    assert bool(sums.blind.any()) == (power > 0) and not with_rows.meat.any()


@pytest.mark.parametrize("intercept, power, dtype", [(True, 0, F64), (False, 1, F64), (True, 2, F32)])
@pytest.mark.parametrize("sizes", [(19, 13, 1, 3), (3, 203, 6, 2), (1, 5, 2, 1), (1, 3001, 11, 1)])
@pytest.mark.parametrize("backend", ["portable", "cpu"])
def test_scores_and_their_sums(launched, monkeypatch, backend, sizes, intercept, power, dtype):
    monkeypatch.setattr(routing, "THREAD_COST", 2000)
    assert_sums_scores(backend, torch.device("cpu"), *sizes, intercept, power, dtype)
    assert ("sum_scores" in launched) == (backend == "cpu")
