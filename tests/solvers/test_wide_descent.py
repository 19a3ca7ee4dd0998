"""Past 256 features a descent solves nothing, and still ends within its tolerance or raises."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchlinreg as tlr
from tests.kernels.cuda.watch import Watch
from tests.reference import F32, F64, INF, NAN, assert_close, conditioned, randn
from torchlinreg.solvers import descent

D = 260
TOLERANCE = {F32: 1e-3, F64: 1e-6}
both_dtypes = pytest.mark.parametrize("dtype", [F32, F64])


@pytest.fixture(autouse=True)
def nothing_is_solved(monkeypatch):
    monkeypatch.setattr(descent, "penalised", None)


def errors(model, X, y, weights=None, ridge=0.0, intercept=True, rcond=1e-14):
    """Of the coefficients and of the fitted values, by the documented measure, against LAPACK's SVD solver."""
    weights = torch.ones(len(X), dtype=F64) if weights is None else weights
    data = torch.cat([X, y[:, None]], 1).double()
    data = (data - intercept * (weights @ data) / weights.sum()) * weights[:, None].sqrt()
    A = torch.cat([data[:, :-1], torch.eye(X.shape[1], dtype=F64) * ridge**0.5])
    b, scales = torch.cat([data[:, -1], A.new_zeros(X.shape[1])]), A.norm(dim=0)
    A = A / scales.where(scales > 0, 1.0)
    wanted = torch.linalg.lstsq(A, b[:, None], rcond, driver="gelsd").solution[:, 0]
    gap = model.coef.cpu() * scales - wanted
    return gap.norm() / max(wanted.norm(), b.norm()), (A @ gap).norm() / b.norm()


def noisy(X, dtype=F64):
    return X.to(dtype), (X @ randn(X.shape[1]) / 16 + randn(len(X))).to(dtype)


@both_dtypes
@pytest.mark.parametrize("intercept", [True, False])
def test_weights_scales_and_a_ridge(device, dtype, intercept):
    X, y = conditioned(500, D, 5)
    X, y, weights = ((X + 1e3 * intercept) * 10 ** randn(D)).to(dtype), y.to(dtype), torch.rand(500, dtype=F64)
    options = dict(ridge=0.1, intercept=intercept)
    model = tlr.fit(X.to(device), y.to(device), weights=weights.to(device), solver="gd", **options)
    assert errors(model, X, y, weights, **options)[0] <= TOLERANCE[dtype]
    assert_close(model.losses[-1] / model.to("cpu").mse(X, y, weights=weights).item(), 1.0, 1e-4)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32), st.sampled_from([F32, F64]), st.floats(1, 4.5), st.booleans(), st.booleans())
def test_a_flat_direction_is_never_missed(seed, dtype, digits, also_null, hidden):
    """If it is `hidden`, y's part along it is so small that the gradient hardly shows it."""
    torch.manual_seed(seed)
    X, apart = randn(900, D), randn(900) * 10.0**-digits
    X[:, 1], X[:, 3] = X[:, 0] + apart, X[:, 2] / 3 if also_null else X[:, 3]
    X, y = (X.to(dtype), (X.sum(1) + 100 * apart).to(dtype)) if hidden else noisy(X, dtype)
    model = tlr.fit(X, y, solver="gd")
    assert errors(model, X, y, rcond=3e-7 if dtype is F32 else 1e-14)[also_null] <= TOLERANCE[dtype]


@both_dtypes
@pytest.mark.parametrize("kind", ["few rows", "repeated rows", "rounded sum", "constant", "rank 20"])
def test_no_unique_answer(dtype, kind):
    X = randn(100 if "rows" in kind else 700, D)
    if kind == "repeated rows":
        X[1] = X[0]
    elif kind == "rounded sum":
        X[:, 0] = X[:, 1] / 3 + X[:, 2]
    elif kind == "constant":
        X[:, 0], X[:, 1] = 0.0, 0.125
    elif kind == "rank 20":
        X = X[:, :20] @ randn(20, D)
    X, y = noisy(X, dtype)
    model = tlr.fit(X, y, solver="gd")
    assert len(model.losses) < 150 and model.coef.abs().max() < 10
    assert errors(model, X, y, rcond=1e-6)[1] <= TOLERANCE[dtype]


@both_dtypes
@pytest.mark.parametrize("ridge", [10.0, 1e-4])
def test_a_ridge_makes_the_answer_for_few_rows_unique(dtype, ridge):
    X, y = noisy(randn(60, D), dtype)
    assert errors(tlr.fit(X, y, ridge=ridge, solver="gd"), X, y, ridge=ridge)[0] <= TOLERANCE[dtype]


@both_dtypes
def test_what_light_rows_determine_is_not_taken_for_rounding(dtype):
    (X, y), weights = noisy(randn(900, D), dtype), torch.ones(900, dtype=F64)
    weights[:12] = 1e14
    assert errors(tlr.fit(X, y, weights=weights, solver="gd"), X, y, weights)[0] <= TOLERANCE[dtype]


