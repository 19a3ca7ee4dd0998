"""What a fitted model does."""

import copy
import io
import pickle
import weakref

import pytest
import torch
import xarray as xr
from torch.utils import _pytree as pytree

import torchlinreg as tlr
from tests.reference import DATA, F32, F64, INF, NAN, assert_close, randn


@pytest.fixture(params=["auto", "gd"])
def fitted(request):
    X, y = randn(3, 4, 12, 2) + 5, randn(3, 4, 12, 2)
    return tlr.fit(X, y, solver=request.param), X, y


def test_scores_follow_their_definitions(fitted):
    (model, _, _), X, y, weights = fitted, randn(3, 4, 7, 2), randn(3, 4, 7, 2), torch.rand(3, 4, 7, dtype=F64)
    residuals, share = (
        y - X @ model.coef - model.intercept[..., None, :],
        (weights / weights.sum(-1, keepdim=True))[..., None],
    )
    mse, spread = (share * residuals**2).sum(-2), (share * (y - (share * y).sum(-2, keepdim=True)) ** 2).sum(-2)
    assert_close(model.predict(X), y - residuals)
    assert_close(model.residuals(X, y), residuals)
    assert_close(model.mse(X, y, weights=weights), mse)
    assert_close(model.r2(X, y, weights=weights), 1 - mse / spread)


def test_r2_is_centred_without_an_intercept_and_nan_for_a_constant():
    X, y = randn(9, 1), randn(9) + 3
    model = tlr.fit(X, y, intercept=False)
    assert model.intercept == 0
    assert_close(model.r2(X, y), 1 - model.mse(X, y) / y.var(correction=0))
    assert model.r2(X, torch.full((9,), 0.1)).isnan()


def test_scores_with_gaps():
    X, y = randn(9, 2), randn(9, 2)
    model, mask = tlr.fit(X, y), torch.arange(9) > 1
    want = model.r2(X[2:], y[2:])
    X[0, 1], y[1] = NAN, NAN
    assert_close(model.r2(X, y, nan_policy="omit"), want)
    assert_close(model.r2(X, y, weights=mask), want)
    assert model.mse(X, y, nan_policy="propagate").isnan().all() and model.mse(X, y, weights=0 * mask).isnan().all()
    with pytest.raises(ValueError, match="X holds NaN at row 0, column 1"):
        model.mse(X, y)
    with pytest.raises(ValueError, match="weights holds -1"):
        model.mse(X, y, weights=-1 * mask, nan_policy="propagate")
    y[5, 1] = INF
    with pytest.raises(ValueError, match=r"y holds infinity.* row 5, target 1"):
        model.mse(X, y, nan_policy="omit")


