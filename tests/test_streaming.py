"""An `Accumulator` gives the fit of all its rows, however they were split up."""

import copy
import io
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch

import torchlinreg as tlr
from tests.other_shapes import assert_same_fit, on_each_back_end  # noqa: F401
from tests.reference import DATA, F32, F64, INF, NAN, assert_close, assert_promised, conditioned, constructed, randn
from torchlinreg.solvers import triangles
from torchlinreg.solvers.streams import anchor, gaps, gram, stream, tree


@pytest.fixture(params=["waiting", "reduced"])
def pieces(request, monkeypatch):
    """Small pieces wait for more, or with "reduced" are treated like large ones."""
    if request.param == "reduced":
        monkeypatch.setattr(stream, "FEW_NUMBERS", 0)
        monkeypatch.setattr(stream, "FEW_ROWS", 0)
        monkeypatch.setattr(gram, "MIN_ROWS", 0)


def streamed(X, y, size, weights=None, ridge=0.0, **settings):
    accumulator, axis = tlr.Accumulator(**settings), X.ndim - 2
    pieces = [t.split(size, axis) for t in (X, y, weights) if t is not None]
    for piece in zip(*pieces, strict=True):
        accumulator.update(*piece)
    return accumulator.fit(ridge)


@pytest.mark.parametrize("size", [1, 7, 40, 3000])
@pytest.mark.parametrize("dtype, kappa, offset", [(F32, 1e4, 0), (F32, 1, 1e4), (F64, 1e10, 0), (F64, 1, 1e11)])
def test_the_promises_hold(on, pieces, size, dtype, kappa, offset):
    X, y = conditioned(150 if size == 1 else 3000, 4, kappa, dtype)
    assert_promised(on(streamed)(X + offset, y, size), X + offset, y)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("ridge", [0.0, 3.0])
def test_low_rank_weights_and_outliers(on, pieces, dtype, intercept, ridge):
    X, y = torch.randint(-50, 50, (900, 5)).to(dtype), randn(900, dtype=dtype)
    weights = torch.rand(900, dtype=dtype)
    X[100, 0], X[:, 4], weights[300:420], weights[700] = 2**22, 7, 0, 1e9
    X[:, 3] = X[:, 1] - 2 * X[:, 2]
    options = dict(weights=weights, ridge=ridge, intercept=intercept)
    assert_promised(on(streamed)(X, y, 100, **options), X, y, **options)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("nan_policy", ["omit", "propagate"])
def test_batches_targets_and_gaps(on, pieces, dtype, nan_policy):
    X, y = randn(2, 3, 200, 2, dtype=dtype), randn(2, 3, 200, 2, dtype=dtype)
    X[0, 0, 10, 0] = y[1, 1, 120, 1] = NAN
    for ridge in 0.0, torch.rand(2, 3) * 9, torch.rand(2, 3, 2) * 9:
        want = tlr.fit(X, y, ridge=ridge, nan_policy=nan_policy)
        assert_same_fit(
            on(streamed)(X, y, 50, ridge=ridge, nan_policy=nan_policy), want, 1e-5 if dtype == F32 else 1e-12
        )


@pytest.mark.parametrize("size, targets", [(1000, 1), (30_000, 1), (9000, 12)])
def test_float32_chunks_need_no_qr(launched, monkeypatch, size, targets):
    X, y, coef, _ = constructed((), 100_000, 5, targets, F32)
    monkeypatch.setattr(triangles, "of_rows", None)
    assert_close(streamed(X, y, size).coef, coef, 1e-6)
    assert "write_moments" in launched


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("dtype, kappa, offset", [(F32, 1e4, 0), (F32, 1, 1e4), (F64, 1e10, 0), (F64, 1, 1e11)])
def test_a_large_batch_keeps_the_promises(pieces, dtype, kappa, offset, intercept):
    X, y = map(torch.stack, zip(*(conditioned(600, 4, kappa, dtype) for _ in range(35)), strict=True))
    X, weights = X + offset * intercept, torch.rand(35, 600, dtype=dtype)
    weights[:, :40], weights[0, 100] = 0, 1e9 if kappa == 1 else 2
    model = streamed(X, y, [1, 2, 40, 7, *[50] * 11], weights, intercept=intercept)
    for i in 0, 17, 34:
        assert_promised(model[i], X[i], y[i], weights=weights[i], intercept=intercept)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("nan_policy", ["omit", "propagate"])
