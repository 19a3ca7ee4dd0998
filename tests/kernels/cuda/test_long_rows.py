"""The kernels for `residual_products` past the width that one program holds."""

import pytest

from tests.kernels.cuda.test_guard import slightly, spoil
from tests.kernels.test_many_features import awkward
from tests.reference import F32, F64, NAN, assert_close, randn
from torchlinreg import kernels


def products(device, rows=21, features=131, targets=1, dtype=F32, kind="plain"):
    """What the back end finds, and what is right."""
    problem, data, weights = awkward(rows, features, targets, dtype, kind, device)
    shift, fit = randn(2, features + targets), randn(2, targets, 1 + features) / features
    data[..., 1:] -= shift[:, None]
    terms, y = data.split([1 + features, targets], 2)
    found = kernels.load("cuda").residual_products(problem, shift.to(device), fit.to(device))
    return found, (weights * (y - terms @ fit.mT)).mT @ terms


@pytest.mark.parametrize(
    "sizes, kind",
    [((1, 129, 1, F32), "plain"), ((21, 132, 2, F32), "weights"), ((21, 192, 1, F64), "omit"),
     ((21, 131, 2, F64), "omit"), ((520, 130, 1, F32), "columns")],
)  # fmt: skip
def test_residual_products(triton_device, launches, sizes, kind):
    assert_close(*products(triton_device, *sizes, kind), 1e-11)
    assert launches == ["weigh_residuals", "sum_columns"]


@pytest.mark.parametrize("change", [slightly, lambda t: t.fill_(NAN)], ids=["off", "NaN"])
@pytest.mark.parametrize("kernel, position", [("weigh_residuals", -1), ("sum_columns", -1)])
def test_each_result_is_compared(guarded_device, monkeypatch, kernel, position, change):
    spoil(monkeypatch, kernel, position, change)
    with pytest.warns(RuntimeWarning, match=f"kernel {kernel} with"):
        assert_close(*products(guarded_device), 1e-11)


def test_right_results_are_trusted(guarded_device):
    from torchlinreg.kernels.cuda import guard

    assert_close(*products(guarded_device, kind="omit"), 1e-11)
    assert list(guard._verdicts.values()) == [True, True]
