"""Forward plus backward through `fit`, and through `mse` of a fixed model, beside the same by hand."""

from functools import partial

import torch

import torchlinreg as tlr

from .cases import TENSORS, build, draw
from .fit import RIGHT, by_hand, centred, solvers
from .timing import race

# The backward passes of torch's `lstsq` and `pinv` may make N x N matrices, which soon take all the memory.
MAX_SQUARES = 10**8


def has_same_gradient(ours, theirs):
    return (ours - theirs).norm() <= 10 * RIGHT[ours.dtype] * ours.norm()


def suits(case):
    return case.holder in TENSORS and case.dtype.itemsize > 2 and case.option != "omit"


def measure(rng, numbers):
    case = draw(rng, numbers // 4, suits)
    X, y, weights = build(case)
    fit = partial(tlr.fit, X.requires_grad_(), y, weights=weights, ridge=float(case.option == "ridge"))

    def step(loss):
        return torch.autograd.grad(loss().square().sum(), X)[0]

    unfit = ["torch gelsy", "torch gelsd"]
    if case.batch * case.rows**2 > MAX_SQUARES:
        unfit += ["torch gels", "torch pinv"]
    peers = {
        name: partial(step, lambda solve=solve: centred(solve, case, X, y, weights)[0])
        for name, solve in solvers(case).items()
        if name.startswith("torch") and name not in unfit
    }
    yield from race("fit and backward", case, partial(step, lambda: fit().coef), peers, has_same_gradient)
    with torch.no_grad():
        model, y = fit(), y + 1
    peer = partial(step, by_hand(case, model, X, y, weights)["mse"])
    ours = partial(step, partial(model.mse, X, y, weights=weights))
    yield from race("mse and backward", case, ours, {"torch by hand": peer}, has_same_gradient)
