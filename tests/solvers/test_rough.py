"""The rung for many features keeps the promises, or hands on."""

import math

import pytest
import torch

import torchlinreg as tlr
from tests.reference import F32, F64, NAN, assert_close, conditioned, randn
from torchlinreg import kernels
from torchlinreg.inputs.arguments import to_problem
from torchlinreg.kernels import routing
from torchlinreg.kernels.cpu.launch import rough_gram
from torchlinreg.solvers.closed_form import ladder, rough
from torchlinreg.solvers.closed_form.preconditioning import RoughFactor

ROWS, FEATURES = 4002, 101
PROMISED = {F32: 1e-6, F64: 1e-13}


@pytest.fixture(params=[1, 3], ids=["all rows", "merged"])
def ranks(request, monkeypatch):
    """Small problems take the rung too. These are the ranks that it has found, or -1 where it has handed on."""
    found, solve = [], rough.solve

    def recorded(problem, backend):
        solution, settled = solve(problem, backend)
        found.extend(solution.rank.amin(-1).flatten().tolist())
        return solution, settled

    monkeypatch.setattr(routing, "MIN_ROUGH_FEATURES", 0)
    monkeypatch.setattr(routing, "MIN_ROUGH_PRODUCTS", 0)
    monkeypatch.setattr(routing, "ROUGH_TARGET_RATIO", 0)
    monkeypatch.setattr(rough_gram, "rows_to_merge", lambda problem: request.param)
    monkeypatch.setattr(rough, "solve", recorded)
    return found


