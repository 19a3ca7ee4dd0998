"""A Triton kernel that is wrong, or cannot be launched, costs one warning and never changes an answer."""

import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torchlinreg as tlr
from tests.kernels.cuda.watch import Watch
from tests.reference import F32, F64, NAN, assert_close, constructed, randn
from torchlinreg import kernels
from torchlinreg.kernels import fallback
from torchlinreg.problem import Problem
from torchlinreg.runtime import devices

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from torchlinreg.kernels.cuda import guard, shapes  # noqa: E402
from torchlinreg.kernels.cuda.device import lanes, passes  # noqa: E402


def fitted(X, y, **options):
    model = tlr.fit(X, y, **options)
    return model.coef, model.intercept, model.predict(X.nan_to_num()), model.n_rows.double()


def omitting(X, y):
    return fitted(X, y.index_fill(1, torch.arange(2, device=y.device), NAN), nan_policy="omit")


def on_the_host(call, *data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "backend_for", lambda problem: kernels.load("portable"))
        return call(*(t.cpu() for t in data))


def assert_right(call, *data):
    for found, wanted in zip(call(*data), on_the_host(call, *data), strict=True):
        assert_close(found.cpu(), wanted, 2e-6 if data[0].dtype is F32 else 1e-12)


def assert_falls_back(launches, kernel, cause, call, *data):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_right(call, *data)
        assert kernel in launches
        launches.clear()
        assert_right(call, *data)
    messages = [str(warning.message) for warning in caught if "torchlinreg" in warning.filename]
    assert len(messages) == 1 and cause in messages[0] and "\n" not in messages[0] and kernel not in launches


def data(device, rows=20, features=2, dtype=F32):
    X = randn(3, rows, features, dtype=dtype) + 2
    return X.to(device), (X.sum(2) + 3 + randn(3, rows, dtype=dtype)).to(device)


@triton.jit
def nearly_a_reciprocal(pivot):
    return 1.00001 / pivot


@pytest.mark.skipif(isinstance(nearly_a_reciprocal, triton.JITFunction), reason="compiled kernels keep their callees")
def test_a_kernel_with_wrong_arithmetic(guarded_device, launches, monkeypatch):
    monkeypatch.setattr(lanes, "reciprocal_of_pivot", nearly_a_reciprocal)
    assert_falls_back(
        launches, "fit_lanes", "differs from plain torch in its coefficients", fitted, *data(guarded_device)
    )