def test_light_rows_are_fitted_as_closely_as_heavy_ones():
    (X, y), weights = noisy(randn(100, D), F32), torch.ones(100, dtype=F64)
    weights[:20] = 1e14
    residuals = tlr.fit(X, y, weights=weights, solver="gd").predict(X) - y  # so few rows can all be met
    assert residuals.norm() <= TOLERANCE[F32] * y.norm()


@pytest.mark.parametrize("rows", [150, 400])
def test_a_stalled_problem_raises_soon(rows):
    X, y = conditioned(400, D, 1e12)
    with pytest.raises(tlr.ConvergenceError, match="in 1024 steps"):
        tlr.fit(X[:rows], y[:rows], solver="gd")


def test_a_slow_problem_is_not_given_up():
    X, y = conditioned(300, D, 500)
    model = tlr.fit(X, y, solver="gd")
    assert len(model.losses) > 1024 and errors(model, X, y)[0] <= 1e-6


def test_a_tolerance_below_the_rounding_raises_soon():
    with pytest.raises(tlr.ConvergenceError) as caught:
        tlr.fit(*noisy(randn(700, D)), solver=tlr.GradientDescent(tol=1e-17))
    assert len(caught.value.model.losses) < 200


@pytest.mark.parametrize("policy", ["omit", "propagate"])
def test_problems_and_targets_stay_apart(device, policy):
    X, y, weights = randn(4, 600, D), randn(4, 600, 3), torch.ones(4, 600)
    X[0, 3, 7], y[1, 5, 1], y[2, :, 2], weights[3] = NAN, NAN, 4.0, 0
    options = dict(weights=weights.to(device), nan_policy=policy)
    model, want = (tlr.fit(X.to(device), y.to(device), solver=solver, **options) for solver in ("gd", "auto"))
    assert_close(model.coef, want.coef, 1e-6)
    assert_close(model.intercept, want.intercept, 1e-6)
    assert torch.equal(model.n_rows, want.n_rows) and model.converged.all()


def test_bad_values_are_named():
    X, y, weights = randn(2, 20, D), randn(2, 20), torch.ones(2, 20)
    X[1, 3, 258], weights[1, 4] = INF, -1
    with pytest.raises(ValueError, match=r"^X holds infinity .* in problem 1 at row 3, column 258"):
        tlr.fit(X, y, solver="gd")
    with pytest.raises(ValueError, match=r"^weights holds -1.0 in problem 1 at row 4"):
        tlr.fit(X, y, weights=weights, nan_policy="propagate", solver="gd")


@pytest.mark.parametrize("steps, converged", [(3, False), (150, True)])
@pytest.mark.parametrize("repeated", [False, True])
def test_an_optimizer_has_converged_where_that_is_proved(steps, converged, repeated):
    X = randn(1200, D)
    X[:, 0] = X[:, int(repeated)]
    (X, y), sgd = noisy(X), tlr.GradientDescent(steps, 1e-4, lambda p: torch.optim.SGD(p, lr=0.3))
    model = tlr.fit(X, y, solver=sgd)
    assert model.converged == converged == (errors(model, X, y)[repeated] <= 1e-4)
    earlier = tlr.fit(X, y, solver=tlr.GradientDescent(steps - 1, optimizer=sgd.optimizer))
    assert_close(model.losses[-2:], torch.stack([earlier.mse(X, y), model.mse(X, y)]))


def test_an_optimizer_with_a_small_gradient_may_still_be_far_off():
    X = randn(1200, D)
    X[:, 1] = X[:, 0] + 1e-4 * randn(1200)
    sgd = tlr.GradientDescent(150, 1e-4, lambda p: torch.optim.SGD(p, lr=0.3))
    assert not tlr.fit(*noisy(X), solver=sgd).converged


class Largest(TorchDispatchMode):
    """The bytes of the largest tensor that is made."""

    bytes = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        made = [t.nbytes for t in tree_leaves(result) if torch.is_tensor(t) and not operation.is_view]
        self.bytes = max([self.bytes, *made])
        return result


@pytest.mark.parametrize("solver", ["gd", tlr.GradientDescent(2, optimizer=torch.optim.Adam)], ids=["gd", "Adam"])
def test_neither_the_rows_are_copied_nor_a_gram_matrix_formed(solver):
    X, y = randn(1000, 4000, dtype=F32), randn(1000, dtype=F32)
    with Largest() as watch:
        tlr.fit(X, y, weights=y.abs() + 1, ridge=1000.0, solver=solver)
    assert 0 < watch.bytes < X.nbytes / 4


def test_the_random_state_is_left_alone_and_the_bits_repeat():
    (X, y), state = noisy(randn(700, D)), torch.get_rng_state()
    assert torch.equal(tlr.fit(X, y, solver="gd").coef, tlr.fit(X, y, solver="gd").coef)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("rank", [D, 20])
def test_a_gpu_is_seldom_waited_for(stand_in, rank):
    X, y = noisy(randn(700, D) if rank == D else randn(700, rank) @ randn(rank, D))
    stand_in("portable")
    with Watch() as watch:
        model = tlr.fit(X.expand(2, -1, -1), y.expand(2, -1), solver="gd")
    assert len(watch.waits) <= 2 and len(model.losses) % 16 == 1
    assert errors(model[1], X, y, rcond=1e-12)[rank < D] <= 1e-6
