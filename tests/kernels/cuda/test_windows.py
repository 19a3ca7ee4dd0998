"""The Triton kernels of rolling windows."""

import pytest
import torch

import torchlinreg as tlr
from tests.kernels.cuda.test_guard import assert_falls_back, data, slightly, spoil
from tests.kernels.cuda.watch import Watch
from tests.other_shapes import assert_same_fit
from tests.reference import F32, F64, INF, NAN, assert_promised, conditioned, randn
from tests.test_long_tables import membership, refits, table
from tests.test_rolling import one_by_one
from torchlinreg import kernels
from torchlinreg.kernels.cuda import windows as launcher
from torchlinreg.solvers import windows


@pytest.fixture(name="rolling")
def rolling_by_the_kernels(triton_device, monkeypatch):
    """`fit_rolling` of host data, with blocks so short that a short series has several levels."""
    monkeypatch.setattr(launcher, "BLOCK_ROWS", 3)
    monkeypatch.setattr("torchlinreg.problem.windows.BLOCKS_PER_BLOCK", 2)

    def rolling(*data, **options):
        data, options = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to(triton_device), (data, options))
        return tlr.fit_rolling(*data, **options).to("cpu")

    return rolling


def reference(monkeypatch, *arguments, **options):
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "backend_for", lambda problem: kernels.load("portable"))
        return one_by_one(*arguments, **options)


@pytest.mark.parametrize(
    "window, launches, variant",
    [(5, 1, "targets"), (7, 3, "omit"), (17, 5, "no intercept"), (35, 7, "ridges"), (None, 7, "propagate")],
)
def test_each_window_is_a_fit_of_its_rows(rolling, triton_launched, monkeypatch, window, launches, variant):
    X, y = randn(2, 2, 43).mT + 3, randn(2, 43, dict(targets=5, propagate=2).get(variant, 1))
    options = dict(intercept=variant != "no intercept", weights=torch.rand(2, 43))
    options["weights"][1, 20], X[1, 20] = 0, INF
    if variant in ("omit", "propagate"):
        X[0, 30, 1], y[1, 9, -1], options["nan_policy"] = NAN, NAN, variant
    elif variant == "ridges":
        options["ridge"] = torch.tensor([2.0, 1e12])
    monkeypatch.setattr(windows, "_solve_unsettled", None)
    model = rolling(X, y, window, min_rows=3, **options)
    assert triton_launched[-1] == "merge_rows" and len(triton_launched) == launches
    assert_same_fit(model, reference(monkeypatch, X, y, window, 3, **options))


@pytest.mark.parametrize("rule", [dict(window=4), dict(span=90), dict(halflife=100)], ids=str)
def test_a_long_table(rolling, triton_launched, monkeypatch, rule):
    X, y, groups, times = table(60)
    X[30, 1], groups, options = NAN, groups.clamp(max=1), dict(ridge=0.5, nan_policy="omit")
    monkeypatch.setattr(windows, "_solve_unsettled", None)
    model = rolling(X, y, groups=groups, times=times, min_rows=2, **rule, **options)
    assert ("merge_blocks" in triton_launched) == ("window" not in rule)
    monkeypatch.setattr(kernels, "backend_for", lambda problem: kernels.load("portable"))
    assert_same_fit(model, refits(X, y, membership(groups, times, **rule)[1], 2, **options))


def test_the_guard_trusts_groups_that_decay(guarded_device, launches, monkeypatch):
    X, y = data(guarded_device, 60, 1)
    monkeypatch.setattr(launcher.portable, "fit_windows", None)
    tlr.fit_rolling(X, y, groups=torch.arange(60) % 3 // 2, times=torch.arange(60), halflife=9)
    assert launches == ["merge_rows", "merge_blocks", "merge_rows"]


@pytest.mark.parametrize("dtype, kappa, offset", [(F32, 1e3, 100), (F64, 1e10, 0), (F64, 1, 1e11)])
def test_the_promises_hold_once_a_spike_has_left(rolling, monkeypatch, dtype, kappa, offset):
    X, y = conditioned(30, 4, kappa, dtype)
    X, y[15] = X + offset, 1e30
    monkeypatch.setattr(windows, "_solve_unsettled", None)
    assert_promised(rolling(X, y, 14)[29], X[16:], y[16:])


def test_only_what_is_not_certified_is_solved_again(rolling, monkeypatch):
    X, y, solved, solve = randn(3, 24, 2), randn(3, 24, 1), [], windows.orthogonal.solution_of
    X[1, 10:19, 1], X[2, :7, 0] = 0.1, 1e-170 * randn(7)
    want = reference(monkeypatch, X, y, 7, 7)
    monkeypatch.setattr(
        windows.orthogonal, "solution_of", lambda rows, *a, **k: solved.append(len(rows.rows)) or solve(rows, *a, **k)
    )
    assert_same_fit(rolling(X, y, 7), want)
    assert solved == [4]


def test_a_bad_value_that_no_full_window_shows(rolling):
    X, y, weights = randn(5, 1), randn(5), torch.ones(5)
    with pytest.raises(ValueError, match="ridge must be finite"):
        rolling(X, y, 9, ridge=torch.tensor(-1.0))
    X[3], weights[3] = NAN, -1
    with pytest.raises(ValueError, match="X holds NaN at row 3"):
        rolling(X, y, 9, intercept=False)
    with pytest.raises(ValueError, match=r"weights holds -1\.0 at row 3"):
        rolling(X, y, 9, weights=weights, nan_policy="omit")


def test_healthy_windows_wait_once(guarded_device, launches):
    X, y = data(guarded_device, 40, 1)
    tlr.fit_rolling(X, y)
    launches.clear()
    with Watch() as watch:
        tlr.fit_rolling(X, y)
    assert len(watch.waits) == 1 and launches == ["merge_rows", "merge_blocks", "merge_rows"]


def fitted(X, y, window):
    model = tlr.fit_rolling(X, y, window, min_rows=3)[:, 2:]
    return model.coef, model.intercept, model.n_rows.double()


@pytest.mark.parametrize("position", range(-5, 0), ids=["coef", "intercept", "centre", "level", "counts"].__getitem__)
def test_each_result_is_compared(guarded_device, launches, monkeypatch, position):
    spoil(monkeypatch, "merge_rows", position, slightly)
    X, y = data(guarded_device, 6, 1)
    assert_falls_back(launches, "merge_rows", "kernel merge_rows with", lambda *data: fitted(*data, 4), X, y)


@pytest.mark.parametrize("kernel, number", [("merge_rows", 1), *(("merge_blocks", i) for i in (0, 2, 6, 7))])
def test_the_triangles_are_compared(guarded_device, launches, monkeypatch, kernel, number):
    spoil(monkeypatch, kernel, -1, lambda triangles: slightly(triangles[number]))
    X, y = data(guarded_device, 17, 1)
    assert_falls_back(launches, kernel, f"kernel {kernel} with", lambda *data: fitted(*data, 16), X, y)
