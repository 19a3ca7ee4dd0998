"""Each Triton kernel runs, and gives the constructed answer: on the GPU, or else in the interpreter."""

import numpy as np
import pytest
import torch

import torchlinreg as tlr
from tests.reference import F32, F64, INF, NAN, assert_close, assert_promised, conditioned, constructed, randn
from tests.solvers.test_routes import LAYOUTS
from torchlinreg import kernels
from torchlinreg.inputs.arguments import to_problem

LANES, TILES, SOLVE = "fit_lanes", "fit_tiles", "solve_sums"
# (batch, rows, features, targets), and the launches for float32
ROUTES = [
    ((17,), 11, 1, 1, [LANES]),
    ((3, 3), 37, 6, 2, [LANES]),
    ((3,), 513, 8, 1, [LANES]),
    ((9,), 512, 7, 1, [LANES, SOLVE]),
    ((), 4201, 2, 4, [LANES, SOLVE]),
    ((2,), 41, 9, 1, [TILES]),
    ((2,), 53, 3, 16, [TILES]),
    ((2,), 601, 16, 3, [TILES, SOLVE]),
    ((), 1101, 32, 1, [TILES, SOLVE]),
    ((), 151, 33, 2, [TILES]),
    ((), 401, 128, 1, [TILES]),
]


@pytest.fixture
def fit(triton_device):
    """The first rung alone, so that no other can make up for a kernel's fault."""

    def on_device(*data, **options):
        options = {name: v.to(triton_device) if torch.is_tensor(v) else v for name, v in options.items()}
        return tlr.fit(*(t.to(triton_device) for t in data), solver="cholesky", **options).to("cpu")

    return on_device


@pytest.fixture(params=["lanes", "tiles", "split"])
def layout(request, triton_device, monkeypatch):
    """Small problems in each of the three forms of the float32 solve."""
    from torchlinreg.kernels.cuda import shapes

    if request.param == "tiles":
        monkeypatch.setattr(shapes, "MAX_LANE_SUMS", 0)
    elif request.param == "split":
        monkeypatch.setattr(shapes, "MAX_CHAIN", 2)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("batch, rows, features, targets, launches", ROUTES)
def test_every_route(fit, triton_launched, dtype, batch, rows, features, targets, launches):
    X, y, coef, intercept = constructed(batch, rows, features, targets, dtype)
    model = fit(X, y)
    assert triton_launched == (launches if dtype == F32 else [*launches, "sum_residuals", SOLVE])
    assert_close(model.coef, coef, 1e-6 if dtype == F32 else 1e-12)
    assert_close(model.intercept, intercept, 1e-6 if dtype == F32 else 1e-10)
    assert_close(model.residuals(X, y), y.double() - X.double() @ coef.double() - intercept[..., None, :], 1e-4)
    assert (model.rank == features).all() and (model.n_rows == rows).all()


@pytest.mark.parametrize("features, targets", [(129, 1), (65, 17)])
def test_larger_problems_go_to_torch(fit, triton_launched, features, targets):
    X, y, coef, _ = constructed((), 401, features, targets, F32)
    assert_close(fit(X, y).coef, coef, 1e-6)
    assert not triton_launched


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("policy", ["raise", "omit"])
def test_weights_ridges_and_absent_rows(fit, layout, triton_launched, policy, intercept):
    X, y, weights = randn(3, 90, 4, dtype=F32) + 3, randn(3, 90, dtype=F32), torch.rand(3, 90)
    X[0, :70, 1], y[1, 0], weights[2], ridge = NAN, NAN, 0, torch.tensor([0.5, 0, 1], dtype=F64)
    left = weights * (X.sum(2) + y).isfinite()
    model = fit(
        X, y, weights=weights if policy == "omit" else left, ridge=ridge, intercept=intercept, nan_policy=policy
    )
    assert ("find_anchors" in triton_launched) == (policy == "omit" and intercept)
    assert model.n_rows.tolist() == [20, 89, 0] and model.rank[2] == 0 and model.coef[2].isnan().all()
    for i in 0, 1:
        assert_promised(model[i], X[i], y[i], weights=left[i], ridge=ridge[i], intercept=intercept)


def test_a_fault_spoils_its_own_problem_or_target(fit, layout):
    X, y, coef, _ = constructed((5,), 21, 2, 2, F32)
    weights, ridge = torch.ones(5, 21), torch.tensor([0, 0, 0, -1e-9, 0])
    X[0, 20, 1], y[1, 3, 0], weights[2, 7] = INF, NAN, -1
    model = fit(X, y, weights=weights, ridge=ridge, nan_policy="propagate")
    good = torch.tensor([[0, 0], [0, 1], [0, 0], [0, 0], [1, 1]], dtype=torch.bool)
    assert torch.equal(model.rank, torch.where(good, 2, -1)) and torch.equal(model.intercept.isfinite(), good)
    assert_close(model.coef.mT[good], coef.mT[good], 1e-6)
    assert model.coef.mT[~good].isnan().all()


def test_the_certificate_passes_what_is_accurate_and_no_more(fit, layout):
    problems = [conditioned(40, 4, kappa, F32, noise=0) for kappa in (1, 1e3, 1e6)]
    X, y = map(torch.stack, zip(*problems, strict=True))
    model = fit(X * torch.tensor([1e-12, 1, 1e6, 1e12]), y)
    assert model.rank.tolist() == [4, 4, -1]
    assert_promised(model[1], X[1] * torch.tensor([1e-12, 1, 1e6, 1e12]), y[1])


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("features", [4, 12])
def test_any_strides(triton_device, name, features):
    X, y, coef, _ = constructed((2,), 41, features, 1, F32)
    X, y, weights = (LAYOUTS[name](t.to(triton_device)) for t in (X, y, torch.full_like(y, 0.5)))
    assert_close(tlr.fit(X, y, weights=weights[..., 0], solver="cholesky").coef, coef, 1e-6)


