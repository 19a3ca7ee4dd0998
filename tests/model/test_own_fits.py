"""Rows that each take a fit of their own, in groups and windows: the kernel and torch against the definitions."""

import sys

import numpy as np
import pytest
import torch

import torchlinreg as tlr
from tests.kernels.cpu.test_bounds import GUARDED
from tests.reference import F32, F64, INF, NAN, assert_close, randn
from tests.runtime.test_process import run_python
from torchlinreg import kernels
from torchlinreg.kernels import routing


@pytest.fixture(params=["kernel", "torch", "torch in runs", "autograd"])
def route(request, monkeypatch, launched):
    """A function that chooses how the models fitted so far are evaluated, and returns X for that."""

    def choose(X):
        launched.clear()
        monkeypatch.setattr(routing, "SLICE_COST", 10**5)
        if request.param == "torch in runs":
            request.getfixturevalue("small_work_space")
        if request.param.startswith("torch"):
            monkeypatch.setattr(kernels, "backend_for", lambda problem: kernels.load("portable"))
        return X.double().requires_grad_() if request.param == "autograd" else X

    yield choose
    assert bool(launched & {"score_tile", "score_groups"}) == (request.param == "kernel")


def scores(residuals, y, weights):
    """The MSE and R² of (N, K), over the rows that have a residual and a weight."""
    weights = weights[:, None].double() * residuals.isfinite()
    y = y - y.take_along_dim(weights.argmax(0, keepdim=True), 0)
    residuals, y, weights = residuals.where(weights > 0, 0), y.where(weights > 0, 0), weights / weights.sum(0)
    mse = (weights * residuals**2).sum(0)
    return mse, 1 - mse / (weights * (y - (weights * y).sum(0)) ** 2).sum(0)


@pytest.mark.parametrize("dtype, features, targets", [(F32, 2, 1), (torch.float16, 11, 2), (torch.int16, 3, 9)])
def test_groups(route, dtype, features, targets):
    X, y, weights = (10 * randn(1501, features)).to(dtype), randn(1501, targets) + 1e9, torch.rand(1501) < 0.9
    labels = 5 * (3 * torch.rand(1501) ** 3).long() - 7
    y[::13, 0] = NAN
    model = tlr.fit_groups(X, y, labels, weights=weights, nan_policy="omit")[[2, 0, 1]]
    own = [(model[g], labels == model.labels[g]) for g in range(3)]
    alone = [(one.predict(X[rows]), one.residuals(X[rows], y[rows])) for one, rows in own]
    X, given, options = route(X), labels.numpy().astype(np.int8), dict(weights=weights, nan_policy="omit")
    values = model.predict(X, given), model.residuals(X, y, given)
    found = model.mse(X, y, given, **options), model.r2(X, y, given, **options)
    for g, (_, rows) in enumerate(own):
        for ours, theirs in zip(values, alone[g], strict=True):
            assert_close(ours[rows], theirs)
        for ours, theirs in zip(found, scores(alone[g][1], y[rows], weights[rows]), strict=True):
            assert_close(ours[g], theirs)


@pytest.mark.parametrize("rows, features, targets", [(1100, 2, 1), (45, 11, 1), (300, 5, 3)])
def test_windows(route, rows, features, targets):
    X, y = randn(2, 1, rows, features) + 1e6, randn(2, 3, rows, targets) + 1e9
    weights = torch.rand(rows, dtype=F64)
    weights[30], y[:, :, 30] = 1e-30, 1e15
    model = tlr.fit_rolling(X, y, 20, weights=weights)[..., 5:]
    X, y, weights = X[..., 5:, :], y[:, :, 5:], weights[5:]
    want = torch.full_like(y, NAN)
    want[:, :, 3:] = model[..., list(range(rows - 8))].residuals(X[..., 3:, None, :], y[..., 3:, None, :])[..., 0, :]
    X = route(X)
    assert_close(model.residuals(X, y, 3), want)
    assert_close(model.predict(X, 3), y - want, 1e-9)
    for method, score in zip((model.mse, model.r2), scores(want[1, 2], y[1, 2], weights), strict=True):
        assert_close(method(X, y, 3, weights=weights)[1, 2], score)


