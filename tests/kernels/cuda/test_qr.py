"""The Triton kernels of the careful rung: the triangle, and its answer of least norm."""

import pytest
import torch

import torchlinreg as tlr
from tests.kernels.cuda.test_guard import assert_falls_back, slightly, spoil
from tests.kernels.cuda.watch import Watch
from tests.kernels.test_triangle import assert_stands_for
from tests.reference import F32, F64, INF, NAN, assert_close, assert_promised, conditioned, randn
from tests.solvers.test_rank import low_rank
from torchlinreg import kernels
from torchlinreg.inputs.arguments import to_problem
from torchlinreg.inputs.axes import NO_AXES
from torchlinreg.kernels import portable
from torchlinreg.kernels.cuda import qr
from torchlinreg.problem.solution import UNSETTLED
from torchlinreg.solvers.closed_form import orthogonal


@pytest.fixture
def short_runs(monkeypatch):
    """A program takes one tile, and merges two triangles."""
    monkeypatch.setattr(qr, "MIN_TILES", 1)
    monkeypatch.setattr(qr, "_fan", lambda problem: 2)


@pytest.mark.parametrize(
    "rows, features, targets, dtype, intercept, weighted",
    [(2, 3, 1, F64, True, False), (330, 2, 3, F64, True, True), (40, 8, 0, F32, False, True),
     (35, 17, 2, F32, True, False)],
)  # fmt: skip
def test_a_triangle_stands_for_its_rows(
    triton_device, triton_launched, rows, features, targets, dtype, intercept, weighted
):
    X, y = randn(2, features, rows, dtype=dtype).mT + 1e3, randn(2, rows, targets, dtype=dtype)
    weights, given = torch.ones(2, rows, dtype=F64), None
    if weighted:
        weights = randn(2, rows).mul(3).exp()
        weights[0, :70], weights[1, 64:128], weights[:, 3::5] = 0, 1e-320, 0
        given = weights.to(triton_device)
    gapped = X.masked_fill(weights[..., None] == 0, NAN)
    problem, _ = to_problem(gapped.to(triton_device), y.to(triton_device), given, intercept=intercept)
    assert_stands_for(kernels.load("cuda").triangle(problem), X, y, weights, intercept)
    assert triton_launched == ["factor_rows", "merge_factors"][: 1 + (rows > 256)]


def test_split_rows_merge_in_a_tree_or_in_halves(triton_device, triton_launched, short_runs, monkeypatch):
    X, y, units = randn(1, 150, 2), randn(1, 150, 1), torch.tensor([1e-200, 1e200, 1e-200], dtype=F64)
    X[0, 7, 1] = y[0, 140] = NAN
    problem, _ = to_problem((X * units[:2]).to(triton_device), (y * units[2]).to(triton_device), nan_policy="omit")
    for work_space, merges in (10**6, 2), (35, 2):
        monkeypatch.setattr(type(problem), "work_space", work_space)
        triton_launched.clear()
        found = kernels.load("cuda").triangle(problem)
        scaled = {name: getattr(found, name).cpu() / units for name in ("factor", "origin", "drift")}
        found = found._replace(residual=found.residual / 1e-200, **scaled)
        assert_stands_for(found, X.nan_to_num(), y.nan_to_num(), (X.sum(2) + y[..., 0]).isfinite(), True)
        assert triton_launched.count("merge_factors") == merges


def carefully(device, X, y, weights=None, **options):
    """The careful rung alone."""
    moved = (None if t is None else t.to(device) for t in (X, y, weights))
    problem, many_targets = to_problem(*moved, **options)
    return tlr.LinearModel(orthogonal.solve(problem, "auto", kernels.load("cuda"))[0], many_targets, NO_AXES).to("cpu")


