"""The rank rule in every call: each column's own dtype, and steps of rounding."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchlinreg as tlr
from tests.reference import F32, assert_close, exact, randn
from tests.solvers.test_properties import seeded


def streamed(X, y, weights=None, size=150, **options):
    accumulator = tlr.Accumulator()
    for start in range(0, len(X), size):
        accumulator.update(*(None if t is None else t[start : start + size] for t in (X, y, weights)))
    return tlr.Accumulator().load_state_dict(accumulator.state_dict()).fit(**options)


def projected(X, y, **options):
    model = tlr.fit(X, y[:, None].expand(-1, 3000), **options)
    return model.coef[:, 0], model.rank.flatten()[0]


def of_model(fit):
    def call(*data, **options):
        model = fit(*data, **options)
        return model.coef, model.rank

    return call


# Each gives the slopes and the rank of all the rows.
CALLS = {
    "fit": of_model(tlr.fit),
    "lstsq": of_model(lambda *data, **options: tlr.fit(*data, solver="lstsq", **options)),
    "many targets": projected,
    "groups": of_model(lambda X, y, **options: tlr.fit_groups(X, y, torch.zeros(len(y), dtype=int), **options)[0]),
    "windows": of_model(lambda X, y, **options: tlr.fit_rolling(X, y, **options)[-1]),
    "stream": of_model(streamed),
    "recorded": of_model(lambda X, y, **options: tlr.fit(X, y.clone().requires_grad_(), **options)),
    "cross-validation": of_model(lambda X, y, **options: tlr.ridge_cv(X, y, [0.0], **options)),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def mixed_frame(rows=200):
    """Only rounding tells `x` from `tenth`, and `second` would be constant in float32. Also the two real columns."""
    x, second = randn(rows, dtype=F32).numpy(), 1_700_000_000 + np.arange(rows)
    frame = pd.DataFrame({"x": x, "tenth": x * np.float32(0.1), "second": second})
    return frame, torch.tensor(np.c_[x, second]), 2 * torch.tensor(x) + 0.05 * torch.arange(rows) + randn(rows)


@every_call
def test_each_column_has_the_cutoff_of_its_dtype(call):
    frame, real, y = mixed_frame()
    (coef, rank), (slope, trend) = call(frame, y), exact(real, y).coef
    assert rank == 2
    assert_close(coef.detach(), [slope / 1.01, slope / 10.1, trend], 1e-6)


def test_mixed_dtypes_in_the_other_results():
    frame, real, y = mixed_frame()
    labels = y + 3 * randn(200) > 5
    for results in (
        lambda X: tlr.ridge_cv(X, y, [0.0]).cv_mse,
        lambda X: tlr.ridge_cv(X, y, [0.0], folds=4).cv_mse,
        lambda X: tlr.fit_logistic(X, labels).coef[-1],
        lambda X: tlr.summarize(X, y).stderr[-1],
        lambda X: tlr.fit(X, y, solver="gd").coef[-1],
        lambda X: torch.autograd.grad(tlr.fit(X, leaf := y.clone().requires_grad_()).coef[-1], leaf)[0],
        lambda X: torch.func.grad(lambda y: tlr.fit(X, y).coef[-1])(y),
    ):
        assert_close(results(frame), results(real), 1e-5)


@every_call
@settings(seeded, max_examples=8)
@given(exponent=st.integers(-30, 40), mantissa=st.integers(8, 2**23 - 16), sign=st.sampled_from([-1, 1]))
def test_ten_steps_are_a_column_and_two_steps_of_rounding_are_not(call, exponent, mantissa, sign):
    def column(steps):
        return (sign * 2.0 ** (exponent - 23) * (2**23 + mantissa + steps).double()).float()[:, None]

    X, y = column(torch.arange(10)), torch.arange(10.0).square()
    coef, rank = call(X, y)
    assert rank == 1
    assert_close(coef.detach() / torch.tensor(exact(X, y).coef), [1.0], 1e-6)
    assert call(column(torch.tensor([-2, 2, 1, -2, 2] * 2)), y)[1] == 0
