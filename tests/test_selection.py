"""`ridge_cv` finds the errors that one `fit` for each fold and ridge would."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import torchlinreg as tlr
from tests.other_shapes import assert_same_fit, copies, on_each_back_end  # noqa: F401
from tests.reference import DATA, F32, F64, NAN, array, assert_close, assert_promised, conditioned, randn
from torchlinreg.solvers.closed_form import ladder
from torchlinreg.solvers.cross_validation import spectrum
from torchlinreg.solvers.cross_validation.folds import Unions

RIDGES = [0.0, 2.0**-7, 3.0, 500.0]


def refitted(X, y, ridges, folds, weights=None, **options):
    """(A, K) for one problem, with the folds as a batch of masks."""
    if folds is None or isinstance(folds, int):
        runs = torch.arange(len(X)).tensor_split(folds or len(X))
        folds = torch.cat([torch.full_like(run, fold) for fold, run in enumerate(runs)])
    weights, codes = torch.ones(len(X), dtype=F64) if weights is None else weights, folds.unique(return_inverse=True)[1]
    training, errors = weights * (codes != torch.arange(codes.max() + 1)[:, None]), []
    for ridge in ridges:
        model = tlr.fit(X[None], y[None].double(), weights=training, ridge=ridge, **options)
        squares = model.residuals(X[None], y[None].double())[codes, torch.arange(len(X))].square()
        used = weights[:, None] * (~squares.isnan() if options.get("nan_policy") == "omit" else 1)
        errors.append((squares * used).where(used != 0, 0.0).sum(0) / used.sum(0))
    return torch.stack(errors)


def assert_errors(model, want, tol=1e-8):
    np.testing.assert_allclose(array(model.cv_mse), array(want), rtol=tol)


@pytest.mark.parametrize("folds", [None, 7, "labels"])
@pytest.mark.parametrize("features", [3, 29, 50])
@pytest.mark.parametrize("variant", ["plain", "no intercept", "weights", "gaps"])
def test_the_errors_are_those_of_refitting(on, folds, features, variant):
    X = randn(2, 30, features) + 100
    y, options = X[..., :2] * torch.tensor([3.0, 0.0]) + randn(2, 30, 2), dict(intercept=variant != "no intercept")
    folds, weights = 3 * torch.randint(9, (30,)) if folds == "labels" else folds, None
    if variant == "weights":
        weights = (torch.rand(2, 30, dtype=F64) + 0.1) * (torch.arange(30) % 7 > 0)
        X[weights == 0] = y[weights == 0] = NAN
    elif variant == "gaps":
        X[0, 3, 0] = y[1, 0, 1] = NAN
        options["nan_policy"] = "omit"
    model = on(tlr.ridge_cv)(X, y, RIDGES, folds=folds, weights=weights, **options)
    for b in range(2):
        want = refitted(X[b], y[b], RIDGES, folds, None if weights is None else weights[b], **options)
        assert_errors(model[b], want, 1e-6)
        assert model.ridge[b].tolist() == [RIDGES[best] for best in want.argmin(0)]
    assert_same_fit(model, tlr.fit(X, y, ridge=model.ridge, weights=weights, **options))


@pytest.mark.parametrize("folds", [None, 4, "labels"])
@pytest.mark.parametrize("shape, dtype", [((70, 5), F64), ((2100, 12), F32), ((20, 90), F64)])
def test_ordinary_problems_need_no_svd(launched, monkeypatch, folds, shape, dtype):
    X, y = randn(2, *shape, dtype=dtype) + 5, randn(2, shape[0], 2, dtype=dtype)
    weights, ridges = torch.rand(shape[0], dtype=F64) * (torch.arange(shape[0]) > 2), np.logspace(-1, 3, 11).tolist()
    folds = torch.arange(shape[0]) % 3 if folds == "labels" else 7 if shape[0] > 100 and not folds else folds
    X[..., 1] = X[..., 0]
    monkeypatch.setattr(spectrum, "of_factor", None)
    model = tlr.ridge_cv(X, y, ridges, folds=folds, weights=weights)
    assert "sum_errors" in launched or shape[0] < shape[1]
    assert_errors(model[1], refitted(X[1], y[1], ridges, folds, weights), 1e-9 if dtype == F64 else 1e-6)


@pytest.mark.parametrize("folds", [None, 4])
@pytest.mark.parametrize(
    "hard", ["units", "extreme units", "far", "collinear", "singletons", "spike", "repeated rows", "tiny"]
)
def test_hard_designs(on, folds, hard):
    X = randn(*((20, 45) if hard in ("repeated rows", "tiny") else (120, 40)))
    y = X[:, :2] + randn(len(X), 2)
    if hard == "units":
        X *= 10.0 ** torch.randint(-6, 7, (40,))
    elif hard == "extreme units":
        X *= 10.0 ** torch.randint(-12, 13, (40,))
        X[:, 0] = torch.eye(120)[50]
    elif hard == "far":
        X, y = X + 1e10, y + 1e10
    elif hard == "collinear":
        X[:, 3], X[:, 4] = X[:, 0] - X[:, 1], 2.5
    elif hard == "singletons":
        X[:, :3] = torch.eye(120)[:, 50:53]
    elif hard == "spike":
        X[7, 2] = 1e7
    elif hard == "tiny":
        X *= 1e-160
    else:
        X[5] = X[17]
    for ridges in [RIDGES[1:]] + [RIDGES] * (hard != "tiny"):
        assert_errors(on(tlr.ridge_cv)(X, y, ridges, folds=folds), refitted(X, y, ridges, folds), 1e-6)


@pytest.mark.parametrize("folds", [None, 3])
def test_the_condition_number_is_not_squared(on, folds):
    X = conditioned(90, 30, 1e9)[0]
    y = X @ randn(30, 1) + 1e-7 * X.std() * randn(90, 1)
    assert_errors(on(tlr.ridge_cv)(X, y, RIDGES, folds=folds), refitted(X, y, RIDGES, folds), 1e-6)


@pytest.mark.parametrize("folds", [None, 3, "labels"])
def test_a_heavy_row_far_from_the_first(on, folds):
    X, y, weights = randn(150, 4), randn(150, 2), torch.ones(150, dtype=F64).index_fill(0, torch.tensor(140), 1e14)
    folds = torch.arange(150) % 3 if folds == "labels" else folds
    model = on(tlr.ridge_cv)(X, y, RIDGES, folds=folds, weights=weights)
    assert_errors(model, refitted(X, y, RIDGES, folds, weights), 1e-6)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.bfloat16])
@pytest.mark.parametrize("features", [3, 20])
def test_other_dtypes_are_read_exactly(on, features, dtype):
    X, y = torch.randint(2, (15, features)), torch.randint(2, (15, 2))
    for folds in None, torch.arange(15) % 3:
        model = on(tlr.ridge_cv)(X.to(dtype), y.to(dtype), RIDGES[1:], folds=folds)
        assert_errors(model, refitted(X.double(), y.double(), RIDGES[1:], folds), 1e-6)


def test_a_fold_for_each_row_is_leave_one_out(monkeypatch):
    monkeypatch.delattr("torchlinreg.solvers.cross_validation.by_gram.k_fold")
    X, y = randn(12, 3), randn(12, 1)
    assert_errors(tlr.ridge_cv(X, y, RIDGES, folds=12), refitted(X, y, RIDGES, 12))


@pytest.mark.parametrize("work_space", [10**6, 0])
def test_the_joins_are_in_proportion_to_the_folds_if_there_is_room(work_space):
    joins, problem = [], SimpleNamespace(count=1, features=3, targets=1, work_space=work_space)
    unions = Unions(problem, 1000, lambda i: {i}, lambda some: joins.append(1) or set().union(*some))
    for i, others in enumerate(unions.complements()):
        assert sum(map(len, others)) == 999 and set().union(*others) == set(range(1000)) - {i}
    assert (len(joins) < 3 * 1000) == (work_space > 0)


def test_many_folds_are_trained_in_groups(monkeypatch):
    X, y, sizes, decompose = randn(2, 75, 3), randn(2, 75, 2), [], spectrum.eigh
    monkeypatch.setattr(spectrum, "eigh", lambda gram: sizes.append(len(gram)) or decompose(gram))
    model = tlr.ridge_cv(X, y, RIDGES, folds=65)
    assert sizes == [32, 32, 32, 32, 2]
    assert_errors(model[1], refitted(X[1], y[1], RIDGES, 65))


@pytest.mark.parametrize("folds", [None, 3])
def test_float32_columns_that_only_rounding_tells_apart(on, folds):
    X, y = randn(60, 3, dtype=F32), randn(60, 1, dtype=F32)
    X[:, 2] = 0.3 * X[:, 0] + X[:, 1]
    model = on(tlr.ridge_cv)(X, y, RIDGES, folds=folds)
    assert model.cv_mse.dtype == model.coef.dtype == F32
    assert_errors(model, refitted(X, y, RIDGES, folds), 1e-6)


@pytest.mark.parametrize("folds", [None, 3])
@pytest.mark.parametrize("features, dtype", [(37, F64), (37, F32), (150, F64)])
def test_many_targets_share_a_decomposition(launched, monkeypatch, folds, features, dtype):
    X, calls, decompose = randn(101, features, dtype=dtype), [], spectrum.of_gram
    y = X @ randn(features, 1010, dtype=dtype) + randn(101, 1010, dtype=dtype) * torch.logspace(-5, 2, 1010)
    monkeypatch.setattr(spectrum, "of_gram", lambda gram, *a, **k: calls.extend(gram) or decompose(gram, *a, **k))
    model = tlr.ridge_cv(X[None], y.unflatten(1, (2, 505)).transpose(0, 1), RIDGES, folds=folds)
    assert len(calls) == (folds if folds and features < 100 else 1) and {"sum_errors", "multiply_block"} & launched
    some = torch.arange(0, 1010, 101) + 100
    want = refitted(X, y[:, some], RIDGES, folds)
    np.testing.assert_allclose(model.cv_mse.flatten(1)[:, some], want, rtol=1e-7 if dtype == F64 else 1e-5)


@pytest.mark.parametrize("folds", [None, 3])
@pytest.mark.parametrize(
    "dtype, kappa, climbs", [(F64, 1, False), (F32, 100, False), (F64, 1e6, True), (F32, 1e5, True)]
)
def test_the_fit_of_many_targets_keeps_the_promises(on, monkeypatch, folds, dtype, kappa, climbs):
    X, calls, solve = conditioned(200, 6, kappa, dtype)[0] + (kappa == 1) * 1e9, [], ladder.solve
    y = X @ randn(6, 70, dtype=dtype) + randn(200, 70, dtype=dtype) * torch.logspace(-9, 2, 70)
    monkeypatch.setattr(ladder, "solve", lambda *given: calls.append(1) or solve(*given))
    on(tlr.ridge_cv)(X, y, RIDGES, folds=folds)
    assert bool(calls) == climbs
    y[:, 3] = 5.0
    model = on(tlr.ridge_cv)(X, y, RIDGES, folds=folds)
    for k in 0, 3, 40, 69:
        own = SimpleNamespace(coef=model.coef[:, k], intercept=model.intercept[k], rank=model.rank[k])
        assert_promised(own, X, y[:, k], ridge=model.ridge[k].item())
    assert_close(model.residuals(X, y), tlr.fit(X, y, ridge=model.ridge).residuals(X, y), 1e-4)
    y[9, 50] = NAN
    with pytest.raises(ValueError, match="row 9, target 50"):
        on(tlr.ridge_cv)(X, y, RIDGES, folds=folds)


@pytest.mark.parametrize("folds", [None, 5, 40, "labels"])
@pytest.mark.parametrize("shape", [(200, 8), (40, 90)])
def test_in_small_pieces(small_work_space, folds, shape):
    X, y, weights = randn(2, *shape), randn(2, shape[0], 20), torch.rand(shape[0], dtype=F64)
    weights[3], folds = 0, torch.arange(shape[0]) % 3 if folds == "labels" else folds
    model = tlr.ridge_cv(X, y, RIDGES, folds=folds, weights=weights)
    assert_errors(model[1], refitted(X[1], y[1], RIDGES, folds, weights), 1e-7)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_similar_ridges_share_their_predictions(launched, monkeypatch, dtype):
    from torchlinreg.kernels.cpu.launch import held_out

    X, ridges, found, fewer = randn(300, 61, dtype=dtype), np.logspace(-3, 4, 14).tolist(), [], held_out._fewer_filters
    y = X @ randn(61, 250, dtype=dtype) + randn(300, 250, dtype=dtype) * torch.logspace(-3, 2, 250)
    monkeypatch.setattr(held_out, "_fewer_filters", lambda *given: found.append(fewer(*given)) or found[-1])
    model = tlr.ridge_cv(X, y, ridges)
    assert found[0][1].shape[1] < 11 and "sum_errors" in launched
    want = refitted(X, y[:, ::83], ridges, None)
    np.testing.assert_allclose(model.cv_mse[:, ::83], want, rtol=1e-9 if dtype == F64 else 1e-6)


def test_one_ridge_for_all_targets_and_the_model(capsys):
    X, y = randn(2, 40, 3), randn(2, 40, 4)
    model = tlr.ridge_cv(X, y, RIDGES, per_target=False, progress=True)
    assert "100%" in capsys.readouterr().err and model.cv_mse.shape == (4, 2, 4)
    assert torch.equal(model.ridge, torch.tensor(RIDGES, dtype=F64)[model.cv_mse.mean(2).argmin(0), None].expand(2, 4))
    for copy in copies(model):
        assert torch.equal(copy[1].cv_mse, model.cv_mse[:, 1]) and torch.equal(copy[1].ridge, model.ridge[1])
    single = tlr.ridge_cv(X[0], y[0, :, 0], RIDGES)
    assert single.cv_mse.shape == (4,) and single.ridge.shape == () and not capsys.readouterr().err


@pytest.mark.parametrize("folds", [None, 3])
@pytest.mark.parametrize("features", [0, 3, 30])
def test_a_bad_problem_spoils_only_itself(on, folds, features):
    X, y, weights = randn(4, 12, features), randn(4, 12, 2), torch.ones(4, 12)
    want = tlr.ridge_cv(X, y, RIDGES, folds=folds)
    X[0, 1], y[0, 1], y[1, 2, 0], weights[2, 1:] = NAN, NAN, NAN, 0
    model = on(tlr.ridge_cv)(X, y, RIDGES, folds=folds, weights=weights, nan_policy="propagate")
    spoilt = torch.tensor([[True, True], [True, False], [True, True], [False, False]])
    assert torch.equal(model.intercept.isnan(), spoilt) and torch.equal(model.ridge.isnan(), spoilt)
    assert_close(model.cv_mse[:, ~spoilt], want.cv_mse[:, ~spoilt])


def test_bad_input():
    X, y = randn(10, 2), randn(10)
    for error, match, arguments, options in [
        (ValueError, "ridges has shape", (X, y, 1.0), {}),
        (ValueError, "ridges must be finite", (X, y, [1, -1]), {}),
        (ValueError, "folds must be from 2", (X, y, [1]), dict(folds=11)),
        (TypeError, "folds must be None", (X, y, [1]), dict(folds=2.5)),
        (ValueError, "folds has shape", (X, y, [1]), dict(folds=[0, 1])),
        (ValueError, "one fold", (X, y, [1]), dict(folds=[4] * 10)),
        (ValueError, r"would take .* ridges as \(1,\)", (X.expand(10**12, 10, 2), y, [1]), {}),
        (ValueError, "at least 2", (X[:1], y[:1], [1]), {}),
        (ValueError, "ridge_cv cannot be differentiated", (X, y.clone().requires_grad_(), [1]), {}),
        (ValueError, "y holds NaN at row 4", (X, y.index_fill(0, torch.tensor(4), NAN), [1]), {}),
    ]:
        with pytest.raises(error, match=match):
            tlr.ridge_cv(*arguments, **options)


def test_a_saved_model_still_opens():
    model = torch.load(DATA / "ridge_cv_model_format_1.pt")
    assert model.ridge == 0 and model.cv_mse.shape == (2,)
    assert_close(model.predict([[9.0]]), [19.0])


def test_the_careful_folds_of_a_wide_design_stay_as_short_as_its_rows(monkeypatch):
    X, y, sides, svd = randn(20, 600), randn(20), [], torch.linalg.svd
    X[1] = X[0]
    monkeypatch.setattr(torch.linalg, "svd", lambda A, **k: sides.append(min(A.shape[-2:])) or svd(A, **k))
    model = tlr.ridge_cv(X, y, [0.0, 3.0], folds=4)
    assert len(sides) == 4 and max(sides) <= 20
    held_out = torch.arange(20) // 5 == torch.arange(4)[:, None]
    for ridge, error in zip([0.0, 3.0], model.cv_mse, strict=True):
        folds = tlr.fit(X[None], y[None], weights=~held_out, ridge=ridge)
        assert_close(error, folds.mse(X, y, weights=held_out).mean())