def test_an_entry_with_too_few_rows_stays_out_of_a_score_once_it_is_filled_in(route):
    X, y = randn(40, 2), randn(40)
    model = tlr.fit_rolling(X, y, 10)
    want = model.mse(X, y, 1)
    model.coef.nan_to_num_(), model.intercept.nan_to_num_()
    assert_close(model.mse(route(X), y, 1), want)


@pytest.mark.parametrize("bad", [NAN, INF])
@pytest.mark.parametrize("name", ["X", "y"])
def test_a_row_without_an_entry_is_still_checked(route, name, bad):
    data = dict(X=randn(40, 2), y=randn(40))
    model = tlr.fit_rolling(**data, window=10)
    want = model.r2(**data)
    data[name][2] = bad
    data["X"] = route(data["X"])
    for nan_policy in "raise", "omit", "propagate":
        if nan_policy == "raise" or (nan_policy == "omit" and bad == INF):
            with pytest.raises(ValueError, match=f"{name} holds .* at row 2"):
                model.r2(**data, nan_policy=nan_policy)
        else:
            assert_close(model.r2(**data, nan_policy=nan_policy), want)
    data[name].data[20] = bad
    assert model.mse(**data, nan_policy="propagate").isnan()


def test_groups_without_rows_or_with_a_constant_or_unknown_labels(route):
    X, y, labels = randn(30, 1), randn(30), 2 * (torch.arange(30) % 3)
    model, y, X = tlr.fit_groups(X, y, labels), y.where(labels != 0, 0.1), route(X)
    assert model.r2(X, y, labels.clamp(max=2)).isnan().tolist() == [True, False, True]
    for unknown in -(2**63), -1, 1, 5, 2**63 - 1:
        with pytest.raises(ValueError, match="1 unknown label"):
            model.mse(X, y, labels.index_fill(0, torch.tensor(7), unknown))


BOUNDS = """
    routing.SLICE_COST = 10**5
    shapes = [(1, 5, 1, 1), (3, 37, 3, 2), (9, 131, 10, 1), (1, 2001, 2, 1), (1, 77, 19, 29)]
    for at_end, (batch, rows, features, targets) in itertools.product((0, 1), shapes):
        X, y, weights = (empty(batch, rows, *n).uniform_() for n in ((features,), (targets,), ()))
        counts, labels = empty(batch, rows, targets, 2, dtype=torch.int64), empty(rows, dtype=torch.int64).random_(3)
        fits = [empty(batch, rows, targets, *n).uniform_() for n in ((features,), (), (features,), (2,))]
        model = tlr.RollingModel(Solution(*fits, counts.fill_(1)), True, NO_AXES, 1)
        fits[3][..., 0] = fits[1] + (fits[0] * fits[2]).sum(-1) - fits[3][..., 1]
        assert model.predict(X, 1)[:, 1:].isfinite().all() and model.r2(X, y, 2, weights=weights).isfinite().all()
        for groups in 3, rows:
            own = Solution(*(t[-1, -groups:] for t in (*fits, counts)))
            model = tlr.GroupModel(own, True, NO_AXES, torch.arange(groups).numpy())
            table = X[-1, 1:], y[-1, 1:], labels[1:]
            assert model.residuals(*table).isfinite().all() and model.r2(*table).shape == (groups, targets)
    print("done")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")
def test_the_kernel_stays_within_its_arrays():
    imports = "    from torchlinreg.inputs.axes import NO_AXES\n    from torchlinreg.problem.solution import Solution\n"
    assert run_python(GUARDED + imports + BOUNDS) == "done"