def test_a_large_batch_with_gaps_and_low_rank(pieces, dtype, nan_policy):
    X, y = torch.randint(-50, 50, (20, 1, 1000, 4)).to(dtype), randn(20, 3, 1000, 2, dtype=dtype)
    X[:5, ..., 3], X[5, ..., 0] = X[:5, ..., 0] - 3 * X[:5, ..., 1], 7
    X[7, 0, 10, 2] = y[8, 1, 120, 1] = y[9, 2] = NAN
    want = tlr.fit(X, y, nan_policy=nan_policy)
    assert_same_fit(streamed(X, y, 9, nan_policy=nan_policy), want, 1e-5 if dtype == F32 else 1e-12)


@pytest.mark.parametrize("scale", [1e-170, 1e-140, 1e140, 1e170])
def test_a_large_batch_whose_squares_leave_the_range(pieces, scale):
    X, y, units = randn(40, 300, 3), randn(40, 300), torch.tensor([1.0, scale, 1.0], dtype=F64)
    assert_close(streamed(X * units, y, 20).coef * units, tlr.fit(X, y).coef, 1e-12)


def test_a_large_batch_refuses_a_bad_piece_and_stays_as_it_was(pieces):
    X, y, row = randn(2000, 8, 2), randn(2000, 8), torch.arange(8) == 5
    accumulator = tlr.Accumulator().update(X, y)
    for match, piece in [("y holds NaN", (X, y.masked_fill(row, NAN))), ("weights holds -1", (X, y, 1 - 2.0 * row))]:
        with pytest.raises(ValueError, match=match):
            accumulator.update(*piece)
    twin = copy.copy(accumulator).update(X + 1, y)
    assert_same_fit(pickle.loads(pickle.dumps(accumulator)).fit(), tlr.fit(X, y))
    assert_same_fit(twin.fit(), tlr.fit(torch.cat([X, X + 1], 1), y.repeat(1, 2)))


def test_a_long_stream_stays_small_and_exact(monkeypatch):
    monkeypatch.setattr(tree, "MAX_FAN", 4)
    monkeypatch.setattr(stream, "FEW_NUMBERS", 10)
    X, y = torch.tensor([[0.1, 0.3], [0.2, 0.6], [0.7, 0.7 * 3]], dtype=F64), randn(3)
    accumulator = tlr.Accumulator().update(X, y)
    size = len(pickle.dumps(accumulator))
    for _ in range(1000):
        accumulator.update(X, y)
    assert sum(map(len, accumulator._contents.stream.levels)) <= 15 and len(pickle.dumps(accumulator)) < size + 100
    assert accumulator.fit().rank == 1
    assert_close(accumulator.fit().coef, tlr.fit(X, y).coef, 1e-13)


def test_moments_that_cholesky_cannot_factor(monkeypatch):
    def failing(matrix, factor=torch.linalg.cholesky_ex, **options):
        return factor(-matrix, **options)

    monkeypatch.setattr(torch.linalg, "cholesky_ex", failing)
    X, y = torch.randint(-9, 9, (9000, 6)).float(), randn(9000, dtype=F32)
    X[:, 3:] = X[:, :3]
    calls, eigh = [], torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda *given: calls.append(1) or eigh(*given))
    assert_promised(streamed(X, y, 3000), X, y)
    assert calls


def test_pieces_of_many_forms_keep_no_hold_on_the_data():
    X, y, weights = randn(3, 40, 2).half(), randn(40).float(), torch.rand(3, 40)
    X[:, :10], weights[:, 20:30] = X[:1, :10], 1
    accumulator, want = tlr.Accumulator(), tlr.fit(X, y, weights=weights)
    accumulator.update(X[:1, :10], y[:10], weights[:, :10]).update(X[:, 10:20], y[10:20], weights[:, 10:20])
    accumulator.update(X[:, 20:30].float(), y[20:30]).update(X[:, 30:].numpy(), y[30:], weights[:, 30:])
    X.zero_(), y.zero_(), weights.zero_()
    assert_same_fit(accumulator.fit(), want, 1e-5)


