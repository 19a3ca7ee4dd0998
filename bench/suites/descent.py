"""Gradient descent beside the closed form, in float32. Errors are those of the coefficients, relative to their norm."""

from functools import partial

import numpy as np
import torch
from scipy.fft import idct

import torchlinreg as tlr

from ..cases import Case, Floor, Job

SHAPES = (1000, 300), (3300, 1000), (6500, 2000), (13_000, 4000)
CONDITIONS = 4, 16, 64
ADAM_STEPS, ADAM_RATE = 60, 0.05


def job(X, y, coef):
    def error(result):
        found = result.coef if isinstance(result, tlr.LinearModel) else torch.as_tensor(result)
        return ((found - coef).norm() / coef.norm()).item()

    return Job([X, y], error, (X, y))


def conditioned(rows, features, kappa):
    """Singular values that are evenly spaced on a log scale, the hardest kind for a descent, and a known answer.

    Cosine transforms give the singular vectors. The constant one is left to the intercept, and the noise lies along
    those that X does not use.
    """
    right = torch.from_numpy(idct(np.eye(features, dtype=np.float32), norm="ortho"))[torch.randperm(features)]
    values = kappa ** -torch.linspace(0, 1, features)
    used, coef = 1 + torch.randperm(rows - 1)[:features], torch.randn(features)
    X, y = torch.zeros(rows, features), torch.randn(rows) / 10
    X[used] = right * (values * (rows / values.square().mean()) ** 0.5)[:, None]
    y[used] = X[used] @ coef
    X, y = (torch.from_numpy(idct(t.numpy(), axis=0, norm="ortho", overwrite_x=True, workers=-1)) for t in (X, y))
    return job(X, y, coef)


def after_adam(rows, features):
    X = torch.randn(rows, features)
    y = X @ torch.randn(features) + torch.randn(rows)
    return job(X, y, linear_loop((X, y))())


def ours(solver):
    return lambda data: partial(tlr.fit, *data, solver=solver)


def numpy_normal_equations(data):
    A, y = torch.cat([data[0], torch.ones_like(data[0][:, :1])], 1).numpy(), data[1].numpy()
    return lambda: np.linalg.solve(A.T @ A, A.T @ y)[:-1]


def linear_loop(data):
    def train():
        layer = torch.nn.Linear(data[0].shape[1], 1)
        optimizer = torch.optim.Adam(map(torch.nn.init.zeros_, layer.parameters()), lr=ADAM_RATE)
        for _ in range(ADAM_STEPS):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(layer(data[0])[:, 0], data[1]).backward()
            optimizer.step()
        return layer.weight.detach()[0]

    return train


PATHS = {"tlr gd": ours("gd"), "tlr auto": ours("auto"), "normal equations numpy": numpy_normal_equations}
ADAM = {
    "tlr Adam": ours(tlr.GradientDescent(ADAM_STEPS, optimizer=partial(torch.optim.Adam, lr=ADAM_RATE))),
    "nn.Linear loop": linear_loop,
}


def name_of(shape, kappa):
    return f"{shape[0]:,}×{shape[1]:,}, κ = {kappa}"


def race(shape, kappa):
    has_floor = (shape, kappa) == (SHAPES[-1], CONDITIONS[0])
    floors = [Floor(f"gradient descent, {name_of(shape, kappa)}", "tlr gd", ("tlr auto",), 3)] * has_floor
    tolerances = {"tlr gd": 1e-3, "tlr auto": 1e-4}  # rounding the data has moved the answer a little
    return Case(name_of(shape, kappa), partial(conditioned, *shape, kappa), PATHS, tolerances, floors)


def adam(shape):
    floor = Floor(f"{ADAM_STEPS} Adam steps", "tlr Adam", ("nn.Linear loop",), 0.8)
    return Case(f"{floor.label}, {shape[0]:,}×{shape[1]:,}", partial(after_adam, *shape), ADAM, 1e-3, [floor])


CASES = [*(race(shape, kappa) for shape in SHAPES for kappa in CONDITIONS), adam((13_000, 4000)), adam((21_000, 1500))]
