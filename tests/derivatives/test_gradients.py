"""Derivatives of a fit, against finite differences and a textbook solve in plain torch."""

import subprocess
import sys

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import torchlinreg as tlr
from tests.reference import F32, F64, NAN, assert_close, conditioned, randn
from torchlinreg.derivatives import batches, rule
from torchlinreg.model import prediction

ALL_SOLVERS = pytest.mark.parametrize("solver", ["auto", "lstsq", "pinv", "cholesky"])
# The shapes of X, y, weights and ridge.
SHAPES = {
    "tall": ((2, 6, 2), (2, 6, 1), (2, 6), (2,)),
    "wide": ((2, 3, 5), (2, 3, 2), (2, 3), (2,)),
    "shared design": ((1, 2, 6, 2), (3, 2, 6, 2), (1, 1, 6), (1, 1)),
    "own weights": ((1, 6, 2), (1, 6, 1), (3, 6), ()),
    "own ridges": ((6, 2), (6, 3), (6,), (3,)),
}
EVERY_SHAPE = pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)


def leaves(*shapes, dtype=F64):
    X, y, *positive = shapes
    made = [randn(*X) + 1, randn(*y), *(0.5 + torch.rand(shape, dtype=F64) for shape in positive)]
    return tuple(t.to(dtype).requires_grad_() for t in made)


def results(fit, **options):
    """A function from the data to coef, the intercept and a prediction, as (B, D + 2, K)."""

    def call(X, y, weights=None, ridge=0.0):
        model = fit(X, y, weights=weights, ridge=ridge, **options)
        return torch.cat([model.coef, model.intercept[..., None, :], model.predict(X.new_ones(1, X.shape[-1]))], -2)

    return call


def textbook(X, y, weights=None, ridge=0.0):
    A = torch.cat([X, torch.ones_like(X[..., :1])], -1).double()
    left = A.mT if weights is None else A.mT * weights[..., None, :]
    penalty = torch.diag(torch.tensor([1.0] * X.shape[-1] + [0.0])) * torch.as_tensor(ridge, dtype=F64)[..., None, None]
    inverse = torch.linalg.inv(left @ A + penalty)
    solution = inverse @ left @ y.double()
    solution = solution + inverse @ (left @ (y - A @ solution) - penalty @ solution)  # one refinement
    return torch.cat([solution, solution.sum(-2, keepdim=True)], -2)


def gradients(call, inputs, seed=1):
    out = call(*inputs)
    given = torch.randn(out.shape, dtype=F32, generator=torch.Generator().manual_seed(seed))
    return torch.autograd.grad(out, inputs, given.to(out.dtype))


def assert_same_gradients(ours, theirs, inputs, tol):
    for got, want in zip(gradients(ours, inputs), gradients(theirs, inputs), strict=True):
        assert got.dtype == want.dtype and (got - want).abs().max() <= tol * want.abs().max()