def test_few_rows_and_none(on, pieces):
    X, y = randn(6, 40), randn(6)
    for ridge in 0.0, 2.0:
        assert_same_fit(on(streamed)(X, y, [2, 0, 4], ridge=ridge), tlr.fit(X, y, ridge=ridge))
    assert_same_fit(on(streamed)(X[:0], y[:0], 1), tlr.fit(X[:0], y[:0]))
    assert_same_fit(on(streamed)(X[:, :0], y, 2), tlr.fit(X[:, :0], y))


def test_merging_and_saving():
    X, y = randn(90, 3), randn(90, 2)
    y[70, 1] = NAN
    frame = pd.DataFrame(X, columns=list("abc"))
    first, second, empty = (tlr.Accumulator(nan_policy="omit") for _ in range(3))
    first.update(frame[:20], y[:20]).update(frame[20:50][list("cab")], y[20:50])
    second.update(X[50:], y[50:])
    with pytest.raises(ValueError, match=r"infinity \(inf\) at row 0, target 1"):
        second.update(X[:1], [[0.0, INF]])
    want = tlr.fit(X, y, nan_policy="omit")
    for one, other in (first, second), (second, first):
        merged = copy.copy(empty).merge(one).merge(other).merge(empty)
        file = io.BytesIO()
        torch.save(merged.state_dict(), file)
        loaded = tlr.Accumulator().load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        for each in merged, loaded, pickle.loads(pickle.dumps(merged)):
            assert_same_fit(each.fit(), want)
            assert each.fit().feature_names == ("a", "b", "c") and each.nan_policy == "omit"
    assert first.fit().n_rows.tolist() == [50, 50]


@pytest.mark.parametrize("dtype", [F32, F64])
def test_a_refused_chunk_leaves_no_trace(pieces, dtype):
    X, y = randn(50, 2, dtype=dtype), randn(50, dtype=dtype)
    accumulator = tlr.Accumulator().update(X, y)
    before, row = accumulator.fit(), torch.arange(50) == 17
    for match, piece in [
        ("y holds NaN at row 17", (X, y.masked_fill(row, NAN))),
        ("X holds infinity", (X.masked_fill(row[:, None], INF), y)),
        ("weights holds -1", (X, y, 1 - 2.0 * row)),
        ("1 features", (X[:, :1], y)),
        ("1 targets", (X, y[:, None])),
        ("cannot be differentiated", (X.clone().requires_grad_(), y)),
    ]:
        with pytest.raises(ValueError, match=match):
            accumulator.update(*piece)
    X.zero_()
    assert torch.equal(accumulator.fit().coef, before.coef) and accumulator.fit().n_rows == 50


def test_nan_is_refused_without_features_or_intercept(pieces):
    with pytest.raises(ValueError, match="y holds NaN"):
        tlr.Accumulator(intercept=False).update(randn(3, 0), torch.tensor([1.0, NAN, 2.0]))


@pytest.mark.parametrize("dtype, batch, size", [(F32, (), 5000), (F64, (), 20), (F64, (300,), 1)])
def test_threads_share_an_accumulator(dtype, batch, size):
    X, y = randn(*batch, 120 * size, 2, dtype=dtype), randn(*batch, 120 * size, dtype=dtype)
    shared = tlr.Accumulator()

    def add(turn, *piece):
        shared.update(*piece) if turn % 5 else shared.merge(tlr.Accumulator().update(*piece))
        shared.state_dict() if turn % 7 else shared.fit()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(120), X.split(size, -2), y.split(size, -1)))
    assert_same_fit(shared.fit(), tlr.fit(X, y), 1e-6)


