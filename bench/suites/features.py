"""One fit with hundreds or thousands of features, of condition number 100. Errors are the worst target's slopes'."""

from functools import lru_cache, partial

import numpy as np
import torch

import torchlinreg as tlr

from ..cases import Case, Floor, Job

CHECKED = 16  # targets of each case whose answers are checked
# Past so many products torch's normal equations are left out: they take four times as long as NumPy's, which
# multiply only one triangle.
MAX_TORCH_PRODUCTS = 2 * 10**10


@lru_cache(maxsize=1)
def problem(rows, features, targets):
    """The design with a column of ones, the targets, and the slopes by refined float64 normal equations."""
    mix = torch.linalg.qr(torch.randn(features, features)).Q * torch.logspace(0, -2, features)
    A = np.ones((rows, features + 1), np.float32)
    np.matmul(torch.randn(rows, features).numpy(), mix.numpy().T, out=A[:, :-1])
    y = A @ torch.randn(features + 1, targets).numpy() + torch.randn(rows, targets).numpy()
    design, some = A.astype(np.float64), y[:, :CHECKED].astype(np.float64)
    factor, solution = torch.linalg.cholesky(torch.from_numpy(design.T @ design)), np.zeros_like(some[: features + 1])
    for _ in range(2):
        solution += torch.cholesky_solve(torch.from_numpy(design.T @ (some - design @ solution)), factor).numpy()
    return torch.from_numpy(A), torch.from_numpy(y), solution[:-1]


def job(shape, dtype):
    A, y, wanted = problem(*shape)
    A, y, X = A.to(dtype), y.to(dtype), A[:, :-1].to(dtype).contiguous()

    def error(result):
        slopes = np.asarray(result)[: X.shape[1], :CHECKED]
        return float((np.linalg.norm(slopes - wanted, axis=0) / np.linalg.norm(wanted, axis=0)).max())

    return Job([X, y], error, (X, y, A))


def ours(data):
    return lambda: tlr.fit(*data[:2]).coef


def normal_equations(data, library):
    y, A = (t.numpy() if library is np else t for t in data[1:])
    return lambda: library.linalg.solve(A.T @ A, A.T @ y)


def cases(shape, label, floors):
    """`floors` are for float32 and float64. The peers get the column of ones for free."""
    rows, features, targets = shape
    contenders = {"tlr": ours, "normal equations, NumPy": partial(normal_equations, library=np)}
    if rows * features**2 <= MAX_TORCH_PRODUCTS:
        contenders["normal equations, torch"] = partial(normal_equations, library=torch)
    name = f"{rows:,}×{features:,}" + f", {targets} targets" * (targets > 1)
    for dtype, tolerance, ratio in zip(("float32", "float64"), (1e-6, 1e-13), floors, strict=True):
        floor = Floor(f"{label or name}, {dtype}", "tlr", ("normal equations",), ratio)
        yield Case(f"{name}, {dtype}", partial(job, shape, getattr(torch, dtype)), contenders, tolerance, [floor])


TALL = [(36_000, 430, 1), (42_000, 750, 2), (45_000, 1200, 1), (50_000, 1900, 1)]
CASES = [
    *(case for shape in TALL for case in cases(shape, "400 to 2,000 features, tall", (1.5, 1.5))),
    *cases((7000, 3000, 1), None, (0.9, 0.9)),
    *cases((18_000, 800, 900), None, (0.5, 0.9)),
]