@EVERY_SHAPE
@pytest.mark.parametrize("intercept", [True, False])
def test_against_finite_differences(fit, shapes, intercept):
    call, inputs = results(fit, intercept=intercept), leaves(*shapes)
    assert gradcheck(call, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(call, inputs, check_fwd_over_rev=True, fast_mode=True)


TRANSFORMS = {
    "jacrev": lambda f: func.jacrev(f, (0, 1, 2, 3)),
    "jacfwd": lambda f: func.jacfwd(f, (0, 1, 2, 3)),
    "hessian": lambda f: func.hessian(f, (0, 2)),
    "reverse twice": lambda f: func.jacrev(func.jacrev(f), (0, 1, 3)),
    "forward twice": lambda f: func.jacfwd(func.jacfwd(f, 2), (0, 2)),
    "third order": lambda f: func.jacrev(func.jacrev(func.grad(lambda *a: f(*a).sum(), 3), 2), 2),
    "vmap": lambda f: lambda X, y, w, r: func.vmap(f, (1, None, 0, None))(X.transpose(0, 1), y[0], w, r[0]),
    "vmap of grad": lambda f: func.vmap(func.grad(lambda *a: f(*a).square().sum(), (0, 1, 2, 3))),
    "vmap of a shared grad": lambda f: (
        lambda X, y, w, r: func.vmap(func.grad(lambda X, y: f(X, y, w[0], r[0]).sum()), (None, 0))(X[0], y)
    ),
    "grad of vmap": lambda f: func.grad(lambda *a: func.vmap(f)(*a).square().sum(), (0, 3)),
}


@ALL_SOLVERS
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("shapes", ["tall", "wide"])
def test_every_solver_under_every_transform(solver, transform, shapes):
    inputs = [t.detach() for t in leaves(*SHAPES[shapes])]
    got, want = (TRANSFORMS[transform](f)(*inputs) for f in (results(tlr.fit, solver=solver), textbook))
    torch.testing.assert_close(got, want, rtol=1e-8, atol=1e-8)


def test_vmap_can_return_the_model():
    X, y = randn(3, 9, 2), randn(3, 9)
    assert_close(func.vmap(tlr.fit)(X, y).r2(X, y), tlr.fit(X, y).r2(X, y))


@pytest.mark.parametrize("dtype, tol", [(F32, 2e-6), (F64, 1e-11)])
@pytest.mark.parametrize("shapes", [
    ((203, 37, 3), (203, 37, 1), (203, 37), ()), ((3, 9001, 1), (3, 9001, 1), (3, 9001), (3,)),
    ((700, 19), (700, 3), (700,), ()), ((20, 50, 7), (20, 50, 30), (20, 50), (20,)),
    ((9, 12, 70), (9, 12, 5), (9, 12), (9,)),
])  # fmt: skip
def test_larger_shapes(fit, shapes, dtype, tol):
    assert_same_gradients(results(fit), textbook, leaves(*shapes, dtype=dtype), tol)


def test_the_kernels_run_and_skip_what_is_not_needed(launched, monkeypatch):
    from torchlinreg.kernels import cpu

    X, y, weights = leaves((2000, 100, 3), (2000, 100), (2000, 100))
    asked, row_gradients = [], cpu.row_gradients
    monkeypatch.setattr(
        cpu, "row_gradients", lambda *a: asked.append([t is not None for t in a[2]]) or row_gradients(*a)
    )
    tlr.fit(X.detach(), y.detach(), weights=weights).coef.sum().backward()
    assert launched == {"fit_batch", "narrow", "sum_compensated", "invert_batch", "map_rows"}
    assert asked == [[False, False, True]]


@pytest.mark.parametrize("kappa, tol", [(1e3, 1e-9), (1e7, 1e-6)])
def test_ill_conditioned_problems(fit, kappa, tol):
    def by_qr(X, y):
        Q, R = torch.linalg.qr(X)
        return torch.linalg.solve_triangular(R, Q.mT @ y, upper=True)

    X, y = conditioned(30, 4, kappa)
    inputs = X.requires_grad_(), y[:, None].requires_grad_()
    assert_same_gradients(lambda X, y: fit(X, y, intercept=False).coef, by_qr, inputs, tol)


def test_float32_data_far_from_zero(fit):
    X, y = (1e4 + randn(50, 2)).float().requires_grad_(), (1e4 + randn(50, 1)).float().requires_grad_()

    def centred(X, y):
        A = torch.cat([X.double() - 1e4, torch.ones(50, 1)], 1)
        return (y.double() - 1e4) - A @ torch.linalg.solve(A.T @ A, A.T @ (y.double() - 1e4))

    assert_same_gradients(lambda X, y: fit(X, y).residuals(X, y), centred, (X, y), 1e-5)


@pytest.mark.parametrize("rows, features", [(8, 4), (4, 6), (5, 40)])
@pytest.mark.parametrize("rank", [2, 8])
def test_low_rank_and_fewer_rows_than_features(fit, rows, features, rank):
    def call(left, right, y, weights):
        return results(fit)(left @ right, y, weights)

    inputs = leaves((2, rows, rank), (2, rank, features)) + leaves((1,), (2, rows, 2), (2, rows))[1:]
    assert gradcheck(call, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(call, inputs, fast_mode=True)


def test_a_small_ridge_on_a_wide_float32_problem(fit):
    def dual(X, y):
        X, y = X.double(), y.double()
        return X.mT @ torch.linalg.solve(X @ X.mT + 1e-7 * torch.eye(5, dtype=F64), y)

    inputs = leaves((5, 20), (5, 2), dtype=F32)
    assert_same_gradients(lambda X, y: fit(X, y, ridge=1e-7, intercept=False).coef, dual, inputs, 2e-6)


@pytest.mark.parametrize("shapes", ["tall", "wide"])
def test_a_weight_of_zero_has_its_one_sided_gradient(fit, shapes):
    inputs = leaves(*SHAPES[shapes])
    inputs[2].data[:, 1] = 0
    assert_same_gradients(results(fit), textbook, inputs, 1e-11)
    got, want = (func.jacfwd(f, 2)(*inputs) for f in (results(fit), textbook))
    assert_close(got, want)


@ALL_SOLVERS
@pytest.mark.parametrize("features", [2, 9])
@pytest.mark.parametrize("policy", ["mask", "omit", "propagate"])
@pytest.mark.parametrize("mode", ["reverse", "replayed"])
def test_padding_and_empty_problems_pass_zero_back(fit, solver, features, policy, mode):
    X, y, weights = (t.detach() for t in leaves((3, 8, features), (3, 8, 2), (3, 8)))
    X[0, 6], y[0, 7], X[2] = NAN, NAN, NAN
    if policy != "omit":
        weights[0, 6:], weights[2] = 0, policy == "propagate"
    call = results(fit, solver=solver, nan_policy=policy.replace("mask", "raise"))

    def loss(call, *inputs):
        return call(*inputs, 0.5).nan_to_num().sin().sum()

    found = (func.grad if mode == "reverse" else func.jacfwd)(loss, (1, 2, 3))(call, X, y, weights)
    clean = func.grad(loss, (1, 2, 3))(textbook, X[0, :6], y[0, :6], weights[0, :6])
    for got, want in zip(found, clean, strict=True):
        assert got.isfinite().all() and not got[0, 6:].any() and not got[2].any()
        assert_close(got[0, :6], want)


def test_a_shared_design_without_features():
    y = randn(3, 8).requires_grad_()
    assert_close(torch.autograd.grad(tlr.fit(randn(1, 8, 0), y).intercept.sum(), y)[0], torch.full((3, 8), 1 / 8))


def test_targets_with_their_own_gaps(fit):
    X, y = leaves((7, 2), (7, 2))
    gaps = torch.zeros(7, 2).index_put((torch.tensor([1, 4]), torch.tensor([0, 1])), torch.tensor(NAN))
    assert gradcheck(lambda X, y: results(fit, nan_policy="omit")(X, y + gaps), (X, y), check_forward_ad=True)


@EVERY_SHAPE
def test_chunks_change_no_gradient(shapes, request):
    inputs = leaves(*shapes)
    want = gradients(results(tlr.fit), inputs)
    request.getfixturevalue("small_work_space")
    torch.testing.assert_close(gradients(results(tlr.fit), inputs), want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_and_autocast(dtype):
    inputs = leaves((4, 30, 2), (4, 30, 1), dtype=dtype)
    plain = gradients(results(tlr.fit), inputs)
    with torch.autocast("cpu", dtype):
        assert all(map(torch.equal, gradients(results(tlr.fit), inputs), plain))
    assert_same_gradients(results(tlr.fit), textbook, inputs, torch.finfo(dtype).eps)


@pytest.mark.parametrize("method", ["predict", "residuals", "mse"])
@pytest.mark.parametrize("batch, rows, targets", [(30, 21, 1), (2, 1003, 3), (3, 40, 19)])
def test_the_fused_prediction_matches_the_plain_one(fit, monkeypatch, method, batch, rows, targets):
    inputs = leaves((batch, rows, 3), (batch, rows, targets))
    inputs[0].data[0, 2, 1], inputs[0].data[1] = NAN, NAN

    def call(X, y):
        model = fit(X, y, nan_policy="omit" if targets == 1 else "propagate")
        if method == "mse":
            return model.mse(X, y, weights=(torch.arange(rows) != 2) * 0.7, nan_policy="propagate")
        return model.predict(X) if method == "predict" else model.residuals(X, y)

    def outcomes(fused, suits=prediction.has_fused_backward):
        monkeypatch.setattr(prediction, "has_fused_backward", lambda *a: fused and suits(*a))
        (first,) = torch.autograd.grad(call(*inputs).nan_to_num().square().sum(), inputs[0], create_graph=True)
        return call(*inputs), gradients(call, inputs), torch.autograd.grad(first.square().sum(), inputs)

    torch.testing.assert_close(outcomes(True), outcomes(False), equal_nan=True)


def test_a_call_without_gradients_stays_clear_of_autograd(monkeypatch):
    from torchlinreg import derivatives

    monkeypatch.setattr(derivatives, "differentiable_fit", None)
    X, y = leaves((9, 2), (9,))
    with torch.no_grad():
        assert not tlr.fit(X, y).coef.requires_grad


def test_descent_refuses_tangents():
    with forward_ad.dual_level(), pytest.raises(ValueError, match="cannot be differentiated"):
        tlr.fit(forward_ad.make_dual(randn(9, 2), randn(9, 2)), randn(9), solver="gd")


def training_loss(X, y, weights, ridge, solver):
    model = tlr.fit(X.tanh(), y, weights=weights, ridge=ridge, solver=solver)
    if solver in ("lstsq", "pinv"):  # a model's methods are the same for every solver, and slow to trace
        return model.coef.square().sum() + model.intercept.sum()
    return model.mse(X, y, weights=weights).sum() + model.predict(X).abs().mean() + model.intercept.sum()


@pytest.mark.parametrize(
    "solver, backend", [("auto", "inductor"), *((s, "aot_eager") for s in ("lstsq", "pinv", "cholesky"))]
)
def test_one_compiled_graph_for_all_sizes(solver, backend):
    torch.compiler.reset()
    compiled = torch.compile(training_loss, fullgraph=True, dynamic=True, backend=backend)
    for stance, (batch, rows) in ("default", (4, 9)), ("fail_on_recompile", (6, 13)):
        inputs = leaves((batch, rows, 2), (batch, rows), (batch, rows), (batch,))
        with torch.compiler.set_stance(stance):
            assert_same_gradients(lambda *a: compiled(*a, solver), lambda *a: training_loss(*a, solver), inputs, 1e-12)
    with pytest.raises(ValueError, match="ridge must be finite"):
        compiled(*inputs[:3], (-inputs[3]).detach().requires_grad_(), solver)


def test_the_operators_describe_themselves_truly():
    from torchlinreg.derivatives import operators

    data = randn(1, 6, 2), randn(3, 6, 2), *[None] * 6
    settings = operators.Settings(0.5, True, 1e-14, False, "auto", "omit", "")
    coef, intercept, centre, level, counts = operators.fit(*data, *settings)
    fitted = coef, centre, level, counts, coef, intercept[..., None], level, [True, True, *[False] * 6]
    for operator, extra in (operators.fit, ()), (operators.root, ()), (operators.gradients, fitted):
        checks = torch.library.opcheck(
            operator, (*data, *extra, *settings), test_utils=["test_schema", "test_faketensor"]
        )
        assert set(checks.values()) == {"SUCCESS"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@EVERY_SHAPE
def test_a_cuda_graph_holds_a_training_step(shapes):
    inputs = [t.detach().cuda().requires_grad_() for t in leaves(*shapes)]

    def step():
        return torch.autograd.grad(results(tlr.fit, solver="cholesky", nan_policy="propagate")(*inputs).sum(), inputs)

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    inputs[0].data.normal_()
    graph.replay()
    torch.testing.assert_close(captured, step())


def test_activation_checkpointing():
    def loss(X, y):
        return tlr.fit(X, y).residuals(X, y).square().sum()

    inputs = leaves((9000, 3), (9000,))
    assert_same_gradients(lambda *a: checkpoint(loss, *a, use_reentrant=False), loss, inputs, 1e-15)


@pytest.mark.parametrize("mode", ["real", "fake"])
def test_a_tracer_records_the_fit_and_not_its_buffers(mode):
    def residuals(X, y):
        return tlr.fit(X, y).residuals(X, y)

    X, y = randn(9000, 3), randn(9000)
    assert_close(make_fx(residuals, tracing_mode=mode)(X, y)(X.sin(), y), residuals(X.sin(), y))


def test_a_model_from_inference_mode_passes_gradients_to_new_data():
    X = randn(9000, 3)
    model = torch.inference_mode()(tlr.fit)(X, X[:, 0])
    assert_close(torch.autograd.grad(model.predict(X.requires_grad_()).sum(), X)[0], model.coef.expand(9000, 3))


def test_models_of_one_design_keep_their_own_centres():
    X, y = 1e9 + randn(1, 30, 2), randn(3, 30)
    X[0, 0], mask = 1e25, torch.arange(30) >= torch.tensor([[0], [5], [30]])
    model = tlr.fit(X, y, weights=mask)
    for data in X, X.clone().requires_grad_():
        assert_close(model.residuals(data, y)[1, 5:], model[1].residuals(X[0], y[1])[5:], 1e-13)
        assert model.predict(data)[2].isnan().all()


OTHER_CALLS = {
    "descent": lambda X, y: tlr.fit(X, y, solver="gd").coef,
    "groups": lambda X, y: tlr.fit_groups(X[0], y[0], torch.arange(9) % 2).predict(X[1], torch.arange(9) % 2),
    "rolling": lambda X, y: tlr.fit_rolling(X, y, 5).predict(X),
    "stream": lambda X, y: tlr.Accumulator().update(X, y).fit().coef,
    "ridge_cv": lambda X, y: tlr.ridge_cv(X, y, [0.1, 1.0]).cv_mse,
    "summarize": lambda X, y: tlr.summarize(X, y).stderr,
    "logistic": lambda X, y: tlr.fit_logistic(X, y > y.median(1, True)[0], ridge=1.0).predict_proba(X),
    "perceptron": lambda X, y: tlr.fit_perceptron(X, y > 0).error(X, y > 0),
}


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_the_other_calls_under_compile(name):
    X, y = randn(2, 9, 2), randn(2, 9)
    assert_close(torch.compile(OTHER_CALLS[name], backend="eager")(X, y), OTHER_CALLS[name](X, y))


def test_descent_refuses_vmap():
    X, y, call = randn(2, 9, 2), randn(2, 9), OTHER_CALLS["descent"]
    with pytest.raises(ValueError, match="cannot run under a transform"):
        func.vmap(call)(X, y)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("ridge", [0.0, 0.5])
@pytest.mark.parametrize("deficient", [False, True])
def test_many_targets_are_summed_first_for_the_design_alone(fit, monkeypatch, intercept, ridge, deficient):
    X, y, weights, direction = randn(3, 30, 4) + 10, randn(3, 30, 40) + 5, torch.rand(3, 30), randn(3, 30, 40)
    X[0, :, 3] = X[0, :, 2 if deficient else 3]
    X[0, 7], y[0, 7], weights[0, 7], y[1, 3, 5], X[2, 0, 0] = NAN, NAN, 0, NAN, NAN
    calls, summed, rows = [], rule._design_gradient, randn(3, 30, 4)
    monkeypatch.setattr(rule, "_design_gradient", lambda *given: calls.append(1) or summed(*given))
    monkeypatch.setattr(rule, "MIN_SUMMED_PRODUCTS", 0)

    def gradient(*leaves):
        X_, y_ = (t.clone().requires_grad_(any(t is leaf for leaf in leaves)) for t in (X, y))
        model = fit(X_, y_, weights=weights, ridge=ridge, intercept=intercept, nan_policy="propagate")
        return torch.autograd.grad(model.predict(rows), X_, direction)[0]

    want = gradient(X, y)
    assert not calls and want[:2].any(-1).sum() == 59
    assert_close(gradient(X), want)
    assert calls


def test_targets_without_gaps_stay_together_under_omit(fit, monkeypatch):
    X, y, targets, fill = randn(2, 12, 3), randn(2, 12, 4).requires_grad_(), [], batches.gradients
    X[:, 0, 1] = NAN
    monkeypatch.setattr(batches, "gradients", lambda problem, *a: targets.append(problem.targets) or fill(problem, *a))
    found, want = (
        torch.autograd.grad(fit(X_.requires_grad_()[:, first:], y[:, first:], nan_policy="omit").coef.sum(), (X_, y))
        for X_, first in ((X.clone(), 0), (X.clone(), 1))
    )
    assert targets == [4, 4]
    for got, wanted in zip(found, want, strict=True):
        assert_close(got, wanted)


@pytest.mark.parametrize("shapes", ["tall", "wide", "shared design"])
@pytest.mark.parametrize("member", ["predict", "mse", "r2"])
def test_autograds_own_vectorisation(shapes, member):
    def call(X, y, weights, ridge):
        model = tlr.fit(X, y, weights=weights, ridge=ridge)
        return model.predict(X) if member == "predict" else getattr(model, member)(X, y)

    data, functional = leaves(*SHAPES[shapes]), torch.autograd.functional
    want = functional.jacobian(call, data)
    for strategy in "reverse-mode", "forward-mode":
        torch.testing.assert_close(functional.jacobian(call, data, vectorize=True, strategy=strategy), want)

    def loss(weights):
        return call(*data[:2], weights, data[3]).square().sum()

    torch.testing.assert_close(functional.hessian(loss, data[2], vectorize=True), functional.hessian(loss, data[2]))


# Each makes autograd hand back a gradient that is not plain memory: zeros without any, a negated view, a sparse tensor.
ODD_LOSSES = dict(
    zeros=lambda t: t.sgn().sum(),
    negated=lambda t: (torch.complex(torch.ones_like(t), t).conj() * (2 + 3j)).real.sum(),
    sparse=lambda t: t.gather(0, torch.zeros_like(t[:1], dtype=torch.int64), sparse_grad=True).sum(),
)


@pytest.mark.parametrize("loss", ODD_LOSSES.values(), ids=ODD_LOSSES)
@pytest.mark.parametrize("member", ["intercept", "predict", "residuals", "mse"])
def test_gradients_that_are_not_plain_memory(loss, member):
    X, y = leaves((30, 3), (30, 2))
    model = tlr.fit(X, y)
    result = model.intercept if member == "intercept" else getattr(model, member)(*(X, y)[: 1 + (member != "predict")])
    (given,) = torch.autograd.grad(loss(result), result)
    assert given.is_sparse or given.is_neg() or given._is_zerotensor()
    want = torch.autograd.grad(result, (X, y), given.to_dense().clone(), retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss(result), (X, y)), want)


def test_autograds_zeros_as_data():
    X, y = leaves((30, 3), (30,))
    zeros, X, y = torch.autograd.grad(X.sgn().sum(), X)[0], X.detach(), y.detach()
    model = tlr.fit(X, y)
    assert zeros._is_zerotensor() and tlr.fit(zeros, y).rank == 0 and not tlr.fit(X, zeros).coef.any()
    assert_close(model.predict(zeros), model.intercept.expand(30))


def test_a_pull_back_outside_its_transform_and_grad_mode():
    X, y = leaves((30, 3), (30,))
    coef, pull_back = func.vjp(lambda X: tlr.fit(X, y.detach()).coef, X.detach())
    with torch.no_grad():
        (found,) = pull_back(torch.ones_like(coef))
    assert_close(found, torch.autograd.grad(tlr.fit(X, y).coef.sum(), X)[0])


def test_forward_mode_on_large_matrices_after_setting_the_threads():
    """In a process of its own, as the setting cannot be undone. It breaks torch's batched LU on x86-64."""
    program = """if True:
        import torch, torchlinreg as tlr
        torch.set_num_threads(2)
        for shape in (2, 300, 200), (2, 200, 300):
            X, tangent = torch.randn(2, *shape, dtype=torch.float64)
            loss = lambda X: tlr.fit(X, tangent[..., 0], ridge=1.0).coef.square().sum()
            want = (torch.func.grad(loss)(X) * tangent).sum()
            torch.testing.assert_close(torch.func.jvp(loss, (X,), (tangent,))[1], want)
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)