@pytest.mark.parametrize("dtype, other", [(F64, F32), (F32, F64)])
@pytest.mark.parametrize("absent", ["no rows", "no weight", "NaN in X", "NaN in y"])
def test_the_dtype_of_a_piece_without_usable_rows_does_not_count(pieces, dtype, other, absent):
    steps = torch.arange(100, dtype=dtype)[:, None]
    real = 1.7e9 * (dtype is F64) + steps, steps * torch.tensor([2, 3])
    X, y = randn(30, 1, dtype=other), randn(30, 2, dtype=other)
    void = {
        "no rows": (X[:0], y[:0]),
        "no weight": (X, y, X[:, 0] * 0),
        "NaN in X": (X * NAN, y),
        "NaN in y": (X, y * NAN),
    }

    def holding(*pieces):
        accumulator = tlr.Accumulator(nan_policy="omit")
        for piece in pieces:
            accumulator.update(*piece)
        return accumulator

    for first, second in (real, void[absent]), (void[absent], real):
        saved = copy.copy(holding(first))
        for each in holding(first, second), holding(first).merge(holding(second)), saved.update(*second):
            assert each.fit().coef.dtype == dtype and each.fit().n_rows.tolist() == [100, 100]
            assert_close(each.fit().coef, [[2, 3]], 1e-6)


def test_bad_input():
    X, y = randn(9, 2), randn(9)
    accumulator = tlr.Accumulator().update(pd.DataFrame(X, columns=["a", "b"]), y)
    state = accumulator.state_dict()
    for match, call in [
        ("no data", tlr.Accumulator().fit),
        ("nan_policy must be", lambda: tlr.Accumulator(nan_policy="drop")),
        ("same intercept", lambda: accumulator.merge(tlr.Accumulator(intercept=False))),
        ("same shapes", lambda: accumulator.merge(tlr.Accumulator().update(X[:, :1], y))),
        ("lacks the col", lambda: accumulator.merge(tlr.Accumulator().update(pd.DataFrame(X, columns=["b", "c"]), y))),
        ("upgrade", lambda: accumulator.load_state_dict(state | {"format_version": 99})),
        ("not an accumulator's", lambda: accumulator.load_state_dict({})),
        (r"state\['origin'\]", lambda: accumulator.load_state_dict(state | {"origin": state["origin"][:, 1:]})),
        ("the statistic would take", lambda: tlr.Accumulator().update(X.expand(10**12, 9, 2), y)),
        ("process group", accumulator.all_reduce),
    ]:
        with pytest.raises(ValueError, match=match):
            call()
    assert_same_fit(accumulator.fit(), tlr.fit(X, y))


def errors_and_logs(accumulator):
    """Each target's sum of squared errors at full rank, and the sum of the logarithms of the weights."""
    state = accumulator.state_dict()
    return state["residual"].square().flatten(), state["log_weight"]


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("dtype, noise, tol", [(F32, 1e-2, 1e-9), (F64, 1e-9, 1e-6)])
def test_a_stream_keeps_its_residuals_and_log_weights(on, pieces, dtype, noise, tol, intercept):
    X, weights = randn(1500, 3, dtype=dtype), torch.rand(1500, dtype=dtype)
    y = X @ randn(3, 2, dtype=dtype) + noise * randn(1500, 2, dtype=dtype)
    weights[::7], weights[1000:] = 0, 1

    def stored(X, y, weights):
        first, second = (tlr.Accumulator(intercept=intercept) for _ in range(2))
        first.update(X[:5], y[:5], weights[:5]).update(X[5:600], y[5:600], weights[5:600])
        second.update(X[600:1000], y[600:1000], weights[600:1000]).update(X[1000:], y[1000:])
        merged = copy.copy(first).merge(second)
        summary = merged.summarize().to(F64)
        return torch.cat([summary.residual_std.square() * summary.df_resid, errors_and_logs(merged)[1]])

    model = tlr.fit(X.double(), y.double(), weights=weights, intercept=intercept)
    errors = weights.double() @ model.residuals(X.double(), y.double()).square()
    wanted = torch.cat([errors, weights[weights > 0].double().log().sum()[None]])
    assert_close(on(stored)(X, y, weights) / wanted, [1, 1, 1], tol)


