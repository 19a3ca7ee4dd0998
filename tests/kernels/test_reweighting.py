"""The working targets and weights of a Newton step: the formulas against autograd, and the kernels against those."""

import pytest
import torch
from torch.nn.functional import huber_loss, softplus

from tests.reference import INF, NAN, assert_close, randn
from torchlinreg import kernels
from torchlinreg.problem.loss import Huber, Logistic, Poisson

VALUES = {
    Logistic: lambda scores, y, offset: softplus(-(scores + offset) * y, threshold=100),
    Poisson: lambda scores, y, offset: (scores + offset).exp() - y * scores,
    Huber: lambda scores, y, delta: huber_loss(scores / delta, y / delta, reduction="none") * delta**2,
}


def loss_and_targets(kind, count, rows, full=True):
    y = randn(count, rows, 1)
    if kind is Huber:
        return Huber(torch.rand(count if full else 1, 1, 1).double() + 0.5), y
    return kind(randn(count, rows, 1) if full else None), y.sign() if kind is Logistic else torch.poisson(y.exp())


def assert_agrees_with_torch(backend, device, kind, count, rows, full):
    (loss, y), scores = loss_and_targets(kind, count, rows, full), 10 * randn(count, rows, 1)
    scores[0, :4, 0], previous, weights = torch.tensor([800, -800, 40, 0]), None, None
    if full:
        previous, weights = scores + randn(count, rows, 1), torch.rand_like(scores)
        scores[1, :3, 0], weights[1, :3] = torch.tensor([NAN, INF, 1e9]), 0
    inputs = scores, previous, y, weights
    moved = (t if t is None else t.to(device) for t in inputs)
    found = kernels.load(backend).reweight(loss.map(lambda t: t.to(device)), *moved)
    for ours, wanted, least in zip(
        found, kernels.load("portable").reweight(loss, *inputs), (1e-14, 1e-299, 0), strict=True
    ):
        torch.testing.assert_close(ours.cpu(), wanted, rtol=1e-12, atol=least, equal_nan=True)


@pytest.mark.parametrize("kind", VALUES)
def test_the_parabola_touches_the_loss(kind):
    (loss, y), scores = loss_and_targets(kind, 3, 50), randn(3, 50, 1).requires_grad_()
    (slopes,) = torch.autograd.grad(VALUES[kind](scores, y, loss.parameter).sum(), scores, create_graph=True)
    steps, curvatures = loss.step(scores.detach(), y)
    assert_close(steps * curvatures, -slopes.detach())
    assert_close(curvatures, torch.autograd.grad(slopes.sum(), scores)[0], 2 / loss.reach)


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("count, rows, full", [(17, 5, False), (5, 33, True), (2, 9001, True)])
def test_the_cpu_kernel(kind, count, rows, full, launched):
    assert_agrees_with_torch("cpu", "cpu", kind, count, rows, full)
    assert f"reweight_{kind.__name__.lower()}" in launched
