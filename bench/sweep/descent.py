"""`solver="gd"`, beside descents on autograd's gradients as a user would write them."""

from functools import partial

import torch

import torchlinreg as tlr

from .cases import build, draw
from .fit import centred
from .timing import race

TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-6}


def objective(case, A, b):
    def value(coef):
        errors = (A @ coef - b).square().sum()
        return errors + coef.square().sum() if case.option == "ridge" else errors

    return value, (A.mT @ b).norm(dim=-2, keepdim=True) * TOLERANCE[A.dtype] / 10


def conjugate(case, A, b):
    (value, limit), coef = objective(case, A, b), A.new_zeros(*A.shape[:-2], A.shape[-1], b.shape[-1])
    direction, before = torch.zeros_like(coef), 1.0
    for _ in range(100 + case.features):
        (gradient,) = torch.autograd.grad(value(coef.requires_grad_()), coef)
        squares = gradient.square().sum(-2, keepdim=True)
        if (squares <= limit**2).all():
            break
        direction, before = (squares / before).nan_to_num(0.0) * direction - gradient, squares
        curvature = (A @ direction).square().sum(-2, keepdim=True)
        curvature += direction.square().sum(-2, keepdim=True) if case.option == "ridge" else 0
        coef = coef.detach() + (squares / (2 * curvature)).nan_to_num(0.0) * direction
    return coef.detach()


def lbfgs(case, A, b):
    (value, limit), coef = objective(case, A, b), A.new_zeros(*A.shape[:-2], A.shape[-1], b.shape[-1])
    optimizer = torch.optim.LBFGS(
        [coef.requires_grad_()], max_iter=100, tolerance_grad=float(limit.min()), tolerance_change=0
    )

    def closure():
        optimizer.zero_grad()
        (loss := value(coef)).backward()
        return loss

    optimizer.step(closure)
    return coef.detach()


def has_same_coef(model, answer):
    coef = model.coef.reshape(answer[0].shape)
    return ((answer[0] - coef).norm(dim=-2) <= 3 * TOLERANCE[coef.dtype] * (1 + coef.norm(dim=-2))).all()


def measure(rng, numbers):
    case = draw(rng, numbers // 4, lambda case: case.rows > 2 * case.features + 5 and case.design != "ill")
    X, y, weights = build(case)
    X, y, options = case.held(X), case.held(y), dict(weights=weights, nan_policy=case.nan_policy)
    fit = partial(tlr.fit, X, y, ridge=float(case.option == "ridge"), solver="gd", **options)
    solvers = {"torch conjugate": conjugate} | ({"torch LBFGS": lbfgs} if case.batch * case.targets == 1 else {})
    peers = {name: partial(centred, partial(solve, case), case, X, y, weights) for name, solve in solvers.items()}
    yield from race("gradient descent", case, fit, peers, has_same_coef)
