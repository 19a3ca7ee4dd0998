"""The primitives that serve hundreds of features and more."""

import sys

import pytest
import torch

from tests.kernels.cpu.test_bounds import GUARDED
from tests.reference import F32, F64, NAN, assert_close, randn
from tests.runtime.test_process import run_python
from torchlinreg import kernels
from torchlinreg.inputs.arguments import to_problem
from torchlinreg.kernels.cpu.launch import rough_gram


def awkward(rows, features, targets, dtype, kind, device="cpu"):
    """Two problems, and their float64 [1 X y] and weights, with zeros in the absent rows."""
    X, y = randn(2, rows, features, dtype=dtype) + 3, randn(2, rows, targets, dtype=dtype) - 5
    weights = torch.rand(2, rows, dtype=F64) if kind in ("weights", "omit") else torch.ones(2, rows, dtype=F64)
    data, used = torch.cat([torch.ones_like(y[..., :1]), X, y], 2).double(), weights.clone()
    if kind == "weights":
        X[:, ::3], y[:, ::3], weights[:, ::3], used[:, ::3] = NAN, NAN, 0.0, 0.0
    if kind == "omit":
        X[:, ::5, -1], used[:, ::5] = NAN, 0.0
        if targets == 1:
            y[:, 1::7], used[:, 1::7] = NAN, 0.0
    X, y = X.to(device), y.to(device)
    X = X.mT.contiguous().mT if kind == "columns" else X
    given = weights.to(device) if kind in ("weights", "omit") else None
    problem, _ = to_problem(X, y, given, nan_policy="omit" if kind == "omit" else "raise")
    return problem, data, used[..., None]


@pytest.mark.parametrize("kind", ["plain", "weights", "omit", "columns"])
@pytest.mark.parametrize(
    "sizes, kernel",
    [((1, 96, 1, F32), "sum_residuals"), ((1301, 131, 1, F64), "sum_residuals"), ((77, 1003, 3, F64), "sum_residuals"),
     ((301, 131, 7, F32), "sum_rows")],
)  # fmt: skip
def test_residual_products_of_long_rows(launched, sizes, kernel, kind):
    (problem, data, weights), (_, features, targets, _) = awkward(*sizes, kind), sizes
    shift, fit = randn(2, features + targets), randn(2, targets, 1 + features) / features
    data[..., 1:] -= shift[:, None]
    terms, y = data.split([1 + features, targets], 2)
    wanted = (weights * (y - terms @ fit.mT)).mT @ terms
    assert_close(kernels.load("cpu").residual_products(problem, shift, fit), wanted, 1e-11)
    assert kernel in launched


@pytest.mark.parametrize("targets, compensated", [(1, False), (5, False), (1, True)])
def test_residual_products_need_no_room_for_a_gram_matrix(targets, compensated):
    X, y = torch.ones(3, 300_000), torch.ones(3, targets)
    shift, fit = torch.zeros(1, 300_000 + targets, dtype=F64), torch.zeros(1, targets, 300_001, dtype=F64)
    assert (kernels.load("cpu").residual_products(to_problem(X, y)[0], shift, fit, compensated) == 3).all()


def check_rough_gram(backend, problem, data, weights, may_merge):
    """The rough products and the true ones, with unit columns."""
    terms, shift = 1 + problem.features, data[:, 0, 1:].to(problem.dtype).double().clone()
    data[..., 1:] -= shift[:, None]
    found, wanted = backend.rough_gram(problem, shift.to(problem.device), may_merge), (weights * data).mT @ data
    assert_close(found.sums, wanted[:, 0], 1e-11)
    assert_close(found.squares, wanted.diagonal(0, 1, 2), 1e-11)
    assert found.rows.tolist() == weights.count_nonzero((1, 2)).tolist() and not found.products.triu(1).any()
    norms = wanted.diagonal(0, 1, 2).sqrt()
    return (t.cpu()[..., :terms] / norms[..., None] / norms[:, None, :terms] for t in (found.products, wanted))


@pytest.mark.parametrize("kind", ["plain", "weights", "omit", "columns"])
@pytest.mark.parametrize("sizes", [(33, 1, 1, F32), (2101, 94, 1, F64), (301, 95, 1, F32), (77, 131, 11, F32)])
def test_rough_gram(launched, sizes, kind):
    found, wanted = check_rough_gram(kernels.load("cpu"), *awkward(*sizes, kind), False)
    assert_close(found, wanted.tril(), 2e-3)  # each row has a factor near 1
    assert "multiply_panels" in launched


@pytest.mark.parametrize("kind", ["plain", "weights"])
def test_merged_rows_keep_their_products_on_average(monkeypatch, kind):
    monkeypatch.setattr(rough_gram, "rows_to_merge", lambda problem: 5)
    found, wanted = check_rough_gram(kernels.load("cpu"), *awkward(20_003, 9, 1, F32, kind), True)
    assert 2e-3 < (found - wanted.tril()).abs().max() < 0.1


LONG_ROWS = """
    from torchlinreg import kernels
    from torchlinreg.inputs.arguments import to_problem
    kernels.load("cpu").launch.rough_gram.rows_to_merge = lambda problem: 3
    shapes, cpu = [(1, 1, 96, 1), (2, 131, 101, 1), (1, 1030, 143, 3)], kernels.load("cpu")
    for at_end, shape, by_columns in itertools.product((0, 1), shapes, (False, True)):
        batch, rows, features, targets = shape
        X, y, weights = (empty(batch, rows, *n, dtype=torch.float64).uniform_() for n in ((features,), (targets,), ()))
        problem = to_problem(X.view(batch, -1, rows).mT if by_columns else X, y, weights)[0]
        shift = X.new_empty(batch, features + targets).uniform_()
        fit = X.new_empty(batch, targets, 1 + features).uniform_()
        assert cpu.residual_products(problem, shift, fit).isfinite().all()
        assert all(cpu.rough_gram(problem, shift, merge).products.isfinite().all() for merge in (False, True))
    print("done")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")
def test_the_kernels_stay_inside_their_arrays():
    assert run_python(GUARDED + LONG_ROWS) == "done"
