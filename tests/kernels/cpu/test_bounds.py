"""The CPU kernels use raw pointers, so every array here ends or starts at a page that faults."""

import sys

import pytest

from tests.runtime.test_process import run_python

GUARDED = """
    import ctypes, itertools, math, mmap
    from torchlinreg.kernels import routing
    from torchlinreg.kernels.cpu.launch import cache, schedule
    schedule.KEPT_WORK = 0
    plain_empty, mprotect = torch.empty, ctypes.CDLL(None).mprotect

    def empty(*shape, size=None, dtype=torch.float32, device="cpu"):
        shape = size if size is not None else shape[0] if shape and not isinstance(shape[0], int) else shape
        size, page = math.prod(shape) * dtype.itemsize, mmap.PAGESIZE
        if not size:
            return plain_empty(shape, dtype=dtype)
        inner = -(-size // page) * page
        memory = mmap.mmap(-1, inner + 2 * page)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        assert not any(mprotect(ctypes.c_void_p(start + at), page, 0) for at in (0, page + inner))
        offset = page + at_end * (inner - size)
        return torch.frombuffer(memory, dtype=dtype, count=math.prod(shape), offset=offset).view(shape)

    torch.empty = empty
    torch.Tensor.new_empty = lambda t, *shape, dtype=None, device=None: empty(*shape, dtype=dtype or t.dtype)
    torch.empty_like = lambda t, dtype=None: empty(t.shape, dtype=dtype or t.dtype)
"""
FITS = """
    shapes = [(1, 3, 1, 1), (9, 13, 3, 1), (9, 37, 5, 2), (17, 67, 14, 7), (1, 9001, 3, 1),
              (2, 1001, 33, 1), (9, 5, 35, 2), (1, 21, 2, 301), (1, 420, 165, 1), (2, 11, 301, 5), (1, 333, 131, 1)]
    dtypes = torch.float32, torch.float64
    cache.MAX_LAUNCHES, routing.MIN_PACKED_ROWS, routing.SHARING_COST = 0, 0, 10_000
    for at_end, routing.NARROW_COST, shape, dtype in itertools.product((0, 1), (0, 10**9), shapes, dtypes):
        batch, rows, features, targets = shape
        X, y, weights = (empty(batch, rows, *n, dtype=dtype).uniform_() for n in ((features,), (targets,), ()))
        X[0, :, -1] = X[0, :, 0] if batch > 1 or rows == 333 else X[0, :, -1]
        inputs = [t.requires_grad_() for t in (X, y, weights)]
        model = tlr.fit(X, y, weights=weights)
        assert all(t.isfinite().all() for t in torch.autograd.grad(model.residuals(X, y).sum(), inputs))
        with torch.no_grad():
            assert tlr.fit(X, y).r2(X, y, weights=weights).isfinite().all()
    print("done")
"""
OTHER_SHAPES = """
    from torchlinreg.solvers.streams import stream
    from torchlinreg.kernels.cpu.launch import groups as launcher
    stream.FEW_NUMBERS, launcher.MIN_TAKEN_ROWS = 0, 1
    shapes = [(1, 5, 1, 1), (3, 37, 3, 2), (9, 131, 10, 1), (1, 50_001, 2, 1),
              (1, 77, 19, 29), (2, 9, 12, 1), (1, 300, 1, 301), (37, 61, 3, 2)]
    for at_end, shape, dtype in itertools.product((0, 1), shapes, (torch.float32, torch.float64)):
        batch, rows, features, targets = shape
        X = empty(batch, rows, features, dtype=dtype).uniform_()
        X = X.view(batch, features, rows).mT if batch == 3 else X
        y, weights = empty(batch, rows, targets, dtype=dtype).uniform_(), empty(batch, rows, dtype=dtype).uniform_()
        X[0, :, -1] = X[0, :, 0] if batch > 1 else X[0, :, -1]
        groups, last = empty(rows, dtype=torch.int64).random_(3).square_(), (X[-1], y[-1])
        for window in 3, rows // 2 + 1, None:
            model = tlr.fit_rolling(X, y, window, min_rows=1, weights=weights)
            assert model.predict(X, 1)[:, 1:].isfinite().all() and model.r2(X, y, weights=weights).isfinite().all()
        timed = dict(groups=groups, times=torch.randint(rows, (rows,)), span=rows / 2, halflife=rows, min_rows=1)
        assert tlr.fit_rolling(*last, **timed).coef.isfinite().all()
        assert tlr.fit_groups(*last, empty(rows, dtype=torch.int64).random_(999)).coef.isfinite().all()
        model = tlr.fit_groups(*last, groups, weights=weights[-1])
        assert model.residuals(*last, groups).isfinite().all() and model.mse(*last, groups).isfinite().all()
        assert tlr.Accumulator().update(X, y, weights).update(X, y).update(X, y).fit(1.0).coef.isfinite().all()
    print("done")
"""
PENALTIES = """
    from torchlinreg.solvers.penalised import reduction
    reduction.MIN_PRODUCTS = 0
    shapes = [(1, 1, 1, 1), (17, 13, 3, 1), (9, 37, 8, 2), (3, 7, 17, 1), (1, 5, 131, 3)]
    for at_end, (batch, rows, features, targets), ridge in itertools.product((0, 1), shapes, (0.0, 0.1)):
        X, y = (empty(batch, rows, n, dtype=torch.float64).normal_() for n in (features, targets))
        for own in dict(lasso=0.01), dict(bounds=(-0.2, None)):
            assert tlr.fit(X, y, ridge=ridge, **own).coef.isfinite().all()
    print("done")
"""
STATISTICS = """
    routing.THREAD_COST = 5000
    torch.Tensor.new_zeros = lambda t, *shape, dtype=None: t.new_empty(*shape, dtype=dtype).zero_()
    shapes = [(1, 5, 1, 1), (9, 13, 3, 2), (17, 67, 14, 7), (2, 203, 4, 1), (1, 9001, 9, 2), (1, 401, 33, 1)]
    for at_end, (batch, rows, features, targets) in itertools.product((0, 1), shapes):
        X, y, weights = (empty(batch, rows, *n).uniform_() for n in ((features,), (targets,), ()))
        for own in {}, dict(cov="HC3"), dict(cov="HAC", lags=4), dict(cov="cluster", clusters=torch.arange(rows) // 2):
            assert tlr.summarize(X, y, weights=weights, **own).stderr.isfinite().all()
        assert tlr.fit_logistic(X, y.round_(), weights=weights, ridge=1.0, intercept=rows > 13).converged.all()
        tlr.fit_perceptron(X, y, max_steps=3).error(X, y)
    print("done")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it needs mprotect")
@pytest.mark.parametrize(
    "calls", [FITS, OTHER_SHAPES, PENALTIES, STATISTICS], ids=["fit", "other shapes", "penalties", "statistics"]
)
def test_no_kernel_leaves_its_arrays(calls):
    assert run_python(GUARDED + calls) == "done"
