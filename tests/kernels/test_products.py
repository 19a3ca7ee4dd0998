"""`matmul` and `held_out_errors` follow their definitions on the CPU, and stay inside their arrays."""

import sys

import pytest
import torch

from tests.kernels.cpu.test_bounds import GUARDED
from tests.reference import F32, F64, NAN, assert_close, randn
from tests.runtime.test_process import run_python
from torchlinreg import kernels
from torchlinreg.inputs.arguments import to_problem
from torchlinreg.problem.ridge_path import LeaveOneOut, RidgePath


def ridge_path_case(rows, features, targets, ridges, dtype, weighted, one_out, device="cpu"):
    """The arguments of `held_out_errors` for two problems, and its result."""
    X, y, rank = randn(2, rows, features, dtype=dtype), randn(2, rows, targets, dtype=dtype), max(1, features - 1)
    weights = torch.rand(2, rows, dtype=F64) * (torch.arange(rows) != 1) if weighted else torch.ones(2, rows, dtype=F64)
    path = RidgePath(
        *randn(2, 2, features + targets), randn(2, rank, features) / features,
        torch.rand(2, ridges, rank, dtype=F64) / rank / 20, randn(2, targets, rank),
    )  # fmt: skip
    z, t = (torch.cat([X, y], 2) - path.shift[:, None] - path.drift[:, None]).split([features, targets], 2)
    scores, share, least = z @ path.basis.mT, torch.rand(2, 1, dtype=F64) / 10, torch.zeros(2, ridges, dtype=F64)
    residuals = t[:, None] - torch.einsum("bnr,bar,bkr->bank", scores, path.filters, path.cross)
    if one_out:
        residuals /= 1 - (weights[:, None] * (share[..., None] + path.filters @ scores.square().mT))[..., None]
        least[1, 0], residuals[1, 0] = 1.0, NAN
    wanted = (residuals.square() * weights[:, None, :, None]).sum(2)
    if weighted:
        X[:, 1] = y[:, 1] = NAN
    problem, _ = to_problem(X.to(device), y.to(device), weights.to(device) if weighted else None)
    path, leverages = RidgePath(*(t.to(device) for t in path)), LeaveOneOut(share.to(device), least.to(device))
    return (problem, path, leverages if one_out else None), wanted


@pytest.mark.parametrize("name", ["cpu", "portable"])
@pytest.mark.parametrize("weighted, one_out", [(False, True), (True, False), (True, True)])
@pytest.mark.parametrize(
    "sizes", [(3, 1, 1, 1, F32), (101, 9, 11, 5, F64), (9001, 13, 1, 10, F32), (50, 3, 301, 3, F32)]
)
def test_held_out_errors(launched, name, sizes, weighted, one_out):
    arguments, wanted = ridge_path_case(*sizes, weighted, one_out)
    assert_close(kernels.load(name).held_out_errors(*arguments), wanted, 1e-12)
    assert ("sum_errors" in launched) == (name == "cpu")


@pytest.mark.parametrize("by_columns", [False, True])
@pytest.mark.parametrize("rows, inner, columns", [(11, 131, 1099), (301, 70, 101)])
def test_matmul(launched, rows, inner, columns, by_columns):
    left, right = randn(2, inner, rows).mT, randn(2, inner, columns)
    right = right.mT.contiguous().mT if by_columns else right
    assert_close(kernels.load("cpu").matmul(left, right), left @ right, 1e-13)
    assert "multiply_block" in launched
    rounded = kernels.load("cpu").matmul(left, right.float(), torch.empty(2, rows, columns))
    assert torch.equal(rounded, kernels.load("cpu").matmul(left, right.float().double()).float())


PRODUCTS = """
    from torchlinreg.kernels.cpu.launch import held_out, matmul
    matmul.MIN_PRODUCTS = held_out.MIN_COMPRESSED = routing.MIN_PROJECTED = 0
    shapes = [(1, 5, 1, 1), (3, 37, 3, 2), (1, 5001, 2, 1), (1, 177, 19, 29), (2, 9, 12, 17), (1, 30, 10, 301)]
    for at_end, shape, by_columns in itertools.product((0, 1), shapes, (False, True)):
        batch, rows, features, targets = shape
        X, y = (empty(batch, rows, width).uniform_() for width in (features, targets))
        X, y = (t.view(batch, -1, rows).mT if by_columns else t for t in (X, y))
        for folds, weights in itertools.product((None, 2), (None, empty(batch, rows).uniform_())):
            assert tlr.ridge_cv(X, y, range(1, 10), folds=folds, weights=weights).cv_mse.isfinite().all()
            assert tlr.fit(X, y, weights=weights).coef.isfinite().all() if targets > 300 else True
    print("done")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")
def test_the_kernels_stay_inside_their_arrays():
    assert run_python(GUARDED + PRODUCTS) == "done"
