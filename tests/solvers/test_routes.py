"""Every way through the ladder and the kernels gives the constructed answer, and really runs."""

import pytest
import torch

import torchlinreg as tlr
from tests.reference import F32, F64, NAN, assert_close, assert_promised, conditioned, constructed, randn
from torchlinreg import kernels
from torchlinreg.kernels import routing

# (batch, rows, features, targets), and the CPU kernels that are to serve it
ROUTES = [
    ((), 11, 1, 1, {"solve_targets"}),
    ((13,), 67, 5, 3, {"fit_batch"}),
    ((9001,), 23, 3, 1, {"fit_batch", "narrow"}),
    ((2, 3, 50), 133, 7, 2, {"fit_batch", "narrow"}),
    ((400,), 77, 17, 1, {"fit_batch", "narrow"}),
    ((32,), 301, 37, 7, {"fit_batch"}),
    ((16,), 700, 107, 1, {"fit_batch"}),
    ((), 9001, 2, 1, {"solve_targets"}),
    ((), 300_007, 4, 1, {"solve_targets", "narrow"}),
    ((11,), 8999, 14, 2, {"solve_targets", "narrow"}),
    ((), 1001, 44, 13, {"solve_targets"}),
    ((2,), 1400, 205, 3, {"solve_targets"}),
    ((2,), 140, 26, 333, {"solve_targets"}),
    ((), 53, 3, 25_003, {"project"}),
    ((2,), 140, 26, 12_001, {"project"}),
]
KERNELS = {"fit_batch", "narrow", "solve_targets", "project", "answer_triangle"}


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("batch, rows, features, targets, wanted", ROUTES)
def test_the_cpu_kernels(launched, dtype, batch, rows, features, targets, wanted):
    X, y, coef, intercept = constructed(batch, rows, features, targets, dtype)
    model = tlr.fit(X, y)
    assert launched & KERNELS == wanted
    assert_close(model.coef, coef, 1e-6 if dtype == F32 else 1e-12)
    assert_close(model.intercept, intercept, 1e-6 if dtype == F32 else 1e-10)
    assert (model.rank == features).all() and (model.n_rows == rows).all()


@pytest.mark.parametrize("batch, rows, features, targets", [route[:4] for route in ROUTES])
def test_every_solver_with_padding(fit, solver, batch, rows, features, targets):
    X, y, coef, intercept = constructed(batch, rows, features, targets)
    X, y = (torch.cat([torch.full_like(t[..., :3, :], NAN), t], -2) for t in (X, y))
    model = fit(X, y, weights=(torch.arange(rows + 3) >= 3) * 0.3, solver=solver)
    assert_close(model.coef, coef, 1e-12)
    assert_close(model.intercept, intercept, 1e-10)
    assert (model.rank == features).all() and (model.n_rows == rows).all()


@pytest.mark.parametrize("batch, rows, features", [((300,), 61, 4), ((20,), 90, 15), ((), 30_011, 3), ((), 900, 170)])
def test_refinement_settles_moderate_condition_numbers_in_the_first_rung(fit, batch, rows, features):
    X, _, coef, _ = constructed(batch, rows, features)
    X[..., 1] += 1000 * X[..., 0]  # the normal equations alone would be off by 1e-10
    model = fit(X, X @ coef.double(), solver="cholesky")
    scale = X.std(-2)[..., None]
    assert ((model.coef - coef) * scale).norm(dim=-2).div((coef * scale).norm(dim=-2)).max() < 1e-11


def test_only_what_cannot_be_certified_climbs(launched, monkeypatch):
    X, y = randn(50, 30, 4), randn(50, 30)
    X[7], y[7] = conditioned(30, 4, 1e9)
    X[20, :, 3] = 1
    sizes, fused = [], kernels.load("cpu").fused_fit
    monkeypatch.setattr(
        kernels.load("cpu"), "fused_fit", lambda some, how: sizes.append(some.count) or fused(some, how)
    )
    model = tlr.fit(X, y)
    assert sizes == [50, 2] and launched & KERNELS == {"fit_batch", "answer_triangle"}
    for i in 6, 7, 20:
        assert_promised(model[i], X[i], y[i])


@pytest.mark.parametrize(
    "solver, deficient, wanted", [("lstsq", 0, "lstsq"), ("lstsq", 1, "pinv"), ("pinv", 0, "pinv"), ("pinv", 1, "pinv")]
)
def test_a_named_solver_runs_its_torch_routine(monkeypatch, solver, deficient, wanted):
    X, y, called = randn(20, 3), randn(20), set()
    X[:, 0] *= 1 - deficient
    for name in "lstsq", "pinv":
        routine = getattr(torch.linalg, name)
        monkeypatch.setattr(torch.linalg, name, lambda *a, n=name, f=routine, **k: called.add(n) or f(*a, **k))
    assert_promised(tlr.fit(X, y, solver=solver), X, y)
    assert called == {wanted}


