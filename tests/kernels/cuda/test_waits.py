"""How often the host waits for a GPU, and what it loops over. The CPU stands in for one here."""

from pathlib import Path

import pytest
import torch

import torchlinreg as tlr
from tests.kernels.cuda.watch import WAITS, Watch
from tests.reference import F32, F64, NAN, assert_close, assert_promised, conditioned, constructed, randn
from tests.solvers import test_accuracy as accuracy
from tests.solvers import test_rank as rank
from torchlinreg import problem
from torchlinreg.kernels.portable import cholesky
from torchlinreg.solvers import eigen

# X, y and the options of healthy batches. A shape among the options stands for a tensor.
HEALTHY = {
    "plain": ((3, 20, 3), (3, 20), {}),
    "one tall problem": ((700, 9), (700,), {}),
    "weights": ((3, 20, 3), (3, 20), dict(weights=(3, 20))),
    "a number as ridge": ((3, 20, 3), (3, 20), dict(ridge=0.5, intercept=False)),
    "a scalar tensor as ridge": ((3, 20, 3), (3, 20), dict(ridge=())),
    "a ridge for each problem": ((3, 20, 3), (3, 20), dict(ridge=(3,))),
    "a ridge for each target": ((2, 20, 3), (2, 20, 8), dict(ridge=(2, 8))),
    "wide": ((3, 6, 40), (3, 6), {}),
    "wide with weights and ridge": ((3, 6, 40), (3, 6), dict(weights=(3, 6), ridge=(3,))),
    "a shared design": ((1, 20, 3), (5, 20), {}),
    "a shared design with own weights": ((1, 20, 3), (5, 20), dict(weights=(5, 20))),
    "very many targets": ((20, 3), (20, 700), {}),
    "two batch dimensions": ((2, 1, 20, 3), (1, 3, 20), dict(weights=(2, 3, 20))),
}


def healthy(name, dtype, device="cpu"):
    x, y, options = HEALTHY[name]
    options = {k: torch.rand(v, device=device) + 0.1 if isinstance(v, tuple) else v for k, v in options.items()}
    return randn(*x, dtype=dtype).to(device), randn(*y, dtype=dtype).to(device), options


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.parametrize(
    "back_end, dtype", [("portable", F32), ("portable", F64), ("chunks", F64), ("cuda", F32)], ids=str
)
def test_cuda_waits_once_by_default_and_never_on_request(request, monkeypatch, stand_in, name, back_end, dtype):
    X, y, options = healthy(name, dtype)
    want = tlr.fit(X, y, solver="pinv", **options)
    policies = [("auto", "raise", 1), ("cholesky", "propagate", 0), ("auto", "omit", 1)]
    if back_end == "cuda":
        if request.getfixturevalue("triton_device").type == "cuda":
            pytest.skip("the GPU counts its own waits")
        from torchlinreg.kernels.cuda import guard

        monkeypatch.setattr(guard, "launch", lambda _, *a, **c: guard.launch_unchecked(*a, **c))  # as once trusted
        policies.pop()
    else:
        stand_in("portable")
    if back_end == "chunks":
        request.getfixturevalue("small_work_space")
    for solver, policy, waits in policies:
        with Watch() as watch:
            model = tlr.fit(X, y, solver=solver, nan_policy=policy, **options)
        assert len(watch.waits) == waits, watch.waits
        assert_close(model.coef, want.coef, 1e-6 if dtype == F32 else 1e-12)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_training_step_on_cuda_need_not_wait(stand_in, name):
    stand_in("portable")
    X, y, options = healthy(name, F32)
    inputs = [t.requires_grad_() for t in (X, y, *options.values()) if torch.is_tensor(t)]
    with torch.profiler.profile() as profile:  # a dispatch mode does not see into the fit's operator
        model = tlr.fit(X, y, solver="cholesky", nan_policy="propagate", **options)
        gradients = torch.autograd.grad(model.coef.square().sum(), inputs)
    operations = {event.name.removeprefix("aten::") for event in profile.events()}
    assert "linalg_cholesky_ex" in operations and not operations & WAITS
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)


