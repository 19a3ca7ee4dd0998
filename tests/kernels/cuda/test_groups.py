"""The Triton kernel that sums the groups of a table where their rows lie."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import torchlinreg as tlr
from tests.kernels.cuda.test_guard import assert_falls_back, spoil
from tests.kernels.cuda.watch import Watch
from tests.other_shapes import assert_same_fit
from tests.reference import F32, F64, INF, NAN, assert_promised, conditioned, randn
from tests.test_groups import table
from torchlinreg import kernels
from torchlinreg.kernels.cuda import guard, shapes
from torchlinreg.solvers.closed_form import ladder


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    """Of about one tile."""
    monkeypatch.setattr(shapes, "MIN_STEPS", 1)


@pytest.fixture(name="fit_groups")
def fit_groups_by_the_kernel(triton_device):
    def fit_groups(*data, **options):
        data, options = tree_map_only(torch.Tensor, lambda t: t.to(triton_device), (data, options))
        return tlr.fit_groups(*data, **options).to("cpu")

    return fit_groups


@pytest.fixture
def climbed(monkeypatch):
    """How many groups each batch had that went to the ladder."""
    counts, solve = [], ladder.solve
    monkeypatch.setattr(ladder, "solve", lambda batch, *rest: counts.append(batch.count) or solve(batch, *rest))
    return counts


def by_torch(*data, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "backend_for", lambda problem: kernels.load("portable"))
        return tlr.fit_groups(*data, **options)


@pytest.mark.parametrize(
    "dtype, features, targets, options",
    [
        (F32, 2, (), dict(nan_policy="omit")),
        (F64, 3, (2,), dict(intercept=False)),
        (F64, 17, (), dict(ridge=torch.tensor([1.0, 2.0, 3.0, 4.0]))),
    ],
)
def test_each_group_is_a_fit_of_its_rows(fit_groups, triton_launched, climbed, dtype, features, targets, options):
    X, y, groups = table([18, 3, 61, 9], features, targets)
    X, y, weights = X.to(dtype), y.to(dtype), (torch.rand(len(X)) + 0.1) * (groups != 1)
    X[groups == 1], weights[0], y[0] = INF, 0, NAN
    if "nan_policy" in options:
        X[1, 0] = y[2] = NAN
    model = fit_groups(X, y, groups, weights=weights, **options)
    assert triton_launched == ["sum_groups", "solve_sums"] * (1 + (dtype is F64)) and not climbed
    assert_same_fit(model, by_torch(X, y, groups, weights=weights, **options), 1e-6 if dtype is F32 else 1e-12)


def test_float64_is_refined_and_only_the_rest_climbs(fit_groups, climbed):
    parts = [conditioned(rows, 3, kappa) for rows, kappa in ((40, 1e3), (9, 1e9), (8, 1))]
    parts = [(X + 100, y) for X, y in parts] + [(randn(2, 3), randn(2))]
    groups, order = torch.arange(4).repeat_interleave(torch.tensor([40, 9, 8, 2])), torch.randperm(59)
    model = fit_groups(*(torch.cat(data)[order] for data in zip(*parts, strict=True)), groups[order])
    assert climbed == [2]
    for group, part in enumerate(parts):
        assert_promised(model[group], *part)


def test_gaps_in_one_target_and_bad_values(fit_groups):
    X, y, groups = (t.float() if t.is_floating_point() else t for t in table([6, 7], 1, (2,)))
    y[4, 1] = NAN
    assert_same_fit(fit_groups(X, y, groups, nan_policy="omit"), by_torch(X, y, groups, nan_policy="omit"), 1e-6)
    with pytest.raises(ValueError, match="y holds NaN at row 4, target 1"):
        fit_groups(X, y, groups)
    with pytest.raises(ValueError, match=r"weights holds -1\.0 at row 4"):
        fit_groups(X, y[:, 1], groups, weights=1 - 2.0 * (torch.arange(13) == 4), nan_policy="omit")


def test_groups_that_exceed_the_work_space(fit_groups, triton_launched, monkeypatch):
    X, y, groups = table([20, 5, 30, 6, 4], 1)
    X, y, ridge = X.float(), y.float(), torch.arange(5.0)
    want = by_torch(X, y, groups, ridge=ridge)
    monkeypatch.setattr("torchlinreg.problem.CHUNK", 10)
    assert_same_fit(fit_groups(X, y, groups, ridge=ridge), want, 1e-6)
    assert triton_launched.count("sum_groups") == 3


def test_uneven_groups_cost_no_more_launches_or_waits(guarded_device, launches, monkeypatch):
    monkeypatch.setattr(guard, "launch", lambda _, *arguments, **constants: launches.append("kernel"))
    monkeypatch.setattr(torch, "empty", torch.zeros)
    costs = []
    for sizes in [50, 50], [3] * 300 + [*range(4, 60), 5000]:
        X, y, groups = (t.to(guarded_device) for t in table(sizes))
        with Watch() as watch:
            tlr.fit_groups(X.float(), y.float(), groups)
        costs.append((len(watch.launches), len(watch.waits)))
    assert costs[0] == costs[1] and len(launches) == 4


def fitted(X, y):
    model = tlr.fit_groups(X, y, torch.arange(len(X), device=X.device) % 2)
    return model.coef, model.intercept, model.n_rows.double()


@pytest.mark.parametrize("entry", [(0, 0), (0, 2), (1, 1), (2, 1), (2, 2)], ids=str)
def test_each_sum_is_compared(guarded_device, launches, monkeypatch, entry):
    spoil(
        monkeypatch, "sum_groups", -2, lambda blocks: blocks[:, entry[0], entry[1]].mul_(1 + 1e-9).add_(entry == (0, 2))
    )
    X, y = randn(12, 1, dtype=F32).to(guarded_device), randn(12, dtype=F32).to(guarded_device)
    assert_falls_back(launches, "sum_groups", "kernel sum_groups with", fitted, X, y)


def test_the_sums_of_the_residuals_are_compared(guarded_device, launches, monkeypatch):
    launch = guard.launch_unchecked

    def spoilt(kernel, programs, device, *arguments, **constants):
        launch(kernel, programs, device, *arguments, **constants)
        if kernel.__name__ == "sum_groups" and arguments[6] is not None:
            arguments[7][:, 2, 1] *= 1 + 1e-9

    monkeypatch.setattr(guard, "launch_unchecked", spoilt)
    X, y = randn(12, 1).to(guarded_device), randn(12).to(guarded_device)
    with pytest.warns(RuntimeWarning, match="sum_groups .* products of y"):
        fitted(X, y)