def test_residuals_follow_their_targets():
    X, y = pd.DataFrame(randn(60, 2), columns=["a", "b"]), pd.DataFrame(randn(60, 2), columns=["u", "v"])
    for missing in 0, 1:
        y.iloc[:missing, 1] = NAN
        first, second, whole = (tlr.Accumulator(nan_policy="omit") for _ in range(3))
        first.update(X[:30], y[:30]).merge(second.update(X[30:][["b", "a"]], y[30:][["v", "u"]]))
        assert_close(errors_and_logs(first)[0], errors_and_logs(whole.update(X, y))[0])


def test_a_state_of_format_2_has_no_residuals():
    old = torch.load(DATA / "labelled_format_2.pt")["state"]
    loaded = tlr.Accumulator().load_state_dict(old)
    assert old["format_version"] == 2 and all(unknown.isnan().all() for unknown in errors_and_logs(loaded))
    assert_close(copy.copy(loaded).merge(loaded).fit(ridge=2.0).coef, loaded.fit(ridge=1.0).coef, 1e-6)
    assert loaded.fit().coef.isfinite().all()


@pytest.mark.parametrize("version", [1, 3])
def test_a_saved_state_still_opens(version):
    accumulator = tlr.Accumulator().load_state_dict(torch.load(DATA / f"accumulator_format_{version}.pt"))
    model = accumulator.update([[9.0]], [19.0]).fit()
    assert_close(torch.stack([model.coef[0], model.intercept, model.n_rows]), [2.0, 1.0, 5.0])
    for each in accumulator, tlr.Accumulator().update([[0.0]], [1.0]).merge(copy.copy(accumulator)):
        assert_close(each.fit().coef, [2.0])
        if version == 1:
            assert all(unknown.isnan().all() for unknown in errors_and_logs(each))
        else:
            assert_close(torch.cat(errors_and_logs(each)), [8.0, math.log(4)])