def test_cuda_names_a_bad_ridge_after_its_one_wait(stand_in):
    stand_in("portable")
    X, y, ridge = randn(2, 20, 3), randn(2, 20), torch.tensor([1.0, -0.5])
    for solver in "auto", "cholesky", "lstsq", "gd":
        with pytest.raises(ValueError, match=r"ridge must be finite and at least 0, got -0\.5"):
            tlr.fit(X, y, ridge=ridge, solver=solver)
    assert tlr.fit(X, y, ridge=ridge, solver="cholesky", nan_policy="propagate").rank.tolist() == [3, -1]


@pytest.mark.parametrize("rows, features, deficient", [(700, 32, True), (300, 40, False), (300, 130, False)])
def test_cuda_climbs_in_batches(stand_in, rows, features, deficient):
    X, y = map(torch.stack, zip(*(conditioned(rows, features, 1e7, noise=0) for _ in range(16)), strict=True))
    if deficient:
        X[..., 0] = X[..., 1]
    want = tlr.fit(X, y, solver="lstsq")
    stand_in("portable")
    with Watch() as watch:
        model = tlr.fit(X, y)
    assert len(watch.waits) > 1 and not watch.loops
    assert (model.rank == features - deficient).all()
    assert_close(model.coef, want.coef, 1e-7)


@pytest.mark.parametrize("solver", ["auto", "lstsq"])
@pytest.mark.parametrize("dtype", [F32, F64])
def test_the_upper_rungs_for_cuda_keep_the_promises(stand_in, solver, dtype):
    stand_in("portable")
    rank.test_every_rank_in_one_batch(tlr.fit, solver, dtype, True, 25, 6)
    rank.test_every_rank_in_one_batch(tlr.fit, solver, dtype, False, 5, 9)
    rank.test_the_norm_is_least_in_the_callers_units(tlr.fit, solver, dtype, 30)
    accuracy.test_every_condition_number(tlr.fit, solver, dtype, 1e5)


def test_cuda_settles_a_gap_in_one_target_after_the_first_try(stand_in):
    stand_in("portable")
    X, y = randn(15, 2), randn(15, 3)
    y[4, 1] = NAN
    model = tlr.fit(X[None], y.T, nan_policy="omit")
    assert model.n_rows.tolist() == [15, 14, 15]
    assert_promised(model[1], X, y[:, 1], weights=y[:, 1].isfinite())


@pytest.mark.parametrize("optimizer", [None, lambda p: torch.optim.SGD(p, lr=0.1)], ids=["conjugate", "SGD"])
def test_cuda_descent_does_not_wait_at_each_step(stand_in, optimizer):
    stand_in("portable")
    (X, y), waits = conditioned(80, 25, 1e4), []
    for steps in 0, 64:
        with Watch() as watch:
            model = tlr.fit(X, y, solver=tlr.GradientDescent(steps, optimizer=optimizer))
        waits.append(len(watch.waits))
    assert len(model.losses) == 65 and waits[1] - waits[0] <= 4


def test_cuda_descent_stands_still_once_it_has_arrived(stand_in):
    X, y, _, _ = constructed((3,), 41, 3)
    want = tlr.fit(X, y, solver="gd")
    stand_in("portable")
    model = tlr.fit(X, y, solver="gd")
    assert_close(model.coef, want.coef)
    assert_close(model.losses[len(want.losses) :], want.losses[-1].expand(17 - len(want.losses), 3))


@pytest.mark.parametrize("shape", [(6, 640, 32), (3, 1001, 24), (10_007, 12)], ids=str)
def test_the_portable_fit_on_cuda_is_lean(stand_in, shape):
    X, y, coef, _ = constructed(shape[:-2], *shape[-2:], 1, F32)
    stand_in("portable")
    with Watch() as watch:
        model = tlr.fit(X, y)
    assert len(watch.launches) <= 60 and watch.bytes <= 12 * (X.nbytes + y.nbytes), watch.launches
    assert_close(model.coef, coef, 1e-6)


