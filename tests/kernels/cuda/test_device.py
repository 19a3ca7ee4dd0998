"""What only a real GPU can show: waits, graphs, streams, a second card, and very large data."""

import warnings

import pytest
import torch

import torchlinreg as tlr
from tests.kernels.cuda.test_waits import HEALTHY, healthy
from tests.reference import F32, F64, assert_close, constructed

NO_WAIT = dict(solver="cholesky", nan_policy="propagate")


def count_waits(call):
    call()  # compile, and create the libraries' handles
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("name", HEALTHY)
def test_the_waits(cuda, name, dtype):
    X, y, options = healthy(name, dtype, cuda)
    assert count_waits(lambda: tlr.fit(X, y, **options)) == 1
    assert count_waits(lambda: tlr.fit(X, y, **options, **NO_WAIT)) == 0


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_graph_holds_the_fit(cuda, name, dtype):
    X, y, options = healthy(name, dtype, cuda)
    tlr.fit(X, y, **options, **NO_WAIT)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model = tlr.fit(X, y, **options, **NO_WAIT)
    X.normal_(), y.normal_(), graph.replay()
    assert_close(model.coef, tlr.fit(X, y, solver="pinv", **options).coef, 1e-6 if dtype == F32 else 1e-12)


@pytest.mark.parametrize("features", [4, 20])
def test_the_current_stream(cuda, features):
    X, y, coef, _ = (t.to(cuda) for t in constructed((50,), 101, features, 1, F32))
    late = torch.zeros_like(X)
    tlr.fit(X, y)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a launch on any other stream would see zeros
        model = tlr.fit(late.copy_(X), y, **NO_WAIT)
    stream.synchronize()
    assert_close(model.coef, coef, 1e-6)


def test_a_card_that_is_not_the_current_one(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("one GPU only")
    other = torch.device("cuda", 1 - cuda.index)
    X, y, coef, _ = constructed((50,), 101, 4, 1, F32)
    model = tlr.fit(X.to(other), y.to(other))
    assert model.coef.device == other and torch.cuda.current_device() == cuda.index
    assert_close(model.coef, coef, 1e-6)


@pytest.mark.parametrize("features", [8, 16])
@pytest.mark.parametrize("tall", [True, False])
def test_more_than_two_to_the_31_numbers(cuda, features, tall):
    X, y, coef, _ = constructed((2,), 256, features, 1, F32)
    copies = 2**31 // X[0].numel() + 1
    X_all, y_all = X[:1].half().to(cuda).repeat(copies, 1, 1), y[:1].to(cuda).repeat(copies, 1, 1)
    X_all[-1], y_all[-1] = X[1], y[1]
    if tall:
        weights = torch.tensor([copies - 1.0, 1]).repeat_interleave(256)
        want = tlr.fit(X.flatten(0, 1).double(), y.flatten(0, 1), weights=weights)
        model = tlr.fit(X_all.flatten(0, 1), y_all.flatten(0, 1))
        assert model.n_rows == 256 * copies
        assert_close(model.coef, want.coef, 1e-6)
    else:
        assert_close(tlr.fit(X_all, y_all, solver="cholesky").coef[-2:], coef, 1e-6)


@pytest.mark.parametrize("tall", [True, False])
def test_host_data_takes_a_bounded_share_of_the_card(cuda, tall):
    X, y, coef, _ = constructed((), 1000, 15, 1, F32)
    X, y = (t.repeat(80_000, 1) if tall else t.repeat(80_000, 1, 1) for t in (X, y))
    torch.cuda.reset_peak_memory_stats()
    before, model = torch.cuda.memory_allocated(), tlr.fit(X, y, device=cuda)
    assert model.coef.is_cpu and 0 < torch.cuda.max_memory_allocated() - before < X.nbytes / 2
    assert_close(model.coef, coef.expand_as(model.coef), 1e-6)


@pytest.mark.parametrize("size", [(3000, 64, 3), (2, 500_000, 8), (3000, 200, 16), (2, 100_000, 40), (300, 600, 128)])
def test_a_full_card_gives_the_same_bits_each_time(cuda, size):
    """A race would show as an answer that moves."""
    X, y, coef, _ = constructed(size[:1], *size[1:], 1, F32)
    X, y = X.to(cuda), y.to(cuda)
    first, *others = (tlr.fit(X, y, solver="cholesky") for _ in range(10))
    assert_close(first.coef, coef, 1e-6)
    assert all(torch.equal(first.coef, m.coef) and torch.equal(first.intercept, m.intercept) for m in others)