@pytest.mark.parametrize("dtype, tol", [(F32, 1e-5), (F64, 1e-11)])
def test_decay_multiplies_the_weights_so_far(on, pieces, dtype, tol):
    X, y = randn(2, 600, 3, dtype=dtype), randn(2, 600, dtype=dtype)

    def decayed(X, y):
        accumulator = tlr.Accumulator().decay(0.1)
        for piece in zip(X.split(200, 1), y.split(200, 1), strict=True):
            accumulator.decay(0.25).update(*piece)
            tlr.Accumulator().merge(accumulator).decay(0.1)  # which shares the contents
        return accumulator.decay(1).decay(0.5).fit(ridge=9.0)

    weights = 0.5 * 0.25 ** (2 - torch.arange(600, dtype=dtype) // 200)
    assert_same_fit(on(decayed)(X, y), tlr.fit(X, y, weights=weights, ridge=9.0), tol)


def test_weights_that_decay_out_of_range():
    X, y = randn(40, 2), randn(40)
    accumulator = tlr.Accumulator().update(X[:20], y[:20])
    for _ in range(9):
        accumulator.decay(1e-100)
    assert_close(accumulator.fit().coef, tlr.fit(X[:20], y[:20]).coef)
    assert_close(accumulator.update(X[20:], y[20:]).fit().coef, tlr.fit(X[20:], y[20:]).coef)
    for factor in 0, 1.5, NAN:
        with pytest.raises(ValueError, match="factor must be above 0"):
            accumulator.decay(factor)


@pytest.mark.parametrize("dtype, features, heavy, first_gap", [(F32, 3, 1, 0), (F64, 3, 1e9, 200), (F64, 40, 1, 15)])
def test_gaps_in_a_few_targets_leave_the_others_together(pieces, dtype, features, heavy, first_gap):
    X, y, weights = randn(2, 600, features, dtype=dtype), randn(2, 600, 12, dtype=dtype), torch.rand(600, dtype=dtype)
    X[1, 7, 0] = y[0, first_gap, 9] = y[:, 20:25, 9] = y[1, 300, 0] = y[0, 590, 1:4] = NAN
    weights[100:300] *= heavy
    accumulator, tol = tlr.Accumulator(nan_policy="omit"), 1e-5 if dtype is F32 else 1e-9
    for start, stop in (0, 10), (10, 18), (18, 160), (160, 400), (400, 580), (580, 600):
        accumulator.update(X[:, start:stop], y[:, start:stop], weights[start:stop])
        assert isinstance(accumulator._contents.stream, gaps.FewGaps) == (min(first_gap, 20) < stop < 600)
        options = dict(weights=weights[:stop], nan_policy="omit")
        for each in accumulator, copy.copy(accumulator), tlr.Accumulator(nan_policy="omit").merge(accumulator):
            assert_same_fit(each.fit(), tlr.fit(X[:, :stop], y[:, :stop], **options), tol)
        if stop == 580:
            assert_close(accumulator.summarize().stderr, tlr.summarize(X[:, :stop], y[:, :stop], **options).stderr, tol)
            for penalty in dict(ridge=torch.rand(2, 12)), dict(lasso=0.5, bounds=(-0.02, None)):
                assert_same_fit(accumulator.fit(**penalty), copy.copy(accumulator).fit(**penalty), tol)
            twice = tlr.Accumulator(nan_policy="omit").merge(accumulator).decay(0.5).merge(accumulator)
            assert_close(twice.fit(3.0).coef, accumulator.fit(2.0).coef, tol)
            with pytest.raises(ValueError, match="target 9"):
                accumulator.update(X[:, :1], torch.zeros(2, 1, 12).index_fill(2, torch.tensor(9), INF))


@pytest.mark.parametrize("intercept, ridge, decay", [(True, 0.0, 1), (False, 0.0, 0.99), (True, 2.0, 1)])
def test_a_fit_after_each_row_needs_few_new_factors(monkeypatch, intercept, ridge, decay):
    monkeypatch.setattr(anchor, "MIN_FEATURES", 1)
    monkeypatch.setattr(anchor, "MAX_ROWS", 20)
    made, make = [], anchor.Anchor.of
    monkeypatch.setattr(anchor.Anchor, "of", lambda *given: made.append(1) or make(*given))
    X, y, weights = randn(2, 100, 4) + 1e3 * intercept, randn(2, 100, 2), torch.rand(2, 100, dtype=F64)
    X[0, 50, 1], weights[1, 60], X[1, 80, 0], y[0, 95, 1] = NAN, 0, 1e5, NAN
    accumulator = tlr.Accumulator(intercept, "omit").update(X[:, :2], y[:, :2], weights[:, :2])
    for n in range(3, 101):
        accumulator.decay(decay).update(X[:, n - 1 : n], y[:, n - 1 : n], weights[:, n - 1 : n])
        faded = weights[:, :n] * decay ** (n - 1 - torch.arange(n, dtype=F64).clamp(min=1))
        want = tlr.fit(X[:, :n], y[:, :n], weights=faded, ridge=ridge, intercept=intercept, nan_policy="omit")
        assert_same_fit(accumulator.fit(ridge), want, 1e-8)
        assert n not in range(30, 95) or accumulator._contents.anchor.inverse is not None
    assert 5 <= len(made) <= 9


@pytest.mark.parametrize("dtype, kappa, offset", [(F32, 1e3, 0), (F32, 1, 1e3), (F64, 1e10, 0), (F64, 1, 1e10)])
def test_a_fit_after_each_row_keeps_the_promises(monkeypatch, dtype, kappa, offset):
    monkeypatch.setattr(anchor, "MIN_FEATURES", 1)
    X, y = conditioned(140, 4, kappa, dtype)
    X, accumulator = X + offset, tlr.Accumulator()
    for piece in zip(*(t.split([20] + [1] * 120) for t in (X, y)), strict=True):
        model = accumulator.update(*piece).fit()
    assert accumulator._contents.anchor.terms.shape[1] == 120
    assert_promised(model, X, y)
    assert_promised(accumulator.fit(3.0), X, y, ridge=3.0)
    assert_promised(accumulator.merge(copy.copy(accumulator)).fit(3.0), X.repeat(2, 1), y.repeat(2), ridge=3.0)