# The shapes of X and y, and the options. The last design is made deficient, and the first y loses a value.
UNHEALTHY = {
    "plain": ((9, 20, 3), (9, 20), {}),
    "several targets": ((9, 20, 3), (9, 20, 4), {}),
    "runs of targets": ((40, 20, 3), (40, 20, 300), {}),
    "shared designs": ((9, 1, 20, 3), (9, 5, 20, 2), {}),
    "a ridge for each target": ((9, 20, 3), (9, 20, 2), dict(ridge=torch.tensor([[0.0, 1.0]]))),
    "one shared design": ((1, 20, 3), (9, 20), {}),
}


@pytest.mark.parametrize("policy", ["propagate", "omit"])
@pytest.mark.parametrize("name", UNHEALTHY)
def test_cuda_does_not_repeat_the_first_rung_for_a_bad_problem(stand_in, monkeypatch, name, policy):
    x_shape, y_shape, options = UNHEALTHY[name]
    X, y = randn(*x_shape, dtype=F32), randn(*y_shape, dtype=F32)
    X[-1, ..., 1], y.view(-1)[0] = X[-1, ..., 0], NAN
    want, solved, solve = tlr.fit(X, y, nan_policy=policy, **options), [], cholesky.solve
    stand_in("portable")
    monkeypatch.setattr(cholesky, "solve", lambda part, *a: solved.append(part.count * part.targets) or solve(part, *a))
    model = tlr.fit(X, y, nan_policy=policy, **options)
    assert sum(solved) == want.intercept.numel() + (
        policy == "omit" and name not in ("plain", "a ridge for each target")
    )
    assert torch.equal(model.rank, want.rank) and torch.equal(model.n_rows, want.n_rows)
    assert_close(model.coef, want.coef, 1e-6)
    assert_close(model.predict(X), want.predict(X), 1e-5)


CALLS = {
    "predict": lambda X, y: tlr.fit(X, y).predict(X),
    "r2": lambda X, y: tlr.fit(X, y).r2(X, y),
    "backward": lambda X, y: torch.autograd.grad(tlr.fit(X.requires_grad_(), y).coef.sum(), X)[0],
    "ridge_cv": lambda X, y: tlr.ridge_cv(X, y, [0.1, 10.0]).cv_mse,
    "rolling": lambda X, y: tlr.fit_rolling(X[0, :200], y[0, :200], 8).coef,
    "summarize": lambda X, y: tlr.summarize(X, y, cov="HC3").stderr,
}


@pytest.mark.parametrize("name", CALLS)
def test_loops_on_cuda_go_by_its_own_work_space(stand_in, monkeypatch, name):
    """With a work space that holds the job, the CPU's chunk size must not show in the operations."""
    stand_in("portable")
    X, y, found = randn(2, 600, 3), randn(2, 600), []
    for chunk in 2**21, 2**8:
        monkeypatch.setattr(problem, "CHUNK", chunk)
        monkeypatch.setattr(problem, "GPU_CHUNKS", 2**24 // chunk)
        with torch.profiler.profile() as profile:
            result = CALLS[name](X.clone(), y)
        found.append((len(profile.events()), result))
    assert found[1][0] <= found[0][0]
    assert_close(found[1][1], found[0][1])


def test_eigh_gets_no_more_matrices_than_cusolver_takes(stand_in, monkeypatch):
    X, y = randn(11, 30, 3), randn(11, 30)
    want, sizes, eigh = tlr.ridge_cv(X, y, [0.1, 10.0]).cv_mse, [], torch.linalg.eigh
    stand_in("portable")
    monkeypatch.setattr(eigen, "MAX_BATCH", 4)
    monkeypatch.setattr(torch.linalg, "eigh", lambda matrices, *a: sizes.append(len(matrices)) or eigh(matrices, *a))
    assert_close(tlr.ridge_cv(X, y, [0.1, 10.0]).cv_mse, want)
    assert sizes == [4, 4, 3]
    assert_close(eigen.eigvalsh(X.mT @ X), eigh(X.mT @ X).eigenvalues)
    sources = Path(tlr.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if "linalg.eig" in path.read_text()] == ["eigen.py"]
