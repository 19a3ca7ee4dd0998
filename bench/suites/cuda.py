"""`fit` on a GPU, in float32. Errors are those of the worst checked problem's fitted values, relative to y."""

from functools import partial

import numpy as np
import torch

import torchlinreg as tlr

from ..cases import SHRINK, Case, Floor, Job
from .fit import CHECKED, Data, named, normal_cholesky, ours, torch_lstsq

DEVICE = "cuda"
LARGE, SMALL = 2**30 // SHRINK, 2**28 // SHRINK  # bytes of X and y; the peers that loop get the smaller


def sized(size, rows, features):
    """The shape of X that fills `size` bytes, with one problem if `rows` is None."""
    all_rows = max(-(-size // (4 * (features + 1))), 4 * features)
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


def copy(d):
    """It reads half as many bytes as the data has, and writes as many again."""
    source = torch.randn((d.X.numel() + d.y.numel()) // 2, device=DEVICE)
    target = torch.empty_like(source)

    def call():
        target.copy_(source)

    return call


BACK_ENDS = {f"tlr {name}": ours("auto") for name in ("triton", "portable")}  # the name selects the back end
COMMON = BACK_ENDS | {"normal equations torch cholesky": normal_cholesky, "copy": copy}
LSTSQ = {"torch lstsq gels": torch_lstsq("gels")}
TOLERANCE = 2e-6

# (rows, features), with None for one tall problem
SHAPES = [
    (16, 3), (64, 6), (256, 8), (None, 4), (None, 8), (200, 12), (1000, 16), (None, 16),
    (200, 20), (512, 32), (None, 24), (400, 48), (2048, 64), (1000, 100), (4000, 128), (None, 128),
]  # fmt: skip


def case(shape, contenders, *floors, deficient=False, tolerance=TOLERANCE):
    name, build = named(shape) + ", rank-deficient" * deficient, partial(random_problems, shape, deficient)
    floors = [Floor(label, "tlr triton", (peer,), ratio) for label, peer, ratio in floors]
    return Case(name, build, contenders, tolerance, floors, DEVICE)


def cases():
    """`lstsq` loops over problems of more than 256 rows, so it gets only the last case of those."""
    for rows, features in SHAPES:
        floors = [("D ≤ 32" if features <= 32 else "D ≤ 128", "normal equations", 2)]
        floors += [("D ≤ 16", "copy", 0.6)] * (features <= 16)
        yield case(sized(LARGE, rows, features), COMMON | (LSTSQ if rows and rows <= 256 else {}), *floors)
    yield case(sized(SMALL, 256, 16), COMMON | LSTSQ, ("N = 256", "torch lstsq", 10))
    yield case(sized(SMALL, 257, 16), COMMON | LSTSQ, ("N = 257", "torch lstsq", 100))


CASES = list(cases())
