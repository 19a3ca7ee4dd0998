"""The Triton kernel that factors Gram matrices."""

import pytest

from tests.derivatives.test_solve_gram import assert_solves
from tests.kernels.cuda.test_guard import assert_falls_back, data, slightly, spoil
from tests.reference import F32, F64, NAN
from torchlinreg import kernels
from torchlinreg.inputs.arguments import to_problem
from torchlinreg.problem.statistics import GramFactor, RightSides


@pytest.mark.parametrize(
    "sizes, intercept, dtype",
    [((3, 9, 1, 1), True, F32), ((11, 19, 5, 2), False, F64), ((3, 37, 13, 1), True, F64), ((2, 70, 33, 2), True, F32)],
)
def test_factors_and_solutions(triton_device, triton_launched, sizes, intercept, dtype):
    assert_solves("cuda", triton_device, *sizes, intercept, dtype)
    assert triton_launched[-1] == "factor_sums"


def everything(X, y):
    (problem, _), out = to_problem(X, y), GramFactor.empty(len(X), X.shape[2], X.device)
    right = RightSides(X[:, 0].double(), X[:, 1:3, :1].double().repeat(1, 1, 1 + X.shape[2]))
    solved, certified = kernels.backend_for(problem).solve_gram(problem, right, out)
    return solved, certified.double(), out.origin + out.drift, *out[2:]


# The kernel's last tensors are those of the `GramFactor`, the solutions and the certificates.
@pytest.mark.parametrize("position", range(-8, 0))
def test_each_result_is_compared(guarded_device, launches, monkeypatch, position):
    spoil(monkeypatch, "factor_sums", position, (lambda drift: drift.fill_(NAN)) if position == -7 else slightly)
    assert_falls_back(launches, "factor_sums", "kernel factor_sums with", everything, *data(guarded_device))
