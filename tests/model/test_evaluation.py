"""The kernel behind `predict`, `residuals`, `mse` and `r2`, against their definitions."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchlinreg as tlr
from tests.reference import F32, F64, INF, NAN, assert_close, randn, rational
from tests.solvers.test_properties import seeded
from tests.solvers.test_routes import LAYOUTS
from torchlinreg import kernels
from torchlinreg.kernels import routing


def definitions(model, X, y, weights):
    predictions = X.double() @ model.coef.double() + model.intercept.double()[..., None, :]
    used = (weights[..., None] != 0) & (y - predictions).isfinite()
    share = weights.double()[..., None] * used
    share, residuals, y = share / share.sum(-2, keepdim=True), (y - predictions).where(used, 0), y.where(used, 0)
    mse, spread = (share * residuals**2).sum(-2), (share * (y - (share * y).sum(-2, keepdim=True)) ** 2).sum(-2)
    return predictions, mse, 1 - mse / spread


def check(batch, rows, features, targets, layout=None, dtype=F64, shared=False, gaps=False):
    model = tlr.fit(
        randn(1 if shared == "fit" else batch, 9, features, dtype=dtype),
        randn(batch, 9, targets, dtype=dtype),
        ridge=3.0,
    )
    X, y = randn(1 if shared else batch, rows, features, dtype=dtype), randn(batch, rows, targets, dtype=dtype)
    weights = torch.rand(batch, rows, 1, dtype=dtype) + 0.1
    if gaps:
        X[:, 3::5, -1], y[:, 4::7, 0], weights[:, 5::3], X[:, 5::3] = NAN, NAN, 0, INF
    predictions, mse, r2 = definitions(model, X, y, weights[..., 0])
    X, y, weights = (LAYOUTS[layout](t) if layout else t for t in (X, y, weights))
    options, tol = (
        dict(weights=weights[..., 0], nan_policy="omit" if gaps else "raise"),
        1e-5 if dtype == F32 else 1e-12,
    )
    finite = predictions.isfinite()
    assert torch.equal(model.predict(X).isfinite(), finite)
    assert_close(model.predict(X)[finite], predictions[finite], tol)
    assert_close(model.residuals(X, y)[finite], (y - predictions)[finite], tol)
    assert_close(model.mse(X, y, **options), mse, tol)
    if rows > 2:
        assert_close(model.r2(X, y, **options), r2, 100 * tol)


@seeded
@given(
    batch=st.sampled_from([1, 2, 19, 300]),
    rows=st.sampled_from([1, 2, 3, 8, 9, 21, 70]),
    features=st.sampled_from([1, 2, 7, 8, 13, 130]),
    targets=st.sampled_from([1, 1, 2, 5, 6, 19]),
    layout=st.sampled_from([None, None, *LAYOUTS]),
    dtype=st.sampled_from([F32, F64]),
    shared=st.sampled_from([False, False, True, "fit"]),
    gaps=st.booleans(),
)
@pytest.mark.parametrize("repeat", range(3))
def test_random_shapes(repeat, batch, rows, features, targets, layout, dtype, shared, gaps):
    check(batch, rows + repeat, features, targets, layout, dtype, shared, gaps)


@pytest.mark.parametrize("shape, stages", [
    ((1, 90_001, 3, 1), {"finish_scores"}),
    ((2, 9001, 130, 7), {"finish_scores", "multiply_tile"}),
    ((1, 47, 5, 700), {"multiply_tile"}),
    ((3001, 5, 9, 1), set()),
])  # fmt: skip
@pytest.mark.parametrize("layout", [None, "column by column"])
def test_large_shapes_take_the_kernel(launched, monkeypatch, shape, stages, layout):
    monkeypatch.setattr(routing, "SLICE_COST", 10**7)
    check(*shape, layout, gaps=True)
    assert {"evaluate", "write_tile", "score_tile"} <= launched
    assert launched & {"finish_scores", "multiply_tile"} == stages


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int16, torch.bool])
def test_other_dtypes_are_read_exactly(dtype):
    model, X, y = tlr.fit(randn(20, 11), randn(20)), (9 * randn(21, 11)).to(dtype), (9 * randn(21)).to(dtype)
    assert_close(model.residuals(X, y), model.residuals(X.double(), y.double()), 1e-14)


@pytest.mark.parametrize("outlier", [0, 1, 500])
def test_r2_keeps_its_digits_beside_a_light_outlier_and_far_from_zero(outlier):
    X, weights = randn(1000, 1), torch.rand(1000, dtype=F64)
    y = 1e9 + X[:, 0] + randn(1000)
    model = tlr.fit(X, y)
    y[outlier], weights[outlier] = 1e25, 1e-60
    w, exact = rational(weights), rational(y)
    spread = float((w * (exact - (w * exact).sum() / w.sum()) ** 2).sum() / w.sum())
    assert_close(1 - model.r2(X, y, weights=weights), model.mse(X, y, weights=weights) / spread, 1e-13)


def test_one_model_without_an_answer_leaves_the_others_their_scores():
    X, y, weights = randn(3, 9, 2), randn(3, 9), torch.tensor([[1.0], [0], [1]]).expand(3, 9)
    model = tlr.fit(X, y, weights=weights)
    assert model.r2(X, y).isnan().tolist() == [False, True, False]
    assert_close(model.r2(X, y)[2], model[2].r2(X[2], y[2]))


@pytest.mark.parametrize("back_end", ["cpu", "portable"])
@pytest.mark.parametrize("index", [range(2, 9), torch.tensor([11, 0, 0, 5, 3, 7])[::2]], ids=["range", "positions"])
@pytest.mark.parametrize("targets", [1, 7])
def test_some_of_a_batch(launched, small_work_space, back_end, index, targets):
    X, y = randn(3, 1, 90, 2), randn(3, 4, 90, targets)
    model = tlr.fit(X, y)
    problem, predictor, intercept = model._line_up(model._problem(X, y))
    launched.clear()
    for score, want in (None, model.residuals), ("r2", model.r2):
        found = kernels.load(back_end).evaluate(problem.select(index), predictor, score, intercept)
        assert ("evaluate" in launched) == (back_end == "cpu")
        assert_close(found, want(X, y).flatten(0, 1)[index])
        launched.clear()
