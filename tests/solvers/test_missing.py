"""NaN, infinity, absent rows and bad weights."""

import pytest
import torch

from tests.reference import INF, NAN, assert_close, assert_promised, exact, randn
from torchlinreg.solvers.closed_form import ladder

SHAPES = pytest.mark.parametrize("rows, features", [(21, 2), (6, 35)], ids=["tall", "wide"])


def data(*batch, rows=21, features=2, targets=None):
    return (4 * randn(*batch, rows, features)).round(), randn(*batch, rows, *[targets] * bool(targets))


@SHAPES
@pytest.mark.parametrize("policy", ["raise", "omit", "propagate"])
def test_a_row_of_weight_zero_may_hold_anything(fit, solver, policy, rows, features):
    (X, y), mask = data(rows=rows, features=features), torch.arange(rows) >= 3
    X[0], X[1, 0], y[1], X[2], y[2] = NAN, INF, NAN, 1e300, -INF
    assert_promised(fit(X, y, weights=mask, nan_policy=policy, solver=solver), X, y, weights=mask)


@pytest.mark.parametrize("rows", [300, 20_000])
def test_only_the_last_rows_have_weight(fit, solver, rows):
    X, y, mask = randn(rows, 2) + 1e6, randn(rows), torch.arange(rows) >= rows - 6
    X[~mask] = NAN
    assert_promised(fit(X, y, weights=mask, solver=solver), X, y, weights=mask)


@SHAPES
@pytest.mark.parametrize("gaps", [1, 8], ids=["few", "most"])
def test_omit_goes_target_by_target(fit, solver, rows, features, gaps):
    X, y = data(3, rows=rows, features=features, targets=3)
    X[0, 4, 1] = NAN
    for i in range(gaps):
        y[i // 3, i % rows, i % 3] = NAN
    model = fit(X, y, nan_policy="omit", solver=solver)
    for i in range(3):
        for k in range(3):
            keep = ~(X[i].isnan().any(1) | y[i, :, k].isnan())
            truth = exact(X[i, keep], y[i, keep, k])
            assert model.n_rows[i, k] == keep.sum() and model.rank[i, k] == truth.rank
            assert_close(model.coef[i, :, k], truth.coef)
            assert_close(model[i].residuals(X[i], y[i])[keep, k], truth.residuals(X[i, keep], y[i, keep, k]))


def test_omit_with_a_shared_design(fit, solver):
    X, y = randn(15, 2), randn(6, 15)
    X[3, 0], y[4, 7], y[5] = NAN, NAN, NAN
    model = fit(X[None], y, nan_policy="omit", solver=solver)
    assert model.n_rows.tolist() == [14, 14, 14, 14, 13, 0] and model.rank[5] == 0 and model.coef[5].isnan().all()
    for i in range(5):
        assert_promised(model[i], X, y[i], weights=~(X[:, 0] + y[i]).isnan())


@SHAPES
@pytest.mark.parametrize("bad", [NAN, INF])
def test_propagate_spoils_one_problem_or_one_target(fit, solver, rows, features, bad):
    X, y = data(3, rows=rows, features=features, targets=3)
    clean = fit(X, y, solver=solver)
    X[0, 2, 1], y[2, 5, 1] = bad, bad
    model = fit(X, y, nan_policy="propagate", solver=solver)
    spoilt = torch.tensor([[1, 1, 1], [0, 0, 0], [0, 1, 0]], dtype=torch.bool)
    assert torch.equal(model.intercept.isnan(), spoilt) and model.coef.mT[spoilt].isnan().all()
    assert not model.rank[spoilt].any()
    assert_close(model.coef.mT[~spoilt], clean.coef.mT[~spoilt])
    assert torch.equal(model.predict(X.nan_to_num(0, 0)).isnan().all(1), spoilt)


@pytest.mark.parametrize("solver", ["auto", "lstsq", "pinv", "cholesky", "gd"])
def test_raise_names_the_first_fault(fit, solver):
    X, y = data(2, 3, targets=2)
    y[1, 2, 3, 1] = NAN
    with pytest.raises(ValueError, match=r"^y holds NaN in problem \(1, 2\) at row 3, target 1; .*omit"):
        fit(X, y, solver=solver)
    X[1, 0, 20, 1], X[1, 0, 9, 0] = NAN, -INF
    with pytest.raises(ValueError, match=r"^X holds infinity \(-inf\) in problem \(1, 0\) at row 9, column 0"):
        fit(X, y, solver=solver)
    with pytest.raises(ValueError, match=r"^X holds infinity .* at row 9"):
        fit(X, y, nan_policy="omit", solver=solver)


@SHAPES
@pytest.mark.parametrize("policy", ["raise", "omit", "propagate"])
@pytest.mark.parametrize("bad", [-1e-9, NAN, INF])
def test_a_bad_weight_always_raises(fit, solver, policy, bad, rows, features):
    (X, y), weights = data(2, rows=rows, features=features), torch.ones(2, rows)
    weights[1, 4] = bad
    if policy == "omit":
        X[1, 4] = NAN  # even on a row that is dropped
    with pytest.raises(ValueError, match=r"^weights holds .* in problem 1 at row 4"):
        fit(X, y, weights=weights, nan_policy=policy, solver=solver)


@pytest.mark.parametrize("solver", ["auto", "lstsq", "pinv", "cholesky", "gd"])
@pytest.mark.parametrize("rows", [0, 5])
@pytest.mark.parametrize("intercept", [True, False])
def test_no_usable_row(fit, solver, rows, intercept):
    model = fit(*data(2, rows=rows), weights=torch.zeros(rows), ridge=1.0, intercept=intercept, solver=solver)
    assert model.coef.isnan().all() and model.intercept.isnan().all() and not model.n_rows.any()
    assert solver == "gd" or not model.rank.any()


@pytest.mark.parametrize("rows, features", [(30, 3), (6, 35), (100, 400)], ids=["tall", "wide", "large"])
@pytest.mark.parametrize("policy", ["omit", "propagate"])
def test_one_bad_target_does_not_send_the_others_to_qr(fit, monkeypatch, policy, rows, features):
    for rung in ladder.refinement, ladder.deflation:
        monkeypatch.setattr(rung, "solve", lambda *_, **__: pytest.fail("a later rung ran"))
    X, y = randn(2, rows, features), randn(2, rows, 4)
    y[1, 3, 2] = NAN
    model, others = fit(X, y, nan_policy=policy), [0, 1, 3]
    assert_close(model.coef[..., others], fit(X, y[..., others]).coef)
    if policy == "omit":
        assert_close(model.coef[1, :, 2], fit(X[1], y[1, :, 2], weights=torch.arange(rows) != 3).coef)
    else:
        assert model.coef[1, :, 2].isnan().all() and model.coef[0].isfinite().all()


def test_a_nan_in_an_absent_row_does_not_keep_its_target_from_qr(fit):
    X, y, mask = randn(21, 2), randn(21, 3), torch.arange(21) > 0
    y[0, 1], y[5, 2] = NAN, NAN
    huge = y * torch.tensor([1.0, 1e200, 1.0], dtype=y.dtype)  # whose squares overflow in the normal equations
    model = fit(X, huge, weights=mask, nan_policy="propagate")
    assert_close(model.coef[:, 1] / 1e200, fit(X[1:], y[1:, 1]).coef)