def design(kind="mixed", rows=ROWS // 2, features=FEATURES, kappa=100):
    """Whole numbers."""
    X = (conditioned(rows, features, kappa)[0] * 1000).round()
    if kind == "sorted":  # by a category, and within that by time
        X[:, 0], X[:, 1:30] = torch.arange(rows), (torch.arange(rows)[:, None] * 30 // rows == torch.arange(29))
    if kind == "rare":
        X[:, :20] = torch.arange(rows)[:, None] == 700 + torch.arange(20)
    return X + 20_000 * (kind == "far")


def known(half, dtype, targets=1, intercept=-100_000):
    """X, y and the exact coef. Each row comes twice, with opposite residuals."""
    coef, noise = torch.randint(-5, 6, (half.shape[1], targets)).double(), randn(len(half), targets).mul(3000).round()
    X = half.repeat_interleave(2, 0)
    return X.to(dtype), (X @ coef + intercept + torch.stack([noise, -noise], 1).flatten(0, 1)).to(dtype), coef


def assert_promised(model, X, y, coef, weights=None, intercept=True):
    weights = torch.ones(len(X), 1, dtype=F64) if weights is None else weights.double()[:, None]
    data = torch.cat([X, y], 1).double()
    mean = (weights * data).sum(0) / weights.sum() * intercept
    norms, y_norms = (weights * (data - mean).square()).sum(0).sqrt().split([X.shape[1], y.shape[1]])
    size = (coef * norms[:, None]).norm(dim=0).maximum(y_norms)
    allowed = PROMISED[X.dtype] * size
    assert (((model.coef.cpu() - coef) * norms[:, None]).norm(dim=0) <= allowed).all()
    assert (model.rank == X.shape[1]).all()
    at_centre = model.to("cpu").predict(centre := mean[None, : X.shape[1]].to(X.dtype))[0].double()
    wanted = mean[X.shape[1] :] + (centre - mean[: X.shape[1]])[0] @ coef
    assert ((at_centre - wanted).abs() <= allowed / weights.sum().sqrt() + PROMISED[X.dtype] * wanted.abs()).all()


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("kind, targets", [("mixed", 1), ("mixed", 3), ("sorted", 1), ("rare", 1), ("far", 1)])
def test_it_settles_hard_designs(ranks, kind, targets, dtype):
    X, y, coef = known(design(kind), dtype, targets)
    assert_promised(tlr.fit(X, y), X, y, coef)
    assert ranks == [FEATURES]


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("kind", ["weights", "mask", "omit", "columns", "strides", "no intercept", "portable"])
def test_it_takes_what_fit_takes(ranks, monkeypatch, kind, dtype):
    X, y, coef = known(design(), dtype, intercept=7 * (kind != "no intercept"))
    weights, given, options = torch.ones(ROWS), X.clone(), dict(intercept=kind != "no intercept")
    if kind == "weights":
        options["weights"] = weights = randn(ROWS // 2).exp().repeat_interleave(2)
    if kind in ("mask", "omit"):
        weights = (torch.arange(ROWS) >= 500) & (torch.arange(ROWS) // 2 % 5 > 0)
        given[~weights, 3] = NAN
        options |= dict(weights=weights) if kind == "mask" else dict(nan_policy="omit")
    if kind in ("columns", "strides"):
        given = X.T.contiguous().T if kind == "columns" else X.repeat_interleave(2, 1)[:, ::2]
    if kind == "portable":
        monkeypatch.setattr(kernels, "backend_for", lambda problem: kernels.load("portable"))
        monkeypatch.setattr(ladder, "_tries_rough", lambda *_: True)
    model = tlr.fit(given, y, **options)
    assert_promised(model, X, y, coef, weights, options["intercept"])
    assert ranks == [FEATURES] and model.n_rows == weights.count_nonzero()


@pytest.mark.parametrize("dtype", [F32, F64])
def test_a_ridge_holds_up_low_rank(ranks, dtype):
    X, y, _ = known(design(), dtype)
    X[:, 0], X[:, 1] = 5.0, X[:, 2]
    model, ridge = tlr.fit(X, y, ridge=1e7), 1e7**0.5 * torch.eye(FEATURES, FEATURES + 1, dtype=F64)
    rows = torch.cat([ridge, torch.cat([X, torch.ones_like(y)], 1).double()])
    wanted = torch.linalg.lstsq(rows, torch.cat([ridge[:, -1:], y.double()]), driver="gels").solution
    assert_close(model.coef, wanted[:-1], 10 * PROMISED[dtype] + 1e-11)
    assert ranks == [FEATURES]


@pytest.mark.parametrize("dtype", [F32, F64])
def test_each_problem_of_a_batch_is_settled_or_handed_on(ranks, dtype):
    halves = [design(), design(), design(), design(kappa=3000), design(kappa=1), design()]
    halves[1][:, 0], halves[2][:, :30] = halves[1][:, 1] - halves[1][:, 2], torch.eye(30).repeat(70, 1)[: ROWS // 2]
    X, y, coef = (torch.stack(parts) for parts in zip(*(known(half, dtype) for half in halves), strict=True))
    y[5, 77] = NAN
    model = tlr.fit(X, y, nan_policy="propagate")
    assert ranks == [FEATURES, -1, -1, -1, FEATURES, -1]
    assert model.rank[1:3].eq(FEATURES - 1).all() and model.coef[5].isnan().all()
    assert_close(model.coef[1:3], tlr.fit(X[1:3], y[1:3], solver="pinv").coef, 1e-4)
    for number in 0, 3, 4:
        assert_promised(model[number], X[number], y[number], coef[number])
    with pytest.raises(ValueError, match="NaN"):
        tlr.fit(X[5], y[5])


@pytest.mark.parametrize(
    "x_scale, y_scale, weight, settled",
    [(0, -300, 0, True), (0, 300, 0, True), (20, 0, 0, True), (-75, 0, 0, False), (70, 0, 0, False),
     (0, -600, 0, False), (0, 0, -150, False)],
)  # fmt: skip
def test_the_range_of_float32_does_not_matter(ranks, x_scale, y_scale, weight, settled):
    X, y, coef = known(design(), F64)
    model = tlr.fit(X * 2.0**x_scale, y * 2.0**y_scale, weights=torch.full((ROWS,), 2.0**weight, dtype=F64))
    assert_close(model.coef * 2.0 ** (x_scale - y_scale), coef, 1e-12)
    assert ranks == [FEATURES if settled else -1] or weight


def test_columns_that_are_only_rounding_are_cut(ranks):
    X, y = randn(ROWS, FEATURES, dtype=F32), randn(ROWS, dtype=F32)
    X[:, 0] = 1 + (X[:, 0] > 0) * 2.0**-23
    assert tlr.fit(X, y).rank == FEATURES - 1 and ranks == [-1]


@pytest.mark.parametrize("dtype", [F32, F64])
def test_constant_and_exact_targets(ranks, dtype):
    X, y, coef = known(design(), dtype, 3)
    y[:, 0], y[:, 1], coef[:, 0] = 0.1, X.double() @ coef[:, 1], 0.0
    assert_promised(model := tlr.fit(X, y), X, y[:, :3], coef)
    assert ranks == [FEATURES] and model.intercept[0] == y[0, 0]


def test_gradients(ranks):
    inputs = [t.requires_grad_() for t in (*conditioned(ROWS, FEATURES, 30), torch.rand(ROWS, dtype=F64))]
    X, y, weights = inputs
    A, direction = torch.cat([X, torch.ones(ROWS, 1)], 1), randn(FEATURES + 1)
    wanted = torch.autograd.grad(torch.linalg.solve(A.T * weights @ A, A.T * weights @ y) @ direction, inputs)
    model = tlr.fit(X, y, weights=weights)
    found = torch.autograd.grad(model.coef @ direction[:-1] + model.intercept * direction[-1], inputs)
    assert ranks == [FEATURES]
    for got, want in zip(found, wanted, strict=True):
        assert_close(got, want, 1e-9)


def test_no_setting_changes_its_bits(ranks):
    X, y = conditioned(ROWS, FEATURES, 100, F32)
    plain, before = tlr.fit(X, y), torch.get_float32_matmul_precision()
    try:
        torch.set_float32_matmul_precision("medium")
        with torch.autocast("cpu"):
            assert torch.equal(tlr.fit(X, y).coef, plain.coef)
    finally:
        torch.set_float32_matmul_precision(before)
    assert ranks == [FEATURES] * 2


def lined_up(kind, rows, features):
    """Designs whose products would round alike."""
    row, column = torch.arange(rows)[:, None], torch.arange(features)
    return {
        "steps": lambda: (row * features // rows >= column) * 0.7 + (row % 2 == 0) * 0.1,
        "dummies": lambda: (row * (features + 1) // rows == column) * 0.3,
        "alike": lambda: (column % 2 + 1) * 0.7 + 3.0 * (row % features == column),
        "waves": lambda: torch.cos(math.pi * (row + 0.5) * (column + 1) / rows),
        "one factor": lambda: randn(rows, 1) + 0.1 * randn(rows, features),
    }[kind]().float()


@pytest.mark.parametrize("kind", ["steps", "dummies", "alike", "waves", "one factor"])
def test_the_bounds_hold(ranks, kind):
    X = lined_up(kind, ROWS, FEATURES)
    factor = RoughFactor(to_problem(X, X[:, 0], intercept=kind != "alike")[0], kernels.load("cpu"))
    used = slice(kind == "alike", None)
    terms = (torch.cat([torch.ones(ROWS, 1), X - factor.shift[:, :-1]], 1) * factor.scales[0])[:, used]
    gram, upper = terms.T @ terms, factor.upper[0, used, used].double()
    assert factor.usable
    assert torch.linalg.eigvalsh(gram)[0] >= factor.least > 0
    assert torch.linalg.eigvalsh(factor.excess * gram - upper.T @ upper)[0] >= 0


def test_large_problems_take_it_by_themselves(launched):
    X, y, coef = known(torch.randint(-99, 99, (16_000, 440)).double(), F32)
    assert_promised(tlr.fit(X, y), X, y, coef)
    assert {"write_sketch", "multiply_panels", "sum_residuals"} <= launched and "sum_rows" not in launched