def test_data_broadcasts_against_the_model():
    model, X = tlr.fit(randn(3, 9, 2), randn(3, 9)), randn(5, 2)
    assert_close(model.predict(X), model.coef @ X.T + model.intercept[:, None])
    assert model[0].predict(X.expand(4, 6, 5, 2)).shape == (4, 6, 5)
    for call, message in (
        (lambda: model.predict(randn(5, 3)), "2 features"),
        (lambda: model.predict(randn(4, 5, 2)), r"model has \(3,\)"),
        (lambda: model.predict(randn(2)), r"X\[None\]"),
        (lambda: model.mse(X, randn(5, 1)), "y has shape"),
        (lambda: tlr.fit(X, randn(5, 2)).mse(X, randn(5, 1)), "1 targets"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("method", ["residuals", "mse", "r2"])
def test_scores_are_differentiable(method):
    model, inputs = tlr.fit(randn(2, 6, 2), randn(2, 6)), [randn(2, 5, 2), randn(2, 5), torch.rand(2, 5, dtype=F64)]

    def call(X, y, weights):
        return getattr(model, method)(X, y, **({} if method == "residuals" else {"weights": weights}))

    assert torch.autograd.gradcheck(call, [t.requires_grad_() for t in inputs])


@pytest.mark.parametrize("method", ["mse", "r2"])
def test_nan_passes_no_gradient_back(method):
    X, y, weights = randn(3, 8, 2), randn(3, 8), torch.ones(3, 8, dtype=F64)
    weights[0, 6:], weights[2] = 0, 0
    X[weights == 0] = NAN
    model, inputs = tlr.fit(X, y, weights=weights), [t.requires_grad_() for t in (X, y, weights)]
    loss = (
        getattr(model, method)(X, y, weights=weights).square()[:2].sum() + model.predict(X).square()[weights > 0].sum()
    )
    for gradient in torch.autograd.grad(loss, inputs):
        assert gradient.isfinite().all() and gradient[1].all() and not gradient[weights == 0].any()


@pytest.mark.parametrize("index", [1, (2, -1), slice(1, None), (..., 0), (None, 1), [2, 0], torch.rand(3, 4) > 0.5])
def test_indexing(fitted, index):
    model, X, y = fitted
    where = torch.arange(12).reshape(3, 4)[index]
    part = model[index]
    assert torch.equal(part.coef, model.coef.flatten(0, 1)[where]) and part.batch_shape == where.shape
    assert_close(part.mse(X.flatten(0, 1)[where], y.flatten(0, 1)[where]), model.mse(X, y).flatten(0, 1)[where])


def test_indexing_stays_within_the_batch(fitted):
    with pytest.raises(IndexError):
        fitted[0][0, 0, 0]
    with pytest.raises(TypeError, match="no batch"):
        fitted[0][0, 0][0]


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("clone", [
    copy.deepcopy, through_torch_save, lambda m: pickle.loads(pickle.dumps(m)),
    lambda m: pytree.tree_map(torch.clone, m),
])  # fmt: skip
def test_copies(fitted, clone):
    model, X, _ = fitted
    other = clone(model)
    assert type(other) is type(model) and torch.equal(other.predict(X), model.predict(X))
    assert all(map(torch.equal, pytree.tree_leaves(other), pytree.tree_leaves(model)))


@pytest.mark.parametrize("kind", ["linear", "descent"])
def test_format_1_still_opens(kind):
    model = torch.load(DATA / f"{kind}_model_format_1.pt")
    assert model.feature_names == ("a", "b") and model.n_rows == 4
    assert_close(model.coef, [2, -1], 1e-6)
    assert_close(model.predict([[10, 10]]), [13], 1e-6)
    assert model.converged if kind == "descent" else model.rank == 2


def test_a_newer_format_is_refused(fitted):
    with pytest.raises(ValueError, match="upgrade"):
        fitted[0].__setstate__(fitted[0].__getstate__() | {"format_version": 99})


def test_one_model_of_a_batch_is_saved_alone():
    assert len(pickle.dumps(tlr.fit(randn(5000, 4, 1), randn(5000, 4))[0])) < 5000


def test_another_dtype_keeps_the_centre():
    X = (1e6 + randn(30, 2)).float()
    y = (X.double() - 1e6) @ randn(2) + 1e5
    model = tlr.fit(X, y)
    assert model.to(F32).coef.dtype == F32 and model.to(F32).rank.dtype == torch.int64
    assert_close(model.to(F32).residuals(X, y), torch.zeros(30), 1e-6)
    assert model.to("meta").coef.is_meta
    with pytest.raises(TypeError, match="float32 or float64"):
        model.to(torch.float16)


@pytest.mark.parametrize("targets", [(), (3,)])
def test_to_module(targets):
    X = randn(9, 2)
    model, state = tlr.fit(X, randn(9, *targets)), torch.get_rng_state()
    module = model.to_module()
    assert torch.equal(state, torch.get_rng_state()) and module.weight.requires_grad
    assert_close(module(X), model.predict(X).reshape(9, -1))
    with pytest.raises(ValueError, match=r"model\[0\]"):
        tlr.fit(X[None], randn(9)).to_module()


def test_printing_is_short():
    assert "coef=tensor([2.])" in repr(tlr.fit(torch.arange(4.0)[:, None], 2 * torch.arange(4.0)))
    text = repr(tlr.fit(randn(900, 5, 2), randn(900, 5)))
    assert "batch=(900,), features=2" in text and len(text) < 200


@pytest.mark.parametrize("solver", ["auto", "pinv", "gd"])
def test_the_data_is_not_kept(solver):
    X = randn(9, 2).numpy().copy()
    model, alive = tlr.fit(X, randn(9), solver=solver), weakref.ref(X)
    del X
    assert alive() is None and model.n_rows == 9


@pytest.mark.parametrize(
    "lazy", [lambda t: torch._neg_view(-t), lambda t: torch._efficientzerotensor(t.shape, dtype=t.dtype)]
)
def test_labels_and_coefficients_that_are_not_plain_memory(lazy):
    X, y, groups = randn(30, 4), randn(30), lazy(torch.arange(30) % 3)
    assert_close(
        tlr.fit_groups(X, y, groups).predict(X, groups), tlr.fit_groups(X, y, groups.clone()).predict(X, groups.clone())
    )
    model, twin = tlr.fit(X, y), tlr.fit(X, y)
    model.coef, twin.coef = lazy(model.coef), lazy(model.coef).clone()
    assert_close(model.predict(X), twin.predict(X))


def test_coefficients_of_another_shape_are_refused():
    X, y, groups = randn(30, 4), randn(30), torch.arange(30) % 3
    for model, rest in (tlr.fit(X, y), ()), (tlr.fit_groups(X, y, groups), (groups,)), (tlr.fit_rolling(X, y), ()):
        model.coef = model.coef[..., :2].contiguous()
        with pytest.raises(ValueError, match="not that of the fit"):
            model.predict(X, *rest)


@pytest.mark.parametrize("dtype", [torch.float16, F32])
def test_a_model_whose_leaves_were_cast(dtype):
    X, y = randn(30, 2), randn(30)
    for model in tlr.fit(X, y), tlr.fit_rolling(X, y, 10):
        cast = pytree.tree_map(lambda t: t.to(dtype), model)
        assert_close(cast.mse(X, y), model.mse(X, y), 1e-2)


def test_a_frame_has_a_row_for_each_fit():
    X, y = randn(2, 3, 9, 2), randn(2, 3, 9, 2)
    model = tlr.fit(xr.DataArray(X, {"site": ["n", "s"], "term": ["a", "b"]}, ("site", "day", "row", "term")), y)
    frame = model.to_frame()
    assert frame.index.names == ["site", "day"] and frame.shape == (6, 6)
    assert frame.loc[("s", 2), 1].to_dict() == dict(
        intercept=model.intercept[1, 2, 1], a=model.coef[1, 2, 0, 1], b=model.coef[1, 2, 1, 1]
    )
    assert model[:, 0].to_frame().index.tolist() == ["n", "s"] and model[:0].to_frame().shape == (0, 6)
    single = tlr.fit(X[0, 0].requires_grad_(), y[0, 0, :, 0])
    assert single.to_frame().to_dict("records") == [
        dict(intercept=single.intercept, x0=single.coef[0], x1=single.coef[1])
    ]


def test_a_detached_model_has_the_same_numbers_and_no_graph():
    X, y = (randn(9, 2) + 1e9).requires_grad_(), randn(9)
    model = tlr.fit(X, y)
    plain = model.detach().cpu()
    assert torch.equal(plain.predict(X.detach()), model.predict(X)) and not plain.predict(X.detach()).requires_grad