@pytest.mark.parametrize("ridge", [0.0, 2.0])
@pytest.mark.parametrize("batch, rows, features, kernel", [((61,), 7, 41, "fit_wide"), ((), 150, 1100, "sum_columns")])
def test_wide_problems(launched, ridge, batch, rows, features, kernel):
    X, y = randn(*batch, rows, features) + 2, randn(*batch, rows, 3)
    model = tlr.fit(X, y, ridge=ridge, solver="cholesky")
    Z = X - X.mean(-2, keepdim=True)
    assert kernel in launched and (model.rank == (features if ridge else rows - 1)).all()
    assert_close(model.coef, Z.mT @ torch.linalg.pinv(Z @ Z.mT + ridge * torch.eye(rows), rtol=1e-10) @ y, 1e-12)


@pytest.mark.parametrize("kind", ["plain", "ill-conditioned", "low rank", "far", "wide", "ridge", "no intercept"])
@pytest.mark.parametrize("dtype", [F32, F64])
def test_a_design_with_very_many_targets(fit, solver, dtype, kind, request, monkeypatch):
    if "lanes" in request.node.name:  # else the dense kernel takes so few
        monkeypatch.setattr(routing, "MIN_PROJECTED", 0)
    X, _ = conditioned(30, 5, (1e4 if dtype == F32 else 1e10) if kind == "ill-conditioned" else 3)
    X = dict(far=X + 1e4, wide=X[:4]).get(kind, X).to(dtype)
    if kind == "low rank":
        X[:, 3], X[:, 4] = 4 * X[:, 0], 7
    y = (X.double() @ randn(5, 400) + (torch.arange(400) % 2) * randn(len(X), 400)).to(dtype)
    options = dict(weights=torch.rand(len(X)), ridge=0.5 * (kind == "ridge"), intercept=kind != "no intercept")
    model = fit(X[None], y.T.contiguous(), solver=solver, **options)
    for k in 0, 1, 2, 398, 399:
        assert_promised(model[k], X, y[:, k], **options)


