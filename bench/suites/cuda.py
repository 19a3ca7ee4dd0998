"""`fit` on a GPU, in float32. Errors are those of the worst checked problem's fitted values, relative to y."""

import os
from functools import partial

import numpy as np
import torch

import torchlinreg as tlr
from torchlinreg.kernels import CUDA_SWITCH

from ..cases import Case, Floor, Job
from .fit import CHECKED, Data, named, normal_cholesky, numpy_loop, torch_lstsq

DEVICE = "cuda"
LARGE, SMALL = 2**30, 2**28  # bytes of X and y; the peers that loop get the smaller


def sized(size, rows, features):
    """The shape of X that fills `size` bytes, with one problem if `rows` is None."""
    all_rows = -(-size // (4 * (features + 1)))
    return (all_rows, features) if rows is None else (-(-all_rows // rows), rows, features)


def random_problems(shape, deficient=False):
    """The reference is the pseudo-inverse of the float64 Gram matrix, which is ample for random data."""
    X = torch.randn(shape, device=DEVICE)
    if deficient:
        X[..., -1] = X[..., 0] + X[..., 1]
    y = X @ torch.randn(*shape[:-2], shape[-1], 1, device=DEVICE)
    y += 1 + 0.1 * torch.randn_like(y)
    A = torch.cat([X, torch.ones_like(y)], -1)

    def some(tensor):
        tensor = tensor if tensor.ndim == 3 else tensor[None]
        return tensor[:: max(1, len(tensor) // CHECKED)].to(DEVICE).double()

    design, targets = some(A), some(y)
    inverse = torch.linalg.pinv((design.mT @ design).cpu(), rtol=1e-10, hermitian=True).to(DEVICE)
    fitted = design @ (inverse @ (design.mT @ targets))

    def error(result):
        if result is None:  # the copy
            return 0.0
        if isinstance(result, tlr.LinearModel):
            result = torch.cat([result.coef, result.intercept[..., None, :]], -2)
        solution = some(result if torch.is_tensor(result) else torch.as_tensor(np.asarray(result)))
        return ((design @ solution - fitted).norm(dim=1) / targets.norm(dim=1)).max().item()

    return Job([X, y], error, Data(X, y, None, A))


def ours(back_end, solver="auto", from_host=False):
    def prepare(d):
        os.environ[CUDA_SWITCH] = back_end
        X, y = (d.X.cpu(), d.y.cpu()) if from_host else (d.X, d.y)
        return partial(tlr.fit, X, y, solver=solver, device=DEVICE if from_host else None)

    return prepare


def copy(d):
    """It reads half as many bytes as the data has, and writes as many again."""
    source = torch.randn((d.X.numel() + d.y.numel()) // 2, device=DEVICE)
    target = torch.empty_like(source)

    def call():
        target.copy_(source)

    return call


BACK_ENDS = {f"tlr {name}": ours(name) for name in ("triton", "portable")}
COMMON = BACK_ENDS | {"normal equations torch cholesky": normal_cholesky, "copy": copy}
LSTSQ = {"torch lstsq gels": torch_lstsq("gels")}
OTHERS = {f"tlr {solver}": ours("triton", solver) for solver in ("lstsq", "pinv", "gd")} | {
    "tlr from the host": ours("triton", from_host=True),
    "numpy lstsq": lambda d: partial(numpy_loop, d.A.cpu().numpy(), d.y.cpu().numpy()),
}
TOLERANCES = dict.fromkeys(BACK_ENDS | OTHERS, 2e-6) | {"tlr gd": 3e-3}

# (rows, features), with None for one tall problem
SHAPES = [
    (16, 3), (64, 6), (256, 8), (None, 4), (None, 8), (200, 12), (1000, 16), (None, 16),
    (200, 20), (512, 32), (None, 24), (400, 48), (2048, 64), (1000, 100), (4000, 128), (None, 128),
]  # fmt: skip


def case(shape, contenders, *floors, deficient=False):
    name, build = named(shape) + ", rank-deficient" * deficient, partial(random_problems, shape, deficient)
    floors = [Floor(label, "tlr triton", (peer,), ratio) for label, peer, ratio in floors]
    return Case(name, build, contenders, TOLERANCES, floors, DEVICE)


def cases():
    for rows, features in SHAPES:
        floors = [("D ≤ 32", "normal equations", 2) if features <= 32 else ("D ≤ 128", "normal equations", 1)]
        floors += [("D ≤ 16", "copy", 0.6)] * (features <= 16)
        yield case(sized(LARGE, rows, features), COMMON, *floors)
    yield case(sized(SMALL, 256, 16), COMMON | LSTSQ | OTHERS, ("N = 256", "torch lstsq", 10))
    yield case(sized(SMALL, 257, 16), COMMON | LSTSQ, ("N = 257", "torch lstsq", 100))
    yield case(sized(SMALL, 128, 8), BACK_ENDS | {"numpy lstsq": OTHERS["numpy lstsq"]}, deficient=True)


CASES = list(cases())
