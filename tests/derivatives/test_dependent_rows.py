"""Gradients of wide problems whose rows depend on each other."""

import pytest
import torch

from tests.derivatives.test_gradients import assert_same_gradients, gradients, results
from tests.reference import F32, F64, randn
from torchlinreg.derivatives import inverse


@pytest.fixture
def by_qr(monkeypatch):
    """How many problems each call of QR got."""
    counts, inverse_root = [], inverse.orthogonal.inverse_root
    monkeypatch.setattr(
        inverse.orthogonal, "inverse_root", lambda part, *rest: counts.append(part.count) or inverse_root(part, *rest)
    )
    return counts


def by_pinv(X, y, weights):
    X, y, weights = X.double(), y.double(), weights.double()[..., None]
    x_mean, y_mean = ((t * weights).sum(-2, keepdim=True) / weights.sum(-2, keepdim=True) for t in (X, y))
    coef = torch.linalg.pinv((X - x_mean) * weights.sqrt(), rtol=1e-6) @ ((y - y_mean) * weights.sqrt())
    intercept = y_mean - x_mean @ coef
    return torch.cat([coef, intercept, intercept + coef.sum(-2, keepdim=True)], -2)


def problems(ranks, dtype, kappa=1.0):
    X = torch.stack([randn(12, rank) * kappa ** -torch.linspace(0, 1, rank) @ randn(rank, 50) for rank in ranks])
    data = X, randn(len(ranks), 12, 2), 0.5 + torch.rand(len(ranks), 12)
    return [t.to(dtype).requires_grad_() for t in data]


@pytest.mark.parametrize("dtype, tol", [(F32, 1e-5), (F64, 1e-10)])
@pytest.mark.parametrize("ranks", [[1, 4, 9], [12, 5, 12]], ids=["all", "some"])
def test_they_need_no_qr(fit, by_qr, ranks, dtype, tol):
    assert_same_gradients(results(fit), by_pinv, problems(ranks, dtype), tol)
    assert not by_qr


def test_an_ill_conditioned_one_goes_on_alone(fit, by_qr):
    inputs = [torch.cat(pair) for pair in zip(problems([5, 6], F64), problems([5], F64, 1e4), strict=True)]
    assert_same_gradients(results(fit), by_pinv, inputs, 1e-9)
    assert by_qr == [1]


def test_a_tiny_column_counts_as_the_rank_rule_says(fit, by_qr):
    X, y, weights = problems([4], F64)
    X = torch.cat([X, 1e-9 * randn(1, 12, 1)], 2)
    assert fit(X, y, weights=weights).rank.eq(5).all()
    # The results are linear in y.
    (dy,), out = gradients(lambda y: results(fit)(X.detach(), y, weights.detach()), [y]), results(fit)(X, y, weights)
    given = torch.randn(out.shape, dtype=F32, generator=torch.Generator().manual_seed(1))
    assert (dy * y).sum().item() == pytest.approx((out * given).sum().item(), rel=1e-6) and by_qr == [1]


def test_the_rounding_of_a_constant_column_moves_no_gradient(fit):
    X, y, weights = problems([4], F64)
    constant = torch.full((1, 12, 1), 1e4, dtype=F64)
    rounded = constant.nextafter(constant + torch.arange(12)[:, None] % 2)
    calls = (lambda y, c=c: results(fit)(torch.cat([X, c], 2), y, weights) for c in (rounded, constant))
    assert_same_gradients(*calls, [y], 1e-10)