@pytest.mark.parametrize("threshold", [0, 10**9])
def test_one_bad_target_among_very_many(fit, monkeypatch, threshold):
    monkeypatch.setattr(routing, "MIN_PROJECTED", threshold)
    X, y, coef, _ = constructed((), 20, 2, 500)
    y[4, 321] = NAN
    with pytest.raises(ValueError, match="row 4, target 321"):
        fit(X, y)
    model, good = fit(X, y, nan_policy="propagate"), torch.arange(500) != 321
    assert torch.equal(model.intercept.isfinite(), good)
    assert_close(model.coef[:, good], coef[:, good])
    assert fit(X, y, weights=torch.zeros(20)).coef.isnan().all()


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("rows, features, targets", [(60, 8, 3001), (90, 60, 9001), (20, 50, 1501)])
def test_a_deficient_design_is_factored_once_for_all_targets(launched, monkeypatch, dtype, rows, features, targets):
    X, y, calls, qr = randn(rows, features, dtype=dtype), randn(rows, targets, dtype=dtype), [], torch.linalg.qr
    X[:, 1], X[2] = 2 * X[:, 0], X[3] * (torch.arange(features) > 1)
    X[3] = X[2]
    monkeypatch.setattr(torch.linalg, "qr", lambda *given: calls.append(1) or qr(*given))
    model = tlr.fit(X, y)
    assert "project" in launched and "answer_triangle" not in launched and len(calls) == 1
    assert (model.rank == min(features - 1, rows - 2)).all()
    some = [0, targets // 2, -1]
    few = tlr.fit(X, y[:, some])
    assert_close(model.coef[:, some], few.coef, 1e-6 if dtype == F32 else 1e-12)
    assert_close(model.predict(X)[:, some], few.predict(X), 1e-6 if dtype == F32 else 1e-12)


def test_a_spoilt_target_does_not_cost_the_others_their_first_rung(launched):
    X, y, coef, _ = constructed((), 141, 60, 9001)
    coef = coef.double()
    y[5, 7] = coef[:, 7] = NAN
    assert_close(tlr.fit(X, y, nan_policy="propagate").coef, coef, 1e-12)
    with pytest.raises(ValueError, match="row 5"):
        tlr.fit(X, y)


@pytest.mark.parametrize("route", ["apart", "groups", "spectrum"])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("design", ["plain", "far", "deficient"])
def test_a_ridge_for_each_target(monkeypatch, route, intercept, design):
    X, y, weights = randn(40, 5, dtype=F32) + 100 * (design == "far"), randn(40, 24, dtype=F32), torch.rand(40)
    X[:, 4] = X[:, 3 if design == "deficient" else 4]
    X[0, 0], weights[0], y[:, 2], y[9, 0], ridge = NAN, 0, 7, NAN, torch.tensor([0, 1e-9, 1e-8, 2, 0, 1e9]).repeat(4)
    monkeypatch.setattr(routing, "route_of_ridges", lambda _, __, first: route if first else "apart")
    options = dict(weights=weights, intercept=intercept, nan_policy="propagate")
    model = tlr.fit(X, y, ridge=ridge, **options)
    for k in range(24):
        alone = tlr.fit(X, y[:, k], ridge=ridge[k].item(), **options)
        assert_close(model.coef[:, k], alone.coef, 1e-6)
        assert_close(model.predict(X[1:])[:, k], alone.predict(X[1:]), 1e-6)
        assert (model.rank[k], model.n_rows[k]) == (alone.rank, alone.n_rows)


@pytest.mark.parametrize("small", [False, True])
def test_many_ridges_share_one_decomposition(launched, request, small):
    X, y, ridge = randn(500, 60, dtype=F32), randn(500, 600, dtype=F32), torch.rand(600)
    if small:
        request.getfixturevalue("small_work_space")
    model = tlr.fit(X, y, ridge=ridge)
    assert not launched & KERNELS
    centred = X.double() - X.double().mean(0)
    gram = centred.T @ centred + ridge[:, None, None] * torch.eye(60)
    assert_close(model.coef.T, torch.linalg.solve(gram, y.double().T @ centred), 1e-6)


LAYOUTS = {
    "column by column": lambda t: t.mT.contiguous().mT,
    "batch last": lambda t: t.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "some columns": lambda t: torch.cat([t, t[..., :1] * NAN], -1)[..., :-1],
    "few columns": lambda t: torch.cat([t, (t * NAN).repeat(1, 1, 9)], -1)[..., : t.shape[-1]],
    "every other row": lambda t: torch.stack([t, t * NAN], -2)[..., 0, :],
    "every other column": lambda t: torch.stack([t, t * NAN], -1)[..., 0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("batch, rows, features", [(19, 37, 3), (19, 45, 9), (1, 9000, 3), (9, 6, 40)])
def test_any_strides(fit, layout, batch, rows, features):
    X, y, weights = (randn(batch, rows, width, dtype=F32) for width in (features, 1, 1))
    weights = weights.abs()
    want = fit(X, y, weights=weights[..., 0], solver="lstsq")
    X, y, weights = map(LAYOUTS[layout], (X, y, weights))
    assert_close(fit(X, y, weights=weights[..., 0], solver="cholesky").coef, want.coef, 1e-6)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "int8", "uint8", "int16", "uint16", "int32", "int64", "bool"])
def test_every_dtype_is_read_exactly(fit, name):
    dtype = getattr(torch, name)
    low, high = (0, 2) if name == "bool" else (-100, 100) if dtype.is_signed else (0, 256)
    X, y, weights = torch.randint(low, high, (3, 50, 3)), torch.randint(low, high, (3, 50)), torch.randint(2, (3, 50))
    model = fit(X.to(dtype), y.to(dtype), weights=weights.to(dtype))
    assert model.coef.dtype == (F32 if dtype.is_floating_point else F64)
    assert_promised(model[2], X[2], y[2], weights=weights[2])


@pytest.mark.parametrize("solver", ["auto", "lstsq", "gd"])
@pytest.mark.parametrize("x, y", [
    ((40, 20, 3), (40, 20)), ((3, 1, 500, 2), (1, 4, 500, 2)), ((1, 20, 3), (30, 20, 4)), ((2, 6, 250), (2, 6, 2)),
    ((5000, 2), (5000,)),
])  # fmt: skip
def test_chunks_change_nothing(fit, solver, x, y, request, monkeypatch):
    monkeypatch.setattr(routing, "MAX_WIDE_NUMBERS", 0)
    X, y = randn(*x), randn(*y)
    X[..., -1], X[..., 1, 0] = X[..., 0], NAN
    options = dict(nan_policy="omit", solver=solver)
    want = fit(X, y, **options)
    scores = want.predict(X), want.mse(X, y, nan_policy="omit"), want.r2(X, y, nan_policy="omit")
    request.getfixturevalue("small_work_space")
    model, tol = fit(X, y, **options), 1e-5 if solver == "gd" else 1e-12
    assert_close(model.coef, want.coef, tol)
    assert torch.equal(model.n_rows, want.n_rows)
    again = model.predict(X), model.mse(X, y, nan_policy="omit"), model.r2(X, y, nan_policy="omit")
    for got, wanted in zip(again, scores, strict=True):
        assert_close(got, wanted, tol)