@triton.jit
def does_not_compile(
    x, y, w, anchors, rows, pieces, targets,
    P: tl.constexpr, Q: tl.constexpr, V: tl.constexpr, OMIT: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    tl.static_assert(P < 0, "no such tile")


def test_a_kernel_that_does_not_compile(guarded_device, launches, monkeypatch):
    monkeypatch.setattr(passes, "find_anchors", does_not_compile)
    assert_falls_back(launches, "does_not_compile", "no such tile", omitting, *data(guarded_device))


# The kernel, the position of a result among its tensors, a call that launches it, and the options of `data`.
RESULTS = {
    "coef": ("fit_lanes", -5, fitted, {}),
    "intercept": ("fit_lanes", -4, fitted, {}),
    "centre": ("fit_lanes", -3, fitted, {}),
    "level": ("fit_lanes", -2, fitted, {}),
    "counts": ("fit_lanes", -1, fitted, {}),
    "coef of tiles": ("fit_tiles", -5, fitted, dict(features=9)),
    "sums of split rows": ("fit_tiles", -2, fitted, dict(features=9, rows=520)),
    "solve of split rows": ("solve_sums", -5, fitted, dict(features=9, rows=520)),
    "float64 coef": ("fit_lanes", -7, fitted, dict(dtype=F64)),
    "float64 level": ("fit_tiles", -4, fitted, dict(dtype=F64, features=9)),
    "refined coef": ("solve_sums", -5, fitted, dict(dtype=F64)),
    "refined intercept": ("solve_sums", -4, fitted, dict(dtype=F64)),
    "float64 sums": ("fit_lanes", -2, fitted, dict(dtype=F64)),
    "float64 shift": ("fit_lanes", -1, fitted, dict(dtype=F64)),
    "refinement": ("sum_residuals", -1, fitted, dict(dtype=F64)),
    "anchors": ("find_anchors", -1, omitting, {}),
}


def spoil(monkeypatch, kernel, position, change):
    launch = guard.launch_unchecked

    def spoilt(launched, programs, device, *arguments, **constants):
        launch(launched, programs, device, *arguments, **constants)
        if launched.__name__ == kernel:
            change([t for t in tree_leaves(arguments) if torch.is_tensor(t)][position])

    monkeypatch.setattr(guard, "launch_unchecked", spoilt)


def slightly(result):
    """Only the last problem, and by little more than is promised."""
    last = result[-1:]
    last.mul_(1 + (1e-4 if result.dtype is F32 else 1e-9)) if result.is_floating_point() else last.add_(1)


@pytest.mark.parametrize("name", RESULTS)
def test_each_result_is_compared(guarded_device, launches, monkeypatch, name):
    kernel, position, call, options = RESULTS[name]
    spoil(monkeypatch, kernel, position, slightly)
    assert_falls_back(launches, kernel, f"kernel {kernel} with", call, *data(guarded_device, **options))


@pytest.mark.parametrize("value", [0.0, NAN])
@pytest.mark.parametrize("name", ["coef", "float64 sums", "refinement"])
def test_a_kernel_that_writes_nothing(guarded_device, launches, monkeypatch, name, value):
    kernel, position, call, options = RESULTS[name]
    spoil(monkeypatch, kernel, position, lambda result: result.fill_(value))
    assert_falls_back(launches, kernel, f"kernel {kernel} with", call, *data(guarded_device, **options))


@pytest.mark.parametrize("dtype", [F32, F64])
def test_no_compiler_is_one_warning_for_all_kernels(guarded_device, launches, monkeypatch, dtype):
    def launch(kernel, *arguments, **constants):
        launches.append(kernel.__name__)
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(guard, "launch_unchecked", launch)
    assert_falls_back(launches, "fit_lanes", "find C compiler", fitted, *data(guarded_device, dtype=dtype))


def test_a_triton_that_cannot_be_imported(monkeypatch):
    def load(name):
        raise ImportError("libtriton.so: undefined symbol")

    monkeypatch.setattr(fallback, "_told", set())
    monkeypatch.setattr(devices, "capability", lambda device: (9, 0))
    monkeypatch.setattr(kernels, "load", load)
    with pytest.warns(RuntimeWarning, match="cannot be imported .*undefined symbol"):
        assert kernels._name_for_gpu.__wrapped__("triton", torch.device("cuda")) == "portable"


@pytest.mark.parametrize("flaw", ["NaN", "collinear", "constant y", "overflow"])
def test_a_variant_stays_unchecked_until_there_is_something_to_compare(guarded_device, launches, monkeypatch, flaw):
    X, y = data(guarded_device)
    flawed = {"NaN": (X * NAN, y), "collinear": (X[..., [0, 0]].contiguous(), y), "constant y": (X, y * 0)}
    flawed = flawed.get(flaw, (X * 1e-30, y * 1e30))
    spoil(monkeypatch, "fit_lanes", -5, lambda coef: coef.mul_(2))
    assert_right(lambda *given: [tlr.fit(*given, solver="cholesky", nan_policy="propagate").coef], *flawed)
    assert launches == ["fit_lanes"] and not guard._verdicts
    assert_falls_back(launches, "fit_lanes", "coefficients", fitted, X, y)


def test_the_one_good_problem_of_a_batch_is_found(guarded_device, launches, monkeypatch):
    X, y = (t.repeat(10, *[1] * (t.ndim - 1)) for t in data(guarded_device))
    X[:14], X[15:] = NAN, NAN
    spoil(monkeypatch, "fit_lanes", -5, lambda coef: coef.mul_(2))
    assert_falls_back(
        launches, "fit_lanes", "coefficients", lambda *given: fitted(*given, nan_policy="propagate"), X, y
    )


def test_other_variants_keep_their_kernels(guarded_device, launches, monkeypatch):
    with monkeypatch.context() as patch:
        spoil(patch, "fit_lanes", -5, slightly)
        assert_falls_back(launches, "fit_lanes", "coefficients", fitted, *data(guarded_device))
    assert_right(fitted, *data(guarded_device, features=3))
    assert "fit_lanes" in launches


@pytest.mark.parametrize("options", [{}, dict(dtype=F64), dict(features=9, rows=520)], ids=str)
def test_later_calls_pay_nothing(guarded_device, launches, options):
    never_waiting = dict(solver="cholesky", nan_policy="propagate")
    tlr.fit(*data(guarded_device, **options), **never_waiting)
    first, (X, y) = set(launches), data(guarded_device, **options)
    launches.clear()
    with Watch() as watch:
        tlr.fit(X[:2], y[:2], **never_waiting)
    assert not watch.waits and set(launches) == first and len(launches) == len(first) > 0


def test_a_graph_takes_only_trusted_kernels(guarded_device, launches, monkeypatch):
    X, y, coef, _ = (t.to(guarded_device) for t in constructed((3,), 21, 2, 1, F32))
    for kernels_held in [], ["fit_lanes"]:
        launches.clear()
        with monkeypatch.context() as patch, Watch() as watch:
            patch.setattr(guard, "_is_capturing", lambda device: True)
            model = tlr.fit(X, y, solver="cholesky", nan_policy="propagate")
        assert launches == kernels_held and not watch.waits
        assert_close(model.coef, coef, 1e-6)
        tlr.fit(X, y)


def test_a_tall_problem_is_checked_on_a_bounded_number_of_rows(guarded_device, launches, monkeypatch):
    X, y, coef, _ = (t.to(guarded_device) for t in constructed((), 3001, 2, 1, F32))
    rows, fetch = [], Problem.fetch
    monkeypatch.setattr(shapes, "MAX_CHAIN", 4)
    monkeypatch.setattr(Problem, "fetch", lambda part: rows.append(part.rows) or fetch(part))
    assert_close(tlr.fit(X, y).coef, coef, 1e-6)
    assert launches == ["fit_lanes", "solve_sums"] and list(guard._verdicts.values()) == [True, True]
    assert 0 < sum(rows) <= 8 * 128


@pytest.mark.parametrize("features, launched", [(32, ["fit_tiles"]), (33, [])])
def test_blackwell_takes_the_portable_route_past_32_features(guarded_device, launches, monkeypatch, features, launched):
    X, y, coef, _ = (t.to(guarded_device) for t in constructed((), 151, features, 1, F32))
    monkeypatch.setattr(devices, "capability", lambda device: (10, 0))
    assert_close(tlr.fit(X, y).coef, coef, 1e-6)
    assert launches == launched
