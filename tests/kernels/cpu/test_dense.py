"""The kernels that take one problem at a time: however the work is cut, and whichever threads take it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchlinreg as tlr
from tests.derivatives.test_gradients import assert_same_gradients, leaves, results, textbook
from tests.reference import F32, F64, NAN, assert_close, assert_promised, constructed, randn
from tests.solvers.test_properties import seeded
from torchlinreg import kernels
from torchlinreg.kernels import routing
from torchlinreg.kernels.cpu.launch import dense, normal_equations, orthogonal, tall, wide
from torchlinreg.runtime import threads


@pytest.fixture(params=[1, 3])
def finely_cut(request, monkeypatch):
    """Small problems get segments and bands, and with several threads share them. Returns the records."""
    records, prepared = [], dense.Dense.prepared
    monkeypatch.setattr(dense.Dense, "prepared", lambda self, *a: records.append(self) or prepared(self, *a))
    monkeypatch.setattr(threads, "available", lambda: request.param)
    monkeypatch.setattr(normal_equations, "fills_lanes", lambda *_: False)
    for module, sizes in (
        (routing, dict(SHARING_COST=1, THREAD_COST=1)),
        (dense, dict(BAND_LINES=8, MAX_RUN=16)),
        (tall, dict(SEGMENT_TILES=1)),
        (wide, dict(SEGMENT_COLUMNS=128)),
        (orthogonal, dict(TILE_ROWS=16, FAN=2, MIN_PANELS_IN_TURN=4)),
    ):
        for name, size in sizes.items():
            monkeypatch.setattr(module, name, size)
    return records


@seeded
@given(
    batch=st.sampled_from([1, 1, 4]),
    rows=st.sampled_from([3, 20, 61, 200, 700]),
    features=st.sampled_from([1, 7, 8, 25, 50, 300]),
    targets=st.sampled_from([1, 3, 4, 30]),
    design=st.sampled_from(["random", "refined", "low rank"]),
    ridge=st.sampled_from([0.0, 0.0, 0.7]),
    intercept=st.booleans(),
)
def test_any_cut_gives_the_portable_answer(
    finely_cut, monkeypatch, batch, rows, features, targets, design, ridge, intercept
):
    X, y, weights = randn(batch, rows, features) + 1, randn(batch, rows, targets), torch.rand(batch, rows)
    if features > 1 and design != "random":
        X[..., -1] = X[..., 0] + (design == "refined") * 0.01 * X[..., -1]
    X[:, 2::9, 0], weights[:, 3::4] = NAN, 0
    options = dict(weights=weights, ridge=ridge, intercept=intercept, nan_policy="omit")
    model = tlr.fit(X, y, **options)
    assert finely_cut and torch.equal(model.coef, tlr.fit(X, y, **options).coef)
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "backend_for", lambda problem: kernels.load("portable"))
        want = tlr.fit(X, y, **options)
    assert torch.equal(model.rank, want.rank) and torch.equal(model.n_rows, want.n_rows)
    assert_close(model.coef, want.coef, 1e-9)
    assert_close(model.intercept, want.intercept, 1e-9)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("x, y", [((2, 300, 27), (2, 300, 1)), ((130, 50), (130, 29)), ((2, 21, 600), (2, 21, 26))])
def test_gradients_in_any_cut(finely_cut, launched, x, y, intercept):
    def by_hand(X, y, ridge):
        if intercept:
            return textbook(X, y, weights, ridge)[..., :-2, :]
        left = X.mT * weights
        return torch.linalg.solve(left @ X + ridge * torch.eye(x[-1], dtype=F64), left @ y)

    def ours(X, y, ridge):
        return results(tlr.fit, intercept=intercept)(X, y, weights, ridge)[..., :-2, :]

    weights, (X, y, _, ridge) = torch.rand(x[-2], dtype=F64) * (torch.arange(x[-2]) != 2), leaves(x, y, (), ())
    assert_same_gradients(ours, by_hand, (X, y, ridge), 1e-9)
    assert "solve_panel" in launched and "invert_batch" not in launched


def test_threads_share_a_lone_problem(monkeypatch):
    records, prepared = [], dense.Dense.prepared
    monkeypatch.setattr(dense.Dense, "prepared", lambda self, *a: records.append(self) or prepared(self, *a))
    monkeypatch.setattr(threads, "available", lambda: 4)
    X, y, coef, _ = constructed((), 900, 260)
    assert_close(tlr.fit(X, y).coef, coef, 1e-12)
    (record,) = records
    assert record.shares and record.record.segments * record.record.bands >= 4


@pytest.mark.parametrize("rows, features", [(2000, 3), (2000, 30), (20, 700)])
@pytest.mark.parametrize("own_targets", [False, True])
def test_ridges_on_one_design_share_its_sums(finely_cut, monkeypatch, rows, features, own_targets):
    monkeypatch.setattr(routing, "NARROW_COST", 0)
    X, y, ridges = randn(rows, features), randn(5 if own_targets else 1, rows), torch.tensor([0, 1e4, 0.5, 0, 9.0])
    X[:, 1] += (300 if rows > features else 10) * X[
        :, 0
    ]  # so that some are refined, which overwrites the targets' sums
    model = tlr.fit(X[None], y, ridge=ridges, solver="cholesky")
    for i, ridge in enumerate(ridges.tolist()):
        assert_close(model.coef[i], tlr.fit(X, y[i * own_targets], ridge=ridge, solver="lstsq").coef, 1e-11)


def dummies(counts):
    return torch.eye(len(counts), dtype=F64).repeat_interleave(torch.tensor(counts), 0)


def low_rank_designs():
    X = torch.randint(-9, 10, (70, 36)).double()
    copies = X.index_copy(1, torch.tensor([3, 20, 35]), torch.stack([X[:, 1], X[:, 0] - X[:, 9], 0 * X[:, 0] + 5], 1))
    near = copies.index_copy(1, torch.tensor([1]), copies[:, :1] + 2.0**-12 * copies[:, 3:4])
    return {
        "copies": copies,
        "copies in other units": copies * 2.0 ** torch.randint(-20, 21, (36,)),
        "far from zero": copies + 4096,
        "two sets of dummies": torch.cat([dummies([4] * 20), dummies([5] * 16)[torch.randperm(80)]], 1),
        "a rare last level": dummies([600] + [2] * 32 + [1]),
        "a poor first basis": near,
    }


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("design", list(low_rank_designs()))
def test_low_rank_with_many_features(design, dtype):
    X = low_rank_designs()[design].to(dtype)
    y = (X.double() / X.abs().amax(0)) @ randn(X.shape[1]) + torch.randint(-9, 10, (len(X),))
    y = ((64 * y).round() / 64).to(dtype)
    assert_promised(tlr.fit(X, y), X, y)


def test_threads_take_the_tiles_of_a_large_triangle_in_turn(launched):
    X, y, coef, intercept = constructed((), 801, 150)
    model = tlr.fit(X, y, solver="lstsq")
    assert "reduce_in_turn" in launched
    assert_close(model.coef, coef, 1e-12)
    assert_close(model.intercept, intercept, 1e-10)