def test_batch_dimensions_that_broadcast(fit, layout):
    X, y, ridge = randn(3, 1, 20, 2, dtype=F32), randn(2, 3, 20, dtype=F32).transpose(0, 1), torch.rand(3, 2).double()
    weights = torch.rand(1, 2, 20)
    model = fit(X, y, weights=weights, ridge=ridge)
    for i, j in np.ndindex(3, 2):
        assert_promised(model[i, j], X[i, 0], y[i, j], weights=weights[0, j], ridge=ridge[i, j])


@pytest.mark.parametrize("batch", [(6,), (2, 3)])
def test_some_problems_of_a_batch(triton_device, batch):
    X, y, coef, _ = constructed(batch, 21, 2, 1, F32)
    problem, _ = to_problem(X.to(triton_device), y.to(triton_device), torch.ones(21, device=triton_device))
    for index in range(2, 5), torch.tensor([5, 0], device=triton_device):
        solution, _ = kernels.load("cuda").fused_fit(problem.select(index), "cholesky")
        assert_close(solution.coef.mT, coef.reshape(6, 2, 1)[list(map(int, index))], 1e-6)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "int8", "uint16", "int64", "bool"])
@pytest.mark.parametrize("features", [4, 10])
def test_every_dtype_is_read_exactly(fit, name, features):
    dtype = getattr(torch, name)
    low, high = (0, 2) if name == "bool" else (-100, 100) if dtype.is_signed else (0, 256)
    X, y, weights = torch.randint(low, high, (60, features)), torch.randint(low, high, (60,)), torch.arange(60) % 4 > 0
    assert_promised(fit(X.to(dtype), y.to(dtype), weights=weights.to(dtype)), X, y, weights=weights)


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["problems", "rows", "columns"])
def test_offsets_past_two_to_the_31(triton_device, layout, axis):
    """Each stride fits into 32 bits, but its multiples do not. Only the pages in use take memory."""
    X, y, coef, _ = constructed((3,), 21, 3, 1, F32)
    strides = [63, 3, 1]
    strides[axis] = 2**31 // (X.shape[axis] - 1) + 1000
    memory = torch.from_numpy(np.zeros(2**31 + 2**16, np.float16)).to(triton_device)
    far_apart = memory.as_strided(X.shape, strides).copy_(X)
    assert_close(tlr.fit(far_apart, y.to(triton_device), solver="cholesky").coef, coef, 1e-6)


@pytest.mark.parametrize(
    "options", [{}, dict(ridge=1e-9), dict(intercept=False), dict(weights=torch.rand(40))], ids=list
)
def test_float64_is_refined_where_it_needs_it(fit, layout, options):
    """Without the refinement, the second problem would have lost six digits."""
    problems = [conditioned(40, 4, kappa, F64, noise=0) for kappa in (1, 1e3, 1e9)]
    X, y = map(torch.stack, zip(*problems, strict=True))
    y = torch.stack([y, 0 * y, 3 * y], 2)
    model = fit(X, y, **options)
    assert (model.rank[:2] == 4).all() and (model.coef[:2, :, 1] == 0).all()
    assert torch.equal(model.coef.isnan().any(1), model.rank == -1) and torch.equal(
        model.intercept.isnan(), model.rank == -1
    )
    assert "ridge" in options or model.rank[2, 0] == -1
    for i in 0, 1:
        assert_promised(fit(X[i], y[i, :, 0], **options), X[i], y[i, :, 0], **options)
        assert_close(model.coef[i, :, 2] / 3, tlr.fit(X[i], y[i, :, 0], solver="pinv", **options).coef, 1e-11)


def test_a_settled_float64_problem_is_not_read_again(triton_device, monkeypatch):
    from torchlinreg.kernels.cuda import fitting

    X, y = map(torch.stack, zip(*(conditioned(30, 3, kappa, F64) for kappa in (1, 1e3)), strict=True))
    found, residual_sums = [], fitting.residual_sums

    def recorded(problem, lines, counts):
        found.append(counts[:, 0, 0].tolist())
        problem.X[0] = NAN  # nothing may depend on it any more
        return residual_sums(problem, lines, counts)

    monkeypatch.setattr(fitting, "residual_sums", recorded)
    model = tlr.fit(X.to(triton_device, copy=True), y.to(triton_device), solver="cholesky").to("cpu")
    assert found == [[3, -1]]
    for i in 0, 1:
        assert_promised(model[i], X[i], y[i])


@pytest.mark.parametrize("batch, targets, dtype", [((), 32, F32), ((2,), 35, F32), ((), 17, F64)])
def test_more_targets_go_in_runs(fit, triton_launched, batch, targets, dtype):
    X, y, coef, intercept = constructed(batch, 21, 3, targets, dtype)
    y[..., 4, 16] = NAN
    model = fit(X, y, weights=torch.ones(21), nan_policy="propagate")
    assert TILES in triton_launched and torch.equal(model.rank < 0, y.isnan().any(-2))
    good = torch.arange(targets) != 16
    assert_close(model.coef[..., good], coef[..., good], 1e-6 if dtype == F32 else 1e-12)
    assert_close(model.predict(X)[..., good], (X.double() @ coef.double() + intercept[..., None, :])[..., good], 1e-6)