@pytest.mark.parametrize(
    "rows, features, dtype, options",
    [(25, 4, F32, {}), (3, 5, F64, {}), (12, 9, F64, dict(intercept=False)), (9, 3, F64, dict(ridge=1e30)),
     (3, 4, F64, dict(ridge=0.5))],
)  # fmt: skip
def test_every_rank(triton_device, triton_launched, rows, features, dtype, options):
    X = torch.stack([low_rank(rows, features, rank, dtype) for rank in (0, 2, features + 3)])
    y = randn(3, rows, dtype=dtype)
    model = carefully(triton_device, X, y, **options)
    assert triton_launched[-1] == "solve_factor"
    for i in range(3):
        assert_promised(model[i], X[i], y[i], **options)


@pytest.mark.parametrize("dtype", [F32, F64])
def test_units_and_conditioning(triton_device, dtype):
    a, b, c, d = (10 * randn(4, 30)).round()
    X = torch.stack([a, b, a + b, 2 * a, c, d, c - d], 1) * 2.0 ** torch.randint(-30, 31, (3, 1, 7))
    X, y = X.to(dtype), randn(3, 30, dtype=dtype)
    X[2], y[2] = conditioned(30, 7, 1e5 if dtype is F32 else 1e12, dtype)
    model = carefully(triton_device, X, y)
    for i in range(3):
        assert_promised(model[i], X[i], y[i])


def test_the_least_norm_never_spoils_the_fit(triton_device):
    x = torch.linspace(0, 60, 60, dtype=F64)[:, None]
    X, y = (x ** torch.arange(1, 15)).float(), (x[:, 0] / 10).cos().float()
    model = carefully(triton_device, X, y)
    assert model.rank < 14 and (X.double() @ model.coef.double() + model.intercept - y).norm() < 0.01 * y.norm()


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_what_is_not_finite_spoils_its_own_results_only(triton_device):
    X, y, weights = randn(5, 9, 2), randn(5, 9, 2), torch.ones(5, 9, dtype=F64)
    X[0, 3, 1], y[1, 2, 0], weights[2, 0], weights[3], weights[4] = NAN, INF, -1, 0, 1e308
    model = carefully(triton_device, X, y, weights, nan_policy="propagate")
    assert model.rank.flatten().tolist() == [UNSETTLED] * 3 + [2] + [UNSETTLED] * 2 + [0, 0] + [UNSETTLED] * 2
    assert model.coef.isnan().sum() == 18 and model.intercept.isnan().sum() == 9
    assert_close(model.coef[1, :, 1], tlr.fit(X[1], y[1, :, 1], solver="lstsq").coef)


def test_the_rung_does_not_wait(triton_device, triton_launched):
    X, y = low_rank(20, 3, 2).to(triton_device), randn(20).to(triton_device)
    problem, backend = to_problem(X, y)[0], kernels.load("cuda")
    orthogonal.solve(problem, "auto", backend)
    with Watch() as watch:
        orthogonal.solve(problem, "auto", backend)
    assert not watch.waits and triton_launched[-2:] == ["factor_rows", "solve_factor"]


def deficient(X, y):
    model = tlr.fit(X, y)
    return model.coef, model.intercept, model.rank.double()


def streamed(X, y):
    state = tlr.Accumulator().update(X, y, y.abs()).state_dict()
    return state["factor"].abs(), state["origin"], state["residual"], state["weight"], state["log_weight"]


@pytest.mark.parametrize(
    "kernel, position, call",
    [*((kernel, position, streamed) for kernel in ("factor_rows", "merge_factors") for position in (-2, -1)),
     *(("solve_factor", position, deficient) for position in (5, 6, -5, -4, -3, -2, -1))],
)  # fmt: skip
def test_each_result_is_compared(guarded_device, launches, short_runs, monkeypatch, kernel, position, call):
    X, y = randn(70 if kernel == "merge_factors" else 9, 2) + 2, randn(70 if kernel == "merge_factors" else 9) + 3
    if call is deficient:
        X[:, 1] = 2 * X[:, 0]
    if position < 0:  # or the kernel would be tried once more, without a solution to fill in
        monkeypatch.setattr(kernels.load("cuda"), "least_norm", portable.least_norm)
    spoil(monkeypatch, kernel, position, slightly)
    assert_falls_back(launches, kernel, f"kernel {kernel} with", call, X.to(guarded_device), y.to(guarded_device))
